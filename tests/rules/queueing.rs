//! Who may wait, and for how long.

use std::pin::pin;
use std::time::Duration;

use tokio::time::{Instant, advance, sleep};
use tower_fair_admission::Reason::{Displaced, QueueFull, TenantQueueFull, TimedOut};
use tower_fair_admission::{Class, Policy, ProfilePolicy, Ticket};

use crate::support::{Line, admission, counts, paused_runtime, policy, poll_once, secs};

#[test]
fn the_tenant_cap_spans_classes_profiles_and_groups() {
    let mut line = Line::blocked(
        policy(1).max_queued_requests_per_tenant(10).profile("p1", ProfilePolicy::new()),
    );
    let ticket = |n: usize| {
        let class = [Class::Bulk, Class::Default, Class::Interactive, Class::System][n % 4];
        Ticket::new("acme").class(class).profile(format!("p{}", n % 3)).group(format!("g{}", n % 7))
    };
    (0..100).for_each(|n| line.send(1, ticket(n)));
    assert_eq!(counts(&line.admission), (1, 10));
    line.drop_one("acme");
    assert_eq!(counts(&line.admission), (1, 9));
    line.send(2, ticket(0));
    assert_eq!(counts(&line.admission), (1, 10));
}

#[test]
fn by_default_a_tenant_may_queue_64_and_a_partition_1024() {
    let mut line = Line::blocked(policy(1));
    line.send(65, Ticket::new("acme"));
    line.expect_rejected(&[("acme", TenantQueueFull)]);
    (0..2000).for_each(|n| line.send(1, Ticket::new(n.to_string())));
    assert_eq!(counts(&line.admission), (1, 1024));
}

#[test]
fn at_its_cap_a_tenant_gives_up_its_own_newest_request_of_the_lowest_class() {
    let mut line = Line::blocked(policy(1).max_queued_requests_per_tenant(3));
    let acme = |class| Ticket::new("acme").class(class);
    line.send_as("old bulk", acme(Class::Bulk));
    line.send_as("new bulk", acme(Class::Bulk).group("g"));
    line.send_as("default", acme(Class::Default));
    line.send(1, Ticket::new("rival").class(Class::Bulk));
    for victim in ["new bulk", "old bulk", "default"] {
        line.send_as("chat", acme(Class::Interactive));
        line.expect_rejected(&[(victim, Displaced)]);
    }
    line.send_as("chat", acme(Class::Interactive));
    line.expect_rejected(&[("chat", TenantQueueFull)]);
}

#[test]
fn a_budget_of_zero_sheds_but_a_free_slot_needs_no_place() {
    let mut line = Line::new(policy(1).queue_budget(0));
    line.send(2, Ticket::new("acme").class(Class::System));
    assert_eq!(line.running(), ["acme"]);
    line.expect_rejected(&[("acme", QueueFull)]);
}

#[test]
fn a_refused_request_leaves_no_claim_behind() {
    let mut line = Line::blocked(
        policy(1).queue_budget(2).max_queued_requests_per_tenant(2).displacement(false),
    );
    line.send(2, Ticket::new("first"));
    let tracked = line.admission.snapshot().tracked_tenants();
    line.send(3, Ticket::new("second").class(Class::System));
    line.expect_rejected(&[("second", QueueFull); 3]);
    assert_eq!(line.admission.snapshot().tracked_tenants(), tracked);

    // A dispatch and a cancellation each free one place.
    line.serve(1);
    line.send(1, Ticket::new("second"));
    line.drop_one("second");
    line.send(1, Ticket::new("second"));
    line.expect_rejected(&[]);
    assert_eq!(counts(&line.admission), (1, 2));
}

#[test]
fn a_newcomer_displaces_the_hogs_newest_until_they_are_level() {
    let mut line = Line::blocked(policy(1).queue_budget(5));
    (1..=5).for_each(|n| line.send_as(&format!("hog {n}"), Ticket::new("hog")));
    line.send(3, Ticket::new("quiet"));
    line.expect_rejected(&[("hog 4", Displaced), ("hog 5", Displaced), ("quiet", QueueFull)]);
}

#[test]
fn places_are_shared_by_weight_and_across_profiles() {
    let mut line = Line::blocked(policy(1).queue_budget(9).profile("p", ProfilePolicy::new()));
    line.send(5, Ticket::new("heavy").weight(5.0));
    line.send(2, Ticket::new("light"));
    line.send_as("light in p", Ticket::new("light").profile("p"));
    line.send_as("light in p", Ticket::new("light").profile("p"));
    line.send(8, Ticket::new("heavy").weight(5.0));
    line.expect_rejected(
        &[
            [("light", Displaced)].as_slice(),
            &[("light in p", Displaced); 2],
            &[("heavy", QueueFull); 5],
        ]
        .concat(),
    );
}

#[test]
fn the_victim_is_chosen_by_group_and_then_by_tenant() {
    let mut line = Line::blocked(policy(1).queue_budget(9));
    line.send(4, Ticket::new("loner"));
    line.send(3, Ticket::new("big member").group("g"));
    line.send(2, Ticket::new("small member").group("g"));
    line.send(1, Ticket::new("quiet"));
    line.expect_rejected(&[("big member", Displaced)]);

    // The group may take from nobody, but is shared fairly within.
    line.send(2, Ticket::new("new member").group("g"));
    assert_eq!(counts(&line.admission), (1, 9));
    line.drop_one("new member");
    let snapshot = line.admission.snapshot();
    assert_eq!(snapshot.partitions()[0].top_tenants()[0].queued(), 4);
    assert_eq!(snapshot.queued(), 8);
}

#[test]
fn higher_classes_take_the_hogs_places_not_the_quiet_tenants() {
    let mut line = Line::blocked(policy(1).queue_budget(20));
    line.send(20, Ticket::new("hog"));
    line.send(1, Ticket::new("quiet"));
    line.send(10, Ticket::new("urgent").class(Class::Interactive));
    line.expect_rejected(&[("hog", Displaced); 11]);
}

#[test]
fn every_class_keeps_a_tenth_of_the_queue() {
    let (bulk, system) =
        (Ticket::new("bulk").class(Class::Bulk), Ticket::new("system").class(Class::System));
    let mut line = Line::blocked(policy(1).queue_budget(20));
    line.send(20, bulk.clone());
    line.send(19, system.clone());
    line.expect_rejected(
        &[[("bulk", Displaced); 18].as_slice(), &[("system", QueueFull)]].concat(),
    );

    let mut line = Line::blocked(policy(1).queue_budget(20));
    line.send(20, system);
    line.send(3, bulk);
    line.expect_rejected(&[("system", Displaced), ("system", Displaced), ("bulk", QueueFull)]);
}

#[tokio::test(start_paused = true)]
async fn a_lone_waiter_expires_on_the_tick_at_the_earlier_timeout() {
    let admission =
        admission(Policy::builder().capacity(0).class_queue_timeout(Class::Bulk, secs(90.0)));
    let ticket = Ticket::new("acme");
    for (ticket, expected) in [
        (ticket.clone(), 30.0),
        (ticket.clone().class(Class::Bulk), 90.0),
        (ticket.clone().timeout(secs(0.25)), 0.25),
        (ticket.clone().timeout(Duration::MAX), 30.0),
        (ticket.timeout(Duration::ZERO), 0.0),
    ] {
        let start = Instant::now();
        let rejection = admission.acquire(ticket).await.unwrap_err();
        assert_eq!(
            (rejection.reason(), rejection.tenant(), start.elapsed()),
            (TimedOut, "acme", secs(expected))
        );
        assert_eq!(counts(&admission), (0, 0));
    }
}

#[tokio::test(start_paused = true)]
async fn a_short_timeout_behind_long_ones_is_on_time() {
    let (admission, start) = (admission(Policy::builder().capacity(0)), Instant::now());
    let mut waiters = Vec::new();
    for timeout in [20.0, 5.0, 10.0, 1.0] {
        let acquire = admission.acquire(Ticket::new("acme").timeout(secs(timeout)));
        waiters.push(tokio::spawn(async move {
            acquire.await.map_err(|_| start.elapsed()).unwrap_err()
        }));
        sleep(secs(0.5)).await;
    }
    assert_eq!(
        futures::future::try_join_all(waiters).await.unwrap(),
        [20.0, 5.5, 11.0, 2.5].map(secs)
    );
}

#[tokio::test(start_paused = true)]
async fn a_poll_after_the_deadline_sees_it_even_before_the_timer_has_run() {
    let admission = admission(Policy::builder().capacity(0));
    let mut waiter = pin!(admission.acquire(Ticket::new("acme")));
    assert!(poll_once(waiter.as_mut()).is_pending());
    assert!(poll_once(pin!(advance(secs(30.0)))).is_pending());
    assert!(poll_once(waiter).is_ready());
}

#[test]
fn timeouts_do_not_depend_on_the_runtime_that_first_waited() {
    let admission = admission(Policy::builder().capacity(0));
    let (stalled, mut parked) =
        (paused_runtime(), Box::pin(admission.acquire(Ticket::new("first"))));
    stalled.block_on(async { assert!(poll_once(parked.as_mut()).is_pending()) });
    let outcome = paused_runtime().block_on(async {
        tokio::time::timeout(secs(40.0), admission.acquire(Ticket::new("second"))).await
    });
    assert_eq!(outcome.unwrap().unwrap_err().reason(), TimedOut);
}

#[tokio::test(start_paused = true)]
async fn retry_advice_follows_the_tenants_backlog_and_drain_rate() {
    let mut line = Line::blocked(policy(1).max_queued_requests_per_tenant(9));
    line.send(9, Ticket::new("slow"));
    let advice = async |line: &mut Line, tenant| {
        let mut advice = Vec::new();
        for _ in 0..100 {
            advice.push(
                line.admission
                    .acquire(Ticket::new(tenant))
                    .await
                    .unwrap_err()
                    .retry_after()
                    .as_secs_f64(),
            );
        }
        advice
            .iter()
            .fold((f64::MAX, 0.0f64), |(least, most), &one| (least.min(one), most.max(one)))
    };
    let spans = |(least, most): (f64, f64), base: f64| {
        base <= least && least < base * 1.1 && base * 1.4 < most && most <= base * 1.5
    };
    assert!(spans(advice(&mut line, "slow").await, 1.0));

    // Ten requests of two seconds each, however long others hold their slots.
    sleep(secs(100.0)).await;
    line.serve(1);
    sleep(secs(2.0)).await;
    line.serve(1);
    line.send(2, Ticket::new("slow"));
    assert!(spans(advice(&mut line, "slow").await, 20.0));

    sleep(secs(3600.0)).await;
    line.serve(1);
    line.send(1, Ticket::new("slow"));
    assert!(spans(advice(&mut line, "slow").await, 40.0));
}

#[tokio::test(start_paused = true)]
async fn retry_advice_follows_a_change_in_how_long_requests_take() {
    let mut line = Line::new(policy(1).max_queued_requests_per_tenant(4));
    line.send(5, Ticket::new("acme"));
    line.running();
    for seconds in [[5.0; 20], [1.0; 20]].concat() {
        sleep(secs(seconds)).await;
        line.serve(1);
        line.send(1, Ticket::new("acme"));
    }
    let advice = line.admission.acquire(Ticket::new("acme")).await.unwrap_err().retry_after();
    assert!((secs(5.0)..secs(7.7)).contains(&advice), "{advice:?}");
}

#[tokio::test(start_paused = true)]
async fn a_ticket_that_will_not_wait_displaces_nobody() {
    let mut line = Line::blocked(policy(1).queue_budget(4));
    line.send(4, Ticket::new("hog"));
    line.send(1, Ticket::new("impatient").timeout(secs(0.0)));
    line.expect_rejected(&[("impatient", TimedOut)]);
}

//! Which tenants are remembered, and what the snapshot says of them.

use tokio::time::sleep;
use tower_fair_admission::{Charge, Class, TenantPolicy, Ticket};

use crate::support::{Line, admission, assert_near, count, policy, roomy, secs};

#[tokio::test(start_paused = true)]
async fn idle_tenants_are_bounded_and_forgotten_after_about_a_minute() {
    let admission = admission(policy(2));
    let _live = admission.try_acquire(Ticket::new("live")).unwrap();
    for n in 0..70_000 {
        drop(admission.try_acquire(Ticket::new(n.to_string())).unwrap());
    }
    sleep(secs(60.0)).await;
    assert_eq!(admission.snapshot().tracked_tenants(), 65_536);
    sleep(secs(10.0)).await;
    assert_eq!(admission.snapshot().tracked_tenants(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_debtor_outlasts_both_idleness_and_a_flood_of_ids() {
    for debtor in [Ticket::new("debtor"), Ticket::new("debtor").group("g")] {
        let mut line = Line::blocked(roomy(1).charge(Charge::Cost).max_tracked_tenants(8));
        line.send(1, debtor.clone().cost(100_000));
        line.send(2500, Ticket::new("rival"));
        line.serve(2);
        for n in 0..100 {
            line.send_as("one-shot", Ticket::new(n.to_string()).cost(20));
            while line.serve(1) != ["one-shot"] {}
            assert!(line.admission.snapshot().tracked_tenants() <= 8);
        }
        sleep(secs(600.0)).await;
        _ = line.admission.snapshot();
        line.send(1, debtor);
        assert_eq!(count(&line.serve(1000), "debtor"), 0);
    }
}

#[test]
fn long_ids_that_differ_only_at_the_end_are_different_tenants() {
    let mut line = Line::blocked(policy(1).max_queued_requests_per_tenant(1));
    for end in ["a", "b"] {
        line.send(1, Ticket::new("x".repeat(65_536) + end));
    }
    line.expect_rejected(&[]);
}

#[test]
fn a_tenant_gains_from_at_most_64_made_up_groups() {
    let mut line = Line::blocked(roomy(1).charge(Charge::Cost));
    (0..1000).for_each(|n| line.send(1, Ticket::new("minter").group(n.to_string())));
    line.send(10, Ticket::new("rival"));
    assert_eq!(count(&line.serve(70), "rival"), 3);
}

#[tokio::test(start_paused = true)]
async fn the_snapshot_finds_the_top_tenants_by_each_measure() {
    let mut line = Line::new(policy(5).charge(Charge::Cost).max_queued_requests_per_tenant(7));
    for n in 0..3000 {
        drop(line.admission.try_acquire(Ticket::new(format!("crowd-{n}"))));
    }
    line.admission.try_acquire(Ticket::new("spender")).unwrap().settle(9000);
    line.send(5, Ticket::new("holder").class(Class::Bulk));
    line.send(9, Ticket::new("queuer"));
    for n in 0..2000 {
        line.admission
            .try_acquire(Ticket::new(if n % 2 == 0 { "knocker".into() } else { n.to_string() }))
            .unwrap_err();
    }

    let snapshot = line.admission.snapshot();
    let partition = &snapshot.partitions()[0];
    assert_eq!(
        (partition.class_in_flight(Class::Bulk), partition.class_queued(Class::Default)),
        (5, 7)
    );
    let top = partition.top_tenants();
    assert!(top.len() <= 40);
    let rows: Vec<_> = top[..3]
        .iter()
        .map(|t| (t.name(), t.in_flight(), t.queued(), t.recent_rejections()))
        .collect();
    assert_eq!(rows, [("queuer", 0, 7, 2), ("holder", 5, 0, 0), ("knocker", 0, 0, 1000)]);
    assert_near(
        top.iter().find(|tenant| tenant.name() == "spender").unwrap().recent_share(),
        0.75,
        1e-6,
    );
}

#[tokio::test(start_paused = true)]
async fn recent_figures_count_running_requests_and_fade() {
    let mut line = Line::new(policy(4).queue_budget(1));
    line.send(3, Ticket::new("big"));
    line.send(2, Ticket::new("small"));
    line.send(8, Ticket::new("big"));
    line.running();
    sleep(secs(8.0)).await;
    line.drop_one("big");
    line.running();
    let row = |name| {
        let snapshot = line.admission.snapshot();
        snapshot.partitions()[0]
            .top_tenants()
            .iter()
            .find(|tenant| tenant.name() == name)
            .unwrap()
            .clone()
    };
    assert_near(row("big").recent_share(), 0.75, 1e-3);
    assert_near(row("small").recent_wait().as_secs_f64(), 4.0, 1e-3);
    assert_eq!(row("big").recent_rejections(), 8);
    sleep(secs(20.0)).await;
    assert_eq!(row("big").recent_rejections(), 2);
}

#[tokio::test(start_paused = true)]
async fn usage_counts_without_a_queue_stops_with_the_request_and_halves_every_ten_seconds() {
    let admission = admission(policy(9));
    let hold = async |tenant, seconds| {
        _ = admission.snapshot();
        let _permit = admission.try_acquire(Ticket::new(tenant)).unwrap();
        sleep(secs(seconds)).await;
        _ = admission.snapshot();
    };
    hold("earlier", 4.0).await;
    sleep(secs(17.0)).await;
    hold("later", 3.0).await;
    let snapshot = admission.snapshot();
    let later = &snapshot.partitions()[0].top_tenants()[0];
    assert_eq!(later.name(), "later");
    assert_near(later.recent_share(), 0.75, 1e-3);
}

#[tokio::test(start_paused = true)]
async fn old_waits_and_unseen_hours_weigh_little() {
    let mut line = Line::blocked(policy(1));
    line.send(1, Ticket::new("acme"));
    sleep(secs(3600.0)).await;
    line.serve(1);
    sleep(secs(5.0)).await;
    drop(line.take());
    let acme = |line: &Line| {
        line.admission.snapshot().partitions()[0]
            .top_tenants()
            .iter()
            .find(|t| t.name() == "acme")
            .unwrap()
            .clone()
    };
    // Of the blocker's hour, fifteen seconds count as recent.
    assert_near(acme(&line).recent_share(), 0.25, 1e-3);
    sleep(secs(20.0)).await;
    line.send(1, Ticket::new("acme"));
    line.running();
    assert_near(acme(&line).recent_wait().as_secs_f64(), 3600.0 / 5.0, 1e-3);
}

#[test]
fn idle_flows_make_way_for_new_groups_but_keep_the_greatest_debt() {
    let mut line = Line::blocked(roomy(1).charge(Charge::Cost));
    let in_group = |group: &str| Ticket::new("acme").group(group);
    line.send(1, in_group("indebted").cost(100_000));
    line.send(1000, Ticket::new("rival"));
    for n in 0..200 {
        line.send_as("passing", in_group(&n.to_string()));
        while line.serve(1) != ["passing"] {}
    }
    line.send_as("debtor", in_group("indebted"));
    (0..100).for_each(|n| line.send_as("grouped", in_group(["x", "y", "z"][n % 3])));
    let order = line.serve(100);
    assert!(count(&order, "debtor") == 0 && count(&order, "grouped") >= 75, "{order:?}");
}

#[tokio::test(start_paused = true)]
async fn usage_shows_even_if_nothing_ever_waits() {
    let admission = admission(policy(100));
    let mut requests = [("light", 0.001), ("heavy", 0.003)].repeat(10_000);
    fastrand::Rng::with_seed(1).shuffle(&mut requests);
    for (tenant, seconds) in requests {
        let _permit = admission.acquire(Ticket::new(tenant)).await.unwrap();
        sleep(secs(seconds)).await;
    }
    let snapshot = admission.snapshot();
    let heaviest = &snapshot.partitions()[0].top_tenants()[0];
    assert_eq!(heaviest.name(), "heavy");
    assert_near(heaviest.recent_share(), 0.75, 0.15);
}

#[tokio::test(start_paused = true)]
async fn fair_shares_follow_caps_and_the_weights_of_requests_that_never_waited() {
    let shares = |line: &Line| {
        let snapshot = line.admission.snapshot();
        snapshot.partitions()[0]
            .top_tenants()
            .iter()
            .map(|tenant| tenant.fair_share())
            .collect::<Vec<_>>()
    };
    let mut line = Line::new(policy(8).tenant("capped", TenantPolicy::new().max_in_flight(2)));
    line.send(20, Ticket::new("capped"));
    line.send(10, Ticket::new("free"));
    assert_eq!(shares(&line), [0.25, 0.75]);

    let mut line = Line::new(policy(100));
    line.send(9, Ticket::new("light"));
    line.send(8, Ticket::new("heavy").weight(3.0));
    line.admission.reconfigure(policy(4).build().unwrap()).unwrap();
    assert_eq!(shares(&line), [0.25, 0.75]);
}

//! Tiers, caps, reservations, headroom, observe mode and overrides.

use tokio::sync::watch;
use tokio::time::{Instant, sleep};
use tower_fair_admission::Reason::{Blocked, Displaced, TenantQueueFull};
use tower_fair_admission::{
    Admission, CapacityRevision, Class, FairAdmissionLayer, Override, PartitionPolicy, Policy,
    ProfilePolicy, TenantPolicy, Ticket,
};

use crate::support::{Line, Metrics, assert_near, count, counts, policy, roomy, secs, settle};

fn terms() -> TenantPolicy {
    TenantPolicy::new()
}

#[test]
fn each_tenant_in_a_tier_gets_its_terms_for_itself() {
    let metrics = Metrics::install();
    let policy = policy(100)
        .default_tenant(terms().max_in_flight(1))
        .tier("free", terms().max_in_flight(2).max_queued(1));
    let mut line = Line::new(policy.tenant("vip", terms().max_in_flight(3)));
    for (tenant, tier) in [("a", "free"), ("b", "free"), ("vip", "free"), ("c", "undeclared")] {
        line.send(4, Ticket::new(tenant).tier(tier));
    }
    assert_eq!(line.running(), ["a", "a", "b", "b", "vip", "vip", "vip", "c"]);
    line.expect_rejected(&[("a", TenantQueueFull), ("b", TenantQueueFull)]);
    assert_eq!(
        [
            metrics.sum("tier_admitted_total", &["tier=free"]),
            metrics.sum("tier_rejected_total", &["tier=free"])
        ],
        [7.0, 2.0]
    );
    assert_eq!(line.serve(1), ["a"]);
}

#[test]
fn a_new_tier_applies_to_the_backlog_and_survives_reordering() {
    let (free, pro) = (terms().max_in_flight(1), terms().max_in_flight(3));
    let mut line = Line::new(policy(100).tier("free", free.clone()).tier("pro", pro.clone()));
    line.send(4, Ticket::new("acme").tier("free"));
    line.send_as("upgraded", Ticket::new("acme").tier("pro"));
    assert_eq!(line.running(), ["acme"; 3]);
    line.admission
        .reconfigure(
            policy(100).tier("pro", pro.max_in_flight(4)).tier("free", free).build().unwrap(),
        )
        .unwrap();
    assert_eq!(line.running(), ["acme"; 4]);
}

#[test]
fn a_class_is_lowered_but_never_raised_and_a_block_can_have_exceptions() {
    let mut line = Line::blocked(policy(1).tier("free", terms().max_class(Class::Default)));
    line.send_as("bulk", Ticket::new("a").tier("free").class(Class::Bulk));
    line.send_as("lowered", Ticket::new("a").tier("free").class(Class::System));
    line.send_as("interactive", Ticket::new("b").class(Class::Interactive));
    assert_eq!(line.serve(3), ["interactive", "lowered", "bulk"]);

    let mut line = Line::new(
        policy(9).default_tenant(terms().blocked(true)).tenant("friend", terms().blocked(false)),
    );
    ["friend", "stranger"].into_iter().for_each(|tenant| line.send(1, Ticket::new(tenant)));
    line.expect_rejected(&[("stranger", Blocked)]);
}

#[tokio::test(start_paused = true)]
async fn time_spent_behind_a_cap_is_neither_age_nor_credit() {
    let mut line = Line::new(
        roomy(2).tenant("capped", terms().max_in_flight(1)).profile("p", ProfilePolicy::new()),
    );
    line.send(9, Ticket::new("capped").profile("p").class(Class::Bulk));
    line.send(1, Ticket::new("blocker"));
    sleep(secs(60.0)).await;
    line.send_as("older", Ticket::new("other").class(Class::Bulk));
    line.send_as("newer", Ticket::new("other").profile("p").class(Class::Bulk));
    line.send_as("urgent", Ticket::new("other"));
    for (ends, starts) in [("blocker", "urgent"), ("urgent", "older"), ("older", "newer")] {
        line.drop_one(ends);
        assert_eq!(line.running(), ["capped", starts]);
    }
}

#[tokio::test(start_paused = true)]
async fn reservations_end_as_they_began_and_work_moves_at_a_ceiling_of_one() {
    let pool = PartitionPolicy::new(256)
        .reserved_slots(Class::System, 8)
        .reserved_share(Class::Interactive, 0.25);
    let (ceilings, feed) = watch::channel(CapacityRevision::new());
    let mut line = Line::of(
        Admission::with_feed(roomy(0).partition("pool", pool).build().unwrap(), feed).unwrap(),
    );
    for _ in 0..100 {
        for (ceiling, open_to_bulk) in [(256, 184), (64, 40), (1, 1)] {
            ceilings.send_modify(|revision| revision.set_ceiling("pool", ceiling));
            settle().await;
            // Work from before the change drains, and the backlog takes its place.
            let before = line.running().len();
            line.send(
                200 - line.admission.snapshot().queued(),
                Ticket::new("batch").class(Class::Bulk),
            );
            (0..before).for_each(|_| drop(line.take()));
            assert_eq!(line.running().len(), open_to_bulk);
        }
    }
    ceilings.send_modify(|revision| revision.set_ceiling("pool", 256));
    line.send(200, Ticket::new("batch").class(Class::Bulk));
    settle().await;
    line.send(100, Ticket::new("chat").class(Class::Interactive));
    line.send(100, Ticket::new("system").class(Class::System));
    assert_eq!(
        ["batch", "chat", "system"].map(|tenant| count(&line.running(), tenant)),
        [184, 64, 8]
    );
}

#[tokio::test(start_paused = true)]
async fn with_headroom_a_quiet_tenant_does_not_wait_for_hour_long_streams() {
    let mut line = Line::new(policy(8).headroom(2));
    line.send(40, Ticket::new("streamer"));
    assert_eq!(line.running().len(), 6);
    for _ in 0..6 {
        sleep(secs(600.0)).await;
        let _permits = ["quiet", "also quiet"]
            .map(|tenant| line.admission.try_acquire(Ticket::new(tenant)).unwrap());
    }
    line.send(2, Ticket::new("quiet"));
    assert_eq!(counts(&line.admission), (7, 35));
}

#[tokio::test(start_paused = true)]
async fn headroom_is_shared_by_weight_too() {
    let mut line = Line::blocked(roomy(1).headroom(1));
    line.send(100, Ticket::new("heavy").weight(3.0).group("g"));
    line.send(100, Ticket::new("light").group("g"));
    line.send(100, Ticket::new("loner"));
    let order = line.serve(80);
    assert_eq!(["heavy", "light", "loner"].map(|tenant| count(&order, tenant)), [30, 10, 40]);
}

#[tokio::test]
async fn observe_mode_admits_everything_and_counts_what_it_would_have_done() {
    use tower::{Layer, ServiceExt};
    let metrics = Metrics::install();
    let enforced = policy(2).tenant("banned", terms().blocked(true));
    let mut line = Line::new(enforced.clone());
    line.send(3, Ticket::new("acme"));
    line.admission.reconfigure(enforced.clone().observe(true).build().unwrap()).unwrap();
    line.send(2, Ticket::new("acme"));
    line.send(1, Ticket::new("banned"));
    let no_ticket = FairAdmissionLayer::new(line.admission.clone(), |(): &()| None);
    no_ticket
        .layer(tower::service_fn(async |()| Ok::<_, tower::BoxError>(())))
        .oneshot(())
        .await
        .unwrap();
    assert_eq!(
        (line.running().len(), line.admission.snapshot().partitions()[0].is_observing()),
        (6, true)
    );
    assert_eq!(
        ["would=wait", "would=refuse"].map(|would| metrics.sum("observed_total", &[would])),
        [2.0, 2.0]
    );

    line.admission.reconfigure(enforced.build().unwrap()).unwrap();
    line.send(1, Ticket::new("acme"));
    assert_eq!(counts(&line.admission), (6, 1));
}

#[tokio::test(start_paused = true)]
async fn a_throttle_lifts_on_time_with_no_other_traffic() {
    let line = Line::new(policy(2));
    let _held =
        ["acme", "acme"].map(|tenant| line.admission.try_acquire(Ticket::new(tenant)).unwrap());
    let (waiter, start) =
        (tokio::spawn(line.admission.acquire(Ticket::new("acme"))), Instant::now());
    settle().await;
    line.admission.set_override("acme", Override::throttle(1).expires_in(secs(60.0)));
    line.admission.reconfigure(policy(8).build().unwrap()).unwrap();
    let snapshot = line.admission.snapshot();
    let shown: Vec<_> = snapshot
        .overrides()
        .iter()
        .map(|o| (o.tenant(), o.max_in_flight(), o.expires_in()))
        .collect();
    assert_eq!(shown, [("acme", 1, Some(secs(60.0)))]);
    let _permit = tokio::time::timeout(secs(100.0), waiter).await.unwrap().unwrap().unwrap();
    assert_eq!(start.elapsed(), secs(60.001));
    assert!(line.admission.snapshot().overrides().is_empty());
}

#[test]
fn a_block_reaches_new_partitions_and_evicts_only_if_asked() {
    let mut line = Line::blocked(policy(1));
    line.send(2, Ticket::new("acme"));
    line.admission.set_override("acme", Override::block());
    line.send_as("new", Ticket::new("acme"));
    line.expect_rejected(&[("new", Blocked)]);
    assert_eq!(line.serve(1), ["acme"]);
    line.admission.set_override("acme", Override::block().evict_queued());
    line.expect_rejected(&[("acme", Blocked)]);

    line.admission
        .reconfigure(Policy::builder().partition("new", PartitionPolicy::new(1)).build().unwrap())
        .unwrap();
    line.send(1, Ticket::new("acme"));
    line.expect_rejected(&[("acme", Blocked)]);
    line.admission.remove_override("acme");
    line.send(2, Ticket::new("acme"));
    line.admission.set_override("acme", Override::throttle(1).evict_queued());
    line.expect_rejected(&[("acme", Displaced)]);
}

#[test]
fn the_snapshot_gives_each_tenant_its_fair_share_of_what_is_asked_for() {
    let mut line = Line::new(policy(20).group("g", 3.0));
    drop(line.admission.try_acquire(Ticket::new("gone")));
    line.send(40, Ticket::new("heavy member").group("g").weight(2.0));
    line.send(30, Ticket::new("light member").group("g"));
    line.send(20, Ticket::new("loner").weight(2.0));
    line.send(3, Ticket::new("modest member").group("g").weight(9.0));
    line.send(5, Ticket::new("modest").weight(9.0));
    let snapshot = line.admission.snapshot();
    let tenants = snapshot.partitions()[0].top_tenants();
    assert_eq!(tenants.len(), 6);
    for (tenant, expected) in tenants.iter().zip([0.2, 0.1, 0.3, 0.25, 0.15, 0.0]) {
        assert_near(tenant.fair_share(), expected, 1e-9);
    }
}

#[test]
fn reservations_that_add_up_to_too_much_go_to_the_higher_class_and_leave_a_slot() {
    let mut line =
        Line::new(policy(6).reserved_slots(Class::System, 4).reserved_slots(Class::Interactive, 4));
    line.send(6, Ticket::new("batch").class(Class::Bulk));
    line.send(6, Ticket::new("chat").class(Class::Interactive));
    assert_eq!(line.running(), ["batch", "chat"]);
}

#[tokio::test(start_paused = true)]
async fn try_acquire_may_take_headroom() {
    let mut line = Line::new(policy(4).headroom(2));
    line.send(10, Ticket::new("hog"));
    assert_eq!(line.running().len(), 2);
    let now = |tenant| line.admission.try_acquire(Ticket::new(tenant));
    let permits = ["hog", "a", "a", "b", "c"].map(now);
    assert_eq!(permits.each_ref().map(Result::is_ok), [false, true, false, true, false]);
}

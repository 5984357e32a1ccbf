//! The cases that a FIFO queue, or a simpler fair one, gets wrong.

use tower_fair_admission::{Charge, Class, ProfilePolicy, TenantPolicy, Ticket};

use crate::support::{assert_near, policy, secs};
use crate::workload::{Served, Source, run};

fn busy(tenant: &str) -> Source {
    Source::busy(Ticket::new(tenant))
}

fn minted() -> Source {
    Source::minting(|number| Ticket::new(format!("minted-{number}")))
}

#[track_caller]
fn assert_slots(served: &[Served], expected: &[f64], tolerance: f64) {
    assert_eq!(served.len(), expected.len());
    for (served, &expected) in served.iter().zip(expected) {
        assert_near(served.slots, expected, tolerance);
    }
}

fn quiet_tenants_survive(noisy: usize) {
    let quiet = (0..4).map(|n| busy(&format!("quiet-{n}")).per_second(0.8));
    let flood = (0..noisy).map(|n| busy(&format!("noisy-{n}")).per_second(160.0 / noisy as f64));
    let served = run(policy(16).queue_budget(256), 5.0..300.0, quiet.chain(flood));
    for quiet in &served[..4] {
        assert_eq!(quiet.rejected, 0);
        assert!(quiet.p99_wait() <= 1.0, "p99 wait {}", quiet.p99_wait());
    }
    assert!(served.iter().map(|served| served.slots).sum::<f64>() >= 0.99 * 16.0);
}

#[test]
fn quiet_tenants_survive_a_noisy_neighbour() {
    quiet_tenants_survive(1);
}

#[test]
fn quiet_tenants_survive_a_noisy_gang() {
    quiet_tenants_survive(8);
}

#[test]
fn a_quiet_tenant_goes_first_among_more_noisy_ones_than_slots() {
    let flood = (0..100).map(|n| busy(&format!("noisy-{n}")).clients(4));
    let served = run(
        policy(16),
        60.0..3000.0,
        [busy("quiet").per_second(0.04).from(60.0)].into_iter().chain(flood),
    );
    // A turn round all the noisy tenants takes over 6 s.
    assert!(served[0].p99_wait() <= 1.0, "p99 wait {}", served[0].p99_wait());
}

#[test]
fn slots_follow_weights() {
    let weighted = (1..=4).fold(policy(10), |policy, n| {
        policy.tenant(n.to_string(), TenantPolicy::new().weight(n.into()))
    });
    let served = run(weighted, 20.0..320.0, ["1", "2", "3", "4"].map(busy));
    assert_slots(&served, &[1.0, 2.0, 3.0, 4.0], 0.01);
}

#[test]
fn weights_hold_when_finer_than_slots() {
    let sources = [Source::busy(Ticket::new("a").weight(9.0)), busy("b")];
    assert_slots(&run(policy(2), 20.0..1020.0, sources), &[1.8, 0.2], 0.01);
}

#[test]
fn slow_requests_do_not_crowd_out_fast_ones() {
    let served = run(policy(16), 60.0..360.0, [busy("slow").hold(10.0), busy("fast").hold(0.1)]);
    assert_slots(&served, &[8.0, 8.0], 0.02);
}

#[test]
fn a_late_joiner_gets_its_share_at_once_and_no_more() {
    let served = run(policy(16), 302.0..330.0, [busy("first"), busy("second").from(300.0)]);
    assert_slots(&served, &[8.0, 8.0], 0.05);
}

#[test]
fn a_tenant_under_its_share_banks_nothing() {
    let sources =
        [busy("first"), busy("second").clients(2), busy("second").clients(38).from(300.0)];
    let served = run(policy(16), 302.0..330.0, sources);
    assert_near(served[0].slots, 8.0, 0.05);
    assert_near(served[1].slots + served[2].slots, 8.0, 0.05);
}

#[test]
fn a_wrong_estimate_gains_and_loses_nothing() {
    for estimate in [1, 20_000] {
        let declares =
            |tenant, cost| Source::busy(Ticket::new(tenant).cost(cost)).settles(|_| 1000);
        let served = run(
            policy(16).charge(Charge::Cost),
            100.0..400.0,
            [declares("right", 1000), declares("wrong", estimate)],
        );
        assert_slots(&served, &[8.0, 8.0], 0.02);
    }
}

#[test]
fn debt_survives_a_pause() {
    let large = Source::busy(Ticket::new("large").cost(100)).clients(1).pause(0.01);
    let served =
        run(policy(1).charge(Charge::Cost), 100.0..5100.0, [large, busy("small").clients(8)]);
    assert_near(served[0].waits.len() as f64 * 100.0, served[1].waits.len() as f64, 0.05);
}

#[test]
fn minted_ids_share_one_group() {
    let policy =
        policy(8).queue_budget(128).other_weight(1.0).tenant("listed", TenantPolicy::new());
    assert_slots(
        &run(policy, 20.0..320.0, [busy("listed"), minted().per_second(80.0)]),
        &[4.0, 4.0],
        0.02,
    );
}

#[test]
fn minted_ids_do_not_starve_a_steady_tenant() {
    for (weight, hold) in [(1.0, 1.0), (10.0, 1.0), (1.0, 0.05), (1.0, 10.0)] {
        let steady = Source::busy(Ticket::new("steady").weight(weight)).hold(hold);
        let served = run(policy(8), 60.0..1260.0, [steady, minted().clients(31)]);
        let fair = 8.0 * weight / (31.0 + weight);
        assert!(
            served[0].slots >= fair / 2.0,
            "{} of {fair} at weight {weight}, hold {hold}",
            served[0].slots
        );
    }
}

#[test]
fn a_group_is_one_share_however_many_are_in_it() {
    let member = |tenant: String, group| Source::busy(Ticket::new(tenant).group(group)).clients(10);
    let crowd = (0..8).map(|n| member(format!("member-{n}"), "eight"));
    let served =
        run(policy(8), 20.0..620.0, [member("alone".into(), "one")].into_iter().chain(crowd));
    assert_slots(&served, &[4.0, 0.5, 0.5, 0.5, 0.5, 0.5, 0.5, 0.5, 0.5], 0.02);
}

fn promotion_is_bounded(interactive_hold: f64, bulk_hold: f64) {
    let in_class = |tenant, class| Source::busy(Ticket::new(tenant).class(class));
    let sources = [
        in_class("chat", Class::Interactive).hold(interactive_hold),
        in_class("batch", Class::Bulk).hold(bulk_hold),
    ];
    let share =
        run(policy(10).starvation_threshold(secs(5.0)), 100.0..700.0, sources)[1].slots / 10.0;
    assert!((0.05..=0.11).contains(&share), "bulk held {share}");
}

#[test]
fn a_starved_class_gets_about_a_tenth() {
    promotion_is_bounded(1.0, 1.0);
}

#[test]
fn long_promoted_work_still_holds_only_a_tenth() {
    promotion_is_bounded(0.1, 60.0);
}

#[test]
fn a_whale_leaves_no_wake() {
    let whale = Source::busy(Ticket::new("whale").cost(1_000_000)).until(50.0);
    let sources = [whale, busy("early").from(40.0), busy("late").from(100.0)]
        .map(|source| source.clients(20));
    assert_slots(
        &run(policy(4).charge(Charge::Cost), 120.0..300.0, sources)[1..],
        &[2.0, 2.0],
        0.02,
    );
}

#[test]
fn a_flood_of_minted_whales_leaves_no_wake() {
    let whales = Source::minting(|number| Ticket::new(format!("whale-{number}")).cost(1_000_000))
        .until(50.0);
    let sources =
        [whales, busy("early"), busy("late").from(100.0)].map(|source| source.clients(20));
    assert_slots(
        &run(policy(4).charge(Charge::Cost), 200.0..400.0, sources)[1..],
        &[2.0, 2.0],
        0.02,
    );
}

#[test]
fn slow_requests_leave_no_wake() {
    let sources = [
        busy("slow").hold(60.0).until(1000.0),
        busy("early").hold(0.1).from(1700.0),
        busy("late").hold(0.1).from(1800.0),
    ];
    assert_slots(&run(policy(4), 1820.0..1900.0, sources)[1..], &[2.0, 2.0], 0.02);
}

#[test]
fn a_low_weight_waiter_does_not_keep_its_profile_first() {
    let skewed = ProfilePolicy::new().tenant_weight("heavy", 100.0);
    let policy = policy(8)
        .queue_timeout(secs(30.0))
        .profile("skewed", skewed)
        .profile("plain", ProfilePolicy::new());
    let source = |tenant, profile| Source::busy(Ticket::new(tenant).profile(profile));
    let served = run(
        policy,
        60.0..660.0,
        [source("heavy", "skewed"), source("light", "skewed"), source("other", "plain")],
    );
    assert_eq!(served[2].rejected, 0);
    assert!(served[2].slots >= 8.0 / 3.0, "the other profile held {}", served[2].slots);
    assert!(served[0].slots > 50.0 * served[1].slots);
}

//! Users and components inside one tenant.

use tower_fair_admission::{Charge, Policy, PolicyBuilder, TenantPolicy, Ticket};

use crate::support::{assert_near, policy, seeds};
use crate::workload::{Source, run_seeded, slots};

fn user(name: impl AsRef<str>) -> Ticket {
    Ticket::new("acme").subtenant(name)
}

#[test]
fn a_script_does_not_lock_out_its_colleague() {
    let capped = TenantPolicy::new().max_in_flight(4);
    let policies: [(PolicyBuilder, f64); 6] = [
        (policy(16), 16.0),
        (policy(2).charge(Charge::Cost), 2.0),
        (policy(16).queue_budget(20), 16.0),
        (policy(16).headroom(2).other_weight(1.0), 14.0),
        (policy(160).default_tenant(capped), 4.0),
        (Policy::auto().capacity(16), 16.0),
    ];
    // Either of the two may be the one without a name.
    let pairs = [
        [user("script"), user("web")],
        [Ticket::new("acme"), user("web")],
        [user("script"), Ticket::new("acme")],
    ];
    for ((policy, usable), seed) in
        policies.iter().flat_map(|it| seeds(1).map(move |seed| (it, seed)))
    {
        for [script, colleague] in pairs.clone() {
            let script = Source::busy(script).per_second(50.0 * usable).hold(0.1);
            let colleague = Source::busy(colleague).per_second(1.0).hold(0.1);
            let served = run_seeded(seed, policy.clone(), 5.0..45.0, [script, colleague]);
            assert!(served[0].rejected > 0 && slots(&served) > 0.95 * usable, "{policy:?}");
            assert_eq!(served[1].rejected, 0, "{policy:?}");
            assert!(served[1].p99_wait() < 0.2, "{} under {policy:?}", served[1].p99_wait());
        }
    }
}

#[test]
fn more_subtenants_gain_a_tenant_nothing() {
    for (cap, expected) in [(usize::MAX, [20.0, 2.0]), (5, [5.0, 17.0])] {
        let policy = policy(22)
            .tier("pro", TenantPolicy::new().weight(10.0).max_in_flight(cap))
            .tier("free", TenantPolicy::new());
        for (counts, seed) in [[30, 30], [u64::MAX; 2], [1, u64::MAX]]
            .into_iter()
            .flat_map(|it| seeds(1).map(move |seed| (it, seed)))
        {
            let source = |(tier, count): (&'static str, u64)| {
                Source::minting(move |n| {
                    Ticket::new(tier).tier(tier).subtenant((n % count).to_string())
                })
                .clients(60)
            };
            let served = run_seeded(
                seed,
                policy.clone(),
                20.0..220.0,
                ["pro", "free"].into_iter().zip(counts).map(source),
            );
            served
                .iter()
                .zip(expected)
                .for_each(|(served, share)| assert_near(served.slots, share, 0.03));
        }
    }
}

#[test]
fn a_component_that_slows_down_leaves_the_other_its_half() {
    let capped = |slots| policy(100).default_tenant(TenantPolicy::new().max_in_flight(slots));
    for (policy, half) in [(policy(16), 8.0), (policy(4), 2.0), (capped(16), 8.0), (capped(3), 1.5)]
    {
        for seed in seeds(1) {
            let sources = [
                Source::busy(user("search")).hold(0.02).clients(20),
                Source::busy(user("reports")).hold(0.02).clients(20).until(10.0),
                Source::busy(user("reports")).hold(2.0).clients(200).from(10.0),
            ];
            let served = run_seeded(seed, policy.clone(), 20.0..120.0, sources);
            assert_near(served[0].slots, half, 0.05);
            assert_eq!(served[0].rejected, 0);
        }
    }
}

#[test]
fn subtenants_share_by_settled_cost() {
    let sources = [
        Source::busy(user("dear")).clients(20).settles(|_| 3_000),
        Source::busy(user("cheap").cost(50_000)).clients(20).settles(|_| 1_000),
    ];
    let served = run_seeded(0, policy(8).charge(Charge::Cost), 200.0..800.0, sources);
    assert_near(served[1].slots / served[0].slots, 3.0, 0.05);
}

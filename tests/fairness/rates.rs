//! Rates under load.

use tower_fair_admission::{Charge, Class, Policy, Rate, TenantPolicy, Ticket};

use crate::support::{assert_near, policy, secs, seeds};
use crate::workload::{Source, run_seeded};

#[test]
fn a_busy_tenant_gets_its_rate_and_delays_nobody() {
    for (per_second, seed) in
        [5, 50, 500].into_iter().flat_map(|it| seeds(1).map(move |seed| (it, seed)))
    {
        let by_requests = TenantPolicy::new().request_rate(Rate::new(per_second, secs(1.0)));
        // Each request is estimated at 20, and settled at 1,000.
        let by_cost = TenantPolicy::new().cost_rate(Rate::new(1_000 * per_second, secs(1.0)));
        let length = 20_000.0 / per_second as f64;
        for (policy, limited) in [
            (policy(200), by_requests),
            (policy(200), by_cost.clone()),
            (Policy::auto().charge(Charge::Cost), by_cost),
        ] {
            let sources = [
                Source::busy(Ticket::new("limited").cost(20))
                    .hold(0.05)
                    .clients(60)
                    .retry(0.5)
                    .settles(|_| 1_000),
                Source::busy(Ticket::new("free")).hold(0.05).per_second(2.0),
            ];
            let is_auto = format!("{policy:?}").contains("is_auto: true");
            let served =
                run_seeded(seed, policy.tenant("limited", limited), 20.0..20.0 + length, sources);
            assert_near(served[0].waits.len() as f64 / length, per_second as f64, 0.02);
            // A probe of the ceiling may hold a request back for a moment.
            assert!(
                served[1].rejected == 0
                    && served[1].waits.last() <= Some(if is_auto { &0.2 } else { &0.0 })
            );
        }
    }
}

#[test]
fn a_partitions_rate_is_shared_by_weight() {
    for (per_second, hold, charge) in [
        (80, 0.05, Charge::SlotTime),
        (8, 0.002, Charge::SlotTime),
        (800, 0.05, Charge::Cost),
        (80, 0.5, Charge::SlotTime),
    ] {
        for seed in seeds(1) {
            let (rate, length) = (Rate::new(per_second, secs(1.0)), 16_000.0 / per_second as f64);
            let sources = [1.0, 2.0, 5.0].map(|weight| {
                Source::busy(Ticket::new(weight.to_string()).weight(weight)).hold(hold).clients(60)
            });
            let served = run_seeded(
                seed,
                policy(200).request_rate(rate).charge(charge),
                30.0..30.0 + length,
                sources,
            );
            for (served, share) in served.iter().zip([2_000.0, 4_000.0, 10_000.0]) {
                // Each client's last request is still waiting.
                assert_near(served.waits.len() as f64 + 60.0, share, 0.03);
            }
        }
    }
}

#[test]
fn under_a_partitions_rate_classes_go_first_and_a_large_request_is_not_starved() {
    let sources = [
        Source::busy(Ticket::new("small").cost(10)).hold(0.01),
        Source::busy(Ticket::new("large").cost(800)).hold(0.01).clients(4),
        Source::busy(Ticket::new("urgent").cost(10).class(Class::Interactive))
            .hold(0.01)
            .per_second(2.0),
    ];
    let served = run_seeded(
        0,
        policy(100).charge(Charge::Cost).cost_rate("1000/s".parse().unwrap()),
        20.0..420.0,
        sources,
    );
    assert_near(80.0 * served[1].waits.len() as f64, served[0].waits.len() as f64, 0.03);
    assert!(served[2].p99_wait() < 0.03, "{}", served[2].p99_wait());
}

#[test]
fn time_spent_over_a_rate_earns_no_credit() {
    let slow = TenantPolicy::new().request_rate("1/s".parse().unwrap());
    let sources = [
        Source::busy(Ticket::new("acme").tier("slow")).until(100.0).clients(4),
        Source::busy(Ticket::new("acme")).from(110.0),
        Source::busy(Ticket::new("rival")),
    ];
    let served = run_seeded(0, policy(20).tier("slow", slow), 113.0..133.0, sources);
    assert_near(served[1].slots, 10.0, 0.05);
}

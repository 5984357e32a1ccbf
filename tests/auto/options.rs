//! `Policy::auto()` with the other options on. Slots that an option keeps free must not count as load.

use tower_fair_admission::{Charge, Class, Policy, PolicyBuilder, TenantPolicy};

use crate::bed::Arrivals::{Closed, Open};
use crate::bed::{Outcome, Scenario, Traffic, Work};
use crate::misses::Misses;

fn options() -> [(&'static str, PolicyBuilder); 6] {
    let all = |policy: PolicyBuilder| {
        policy.headroom(2).reserved_share(Class::System, 0.2).preemption(Some(Class::Interactive))
    };
    [
        ("headroom", Policy::auto().headroom(4)),
        ("reserved slots", Policy::auto().reserved_slots(Class::System, 12)),
        ("a reserved share", Policy::auto().reserved_share(Class::System, 0.5)),
        ("preemption", Policy::auto().preemption(Some(Class::Interactive))),
        ("caps", Policy::auto().default_tenant(TenantPolicy::new().max_in_flight(40))),
        ("several", all(Policy::auto().charge(Charge::Cost).capacity(500))),
    ]
}

#[test]
fn under_overload_the_backend_is_full_and_the_quiet_are_served() {
    let mut misses = Misses::default();
    for (name, policy) in options() {
        for (slots, hogs) in [(16, 2), (48, 20)] {
            let traffic = [
                Traffic::new(Open(25.0 * slots as f64), Work::usual(0.1)).tenants(hogs),
                Traffic::new(Open(4.0), Work::usual(0.1)).tenants(10),
                Traffic { class: Class::Interactive, ..Traffic::new(Open(4.0), Work::usual(0.1)) },
            ];
            let scenario = Scenario::pool(slots, traffic.map(|it| it.patience(2.0)), 20.0..50.0);
            let what = |figure| format!("{name} before {slots} slots: {figure}");
            let runs = Misses::runs(|seed| scenario.run(policy.clone(), seed));
            misses.at_least(0.9, &what("goodput"), |seed| scenario.goodput(&runs[&seed]));
            misses.at_most(2.0, &what("slowdown"), |seed| runs[&seed][0].slowdown());
            misses.at_least(0.97, &what("quiet served"), |seed| {
                Outcome::total(&runs[&seed][1..]).served()
            });
        }
    }
    misses.assert_none();
}

#[test]
fn a_healthy_backend_is_left_alone() {
    let mut misses = Misses::default();
    for (name, policy) in options() {
        let traffic = [
            Traffic::new(Closed(12), Work::usual(0.2)).tenants(1),
            Traffic::new(Open(40.0), Work::usual(0.2)).tenants(2),
            Traffic { class: Class::Interactive, ..Traffic::new(Open(20.0), Work::usual(0.2)) },
        ];
        let scenario = Scenario::pool(100, traffic, 0.0..40.0);
        let runs = Misses::runs(|seed| Outcome::total(&scenario.run(policy.clone(), seed)));
        misses.at_least(0.999, &format!("{name}: served"), |seed| runs[&seed].served());
        misses.at_most(2.0, &format!("{name}: p99"), |seed| {
            runs[&seed].latency(0.99) / Outcome::total(&scenario.run_unlimited(seed)).latency(0.99)
        });
    }
    misses.assert_none();
}

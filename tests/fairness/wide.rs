//! Requests that take several slots, beside ones that take one.

use tower_fair_admission::{Class, TenantPolicy, Ticket};

use crate::support::{assert_near, policy, seeds};
use crate::workload::{Source, run_seeded, slots};

#[test]
fn exports_get_equal_slot_time_and_leave_few_slots_idle() {
    for (capacity, width, singles, hold) in
        [(8, 2, 4, 1.0), (8, 3, 4, 1.0), (8, 4, 4, 1.0), (8, 4, 2, 10.0), (80, 8, 10, 1.0)]
    {
        for seed in seeds(1) {
            let exports = (0..4).map(|n| {
                Source::busy(Ticket::new(format!("export-{n}")).slots(width)).hold(hold).clients(4)
            });
            let others = (0..singles).map(|n| Source::busy(Ticket::new(n.to_string())).clients(12));
            let served = run_seeded(
                seed,
                policy(capacity),
                50.0 * hold..650.0 * hold,
                exports.chain(others),
            );
            let used = slots(&served);
            println!("{capacity} slots, exports of {width}: {:.3} in use", used / capacity as f64);
            assert!(used > 0.85 * capacity as f64, "{used} of {capacity}, with exports of {width}");
            served.iter().for_each(|one| assert_near(one.slots, used / served.len() as f64, 0.05));
        }
    }
}

#[test]
fn an_export_is_not_starved_by_any_option_or_class() {
    let policies = [
        policy(8),
        policy(8).headroom(2),
        policy(8).reserved_slots(Class::System, 3),
        policy(8).preemption(Class::Interactive),
        policy(8).default_tenant(TenantPolicy::new().max_in_flight(3)),
    ];
    for (policy, class) in policies
        .iter()
        .flat_map(|it| [Class::Bulk, Class::Default, Class::Interactive].map(|class| (it, class)))
    {
        let sources = [
            Source::busy(Ticket::new("acme").subtenant("export").class(class).slots(usize::MAX))
                .clients(1)
                .pause(20.0),
            Source::busy(Ticket::new("acme")).clients(10),
            Source::minting(|n| Ticket::new(n.to_string())).clients(10),
        ];
        let served = run_seeded(0, policy.clone(), 10.0..400.0, sources);
        assert!(
            served[0].waits.len() >= 5 && served[0].p99_wait() < 60.0,
            "{class}: {:?} under {policy:?}",
            served[0]
        );
        assert!(slots(&served[1..]) > 4.0, "{class} under {policy:?}");
    }
}

//! The steps of the incident guide in `docs/operations.md`.

use tokio::time::sleep;
use tower_fair_admission::{Override, PolicyBuilder, Reason, TenantPolicy, Ticket};

use crate::support::{Line, policy, secs};
use crate::workload::{Source, run, slots};

#[tokio::test(start_paused = true)]
async fn a_flood_stands_out_and_an_override_restrains_it() {
    let mut line = Line::new(policy(8).max_queued_requests_per_tenant(16));
    line.send(30, Ticket::new("scraper"));
    line.send(4, Ticket::new("acme"));
    line.expect_rejected(&[("scraper", Reason::TenantQueueFull); 6]);
    sleep(secs(1.0)).await;
    let snapshot = line.admission.snapshot();
    let top = &snapshot.partitions()[0].top_tenants()[0];
    assert_eq!((top.name(), top.queued(), top.recent_rejections()), ("scraper", 16, 6));

    line.admission.set_override("scraper", Override::throttle(2).expires_in(secs(3600.0)));
    (0..8).for_each(|_| line.drop_one("scraper"));
    assert_eq!(line.running().iter().filter(|tenant| *tenant == "scraper").count(), 2);
    line.admission.set_override("scraper", Override::block().evict_queued());
    line.expect_rejected(&[("scraper", Reason::Blocked); 14]);
    line.admission.remove_override("scraper");
    assert!(line.admission.try_acquire(Ticket::new("scraper")).is_ok());
}

/// The slots, of 16, that twenty customers hold during a flood of new ids.
fn customers_slots(policy: PolicyBuilder, customer: fn(Ticket) -> Ticket) -> f64 {
    let customers = (0..20).map(|n| Source::busy(customer(Ticket::new(format!("customer-{n}")))));
    let flood = Source::minting(|n| Ticket::new(format!("address-{n}")).group(format!("net-{n}")));
    let sources = customers.map(|source| source.clients(2)).chain([flood.clients(500)]);
    slots(&run(policy, 5.0..25.0, sources.map(|source| source.hold(0.1)))[..20])
}

#[test]
fn a_flood_of_new_ids_is_contained_whether_customers_are_known_by_tier_or_by_name() {
    let by_tier = policy(16).tier("paying", TenantPolicy::new());
    let by_name = (0..20)
        .fold(policy(16), |policy, n| policy.tenant(format!("customer-{n}"), TenantPolicy::new()));
    let step = |policy: PolicyBuilder| policy.other_weight(1.0).other_excludes_tiers(true);
    let in_tier = |ticket: Ticket| ticket.tier("paying");
    assert!(customers_slots(by_tier.clone(), in_tier) < 4.0);
    assert!(customers_slots(by_tier.clone().other_weight(1.0), in_tier) < 4.0);
    assert!(customers_slots(step(by_tier.clone()), in_tier) > 15.0);
    assert!(customers_slots(step(by_name), |ticket| ticket) > 15.0);
    assert!(customers_slots(step(by_tier), |ticket| ticket.tier("made up")) < 4.0);
}

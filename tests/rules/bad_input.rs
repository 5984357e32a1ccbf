//! No value on a ticket or a meter can cause a panic, a hang or a leak.

use std::time::Duration;

use proptest::collection::vec;
use proptest::option;
use proptest::prelude::*;
use proptest::sample::select;
use tower_fair_admission::{Charge, Class, PartitionPolicy, Policy, ProfilePolicy, Ticket};

use crate::support::{admission, counts, for_all, paused_runtime, secs};

fn name() -> impl Strategy<Value = String> {
    prop_oneof![
        select(&["", " ", "\0", "other", "default", "pool", "a\"\n{}"]).prop_map(String::from),
        (select(&["x", "é", "🦀"]), select(&[10, 38, 39, 240, 241, 65_536]))
            .prop_map(|(unit, count)| unit.repeat(count)),
        any::<String>(),
    ]
}

fn number() -> impl Strategy<Value = u64> {
    prop_oneof![select(&[0, 1, 1 << 32, (1 << 32) + 1, u64::MAX]), any::<u64>()]
}

fn ticket() -> impl Strategy<Value = Ticket> {
    let weight = prop_oneof![
        select(&[0.0, -0.0, f64::NAN, f64::INFINITY, f64::MIN_POSITIVE, f64::MAX]),
        proptest::num::f64::ANY
    ];
    let timeout = prop_oneof![
        select(&[Duration::ZERO, Duration::MAX]),
        number().prop_map(Duration::from_nanos),
        number().prop_map(Duration::from_secs)
    ];
    let class = select(&[Class::Bulk, Class::Default, Class::Interactive, Class::System]);
    ((name(), option::of(name()), name(), option::of(name())), class, number(), weight, timeout)
        .prop_map(|((tenant, partition, profile, group), class, cost, weight, timeout)| {
            let ticket = Ticket::new(tenant)
                .tier(&profile)
                .profile(profile)
                .class(class)
                .cost(cost)
                .weight(weight)
                .timeout(timeout);
            group
                .into_iter()
                .fold(partition.into_iter().fold(ticket, Ticket::partition), Ticket::group)
        })
}

#[test]
fn any_tickets_reach_an_outcome_and_leave_nothing_behind() {
    let charge = select(&[Charge::SlotTime, Charge::Cost]);
    for_all(
        (charge, vec((ticket(), number(), option::of(number())), 1..24)),
        |(charge, requests)| {
            let policy = Policy::builder()
                .partition("pool", PartitionPolicy::new(2))
                .profile("pool", ProfilePolicy::new());
            paused_runtime().block_on(async {
                let admission =
                    admission(policy.charge(charge).queue_budget(12).queue_timeout(Duration::MAX));
                let requests = requests.into_iter().map(|(ticket, metered, settled)| {
                    assert!(ticket.tenant().len() <= 240);
                    let acquire = admission.acquire(ticket);
                    async move {
                        match acquire.await {
                            Ok(permit) => {
                                (0..2).for_each(|_| permit.meter().add(metered));
                                tokio::time::sleep(secs(1.0)).await;
                                settled.into_iter().for_each(|cost| permit.meter().settle(cost));
                            }
                            Err(rejection) => {
                                assert!((secs(1.0)..=secs(60.0)).contains(&rejection.retry_after()))
                            }
                        }
                    }
                });
                tokio::time::timeout(secs(100.0), futures::future::join_all(requests))
                    .await
                    .unwrap();
                assert_eq!(counts(&admission), (0, 0));
                let snapshot = admission.snapshot();
                assert!(
                    snapshot.partitions()[0]
                        .top_tenants()
                        .iter()
                        .all(|tenant| (0.0..=1.0).contains(&tenant.recent_share()))
                );
            });
        },
    );
}

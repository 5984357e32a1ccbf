//! The random inputs. Few names and small limits make collisions and full queues common.

use std::sync::Arc;
use std::time::Duration;

use proptest::option::weighted;
use proptest::prelude::*;
use proptest::sample::select;

use super::reference::RATE_LIMITED;
use super::shards::SHARDS;
use crate::policy::{Charge, Limits, Rules};
use crate::scheduler::{Outcome, SpareSlots};
use crate::ticket::PerClass;
use crate::{Class, Policy, PolicyBuilder, ProfilePolicy, Rate, TenantPolicy, Ticket};

/// A number picks among the requests that the operation can apply to.
#[derive(Clone, Debug)]
pub(super) enum Operation {
    Arrive(Ticket),
    TryRun(Ticket),
    /// Starts on the shard with this number if it can, and otherwise borrows for it.
    OnShard(usize, Ticket),
    Adopt(Ticket),
    Poll(usize),
    Collect(usize),
    Cancel(usize),
    Meter(usize, u64),
    Conclude(usize, Outcome),
    Hold(usize),
    Release(usize),
    Wait(u64),
    Revise(Option<usize>),
    Reconfigure(Box<Setup>),
    Progress(usize),
    Override {
        tenant: &'static str,
        max_in_flight: Option<u32>,
        lifetime: Duration,
        evict: bool,
    },
    Share {
        spare: Option<SpareSlots>,
        cap: Option<u32>,
    },
    Close,
}

#[derive(Clone, Debug)]
pub(super) struct Setup(PolicyBuilder);

/// What stays the same throughout a run.
#[derive(Clone, Copy, Debug)]
pub(super) struct Constants {
    charge: Charge,
    rate: Option<Rate>,
    pub(super) has_subtenants: bool,
    /// Whether there are often free slots, which shards need.
    pub(super) is_calm: bool,
}

pub(super) fn constants() -> impl Strategy<Value = Constants> {
    let rate = (select(&[5, 50, 1000]), 1..4u64)
        .prop_map(|(millis, burst)| Rate::new(1, Duration::from_millis(millis)).burst(burst));
    let sometimes = || proptest::bool::weighted(0.3);
    (select(&[Charge::Cost, Charge::SlotTime]), weighted(0.3, rate), sometimes(), sometimes())
        .prop_map(|(charge, rate, has_subtenants, is_calm)| Constants {
            charge,
            rate,
            has_subtenants,
            is_calm,
        })
}

impl Setup {
    pub(super) fn build(
        &self,
        Constants { charge, rate, is_calm, .. }: Constants,
    ) -> (Arc<Rules>, Limits) {
        let limit = |policy: PolicyBuilder, rate| {
            policy.tenant(RATE_LIMITED, TenantPolicy::new().request_rate(rate))
        };
        let policy = if is_calm {
            self.0.clone().capacity(20).max_tracked_tenants(100)
        } else {
            self.0.clone()
        };
        let rules = rate.into_iter().fold(policy.charge(charge), limit).build().unwrap().rules;
        let limits = rules.partitions.at(0).clone();
        (rules, limits)
    }
}

/// Powers of two, so that the reference's arithmetic is exact.
fn weight() -> impl Strategy<Value = f64> {
    select(&[0.5, 1.0, 2.0, 4.0])
}

fn duration() -> impl Strategy<Value = Duration> {
    prop_oneof![4 => select(&[0, 3, 50, 400, 5000]).prop_map(Duration::from_millis), 2 => Just(Duration::MAX)]
}

fn cost() -> impl Strategy<Value = u64> {
    select(&[0, 1, 1, 7, 1000, u64::MAX])
}

fn ticket() -> impl Strategy<Value = Ticket> {
    let names = (
        select(&["a", "a", "a", "b", "b", "c", "d", "e"]),
        weighted(0.4, select(&["p", "q"])),
        weighted(0.3, select(&["g", "h"])),
        weighted(0.7, select(&["u", "u", "v"])),
    );
    (
        names,
        select(&Class::ALL),
        cost(),
        weighted(0.2, weight()),
        weighted(0.2, duration()),
        weighted(0.3, select(&["free", "pro"])),
    )
        .prop_map(
            |((tenant, profile, group, subtenant), class, cost, weight, timeout, tier)| {
                let mut ticket = Ticket::new(tenant).class(class).cost(cost);
                ticket = profile.into_iter().fold(ticket, Ticket::profile);
                ticket = group.into_iter().fold(ticket, Ticket::group);
                ticket = subtenant.into_iter().fold(ticket, Ticket::subtenant);
                ticket = tier.into_iter().fold(ticket, Ticket::tier);
                ticket = weight.into_iter().fold(ticket, Ticket::weight);
                timeout.into_iter().fold(ticket, Ticket::timeout)
            },
        )
}

/// Each option is on in about one policy in five.
pub(super) fn setup() -> impl Strategy<Value = Setup> {
    const OPTIONS: [fn(PolicyBuilder, usize) -> PolicyBuilder; 10] = [
        |policy, n| policy.default_tenant(TenantPolicy::new().max_in_flight(10 * n)),
        |policy, n| {
            policy
                .tier("free", TenantPolicy::new().max_in_flight(n).max_class(Class::Default))
                .tier("pro", TenantPolicy::new().max_queued(n))
        },
        |policy, n| {
            policy
                .tier("pro", TenantPolicy::new().max_in_flight(4))
                .default_tenant(TenantPolicy::new().max_in_flight(n))
        },
        |policy, _| policy.tenant("c", TenantPolicy::new().blocked(true)),
        |policy, n| policy.reserved_slots(Class::Interactive, n).reserved_share(Class::Bulk, 0.25),
        |policy, n| policy.headroom(n),
        |policy, n| policy.preemption(Class::ALL[n]),
        |policy, _| policy.preemption(Class::Interactive),
        |policy, n| policy.idle_timeout(Duration::from_millis(20 * n as u64)),
        |policy, n| policy.observe(n == 1),
    ];
    (plain_policy(), proptest::collection::vec(weighted(0.2, 1..=3usize), OPTIONS.len())).prop_map(
        |(policy, sizes)| {
            let chosen =
                OPTIONS.into_iter().zip(sizes).filter_map(|(option, size)| Some((option, size?)));
            Setup(chosen.fold(policy, |policy, (option, size)| option(policy, size)))
        },
    )
}

fn plain_policy() -> impl Strategy<Value = PolicyBuilder> {
    let sizes = (
        select(&[0, 1, 1, 2, 4, 8, 30]),
        select(&[0, 3, 10, 20, 100]),
        select(&[1, 3, 8, 100]),
        select(&[0, 2, 100]),
    );
    let waiting = (
        duration(),
        duration(),
        duration(),
        select(&[0.0, 0.1, 0.5]),
        proptest::bool::weighted(0.85),
    );
    let names = (
        weighted(0.4, weight()),
        weighted(0.4, weight()),
        weighted(0.2, weight()),
        select(&["", "p", "q", "pq", "qp"]),
    );
    (sizes, waiting, names).prop_map(|(sizes, waiting, (listed, group, other, profiles))| {
        let mut policy = Policy::builder()
            .capacity(sizes.0)
            .queue_budget(sizes.1)
            .max_queued_requests_per_tenant(sizes.2)
            .max_tracked_tenants(sizes.3)
            .queue_timeout(waiting.0.max(Duration::from_millis(50)))
            .class_queue_timeout(Class::Interactive, waiting.1)
            .starvation_threshold(waiting.2)
            .promotion_share(waiting.3)
            .displacement(waiting.4);
        if let Some(weight) = listed {
            policy = policy.tenant("a", TenantPolicy::new().weight(weight));
        }
        if let Some(weight) = group {
            policy = policy.group("g", weight).tenant("b", TenantPolicy::new().group("g"));
        }
        policy = other.into_iter().fold(policy, PolicyBuilder::other_weight);
        profiles
            .chars()
            .fold(policy, |policy, name| policy.profile(name.to_string(), ProfilePolicy::new()))
    })
}

pub(super) fn operation() -> impl Strategy<Value = Operation> {
    let nth = || 0..64usize;
    let outcome = prop_oneof![cost().prop_map(Outcome::Settled), Just(Outcome::Refunded)];
    let spare = (0..3usize, [0..2usize, 0..1, 0..3, 0..1])
        .prop_map(|(headroom, reserved)| SpareSlots { headroom, reserved: PerClass(reserved) });
    prop_oneof![
            360 => ticket().prop_map(Operation::Arrive),
            10 => ticket().prop_map(Operation::TryRun),
            200 => (0..SHARDS, select(&["a", "a", "a", "a", "b", "d"]), weighted(0.1, ticket()))
                .prop_map(|(shard, tenant, odd)| Operation::OnShard(shard, odd.unwrap_or(Ticket::new(tenant)))),
            5 => ticket().prop_map(Operation::Adopt),
            50 => nth().prop_map(Operation::Poll),
            160 => nth().prop_map(Operation::Collect),
            50 => nth().prop_map(Operation::Cancel),
            30 => (nth(), cost()).prop_map(|(nth, cost)| Operation::Meter(nth, cost)),
            40 => (nth(), outcome).prop_map(|(nth, outcome)| Operation::Conclude(nth, outcome)),
            10 => nth().prop_map(Operation::Hold),
            190 => nth().prop_map(Operation::Release),
            60 => select(&[1, 3, 10, 47, 400, 90_000]).prop_map(Operation::Wait),
            20 => weighted(0.6, 0..6usize).prop_map(Operation::Revise),
            14 => setup().prop_map(|setup| Operation::Reconfigure(Box::new(setup))),
            30 => nth().prop_map(Operation::Progress),
    4 => (select(&["a", "b"]), weighted(0.7, 0..3u32), duration(), proptest::bool::ANY)
        .prop_map(|(tenant, max_in_flight, lifetime, evict)| Operation::Override { tenant, max_in_flight, lifetime, evict }),
    4 => (weighted(0.7, spare), weighted(0.7, 0..3u32)).prop_map(|(spare, cap)| Operation::Share { spare, cap }),
    1 => Just(Operation::Close),
        ]
}

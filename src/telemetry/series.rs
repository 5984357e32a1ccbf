//! Metric handles, registered once so that a request only has to add to them.

use std::sync::{Arc, OnceLock};
use std::time::{Duration, SystemTime};

use arc_swap::ArcSwap;
use metrics::{Counter, Gauge, Histogram, Label};

use super::named::NamedSeries;
use super::names;
use super::register::PartitionLabels;
use crate::decision::Decision;
use crate::name::Name;
use crate::policy::Rules;
use crate::rejection::Reason;
use crate::scheduler::{Event, Held, Kind, Labels, Occupancy, Pick};
use crate::ticket::{Class, PerClass};
use crate::unwind::contain;

struct ClassSeries {
    admitted: Counter,
    rejected: [Counter; Reason::ALL.len()],
    preempted: Counter,
    idle: Counter,
    would_wait: Counter,
    would_refuse: Counter,
    rejected_early: OnceLock<Counter>,
    cancelled: Counter,
    displacements: Counter,
    promotions: Counter,
    queue_wait: Histogram,
    queued: Gauge,
    in_flight: Gauge,
}

impl ClassSeries {
    fn new(scope: &PartitionLabels, class: Class) -> Self {
        let class = ("class", class.as_str());
        let labels = || scope.with(&[class]);
        let because = |reason: Reason| scope.with(&[class, ("reason", reason.as_str())]);
        Self {
            admitted: names::ADMITTED.counter(labels()),
            rejected: Reason::ALL.map(|reason| match reason {
                Reason::Idle => Counter::noop(),
                _ => names::REJECTED.counter(because(reason)),
            }),
            preempted: names::REVOKED.counter(because(Reason::Preempted)),
            idle: names::REVOKED.counter(because(Reason::Idle)),
            would_wait: names::OBSERVED.counter(scope.with(&[class, ("would", "wait")])),
            would_refuse: names::OBSERVED.counter(scope.with(&[class, ("would", "refuse")])),
            rejected_early: OnceLock::new(),
            cancelled: names::CANCELLED.counter(labels()),
            displacements: names::DISPLACEMENTS.counter(labels()),
            promotions: names::PROMOTIONS.counter(labels()),
            queue_wait: names::QUEUE_WAIT.histogram(labels()),
            queued: names::QUEUED.gauge(labels()),
            in_flight: names::IN_FLIGHT.gauge(labels()),
        }
    }

    #[inline]
    fn admit(&self, waited_seconds: f32) {
        self.admitted.increment(1);
        self.queue_wait.record(waited_seconds);
    }

    /// Gauges move by steps, because steps made outside the lock add up in any order.
    #[inline]
    fn give_up(&self, held: Held) {
        match held {
            Held::Nothing => {}
            Held::Place => self.queued.decrement(1),
            Held::Slot => self.in_flight.decrement(1),
        }
    }
}

/// The handles that do not depend on the policy.
struct Handles {
    classes: PerClass<ClassSeries>,
    exempt: Counter,
    unknown_partition: Counter,
    unknown_tier: OnceLock<Counter>,
    /// For the partition's rates, and for tenants'.
    over_rate: [OnceLock<Counter>; 2],
    upstream_refusals: OnceLock<Counter>,
    dropped_quotas: OnceLock<Counter>,
    capacity: Gauge,
    ceiling: Gauge,
}

impl Handles {
    fn new(scope: &PartitionLabels) -> Self {
        Self {
            classes: PerClass::from_fn(|class| ClassSeries::new(scope, class)),
            exempt: names::EXEMPT.counter(scope.with(&[])),
            unknown_partition: names::UNKNOWN_PARTITION.counter(scope.with(&[])),
            unknown_tier: OnceLock::new(),
            over_rate: Default::default(),
            upstream_refusals: OnceLock::new(),
            dropped_quotas: OnceLock::new(),
            capacity: names::CAPACITY.gauge(scope.with(&[])),
            ceiling: names::CEILING.gauge(scope.with(&[])),
        }
    }
}

/// The series that last as long as their partition.
pub(crate) struct PartitionSeries {
    pub(super) scope: PartitionLabels,
    /// The first handles are kept here, so that a request needs no reference count for them.
    first: Handles,
    named: NamedSeries,
    /// It is set once the series have been registered again.
    latest: OnceLock<ArcSwap<Handles>>,
}

impl PartitionSeries {
    pub(crate) fn new(rules: &Rules, partition: &Name) -> Self {
        let label = |key, name: &Name| Label::new(key, name.as_str().to_owned());
        let scope =
            PartitionLabels([label("admission", &rules.name), label("partition", partition)]);
        let (first, named) = (Handles::new(&scope), NamedSeries::new(&scope, rules));
        Self { scope, first, named, latest: OnceLock::new() }
    }

    /// The series for a new policy, unless those of the first policy fit it.
    pub(crate) fn relabel(&self, rules: &Rules) -> Option<NamedSeries> {
        let is_stale = !self.named.fits(rules) || self.latest.get().is_some();
        is_stale.then(|| NamedSeries::new(&self.scope, rules))
    }

    /// Registers the series again, all but those that `relabel` gives.
    pub(crate) fn register_again(&self) {
        let handles = Arc::new(Handles::new(&self.scope));
        self.latest.get_or_init(|| ArcSwap::new(handles.clone())).store(handles);
    }

    pub(crate) fn set_occupancy(&self, classes: PerClass<Occupancy>) {
        for class in Class::ALL {
            self.with(|handles| {
                handles.classes[class].in_flight.set(classes[class].in_flight as f64);
                handles.classes[class].queued.set(classes[class].queued as f64);
            });
        }
    }

    #[inline(always)]
    fn with(&self, record: impl FnOnce(&Handles)) {
        let latest = self.latest.get().map(ArcSwap::load);
        contain(|| record(latest.as_deref().map_or(&self.first, |handles| handles)));
    }

    #[inline]
    pub(crate) fn record(&self, event: &Event, relabelled: Option<&NamedSeries>) {
        self.with(|handles| {
            self.record_by_class(handles, event);
            relabelled.unwrap_or(&self.named).record(event);
        });
    }

    // These three stand for the events of a request that a shard runs.

    #[inline]
    pub(crate) fn record_start(&self, class: Class) {
        self.with(|handles| handles.classes[class].in_flight.increment(1));
    }

    #[inline]
    pub(crate) fn record_admission(
        &self,
        labels: Labels,
        cost: u64,
        relabelled: Option<&NamedSeries>,
    ) {
        self.with(|handles| {
            handles.classes[labels.class].admit(0.0);
            relabelled.unwrap_or(&self.named).admit(labels, cost, 0.0);
        });
    }

    #[inline]
    pub(crate) fn record_release(
        &self,
        labels: Labels,
        cost: u64,
        relabelled: Option<&NamedSeries>,
    ) {
        self.with(|handles| {
            handles.classes[labels.class].give_up(Held::Slot);
            relabelled.unwrap_or(&self.named).settle(labels, cost);
        });
    }

    #[inline]
    fn record_by_class(&self, handles: &Handles, event: &Event) {
        let class = &handles.classes[event.labels.class];
        match event.kind {
            Kind::Queued => class.queued.increment(1),
            Kind::Dispatched { from, pick } => {
                class.give_up(from);
                class.in_flight.increment(1);
                if pick == Pick::Promoted {
                    class.promotions.increment(1);
                }
            }
            Kind::Widened { slots } => class.in_flight.increment(slots),
            Kind::Admitted { waited_seconds, .. } => class.admit(waited_seconds),
            Kind::Rejected { from, reason } => {
                class.give_up(from);
                class.rejected[reason as usize].increment(1);
                if reason == Reason::Displaced {
                    class.displacements.increment(1);
                }
            }
            Kind::Cancelled { from } => {
                class.give_up(from);
                class.cancelled.increment(1);
            }
            Kind::Settled { .. } | Kind::Refunded => {}
            Kind::Released { .. } => class.give_up(Held::Slot),
            Kind::Revoked { reason } => {
                class.give_up(Held::Slot);
                if reason == Reason::Idle { &class.idle } else { &class.preempted }.increment(1);
            }
            Kind::Observed { blocked: true } => class.would_refuse.increment(1),
            Kind::Observed { blocked: false } => class.would_wait.increment(1),
            // Most policies never have these, so they get no series until they do.
            Kind::RejectedEarly => {
                let labels = || self.scope.with(&[("class", event.labels.class.as_str())]);
                class
                    .rejected_early
                    .get_or_init(|| names::REJECTED_EARLY.counter(labels()))
                    .increment(1);
            }
            Kind::OverRate { is_tenants } => {
                let of = if is_tenants { "tenant" } else { "partition" };
                let register = || names::OVER_RATE.counter(self.scope.with(&[("of", of)]));
                handles.over_rate[usize::from(is_tenants)].get_or_init(register).increment(1);
            }
            Kind::UpstreamRefusal => {
                let register = || names::UPSTREAM_REFUSALS.counter(self.scope.with(&[]));
                handles.upstream_refusals.get_or_init(register).increment(1);
            }
            Kind::UnknownTier => {
                let register = || names::UNKNOWN_TIER.counter(self.scope.with(&[]));
                handles.unknown_tier.get_or_init(register).increment(1);
            }
        }
    }

    pub(crate) fn count_exempt(&self) {
        self.with(|handles| handles.exempt.increment(1));
    }

    pub(crate) fn count_dropped_quotas(&self, count: u64) {
        let register = || names::QUOTAS_DROPPED.counter(self.scope.with(&[]));
        self.with(|handles| handles.dropped_quotas.get_or_init(register).increment(count));
    }

    pub(crate) fn count_unknown_partition(&self) {
        self.with(|handles| handles.unknown_partition.increment(1));
    }

    pub(crate) fn set_ceiling(&self, capacity: usize, ceiling: usize) {
        let slots = |count: usize| if count == usize::MAX { f64::INFINITY } else { count as f64 };
        self.with(|handles| handles.capacity.set(slots(capacity)));
        self.with(|handles| handles.ceiling.set(slots(ceiling)));
    }

    /// These series exist only with a feed. Revisions are rare enough to look them up each time.
    pub(crate) fn set_lapsed(&self, lapsed: bool) {
        contain(|| names::CEILING_LAPSED.gauge(self.scope.with(&[])).set(u8::from(lapsed)));
    }

    pub(crate) fn record_decision(&self, decision: Decision) {
        contain(|| {
            names::DECISIONS.counter(self.scope.with(&[("reason", decision.reason())])).increment(1)
        });
    }

    /// Says whether routes are limited, and counts the episodes that have `begun`.
    pub(crate) fn set_limiting(&self, is_limiting: bool, is_enforced: bool, begun: u64) {
        let labels =
            || self.scope.with(&[("mode", if is_enforced { "enforce" } else { "observe" })]);
        contain(|| names::EPISODES.counter(labels()).increment(begun));
        contain(|| names::LIMITING.gauge(labels()).set(u8::from(is_limiting)));
    }

    /// The age goes out as a timestamp, which stays right without a task to keep it so.
    pub(crate) fn set_adaptive_ceiling(&self, ceiling: usize, age: Duration) {
        let published = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().saturating_sub(age);
        contain(|| names::ADAPTIVE_CEILING.gauge(self.scope.with(&[])).set(ceiling as f64));
        contain(|| names::ADAPTIVE_CEILING_TIMESTAMP.gauge(self.scope.with(&[])).set(published));
    }
}

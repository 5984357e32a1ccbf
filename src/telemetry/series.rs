//! Metric handles, registered once so that a request only has to add to them.

use std::time::{Duration, SystemTime};

use metrics::{Counter, Gauge, Histogram, Label};

use super::named::NamedSeries;
use super::names;
use crate::decision::Decision;
use crate::name::Name;
use crate::policy::Rules;
use crate::rejection::Reason;
use crate::scheduler::{Claim, Event, Kind};
use crate::ticket::{Class, PerClass};

pub(super) const OTHER: &str = "other";

/// The labels that every series of a partition has.
pub(super) struct Scope([Label; 2]);

impl Scope {
    pub(super) fn with(&self, more: &[(&'static str, &str)]) -> Vec<Label> {
        let more = more.iter().map(|&(key, value)| Label::new(key, value.to_owned()));
        self.0.iter().cloned().chain(more).collect()
    }
}

struct ClassSeries {
    admitted: Counter,
    rejected: [Counter; Reason::ALL.len()],
    preempted: Counter,
    idle: Counter,
    would_wait: Counter,
    would_refuse: Counter,
    cancelled: Counter,
    displacements: Counter,
    promotions: Counter,
    queue_wait: Histogram,
    queued: Gauge,
    in_flight: Gauge,
}

impl ClassSeries {
    fn new(scope: &Scope, class: Class) -> Self {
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
            cancelled: names::CANCELLED.counter(labels()),
            displacements: names::DISPLACEMENTS.counter(labels()),
            promotions: names::PROMOTIONS.counter(labels()),
            queue_wait: names::QUEUE_WAIT.histogram(labels()),
            queued: names::QUEUED.gauge(labels()),
            in_flight: names::IN_FLIGHT.gauge(labels()),
        }
    }

    /// Gauges move by steps, because steps made outside the lock add up in any order.
    #[inline]
    fn give_up(&self, claim: Claim) {
        match claim {
            Claim::Nothing => {}
            Claim::Place => self.queued.decrement(1),
            Claim::Slot => self.in_flight.decrement(1),
        }
    }
}

pub(super) struct ProfileSeries {
    provisional_cost: Counter,
    settled_cost: Counter,
    refunds: Counter,
}

impl ProfileSeries {
    pub(super) fn new(scope: &Scope, profile: &str) -> Self {
        let labels = || scope.with(&[("profile", profile)]);
        Self {
            provisional_cost: names::PROVISIONAL_COST.counter(labels()),
            settled_cost: names::SETTLED_COST.counter(labels()),
            refunds: names::REFUNDS.counter(labels()),
        }
    }
}

/// The series that last as long as their partition.
pub(crate) struct PartitionSeries {
    pub(super) scope: Scope,
    classes: PerClass<ClassSeries>,
    other_profile: ProfileSeries,
    pub(crate) exempt: Counter,
    pub(crate) unknown_partition: Counter,
    capacity: Gauge,
    ceiling: Gauge,
}

impl PartitionSeries {
    pub(crate) fn new(admission: &Name, partition: &Name) -> Self {
        let label = |key, name: &Name| Label::new(key, name.as_str().to_owned());
        let scope = Scope([label("admission", admission), label("partition", partition)]);
        Self {
            classes: PerClass::from_fn(|class| ClassSeries::new(&scope, class)),
            other_profile: ProfileSeries::new(&scope, OTHER),
            exempt: names::EXEMPT.counter(scope.with(&[])),
            unknown_partition: names::UNKNOWN_PARTITION.counter(scope.with(&[])),
            capacity: names::CAPACITY.gauge(scope.with(&[])),
            ceiling: names::CEILING.gauge(scope.with(&[])),
            scope,
        }
    }

    /// `None` if the policy names nothing, which spares each request a reference count.
    pub(crate) fn named(&self, rules: &Rules) -> Option<NamedSeries> {
        NamedSeries::new(&self.scope, rules)
    }

    #[inline(always)]
    pub(crate) fn record(&self, event: &Event, named: Option<&NamedSeries>) {
        let class = &self.classes[event.tags.class];
        let profile =
            || named.and_then(|named| named.profile(event.tags)).unwrap_or(&self.other_profile);
        match event.kind {
            Kind::Queued => class.queued.increment(1),
            Kind::Dispatched { from, promoted } => {
                class.give_up(from);
                class.in_flight.increment(1);
                if promoted {
                    class.promotions.increment(1);
                }
            }
            Kind::Admitted { waited_seconds, cost } => {
                class.admitted.increment(1);
                class.queue_wait.record(waited_seconds);
                profile().provisional_cost.increment(cost);
            }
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
            Kind::Settled { cost } => profile().settled_cost.increment(cost),
            Kind::Refunded => profile().refunds.increment(1),
            Kind::Released { settled } => {
                class.give_up(Claim::Slot);
                if let Some(cost) = settled {
                    profile().settled_cost.increment(cost);
                }
            }
            Kind::Revoked { reason } => {
                class.give_up(Claim::Slot);
                if reason == Reason::Idle { &class.idle } else { &class.preempted }.increment(1);
            }
            Kind::Observed { blocked: true } => class.would_refuse.increment(1),
            Kind::Observed { blocked: false } => class.would_wait.increment(1),
            Kind::NewDeadline => {}
        }
        if let Some(named) = named {
            named.record(event);
        }
    }

    pub(crate) fn set_ceiling(&self, capacity: usize, ceiling: usize) {
        self.capacity.set(capacity as f64);
        self.ceiling.set(ceiling as f64);
    }

    /// These series exist only with a feed. Revisions are rare enough to look them up each time.
    pub(crate) fn set_lapsed(&self, lapsed: bool) {
        names::CEILING_LAPSED.gauge(self.scope.with(&[])).set(u8::from(lapsed));
    }

    pub(crate) fn record_decision(&self, decision: Decision) {
        names::DECISIONS.counter(self.scope.with(&[("reason", decision.reason())])).increment(1);
    }

    /// The age goes out as a timestamp, which stays right without a task to keep it so.
    pub(crate) fn set_adaptive_ceiling(&self, ceiling: usize, age: Duration) {
        let published = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().saturating_sub(age);
        names::ADAPTIVE_CEILING.gauge(self.scope.with(&[])).set(ceiling as f64);
        names::ADAPTIVE_CEILING_TIMESTAMP.gauge(self.scope.with(&[])).set(published);
    }
}

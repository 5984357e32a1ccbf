//! Metric handles, registered once so that a request only has to add to them.

use std::time::{Duration, SystemTime};

use metrics::{Counter, Gauge, Histogram, Label};

use super::names;
use crate::name::Name;
use crate::policy::Rules;
use crate::rejection::Reason;
use crate::scheduler::{Claim, Event, Kind, Tags};
use crate::ticket::{Class, PerClass};

/// Bounds the number of series, however many tenants the policy names.
const MAX_TENANT_LABELS: usize = 32;
const OTHER: &str = "other";

/// The labels that every series of a partition has.
struct Scope([Label; 2]);

impl Scope {
    fn with(&self, more: &[(&'static str, &str)]) -> Vec<Label> {
        let more = more.iter().map(|&(key, value)| Label::new(key, value.to_owned()));
        self.0.iter().cloned().chain(more).collect()
    }
}

struct ClassSeries {
    admitted: Counter,
    rejected: [Counter; Reason::ALL.len()],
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
        Self {
            admitted: names::ADMITTED.counter(labels()),
            rejected: Reason::ALL.map(|reason| {
                names::REJECTED.counter(scope.with(&[class, ("reason", reason.as_str())]))
            }),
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

struct ProfileSeries {
    provisional_cost: Counter,
    settled_cost: Counter,
    refunds: Counter,
}

impl ProfileSeries {
    fn new(scope: &Scope, profile: &str) -> Self {
        let labels = || scope.with(&[("profile", profile)]);
        Self {
            provisional_cost: names::PROVISIONAL_COST.counter(labels()),
            settled_cost: names::SETTLED_COST.counter(labels()),
            refunds: names::REFUNDS.counter(labels()),
        }
    }
}

struct TenantSeries {
    admitted: Counter,
    rejected: Counter,
    settled_cost: Counter,
}

impl TenantSeries {
    fn new(scope: &Scope, tenant: &str) -> Self {
        let labels = || scope.with(&[("tenant", tenant)]);
        Self {
            admitted: names::TENANT_ADMITTED.counter(labels()),
            rejected: names::TENANT_REJECTED.counter(labels()),
            settled_cost: names::TENANT_SETTLED_COST.counter(labels()),
        }
    }

    fn record(&self, kind: Kind) {
        match kind {
            Kind::Admitted { .. } => self.admitted.increment(1),
            Kind::Rejected { .. } => self.rejected.increment(1),
            Kind::Settled { cost } => self.settled_cost.increment(cost),
            _ => {}
        }
    }
}

/// The series whose labels one policy names, in that policy's order.
pub(crate) struct NamedSeries {
    profiles: Vec<ProfileSeries>,
    /// Ends with `other`, unless the policy names no tenant.
    tenants: Vec<TenantSeries>,
}

impl NamedSeries {
    fn profile(&self, tags: Tags) -> Option<&ProfileSeries> {
        self.profiles.get(tags.profile? as usize)
    }

    fn tenant(&self, tags: Tags) -> Option<&TenantSeries> {
        tags.tenant.and_then(|position| self.tenants.get(position as usize)).or(self.tenants.last())
    }
}

/// The series that last as long as their partition.
pub(crate) struct PartitionSeries {
    scope: Scope,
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
        let profiles =
            rules.profiles.names().map(|name| ProfileSeries::new(&self.scope, name.as_str()));
        let tenants = rules.tenants.names().take(MAX_TENANT_LABELS).map(Name::as_str);
        let tenants = tenants.chain((!rules.tenants.is_empty()).then_some(OTHER));
        let named = NamedSeries {
            profiles: profiles.collect(),
            tenants: tenants.map(|name| TenantSeries::new(&self.scope, name)).collect(),
        };
        (!named.profiles.is_empty() || !named.tenants.is_empty()).then_some(named)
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
            Kind::Released => class.give_up(Claim::Slot),
        }
        if let Some(tenant) = named.and_then(|named| named.tenant(event.tags)) {
            tenant.record(event.kind);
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

    /// The age goes out as a timestamp, which stays right without a task to keep it so.
    pub(crate) fn set_adaptive_ceiling(&self, ceiling: usize, age: Duration) {
        let published = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().saturating_sub(age);
        names::ADAPTIVE_CEILING.gauge(self.scope.with(&[])).set(ceiling as f64);
        names::ADAPTIVE_CEILING_TIMESTAMP.gauge(self.scope.with(&[])).set(published);
    }
}

//! The series whose labels one policy names.

use metrics::Counter;

use super::names::{self, Metric};
use super::series::{OTHER, ProfileSeries, Scope};
use crate::name::Name;
use crate::policy::Rules;
use crate::scheduler::{Event, Kind, Tags};

/// Bounds the number of series, however many tenants the policy names.
const MAX_TENANT_LABELS: usize = 32;

/// Counters by tenant or by tier, in the policy's order and then `other`. Empty if it names none.
struct Breakdown(Vec<Outcomes>);

struct Outcomes {
    admitted: Counter,
    rejected: Counter,
    settled_cost: Counter,
}

impl Breakdown {
    fn new(scope: &Scope, label: &'static str, names: Vec<&Name>, metrics: [Metric; 3]) -> Self {
        let values =
            names.iter().map(|name| name.as_str()).chain((!names.is_empty()).then_some(OTHER));
        let outcomes = values.map(|value| {
            let [admitted, rejected, settled_cost] =
                metrics.each_ref().map(|metric| metric.counter(scope.with(&[(label, value)])));
            Outcomes { admitted, rejected, settled_cost }
        });
        Self(outcomes.collect())
    }

    fn record(&self, position: u16, kind: Kind) {
        let Some(outcomes) = self.0.get(usize::from(position)).or(self.0.last()) else { return };
        match kind {
            Kind::Admitted { .. } => outcomes.admitted.increment(1),
            Kind::Rejected { .. } => outcomes.rejected.increment(1),
            Kind::Settled { cost } | Kind::Released { settled: Some(cost) } => {
                outcomes.settled_cost.increment(cost)
            }
            _ => {}
        }
    }
}

pub(crate) struct NamedSeries {
    profiles: Vec<ProfileSeries>,
    tenants: Breakdown,
    tiers: Breakdown,
}

impl NamedSeries {
    pub(super) fn new(scope: &Scope, rules: &Rules) -> Option<Self> {
        let by_tenant =
            [names::TENANT_ADMITTED, names::TENANT_REJECTED, names::TENANT_SETTLED_COST];
        let by_tier = [names::TIER_ADMITTED, names::TIER_REJECTED, names::TIER_SETTLED_COST];
        (!rules.is_uniform()).then(|| Self {
            profiles: rules
                .profiles
                .names()
                .map(|name| ProfileSeries::new(scope, name.as_str()))
                .collect(),
            tenants: Breakdown::new(
                scope,
                "tenant",
                rules.tenants.names().take(MAX_TENANT_LABELS).collect(),
                by_tenant,
            ),
            tiers: Breakdown::new(scope, "tier", rules.tiers.names().collect(), by_tier),
        })
    }

    pub(super) fn profile(&self, tags: Tags) -> Option<&ProfileSeries> {
        self.profiles.get(usize::from(tags.profile))
    }

    pub(super) fn record(&self, event: &Event) {
        self.tenants.record(event.tags.tenant, event.kind);
        self.tiers.record(event.tags.tier, event.kind);
    }
}

//! The series whose labels one policy names.

use std::sync::OnceLock;

use metrics::{Counter, Histogram, Label};

use super::names::{self, Metric, OTHER};
use super::register::PartitionLabels;
use crate::name::Name;
use crate::policy::Rules;
use crate::scheduler::{Event, Kind, Labels};

/// Bounds the number of series, however many tenants the policy names.
const MAX_TENANT_LABELS: usize = 32;

/// Counters by tenant or by tier, in the policy's order and then `other`. Empty if it names none.
struct Breakdown(Vec<Outcomes>);

struct Outcomes {
    admitted: Counter,
    rejected: Counter,
    settled_cost: Counter,
    /// The rest are registered at their first use.
    labels: Vec<Label>,
    would_wait: OnceLock<Counter>,
    would_refuse: OnceLock<Counter>,
    over_rate: OnceLock<Counter>,
    queue_wait: OnceLock<Histogram>,
}

impl Outcomes {
    fn observe(&self, metric: Metric, is_refusal: bool) {
        let (counter, would) =
            if is_refusal { (&self.would_refuse, "refuse") } else { (&self.would_wait, "wait") };
        let labels = || self.labels.iter().cloned().chain([Label::new("would", would)]).collect();
        counter.get_or_init(|| metric.counter(labels())).increment(1);
    }
}

impl Breakdown {
    fn new(
        scope: &PartitionLabels,
        label: &'static str,
        names: &[Name],
        metrics: [Metric; 3],
    ) -> Self {
        let values =
            names.iter().map(|name| name.as_str()).chain((!names.is_empty()).then_some(OTHER));
        let outcomes = values.map(|value| {
            let labels = scope.with(&[(label, value)]);
            let [admitted, rejected, settled_cost] =
                metrics.map(|metric| metric.counter(labels.clone()));
            let (would_wait, would_refuse, over_rate, queue_wait) = Default::default();
            Outcomes {
                admitted,
                rejected,
                settled_cost,
                labels,
                would_wait,
                would_refuse,
                over_rate,
                queue_wait,
            }
        });
        Self(outcomes.collect())
    }

    #[inline]
    fn at(&self, position: u16) -> Option<&Outcomes> {
        self.0.get(usize::from(position)).or(self.0.last())
    }
}

struct ProfileSeries {
    provisional_cost: Counter,
    settled_cost: Counter,
    refunds: Counter,
}

impl ProfileSeries {
    fn new(scope: &PartitionLabels, profile: &str) -> Self {
        let labels = || scope.with(&[("profile", profile)]);
        Self {
            provisional_cost: names::PROVISIONAL_COST.counter(labels()),
            settled_cost: names::SETTLED_COST.counter(labels()),
            refunds: names::REFUNDS.counter(labels()),
        }
    }
}

/// The profiles, tenants and tiers that have a label, each in the policy's order.
#[derive(PartialEq)]
struct Labelled([Vec<Name>; 3]);

impl Labelled {
    fn of(rules: &Rules) -> Self {
        Self([
            rules.profiles.names().cloned().collect(),
            rules.tenants.names().take(MAX_TENANT_LABELS).cloned().collect(),
            rules.tiers.names().cloned().collect(),
        ])
    }
}

pub(crate) struct NamedSeries {
    labelled: Labelled,
    profiles: Vec<ProfileSeries>,
    other_profile: ProfileSeries,
    tenants: Breakdown,
    tiers: Breakdown,
}

impl NamedSeries {
    pub(super) fn new(scope: &PartitionLabels, rules: &Rules) -> Self {
        let by_tenant =
            [names::TENANT_ADMITTED, names::TENANT_REJECTED, names::TENANT_SETTLED_COST];
        let by_tier = [names::TIER_ADMITTED, names::TIER_REJECTED, names::TIER_SETTLED_COST];
        let labelled = Labelled::of(rules);
        let [profiles, tenants, tiers] = &labelled.0;
        Self {
            profiles: profiles
                .iter()
                .map(|name| ProfileSeries::new(scope, name.as_str()))
                .collect(),
            other_profile: ProfileSeries::new(scope, OTHER),
            tenants: Breakdown::new(scope, "tenant", tenants, by_tenant),
            tiers: Breakdown::new(scope, "tier", tiers, by_tier),
            labelled,
        }
    }

    /// Whether positions in this policy stand for the same labels.
    pub(super) fn fits(&self, rules: &Rules) -> bool {
        self.labelled == Labelled::of(rules)
    }

    #[inline]
    fn profile(&self, labels: Labels) -> &ProfileSeries {
        self.profiles.get(usize::from(labels.profile)).unwrap_or(&self.other_profile)
    }

    #[inline]
    fn count(&self, labels: Labels, count: impl Fn(&Outcomes)) {
        if let Some(tenant) = self.tenants.at(labels.tenant) {
            count(tenant);
        }
        if let Some(tier) = self.tiers.at(labels.tier) {
            count(tier);
        }
    }

    #[inline]
    pub(super) fn admit(&self, labels: Labels, cost: u64, waited_seconds: f32) {
        self.profile(labels).provisional_cost.increment(cost);
        self.count(labels, |outcomes| outcomes.admitted.increment(1));
        if let Some(Outcomes { labels, queue_wait, .. }) = self.tiers.at(labels.tier) {
            let register = || names::TIER_QUEUE_WAIT.histogram(labels.clone());
            queue_wait.get_or_init(register).record(waited_seconds);
        }
    }

    #[inline]
    pub(super) fn settle(&self, labels: Labels, cost: u64) {
        self.profile(labels).settled_cost.increment(cost);
        self.count(labels, |outcomes| outcomes.settled_cost.increment(cost));
    }

    #[inline]
    pub(super) fn record(&self, &Event { kind, labels, .. }: &Event) {
        match kind {
            Kind::Admitted { cost, waited_seconds } => self.admit(labels, cost, waited_seconds),
            Kind::OverRate { is_tenants: true } => {
                let both = [
                    (self.tenants.at(labels.tenant), names::TENANT_OVER_RATE),
                    (self.tiers.at(labels.tier), names::TIER_OVER_RATE),
                ];
                for (outcomes, metric) in both {
                    outcomes.inspect(|it| {
                        it.over_rate.get_or_init(|| metric.counter(it.labels.clone())).increment(1)
                    });
                }
            }
            Kind::Observed { blocked } => {
                self.tenants
                    .at(labels.tenant)
                    .inspect(|it| it.observe(names::TENANT_OBSERVED, blocked));
                self.tiers.at(labels.tier).inspect(|it| it.observe(names::TIER_OBSERVED, blocked));
            }
            Kind::Rejected { .. } => self.count(labels, |it| it.rejected.increment(1)),
            Kind::Settled { cost } | Kind::Released { settled: Some(cost) } => {
                self.settle(labels, cost)
            }
            Kind::Refunded => self.profile(labels).refunds.increment(1),
            _ => {}
        }
    }
}

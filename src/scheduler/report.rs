//! What the scheduler says about itself and its tenants, and the demand that no queue shows.

use std::sync::Arc;
use std::time::Duration;

use super::config::{Config, TenantConfig};
use super::episodes::{EpisodeReport, RouteReport};
use super::stats::{Consumption, Setbacks};
use super::store::Cursor;
use super::tenants::Tenant;
use super::{BATCH, Scheduler};
use crate::decision::Decision;
use crate::name::{Name, NameMap};
use crate::policy::Rules;
use crate::ticket::{Class, PerClass};

/// The slots that are held, and the requests that wait.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Occupancy {
    pub(crate) in_flight: usize,
    pub(crate) queued: usize,
}

/// One tenant, as a snapshot or a controller needs it.
#[cfg_attr(not(feature = "fleet-no-provider"), allow(dead_code))]
pub(crate) struct TenantReport {
    pub(crate) name: Name,
    pub(crate) in_flight: usize,
    pub(crate) queued: usize,
    /// The requests that were shed or timed out since the last report, if those are counted.
    pub(crate) shed: usize,
    /// The requests that run, and those that wait or were shed.
    pub(crate) classes: PerClass<Occupancy>,
    /// The most slots that it may hold, here and wherever else its cap counts.
    pub(crate) cap: u32,
    pub(crate) is_over_rate: bool,
    /// Whether its cap, a rate or a block would keep it from taking a free slot.
    pub(crate) is_held_back: bool,
    /// The mean cost on the tickets of its requests, if it has any.
    pub(crate) mean_cost: Option<f64>,
    pub(crate) weight: f64,
    /// The group of its newest flow.
    pub(crate) group: Option<GroupReport>,
    pub(crate) usage: Consumption,
    pub(crate) mean_wait: Duration,
}

pub(crate) struct GroupReport {
    pub(crate) name: Name,
    pub(crate) weight: f64,
}

impl TenantReport {
    /// The slots that the tenant could use now. Its queue is better evidence than its shed requests.
    pub(crate) fn usable(&self) -> usize {
        let unserved = if self.queued > 0 { self.queued } else { self.shed };
        (self.in_flight + unserved).min(self.cap as usize).max(self.in_flight)
    }

    /// The report of a tenant that is known only by its rejections.
    pub(crate) fn absent(name: Name) -> Self {
        Self {
            name,
            in_flight: 0,
            queued: 0,
            shed: 0,
            classes: PerClass::default(),
            cap: u32::MAX,
            is_over_rate: false,
            is_held_back: false,
            mean_cost: None,
            weight: 1.0,
            group: None,
            usage: Consumption::default(),
            mean_wait: Duration::ZERO,
        }
    }
}

/// A scheduler's figures. Reading them changes no decision.
pub(crate) struct Readings<'a>(pub(super) &'a mut Scheduler);

impl Readings<'_> {
    pub(crate) fn rules(&self) -> &Arc<Rules> {
        self.0.ledger.config.rules()
    }

    /// Whether the policy or an override has a rate, or has had one.
    pub(crate) fn has_rates(&self) -> bool {
        self.0.granter.rates.is_in_use() || self.0.ledger.config.has_rates()
    }

    pub(crate) fn is_closed(&self) -> bool {
        self.0.closed
    }

    /// The time since a request was last let in or queued, if one ever was.
    pub(crate) fn quiet_for(&self) -> Option<Duration> {
        self.0.ledger.clock.last_arrival().map(|at| self.0.now().since(at))
    }

    /// The lowest of the capacity, the feed's ceiling and what the learned limits amount to.
    pub(crate) fn ceiling(&self) -> usize {
        let learned = self.decision().and_then(|decision| decision.ceiling());
        self.0.granter.slots.ceiling().min(learned.unwrap_or(usize::MAX))
    }

    pub(crate) fn decision(&self) -> Option<Decision> {
        self.0.granter.learned.decision()
    }

    /// How many slots headroom and reservations may be keeping from the requests that wait.
    pub(crate) fn kept_free(&self) -> usize {
        self.0.granter.slots.kept_free().min(self.0.limits().capacity)
    }

    pub(crate) fn classes(&self) -> PerClass<Occupancy> {
        PerClass::from_fn(|class| Occupancy {
            in_flight: self.0.granter.slots.class_in_flight(class),
            queued: self.0.ledger.queue.class_places(class),
        })
    }

    pub(crate) fn occupancy(&self) -> Occupancy {
        Occupancy {
            in_flight: self.0.granter.slots.in_flight(),
            queued: self.0.ledger.queue.places(),
        }
    }

    pub(crate) fn rejected_early(&self) -> u64 {
        self.0.timing.early_rejections()
    }

    pub(crate) fn tracked_tenants(&self) -> usize {
        self.0.ledger.tenants.len()
    }

    /// The tenants that were turned away most lately, or would have been, and how often.
    pub(crate) fn recent_setbacks(&mut self) -> NameMap<Setbacks> {
        let Scheduler { refusals, ledger, .. } = &mut *self.0;
        refusals.observations.with(&mut refusals.rejections, ledger.clock.period())
    }

    /// For how long a tenant's rates, or else the partition's, would hold a request back.
    pub(crate) fn rate_limited_for(&self, tenant: Option<&Name>) -> Option<Duration> {
        let (rates, now) = (&self.0.granter.rates, self.0.now());
        let at = match self.0.ledger.tenants.owner_of_rates(tenant)? {
            Some(id) => rates.next_start_of(id, now),
            None => rates.held_until().unwrap_or(now).max(rates.partition_ready_at(1, now)),
        };
        (at > now).then(|| at.since(now))
    }

    /// Whether the tenant's cap or a rate would keep it from taking a free slot.
    pub(crate) fn holds_back(&self, tenant: &Name) -> bool {
        let tenants = &self.0.ledger.tenants;
        let is_capped =
            |it: &Tenant| Tenant::holding(Some(it), it.config.max_in_flight).is_capped();
        tenants.get(tenant).is_some_and(|id| is_capped(&tenants[id]))
    }

    /// The requests a second that the partition has learned to keep to.
    pub(crate) fn learned_rate(&self) -> Option<f64> {
        self.0.granter.rates.pace(self.0.now())
    }

    #[cfg(feature = "http")]
    pub(crate) fn quotas(&self, tenant: &Name) -> Vec<super::Quota> {
        let id = self.0.ledger.tenants.get(tenant);
        id.map_or(Vec::new(), |id| self.0.granter.rates.quotas(id, self.0.now()))
    }

    /// What each of the tenant's named subtenants holds.
    pub(crate) fn subtenants(&self, tenant: &Name) -> NameMap<Occupancy> {
        let ledger = &self.0.ledger;
        let flows = ledger.tenants.get(tenant).map(|id| &ledger.tenants[id].flows);
        flows.map(|flows| ledger.queue.subtenants(flows)).unwrap_or_default()
    }

    pub(crate) fn is_in_episode(&self) -> bool {
        self.0.episodes.is_ongoing()
    }

    /// The newest first.
    pub(crate) fn episodes(&self) -> Vec<EpisodeReport> {
        self.0.episodes.reports()
    }

    pub(crate) fn routes(&self) -> Vec<RouteReport> {
        let (ledger, limiter) = (&self.0.ledger, self.0.granter.learned.limiter());
        let routes = limiter
            .iter()
            .flat_map(|it| it.routes.iter().enumerate().map(move |route| (it, route)));
        let report = |(limiter, (index, route))| RouteReport {
            load: ledger.routes.in_flight_at(index),
            ..RouteReport::of(ledger.routes.name_at(index), route, limiter, ledger.clock.now())
        };
        routes.map(|(&limiter, route)| report((limiter, route))).collect()
    }

    /// The requests that were shed since the last call, by tenant.
    pub(crate) fn take_shed(&mut self) -> NameMap<TenantReport> {
        self.0.refusals.shed.take()
    }

    /// Reports on some more tenants, or returns `None` after the last.
    pub(crate) fn tenants(
        &self,
        cursor: &mut Cursor,
        with_idle: bool,
    ) -> Option<Vec<TenantReport>> {
        let tenants = &self.0.ledger.tenants;
        let batch = tenants.scan(cursor, 2 * BATCH)?.into_iter().map(|id| &tenants[id]);
        Some(batch.filter(|it| with_idle || !it.is_idle()).map(|it| self.tenant(it)).collect())
    }

    fn tenant(&self, tenant: &Tenant) -> TenantReport {
        let (ledger, mut usage) = (&self.0.ledger, tenant.usage);
        usage.update(&ledger.clock);
        let (cost, count) = match tenant.in_flight {
            0 => (tenant.queued_cost, tenant.queued),
            slots => (usage.load(), slots),
        };
        let group = ledger.queue.newest_group(&tenant.flows);
        TenantReport {
            classes: ledger.queue.classes(&tenant.flows),
            is_over_rate: tenant.is_over_rate,
            is_held_back: Tenant::holding(Some(tenant), tenant.config.max_in_flight).is_capped(),
            mean_cost: (cost > 0).then(|| cost as f64 / f64::from(count)),
            in_flight: tenant.in_flight as usize,
            queued: tenant.places() as usize,
            // A ready tenant's demand is unknown, so it asks for twice what it has.
            shed: if tenant.standing > 0 { tenant.in_flight.max(1) as usize } else { 0 },
            usage: usage.used(),
            mean_wait: usage.mean_wait(),
            ..describe(&tenant.name, &tenant.config, group, &ledger.config)
        }
    }
}

/// A report of what the policy gives a tenant, and of no activity.
pub(super) fn describe(
    name: &Name,
    tenant: &TenantConfig,
    group: Option<&Name>,
    config: &Config,
) -> TenantReport {
    let group = group.map(|name| GroupReport {
        name: name.clone(),
        weight: config.group_weight(name, None).get(),
    });
    let (weight, cap) = (tenant.weight().get(), config.whole_cap(name, tenant));
    TenantReport { weight, group, cap, ..TenantReport::absent(name.clone()) }
}

/// Requests that were shed or timed out, by tenant. They are counted only once somebody has asked
/// for them. Without them, a partition that sheds would seem to want no more slots than it has.
#[derive(Default)]
pub(super) struct ShedDemand(Option<NameMap<TenantReport>>);

impl ShedDemand {
    const MAX_TENANTS: usize = 256;

    pub(super) fn count(
        &mut self,
        tenant: &Name,
        class: Class,
        describe: impl FnOnce() -> TenantReport,
    ) {
        let Some(tenants) = &mut self.0 else { return };
        if tenants.len() < Self::MAX_TENANTS && !tenants.contains_key(tenant) {
            tenants.insert(tenant.clone(), describe());
        }
        if let Some(report) = tenants.get_mut(tenant) {
            report.shed += 1;
            report.classes[class].queued += 1;
        }
    }

    /// The demand since the last call. The first call starts the count.
    pub(super) fn take(&mut self) -> NameMap<TenantReport> {
        self.0.replace(NameMap::default()).unwrap_or_default()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shed_requests_are_counted_once_asked_for_and_for_a_bounded_number_of_tenants() {
        let count = |shed: &mut ShedDemand| {
            for name in (0..300).chain(0..300).map(|number| Name::new(&number.to_string())) {
                shed.count(&name, Class::Bulk, || TenantReport::absent(name.clone()));
            }
            shed.take()
        };
        let shed = &mut ShedDemand::default();
        assert!(count(shed).is_empty());
        let tenants = count(shed);
        assert_eq!(tenants.len(), ShedDemand::MAX_TENANTS);
        assert!(tenants.values().all(|it| (it.usable(), it.classes[Class::Bulk].queued) == (2, 2)));
    }
}

//! What the scheduler says about one tenant, and the demand that no queue shows.

use std::time::Duration;

use super::config::{Config, TenantConfig};
use super::stats::Consumption;
use crate::name::{Name, NameMap};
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

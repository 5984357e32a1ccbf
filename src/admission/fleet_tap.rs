//! What a replica in a fleet reads from its partition, and writes back.

use tokio::sync::watch;

use super::Admission;
use super::tap::Tap;
use crate::policy::Fallback;
use crate::revision::CapacityRevision;
use crate::scheduler::{Cursor, Portions, TenantReport};
use crate::telemetry::fleet::FleetSeries;

pub(crate) struct Slots {
    pub(crate) capacity: usize,
    pub(crate) kept_free: usize,
    /// The larger of those in flight and the ceiling, read together: none can be added beyond it.
    pub(crate) using: usize,
    /// The policy's, if that is a number.
    pub(crate) fallback: Option<usize>,
}

impl Admission {
    pub(crate) fn follows(&self, feed: &watch::Receiver<CapacityRevision>) -> bool {
        self.shared.watcher.as_ref().is_some_and(|watcher| watcher.feed.same_channel(feed))
    }
}

impl Tap {
    pub(crate) fn slots(&self) -> Option<Slots> {
        Some(self.partition.upgrade()?.locked(|state, _| {
            let (scheduler, limits) = (&state.scheduler, state.scheduler.limits());
            Slots {
                capacity: limits.capacity,
                kept_free: scheduler.kept_free(),
                using: scheduler.occupancy().in_flight.max(scheduler.ceiling()),
                fallback: if let Fallback::Ceiling(slots) = limits.fallback {
                    Some(slots)
                } else {
                    None
                },
            }
        }))
    }

    /// Those with a request in flight or queued, or turned away since the last call.
    pub(crate) fn busy_tenants(&self) -> Option<Vec<TenantReport>> {
        let (partition, mut cursor, mut tenants) =
            (self.partition.upgrade()?, Cursor::default(), Vec::new());
        let mut turned_away = partition.locked(|state, events| {
            state.scheduler.begin_at(partition.now(), events);
            state.scheduler.take_turned_away()
        });
        while partition
            .locked(|state, _| state.scheduler.report_step(&mut cursor, false, &mut tenants))
        {
        }
        for tenant in &mut tenants {
            tenant.turned_away =
                turned_away.remove(&tenant.name).map_or(0, |report| report.turned_away);
        }
        tenants.extend(turned_away.into_values());
        Some(tenants)
    }

    pub(crate) fn set_portions(&self, portions: &Portions) {
        if let Some(partition) = self.partition.upgrade() {
            partition.operate(|state, _| state.scheduler.set_portions(portions));
        }
    }

    pub(crate) fn fleet_series(&self) -> Option<FleetSeries> {
        self.partition
            .upgrade()
            .map(|partition| FleetSeries::new(&partition.name, &partition.series))
    }
}

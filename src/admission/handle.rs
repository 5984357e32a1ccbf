//! How a controller or the fleet reads and steers one partition, without keeping it alive or being
//! woken by it.

use std::sync::{Arc, Weak};

use super::latency::Timings;
use super::partition::Partition;
use crate::decision::Decision;
use crate::name::Name;
use crate::policy::Fallback;
use crate::scheduler::{Cursor, Occupancy, TenantReport, WeightFactors};
use crate::telemetry::PartitionSeries;

/// A partition's counts, all from one moment.
#[derive(Clone, Copy, Debug)]
#[cfg_attr(not(feature = "fleet"), allow(dead_code))]
pub(crate) struct Levels {
    pub(crate) capacity: usize,
    pub(crate) ceiling: usize,
    pub(crate) in_flight: usize,
    pub(crate) queued: usize,
    /// The slots that headroom and reservations may be keeping from the requests that wait.
    pub(crate) kept_free: usize,
    pub(crate) fallback: Fallback,
}

/// Its readings are `None` once the partition is gone.
pub(crate) struct PartitionHandle {
    partition: Weak<Partition>,
    is_controller: bool,
}

impl PartitionHandle {
    pub(super) fn new(partition: &Arc<Partition>) -> Self {
        Self { partition: Arc::downgrade(partition), is_controller: false }
    }

    /// Makes it a controller's handle. While there is one, the partition's requests are timed.
    pub(crate) fn into_controller(mut self) -> Self {
        if let Some(partition) = self.partition.upgrade() {
            partition.locked(|state, _| state.latency.add_reader());
        }
        self.is_controller = true;
        self
    }

    pub(crate) fn read(&self) -> Option<(Levels, Timings)> {
        Some(self.partition.upgrade()?.locked(|state, _| {
            let (scheduler, limits) = (&state.scheduler, state.scheduler.limits());
            let Occupancy { in_flight, queued } = scheduler.occupancy();
            let levels = Levels {
                capacity: limits.capacity,
                ceiling: scheduler.ceiling(),
                in_flight,
                queued,
                kept_free: scheduler.kept_free(),
                fallback: limits.fallback,
            };
            (levels, state.latency.timings())
        }))
    }

    /// Shows a decision in the snapshot and the metrics.
    pub(crate) fn record(&self, decision: Decision) {
        if let Some(partition) = self.partition.upgrade() {
            partition.locked(|state, _| state.decision = Some(decision));
            partition.series.record_decision(decision);
        }
    }
}

#[cfg_attr(not(feature = "fleet"), allow(dead_code))]
impl PartitionHandle {
    pub(crate) fn levels(&self) -> Option<Levels> {
        self.read().map(|(levels, _)| levels)
    }

    /// The tenants with a request in flight or queued, or shed since the last call.
    pub(crate) fn busy_tenants(&self) -> Option<Vec<TenantReport>> {
        let (partition, mut cursor) = (self.partition.upgrade()?, Cursor::default());
        let mut shed = partition.operate(|state, _| state.scheduler.take_shed());
        let step = || partition.locked(|state, _| state.scheduler.report_step(&mut cursor, false));
        let mut tenants: Vec<_> = std::iter::from_fn(step).flatten().collect();
        for tenant in &mut tenants {
            tenant.shed = shed.remove(&tenant.name).map_or(0, |report| report.shed);
        }
        tenants.extend(shed.into_values());
        Some(tenants)
    }

    pub(crate) fn set_weight_factors(&self, factors: &WeightFactors) {
        if let Some(partition) = self.partition.upgrade() {
            partition.operate(|state, events| state.scheduler.set_weight_factors(factors, events));
        }
    }

    /// Registers further series under the partition's labels.
    pub(crate) fn register<S>(
        &self,
        register: impl FnOnce(&Name, &PartitionSeries) -> S,
    ) -> Option<S> {
        self.partition.upgrade().map(|partition| register(&partition.name, &partition.series))
    }
}

impl Drop for PartitionHandle {
    fn drop(&mut self) {
        if let Some(partition) = self.partition.upgrade().filter(|_| self.is_controller) {
            partition.locked(|state, _| {
                state.latency.remove_reader();
                state.decision = None;
            });
        }
    }
}

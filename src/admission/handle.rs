//! How a controller or the fleet reads and steers one partition, without keeping it alive.

use std::sync::{Arc, Weak};
use std::time::Duration;

use super::partition::Partition;
use super::signal::Signal;
use crate::decision::Decision;
use crate::name::Name;
use crate::policy::{Charge, Fallback};
use crate::scheduler::{
    Allocation, Cursor, Occupancy, RateNews, RateSurvey, Samples, Scheduler, SpareSlots,
    TenantReport, Time, Timings,
};
use crate::telemetry::PartitionSeries;

/// A partition's counts, all from one moment.
#[derive(Clone, Copy, Debug)]
#[cfg_attr(not(feature = "fleet-no-provider"), allow(dead_code))]
#[cfg_attr(test, derive(Default))]
pub(crate) struct Levels {
    pub(crate) now: Time,
    pub(crate) capacity: usize,
    pub(crate) ceiling: usize,
    pub(crate) in_flight: usize,
    pub(crate) queued: usize,
    /// The slots that headroom and reservations may be keeping from the requests that wait.
    pub(crate) kept_free: usize,
    pub(crate) is_closed: bool,
    /// The time since a request was last let in or queued.
    pub(crate) quiet_for: Option<Duration>,
    pub(crate) fallback: Fallback,
}

impl Levels {
    fn of(scheduler: &mut Scheduler, now: Time) -> Self {
        let (capacity, fallback) = (scheduler.limits().capacity, scheduler.limits().fallback);
        let readings = scheduler.readings();
        let Occupancy { in_flight, queued } = readings.occupancy();
        Self {
            now,
            capacity,
            ceiling: readings.ceiling(),
            in_flight,
            queued,
            kept_free: readings.kept_free(),
            is_closed: readings.is_closed(),
            quiet_for: readings.quiet_for(),
            fallback,
        }
    }

    /// Whether the partition is closed and has drained.
    #[cfg(feature = "fleet-no-provider")]
    pub(crate) fn has_ended(&self) -> bool {
        self.is_closed && self.in_flight + self.queued == 0
    }
}

/// What the policy says of all schedulers together, under their joint ceiling.
#[derive(Clone, Copy, Default)]
#[cfg_attr(not(feature = "fleet-no-provider"), allow(dead_code))]
pub(crate) struct Totals {
    pub(crate) spare: SpareSlots,
    pub(crate) promotion_share: f64,
    pub(crate) charge: Charge,
    pub(crate) has_rates: bool,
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
            partition.locked(|state, _| state.scheduler.timing().add_controller());
        }
        self.is_controller = true;
        self
    }

    /// The samples are those since the counters stood at `earlier`.
    pub(crate) fn read(&self, earlier: Timings) -> Option<(Levels, Timings, Samples)> {
        let partition = self.partition.upgrade()?;
        let now = partition.time_at(super::sync::now());
        Some(partition.locked(|state, _| {
            let (timings, samples) = state.scheduler.timing().read(earlier);
            (Levels::of(&mut state.scheduler, now), timings, samples)
        }))
    }

    pub(crate) fn timings(&self) -> Timings {
        let partition = self.partition.upgrade();
        partition
            .map(|it| it.locked(|state, _| state.scheduler.timing().timings()))
            .unwrap_or_default()
    }

    /// Shows a decision in the snapshot and the metrics.
    pub(crate) fn record(&self, decision: Decision) {
        if let Some(partition) = self.partition.upgrade() {
            partition.locked(|state, _| state.decision = Some(decision));
            partition.series.record_decision(decision);
        }
    }
}

#[cfg_attr(not(feature = "fleet-no-provider"), allow(dead_code))]
impl PartitionHandle {
    pub(crate) fn levels(&self) -> Option<Levels> {
        let partition = self.partition.upgrade()?;
        let now = partition.time_at(super::sync::now());
        Some(partition.locked(|state, _| Levels::of(&mut state.scheduler, now)))
    }

    /// The tenants with a request in flight or queued, or shed since the last call.
    pub(crate) fn busy_tenants(&self) -> Option<Vec<TenantReport>> {
        let (partition, mut cursor) = (self.partition.upgrade()?, Cursor::default());
        let mut shed = partition.operate(|state, _| state.scheduler.readings().take_shed());
        let step =
            || partition.locked(|state, _| state.scheduler.readings().tenants(&mut cursor, false));
        let mut tenants: Vec<_> = std::iter::from_fn(step).flatten().collect();
        for tenant in &mut tenants {
            if let Some(report) = shed.remove(&tenant.name).filter(|_| tenant.queued == 0) {
                tenant.shed += report.shed;
                let classes = tenant.classes.0.iter_mut().zip(report.classes.0);
                classes.for_each(|(class, shed)| class.queued += shed.queued);
            }
        }
        tenants.extend(shed.into_values());
        Some(tenants)
    }

    pub(crate) fn totals(&self, ceiling: usize) -> Option<Totals> {
        Some(self.partition.upgrade()?.locked(|state, _| {
            let has_rates = state.scheduler.readings().has_rates();
            let (charge, limits) =
                (state.scheduler.readings().rules().charge, state.scheduler.limits());
            Totals {
                spare: SpareSlots::of(limits, ceiling),
                promotion_share: limits.promotion_share,
                charge,
                has_rates,
            }
        }))
    }

    /// It is raised when a request waits or is shed, and on closing.
    pub(crate) fn shortage(&self) -> Option<Arc<Signal>> {
        self.partition.upgrade().map(|partition| partition.shortage.clone())
    }

    pub(crate) fn apply(&self, allocation: Allocation) {
        if let Some(partition) = self.partition.upgrade() {
            partition.operate(|state, events| allocation.apply(&mut state.scheduler, events));
        }
    }

    /// The use of the partition's rates, and of the tenants' that most need an exchange.
    pub(crate) fn survey_rates(&self, most_tenants: usize) -> RateSurvey {
        let mut survey = RateSurvey::new(most_tenants);
        if let Some(partition) = self.partition.upgrade() {
            partition.in_steps(|scheduler, _| survey.step(scheduler));
        }
        survey
    }

    pub(crate) fn take_in(&self, mut news: RateNews) {
        if let Some(partition) = self.partition.upgrade() {
            partition.in_steps(|scheduler, events| news.step(scheduler, events));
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
                state.scheduler.timing().remove_controller();
                state.decision = None;
            });
        }
    }
}

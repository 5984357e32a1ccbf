//! How a controller or the fleet reads and steers one partition, without keeping it alive.

use std::sync::{Arc, Weak};
use std::time::Duration;

use super::latency::Timings;
use super::partition::Partition;
use super::signal::Signal;
use crate::adaptive::{Reading, Sample, Samples};
use crate::decision::Decision;
use crate::name::Name;
use crate::policy::{Charge, Fallback};
use crate::scheduler::{
    CapShares, Cursor, Occupancy, Peers, RateUse, Scheduler, SpareSlots, TenantReport, Time,
    WeightFactors,
};
use crate::telemetry::PartitionSeries;

/// A partition's counts, all from one moment.
#[derive(Clone, Copy, Debug)]
#[cfg_attr(not(feature = "fleet-no-provider"), allow(dead_code))]
#[cfg_attr(test, derive(Default))]
pub(crate) struct Levels {
    origin: Duration,
    now: f64,
    queue_budget: usize,
    is_observing: bool,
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
    pub(super) fn of(scheduler: &Scheduler, origin: Duration, now: Time) -> Self {
        let (Occupancy { in_flight, queued }, limits) = (scheduler.occupancy(), scheduler.limits());
        Self {
            origin,
            now: now.since(Time::ZERO).as_secs_f64(),
            queue_budget: limits.queue_budget,
            is_observing: limits.observe,
            capacity: limits.capacity,
            ceiling: scheduler.ceiling(),
            in_flight,
            queued,
            kept_free: scheduler.kept_free(),
            is_closed: scheduler.is_closed(),
            quiet_for: scheduler.quiet_for(),
            fallback: limits.fallback,
        }
    }

    /// Whether the partition is closed and has drained.
    #[cfg(feature = "fleet-no-provider")]
    pub(crate) fn has_ended(&self) -> bool {
        self.is_closed && self.in_flight + self.queued == 0
    }

    pub(crate) fn reading<'a>(&self, samples: &'a [Sample]) -> Reading<'a> {
        let Self { origin, now, capacity, in_flight, queued, queue_budget, is_observing, .. } =
            *self;
        Reading { now, origin, capacity, in_flight, queued, queue_budget, is_observing, samples }
    }
}

/// What the policy says of all schedulers together, under their joint ceiling.
#[derive(Clone, Copy, Default)]
#[cfg_attr(not(feature = "fleet-no-provider"), allow(dead_code))]
pub(crate) struct Totals {
    pub(crate) spare: SpareSlots,
    pub(crate) promotion_share: f64,
    pub(crate) charge: Charge,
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
            partition.locked(|state, _| state.latency.add_controller());
        }
        self.is_controller = true;
        self
    }

    /// The samples are those since the counters stood at `earlier`.
    pub(crate) fn read(&self, earlier: Timings) -> Option<(Levels, Timings, Samples)> {
        let partition = self.partition.upgrade()?;
        let now = partition.time_at(super::sync::now());
        Some(partition.locked(|state, _| {
            let (scheduler, latency) = (&state.scheduler, &state.latency);
            let levels = Levels::of(scheduler, latency.origin(), now);
            (levels, latency.timings(), latency.samples_since(earlier))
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

#[cfg_attr(not(feature = "fleet-no-provider"), allow(dead_code))]
impl PartitionHandle {
    pub(crate) fn levels(&self) -> Option<Levels> {
        self.read(Timings::default()).map(|(levels, ..)| levels)
    }

    /// The tenants with a request in flight or queued, or shed since the last call.
    pub(crate) fn busy_tenants(&self) -> Option<Vec<TenantReport>> {
        let (partition, mut cursor) = (self.partition.upgrade()?, Cursor::default());
        let mut shed = partition.operate(|state, _| state.scheduler.take_shed());
        let step = || partition.locked(|state, _| state.scheduler.report_step(&mut cursor, false));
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
            let (limits, charge) = (state.scheduler.limits(), state.scheduler.rules().charge);
            Totals {
                spare: SpareSlots::of(limits, ceiling),
                promotion_share: limits.promotion_share,
                charge,
            }
        }))
    }

    /// It is raised when a request waits or is shed, and on closing.
    pub(crate) fn shortage(&self) -> Option<Arc<Signal>> {
        self.partition.upgrade().map(|partition| partition.shortage.clone())
    }

    pub(crate) fn set_shares(&self, weights: &WeightFactors, caps: &CapShares) {
        if let Some(partition) = self.partition.upgrade() {
            partition.operate(|state, events| state.scheduler.set_weight_factors(weights, events));
            partition.operate(|state, events| state.scheduler.set_cap_shares(caps, events));
        }
    }

    /// The spare slots apply with the next ceiling.
    pub(crate) fn set_peers(&self, peers: Option<Peers>, spare: Option<SpareSlots>) {
        if let Some(partition) = self.partition.upgrade() {
            partition.locked(|state, _| {
                state.scheduler.set_peers(peers);
                state.scheduler.set_spare_share(spare);
            });
        }
    }

    /// The use of the partition's rates, under no name, and of the tenants' that most need an exchange.
    pub(crate) fn take_rate_use(&self, most_tenants: usize) -> Vec<(Option<Name>, RateUse)> {
        let (Some(partition), mut cursor) = (self.partition.upgrade(), Cursor::default()) else {
            return Vec::new();
        };
        let step = || partition.locked(|state, _| state.scheduler.rate_urgency_step(&mut cursor));
        let mut tenants: Vec<_> = std::iter::from_fn(step).flatten().collect();
        tenants.sort_by(|(_, a), (_, b)| b.total_cmp(a));
        let owners =
            tenants.into_iter().take(most_tenants).map(|(name, _)| Some(name)).chain([None]);
        partition.operate(|state, _| {
            let take = |owner: Option<Name>| {
                state.scheduler.take_rate_use(owner.as_ref()).map(|used| (owner, used))
            };
            owners.filter_map(take).collect()
        })
    }

    pub(crate) fn learn_rate_use(&self, answers: &[(Option<Name>, RateUse)]) {
        if let Some(partition) = self.partition.upgrade().filter(|_| !answers.is_empty()) {
            partition.operate(|state, events| {
                answers.iter().for_each(|(owner, answer)| {
                    state.scheduler.learn_rate_use(owner.as_ref(), answer)
                });
                state.scheduler.resume(events);
            });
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
                state.latency.remove_controller();
                state.decision = None;
            });
        }
    }
}

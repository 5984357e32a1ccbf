//! How a background loop reads one partition, without keeping it alive or being woken by it.

use std::sync::{Arc, Weak};

use super::Admission;
use super::partition::Partition;
use super::stopwatch::Timings;
use crate::decision::Decision;
use crate::name::Name;
use crate::policy::PolicyError;

/// A partition's counts at one moment.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Levels {
    pub(crate) capacity: usize,
    pub(crate) in_flight: usize,
    pub(crate) queued: usize,
    pub(crate) kept_free: usize,
}

/// Its readings are `None` once the partition is gone.
pub(crate) struct Tap {
    pub(super) partition: Weak<Partition>,
}

impl Admission {
    /// For a loop that will publish the partition's ceiling.
    pub(crate) fn tap(&self, partition: &str) -> Result<Tap, PolicyError> {
        if self.shared.watcher.is_none() {
            return Err(PolicyError::of_setup(
                "the admission follows no ceiling: make it with `Admission::with_feed`",
            ));
        }
        let table = self.shared.routes.table();
        let Some(position) = table.rules.partitions.position(&Name::new(partition)) else {
            let declared: Vec<_> = table.rules.partitions.names().collect();
            let allowed = format!("one that the policy declares: {declared:?}");
            return Err(PolicyError::new("partition", format!("{partition:?}"), allowed));
        };
        Ok(Tap { partition: Arc::downgrade(&table.partitions[position as usize]) })
    }
}

/// A tap for a controller. While there is one, the partition's requests are timed.
pub(crate) struct ControlTap(Tap);

impl ControlTap {
    pub(crate) fn new(tap: Tap) -> Self {
        if let Some(partition) = tap.partition.upgrade() {
            partition.stopwatch.add_reader();
        }
        Self(tap)
    }

    pub(crate) fn read(&self) -> Option<(Levels, Timings)> {
        let partition = self.0.partition.upgrade()?;
        let levels = partition.locked(|state, _| {
            let (total, capacity) =
                (state.scheduler.occupancy(), state.scheduler.limits().capacity);
            Levels {
                capacity,
                in_flight: total.in_flight,
                queued: total.queued,
                kept_free: state.scheduler.kept_free(),
            }
        });
        Some((levels, partition.stopwatch.timings()))
    }

    /// Shows a decision in the snapshot and the metrics.
    pub(crate) fn record(&self, decision: Decision) {
        if let Some(partition) = self.0.partition.upgrade() {
            partition.locked(|state, _| state.decision = Some(decision));
            partition.series.record_decision(decision);
        }
    }
}

impl Drop for ControlTap {
    fn drop(&mut self) {
        if let Some(partition) = self.0.partition.upgrade() {
            partition.stopwatch.remove_reader();
            partition.locked(|state, _| state.decision = None);
        }
    }
}

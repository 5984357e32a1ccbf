//! What a replica reports about its place in a fleet.

use std::fmt;

use super::PartitionSeries;
use super::log::TARGET;
use super::names::{self, Metric};
use super::register::PartitionLabels;
use crate::name::Name;

pub(crate) struct FleetSeries {
    partition: Name,
    scope: PartitionLabels,
    is_on_fallback: bool,
}

impl FleetSeries {
    pub(crate) fn new(partition: &Name, series: &PartitionSeries) -> Self {
        let fleet = Self {
            partition: partition.clone(),
            scope: series.scope.clone(),
            is_on_fallback: false,
        };
        for metric in [names::FLEET_FALLBACK, names::FLEET_REPLICAS, names::FLEET_CEILING] {
            fleet.set(metric, 0);
        }
        fleet
    }

    /// Ticks are rare enough to look the series up each time, which brings back one that has expired.
    fn set(&self, metric: Metric, value: u32) {
        metric.gauge(self.scope.with(&[])).set(value);
    }

    pub(crate) fn leased(&mut self, replicas: u32, ceiling: u32) {
        self.set(names::FLEET_FALLBACK, 0);
        self.set(names::FLEET_REPLICAS, replicas);
        self.set(names::FLEET_CEILING, ceiling);
        if std::mem::take(&mut self.is_on_fallback) {
            tracing::info!(target: TARGET, partition = ?self.partition, "leasing from the fleet again");
        }
    }

    pub(crate) fn failed(&mut self, error: &dyn fmt::Display, ceiling: usize) {
        self.set(names::FLEET_FALLBACK, 1);
        if !std::mem::replace(&mut self.is_on_fallback, true) {
            let (partition, error) = (&self.partition, error.to_string());
            tracing::warn!(target: TARGET, ?partition, ?error, ceiling, "no lease from the fleet; using the fallback");
        }
    }
}

#[derive(Default)]
pub(crate) struct OverrideLog {
    is_failing: bool,
}

impl OverrideLog {
    pub(crate) fn exchanged(&mut self, error: Option<&dyn fmt::Display>) {
        match (std::mem::replace(&mut self.is_failing, error.is_some()), error) {
            (false, Some(error)) => {
                tracing::warn!(target: TARGET, error = ?error.to_string(), "cannot share overrides with the fleet");
            }
            (true, None) => {
                tracing::info!(target: TARGET, "sharing overrides with the fleet again")
            }
            _ => {}
        }
    }
}

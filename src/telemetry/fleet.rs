//! What a replica reports about its place in a fleet.

use std::fmt;

use metrics::Gauge;

use super::log::TARGET;
use super::{PartitionSeries, names};
use crate::name::Name;

pub(crate) struct FleetSeries {
    partition: Name,
    fallback: Gauge,
    replicas: Gauge,
    ceiling: Gauge,
    is_on_fallback: bool,
}

impl FleetSeries {
    pub(crate) fn new(partition: &Name, series: &PartitionSeries) -> Self {
        Self {
            partition: partition.clone(),
            fallback: names::FLEET_FALLBACK.gauge(series.scope.with(&[])),
            replicas: names::FLEET_REPLICAS.gauge(series.scope.with(&[])),
            ceiling: names::FLEET_CEILING.gauge(series.scope.with(&[])),
            is_on_fallback: false,
        }
    }

    pub(crate) fn leased(&mut self, replicas: u32, ceiling: u32) {
        self.fallback.set(0);
        self.replicas.set(replicas);
        self.ceiling.set(ceiling);
        if std::mem::take(&mut self.is_on_fallback) {
            tracing::info!(target: TARGET, partition = ?self.partition, "leasing from the fleet again");
        }
    }

    pub(crate) fn failed(&mut self, error: &dyn fmt::Display, ceiling: usize) {
        self.fallback.set(1);
        if !std::mem::replace(&mut self.is_on_fallback, true) {
            let (partition, error) = (&self.partition, error.to_string());
            tracing::warn!(target: TARGET, ?partition, ?error, ceiling, "no lease from the fleet; using the fallback");
        }
    }
}

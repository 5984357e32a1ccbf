//! One replica's loop: report, and put the answer in force.

use std::hash::{BuildHasher, RandomState};
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::{Instant, sleep_until};

use super::demand::Demand;
use super::server::{Keys, Link, Report};
use super::{Fleet, FleetCeiling};
use crate::admission::{Levels, PartitionHandle};
use crate::policy::{Fallback, PolicyError};
use crate::revision::CapacityRevision;
use crate::scheduler::WeightFactors;
use crate::telemetry::fleet::FleetSeries;

const TICKS_IN_A_LEASE: u32 = 12;
/// Less than the third of a lease for which an empty server holds back, even with a tick added.
const TICKS_OF_PATIENCE: u32 = 2;

pub(super) struct Member {
    id: String,
    tick: Duration,
    link: Link,
    handle: PartitionHandle,
    fleet_ceiling: FleetCeiling,
    ceilings: watch::Sender<CapacityRevision>,
    series: FleetSeries,
    /// The last that the policy stated.
    fallback: usize,
    published: usize,
    level: f64,
    factors: WeightFactors,
}

impl Member {
    pub(super) fn new(
        fleet: &Fleet,
        handle: PartitionHandle,
        fleet_ceiling: FleetCeiling,
        ceilings: watch::Sender<CapacityRevision>,
    ) -> Result<Self, PolicyError> {
        let stated = handle.levels().and_then(stated_fallback);
        let (Some(fallback), Some(series)) = (stated, handle.register(FleetSeries::new)) else {
            let field = format!("partition.{:?}.fallback", fleet_ceiling.partition);
            let allowed = "a number: this replica's share while the fleet's server is out of reach";
            return Err(PolicyError::new(field, "not a number", allowed));
        };
        let random = RandomState::new();
        let mut member = Self {
            id: format!("{:016x}", random.hash_one(())),
            tick: fleet.tick,

            link: Link::new(fleet.server.clone(), Keys::new(&fleet.name, &fleet_ceiling.partition)),
            handle,
            fleet_ceiling,
            ceilings,
            series,
            fallback,
            published: 0,
            level: f64::INFINITY,
            factors: WeightFactors::default(),
        };
        member.publish(0, Instant::now());
        Ok(member)
    }

    pub(super) async fn run(mut self) {
        let mut started = Instant::now();
        while self.step(started).await.is_some() {
            sleep_until(started + self.tick).await;
            started = Instant::now();
        }
    }

    /// `None` once the partition is gone.
    async fn step(&mut self, started: Instant) -> Option<()> {
        let (tenants, levels) = (self.handle.busy_tenants()?, self.handle.levels()?);
        let demand = Demand::of(tenants, &levels, self.level, &self.factors);
        self.fallback = stated_fallback(levels).unwrap_or(self.fallback);

        let report = Report {
            replica: &self.id,
            lifetime: self.tick * TICKS_IN_A_LEASE,

            // The feed's watcher may not have put the last lease in force yet.
            using: levels.in_flight.max(levels.ceiling).max(self.published),
            fallback: self.fallback,
            fleet_ceiling: self.fleet_ceiling.now(),
            demand: &demand,
        };
        match self.link.exchange(&report, self.tick * TICKS_OF_PATIENCE).await {
            Ok(lease) => {
                self.series.leased(lease.replicas, lease.fleet_ceiling);
                (self.level, self.factors) = (lease.level, demand.factors(&lease.totals));
                self.publish(lease.slots as usize, started);
            }
            Err(error) => {
                self.series.failed(&error, self.fallback);
                (self.level, self.factors) = (f64::INFINITY, WeightFactors::default());
                self.publish(self.fallback, started);
            }
        }
        self.handle.set_weight_factors(&self.factors);
        Some(())
    }

    /// It counts from before the report was sent, so it ends here before it does on the server.
    fn publish(&mut self, slots: usize, from: Instant) {
        let expiry = from + self.tick * TICKS_IN_A_LEASE;
        self.published = slots;
        self.ceilings.send_modify(|revision| {
            revision.set_ceiling_until(&self.fleet_ceiling.partition, slots, expiry)
        });
    }
}

fn stated_fallback(levels: Levels) -> Option<usize> {
    if let Fallback::Ceiling(slots) = levels.fallback { Some(slots) } else { None }
}

impl Drop for Member {
    fn drop(&mut self) {
        self.handle.set_weight_factors(&WeightFactors::default());
    }
}

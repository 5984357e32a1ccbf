//! One replica's loop: report, and put the answer in force.

use std::hash::{BuildHasher, RandomState};
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::{Instant, sleep_until};

use super::demand::Demand;
use super::server::{Keys, Link, Report};
use super::{Fleet, FleetCeiling};
use crate::admission::Tap;
use crate::policy::PolicyError;
use crate::revision::CapacityRevision;
use crate::scheduler::Portions;
use crate::telemetry::fleet::FleetSeries;

const TICKS_IN_A_LEASE: u32 = 12;
/// Less than the third of a lease for which an empty server holds back, even with a tick added.
const TICKS_OF_PATIENCE: u32 = 2;

pub(super) struct Member {
    id: String,
    tick: Duration,
    link: Link,
    tap: Tap,
    fleet_ceiling: FleetCeiling,
    ceilings: watch::Sender<CapacityRevision>,
    series: FleetSeries,
    /// The last that the policy stated.
    fallback: usize,
    published: usize,
    level: f64,
    portions: Portions,
}

impl Member {
    pub(super) fn new(
        fleet: &Fleet,
        tap: Tap,
        fleet_ceiling: FleetCeiling,
        ceilings: watch::Sender<CapacityRevision>,
    ) -> Result<Self, PolicyError> {
        let stated = tap.slots().and_then(|slots| slots.fallback);
        let (Some(fallback), Some(series)) = (stated, tap.fleet_series()) else {
            let field = format!("partition.{:?}.fallback", fleet_ceiling.partition);
            let allowed = "a number: this replica's share while the fleet's server is out of reach";
            return Err(PolicyError::new(field, "not a number", allowed));
        };
        let random = RandomState::new();
        let mut member = Self {
            id: format!("{:016x}", random.hash_one(())),
            tick: fleet.tick,

            link: Link::new(fleet.server.clone(), Keys::new(&fleet.name, &fleet_ceiling.partition)),
            tap,
            fleet_ceiling,
            ceilings,
            series,
            fallback,
            published: 0,
            level: f64::INFINITY,
            portions: Portions::default(),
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
        let (tenants, slots) = (self.tap.busy_tenants()?, self.tap.slots()?);
        let demand = Demand::of(tenants, &slots, self.level, &self.portions);
        self.fallback = slots.fallback.unwrap_or(self.fallback);

        let report = Report {
            replica: &self.id,
            lifetime: self.tick * TICKS_IN_A_LEASE,

            // The feed's watcher may not have put the last lease in force yet.
            using: slots.using.max(self.published),
            fallback: self.fallback,
            fleet_ceiling: self.fleet_ceiling.now(),
            demand: &demand,
        };
        match self.link.exchange(&report, self.tick * TICKS_OF_PATIENCE).await {
            Ok(lease) => {
                self.series.leased(lease.replicas, lease.fleet_ceiling);
                (self.level, self.portions) = (lease.level, demand.portions(&lease.totals));
                self.publish(lease.slots as usize, started);
            }
            Err(error) => {
                self.series.failed(&error, self.fallback);
                (self.level, self.portions) = (f64::INFINITY, Portions::default());
                self.publish(self.fallback, started);
            }
        }
        self.tap.set_portions(&self.portions);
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

impl Drop for Member {
    fn drop(&mut self) {
        self.tap.set_portions(&Portions::default());
    }
}

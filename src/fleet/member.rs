//! One replica's loop: report, and put the answer in force.

use std::time::Duration;

use tokio::sync::watch;
use tokio::time::Instant;

use super::caps::{CapAnswer, Caps};
use super::demand::{Claimant, ReplicaDemand, Split};
use super::keys::Keys;
use super::link::{Failure, Link};
use super::prices::Prices;
use super::rates::{RateReport, allowance};
use super::schedule::{Schedule, Standing};
use super::tick::{Lease, Report, TICK};
use super::{Fleet, FleetCeiling, random_id};
use crate::admission::{Levels, PartitionHandle};
use crate::name::NameMap;
use crate::policy::{Fallback, PolicyError};
use crate::revision::CapacityRevision;
use crate::scheduler::{Allocation, Peers, SpareSlots, TenantReport};
use crate::telemetry::fleet::FleetSeries;
use crate::ticket::PerClass;

const TICKS_IN_A_LEASE: u32 = 12;
/// Less than the third of a lease for which an empty server holds back, even with a tick added.
pub(super) const TICKS_OF_PATIENCE: u32 = 2;
/// While a cluster moves the keys, a lease stays in force for this long, which leaves time to replace it.
const TICKS_OF_MIGRATION: u32 = 8;
/// A replica asks for a standby slot for this long after a request.
const RECENT: Duration = Duration::from_secs(60);

pub(super) struct Member {
    id: String,
    tick: Duration,
    link: Link,
    keys: Keys,
    attempts: u64,
    last_answered: u64,
    replicas: u32,
    /// The number of the last change of a bucket that this replica has heard of.
    rate_cursor: u64,
    has_rate_backlog: bool,
    handle: PartitionHandle,
    fleet_ceiling: FleetCeiling,
    ceilings: watch::Sender<CapacityRevision>,
    series: FleetSeries,
    schedule: Schedule,
    /// The last that the policy stated.
    fallback: usize,
    published: usize,
    leased_at: Option<Instant>,
    /// The least of all replicas' ceilings, at the last lease.
    least_ceiling: usize,
    split: Split,
    prices: Prices,
    caps: Caps,
}

impl Member {
    pub(super) fn new(
        fleet: &Fleet,
        handle: PartitionHandle,
        fleet_ceiling: FleetCeiling,
        ceilings: watch::Sender<CapacityRevision>,
    ) -> Result<Self, PolicyError> {
        let stated = handle.levels().and_then(stated_fallback);
        let (Some(fallback), Some(series), Some(shortage)) =
            (stated, handle.register(FleetSeries::new), handle.shortage())
        else {
            let field = format!("partition.{:?}.fallback", fleet_ceiling.partition);
            let allowed = "a number: this replica's share while the fleet's server is out of reach";
            return Err(PolicyError::new(field, "not a number", allowed));
        };
        let peers = Some(Peers { count: 0, interval: fleet.tick });
        handle.apply(Allocation { peers, ..Allocation::default() });
        let mut member = Self {
            id: random_id(),
            tick: fleet.tick,
            link: Link::new(fleet.server.clone()),
            keys: Keys::new(&fleet.name, &fleet_ceiling.partition),
            attempts: 0,
            last_answered: 0,
            replicas: 1,
            rate_cursor: 0,
            has_rate_backlog: false,
            handle,
            fleet_ceiling,
            ceilings,
            series,
            schedule: Schedule::new(fleet.tick, shortage),
            fallback,
            published: 0,
            leased_at: None,
            least_ceiling: usize::MAX,
            split: Split::default(),
            prices: Prices::default(),
            caps: Caps::default(),
        };
        member.publish(0, Instant::now());
        Ok(member)
    }

    pub(super) async fn run(mut self) {
        while let Some(standing) = self.step().await {
            self.schedule.wait(standing, || self.handle.levels()).await;
        }
        // Nothing is running, so the slots are free for others now. If this fails, the lease lapses.
        self.ceilings
            .send_modify(|revision| revision.set_ceiling(&self.fleet_ceiling.partition, 0));
        loop {
            let rates = Some(self.survey_rates()).filter(|rates| !rates.uses.is_empty());
            let mut report = Report { rates, ..Report::default() };
            let Ok(mut lease) = self.exchange(&report).await else { return };
            let has_backlog = self.has_rate_backlog;
            self.follow_rates(&mut lease, &mut report);
            if !has_backlog {
                return;
            }
        }
    }

    fn survey_rates(&mut self) -> RateReport {
        let (tenants, _) = allowance(self.replicas);
        let survey = self.handle.survey_rates(tenants);
        self.has_rate_backlog = survey.has_backlog;
        RateReport::new(self.rate_cursor, tenants, survey.uses)
    }

    fn follow_rates(&mut self, lease: &mut Lease, report: &mut Report) {
        if let Some((report, reply)) = report.rates.take().zip(lease.rates.take()) {
            let answer = report.answer(reply);
            self.rate_cursor = answer.cursor;
            self.has_rate_backlog |= answer.is_behind || answer.news.has_losses;
            self.handle.take_in(answer.news);
        }
    }

    /// `None` once the partition has ended.
    async fn step(&mut self) -> Option<Standing> {
        let started = Instant::now();
        let elapsed = self.schedule.begin_report(started);
        let tenants = self.handle.busy_tenants()?;
        let levels = self.handle.levels().filter(|levels| !levels.has_ended())?;
        let had_shortage = tenants.iter().any(|tenant| tenant.queued + tenant.shed > 0);
        let mut report = self.report(&tenants, levels, elapsed)?;
        report.wants_standby = !had_shortage && self.wants_standby(&report, levels);

        match self.exchange(&report).await {
            Ok(lease) => {
                let is_moving = lease.slots < report.using
                    || report.caps.iter().any(|claim| claim.wanted < claim.in_flight)
                    || (lease.slots < lease.target && had_shortage);
                self.follow(lease, report, started);
                Some(Standing::Leased {
                    requests: levels.in_flight + levels.queued,
                    had_shortage,
                    is_moving,
                    pace: if self.has_rate_backlog { allowance(self.replicas).1 } else { 1 },
                })
            }
            Err(failure) => {
                let is_valid =
                    self.leased_at.is_some_and(|at| at.elapsed() < self.tick * TICKS_OF_MIGRATION);
                if !(failure.is_migration && is_valid) {
                    self.series.failed(&failure.error, self.fallback);
                    self.fall_back(&report, started);
                }
                Some(Standing::OnFallback)
            }
        }
    }

    fn report(
        &mut self,
        tenants: &[TenantReport],
        levels: Levels,
        elapsed: Duration,
    ) -> Option<Report> {
        self.fallback = stated_fallback(levels).unwrap_or(self.fallback);
        let fleet_ceiling = self.fleet_ceiling.now(levels.capacity);
        let totals = self.handle.totals(fleet_ceiling.min(self.least_ceiling))?;
        let (prices, caps) =
            (self.prices.observe(tenants, totals.charge, elapsed), self.caps.claims(tenants));
        let wanted: NameMap<_> =
            caps.iter().map(|claim| (claim.tenant.clone(), claim.wanted as usize)).collect();
        let rates = totals.has_rates.then(|| self.survey_rates());
        let claimants = tenants.iter().map(|report| {
            // What waits for tokens can use a slot only now and then.
            let by_rate = if report.is_over_rate { report.in_flight + 1 } else { usize::MAX };
            let by_cap =
                wanted.get(&report.name).map_or(usize::MAX, |&slots| slots.max(report.in_flight));
            let usable = report.usable().min(by_rate).min(by_cap);
            Claimant { report, usable, price: self.prices.relative(&report.name) }
        });
        Some(Report {
            lifetime: self.tick * TICKS_IN_A_LEASE,
            // The feed's watcher may not have put the last lease in force yet.
            using: levels.in_flight.max(levels.ceiling).max(self.published),
            in_flight: PerClass::from_fn(|class| {
                tenants.iter().map(|tenant| tenant.classes[class].in_flight).sum()
            }),
            fallback: self.fallback,
            fleet_ceiling,
            wants_standby: false,
            totals,
            prices,
            demand: ReplicaDemand::of(claimants, &self.split, levels.capacity),
            caps,
            last_answered: self.last_answered,
            rates,
        })
    }

    /// Sparse requests would each wait for a slot to change hands, unless one is kept for them.
    fn wants_standby(&self, report: &Report, levels: Levels) -> bool {
        let demand = report.demand.slots();
        let is_light = demand * 5.0 <= report.fleet_ceiling as f64;
        levels.quiet_for.is_some_and(|quiet| {
            quiet < RECENT && (demand == 0.0 || (is_light && quiet >= self.tick))
        })
    }

    async fn exchange(&mut self, report: &Report) -> Result<Lease, Failure> {
        let Self { link, keys, id, attempts, .. } = self;
        let arguments = |call: &mut _| {
            *attempts += 1;
            report.write(call, keys, id, *attempts);
        };
        let lease = link.run(&TICK, arguments, self.tick * TICKS_OF_PATIENCE).await?;
        self.last_answered = self.attempts;
        Ok(lease)
    }

    fn follow(&mut self, mut lease: Lease, mut report: Report, started: Instant) {
        self.replicas = lease.replicas;
        self.series.leased(lease.replicas, lease.fleet_ceiling);
        (self.leased_at, self.least_ceiling) = (Some(started), lease.fleet_ceiling as usize);
        self.prices.typical = Some(lease.typical_price).filter(|_| report.prices.count > 0);
        self.split = Split::new(&report.demand, &lease.totals, lease.levels);

        let demands = lease.totals.iter().skip(report.demand.busiest.len());
        let answers = demands.clone().zip(demands.skip(report.caps.len())).zip(&lease.claims);
        let answers = answers.map(|((&total_demand, &total_claimed), &claimed)| CapAnswer {
            total_demand,
            total_claimed,
            claimed,
        });
        let caps = self.caps.shares(report.caps.iter().zip(answers), lease.replicas);

        let peers = Peers { count: lease.replicas.saturating_sub(1), interval: self.tick };
        let weights = self.split.factors.clone();
        self.handle.apply(Allocation {
            peers: Some(peers),
            spare: Some(lease.spare),
            weights,
            caps,
        });
        self.follow_rates(&mut lease, &mut report);
        self.publish(lease.slots, started);
    }

    /// Caps and rates count in this replica alone, and it keeps its part of the spare slots.
    fn fall_back(&mut self, report: &Report, started: Instant) {
        (self.leased_at, self.split, self.caps) = (None, Split::default(), Caps::default());
        let fraction = (self.fallback as f64 / report.fleet_ceiling.max(1) as f64).min(1.0);
        let (part, whole) =
            (|slots: usize| (slots as f64 * fraction).round() as usize, report.totals.spare);
        let spare = SpareSlots {
            headroom: part(whole.headroom),
            reserved: PerClass(whole.reserved.0.map(part)),
        };
        let peers = Some(Peers { count: 0, interval: self.tick });
        self.handle.apply(Allocation { peers, spare: Some(spare), ..Allocation::default() });
        self.publish(self.fallback, started);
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
        self.handle.apply(Allocation::default());
    }
}

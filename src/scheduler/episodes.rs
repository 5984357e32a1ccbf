//! The record of each spell in which routes were limited on evidence: when, which routes, who held their
//! slots, and what it cost.

use std::collections::VecDeque;
use std::time::Duration;

use super::clock::Time;
use super::event::{Events, Notice};
use super::ids::LaneId;
use super::ledger::Ledger;
use super::routes::RouteName;
use super::store::Cursor;
use crate::adaptive::{Limiter, Mode, Route};
use crate::name::{Name, NameMap};
use crate::rejection::Reason;

const EPISODES_KEPT: usize = 8;
const ROUTES_KEPT: usize = 16;
const TENANTS_REPORTED: usize = 5;
/// When this many tenants have been counted, the lighter half is dropped.
const TENANTS_COUNTED: usize = 512;
/// Who holds the slots is found by looking at this many requests, this often.
const CENSUS: usize = 2048;
const CENSUS_INTERVAL: Duration = Duration::from_millis(250);

/// A route's figures. In an episode, its load and latency are the highest that were seen.
#[derive(Clone, Debug)]
pub(crate) struct RouteReport {
    pub(crate) name: RouteName,
    pub(crate) load: u32,
    pub(crate) usual_load: f64,
    /// In seconds, or zero while unknown.
    pub(crate) latency: f64,
    pub(crate) usual_latency: f64,
    pub(crate) limit: Option<u32>,
}

impl RouteReport {
    pub(super) fn of(name: &RouteName, route: &Route, limiter: &Limiter, now: Time) -> Self {
        let limit = limiter.limits.steered_of(route);
        Self {
            name: name.clone(),
            load: route.in_flight,
            usual_load: route.usual_load(limit.is_some(), now.seconds()),
            latency: route.present_latency(now.seconds()),
            usual_latency: route.usual_latency(),
            limit: limit.map(|limit| limit.level().ceil() as u32),
        }
    }
}

#[derive(Clone, Debug)]
pub(crate) struct EpisodeReport {
    pub(crate) began: Time,
    pub(crate) ended: Option<Time>,
    pub(crate) is_enforced: bool,
    pub(crate) routes: Vec<RouteReport>,
    /// The tenants that held most of those routes' slots, with their parts from 0 to 1.
    pub(crate) tenants: Vec<(Name, f64)>,
    pub(crate) delayed: u64,
    pub(crate) rejected: u64,
}

struct Ongoing {
    report: EpisodeReport,
    slots_by_tenant: NameMap<u64>,
    slots: u64,
    cursor: Cursor,
    next_census: Time,
}

#[derive(Default)]
pub(super) struct Episodes {
    ongoing: Option<Box<Ongoing>>,
    /// Oldest first.
    ended: VecDeque<EpisodeReport>,
}

impl Episodes {
    /// Call it after each step of the limiter.
    pub(super) fn follow(&mut self, limiter: Option<&Limiter>, ledger: &Ledger, out: &mut Events) {
        let (now, limiter) = (ledger.clock.now(), limiter.filter(|limiter| limiter.has_evidence()));
        let is_enforced = limiter.map(|limiter| limiter.mode == Mode::Enforcing);
        if let Some(ongoing) = self.ongoing.take_if(|it| Some(it.report.is_enforced) != is_enforced)
        {
            let report = EpisodeReport { ended: Some(now), ..ongoing.report() };
            out.notify(Notice::Episode(report.clone()));
            self.ended.drain(..self.ended.len().saturating_sub(EPISODES_KEPT - 1));
            self.ended.push_back(report);
        }
        let Some((limiter, is_enforced)) = limiter.zip(is_enforced) else { return };
        let is_new = self.ongoing.is_none();
        let ongoing = self.ongoing.get_or_insert_with(|| Ongoing::new(is_enforced, now));
        ongoing.update_routes(limiter, ledger);
        if ongoing.next_census <= now {
            ongoing.take_census(limiter, ledger);
        }
        if is_new {
            out.notify(Notice::Episode(ongoing.report()));
        }
    }

    /// Counts a new request that a limit has kept from starting, if the limit `has_evidence`.
    pub(super) fn count_delay(&mut self, has_evidence: bool) {
        if let Some(ongoing) = &mut self.ongoing {
            ongoing.report.delayed += u64::from(has_evidence);
        }
    }

    pub(super) fn count_rejection(&mut self, reason: Reason, lane: LaneId) {
        let is_for_load =
            reason.is_retryable() && !matches!(reason, Reason::RateLimited | Reason::Closed);
        if let Some(ongoing) = &mut self.ongoing {
            ongoing.report.rejected += u64::from(is_for_load && lane.limit().is_some());
        }
    }

    pub(super) fn is_ongoing(&self) -> bool {
        self.ongoing.is_some()
    }

    /// The newest first.
    pub(super) fn reports(&self) -> Vec<EpisodeReport> {
        let ongoing = self.ongoing.iter().map(|ongoing| ongoing.report());
        ongoing.chain(self.ended.iter().rev().cloned()).take(EPISODES_KEPT).collect()
    }
}

impl Ongoing {
    fn new(is_enforced: bool, began: Time) -> Box<Self> {
        let (routes, tenants) = Default::default();
        let report = EpisodeReport {
            began,
            ended: None,
            is_enforced,
            routes,
            tenants,
            delayed: 0,
            rejected: 0,
        };
        let (slots_by_tenant, cursor) = Default::default();
        Box::new(Self { report, slots_by_tenant, slots: 0, cursor, next_census: began })
    }

    fn update_routes(&mut self, limiter: &Limiter, ledger: &Ledger) {
        let routes = &mut self.report.routes;
        for (index, route) in limiter.routes.iter().enumerate() {
            if limiter.limits.steered_of(route).is_none() {
                continue;
            }
            let new =
                RouteReport::of(ledger.routes.name_at(index), route, limiter, ledger.clock.now());
            if let Some(old) = routes.iter_mut().find(|old| old.name == new.name) {
                (old.load, old.latency) = (old.load.max(new.load), old.latency.max(new.latency));
                old.usual_latency =
                    if old.usual_latency > 0.0 { old.usual_latency } else { new.usual_latency };
                old.limit = new.limit;
            } else if routes.len() < ROUTES_KEPT {
                routes.push(new);
            }
        }
    }

    fn take_census(&mut self, limiter: &Limiter, ledger: &Ledger) {
        self.next_census = ledger.clock.now().plus(CENSUS_INTERVAL);
        let requests = ledger.requests.scan(&mut self.cursor, CENSUS).or_else(|| {
            self.cursor = Cursor::default();
            ledger.requests.scan(&mut self.cursor, CENSUS)
        });
        for request in requests.into_iter().flatten().map(|id| &ledger.requests[id]) {
            let route = request.route.and_then(|route| limiter.routes.get(route.index()));
            if request.has_slot() && route.is_some_and(|it| limiter.limits.steered_of(it).is_some())
            {
                let tenant = ledger.tenants[request.tenant].name.clone();
                *self.slots_by_tenant.entry(tenant).or_default() += u64::from(request.slots);
                self.slots += u64::from(request.slots);
            }
        }
        if self.slots_by_tenant.len() > TENANTS_COUNTED {
            self.slots_by_tenant = self.heaviest(TENANTS_COUNTED / 2).into_iter().collect();
        }
    }

    fn heaviest(&self, count: usize) -> Vec<(Name, u64)> {
        let mut all =
            Vec::from_iter(self.slots_by_tenant.iter().map(|(name, &slots)| (name.clone(), slots)));
        all.sort_by(|a, b| b.1.cmp(&a.1).then_with(|| a.0.as_bytes().cmp(b.0.as_bytes())));
        all.truncate(count);
        all
    }

    fn report(&self) -> EpisodeReport {
        let part = |(name, slots)| (name, slots as f64 / self.slots as f64);
        let tenants = self.heaviest(TENANTS_REPORTED).into_iter().map(part).collect();
        EpisodeReport { tenants, ..self.report.clone() }
    }
}

//! Finds which routes to limit, and how far, from their load and a sample of their latencies. It has no
//! clock or lock. `docs/adaptive-capacity.md` explains it in one page. Times are in seconds.
//!
//! A route is open until there is evidence against it. One whose load jumps is paced, as in TCP's slow
//! start, so that a flood cannot bury the backend before it is seen. When requests have been late for a
//! while, the routes that explain it are limited, and [`steering`] moves their limits.

mod alarm;
mod history;
mod latency;
mod limit;
mod limits;
mod route;
mod sample;
mod steering;
mod stream;

use self::history::with_chance;
pub(crate) use self::limit::{LIMITS, Limit, LimitId, Queueing};
use self::limits::Limits;
pub(crate) use self::route::Route;
pub(crate) use self::sample::{End, Ending, Sample};
use self::steering::{DIP, Plant, Steering};
use self::stream::Stream;

/// The shortest and the longest time between steps. Between them it is a quarter of a latency.
const INTERVAL: (f64, f64) = (0.001, 0.01);
/// A pacing limit doubles after half of a latency within these bounds, or after the third figure while
/// the latency is unknown. It waits the last many times as long while more demand comes with lateness.
const PACE: (f64, f64, f64, f64) = (0.005, 0.15, 0.07, 0.6);
/// A limit goes once it has held nothing back for this long.
const UNUSED_LIFETIME: f64 = 4.0;
/// Load that has built up slowly is compared with that of this long ago.
const SLOW_BUILD_UP: f64 = 45.0;
/// A route that has grown by less than this part of another's growth is left open at first.
const MINOR_CAUSE: f64 = 0.3;
/// The first cut keeps this part of the load that the route's own latency suggests.
const FIRST_CUT: f64 = 0.6;
/// The first cut of a route without more demand keeps this part of its load.
const CAUTIOUS_CUT: f64 = 0.25;
/// The least that a first cut leaves.
const LEAST_FIRST_LEVEL: f64 = 1.0;
/// Under a ceiling, lateness with fewer than this in flight is put down to the requests themselves.
const LIGHT_LOAD: u32 = 8;
/// A baseline that was learned under load is checked only on a route that is quicker than this.
const LONGEST_CHECKED: f64 = 2.0;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Mode {
    Enforcing,
    /// Limits are found but have no effect, so they cannot be steered.
    Observing,
    /// One route is always limited, within these bounds.
    Ceiling {
        least: f64,
        most: f64,
    },
}

#[derive(Clone, Debug)]
pub(crate) struct Limiter {
    pub(crate) routes: Vec<Route>,
    pub(crate) limits: Limits,
    pub(crate) mode: Mode,
    /// It exists while some limit has evidence behind it.
    steering: Option<Steering>,
    /// Whether the baselines may have been learned in a flood, because nothing was paced then.
    has_doubts: bool,
    stepped: f64,
}

/// Who has been late for long enough to act on.
#[derive(Clone, Copy)]
struct Evidence {
    onset: f64,
    /// The tenant, if only one has.
    only: Option<u32>,
    late_routes: usize,
}

/// A route to limit, its load before the lateness, and the level to cut it to.
struct Cause {
    route: usize,
    usual: f64,
    level: f64,
}

impl Limiter {
    pub(crate) fn new(mode: Mode, now: f64) -> Self {
        let (routes, limits) = (Vec::new(), Limits::default());
        Self { routes, limits, mode, steering: None, has_doubts: false, stepped: now }
    }

    /// A limiter of one route, whose limit starts here and never goes.
    pub(crate) fn with_ceiling(level: f64) -> Self {
        let mut limiter = Self::new(Mode::Ceiling { least: 1.0, most: f64::INFINITY }, 0.0);
        limiter.routes.push(Route::default());
        if let Some(limit) = limiter.limits.add(&mut limiter.routes[0], 0.0) {
            limit.is_pacing = false;
            limit.speed_up();
            limit.set(level, 0.0);
        }
        Self { steering: Some(Steering::new(0.0, 0.0)), ..limiter }
    }

    pub(crate) fn route(&mut self, index: usize) -> &mut Route {
        if self.routes.len() <= index {
            self.routes.resize_with(index + 1, Route::default);
        }
        &mut self.routes[index]
    }

    /// Whether some route is limited because requests were late.
    pub(crate) fn has_evidence(&self) -> bool {
        self.steering.as_ref().is_some_and(Steering::has_evidence)
    }

    /// Begins to enforce on a service that may already be flooded.
    pub(crate) fn begin_under_load(&mut self) {
        (self.mode, self.has_doubts) = (Mode::Enforcing, self.steering.is_none());
    }

    /// Paces a route that has reached its threshold.
    pub(crate) fn pace(&mut self, route: usize, now: f64) {
        if self.mode == Mode::Enforcing {
            self.limits.add(&mut self.routes[route], now);
        }
    }

    /// Ends a pacing limit, which has made no request late.
    pub(crate) fn end_pacing(&mut self, id: LimitId) {
        let is_calm = !self.routes.iter().any(is_late);
        for route in self.routes.iter_mut().filter(|route| is_calm && route.limit == Some(id)) {
            let level =
                self.limits.get(id).map_or(0.0, |it| it.level() + f64::from(it.queueing.waiting));
            route.proven_load = route.proven_load.max(level / 2.0).max(route.in_flight.into());
        }
        self.limits.remove(id, &mut self.routes);
    }

    /// Whether the limits are only an experiment on a backend that may have room.
    pub(crate) fn is_tentative(&self) -> bool {
        self.steering.as_ref().is_none_or(Steering::is_tentative)
    }

    pub(crate) fn reason(&self) -> &'static str {
        let unsteered = if self.limits.iter().next().is_some() { "rising" } else { "open" };
        self.steering.as_ref().map_or(unsteered, Steering::reason)
    }

    /// The first limit, in whole slots.
    pub(crate) fn ceiling(&self) -> usize {
        self.limits.get(0).map_or(usize::MAX, |limit| limit.level().round() as usize)
    }

    /// How long until the next step.
    pub(crate) fn interval(&self) -> f64 {
        let known = self.limits.iter().map(|limit| limit.hold_time).filter(|&time| time > 0.0);
        known.fold(INTERVAL.1, |least, time| least.min(time / 4.0)).max(INTERVAL.0)
    }

    pub(crate) fn step(&mut self, now: f64, queueing: &[Queueing; LIMITS]) {
        self.take_readings(now, queueing);
        if let Some(evidence) = self.evidence(now) {
            self.answer(evidence, now);
        } else if self.has_doubts {
            self.check_baseline(now);
        }
        let is_steered = self.steering.is_some() && self.mode != Mode::Observing;
        for route in &mut self.routes {
            let is_limited = self.limits.steered_of(route).is_some();
            for stream in route.streams_mut() {
                stream.is_witness = is_steered
                    && (stream.is_witness || is_limited || stream.alarm.is_standing(now));
                if !stream.is_witness
                    && !(is_limited || self.mode == Mode::Observing && self.steering.is_some())
                {
                    stream.review(now);
                }
            }
        }
        self.accept_light_lateness(now);
        if let Some(steering) = self.steering.as_mut().filter(|_| is_steered) {
            let plant = &mut Plant { routes: &mut self.routes, limits: &mut self.limits, now };
            // No further route has explained the lateness since the last step.
            if steering.is_futile { steering.give_up(plant) } else { steering.step(plant) }
        }
        self.advance_pacing(now);
        self.keep_in_bounds(now);
    }

    fn take_readings(&mut self, now: f64, queueing: &[Queueing; LIMITS]) {
        let seconds = now - std::mem::replace(&mut self.stepped, now);
        let (mut loads, mut hold_times) = ([0; LIMITS], [0.0_f64; LIMITS]);
        for route in &mut self.routes {
            route.advance(seconds, self.limits.steered_of(route).is_some(), now);
            if let Some(id) = route.limit {
                loads[id] += route.in_flight;
                hold_times[id] = hold_times[id].max(route.hold_time());
            }
        }
        for (id, limit) in self.limits.with_ids() {
            limit.hold_time = hold_times[id];
            limit.advance(loads[id], queueing[id], seconds, now);
        }
        self.limits.is_vacating = queueing.map(|queueing| queueing.waiting > 0);
    }

    fn streams(&self) -> impl Iterator<Item = (Option<u32>, &Stream)> + Clone {
        self.routes.iter().flat_map(Route::streams)
    }

    fn evidence(&self, now: f64) -> Option<Evidence> {
        // In an episode the alarms are restarted too often to be left standing.
        let counts = |stream: &Stream| match self.steering {
            Some(_) => stream.alarm.is_raised(),
            None => stream.alarm.is_standing(now),
        };
        let late = self.streams().filter(|(_, stream)| counts(stream));
        let onset = late.map(|(_, stream)| stream.alarm.onset()).reduce(f64::min)?;
        let mut tenants = self.streams().filter(|(_, it)| it.alarm.is_suspect()).map(|it| it.0);
        let only = tenants.next()?.filter(|&first| tenants.all(|other| other == Some(first)));
        let late_routes = self.routes.iter().filter(|route| is_late(route)).count();
        Some(Evidence { onset, only, late_routes })
    }

    fn waiting(&self, route: &Route) -> u32 {
        route.limit.and_then(|id| self.limits.get(id)).map_or(0, |limit| limit.queueing.waiting)
    }

    /// When the route's load began to grow, if more demand or a hog explains the lateness.
    fn demand_since(&self, route: &Route, evidence: Evidence, now: f64) -> Option<f64> {
        let paced = route.limit.and_then(|id| self.limits.get(id)).map(|limit| limit.since);
        let onset = paced.map_or(evidence.onset, |since| since.min(evidence.onset));
        // Without a history, every route seems to have more demand.
        let is_known =
            route.has_history_before(onset) || paced.is_some() && self.steering.is_none();
        if (evidence.only.is_some() || !is_known) && !is_late(route) {
            return None;
        }
        let is_cause = |since: f64| {
            route.has_more_demand_since(since, self.waiting(route))
                || route.has_grown_since(since) && route.has_hog(evidence.late_routes > 1)
        };
        // Load that came in one go shows as lateness only when its last requests have waited.
        let is_first = is_late(route) && self.steering.is_none();
        let earlier = [onset - route.present_latency(now), onset - SLOW_BUILD_UP].into_iter();
        let earlier =
            earlier.enumerate().filter(|&(index, it)| is_first && (index == 0 || it > 0.0));
        [onset].into_iter().chain(earlier.map(|it| it.1)).find(|&since| is_cause(since))
    }

    fn open_routes(&self) -> impl Iterator<Item = (usize, &Route)> {
        self.routes.iter().enumerate().filter(|(_, route)| self.limits.steered_of(route).is_none())
    }

    /// The routes with more demand. The other late routes are taken for their victims.
    fn causes(&self, evidence: Evidence, now: f64) -> Vec<Cause> {
        // In an episode, only a jump in load shows a further cause before the cuts have been judged.
        let may_be_cause = |route: &Route| {
            self.steering
                .as_ref()
                .is_none_or(|it| it.is_futile || route.limit.is_some() && it.is_steady())
        };
        let cause = |(index, route): (usize, &Route)| {
            let usual = route.history.load_before(self.demand_since(route, evidence, now)?);
            let growth = f64::from(route.in_flight + self.waiting(route)) - usual;
            let level =
                route.load_without_queue(now).map_or(usual, |load| usual.max(FIRST_CUT * load));
            // With no other route late, the lateness may be the requests' own.
            let least =
                if evidence.late_routes > 1 { 0.0 } else { f64::from(route.in_flight) / 16.0 };
            Some((Cause { route: index, usual, level: level.max(least) }, growth))
        };
        let all: Vec<_> =
            self.open_routes().filter(|it| may_be_cause(it.1)).filter_map(cause).collect();
        let most = all.iter().map(|&(_, growth)| growth).fold(0.0, f64::max);
        all.into_iter().filter(|&(_, growth)| growth >= MINOR_CAUSE * most).map(|it| it.0).collect()
    }

    /// The late routes that have grown since `onset`, although they have no more demand.
    fn grown(&self, onset: f64, evidence: Evidence) -> Vec<Cause> {
        let grown = self.open_routes().filter(|(_, it)| {
            (evidence.only.is_none() && it.has_history_before(onset) || is_late(it))
                && it.has_grown_since(onset)
        });
        let cause = |(index, route): (usize, &Route)| {
            let usual = route.history.load_before(onset);
            Cause {
                route: index,
                usual,
                level: usual.max(CAUTIOUS_CUT * f64::from(route.in_flight)),
            }
        };
        grown.map(cause).collect()
    }

    /// When latency began to rise, if it goes on rising on a route that has grown.
    fn worsening_since(&self, now: f64) -> Option<f64> {
        let since = |route: &Route| {
            let late = route.streams().filter(|(_, stream)| stream.alarm.is_standing(now));
            let since = late
                .filter_map(|(_, stream)| stream.worsening_since(route.last_answer, now))
                .reduce(f64::min);
            since.filter(|&since| route.has_grown_since(since))
        };
        self.open_routes().filter_map(|(_, route)| since(route)).reduce(f64::min)
    }

    fn answer(&mut self, evidence: Evidence, now: f64) {
        let mut causes = self.causes(evidence, now);
        let onset = match &self.steering {
            None => self.worsening_since(now),
            Some(steering) => steering.is_futile.then_some(steering.onset),
        };
        let has_demand = !causes.is_empty();
        if causes.is_empty() {
            causes = onset.map_or(causes, |onset| self.grown(onset, evidence));
        }
        for limit in self.limits.steered_mut() {
            limit.only = limit.only.filter(|_| limit.only == evidence.only);
            if self.mode == Mode::Observing {
                limit.last_full = now;
            }
        }
        if causes.is_empty() {
            return;
        }
        let (mut before, mut after) = (0.0, 0.0);
        for &Cause { route: index, usual, level } in &causes {
            let route = &mut self.routes[index];
            (route.usual_load, route.proven_load) = (usual, 0.0);
            let level = level.max(if self.mode == Mode::Observing {
                with_chance(usual)
            } else {
                LEAST_FIRST_LEVEL
            });
            (before, after) = (before + f64::from(route.in_flight), after + level);
            self.impose(index, level, evidence.only, now);
        }
        for stream in self.routes.iter_mut().flat_map(Route::streams_mut) {
            stream.is_witness |= stream.alarm.is_suspect();
            if stream.is_witness && self.steering.is_none() {
                stream.retract();
            }
        }
        let steering =
            self.steering.get_or_insert(Steering::new(onset.unwrap_or(evidence.onset), now));
        steering.has_demand |= has_demand;
        steering.fall(
            after / before,
            &mut Plant { routes: &mut self.routes, limits: &mut self.limits, now },
        );
        self.has_doubts = false;
    }

    fn impose(&mut self, route: usize, level: f64, only: Option<u32>, now: f64) {
        let route = &mut self.routes[route];
        let is_shared = route.limit.is_none()
            && self.limits.add(route, now).is_none()
            && self.limits.join_nearest(route).is_some();
        let Some(limit) = route.limit.and_then(|id| self.limits.get_mut(id)) else { return };
        let level = if is_shared { level + limit.level() } else { level };
        limit.usual += route.usual_load;
        limit.previous = f64::from(limit.load + limit.queueing.waiting);
        limit.mark_too_high(limit.load.into(), false, now);
        limit.speed_up();
        (limit.only, limit.is_pacing, limit.last_full) = (only.filter(|_| !is_shared), false, now);
        limit.set(level.max(limit.queueing.light.into()), now);
    }

    /// Holds a hog back for a moment, once, to learn whether its route's baseline includes a queue.
    fn check_baseline(&mut self, now: f64) {
        let is_known = |route: &Route| route.in_flight == 0 || route.hold_time() > 0.0;
        let is_loaded =
            |route: &Route| f64::from(route.in_flight) > with_chance(f64::from(LIGHT_LOAD));
        let is_due = |route: &Route| is_loaded(route) && route.hold_time() < LONGEST_CHECKED;
        if !self.routes.iter().filter(|route| is_loaded(route)).all(is_known)
            || self.limits.iter().next().is_some()
        {
            return;
        }
        self.has_doubts = false;
        let flooded = self.routes.iter().enumerate().filter(|(_, route)| is_due(route));
        let Some((index, hog)) =
            flooded.filter_map(|(index, it)| Some((index, it.history.main_tenant()?))).next()
        else {
            return;
        };
        self.impose(index, self.routes[index].in_flight.into(), Some(hog), now);
        self.limits.steered_mut().for_each(Limit::start_afresh);
        let plant = &mut Plant { routes: &mut self.routes, limits: &mut self.limits, now };
        self.steering.insert(Steering::new(now, now)).dip(DIP, plant);
    }

    fn accept_light_lateness(&mut self, now: f64) {
        let is_light = |limit: &Limit| {
            limit.load < LIGHT_LOAD && !limit.binds() && f64::from(limit.load) < limit.level() / 2.0
        };
        if matches!(self.mode, Mode::Ceiling { .. }) && self.limits.iter().all(is_light) {
            self.routes
                .iter_mut()
                .flat_map(Route::streams_mut)
                .for_each(|stream| stream.forget(now));
        }
    }

    /// Doubles each pacing limit that has held requests back, and ends those that have not.
    fn advance_pacing(&mut self, now: f64) {
        let is_suspect = self.streams().any(|(_, stream)| stream.is_doubtful_since(now - PACE.3));
        for index in 0..self.routes.len() {
            let route = &self.routes[index];
            let Some(id) = route.limit else { continue };
            let Some(limit) = self.limits.get_mut(id).filter(|limit| limit.is_pacing) else {
                continue;
            };
            let interval = match limit.hold_time {
                _ if !route.has_more_demand_since(limit.since, limit.queueing.waiting) => 0.0,
                _ if is_suspect => PACE.3,
                0.0 => PACE.2,
                latency => (latency / 2.0).clamp(PACE.0, PACE.1),
            };
            if limit.binds() && now - limit.changed >= interval {
                limit.widen(now);
            } else if now - limit.last_held_back >= PACE.3 {
                self.end_pacing(id);
            }
        }
    }

    /// Removes the limits that hold nothing back, or keeps a ceiling within its bounds.
    fn keep_in_bounds(&mut self, now: f64) {
        for id in 0..LIMITS {
            let Some(limit) = self.limits.get_mut(id).filter(|limit| !limit.is_pacing) else {
                continue;
            };
            match self.mode {
                Mode::Ceiling { least, most } => limit.keep_within(least, most),
                _ if now - limit.last_full > UNUSED_LIFETIME => {
                    self.limits.remove(id, &mut self.routes)
                }
                _ => {}
            }
        }
        self.steering.take_if(|_| self.limits.steered().next().is_none());
    }
}

fn is_late(route: &Route) -> bool {
    route.streams().any(|(_, stream)| stream.alarm.is_suspect())
}

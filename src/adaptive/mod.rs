//! Finds which routes to limit, and how far, from their load and a sample of their latencies. It has no
//! clock or lock. `docs/adaptive-capacity.md` explains it in one page. Times are in seconds.
//!
//! A route is open until there is evidence against it. One whose load jumps is paced, as in TCP's slow
//! start, so that a flood cannot bury the backend before it is seen. When requests have been late for a
//! while, [`causes`] finds the routes that explain it, and [`steering`] moves their limits.

mod alarm;
mod causes;
mod failures;
mod history;
mod latency;
mod limit;
mod limits;
mod plant;
mod route;
mod sample;
mod steering;
mod stream;

use self::causes::{Cause, Lateness};
use self::history::with_chance;
pub(crate) use self::limit::{LIMITS, Limit, LimitId, Queueing};
use self::limits::Limits;
use self::plant::Plant;
pub(crate) use self::route::Route;
pub(crate) use self::sample::{End, Ending, Sample};
use self::steering::Steering;

/// Steps come this many times in a latency, within these bounds.
const STEPS_IN_A_LATENCY: f64 = 4.0;
const SHORTEST_INTERVAL: f64 = 0.001;
const LONGEST_INTERVAL: f64 = 0.01;
/// A pacing limit widens after half of a latency within these bounds, so that a burst loses little.
const QUICKEST_PACE: f64 = 0.005;
const SLOWEST_PACE: f64 = 0.3;
const PACE_WHILE_UNKNOWN: f64 = 0.07;
/// While some requests look late it waits this long, which gives the alarms time to decide.
const PACE_ON_SUSPICION: f64 = 0.6;
/// A limit goes once it has not been needed for this long.
const UNUSED_LIFETIME: f64 = 4.0;
/// Lateness with fewer than this in flight is put down to the requests themselves.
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
    /// It exists while some limit is more than pacing.
    steering: Option<Steering>,
    /// Whether a baseline may have been learned in a flood, because the flood was there first.
    has_doubts: bool,
    began: f64,
    stepped: f64,
}

impl Limiter {
    pub(crate) fn new(mode: Mode, now: f64) -> Self {
        let (routes, limits) = (Vec::new(), Limits::default());
        Self { routes, limits, mode, steering: None, has_doubts: false, began: now, stepped: now }
    }

    /// A limiter of one route, whose limit starts here and never goes.
    pub(crate) fn with_ceiling(level: f64) -> Self {
        let mut limiter = Self::new(Mode::Ceiling { least: 1.0, most: f64::INFINITY }, 0.0);
        limiter.routes.push(Route::default());
        limiter.limits.impose(&mut limiter.routes[0], level, None, 0.0);
        limiter.limits.steered_mut().for_each(Limit::start_afresh);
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
            self.has_doubts |= self.routes[route].hold_time() == 0.0;
            self.limits.add(&mut self.routes[route], now);
        }
    }

    /// Ends a pacing limit. If it has made no request late, its load is not paced again soon.
    pub(crate) fn end_pacing(&mut self, id: LimitId) {
        let is_calm = !self.routes.iter().any(Route::is_late);
        let demand =
            self.limits.get(id).map_or(0.0, |it| it.level() + f64::from(it.queueing.waiting));
        for route in self.routes.iter_mut().filter(|route| is_calm && route.limit == Some(id)) {
            route.proven_load = route.proven_load.max(demand / 2.0).max(route.in_flight.into());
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
        (known.fold(f64::INFINITY, f64::min) / STEPS_IN_A_LATENCY)
            .clamp(SHORTEST_INTERVAL, LONGEST_INTERVAL)
    }

    pub(crate) fn step(&mut self, now: f64, queueing: &[Queueing; LIMITS]) {
        self.take_readings(now, queueing);
        if !self.answer_lateness(now) && self.has_doubts {
            self.check_baseline(now);
        }
        self.review_streams(now);
        if let Some(steering) = self.steering.as_mut().filter(|_| self.mode != Mode::Observing) {
            steering.step(&mut Plant { routes: &mut self.routes, limits: &mut self.limits, now });
        }
        self.pace_suspects(now);
        self.advance_pacing(now);
        self.keep_in_bounds(now);
    }

    fn take_readings(&mut self, now: f64, queueing: &[Queueing; LIMITS]) {
        let seconds = now - std::mem::replace(&mut self.stepped, now);
        for route in &mut self.routes {
            route.history.begin(now - self.began);
            route.advance(seconds, self.limits.steered_of(route).is_some(), now);
        }
        self.limits.advance(&self.routes, queueing, seconds, now);
    }

    /// Limits the routes that explain lateness. Returns whether there is any lateness.
    fn answer_lateness(&mut self, now: f64) -> bool {
        let found = Lateness::find(&self.routes, &self.limits, self.steering.as_ref(), now);
        let Some(lateness) = found else { return false };
        let (only, worsening) = (lateness.only, lateness.worsening_since());
        let onset = worsening.unwrap_or(lateness.onset);
        let mut causes = lateness.with_more_demand(worsening.is_some());
        let has_demand = !causes.is_empty();
        if !has_demand && worsening.is_some() {
            causes = lateness.grown_since(onset);
        }
        for limit in self.limits.steered_mut() {
            limit.only = limit.only.filter(|_| limit.only == only);
            if self.mode == Mode::Observing {
                limit.last_full = now;
            }
        }
        if causes.is_empty() {
            return true;
        }
        let (mut before, mut after) = (0.0, 0.0);
        for Cause { route, usual, level } in causes {
            let route = &mut self.routes[route];
            let level =
                level.max(if self.mode == Mode::Observing { with_chance(usual) } else { 1.0 });
            (route.usual_load, route.proven_load) = (usual, 0.0);
            self.limits.impose(route, level, only, now);
            before += f64::from(route.in_flight);
            after += self.limits.steered_of(route).map_or(level, Limit::level);
        }
        for stream in self.routes.iter_mut().flat_map(Route::streams_mut) {
            stream.is_witness |= stream.alarm.is_suspect();
            if stream.is_witness && self.steering.is_none() {
                stream.retract();
            }
        }
        let steering = self.steering.get_or_insert(Steering::new(onset, now));
        (steering.has_demand, self.has_doubts) = (steering.has_demand || has_demand, false);
        steering.fall(
            after / before,
            &mut Plant { routes: &mut self.routes, limits: &mut self.limits, now },
        );
        true
    }

    /// Holds a hog back for a moment, once, to learn whether its route's baseline includes a queue.
    fn check_baseline(&mut self, now: f64) {
        let load = |route: &Route| route.proven_load.max(route.in_flight.into());
        let is_loaded = |route: &Route| load(route) > with_chance(LIGHT_LOAD.into());
        let is_unknown = |route: &Route| is_loaded(route) && route.hold_time() == 0.0;
        if self.routes.iter().any(is_unknown) || self.limits.iter().next().is_some() {
            return;
        }
        self.has_doubts = false;
        let mut due =
            self.routes.iter_mut().filter(|it| is_loaded(it) && it.hold_time() < LONGEST_CHECKED);
        let Some((hog, route)) = due.find_map(|it| Some((it.history.main_tenant()?, it))) else {
            return;
        };
        self.limits.impose(route, load(route), Some(hog), now);
        self.limits.steered_mut().for_each(Limit::start_afresh);
        let plant = &mut Plant { routes: &mut self.routes, limits: &mut self.limits, now };
        self.steering.insert(Steering::new(now, now)).dip(plant);
    }

    /// Sorts the streams into witnesses, which steer the limits, and others, which follow their latency.
    fn review_streams(&mut self, now: f64) {
        let is_light = |limit: &Limit| {
            limit.load < LIGHT_LOAD && !limit.binds() && f64::from(limit.load) < limit.level() / 2.0
        };
        let is_idle_ceiling =
            matches!(self.mode, Mode::Ceiling { .. }) && self.limits.iter().all(is_light);
        for route in &mut self.routes {
            let is_limited = self.limits.steered_of(route).is_some();
            for stream in route.streams_mut() {
                stream.is_witness = self.steering.is_some()
                    && (stream.is_witness || is_limited || stream.alarm.is_standing(now));
                if is_idle_ceiling {
                    stream.forget(now);
                } else if !stream.is_witness {
                    stream.review(now);
                }
            }
        }
    }

    /// When a quick request started that is late and has no answer yet, unless later ones were on time.
    fn stuck_since(&self, now: f64) -> Option<f64> {
        self.routes
            .iter()
            .filter_map(|route| route.stuck_since(now - PACE_ON_SUSPICION))
            .reduce(f64::min)
    }

    /// Paces the routes with more demand as soon as a quick request is stuck. On a server with few workers,
    /// a handful of slow requests is seconds of backlog.
    fn pace_suspects(&mut self, now: f64) {
        let Some(onset) = self.stuck_since(now).filter(|_| self.mode == Mode::Enforcing) else {
            return;
        };
        for route in self.routes.iter_mut().filter(|it| it.limit.is_none() && !it.is_quick()) {
            if route.has_more_demand_since(onset, 0) {
                self.limits.add(route, now);
            }
        }
    }

    /// Widens each pacing limit that has held requests back, and ends those that have not.
    fn advance_pacing(&mut self, now: f64) {
        let is_doubtful = |route: &Route| {
            route.streams().any(|(_, it)| it.is_doubtful_since(now - PACE_ON_SUSPICION))
        };
        let (is_suspect, is_stuck) =
            (self.routes.iter().any(is_doubtful), self.stuck_since(now).is_some());
        for index in 0..self.routes.len() {
            let route = &self.routes[index];
            let Some(id) = route.limit else { continue };
            let Some(limit) = self.limits.get_mut(id).filter(|limit| limit.is_pacing) else {
                continue;
            };
            let interval = match limit.hold_time {
                _ if !route.has_more_demand_since(limit.since, limit.queueing.waiting) => 0.0,
                _ if is_suspect || is_stuck && !route.is_quick() => PACE_ON_SUSPICION,
                0.0 => PACE_WHILE_UNKNOWN,
                latency => (latency / 2.0).clamp(QUICKEST_PACE, SLOWEST_PACE),
            };
            if limit.binds() && now - limit.changed >= interval {
                limit.widen(interval == PACE_ON_SUSPICION, now);
            } else if now - limit.last_held_back >= PACE_ON_SUSPICION {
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
            if let Mode::Ceiling { least, most } = self.mode {
                limit.keep_within(least, most);
            } else if now - limit.last_full > UNUSED_LIFETIME {
                self.limits.remove(id, &mut self.routes);
            }
        }
        self.steering.take_if(|_| self.limits.steered().next().is_none());
    }
}

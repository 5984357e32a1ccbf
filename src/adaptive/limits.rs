//! The limits in force, and which routes they apply to.

use super::limit::{LIMITS, Limit, LimitId, Queueing};
use super::route::Route;

/// Requests that take this many times as long as others are of another kind.
pub(super) const MUCH_SLOWER: f64 = 8.0;

/// Invariant: a route's `limit` is the place of a limit here.
#[derive(Clone, Debug, Default)]
pub(crate) struct Limits {
    places: [Option<Limit>; LIMITS],
    /// The places in which requests still wait for a limit that has gone.
    is_vacating: [bool; LIMITS],
}

impl Limits {
    pub(crate) fn get(&self, id: LimitId) -> Option<&Limit> {
        self.places[id].as_ref()
    }

    pub(crate) fn get_mut(&mut self, id: LimitId) -> Option<&mut Limit> {
        self.places[id].as_mut()
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = &Limit> {
        self.places.iter().flatten()
    }

    fn with_ids(&mut self) -> impl Iterator<Item = (LimitId, &mut Limit)> {
        self.places.iter_mut().enumerate().filter_map(|(id, limit)| Some((id, limit.as_mut()?)))
    }

    /// The limits that have evidence behind them.
    pub(crate) fn steered(&self) -> impl Iterator<Item = &Limit> {
        self.iter().filter(|limit| !limit.is_pacing)
    }

    pub(super) fn steered_mut(&mut self) -> impl Iterator<Item = &mut Limit> {
        self.steered_with_ids().map(|(_, limit)| limit)
    }

    pub(super) fn steered_with_ids(&mut self) -> impl Iterator<Item = (LimitId, &mut Limit)> {
        self.with_ids().filter(|(_, limit)| !limit.is_pacing)
    }

    pub(crate) fn steered_of(&self, route: &Route) -> Option<&Limit> {
        self.get(route.limit?).filter(|limit| !limit.is_pacing)
    }

    /// The limits that cuts fall on: those above their routes' usual load, or all if there are none.
    pub(super) fn cuttable(&mut self) -> impl Iterator<Item = (LimitId, &mut Limit)> {
        let are_all_low = self.steered().all(Limit::is_at_usual);
        self.steered_with_ids().filter(move |(_, limit)| are_all_low || !limit.is_at_usual())
    }

    /// Whether the load has come down to the limits. Those of much slower requests are not waited for.
    pub(super) fn are_met(&self) -> bool {
        let time =
            |limit: &Limit| if limit.hold_time > 0.0 { limit.hold_time } else { f64::INFINITY };
        let quickest = self.steered().map(time).fold(f64::INFINITY, f64::min);
        self.steered().all(|limit| limit.is_met() || time(limit) > MUCH_SLOWER * quickest)
    }

    pub(super) fn are_lowest(&self) -> bool {
        self.steered().all(Limit::is_lowest)
    }

    /// The first steered limit after this one that holds requests back, counting round.
    pub(super) fn next_binding(&self, last: LimitId) -> Option<LimitId> {
        let mut ids = (1..=LIMITS).map(|offset| (last + offset) % LIMITS);
        ids.find(|&id| self.get(id).is_some_and(|limit| !limit.is_pacing && limit.binds()))
    }

    /// Gives the route a pacing limit of its own, if there is a place for one.
    pub(super) fn add(&mut self, route: &mut Route, now: f64) -> Option<&mut Limit> {
        let id = (0..LIMITS).find(|&id| self.places[id].is_none() && !self.is_vacating[id])?;
        route.limit = Some(id);
        let limit = self.places[id].insert(Limit::pacing(route.in_flight.into(), now));
        (limit.load, limit.hold_time) = (route.in_flight, route.hold_time());
        Some(limit)
    }

    /// Limits a route on evidence, to this level, for one tenant `only` if that is given.
    pub(super) fn impose(&mut self, route: &mut Route, level: f64, only: Option<u32>, now: f64) {
        let is_shared = route.limit.is_none() && self.add(route, now).is_none();
        let limit = if is_shared {
            self.join_nearest(route)
        } else {
            route.limit.and_then(|id| self.get_mut(id))
        };
        let Some(limit) = limit else { return };
        let level = if is_shared { level + limit.level() } else { level };
        limit.usual += route.usual_load;
        limit.previous = f64::from(limit.load + limit.queueing.waiting);
        limit.mark_too_high(limit.load.into(), false, now);
        limit.speed_up();
        (limit.only, limit.is_pacing, limit.last_full) = (only.filter(|_| !is_shared), false, now);
        // Light tenants are not the cause, unless there is a crowd of them.
        limit.set(level.max(limit.queueing.light.min(limit.load / 2).into()), now);
    }

    /// Tells each limit the load of its routes, and what has waited for it in the last `seconds`.
    pub(super) fn advance(
        &mut self,
        routes: &[Route],
        queueing: &[Queueing; LIMITS],
        seconds: f64,
        now: f64,
    ) {
        for (id, limit) in self.with_ids() {
            let own = routes.iter().filter(|route| route.limit == Some(id));
            limit.hold_time = own.clone().map(Route::hold_time).fold(0.0, f64::max);
            limit.advance(own.map(|route| route.in_flight).sum(), queueing[id], seconds, now);
        }
        self.is_vacating = queueing.map(|queueing| queueing.waiting > 0);
    }

    /// Puts the route under the limit whose requests take about as long as its own.
    fn join_nearest(&mut self, route: &mut Route) -> Option<&mut Limit> {
        let distance = |limit: &Limit| (limit.hold_time / route.hold_time()).ln().abs();
        let (id, limit) = self.with_ids().min_by(|a, b| distance(a.1).total_cmp(&distance(b.1)))?;
        (route.limit, limit.load) = (Some(id), limit.load + route.in_flight);
        Some(limit)
    }

    pub(super) fn remove(&mut self, id: LimitId, routes: &mut [Route]) {
        self.is_vacating[id] = self.places[id].take().is_some();
        for route in routes.iter_mut().filter(|route| route.limit == Some(id)) {
            route.limit = None;
        }
    }
}

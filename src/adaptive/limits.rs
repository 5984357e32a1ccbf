//! The limits in force, and which routes they apply to.

use super::limit::{LIMITS, Limit, LimitId};
use super::route::Route;

/// Requests that take this many times as long as others are of another kind.
pub(super) const MUCH_SLOWER: f64 = 8.0;

/// Invariant: a route's `limit` is the place of a limit here.
#[derive(Clone, Debug, Default)]
pub(crate) struct Limits {
    places: [Option<Limit>; LIMITS],
    /// The places in which requests still wait for a limit that has gone.
    pub(super) is_vacating: [bool; LIMITS],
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

    pub(super) fn with_ids(&mut self) -> impl Iterator<Item = (LimitId, &mut Limit)> {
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

    /// Puts the route under the limit whose requests take about as long as its own.
    pub(super) fn join_nearest(&mut self, route: &mut Route) -> Option<&mut Limit> {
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

//! The routes that a partition tells apart, and their counts. The table is bounded: a route that finds no
//! place counts with the requests that name none.

use std::collections::HashMap;
use std::hash::BuildHasher;
use std::time::Duration;

use foldhash::fast::RandomState;

use super::clock::Time;
use super::patience::AnswerTime;
use crate::adaptive::{Limiter, Route as RouteState};
use crate::name::Name;
use crate::ticket::Ticket;

const MAX_ROUTES: usize = 256;
/// A new route looks at this many others for one to replace.
const SAMPLE: usize = 8;
/// A route may be replaced after this long without a request, times the number that it has had, up to
/// `ESTABLISHED`. A scan of paths thereby replaces only its own.
const LIFETIME_FOR_A_REQUEST: Duration = Duration::from_secs(1);
const ESTABLISHED: u32 = 3600;
/// Shards keep a route's place for it, so they get only the routes that have had this many requests.
const LEAST_FOR_SHARDS: u32 = 16;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct RouteId(u8);

impl RouteId {
    pub(super) fn index(self) -> usize {
        self.0.into()
    }
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum RouteName {
    /// The requests that name no route.
    None,
    Given(Name),
    /// The key under which the HTTP layer has found it.
    Found(u64),
}

pub(super) struct Route {
    pub(super) name: RouteName,
    pub(super) answer_time: AnswerTime,
    key: u64,
    /// The requests that refer to it.
    references: u32,
    /// In slots.
    in_flight: u32,
    /// What the shards run of it, when last counted.
    pub(super) on_shards: u32,
    /// Whether the limiter has yet to hear that it has replaced another, and of how many starts.
    is_new: bool,
    unreported_starts: u32,
    requests: u32,
    last_request: Time,
    is_limited: bool,
}

impl Route {
    fn new(name: RouteName, key: u64, now: Time) -> Self {
        Self {
            name,
            answer_time: AnswerTime::default(),
            key,
            references: 0,
            in_flight: 0,
            on_shards: 0,
            is_new: false,
            unreported_starts: 0,
            requests: 0,
            last_request: now,
            is_limited: false,
        }
    }

    /// Whether it is the route with this key, and is more than a passing one.
    pub(super) fn is_established_as(&self, key: u64) -> bool {
        self.key == key && self.requests >= LEAST_FOR_SHARDS
    }

    pub(super) fn count_starts(&mut self, slots: u32) {
        self.unreported_starts = self.unreported_starts.saturating_add(slots);
    }

    fn is_replaceable(&self, now: Time) -> bool {
        let lifetime = LIFETIME_FOR_A_REQUEST * self.requests.saturating_pow(3).min(ESTABLISHED);
        self.references == 0 && !self.is_limited && now.since(self.last_request) >= lifetime
    }
}

/// Invariant: once there is any route, the first is that of the requests that name none.
#[derive(Default)]
pub(super) struct Routes {
    routes: Vec<Route>,
    by_key: HashMap<u64, RouteId, RandomState>,
    /// Where the search for a route to replace goes on.
    hand: usize,
}

/// It is zero for a ticket without a route.
pub(super) fn route_key(ticket: &Ticket, hasher: &RandomState) -> u64 {
    let given = ticket.route.as_ref().map(|name| hasher.hash_one(name));
    given.or(ticket.found_route.map(Into::into)).unwrap_or(0)
}

impl Routes {
    pub(super) fn hasher(&self) -> &RandomState {
        self.by_key.hasher()
    }

    pub(super) fn find(&mut self, ticket: &Ticket, now: Time) -> RouteId {
        if self.routes.is_empty() {
            self.routes.push(Route::new(RouteName::None, 0, now));
        }
        let key = route_key(ticket, self.hasher());
        let id = Some(key).filter(|&key| key != 0).and_then(|key| {
            let name = || ticket.route.clone().map_or(RouteName::Found(key), RouteName::Given);
            self.by_key.get(&key).copied().or_else(|| self.add(Route::new(name(), key, now), now))
        });
        let id = id.unwrap_or(RouteId(0));
        let route = &mut self.routes[id.index()];
        (route.requests, route.last_request) = (route.requests.saturating_add(1), now);
        id
    }

    fn add(&mut self, route: Route, now: Time) -> Option<RouteId> {
        let (key, mut index) = (route.key, self.routes.len());
        if index < MAX_ROUTES {
            self.routes.push(route);
        } else {
            let mut sample = std::iter::repeat_with(|| {
                self.hand = self.hand % (MAX_ROUTES - 1) + 1;
                self.hand
            });
            index = sample.by_ref().take(SAMPLE).find(|&it| self.routes[it].is_replaceable(now))?;
            self.by_key.remove(&self.routes[index].key);
            self.routes[index] = Route { is_new: true, ..route };
        }
        self.by_key.insert(key, RouteId(index as u8));
        Some(RouteId(index as u8))
    }

    fn update(&mut self, id: Option<RouteId>, change: impl FnOnce(&mut Route)) {
        if let Some(id) = id {
            change(&mut self.routes[id.index()]);
        }
    }

    pub(super) fn retain(&mut self, id: Option<RouteId>) {
        self.update(id, |route| route.references += 1);
    }

    pub(super) fn release(&mut self, id: Option<RouteId>) {
        self.update(id, |route| route.references -= 1);
    }

    pub(super) fn start(&mut self, id: Option<RouteId>, slots: u16) {
        self.update(id, |route| {
            route.in_flight += u32::from(slots);
            route.count_starts(slots.into());
        });
    }

    pub(super) fn finish(&mut self, id: Option<RouteId>, slots: u16) {
        self.update(id, |route| route.in_flight -= u32::from(slots));
    }

    pub(super) fn in_flight_at(&self, index: usize) -> u32 {
        self.routes[index].in_flight + self.routes[index].on_shards
    }

    /// Tells the limiter each route's counts.
    pub(super) fn report(&mut self, limiter: &mut Limiter) {
        for (index, route) in self.routes.iter_mut().enumerate() {
            let state = limiter.route(index);
            if std::mem::take(&mut route.is_new) && state.limit.is_none() {
                *state = RouteState::default();
            }
            state.in_flight = route.in_flight + route.on_shards;
            state.count_starts(std::mem::take(&mut route.unreported_starts));
            route.is_limited = state.limit.is_some();
        }
    }

    pub(super) fn name_at(&self, index: usize) -> &RouteName {
        &self.routes[index].name
    }
}

impl std::ops::Index<RouteId> for Routes {
    type Output = Route;

    fn index(&self, id: RouteId) -> &Route {
        &self.routes[id.index()]
    }
}

impl std::ops::IndexMut<RouteId> for Routes {
    fn index_mut(&mut self, id: RouteId) -> &mut Route {
        &mut self.routes[id.index()]
    }
}

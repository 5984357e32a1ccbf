//! Which routes explain lateness. A route with more demand is a cause, and the other late routes are its
//! victims. Without more demand, routes are blamed only while latency goes on rising.

use super::limits::{Limits, MUCH_SLOWER};
use super::route::Route;
use super::steering::Steering;
use super::stream::Stream;

/// At a start every route grows. One that has grown by less than this part of another's growth is left open.
const MINOR_GROWTH: f64 = 0.3;
/// The first cut keeps this part of the load that the route's own latency suggests.
const FIRST_CUT: f64 = 0.6;
/// The first cut of a route without more demand keeps this part of its load.
const CAUTIOUS_CUT: f64 = 0.25;
/// With no other route late, the lateness may be the requests' own, so a cut keeps at least this part.
const DEEPEST_LONE_CUT: f64 = 1.0 / 16.0;
/// Requests that take longer than these seconds may be polls or streams, which need nothing scarce.
const POLL_LIKE: f64 = 4.0;

/// A route to limit, its load before the lateness, and the level to cut it to.
pub(super) struct Cause {
    pub(super) route: usize,
    pub(super) usual: f64,
    pub(super) level: f64,
}

/// Lateness that has lasted long enough to act on, and what is known of the routes.
pub(super) struct Lateness<'a> {
    pub(super) onset: f64,
    /// The tenant, if only one has been late.
    pub(super) only: Option<u32>,
    late_routes: usize,
    /// Whether it has outlasted a burst. In an episode the alarms restart too often to wait for that.
    is_standing: bool,
    routes: &'a [Route],
    limits: &'a Limits,
    episode: Option<&'a Steering>,
    now: f64,
}

impl<'a> Lateness<'a> {
    pub(super) fn find(
        routes: &'a [Route],
        limits: &'a Limits,
        episode: Option<&'a Steering>,
        now: f64,
    ) -> Option<Self> {
        let streams = routes.iter().flat_map(Route::streams);
        let counts =
            |it: &Stream| it.alarm.is_standing(now) || episode.is_some() && it.alarm.is_raised();
        let late = streams.clone().map(|(_, stream)| stream).filter(|stream| counts(stream));
        let onset = late.clone().map(|stream| stream.alarm.onset()).reduce(f64::min)?;
        let is_standing = late.into_iter().any(|stream| stream.alarm.is_standing(now));
        let mut tenants = streams.filter(|(_, it)| it.alarm.is_suspect()).map(|(tenant, _)| tenant);
        let only = tenants.next()?.filter(|&first| tenants.all(|other| other == Some(first)));
        let late_routes = routes.iter().filter(|route| route.is_late()).count();
        Some(Self { onset, only, late_routes, is_standing, routes, limits, episode, now })
    }

    fn open_routes(&self) -> impl Iterator<Item = (usize, &'a Route)> {
        self.routes.iter().enumerate().filter(|(_, route)| self.limits.steered_of(route).is_none())
    }

    /// The routes that have more demand, or a hog. Demand that has built up over many minutes counts only
    /// on a late route, or if the lateness `is_worsening`.
    pub(super) fn with_more_demand(&self, is_worsening: bool) -> Vec<Cause> {
        let cause = |(index, route): (usize, &Route)| {
            let usual = self.demand_since(route).map(|since| route.history.load_before(since));
            let is_suspect = match route.is_late() {
                true => is_worsening || self.episode.is_none(),
                false => is_worsening && self.only.is_none(),
            };
            let built_up = || route.load_before_build_up(self.now).filter(|_| is_suspect);
            Some(self.cut(index, usual.or_else(built_up)?))
        };
        let mut causes: Vec<_> = self.open_routes().filter_map(cause).collect();
        let demand = |cause: &Cause| {
            let route = &self.routes[cause.route];
            f64::from(route.in_flight + self.waiting(route))
        };
        let most = causes.iter().map(demand).fold(0.0, f64::max);
        causes.retain(|it| it.usual > 0.0 || demand(it) >= MINOR_GROWTH * most);
        self.spare_polls(causes, is_worsening)
    }

    fn waiting(&self, route: &Route) -> u32 {
        route.limit.and_then(|id| self.limits.get(id)).map_or(0, |limit| limit.queueing.waiting)
    }

    fn cut(&self, index: usize, usual: f64) -> Cause {
        let route = &self.routes[index];
        let suggested = route.load_without_queue(self.now).map_or(0.0, |load| FIRST_CUT * load);
        let least =
            if self.late_routes > 1 { 0.0 } else { DEEPEST_LONE_CUT * f64::from(route.in_flight) };
        Cause { route: index, usual, level: usual.max(suggested).max(least) }
    }

    /// Leaves out very slow routes that are on time themselves, until there is nothing else to try.
    fn spare_polls(&self, mut causes: Vec<Cause>, is_worsening: bool) -> Vec<Cause> {
        let limited = self.limits.steered().map(|limit| limit.hold_time);
        let times = causes.iter().map(|cause| self.routes[cause.route].hold_time()).chain(limited);
        let quickest = times.filter(|&time| time > 0.0).fold(f64::INFINITY, f64::min);
        let is_like_polls = |route: &Route| {
            let has_quicker = route.hold_time() > MUCH_SLOWER.sqrt() * quickest;
            route.hold_time() > POLL_LIKE && !route.is_late() && (has_quicker || !is_worsening)
        };
        if !self.episode.is_some_and(Steering::is_futile) {
            causes.retain(|cause| !is_like_polls(&self.routes[cause.route]));
        }
        causes
    }

    /// When the route's load began to grow, if more demand or a hog explains the lateness.
    fn demand_since(&self, route: &Route) -> Option<f64> {
        let pacing = route.limit.and_then(|id| self.limits.get(id));
        let onset = pacing.map_or(self.onset, |limit| limit.since.min(self.onset));
        // Without a history, every route seems to have more demand.
        let is_known = route.history.reaches(onset) || pacing.is_some() && self.episode.is_none();
        if (self.only.is_some() || !is_known) && !route.is_late() {
            return None;
        }
        let has_demand = |since| route.has_more_demand_since(since, self.waiting(route));
        let is_cause = |&since: &f64| {
            has_demand(since) || route.has_grown_since(since) && route.has_hog(self.late_routes > 1)
        };
        let Some(episode) = self.episode else {
            // Load that came in one go shows as lateness only when its last requests have waited.
            let arrival = route.is_late().then(|| onset - route.present_latency(self.now));
            return [onset].into_iter().chain(arrival).find(is_cause);
        };
        // The victims of an episode can look like hogs, so only a jump in load makes another cause at once.
        let is_jump = pacing.is_some() && episode.is_steady();
        let outlasts_cuts =
            self.is_standing && !episode.is_steady() && route.history.reaches(episode.onset);
        let since_cuts = Some(episode.onset).filter(|&since| outlasts_cuts && has_demand(since));
        Some(onset)
            .filter(|since| (is_jump || episode.is_futile()) && is_cause(since))
            .or(since_cuts)
    }

    /// When latency began to rise, if it goes on rising on a route that has grown, or cuts have not helped.
    pub(super) fn worsening_since(&self) -> Option<f64> {
        let since = |(_, route): (usize, &Route)| {
            route.worsening_since(self.now).filter(|&since| route.has_grown_since(since))
        };
        match self.episode {
            None => self.open_routes().filter_map(since).reduce(f64::min),
            Some(episode) => episode.is_futile().then_some(episode.onset),
        }
    }

    /// The routes that have more in flight than at `onset`, although they have no more demand.
    pub(super) fn grown_since(&self, onset: f64) -> Vec<Cause> {
        let grown = self.open_routes().filter(|(_, route)| {
            let is_suspect = self.only.is_none() && route.history.reaches(onset) || route.is_late();
            is_suspect && route.has_grown_since(onset)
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
}

//! What the operator is told about routes, and about the spells in which some were limited.

use std::fmt;
use std::time::{Duration, SystemTime};

use crate::name::Name;
use crate::route::RouteFinder;
use crate::scheduler::{EpisodeReport, RouteName, RouteReport, Time};

/// A spell in which [`adaptive`](crate::PolicyBuilder::adaptive) limited routes because requests were late,
/// or in observe mode would have. Pacing a burst is no episode.
///
/// Its `Display` text says in a few sentences what happened and who did it. That text names tenants.
#[derive(Clone, Debug)]
pub struct Episode {
    started: SystemTime,
    duration: Duration,
    is_ongoing: bool,
    is_enforced: bool,
    routes: Vec<RouteSnapshot>,
    /// With their parts of the slots, from 0 to 1.
    pub(crate) tenants: Vec<(Name, f64)>,
    delayed: u64,
    rejected: u64,
}

impl Episode {
    pub(crate) fn new(report: &EpisodeReport, now: Time, finder: &RouteFinder) -> Self {
        let started = SystemTime::now().checked_sub(now.since(report.began));
        Self {
            started: started.unwrap_or(SystemTime::UNIX_EPOCH),
            duration: report.ended.unwrap_or(now).since(report.began),
            is_ongoing: report.ended.is_none(),
            is_enforced: report.is_enforced,
            routes: report.routes.iter().map(|route| RouteSnapshot::new(route, finder)).collect(),
            tenants: report.tenants.clone(),
            delayed: report.delayed,
            rejected: report.rejected,
        }
    }

    /// When it began.
    pub fn started(&self) -> SystemTime {
        self.started
    }

    /// How long it lasted, or has so far. It ends a few seconds after its limits were last needed.
    pub fn duration(&self) -> Duration {
        self.duration
    }

    /// Whether it has yet to end.
    pub fn is_ongoing(&self) -> bool {
        self.is_ongoing
    }

    /// It is `false` in [observe mode](crate::PolicyBuilder::observe), where nothing was held back.
    pub fn is_enforced(&self) -> bool {
        self.is_enforced
    }

    /// The routes that were limited. Their load and latency are the highest that were seen.
    pub fn routes(&self) -> &[RouteSnapshot] {
        &self.routes
    }

    /// The five tenants that held most of those routes' slots, the heaviest first.
    pub fn tenants(&self) -> impl Iterator<Item = &str> {
        self.tenants.iter().map(|(name, _)| name.as_str())
    }

    /// How many requests the limits kept from starting at once, or would have.
    pub fn delayed(&self) -> u64 {
        self.delayed
    }

    /// How many requests of the limited routes were rejected for lack of room or time.
    pub fn rejected(&self) -> u64 {
        self.rejected
    }
}

impl fmt::Display for Episode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (limited, held) = match (self.is_enforced, self.is_ongoing) {
            (true, true) => ("is limited", "have been held back"),
            (true, false) => ("was limited", "were held back"),
            (false, _) => ("would have been limited", "would have been held back"),
        };
        for route in &self.routes {
            let RouteSnapshot { name, in_flight, usual_in_flight, limit, .. } = route;
            write!(f, "{name:?} {limited} to {} at once. ", limit.unwrap_or(0))?;
            write!(f, "It had up to {in_flight} in flight, against {usual_in_flight:.1} usually")?;
            if let Some(latency) = route.latency {
                write!(f, ", and took up to {latency:.1?}")?;
            }
            if let Some(usual) = route.latency.and(route.usual_latency) {
                write!(f, ", against {usual:.1?}")?;
            }
            f.write_str(". ")?;
        }
        for (position, (name, part)) in self.tenants.iter().enumerate() {
            let percent = 100.0 * part;
            match position {
                0 => write!(f, "The tenant {name:?} held {percent:.0}% of the slots")?,
                _ if percent >= 1.0 => write!(f, ", {name:?} {percent:.0}%")?,
                _ => {}
            }
        }
        f.write_str(if self.tenants.is_empty() { "" } else { ". " })?;
        write!(f, "{} requests {held}", self.delayed)?;
        if self.is_enforced {
            write!(f, ", and {} rejected.", self.rejected)
        } else {
            f.write_str(".")
        }
    }
}

/// One route in a [`PartitionSnapshot`](crate::PartitionSnapshot) or an [`Episode`].
#[derive(Clone, Debug)]
pub struct RouteSnapshot {
    name: String,
    in_flight: usize,
    usual_in_flight: f64,
    latency: Option<Duration>,
    usual_latency: Option<Duration>,
    limit: Option<usize>,
}

impl RouteSnapshot {
    pub(crate) fn new(report: &RouteReport, finder: &RouteFinder) -> Self {
        let known = |seconds| Duration::try_from_secs_f64(seconds).ok().filter(|it| !it.is_zero());
        Self {
            name: match &report.name {
                RouteName::None => "other".to_owned(),
                RouteName::Given(name) => name.as_str().to_owned(),
                RouteName::Found(key) => finder.name(*key),
            },
            in_flight: report.load as usize,
            usual_in_flight: report.usual_load,
            latency: known(report.latency),
            usual_latency: known(report.usual_latency),
            limit: report.limit.map(|limit| limit as usize),
        }
    }

    /// The name on the [ticket](crate::Ticket::route), or else the method and path that the HTTP layer
    /// found, such as `GET /users/{id}`. A segment that fewer than three tenants have used may be a
    /// secret, and shows as `*`. Requests without a route are `other`.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The slots that its requests hold.
    pub fn in_flight(&self) -> usize {
        self.in_flight
    }

    /// The mean of that over the last seconds in which it was not limited.
    pub fn usual_in_flight(&self) -> f64 {
        self.usual_in_flight
    }

    /// The latency of its latest requests, once there have been a few.
    pub fn latency(&self) -> Option<Duration> {
        self.latency
    }

    /// Its typical latency without a queue, which is a geometric mean.
    pub fn usual_latency(&self) -> Option<Duration> {
        self.usual_latency
    }

    /// The slots that it may have, if it is limited. Light tenants may have a few more.
    pub fn limit(&self) -> Option<usize> {
        self.limit
    }
}

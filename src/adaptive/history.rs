//! A route's load and its rate of requests, for each second of the last minute in which it was not limited.

use std::collections::VecDeque;

const SECONDS_KEPT: usize = 64;
/// The usual load is averaged over this many seconds, and the usual rate over these.
const SPAN: usize = 4;
const RATE_SPAN: usize = 16;
/// The usual tenants are those of this many requests, which are these seconds apart once there are enough.
const TENANTS_KEPT: usize = 64;
const TENANT_INTERVAL: f64 = 0.5;
/// Lateness shows some time after the load that causes it, so this many seconds before it are left out.
const LEAD: f64 = 0.5;
/// Demand has built up when it is this many times the low rate, which rises with this time constant.
const BUILD_UP: f64 = 1.5;
const LOW_RATE_MEMORY: f64 = 1200.0;
/// A count is put down to chance within this many of its standard deviations.
const CHANCE: f64 = 3.0;

#[derive(Clone, Copy, Debug, Default)]
struct Interval {
    end: f64,
    seconds: f64,
    load_seconds: f64,
    starts: f64,
}

impl Interval {
    fn total<'a>(all: impl Iterator<Item = &'a Self>) -> Self {
        all.fold(Self::default(), |sum, it| Self {
            end: sum.end.max(it.end),
            seconds: sum.seconds + it.seconds,
            load_seconds: sum.load_seconds + it.load_seconds,
            starts: sum.starts + it.starts,
        })
    }
}

#[derive(Clone, Debug, Default)]
pub(super) struct History {
    /// Oldest first.
    past: VecDeque<Interval>,
    open: Interval,
    /// The seconds for which the service ran before the route had its first request.
    unused: Option<f64>,
    /// The rate of requests. It follows a fall within a minute, and a rise only slowly.
    low_rate: f64,
    /// The tenants of some requests, oldest first, and when the last was added.
    tenants: VecDeque<u32>,
    tenant_added: f64,
}

/// The most that chance makes of a load with this mean, for requests that arrive independently.
pub(super) fn with_chance(mean: f64) -> f64 {
    mean + CHANCE * mean.sqrt() + 2.0
}

impl History {
    /// The first call says how long the service had run without the route.
    pub(super) fn begin(&mut self, seconds: f64) {
        self.unused.get_or_insert(seconds);
    }

    pub(super) fn count_starts(&mut self, starts: u32) {
        self.open.starts += f64::from(starts);
    }

    /// The route has had `load` in flight for the last `seconds`.
    pub(super) fn record(&mut self, load: f64, seconds: f64, now: f64) {
        let open = &mut self.open;
        (open.end, open.seconds) = (now, open.seconds + seconds);
        open.load_seconds += load * seconds;
        if open.seconds >= 1.0 {
            self.past.drain(..self.past.len().saturating_sub(SECONDS_KEPT - 1));
            let rate = open.starts / open.seconds;
            self.past.push_back(std::mem::take(open));
            let (mean, count) = (Interval::total(self.past.iter()), self.past.len());
            self.low_rate = match mean.starts / mean.seconds {
                mean if count <= RATE_SPAN || mean < self.low_rate => mean,
                _ => self.low_rate + (rate - self.low_rate) / LOW_RATE_MEMORY,
            };
        }
    }

    pub(super) fn record_tenant(&mut self, tenant: u32, now: f64) {
        if self.tenants.len() < TENANTS_KEPT || now - self.tenant_added >= TENANT_INTERVAL {
            self.tenants.drain(..self.tenants.len().saturating_sub(TENANTS_KEPT - 1));
            self.tenants.push_back(tenant);
            self.tenant_added = now;
        }
    }

    fn count_of(&self, tenant: u32) -> f64 {
        self.tenants.iter().filter(|&&other| other == tenant).count() as f64
    }

    /// The largest part of the requests that is plausibly this tenant's on an ordinary day.
    pub(super) fn share_of(&self, tenant: u32) -> f64 {
        let own = self.count_of(tenant);
        (own + 2.0 * own.sqrt() + 1.0) / self.tenants.len().max(1) as f64
    }

    /// The tenant that usually sends most of the requests, if one does.
    pub(super) fn main_tenant(&self) -> Option<u32> {
        self.tenants
            .iter()
            .copied()
            .find(|&tenant| 2.0 * self.count_of(tenant) > self.tenants.len() as f64)
    }

    /// Leaves the requests since the last record out.
    pub(super) fn skip(&mut self) {
        self.open = Interval::default();
    }

    /// How many intervals ended before `onset`. Once the history is full, the oldest always count.
    fn count_before(&self, onset: f64) -> usize {
        let least = if self.past.len() == SECONDS_KEPT { SPAN } else { 0 };
        self.past.partition_point(|it| it.end <= onset - LEAD).max(least)
    }

    /// Whether it is known what the route carried before this time.
    pub(super) fn reaches(&self, onset: f64) -> bool {
        self.count_before(onset) > 0
    }

    /// The rate of requests before they built up, if they now come much more often than that.
    pub(super) fn rate_before_build_up(&self, now: f64) -> Option<f64> {
        let recent = self.before(now, SPAN);
        let is_higher = recent.starts > with_chance(BUILD_UP * self.low_rate * recent.seconds);
        (is_higher && self.past.len() > SPAN).then_some(self.low_rate)
    }

    fn before(&self, onset: f64, span: usize) -> Interval {
        Interval::total(self.past.range(..self.count_before(onset)).rev().take(span))
    }

    pub(super) fn load_before(&self, onset: f64) -> f64 {
        let before = self.before(onset, SPAN);
        before.load_seconds / before.seconds.max(1.0)
    }

    /// The requests since `onset` beyond those that the earlier rate predicts, or zero if chance can
    /// explain them. `waiting` have arrived, but not started.
    pub(super) fn extra_since(&self, onset: f64, waiting: u32) -> f64 {
        let (before, later) =
            (self.before(onset, RATE_SPAN), self.past.range(self.count_before(onset)..));
        let since = Interval::total(later.chain([&self.open]));
        let unused = self.unused.unwrap_or(0.0).min(RATE_SPAN as f64 - before.seconds).max(0.0);
        let scale = since.seconds / (before.seconds + unused).max(1.0);
        let starts = since.starts + f64::from(waiting);
        let (extra, variance) =
            (starts - scale * before.starts, scale * (1.0 + scale) * (before.starts + 1.0));
        if extra > (CHANCE + 1.0) * variance.sqrt() { extra } else { 0.0 }
    }
}

//! What steering reads and moves: the witnesses' delay, and the limits.
//!
//! A witness is a stream that has been late in the episode, or that belongs to a limited route. Its delay
//! is kept near a target as in TCP Vegas (Brakmo and Peterson, IEEE JSAC 1995). The target is higher for a
//! smaller limit as in Swift (Kumar et al., SIGCOMM 2020), so that replicas share a backend.

use super::limit::Limit;
use super::limits::{Limits, MUCH_SLOWER};
use super::route::{Route, SILENCE};
use super::stream::{FAILING, Stream};

/// A limited route may be slower than usual by this part, plus the next over the root of its limit.
const OWN_ALLOWANCE: f64 = 0.12;
const SMALL_LIMIT_ALLOWANCE: f64 = 0.35;
/// Another route may be slower by this part, plus these seconds.
const VICTIM_ALLOWANCE: f64 = 0.3;
const VICTIM_DELAY: f64 = 0.004;
/// A victim's pressure is lowered by this many standard errors, since chance must not cut the limits.
const VICTIM_DOUBT: f64 = 2.0;
/// A window is judged once its error is this part of the allowance, or it has this many requests.
const PRECISION: f64 = 0.35;
const LARGEST_WINDOW: f64 = 128.0;
const LARGEST_VICTIM_WINDOW: f64 = 16.0;
/// A window is judged sooner if it is this many standard errors from the target.
pub(super) const CLEAR: f64 = 2.5;
/// A window covers one latency of the limited routes, or these seconds if that is less.
pub(super) const LONGEST_SPAN: f64 = 0.15;
/// Two windows are compared once the error is this part of the latency, or there are this many requests.
const COMPARABLE_ERROR: f64 = 0.05;
const COMPARABLE_COUNT: f64 = 64.0;

/// The routes and their limits, at one step.
pub(super) struct Plant<'a> {
    pub(super) routes: &'a mut [Route],
    pub(super) limits: &'a mut Limits,
    pub(super) now: f64,
}

pub(super) struct Witness<'a> {
    pub(super) stream: &'a mut Stream,
    /// The delay that it may have, as a logarithm.
    pub(super) allowance: f64,
    is_victim: bool,
    last_answer: f64,
    least_span: f64,
}

impl Witness<'_> {
    /// The window's delay over the allowance, once that is known well enough.
    pub(super) fn pressure(&self) -> Option<f64> {
        let (window, span) = (self.stream.window(), self.stream.window_span());
        if window.count() == 0.0 || span.end - span.start < self.least_span {
            return None;
        }
        if window.is_failing() {
            // While others have answers, these errors are the tenant's own.
            let is_silent = self.last_answer <= span.start.min(span.end - SILENCE);
            return (window.count() >= FAILING && is_silent).then_some(f64::INFINITY);
        }
        let Some(baseline) = self.stream.baseline() else { return Some(0.0) };
        let pressure =
            ((window.level() / baseline.level()).ln() - baseline.error()) / self.allowance;
        let error = window.error() / self.allowance;
        let (doubt, largest) = match self.is_victim {
            true => (VICTIM_DOUBT * error, LARGEST_VICTIM_WINDOW),
            false => ((error - PRECISION).clamp(0.0, 1.0), LARGEST_WINDOW),
        };
        let is_known = error <= PRECISION || (pressure - 1.0).abs() > CLEAR * error;
        (is_known || window.count() >= largest).then_some(pressure - doubt)
    }

    /// A stream without a baseline has had only errors, which its window judges.
    pub(super) fn is_alarmed(&self) -> bool {
        self.stream.alarm.is_raised() && self.stream.baseline().is_some()
    }

    pub(super) fn is_comparable(&self) -> bool {
        let window = self.stream.window();
        window.count() >= COMPARABLE_COUNT
            || window.count() > 0.0 && window.error() <= COMPARABLE_ERROR
    }
}

/// The part by which a limited route may be slower than usual.
pub(super) fn own_allowance(limit: &Limit) -> f64 {
    OWN_ALLOWANCE + SMALL_LIMIT_ALLOWANCE / limit.level().max(limit.usual).sqrt()
}

impl Plant<'_> {
    pub(super) fn witnesses(&mut self) -> impl Iterator<Item = Witness<'_>> {
        let (least_span, limits) = (LONGEST_SPAN.min(self.hold_time()), &*self.limits);
        self.routes.iter_mut().flat_map(move |route| {
            let (limit, last_answer) = (limits.steered_of(route), route.last_answer);
            route.streams_mut().filter(|stream| stream.is_witness).map(move |stream| {
                // Quick requests beside a hog's slow ones are its victims, although they share its route.
                let own = limit.filter(|it| stream.usual() * MUCH_SLOWER >= it.hold_time);
                let allowance = own
                    .map_or(VICTIM_ALLOWANCE + VICTIM_DELAY / stream.usual(), own_allowance)
                    .ln_1p();
                Witness { allowance, is_victim: own.is_none(), last_answer, least_span, stream }
            })
        })
    }

    /// The usual latency of the slowest limited requests.
    pub(super) fn hold_time(&self) -> f64 {
        self.limits.steered().map(|limit| limit.hold_time).fold(0.0, f64::max)
    }

    pub(super) fn restart_streams(&mut self) {
        let now = self.now;
        self.routes.iter_mut().flat_map(Route::streams_mut).for_each(|stream| stream.restart(now));
    }

    pub(super) fn reopen_windows(&mut self) {
        let now = self.now;
        self.witnesses().for_each(|witness| witness.stream.reopen_window(now));
    }

    pub(super) fn scale(&mut self, factor: f64) {
        for (_, limit) in self.limits.cuttable() {
            limit.set(limit.level() * factor, self.now);
        }
    }

    pub(super) fn remember_levels(&mut self) {
        self.limits.steered_mut().for_each(|limit| limit.previous = limit.level());
    }
}

//! Measures the backend at one ceiling, for just as long as it takes to be sure.

use std::time::Duration;

use crate::admission::Timings;
use crate::capacity::Observation;

/// Fewer outcomes than this say nothing of their own spread.
const LEAST_OUTCOMES: u64 = 10;
/// However noisy the latencies, a window ends once it has so many responses over so many latencies.
/// The second lets a low ceiling move on.
const ENOUGH: [(u64, u32); 2] = [(300, 20), (30, 45)];
/// The standard error, in the logarithm of latency, that is good enough for any decision.
const PRECISION: f64 = 0.03;
/// A result this many standard errors from what was expected needs no more precision.
const CLEAR: f64 = 4.0;
/// The part of the outcomes that may be overloads without the ceiling being blamed.
const TOLERATED_OVERLOAD: f64 = 0.02;

/// What a window found.
#[derive(Clone, Copy, Debug)]
pub(super) struct Trial {
    /// How many were in flight, as the typical request saw it.
    pub(super) level: f64,
    /// Whether the ceiling held anything back. If not, the trial says nothing about a higher one.
    pub(super) limited: bool,
    pub(super) finding: Finding,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Finding {
    /// `latency` is the mean logarithm, which one slow request barely moves, and `error` is its
    /// standard error. `mean` is the logarithm of the plain mean.
    Latency { latency: f64, error: f64, mean: f64 },
    /// The part of the time inside the service that ended in overload.
    Overload(f64),
}

#[derive(Clone, Debug, Default)]
pub(super) struct Window {
    /// How long no more than the ceiling have been in flight.
    settled: Duration,
    is_open: bool,
    measured: Duration,
    timings: Timings,
    ticks: u32,
    full_ticks: u32,
    in_flight: f64,
    squared_in_flight: f64,
}

impl Window {
    /// `pace` is about how long a request takes.
    pub(super) fn add(&mut self, seen: &Observation, ceiling: usize, pace: Duration) {
        if !self.is_open {
            // Until then, what ends began under the last ceiling. Adopted work and observe mode can
            // keep more in flight for good, so enough outcomes open the window too.
            self.timings = self.timings.plus(seen.timings);
            let has_drained = seen.in_flight() <= ceiling
                || self.timings.all().count >= 2 * seen.in_flight() as u64;
            self.is_open = has_drained && self.settled >= pace;
            if has_drained {
                self.settled += seen.elapsed;
            }
            if !self.is_open {
                return;
            }
            self.timings = Timings::default();
        }
        self.timings = self.timings.plus(seen.timings);
        // The lulls between bursts say nothing about the ceiling.
        if seen.in_flight() == 0 && seen.timings.all().count == 0 {
            return;
        }
        self.measured += seen.elapsed;
        self.ticks = self.ticks.saturating_add(1);
        // Slots that the policy keeps free are as good as taken.
        let taken = seen.in_flight().saturating_add(seen.levels.kept_free);
        self.full_ticks = self.full_ticks.saturating_add((taken >= ceiling).into());
        self.in_flight += taken as f64;
        self.squared_in_flight += (taken as f64).powi(2);
    }

    fn is_limited(&self) -> bool {
        self.full_ticks > self.ticks / 10
    }

    /// `expected` is the latency that would change nothing, if a rough answer far from it will do.
    pub(super) fn trial(&self, pace: Duration, expected: Option<f64>) -> Option<Trial> {
        if !self.is_open || self.measured < pace.saturating_mul(3) {
            return None;
        }
        Some(Trial {
            level: (self.squared_in_flight / self.in_flight.max(1.0)).max(1.0),
            limited: self.is_limited(),
            finding: self.overload(pace).or_else(|| self.latency(pace, expected))?,
        })
    }

    fn overload(&self, pace: Duration) -> Option<Finding> {
        let (Timings { responded, overloaded, .. }, all) = (self.timings, self.timings.all());
        if all.count < LEAST_OUTCOMES {
            return None;
        }
        // Clients hang up for reasons of their own, so that counts only if every slot is taken by
        // requests that had the time to be answered, and none was.
        let had_time = all.time().div_f64(all.count as f64) >= pace / 2;
        if responded.count == 0 && self.is_limited() && had_time {
            return Some(Finding::Overload(1.0));
        }
        let is_overloaded =
            overloaded.count > 1 && overloaded.count as f64 > TOLERATED_OVERLOAD * all.count as f64;
        is_overloaded.then(|| Finding::Overload(overloaded.time().div_duration_f64(all.time())))
    }

    fn latency(&self, pace: Duration, expected: Option<f64>) -> Option<Finding> {
        let (count, mean) = (self.timings.responded.count, self.timings.log_mean());
        let surprise = expected.map_or(0.0, |expected| (mean - expected).abs());
        let is_precise = self.timings.log_error() <= PRECISION.max(surprise / CLEAR);
        let is_enough = ENOUGH.iter().any(|&(responses, latencies)| {
            count >= responses && self.measured >= pace.saturating_mul(latencies)
        });
        (is_enough || (count >= LEAST_OUTCOMES && is_precise)).then_some(Finding::Latency {
            latency: mean,
            error: self.timings.log_error(),
            mean: (self.timings.responded.time().as_secs_f64() / count as f64).ln(),
        })
    }
}

//! The latency algorithm, as a controller.

use std::time::Duration;

use super::{Controller, Decision, Observation};
use crate::adaptive::{Limiter, Mode, Queueing};

/// Finds the ceiling of any backend that gets slower when it has too much to do.
///
/// It is the algorithm of [`adaptive`](crate::PolicyBuilder::adaptive), but it starts low and publishes
/// on a channel. Prefer that setting, unless you need the channel or a least ceiling.
///
/// It finds the highest ceiling at which requests are on time. Latency is the time from admission to the first
/// frame of the response, so neither the wait in the queue nor the length of a stream moves it. Mark
/// timeouts and refusals with [`Meter::overloaded`](crate::Meter::overloaded).
///
/// Its reasons are `starting`, `rising`, `steady`, `falling`, `probing`, `overloaded`, `underused` and
/// `at_capacity`. See [`capacity`](crate::capacity) for an example.
#[derive(Clone, Debug)]
pub struct LatencyController {
    limiter: Limiter,
    least: f64,
    is_idle: bool,
}

impl Default for LatencyController {
    fn default() -> Self {
        Self::new()
    }
}

impl LatencyController {
    /// A controller that starts at a ceiling of 8, and may go down to 1.
    pub fn new() -> Self {
        Self { limiter: Limiter::with_ceiling(8.0), least: 1.0, is_idle: false }
    }

    /// Sets where it starts. It rises by at most a half in each latency, and for every eight responses, so raise
    /// this if requests are slow, or are long streams.
    #[must_use]
    pub fn initial_ceiling(mut self, ceiling: usize) -> Self {
        self.limiter = Limiter::with_ceiling(ceiling.max(1) as f64);
        self
    }

    /// Sets the least that it may choose, which is never below 1.
    #[must_use]
    pub fn min_ceiling(mut self, ceiling: usize) -> Self {
        self.least = ceiling.max(1) as f64;
        self
    }
}

impl Controller for LatencyController {
    fn step(&mut self, seen: &Observation) -> Decision {
        let (limiter, samples) = (&mut self.limiter, seen.samples.as_slice());
        let most = seen.capacity() as f64;
        (limiter.mode, self.is_idle) = (
            Mode::Ceiling { least: self.least, most },
            samples.is_empty() && seen.in_flight() == 0,
        );
        let route = limiter.route(0);
        route.in_flight = u32::try_from(seen.in_flight()).unwrap_or(u32::MAX);
        for &sample in samples {
            route.observe(sample);
        }
        let has_held_back = seen.queued() > 0 || seen.in_flight() >= limiter.ceiling();
        let queueing = Queueing { has_held_back, ..Queueing::default() };
        limiter.step(seen.levels.now.seconds(), &[queueing; crate::adaptive::LIMITS]);
        match limiter.ceiling() {
            ceiling if ceiling >= seen.capacity() && has_held_back => {
                Decision::new(ceiling, "at_capacity")
            }
            ceiling => Decision::new(ceiling, limiter.reason()),
        }
    }

    fn interval(&self) -> Duration {
        let least = Duration::from_millis(if self.is_idle { 100 } else { 2 });
        Duration::from_secs_f64(self.limiter.interval()).max(least)
    }
}

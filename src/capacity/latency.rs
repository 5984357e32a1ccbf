//! The latency algorithm, as a controller.

use std::time::Duration;

use super::{Controller, Decision, Observation};
use crate::adaptive::Limiter;

/// Finds the ceiling of any backend that gets slower when it has too much to do.
///
/// It is the algorithm of [`adaptive`](crate::PolicyBuilder::adaptive), but it starts low and publishes
/// on a channel. Prefer that setting, unless you need the channel or a least ceiling.
///
/// It keeps latency about a quarter above what it is without queueing, and measures that baseline by
/// lowering the ceiling for a moment now and then. Latency is the time from admission to the first
/// frame of the response, so neither the wait in the queue nor the length of a stream moves it. Mark
/// timeouts and refusals with [`Meter::overloaded`](crate::Meter::overloaded).
///
/// Its reasons are `starting`, `rising`, `steady`, `falling`, `probing`, `overloaded`, `underused` and
/// `at_capacity`. See [`capacity`](crate::capacity) for an example.
#[derive(Clone, Debug)]
pub struct LatencyController {
    limiter: Limiter,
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
        Self { limiter: Limiter::starting_at(8.0), is_idle: false }
    }

    /// Sets where it starts. It doubles at most once in two latencies and ten new responses, so raise
    /// this if requests are slow, or are long streams.
    #[must_use]
    pub fn initial_ceiling(mut self, ceiling: usize) -> Self {
        self.limiter.set_limit(ceiling);
        self
    }

    /// Sets the least that it may choose, which is never below 1.
    #[must_use]
    pub fn min_ceiling(mut self, ceiling: usize) -> Self {
        self.limiter.set_min_limit(ceiling);
        self
    }
}

impl Controller for LatencyController {
    fn step(&mut self, seen: &Observation) -> Decision {
        let samples = seen.samples.as_slice();
        self.is_idle = samples.is_empty() && seen.in_flight() == 0;
        self.limiter.step(&seen.levels.reading(samples))
    }

    fn interval(&self) -> Duration {
        let least = Duration::from_millis(if self.is_idle { 100 } else { 2 });
        self.limiter.interval().max(least)
    }
}

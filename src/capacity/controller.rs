//! The trait of a controller, and what it is shown.

use std::time::Duration;

use tokio::time::Instant;

use crate::admission::Levels;
use crate::decision::Decision;
use crate::scheduler::{Samples, Timings};

/// Decides one partition's ceiling, a step at a time. [`Admission::control`](crate::Admission::control)
/// runs it.
///
/// ```
/// use tower_fair_admission::capacity::{Controller, Decision, Observation};
///
/// /// Halves at any sign of overload, and otherwise adds one.
/// struct Aimd(usize);
///
/// impl Controller for Aimd {
///     fn step(&mut self, seen: &Observation) -> Decision {
///         let (next, reason) = match seen.overloaded() {
///             0 => (self.0 + 1, "healthy"),
///             _ => (self.0 / 2, "overloaded"),
///         };
///         self.0 = next.min(seen.capacity()).max(1);
///         Decision::new(self.0, reason)
///     }
/// }
/// ```
///
/// To test one, run it on tokio's paused clock.
pub trait Controller {
    /// Decides the ceiling from what has happened since the last step. It should not block.
    fn step(&mut self, seen: &Observation) -> Decision;

    /// How long until the next step. It is asked after each one, and kept to 1 ms or more.
    fn interval(&self) -> Duration {
        Duration::from_millis(250)
    }
}

impl<C: Controller + ?Sized> Controller for Box<C> {
    fn step(&mut self, seen: &Observation) -> Decision {
        (**self).step(seen)
    }

    fn interval(&self) -> Duration {
        (**self).interval()
    }
}

/// A partition as it is now, and what its requests met with since the last step.
#[derive(Clone, Copy, Debug)]
pub struct Observation {
    pub(super) now: Instant,
    pub(super) elapsed: Duration,
    pub(super) levels: Levels,
    pub(super) timings: Timings,
    pub(super) samples: Samples,
}

impl Observation {
    /// The time since the last step.
    pub fn elapsed(&self) -> Duration {
        self.elapsed
    }

    /// The static capacity. A ceiling above it changes nothing.
    pub fn capacity(&self) -> usize {
        self.levels.capacity
    }

    /// Requests that hold a slot.
    pub fn in_flight(&self) -> usize {
        self.levels.in_flight
    }

    /// Requests that wait.
    pub fn queued(&self) -> usize {
        self.levels.queued
    }

    /// Responses that began, whatever their status. Left out are an `Err` of the inner service, and
    /// requests that were given up, refunded or marked as overloaded.
    pub fn responses(&self) -> u64 {
        self.timings.responses
    }

    /// Their mean time from admission to the first frame, if there were any.
    pub fn mean_latency(&self) -> Option<Duration> {
        let Timings { responses, response_micros, .. } = self.timings;
        (responses > 0).then(|| Duration::from_micros(response_micros).div_f64(responses as f64))
    }

    /// Requests that were marked with [`Meter::overloaded`](crate::Meter::overloaded).
    pub fn overloaded(&self) -> u64 {
        self.timings.overloaded
    }
}

//! Times requests inside the service, for as long as a controller wants to know.

use std::time::Duration;

use crate::scheduler::{RequestId, SideTable, Time};

/// Logarithms are summed in these steps. Integers that wrap lose nothing in years of uptime.
const LOG_STEPS: f64 = 1024.0;

/// How the timing of a request ends. The first ending wins.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Ending {
    Responded,
    Overloaded,
    /// It failed or was given up, so all that is known is that it would have taken longer.
    Unanswered,
    /// It did no work.
    Void,
}

/// A number of requests and their time inside the service.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Tally {
    pub(crate) count: u64,
    micros: u64,
}

impl Tally {
    pub(crate) fn time(self) -> Duration {
        Duration::from_micros(self.micros)
    }

    fn zip(self, other: Self, f: fn(u64, u64) -> u64) -> Self {
        Self { count: f(self.count, other.count), micros: f(self.micros, other.micros) }
    }
}

/// Counters that only grow, and wrap.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Timings {
    pub(crate) responded: Tally,
    pub(crate) overloaded: Tally,
    pub(crate) unanswered: Tally,
    /// Of the responses' latencies in microseconds.
    logs: u64,
    squared_logs: u64,
}

impl Timings {
    pub(crate) fn since(self, earlier: Self) -> Self {
        self.zip(earlier, u64::wrapping_sub)
    }

    pub(crate) fn plus(self, more: Self) -> Self {
        self.zip(more, u64::wrapping_add)
    }

    fn zip(self, other: Self, f: fn(u64, u64) -> u64) -> Self {
        Self {
            responded: self.responded.zip(other.responded, f),
            overloaded: self.overloaded.zip(other.overloaded, f),
            unanswered: self.unanswered.zip(other.unanswered, f),
            logs: f(self.logs, other.logs),
            squared_logs: f(self.squared_logs, other.squared_logs),
        }
    }

    /// Every request, however it ended.
    pub(crate) fn all(&self) -> Tally {
        self.responded
            .zip(self.overloaded, u64::wrapping_add)
            .zip(self.unanswered, u64::wrapping_add)
    }

    /// The mean of the logarithms of the responses' latencies.
    pub(crate) fn log_mean(&self) -> f64 {
        self.logs as f64 / LOG_STEPS / self.responded.count.max(1) as f64
    }

    /// The standard error of that mean.
    pub(crate) fn log_error(&self) -> f64 {
        let count = self.responded.count.max(1) as f64;
        let mean_square = self.squared_logs as f64 / LOG_STEPS.powi(2) / count;
        ((mean_square - self.log_mean().powi(2)).max(0.0) / count).sqrt()
    }

    fn of_one(ending: Ending, latency: Duration) -> Self {
        let tally = Tally { count: 1, micros: latency.as_micros().max(1) as u64 };
        match ending {
            Ending::Responded => {
                let log = ((tally.micros as f64).ln() * LOG_STEPS) as u64;
                Self { responded: tally, logs: log, squared_logs: log * log, ..Self::default() }
            }
            Ending::Overloaded => Self { overloaded: tally, ..Self::default() },
            Ending::Unanswered => Self { unanswered: tally, ..Self::default() },
            Ending::Void => Self::default(),
        }
    }
}

/// Invariant: a request's start is removed before its permit is released.
#[derive(Default)]
pub(super) struct LatencyRecorder {
    readers: usize,
    started: SideTable<Time>,
    timings: Timings,
}

impl LatencyRecorder {
    pub(super) fn add_reader(&mut self) {
        self.readers += 1;
    }

    pub(super) fn remove_reader(&mut self) {
        self.readers -= 1;
    }

    #[inline]
    pub(super) fn is_on(&self) -> bool {
        self.readers > 0
    }

    #[inline]
    pub(super) fn is_timing(&self, id: RequestId) -> bool {
        self.started.get(id).is_some()
    }

    pub(super) fn start(&mut self, id: RequestId, now: Time) {
        let stale = self.started.insert(id, now);
        debug_assert!(stale.is_none());
    }

    #[inline]
    pub(super) fn stop(&mut self, id: RequestId, ending: Ending, now: Time) {
        if let Some(start) = self.started.take(id) {
            self.timings = self.timings.plus(Timings::of_one(ending, now.since(start)));
        }
    }

    pub(super) fn timings(&self) -> Timings {
        self.timings
    }
}

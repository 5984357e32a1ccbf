//! Times requests inside the service, for as long as a controller wants to know.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use tokio::time::Instant;

use super::sync::{self, Mutex};
use crate::scheduler::RequestRef;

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

/// It has a lock of its own, so that the scheduler's is not held for statistics.
pub(super) struct Stopwatch {
    readers: AtomicUsize,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// By the index of each request that is being timed.
    started: Vec<Option<(RequestRef, Instant)>>,
    timings: Timings,
}

impl Stopwatch {
    pub(super) fn new() -> Self {
        Self { readers: AtomicUsize::new(0), state: Mutex::new(State::default()) }
    }

    pub(super) fn add_reader(&self) {
        self.readers.fetch_add(1, Relaxed);
    }

    pub(super) fn remove_reader(&self) {
        self.readers.fetch_sub(1, Relaxed);
    }

    #[inline]
    pub(super) fn is_on(&self) -> bool {
        self.readers.load(Relaxed) > 0
    }

    pub(super) fn start(&self, request: RequestRef) {
        let (index, now) = (request.id.index(), sync::now());
        let started = &mut self.state.lock().started;
        if started.len() <= index {
            started.resize(index + 1, None);
        }
        started[index] = Some((request, now));
    }

    pub(super) fn stop(&self, request: RequestRef, ending: Ending) {
        let now = sync::now();
        let state = &mut *self.state.lock();
        let entry = state.started.get_mut(request.id.index());
        if let Some((_, start)) =
            entry.and_then(|entry| entry.take_if(|(timed, _)| *timed == request))
        {
            let one = Timings::of_one(ending, now.saturating_duration_since(start));
            state.timings = state.timings.plus(one);
        }
    }

    pub(super) fn timings(&self) -> Timings {
        self.state.lock().timings
    }
}

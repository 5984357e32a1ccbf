//! Times requests inside the service, for as long as anything wants to know.

use std::collections::VecDeque;
use std::time::Duration;

use crate::adaptive::{Ending, Sample, Samples};
use crate::scheduler::{Grant, RequestId, SideTable, Time};

/// Counters that only grow, and wrap.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Timings {
    pub(crate) responses: u64,
    pub(crate) response_micros: u64,
    pub(crate) overloaded: u64,
    samples: u64,
}

impl Timings {
    pub(crate) fn since(self, earlier: Self) -> Self {
        Self {
            responses: self.responses.wrapping_sub(earlier.responses),
            response_micros: self.response_micros.wrapping_sub(earlier.response_micros),
            overloaded: self.overloaded.wrapping_sub(earlier.overloaded),
            samples: self.samples.wrapping_sub(earlier.samples),
        }
    }
}

/// Invariant: a request's grant is removed before its permit is released.
pub(super) struct LatencyRecorder {
    /// The wall-clock time that is `Time::ZERO`.
    origin: Duration,
    controllers: usize,
    is_wanted_by_policy: bool,
    running: SideTable<Grant>,
    timings: Timings,
    /// The latest, oldest first.
    samples: VecDeque<Sample>,
}

impl LatencyRecorder {
    pub(super) fn new(origin: Duration) -> Self {
        Self {
            origin,
            controllers: 0,
            is_wanted_by_policy: false,
            running: SideTable::default(),
            timings: Timings::default(),
            samples: VecDeque::new(),
        }
    }

    pub(super) fn add_controller(&mut self) {
        self.controllers += 1;
    }

    pub(super) fn remove_controller(&mut self) {
        self.controllers -= 1;
    }

    pub(super) fn set_wanted_by_policy(&mut self, is_wanted: bool) {
        self.is_wanted_by_policy = is_wanted;
    }

    #[inline]
    pub(super) fn is_on(&self) -> bool {
        self.controllers > 0 || self.is_wanted_by_policy
    }

    #[inline]
    pub(super) fn is_timing(&self, id: RequestId) -> bool {
        self.running.get(id).is_some()
    }

    pub(super) fn grant(&self, id: RequestId) -> Option<Grant> {
        self.running.get(id).copied()
    }

    pub(super) fn origin(&self) -> Duration {
        self.origin
    }

    pub(super) fn start(&mut self, id: RequestId, grant: Grant) {
        let stale = self.running.insert(id, grant);
        debug_assert!(stale.is_none());
    }

    /// Returns the request's latency, if it was being timed.
    #[inline]
    pub(super) fn stop(&mut self, id: RequestId, ending: Ending, now: Time) -> Option<Duration> {
        let grant = self.running.take(id)?;
        Some(self.record(grant, ending, now))
    }

    #[inline(never)]
    fn record(&mut self, grant: Grant, ending: Ending, now: Time) -> Duration {
        let (Grant { at, waited_seconds: waited, kind, in_flight, was_full, .. }, timings) =
            (grant, &mut self.timings);
        let latency = now.since(at);
        if ending == Ending::Responded {
            let micros = ((latency.as_nanos() + 500) / 1000).max(1) as u64;
            timings.responses = timings.responses.wrapping_add(1);
            timings.response_micros = timings.response_micros.wrapping_add(micros);
        }
        timings.overloaded = timings.overloaded.wrapping_add((ending == Ending::Overloaded).into());
        timings.samples = timings.samples.wrapping_add(1);
        if self.samples.len() == Samples::MAX {
            self.samples.pop_front();
        }
        let start = at.since(Time::ZERO).as_secs_f64();
        let sample = Sample {
            start,
            latency: latency.as_secs_f32(),
            waited,
            kind,
            in_flight,
            was_full,
            ending,
        };
        self.samples.push_back(sample);
        latency
    }

    pub(super) fn timings(&self) -> Timings {
        self.timings
    }

    /// The latest of the samples since the counters stood at `earlier`.
    pub(super) fn samples_since(&self, earlier: Timings) -> Samples {
        let new = self.timings.since(earlier).samples.min(self.samples.len() as u64) as usize;
        self.samples.range(self.samples.len() - new..).copied().collect()
    }
}

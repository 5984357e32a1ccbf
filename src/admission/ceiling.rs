//! The partition's own controller, under the `adaptive` setting.
//!
//! It has no task. Whichever operation finds a step due takes it, and the timer does while requests wait.

use super::handle::Levels;
use super::latency::{LatencyRecorder, Timings};
use crate::adaptive::Limiter;
use crate::decision::Decision;
use crate::scheduler::Time;

/// Invariant: `next_step` is `NEVER` exactly while the setting is off.
pub(super) struct AdaptiveCeiling {
    running: Option<Box<Running>>,
    next_step: Time,
}

struct Running {
    limiter: Limiter,
    /// These two are as of the last step.
    timings: Timings,
    decision: Decision,
}

impl AdaptiveCeiling {
    pub(super) const OFF: Self = Self { running: None, next_step: Time::NEVER };

    /// What has been learned lasts for as long as the setting stays on.
    pub(super) fn switch(&mut self, is_on: bool, recorder: &LatencyRecorder) {
        if !is_on {
            *self = Self::OFF;
        } else if self.running.is_none() {
            let (timings, decision) = (recorder.timings(), Decision::fallback("open"));
            let running = Some(Box::new(Running { limiter: Limiter::open(), timings, decision }));
            *self = Self { running, next_step: Time::ZERO };
        }
    }

    #[inline]
    pub(super) fn next_step(&self) -> Time {
        self.next_step
    }

    pub(super) fn decision(&self) -> Option<Decision> {
        self.running.as_ref().map(|running| running.decision)
    }

    pub(super) fn is_tentative(&self) -> bool {
        self.running.as_ref().is_some_and(|running| running.limiter.is_tentative())
    }

    /// Returns the decision if it has changed. An open one has no ceiling. The limiter chooses a load,
    /// and `ceiling_for` gives the ceiling that allows it.
    pub(super) fn step(
        &mut self,
        now: Time,
        levels: Levels,
        recorder: &LatencyRecorder,
        ceiling_for: impl FnOnce(usize) -> usize,
    ) -> Option<Decision> {
        let Running { limiter, timings, decision } = self.running.as_deref_mut()?;
        let samples = recorder.samples_since(std::mem::replace(timings, recorder.timings()));
        let next = limiter.step(&levels.reading(samples.as_slice()));
        let next =
            next.ceiling().map_or(next, |load| Decision::new(ceiling_for(load), next.reason()));
        self.next_step = now.plus(limiter.interval());
        (std::mem::replace(decision, next) != next).then_some(next)
    }
}

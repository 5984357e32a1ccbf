//! A brief cut of the ceiling. A slower backend and a longer queue look alike, but only the queue
//! shrinks with the ceiling.

use std::f64::consts::LN_2;

use super::trial::{Shift, Trial};
use super::k;

/// A cut is between a third and three quarters.
pub(super) const LEAST_DEPTH: f64 = 0.405;
pub(super) const GREATEST_DEPTH: f64 = 2.0 * LN_2;
/// If latency fell by this part of what the load did, the backend may still have a queue.
const QUEUED: f64 = 0.7;

#[derive(Clone, Debug)]
pub(super) struct Probe {
    /// The trial before this cut.
    pub(super) before: Trial,
    /// The ceiling to return to if the backend had no queue.
    pub(super) restore: f64,
    pub(super) depth: f64,
    /// Whether it came by the clock, with nothing looking wrong.
    pub(super) is_routine: bool,
    /// Whether an earlier cut of the same probe found a queue.
    pub(super) found_queue: bool,
    /// Whether the cut before this one changed nothing.
    pub(super) was_flat: bool,
}

/// What a cut did.
pub(super) struct Effect {
    /// How much the load fell, and how much latency did.
    pub(super) cut: f64,
    pub(super) fall: f64,
    pub(super) change: Shift,
}

impl Effect {
    pub(super) fn shows_queue(&self) -> bool {
        self.fall > (QUEUED * self.cut.max(0.2)).max(2.0 * self.change.error)
    }

    /// Whether latency moves by itself, as when a queue is still growing or other replicas cut too.
    pub(super) fn is_unsettled(&self) -> bool {
        self.cut.abs() < 0.2 || self.change.latency.abs() > 0.1 + 2.0 * self.change.error
    }
}

impl Probe {
    /// `None` if the trials have too little in common.
    pub(super) fn effect(&self, trial: &Trial) -> Option<Effect> {
        let change = trial.shift_from(&self.before)?;
        let cut = (self.before.in_flight / trial.in_flight).ln();
        Some(Effect { cut, fall: -change.value, change })
    }

    /// Whether it holds back requests that would otherwise have run at once, for no known reason.
    pub(super) fn is_costly(&self) -> bool {
        self.before.full <= 0.5 && !self.found_queue
    }

    /// Whether `trial`, which has lasted `age` seconds, is enough to go by.
    pub(super) fn is_decided_by(&self, trial: &Trial, age: f64) -> bool {
        if age > if self.is_costly() { k("costly", 1.5) } else { k("plong", 8.0) } * self.before.hold.max(trial.hold) {
            return true;
        }
        self.effect(trial).is_some_and(|Effect { cut, fall, change }| {
            let is_clear = fall.abs() - 2.0 * change.error > QUEUED * cut.max(0.2);
            is_clear || change.own_error <= k("pp", 0.07)
        })
    }
}

//! A brief cut of the ceiling. A slower backend and a longer queue look alike, but only the queue
//! shrinks with the ceiling.

use std::f64::consts::LN_2;

use super::pace::LEAST_SAMPLES;
use super::trial::{Shift, Trial};

/// A cut is between a third and three quarters. A third is more than the target is above the
/// baseline, so a baseline cannot creep up.
const LEAST_DEPTH: f64 = 0.405;
const GREATEST_DEPTH: f64 = 2.0 * LN_2;
/// If latency fell by this part of what the load did, the backend may still have a queue.
const QUEUED: f64 = 0.7;

#[derive(Clone, Debug)]
pub(super) struct Probe {
    /// The trial before this cut.
    before: Trial,
    /// The ceiling to return to if the backend had no queue.
    restore: f64,
    depth: f64,
    /// Whether it came by the clock, with nothing looking wrong.
    is_routine: bool,
    /// Whether it holds back requests that would have run at once, and has found no queue yet.
    is_costly: bool,
    found_queue: bool,
    /// Whether the cut before this one changed nothing.
    was_flat: bool,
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
    pub(super) fn new(before: &Trial, restore: f64, depth: f64, is_routine: bool) -> Self {
        Self {
            before: before.clone(),
            restore,
            depth: depth.clamp(LEAST_DEPTH, GREATEST_DEPTH),
            is_routine,
            is_costly: !before.is_limited(),
            found_queue: false,
            was_flat: false,
        }
    }

    /// The next cut, after `trial` was made at the ceiling `limit`.
    pub(super) fn deeper(&self, trial: &Trial, effect: &Effect, limit: f64, depth: f64) -> Self {
        let restore = match effect.shows_queue() {
            true => 1.2 * limit,
            false if effect.fall > 0.2 => self.restore.min(1.2 * self.before.in_flight),
            false => self.restore,
        };
        let found_queue = self.found_queue || effect.shows_queue();
        let is_costly = self.is_costly && !found_queue;
        Self { is_costly, found_queue, ..Self::new(trial, restore, depth, false) }
    }

    /// A second, small cut after one that changed nothing. It gives other replicas time to cut too.
    pub(super) fn again(&self, trial: &Trial, effect: &Effect, limit: f64) -> Self {
        Self { was_flat: true, ..self.deeper(trial, effect, limit, LEAST_DEPTH) }
    }

    pub(super) fn before(&self) -> &Trial {
        &self.before
    }

    pub(super) fn restore(&self) -> f64 {
        self.restore
    }

    pub(super) fn depth(&self) -> f64 {
        self.depth
    }

    pub(super) fn is_routine(&self) -> bool {
        self.is_routine
    }

    pub(super) fn is_costly(&self) -> bool {
        self.is_costly
    }

    pub(super) fn found_queue(&self) -> bool {
        self.found_queue
    }

    pub(super) fn was_flat(&self) -> bool {
        self.was_flat
    }

    /// `None` if the trials have too little in common.
    pub(super) fn effect(&self, trial: &Trial) -> Option<Effect> {
        let change = trial.shift_from(&self.before)?;
        let cut = (self.before.in_flight / trial.in_flight).ln();
        Some(Effect { cut, fall: -change.value, change })
    }

    /// Whether `trial`, which has lasted `age` seconds, is enough to go by. The more a probe costs,
    /// the less precision it waits for.
    pub(super) fn is_decided_by(&self, trial: &Trial, age: f64) -> bool {
        let (latencies, precision) = match self.is_costly {
            true => (1.5, 0.07),
            false if self.depth > 0.6 || !self.is_routine => (5.0, 0.07),
            false => (10.0, 0.04),
        };
        // Fair queueing serves the quiet tenants first, so the first answers may be of other kinds.
        let Some(Effect { cut, fall, change }) = self.effect(trial) else {
            return trial.count >= 5 * LEAST_SAMPLES;
        };
        age > latencies * self.before.hold.max(trial.hold)
            || fall.abs() - 2.0 * change.error > QUEUED * cut.max(0.2)
            || change.own_error <= precision
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::near::assert_near;

    fn effect(cut: f64, fall: f64, error: f64) -> Effect {
        Effect {
            cut,
            fall,
            change: Shift { value: -fall, latency: -fall, error, own_error: error },
        }
    }

    fn trial(latency: f64, in_flight: f64, full: f64) -> Trial {
        Trial { in_flight, full, ..Trial::steady(latency) }
    }

    #[test]
    fn a_queue_shows_as_a_fall_that_follows_the_cut_and_is_no_noise() {
        for (cut, error, least_fall) in [(0.5, 0.0, 0.35), (0.0, 0.0, 0.14), (0.2, 0.25, 0.5)] {
            assert!(effect(cut, least_fall + 0.01, error).shows_queue());
            assert!(!effect(cut, least_fall - 0.01, error).shows_queue());
        }
        assert!(effect(0.19, 0.0, 0.0).is_unsettled() && effect(0.5, -0.41, 0.15).is_unsettled());
        assert!(!effect(0.2, 0.39, 0.15).is_unsettled());
    }

    #[test]
    fn the_ceiling_to_return_to_falls_with_what_the_cuts_have_shown() {
        let before = trial(1.0, 100.0, 0.0);
        let first = Probe::new(&before, 500.0, 9.0, true);
        assert_near(first.depth().exp(), 4.0);
        for (fall, restore, found) in [(0.2, 500.0, false), (0.3, 120.0, false), (0.9, 30.0, true)]
        {
            let second = first.deeper(&before, &effect(1.0, fall, 0.0), 25.0, 0.5);
            let third = second.again(&before, &effect(1.0, 0.0, 0.0), 15.0);
            assert!(third.was_flat() && !second.was_flat());
            for probe in [second, third] {
                assert_eq!(probe.restore(), restore);
                assert_eq!((probe.found_queue(), probe.is_costly()), (found, !found));
            }
        }
    }

    #[test]
    fn the_more_a_probe_costs_the_less_precision_it_waits_for() {
        // Equal refusals in both trials give an error and no shift.
        let noisy = |trial, error: f64| {
            let odds = (error * 10.0 / 3.0).powi(2);
            Trial { refused: odds / (1.0 + odds), ..trial }
        };
        for (full, depth, is_routine, seconds, precision) in [
            (0.0, 0.5, true, 3.0, 0.07),
            (1.0, 0.7, true, 10.0, 0.07),
            (1.0, 0.5, false, 10.0, 0.07),
            (1.0, 0.6, true, 20.0, 0.04),
        ] {
            let is_decided = |fall: f64, error, age| {
                let probe =
                    Probe::new(&noisy(trial(2.0, 80.0, full), error), 80.0, depth, is_routine);
                probe.is_decided_by(&noisy(trial(2.0 / fall.exp(), 40.0, 1.0), error), age)
            };
            assert!(is_decided(0.0, 0.1, seconds + 0.1) && !is_decided(0.0, 0.1, seconds));
            assert!(is_decided(0.0, precision - 0.005, 0.0));
            assert!(!is_decided(0.0, precision + 0.005, 0.0));
            // That is seven tenths of the cut, and twice the error of both trials.
            assert!(is_decided(0.78, 0.1, 0.0) && !is_decided(0.76, 0.1, 0.0));
        }
        let unlike = Probe::new(&Trial::default(), 80.0, 0.5, true);
        let is_enough = |count| unlike.is_decided_by(&Trial { count, ..Trial::steady(1.0) }, 0.0);
        assert!(is_enough(50) && !is_enough(49));
    }
}

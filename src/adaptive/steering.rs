//! The ceiling, and the steps by which it moves between probes.

use std::f64::consts::LN_2;

const SMALLEST_STRIDE: f64 = 0.03;
const USUAL_STRIDE: f64 = 0.1;

/// Invariant: a ceiling that is infinite has the reason `open`.
#[derive(Clone, Debug)]
pub(super) struct Steering {
    /// The ceiling before rounding.
    limit: f64,
    reason: &'static str,
    /// The most that the next step may be. It doubles while the ceiling rises, and shrinks at a turn.
    stride: f64,
    /// The last ceiling at which latency was on target, or zero.
    last_good: f64,
    /// Where to go on from once a backend that failed everything answers again.
    resume_at: f64,
}

impl Steering {
    pub(super) fn new(limit: f64) -> Self {
        let reason = if limit.is_finite() { "starting" } else { "open" };
        Self { limit, reason, stride: LN_2, last_good: 0.0, resume_at: 0.0 }
    }

    pub(super) fn limit(&self) -> f64 {
        self.limit
    }

    pub(super) fn ceiling(&self) -> usize {
        self.limit.round() as usize
    }

    pub(super) fn reason(&self) -> &'static str {
        self.reason
    }

    pub(super) fn set(&mut self, limit: f64, reason: &'static str) {
        (self.limit, self.reason) = (limit, if limit.is_finite() { reason } else { "open" });
    }

    /// How far above the baseline latency should be. A short queue keeps the backend busy. The part
    /// that is one request long gives a small replica its place beside a large one.
    pub(super) fn target(&self) -> f64 {
        (1.2 + 0.7 / self.limit.max(2.0)).ln()
    }

    /// Whether steps down have gone on for so long that the baseline is in doubt.
    pub(super) fn has_sunk(&self) -> bool {
        self.limit < 0.8 * self.last_good
    }

    /// Whether the ceiling is above any that is known to be good.
    pub(super) fn is_untried(&self) -> bool {
        self.last_good > 0.0 && self.limit > self.last_good + 0.5
    }

    /// The ceiling to return to after a cut that turns out to be needless.
    pub(super) fn highest_recent(&self) -> f64 {
        self.limit.max(self.last_good)
    }

    /// Latency is `room` below the target, at a ceiling that binds.
    pub(super) fn raise(&mut self, room: f64, capacity: f64) {
        self.last_good = self.limit.min(capacity);
        let limit = self.limit.max(std::mem::take(&mut self.resume_at) / self.stride.exp());
        if room > self.target() / 2.0 {
            if self.stride >= USUAL_STRIDE {
                self.stride = self.stride.max(room.min(self.target()));
            }
            self.set((limit * self.stride.exp()).max(limit.round() + 0.5), "rising");
            self.stride = (2.0 * self.stride).min(LN_2);
        } else {
            self.stride = USUAL_STRIDE;
            self.set(limit * (room / 2.0).exp(), "steady");
        }
    }

    /// Latency is `excess` above the target, at a ceiling that binds.
    pub(super) fn lower(&mut self, excess: f64) {
        if self.is_untried() {
            let step = (self.limit / self.last_good).ln();
            let is_cliff = excess > step;
            self.stride = if is_cliff { (step / 4.0).max(SMALLEST_STRIDE) } else { USUAL_STRIDE };
            self.set((self.limit * (-excess * 0.7).exp()).max(self.last_good), "falling");
        } else {
            self.stride = self.stride.min(USUAL_STRIDE);
            self.set(self.limit * (-excess / 2.0).max(-USUAL_STRIDE).exp(), "falling");
        }
    }

    /// Latency is on target with `in_flight` running, and the ceiling held nothing back.
    pub(super) fn stay(&mut self, in_flight: f64) {
        self.last_good = if self.limit.is_finite() { self.limit } else { in_flight };
        self.set(self.limit, "underused");
    }

    /// A probe has ended. `may_climb` says that nothing suggests that the backend is full.
    pub(super) fn settle(&mut self, limit: f64, last_good: f64, may_climb: bool) {
        (self.last_good, self.stride) = (last_good, if may_climb { LN_2 } else { USUAL_STRIDE });
        self.set(limit, "steady");
    }

    /// Nearly everything fails with `load` running, so there is no goodput to lose by a deep cut.
    pub(super) fn collapse(&mut self, load: f64) {
        self.resume_at = self.resume_at.max(self.last_good / 2.0);
        (self.last_good, self.stride) = (0.0, LN_2);
        self.set(load / 3.0, "overloaded");
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::near::assert_near;

    #[test]
    fn a_step_too_far_goes_back_no_further_than_the_last_good_ceiling() {
        let mut steering = Steering::new(16.0);
        steering.raise(steering.target(), f64::INFINITY);
        assert_eq!(steering.ceiling(), 32);
        steering.lower(5.0);
        assert_eq!((steering.ceiling(), steering.has_sunk()), (16, false));
        (0..5).for_each(|_| steering.lower(0.15));
        assert!(steering.has_sunk());
    }

    fn steady_at(limit: f64, last_good: f64) -> Steering {
        let mut steering = Steering::new(0.0);
        steering.settle(limit, last_good, false);
        steering
    }

    /// The logarithm of the ratio by which the ceiling rises.
    fn rise(steering: &mut Steering, room: f64) -> f64 {
        let before = steering.limit();
        steering.raise(room, f64::INFINITY);
        (steering.limit() / before).ln()
    }

    #[test]
    fn steps_up_double_while_there_is_room_and_are_small_near_the_target() {
        let mut steering = steady_at(70.0, 70.0);
        assert_near(steering.target().exp(), 1.21);
        for step in [0.15, 0.3, 0.6, LN_2] {
            assert_near(rise(&mut steering, 0.15), step);
        }
        assert_near(rise(&mut steering, 0.09), 0.045);
        assert_near(rise(&mut steering, 0.095), USUAL_STRIDE);

        let mut small = steady_at(1.0, 1.0);
        rise(&mut small, 0.3);
        assert_eq!(small.ceiling(), 2);
    }

    #[test]
    fn after_a_cliff_the_ceiling_comes_back_in_small_steps() {
        for (excess, limit, step) in [(1.0, 100.0, 0.05), (0.1, 100.0 * 0.13_f64.exp(), 0.15)] {
            let mut steering = steady_at(100.0 * 0.2_f64.exp(), 100.0);
            steering.lower(excess);
            assert_near(steering.limit(), limit);
            assert_near(rise(&mut steering, 0.15), step);
        }
        assert!(steady_at(10.6, 10.0).is_untried() && !steady_at(10.5, 10.0).is_untried());
        assert!(steady_at(79.0, 100.0).has_sunk() && !steady_at(80.0, 100.0).has_sunk());
    }

    #[test]
    fn after_a_collapse_it_resumes_at_half_the_last_good_ceiling() {
        let mut steering = steady_at(90.0, 90.0);
        (0..4).for_each(|_| steering.collapse(steering.limit()));
        assert_eq!(steering.ceiling(), 1);
        rise(&mut steering, 1.0);
        assert_eq!(steering.ceiling(), 45);
    }
}

//! How much a tenant or group has asked for lately, which tells a hog from a quiet tenant when both
//! have only a request or two waiting.
//!
//! It is measured in typical requests, and fades by rounds of service instead of by the clock, so
//! that it means the same for any service time and any number of tenants.

use crate::scheduler::clock::Period;

/// Demand halves once each tenant could have had this many requests.
const HALF_LIFE_ROUNDS: usize = 12;
/// A hog that is locked out has no usage, so refusals count too. The cap keeps a quiet tenant that
/// retries below the hogs that are being served.
const MAX_REFUSALS: f32 = 6.0;

#[derive(Clone, Copy, Default)]
pub(super) struct Demand {
    served: f32,
    refusals: f32,
    period: Period,
}

impl Demand {
    fn fade(&mut self, now: Period) {
        if self.period != now {
            let fade = now.fade(self.period);
            *self =
                Self { served: self.served * fade, refusals: self.refusals * fade, period: now };
        }
    }

    pub(super) fn add(&mut self, requests: f32, now: Period) {
        self.fade(now);
        self.served = (self.served + requests).max(0.0);
    }

    pub(super) fn count_refusal(&mut self, now: Period) {
        self.fade(now);
        self.refusals = (self.refusals + 1.0).min(MAX_REFUSALS);
    }

    pub(super) fn at(mut self, now: Period) -> Self {
        self.fade(now);
        self
    }

    pub(super) fn served(self) -> f32 {
        self.served
    }

    pub(super) fn is_often_refused(self) -> bool {
        self.refusals >= MAX_REFUSALS / 2.0
    }

    pub(super) fn refusals(self) -> f32 {
        self.refusals
    }
}

/// The clock by which demand fades.
#[derive(Default)]
pub(super) struct Rounds {
    period: Period,
    finished_in_period: usize,
}

impl Rounds {
    pub(super) fn period(&self) -> Period {
        self.period
    }

    /// Counts a request that has ended under contention.
    pub(super) fn finish(&mut self, rivals: usize) {
        self.finished_in_period += 1;
        if self.finished_in_period > HALF_LIFE_ROUNDS * rivals {
            (self.period, self.finished_in_period) = (self.period.next(), 0);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn demand_halves_by_rounds() {
        let (mut rounds, mut demand) = (Rounds::default(), Demand::default());
        (0..100).for_each(|_| demand.count_refusal(rounds.period()));
        demand.add(4.0, rounds.period());
        assert_eq!((demand.served(), demand.refusals()), (4.0, MAX_REFUSALS));
        (0..=HALF_LIFE_ROUNDS * 50).for_each(|_| rounds.finish(50));
        assert_eq!(demand.at(rounds.period()).served(), 2.0);
    }

    #[test]
    fn refusals_fade_too() {
        let (mut demand, now) = (Demand::default(), Period::default());
        let is_often = [(); 3].map(|()| {
            demand.count_refusal(now);
            demand.is_often_refused()
        });
        assert_eq!((is_often, demand.at(now.next()).refusals()), ([false, false, true], 1.5));
    }
}

//! Latency without a queue.

use super::trial::{Shift, Trial};

/// A stored trial, shifted by `offset`.
#[derive(Clone, Debug)]
pub(super) struct Baseline {
    trial: Trial,
    offset: f64,
}

impl Baseline {
    pub(super) fn new(trial: &Trial, offset: f64) -> Self {
        Self { trial: trial.clone(), offset }
    }

    /// A baseline from the first trial, or from one that has nothing in common with the last baseline.
    /// The first few answers of many requests are the quickest, so it is set above them.
    pub(super) fn guess(trial: &Trial, in_flight: usize) -> Self {
        let unanswered = (in_flight as f64 / trial.count as f64).max(1.0);
        Self::new(trial, (0.15 * unanswered.ln()).min(0.35))
    }

    /// This one made more precise by a trial that agrees with it.
    pub(super) fn refined(&self, trial: &Trial) -> Self {
        let mut trial = trial.clone();
        trial.merge(&self.trial, self.offset);
        Self { trial, offset: 0.0 }
    }

    pub(super) fn trial(&self) -> &Trial {
        &self.trial
    }

    pub(super) fn shift_of(&self, trial: &Trial) -> Option<Shift> {
        let shift = trial.shift_from(&self.trial)?;
        let (value, latency) = (shift.value - self.offset, shift.latency - self.offset);
        Some(Shift { value, latency, ..shift })
    }

    /// Whether `trial` had twice the load and the same latency, which shows as well as a probe would
    /// that the baseline has no queue in it.
    pub(super) fn is_confirmed_by(&self, trial: &Trial, shift: Shift) -> bool {
        trial.in_flight > 1.9 * self.trial.in_flight && shift.value + self.offset < 0.1
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::near::assert_near;

    fn shift(baseline: &Baseline, latency: f64) -> Shift {
        baseline.shift_of(&Trial::steady(latency)).unwrap()
    }

    #[test]
    fn a_guess_is_set_higher_the_more_requests_are_unanswered() {
        for (in_flight, offset) in [(50, 0.0), (400, 0.15 * 4_f64.ln()), (100_000, 0.35)] {
            let shift = shift(&Baseline::guess(&Trial::steady(1.0), in_flight), 1.0);
            assert_near(shift.value, -offset);
            assert_near(shift.latency, -offset);
        }
    }

    #[test]
    fn refining_averages_the_two_and_keeps_the_offset() {
        let refined = Baseline::new(&Trial::steady(1.0), 0.1).refined(&Trial::steady(1.0));
        assert_near(shift(&refined, 1.0).value, -0.05);
    }

    #[test]
    fn only_twice_the_load_at_the_same_latency_confirms_it() {
        let baseline = Baseline::new(&Trial { in_flight: 10.0, ..Trial::steady(1.0) }, 0.2);
        let confirms = |in_flight, latency| {
            let trial = Trial { in_flight, ..Trial::steady(latency) };
            baseline.is_confirmed_by(&trial, shift(&baseline, latency))
        };
        assert!(confirms(20.0, 1.1) && !confirms(19.0, 1.1) && !confirms(20.0, 1.11));
    }
}

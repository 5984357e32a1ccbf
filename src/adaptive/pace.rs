//! How long requests have lately taken, and so how long to watch them before deciding anything.

use std::time::Duration;

use super::sample::Reading;
use super::trial::Trial;

pub(super) const LEAST_SAMPLES: usize = 10;
const SHORTEST_TRIAL: f64 = 0.01;

#[derive(Clone, Debug, Default)]
pub(super) struct Pace {
    /// These are the last trial's.
    median: Option<f64>,
    hold: f64,
    is_failing: bool,
    /// The highest of recent trials, because a short trial can miss the slow requests altogether.
    dispersion: f64,
    last_ending: f64,
    /// How many stalls there have been since then.
    stalls: i32,
}

impl Pace {
    /// `usual` is how long an answer takes without a queue.
    pub(super) fn learn(&mut self, trial: &Trial, usual: Option<f64>) {
        // Quick refusals say nothing of how long work takes.
        let least = usual.filter(|_| trial.has_collapsed()).unwrap_or(0.0);
        (self.median, self.hold) = (Some(trial.median.max(least)), trial.hold.max(least));
        self.dispersion = trial.dispersion.min(10.0).max(self.dispersion * 0.95);
        self.is_failing = trial.failed > 0.5 && !trial.has_collapsed();
    }

    pub(super) fn hold(&self) -> f64 {
        self.hold
    }

    /// The time between two steps.
    pub(super) fn interval(&self) -> Duration {
        let seconds = self.median.map_or(0.002, |median| (median / 8.0).clamp(0.001, 0.25));
        Duration::from_secs_f64(seconds)
    }

    /// Whether a window is worth a look.
    pub(super) fn may_look(&self, count: usize, age: f64, ceiling: usize, least_age: f64) -> bool {
        // Where many fail anyway, a few failures or answers in a row are chance.
        let least_count = match self.is_failing {
            true => 3 * LEAST_SAMPLES,
            false => LEAST_SAMPLES.min(ceiling.saturating_mul(3)),
        };
        count >= least_count && age >= least_age.max(SHORTEST_TRIAL)
    }

    /// The fewest samples that can stand for the mix of quick and slow requests.
    pub(super) fn least_samples(&self) -> usize {
        LEAST_SAMPLES.max((8.0 * self.dispersion) as usize)
    }

    pub(super) fn watch(&mut self, reading: &Reading) {
        if !reading.samples.is_empty() || reading.queued == 0 {
            (self.last_ending, self.stalls) = (reading.now, 0);
        }
    }

    /// Whether requests wait and none has ended for a long time. Each stall makes that four times longer.
    pub(super) fn is_stalled(&self, now: f64) -> bool {
        let patience = self.hold.max(SHORTEST_TRIAL) * 4f64.powi(self.stalls + 1);
        self.median.is_some() && now - self.last_ending > patience
    }

    pub(super) fn count_stall(&mut self) {
        self.stalls += 1;
    }
}

#[cfg(test)]
mod tests {
    use super::super::Sample;
    use super::*;

    #[test]
    fn each_stall_needs_a_longer_silence_until_a_request_ends() {
        let mut pace = Pace::default();
        assert!(!pace.is_stalled(1000.0));
        pace.learn(&Trial { median: 1.0, hold: 1.0, ..Trial::default() }, None);
        assert!(!pace.is_stalled(3.0) && pace.is_stalled(5.0));
        pace.count_stall();
        assert!(!pace.is_stalled(15.0) && pace.is_stalled(17.0));
        pace.watch(&Reading { samples: &[Sample::default()], ..Reading::at(20.0) });
        assert!(!pace.is_stalled(23.0) && pace.is_stalled(25.0));
    }

    fn after(trial: Trial) -> Pace {
        let mut pace = Pace::default();
        pace.learn(&trial, Some(1.0));
        pace
    }

    #[test]
    fn steps_follow_the_latency_but_not_that_of_quick_refusals() {
        let millis = |trial| after(trial).interval().as_millis();
        assert_eq!([0.001, 0.5, 60.0].map(Trial::steady).map(millis), [1, 62, 250]);
        assert_eq!(millis(Trial { failed: 1.0, wasted: 1.0, ..Trial::steady(0.001) }), 125);
    }

    #[test]
    fn a_trial_needs_more_samples_where_many_fail_or_latencies_vary() {
        let least = |failed, wasted, ceiling| {
            let pace = after(Trial { failed, wasted, ..Trial::steady(1.0) });
            (0..99).find(|&count| pace.may_look(count, 1.0, ceiling, 1.0))
        };
        let counts =
            [least(0.5, 0.0, 9), least(0.5, 0.0, 2), least(0.6, 0.0, 2), least(1.0, 1.0, 9)];
        assert_eq!(counts, [10, 6, 30, 10].map(Some));

        let mut pace = after(Trial { dispersion: 50.0, ..Trial::steady(1.0) });
        assert_eq!(pace.least_samples(), 80);
        pace.learn(&Trial::steady(1.0), None);
        assert_eq!(pace.least_samples(), 76);
    }
}

//! Collects the samples of one trial, once the last change of ceiling has taken effect.

use super::sample::{Ending, Reading, Sample};
use super::trial::{Answer, Trial};

/// However noisy the latencies, a trial needs no more answers than this.
pub(super) const MAX_ANSWERS: usize = 400;
/// Without a baseline, an error that took this many seconds may be a timeout.
const SLOW_ERROR: f64 = 1.0;

#[derive(Clone, Debug, Default)]
pub(super) struct Window {
    /// Since when no more than the ceiling have been in flight.
    settled_at: Option<f64>,
    /// It rises with each request that began after that, and falls with each that began before.
    freshness: u32,
    /// How many requests have ended, counted or not.
    ended: usize,
    opened_at: Option<f64>,
    is_first: bool,
    answers: Vec<Answer>,
    /// These two are for answers, and for failures.
    counts: [usize; 2],
    seconds: [f64; 2],
    squared_seconds: f64,
    in_flight: f64,
    full: usize,
    /// Quick signs of overload, and hang-ups that left the backend too little time.
    refused: usize,
    cut_short: usize,
    /// How many requests there were at the last look.
    examined: usize,
}

impl Window {
    /// A window that starts at once, because the ceiling has not changed.
    pub(super) fn open(now: f64) -> Self {
        Self { opened_at: Some(now), ..Self::default() }
    }

    /// A window that starts with the first request that ends.
    pub(super) fn first() -> Self {
        Self { is_first: true, ..Self::default() }
    }

    /// A window that ignores what began before `settled_at`, however few are in flight.
    pub(super) fn not_before(settled_at: f64) -> Self {
        Self { settled_at: Some(settled_at), ..Self::default() }
    }

    /// `usual` is how long an answer takes. Whatever failed sooner was not waiting for the backend.
    pub(super) fn add(&mut self, reading: &Reading, ceiling: usize, usual: Option<f64>) {
        let now = reading.now;
        for sample in reading.samples {
            if self.is_first {
                self.opened_at.get_or_insert(now);
            } else if self.opened_at.is_none() {
                let is_fresh = self.settled_at.is_some_and(|at| sample.start >= at);
                self.freshness = if is_fresh { self.freshness + 1 } else { self.freshness / 2 };
                self.opened_at = (self.freshness as usize > ceiling.min(16) / 4).then_some(now);
                continue;
            }
            self.record(sample, usual, now);
        }
        // Adopted work can keep more in flight for good, so enough endings will do too.
        self.ended += reading.samples.len();
        if reading.in_flight <= ceiling || self.ended > 2 * reading.in_flight {
            self.settled_at.get_or_insert(now);
        }
    }

    fn record(&mut self, sample: &Sample, usual: Option<f64>, now: f64) {
        let latency = f64::from(sample.latency);
        let is_slow = latency >= usual.map_or(SLOW_ERROR, |usual| 2.0 * usual);
        let is_outage = sample.was_full && self.counts[0] == 0 && self.age(now) > SLOW_ERROR;
        let had_time = sample.latency > sample.waited && latency >= usual.unwrap_or(0.0);
        let counts_as = match sample.ending {
            Ending::Responded => Some(sample.latency),
            Ending::Overloaded | Ending::Failed if is_slow => Some(2.0 * sample.latency),
            Ending::Failed if is_outage => Some(2.0 * sample.latency),
            Ending::HungUp if had_time => Some(2.0 * sample.latency),
            Ending::Overloaded => None,
            Ending::HungUp => return self.cut_short += 1,
            Ending::Failed | Ending::Void => return,
        };
        let has_failed = usize::from(sample.ending != Ending::Responded);
        self.counts[has_failed] += 1;
        self.seconds[has_failed] += latency;
        self.squared_seconds += latency * latency;
        self.in_flight += f64::from(sample.in_flight);
        self.full += usize::from(sample.was_full);
        let Some(seconds) = counts_as else { return self.refused += 1 };
        let answer = Answer { kind: sample.kind, log_latency: seconds.max(1e-6).ln() };
        // The latest answers replace the earliest.
        let position = (self.count() - self.refused - 1) % MAX_ANSWERS;
        match self.answers.get_mut(position) {
            Some(place) => *place = answer,
            None => self.answers.push(answer),
        }
    }

    pub(super) fn count(&self) -> usize {
        self.counts[0] + self.counts[1]
    }

    /// The mean number in flight when a request began.
    pub(super) fn mean_in_flight(&self) -> f64 {
        self.in_flight / self.count() as f64
    }

    /// The latency of the quickest answer.
    pub(super) fn shortest(&self) -> f64 {
        self.answers
            .iter()
            .map(|answer| f64::from(answer.log_latency))
            .fold(f64::INFINITY, f64::min)
            .exp()
    }

    /// The seconds for which it has been open.
    pub(super) fn age(&self, now: f64) -> f64 {
        self.opened_at.map_or(0.0, |at| now - at)
    }

    /// The trial so far, if it has grown enough since the last look to be worth another.
    pub(super) fn examine(&mut self) -> Option<Trial> {
        let count = self.count();
        if count <= self.examined + (self.examined / 4).min(MAX_ANSWERS) {
            return None;
        }
        self.examined = count;
        let (mut answers, middle) = (self.answers.clone(), self.answers.len() / 2);
        let by_latency = |a: &Answer, b: &Answer| a.log_latency.total_cmp(&b.log_latency);
        let median = (!answers.is_empty())
            .then(|| answers.select_nth_unstable_by(middle, by_latency).1.log_latency.exp());
        answers.sort_unstable_by(|a, b| a.kind.cmp(&b.kind).then(by_latency(a, b)));
        let seconds = (self.seconds[0] + self.seconds[1]).max(f64::MIN_POSITIVE);
        let median = median.map_or(self.seconds[1] / count as f64, f64::from);
        Some(Trial {
            answers,
            failed: self.counts[1] as f64 / count as f64,
            wasted: self.seconds[1] / seconds,
            hold: self.squared_seconds / seconds,
            dispersion: self.squared_seconds * count as f64 / seconds / seconds,
            refused: self.refused as f64 / count as f64,
            is_truncated: 5 * self.cut_short > count,
            count,
            in_flight: self.mean_in_flight(),
            full: self.full as f64 / count as f64,
            median,
            usual: median.min(self.seconds[0] / self.counts[0] as f64),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::near::assert_near;

    fn add(window: &mut Window, now: f64, samples: &[Sample], usual: Option<f64>) {
        window.add(&Reading { samples, ..Reading::at(now) }, 100, usual);
    }

    fn ended(ending: Ending, latency: f32) -> Sample {
        Sample { ending, latency, ..Sample::default() }
    }

    /// The latency that a lone sample counts as.
    fn counts_as(sample: Sample, usual: Option<f64>, now: f64) -> Option<f32> {
        let mut window = Window::open(10.0);
        add(&mut window, now, &[sample], usual);
        window.answers.first().map(|answer| (answer.log_latency.exp() * 100.0).round() / 100.0)
    }

    #[test]
    fn a_failure_counts_double_if_it_waited_for_the_backend() {
        let counted = |ending, latency| counts_as(ended(ending, latency), Some(3.0), 10.0);
        for (ending, least) in
            [(Ending::Failed, 6.0), (Ending::Overloaded, 6.0), (Ending::HungUp, 3.0)]
        {
            assert_eq!(counted(ending, least), Some(2.0 * least));
            assert_eq!(counted(ending, least - 0.1), None);
        }
        assert_eq!(counted(Ending::Void, 9.0), None);
        let mostly_queued = Sample { waited: 4.0, ..ended(Ending::HungUp, 4.0) };
        assert_eq!(counts_as(mostly_queued, None, 10.0), None);

        // A second of nothing but quick errors at the ceiling is an outage.
        let quick = |was_full, now| {
            counts_as(Sample { was_full, ..ended(Ending::Failed, 0.25) }, None, now)
        };
        assert_eq!(
            [quick(true, 11.1), quick(true, 11.0), quick(false, 11.1)],
            [Some(0.5), None, None]
        );
    }

    #[test]
    fn a_trial_sums_up_its_requests() {
        let mut window = Window::open(0.0);
        let at_ceiling = Sample { in_flight: 20, was_full: true, ..Sample::answer(2.0) };
        let (slow, quick) = (ended(Ending::Failed, 4.0), ended(Ending::Overloaded, 1.0));
        let early_exit = ended(Ending::HungUp, 0.1);
        add(
            &mut window,
            1.0,
            &[Sample::answer(1.0), quick, slow, at_ceiling, slow, early_exit],
            Some(1.0),
        );
        assert_near(window.shortest(), 1.0);
        let trial = window.clone().examine().unwrap();
        assert_eq!((trial.count, trial.answers.len(), trial.is_truncated), (5, 4, false));
        assert_eq!((trial.failed, trial.wasted, trial.refused), (0.6, 0.75, 0.2));
        assert_eq!((trial.in_flight, trial.full, trial.usual), (4.0, 0.2, 1.5));
        assert_near(trial.median, 8.0);
        assert_near(trial.hold, 38.0 / 12.0);
        assert_near(trial.dispersion, trial.hold / (12.0 / 5.0));
        add(&mut window, 1.0, &[early_exit], Some(1.0));
        assert!(window.examine().unwrap().is_truncated);

        let mut refusing = Window::open(0.0);
        add(&mut refusing, 1.0, &[ended(Ending::Overloaded, 0.5); 3], Some(1.0));
        assert_eq!(refusing.examine().unwrap().median, 0.5);
    }

    #[test]
    fn it_keeps_the_latest_answers_and_is_examined_as_it_grows_by_a_quarter() {
        let mut window = Window::first();
        let mut is_examined = |count, latency| {
            add(&mut window, 1.0, &vec![Sample::answer(latency); count], None);
            window.examine().is_some()
        };
        assert!(is_examined(400, 1.0) && !is_examined(100, 2.0) && is_examined(1, 2.0));
        assert!(is_examined(299, 2.0));
        assert_eq!(window.answers.len(), MAX_ANSWERS);
        assert_near(window.shortest(), 2.0);
    }

    #[test]
    fn it_opens_once_mostly_requests_from_under_the_new_ceiling_end() {
        let began = |start| Sample { start, ..Sample::answer(1.0) };
        let mut window = Window::default();
        let mut end = |now, in_flight, samples: &[Sample]| {
            window.add(&Reading { in_flight, samples, ..Reading::at(now) }, 12, None);
            window.count()
        };
        assert_eq!([end(1.0, 13, &[began(0.0); 9]), end(2.0, 12, &[began(1.5); 9])], [0, 0]);
        let (fresh, stale) = (began(2.0), began(1.9));
        assert_eq!(end(3.0, 12, &[fresh, fresh, fresh, stale, fresh, fresh, fresh]), 0);
        assert_eq!(end(4.0, 12, &[stale]), 1);
        assert_eq!(window.age(5.0), 2.0);

        for (endings, is_settled) in [(26, false), (27, true)] {
            let (mut window, samples) = (Window::default(), &vec![stale; endings]);
            window.add(&Reading { in_flight: 13, samples, ..Reading::at(2.0) }, 12, None);
            assert_eq!(window.settled_at.is_some(), is_settled);
        }
    }
}

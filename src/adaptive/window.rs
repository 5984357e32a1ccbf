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

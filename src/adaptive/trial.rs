//! The requests that ended under one ceiling, and how two such trials compare.
//!
//! Latencies are compared kind by kind and quantile by quantile: a shift function (Doksum, "Empirical
//! Probability Plots and Statistical Inference for Nonlinear Models in the Two-Sample Case", 1974).
//! A change in the mix of quick and slow requests therefore shows nothing, and a queue shows in all.

/// A kind with no more samples than this in either trial is pooled with the other rare ones.
const RARE: usize = 3;
/// Fewer matched quantiles than this say nothing.
const LEAST_PAIRS: usize = 6;
/// The part of the quantiles that is left out at each end.
const TRIM: f32 = 0.15;
/// A merged trial keeps about this many answers, so that old ones fade.
const MOST_MERGED: usize = 600;
/// A tenth of the requests being refused counts as latency 1.37 times as long.
const REFUSAL_WEIGHT: f64 = 3.0;

#[derive(Clone, Copy, Debug)]
pub(super) struct Answer {
    pub(super) kind: u32,
    pub(super) log_latency: f32,
}

/// Invariant: `answers` is sorted by kind, and then by latency.
#[derive(Clone, Debug, Default)]
pub(super) struct Trial {
    pub(super) answers: Vec<Answer>,
    /// The part of the requests that failed, and the part of the time that those took.
    pub(super) failed: f64,
    pub(super) wasted: f64,
    /// The part that was refused at once for overload. Slow failures are among the answers instead, at
    /// twice their latency.
    pub(super) refused: f64,
    /// Whether so many clients left early that the answers are only the quick ones.
    pub(super) is_truncated: bool,
    pub(super) count: usize,
    /// The mean number in flight when a request began.
    pub(super) in_flight: f64,
    /// The part of the requests that found the ceiling reached.
    pub(super) full: f64,
    /// In seconds: the median of the answers' latencies.
    pub(super) median: f64,
    /// The same, unless slow failures have made that longer than the real answers took.
    pub(super) usual: f64,
    /// In seconds: the latency of the request that a slot picked at random was held by.
    pub(super) hold: f64,
    /// `hold` as a multiple of the mean latency, which is one plus the squared coefficient of variation.
    pub(super) dispersion: f64,
}

/// The logarithm of a ratio of latencies.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Shift {
    pub(super) value: f64,
    /// The same, without the penalty for refusals.
    pub(super) latency: f64,
    /// Its standard error, and the part of that which more samples in the later trial would remove.
    pub(super) error: f64,
    pub(super) own_error: f64,
}

impl Shift {
    /// This shift, followed by `next`.
    pub(super) fn then(self, next: Self) -> Self {
        let (value, latency) = (self.value + next.value, self.latency + next.latency);
        Self { value, latency, error: self.error.hypot(next.error), own_error: next.own_error }
    }

    pub(super) fn is_negligible(&self) -> bool {
        self.value.abs() < 0.1 + self.error
    }
}

impl Trial {
    /// Whether the ceiling held most of its requests back.
    pub(super) fn is_limited(&self) -> bool {
        self.full > 0.5
    }

    /// Whether there is no goodput left to lose.
    pub(super) fn has_collapsed(&self) -> bool {
        self.failed > 0.94 && self.wasted > 0.94
    }

    /// How much slower this trial was than `earlier`, or `None` if they have too little in common.
    pub(super) fn shift_from(&self, earlier: &Self) -> Option<Shift> {
        let mut pairs = Pairs::default();
        let (mut ours, mut theirs) = (&self.answers[..], &earlier.answers[..]);
        let mut rare = [Vec::new(), Vec::new()];
        while let Some(kind) = ours.first().into_iter().chain(theirs.first()).map(|a| a.kind).min()
        {
            let (own, other) = (take_kind(&mut ours, kind), take_kind(&mut theirs, kind));
            if own.len().max(other.len()) <= RARE {
                rare[0].extend(own);
                rare[1].extend(other);
            } else {
                pairs.add(own, other);
            }
        }
        for pool in &mut rare {
            pool.sort_unstable_by(|a: &Answer, b| a.log_latency.total_cmp(&b.log_latency));
        }
        pairs.add(&rare[0], &rare[1]);

        let (shift, [own, other]) = pairs.estimate()?;
        let (own, other) = (own + self.refusal_variance(), other + earlier.refusal_variance());
        Some(Shift {
            value: shift + self.refusal_penalty() - earlier.refusal_penalty(),
            latency: shift,
            error: (own + other).sqrt(),
            own_error: own.sqrt(),
        })
    }

    /// Adds the answers of a trial that measured the same thing, once shifted by `offset`.
    pub(super) fn merge(&mut self, earlier: &Self, offset: f64) {
        let shifted =
            |&answer: &Answer| Answer { log_latency: answer.log_latency + offset as f32, ..answer };
        let is_kept =
            |&(index, _): &(usize, &Answer)| earlier.answers.len() < MOST_MERGED || index % 3 != 1;
        self.answers.extend(
            earlier.answers.iter().enumerate().filter(is_kept).map(|(_, answer)| shifted(answer)),
        );
        self.answers.sort_unstable_by(|a, b| {
            a.kind.cmp(&b.kind).then(a.log_latency.total_cmp(&b.log_latency))
        });
    }

    fn refusal_penalty(&self) -> f64 {
        -REFUSAL_WEIGHT * (1.0 - self.refused.min(0.999)).ln()
    }

    fn refusal_variance(&self) -> f64 {
        REFUSAL_WEIGHT.powi(2) * self.refused / (1.0 - self.refused.min(0.999)) / self.count as f64
    }
}

fn take_kind<'a>(answers: &mut &'a [Answer], kind: u32) -> &'a [Answer] {
    let (taken, rest) = answers.split_at(answers.partition_point(|answer| answer.kind == kind));
    *answers = rest;
    taken
}

/// The shift of one quantile.
struct Difference {
    value: f32,
    /// Within a kind, slow requests count for more, as they do in the backend's load. A quick request
    /// that is matched with a slow one, because the mix has changed, then counts for little.
    weight: f32,
}

/// The matched quantiles of two trials.
#[derive(Default)]
struct Pairs {
    differences: Vec<Difference>,
    /// Estimates of the standard deviation from nearby quantiles, which a second mode does not inflate.
    spreads: Vec<f32>,
    counts: [usize; 2],
}

impl Pairs {
    fn add(&mut self, own: &[Answer], other: &[Answer]) {
        let pairs = own.len().min(other.len());
        if pairs == 0 {
            return;
        }
        let quantile = |answers: &[Answer], pair: usize| {
            let doubled = (2 * pair + 1) * answers.len() / pairs;
            let around = [(doubled - 1) / 2, doubled / 2].map(|index| answers[index].log_latency);
            (around[0] + around[1]) / 2.0
        };
        let first = self.differences.len();
        self.differences.extend((0..pairs).map(|pair| {
            let (own, other) = (quantile(own, pair), quantile(other, pair));
            Difference { value: own - other, weight: own.min(other).exp() }
        }));
        let added = &mut self.differences[first..];
        let sum = |pairs: &[Difference], power| {
            pairs.iter().map(|pair| pair.weight.powi(power)).sum::<f32>()
        };
        // Without a cap, the noisy tail of a smooth distribution would decide.
        let cap = sum(added, 2) / sum(added, 1) / 4.0;
        added.iter_mut().for_each(|pair| pair.weight = pair.weight.min(cap));
        let mean = sum(added, 1) / pairs as f32;
        added.iter_mut().for_each(|pair| pair.weight /= mean);
        for (answers, count) in [own, other].into_iter().zip(&mut self.counts) {
            // A kind that is mostly in one trial adds few pairs, and so little precision.
            *count += answers.len().min(8 * pairs);
            let width = answers.len().div_ceil(5);
            // In a normal distribution, a quantile moves by about 2.8 deviations per unit of rank.
            let scale = (answers.len() + 1) as f32 / width as f32 / 2.8;
            let gap = |run: &[Answer]| (run[width].log_latency - run[0].log_latency) * scale;
            self.spreads.extend(answers.windows(width + 1).map(gap));
        }
    }

    /// The trimmed mean of the differences, and the variance that each trial adds to it.
    fn estimate(mut self) -> Option<(f64, [f64; 2])> {
        let count = self.differences.len();
        if count < LEAST_PAIRS {
            return None;
        }
        self.differences.sort_unstable_by(|a, b| a.value.total_cmp(&b.value));
        let (low, high) = (count as f32 * TRIM, count as f32 * (1.0 - TRIM));
        let (mut below, mut sum, mut squares) = (0.0, 0.0, 0.0);
        let mut quartiles = [0.0; 2];
        for &Difference { value, weight } in &self.differences {
            sum += value * ((below + weight).clamp(low, high) - f32::clamp(below, low, high));
            for (quartile, rank) in
                quartiles.iter_mut().zip([count as f32 * 0.25, count as f32 * 0.75])
            {
                *quartile = if below < rank { value } else { *quartile };
            }
            (below, squares) = (below + weight, squares + weight * weight);
        }
        let median = self.spreads.len() / 2;
        let spread = *self.spreads.select_nth_unstable_by(median, f32::total_cmp).1;
        // Kinds that disagree with each other are a further reason for doubt.
        let spread = 1.1 * spread.max((quartiles[1] - quartiles[0]) / 2.0);
        // Unequal weights make the sample smaller in effect (Kish, "Survey Sampling", 1965).
        let variance = f64::from(spread * spread * squares / count as f32);
        Some(((sum / (high - low)).into(), self.counts.map(|count| variance / count as f64)))
    }
}

#[cfg(test)]
impl Trial {
    /// A hundred answers that all took `latency`. A shift between two such trials has no error.
    pub(super) fn steady(latency: f64) -> Self {
        let answers = vec![Answer { kind: 0, log_latency: latency.ln() as f32 }; 100];
        let (median, usual, hold) = (latency, latency, latency);
        Self { answers, count: 100, median, usual, hold, dispersion: 1.0, ..Self::default() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::near::assert_near;

    /// `mix` has each kind's id, count and typical latency. Latencies vary by a third either way.
    fn trial(seed: u64, mix: &[(u32, usize, f32)]) -> Trial {
        let mut rng = fastrand::Rng::with_seed(seed);
        let each = mix.iter().flat_map(|&(kind, count, latency)| vec![(kind, latency); count]);
        let answer = |(kind, latency): (u32, f32)| Answer {
            kind,
            log_latency: (latency * (2.0 + 2.0 * rng.f32()) / 3.0).ln(),
        };
        let mut answers: Vec<_> = each.map(answer).collect();
        answers.sort_by(|a, b| a.kind.cmp(&b.kind).then(a.log_latency.total_cmp(&b.log_latency)));
        Trial { count: answers.len(), answers, ..Trial::default() }
    }

    #[test]
    fn a_queue_shows_and_a_change_of_mix_does_not() {
        let before = trial(1, &[(1, 90, 0.005), (2, 10, 0.5)]);
        let shift = |mix| trial(2, mix).shift_from(&before).map(|shift| shift.value.exp());
        let is_near =
            |ratio: Option<f64>, expected: f64| (ratio.unwrap() / expected - 1.0).abs() < 0.08;
        assert!(is_near(shift(&[(1, 20, 0.005), (2, 80, 0.5), (3, 500, 9.0)]), 1.0));
        assert!(is_near(shift(&[(1, 20, 0.01), (2, 80, 1.0)]), 2.0));
        assert_eq!(shift(&[(3, 100, 0.005)]), None);

        let unlabelled = |seed, slow| trial(seed, &[(1, 200 - slow, 0.005), (1, slow, 0.5)]);
        let shift = unlabelled(1, 110).shift_from(&unlabelled(2, 90)).unwrap();
        assert!(shift.value.abs() < 2.0 * shift.error && shift.error < 0.1, "{shift:?}");
    }

    #[test]
    fn the_stated_error_is_about_the_scatter_of_repeated_trials() {
        for (own, other) in [(20, 20), (40, 300), (300, 100)] {
            let measure = |seed| {
                let earlier = trial(1000 + seed, &[(1, other, 0.1)]);
                trial(seed, &[(1, own, 0.1)]).shift_from(&earlier).unwrap()
            };
            let shifts: Vec<_> = (0..400).map(measure).collect();
            let rms = |part: fn(&Shift) -> f64| {
                (shifts.iter().map(|shift| part(shift).powi(2)).sum::<f64>() / 400.0).sqrt()
            };
            let ratio = rms(|shift| shift.error) / rms(|shift| shift.value);
            assert!((0.9..1.4).contains(&ratio), "{own} and {other}: {ratio}");
            let own_part = (other as f64 / (own + other) as f64).sqrt();
            assert_near(rms(|shift| shift.own_error) / rms(|shift| shift.error), own_part);
        }
    }

    #[test]
    fn a_few_outliers_move_nothing_and_kinds_that_disagree_add_doubt() {
        let of_kinds = |logs: &[f32]| {
            let of_kind = |(kind, &log_latency)| [Answer { kind, log_latency }; 10];
            Trial { answers: (0..).zip(logs).flat_map(of_kind).collect(), ..Trial::steady(1.0) }
        };
        let shift = |logs: [f32; 10]| of_kinds(&logs).shift_from(&of_kinds(&[0.0; 10])).unwrap();
        let outliers = shift([-9.0, 0.5, 0.5, 0.5, 0.5, 0.5, 0.5, 0.5, 0.5, 5.0]);
        assert_near(outliers.value, 0.5);
        assert_near(outliers.error, 0.0);
        let spread = shift([1.0, 2.0, 3.0, 4.0, 5.0, 6.0, 7.0, 8.0, 9.0, 10.0]);
        assert_near(spread.value, 5.5);
        // The quartiles are 3 and 8, and there are 100 answers.
        assert_near(spread.own_error, 1.1 * (8.0 - 3.0) / 2.0 / 10.0);
    }

    #[test]
    fn rare_kinds_are_compared_together_and_six_pairs_are_needed() {
        let crowd = |first: u32, count, latency| {
            let kinds = (first..).take(count).map(|kind| (kind, 3, latency));
            trial(first.into(), &kinds.collect::<Vec<_>>())
        };
        let shift = crowd(0, 100, 2.0).shift_from(&crowd(500, 100, 1.0)).unwrap();
        assert!((1.9..2.1).contains(&shift.value.exp()), "{shift:?}");
        let is_comparable =
            |count| trial(1, &[(1, count, 1.0)]).shift_from(&trial(2, &[(1, 50, 1.0)])).is_some();
        assert!(is_comparable(6) && !is_comparable(5));
    }

    #[test]
    fn refusals_count_as_latency_and_add_their_own_error() {
        let refusing = |refused| Trial { refused, ..Trial::steady(1.0) };
        let shift = refusing(0.5).shift_from(&refusing(0.2)).unwrap();
        assert_near(shift.value.exp(), (0.8_f64 / 0.5).powi(3));
        assert_near(shift.latency, 0.0);
        assert_near(shift.own_error, 0.3);
        assert_near(shift.error, 0.3_f64.hypot(0.15));
        let collapsed = |failed, wasted| Trial { failed, wasted, ..refusing(0.0) }.has_collapsed();
        assert!(collapsed(0.95, 0.95) && !collapsed(0.94, 1.0) && !collapsed(1.0, 0.94));
    }

    #[test]
    fn shifts_in_a_row_add_up() {
        let first = Shift { value: 0.5, latency: 0.25, error: 0.3, own_error: 0.2 };
        let both = first.then(Shift { value: 0.25, latency: 1.0, error: 0.4, own_error: 0.1 });
        assert_eq!((both.value, both.latency, both.own_error), (0.75, 1.25, 0.1));
        assert_near(both.error, 0.5);
        assert!(Shift { value: -0.59, ..both }.is_negligible() && !both.is_negligible());
    }

    #[test]
    fn old_answers_fade_from_a_trial_that_is_merged_again_and_again() {
        let merged = |earlier: Trial, _| {
            let mut trial = Trial::steady(1.0);
            trial.merge(&earlier, 0.0);
            trial
        };
        let size = |rounds| (0..rounds).fold(Trial::steady(1.0), merged).answers.len();
        assert_eq!([size(5), size(6)], [600, 500]);
    }
}

//! A summary of some requests' latencies, in seconds. It is of their logarithms, so that a mix of quick and
//! slow requests has a steady mean.

use super::sample::Ending;

/// Delays of fewer seconds than this are not measured reliably.
const RESOLUTION: f64 = 0.0005;
/// A refusal counts as a latency this many times as long, as a logarithm. A tenth of the requests being
/// refused thereby counts as latency a third higher.
const REFUSAL: f64 = 3.0;
/// A few requests understate the spread. It is worked out as if there were this many more, this far
/// from the mean.
const PRIOR_COUNT: f64 = 2.0;
const PRIOR_DEVIATION: f64 = 0.5;

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Latency {
    count: f64,
    sum: f64,
    squares: f64,
    refusals: f64,
    answers: f64,
}

impl Latency {
    /// `ending` is `None` for a request that still runs.
    pub(super) fn add(&mut self, seconds: f64, ending: Option<Ending>) {
        let refusals = f64::from(ending == Some(Ending::Overloaded));
        let sum = (seconds + RESOLUTION).ln() + REFUSAL * refusals;
        let answers = f64::from(ending.is_none_or(|ending| ending == Ending::Responded));
        self.merge(&Self { count: 1.0, sum, squares: sum * sum, refusals, answers });
    }

    pub(super) fn merge(&mut self, other: &Self) {
        self.count += other.count;
        self.sum += other.sum;
        self.squares += other.squares;
        self.refusals += other.refusals;
        self.answers += other.answers;
    }

    /// The same summary, with each latency multiplied by this.
    pub(super) fn scaled(&self, factor: f64) -> Self {
        let (shift, Self { count, sum, squares, .. }) = (factor.ln(), *self);
        Self {
            sum: sum + count * shift,
            squares: squares + shift * (2.0 * sum + count * shift),
            ..*self
        }
    }

    pub(super) fn count(&self) -> f64 {
        self.count
    }

    /// The geometric mean, raised for refusals. Summaries are compared by this.
    pub(super) fn level(&self) -> f64 {
        if self.count == 0.0 { 0.0 } else { (self.sum / self.count).exp() }
    }

    /// The geometric mean alone.
    pub(super) fn typical(&self) -> f64 {
        self.level() / (REFUSAL * self.refused_share()).exp()
    }

    /// The standard deviation of the logarithms.
    pub(super) fn spread(&self) -> f64 {
        let scatter = (self.squares - self.sum * self.sum / self.count.max(1.0)).max(0.0);
        ((scatter + PRIOR_COUNT * PRIOR_DEVIATION.powi(2)) / (self.count + PRIOR_COUNT - 1.0))
            .sqrt()
    }

    /// The standard error of `level`, as a part of it.
    pub(super) fn error(&self) -> f64 {
        self.spread() / self.count.max(1.0).sqrt()
    }

    /// By how many standard errors this is above `other`. The wider spread counts for both, because a
    /// few requests can look more alike than they are.
    pub(super) fn errors_above(&self, other: &Self) -> f64 {
        let error =
            self.spread().max(other.spread()) * (1.0 / self.count + 1.0 / other.count).sqrt();
        (self.level() / other.level()).ln() / error
    }

    pub(super) fn refused_share(&self) -> f64 {
        self.refusals / self.count.max(1.0)
    }

    /// Whether every request has failed, been refused or been given up.
    pub(super) fn is_failing(&self) -> bool {
        self.count > 0.0 && self.answers == 0.0
    }
}

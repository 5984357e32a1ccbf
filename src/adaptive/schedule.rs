//! When to probe although nothing looks wrong.
//!
//! A process that starts into overload has never seen a healthy latency, and a replica's own cut removes
//! only its part of a shared queue. So probes start at multiples of a period of wall-clock time. Periods
//! are powers of two, so replicas that choose different ones still meet at the longer.

use super::trial::Trial;
use super::k;

#[derive(Clone, Debug, Default)]
pub(super) struct Schedule {
    /// How many probes in a row have agreed with the baseline. Each makes the period longer.
    confirmations: u32,
    /// The wall-clock time of the last look, in seconds.
    checked_at: f64,
}

impl Schedule {
    pub(super) fn confirm(&mut self) {
        self.confirmations = self.confirmations.saturating_add(1);
    }

    pub(super) fn is_confirmed(&self) -> bool {
        self.confirmations > 0
    }

    pub(super) fn doubt(&mut self) {
        self.confirmations = 0;
    }

    pub(super) fn is_due(&self, latest: &Trial, now: f64) -> bool {
        let is_limiting = latest.full > 0.5;
        let (latencies, least_seconds) = match (self.confirmations, is_limiting) {
            (0, false) => (4.0, 0.25),
            (0, true) => (k("p0", 16.0), 1.0),
            (1, true) => (k("p1", 64.0), 2.0),
            (_, true) => (k("p2", 128.0), 4.0),
            (1, false) => (128.0, 8.0),
            (_, false) => (1024.0, 64.0),
        };
        let period = (latencies * latest.hold).max(least_seconds).log2().ceil().exp2();
        (now / period).floor() * period > self.checked_at
    }

    /// Whatever was due by `now` has been started or skipped.
    pub(super) fn advance(&mut self, now: f64) {
        self.checked_at = now;
    }
}

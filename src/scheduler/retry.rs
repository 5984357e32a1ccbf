//! How long a rejected client should wait: until its tenant's backlog has drained, plus jitter.

use std::time::Duration;

use crate::rejection::{Reason, Verdict};
use crate::ticket::Class;

/// With jitter of up to half as much again, the advice stays within 1 to 60 seconds.
const MIN_SECONDS: f32 = 1.0;
const MAX_SECONDS: f32 = 40.0;

/// A tenant's waiting requests, and the pace at which they are served.
pub(super) struct Backlog {
    pub(super) queued: u32,
    pub(super) slots: f32,
    pub(super) hold_micros: f32,
}

/// Advice to come back after exactly this long, or a moment more.
pub(super) fn exactly(reason: Reason, class: Class, wait: Duration) -> Verdict {
    let millis = wait.as_nanos().div_ceil(1_000_000).max(1);
    Verdict { reason, class, retry_after_millis: millis.try_into().unwrap_or(u32::MAX) }
}

pub(super) struct RetryAdvice(fastrand::Rng);

impl RetryAdvice {
    /// Clients see the jitter, so it gets only a part of the secret `seed`.
    pub(super) fn new(seed: u64) -> Self {
        Self(fastrand::Rng::with_seed(seed >> 48))
    }

    pub(super) fn verdict(&mut self, reason: Reason, class: Class, backlog: Backlog) -> Verdict {
        if !reason.is_retryable() {
            return Verdict::permanent(reason, class);
        }
        let seconds = (backlog.queued + 1) as f32 * backlog.hold_micros / 1e6 / backlog.slots;
        let seconds = seconds.clamp(MIN_SECONDS, MAX_SECONDS) * (1.0 + self.0.f32() / 2.0);
        Verdict { reason, class, retry_after_millis: (seconds * 1000.0) as u32 }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn advice_is_the_time_to_drain_with_up_to_half_as_much_again() {
        let mut advice = RetryAdvice::new(1);
        for (queued, least) in [(0, 1000), (39, 10_000), (1_000_000, 40_000)] {
            let backlog = Backlog { queued, slots: 4.0, hold_micros: 1e6 };
            let millis = advice.verdict(Reason::QueueFull, Class::Bulk, backlog).retry_after_millis;
            assert!((least..=least / 2 * 3).contains(&millis), "{millis}");
        }
    }
}

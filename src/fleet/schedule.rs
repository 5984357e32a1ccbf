//! When a replica reports: on each tick, and sooner after a sudden demand or while slots are changing hands.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, sleep_until, timeout_at};

use crate::admission::{Levels, Signal};

/// Early reports come out of a token bucket, which bounds what they add to the server's load.
const EARLY_REPORTS_PER_TICK: f64 = 0.25;
const MAX_EARLY_REPORTS: f64 = 6.0;
/// A follow-up leaves this many for sudden demand.
const KEPT_FOR_DEMAND: f64 = 2.0;

/// What the last report said, and what came of it.
#[derive(Clone, Copy)]
pub(super) enum Standing {
    OnFallback,
    Leased {
        /// The requests that were running or waiting.
        requests: usize,
        had_shortage: bool,
        /// Whether the replica is to give up slots, or waits for some that are due to it.
        is_moving: bool,
        /// How many reports to make in a tick. It is above one while rates wait for an exchange.
        pace: u32,
    },
}

pub(super) struct Schedule {
    tick: Duration,
    shortage: Arc<Signal>,
    early_reports: f64,
    last_report: Instant,
}

impl Schedule {
    pub(super) fn new(tick: Duration, shortage: Arc<Signal>) -> Self {
        Self { tick, shortage, early_reports: MAX_EARLY_REPORTS, last_report: Instant::now() }
    }

    /// Call it before reading the demand. Returns the time since the last report.
    pub(super) fn begin_report(&mut self, now: Instant) -> Duration {
        let elapsed = now - std::mem::replace(&mut self.last_report, now);
        let earned = elapsed.div_duration_f64(self.tick) * EARLY_REPORTS_PER_TICK;
        self.early_reports = (self.early_reports + earned).min(MAX_EARLY_REPORTS);
        self.shortage.arm();
        elapsed
    }

    /// Completes when the next report is due, or the partition has ended.
    pub(super) async fn wait(&mut self, standing: Standing, levels: impl Fn() -> Option<Levels>) {
        let is_follow_up = matches!(standing, Standing::Leased { is_moving: true, .. })
            && self.early_reports >= KEPT_FOR_DEMAND + 1.0;
        let pace = if let Standing::Leased { pace, .. } = standing { pace } else { 1 };
        let due = self.last_report + self.tick / pace.max(if is_follow_up { 4 } else { 1 });
        let mut is_closed = levels().is_none_or(|levels| levels.is_closed);
        // Nothing signals the end of draining, so a closed partition is watched.
        while Instant::now() < due
            && (is_closed || timeout_at(due, self.shortage.raised()).await.is_ok())
        {
            let Some(now) = levels().filter(|levels| !levels.has_ended()) else { return };
            is_closed = now.is_closed;
            if !is_closed && self.early_reports >= 1.0 && is_sudden(standing, &now) {
                self.early_reports -= 1.0;
                return;
            }
            // A lasting shortage must not wake the task for every request.
            self.shortage.arm();
            sleep_until(due.min(Instant::now() + (self.tick / 10).min(Duration::from_millis(25))))
                .await;
        }
        self.early_reports -= f64::from(u8::from(is_follow_up));
    }
}

fn is_sudden(standing: Standing, now: &Levels) -> bool {
    let Standing::Leased { requests, had_shortage, .. } = standing else { return false };
    !had_shortage || now.in_flight + now.queued > requests + requests / 2 + 1
}

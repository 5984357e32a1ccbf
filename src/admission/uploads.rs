//! Finds waiting uploads that keep admitted ones from being read.
//!
//! The streams of an HTTP/2 connection share one flow-control window, and unread bodies use it up. The
//! layer can neither read a body nor tell connections apart. So it acts on the symptom: the waiting bodies
//! could fill a window, and the admitted uploads have stood still for longer than they take.

use std::pin::Pin;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::Context;
use std::time::Duration;

use tokio::time::{Instant, Sleep, sleep_until};

/// hyper's default window, for a connection and for a stream.
const WINDOW_BYTES: u64 = 1 << 20;
/// Uploads have stalled after this long, or after twice the time that the slowest of late has taken.
const LEAST_STALL: Duration = Duration::from_secs(1);
/// That time shrinks by one part in this many with each upload that ends.
const FADE: u32 = 64;

#[derive(Default)]
pub(super) struct Uploads(Mutex<Totals>);

#[derive(Default)]
struct Totals {
    waiting_bytes: u64,
    running: usize,
    /// When an upload was last admitted or answered, and when one was last turned away.
    moved_at: Option<Instant>,
    displaced_at: Option<Instant>,
    slowest: Duration,
}

enum Stage {
    Uncounted,
    Waiting(Pin<Box<Sleep>>),
    Running(Instant),
}

/// One upload, until it is answered.
pub(crate) struct Upload {
    uploads: Arc<Uploads>,
    /// The most that it can take of a window.
    bytes: u64,
    stage: Stage,
}

impl Uploads {
    fn lock(&self) -> MutexGuard<'_, Totals> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Upload {
    pub(super) fn new(uploads: Arc<Uploads>, bytes: Option<u64>) -> Self {
        Self {
            uploads,
            bytes: bytes.unwrap_or(u64::MAX).min(WINDOW_BYTES),
            stage: Stage::Uncounted,
        }
    }

    /// Call it while the request waits. Returns whether it must give way, and otherwise wakes the task
    /// when that may change.
    pub(crate) fn is_in_the_way(&mut self, cx: &mut Context<'_>) -> bool {
        if matches!(self.stage, Stage::Uncounted) && tokio::runtime::Handle::try_current().is_ok() {
            self.stage = Stage::Waiting(Box::pin(sleep_until(Instant::now() + LEAST_STALL)));
            self.uploads.lock().waiting_bytes += self.bytes;
        }
        let Stage::Waiting(timer) = &mut self.stage else { return false };
        while timer.as_mut().poll(cx).is_ready() {
            let (mut totals, now) = (self.uploads.lock(), Instant::now());
            let is_blocking = totals.running > 0 && totals.waiting_bytes >= WINDOW_BYTES;
            let since = totals.moved_at.filter(|_| is_blocking).unwrap_or(now);
            let stalls_at = since + LEAST_STALL.max(2 * totals.slowest);
            if stalls_at <= now {
                totals.displaced_at = Some(now);
                drop(totals);
                self.leave();
                return true;
            }
            drop(totals);
            timer.as_mut().reset(stalls_at);
        }
        false
    }

    pub(crate) fn start(&mut self) {
        self.leave();
        let (mut totals, now) = (self.uploads.lock(), Instant::now());
        (totals.running, totals.moved_at, self.stage) =
            (totals.running + 1, Some(now), Stage::Running(now));
    }

    fn leave(&mut self) {
        match std::mem::replace(&mut self.stage, Stage::Uncounted) {
            Stage::Uncounted => {}
            Stage::Waiting(_) => self.uploads.lock().waiting_bytes -= self.bytes,
            Stage::Running(since) => {
                let (mut totals, now) = (self.uploads.lock(), Instant::now());
                // One that ends just after others gave way was probably stalled, and not slow.
                let was_stalled = totals.displaced_at.is_some_and(|at| now < at + LEAST_STALL);
                let took = if was_stalled { Duration::ZERO } else { now - since };
                totals.slowest = took.max(totals.slowest - totals.slowest / FADE);
                (totals.running, totals.moved_at) = (totals.running - 1, Some(now));
            }
        }
    }
}

impl Drop for Upload {
    fn drop(&mut self) {
        self.leave();
    }
}

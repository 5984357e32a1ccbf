//! The task that makes a partition's deadlines fire on time.
//!
//! One timer serves a whole partition, which is far cheaper than one for each request. Each runtime
//! on which somebody waits gets its own, so that no request depends on a runtime that has stopped. A
//! task is spawned when a deadline appears, and ends when it finds none left.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Weak;
use std::task::{Poll, Waker, ready};

use tokio::runtime::{self, Handle};
use tokio::time::{Instant, sleep_until};

use super::waiters::Taken;
use crate::scheduler::Time;

/// Beyond this many, a runtime that has no task is forgotten for each new one.
const MAX_RUNTIMES: usize = 64;

/// What a timer task drives.
pub(super) trait Timed: Send + Sync + 'static {
    /// Does one batch of what is due, and says when to call again. `None` ends the task.
    fn on_timer(&self, runtime: runtime::Id, waker: &Waker) -> Option<Instant>;

    fn on_runtime_shutdown(&self, runtime: runtime::Id);
}

struct Timer {
    runtime: Handle,
    /// The task runs again no later than this. It is `NEVER` while there is no task.
    wake_at: Time,
    waker: Option<Waker>,
}

/// Invariant: `covered` is the latest `wake_at`, or zero if no runtime is known.
#[derive(Default)]
pub(super) struct Timers {
    timers: Vec<Timer>,
    covered: Time,
}

/// What is left to do, once the lock is free, to have a deadline watched.
pub(super) enum Arm {
    Wake(Taken),
    Spawn(Handle),
}

impl Timers {
    /// Remembers the current runtime as one on which somebody waits. If there never is one, requests
    /// expire only when the scheduler next runs.
    pub(super) fn add_current_runtime(&mut self) {
        let Ok(runtime) = Handle::try_current() else { return };
        if self.position(runtime.id()).is_none() {
            self.add(runtime);
        }
    }

    #[cold]
    fn add(&mut self, runtime: Handle) {
        let unused = self.timers.iter().position(|timer| timer.wake_at == Time::NEVER);
        if let Some(position) = unused.filter(|_| self.timers.len() >= MAX_RUNTIMES) {
            self.timers.remove(position);
        }
        self.timers.push(Timer { runtime, wake_at: Time::NEVER, waker: None });
        self.covered = Time::NEVER;
    }

    fn position(&self, runtime: runtime::Id) -> Option<usize> {
        self.timers.iter().position(|timer| timer.runtime.id() == runtime)
    }

    /// Whether there is a task on each known runtime, and at least one.
    pub(super) fn are_running(&self) -> bool {
        !self.timers.is_empty() && self.covered != Time::NEVER
    }

    pub(super) fn would_miss(&self, deadline: Time) -> bool {
        deadline < self.covered
    }

    /// Makes every timer run by `deadline`.
    pub(super) fn arm(&mut self, deadline: Time) -> Vec<Arm> {
        let late = self.timers.iter_mut().filter(|timer| timer.wake_at > deadline);
        let arms = late.map(|timer| match std::mem::replace(&mut timer.wake_at, Time::ZERO) {
            Time::NEVER => Arm::Spawn(timer.runtime.clone()),
            _ => Arm::Wake(Taken::new(timer.waker.take())),
        });
        let arms = arms.collect();
        self.update_covered();
        arms
    }

    /// Notes when a task runs next. `NEVER` says that it ends.
    pub(super) fn reschedule(
        &mut self,
        runtime: runtime::Id,
        wake_at: Time,
        waker: &Waker,
    ) -> Taken {
        let Some(position) = self.position(runtime) else { return Taken::default() };
        let (timer, waker) =
            (&mut self.timers[position], (wake_at != Time::NEVER).then(|| waker.clone()));
        timer.wake_at = wake_at;
        let replaced = std::mem::replace(&mut timer.waker, waker);
        self.update_covered();
        Taken::new(replaced)
    }

    /// Returns the timer's parts, to be dropped once the lock is free.
    pub(super) fn remove(&mut self, runtime: runtime::Id) -> Option<impl Sized + use<>> {
        let timer = self.timers.remove(self.position(runtime)?);
        self.update_covered();
        Some(timer)
    }

    fn update_covered(&mut self) {
        self.covered = self.timers.iter().map(|timer| timer.wake_at).max().unwrap_or(Time::ZERO);
    }
}

impl Drop for Timers {
    /// The partition is gone, so let its tasks find that out and end.
    fn drop(&mut self) {
        self.timers.drain(..).for_each(|timer| Taken::new(timer.waker).wake());
    }
}

impl Arm {
    pub(super) fn finish(self, target: &Weak<impl Timed>) {
        match self {
            Self::Wake(waker) => waker.wake(),
            Self::Spawn(runtime) => {
                runtime.spawn(Task { target: target.clone(), runtime: runtime.id() }.run());
            }
        }
    }
}

struct Task<T: Timed> {
    target: Weak<T>,
    runtime: runtime::Id,
}

impl<T: Timed> Task<T> {
    async fn run(mut self) {
        let mut sleep = pin!(sleep_until(Instant::now()));
        poll_fn(|cx| {
            let next =
                self.target.upgrade().and_then(|target| target.on_timer(self.runtime, cx.waker()));
            let Some(wake_at) = next else { return Poll::Ready(()) };
            if wake_at > Instant::now() {
                sleep.as_mut().reset(wake_at);
                ready!(sleep.as_mut().poll(cx));
            }
            // More is due already. Other tasks get a turn between batches.
            cx.waker().wake_by_ref();
            Poll::Pending
        })
        .await;
        // The runtime stays known, and may have another task by now.
        self.target = Weak::new();
    }
}

impl<T: Timed> Drop for Task<T> {
    /// A task that panics has found a runtime without timers. Its entry stays, so it is not spawned again.
    fn drop(&mut self) {
        if let Some(target) = self.target.upgrade().filter(|_| !std::thread::panicking()) {
            target.on_runtime_shutdown(self.runtime);
        }
    }
}

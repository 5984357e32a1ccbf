//! The task that makes waiting requests expire on time.
//!
//! One timer serves a whole partition, which is far cheaper than one for each request. It is
//! started by the first poll that has to wait, and ends when it finds no deadline left. Each
//! runtime that polls a waiting request gets its own, so that no request depends on a runtime that
//! has stopped.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::{Arc, Weak};
use std::task::{Poll, Waker, ready};

use tokio::runtime::{self, Handle};
use tokio::time::{Instant, sleep_until};

use super::partition::Partition;
use crate::scheduler::Time;

struct Timer {
    runtime: runtime::Id,
    /// The task runs again no later than this.
    wake_at: Time,
    waker: Option<Waker>,
}

#[derive(Default)]
pub(super) struct Timers(Vec<Timer>);

/// What is left to do, outside the lock, to have a deadline watched.
#[must_use]
pub(super) enum Arm {
    Nothing,
    Wake(Waker),
    Spawn(Handle),
}

impl Timers {
    fn get(&mut self, runtime: runtime::Id) -> Option<&mut Timer> {
        self.0.iter_mut().find(|timer| timer.runtime == runtime)
    }

    fn remove(&mut self, runtime: runtime::Id) -> Option<Timer> {
        let position = self.0.iter().position(|timer| timer.runtime == runtime)?;
        Some(self.0.swap_remove(position))
    }

    /// Makes sure that the current runtime's timer runs by `deadline`. Outside a runtime there is
    /// no timer, and requests expire only when the scheduler next runs.
    #[inline]
    pub(super) fn cover(&mut self, deadline: Time) -> Arm {
        if deadline == Time::NEVER {
            return Arm::Nothing;
        }
        let Ok(handle) = Handle::try_current() else { return Arm::Nothing };
        match self.get(handle.id()) {
            Some(timer) if timer.wake_at <= deadline => Arm::Nothing,
            Some(timer) => {
                timer.wake_at = Time::ZERO;
                timer.waker.take().map_or(Arm::Nothing, Arm::Wake)
            }
            None => {
                self.0.push(Timer { runtime: handle.id(), wake_at: Time::ZERO, waker: None });
                Arm::Spawn(handle)
            }
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

impl Drop for Timers {
    /// The partition is gone, so let its tasks find that out and end.
    fn drop(&mut self) {
        self.0.drain(..).filter_map(|timer| timer.waker).for_each(Waker::wake);
    }
}

impl Arm {
    #[inline]
    pub(super) fn finish(self, partition: &Arc<Partition>) {
        match self {
            Self::Nothing => {}
            Self::Wake(waker) => waker.wake(),
            Self::Spawn(handle) => Task::spawn(&handle, partition),
        }
    }
}

struct Task {
    /// Dangling once the task's entry in `Timers` is removed, since a successor may add its own.
    partition: Weak<Partition>,
    runtime: runtime::Id,
}

impl Task {
    #[cold]
    fn spawn(handle: &Handle, partition: &Arc<Partition>) {
        handle.spawn(Self { partition: Arc::downgrade(partition), runtime: handle.id() }.run());
    }

    async fn run(mut self) {
        let mut sleep = pin!(sleep_until(Instant::now()));
        poll_fn(|cx| {
            while let Some(wake_at) = self.tick(cx.waker()) {
                sleep.as_mut().reset(wake_at);
                ready!(sleep.as_mut().poll(cx));
            }
            Poll::Ready(())
        })
        .await;
    }

    /// Expires what is due, and says when to do so next.
    fn tick(&mut self, waker: &Waker) -> Option<Instant> {
        let partition = self.partition.upgrade()?;
        let (wake_at, _old_waker) = partition.locked(|state, events| {
            state.scheduler.begin_at(partition.now(), events);
            let deadline = state.scheduler.next_deadline();
            let wake_at = partition
                .origin
                .checked_add(deadline.since(Time::ZERO))
                .filter(|_| deadline != Time::NEVER);
            let old_waker = match state.timers.get(self.runtime) {
                Some(timer) if wake_at.is_some() => {
                    timer.wake_at = deadline;
                    timer.waker.replace(waker.clone())
                }
                _ => state.timers.remove(self.runtime).and_then(|timer| timer.waker),
            };
            (wake_at, old_waker)
        });
        if wake_at.is_none() {
            self.partition = Weak::new();
        }
        wake_at
    }
}

impl Drop for Task {
    /// The runtime is shutting down.
    fn drop(&mut self) {
        if let Some(partition) = self.partition.upgrade() {
            drop(partition.locked(|state, _| state.timers.remove(self.runtime)));
        }
    }
}

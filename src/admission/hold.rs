//! One holder's claim on a request in the scheduler, from its arrival until it lets go.
//!
//! It changes in place as the request moves on. A new value for each step would make an uncontended
//! request a third slower, because a copy of what has just been written stalls the processor.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::{Poll, Waker};

use super::partition::{Partition, State};
use super::stopwatch::Ending;
use super::sync::MutexGuard;
use crate::rejection::Rejection;
use crate::scheduler::{Admitted, Outcome, RequestRef, Time};

pub(super) struct Hold {
    pub(super) partition: Arc<Partition>,
    pub(super) request: RequestRef,
    pub(super) phase: Phase,
    /// Whether it need ever look for a revocation, and so may leave a waker.
    pub(super) revocable: bool,
    /// Whether the stopwatch may still be running for it.
    is_timed: AtomicBool,
}

/// How far the request has come, which decides what letting go of it means.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Phase {
    /// It is waiting, or does not know yet that it need not. Letting go cancels it.
    Uncollected,
    /// It has its slot, and counts as having done no work. Letting go refunds it.
    Unused,
    /// Letting go frees the slot, and tells a controller that no answer came.
    Unanswered,
    /// Letting go frees the slot, and counts as the answer.
    Answered,
    /// The scheduler has forgotten it, and its index may be another's.
    Gone,
}

impl Hold {
    #[inline]
    pub(super) fn new(partition: Arc<Partition>, request: RequestRef, phase: Phase) -> Self {
        Self { partition, request, phase, revocable: false, is_timed: AtomicBool::new(false) }
    }

    /// Polls an uncollected request: it becomes `Unused`, or is rejected and `Gone`.
    #[inline]
    pub(super) fn collect(&mut self, waker: &Waker) -> Poll<Result<(), Box<Rejection>>> {
        self.look(waker, false)
    }

    fn look(&mut self, waker: &Waker, just_expired: bool) -> Poll<Result<(), Box<Rejection>>> {
        let (partition, id) = (&self.partition, self.request.id);
        let mut state = partition.lock();
        if let Some(Admitted { revocable, event }) = state.scheduler.collect(id) {
            (self.phase, self.revocable) = (Phase::Unused, revocable);
            partition.unlock_after(state, event);
            self.start_timing();
            return Poll::Ready(Ok(()));
        }
        if let Some((verdict, tenant)) = state.scheduler.take_rejection(id) {
            self.phase = Phase::Gone;
            drop(state);
            return Poll::Ready(Err(Box::new(partition.rejection(verdict, tenant))));
        }
        // The timer task may not have had its turn yet, so look at the clock here too. A first
        // poll comes straight after the arrival's own look, and can leave it to a running timer.
        let deadline = state.scheduler.next_deadline();
        if !just_expired && (state.wakers.is_set(id) || state.timers.is_empty()) {
            let now = partition.now();
            if deadline <= now {
                self.expire(state, now);
                return self.look(waker, true);
            }
        }
        let _old_waker = state.wakers.set(id, waker);
        let arm = state.timers.cover(deadline);
        drop(state);
        arm.finish(partition);
        Poll::Pending
    }

    #[cold]
    fn expire(&self, state: MutexGuard<'_, State>, now: Time) {
        // Without its waker, the request is not woken for what it is about to see.
        let _waker = self.partition.go_on(state, |state, events| {
            state.scheduler.begin_at(now, events);
            state.wakers.take(self.request.id)
        });
    }

    #[inline]
    pub(super) fn start_timing(&mut self) {
        if self.partition.stopwatch.is_on() {
            self.partition.stopwatch.start(self.request);
            *self.is_timed.get_mut() = true;
        }
    }

    #[inline]
    pub(super) fn stop_timing(&self, ending: Ending) {
        if self.is_timed.load(Relaxed) {
            self.is_timed.store(false, Relaxed);
            self.partition.stopwatch.stop(self.request, ending);
        }
    }

    /// Lets go with a final cost.
    pub(super) fn settle(mut self, cost: u64) {
        self.stop_timing(Ending::Responded);
        self.phase = Phase::Gone;
        self.release_booked(self.partition.lock(), Some(Outcome::Settled(cost)));
    }

    #[inline(never)]
    fn let_go(&self) {
        let ending = match self.phase {
            Phase::Gone => return,
            Phase::Uncollected => return self.cancel(),
            Phase::Unused => {
                self.stop_timing(Ending::Void);
                return self.release_booked(self.partition.lock(), Some(Outcome::Refunded));
            }
            Phase::Unanswered => Ending::Unanswered,
            Phase::Answered => Ending::Responded,
        };
        self.stop_timing(ending);
        let mut state = self.partition.lock();
        if !state.drain_is_awaited {
            if let Some(event) = state.scheduler.release_unbooked(self.request.id) {
                return self.partition.unlock_after(state, event);
            }
        }
        self.release_booked(state, None);
    }

    #[inline(never)]
    fn release_booked(&self, state: MutexGuard<'_, State>, outcome: Option<Outcome>) {
        let id = self.request.id;
        let _waker = self.partition.go_on(state, |state, events| {
            state.scheduler.begin(|| self.partition.now(), events);
            if let Some(outcome) = outcome {
                state.scheduler.conclude(id, outcome, events);
            }
            state.scheduler.release(id, events);
            if self.revocable { state.wakers.take(id) } else { None }
        });
    }

    #[inline(never)]
    fn cancel(&self) {
        let _waker = self.partition.operate(|state, events| {
            // First, so that in a long queue this cache miss and the request's overlap.
            let waker = state.wakers.take(self.request.id);
            state.scheduler.cancel(self.request.id, events);
            waker
        });
    }
}

impl Drop for Hold {
    #[inline]
    fn drop(&mut self) {
        self.let_go();
    }
}

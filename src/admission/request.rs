//! One holder's claim on a request in the scheduler, from its arrival until it lets go.
//!
//! The handle changes in place as the request moves on. A new value for each step would make an
//! uncontended request a third slower, because a copy of what was just written stalls the processor.

use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering::Relaxed};
use std::task::{Poll, Waker, ready};

use super::directory::ShardRef;
use super::partition::Release;
use crate::adaptive::Ending;
use crate::rejection::Rejection;
use crate::scheduler::{Admitted, Holder, Outcome, RequestRef, Step, Wait};
use crate::ticket::{Class, Ticket};

pub(super) struct RequestHandle {
    pub(super) partition: Arc<ShardRef>,
    pub(super) request: RequestRef,
    pub(super) phase: Phase,
    pub(super) preemptible: bool,
    /// These two are known once it has been collected.
    pub(super) class: Class,
    pub(super) waited: Wait,
    /// The furthest [`Progress`] that the scheduler has been told of, or zero.
    progress: AtomicU8,
}

/// How far the request has come, which decides what letting go of it means.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Phase {
    /// It is waiting, or does not know yet that it need not. Letting go cancels it.
    Uncollected,
    /// It has its slot, and counts as having done no work. Letting go refunds it.
    Unused,
    /// Letting go frees the slot, and means that the client has hung up.
    Unanswered,
    /// Letting go frees the slot after an error of the service.
    Failed,
    /// Letting go frees the slot, and counts as the answer.
    Answered,
    /// This is a guard's handle. Letting go frees the slot if the permit is gone.
    Guarded,
    /// The scheduler has forgotten the request, and its index may be another's.
    Gone,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Progress {
    /// It does not end the latency, because a stream's head often comes before any work is done.
    #[cfg_attr(not(feature = "http"), expect(dead_code))]
    Head = 1,
    Frame = 2,
}

impl RequestHandle {
    #[inline]
    pub(super) fn new(partition: Arc<ShardRef>, request: RequestRef, phase: Phase) -> Self {
        Self {
            partition,
            request,
            phase,
            preemptible: false,
            class: Class::Default,
            waited: Wait::default(),
            progress: AtomicU8::new(0),
        }
    }

    /// Grants a slot on the credits of the thread's shard, if it has them.
    #[inline]
    pub(super) fn start_on_shard(partition: &ShardRef, ticket: &Ticket) -> Option<RequestRef> {
        let (request, labels) = partition.shard.start(ticket, || partition.now())?;
        partition.series.record_start(labels.class);
        Some(request)
    }

    #[inline]
    pub(super) fn admit(&mut self, Admitted { preemptible, waited, event }: Admitted) {
        (self.preemptible, self.class, self.waited) = (preemptible, event.labels.class, waited);
    }

    /// Polls an uncollected request. It becomes `Unused`, or is rejected and `Gone`.
    #[inline]
    pub(super) fn collect(&mut self, waker: &Waker) -> Poll<Result<(), Box<Rejection>>> {
        if let Some(((labels, cost), relabelled)) = self.partition.shard.collect(self.request) {
            self.partition.series.record_admission(labels, cost, relabelled.series());
            (self.phase, self.class) = (Phase::Unused, labels.class);
            return Poll::Ready(Ok(()));
        }
        let outcome = ready!(self.partition.poll(self.request, waker));
        self.phase = if outcome.is_ok() { Phase::Unused } else { Phase::Gone };
        Poll::Ready(outcome.map(|admitted| self.admit(admitted)))
    }

    /// Whether it is worth taking the lock to look for a revocation.
    #[cfg(feature = "http")]
    #[inline]
    pub(super) fn may_be_revoked(&self) -> bool {
        self.partition.may_revoke_idle() || (self.preemptible && self.progress.load(Relaxed) == 0)
    }

    /// The first progress always reaches the scheduler, so that an idle timeout that is turned on
    /// later knows which responses have begun. Returns whether the request still has its slot.
    #[inline]
    pub(super) fn progress(&self, progress: Progress) -> bool {
        if self.progress.load(Relaxed) >= progress as u8 && !self.partition.may_revoke_idle() {
            return true;
        }
        let ends_latency = progress == Progress::Frame;
        let is_running = self.partition.shard.advance(self.request, Step::Responding, ends_latency)
            || self.partition.progress(self.request, ends_latency);
        if is_running {
            self.progress.store(progress as u8, Relaxed);
        }
        is_running
    }

    /// What is kept of its ticket, unless it has lost its slot.
    pub(super) fn ticket(&self) -> Option<Ticket> {
        let on_shard = self.partition.shard.ticket(self.request);
        on_shard.or_else(|| self.partition.report(self.request, |request, _| request.ticket())?)
    }

    /// Lets go with a final cost.
    pub(super) fn settle(mut self, cost: u64) {
        self.phase = Phase::Gone;
        self.release(Outcome::Settled(cost), Ending::Responded);
    }

    #[inline]
    fn release(&self, outcome: Outcome, ending: Ending) {
        let (partition, is_hang_up) = (&*self.partition, ending == Ending::HungUp);
        let cost = if let Outcome::Settled(cost) = outcome { Some(cost) } else { None };
        let finish = || partition.shard.finish(self.request, cost, is_hang_up, || partition.now());
        match (outcome != Outcome::Refunded).then(finish).flatten() {
            Some(((labels, cost), relabelled)) => {
                partition.series.record_release(labels, cost, relabelled.series())
            }
            None => partition.release(
                self.request,
                Release { holder: Holder::Permit, outcome, ending: Some(ending) },
            ),
        }
    }
}

impl Drop for RequestHandle {
    fn drop(&mut self) {
        let (outcome, ending) = match self.phase {
            Phase::Uncollected => return self.partition.cancel(self.request),
            Phase::Unused => (Outcome::Refunded, Ending::Void),
            Phase::Unanswered => (Outcome::Unsettled, Ending::HungUp),
            Phase::Failed => (Outcome::Unsettled, Ending::Failed),
            Phase::Answered => (Outcome::Unsettled, Ending::Responded),
            Phase::Guarded => {
                let release =
                    Release { holder: Holder::Guard, outcome: Outcome::Unsettled, ending: None };
                return self.partition.release(self.request, release);
            }
            Phase::Gone => return,
        };
        self.release(outcome, ending);
    }
}

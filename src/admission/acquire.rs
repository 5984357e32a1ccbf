//! The future of a request's outcome.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker, ready};

use pin_project_lite::pin_project;

use super::hold::{Hold, Phase};
use super::partition::{Partition, State};
use super::permit::Permit;
use super::sync::MutexGuard;
use crate::rejection::{Reason, Rejection, Verdict};
use crate::scheduler::RequestRef;
use crate::ticket::Ticket;

pin_project! {
    /// The future of [`Admission::acquire`](super::Admission::acquire).
    ///
    /// It holds its place in the queue from the moment it is made, polled or not.
    ///
    /// # Cancel safety
    ///
    /// Dropping it at any point gives up its place, or its slot if it had been granted one, and
    /// costs the tenant nothing. A new call starts at the back of the tenant's queue.
    #[must_use = "dropping it gives up its place in the queue"]
    #[project(!Unpin)]
    pub struct Acquire {
        pending: Option<Pending>,
    }
}

impl Acquire {
    pub(super) fn new(pending: Pending) -> Self {
        Self { pending: Some(pending) }
    }
}

impl Future for Acquire {
    type Output = Result<Permit, Rejection>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let slot = self.project().pending;
        let pending = slot.as_mut().expect("`Acquire` polled after completion");
        let outcome = ready!(pending.poll(cx.waker())).map(Permit::hand_over);
        *slot = None;
        Poll::Ready(outcome.map_err(|rejection| *rejection))
    }
}

impl fmt::Debug for Acquire {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Acquire").finish_non_exhaustive()
    }
}

/// A request on its way to an outcome.
pub(crate) struct Pending {
    /// It is no use to anybody until `poll` has returned it.
    permit: Permit,
    /// Set if it was turned away on arrival. Boxed, which keeps every future small.
    rejection: Option<Box<Rejection>>,
}

impl Pending {
    #[inline(always)]
    pub(super) fn enter(partition: Arc<Partition>, ticket: &Ticket) -> Self {
        match partition.arrive(ticket) {
            Ok(request) => Self {
                permit: Permit::of(Hold::new(partition, request, Phase::Uncollected)),
                rejection: None,
            },
            Err(verdict) => Self::unheld(Some(partition.turn_away(verdict, ticket))),
        }
    }

    /// A request that the scheduler did not take in: it is rejected, or else exempt.
    #[inline]
    pub(super) fn unheld(rejection: Option<Box<Rejection>>) -> Self {
        Self { permit: Permit::exempt(), rejection }
    }

    /// The permit, which refunds the request if it is dropped before `begin_work` or `hand_over`.
    /// It may be called again after `Ok`, but not after `Err`.
    #[inline]
    pub(crate) fn poll(&mut self, waker: &Waker) -> Poll<Result<&mut Permit, Box<Rejection>>> {
        let outcome = match &mut self.permit.hold {
            Some(hold) => match hold.phase {
                Phase::Uncollected => ready!(hold.collect(waker)),
                Phase::Unused | Phase::Unanswered | Phase::Answered => Ok(()),
                Phase::Gone => panic!("future polled after completion"),
            },
            None => self.rejection.take().map_or(Ok(()), Err),
        };
        Poll::Ready(outcome.map(|()| &mut self.permit))
    }
}

impl Partition {
    fn arrive(&self, ticket: &Ticket) -> Result<RequestRef, Verdict> {
        let mut state = self.lock();
        let Some((request, event)) = state.scheduler.arrive_unbooked(ticket) else {
            return self.arrive_booked(state, ticket);
        };
        self.unlock_after(state, event);
        Ok(request)
    }

    #[inline(never)]
    fn arrive_booked(
        &self,
        state: MutexGuard<'_, State>,
        ticket: &Ticket,
    ) -> Result<RequestRef, Verdict> {
        self.go_on(state, |state, events| {
            state.scheduler.begin_at(self.now(), events);
            state.scheduler.arrive(ticket, events)
        })
    }

    pub(super) fn refuse(&self, ticket: &Ticket, reason: Reason) -> Box<Rejection> {
        let verdict = self.operate(|state, events| state.scheduler.refuse(ticket, reason, events));
        self.turn_away(verdict, ticket)
    }

    pub(super) fn turn_away(&self, verdict: Verdict, ticket: &Ticket) -> Box<Rejection> {
        Box::new(self.rejection(verdict, ticket.tenant.clone()))
    }
}

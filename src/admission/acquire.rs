//! The future of a request's outcome.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use pin_project_lite::pin_project;

use super::partition::Partition;
use super::permit::Permit;
use super::timer::Arm;
use crate::name::Name;
use crate::rejection::{Rejection, Verdict};
use crate::scheduler::{RequestId, RequestRef};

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
        pending: Pending,
    }
}

impl Acquire {
    pub(super) fn new(pending: Pending) -> Self {
        Self { pending }
    }
}

impl Future for Acquire {
    type Output = Result<Permit, Rejection>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        self.project().pending.poll(cx.waker())
    }
}

impl fmt::Debug for Acquire {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Acquire").finish_non_exhaustive()
    }
}

/// A request whose outcome has not been collected.
pub(crate) struct Pending {
    /// `None` once the outcome has been collected, and for an exempt request.
    partition: Option<Arc<Partition>>,
    state: State,
    /// For a rejection, which may be collected after the scheduler has forgotten the tenant.
    tenant: Name,
}

#[derive(Clone, Copy)]
enum State {
    Exempt,
    Entered(RequestId),
    Rejected(Verdict),
}

impl Pending {
    #[inline]
    pub(super) fn new(
        partition: Arc<Partition>,
        arrival: Result<RequestId, Verdict>,
        tenant: Name,
    ) -> Self {
        Self {
            partition: Some(partition),
            state: arrival.map_or_else(State::Rejected, State::Entered),
            tenant,
        }
    }

    pub(super) fn exempt() -> Self {
        Self { partition: None, state: State::Exempt, tenant: Name::OTHER }
    }

    #[inline]
    pub(crate) fn poll(&mut self, waker: &Waker) -> Poll<Result<Permit, Rejection>> {
        let outcome = match (self.state, &self.partition) {
            (State::Exempt, _) => return Poll::Ready(Ok(Permit::exempt())),
            (State::Entered(id), Some(partition)) => {
                std::task::ready!(poll_request(partition, id, waker))
            }
            (State::Rejected(verdict), Some(_)) => Err(verdict),
            (_, None) => panic!("`Acquire` polled after completion"),
        };
        let Some(partition) = self.partition.take() else { unreachable!("matched above") };
        Poll::Ready(match outcome {
            Ok(request) => Ok(Permit::new(partition, request)),
            Err(verdict) => Err(partition.rejection(verdict, self.tenant.clone())),
        })
    }
}

fn poll_request(
    partition: &Arc<Partition>,
    id: RequestId,
    waker: &Waker,
) -> Poll<Result<RequestRef, Verdict>> {
    let mut left_to_do = None;
    let outcome = partition.locked(|state, events| {
        if let Some(outcome) = state.scheduler.poll(id, events) {
            return Some(outcome);
        }
        // The timer task may not have had its turn yet, so look at the clock here too. A first
        // poll comes straight after the arrival's own look, and can leave it to a running timer.
        if state.wakers.is_set(id) || state.timers.is_empty() {
            state.scheduler.begin_at(partition.now(), events);
            if let Some(outcome) = state.scheduler.poll(id, events) {
                left_to_do = Some((Arm::Nothing, state.wakers.take(id)));
                return Some(outcome);
            }
        }
        let old_waker = state.wakers.set(id, waker);
        left_to_do = Some((state.timers.cover(state.scheduler.next_deadline()), old_waker));
        None
    });
    if let Some((arm, _old_waker)) = left_to_do {
        arm.finish(partition);
    }
    outcome.map_or(Poll::Pending, Poll::Ready)
}

impl Drop for Pending {
    #[inline]
    fn drop(&mut self) {
        if let (State::Entered(id), Some(partition)) = (self.state, &self.partition) {
            cancel(partition, id);
        }
    }
}

fn cancel(partition: &Partition, id: RequestId) {
    drop(partition.operate(|state, events| {
        state.scheduler.cancel(id, events);
        state.wakers.take(id)
    }));
}

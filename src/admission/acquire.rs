//! The future of a request's outcome.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker, ready};

use pin_project_lite::pin_project;
use tokio::task::coop;

use super::directory::ShardRef;
use super::permit::Permit;
use super::provenance::Provenance;
use super::request::{Phase, RequestHandle};
use crate::rejection::Rejection;
use crate::scheduler::Patience;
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
        let outcome = ready!(pending.poll(cx)).map(Permit::hand_over);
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
    /// It is boxed, which keeps every future small.
    rejection: Option<Box<Rejection>>,
    /// It is set while a nested request waits, and `permit` is empty until then.
    nested: Option<Box<NestedWait>>,
}

type Outcome = Result<Permit, Box<Rejection>>;
struct NestedWait(Pin<Box<dyn Future<Output = Outcome> + Send + Sync>>);

impl Pending {
    #[inline]
    pub(super) fn enter(partition: Arc<ShardRef>, ticket: &Ticket) -> Self {
        let arrive = || {
            partition.arrive(&partition.shard, ticket, Patience::Waits).map(|(request, _)| request)
        };
        match RequestHandle::start_on_shard(&partition, ticket).map_or_else(arrive, Ok) {
            Ok(request) => Self {
                permit: Permit::of(RequestHandle::new(partition, request, Phase::Uncollected)),
                rejection: None,
                nested: None,
            },
            Err(verdict) => Self::unheld(Some(partition.rejection(verdict, ticket.tenant.clone()))),
        }
    }

    /// A request that the scheduler did not take in: it is rejected, or else exempt.
    #[inline]
    pub(super) fn unheld(rejection: Option<Box<Rejection>>) -> Self {
        Self { permit: Permit::exempt(), rejection, nested: None }
    }

    /// Polls `wait` once, so that it takes its place now.
    pub(super) fn nested(wait: impl Future<Output = Outcome> + Send + Sync + 'static) -> Self {
        let mut pending =
            Self { nested: Some(Box::new(NestedWait(Box::pin(wait)))), ..Self::unheld(None) };
        _ = pending.poll_nested(&mut Context::from_waker(Waker::noop()));
        pending
    }

    pub(super) fn made_for(self, ticket: &Ticket, outer: Option<Arc<Provenance>>) -> Self {
        self.permit.remember(ticket, outer);
        self
    }

    #[cold]
    fn poll_nested(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        if let Some(wait) = &mut self.nested {
            match ready!(wait.0.as_mut().poll(cx)) {
                Ok(permit) => self.permit = permit,
                Err(rejection) => self.rejection = Some(rejection),
            }
        }
        self.nested = None;
        Poll::Ready(())
    }

    pub(crate) fn is_waiting(&self) -> bool {
        self.nested.is_some()
            || self.permit.handle.as_ref().is_some_and(|handle| handle.phase == Phase::Uncollected)
    }

    /// Gives up its place, if it still waits. It is woken, and then gets its rejection.
    #[cfg(feature = "http")]
    pub(crate) fn displace(&self) {
        if let Some(handle) = self.permit.handle.as_ref().filter(|_| self.is_waiting()) {
            handle.partition.displace(handle.request);
        }
    }

    /// The permit, which refunds the request if it is dropped before `begin_work` or `hand_over`.
    /// It may be called again after `Ok`, but not after `Err`.
    #[inline]
    pub(crate) fn poll(
        &mut self,
        cx: &mut Context<'_>,
    ) -> Poll<Result<&mut Permit, Box<Rejection>>> {
        match self.permit.handle.as_mut().map(|handle| (handle.phase, handle)) {
            Some((Phase::Uncollected, handle)) => {
                self.rejection = ready!(handle.collect(cx.waker())).err()
            }
            Some((Phase::Gone, _)) => {
                assert!(self.rejection.is_some(), "future polled after completion")
            }
            Some((Phase::Unanswered, _)) => return Poll::Ready(Ok(&mut self.permit)),
            None if self.nested.is_some() => ready!(self.poll_nested(cx)),
            _ => {}
        }
        // The outcome is taken first, so that a grant cannot expire while its task yields.
        ready!(cooperate(cx));
        Poll::Ready(self.rejection.take().map_or(Ok(&mut self.permit), Err))
    }
}

/// Spends a unit of tokio's cooperative budget, so that a loop of requests that never wait still yields.
///
/// A waker without data belongs to no task. Its caller, such as `now_or_never`, would take a yield to
/// mean that the request has to wait.
#[inline]
pub(super) fn cooperate(cx: &mut Context<'_>) -> Poll<()> {
    if !cx.waker().data().is_null() {
        ready!(coop::poll_proceed(cx)).made_progress();
    }
    Poll::Ready(())
}

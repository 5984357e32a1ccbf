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

const COMPLETED: &str = "future polled after completion";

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
pub(crate) struct Pending(Stage);

enum Stage {
    /// The permit is no use to anybody until `poll` has returned it.
    Entered(Permit),
    Nested(Pin<Box<dyn Future<Output = Outcome> + Send + Sync>>),
    /// It is boxed, which keeps every future small, and `poll` takes it.
    Rejected(Option<Box<Rejection>>),
}

type Outcome = Result<Permit, Box<Rejection>>;

impl Pending {
    #[inline]
    pub(super) fn enter(partition: Arc<ShardRef>, ticket: &Ticket) -> Self {
        let arrive = || {
            partition.arrive(&partition.shard, ticket, Patience::Waits).map(|(request, _)| request)
        };
        match RequestHandle::start_on_shard(&partition, ticket).map_or_else(arrive, Ok) {
            Ok(request) => Self(Stage::Entered(Permit::of(RequestHandle::new(
                partition,
                request,
                Phase::Uncollected,
            )))),
            Err(verdict) => Self::unheld(Some(partition.rejection(verdict, ticket.tenant.clone()))),
        }
    }

    /// A request that the scheduler did not take in: it is rejected, or else exempt.
    #[inline]
    pub(super) fn unheld(rejection: Option<Box<Rejection>>) -> Self {
        Self(if rejection.is_some() {
            Stage::Rejected(rejection)
        } else {
            Stage::Entered(Permit::exempt())
        })
    }

    /// Polls `wait` once, so that it takes its place now.
    pub(super) fn nested(wait: impl Future<Output = Outcome> + Send + Sync + 'static) -> Self {
        let mut pending = Self(Stage::Nested(Box::pin(wait)));
        _ = pending.poll_nested(&mut Context::from_waker(Waker::noop()));
        pending
    }

    pub(super) fn made_for(self, ticket: &Ticket, outer: Option<Arc<Provenance>>) -> Self {
        if let Stage::Entered(permit) = &self.0 {
            permit.remember(ticket, outer);
        }
        self
    }

    #[cold]
    fn poll_nested(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        if let Stage::Nested(wait) = &mut self.0 {
            self.0 = match ready!(wait.as_mut().poll(cx)) {
                Ok(permit) => Stage::Entered(permit),
                Err(rejection) => Stage::Rejected(Some(rejection)),
            };
        }
        Poll::Ready(())
    }

    fn uncollected(&self) -> Option<&RequestHandle> {
        let Stage::Entered(permit) = &self.0 else { return None };
        permit.handle.as_ref().filter(|handle| handle.phase == Phase::Uncollected)
    }

    pub(crate) fn is_waiting(&self) -> bool {
        matches!(self.0, Stage::Nested(_)) || self.uncollected().is_some()
    }

    /// Gives up its place, if it still waits. It is woken, and then gets its rejection.
    #[cfg(feature = "http")]
    pub(crate) fn displace(&self) {
        if let Some(handle) = self.uncollected() {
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
        let mut is_at_work = false;
        match &mut self.0 {
            Stage::Entered(Permit { handle: Some(handle), .. }) => match handle.phase {
                Phase::Uncollected => {
                    if let Err(rejection) = ready!(handle.collect(cx.waker())) {
                        self.0 = Stage::Rejected(Some(rejection));
                    }
                }
                Phase::Gone => panic!("{COMPLETED}"),
                phase => is_at_work = phase == Phase::Unanswered,
            },
            Stage::Nested(_) => ready!(self.poll_nested(cx)),
            Stage::Entered(_) | Stage::Rejected(_) => {}
        }
        // The outcome is taken first, so that a grant cannot expire while its task yields.
        if !is_at_work {
            ready!(cooperate(cx));
        }
        match &mut self.0 {
            Stage::Entered(permit) => Poll::Ready(Ok(permit)),
            Stage::Nested(_) => Poll::Pending,
            Stage::Rejected(rejection) => Poll::Ready(Err(rejection.take().expect(COMPLETED))),
        }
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

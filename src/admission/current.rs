//! The request that the running code works for.
//!
//! A layer lends its permit to the thread while it polls. The ticket is put together only when somebody
//! asks for it, so a request that nobody asks about pays for two stores.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{self, Poll};

use pin_project_lite::pin_project;
use scoped_tls::scoped_thread_local;

use super::permit::Permit;
use super::provenance::Provenance;
use crate::ticket::Ticket;

scoped_thread_local!(static CURRENT: Permit);

/// Makes the permit's request the current one while `work` runs.
#[inline]
pub(crate) fn within<R>(permit: &Permit, work: impl FnOnce() -> R) -> R {
    CURRENT.set(permit, work)
}

#[inline]
pub(super) fn is_set() -> bool {
    CURRENT.is_set()
}

/// The request that a ticket was taken from, or else the current one.
pub(crate) fn provenance(ticket: Option<&Ticket>) -> Option<Arc<Provenance>> {
    let carried = ticket.and_then(Provenance::of_ticket);
    carried.or_else(|| CURRENT.is_set().then(|| CURRENT.with(Permit::provenance))?)
}

impl Ticket {
    /// The ticket of the request that this code runs for, inside a layer or a [`scope`](Self::scope).
    ///
    /// It says who and how urgent: the tenant, subtenant, tier, group, weight, class and
    /// [deadline](Self::deadline). The partition, cost, slots and timeout do not carry over.
    ///
    /// ```
    /// use tower_fair_admission::Ticket;
    ///
    /// async fn handler() {
    ///     let ticket = Ticket::current().expect("the layer is outside");
    ///     // A new task has no current ticket, unless it is given one.
    ///     tokio::spawn(ticket.scope(async { assert!(Ticket::current().is_some()) }));
    /// }
    /// ```
    pub fn current() -> Option<Self> {
        provenance(None).map(Provenance::ticket)
    }

    /// Work without a current ticket is one tenant of its own.
    pub(crate) fn current_or_default() -> Self {
        Self::current().unwrap_or_else(|| Self::new("(no tenant)"))
    }

    /// Makes this the [current](Self::current) ticket while `work` is polled.
    ///
    /// Work that outlives its request keeps the request's deadline. Give such work a new ticket.
    pub fn scope<F: Future>(self, work: F) -> impl Future<Output = F::Output> + use<F> {
        let outer = provenance(Some(&self));
        Scoped { work, permit: Permit::exempt().made_for(&self, outer) }
    }
}

pin_project! {
    struct Scoped<F> {
        #[pin]
        work: F,
        permit: Permit,
    }
}

impl<F: Future> Future for Scoped<F> {
    type Output = F::Output;

    fn poll(self: Pin<&mut Self>, cx: &mut task::Context<'_>) -> Poll<F::Output> {
        let this = self.project();
        within(this.permit, || this.work.poll(cx))
    }
}

//! What nested work knows of the requests that it runs inside.

use std::panic::RefUnwindSafe;
use std::sync::atomic::AtomicUsize;
use std::sync::{Arc, Weak};

use tokio::sync::Semaphore;

use super::directory::ShardRef;
use super::request::RequestHandle;
use crate::adaptive::Ending;
use crate::scheduler::{RequestRef, Step};
use crate::ticket::{Attachment, Ticket};

/// A longer chain starts again, so that work that keeps spawning itself holds no more memory.
const MAX_DEPTH: u8 = 16;

/// One request or scope, and those around it.
pub(crate) struct Provenance {
    ticket: Ticket,
    /// It is `None` for a scope or an exempt request.
    pub(super) request: Option<(Weak<ShardRef>, RequestRef)>,
    /// Nested work holds the one permit while it has borrowed the request's slot.
    pub(super) slot: Arc<Semaphore>,
    /// How many connections the work holds. Only the outermost of a chain counts them.
    connections: AtomicUsize,
    outer: Option<Arc<Provenance>>,
    depth: u8,
}

/// A panic leaves none of it half changed, and tickets must stay safe to use after one.
impl RefUnwindSafe for Provenance {}

impl Provenance {
    pub(super) fn new(
        ticket: &Ticket,
        handle: Option<&RequestHandle>,
        outer: Option<Arc<Self>>,
    ) -> Arc<Self> {
        let is_passed_over = |it: &Self| it.request.is_none() && it.outer.is_some();
        let outer =
            outer.and_then(|it| if is_passed_over(&it) { it.outer.clone() } else { Some(it) });
        let outer = outer.filter(|outer| outer.depth < MAX_DEPTH);
        Arc::new(Self {
            ticket: ticket.identity(),
            request: handle.map(|it| (Arc::downgrade(&it.partition), it.request)),
            slot: Arc::new(Semaphore::new(1)),
            connections: AtomicUsize::new(0),
            depth: outer.as_ref().map_or(0, |outer| outer.depth + 1),
            outer,
        })
    }

    pub(super) fn of_ticket(ticket: &Ticket) -> Option<Arc<Self>> {
        ticket.attachment.get()
    }

    /// The ticket remembers where it came from.
    pub(crate) fn ticket(self: Arc<Self>) -> Ticket {
        Ticket { attachment: Attachment::new(self.clone()), ..self.ticket.clone() }
    }

    fn chain(self: &Arc<Self>) -> impl Iterator<Item = &Arc<Self>> {
        std::iter::successors(Some(self), |it| it.outer.as_ref())
    }

    /// The innermost request of the ticket's tenant in this partition.
    pub(super) fn lender(
        self: &Arc<Self>,
        partition: &ShardRef,
        ticket: &Ticket,
    ) -> Option<Arc<Self>> {
        let is_here = |it: &Self| {
            let own = it.request.as_ref().and_then(|(own, _)| own.upgrade());
            own.is_some_and(|own| Arc::ptr_eq(&own.partition, &partition.partition))
        };
        self.chain().find(|it| it.ticket.tenant == ticket.tenant && is_here(it)).cloned()
    }

    pub(crate) fn connections(self: &Arc<Self>) -> &AtomicUsize {
        &self.chain().last().unwrap_or(self).connections
    }

    /// The work has had to queue where that is fair, so its latency is no evidence for a limiter outside.
    pub(crate) fn excuse_latency(self: &Arc<Self>) {
        for (partition, request) in self.chain().filter_map(|it| it.request.as_ref()) {
            let Some(partition) = partition.upgrade() else { continue };
            if !partition.shard.advance(*request, Step::Running, true) {
                partition.report(*request, |mut request, _| request.end_latency(Ending::Void));
            }
        }
    }
}

//! A slot that has been given to a tenant before it is known whether that has a job.

use std::fmt;
use std::sync::Arc;

use super::Permit;
use super::directory::ShardRef;
use super::request::Phase;
use crate::scheduler::{ClaimRef, ClaimResult};
use crate::ticket::Ticket;

/// The dispatcher that a turn came from.
pub(super) trait TurnOwner: Send + Sync {
    /// A turn was dropped in this partition, so its tenant is ready there again.
    fn abandoned(&self, partition: &Arc<ShardRef>);
}

/// A slot, and the tenant whose job to claim with it. See [`Dispatcher`](super::Dispatcher).
///
/// Dropping it frees the slot and leaves the tenant ready, as is right after a claim that failed.
#[must_use = "dropping a turn frees its slot"]
pub struct Turn {
    partition: Arc<ShardRef>,
    claim: ClaimRef,
    result: ClaimResult,
    ticket: Ticket,
    permit: Permit,
    /// This keeps alive the dispatcher's backlog, which the claim refers to.
    dispatcher: Arc<dyn TurnOwner>,
}

impl Turn {
    pub(super) fn new(
        dispatcher: Arc<dyn TurnOwner>,
        partition: Arc<ShardRef>,
        claim: ClaimRef,
        ticket: Ticket,
        permit: Permit,
    ) -> Self {
        Self { partition, claim, result: ClaimResult::Abandoned, ticket, permit, dispatcher }
    }

    /// The tenant whose turn it is.
    pub fn tenant(&self) -> &str {
        self.ticket.tenant()
    }

    /// The ticket that was marked ready, for its subtenant, class or profile.
    pub fn ticket(&self) -> &Ticket {
        &self.ticket
    }

    /// Says that the claim found a job, and gives the permit to run it under. If the job's cost is known
    /// only now, [settle](crate::Meter::settle) it through the permit's meter.
    pub fn into_permit(mut self) -> Permit {
        self.result = ClaimResult::Job;
        self.permit.take()
    }

    /// Says that the tenant has no job. The slot is freed, and nothing is charged. The tenant is no longer
    /// ready, unless it was marked again after this turn was given.
    pub fn nothing_to_do(mut self) {
        self.result = ClaimResult::Nothing;
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        let request = self.permit.handle.as_mut().map(|handle| {
            handle.phase = Phase::Gone;
            handle.request.id
        });
        self.partition.operate(|state, events| {
            self.claim.end(self.result, request, &mut state.scheduler, events);
        });
        if self.result == ClaimResult::Abandoned {
            self.dispatcher.abandoned(&self.partition);
        }
    }
}

impl fmt::Debug for Turn {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Turn").field("partition", &self.partition.name).finish_non_exhaustive()
    }
}

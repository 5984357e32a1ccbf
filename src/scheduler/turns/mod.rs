//! Turns for work that waits outside the process.
//!
//! A ready tenant has one *standing* request in the queue, which takes no place and never expires, and is
//! otherwise picked and granted as any other. If its turn comes while nobody is asking, it is *parked*
//! outside the queue so that others can have the slot. Parked ones come back a few at a time, in order, so
//! the work for each turn stays bounded.

mod anticipation;
mod ready;

use std::time::Duration;

pub(super) use self::anticipation::ANTICIPATION;
pub(super) use self::ready::Turns;
use self::ready::{BacklogId, Change, Order, ReadyId};
pub(crate) use self::ready::{ClaimRef, ClaimResult};
use super::event::{Events, Held, Kind};
use super::ids::{CallId, RequestId};
use super::queue::Choice;
use super::requests::{Outcome, RequestRef};
use super::store::Cursor;
use super::{BATCH, Scheduler};
use crate::adaptive::Ending;
use crate::ticket::Ticket;

/// A turn that nobody collects within this time is taken back.
const GRACE: Duration = Duration::from_secs(1);

/// The answer to a dispatcher's call.
pub(crate) enum NextTurn {
    /// The owner must `collect` the request, and later end the claim.
    Granted {
        request: RequestRef,
        claim: ClaimRef,
        ticket: Box<Ticket>,
    },
    Pending,
    Closed,
}

/// One dispatcher's ready tenants in one partition.
#[derive(Clone, Copy)]
pub(crate) struct Backlog(BacklogId);

impl Backlog {
    pub(crate) fn open(scheduler: &mut Scheduler) -> Self {
        Self(scheduler.turns.open())
    }

    /// The backlog must have no ready tenant, no call and no claim.
    pub(crate) fn close(self, scheduler: &mut Scheduler) {
        scheduler.turns.close(self.0);
    }

    /// Returns `false` if the backlog has too many tenants.
    pub(crate) fn mark_ready(
        self,
        ticket: Ticket,
        scheduler: &mut Scheduler,
        out: &mut Events,
    ) -> bool {
        let change = scheduler.turns.mark(self.0, ticket);
        let is_marked = change.map(|change| apply(change, scheduler, out)).is_some();
        scheduler.grant_waiting(out);
        is_marked
    }

    /// Ends the readiness of some more tenants and gives their tickets, or `None` after the last.
    pub(crate) fn take_ready(
        self,
        cursor: &mut Cursor,
        scheduler: &mut Scheduler,
        out: &mut Events,
    ) -> Option<Vec<Ticket>> {
        let taken = scheduler.turns.take_step(self.0, cursor, BATCH)?;
        let tickets =
            taken.into_iter().map(|(ticket, change)| (ticket, apply(change, scheduler, out)).0);
        let tickets = tickets.collect();
        scheduler.grant_waiting(out);
        Some(tickets)
    }

    /// The owner must `remove_call` it.
    pub(crate) fn add_call(self, scheduler: &mut Scheduler) -> CallId {
        scheduler.turns.add_call(self.0, scheduler.ledger.clock.now())
    }

    pub(crate) fn next_turn(
        self,
        call: CallId,
        scheduler: &mut Scheduler,
        out: &mut Events,
    ) -> NextTurn {
        if scheduler.closed {
            return NextTurn::Closed;
        }
        if scheduler.turns.granted(call).is_none() {
            scheduler.turns.set_asking(call, true);
            scheduler.grant_waiting(out);
        }
        let Some((id, claim, ticket)) = scheduler.turns.collect(call) else {
            return NextTurn::Pending;
        };
        let requests = &mut scheduler.ledger.requests;
        requests.set_waiting(id, false, false);
        NextTurn::Granted { request: requests.reference(id), claim, ticket: Box::new(ticket) }
    }

    pub(crate) fn remove_call(self, call: CallId, scheduler: &mut Scheduler, out: &mut Events) {
        if let Some(id) = scheduler.turns.granted(call) {
            park(id, scheduler, out);
        }
        scheduler.turns.remove_call(call);
        scheduler.grant_waiting(out);
    }
}

impl ClaimRef {
    /// A turn has been used or given up. `request` is its request, unless that goes on as a job.
    pub(crate) fn end(
        self,
        result: ClaimResult,
        request: Option<RequestId>,
        scheduler: &mut Scheduler,
        out: &mut Events,
    ) {
        apply(scheduler.turns.end_claim(self, result), scheduler, out);
        if let Some(id) = request {
            scheduler.running(id).end_latency(Ending::Void);
            scheduler.running(id).conclude(Outcome::Refunded, out);
            if scheduler.ledger.requests[id].has_slot() {
                out.push(Kind::Released { settled: None }, scheduler.ledger.labels_of(id));
                let Scheduler { granter, ledger, .. } = scheduler;
                granter.rates.return_request_to_partition(&ledger.requests[id], ledger.clock.now());
                // A claim that keeps failing must cost slot time, or its tenant would always be next.
                scheduler.vacate(id, (result == ClaimResult::Abandoned).then_some(0), out);
            }
            scheduler.ledger.remove(id);
        }
        scheduler.grant_waiting(out);
    }
}

/// The dispatchers' part in one round of grants.
pub(super) struct Round {
    parks: u64,
}

impl Round {
    /// Two parked tenants come back for each turn that is given, so that they dwindle.
    pub(super) fn begin(scheduler: &mut Scheduler, out: &mut Events) -> Self {
        _ = unpark(Order::ByClass, scheduler, out) && unpark(Order::InTurn, scheduler, out);
        Self { parks: scheduler.turns.parks() }
    }

    /// Brings a parked tenant back for a slot that nobody in the queue wants. Returns whether there was one.
    pub(super) fn refill(&self, scheduler: &mut Scheduler, out: &mut Events) -> bool {
        // A tenant that this round has parked must not come straight back.
        let may_unpark =
            !scheduler.granter.slots.is_full() && scheduler.turns.parks() == self.parks;
        may_unpark && unpark(Order::ByClass, scheduler, out)
    }
}

/// Deals with a standing request whose turn has come but cannot be used. Returns whether the round
/// should go on, or `None` if the request may be granted.
pub(super) fn pass_over(
    choice: Choice,
    needs_victim: bool,
    scheduler: &mut Scheduler,
    out: &mut Events,
) -> Option<bool> {
    let (id, Scheduler { ledger, granter, turns, .. }) = (choice.offer.request, &mut *scheduler);
    let tenant = Some(&ledger.requests[id]).filter(|request| request.is_standing)?.tenant;
    let is_in_the_way = || {
        granter.wide.is_keeping_slots()
            || ledger.queue.has_uncapped_places()
            || turns.is_any_asked_for()
    };
    if turns.is_unwanted(id) && (!is_in_the_way() || turns.anticipate(id, ledger.clock.now())) {
        return Some(false);
    }
    if turns.is_unwanted(id) || (ledger.tenants[tenant].config.blocked && !ledger.limits().observe)
    {
        park(id, scheduler, out);
        return Some(true);
    }
    // A turn may find no job, so work is thrown away for only one at a time.
    (needs_victim && turns.has_claims(id)).then_some(false)
}

/// Gives the slot that a request has just been granted to the oldest call, if it is a standing one.
pub(super) fn hand_over(id: RequestId, scheduler: &mut Scheduler, out: &mut Events) {
    if let Some((call, offer)) = scheduler.turns.grant(id, scheduler.ledger.clock.now()) {
        scheduler.ledger.requests.set_deadline(id, scheduler.now().plus(GRACE));
        out.wake_call(call);
        apply(Change { withdraw: None, offer }, scheduler, out);
    }
}

/// Takes a standing request out of the queue, or takes back its slot.
pub(super) fn park(id: RequestId, scheduler: &mut Scheduler, out: &mut Events) {
    if scheduler.withdraw(id, out) == Some(Held::Slot) {
        out.push(Kind::Cancelled { from: Held::Slot }, scheduler.ledger.labels_of(id));
    }
    scheduler.ledger.remove(id);
    if let Some(call) = scheduler.turns.park(id) {
        out.wake_call(call);
    }
}

/// Returns whether there was a parked tenant that somebody is asking for.
fn unpark(order: Order, scheduler: &mut Scheduler, out: &mut Events) -> bool {
    let ready = scheduler.turns.is_in_use().then(|| scheduler.turns.unpark(order)).flatten();
    ready.map(|ready| offer(ready, scheduler, out)).is_some()
}

fn apply(Change { withdraw, offer: ready }: Change, scheduler: &mut Scheduler, out: &mut Events) {
    if let Some(id) = withdraw {
        scheduler.withdraw(id, out);
        scheduler.ledger.remove(id);
    }
    if let Some(ready) = ready {
        offer(ready, scheduler, out);
    }
}

/// Puts a ready tenant's standing request in the queue.
fn offer(ready: ReadyId, scheduler: &mut Scheduler, out: &mut Events) {
    if !scheduler.closed {
        let ticket = scheduler.turns.ticket(ready);
        let mut arrival = scheduler.identify(&ticket, out);
        scheduler.granter.learned.assign(&mut arrival, true, &scheduler.ledger);
        let id = scheduler.enqueue(&arrival, true, out).id;
        scheduler.turns.offered(ready, id);
    }
}

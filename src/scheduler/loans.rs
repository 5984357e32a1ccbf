//! What the scheduler has lent to [shards](super::shard), and how it takes that back.
//!
//! The rest of the scheduler does not count lent slots. It decides beside them only where they cannot
//! change the decision, and otherwise everything is recalled first: the shards' requests then become
//! the scheduler's own. So the ceiling holds, and no request waits while a credit is idle.

use std::time::Duration;

use super::clock::Time;
use super::event::Events;
use super::granter::Granter;
use super::ids::RequestId;
use super::ledger::{Arrival, Ledger};
use super::requests::{Request, RequestRef};
use super::routes::{Routes, route_key};
use super::shard::{Lent, RouteCount, SHARDS, Shard, Step};
use super::{BATCH, Scheduler};
use crate::policy::Charge;
use crate::ticket::Ticket;

/// A shard that has run dry gets as many credits as it has, and at least this many, but never more than
/// half of the free slots.
const FIRST_CREDITS: usize = 4;
/// This bounds a shard's memory. Further requests of its threads take the scheduler's path.
const MAX_CREDITS: usize = 1024;
/// An account gets at most one in this many of the free slots of its tenant's cap. A tenant that is near
/// its cap thereby has no credits out, and causes no recall when it gets there.
const CAP_PARTS: u32 = 8;
/// The accounts of all shards together. Further tenants take the scheduler's path until the next recall.
const MAX_ACCOUNTS: usize = 4096;
/// Each shard sends a request of each route to the scheduler this often, to be timed.
const SAMPLE_INTERVAL: Duration = Duration::from_millis(1);

/// Invariant: `slots` and `accounts` are sums over the shards in the set `borrowers`.
#[derive(Default)]
pub(super) struct Loans {
    borrowers: u32,
    slots: usize,
    accounts: usize,
    /// Nothing is lent while somebody is waiting for a recall to end.
    recallers: usize,
    /// Whether some account's tenant has been paused, or may be due to be forgotten.
    pub(super) is_stale: bool,
}

impl Loans {
    pub(super) fn are_out(&self) -> bool {
        self.borrowers != 0
    }

    /// The slots that any request may take, whatever the shards are running.
    fn free(&self, granter: &Granter) -> usize {
        let slots = &granter.slots;
        slots
            .ceiling()
            .saturating_sub(slots.in_flight() + self.slots)
            .saturating_sub(slots.kept_free())
    }

    pub(super) fn leave_room_for(&self, slots: u16, granter: &Granter) -> bool {
        !self.are_out() || self.free(granter) >= slots.into()
    }

    /// Whether the decision on a new request is the same whatever the shards are running.
    pub(super) fn cannot_affect(
        &self,
        arrival: &Arrival,
        ledger: &Ledger,
        granter: &Granter,
    ) -> bool {
        let slots = arrival.ticket.slots;
        let borrower = arrival.tenant.map(|id| &ledger.tenants[id]).filter(|it| it.accounts > 0);
        let is_under_cap = borrower.is_none_or(|it| {
            !arrival.is_changed
                && it.in_flight + it.lent + u32::from(slots) <= it.config.max_in_flight
        });
        let is_unpaced = arrival.route.is_none_or(|route| {
            ledger.routes[route].on_shards == 0
                || granter.learned.room_before_pacing(route, &ledger.routes) > 0
        });
        self.leave_room_for(slots, granter) && is_under_cap && is_unpaced
    }
}

/// The scheduler, as its shards' owner sees it.
pub(crate) struct Lender<'a>(pub(super) &'a mut Scheduler);

impl Lender<'_> {
    /// The numbers of the shards that have loans.
    pub(crate) fn borrowers(&self) -> impl Iterator<Item = usize> + use<> {
        let set = self.0.loans.borrowers;
        (0..SHARDS).filter(move |number| set >> number & 1 == 1)
    }

    pub(crate) fn has_loans(&self) -> bool {
        self.0.loans.are_out()
    }

    /// Whether every request that has a slot and is within its cap may start, and then needs no watching.
    fn is_calm(&self) -> bool {
        let Scheduler { ledger, granter, turns, timing, closed, .. } = &*self.0;
        let needs_watching = ledger.limits().preemption.is_some()
            || ledger.limits().has_idle_timeout()
            || timing.has_controllers();
        !(ledger.queue.is_contended()
            || *closed
            || needs_watching
            || turns.is_in_use()
            || granter.learned.is_limiting()
            || granter.rates.limit_all(ledger.clock.now()))
    }

    /// Whether an operation has left a state in which there may be no loans, and nobody is recalling them.
    pub(crate) fn must_recall(&self) -> bool {
        let loans = &self.0.loans;
        loans.are_out() && loans.recallers == 0 && (loans.is_stale || !self.is_calm())
    }

    /// Whether a tick at this time needs each borrower to have been `count`ed.
    pub(crate) fn needs_counts(&self, now: Time) -> bool {
        self.has_loans() && self.0.granter.learned.next_step() <= now
    }

    pub(crate) fn count(&mut self, shard: &mut Shard) {
        let Scheduler { ledger, granter, .. } = &mut *self.0;
        let starts = shard.routes.iter_mut().map(|count| report(count, &mut ledger.routes)).sum();
        granter.rates.count_starts(starts, ledger.clock.now());
    }

    /// Whether it is worth calling `lend` for a request that has just arrived. A tenant's first request
    /// is not, since many tenants send only one.
    pub(crate) fn may_lend(&self, id: RequestId, ticket: &Ticket) -> bool {
        let Scheduler { ledger, granter, loans, .. } = &*self.0;
        let request = &ledger.requests[id];
        request.has_slot() && loans.recallers == 0 && self.is_calm() && {
            let tenant = &ledger.tenants[request.tenant];
            tenant.usage.has_admissions()
                && tenant.queued == 0
                && !tenant.config.blocked
                && ledger.config.matches(&tenant.config, ticket)
                && !granter.rates.limit(request.tenant)
        }
    }

    /// Gives the shard what it needs to run further requests like this one.
    pub(crate) fn lend(&mut self, shard: &mut Shard, id: RequestId, ticket: &Ticket) {
        let Scheduler { ledger, granter, loans, .. } = &mut *self.0;
        let Request { tenant, route, .. } = ledger.requests[id];
        if !shard.has_credit() {
            let wanted = shard.slots.max(FIRST_CREDITS).min(MAX_CREDITS - shard.slots);
            let credits = wanted.min(loans.free(granter) / 2);
            shard.add_credits(credits);
            loans.slots += credits;
        }
        if !shard.has_credit() {
            return;
        }
        if !std::mem::replace(&mut shard.is_open, true) {
            (shard.has_routes, shard.charge) = (route.is_some(), ledger.config.charge());
            shard.hasher = ledger.routes.hasher().clone();
            loans.borrowers |= 1 << shard.number;
        }

        let (cap, held) = (ledger.tenants[tenant].config.max_in_flight, &ledger.tenants[tenant]);
        let spare = cap.saturating_sub(held.in_flight + held.lent) / CAP_PARTS;
        let account = shard.find_account(ticket).or_else(|| {
            (spare > 0 && loans.accounts < MAX_ACCOUNTS).then(|| {
                loans.accounts += 1;
                ledger.tenants.open_account(tenant);
                shard.add_account(ticket, tenant, ledger.labels_of(id), cap < u32::MAX)
            })
        });
        if let Some(account) =
            account.map(|it| &mut shard.accounts[it]).filter(|it| it.credits == 0)
        {
            account.credits = account.slots.max(1).min(spare);
            account.slots += account.credits;
            *ledger.tenants.lent_mut(tenant) += account.credits;
        }

        let key = route_key(ticket, &shard.hasher);
        if let Some(route) = route.filter(|&route| ledger.routes[route].is_established_as(key)) {
            let index = shard.find_route(key).unwrap_or_else(|| {
                ledger.routes.retain(Some(route));
                shard.add_route(key, route)
            });
            let count = &mut shard.routes[usize::from(index)];
            granter.rates.count_starts(report(count, &mut ledger.routes), ledger.clock.now());
            // A route needs no credit. The shards may overshoot its pacing threshold by a request each.
            let room = granter.learned.room_before_pacing(route, &ledger.routes);
            count.most = count.running.saturating_add(room.div_ceil(loans.borrowers.count_ones()));
            count.next_sample = ledger.clock.now().plus(SAMPLE_INTERVAL);
        }
    }

    /// Makes a request the scheduler's, with its credits, if it is still the shard's.
    pub(crate) fn take_over(&mut self, shard: &mut Shard, request: RequestRef) {
        let Some(lent) = shard.get(request).cloned() else { return };
        let Lent { step, started, is_answered, .. } = lent;
        let (ticket, scheduler) = (shard.ticket(&lent), &mut *self.0);
        shard.give_up(request);
        scheduler.loans.slots -= 1;
        let account = &mut shard.accounts[usize::from(lent.account)];
        if account.slots > 0 {
            account.slots -= 1;
            *scheduler.ledger.tenants.lent_mut(account.id) -= 1;
        } else {
            account.credits += 1;
        }
        let route = lent.route.map(|index| &mut shard.routes[usize::from(index)]).map(|count| {
            // The route hears of this start again below, and the pacer does not.
            let own = count.starts.min(1);
            count.starts -= own;
            let starts = own + report(count, &mut scheduler.ledger.routes);
            scheduler.granter.rates.count_starts(starts, started);
            count.id
        });

        // The shard has reported the request's events already.
        let reported = &mut Events::default();
        scheduler.ledger.advance(shard.clock.now());
        let arrival = Arrival { route, ..scheduler.ledger.identify_tenant(&ticket, reported) };
        let id = scheduler.place(&arrival, reported).id;
        let Scheduler { ledger, granter, timing, .. } = scheduler;
        ledger.requests.alias(request, id);
        if step == Step::Granted {
            let deadline = started.plus(ledger.timeout(&arrival));
            ledger.requests.set_deadline(id, deadline);
            return ledger.requests.allow_for_collection(id, ledger.clock.now());
        }
        ledger.collect(id);
        if shard.charge == Charge::SlotTime {
            let seconds = ledger.clock.now().seconds_since(started);
            ledger.tenants.usage_mut(account.id).add_slot_time(ticket.cost, seconds);
        }
        if step == Step::Responding {
            ledger.requests.begin_response(id);
        }
        if !is_answered {
            timing.resume(id, started, ledger, granter);
        }
    }

    /// Stops lending until `end_recall`.
    pub(crate) fn begin_recall(&mut self) {
        self.0.loans.recallers += 1;
    }

    pub(crate) fn end_recall(&mut self) {
        self.0.loans.recallers -= 1;
    }

    /// Takes a batch of loans back from the first borrower. After the last, waiting requests get the slots.
    pub(crate) fn recall(&mut self, shard: &mut Shard, now: Time, out: &mut Events) {
        shard.close();
        self.0.ledger.advance(now);
        for request in shard.batch(BATCH) {
            self.take_over(shard, request);
        }
        if shard.running() > 0 {
            return;
        }
        self.count(shard);
        let Scheduler { ledger, loans, .. } = &mut *self.0;
        for account in shard.accounts.drain(shard.accounts.len().saturating_sub(BATCH)..) {
            *ledger.tenants.lent_mut(account.id) -= account.slots;
            ledger.tenants.close_account(account.id, account.usage);
            loans.accounts -= 1;
        }
        if !shard.accounts.is_empty() {
            return;
        }
        for count in shard.routes.drain(..) {
            ledger.routes.release(Some(count.id));
        }
        ledger.clock.note_arrival(shard.clock.now());
        loans.slots -= shard.slots;
        shard.clear();
        loans.borrowers &= !(1 << shard.number);
        if !loans.are_out() {
            loans.is_stale = false;
            self.0.grant_waiting(out);
        }
    }
}

/// Brings the scheduler's figures for a route up to date with a shard's. Returns the new starts.
fn report(count: &mut RouteCount, routes: &mut Routes) -> u32 {
    let (starts, route) = (std::mem::take(&mut count.starts), &mut routes[count.id]);
    route.on_shards =
        route.on_shards + count.running - std::mem::replace(&mut count.reported, count.running);
    route.count_starts(starts);
    starts
}

//! Every queueing and fairness decision for one partition.
//!
//! The scheduler reads no clock, takes no lock and wakes nobody. Time comes in through
//! [`tick`](Scheduler::tick), which starts each operation, and decisions go out as [`Events`].
//!
//! This file is the sequence. The [`Ledger`] records where each request is, its queue says who is next,
//! and the [`Granter`] says whether a request may start. Each event updates those, and then one loop
//! grants slots until nothing more can start.

mod borrowing;
mod chores;
mod clock;
mod config;
mod episodes;
mod event;
mod granter;
mod ids;
mod ledger;
mod loans;
#[cfg(test)]
mod model;
mod order;
mod patience;
mod peers;
mod queue;
mod refusals;
mod report;
mod requests;
mod routes;
mod running;
mod shard;
mod stats;
mod store;
mod tenants;
mod timing;
mod turns;

use std::sync::Arc;

pub(crate) use self::borrowing::Borrowing;
pub(crate) use self::chores::Chore;
pub(crate) use self::clock::{Time, Wait};
pub(crate) use self::config::Throttle;
#[cfg(any(test, feature = "fleet-no-provider"))]
#[cfg_attr(not(feature = "fleet-no-provider"), allow(unused_imports))]
pub(crate) use self::config::{CapShares, WeightFactors};
use self::episodes::Episodes;
pub(crate) use self::episodes::{EpisodeReport, RouteReport};
pub(crate) use self::event::{Event, Events, Held, Kind, Labels, Notice};
#[cfg(feature = "http")]
pub(crate) use self::granter::Quota;
pub(crate) use self::granter::SpareSlots;
use self::granter::{Blocker, Candidate, Granter, Ruling};
#[cfg(feature = "fleet-no-provider")]
pub(crate) use self::granter::{Expiring, Peers};
#[cfg(feature = "fleet-no-provider")]
pub(crate) use self::granter::{Owned, RateUse, Record};
use self::ids::TenantId;
pub(crate) use self::ids::{CallId, Pick, RequestId};
use self::ledger::{Arrival, Ledger};
use self::loans::{Lender, Loans};
use self::order::Next;
pub(crate) use self::peers::{Allocation, Handover, RateNews, RateSurvey};
use self::queue::Choice;
use self::refusals::Refusals;
pub(crate) use self::report::{GroupReport, Occupancy, Readings, TenantReport};
use self::requests::Stage;
pub(crate) use self::requests::{Dismissal, Holder, Outcome, RequestRef};
pub(crate) use self::routes::RouteName;
pub(crate) use self::running::{Running, Upstream};
pub(crate) use self::shard::{SHARDS, Shard, Step};
#[cfg(feature = "fleet-no-provider")]
pub(crate) use self::stats::Consumption;
pub(crate) use self::stats::Setbacks;
pub(crate) use self::store::{Cursor, SideTable};
use self::timing::Timing;
pub(crate) use self::timing::{Samples, Timings};
use self::turns::{ANTICIPATION, Round, Turns};
pub(crate) use self::turns::{Backlog, ClaimRef, ClaimResult, NextTurn};
use crate::name::Name;
use crate::policy::{Limits, Rules};
use crate::rejection::{Reason, Verdict};
use crate::ticket::Ticket;

/// The most requests or tenants that one step works on, which keeps each hold of the lock short.
const BATCH: usize = 256;

/// A request that has begun to run.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Admitted {
    pub(crate) preemptible: bool,
    pub(crate) waited: Wait,
    pub(crate) event: Event,
}

/// Whether a new request's owner can wait for it.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Patience {
    Waits,
    NowOrNever,
}

/// Invariant between operations: no request waits that could run, unless `is_mid_round`, loans must be
/// recalled, or a dispatcher is anticipated.
pub(crate) struct Scheduler {
    ledger: Ledger,
    granter: Granter,
    turns: Turns,
    timing: Timing,
    refusals: Refusals,
    episodes: Episodes,
    loans: Loans,
    closed: bool,
    /// Whether the last round of grants stopped at the end of a batch. The next tick goes on with it.
    is_mid_round: bool,
}

impl Scheduler {
    /// `seed` keys the hashing of names, so it must be secret.
    pub(crate) fn new(rules: Arc<Rules>, limits: Limits, seed: u64) -> Self {
        Self {
            granter: Granter::new(&limits, seed),
            turns: Turns::default(),
            timing: Timing::default(),
            refusals: Refusals::new(seed),
            episodes: Episodes::default(),
            ledger: Ledger::new(rules, limits, seed),
            loans: Loans::default(),
            closed: false,
            is_mid_round: false,
        }
    }

    pub(crate) fn now(&self) -> Time {
        self.ledger.clock.now()
    }

    pub(crate) fn limits(&self) -> &Limits {
        self.ledger.config.limits()
    }

    // Time.

    /// Moves the clock on, and does one batch of the work that is due.
    pub(crate) fn tick(&mut self, now: Time, out: &mut Events) {
        self.ledger.advance(now);
        if self.granter.learned.next_step() <= self.now() {
            self.step_limiter(out);
        }
        if self.has_due_work() {
            self.do_due_work(out);
        }
    }

    /// The scheduler needs no tick before this.
    pub(crate) fn next_deadline(&self) -> Time {
        if self.is_mid_round {
            return Time::ZERO;
        }
        let wake = self.granter.next_wake().min(self.turns.anticipation.next_wake());
        self.ledger.next_deadline().min(wake)
    }

    pub(crate) fn has_due_work(&self) -> bool {
        self.next_deadline() <= self.now()
    }

    fn step_limiter(&mut self, out: &mut Events) {
        let was_limiting = self.granter.learned.is_limiting();
        self.granter.learned.step(&mut self.ledger, out);
        self.episodes.follow(self.granter.learned.limiter(), &self.ledger, out);
        if was_limiting {
            self.grant_waiting(out);
        }
    }

    fn do_due_work(&mut self, out: &mut Events) {
        let now = self.now();
        for _ in 0..BATCH {
            let Some(tenant) = self.ledger.config.expired_override(now) else { break };
            self.ledger.config.set_override(&tenant, None);
            self.refresh_tenant(&tenant, out);
        }
        if self.ledger.tenants.next_sweep() <= now && !self.forget_step() {
            self.ledger.tenants.schedule_sweep(now);
            self.loans.is_stale = self.loans.are_out();
        }
        if self.granter.rates.next_wake() <= now {
            for _ in 0..BATCH {
                let Some(tenant) = self.granter.rates.due(now) else { break };
                self.review(tenant, None);
            }
            // This comes before any expiry, since tokens may arrive just at a request's deadline.
            self.grant_waiting(out);
        }
        self.expire(out);
    }

    /// Dismisses the requests that are past their deadline, and hands on their slots.
    fn expire(&mut self, out: &mut Events) {
        for _ in 0..BATCH {
            let Some(id) = self.ledger.requests.due(self.ledger.clock.now()) else { break };
            let request = &self.ledger.requests[id];
            match request.stage {
                // A new policy has turned the timeout off, and has yet to reach this request.
                Stage::Running(_) if !self.limits().has_idle_timeout() => {
                    self.ledger.requests.clear_deadline(id)
                }
                Stage::Running(_) => self.revoke(id, Reason::Idle, Outcome::Unsettled, out),
                Stage::Waiting if self.granter.learned.end_pacing(request.lane) => {
                    self.grant_waiting(out)
                }
                Stage::Waiting if self.ledger.tenants[request.tenant].is_over_rate => {
                    self.reject(id, Reason::RateLimited, out)
                }
                Stage::Waiting if request.has_short_wait => self.reject_early(id, out),
                _ => self.reject(id, Reason::TimedOut, out),
            }
        }
        self.grant_waiting(out);
    }

    // Arrival.

    /// Takes a request in. Its owner must then `collect` it, `take_rejection` or `cancel` it.
    /// It does nothing, and returns `None`, if the loans must be recalled first.
    pub(crate) fn arrive(
        &mut self,
        ticket: &Ticket,
        patience: Patience,
        out: &mut Events,
    ) -> Option<Result<RequestRef, Verdict>> {
        let mut arrival = self.ledger.identify(ticket, out);
        if self.loans.are_out() && !self.loans.cannot_affect(&arrival, &self.ledger, &self.granter)
        {
            return None;
        }
        self.register(&mut arrival, out);
        Some(self.decide(&mut arrival, patience == Patience::Waits, out))
    }

    fn decide(
        &mut self,
        arrival: &mut Arrival,
        may_wait: bool,
        out: &mut Events,
    ) -> Result<RequestRef, Verdict> {
        if self.closed {
            return Err(self.refuse_arrival(arrival, Reason::Closed, out));
        }
        let is_shut_out = arrival.config.blocked && !self.limits().observe;
        if let Some(id) = arrival.tenant.filter(|_| arrival.is_changed && !is_shut_out) {
            // A new tier may raise the cap on requests that are waiting, and those go first.
            self.configure_tenant(
                id,
                arrival.config.with_weight_of(&self.ledger.tenants[id].config),
            );
            self.grant_waiting(out);
        }
        self.granter.learned.assign(arrival, may_wait, &self.ledger);
        let candidate = self.ledger.applicant(arrival, may_wait);
        let mut ruling = self.granter.check(&candidate, self.now());
        if ruling == Ruling::Wait(Blocker::Limit { has_room: false }) {
            self.granter.learned.note_arrival(&candidate);
            self.episodes.count_delay(self.granter.learned.is_steered(arrival.lane));
        }
        self.refusals.note(&ruling, arrival, &self.ledger, out);
        if self.limits().observe {
            ruling = self.refusals.observe(ruling, arrival, &self.ledger, out);
        } else if self.is_mid_round && matches!(ruling, Ruling::Run | Ruling::Wait(Blocker::Order))
            || ruling == Ruling::Run && may_wait && self.competes_with_turns(arrival)
        {
            ruling = Ruling::Wait(Blocker::Slots);
        }
        match ruling {
            Ruling::Run => Ok(self.start(arrival, out)),
            Ruling::Wait(Blocker::Order) => self.contend(arrival, may_wait, out),
            Ruling::Wait(Blocker::Limit { has_room: true }) if !may_wait => {
                self.contend(arrival, may_wait, out)
            }
            Ruling::Wait(_) if may_wait => self.wait(arrival, out),
            Ruling::Wait(_) => Err(self.refuse_arrival(arrival, Reason::QueueFull, out)),
            Ruling::Reject(refusal) => {
                Err(refusal.advise(self.refuse_arrival(arrival, refusal.reason(), out)))
            }
        }
    }

    /// Whether a free slot may be due to a dispatcher that is about to ask, and the request can wait for that.
    fn competes_with_turns(&self, arrival: &Arrival) -> bool {
        self.turns.is_any_expected(self.now())
            && self.ledger.lack_of_place(arrival).is_none()
            && self.ledger.timeout(arrival) > ANTICIPATION
    }

    /// Rejects a request as displaced, if it is still waiting.
    #[cfg(feature = "http")]
    pub(crate) fn displace(&mut self, id: RequestId, out: &mut Events) {
        if matches!(self.ledger.requests[id].stage, Stage::Waiting) {
            self.reject(id, Reason::Displaced, out);
            self.grant_waiting(out);
        }
    }

    /// Grants a request a slot whatever the ceiling. Its owner must `collect` it.
    pub(crate) fn adopt(&mut self, ticket: &Ticket, out: &mut Events) -> RequestRef {
        let arrival = self.identify(ticket, out);
        let request = self.start(&arrival, out);
        self.ledger.shield(request.id);
        // Its tier may have raised the tenant's cap.
        self.grant_waiting(out);
        request
    }

    /// Counts a request that the caller will not let in, and gives its verdict.
    pub(crate) fn refuse(&mut self, ticket: &Ticket, reason: Reason, out: &mut Events) -> Verdict {
        let arrival = self.identify(ticket, out);
        self.refuse_arrival(&arrival, reason, out)
    }

    fn identify<'a>(&mut self, ticket: &'a Ticket, out: &mut Events) -> Arrival<'a> {
        let mut arrival = self.ledger.identify(ticket, out);
        self.register(&mut arrival, out);
        arrival
    }

    /// Counts an unknown tier, and brings back a forgotten tenant whose rates are not.
    fn register(&mut self, arrival: &mut Arrival, out: &mut Events) {
        if arrival.has_unknown_tier {
            out.push(Kind::UnknownTier, Labels::unnamed(arrival.ticket.class));
        }
        if arrival.tenant.is_none() && self.granter.rates.remembers(&arrival.ticket.tenant) {
            (arrival.tenant, arrival.is_changed) = (Some(self.accept(arrival)), false);
        }
    }

    /// Remembers the tenant, with the settings of this ticket.
    fn accept(&mut self, arrival: &Arrival) -> TenantId {
        if let Some(id) = arrival.tenant.filter(|_| !arrival.is_changed) {
            return id;
        }
        // A round of grants since the arrival was identified may have brought its tenant back.
        let known = arrival.tenant.or_else(|| self.ledger.tenants.get(&arrival.ticket.tenant));
        let id = known.unwrap_or_else(|| self.ledger.add_tenant(arrival));
        self.configure_tenant(id, arrival.config);
        id
    }

    /// Grants a slot to a request that need not wait.
    fn start(&mut self, arrival: &Arrival, out: &mut Events) -> RequestRef {
        let request = self.place(arrival, out);
        if self.granter.wide.is_keeping_slots() {
            // The tenant may now be capped, so that slots are kept for nothing.
            self.grant_waiting(out);
        }
        request
    }

    fn place(&mut self, arrival: &Arrival, out: &mut Events) -> RequestRef {
        let tenant = self.accept(arrival);
        let candidate = self.ledger.applicant(&Arrival { tenant: Some(tenant), ..*arrival }, false);
        let grant = self.granter.commit(&candidate, self.now());
        let request = self.ledger.start(arrival, tenant, grant, out);
        self.review(tenant, None);
        request
    }

    /// Lets a request compete for a free slot with those that wait. It needs no place beforehand,
    /// because if it loses, another request has run and left one.
    fn contend(
        &mut self,
        arrival: &Arrival,
        may_wait: bool,
        out: &mut Events,
    ) -> Result<RequestRef, Verdict> {
        let request = self.enqueue(arrival, false, out);
        self.grant_waiting(out);
        let loser = &self.ledger.requests[request.id];
        if matches!(loser.stage, Stage::Waiting) {
            if !may_wait {
                self.reject(request.id, Reason::QueueFull, out);
                self.grant_waiting(out);
            } else if self.ledger.tenants[loser.tenant].places() > arrival.config.max_queued {
                self.reject(request.id, Reason::TenantQueueFull, out);
            } else {
                self.expire(out);
            }
        }
        let dismissal = if may_wait { None } else { self.take_rejection(request.id) };
        dismissal.map_or(Ok(request), |dismissal| Err(dismissal.verdict))
    }

    fn wait(&mut self, arrival: &Arrival, out: &mut Events) -> Result<RequestRef, Verdict> {
        let victim = self.ledger.find_place(arrival);
        let victim = victim.map_err(|reason| self.refuse_arrival(arrival, reason, out))?;
        // A request that will not wait needs no place, though it may still preempt.
        let will_wait = !self.ledger.timeout(arrival).is_zero();
        if let Some(victim) = victim.filter(|_| will_wait) {
            self.reject(victim, Reason::Displaced, out);
        }
        let request = self.enqueue(arrival, false, out);
        self.grant_waiting(out);
        if !will_wait && matches!(self.ledger.requests[request.id].stage, Stage::Waiting) {
            self.reject(request.id, Reason::TimedOut, out);
            self.grant_waiting(out);
        }
        Ok(request)
    }

    /// A standing request stands for a dispatcher's ready tenant. It takes no place, and never expires.
    fn enqueue(&mut self, arrival: &Arrival, is_standing: bool, out: &mut Events) -> RequestRef {
        let tenant = self.accept(arrival);
        let longest_wait = self.timing.longest_wait(arrival, &self.ledger);
        let request = self.ledger.admit_to_wait(arrival, tenant, longest_wait, is_standing, out);
        // A later request may go first and cost less. The round that follows finds out.
        let is_first = self.ledger.tenants[tenant].queued == 1;
        self.review(tenant, Some(if is_first { arrival.ticket.cost } else { 1 }));
        self.ledger.enqueue(request.id, arrival);
        request
    }

    fn refuse_arrival(&mut self, arrival: &Arrival, reason: Reason, out: &mut Events) -> Verdict {
        self.episodes.count_rejection(reason, arrival.lane);
        self.refusals.refuse(arrival, reason, &self.ledger, &self.granter, out)
    }

    // The one loop.

    /// Fills free slots. Everything that can let a waiting request run ends with this.
    fn grant_waiting(&mut self, out: &mut Events) {
        self.granter.begin_round();
        self.is_mid_round = self.may_grant() && {
            let round = Round::begin(self, out);
            (0..BATCH).all(|_| {
                self.grant_next(out).unwrap_or_else(|| round.refill(self, out)) && self.may_grant()
            })
        };
        self.turns.anticipation.end_round();
        if !self.ledger.queue.is_contended() && !self.granter.slots.is_full() {
            // Everyone has had all that they may, so nobody owes anything.
            self.ledger.queue.forgive_debts();
        }
    }

    fn may_grant(&self) -> bool {
        let is_stuck = self.granter.slots.is_full()
            && self.limits().preemption.is_none()
            && !self.limits().observe;
        !self.closed
            && (self.turns.is_in_use()
                || self.ledger.queue.len() > 0
                    && (!is_stuck || self.granter.wide.is_keeping_slots()))
    }

    /// Deals with the request whose turn it is. Returns whether to go on, or `None` if it is nobody's turn.
    fn grant_next(&mut self, out: &mut Events) -> Option<bool> {
        let Next { choice, mut victim } =
            order::next(&mut self.ledger, &mut self.granter, |id| self.turns.is_unwanted(id))?;
        if !self.loans.leave_room_for(choice.offer.slots, &self.granter) {
            return Some(false);
        }
        let is_turn = self.turns.is_in_use();
        if let Some(goes_on) =
            is_turn.then(|| turns::pass_over(choice, victim.is_some(), self, out)).flatten()
        {
            return Some(goes_on);
        }
        if self.timing.is_given_up_soon(choice.offer.request, &self.ledger)
            && !self.granter.learned.is_pacing(self.ledger.requests[choice.offer.request].lane)
        {
            self.reject_early(choice.offer.request, out);
            return Some(true);
        }
        let (candidate, now) = (self.ledger.contender(choice), self.now());
        let mut ruling = self.granter.check(&candidate, now);
        if ruling == Ruling::Run && victim.is_some() && candidate.slots == 1 {
            // Only headroom is free, and that is not for this request.
            ruling = Ruling::Wait(Blocker::Slots);
        }
        if let Ruling::Wait(blocker) = ruling {
            victim = order::victim(blocker, victim, &candidate, &mut self.ledger, &self.granter);
        }
        let has_preempted =
            ruling != Ruling::Run && victim.map(|id| self.preempt(id, out)).is_some();
        let candidate = if has_preempted { self.ledger.contender(choice) } else { candidate };
        if has_preempted {
            ruling = self.granter.check(&candidate, now);
        }
        match ruling {
            Ruling::Wait(blocker) if !self.limits().observe => {
                return Some(self.block(choice, &candidate, blocker) || has_preempted);
            }
            _ => self.grant(choice, &candidate, out),
        }
        Some(true)
    }

    /// Sets aside a request that may not start. Returns whether another may.
    fn block(&mut self, choice: Choice, candidate: &Candidate, blocker: Blocker) -> bool {
        let tenant = self.ledger.requests[choice.offer.request].tenant;
        match blocker {
            Blocker::TenantRate => self.review(tenant, Some(candidate.cost)),
            Blocker::Cap { width } => {
                self.ledger.tenants.await_room(tenant, width);
                self.review(tenant, None);
            }
            _ => {}
        }
        self.granter.block(choice, candidate, blocker)
    }

    fn grant(&mut self, choice: Choice, candidate: &Candidate, out: &mut Events) {
        let id = choice.offer.request;
        let grant = self.granter.commit(candidate, self.now());
        self.granter.stop_keeping_for(id);
        self.ledger.grant(choice, grant, out);
        self.review(self.ledger.requests[id].tenant, Some(1));
        turns::hand_over(id, self, out);
    }

    fn preempt(&mut self, victim: RequestId, out: &mut Events) {
        match self.ledger.requests[victim].stage {
            Stage::Running(_) => self.revoke(victim, Reason::Preempted, Outcome::Refunded, out),
            _ => self.reject(victim, Reason::Preempted, out),
        }
    }

    /// Holds the tenant's waiting requests back, or lets them go, as its cap and rates allow.
    /// `next_cost` is the least that the first of them costs, unless that is as before.
    fn review(&mut self, id: TenantId, next_cost: Option<u64>) {
        if self.granter.rates.is_in_use() {
            let has_waiting = self.ledger.tenants[id].queued > 0 && !self.limits().observe;
            let is_over_rate = self.granter.rates.review(id, has_waiting, next_cost, self.now());
            self.ledger.tenants.set_over_rate(id, is_over_rate);
        }
        self.ledger.update_eligibility(id);
    }

    // The end of waiting. None of `collect`, `take_rejection` and `dismissal` needs a tick.

    /// Hands over the request's slot, if it has been granted one. The owner must then release it.
    pub(crate) fn collect(&mut self, id: RequestId) -> Option<Admitted> {
        let admitted = self.ledger.collect(id)?;
        self.timing.start(id, admitted.waited, &self.ledger, &mut self.granter);
        Some(admitted)
    }

    /// Why a request that never ran was rejected, if it has been. The request is then gone.
    pub(crate) fn take_rejection(&mut self, id: RequestId) -> Option<Dismissal> {
        self.dismissal(id).inspect(|_| self.ledger.remove(id))
    }

    /// Why the request was rejected or revoked, if it has been.
    pub(crate) fn dismissal(&self, id: RequestId) -> Option<Dismissal> {
        self.ledger.requests.dismissal(id)
    }

    /// The owner gives up a request whose slot or rejection it has not taken.
    pub(crate) fn cancel(&mut self, id: RequestId, out: &mut Events) {
        self.timing.hung_up(id, self.ledger.requests[id].arrival, &self.ledger);
        if let Some(from) = self.withdraw(id, out) {
            out.push(Kind::Cancelled { from }, self.ledger.labels_of(id));
        }
        self.ledger.remove(id);
        self.grant_waiting(out);
    }

    /// Releases what a request holds that has not begun to run, and says what that was.
    fn withdraw(&mut self, id: RequestId, out: &mut Events) -> Option<Held> {
        let request = &self.ledger.requests[id];
        let tenant = request.tenant;
        match request.stage {
            Stage::Waiting => {
                self.ledger.withdraw(id);
                self.granter.stop_keeping_for(id);
                self.review(tenant, Some(1));
                Some(Held::Place)
            }
            Stage::Granted { .. } => {
                self.granter.rates.give_back(request, self.ledger.clock.now());
                self.vacate(id, None, out);
                Some(Held::Slot)
            }
            _ => None,
        }
    }

    /// Rejects a request that has not begun to run.
    fn reject(&mut self, id: RequestId, reason: Reason, out: &mut Events) {
        if self.ledger.requests[id].is_standing {
            return turns::park(id, self, out);
        }
        self.episodes.count_rejection(reason, self.ledger.requests[id].lane);
        self.refusals.count(id, reason, &self.ledger);
        if let Some(from) = self.withdraw(id, out) {
            self.dismiss(id, reason, Kind::Rejected { from, reason }, out);
        }
    }

    /// Rejects a waiting request that could not be answered before its client gives up.
    fn reject_early(&mut self, id: RequestId, out: &mut Events) {
        self.timing.rejected_early(id, &self.ledger, out);
        self.reject(id, Reason::TimedOut, out);
    }

    /// Takes the slot of a running request back.
    fn revoke(&mut self, id: RequestId, reason: Reason, outcome: Outcome, out: &mut Events) {
        self.running(id).conclude(outcome, out);
        self.vacate(id, self.ledger.requests[id].metered(), out);
        self.dismiss(id, reason, Kind::Revoked { reason }, out);
    }

    fn dismiss(&mut self, id: RequestId, reason: Reason, kind: Kind, out: &mut Events) {
        let verdict = self.refusals.verdict_on(id, reason, &self.ledger, &self.granter);
        self.ledger.dismiss(id, verdict);
        out.push_and_wake(kind, self.ledger.labels_of(id), id);
    }

    /// Frees a request's slot. `final_cost` is `None` if it never ran.
    fn vacate(&mut self, id: RequestId, final_cost: Option<u64>, out: &mut Events) {
        self.granter.release(&self.ledger.requests[id]);
        let scarcity = self.granter.rates.scarcity(&self.ledger.requests[id], self.now());
        self.ledger.vacate(id, final_cost, scarcity, out);
        self.review(self.ledger.requests[id].tenant, None);
    }

    pub(crate) fn running(&mut self, id: RequestId) -> Running<'_> {
        Running::new(self, id)
    }

    /// The request's id, if it is the scheduler's and has not ended.
    pub(crate) fn resolve(&self, request: RequestRef) -> Option<RequestId> {
        self.ledger.requests.resolve(request)
    }

    pub(crate) fn lender(&mut self) -> Lender<'_> {
        Lender(self)
    }

    pub(crate) fn readings(&mut self) -> Readings<'_> {
        Readings(self)
    }

    pub(crate) fn timing(&mut self) -> &mut Timing {
        &mut self.timing
    }

    // Changes from outside. `Chore` makes those that take several steps.

    /// Sets the ceiling that comes from outside, up to the capacity.
    pub(crate) fn set_ceiling(&mut self, ceiling: Option<usize>, out: &mut Events) {
        self.granter.slots.configure(self.ledger.config.limits(), ceiling.unwrap_or(usize::MAX));
        self.grant_waiting(out);
    }

    /// Makes the dispatchers' calls ask again.
    pub(crate) fn wake_calls(&mut self, out: &mut Events) {
        self.turns.dismiss_calls(out);
    }

    /// Resolves a known tenant's settings again.
    fn refresh_tenant(&mut self, name: &Name, out: &mut Events) {
        if let Some(id) = self.ledger.tenants.get(name) {
            let config = self.ledger.config.refresh(name, &self.ledger.tenants[id].config, out);
            self.configure_tenant(id, config);
        }
    }

    /// Applies the settings to the tenant's waiting requests too, which may let some of them run.
    fn configure_tenant(&mut self, id: TenantId, config: config::TenantConfig) {
        self.ledger.configure_tenant(id, config);
        let (name, now) = (&self.ledger.tenants[id].name, self.now());
        self.granter.rates.set_rates(id, name, self.ledger.config.rates(name, &config), now);
        self.review(id, None);
    }

    /// Ends an operation. Tenants are forgotten only here and in a tick, so that no id goes stale
    /// while an operation holds it.
    pub(crate) fn trim(&mut self) {
        if self.ledger.may_forget() {
            self.forget_step();
        }
    }

    /// Forgets some tenants that are too many, or have been idle for long. Returns whether to go on.
    pub(crate) fn forget_step(&mut self) -> bool {
        let (rates, now) = (&mut self.granter.rates, self.ledger.clock.now());
        self.ledger.forget_step(|id| rates.forget(id, now))
    }

    /// How many tenants' use of their rates has been forgotten for lack of room. The caller resets it.
    pub(crate) fn dropped_quotas(&mut self) -> &mut u64 {
        self.granter.rates.dropped()
    }
}

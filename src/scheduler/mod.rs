//! Every queueing and fairness decision for one partition.
//!
//! The scheduler reads no clock, takes no lock and wakes nobody. Time comes in through
//! [`tick`](Scheduler::tick), which starts each operation, and decisions go out as [`Events`]. This
//! file only puts the components' calls in order. Each component owns its state and its rules.

mod backlogs;
mod clock;
mod config;
mod dispatch;
mod event;
mod ids;
#[cfg(test)]
mod model;
mod patience;
mod queue;
mod rates;
mod report;
mod requests;
mod retry;
mod slots;
mod stats;
mod store;
mod tenants;
mod wide;

use std::sync::Arc;
use std::time::Duration;

pub(crate) use self::backlogs::{BacklogId, CallId, ClaimRef, ClaimResult};
use self::backlogs::{Backlogs, Change, Order, ReadyId};
use self::clock::Clock;
pub(crate) use self::clock::{Time, Wait};
pub(crate) use self::config::{CapShares, Throttle, WeightFactors};
use self::config::{Config, Resolved, TenantConfig};
use self::dispatch::{Choice, Dispatch, Preemption};
pub(crate) use self::event::{CeilingChange, Claim, Event, Events, Kind, Labels, Warning};
pub(crate) use self::ids::RequestId;
use self::ids::{LaneId, TenantId};
use self::patience::Latency;
use self::queue::{Allotment, Exposure, NewEntry, Queue, TenantFlows};
#[cfg(feature = "http")]
pub(crate) use self::rates::Quota;
use self::rates::{Demand, LONGEST_PAUSE, Rates, Refusal};
pub(crate) use self::rates::{Peers, RateUse};
pub(crate) use self::report::{GroupReport, Occupancy, TenantReport};
use self::report::{ShedDemand, describe};
use self::requests::{
    COLLECTION_GRACE, CostChange, NewRequest, Placement, Request, Requests, Stage,
};
pub(crate) use self::requests::{Dismissal, Holder, Outcome, RequestRef};
use self::retry::{Backlog, RetryAdvice};
use self::slots::{Access, Eligibility, Fit, Holding, Slots};
pub(crate) use self::slots::{SpareSlots, Turn};
#[cfg(feature = "fleet-no-provider")]
pub(crate) use self::stats::Consumption;
pub(crate) use self::stats::Setbacks;
use self::stats::{FrequentTenants, Observations};
use self::store::NameHash;
pub(crate) use self::store::{Cursor, SideTable};
use self::tenants::{Eviction, Tenant, Tenants};
use self::wide::WideRequests;
use crate::name::{Name, NameMap};
use crate::policy::{Charge, Limits, Rules};
use crate::rejection::{Reason, Verdict};
use crate::ticket::{Class, MAX_COST, PerClass, Ticket};

/// The most requests or tenants that one step works on, which keeps each hold of the lock short.
const BATCH: usize = 256;
/// A turn that nobody collects within this time is taken back.
const TURN_GRACE: Duration = Duration::from_secs(1);

/// A request that has begun to run.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Admitted {
    pub(crate) preemptible: bool,
    pub(crate) waited: Wait,
    pub(crate) event: Event,
}

/// How a request came by its slot, for those who time it.
#[derive(Clone, Copy)]
pub(crate) struct Grant {
    pub(crate) at: Time,
    pub(crate) waited_seconds: f32,
    /// It is the same for requests of one tenant, lane and route.
    pub(crate) kind: u32,
    pub(crate) in_flight: u32,
    /// Whether the ceiling was reached.
    pub(crate) was_full: bool,
    serial: u64,
}

/// Where a ticket belongs. Working it out adds nothing to any table, so a rejection leaves no trace.
struct Arrival<'a> {
    ticket: &'a Ticket,
    hash: NameHash,
    tenant: Option<TenantId>,
    config: TenantConfig,
    /// Whether the tenant's record already has this config.
    is_unchanged: bool,
    lane: LaneId,
}

/// The answer to a dispatcher's call.
pub(crate) enum NextTurn {
    /// The owner must `collect` the request, and later call `end_claim`.
    Granted {
        request: RequestRef,
        claim: ClaimRef,
        ticket: Box<Ticket>,
    },
    Pending,
    Closed,
}

/// Whose requests an upstream has a limit for.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Scope {
    Partition,
    Tenant,
}

/// How far a new policy has been applied.
#[derive(Default)]
pub(crate) struct Reconfiguration {
    tenants: Cursor,
    groups: Cursor,
    /// It is set if the idle timeout has changed.
    requests: Option<Cursor>,
}

/// Invariants between operations: no request waits that could run, unless `is_mid_dispatch`; and no
/// request is deferred while any waits.
pub(crate) struct Scheduler {
    config: Config,
    clock: Clock,
    slots: Slots,
    tenants: Tenants,
    requests: Requests,
    queue: Queue,
    wide: WideRequests,
    rates: Rates,
    backlogs: Backlogs,
    rejections: FrequentTenants,
    observations: Observations,
    shed: ShedDemand,
    retry: RetryAdvice,
    /// Of all tenants' answers, under `deadline_aware`.
    latency: Latency,
    rejected_early: u64,
    closed: bool,
    /// Whether the last dispatch stopped at the end of a batch. The next tick goes on with it.
    is_mid_dispatch: bool,
}

impl Scheduler {
    /// `seed` keys the hashing of names, so it must be secret.
    pub(crate) fn new(rules: Arc<Rules>, limits: Limits, seed: u64) -> Self {
        let mut queue = Queue::new(&rules, seed);
        queue.share_profiles(limits.share_profiles);
        Self {
            clock: Clock::default(),
            slots: Slots::new(&limits),
            tenants: Tenants::new(seed),
            requests: Requests::new(),
            queue,
            wide: WideRequests::default(),
            backlogs: Backlogs::default(),
            rates: Rates::new(&limits, seed),
            rejections: FrequentTenants::default(),
            observations: Observations::default(),
            shed: ShedDemand::default(),
            retry: RetryAdvice::new(seed),
            latency: Latency::default(),
            rejected_early: 0,
            config: Config::new(rules, limits),
            closed: false,
            is_mid_dispatch: false,
        }
    }

    // Time.

    /// Moves the clock on, and does one batch of the work that is due.
    #[inline]
    pub(crate) fn tick(&mut self, now: Time, out: &mut Events) {
        self.advance(now);
        if self.has_due_work() {
            self.do_due_work(out);
        }
    }

    #[inline]
    fn advance(&mut self, now: Time) {
        self.queue.advance(self.clock.now(), now);
        self.clock.advance(now);
    }

    /// The scheduler needs no tick before this.
    #[inline]
    pub(crate) fn next_deadline(&self) -> Time {
        if self.is_mid_dispatch {
            return Time::ZERO;
        }
        let housekeeping = self.config.next_override_expiry().min(self.tenants.next_sweep());
        self.requests.next_deadline().min(housekeeping).min(self.rates.next_wake())
    }

    #[inline]
    pub(crate) fn has_due_work(&self) -> bool {
        self.next_deadline() <= self.clock.now()
    }

    #[inline(never)]
    fn do_due_work(&mut self, out: &mut Events) {
        let now = self.clock.now();
        for _ in 0..BATCH {
            let Some(tenant) = self.config.expired_override(now) else { break };
            self.replace_override(&tenant, None, out);
        }
        if self.tenants.next_sweep() <= now && !self.forget_step() {
            self.tenants.schedule_sweep(now);
        }
        if self.rates.next_wake() <= now {
            for _ in 0..BATCH {
                let Some(tenant) = self.rates.due(now) else { break };
                self.review_rates(tenant, None);
            }
            // Before any expiry, since tokens may arrive just at a request's deadline.
            self.rates.hold_until(None);
            self.dispatch(out);
        }
        self.expire(out);
    }

    /// Dismisses the requests that are past their deadline, and hands on their slots.
    fn expire(&mut self, out: &mut Events) {
        for _ in 0..BATCH {
            let Some(id) = self.requests.due(self.clock.now()) else { break };
            match self.requests[id].stage {
                // A new policy has turned the timeout off, and has yet to reach this request.
                Stage::Running(_) if !self.limits().has_idle_timeout() => {
                    self.requests.clear_deadline(id)
                }
                Stage::Running(_) => self.revoke(id, Reason::Idle, Outcome::Unsettled, out),
                Stage::Waiting if self.tenants[self.requests[id].tenant].is_over_rate => {
                    self.reject(id, Reason::RateLimited, out)
                }
                Stage::Waiting if self.requests[id].has_short_wait => self.reject_early(id, out),
                _ => self.reject(id, Reason::TimedOut, out),
            }
        }
        self.dispatch(out);
    }

    fn reject_early(&mut self, id: RequestId, out: &mut Events) {
        self.rejected_early += 1;
        self.tenants.patience_mut(self.requests[id].tenant).rejected_early(self.clock.period());
        out.push(Kind::RejectedEarly, self.labels_of(id));
        self.reject(id, Reason::TimedOut, out);
    }

    // Arrival.

    /// Takes a request in. Its owner must then `collect` it, `take_rejection` or `cancel` it.
    #[inline]
    pub(crate) fn arrive(
        &mut self,
        ticket: &Ticket,
        out: &mut Events,
    ) -> Result<RequestRef, Verdict> {
        let arrival = self.identify(ticket, out);
        match self.screen(&arrival, true, out)? {
            Access::Open => Ok(self.start_in_turn(&arrival, out)),
            Access::Headroom => Ok(self.contend(&arrival, true, out)),
            Access::None => self.wait(&arrival, out),
        }
    }

    /// Grants a request a slot now or never. Its owner must `collect` it.
    pub(crate) fn try_start(
        &mut self,
        ticket: &Ticket,
        out: &mut Events,
    ) -> Result<RequestRef, Verdict> {
        let arrival = self.identify(ticket, out);
        let request = match self.screen(&arrival, false, out)? {
            Access::Open => return Ok(self.start_in_turn(&arrival, out)),
            Access::Headroom => self.contend(&arrival, false, out),
            Access::None => return Err(self.reject_arrival(&arrival, Reason::QueueFull, out)),
        };
        self.take_rejection(request.id).map_or(Ok(request), |dismissal| Err(dismissal.verdict))
    }

    /// Grants a request a slot whatever the ceiling. Its owner must `collect` it.
    pub(crate) fn adopt(&mut self, ticket: &Ticket, out: &mut Events) -> RequestRef {
        let arrival = self.identify(ticket, out);
        let request = self.start(&arrival, out);
        self.shield(request.id);
        // Its tier may have raised the tenant's cap.
        self.dispatch(out);
        request
    }

    /// Counts a request that the caller will not let in, and gives its verdict.
    pub(crate) fn refuse(&mut self, ticket: &Ticket, reason: Reason, out: &mut Events) -> Verdict {
        let arrival = self.identify(ticket, out);
        self.reject_arrival(&arrival, reason, out)
    }

    #[inline]
    fn identify<'a>(&mut self, ticket: &'a Ticket, out: &mut Events) -> Arrival<'a> {
        let hash = self.tenants.hash(&ticket.tenant);
        let mut tenant = self.tenants.find(hash, &ticket.tenant);
        let (config, mut is_unchanged) = match tenant.map(|id| &self.tenants[id].config) {
            Some(known) if self.config.matches(known, ticket) => (*known, true),
            known => {
                let Resolved { config, has_unknown_tier } = self.config.resolve(ticket, known, out);
                if has_unknown_tier {
                    out.push(Kind::UnknownTier, Labels::unnamed(ticket.class));
                }
                (config, known == Some(&config))
            }
        };
        if tenant.is_none() && self.rates.remembers(&ticket.tenant) {
            (tenant, is_unchanged) = (Some(self.add_tenant(hash, &ticket.tenant, config)), true);
        }
        let lane = self.queue.lane(self.config.profile(ticket), ticket.class.min(config.max_class));
        Arrival { ticket, hash, tenant, config, is_unchanged, lane }
    }

    /// Which slots the request may take, unless it may not even wait. `Headroom` means that it has
    /// to compete for one with the requests that wait.
    #[inline]
    fn screen(
        &mut self,
        arrival: &Arrival,
        may_wait: bool,
        out: &mut Events,
    ) -> Result<Access, Verdict> {
        let is_ordinary = arrival.is_unchanged
            && arrival.ticket.slots == 1
            && !(self.closed
                || arrival.config.blocked
                || self.is_mid_dispatch
                || self.rates.is_in_use());
        if is_ordinary && self.access(arrival) == Access::Open {
            return Ok(Access::Open);
        }
        self.screen_fully(arrival, may_wait, out)
    }

    #[inline(never)]
    fn screen_fully(
        &mut self,
        arrival: &Arrival,
        may_wait: bool,
        out: &mut Events,
    ) -> Result<Access, Verdict> {
        let (observe, mut blocked) = (self.limits().observe, arrival.config.blocked);
        if self.closed || (blocked && !observe) {
            let reason = if self.closed { Reason::Closed } else { Reason::Blocked };
            return Err(self.reject_arrival(arrival, reason, out));
        }
        if arrival.ticket.slots > 1 {
            self.wide.begin_use();
        }
        if let Some(id) = arrival.tenant.filter(|_| !arrival.is_unchanged) {
            // A new tier may raise the cap on requests that are waiting, and those go first.
            self.set_tenant_config(id, arrival.config.with_weight_of(&self.tenants[id].config));
            self.dispatch(out);
        }
        let is_over_rate =
            match self.rates.is_in_use().then(|| self.screen_rates(arrival, may_wait, out)) {
                Some(Err(wait)) if !observe => {
                    let verdict = self.reject_arrival(arrival, Reason::RateLimited, out);
                    return Err(retry::exactly(verdict.reason, verdict.class, wait));
                }
                outcome => {
                    blocked |= matches!(outcome, Some(Err(_)));
                    outcome == Some(Ok(true))
                }
            };
        if self.requests.oldest_deferred().is_some()
            && (is_over_rate || self.access(arrival) == Access::None)
        {
            // A grant that nobody has collected may be holding the slot.
            self.enter_deferred();
            self.expire(out);
        }
        let access = if is_over_rate { Access::None } else { self.access(arrival) };
        if observe && (blocked || access == Access::None) {
            self.observations.count(
                blocked,
                arrival.hash,
                &arrival.ticket.tenant,
                self.clock.period(),
            );
            out.push(Kind::Observed { blocked }, self.labels(&arrival.config, arrival.lane));
        }
        Ok(match access {
            _ if observe => Access::Open,
            _ if self.is_mid_dispatch => Access::None,
            Access::Headroom if !self.queue.is_contended() => Access::Open,
            Access::Headroom if arrival.ticket.slots > 1 => Access::None,
            access => access,
        })
    }

    /// Whether a rate keeps the request waiting. The error is the time to wait, if it may not wait so long.
    #[inline(never)]
    fn screen_rates(
        &mut self,
        arrival: &Arrival,
        may_wait: bool,
        out: &mut Events,
    ) -> Result<bool, Duration> {
        let (Arrival { ticket, tenant, config, lane, .. }, now) = (arrival, self.clock.now());
        let ahead = |id| self.ahead_of(id, lane.class(), ticket.subtenant.as_ref());
        let own = tenant
            .map(|id| (id, ahead(id)))
            .map_or(now, |(id, ahead)| self.rates.tenant_ready_at(id, ahead, ticket.cost, now));
        let shared = self.rates.partition_ready_at(ticket.cost, now);
        let timeout = self.config.timeout(ticket, lane.class());
        let may_delay = may_wait
            && self.limits().queue_budget > 0
            && self.rates.longest_predicted_delay().is_some_and(|delay| delay < timeout);
        let mut is_delayed =
            |owner| may_delay && self.rates.expected_at(owner, ticket.cost, now) > now;
        let is_tenants = own > now
            || tenant.is_some_and(|id| self.tenants[id].is_over_rate || is_delayed(Some(id)));
        // Requests that are waiting for the partition's tokens come first.
        let is_partitions = shared > now
            || is_delayed(None)
            || (self.rates.held_until().is_some() && self.queue.is_contended());
        if !(is_tenants || is_partitions) {
            return Ok(false);
        }
        out.push(Kind::OverRate { is_tenants }, self.labels(config, *lane));
        let wait = own.max(shared).since(now);
        let will_wait = may_wait && !(config.rejects_over_rate && own > now);
        if will_wait && wait <= timeout { Ok(true) } else { Err(wait) }
    }

    /// What the tenant has waiting that would take its tokens before a new request. The cost is an average.
    fn ahead_of(&self, id: TenantId, class: Class, subtenant: Option<&Name>) -> Demand {
        let Tenant { queued: queued @ 1.., standing, queued_cost, ref flows, ref config, .. } =
            self.tenants[id]
        else {
            return Demand::default();
        };
        // Where nothing may wait for tokens, every waiting request has a claim to its own.
        let requests = if config.rejects_over_rate {
            queued
        } else {
            self.queue.ahead_of(flows, class, subtenant)
        };
        // A ready tenant may never be asked for its turn.
        let requests = requests.saturating_sub(standing);
        Demand {
            requests: requests.into(),
            cost: (u128::from(queued_cost) * u128::from(requests) / u128::from(queued)) as u64,
        }
    }

    #[inline]
    fn access(&self, arrival: &Arrival) -> Access {
        let (class, cap) = (arrival.lane.class(), arrival.config.max_in_flight);
        if arrival.ticket.slots > 1 && !self.fits_on_arrival(arrival) {
            return Access::None;
        }
        let holding = arrival.tenant.map(|id| self.tenants[id].holding_for_next(cap));
        self.slots.access_on_arrival(class, holding.unwrap_or(Holding { held: 0, cap }))
    }

    #[inline(never)]
    fn fits_on_arrival(&self, arrival: &Arrival) -> bool {
        let (class, cap) = (arrival.lane.class(), arrival.config.max_in_flight);
        let holding =
            Holding { held: arrival.tenant.map_or(0, |id| self.tenants[id].in_flight), cap };
        let width = self.slots.width(class, arrival.ticket.slots, holding);
        self.slots.may_overtake(class) && self.slots.fit(class, width, holding, false) == Fit::Fits
    }

    /// How many slots a request of a known tenant takes, if it starts now.
    #[inline]
    fn width(&self, tenant: TenantId, class: Class, asked: u16) -> u16 {
        if asked == 1 { 1 } else { self.slots.width(class, asked, self.holding(tenant)) }
    }

    fn holding(&self, id: TenantId) -> Holding {
        self.tenants[id].holding(self.tenants[id].config.max_in_flight)
    }

    /// Remembers the tenant, with the settings of this ticket.
    #[inline]
    fn accept(&mut self, arrival: &Arrival, timeout: Duration) -> NewRequest {
        let tenant = match arrival.tenant {
            Some(id) if arrival.is_unchanged => id,
            _ => self.update_tenant(arrival),
        };
        let (lane, cost, slots) = (arrival.lane, arrival.ticket.cost, arrival.ticket.slots);
        let deadline = self.clock.now().plus(timeout);
        let route =
            arrival.ticket.route.as_ref().map_or(0, |name| self.tenants.hash(name).0 as u16);
        let arrival = self.clock.stamp_arrival();
        NewRequest { tenant, lane, cost, arrival, deadline, route, has_short_wait: false, slots }
    }

    #[inline(never)]
    fn update_tenant(&mut self, arrival: &Arrival) -> TenantId {
        // A dispatch since the arrival was identified may have brought its tenant back.
        let unparked =
            || self.backlogs.is_in_use().then(|| self.tenants.get(&arrival.ticket.tenant))?;
        if let Some(id) = arrival.tenant.or_else(unparked) {
            self.set_tenant_config(id, arrival.config);
            return id;
        }
        self.add_tenant(arrival.hash, &arrival.ticket.tenant, arrival.config)
    }

    #[inline(never)]
    fn add_tenant(&mut self, hash: NameHash, name: &Name, config: TenantConfig) -> TenantId {
        // Forgetting two for each one added shrinks the table after a peak. A backlog's tenants are
        // added in the middle of other operations, whose ids must stay good.
        _ = !self.backlogs.is_in_use() && self.forget_one(1) && self.forget_one(1);
        let id = self.tenants.insert(hash, name, config, &self.clock);
        self.update_rates(id);
        id
    }

    /// Grants a slot to a request that need not wait.
    #[inline]
    fn start(&mut self, arrival: &Arrival, out: &mut Events) -> RequestRef {
        let (ticket, class) = (arrival.ticket, arrival.lane.class());
        let mut new =
            self.accept(arrival, self.config.timeout(ticket, class).max(COLLECTION_GRACE));
        let (tenant, width) = (new.tenant, self.width(new.tenant, class, new.slots));
        new.slots = width;
        self.slots.occupy(class, width);
        self.tenants.start(tenant, width, self.slot_time_rate(new.cost, width), None, &self.clock);
        if self.rates.is_in_use() {
            self.take_tokens(tenant, new.cost, None);
        }
        let request = self.requests.insert_deferred(new, self.limits().preemption.is_some());
        if self.config.may_group(ticket, &arrival.config) || ticket.subtenant.is_some() {
            let (group, subtenant) =
                (self.config.group(ticket, &arrival.config), ticket.subtenant.clone());
            self.requests.set_placement(request.id, Placement { group, subtenant });
        }
        if self.queue.len() > 0 || self.requests.has_too_many_deferred() {
            self.enter_oldest_deferred();
        }
        let kind = Kind::Dispatched { from: Claim::Nothing, turn: Turn::Ordinary };
        let labels = self.labels(&arrival.config, arrival.lane);
        out.push(kind, labels);
        out.push_widened(i32::from(width) - 1, labels);
        request
    }

    #[inline(always)]
    fn start_in_turn(&mut self, arrival: &Arrival, out: &mut Events) -> RequestRef {
        let request = self.start(arrival, out);
        if self.wide.is_keeping_slots() {
            // Its tenant may now be capped, so that slots are kept for nothing.
            self.dispatch(out);
        }
        request
    }

    /// Gives every deferred request its entry in the queue, and its deadline.
    pub(crate) fn enter_deferred(&mut self) {
        while self.enter_oldest_deferred().is_some() {}
    }

    #[inline(never)]
    fn enter_oldest_deferred(&mut self) -> Option<()> {
        let id = self.requests.oldest_deferred()?;
        let request = &self.requests[id];
        let Request { tenant, lane, arrival, cost, slots, preemptible, .. } = *request;
        let load = match self.config.charge() {
            Charge::SlotTime => self.slot_time_rate(cost, slots),
            Charge::Cost => request.provisional_cost(),
        };
        let placement = self.requests.placement(id);
        let group = placement.and_then(|placement| placement.group.as_ref());
        let subtenant = placement.and_then(|placement| placement.subtenant.as_ref());
        let new = NewEntry { request: id, lane, group, subtenant, load, slots, arrival };
        let entry = self.queue.insert(&mut self.tenants.owner(tenant), new, &self.config);
        self.queue.start(entry, self.exposure(preemptible));
        self.requests.undefer(id);
        self.requests.attach(id, entry);
        self.update_eligibility(tenant);
        Some(())
    }

    /// Lets a request compete for headroom. If it loses, another request has run and left it a place.
    #[inline(never)]
    fn contend(&mut self, arrival: &Arrival, may_wait: bool, out: &mut Events) -> RequestRef {
        let request = self.enqueue(arrival, out);
        self.dispatch(out);
        if let Request { stage: Stage::Waiting, tenant, .. } = self.requests[request.id] {
            if !may_wait {
                self.reject(request.id, Reason::QueueFull, out);
            } else if self.tenants[tenant].places() > arrival.config.max_queued {
                self.reject(request.id, Reason::TenantQueueFull, out);
            } else {
                self.expire(out);
            }
        }
        request
    }

    #[inline(never)]
    fn wait(&mut self, arrival: &Arrival, out: &mut Events) -> Result<RequestRef, Verdict> {
        let victim =
            self.find_place(arrival).map_err(|reason| self.reject_arrival(arrival, reason, out))?;
        // A request that will not wait needs no place, though it may still preempt.
        let will_wait = !self.config.timeout(arrival.ticket, arrival.lane.class()).is_zero();
        if let Some(victim) = victim.filter(|_| will_wait) {
            self.reject(victim, Reason::Displaced, out);
        }
        let request = self.enqueue(arrival, out);
        if self.limits().preemption.is_some() || self.may_leave_slots_free() {
            self.dispatch(out);
        }
        if !will_wait && matches!(self.requests[request.id].stage, Stage::Waiting) {
            self.reject(request.id, Reason::TimedOut, out);
            if self.may_leave_slots_free() {
                self.dispatch(out);
            }
        }
        Ok(request)
    }

    /// The request to displace so that this one can wait, or `None` if there is room.
    #[inline]
    fn find_place(&mut self, arrival: &Arrival) -> Result<Option<RequestId>, Reason> {
        let queued = arrival.tenant.map_or(0, |id| self.tenants[id].places());
        let reason = match queued >= arrival.config.max_queued {
            true => Reason::TenantQueueFull,
            false if self.queue.places() >= self.limits().queue_budget => Reason::QueueFull,
            false => return Ok(None),
        };
        let may_displace = self.limits().displacement && self.limits().queue_budget > 0;
        let victim = if may_displace { self.victim(arrival, reason) } else { None };
        victim.map(Some).ok_or(reason)
    }

    #[inline(never)]
    fn victim(&mut self, arrival: &Arrival, full: Reason) -> Option<RequestId> {
        let (Arrival { ticket, config, lane, .. }, no_flows) = (arrival, TenantFlows::default());
        if let Some(id) = arrival.tenant {
            // A tenant that keeps asking is not idle, and its demand must be remembered.
            self.tenants.touch(id, &self.clock);
        }
        let flows = arrival.tenant.map_or(&no_flows, |id| &self.tenants[id].flows);
        let victim = if full == Reason::TenantQueueFull {
            let mut lower = Class::ALL.into_iter().take_while(|&class| class < lane.class());
            lower.find_map(|class| self.queue.tail_in_class(flows, class))
        } else {
            let group = self.config.group(ticket, config);
            let victim =
                self.queue.displacement_victim(flows, config, *lane, group.as_ref(), &self.config);
            victim.and_then(|victim| {
                self.queue.tail_of_victim(victim, &self.tenants[victim.tenant].flows)
            })
        };
        victim
            .or_else(|| self.queue.tail_of_sibling(flows, lane.class(), ticket.subtenant.as_ref()))
    }

    #[inline]
    fn enqueue(&mut self, arrival: &Arrival, out: &mut Events) -> RequestRef {
        out.push(Kind::Queued, self.labels(&arrival.config, arrival.lane));
        self.add_to_queue(arrival, false)
    }

    #[inline]
    fn add_to_queue(&mut self, arrival: &Arrival, is_standing: bool) -> RequestRef {
        debug_assert!(self.requests.oldest_deferred().is_none());
        let Arrival { ticket, ref config, lane, .. } = *arrival;
        let mut new = self.accept(arrival, self.config.timeout(ticket, lane.class()));
        if is_standing {
            new.deadline = Time::NEVER;
            *self.tenants.standing_mut(new.tenant) += 1;
        } else if self.limits().deadline_aware {
            let (patience, now) = (&self.tenants[new.tenant].patience, self.clock.now());
            let wait = patience.longest_wait(ticket.timeout, self.latency, self.clock.period());
            if let Some(early) = wait.map(|wait| now.plus(wait)).filter(|&at| at < new.deadline) {
                (new.deadline, new.has_short_wait) = (early, true);
            }
        }
        let NewRequest { tenant, cost: load, slots, arrival, .. } = new;
        let request = self.requests.insert_waiting(new);
        self.tenants.enqueue(tenant, load, &self.clock);
        if self.rates.is_in_use() {
            // A later request may go first and cost less. The dispatch that follows finds out.
            self.review_rates(
                tenant,
                Some(if self.tenants[tenant].queued == 1 { load } else { 1 }),
            );
        }
        self.update_eligibility(tenant);

        let group = if self.config.may_group(ticket, config) {
            self.config.group(ticket, config)
        } else {
            None
        };
        let (group, subtenant) = (group.as_ref(), ticket.subtenant.as_ref());
        let new = NewEntry { request: request.id, lane, group, subtenant, load, slots, arrival };
        let mut owner = self.tenants.owner(tenant);
        let entry = self.queue.insert(&mut owner, new, &self.config);
        self.queue.enqueue(entry, owner.flows, is_standing);
        self.requests.attach(request.id, entry);
        request
    }

    #[inline(never)]
    fn reject_arrival(&mut self, arrival: &Arrival, reason: Reason, out: &mut Events) -> Verdict {
        let Arrival { ticket, hash, tenant, ref config, lane, .. } = *arrival;
        out.push(Kind::Rejected { from: Claim::Nothing, reason }, self.labels(config, lane));
        self.rejections.count(hash, &ticket.tenant, self.clock.period());
        if reason == Reason::QueueFull {
            self.shed.count(&ticket.tenant, lane.class(), || {
                let group = self.config.group(ticket, config).map(|group| group.name);
                describe(&ticket.tenant, config, group.as_ref(), &self.config)
            });
        }
        self.verdict(reason, tenant, lane, ticket.cost)
    }

    // Dispatch.

    /// Fills free slots. Everything that can let a waiting request run ends with this.
    #[inline(always)]
    fn dispatch(&mut self, out: &mut Events) {
        self.is_mid_dispatch = false;

        if (self.queue.len() > 0 || self.backlogs.is_in_use()) && !self.closed {
            self.dispatch_batch(out);
        }
        if !self.queue.is_contended() && !self.slots.is_full() {
            // Everyone has had all that they may, so nobody owes anything.
            self.queue.forgive_debts();
        }
    }

    #[inline(never)]
    fn dispatch_batch(&mut self, out: &mut Events) {
        if self.may_leave_slots_free() {
            return self.dispatch_carefully(out);
        }
        for _ in 0..BATCH {
            let Some(choice) = self.choose(out) else { return };
            self.grant(choice, out);
        }
        self.is_mid_dispatch = true;
    }

    /// Whether a request may have to wait although a slot is free for it.
    #[inline]
    fn may_leave_slots_free(&self) -> bool {
        self.wide.is_in_use() || self.rates.is_in_use() || self.backlogs.is_in_use()
    }

    #[inline]
    fn order(&mut self) -> Dispatch<'_> {
        let (limits, now) = (self.config.limits(), self.clock.now());
        Dispatch { queue: &mut self.queue, slots: &self.slots, limits, now }
    }

    /// The request whose turn it is, if a slot is free or can be freed for it.
    #[inline]
    fn choose(&mut self, out: &mut Events) -> Option<Choice> {
        if let Some(choice) = self.order().next() {
            return Some(choice);
        }
        let preemption = self.order().preemption()?;
        self.preempt(preemption, out)
    }

    /// As `dispatch_batch`, where the request whose turn it is may need tokens, or several slots.
    #[inline(never)]
    fn dispatch_carefully(&mut self, out: &mut Events) {
        self.rates.hold_until(None);
        // Two come back for each turn that is given, so that the parked ones dwindle.
        _ = self.backlogs.is_in_use()
            && self.unpark(Order::ByClass, out)
            && self.unpark(Order::InTurn, out);
        let parked = self.backlogs.parks();
        self.is_mid_dispatch = (0..BATCH).all(|_| {
            // A tenant that this dispatch has parked must not come straight back.
            let may_unpark = |this: &Self| !this.slots.is_full() && this.backlogs.parks() == parked;
            self.dispatch_step(out)
                .unwrap_or_else(|| may_unpark(self) && self.unpark(Order::ByClass, out))
        });
    }

    /// Returns whether it changed anything, or `None` if it is nobody's turn.
    fn dispatch_step(&mut self, out: &mut Events) -> Option<bool> {
        let kept = self.wide.next(&mut self.slots, self.config.limits(), self.clock.now());
        let ready = kept.filter(|&kept| {
            self.fit(kept) != Fit::TooFewFree || self.backlogs.is_unwanted(kept.offer.request)
        });
        let (choice, preemption) = match ready.or_else(|| self.order().next()) {
            Some(choice) => (choice, None),
            None => self.order().preemption_beside(kept).map(|(choice, it)| (choice, Some(it)))?,
        };
        let (id, now) = (choice.offer.request, self.clock.now());
        let Request { tenant, cost, is_standing, .. } = self.requests[id];
        if is_standing && self.backlogs.is_unwanted(id) {
            let is_in_the_way = kept.is_some()
                || self.queue.has_uncapped_places()
                || self.backlogs.is_any_asked_for();
            return Some(is_in_the_way.then(|| self.park(id, out)).is_some());
        }
        if is_standing && self.tenants[tenant].config.blocked && !self.limits().observe {
            self.park(id, out);
            return Some(true);
        }
        if self.rates.is_in_use() && !self.limits().observe {
            if self.review_rates(tenant, Some(cost)) {
                self.wide.release(id, &mut self.slots);
                return Some(true);
            }
            let ready_at = self
                .rates
                .partition_ready_at(cost, now)
                .max(self.rates.expected_at(None, cost, now));
            if ready_at > now {
                self.rates.hold_until(Some(ready_at));
                return Some(false);
            }
        }
        // A turn may find no job, so work is thrown away for only one at a time.
        if preemption.is_some() && is_standing && self.backlogs.has_claims(id) {
            return Some(false);
        }
        let preemption = preemption
            .filter(|_| choice.offer.slots == 1 || self.would_fit_after_preemption(choice));
        let has_preempted = preemption.map(|preemption| self.preempt(preemption, out)).is_some();
        match if ready.is_none() && choice.offer.slots == 1 { Fit::Fits } else { self.fit(choice) }
        {
            Fit::Fits if is_standing => self.grant_turn(choice, out),
            Fit::Fits => self.grant(choice, out),
            Fit::TooFewFree => {
                return Some(self.wide.keep_slots_for(choice, &self.slots) || has_preempted);
            }
            Fit::OverCap => {
                self.tenants
                    .await_room(tenant, self.width(tenant, choice.class, choice.offer.slots));
                self.update_eligibility(tenant);
            }
        }
        self.wide.release(id, &mut self.slots);
        Some(true)
    }

    fn would_fit_after_preemption(&self, choice @ Choice { class, offer, .. }: Choice) -> bool {
        let width = self.width(self.requests[offer.request].tenant, class, offer.slots);
        self.fit(choice) != Fit::OverCap
            && self.slots.free_after_preemption(class, self.queue.preemptible_slots())
                >= width.into()
    }

    fn fit(&self, Choice { class, offer, .. }: Choice) -> Fit {
        let (tenant, limits) = (self.requests[offer.request].tenant, self.limits());
        let width = self.width(tenant, class, offer.slots);
        let cap = self.tenants[tenant].config.max_in_flight;
        match self.slots.eligibility(self.tenants[tenant].holding_for_next(cap)) {
            _ if limits.observe => Fit::Fits,
            Eligibility::Capped => Fit::OverCap,
            _ => self.slots.fit(class, width, self.holding(tenant), limits.may_preempt(class)),
        }
    }

    /// Frees the victim's slot, and returns the request that it was freed for.
    #[cold]
    fn preempt(&mut self, preemption: Preemption, out: &mut Events) -> Option<Choice> {
        let Preemption { victim, for_class } = preemption;
        match self.requests[victim].stage {
            Stage::Running(_) => self.revoke(victim, Reason::Preempted, Outcome::Refunded, out),
            _ => self.reject(victim, Reason::Preempted, out),
        }
        Some(Choice { class: for_class, offer: self.queue.offer(for_class)?, turn: Turn::Ordinary })
    }

    #[inline]
    fn grant(&mut self, Choice { class, offer, turn }: Choice, out: &mut Events) {
        let Request { tenant, lane, cost, is_standing, .. } = self.requests[offer.request];
        // Promotion and headroom would be for nothing if the slot could be taken straight back.
        let preemptible = self.limits().preemption.is_some() && turn == Turn::Ordinary;
        let exposure = self.exposure(preemptible);
        let slots = self.width(tenant, class, offer.slots);
        let rate = self.slot_time_rate(cost, slots);
        self.slots.dispatch(class, slots, turn);
        self.tenants.start(tenant, slots, rate, Some(cost), &self.clock);
        let labels = self.labels(&self.tenants[tenant].config, lane);
        let eligibility = self.slots.eligibility(self.holding(tenant));
        let is_out_of_turn = turn == Turn::OutOfTurn;
        let allotment = Allotment { slots, load: rate.max(cost), is_out_of_turn, exposure };
        self.queue.dispatch(offer.entry, self.tenants.owner(tenant).flows, eligibility, allotment);
        self.requests.grant(offer.request, slots, turn, preemptible, self.clock.now());
        let kind = Kind::Dispatched {
            from: if is_standing { Claim::Nothing } else { Claim::Place },
            turn,
        };
        out.push_and_wake(kind, labels, offer.request);
        out.push_widened(i32::from(slots) - 1, labels);
        if self.rates.is_in_use() {
            self.take_tokens(tenant, cost, Some(1));
        }
    }

    /// Observe mode takes none for a request that would have waited, so that it runs up no debt.
    #[inline(never)]
    fn take_tokens(&mut self, tenant: TenantId, cost: u64, next_cost: Option<u64>) {
        if !self.limits().observe || self.can_afford(tenant, cost) {
            self.rates.take(tenant, cost, self.clock.now());
        }
        self.review_rates(tenant, next_cost);
    }

    fn can_afford(&mut self, tenant: TenantId, cost: u64) -> bool {
        let now = self.clock.now();
        self.rates.tenant_ready_at(tenant, Demand::default(), cost, now) <= now
            && self.rates.partition_ready_at(cost, now) <= now
    }

    /// Holds the tenant's waiting requests back, or lets them go, as its rates allow. `next_cost` is the
    /// least that the first of them costs, unless that is as before.
    #[inline(never)]
    fn review_rates(&mut self, id: TenantId, next_cost: Option<u64>) -> bool {
        let has_waiting = self.tenants[id].queued > 0 && !self.limits().observe;
        let is_over_rate = self.rates.review(id, has_waiting, next_cost, self.clock.now());
        self.tenants.set_over_rate(id, is_over_rate);
        self.update_eligibility(id);
        is_over_rate
    }

    #[inline]
    fn exposure(&self, preemptible: bool) -> Exposure {
        match self.limits().preemption {
            None => Exposure::Uncounted,
            Some(_) if preemptible => Exposure::Preemptible,
            Some(_) => Exposure::Shielded,
        }
    }

    /// Tells the queue which slots the tenant's waiting requests may take now.
    #[inline]
    fn update_eligibility(&mut self, id: TenantId) {
        let tenant @ Tenant { queued: 1.., .. } = &self.tenants[id] else { return };
        let eligibility =
            self.slots.eligibility(tenant.holding_for_next(tenant.config.max_in_flight));
        self.queue.set_eligibility(self.tenants.owner(id).flows, eligibility);
    }

    // The end of waiting. None of `collect`, `take_rejection` and `dismissal` needs a tick.

    /// Hands over the request's slot, if it has been granted one. The owner must then `release` it.
    #[inline]
    pub(crate) fn collect(&mut self, id: RequestId) -> Option<Admitted> {
        let waited = self.requests.collect(id)?;
        let waited_seconds = waited.seconds();
        let Request { tenant, lane, cost, preemptible, .. } = self.requests[id];
        self.tenants.usage_mut(tenant).count_admission(waited_seconds);
        let labels = self.labels(&self.tenants[tenant].config, lane);
        let event = Event { kind: Kind::Admitted { waited_seconds, cost }, labels, wake: None };
        Some(Admitted { preemptible, waited, event })
    }

    /// Describes a request that has just been collected.
    pub(crate) fn grant_of(&mut self, id: RequestId, waited_seconds: f32) -> Grant {
        let Request { tenant, lane, route, arrival, .. } = self.requests[id];
        let within_tenant =
            (u32::from(route) << 16 | lane.index() as u32).wrapping_mul(0x9e37_79b9);
        let in_flight = self.slots.in_flight();
        // A wide request is held back by a ceiling that is not quite reached.
        let was_held_back =
            self.wide.is_in_use() && waited_seconds > 0.0 && self.queue.is_contended();
        Grant {
            at: arrival.plus(Duration::from_secs_f32(waited_seconds)),
            waited_seconds,
            serial: self.rates.count_start(self.clock.now()),
            kind: self.tenants.hash(&self.tenants[tenant].name).0 ^ within_tenant,
            in_flight: in_flight as u32,
            was_full: was_held_back
                || in_flight.saturating_add(self.slots.kept_free()) >= self.slots.ceiling(),
        }
    }

    /// Learns from a running request whose response has begun after `latency` in the service.
    pub(crate) fn answered(&mut self, id: RequestId, latency: Duration) {
        if let Some((tenant, age)) = self.client_of(id) {
            self.latency.observe(latency.as_secs_f32());
            let patience = self.tenants.patience_mut(tenant);
            patience.answered(latency.as_secs_f32(), age, self.clock.period());
        }
    }

    /// Learns from a request whose client has given up.
    pub(crate) fn hung_up(&mut self, id: RequestId) {
        if let Some((tenant, age)) = self.client_of(id) {
            self.tenants.patience_mut(tenant).hung_up(age, self.latency, self.clock.period());
        }
    }

    /// The request's tenant and its age in seconds, if anything is to be learned from them.
    #[inline]
    fn client_of(&self, id: RequestId) -> Option<(TenantId, f32)> {
        let Request { stage, tenant, arrival, .. } = self.requests[id];
        let has_tenant = !matches!(stage, Stage::Rejected(_) | Stage::Revoked(_));
        (self.limits().deadline_aware && has_tenant)
            .then(|| (tenant, self.clock.now().seconds_since(arrival)))
    }

    /// Why a request that never ran was rejected, if it has been. The request is then gone.
    #[inline]
    pub(crate) fn take_rejection(&mut self, id: RequestId) -> Option<Dismissal> {
        self.requests.dismissal(id).inspect(|_| self.requests.remove(id))
    }

    /// Why the request was rejected or revoked, if it has been.
    #[inline]
    pub(crate) fn dismissal(&self, id: RequestId) -> Option<Dismissal> {
        self.requests.dismissal(id)
    }

    /// The owner gives up a request whose slot or rejection it has not taken.
    pub(crate) fn cancel(&mut self, id: RequestId, out: &mut Events) {
        self.hung_up(id);
        if let Some(from) = self.withdraw(id, out) {
            out.push(Kind::Cancelled { from }, self.labels_of(id));
        }
        self.requests.remove(id);
        self.dispatch(out);
    }

    /// Releases what a request holds that has not begun to run, and says what that was.
    fn withdraw(&mut self, id: RequestId, out: &mut Events) -> Option<Claim> {
        match self.requests[id] {
            Request {
                stage: Stage::Waiting,
                entry: Some(entry),
                tenant,
                cost,
                is_standing,
                ..
            } => {
                *self.tenants.standing_mut(tenant) -= u32::from(is_standing);
                self.requests.clear_deadline(id);
                self.queue.withdraw(entry, self.tenants.owner(tenant).flows);
                self.tenants.withdraw(tenant, cost, &self.clock);
                if self.may_leave_slots_free() {
                    self.wide.release(id, &mut self.slots);
                    self.review_rates(tenant, Some(1));
                }
                Some(Claim::Place)
            }
            Request { stage: Stage::Granted { .. }, tenant, cost, .. } => {
                if self.rates.is_in_use() {
                    self.rates.correct(
                        tenant,
                        Demand::default(),
                        Demand::one(cost),
                        self.clock.now(),
                    );
                    self.review_rates(tenant, None);
                }
                self.vacate(id, None, out);
                Some(Claim::Slot)
            }
            _ => None,
        }
    }

    /// Rejects a request that has not begun to run.
    fn reject(&mut self, id: RequestId, reason: Reason, out: &mut Events) {
        let Request { tenant, lane, entry, is_standing, .. } = self.requests[id];
        if is_standing {
            return self.park(id, out);
        }
        let Tenant { name, config, .. } = &self.tenants[tenant];
        self.rejections.count(self.tenants.hash(name), name, self.clock.period());
        if matches!(reason, Reason::TimedOut | Reason::QueueFull) {
            let group = entry.and_then(|entry| self.queue.group_of(entry));
            self.shed.count(name, lane.class(), || describe(name, config, group, &self.config));
        }
        if let Some(from) = self.withdraw(id, out) {
            self.dismiss(id, reason, Kind::Rejected { from, reason }, out);
        }
    }

    /// Takes the slot of a running request back.
    fn revoke(&mut self, id: RequestId, reason: Reason, outcome: Outcome, out: &mut Events) {
        self.conclude(id, outcome, out);
        self.vacate(id, self.requests[id].metered(), out);
        self.dismiss(id, reason, Kind::Revoked { reason }, out);
    }

    fn dismiss(&mut self, id: RequestId, reason: Reason, kind: Kind, out: &mut Events) {
        let Request { tenant, lane, arrival, cost, .. } = self.requests[id];
        let verdict = self.verdict(reason, Some(tenant), lane, cost);
        let (tenant, waited) =
            (self.tenants[tenant].name.clone(), Wait::between(arrival, self.clock.now()));
        self.requests.dismiss(id, Dismissal { verdict, tenant, waited });
        out.push_and_wake(kind, self.labels_of(id), id);
    }

    fn verdict(
        &mut self,
        reason: Reason,
        tenant: Option<TenantId>,
        lane: LaneId,
        cost: u64,
    ) -> Verdict {
        let now = self.clock.now();
        if let Some(id) = tenant.filter(|&id| {
            reason.is_retryable()
                && (self.tenants[id].is_over_rate || reason == Reason::RateLimited)
        }) {
            let at =
                self.rates.tenant_ready_at(id, self.ahead_of(id, lane.class(), None), cost, now);
            return retry::exactly(
                reason,
                lane.class(),
                at.max(self.rates.partition_ready_at(cost, now)).since(now),
            );
        }
        let tenant = tenant.map(|id| &self.tenants[id]);
        let equal_share = self.slots.ceiling() as f32 / self.tenants.waiting().max(1) as f32;
        let own_hold = tenant.and_then(|tenant| tenant.usage.typical_hold_micros());
        let backlog = Backlog {
            queued: tenant.map_or(0, |tenant| tenant.queued),
            slots: equal_share.max(tenant.map_or(0.0, |tenant| tenant.in_flight as f32)),
            hold_micros: own_hold.unwrap_or(self.queue.typical_hold_micros(lane) as f32),
        };
        let advice = self.retry.verdict(reason, lane.class(), backlog);
        let held =
            self.rates.held_until().map(|at| retry::exactly(reason, lane.class(), at.since(now)));
        held.filter(|held| held.retry_after_millis > advice.retry_after_millis).unwrap_or(advice)
    }

    // Running requests.

    /// The request's id, if it has not ended.
    pub(crate) fn resolve(&self, request: RequestRef) -> Option<RequestId> {
        self.requests.resolve(request)
    }

    /// Adds to the cost that a running request is known to have had. That is progress too, once the
    /// response has begun.
    pub(crate) fn meter(&mut self, id: RequestId, cost: u64) {
        self.restart_idle_time(id);
        if let Some(change) = self.requests.meter(id, cost) {
            self.recharge(id, change);
        }
    }

    /// Makes the cost final, unless it is already. The slot stays held.
    pub(crate) fn conclude(&mut self, id: RequestId, outcome: Outcome, out: &mut Events) {
        let Some(change) = self.requests.conclude(id, outcome) else { return };
        if outcome == Outcome::Refunded && self.rates.is_in_use() {
            self.rates.return_request(self.requests[id].tenant, self.clock.now());
        }
        self.recharge(id, change);
        let settled = Kind::Settled { cost: change.after };
        out.push(
            if outcome == Outcome::Refunded { Kind::Refunded } else { settled },
            self.labels_of(id),
        );
    }

    #[inline]
    fn recharge(&mut self, id: RequestId, change @ CostChange { before, after, .. }: CostChange) {
        if self.rates.is_in_use() {
            self.correct_tokens(id, change);
        }
        if self.config.charge() == Charge::Cost {
            let request = &self.requests[id];
            if let Some(entry) = request.entry {
                self.queue.recharge(entry, before, after, request.provisional_cost());
            }
            let usage = self.tenants.usage_mut(request.tenant);
            usage.update(&self.clock);
            usage.add_cost(after as i64 - before as i64);
        }
    }

    #[inline(never)]
    fn correct_tokens(&mut self, id: RequestId, change: CostChange) {
        let Request { tenant, cost, .. } = self.requests[id];
        let (returned, taken) = change.billed(cost);
        let [taken, returned] = [taken, returned].map(|cost| Demand { requests: 0, cost });
        let now = self.clock.now();
        // Observe mode runs up no more debt than one request's.
        if !self.limits().observe || self.can_afford(tenant, 1) {
            self.rates.correct(tenant, taken, returned, now);
        }
        self.review_rates(tenant, None);
    }

    /// As `conclude`, for a request that goes on running. Tokens that come back are put to use.
    pub(crate) fn conclude_early(&mut self, id: RequestId, outcome: Outcome, out: &mut Events) {
        self.conclude(id, outcome, out);
        if self.rates.is_in_use() {
            self.dispatch(out);
        }
    }

    /// An upstream has refused a running request for its rate. `grant` is known while the request is timed.
    pub(crate) fn rate_limited(
        &mut self,
        id: RequestId,
        scope: Scope,
        pause: Option<Duration>,
        grant: Option<Grant>,
        out: &mut Events,
    ) {
        let Request { stage: Stage::Running(_), tenant, .. } = self.requests[id] else { return };
        let (pause, now) = (
            pause.filter(|pause| !pause.is_zero()).map(|pause| pause.min(LONGEST_PAUSE)),
            self.clock.now(),
        );
        match (scope, pause) {
            (Scope::Partition, Some(pause)) => self.rates.pause_partition(now.plus(pause)),
            (Scope::Tenant, Some(pause)) => {
                self.rates.pause_tenant(tenant, &self.tenants[tenant].name, now.plus(pause));
                self.review_rates(tenant, None);
            }
            (_, None) => {}
        }
        if let Some(Grant { serial, at: started, .. }) = grant.filter(|_| scope == Scope::Partition)
        {
            self.rates.refused(Refusal { serial, started, pause }, now);
        }
        out.push(Kind::UpstreamRefusal, self.labels_of(id));
        self.conclude_early(id, Outcome::Refunded, out);
    }

    /// The response has begun, or gone on. The request is safe from preemption, and its idle time
    /// starts again. This needs a tick only under an idle timeout. Returns whether it is running.
    pub(crate) fn progress(&mut self, id: RequestId) -> bool {
        let is_running = self.requests.begin_response(id);
        if is_running {
            self.shield(id);
            self.restart_idle_time(id);
        }
        is_running
    }

    fn restart_idle_time(&mut self, id: RequestId) {
        if self.requests.can_go_idle(id) {
            if self.limits().has_idle_timeout() {
                self.enter_deferred();
            }
            self.requests.set_idle_deadline(id, self.clock.now().plus(self.limits().idle_timeout));
        }
    }

    fn shield(&mut self, id: RequestId) {
        if let (true, Some(entry)) = (self.requests.shield(id), self.requests[id].entry) {
            self.queue.shield(entry);
        }
    }

    /// Adds a guard to a running request, which must be `release`d too. The slot is then never taken
    /// back, because the work is out of the layer's reach. This needs no tick.
    pub(crate) fn add_guard(&mut self, id: RequestId) -> bool {
        let is_running = self.requests.add_guard(id);
        if is_running {
            self.shield(id);
        }
        is_running
    }

    /// One holder lets go. The last frees the slot.
    #[inline]
    pub(crate) fn release(&mut self, id: RequestId, holder: Holder, out: &mut Events) {
        if !self.requests.let_go(id, holder) {
            return self.restart_idle_time(id);
        }
        let change = self.requests.conclude(id, Outcome::Unsettled);
        change.into_iter().for_each(|change| self.recharge(id, change));
        // A revoked request has no slot left to free.
        if let Some(cost) = self.requests[id].metered() {
            out.push(Kind::Released { settled: change.map(|_| cost) }, self.labels_of(id));
            self.vacate(id, Some(cost), out);
        }
        self.requests.remove(id);
        self.dispatch(out);
    }

    /// Frees a request's slot. `final_cost` is `None` if it never ran.
    #[inline]
    fn vacate(&mut self, id: RequestId, final_cost: Option<u64>, out: &mut Events) {
        let Request { tenant, lane, cost, slots, entry, turn, .. } = self.requests[id];
        if slots > 1 {
            out.push_widened(1 - i32::from(slots), self.labels_of(id));
        }
        self.slots.vacate(lane.class(), slots, turn);
        self.tenants.finish(tenant, slots, self.slot_time_rate(cost, slots), &self.clock);
        let Some(entry) = entry else { return self.requests.undefer(id) };
        self.requests.clear_deadline(id);
        let held_micros = self.queue.finish(entry, final_cost);
        if held_micros > 0 {
            self.tenants.usage_mut(tenant).observe_hold(held_micros);
        }
        self.update_eligibility(tenant);
    }

    /// The usage that a running request adds for each microsecond.
    #[inline]
    fn slot_time_rate(&self, cost: u64, slots: u16) -> u64 {
        match self.config.charge() {
            Charge::SlotTime => (cost * u64::from(slots)).min(MAX_COST),
            Charge::Cost => 0,
        }
    }

    // Backlogs outside the process.

    pub(crate) fn open_backlog(&mut self) -> BacklogId {
        self.backlogs.open()
    }

    /// The backlog must have no ready tenant, no call and no claim.
    pub(crate) fn close_backlog(&mut self, id: BacklogId) {
        self.backlogs.close(id);
    }

    /// Ends the readiness of some more of the backlog's tenants, and gives their tickets, or `None` after the last.
    pub(crate) fn take_ready_step(
        &mut self,
        id: BacklogId,
        cursor: &mut Cursor,
        out: &mut Events,
    ) -> Option<Vec<Ticket>> {
        let (tickets, changes): (Vec<_>, Vec<_>) =
            self.backlogs.take_step(id, cursor, BATCH)?.into_iter().unzip();
        changes.into_iter().for_each(|change| self.apply(change, out));
        self.dispatch(out);
        Some(tickets)
    }

    pub(crate) fn mark_ready(
        &mut self,
        backlog: BacklogId,
        ticket: Ticket,
        out: &mut Events,
    ) -> bool {
        let is_marked =
            self.backlogs.mark(backlog, ticket).map(|change| self.apply(change, out)).is_some();
        self.dispatch(out);
        is_marked
    }

    fn apply(&mut self, Change { withdraw, offer }: Change, out: &mut Events) {
        if let Some(id) = withdraw {
            self.withdraw(id, out);
            self.requests.remove(id);
        }
        offer.into_iter().for_each(|ready| self.offer(ready, out));
    }

    /// Puts a ready tenant's standing request in the queue.
    fn offer(&mut self, ready: ReadyId, out: &mut Events) {
        if !self.closed {
            self.enter_deferred();
            let ticket = self.backlogs.ticket(ready);
            let arrival = self.identify(&ticket, out);
            if ticket.slots > 1 {
                self.wide.begin_use();
            }
            let id = self.add_to_queue(&arrival, true).id;
            self.requests.set_standing(id, true);
            self.backlogs.offered(ready, id);
        }
    }

    /// Takes a standing request out of the queue, or takes back its slot.
    fn park(&mut self, id: RequestId, out: &mut Events) {
        if self.withdraw(id, out) == Some(Claim::Slot) {
            out.push(Kind::Cancelled { from: Claim::Slot }, self.labels_of(id));
        }
        self.requests.remove(id);
        self.backlogs.park(id).into_iter().for_each(|call| out.wake_call(call));
    }

    /// Returns whether there was a parked tenant that somebody is asking for.
    #[inline(never)]
    fn unpark(&mut self, order: Order, out: &mut Events) -> bool {
        self.backlogs.unpark(order).map(|ready| self.offer(ready, out)).is_some()
    }

    fn grant_turn(&mut self, choice: Choice, out: &mut Events) {
        let id = choice.offer.request;
        *self.tenants.standing_mut(self.requests[id].tenant) -= 1;
        self.grant(choice, out);
        self.requests.set_deadline(id, self.clock.now().plus(TURN_GRACE));
        if let Some((call, offer)) = self.backlogs.grant(id) {
            out.wake_call(call);
            self.apply(Change { withdraw: None, offer }, out);
        }
    }

    /// The owner must `remove_call` it.
    pub(crate) fn add_call(&mut self, backlog: BacklogId) -> CallId {
        self.backlogs.add_call(backlog)
    }

    pub(crate) fn next_turn(&mut self, call: CallId, out: &mut Events) -> NextTurn {
        if self.closed {
            return NextTurn::Closed;
        }
        if self.backlogs.granted(call).is_none() {
            self.backlogs.set_asking(call, true);
            self.dispatch(out);
        }
        let Some((id, claim, ticket)) = self.backlogs.collect(call) else {
            return NextTurn::Pending;
        };
        self.requests.set_standing(id, false);
        NextTurn::Granted { request: self.requests.reference(id), claim, ticket: Box::new(ticket) }
    }

    pub(crate) fn remove_call(&mut self, call: CallId, out: &mut Events) {
        self.backlogs.granted(call).into_iter().for_each(|id| self.park(id, out));
        self.backlogs.remove_call(call);
        self.dispatch(out);
    }

    /// A turn has been used or given up. `request` is its request, unless that goes on as a job.
    pub(crate) fn end_claim(
        &mut self,
        claim: ClaimRef,
        result: ClaimResult,
        request: Option<RequestId>,
        out: &mut Events,
    ) {
        let change = self.backlogs.end_claim(claim, result);
        self.apply(change, out);
        if let Some(id) = request {
            self.conclude(id, Outcome::Refunded, out);
            if self.requests[id].metered().is_some() {
                out.push(Kind::Released { settled: None }, self.labels_of(id));
                self.rates.return_request_to_partition(self.clock.now());
                // A claim that keeps failing must cost slot time, or its tenant would always be next.
                self.vacate(id, (result == ClaimResult::Abandoned).then_some(0), out);
            }
            self.requests.remove(id);
        }
        self.dispatch(out);
    }

    // Changes from outside. Those that return a `bool` are steps, and say whether to call again.

    /// Puts a new policy in force, and returns the old one. It takes the place of a tick, whose events
    /// would be counted under the wrong labels. Follow it with `reconfigure_step`, and then with
    /// `set_adaptive_ceiling`, which puts any new capacity to use under the new weights.
    pub(crate) fn reconfigure(
        &mut self,
        rules: Arc<Rules>,
        limits: Limits,
        now: Time,
    ) -> (Arc<Rules>, Reconfiguration) {
        self.advance(now);
        self.enter_deferred();
        self.queue.declare_profiles(&rules);
        self.queue.share_profiles(limits.share_profiles);
        self.slots.configure(&limits, self.slots.ceiling());
        self.rates.configure(&limits, self.clock.now());
        let requests = (limits.idle_timeout != self.limits().idle_timeout).then(Cursor::default);
        (self.config.replace(rules, limits), Reconfiguration { requests, ..Default::default() })
    }

    pub(crate) fn reconfigure_step(
        &mut self,
        progress: &mut Reconfiguration,
        out: &mut Events,
    ) -> bool {
        let tenants = self.tenants.scan(&mut progress.tenants, BATCH);
        tenants.iter().flatten().for_each(|&id| self.refresh_tenant(id, out));
        let requests =
            progress.requests.as_mut().and_then(|cursor| self.requests.scan(cursor, BATCH));
        requests.iter().flatten().for_each(|&id| self.restart_idle_time(id));
        let has_groups = self.queue.reweigh_groups(&mut progress.groups, BATCH, &self.config);
        tenants.is_some() || requests.is_some() || has_groups
    }

    fn refresh_tenant(&mut self, id: TenantId, out: &mut Events) {
        let Tenant { name, config, .. } = &self.tenants[id];
        let config = self.config.refresh(name, config, out);
        self.set_tenant_config(id, config);
    }

    /// Applies the settings to the tenant's waiting requests too, which may let some of them run.
    fn set_tenant_config(&mut self, id: TenantId, config: TenantConfig) {
        self.tenants.set_config(id, config);
        self.queue.reweigh_tenant(&self.tenants.owner(id), &self.config);
        self.update_rates(id);
        self.update_eligibility(id);
    }

    fn update_rates(&mut self, id: TenantId) {
        let Tenant { name, config, .. } = &self.tenants[id];
        if config.has_rates || self.rates.is_in_use() {
            self.rates.set_rates(id, name, self.config.rates(name, config), self.clock.now());
            self.review_rates(id, None);
        }
    }

    pub(crate) fn set_adaptive_ceiling(&mut self, ceiling: Option<usize>, out: &mut Events) {
        self.slots.configure(self.config.limits(), ceiling.unwrap_or(usize::MAX));
        self.dispatch(out);
    }

    /// Says whether the next ceiling is only an experiment, which no request is preempted for.
    pub(crate) fn set_tentative(&mut self, is_tentative: bool) {
        self.slots.set_tentative(is_tentative);
    }

    /// Service from now on counts at the scaled weights. It takes time in proportion to the names listed.
    pub(crate) fn set_weight_factors(&mut self, new: &WeightFactors, out: &mut Events) {
        let old = self.config.set_weight_factors(new.clone());
        for name in old.tenants.keys().chain(new.tenants.keys()) {
            self.tenants.get(name).into_iter().for_each(|id| self.refresh_tenant(id, out));
        }
        for name in old.groups.keys().chain(new.groups.keys()) {
            self.queue.reweigh_group(name, &self.config);
        }
    }

    /// It takes time in proportion to the names listed.
    pub(crate) fn set_cap_shares(&mut self, new: &CapShares, out: &mut Events) {
        let old = self.config.set_cap_shares(new.clone());
        for name in old.tenants.keys().chain(new.tenants.keys()) {
            self.tenants.get(name).into_iter().for_each(|id| self.refresh_tenant(id, out));
        }
        self.dispatch(out);
    }

    /// It applies with the next ceiling.
    pub(crate) fn set_spare_share(&mut self, share: Option<SpareSlots>) {
        self.slots.set_spare_share(share);
    }

    /// While there are peers, the use of each rate is kept for `take_rate_use`.
    pub(crate) fn set_peers(&mut self, peers: Option<Peers>) {
        self.rates.set_peers(peers);
    }

    /// How much some more tenants' rates need an exchange with the peers, or `None` after the last.
    pub(crate) fn rate_urgency_step(&mut self, cursor: &mut Cursor) -> Option<Vec<(Name, f64)>> {
        let tenants = self.tenants.scan(cursor, 2 * BATCH).filter(|_| self.rates.is_in_use())?;
        let urgency = |id| {
            let urgency = self.rates.urgency(Some(id), self.clock.now())?;
            Some((self.tenants[id].name.clone(), urgency))
        };
        Some(tenants.into_iter().filter_map(urgency).collect())
    }

    /// What a tenant, or else the partition, has taken since the last call.
    pub(crate) fn take_rate_use(&mut self, tenant: Option<&Name>) -> Option<RateUse> {
        let owner = tenant.map_or(Some(None), |name| self.tenants.get(name).map(Some))?;
        self.rates.urgency(owner, self.clock.now())?;
        self.rates.take_use(owner, self.clock.now())
    }

    /// Takes in the peers' answer to `take_rate_use`. Follow it with `resume`.
    pub(crate) fn learn_rate_use(&mut self, tenant: Option<&Name>, answer: &RateUse) {
        let Some(owner) = tenant.map_or(Some(None), |name| self.tenants.get(name).map(Some)) else {
            return;
        };
        self.rates.learn(owner, answer, self.clock.now());
        owner.into_iter().for_each(|id| _ = self.review_rates(id, None));
    }

    /// Sets or lifts a tenant's override, and returns how many requests the tenant has waiting. Follow
    /// it with `evict_step` if those are to go, and then with `resume`.
    pub(crate) fn set_override(
        &mut self,
        name: &Name,
        throttle: Option<Throttle>,
        out: &mut Events,
    ) -> usize {
        let tenant = self.replace_override(name, throttle, out);
        if tenant.is_none() && throttle.is_some() {
            // The name may be misspelt. Tenants beyond this batch are checked at their next request.
            for id in self.tenants.scan(&mut Cursor::default(), BATCH).into_iter().flatten() {
                let seen = &self.tenants[id].name;
                if seen.as_bytes().eq_ignore_ascii_case(name.as_bytes()) {
                    self.config.check_case(seen, out);
                }
            }
        }
        tenant.map_or(0, |id| self.tenants[id].queued as usize)
    }

    /// Fills the slots that a change has made available.
    pub(crate) fn resume(&mut self, out: &mut Events) -> bool {
        self.dispatch(out);
        self.is_mid_dispatch
    }

    fn replace_override(
        &mut self,
        name: &Name,
        throttle: Option<Throttle>,
        out: &mut Events,
    ) -> Option<TenantId> {
        self.config.set_override(name, throttle);
        self.tenants.get(name).inspect(|&id| self.refresh_tenant(id, out))
    }

    /// Rejects some of a tenant's waiting requests, and takes them off `left`.
    pub(crate) fn evict_step(
        &mut self,
        tenant: &Name,
        reason: Reason,
        left: &mut usize,
        out: &mut Events,
    ) -> bool {
        let Some(tenant) = self.tenants.get(tenant) else { return false };
        for _ in 0..BATCH.min(*left) {
            let Some(id) = self.queue.any_waiting(&self.tenants[tenant].flows) else {
                return false;
            };
            self.reject(id, reason, out);
            *left -= 1;
        }
        *left > 0
    }

    /// Rejects every request that arrives from now on, and some of those that wait.
    pub(crate) fn close_step(&mut self, cursor: &mut Cursor, out: &mut Events) -> bool {
        self.closed = true;
        std::iter::from_fn(|| self.backlogs.dismiss_call()).for_each(|call| out.wake_call(call));
        for id in self.requests.scan(cursor, BATCH).into_iter().flatten() {
            if matches!(self.requests[id].stage, Stage::Waiting) {
                self.reject(id, Reason::Closed, out);
            }
        }
        self.queue.len() > 0
    }

    // Forgetting tenants.

    /// Ends an operation. Tenants are forgotten only here, in a tick and on adding one, so that no
    /// id goes stale while an operation holds it.
    #[inline]
    pub(crate) fn trim(&mut self) {
        if self.is_overfull(0) {
            self.forget_step();
        }
    }

    /// Forgets some tenants that are too many, or have been idle for long.
    #[inline(never)]
    pub(crate) fn forget_step(&mut self) -> bool {
        (0..BATCH / 2).all(|_| self.forget_one(0))
    }

    /// Whether tenants must be forgotten before `extra` more are added. Flows count too, since one
    /// tenant can have many.
    #[inline]
    fn is_overfull(&self, extra: usize) -> bool {
        let limit = self.limits().max_tracked_tenants;
        self.tenants.len() + extra > limit || self.queue.flow_count() > limit.saturating_mul(4)
    }

    fn forget_one(&mut self, extra: usize) -> bool {
        let is_overfull = self.is_overfull(extra);
        match self.tenants.next_eviction(is_overfull, &self.clock, |flows| self.queue.debt(flows)) {
            Eviction::Forget(id) => {
                self.queue.forget(self.tenants.owner(id).flows);
                self.rates.forget(id, &self.tenants[id].name, self.clock.now());
                self.tenants.remove(id);
                true
            }
            Eviction::Spared => true,
            Eviction::Done => false,
        }
    }

    // Readings.

    #[inline]
    pub(crate) fn now(&self) -> Time {
        self.clock.now()
    }

    #[inline]
    pub(crate) fn limits(&self) -> &Limits {
        self.config.limits()
    }

    pub(crate) fn rules(&self) -> &Arc<Rules> {
        self.config.rules()
    }

    pub(crate) fn is_closed(&self) -> bool {
        self.closed
    }

    /// The time since a request was last let in or queued, if one ever was.
    pub(crate) fn quiet_for(&self) -> Option<Duration> {
        self.clock.last_arrival().map(|at| self.clock.now().since(at))
    }

    pub(crate) fn ceiling(&self) -> usize {
        self.slots.ceiling()
    }

    /// The least ceiling under which `load` slots can be in use, beside the reservations that are idle now.
    pub(crate) fn ceiling_for(&self, load: usize) -> usize {
        self.slots.ceiling_for(self.limits(), load)
    }

    /// How many slots headroom and reservations may be keeping from the requests that wait.
    pub(crate) fn kept_free(&self) -> usize {
        self.slots.kept_free().min(self.limits().capacity)
    }

    pub(crate) fn classes(&self) -> PerClass<Occupancy> {
        PerClass::from_fn(|class| Occupancy {
            in_flight: self.slots.class_in_flight(class),
            queued: self.queue.class_places(class),
        })
    }

    #[inline]
    pub(crate) fn occupancy(&self) -> Occupancy {
        Occupancy { in_flight: self.slots.in_flight(), queued: self.queue.places() }
    }

    /// Whether a request waits, or a tenant is ready.
    #[inline]
    pub(crate) fn is_anyone_waiting(&self) -> bool {
        self.queue.places() > 0 || (self.queue.len() > 0 && self.backlogs.is_any_asked_for())
    }

    /// How many requests have been rejected because they could not have been answered in time.
    pub(crate) fn rejected_early(&self) -> u64 {
        self.rejected_early
    }

    pub(crate) fn tracked_tenants(&self) -> usize {
        self.tenants.len()
    }

    /// The tenants that were turned away most lately, or would have been, and how often.
    pub(crate) fn recent_setbacks(&mut self) -> NameMap<Setbacks> {
        self.observations.with(&mut self.rejections, self.clock.period())
    }

    /// For how long a tenant's rates, or else the partition's, would hold a request back.
    pub(crate) fn rate_limited_for(&mut self, tenant: Option<&Name>) -> Option<Duration> {
        let now = self.clock.now();
        let at = match tenant.map(|name| self.tenants.get(name)) {
            Some(id) => self.rates.next_start_of(id?, now),
            None => {
                self.rates.held_until().unwrap_or(now).max(self.rates.partition_ready_at(1, now))
            }
        };
        (at > now).then(|| at.since(now))
    }

    /// The requests a second that the partition has learned to keep to.
    pub(crate) fn learned_rate(&self) -> Option<f64> {
        self.rates.pace(self.clock.now())
    }

    #[cfg(feature = "http")]
    pub(crate) fn quotas_of_tenant(&mut self, tenant: &Name) -> Vec<Quota> {
        self.tenants
            .get(tenant)
            .map(|id| self.rates.quotas(id, self.clock.now()))
            .unwrap_or_default()
    }

    #[cfg(feature = "http")]
    pub(crate) fn quotas_of_request(&mut self, id: RequestId) -> Vec<Quota> {
        let Request { stage: Stage::Running(_), tenant, .. } = self.requests[id] else {
            return Vec::new();
        };
        self.rates.quotas(tenant, self.clock.now())
    }

    /// What each of the tenant's named subtenants holds.
    pub(crate) fn subtenants(&self, tenant: &Name) -> NameMap<Occupancy> {
        let flows = self.tenants.get(tenant).map(|id| &self.tenants[id].flows);
        flows.map(|flows| self.queue.subtenants(flows)).unwrap_or_default()
    }

    /// The requests that were shed since the last call, by tenant.
    pub(crate) fn take_shed(&mut self) -> NameMap<TenantReport> {
        self.shed.take()
    }

    /// Reports on some more tenants, or returns `None` after the last.
    pub(crate) fn report_step(
        &mut self,
        cursor: &mut Cursor,
        with_idle: bool,
    ) -> Option<Vec<TenantReport>> {
        self.enter_deferred();
        let tenants = self.tenants.scan(cursor, 2 * BATCH)?.into_iter().map(|id| &self.tenants[id]);
        let reports = tenants.filter(|tenant| with_idle || !tenant.is_idle()).map(|tenant| {
            let (mut usage, group) = (tenant.usage, self.queue.newest_group(&tenant.flows));
            usage.update(&self.clock);
            let (cost, count) = match tenant.in_flight {
                0 => (tenant.queued_cost, tenant.queued),
                slots => (usage.load(), slots),
            };
            TenantReport {
                classes: self.queue.classes(&tenant.flows),
                is_over_rate: tenant.is_over_rate,
                is_held_back: tenant.in_flight
                    >= tenant.holding_for_next(tenant.config.max_in_flight).cap,
                mean_cost: (cost > 0).then(|| cost as f64 / f64::from(count)),
                in_flight: tenant.in_flight as usize,
                queued: tenant.places() as usize,
                // A ready tenant's demand is unknown, so it asks for twice what it has.
                shed: if tenant.standing > 0 { tenant.in_flight.max(1) as usize } else { 0 },
                usage: usage.used(),
                mean_wait: usage.mean_wait(),
                ..describe(&tenant.name, &tenant.config, group, &self.config)
            }
        });
        Some(reports.collect())
    }

    #[inline]
    fn labels(&self, tenant: &TenantConfig, lane: LaneId) -> Labels {
        self.config.labels(tenant, lane.class(), self.queue.profile_label(lane))
    }

    #[inline]
    fn labels_of(&self, id: RequestId) -> Labels {
        let Request { tenant, lane, .. } = self.requests[id];
        self.labels(&self.tenants[tenant].config, lane)
    }
}

//! Where each request is, and whose it is. Each method moves one request or tenant, and keeps the tables
//! in step with each other. None of them decides who may start.

use std::sync::Arc;
use std::time::Duration;

use super::clock::{Clock, Time, Wait};
use super::config::{Config, Resolved, TenantConfig};
use super::event::{Events, Held, Kind, Labels};
use super::granter::{Candidate, Stance, Tokens};
use super::ids::{EntryId, LaneId, Pick, RequestId, TenantId};
use super::queue::{Allotment, Choice, Eligibility, Exposure, NewEntry, Queue, TenantFlows};
use super::requests::{
    COLLECTION_GRACE, CostChange, Dismissal, Grant, NewRequest, Request, RequestRef, Requests,
};
use super::routes::{RouteId, Routes};
use super::store::NameHash;
use super::tenants::{Eviction, Tenant, Tenants};
use super::{Admitted, BATCH};
use crate::name::Name;
use crate::policy::{Charge, Limits, Rules};
use crate::rate::Scarcity;
use crate::rejection::{Reason, Verdict};
use crate::ticket::{Class, MAX_COST, Ticket};

/// Where a ticket belongs. Working it out adds no tenant, so a rejection leaves none behind.
#[derive(Clone, Copy)]
pub(super) struct Arrival<'a> {
    pub(super) ticket: &'a Ticket,
    pub(super) hash: NameHash,
    pub(super) tenant: Option<TenantId>,
    pub(super) config: TenantConfig,
    /// Whether the tenant's record has yet to get this config.
    pub(super) is_changed: bool,
    pub(super) has_unknown_tier: bool,
    pub(super) lane: LaneId,
    pub(super) route: Option<RouteId>,
}

/// Invariant: a request that holds a place or a slot has an entry in `queue`, and counts for its tenant.
pub(super) struct Ledger {
    pub(super) config: Config,
    pub(super) clock: Clock,
    pub(super) tenants: Tenants,
    pub(super) routes: Routes,
    pub(super) requests: Requests,
    pub(super) queue: Queue,
    /// The tenants that have been added since some were last forgotten.
    new_tenants: usize,
}

impl Ledger {
    pub(super) fn new(rules: Arc<Rules>, limits: Limits, seed: u64) -> Self {
        Self {
            clock: Clock::default(),
            tenants: Tenants::new(seed),
            routes: Routes::default(),
            requests: Requests::new(),
            queue: Queue::new(&rules, &limits, seed),
            config: Config::new(rules, limits),
            new_tenants: 0,
        }
    }

    pub(super) fn limits(&self) -> &Limits {
        self.config.limits()
    }

    pub(super) fn advance(&mut self, now: Time) {
        self.queue.advance(self.clock.now(), now);
        self.clock.advance(now);
    }

    pub(super) fn next_deadline(&self) -> Time {
        let housekeeping = self.config.next_override_expiry().min(self.tenants.next_sweep());
        self.requests.next_deadline().min(housekeeping)
    }

    // Before a decision.

    pub(super) fn identify<'a>(&mut self, ticket: &'a Ticket, out: &mut Events) -> Arrival<'a> {
        let route = self.limits().has_routes().then(|| self.routes.find(ticket, self.clock.now()));
        Arrival { route, ..self.identify_tenant(ticket, out) }
    }

    /// As `identify`, without the route.
    pub(super) fn identify_tenant<'a>(
        &mut self,
        ticket: &'a Ticket,
        out: &mut Events,
    ) -> Arrival<'a> {
        let hash = self.tenants.hash(&ticket.tenant);
        let tenant = self.tenants.find(hash, &ticket.tenant);
        let (config, is_changed, has_unknown_tier) = match tenant.map(|id| &self.tenants[id].config)
        {
            Some(known) if self.config.matches(known, ticket) => (*known, false, false),
            known => {
                let Resolved { config, has_unknown_tier } = self.config.resolve(ticket, known, out);
                (config, known != Some(&config), has_unknown_tier)
            }
        };
        let lane = self.queue.lane(self.config.profile(ticket), ticket.class.min(config.max_class));
        Arrival { ticket, hash, tenant, config, is_changed, has_unknown_tier, lane, route: None }
    }

    pub(super) fn timeout(&self, arrival: &Arrival) -> Duration {
        self.config.timeout(arrival.ticket, arrival.lane.class())
    }

    /// A new request, as the granter sees it.
    pub(super) fn applicant(&self, arrival: &Arrival, may_wait: bool) -> Candidate {
        let Arrival { ticket, ref config, lane, route, .. } = *arrival;
        let tenant = arrival.tenant.map(|id| &self.tenants[id]);
        let ahead = tenant.filter(|_| config.has_rates || tenant.is_some_and(|it| it.is_over_rate));
        let stance = Stance::Arriving {
            longest_wait: may_wait.then(|| self.timeout(arrival)),
            may_queue: self.limits().queue_budget > 0,
            is_blocked: config.blocked,
            rejects_over_rate: config.rejects_over_rate,
            ahead: ahead.map_or(Tokens::default(), |tenant| {
                self.ahead_of(tenant, lane.class(), ticket.subtenant.as_ref())
            }),
            is_contended: self.queue.is_contended(),
            has_rivals: lane.limit().is_some_and(|limit| self.queue.waiting_under(limit) > 0),
        };
        let presence = tenant.filter(|_| lane.limit().is_some());
        Candidate {
            stance,
            lane,
            route,
            tenant: arrival.tenant,
            holding: Tenant::holding(tenant, config.max_in_flight),
            presence: presence.map_or(0, |it| self.queue.presence(&it.flows, lane)),
            weight: config.weight(),
            cost: ticket.cost,
            slots: ticket.slots,
        }
    }

    /// The request whose turn it is, as the granter sees it.
    pub(super) fn contender(&self, Choice { offer, pick, class }: Choice) -> Candidate {
        let Request { tenant: id, lane, route, cost, slots, .. } = self.requests[offer.request];
        let tenant = &self.tenants[id];
        let presence = lane.limit().map(|_| self.queue.presence(&tenant.flows, lane) - 1);
        Candidate {
            stance: Stance::InTurn { pick, may_preempt: self.limits().may_preempt(class) },
            lane,
            route,
            tenant: Some(id),
            holding: Tenant::holding(Some(tenant), tenant.config.max_in_flight),
            presence: presence.unwrap_or_default(),
            weight: tenant.config.weight(),
            cost,
            slots,
        }
    }

    /// What the tenant has waiting that would take its tokens before a new request. The cost is an average.
    pub(super) fn ahead_of(
        &self,
        tenant: &Tenant,
        class: Class,
        subtenant: Option<&Name>,
    ) -> Tokens {
        let Tenant { queued: queued @ 1.., standing, queued_cost, ref flows, ref config, .. } =
            *tenant
        else {
            return Tokens::default();
        };
        // Where nothing may wait for tokens, every waiting request has a claim to its own.
        let requests = match config.rejects_over_rate {
            true => queued,
            false => self.queue.ahead_of(flows, class, subtenant),
        };
        // A ready tenant may never be asked for its turn.
        let requests = requests.saturating_sub(standing);
        let cost = u128::from(queued_cost) * u128::from(requests) / u128::from(queued);
        Tokens { requests: requests.into(), cost: cost as u64 }
    }

    /// Why the request cannot wait without displacing another, if it cannot.
    pub(super) fn lack_of_place(&self, arrival: &Arrival) -> Option<Reason> {
        if arrival.tenant.map_or(0, |id| self.tenants[id].places()) >= arrival.config.max_queued {
            return Some(Reason::TenantQueueFull);
        }
        (self.queue.places() >= self.limits().queue_budget).then_some(Reason::QueueFull)
    }

    /// Whether the request's tenant has so little of a full queue that it is likely to get a place.
    pub(super) fn would_displace(&self, arrival: &Arrival) -> bool {
        let places = arrival.tenant.map_or(0, |id| self.tenants[id].places());
        self.limits().displacement
            && places < arrival.config.max_queued
            && 2 * (places as usize + 1) < self.queue.places()
    }

    /// The request to displace so that this one can wait, or `None` if there is room.
    pub(super) fn find_place(&mut self, arrival: &Arrival) -> Result<Option<RequestId>, Reason> {
        let Some(full) = self.lack_of_place(arrival) else { return Ok(None) };
        if !self.limits().displacement || self.limits().queue_budget == 0 {
            return Err(full);
        }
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
            victim.and_then(|it| self.queue.tail_of_victim(it, &self.tenants[it.tenant].flows))
        };
        let sibling = || self.queue.tail_of_sibling(flows, lane.class(), ticket.subtenant.as_ref());
        victim.or_else(sibling).map(Some).ok_or(full)
    }

    // One request's moves.

    fn insert(&mut self, arrival: &Arrival, tenant: TenantId, deadline: Time) -> RequestRef {
        let Arrival { ticket, lane, route, hash, .. } = *arrival;
        self.routes.retain(route);
        let request = self.requests.insert(NewRequest {
            tenant,
            lane,
            route,
            client: self.tenants.hash_client(hash, ticket.subtenant.as_ref(), route),
            cost: ticket.cost,
            slots: ticket.slots,
            arrival: self.clock.stamp_arrival(),
            deadline,
        });
        self.requests.keep_details(request.id, ticket);
        request
    }

    fn add_entry(&mut self, id: RequestId, arrival: &Arrival, load: u64) -> EntryId {
        let Arrival { ticket, ref config, lane, .. } = *arrival;
        let Request { tenant, slots, arrival, .. } = self.requests[id];
        let group = self.config.group(ticket, config);
        let (group, subtenant) = (group.as_ref(), ticket.subtenant.as_ref());
        let new = NewEntry { request: id, lane, group, subtenant, load, slots, arrival };
        let entry = self.queue.insert(&mut self.tenants.owner(tenant), new, &self.config);
        self.requests.attach(id, entry);
        entry
    }

    /// Records a request that takes its slot without waiting.
    pub(super) fn start(
        &mut self,
        arrival: &Arrival,
        tenant: TenantId,
        grant: Grant,
        out: &mut Events,
    ) -> RequestRef {
        let (cost, now) = (arrival.ticket.cost, self.clock.now());
        let request =
            self.insert(arrival, tenant, now.plus(self.timeout(arrival).max(COLLECTION_GRACE)));
        // A request on a borrowed slot has none to give up, and its lender pays for the time.
        let preemptible = self.limits().preemption.is_some() && grant.slots > 0;
        let rate = self.slot_time_rate(cost, grant.slots);
        let load = if self.config.charge() == Charge::Cost { cost } else { rate };
        self.requests.grant(request.id, grant, preemptible, now);
        self.tenants.start(tenant, grant.slots, rate, &self.clock);
        self.routes.start(arrival.route, grant.slots);
        let entry = self.add_entry(request.id, arrival, load);
        self.queue.start(entry, self.exposure(preemptible));
        let labels = self.labels(&arrival.config, arrival.lane);
        out.push(Kind::Dispatched { from: Held::Nothing, pick: Pick::Ordinary }, labels);
        out.push_widened(i32::from(grant.slots) - 1, labels);
        request
    }

    /// Counts a request that will wait, for `longest_wait` if that is less than its timeout. The caller
    /// must review its tenant and then `enqueue` it.
    pub(super) fn admit_to_wait(
        &mut self,
        arrival: &Arrival,
        tenant: TenantId,
        longest_wait: Option<Duration>,
        is_standing: bool,
        out: &mut Events,
    ) -> RequestRef {
        let timeout = self.timeout(arrival);
        let shorter = longest_wait.filter(|&wait| wait < timeout);
        let deadline = self.clock.now().plus(shorter.unwrap_or(timeout));
        let request =
            self.insert(arrival, tenant, if is_standing { Time::NEVER } else { deadline });
        self.requests.set_waiting(request.id, shorter.is_some(), is_standing);
        self.tenants.enqueue(tenant, arrival.ticket.cost, is_standing, &self.clock);
        if !is_standing {
            out.push(Kind::Queued, self.labels(&arrival.config, arrival.lane));
        }
        request
    }

    pub(super) fn enqueue(&mut self, id: RequestId, arrival: &Arrival) {
        let entry = self.add_entry(id, arrival, arrival.ticket.cost);
        let Request { tenant, is_standing, .. } = self.requests[id];
        self.queue.enqueue(entry, self.tenants.owner(tenant).flows, is_standing);
    }

    /// Records that a waiting request has its slot.
    pub(super) fn grant(&mut self, Choice { offer, .. }: Choice, grant: Grant, out: &mut Events) {
        let (id, Grant { slots, pick, .. }, now) = (offer.request, grant, self.clock.now());
        let Request { tenant, lane, route, cost, is_standing, .. } = self.requests[id];
        // Promotion and headroom would be for nothing if the slot could be taken straight back.
        let preemptible = self.limits().preemption.is_some() && pick == Pick::Ordinary;
        let (rate, exposure) = (self.slot_time_rate(cost, slots), self.exposure(preemptible));
        self.tenants.start(tenant, slots, rate, &self.clock);
        self.tenants.dequeue(tenant, cost, is_standing, &self.clock);
        self.routes.start(route, slots);
        let (eligibility, is_out_of_turn) = (self.eligibility(tenant), pick == Pick::OutOfTurn);
        let allotment = Allotment { slots, load: rate.max(cost), is_out_of_turn, exposure };
        self.queue.dispatch(offer.entry, self.tenants.owner(tenant).flows, eligibility, allotment);
        self.requests.grant(id, grant, preemptible, now);
        self.requests.allow_for_collection(id, now);
        let from = if is_standing { Held::Nothing } else { Held::Place };
        let labels = self.labels(&self.tenants[tenant].config, lane);
        out.push_and_wake(Kind::Dispatched { from, pick }, labels, id);
        out.push_widened(i32::from(slots) - 1, labels);
    }

    pub(super) fn collect(&mut self, id: RequestId) -> Option<Admitted> {
        let waited = self.requests.collect(id)?;
        let (Request { tenant, cost, preemptible, .. }, waited_seconds) =
            (&self.requests[id], waited.seconds());
        self.tenants.usage_mut(*tenant).count_admission(waited_seconds);
        let event = self.labels_of(id).event(Kind::Admitted { waited_seconds, cost: *cost });
        Some(Admitted { preemptible: *preemptible, waited, event })
    }

    /// Takes a waiting request out of the queue.
    pub(super) fn withdraw(&mut self, id: RequestId) {
        let Request { tenant, entry, cost, is_standing, .. } = self.requests[id];
        self.requests.clear_deadline(id);
        self.queue.withdraw(entry, self.tenants.owner(tenant).flows);
        self.tenants.dequeue(tenant, cost, is_standing, &self.clock);
    }

    /// Frees a request's slot. `final_cost` is `None` if it never ran.
    pub(super) fn vacate(
        &mut self,
        id: RequestId,
        final_cost: Option<u64>,
        scarcity: Scarcity,
        out: &mut Events,
    ) {
        let Request { tenant, route, cost, slots, entry, .. } = self.requests[id];
        if slots != 1 {
            out.push_widened(1 - i32::from(slots), self.labels_of(id));
        }
        self.tenants.finish(tenant, slots, self.slot_time_rate(cost, slots), &self.clock);
        self.routes.finish(route, slots);
        self.requests.clear_deadline(id);
        let held_micros = self.queue.finish(entry, final_cost, scarcity);
        if held_micros > 0 {
            self.tenants.usage_mut(tenant).observe_hold(held_micros);
        }
    }

    /// Follows a change in a running request's known cost.
    pub(super) fn recharge(&mut self, id: RequestId, CostChange { before, after, .. }: CostChange) {
        if self.config.charge() == Charge::Cost {
            let request = &self.requests[id];
            self.queue.recharge(request.entry, before, after, request.provisional_cost());
            let usage = self.tenants.usage_mut(request.tenant);
            usage.update(&self.clock);
            usage.add_cost(after as i64 - before as i64);
        }
    }

    /// Makes a request safe from preemption.
    pub(super) fn shield(&mut self, id: RequestId) {
        if self.requests.shield(id) {
            self.queue.shield(self.requests[id].entry);
        }
    }

    pub(super) fn restart_idle_time(&mut self, id: RequestId) {
        if self.requests.can_go_idle(id) {
            self.requests.set_idle_deadline(id, self.clock.now().plus(self.limits().idle_timeout));
        }
    }

    /// Leaves the verdict for the owner of a request that holds nothing any more.
    pub(super) fn dismiss(&mut self, id: RequestId, verdict: Verdict) {
        let Request { tenant, arrival, .. } = self.requests[id];
        let (tenant, waited) =
            (self.tenants[tenant].name.clone(), Wait::between(arrival, self.clock.now()));
        self.requests.dismiss(id, Dismissal { verdict, tenant, waited });
    }

    /// Forgets a request that holds nothing.
    pub(super) fn remove(&mut self, id: RequestId) {
        self.routes.release(self.requests[id].route);
        self.requests.remove(id);
    }

    fn exposure(&self, preemptible: bool) -> Exposure {
        match self.limits().preemption {
            None => Exposure::Uncounted,
            Some(_) if preemptible => Exposure::Preemptible,
            Some(_) => Exposure::Shielded,
        }
    }

    /// The usage that a running request adds for each microsecond.
    fn slot_time_rate(&self, cost: u64, slots: u16) -> u64 {
        match self.config.charge() {
            Charge::SlotTime => (cost * u64::from(slots)).min(MAX_COST),
            Charge::Cost => 0,
        }
    }

    pub(super) fn labels(&self, tenant: &TenantConfig, lane: LaneId) -> Labels {
        self.config.labels(tenant, lane.class(), self.queue.profile_label(lane))
    }

    pub(super) fn labels_of(&self, id: RequestId) -> Labels {
        let Request { tenant, lane, .. } = self.requests[id];
        self.labels(&self.tenants[tenant].config, lane)
    }

    // Tenants.

    pub(super) fn add_tenant(&mut self, arrival: &Arrival) -> TenantId {
        self.new_tenants += 1;
        self.tenants.insert(arrival.hash, &arrival.ticket.tenant, arrival.config, &self.clock)
    }

    pub(super) fn configure_tenant(&mut self, id: TenantId, config: TenantConfig) {
        self.tenants.set_config(id, config);
        self.queue.reweigh_tenant(&self.tenants.owner(id), &self.config);
    }

    /// Tells the queue which slots the tenant's waiting requests may take now.
    pub(super) fn update_eligibility(&mut self, id: TenantId) {
        if self.tenants[id].queued > 0 {
            let eligibility = self.eligibility(id);
            self.queue.set_eligibility(self.tenants.owner(id).flows, eligibility);
        }
    }

    fn eligibility(&self, id: TenantId) -> Eligibility {
        let tenant = &self.tenants[id];
        match Tenant::holding(Some(tenant), tenant.config.max_in_flight) {
            _ if self.limits().observe => Eligibility::Ordinary,
            holding if holding.is_capped() => Eligibility::Capped,
            holding if holding.held == 0 && self.limits().headroom > 0 => Eligibility::EmptyHanded,
            _ => Eligibility::Ordinary,
        }
    }

    /// Whether tenants are too many, or one has been added, which is the time to look for idle ones.
    pub(super) fn may_forget(&self) -> bool {
        self.new_tenants > 0 || self.is_overfull()
    }

    /// Flows count too, since one tenant can have many.
    fn is_overfull(&self) -> bool {
        let limit = self.limits().max_tracked_tenants;
        self.tenants.len() > limit || self.queue.flow_count() > limit.saturating_mul(4)
    }

    /// Forgets some tenants, and tells `forgotten` of each. Returns whether there may be more.
    pub(super) fn forget_step(&mut self, mut forgotten: impl FnMut(TenantId)) -> bool {
        // Forgetting two for each one added shrinks the table after a peak.
        let due = match std::mem::take(&mut self.new_tenants) {
            added @ 1.. => 2 * added,
            0 => BATCH / 2,
        };
        for step in 0..BATCH / 2 {
            let (is_overfull, queue) = (self.is_overfull(), &mut self.queue);
            if step >= due && !is_overfull {
                break;
            }
            match self.tenants.next_eviction(is_overfull, &self.clock, |flows| queue.debt(flows)) {
                Eviction::Forget(id) => {
                    self.queue.forget(self.tenants.owner(id).flows);
                    forgotten(id);
                    self.tenants.remove(id);
                }
                Eviction::Spared => {}
                Eviction::Done => return false,
            }
        }
        true
    }
}

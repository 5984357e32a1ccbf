//! The requests that wait, the order in which they run, and what running ones are charged.
//!
//! The order within a class is: the profile with the oldest request or the least slot time ([`lanes`]),
//! the group and tenant with the least service per weight ([`wfq`]), that tenant's subtenant with the
//! least service ([`subtenants`]), and then first in, first out.

mod demand;
mod displacement;
mod flows;
mod lanes;
mod ranking;
mod subtenants;
mod typical;
mod wfq;

use self::demand::Rounds;
use self::displacement::Displacement;
pub(super) use self::flows::{Eligibility, Owner, TenantFlows};
use self::flows::{Flow, FlowId, Flows, Surroundings, Tail};
use self::lanes::Lanes;
use self::ranking::{AccountId, Measure, Scope};
use self::wfq::{Adjustment, ChargeContext, ContendedClock, Set, Start};
use super::clock::Time;
use super::config::{Config, GroupChoice, TenantConfig};
use super::ids::{EntryId, EntryKey, LaneId, LimitSet, Pick, RequestId, TenantId};
use super::report::Occupancy;
use super::store::{Arena, Cursor, Links};
use crate::adaptive::LimitId;
use crate::name::{Name, NameMap};
use crate::policy::{Charge, Limits, Rules};
use crate::rate::Scarcity;
use crate::ticket::{Class, PerClass};

/// A tenant's newest preemptible requests are searched this far for one under a certain limit.
const PREEMPTION_SEARCH: usize = 32;
/// At most this many wide requests are passed over to find one for headroom.
const WIDE_SEARCH: usize = 64;

/// The queue's record of a request that waits or runs.
struct Entry {
    request: RequestId,
    flow: FlowId,
    /// These are its neighbours in its flow while it waits, and then among the preemptible requests.
    links: Links<EntryKey>,
    /// What it adds to its flow's load while it runs: its cost, or the provisional part of that.
    load: u64,
    arrival: Time,
    /// The contended time at dispatch.
    started: u64,
    start: Start,
    /// The slots that it asks for, and then those that it holds.
    slots: u16,
    /// A standing request takes no place, so it is neither ranked nor displaced.
    is_standing: bool,
    exposure: Exposure,
}

impl Entry {
    fn links(&mut self) -> &mut Links<EntryKey> {
        &mut self.links
    }
}

/// How a running request stands with regard to preemption.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Exposure {
    /// Preemption was off when it began.
    Uncounted,
    /// It is safe, but counts towards its tenant's share.
    Shielded,
    Preemptible,
}

/// A request that is about to get an entry.
pub(super) struct NewEntry<'a> {
    pub(super) request: RequestId,
    pub(super) lane: LaneId,
    pub(super) group: Option<&'a GroupChoice>,
    pub(super) subtenant: Option<&'a Name>,
    pub(super) load: u64,
    pub(super) slots: u16,
    pub(super) arrival: Time,
}

/// The request that a class would run next.
#[derive(Clone, Copy)]
pub(super) struct Offer {
    pub(super) request: RequestId,
    pub(super) entry: EntryId,
    /// Whether its tenant may take headroom.
    pub(super) is_empty_handed: bool,
    pub(super) slots: u16,
    pub(super) waiting_since: Time,
}

/// The request whose turn it is.
#[derive(Clone, Copy)]
pub(crate) struct Choice {
    pub(super) class: Class,
    pub(super) offer: Offer,
    pub(super) pick: Pick,
}

/// What a waiting request is given.
#[derive(Clone, Copy)]
pub(super) struct Allotment {
    pub(super) slots: u16,
    pub(super) load: u64,
    pub(super) is_out_of_turn: bool,
    pub(super) exposure: Exposure,
}

/// A tenant that must give up its newest request in one class and group.
#[derive(Clone, Copy)]
pub(super) struct Victim {
    pub(super) tenant: TenantId,
    account: AccountId,
}

/// Invariants: `queued` counts the entries in all flows. A flow is in the tree's set of ready flows,
/// and has arrival times in its lane, exactly when it has an entry and its tenant is not capped.
pub(super) struct Queue {
    entries: Arena<Entry, EntryKey>,
    queued: usize,
    by_class: PerClass<usize>,
    /// These two leave standing requests out.
    places: usize,
    places_by_class: PerClass<usize>,
    /// The places of tenants that a cap or a rate holds back.
    capped_places: usize,
    preemptible_slots: PerClass<usize>,
    lanes: Lanes,
    flows: Flows,
    clock: ContendedClock,
    /// No arrival time in any lane is later than this.
    latest: Time,
    rounds: Rounds,
    rng: fastrand::Rng,
}

impl Queue {
    pub(super) fn new(rules: &Rules, limits: &Limits, seed: u64) -> Self {
        let mut flows = Flows::new(rules.charge, seed);
        let mut queue = Self {
            entries: Arena::default(),
            queued: 0,
            by_class: PerClass::default(),
            places: 0,
            capped_places: 0,
            preemptible_slots: PerClass::default(),
            places_by_class: PerClass::default(),
            lanes: Lanes::new(rules, &mut flows.tree),
            flows,
            clock: ContendedClock::new(rules.charge),
            latest: Time::ZERO,
            rounds: Rounds::default(),
            // Its draws are no secret worth keeping, and a fixed seed makes runs repeatable.
            rng: fastrand::Rng::with_seed(0),
        };
        queue.configure(rules, limits);
        queue
    }

    #[cfg(test)]
    pub(super) fn remembers_nothing(&mut self) -> bool {
        self.entries.len() == 0 && self.flows.is_empty() && !self.is_contended()
    }

    pub(super) fn configure(&mut self, rules: &Rules, limits: &Limits) {
        self.lanes.declare(rules, &mut self.flows.tree);
        // A limited route's backlog is always the oldest, so by age it would shut the open routes out.
        self.lanes.share_slot_time =
            if self.lanes.has_profiles() { limits.share_profiles } else { limits.adaptive };
    }

    pub(super) fn waiting_under(&self, limit: LimitId) -> u32 {
        self.lanes.waiting_under(limit)
    }

    /// How many requests the tenant has running and waiting in the lane.
    pub(super) fn presence(&self, tenant: &TenantFlows, lane: LaneId) -> u32 {
        let flows = self.flows.of(tenant).filter(|&id| self.flows.tree[id].lane == lane);
        flows.map(|id| self.flows.tree[id].queued + self.flows.tree.running(id)).sum()
    }

    pub(super) fn len(&self) -> usize {
        self.queued
    }

    pub(super) fn class_len(&self, class: Class) -> usize {
        self.by_class[class]
    }

    pub(super) fn places(&self) -> usize {
        self.places
    }

    pub(super) fn has_uncapped_places(&self) -> bool {
        self.places > self.capped_places
    }

    pub(super) fn preemptible_slots(&self) -> &PerClass<usize> {
        &self.preemptible_slots
    }

    pub(super) fn class_places(&self, class: Class) -> usize {
        self.places_by_class[class]
    }

    pub(super) fn flow_count(&self) -> usize {
        self.flows.tree.len()
    }

    /// Whether a request waits that no cap of its tenant holds back.
    pub(super) fn is_contended(&self) -> bool {
        self.clock.is_contended()
    }

    /// Follows the clock from `before` to `now`.
    pub(super) fn advance(&mut self, before: Time, now: Time) {
        if self.queued > 0 {
            self.latest = self.latest.max(now);
            if self.is_contended() {
                self.clock.advance(now.nanos_since(before));
            }
            self.flows.subtenants.advance(now.nanos_since(before));
        }
    }

    /// Ends a busy period, and with it every debt.
    pub(super) fn forgive_debts(&mut self) {
        self.clock.start_era();
        self.flows.subtenants.forgive_debts();
    }

    pub(super) fn lane(&self, profile: Option<u32>, class: Class) -> LaneId {
        self.lanes.find(profile, class)
    }

    pub(super) fn profile_label(&self, lane: LaneId) -> u16 {
        self.lanes.label(lane)
    }

    pub(super) fn typical_hold_micros(&self, lane: LaneId) -> u64 {
        self.lanes[lane].typical_hold()
    }

    fn context(&self, lane: LaneId) -> ChargeContext {
        self.clock.context(self.lanes[lane].typical_hold())
    }

    /// Makes a request's entry. The caller must `enqueue` or `start` it.
    pub(super) fn insert(&mut self, owner: &mut Owner, new: NewEntry, config: &Config) -> EntryId {
        let NewEntry { request, lane, group, subtenant, load, slots, arrival } = new;
        let group = group.and_then(|group| self.flows.allowed_group(owner.flows, lane, group));
        let flow = self.flows.find(owner.flows, lane, group).unwrap_or_else(|| {
            let around = Surroundings { config, lanes: &self.lanes, clock: &self.clock };
            self.flows.add(owner, lane, group, around)
        });
        let id = self.entries.insert(Entry {
            request,
            flow,
            links: Links::NONE,
            load,
            arrival,
            started: 0,
            start: Start::default(),
            slots,
            is_standing: false,
            exposure: Exposure::Uncounted,
        });
        if let Some(name) = subtenant {
            let split = self.flows.split(flow);
            self.flows.subtenants.assign(split, name, id);
        }
        id
    }

    pub(super) fn enqueue(&mut self, id: EntryId, tenant: &mut TenantFlows, is_standing: bool) {
        self.entries[id].is_standing = is_standing;
        let Entry { flow, arrival, .. } = self.entries[id];
        let member = self.flows.member_of(flow, id);
        self.flows.fifo(flow, member).push(&mut self.entries, Entry::links, id);
        if let Some(member) = member {
            self.flows.subtenants.enqueue(member, self.known_size(id));
        }
        let Flow { lane, account, queued, arrivals, .. } = &mut self.flows.tree[flow];
        *queued += 1;
        self.queued += 1;
        self.by_class[lane.class()] += 1;
        self.lanes.count(*lane, 1);
        self.latest = self.latest.max(arrival);
        if tenant.eligibility != Eligibility::Capped {
            *arrivals += 1;
            self.lanes[*lane].add_arrival(self.latest);
        }
        let (account, class, was_empty) = (*account, lane.class(), *queued == 1);
        if !is_standing {
            self.places += 1;
            tenant.places += 1;
            self.capped_places += usize::from(tenant.eligibility == Eligibility::Capped);
            self.places_by_class[class] += 1;
            self.flows.ranking.add(Measure::Waiting, account, 1, true);
        }
        if was_empty {
            self.reconsider(flow, tenant.eligibility);
        }
    }

    /// A waiting request's size, unless that will be known only once it has run.
    fn known_size(&self, id: EntryId) -> Option<u64> {
        (self.clock.context(0).charge == Charge::Cost).then(|| self.entries[id].load)
    }

    /// Gives a waiting request its slots.
    pub(super) fn dispatch(
        &mut self,
        id: EntryId,
        tenant: &mut TenantFlows,
        eligibility: Eligibility,
        Allotment { slots, load, is_out_of_turn, exposure }: Allotment,
    ) {
        let entry = &mut self.entries[id];
        (entry.slots, entry.load) = (slots, load);
        tenant.places -= u32::from(!entry.is_standing);
        let flow = entry.flow;
        // Before the request leaves the queue, while its flow is still first and contention still holds.
        self.charge_from_now(id, is_out_of_turn);
        let Flow { lane, arrivals, .. } = &mut self.flows.tree[flow];
        *arrivals -= 1;
        self.lanes[*lane].retire_oldest();
        self.dequeue(id, eligibility);
        self.set_eligibility(tenant, eligibility);
        self.expose(id, exposure);
    }

    /// Removes a waiting request.
    pub(super) fn withdraw(&mut self, id: EntryId, tenant: &mut TenantFlows) {
        if !self.entries[id].is_standing {
            tenant.places -= 1;
            self.capped_places -= usize::from(tenant.eligibility == Eligibility::Capped);
        }
        let Flow { lane, queued, arrivals, .. } = &mut self.flows.tree[self.entries[id].flow];
        if arrivals == queued {
            *arrivals -= 1;
            self.lanes[*lane].retire_newest(1);
        }
        self.dequeue(id, tenant.eligibility);
        self.flows.subtenants.withdraw(id);
        self.entries.remove(id);
    }

    fn dequeue(&mut self, id: EntryId, eligibility: Eligibility) {
        let flow = self.entries[id].flow;
        let member = self.flows.member_of(flow, id);
        self.flows.fifo(flow, member).remove(&mut self.entries, Entry::links, id);
        member.into_iter().for_each(|member| self.flows.subtenants.dequeue(member));
        let Flow { lane, account, queued, arrivals, .. } = &mut self.flows.tree[flow];
        *queued -= 1;
        self.queued -= 1;
        self.by_class[lane.class()] -= 1;
        self.lanes.count(*lane, -1);
        debug_assert!(arrivals <= queued && self.queued == self.by_class.0.iter().sum::<usize>());
        let (account, class, has_no_arrivals) = (*account, lane.class(), *arrivals == 0);
        if !self.entries[id].is_standing {
            self.places -= 1;
            self.places_by_class[class] -= 1;
            self.flows.ranking.subtract(Measure::Waiting, account, 1, 1);
        }
        if has_no_arrivals {
            self.reconsider(flow, eligibility);
        }
    }

    /// Call it before a tenant's request is enqueued, and after the slots or the cap of a tenant with
    /// waiting requests have changed.
    pub(super) fn set_eligibility(&mut self, tenant: &mut TenantFlows, eligibility: Eligibility) {
        let before = std::mem::replace(&mut tenant.eligibility, eligibility);
        if before != eligibility {
            let capped = |eligibility| {
                if eligibility == Eligibility::Capped { tenant.places as usize } else { 0 }
            };
            self.capped_places = self.capped_places + capped(eligibility) - capped(before);
            let mut next = tenant.newest;
            while let Some(flow) = next {
                self.reconsider(flow, eligibility);
                next = self.flows.tree[flow].next;
            }
        }
    }

    /// Puts a flow in the sets that it belongs in. A capped tenant's flow is in none, and has no
    /// arrival times in its lane, so that its wait earns neither credit nor promotion.
    fn reconsider(&mut self, id: FlowId, eligibility: Eligibility) {
        let Flow { lane, arrivals, .. } = self.flows.tree[id];
        let head = self.flows.head(id).filter(|_| eligibility != Eligibility::Capped);
        let own_size = head.and_then(|head| self.known_size(head));
        let (context, tree) = (self.context(lane), &mut self.flows.tree);
        match (head, tree.is_in(id, Set::All)) {
            (Some(_), false) => {
                let demand = self.flows.ranking[tree[id].account].demand();
                // The allowance is for quiet tenants. One that keeps being refused was not idle.
                let is_hog = demand.at(self.rounds.period()).is_often_refused();
                tree.join(id, if is_hog { Some(0) } else { own_size }, &context);
                self.clock.add_ready_flow();
            }
            (None, true) => {
                tree.leave(id, Set::All);
                self.clock.remove_ready_flow();
            }
            _ => {}
        }
        let is_empty_handed = head.is_some() && eligibility == Eligibility::EmptyHanded;
        match (is_empty_handed, tree.is_in(id, Set::EmptyHanded)) {
            (true, false) => tree.join_empty_handed(id, &context),
            (false, true) => tree.leave(id, Set::EmptyHanded),
            _ => {}
        }
        match (head, arrivals) {
            (None, 1..) => self.lanes[lane].retire_newest(arrivals),
            (Some(_), 0) => {
                self.latest = self.latest.next();
                self.lanes[lane].add_arrival(self.latest);
            }
            _ => return,
        }
        tree[id].arrivals = u32::from(head.is_some());
    }

    /// The class's next request in the ordinary order, leaving out those under the `closed` limits.
    pub(super) fn offer(&mut self, class: Class, closed: LimitSet) -> Option<Offer> {
        let (waiting_since, mut lane) = self.lanes.oldest(class, closed)?;
        if self.lanes.share_slot_time {
            lane = self.lanes.least_served(class, closed, &self.clock)?;
        }
        Some(Offer { waiting_since, ..self.pick(lane, Set::All)? })
    }

    /// The class's next request among tenants with nothing in flight. A lane's oldest arrival may be
    /// another tenant's, so this compares each lane's candidate.
    pub(super) fn offer_of_empty_handed(
        &mut self,
        class: Class,
        closed: LimitSet,
    ) -> Option<Offer> {
        let offers =
            self.lanes.of_class(class, closed).filter_map(|lane| self.pick(lane, Set::EmptyHanded));
        offers.min_by_key(|offer| offer.waiting_since)
    }

    /// As `offer_of_empty_handed`, but it passes over wide requests.
    pub(super) fn narrow_offer_of_empty_handed(
        &mut self,
        class: Class,
        closed: LimitSet,
    ) -> Option<Offer> {
        let mut passed = Vec::new();
        let found = loop {
            match self.offer_of_empty_handed(class, closed) {
                Some(offer) if offer.slots > 1 && passed.len() < WIDE_SEARCH => {
                    passed.push(self.entries[offer.entry].flow);
                    self.flows.tree.leave(self.entries[offer.entry].flow, Set::EmptyHanded);
                }
                offer => break offer.filter(|offer| offer.slots == 1),
            }
        };
        for flow in passed {
            let context = self.context(self.flows.tree[flow].lane);
            self.flows.tree.join_empty_handed(flow, &context);
        }
        found
    }

    fn pick(&mut self, lane: LaneId, set: Set) -> Option<Offer> {
        let (context, tree) = (self.context(lane), &mut self.flows.tree);
        let flow = tree.pick(self.lanes[lane].root(), set, &context)?;
        let is_empty_handed = tree.is_in(flow, Set::EmptyHanded);
        let entry = self.flows.head(flow)?;
        let Entry { request, slots, arrival: waiting_since, .. } = self.entries[entry];
        Some(Offer { request, entry, is_empty_handed, slots, waiting_since })
    }

    /// Starts to charge a request that took its slot without waiting.
    pub(super) fn start(&mut self, id: EntryId, exposure: Exposure) {
        self.charge_from_now(id, false);
        self.expose(id, exposure);
    }

    fn charge_from_now(&mut self, id: EntryId, out_of_turn: bool) {
        let Flow { lane, account, split, .. } = self.flows.tree[self.entries[id].flow];
        let (context, entry) = (self.context(lane), &mut self.entries[id]);
        entry.start = self.flows.tree.start(entry.flow, entry.load, out_of_turn, &context);
        entry.started = context.now;
        if let Some(split) = split {
            self.flows.subtenants.start(split, id, entry.load, entry.slots);
        }
        self.lanes.start(lane, entry.slots, &self.clock);
        if context.contended {
            // It counts as a typical request until its size is known.
            let period = self.rounds.period();
            self.flows.ranking.update_demand(account, |demand| demand.add(1.0, period));
        }
    }

    fn expose(&mut self, id: EntryId, exposure: Exposure) {
        if exposure == Exposure::Uncounted {
            return;
        }
        let (account, ranking) = (self.account_of(id), &mut self.flows.ranking);
        self.entries[id].exposure = exposure;
        ranking.add(
            Measure::Running,
            account,
            self.entries[id].slots,
            exposure == Exposure::Preemptible,
        );
        if exposure == Exposure::Preemptible {
            ranking.preemptible(account).push(&mut self.entries, Entry::links, id);
            self.preemptible_slots[ranking[account].class()] += usize::from(self.entries[id].slots);
        }
    }

    /// Makes a running request safe from preemption.
    pub(super) fn shield(&mut self, id: EntryId) {
        if self.entries[id].exposure == Exposure::Preemptible {
            let (account, ranking) = (self.account_of(id), &mut self.flows.ranking);
            self.entries[id].exposure = Exposure::Shielded;
            ranking.subtract(Measure::Running, account, 0, 1);
            ranking.preemptible(account).remove(&mut self.entries, Entry::links, id);
            self.preemptible_slots[ranking[account].class()] -= usize::from(self.entries[id].slots);
        }
    }

    fn account_of(&self, id: EntryId) -> AccountId {
        self.flows.tree[self.entries[id].flow].account
    }

    /// Under `Charge::Cost`, follows a change in a request's known cost. What is known counts as
    /// service, and `provisional` is what is left of the estimate.
    pub(super) fn recharge(&mut self, id: EntryId, before: u64, after: u64, provisional: u64) {
        let Entry { flow, load, .. } = &mut self.entries[id];
        let (flow, load_removed) = (*flow, std::mem::replace(load, provisional) - provisional);
        let (charged, refunded) = (after.saturating_sub(before), before.saturating_sub(after));
        let change =
            Adjustment { load_removed, charged: charged.into(), refunded: refunded.into() };
        let context = self.context(self.flows.tree[flow].lane);
        self.flows.tree.adjust(flow, change, &context);
        self.flows.subtenants.adjust(id, change);
    }

    /// Ends a request that holds a slot. `final_cost` is `None` if it never ran, and so costs nothing.
    /// Returns the contended microseconds for which it ran.
    pub(super) fn finish(
        &mut self,
        id: EntryId,
        final_cost: Option<u64>,
        scarcity: Scarcity,
    ) -> u64 {
        let Entry { flow, load, started, start, slots, exposure, .. } = self.entries[id];
        let Flow { lane, account, split, .. } = self.flows.tree[flow];
        let context = self.context(lane);
        let charge = context.final_charge(load, started, final_cost);
        let due = context.by_tokens(charge, scarcity.partition, self.lanes[lane].typical.work());
        self.flows.tree.finish(flow, &due, start, &context);
        if split.is_some() {
            self.flows.subtenants.finish(
                id,
                load,
                slots,
                final_cost,
                scarcity.tenant.or(scarcity.partition),
            );
        }
        self.lanes.finish(lane, slots, charge.held, &self.clock);
        if context.contended {
            let size = self.lanes[lane].typical.weigh(&charge);
            self.rounds.finish(self.flows.tree.len());
            let period = self.rounds.period();
            self.flows.ranking.update_demand(account, |demand| demand.add(size - 1.0, period));
        }
        if exposure != Exposure::Uncounted {
            self.shield(id);
            self.flows.ranking.subtract(Measure::Running, account, slots.into(), 0);
        }
        self.entries.remove(id);
        charge.held
    }

    /// The newest preemptible request of the group, then tenant, with the most slots per weight.
    /// With a `limit`, the request must be under that.
    pub(super) fn preemption_victim(
        &mut self,
        class: Class,
        limit: Option<LimitId>,
    ) -> Option<RequestId> {
        let ranking = &mut self.flows.ranking;
        let mut account = ranking.first(Measure::Running, Scope { class, group: None })?;
        if ranking[account].tenant().is_none() {
            account = ranking.first(Measure::Running, Scope { class, group: Some(account) })?;
        }
        let newest = ranking.preemptible(account).last;
        let entries = std::iter::successors(newest, |&id| self.entries[id].links.previous);
        let mut entries = entries.take(PREEMPTION_SEARCH).map(|id| &self.entries[id]);
        let is_under =
            |entry: &&Entry| limit.is_none() || self.flows.tree[entry.flow].lane.limit() == limit;
        Some(entries.find(is_under)?.request)
    }

    /// Who should give up a place in the full queue to an arriving request. If nobody should, the
    /// refusal counts towards the demand of the request's tenant.
    pub(super) fn displacement_victim(
        &mut self,
        tenant: &TenantFlows,
        settings: &TenantConfig,
        lane: LaneId,
        group: Option<&GroupChoice>,
        config: &Config,
    ) -> Option<Victim> {
        let group = group.and_then(|group| self.flows.allowed_group(tenant, lane, group));
        let newcomer = self.flows.newcomer(tenant, settings, lane.class(), group, config);
        let (ranking, period) = (&mut self.flows.ranking, self.rounds.period());
        let victim = Displacement { ranking, rng: &mut self.rng, period }.victim(
            newcomer,
            &self.places_by_class,
            config.limits().queue_budget,
        );
        if let Some(loser) = victim.or(newcomer.tenant.account) {
            ranking.update_demand(loser, |demand| demand.count_refusal(period));
        }
        victim.and_then(|account| Some(Victim { tenant: ranking[account].tenant()?, account }))
    }

    /// The request that the victim gives up. `tenant` is the victim's.
    pub(super) fn tail_of_victim(
        &mut self,
        victim: Victim,
        tenant: &TenantFlows,
    ) -> Option<RequestId> {
        let tail = self.tail(tenant, |flow| flow.account == victim.account)?;
        Some(self.entries[tail.entry].request)
    }

    pub(super) fn tail_in_class(
        &mut self,
        tenant: &TenantFlows,
        class: Class,
    ) -> Option<RequestId> {
        let tail = self.tail(tenant, |flow| flow.lane.class() == class)?;
        Some(self.entries[tail.entry].request)
    }

    /// The request that another subtenant of the same tenant and class should give up for this one's.
    pub(super) fn tail_of_sibling(
        &mut self,
        tenant: &TenantFlows,
        class: Class,
        subtenant: Option<&Name>,
    ) -> Option<RequestId> {
        if subtenant.is_none() && self.flows.splits(tenant).next().is_none() {
            return None;
        }
        let own = self.flows.waiting_of(tenant, class, subtenant);
        let tail = self.tail_by(tenant, |flow| flow.lane.class() == class, true)?;
        (tail.waiting > own + 1).then(|| self.entries[tail.entry].request)
    }

    /// The request that the tenant gives up among the flows that match. It is the newest, and where
    /// there are subtenants, the newest of the one with the most waiting.
    fn tail(&mut self, tenant: &TenantFlows, matches: impl Fn(&Flow) -> bool) -> Option<Tail> {
        let has_subtenants = self.flows.splits(tenant).next().is_some();
        self.tail_by(tenant, matches, has_subtenants)
    }

    fn tail_by(
        &mut self,
        tenant: &TenantFlows,
        matches: impl Fn(&Flow) -> bool,
        is_by_length: bool,
    ) -> Option<Tail> {
        let mut next = tenant.newest;
        let tails = std::iter::from_fn(|| {
            let id = next?;
            next = self.flows.tree[id].next;
            Some(matches(&self.flows.tree[id]).then(|| self.flows.tail(id)).flatten())
        });
        let with_place = |Tail { entry, waiting }| {
            let mut earlier =
                std::iter::successors(Some(entry), |&id| self.entries[id].links.previous);
            Some(Tail { entry: earlier.find(|&id| !self.entries[id].is_standing)?, waiting })
        };
        let length = |tail: &Tail| if is_by_length { tail.waiting } else { 0 };
        tails
            .flatten()
            .filter_map(with_place)
            .max_by_key(|tail| (length(tail), self.entries[tail.entry].arrival))
    }

    /// How many of the tenant's waiting requests are sure to run before a new one of this class and subtenant.
    pub(super) fn ahead_of(
        &self,
        tenant: &TenantFlows,
        class: Class,
        subtenant: Option<&Name>,
    ) -> u32 {
        let flows = self.flows.of(tenant).map(|id| &self.flows.tree[id]);
        let above: u32 =
            flows.filter(|flow| flow.lane.class() > class).map(|flow| flow.queued).sum();
        above + self.flows.waiting_of(tenant, class, subtenant)
    }

    /// The next request of one of the tenant's flows.
    pub(super) fn any_waiting(&mut self, tenant: &TenantFlows) -> Option<RequestId> {
        let flow = self.flows.of(tenant).find(|&flow| self.flows.tree[flow].queued > 0)?;
        Some(self.entries[self.flows.head(flow)?].request)
    }

    /// How many requests the tenant has running and waiting in each class.
    pub(super) fn classes(&self, tenant: &TenantFlows) -> PerClass<Occupancy> {
        let mut classes = PerClass::<Occupancy>::default();
        for id in self.flows.of(tenant) {
            let flow = &self.flows.tree[id];
            classes[flow.lane.class()].in_flight += self.flows.tree.running(id) as usize;
            classes[flow.lane.class()].queued += flow.queued as usize;
        }
        classes
    }

    /// What each of the tenant's named subtenants holds.
    pub(super) fn subtenants(&self, tenant: &TenantFlows) -> NameMap<Occupancy> {
        let mut totals = NameMap::default();
        self.flows
            .splits(tenant)
            .for_each(|split| self.flows.subtenants.report(split, &mut totals));
        totals
    }

    pub(super) fn group_of(&self, id: EntryId) -> Option<&Name> {
        self.flows.group_name(self.entries[id].flow)
    }

    pub(super) fn newest_group(&self, tenant: &TenantFlows) -> Option<&Name> {
        self.flows.group_name(tenant.newest?)
    }

    pub(super) fn debt(&mut self, tenant: &TenantFlows) -> f64 {
        self.flows.debt(tenant, &self.clock)
    }

    /// Removes the flows of an idle tenant.
    pub(super) fn forget(&mut self, tenant: &mut TenantFlows) {
        while let Some(flow) = tenant.newest {
            self.flows.remove(tenant, flow);
        }
    }

    pub(super) fn reweigh_tenant(&mut self, owner: &Owner, config: &Config) {
        let around = Surroundings { config, lanes: &self.lanes, clock: &self.clock };
        self.flows.reweigh_tenant(owner, around);
    }

    pub(super) fn reweigh_group(&mut self, name: &Name, config: &Config) {
        let around = Surroundings { config, lanes: &self.lanes, clock: &self.clock };
        self.flows.group(name).into_iter().for_each(|id| self.flows.reweigh_group(id, around));
    }

    /// Applies the policy's weights to the next `count` groups. Returns whether there were any.
    pub(super) fn reweigh_groups(
        &mut self,
        cursor: &mut Cursor,
        count: usize,
        config: &Config,
    ) -> bool {
        let around = Surroundings { config, lanes: &self.lanes, clock: &self.clock };
        let groups = self.flows.scan_groups(cursor, count);
        groups.iter().flatten().for_each(|&id| self.flows.reweigh_group(id, around));
        groups.is_some()
    }
}

#[cfg(test)]
pub(super) mod tests {
    use super::*;
    use crate::{Policy, PolicyBuilder, Ticket};

    /// A queue, with the parts of its owners that it needs.
    pub(in crate::scheduler) struct Fixture {
        pub(in crate::scheduler) config: Config,
        pub(in crate::scheduler) queue: Queue,
    }

    impl Fixture {
        pub(in crate::scheduler) fn new(policy: PolicyBuilder) -> Self {
            let config = Config::of(policy);
            Self { queue: Queue::new(config.rules(), config.limits(), 1), config }
        }

        pub(in crate::scheduler) fn enqueue(
            &mut self,
            ticket: &Ticket,
            flows: &mut TenantFlows,
            eligibility: Eligibility,
        ) -> EntryId {
            let (id, request) = (Arena::default().insert(()), Arena::default().insert(()));
            let config = &self.config.settings(ticket);
            let (lane, group) = (LaneId::new(0, ticket.class), self.config.group(ticket, config));
            let new = NewEntry {
                request,
                lane,
                group: group.as_ref(),
                subtenant: None,
                load: 1,
                slots: 1,
                arrival: Time::ZERO,
            };
            self.queue.set_eligibility(flows, eligibility);
            let mut owner = Owner { id, name: &ticket.tenant, config, flows };
            let entry = self.queue.insert(&mut owner, new, &self.config);
            self.queue.enqueue(entry, flows, false);
            entry
        }
    }

    #[test]
    fn a_capped_tenant_is_not_offered_and_a_forgotten_one_leaves_no_group_behind() {
        let (mut fixture, mut flows) =
            (Fixture::new(Policy::builder().capacity(1)), TenantFlows::default());
        let ticket = Ticket::new("acme").group("team");
        let entry = fixture.enqueue(&ticket, &mut flows, Eligibility::Capped);
        let queue = &mut fixture.queue;
        assert!(
            queue.len() == 1
                && !queue.is_contended()
                && queue.offer(Class::Default, LimitSet::default()).is_none()
        );

        queue.set_eligibility(&mut flows, Eligibility::Ordinary);
        assert_eq!(
            queue.offer(Class::Default, LimitSet::default()).map(|offer| offer.entry),
            Some(entry)
        );
        queue.withdraw(entry, &mut flows);
        assert!(!queue.remembers_nothing());
        queue.forget(&mut flows);
        assert!(queue.remembers_nothing());
    }
}

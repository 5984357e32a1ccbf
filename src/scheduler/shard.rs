//! Starts and ends requests that need no decision, on credits that the scheduler has lent.
//!
//! Each thread has a shard of its own, as each processor has a batch of Linux's `percpu_counter`, so
//! threads share no memory while nothing waits. [`loans`](super::loans) is the scheduler's side of this.

use std::hash::BuildHasher;
use std::time::Duration;

use foldhash::fast::RandomState;
use hashbrown::HashTable;

use super::clock::{Clock, Time};
use super::event::Labels;
use super::ids::{RequestId, TenantId};
use super::requests::RequestRef;
use super::routes::{RouteId, route_key};
use super::stats::Usage;
use crate::name::Name;
use crate::policy::Charge;
use crate::ticket::{Class, Deadline, MAX_COST, Ticket};
use crate::weight::Weight;

/// Threads beyond this many share shards.
pub(crate) const SHARDS: usize = 32;
/// A shard is busy after this many starts and ends within this time. It then reads the clock only for one
/// in `STRIDE` of them, until it finds a pause.
const BUSY_COUNT: u32 = 2048;
const BUSY_SPAN: Duration = Duration::from_millis(32);
const STRIDE: u32 = 32;
const PAUSE: Duration = Duration::from_millis(1);

/// The tickets of one tenant that the policy treats alike.
pub(super) struct Account {
    tenant: Name,
    class: Class,
    weight: Option<Weight>,
    /// The tier, profile and group, if the tickets have any.
    names: Option<Box<[Option<Name>; 3]>>,
    pub(super) id: TenantId,
    labels: Labels,
    /// The slots of the tenant's cap that have been lent, and how many of those are free.
    pub(super) slots: u32,
    pub(super) credits: u32,
    pub(super) usage: Usage,
}

impl Account {
    #[inline(always)]
    fn fits(&self, ticket: &Ticket) -> bool {
        let has_names = match self.names.as_deref() {
            None => ticket.tier.is_none() && ticket.profile.is_none() && ticket.group.is_none(),
            Some([tier, profile, group]) => {
                (tier, profile, group) == (&ticket.tier, &ticket.profile, &ticket.group)
            }
        };
        self.tenant == ticket.tenant
            && self.class == ticket.class
            && self.weight == ticket.weight
            && has_names
    }

    fn ticket(&self) -> Ticket {
        let [tier, profile, group] = self.names.as_deref().cloned().unwrap_or_default();
        let (tenant, class, weight) = (self.tenant.clone(), self.class, self.weight);
        Ticket { tenant, class, weight, tier, profile, group, ..Ticket::new("") }
    }
}

/// What the shard runs of one route.
pub(super) struct RouteCount {
    pub(super) id: RouteId,
    pub(super) running: u32,
    /// The `running` that the scheduler last heard of, and the starts since then.
    pub(super) reported: u32,
    pub(super) starts: u32,
    /// A request goes to the scheduler once this many run, or from this time on, to be timed.
    pub(super) most: u32,
    pub(super) next_sample: Time,
}

/// How far a request has come.
#[derive(Clone, Copy, Default, PartialEq, PartialOrd)]
pub(crate) enum Step {
    #[default]
    Granted,
    Running,
    Responding,
}

/// A request that holds one credit.
#[derive(Clone, Default)]
pub(super) struct Lent {
    /// It is zero for a place that is free.
    pub(super) serial: u64,
    pub(super) account: u16,
    pub(super) route: Option<u8>,
    pub(super) step: Step,
    /// Whether its latency has ended, so that dropping it is no hang-up.
    pub(super) is_answered: bool,
    /// Whether the clock was read for `started`.
    is_timed: bool,
    pub(super) started: Time,
    cost: u64,
    timeout: Option<Duration>,
    deadline: Option<Deadline>,
    subtenant: Option<Name>,
}

/// Invariant: each credit is one place in `requests`, whose index is in `credits` while it is free.
pub(crate) struct Shard {
    pub(super) number: usize,
    pub(super) is_open: bool,
    pub(super) slots: usize,
    credits: Vec<u32>,
    /// The places whose credits have gone back to the scheduler.
    vacant: Vec<u32>,
    requests: Vec<Lent>,
    pub(super) accounts: Vec<Account>,
    accounts_by_hash: HashTable<(u64, u16)>,
    /// It is empty if the policy tells no routes apart.
    pub(super) routes: Vec<RouteCount>,
    routes_by_key: HashTable<(u64, u8)>,
    pub(super) has_routes: bool,
    pub(super) charge: Charge,
    pub(super) hasher: RandomState,
    last_serial: u64,
    pub(super) clock: Clock,
    /// How many more times the clock goes unread, and how often it has been read since `counted_from`.
    unread: u32,
    reads: u32,
    counted_from: Time,
}

impl Shard {
    pub(crate) fn new(number: usize) -> Self {
        Self {
            number,
            is_open: false,
            slots: 0,
            credits: Vec::new(),
            vacant: Vec::new(),
            requests: Vec::new(),
            accounts: Vec::new(),
            accounts_by_hash: HashTable::new(),
            routes: Vec::new(),
            routes_by_key: HashTable::new(),
            has_routes: false,
            charge: Charge::default(),
            hasher: RandomState::default(),
            last_serial: 0,
            clock: Clock::default(),
            unread: 0,
            reads: 0,
            counted_from: Time::ZERO,
        }
    }

    pub(crate) fn running(&self) -> usize {
        self.slots - self.credits.len()
    }

    pub(super) fn has_credit(&self) -> bool {
        !self.credits.is_empty()
    }

    pub(super) fn add_credits(&mut self, count: usize) {
        for _ in 0..count {
            let place = self.vacant.pop().unwrap_or_else(|| {
                self.requests.push(Lent::default());
                self.requests.len() as u32 - 1
            });
            self.credits.push(place);
        }
        self.slots += count;
    }

    /// Some of its requests.
    pub(super) fn batch(&self, count: usize) -> Vec<RequestRef> {
        let held = self.requests.iter().enumerate().filter(|(_, lent)| lent.serial != 0);
        held.take(count)
            .map(|(index, it)| RequestRef { id: RequestId::new(index), serial: it.serial })
            .collect()
    }

    /// Gives up its credits and its memory. It must have no requests, accounts or routes.
    pub(super) fn clear(&mut self) {
        *self = Self { last_serial: self.last_serial, ..Self::new(self.number) };
    }

    /// Returns whether it has read the clock.
    #[inline]
    fn tick(&mut self, now: impl FnOnce() -> Time) -> bool {
        let is_due = self.unread == 0;
        if is_due {
            self.set_time(now())
        } else {
            self.unread -= 1
        }
        is_due
    }

    fn set_time(&mut self, now: Time) {
        let before = self.clock.now();
        self.clock.advance(now);
        let was_busy = self.reads >= BUSY_COUNT;
        if was_busy && now > before.plus(PAUSE) {
            // These may have started after the pause, and must not be charged for it.
            let unsure = self.requests.iter_mut().filter(|it| !it.is_timed && it.started == before);
            unsure.for_each(|request| request.started = now);
        } else if was_busy {
            return self.unread = STRIDE - 1;
        }
        if was_busy || now > self.counted_from.plus(BUSY_SPAN) {
            (self.reads, self.counted_from) = (0, now);
        }
        self.reads += 1;
    }

    #[inline]
    fn hash(&self, ticket: &Ticket) -> u64 {
        match (&ticket.profile, &ticket.group) {
            (None, None) => self.hasher.hash_one(&ticket.tenant),
            names => self.hasher.hash_one((&ticket.tenant, names)),
        }
    }

    #[inline]
    pub(super) fn find_account(&self, ticket: &Ticket) -> Option<usize> {
        let fits = |&(_, index): &(u64, u16)| self.accounts[usize::from(index)].fits(ticket);
        self.accounts_by_hash.find(self.hash(ticket), fits).map(|&(_, index)| index.into())
    }

    pub(super) fn add_account(
        &mut self,
        ticket: &Ticket,
        id: TenantId,
        labels: Labels,
        is_capped: bool,
    ) -> usize {
        let (hash, index) = (self.hash(ticket), self.accounts.len());
        let names = [&ticket.tier, &ticket.profile, &ticket.group];
        self.accounts.push(Account {
            tenant: ticket.tenant.clone(),
            class: ticket.class,
            weight: ticket.weight,
            names: names
                .iter()
                .any(|name| name.is_some())
                .then(|| Box::new(names.map(Clone::clone))),
            id,
            labels,
            slots: 0,
            credits: if is_capped { 0 } else { u32::MAX },
            usage: Usage::default(),
        });
        self.accounts_by_hash.insert_unique(hash, (hash, index as u16), |&(hash, _)| hash);
        index
    }

    #[inline]
    pub(super) fn find_route(&self, key: u64) -> Option<u8> {
        self.routes_by_key.find(key, |it| it.0 == key).map(|&(_, index)| index)
    }

    pub(super) fn add_route(&mut self, key: u64, id: RouteId) -> u8 {
        let index = self.routes.len() as u8;
        self.routes.push(RouteCount {
            id,
            running: 0,
            reported: 0,
            starts: 0,
            most: 0,
            next_sample: Time::ZERO,
        });
        self.routes_by_key.insert_unique(key, (key, index), |&(key, _)| key);
        index
    }

    /// Stops new starts. The accounts and routes stay until the scheduler has taken them.
    pub(super) fn close(&mut self) {
        self.is_open = false;
        (self.accounts_by_hash, self.routes_by_key) = Default::default();
    }

    /// Grants a slot, if the shard has every credit that the ticket needs.
    #[inline]
    pub(crate) fn start(
        &mut self,
        ticket: &Ticket,
        now: impl FnOnce() -> Time,
    ) -> Option<(RequestRef, Labels)> {
        let place = *self.credits.last().filter(|_| ticket.slots == 1)? as usize;
        let account = self.find_account(ticket).filter(|&it| self.accounts[it].credits > 0)?;
        let is_timed = self.tick(now);
        let (started, mut route) = (self.clock.now(), None);
        if self.has_routes {
            let index = self.find_route(route_key(ticket, &self.hasher))?;
            let count = &mut self.routes[usize::from(index)];
            if count.running >= count.most || started >= count.next_sample {
                return None;
            }
            (count.running, count.starts, route) =
                (count.running + 1, count.starts + 1, Some(index));
        }
        self.credits.pop();
        self.last_serial += 1;
        let (serial, lent) =
            (RequestRef::lent_serial(self.number, self.last_serial), &mut self.requests[place]);
        (lent.serial, lent.account, lent.route, lent.step) =
            (serial, account as u16, route, Step::Granted);
        (lent.is_answered, lent.is_timed, lent.started) = (false, is_timed, started);
        (lent.cost, lent.timeout, lent.deadline) = (ticket.cost, ticket.timeout, ticket.deadline);
        if lent.subtenant.is_some() || ticket.subtenant.is_some() {
            lent.subtenant = ticket.subtenant.clone();
        }
        let account = &mut self.accounts[account];
        account.credits -= 1;
        Some((RequestRef { id: RequestId::new(place), serial }, account.labels))
    }

    /// The request, unless it has ended or become the scheduler's.
    #[inline]
    pub(super) fn get(&mut self, request: RequestRef) -> Option<&mut Lent> {
        self.requests.get_mut(request.id.index()).filter(|lent| lent.serial == { request.serial })
    }

    // Each of the following returns `None` for a request that is not here.

    /// Hands over the slot, and gives the request's labels and cost.
    #[inline]
    pub(crate) fn collect(&mut self, request: RequestRef) -> Option<(Labels, u64)> {
        let lent = self.get(request)?;
        lent.step = Step::Running;
        let (cost, account) = (lent.cost, usize::from(lent.account));
        Some((self.accounts[account].labels, cost))
    }

    /// Notes that the request has come this far, and whether its latency has ended.
    pub(crate) fn advance(
        &mut self,
        request: RequestRef,
        step: Step,
        is_answered: bool,
    ) -> Option<()> {
        let lent = self.get(request)?;
        lent.step = if step > lent.step { step } else { lent.step };
        lent.is_answered |= is_answered;
        Some(())
    }

    /// Frees the slot of a request that has run, and gives its labels and final cost. A hang-up is left to
    /// the scheduler, if that would learn from it.
    #[inline]
    pub(crate) fn finish(
        &mut self,
        request: RequestRef,
        settled: Option<u64>,
        is_hang_up: bool,
        now: impl FnOnce() -> Time,
    ) -> Option<(Labels, u64)> {
        self.tick(now);
        let is_lesson = is_hang_up && self.has_routes;
        let &mut Lent { account, started, cost, .. } =
            self.get(request).filter(|it| it.is_answered || !is_lesson)?;
        self.vacate(request);
        self.credits.push(request.id.index() as u32);
        let (account, settled) =
            (&mut self.accounts[usize::from(account)], settled.unwrap_or(cost).min(MAX_COST));
        account.credits += 1;
        account.usage.update(&self.clock);
        account.usage.count_admission(0.0);
        match self.charge {
            Charge::SlotTime => {
                account.usage.add_slot_time(cost, self.clock.now().seconds_since(started))
            }
            Charge::Cost => account.usage.add_cost(settled as i64),
        }
        Some((account.labels, settled))
    }

    #[inline]
    fn vacate(&mut self, request: RequestRef) {
        let lent = &mut self.requests[request.id.index()];
        lent.serial = 0;
        if let Some(route) = lent.route {
            self.routes[usize::from(route)].running -= 1;
        }
    }

    /// Gives up a request that is here, together with its credit.
    pub(super) fn give_up(&mut self, request: RequestRef) {
        self.vacate(request);
        self.vacant.push(request.id.index() as u32);
        self.slots -= 1;
    }

    /// The request's ticket, with the class that it runs in.
    pub(crate) fn running_ticket(&mut self, request: RequestRef) -> Option<Ticket> {
        let lent = self.get(request)?.clone();
        Some(self.ticket(&lent).class(self.accounts[usize::from(lent.account)].labels.class))
    }

    /// A ticket that the policy treats as it did the request's.
    pub(super) fn ticket(&self, lent: &Lent) -> Ticket {
        let (cost, timeout, subtenant) = (lent.cost, lent.timeout, lent.subtenant.clone());
        Ticket {
            cost,
            timeout,
            subtenant,
            deadline: lent.deadline,
            ..self.accounts[usize::from(lent.account)].ticket()
        }
    }
}

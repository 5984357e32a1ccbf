//! The tenants that a partition remembers, what each holds, and which to forget.
//!
//! Eviction is least recently used, with a second chance for a tenant in debt.

use std::ops::Index;

use super::clock::{Clock, HALF_LIFE, Time};
use super::config::TenantConfig;
use super::ids::{TenantId, TenantKey};
use super::queue::{Owner, TenantFlows};
use super::routes::RouteId;
use super::stats::Usage;
use super::store::{Cursor, Links, List, NameHash, Table};
use crate::name::Name;

/// A tenant without debt is forgotten after this many idle half-lives, which is about a minute.
const IDLE_PERIODS: u32 = 7;
/// This many of the longest idle tenants are compared, to forget the one with the least debt.
const SAMPLE: usize = 16;

/// The slots that a tenant holds, and the most that it may.
#[derive(Clone, Copy)]
pub(crate) struct Holding {
    pub(super) held: u32,
    pub(super) cap: u32,
    /// Its next request may start only while it holds fewer than this.
    bound_for_next: u32,
}

impl Holding {
    pub(super) fn is_capped(self) -> bool {
        self.held >= self.bound_for_next
    }
}

pub(super) struct Tenant {
    pub(super) name: Name,
    pub(super) hash: NameHash,
    pub(super) config: TenantConfig,
    pub(super) flows: TenantFlows,
    pub(super) queued: u32,
    /// How many of those are standing requests, which take no place.
    pub(super) standing: u32,
    /// In slots.
    pub(super) in_flight: u32,
    /// Its requests that run on borrowed slots.
    borrowers: u32,
    /// How many accounts it has on shards, and the slots of its cap that those have been lent.
    pub(super) accounts: u16,
    pub(super) lent: u32,
    /// The slots below its cap that are kept for its next request, beyond the first.
    kept: u16,
    /// Whether a rate holds its waiting requests back.
    pub(super) is_over_rate: bool,
    pub(super) queued_cost: u64,
    pub(super) usage: Usage,
    in_idle: Links<TenantKey>,
}

impl Tenant {
    pub(super) fn is_idle(&self) -> bool {
        self.queued == 0 && self.in_flight == 0 && self.borrowers == 0 && self.accounts == 0
    }

    pub(super) fn places(&self) -> u32 {
        self.queued - self.standing
    }

    /// What a tenant holds under this cap. A wide request needs more room, but never more than the cap.
    /// Over its rate the tenant has no room, and nor has it for a turn while it is blocked.
    pub(super) fn holding(tenant: Option<&Self>, cap: u32) -> Holding {
        let Some(it) = tenant else { return Holding { held: 0, cap, bound_for_next: cap } };
        let is_stopped =
            it.is_over_rate || (it.config.blocked && it.standing > 0 && it.places() == 0);
        let room = cap - u32::from(it.kept).min(cap.saturating_sub(1));
        Holding { held: it.in_flight, cap, bound_for_next: if is_stopped { 0 } else { room } }
    }

    fn dequeue(&mut self, cost: u64, is_standing: bool) {
        self.standing -= u32::from(is_standing);
        (self.queued, self.queued_cost, self.kept) = (self.queued - 1, self.queued_cost - cost, 0);
    }

    fn links(&mut self) -> &mut Links<TenantKey> {
        &mut self.in_idle
    }
}

impl AsRef<Name> for Tenant {
    fn as_ref(&self) -> &Name {
        &self.name
    }
}

/// One step towards forgetting tenants.
pub(super) enum Eviction {
    Forget(TenantId),
    /// The longest idle tenant was in debt, and has gone to the back of the list.
    Spared,
    Done,
}

/// Invariant: a tenant is in `idle` exactly when it has nothing queued or in flight, and no account.
pub(super) struct Tenants {
    table: Table<Tenant, TenantKey>,
    /// The longest idle tenant comes first.
    idle: List<TenantKey>,
    waiting: usize,
    next_sweep: Time,
}

impl Tenants {
    /// `seed` keys the hashing of names, so it must be secret.
    pub(super) fn new(seed: u64) -> Self {
        Self { table: Table::new(seed), idle: List::default(), waiting: 0, next_sweep: Time::NEVER }
    }

    pub(super) fn len(&self) -> usize {
        self.table.items.len()
    }

    /// How many tenants have a request waiting.
    pub(super) fn waiting(&self) -> usize {
        self.waiting
    }

    pub(super) fn hash(&self, name: &Name) -> NameHash {
        self.table.hash(name)
    }

    pub(super) fn find(&self, hash: NameHash, name: &Name) -> Option<TenantId> {
        self.table.find(hash, name)
    }

    pub(super) fn get(&self, name: &Name) -> Option<TenantId> {
        self.table.get(name)
    }

    /// A hash that is the same for the requests of one tenant, subtenant and route.
    pub(super) fn hash_client(
        &self,
        tenant: NameHash,
        subtenant: Option<&Name>,
        route: Option<RouteId>,
    ) -> u32 {
        let Some(route) = route else { return 0 };
        let subtenant = subtenant.map_or(0, |name| self.hash(name).0.rotate_left(16));
        (tenant.0 ^ subtenant).wrapping_add((route.index() as u32).wrapping_mul(0x9e37_79b9))
    }

    /// Whose rates a name stands for, if that is known. No name stands for the partition's.
    pub(super) fn owner_of_rates(&self, name: Option<&Name>) -> Option<Option<TenantId>> {
        name.map_or(Some(None), |name| self.get(name).map(Some))
    }

    pub(super) fn scan(&self, cursor: &mut Cursor, count: usize) -> Option<Vec<TenantId>> {
        self.table.items.scan(cursor, count)
    }

    /// Adds an idle tenant.
    pub(super) fn insert(
        &mut self,
        hash: NameHash,
        name: &Name,
        config: TenantConfig,
        clock: &Clock,
    ) -> TenantId {
        let tenant = Tenant {
            name: name.clone(),
            hash,
            config,
            flows: TenantFlows::default(),
            queued: 0,
            standing: 0,
            in_flight: 0,
            borrowers: 0,
            accounts: 0,
            lent: 0,
            kept: 0,
            is_over_rate: false,
            queued_cost: 0,
            usage: Usage::default(),
            in_idle: Links::NONE,
        };
        let id = self.table.insert(hash, tenant);
        self.idle.push(&mut self.table.items, Tenant::links, id);
        if self.next_sweep == Time::NEVER {
            self.schedule_sweep(clock.now());
        }
        id
    }

    /// Removes an idle tenant that has no flows.
    pub(super) fn remove(&mut self, id: TenantId) {
        debug_assert!(self[id].is_idle());
        self.idle.remove(&mut self.table.items, Tenant::links, id);
        self.table.remove(id);
    }

    /// When idle tenants should next be forgotten, even without traffic.
    pub(super) fn next_sweep(&self) -> Time {
        self.next_sweep
    }

    /// A small table gets no sweep, since forgetting its tenants would free no memory.
    pub(super) fn schedule_sweep(&mut self, now: Time) {
        let is_large = self.table.items.has_pages();
        self.next_sweep = if is_large { now.plus(HALF_LIFE) } else { Time::NEVER };
    }

    pub(super) fn set_over_rate(&mut self, id: TenantId, is_over_rate: bool) {
        self.table.items[id].is_over_rate = is_over_rate;
    }

    pub(super) fn set_config(&mut self, id: TenantId, config: TenantConfig) {
        self.table.items[id].config = config;
    }

    /// The tenant as the queue sees it.
    pub(super) fn owner(&mut self, id: TenantId) -> Owner<'_> {
        let Tenant { name, config, flows, .. } = &mut self.table.items[id];
        Owner { id, name, config, flows }
    }

    /// The tenant's counters. They are up to date only in an operation that has changed its counts.
    pub(super) fn usage_mut(&mut self, id: TenantId) -> &mut Usage {
        &mut self.table.items[id].usage
    }

    /// Applies `change` to the tenant's counts, and keeps the idle list in step. It also marks the
    /// tenant as recently seen.
    fn update(&mut self, id: TenantId, clock: &Clock, change: impl FnOnce(&mut Tenant)) {
        let tenant = &mut self.table.items[id];
        let (was_idle, was_waiting) = (tenant.is_idle(), tenant.queued > 0);
        tenant.usage.update(clock);
        change(tenant);
        let is_idle = tenant.is_idle();
        self.waiting = self.waiting + usize::from(tenant.queued > 0) - usize::from(was_waiting);
        if was_idle {
            self.idle.remove(&mut self.table.items, Tenant::links, id);
        }
        if is_idle {
            self.idle.push(&mut self.table.items, Tenant::links, id);
        }
    }

    /// The tenant must have a request, so it is not idle.
    pub(super) fn open_account(&mut self, id: TenantId) {
        self.table.items[id].accounts += 1;
    }

    /// The tenant counts as last seen when it or the account was, which may be long ago.
    pub(super) fn close_account(&mut self, id: TenantId, usage: Usage) {
        let tenant = &mut self.table.items[id];
        tenant.accounts -= 1;
        tenant.usage.merge(usage);
        if tenant.is_idle() {
            self.idle.push(&mut self.table.items, Tenant::links, id);
        }
    }

    pub(super) fn lent_mut(&mut self, id: TenantId) -> &mut u32 {
        &mut self.table.items[id].lent
    }

    pub(super) fn touch(&mut self, id: TenantId, clock: &Clock) {
        self.update(id, clock, |_| {});
    }

    pub(super) fn enqueue(&mut self, id: TenantId, cost: u64, is_standing: bool, clock: &Clock) {
        self.update(id, clock, |tenant| {
            tenant.standing += u32::from(is_standing);
            (tenant.queued, tenant.queued_cost) = (tenant.queued + 1, tenant.queued_cost + cost)
        });
    }

    /// Starts none of the tenant's requests until its cap has room for this many slots, or one of its
    /// requests has left the queue.
    pub(super) fn await_room(&mut self, id: TenantId, width: u16) {
        let kept = &mut self.table.items[id].kept;
        *kept = (width - 1).max(*kept);
    }

    /// A request leaves the queue. One that is served must `start` first.
    pub(super) fn dequeue(&mut self, id: TenantId, cost: u64, is_standing: bool, clock: &Clock) {
        self.update(id, clock, |tenant| tenant.dequeue(cost, is_standing));
    }

    /// A request takes its slots. `load` is the rate at which it accrues slot time.
    pub(super) fn start(&mut self, id: TenantId, width: u16, load: u64, clock: &Clock) {
        self.update(id, clock, |tenant| {
            tenant.in_flight += u32::from(width);
            tenant.borrowers += u32::from(width == 0);
            tenant.usage.add_load(load);
        });
    }

    pub(super) fn finish(&mut self, id: TenantId, width: u16, load: u64, clock: &Clock) {
        self.update(id, clock, |tenant| {
            tenant.in_flight -= u32::from(width);
            tenant.borrowers -= u32::from(width == 0);
            tenant.usage.remove_load(load);
        });
    }

    /// Picks a tenant that has been idle for long. If the table `is_overfull`, any idle one will do.
    pub(super) fn next_eviction(
        &mut self,
        is_overfull: bool,
        clock: &Clock,
        mut debt: impl FnMut(&TenantFlows) -> f64,
    ) -> Eviction {
        let Some(oldest) = self.idle.first else { return Eviction::Done };
        if !is_overfull && clock.period().since(self[oldest].usage.period()) < IDLE_PERIODS {
            return Eviction::Done;
        }
        let mut least = (f64::INFINITY, oldest);
        for _ in 0..if is_overfull { SAMPLE } else { 1 } {
            let Some(id) = self.idle.first else { break };
            let debt = debt(&self[id].flows);
            if debt == 0.0 {
                return Eviction::Forget(id);
            }
            if debt < least.0 {
                least = (debt, id);
            }
            self.touch(id, clock);
        }
        if is_overfull { Eviction::Forget(least.1) } else { Eviction::Spared }
    }
}

impl Index<TenantId> for Tenants {
    type Output = Tenant;

    fn index(&self, id: TenantId) -> &Tenant {
        &self.table.items[id]
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::scheduler::config::Config;
    use crate::{Policy, Ticket};

    #[test]
    fn only_idle_tenants_are_evicted_and_debtors_last() {
        let config = Config::of(Policy::builder().capacity(1)).settings(&Ticket::new(""));
        let (mut tenants, mut clock) = (Tenants::new(1), Clock::default());
        let [busy, debtor, idle] = ["busy", "debtor", "idle"]
            .map(Name::new)
            .map(|name| tenants.insert(tenants.hash(&name), &name, config, &clock));
        tenants.start(busy, 1, 1, &clock);
        assert!(matches!(tenants.next_eviction(false, &clock, |_| 0.0), Eviction::Done));

        clock.advance(Time::ZERO.plus(HALF_LIFE * IDLE_PERIODS));
        assert!(matches!(tenants.next_eviction(false, &clock, |_| 1.0), Eviction::Spared));
        for (expected, is_overfull, debt) in [(idle, false, 0.0), (debtor, true, 1.0)] {
            let eviction = tenants.next_eviction(is_overfull, &clock, |_| debt);
            assert!(matches!(eviction, Eviction::Forget(id) if id == expected));
            tenants.remove(expected);
        }
        assert!(matches!(tenants.next_eviction(true, &clock, |_| 0.0), Eviction::Done));
    }
}

//! Each tenant's use of its rates, by name. An account outlasts its tenant's other records until it is
//! full again, so that being forgotten refills nothing.

use std::collections::VecDeque;

use super::balance::Balance;
use crate::name::Name;
use crate::scheduler::clock::Time;
use crate::scheduler::ids::TenantId;
use crate::scheduler::store::{Cursor, Id, Seat, SideTable, Table, Tournament};

/// At least this many accounts are kept for forgotten tenants, however few tenants are tracked.
const LEAST_CAPACITY: usize = 65_536;
/// In a full table, an account gives way only to one that takes this many times as long to refill. If
/// the nearest to full always went, tenants that visit in turn would each push out the next.
const ADVANTAGE: u64 = 2;

pub(super) struct Account {
    name: Name,
    pub(super) balance: Balance,
    /// It is set while the tenant's waiting requests are held back.
    pub(super) timer: Option<Seat>,
    /// The cost of the request that they are held back for.
    pub(super) next_cost: u64,
    has_tenant: bool,
    idle_seat: Option<Seat>,
    is_listed: bool,
}

impl AsRef<Name> for Account {
    fn as_ref(&self) -> &Name {
        &self.name
    }
}

/// Invariants: an account without a tenant has a seat in `idle`, under the time at which it will be full.
/// One whose balance is shared with peers is `listed`.
pub(super) struct Accounts {
    table: Table<Account>,
    by_tenant: SideTable<Id<Account>>,
    idle: Tournament<Time, Account>,
    idle_count: usize,
    pub(super) capacity: usize,
    listed: VecDeque<Name>,
    /// The accounts that were dropped before they were full, since this was last taken.
    pub(super) dropped: u64,
}

impl Accounts {
    pub(super) fn new(seed: u64) -> Self {
        let (by_tenant, idle, listed) = Default::default();
        Self {
            table: Table::new(seed),
            by_tenant,
            idle,
            idle_count: 0,
            capacity: 0,
            listed,
            dropped: 0,
        }
    }

    pub(super) fn get(&self, tenant: TenantId) -> Option<&Account> {
        Some(&self.table.items[*self.by_tenant.get(tenant)?])
    }

    pub(super) fn get_mut(&mut self, tenant: TenantId) -> Option<&mut Account> {
        Some(&mut self.table.items[*self.by_tenant.get(tenant)?])
    }

    pub(super) fn contains(&self, name: &Name) -> bool {
        self.table.items.len() > 0 && self.table.get(name).is_some()
    }

    /// Finds or makes the account, and takes it out of `idle`.
    fn activate(&mut self, name: &Name) -> Id<Account> {
        let hash = self.table.hash(name);
        let id = self.table.find(hash, name).unwrap_or_else(|| {
            let (name, balance) = (name.clone(), Balance::default());
            let account = Account {
                name,
                balance,
                timer: None,
                next_cost: 0,
                has_tenant: false,
                idle_seat: None,
                is_listed: false,
            };
            self.table.insert(hash, account)
        });
        self.unseat(id);
        id
    }

    fn unseat(&mut self, id: Id<Account>) {
        if let Some(seat) = self.table.items[id].idle_seat.take() {
            self.idle.remove(seat);
            self.idle_count -= 1;
        }
    }

    pub(super) fn open(&mut self, tenant: TenantId, name: &Name) {
        if self.by_tenant.get(tenant).is_none() {
            let id = self.activate(name);
            self.table.items[id].has_tenant = true;
            self.by_tenant.insert(tenant, id);
        }
    }

    /// The tenant is being forgotten.
    pub(super) fn close(&mut self, tenant: TenantId, now: Time) {
        if let Some(id) = self.by_tenant.take(tenant) {
            debug_assert!(self.table.items[id].timer.is_none());
            self.table.items[id].has_tenant = false;
            self.keep_or_drop(id, now);
        }
    }

    /// Changes the tenant's balance, if it has an account.
    pub(super) fn update(&mut self, tenant: TenantId, change: impl FnOnce(&mut Balance)) {
        if let Some(&id) = self.by_tenant.get(tenant) {
            change(&mut self.table.items[id].balance);
            self.list(id);
        }
    }

    /// Changes the account of this name, whether or not its tenant is known.
    pub(super) fn update_named<R>(
        &mut self,
        name: &Name,
        now: Time,
        change: impl FnOnce(&mut Account) -> R,
    ) -> R {
        let id = self.activate(name);
        let result = change(&mut self.table.items[id]);
        self.list(id);
        if !self.table.items[id].has_tenant {
            self.keep_or_drop(id, now);
        }
        result
    }

    fn keep_or_drop(&mut self, id: Id<Account>, now: Time) {
        // Removing two for each one added shrinks the table after a peak.
        for _ in 0..2 {
            let Some((_, full)) = self.idle.first().filter(|&(at, _)| at <= now) else { break };
            self.remove(full);
        }
        // The latest time is the key of a vacant seat.
        let full_at = self.table.items[id].balance.known.full_at(now).min(Time::LAST_BEFORE_NEVER);
        if full_at <= now {
            return self.remove(id);
        }
        let is_full = self.idle_count >= self.capacity.max(LEAST_CAPACITY);
        if let Some((at, nearest)) = self.idle.first().filter(|_| is_full) {
            self.dropped += 1;
            if full_at.nanos_since(now) / ADVANTAGE <= at.nanos_since(now) {
                return self.remove(id);
            }
            self.remove(nearest);
        }
        self.table.items[id].idle_seat = Some(self.idle.push(id, full_at));
        self.idle_count += 1;
    }

    fn remove(&mut self, id: Id<Account>) {
        self.unseat(id);
        self.table.remove(id);
    }

    fn list(&mut self, id: Id<Account>) {
        let account = &mut self.table.items[id];
        if account.balance.is_shared() && !std::mem::replace(&mut account.is_listed, true) {
            self.listed.push_back(account.name.clone());
        }
    }

    pub(super) fn listed(&self) -> usize {
        self.listed.len()
    }

    /// Visits the next listed account. It goes to the back of the list, unless it is no longer shared.
    pub(super) fn visit_listed(&mut self, visit: impl FnOnce(&Name, &mut Account)) {
        let Some(name) = self.listed.pop_front() else { return };
        let Some(id) = self.table.get(&name) else { return };
        visit(&name, &mut self.table.items[id]);
        self.table.items[id].is_listed = false;
        self.list(id);
    }

    /// Visits some more of all accounts. Returns whether there were any.
    pub(super) fn visit(
        &mut self,
        cursor: &mut Cursor,
        count: usize,
        mut visit: impl FnMut(&Name, &mut Balance),
    ) -> bool {
        let Some(ids) = self.table.items.scan(cursor, count) else { return false };
        for id in ids {
            let Account { name, balance, .. } = &mut self.table.items[id];
            visit(name, balance);
            self.list(id);
        }
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::rate::Measure;
    use crate::scheduler::granter::rates::{Correction, Tokens};

    #[test]
    fn in_a_full_table_only_a_much_larger_debt_pushes_another_out() {
        let mut accounts = Accounts::new(1);
        let costs = [9].into_iter().chain([2; LEAST_CAPACITY - 1]).chain([3, 9]);
        for (n, cost) in costs.enumerate() {
            accounts.update_named(&Name::new(&n.to_string()), Time::ZERO, |account| {
                let known = &mut account.balance.known;
                known.configure(
                    [(Measure::Cost, "10/day".parse().unwrap())].into_iter(),
                    Time::ZERO,
                );
                known.correct(Correction::take(Tokens::one(cost)), Time::ZERO);
            });
        }
        assert_eq!((accounts.table.items.len(), accounts.dropped), (LEAST_CAPACITY, 2));
        let kept = [0, LEAST_CAPACITY, LEAST_CAPACITY + 1];
        assert_eq!(
            kept.map(|n| accounts.contains(&Name::new(&n.to_string()))),
            [true, false, true]
        );
    }
}

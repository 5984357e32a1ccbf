//! Who has the most requests per weight in a class, by group and then by tenant.
//!
//! The ranking of waiting requests decides who loses a place in a full queue. The ranking of running
//! ones decides who is preempted.

use std::ops::Index;

use super::demand::Demand;
use crate::scheduler::ids::{EntryKey, TenantId};
use crate::scheduler::store::{Arena, Id, Key, List, Seat, Tournament};
use crate::ticket::{Class, PerClass};
use crate::weight::Weight;

pub(super) type AccountId = Id<Account>;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Measure {
    Waiting,
    /// Requests are counted by their slots, and only if they began while preemption was on.
    Running,
}

/// The most requests per weight come first, and then the account with the newest request.
#[derive(Clone, Copy, PartialEq)]
struct Load {
    per_weight: f32,
    newest: u32,
}

impl Key for Load {
    const LAST: Self = Self { per_weight: 0.0, newest: 0 };

    fn precedes(&self, other: &Self) -> bool {
        (self.per_weight, self.newest) > (other.per_weight, other.newest)
    }
}

#[derive(Clone, Copy, Default)]
struct Tally {
    requests: u32,
    /// How many of the requests could be a victim. The account has a seat while there are any.
    candidates: u32,
    seat: Option<Seat>,
}

type Rivals = [Tournament<Load, Account>; 2];

/// The requests of one class, over all profiles: a group's, or one tenant's within or outside a group.
pub(super) struct Account {
    class: Class,
    group: Option<AccountId>,
    weight: Weight,
    holder: Holder,
    /// How many flows, or for a group how many accounts, refer to this one.
    references: u32,
    tallies: [Tally; 2],
    demand: Demand,
    preemptible: List<EntryKey>,
}

enum Holder {
    Tenant(TenantId),
    Group(Box<Rivals>),
}

impl Account {
    pub(super) fn waiting(&self) -> u32 {
        self.tallies[Measure::Waiting as usize].requests
    }

    pub(super) fn class(&self) -> Class {
        self.class
    }

    pub(super) fn weight(&self) -> Weight {
        self.weight
    }

    pub(super) fn demand(&self) -> Demand {
        self.demand
    }

    /// It is `None` for a group's account.
    pub(super) fn tenant(&self) -> Option<TenantId> {
        match self.holder {
            Holder::Tenant(tenant) => Some(tenant),
            Holder::Group(_) => None,
        }
    }

    fn per_weight(&self, measure: Measure) -> f32 {
        self.tallies[measure as usize].requests as f32 / self.weight.get() as f32
    }
}

/// A set of rivals: a group's tenants, or else a class's groups and ungrouped tenants.
#[derive(Clone, Copy)]
pub(super) struct Scope {
    pub(super) class: Class,
    pub(super) group: Option<AccountId>,
}

/// Invariant: an account's key among its rivals is an upper bound of its load. The key is lowered
/// only when a victim is needed, so that a dispatch does little work here.
#[derive(Default)]
pub(super) struct Ranking {
    accounts: Arena<Account>,
    classes: PerClass<Rivals>,
    last_start: u32,
}

impl Ranking {
    #[cfg(test)]
    pub(super) fn len(&self) -> usize {
        self.accounts.len()
    }

    /// Opens a tenant's account, or a group's if `tenant` is `None`. Nothing refers to it yet.
    pub(super) fn open(
        &mut self,
        scope: Scope,
        tenant: Option<TenantId>,
        weight: Weight,
    ) -> AccountId {
        scope.group.into_iter().for_each(|group| self.retain(group));
        self.accounts.insert(Account {
            class: scope.class,
            group: scope.group,
            weight,
            holder: tenant.map_or_else(|| Holder::Group(Box::default()), Holder::Tenant),
            references: 0,
            tallies: Default::default(),
            demand: Demand::default(),
            preemptible: List::default(),
        })
    }

    pub(super) fn retain(&mut self, id: AccountId) {
        self.accounts[id].references += 1;
    }

    /// Closes the account with its last reference. Returns whether its group's account closed too.
    pub(super) fn release(&mut self, id: AccountId) -> bool {
        let account = &mut self.accounts[id];
        account.references -= 1;
        if account.references > 0 {
            return false;
        }
        debug_assert!(account.tallies.iter().all(|tally| tally.requests == 0));
        let (group, is_group) = (account.group, account.tenant().is_none());
        self.accounts.remove(id);
        is_group || group.is_some_and(|group| self.release(group))
    }

    fn rivals(&mut self, measure: Measure, scope: Scope) -> &mut Tournament<Load, Account> {
        match scope.group.map(|group| &mut self.accounts[group].holder) {
            Some(Holder::Group(members)) => &mut members[measure as usize],
            _ => &mut self.classes[scope.class][measure as usize],
        }
    }

    /// Counts a request for a tenant's account and its group's, as `size` requests.
    pub(super) fn add(&mut self, measure: Measure, id: AccountId, size: u16, is_candidate: bool) {
        let newest = (measure == Measure::Running && is_candidate).then(|| {
            self.last_start = self.last_start.wrapping_add(1);
            self.last_start
        });
        let mut next = Some(id);
        while let Some(id) = next {
            let account = &mut self.accounts[id];
            let tally = &mut account.tallies[measure as usize];
            tally.requests += u32::from(size);
            tally.candidates += u32::from(is_candidate);
            next = account.group;
            self.raise(measure, id, newest);
        }
    }

    /// Takes a request off the count, or off the candidates, or both.
    pub(super) fn subtract(
        &mut self,
        measure: Measure,
        id: AccountId,
        requests: u32,
        candidates: u32,
    ) {
        let mut next = Some(id);
        while let Some(id) = next {
            let Account { tallies, class, group, .. } = &mut self.accounts[id];
            let (tally, scope) =
                (&mut tallies[measure as usize], Scope { class: *class, group: *group });
            tally.requests -= requests;
            tally.candidates -= candidates;
            debug_assert!(tally.candidates <= tally.requests);
            if let Some(seat) = tally.seat.take_if(|_| tally.candidates == 0) {
                self.rivals(measure, scope).remove(seat);
            }
            next = scope.group;
        }
    }

    pub(super) fn set_weight(&mut self, id: AccountId, weight: Weight) {
        self.accounts[id].weight = weight;
        self.raise(Measure::Waiting, id, None);
        self.raise(Measure::Running, id, None);
    }

    fn raise(&mut self, measure: Measure, id: AccountId, newest: Option<u32>) {
        let account = &self.accounts[id];
        let Tally { candidates: 1.., seat, .. } = account.tallies[measure as usize] else { return };
        let per_weight = account.per_weight(measure);
        let rivals = self.rivals(measure, Scope { class: account.class, group: account.group });
        let Some(seat) = seat else {
            let seat = rivals.push(id, Load { per_weight, newest: newest.unwrap_or(0) });
            return self.accounts[id].tallies[measure as usize].seat = Some(seat);
        };
        let bound = rivals.key(seat);
        if per_weight > bound.per_weight || newest.is_some() {
            rivals.update(seat, Load { per_weight, newest: newest.unwrap_or(bound.newest) });
        }
    }

    /// The rival with the most requests per weight, among those that have a candidate.
    pub(super) fn first(&mut self, measure: Measure, scope: Scope) -> Option<AccountId> {
        loop {
            let (bound, id) = self.rivals(measure, scope).first()?;
            let account = &self.accounts[id];
            let (per_weight, seat) =
                (account.per_weight(measure), account.tallies[measure as usize].seat?);
            if per_weight == bound.per_weight {
                return Some(id);
            }
            self.rivals(measure, scope).update(seat, Load { per_weight, ..bound });
        }
    }

    /// A rival with a request waiting, picked at random.
    pub(super) fn sample(&mut self, scope: Scope, rng: &mut fastrand::Rng) -> Option<AccountId> {
        self.rivals(Measure::Waiting, scope).sample(rng)
    }

    /// Changes the demand of an account and of its group.
    pub(super) fn update_demand(&mut self, id: AccountId, change: impl Fn(&mut Demand)) {
        let mut next = Some(id);
        while let Some(id) = next {
            let account = &mut self.accounts[id];
            change(&mut account.demand);
            next = account.group;
        }
    }

    /// A tenant's requests that can be preempted, in the order of dispatch.
    pub(super) fn preemptible(&mut self, id: AccountId) -> &mut List<EntryKey> {
        &mut self.accounts[id].preemptible
    }
}

impl Index<AccountId> for Ranking {
    type Output = Account;

    fn index(&self, id: AccountId) -> &Account {
        &self.accounts[id]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_request_counts_but_only_an_account_with_a_candidate_is_first() {
        let (mut ranking, scope) = (Ranking::default(), Scope { class: Class::Bulk, group: None });
        let tenant = Some(Arena::default().insert(()));
        let [light, heavy] =
            [1.0, 4.0].map(|weight| ranking.open(scope, tenant, Weight::clamped(weight).unwrap()));
        (0..7).for_each(|_| ranking.add(Measure::Running, heavy, 1, true));
        (0..2).for_each(|_| ranking.add(Measure::Running, light, 1, false));
        assert_eq!(ranking.first(Measure::Running, scope), Some(heavy));
        ranking.add(Measure::Running, light, 1, true);
        assert_eq!(ranking.first(Measure::Running, scope), Some(light));
        ranking.subtract(Measure::Running, light, 2, 0);
        assert_eq!(ranking.first(Measure::Running, scope), Some(heavy));
        assert_eq!(ranking.first(Measure::Waiting, scope), None);
    }
}

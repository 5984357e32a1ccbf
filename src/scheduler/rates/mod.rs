//! When a request may start, under the token buckets of its tenant and its partition, and the limit
//! of an upstream.

mod balance;
mod bucket;
mod forgotten;
mod pacer;

use std::time::Duration;

use self::balance::Balance;
pub(crate) use self::balance::{Peers, RateUse};
pub(super) use self::bucket::Demand;
pub(crate) use self::bucket::Quota;
use self::forgotten::Forgotten;
use self::pacer::Pacer;
pub(super) use self::pacer::Refusal;
use super::clock::Time;
use super::ids::{TenantId, TenantKey};
use super::store::{Seat, SideTable, Tournament};
use crate::name::Name;
use crate::policy::Limits;
use crate::rate::{Measure, Rate, RateSet};

/// An upstream can stop requests for no longer than this.
pub(super) const LONGEST_PAUSE: Duration = Duration::from_secs(300);

#[derive(Default)]
struct Account {
    balance: Balance,
    /// It is set while the tenant's waiting requests are held back.
    timer: Option<Seat>,
    /// The cost of the request that they are held back for.
    next_cost: u64,
}

/// Invariants: a tenant has a timer only while it has requests waiting. No timer is before `next_wake`.
pub(super) struct Rates {
    /// Whether there has ever been a rate or a pause. Until then, nothing here is looked at.
    is_in_use: bool,
    accounts: SideTable<Account>,
    timers: Tournament<Time, TenantKey>,
    forgotten: Forgotten,
    partition: Balance,
    peers: Option<Peers>,
    /// It is `None` without the setting `adaptive`.
    pacer: Option<Pacer>,
    /// When the partition can afford the request whose turn it is, if it cannot now.
    held_until: Option<Time>,
    next_wake: Time,
}

impl Rates {
    pub(super) fn new(limits: &Limits, seed: u64) -> Self {
        let mut rates = Self {
            is_in_use: false,
            accounts: SideTable::default(),
            timers: Tournament::default(),
            forgotten: Forgotten::new(seed),
            partition: Balance::default(),
            peers: None,
            pacer: None,
            held_until: None,
            next_wake: Time::NEVER,
        };
        rates.configure(limits, Time::ZERO);
        rates
    }

    pub(super) fn configure(&mut self, limits: &Limits, now: Time) {
        self.partition.configure(RateSet::first_of([&limits.rates].into_iter()), now);
        self.is_in_use |= !self.partition.known.is_empty();
        self.pacer = limits.adaptive.then(|| self.pacer.take().unwrap_or_default());
    }

    #[inline]
    pub(super) fn is_in_use(&self) -> bool {
        self.is_in_use
    }

    #[inline]
    pub(super) fn next_wake(&self) -> Time {
        self.next_wake
    }

    fn update_next_wake(&mut self) {
        let first = self.timers.first().map_or(Time::NEVER, |(at, _)| at);
        self.next_wake = first.min(self.held_until.unwrap_or(Time::NEVER));
    }

    // Tenants.

    /// Whether a tenant that has been forgotten has used tokens that are not back yet.
    pub(super) fn remembers(&self, name: &Name) -> bool {
        self.forgotten.contains(name)
    }

    fn open(&mut self, id: TenantId, name: &Name) -> &mut Account {
        self.is_in_use = true;
        if self.accounts.get(id).is_none() {
            let balance = Balance::new(self.forgotten.take(name).unwrap_or_default());
            self.accounts.insert(id, Account { balance, ..Account::default() });
        }
        self.accounts.get_mut(id).expect("it was just inserted")
    }

    pub(super) fn set_rates(
        &mut self,
        id: TenantId,
        name: &Name,
        rates: impl Iterator<Item = (Measure, Rate)>,
        now: Time,
    ) {
        let mut rates = rates.peekable();
        if rates.peek().is_some() || self.accounts.get(id).is_some() || self.remembers(name) {
            self.open(id, name).balance.configure(rates, now);
        }
    }

    pub(super) fn forget(&mut self, id: TenantId, name: &Name, now: Time) {
        if let Some(account) = self.accounts.take(id) {
            debug_assert!(account.timer.is_none());
            self.forgotten.keep(name, account.balance.known, now);
        }
    }

    /// When the tenant can afford a request of this cost, after the demand `ahead` of it.
    pub(super) fn tenant_ready_at(
        &mut self,
        id: TenantId,
        ahead: Demand,
        cost: u64,
        now: Time,
    ) -> Time {
        self.accounts
            .get_mut(id)
            .map_or(now, |account| account.balance.known.ready_at(ahead, cost, now))
    }

    /// When the tenant's next request could start.
    pub(super) fn next_start_of(&mut self, id: TenantId, now: Time) -> Time {
        let timer = self
            .accounts
            .get(id)
            .and_then(|account| account.timer)
            .map(|seat| self.timers.key(seat));
        timer.unwrap_or_else(|| self.tenant_ready_at(id, Demand::default(), 1, now))
    }

    /// Sets or clears the tenant's timer, and returns whether its waiting requests are held back.
    /// `next_cost` is the cost of the first of them, unless that is as before.
    pub(super) fn review(
        &mut self,
        id: TenantId,
        has_waiting: bool,
        next_cost: Option<u64>,
        now: Time,
    ) -> bool {
        let Some(account) = self.accounts.get_mut(id) else { return false };
        account.next_cost = next_cost.unwrap_or(account.next_cost).max(1);
        let at = if has_waiting {
            let Account { balance, next_cost, .. } = account;
            balance
                .known
                .ready_at(Demand::default(), *next_cost, now)
                .max(balance.expected_at(*next_cost, now))
        } else {
            now
        };
        match (account.timer, at.min(Time::LAST_BEFORE_NEVER)) {
            (None, at) if at <= now => return false,
            (None, at) => account.timer = Some(self.timers.push(id, at)),
            (Some(seat), at) if at > now => self.timers.update(seat, at),
            (Some(seat), _) => {
                self.timers.remove(seat);
                account.timer = None;
            }
        }
        self.update_next_wake();
        at > now
    }

    /// A tenant whose timer has come. The caller must `review` it.
    pub(super) fn due(&self, now: Time) -> Option<TenantId> {
        self.timers.first().filter(|&(at, _)| at <= now).map(|(_, id)| id)
    }

    pub(super) fn pause_tenant(&mut self, id: TenantId, name: &Name, end: Time) {
        self.open(id, name).balance.known.pause_until(end);
    }

    #[cfg_attr(not(feature = "http"), expect(dead_code))]
    pub(super) fn quotas(&mut self, id: TenantId, now: Time) -> Vec<Quota> {
        self.accounts
            .get_mut(id)
            .map(|account| account.balance.known.quotas(now))
            .unwrap_or_default()
    }

    // The partition.

    pub(super) fn partition_ready_at(&mut self, cost: u64, now: Time) -> Time {
        let paced = self.pacer.as_ref().map_or(now, Pacer::ready_at);
        self.partition.known.ready_at(Demand::default(), cost, now).max(paced)
    }

    pub(super) fn held_until(&self) -> Option<Time> {
        self.held_until
    }

    pub(super) fn hold_until(&mut self, time: Option<Time>) {
        self.held_until = time;
        self.update_next_wake();
    }

    pub(super) fn pause_partition(&mut self, end: Time) {
        self.is_in_use = true;
        self.partition.known.pause_until(end);
    }

    /// The serial number of a request that begins to run, for a later `refused`.
    #[inline]
    pub(super) fn count_start(&mut self, now: Time) -> u64 {
        self.pacer.as_mut().map_or(0, |pacer| pacer.count_start(now))
    }

    pub(super) fn refused(&mut self, refusal: Refusal, now: Time) {
        if let Some(pacer) = &mut self.pacer {
            self.is_in_use = true;
            pacer.refused(refusal, now);
        }
    }

    /// The requests a second that an upstream is being sent at most.
    pub(super) fn pace(&self, now: Time) -> Option<f64> {
        self.pacer.as_ref()?.pace(now)
    }

    // Both.

    /// Takes the tokens of a request that is given its slot.
    pub(super) fn take(&mut self, id: TenantId, cost: u64, now: Time) {
        self.correct(id, Demand::one(cost), Demand::default(), now);
        self.pacer.iter_mut().for_each(|pacer| pacer.space(now));
    }

    /// Takes more tokens, which may leave a debt, and gives others back.
    pub(super) fn correct(&mut self, id: TenantId, taken: Demand, returned: Demand, now: Time) {
        self.partition.correct(taken, returned, self.peers, now);
        if let Some(account) = self.accounts.get_mut(id) {
            account.balance.correct(taken, returned, self.peers, now);
        }
    }

    pub(super) fn return_request_to_partition(&mut self, now: Time) {
        self.partition.correct(Demand::default(), Demand::one(0), self.peers, now);
    }

    /// Gives a request's token back to its tenant alone, since an upstream may have counted it.
    pub(super) fn return_request(&mut self, id: TenantId, now: Time) {
        if let Some(account) = self.accounts.get_mut(id) {
            account.balance.correct(Demand::default(), Demand::one(0), self.peers, now);
        }
    }

    // Other schedulers that draw on the same buckets. An owner of `None` is the partition.

    pub(super) fn set_peers(&mut self, peers: Option<Peers>) {
        self.peers = peers;
    }

    /// The longest that their predicted use can delay a request, if there are any.
    pub(super) fn longest_predicted_delay(&self) -> Option<Duration> {
        self.peers.map(Peers::longest_delay)
    }

    fn balance(&mut self, owner: Option<TenantId>) -> Option<&mut Balance> {
        owner.map_or(Some(&mut self.partition), |id| Some(&mut self.accounts.get_mut(id)?.balance))
    }

    /// When their predicted use lets a request of this cost start.
    pub(super) fn expected_at(&mut self, owner: Option<TenantId>, cost: u64, now: Time) -> Time {
        self.balance(owner).map_or(now, |balance| balance.expected_at(cost, now))
    }

    pub(super) fn urgency(&mut self, owner: Option<TenantId>, now: Time) -> Option<f64> {
        let is_holding_back = match owner {
            Some(id) => self.accounts.get(id)?.timer.is_some(),
            None => self.held_until.is_some(),
        };
        self.balance(owner)?.urgency(is_holding_back, now)
    }

    pub(super) fn take_use(&mut self, owner: Option<TenantId>, now: Time) -> Option<RateUse> {
        self.balance(owner)?.take_use(now)
    }

    pub(super) fn learn(&mut self, owner: Option<TenantId>, answer: &RateUse, now: Time) {
        if let (Some(peers), Some(balance)) = (self.peers, self.balance(owner)) {
            balance.learn(answer, peers, now);
        }
    }
}

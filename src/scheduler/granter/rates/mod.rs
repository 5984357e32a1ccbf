//! When a request may start, under the token buckets of its tenant and its partition, and the limit
//! of an upstream.

mod balance;
mod bucket;
mod forgotten;
mod pacer;

use std::time::Duration;

use self::balance::Balance;
pub(crate) use self::balance::{Peers, RateUse};
pub(crate) use self::bucket::Quota;
pub(crate) use self::bucket::Tokens;
use self::forgotten::Forgotten;
use self::pacer::Pacer;
pub(crate) use self::pacer::Refusal;
use super::{Blocker, Candidate, Ruling, Stance};
use crate::name::Name;
use crate::policy::Limits;
use crate::rate::{Measure, Rate, RateSet};
use crate::scheduler::clock::Time;
use crate::scheduler::ids::{TenantId, TenantKey};
use crate::scheduler::store::{Seat, SideTable, Tournament};

/// An upstream can stop requests for no longer than this.
pub(crate) const LONGEST_PAUSE: Duration = Duration::from_secs(300);

#[derive(Default)]
struct Account {
    balance: Balance,
    /// It is set while the tenant's waiting requests are held back.
    timer: Option<Seat>,
    /// The cost of the request that they are held back for.
    next_cost: u64,
}

/// Invariants: a tenant has a timer only while it has requests waiting. No timer is before `next_wake`.
pub(crate) struct Rates {
    /// Whether there has ever been a rate or a pause. Until then, nothing here is looked at.
    is_in_use: bool,
    /// Observe mode takes no tokens for a request that would have waited, so that it runs up no debt.
    observe: bool,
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
    pub(crate) fn new(limits: &Limits, seed: u64) -> Self {
        let mut rates = Self {
            is_in_use: false,
            observe: false,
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

    pub(crate) fn configure(&mut self, limits: &Limits, now: Time) {
        self.partition.configure(RateSet::first_of([&limits.rates].into_iter()), now);
        self.observe = limits.observe;
        self.is_in_use |= !self.partition.known.is_empty();
        self.pacer = limits.adaptive.then(|| self.pacer.take().unwrap_or_default());
    }

    pub(crate) fn is_in_use(&self) -> bool {
        self.is_in_use
    }

    /// Whether the tenant has a rate, or has had one or a pause.
    pub(crate) fn limit(&self, id: TenantId) -> bool {
        self.accounts.get(id).is_some()
    }

    /// Whether the partition has a rate, a pause or a pace.
    pub(crate) fn limit_all(&self, now: Time) -> bool {
        self.is_in_use
            && (!self.partition.known.is_empty()
                || self.partition_ready_at(1, now) > now
                || self.pace(now).is_some())
    }

    pub(crate) fn next_wake(&self) -> Time {
        self.next_wake
    }

    fn update_next_wake(&mut self) {
        let first = self.timers.first().map_or(Time::NEVER, |(at, _)| at);
        self.next_wake = first.min(self.held_until.unwrap_or(Time::NEVER));
    }

    pub(super) fn check(
        &self,
        &Candidate { stance, tenant, cost, .. }: &Candidate,
        now: Time,
    ) -> Ruling {
        if !self.is_in_use {
            return Ruling::Run;
        }
        let account = tenant.and_then(|id| self.accounts.get(id));
        let shared = self.partition_ready_at(cost, now);
        let own = |ahead| tenant.map_or(now, |id| self.tenant_ready_at(id, ahead, cost, now));
        let own_expected = account.map_or(now, |account| account.balance.expected_at(cost, now));
        let shared_expected = self.partition.expected_at(cost, now);
        let Stance::Arriving {
            longest_wait,
            may_queue,
            rejects_over_rate,
            ahead,
            is_contended,
            ..
        } = stance
        else {
            return match shared.max(shared_expected) {
                _ if own(Tokens::default()).max(own_expected) > now => {
                    Ruling::Wait(Blocker::TenantRate)
                }
                at if at > now => Ruling::Wait(Blocker::PartitionRate(at)),
                _ => Ruling::Run,
            };
        };
        // The peers' predicted use can delay a request, but never rejects one.
        let delay = self.peers.map(Peers::longest_delay);
        let may_delay =
            may_queue && delay.zip(longest_wait).is_some_and(|(delay, most)| delay < most);
        let own = own(ahead);
        let is_tenants = own > now
            || account.is_some_and(|account| account.timer.is_some())
            || (may_delay && own_expected > now);
        // Requests that are waiting for the partition's tokens come first.
        let is_partitions = shared > now
            || (may_delay && shared_expected > now)
            || (self.held_until.is_some() && is_contended);
        let wait = own.max(shared).since(now);
        match longest_wait.filter(|&most| wait <= most && !(rejects_over_rate && own > now)) {
            _ if !(is_tenants || is_partitions) => Ruling::Run,
            Some(_) if is_tenants => Ruling::Wait(Blocker::TenantRate),
            Some(_) => Ruling::Wait(Blocker::PartitionRate(shared)),
            None => Ruling::Reject(super::Refusal::OverRate { is_tenants, wait }),
        }
    }

    fn may_charge(&self, id: TenantId, cost: u64, now: Time) -> bool {
        let ready_at = || {
            self.tenant_ready_at(id, Tokens::default(), cost, now)
                .max(self.partition_ready_at(cost, now))
        };
        self.is_in_use && (!self.observe || ready_at() <= now)
    }

    // Tenants.

    /// Whether a tenant that has been forgotten has used tokens that are not back yet.
    pub(crate) fn remembers(&self, name: &Name) -> bool {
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

    pub(crate) fn set_rates(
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

    pub(crate) fn forget(&mut self, id: TenantId, name: &Name, now: Time) {
        if let Some(account) = self.accounts.take(id) {
            debug_assert!(account.timer.is_none());
            self.forgotten.keep(name, account.balance.known, now);
        }
    }

    /// When the tenant can afford a request of this cost, after the demand `ahead` of it.
    pub(crate) fn tenant_ready_at(
        &self,
        id: TenantId,
        ahead: Tokens,
        cost: u64,
        now: Time,
    ) -> Time {
        self.accounts
            .get(id)
            .map_or(now, |account| account.balance.known.ready_at(ahead, cost, now))
    }

    /// When the tenant's next request could start.
    pub(crate) fn next_start_of(&self, id: TenantId, now: Time) -> Time {
        let timer = self
            .accounts
            .get(id)
            .and_then(|account| account.timer)
            .map(|seat| self.timers.key(seat));
        timer.unwrap_or_else(|| self.tenant_ready_at(id, Tokens::default(), 1, now))
    }

    /// Sets or clears the tenant's timer, and returns whether its waiting requests are held back.
    /// `next_cost` is the cost of the first of them, unless that is as before.
    pub(crate) fn review(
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
                .ready_at(Tokens::default(), *next_cost, now)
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
    pub(crate) fn due(&self, now: Time) -> Option<TenantId> {
        self.timers.first().filter(|&(at, _)| at <= now).map(|(_, id)| id)
    }

    pub(crate) fn pause_tenant(&mut self, id: TenantId, name: &Name, end: Time) {
        self.open(id, name).balance.known.pause_until(end);
    }

    #[cfg_attr(not(feature = "http"), expect(dead_code))]
    pub(crate) fn quotas(&self, id: TenantId, now: Time) -> Vec<Quota> {
        self.accounts.get(id).map(|account| account.balance.known.quotas(now)).unwrap_or_default()
    }

    // The partition.

    pub(crate) fn partition_ready_at(&self, cost: u64, now: Time) -> Time {
        let paced = self.pacer.as_ref().map_or(now, Pacer::ready_at);
        self.partition.known.ready_at(Tokens::default(), cost, now).max(paced)
    }

    pub(crate) fn held_until(&self) -> Option<Time> {
        self.held_until
    }

    pub(crate) fn hold_until(&mut self, time: Option<Time>) {
        if std::mem::replace(&mut self.held_until, time) != time {
            self.update_next_wake();
        }
    }

    /// Counts requests that begin to run. Returns the last one's serial number, for a later `refused`.
    pub(crate) fn count_starts(&mut self, count: u32, now: Time) -> u64 {
        self.pacer.as_mut().map_or(0, |pacer| pacer.count_starts(count, now))
    }

    /// The upstream has asked for a pause, or has refused a request that was being timed, or both.
    pub(crate) fn refused(&mut self, pause: Option<Duration>, refusal: Option<Refusal>, now: Time) {
        if let Some(pause) = pause {
            self.is_in_use = true;
            self.partition.known.pause_until(now.plus(pause));
        }
        if let Some((pacer, refusal)) = self.pacer.as_mut().zip(refusal) {
            self.is_in_use = true;
            pacer.refused(refusal, now);
        }
    }

    /// The requests a second that an upstream is being sent at most.
    pub(crate) fn pace(&self, now: Time) -> Option<f64> {
        self.pacer.as_ref()?.pace(now)
    }

    // Both.

    /// Takes the tokens of a request that is given its slot.
    pub(super) fn take(&mut self, &Candidate { tenant, cost, .. }: &Candidate, now: Time) {
        if let Some(id) = tenant.filter(|&id| self.may_charge(id, cost, now)) {
            self.exchange(id, Tokens::one(cost), Tokens::default(), now);
            if let Some(pacer) = &mut self.pacer {
                pacer.space(now);
            }
        }
    }

    /// Gives back the tokens of a request that never ran.
    pub(crate) fn give_back(&mut self, id: TenantId, cost: u64, now: Time) {
        self.exchange(id, Tokens::default(), Tokens::one(cost), now);
    }

    /// Takes more tokens, which may leave a debt, and gives others back. Returns whether it did.
    pub(crate) fn correct(
        &mut self,
        id: TenantId,
        taken: Tokens,
        returned: Tokens,
        now: Time,
    ) -> bool {
        let may_charge = self.may_charge(id, 1, now);
        if may_charge {
            self.exchange(id, taken, returned, now);
        }
        may_charge
    }

    fn exchange(&mut self, id: TenantId, taken: Tokens, returned: Tokens, now: Time) {
        self.partition.correct(taken, returned, self.peers, now);
        if let Some(account) = self.accounts.get_mut(id) {
            account.balance.correct(taken, returned, self.peers, now);
        }
    }

    pub(crate) fn return_request_to_partition(&mut self, now: Time) {
        self.partition.correct(Tokens::default(), Tokens::one(0), self.peers, now);
    }

    /// Gives a request's token back to its tenant alone, since an upstream may have counted it.
    pub(crate) fn return_request(&mut self, id: TenantId, now: Time) {
        if let Some(account) = self.accounts.get_mut(id) {
            account.balance.correct(Tokens::default(), Tokens::one(0), self.peers, now);
        }
    }

    // Other schedulers that draw on the same buckets. An owner of `None` is the partition.

    pub(crate) fn set_peers(&mut self, peers: Option<Peers>) {
        self.peers = peers;
    }

    fn balance(&mut self, owner: Option<TenantId>) -> Option<&mut Balance> {
        owner.map_or(Some(&mut self.partition), |id| Some(&mut self.accounts.get_mut(id)?.balance))
    }

    pub(crate) fn urgency(&mut self, owner: Option<TenantId>, now: Time) -> Option<f64> {
        let is_holding_back = match owner {
            Some(id) => self.accounts.get(id)?.timer.is_some(),
            None => self.held_until.is_some(),
        };
        self.balance(owner)?.urgency(is_holding_back, now)
    }

    pub(crate) fn take_use(&mut self, owner: Option<TenantId>, now: Time) -> Option<RateUse> {
        self.balance(owner)?.take_use(now)
    }

    pub(crate) fn learn(&mut self, owner: Option<TenantId>, answer: &RateUse, now: Time) {
        if let (Some(peers), Some(balance)) = (self.peers, self.balance(owner)) {
            balance.learn(answer, peers, now);
        }
    }
}

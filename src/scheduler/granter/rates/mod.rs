//! When a request may start, under the token buckets of its tenant and its partition, and the limit
//! of an upstream.

mod accounts;
mod balance;
mod bucket;
mod pacer;
mod window;

use std::time::Duration;

use self::accounts::Accounts;
use self::balance::Balance;
pub(crate) use self::balance::{Peers, RateUse};
#[cfg(feature = "fleet-no-provider")]
pub(crate) use self::bucket::Expiring;
pub(crate) use self::bucket::{Correction, Quota, Record, Tokens};
use self::pacer::Pacer;
pub(crate) use self::pacer::Refusal;
use super::{Blocker, Candidate, Ruling, Stance};
use crate::name::Name;
use crate::policy::Limits;
use crate::rate::{Measure, Rate, RateSet, Scarcity};
use crate::scheduler::BATCH;
use crate::scheduler::clock::Time;
use crate::scheduler::ids::{TenantId, TenantKey};
use crate::scheduler::requests::Request;
use crate::scheduler::store::{Cursor, Tournament};

/// An upstream can stop requests for no longer than this.
pub(crate) const LONGEST_PAUSE: Duration = Duration::from_secs(300);

/// Something about a tenant's rates or, without a name, about the partition's.
pub(crate) struct Owned<T> {
    pub(crate) owner: Option<Name>,
    pub(crate) value: T,
}

/// Invariants: a tenant has a timer only while it has requests waiting. No timer is before `next_wake`.
pub(crate) struct Rates {
    /// Whether there has ever been a rate or a pause. Until then, nothing here is looked at.
    is_in_use: bool,
    /// Observe mode takes no tokens for a request that would have waited, so that it runs up no debt.
    observe: bool,
    accounts: Accounts,
    timers: Tournament<Time, TenantKey>,
    partition: Balance,
    peers: Option<Peers>,
    /// It is set while every account is being reported again, because the peers' records were lost.
    restoring: Option<Cursor>,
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
            accounts: Accounts::new(seed),
            timers: Tournament::default(),
            partition: Balance::default(),
            peers: None,
            restoring: None,
            pacer: None,
            held_until: None,
            next_wake: Time::NEVER,
        };
        rates.configure(limits, Time::ZERO);
        rates
    }

    pub(crate) fn configure(&mut self, limits: &Limits, now: Time) {
        self.partition.configure(RateSet::first_of([&limits.rates].into_iter()), self.peers, now);
        self.accounts.capacity = limits.max_tracked_tenants;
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
        self.accounts.contains(name)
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
            self.is_in_use = true;
            self.accounts.open(id, name);
            self.accounts.update(id, |balance| balance.configure(rates, self.peers, now));
        }
    }

    pub(crate) fn forget(&mut self, id: TenantId, now: Time) {
        self.accounts.close(id, now);
    }

    /// How many tenants' use has been forgotten for lack of room. The caller resets it.
    pub(crate) fn dropped(&mut self) -> &mut u64 {
        &mut self.accounts.dropped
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
            let accounts::Account { balance, next_cost, .. } = account;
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
        self.is_in_use = true;
        self.accounts.open(id, name);
        self.accounts.update(id, |balance| balance.known.pause_until(end));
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
            self.exchange(id, Correction::take(Tokens::one(cost)), now);
            if let Some(pacer) = &mut self.pacer {
                pacer.space(now);
            }
        }
    }

    /// Gives back the tokens of a request that never ran.
    pub(in crate::scheduler) fn give_back(&mut self, request: &Request, now: Time) {
        let returned = Correction::give_back(Tokens::one(request.cost), request.granted);
        self.exchange(request.tenant, returned, now);
    }

    /// Takes more tokens, which may leave a debt, and gives others back. Returns whether it did.
    pub(crate) fn correct(&mut self, id: TenantId, correction: Correction, now: Time) -> bool {
        let may_charge = self.may_charge(id, 1, now);
        if may_charge {
            self.exchange(id, correction, now);
        }
        may_charge
    }

    fn exchange(&mut self, id: TenantId, correction: Correction, now: Time) {
        self.partition.correct(correction, self.peers, now);
        self.accounts.update(id, |balance| balance.correct(correction, self.peers, now));
    }

    pub(in crate::scheduler) fn return_request_to_partition(
        &mut self,
        request: &Request,
        now: Time,
    ) {
        self.partition.correct(
            Correction::give_back(Tokens::one(0), request.granted),
            self.peers,
            now,
        );
    }

    /// Gives a request's token back to its tenant alone, since an upstream may have counted it.
    pub(in crate::scheduler) fn return_request(&mut self, request: &Request, now: Time) {
        let returned = Correction::give_back(Tokens::one(0), request.granted);
        self.accounts.update(request.tenant, |balance| balance.correct(returned, self.peers, now));
    }

    /// What holds back requests like this one.
    pub(in crate::scheduler) fn scarcity(
        &self,
        &Request { tenant, cost, .. }: &Request,
        now: Time,
    ) -> Scarcity {
        if !self.is_in_use {
            return Scarcity::default();
        }
        let paced = || self.held_until.and(self.pace(now)).map(|_| Measure::Requests);
        Scarcity {
            tenant: self.accounts.get(tenant).and_then(|it| it.balance.known.scarce(cost, now)),
            partition: self.partition.known.scarce(cost, now).or_else(paced),
        }
    }

    // Other schedulers that draw on the same buckets.

    pub(crate) fn set_peers(&mut self, peers: Option<Peers>) {
        self.peers = peers;
    }

    /// Runs `action` on an owner's balance, and tells it whether that holds requests back.
    fn with_balance<R>(
        &mut self,
        owner: Option<&Name>,
        now: Time,
        action: impl FnOnce(&mut Balance, bool) -> R,
    ) -> R {
        match owner {
            None => action(&mut self.partition, self.held_until.is_some()),
            Some(name) => self
                .accounts
                .update_named(name, now, |it| action(&mut it.balance, it.timer.is_some())),
        }
    }

    /// The records of some more tenants, or `None` after the last.
    pub(crate) fn records(&mut self, cursor: &mut Cursor, now: Time) -> Option<Vec<Owned<Record>>> {
        let mut records = Vec::new();
        let has_more = self.accounts.visit(cursor, BATCH, |name, balance| {
            let owned = |value| Owned { owner: Some(name.clone()), value };
            records.extend(balance.known.records(now).map(owned));
        });
        has_more.then_some(records)
    }

    pub(crate) fn partition_records(&self, now: Time) -> Vec<Owned<Record>> {
        self.partition.known.records(now).map(|value| Owned { owner: None, value }).collect()
    }

    /// Takes in a record. One that `is_shared` stands for all that any scheduler has reported.
    pub(crate) fn merge(&mut self, record: &Owned<Record>, is_shared: bool, now: Time) {
        let is_complete = is_shared && self.restoring.is_none();
        self.with_balance(record.owner.as_ref(), now, |it, _| {
            it.merge(&record.value, is_complete, now)
        });
    }

    /// Reports every account again, in the course of the next surveys.
    pub(crate) fn restore(&mut self, now: Time) {
        if let Some(peers) = self.peers {
            self.restoring = Some(Cursor::default());
            self.partition.note_gap(peers, now);
        }
    }

    /// Adds a batch to the accounts that are to be restored. Returns whether there may be more.
    pub(crate) fn restore_step(&mut self, now: Time) -> bool {
        let Some((cursor, peers)) = self.restoring.as_mut().zip(self.peers) else { return false };
        if !self.accounts.visit(cursor, BATCH, |_, balance| balance.note_gap(peers, now)) {
            self.restoring = None;
        }
        self.restoring.is_some()
    }

    /// How many accounts may need an exchange.
    pub(crate) fn listed(&self) -> usize {
        self.accounts.listed()
    }

    /// The next of those, if it does need one, and how urgently.
    pub(crate) fn next_listed(&mut self, now: Time) -> Option<(Name, f64)> {
        let mut found = None;
        self.accounts.visit_listed(|name, account| {
            found =
                account.balance.urgency(account.timer.is_some(), now).map(|it| (name.clone(), it));
        });
        found
    }

    pub(crate) fn take_use(&mut self, owner: Option<Name>, now: Time) -> Option<Owned<RateUse>> {
        let has_gap = self.restoring.is_some();
        let value = self.with_balance(owner.as_ref(), now, |balance, is_holding_back| {
            balance.urgency(is_holding_back, now)?;
            balance.take_use(has_gap, now)
        })?;
        Some(Owned { owner, value })
    }

    pub(crate) fn learn(&mut self, answer: &Owned<RateUse>, now: Time) {
        if let Some(peers) = self.peers {
            self.with_balance(answer.owner.as_ref(), now, |it, _| {
                it.learn(&answer.value, peers, now)
            });
        }
    }
}

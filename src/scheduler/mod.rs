//! Every queueing and fairness decision for one partition.
//!
//! The scheduler reads no clock, takes no lock and wakes nobody: time comes in as an argument and
//! decisions go out as [`Events`]. Each operation is bracketed by [`begin`](Scheduler::begin) and
//! [`end`](Scheduler::end), and between operations no request waits that could run. The few steps
//! that decide nothing for any other request need no brackets, and return their one [`Event`].
//!
//! A request goes `arrive` → (`displace`, `queue`) → `dispatch` → `outcome` → `slots`; the other
//! files hold the structures that those use.

mod access;
mod arrive;
mod backlog;
mod deadlines;
mod dispatch;
mod displace;
mod event;
mod fair;
mod flows;
mod lanes;
#[cfg(test)]
mod model;
mod outcome;
mod overrides;
mod portions;
mod queue;
mod recent;
mod request;
mod revoke;
mod slots;
mod store;
mod survey;
mod tenants;
mod terms;
mod time;
mod turned_away;
mod unbooked;

use std::sync::Arc;

pub(crate) use arrive::Started;
pub(crate) use event::{Claim, Event, Events, Kind, Tags};
pub(crate) use outcome::Admitted;
pub(crate) use overrides::Throttle;
pub(crate) use portions::Portions;
pub(crate) use request::{RequestId, RequestRef};
pub(crate) use slots::Outcome;
pub(crate) use survey::{Cursor, TenantReport};
pub(crate) use time::Time;

use self::backlog::Backlog;
use self::deadlines::Deadlines;
use self::dispatch::Promotions;
use self::fair::{Tariff, Tree};
use self::flows::{Flow, Group};
use self::lanes::{LaneKey, Lanes};
use self::overrides::Overrides;
use self::recent::Rejections;
use self::request::Request;
use self::store::{Arena, List, Table};
use self::tenants::Tenant;
use self::time::Clock;
use self::unbooked::Unbooked;
use crate::name::{Name, NameMap};
use crate::policy::{Limits, Rules};
use crate::ticket::PerClass;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Occupancy {
    pub(crate) in_flight: usize,
    pub(crate) queued: usize,
}

pub(crate) struct Scheduler {
    rules: Arc<Rules>,
    limits: Limits,
    policy_version: u32,
    /// For each tier of the last policy, its position in this one.
    moved_tiers: Vec<Option<u32>>,
    overrides: Overrides,
    portions: Portions,
    /// Whether the policy or an override tells tenants apart. Most requests skip all look-ups on this.
    has_terms: bool,
    /// Whether more than the ceiling can keep a request from a slot, or take one from it.
    has_options: bool,
    reserved: PerClass<usize>,
    /// The smaller of the static capacity and the adaptive ceiling.
    ceiling: usize,
    closed: bool,
    clock: Clock,

    in_flight: usize,
    queued: usize,
    waiting_tenants: usize,
    /// Flows with a request that no cap of its tenant holds back. While there are any, there is contention.
    ready_flows: usize,
    classes: PerClass<Occupancy>,
    promotions: Promotions,

    requests: Arena<Request>,
    unbooked: Unbooked,
    deadlines: Deadlines,
    /// In the order of dispatch.
    preemptible: PerClass<List<Request>>,
    /// The tenants of rejected and revoked requests, which may be forgotten before those find out.
    dismissed: Arena<Name>,
    tenants: Table<Tenant>,
    /// Tenants with nothing queued or in flight, the longest idle first.
    idle: List<Tenant>,
    /// Set by whatever can take the tenants over their limit, so that other operations need not look.
    may_be_overfull: bool,
    groups: Table<Group>,
    lanes: Lanes,
    tree: Tree<Flow>,
    backlog: Backlog,
    rejections: Rejections,
    turned_away: Option<NameMap<TenantReport>>,
    jitter: fastrand::Rng,
}

impl Scheduler {
    /// `seed` keys the hashing of names, so it must be secret.
    pub(crate) fn new(rules: Arc<Rules>, limits: Limits, seed: u64) -> Self {
        let mut tree = Tree::new();
        let mut scheduler = Self {
            policy_version: 0,
            moved_tiers: Vec::new(),
            overrides: Overrides::new(),
            portions: Portions::default(),
            has_terms: false,
            has_options: false,
            reserved: PerClass::default(),
            ready_flows: 0,
            preemptible: PerClass::default(),
            dismissed: Arena::default(),
            ceiling: limits.capacity,
            closed: false,
            clock: Clock::default(),
            in_flight: 0,
            queued: 0,
            waiting_tenants: 0,
            classes: PerClass::default(),
            promotions: Promotions::new(),
            requests: Arena::default(),
            unbooked: Unbooked::default(),
            deadlines: Deadlines::new(),
            tenants: Table::new(seed),
            idle: List::default(),
            may_be_overfull: false,
            groups: Table::new(seed),
            lanes: Lanes::new(&rules, &mut tree),
            tree,
            backlog: Backlog::default(),
            rejections: Rejections::default(),
            turned_away: None,
            // Clients see the jitter, so it gets only a part of the secret.
            jitter: fastrand::Rng::with_seed(seed >> 48),
            rules,
            limits,
        };
        scheduler.note_options();
        scheduler.reserve_slots();
        scheduler
    }

    fn note_options(&mut self) {
        let has_overrides = !self.overrides.is_empty();
        self.has_terms = has_overrides || !self.rules.is_uniform();
        self.has_options =
            has_overrides || self.rules.restricts_tenants || self.limits.has_options();
    }

    /// Starts an operation, asking for the time only if it could matter.
    #[inline]
    pub(crate) fn begin(&mut self, now: impl FnOnce() -> Time, out: &mut Events) {
        if self.needs_time() {
            self.begin_at(now(), out);
        } else {
            self.clock.skip_reading();
        }
    }

    #[inline]
    fn needs_time(&self) -> bool {
        self.clock.is_due()
            || self.queued > 0
            || self.in_flight + 1 >= self.ceiling
            || self.has_options
    }

    /// Starts an operation at a known time.
    #[inline]
    pub(crate) fn begin_at(&mut self, now: Time, out: &mut Events) {
        self.advance(now);
        self.expire(out);
    }

    #[inline]
    fn advance(&mut self, now: Time) {
        if !self.unbooked.is_empty() {
            self.book(now);
        }
        self.clock.advance(now, self.ready_flows > 0);
    }

    /// Ends an operation. Tenants are forgotten only here and on adding one, so that no id that an
    /// operation holds goes stale under it.
    #[inline]
    pub(crate) fn end(&mut self) {
        if self.may_be_overfull {
            self.trim();
        }
    }

    /// Puts a new policy in force, and returns the old one. Follow it with
    /// [`reweigh_step`](Self::reweigh_step), and then [`set_adaptive_ceiling`](Self::set_adaptive_ceiling)
    /// to use any new capacity under the new weights.
    pub(crate) fn reconfigure(
        &mut self,
        rules: Arc<Rules>,
        limits: Limits,
        now: Time,
    ) -> Arc<Rules> {
        self.advance(now);
        self.lanes.declare(&rules, &mut self.tree);
        self.ceiling = self.ceiling.min(limits.capacity);
        self.limits = limits;
        self.may_be_overfull = true;
        self.policy_version = self.policy_version.wrapping_add(1);
        self.moved_tiers =
            self.rules.tiers.names().map(|name| rules.tiers.position(name)).collect();
        let old = std::mem::replace(&mut self.rules, rules);
        self.note_options();
        self.reserve_slots();
        old
    }

    pub(crate) fn set_adaptive_ceiling(&mut self, adaptive: Option<usize>, out: &mut Events) {
        self.ceiling = self.limits.capacity.min(adaptive.unwrap_or(usize::MAX));
        self.reserve_slots();
        self.dispatch(out);
    }

    pub(crate) fn limits(&self) -> &Limits {
        &self.limits
    }

    pub(crate) fn ceiling(&self) -> usize {
        self.ceiling
    }

    pub(crate) fn classes(&self) -> PerClass<Occupancy> {
        self.classes
    }

    pub(crate) fn occupancy(&self) -> Occupancy {
        Occupancy { in_flight: self.in_flight, queued: self.queued }
    }

    pub(crate) fn is_drained(&self) -> bool {
        self.in_flight == 0 && self.queued == 0
    }

    pub(crate) fn tracked_tenants(&self) -> usize {
        self.tenants.items.len()
    }

    /// No request or override expires before this.
    pub(crate) fn next_deadline(&self) -> Time {
        self.deadlines.soonest().min(self.overrides.soonest)
    }

    #[inline]
    fn tariff(&self, lane: LaneKey) -> Tariff {
        Tariff {
            charge: self.rules.charge,
            now: self.clock.contended_time(),
            era: self.clock.era(),
            contended: self.ready_flows > 0,
            typical_hold: self.lanes[lane].typical_hold(),
        }
    }
}

//! Every condition on a start: blocks, rates, caps, free slots and the learned limits.
//!
//! The split from the queue, which says who is next, follows CockroachDB's admission control. Each
//! condition is a component with a pure `check`. A new one needs a file and a line in [`Granter::check`].

mod learned;
mod rates;
mod slots;
mod wide;

use std::time::Duration;

pub(super) use self::learned::Learned;
#[cfg(feature = "fleet-no-provider")]
pub(crate) use self::rates::Expiring;
#[cfg(feature = "http")]
pub(crate) use self::rates::Quota;
pub(super) use self::rates::{
    Correction, LONGEST_PAUSE, Rates, Refusal as UpstreamRefusal, Tokens,
};
pub(crate) use self::rates::{Owned, Peers, RateUse, Record};
pub(crate) use self::slots::SpareSlots;
pub(super) use self::slots::{Access, Slots};
use self::wide::WideRequests;
use super::clock::Time;
use super::ids::{LaneId, Pick, RequestId, TenantId};
use super::queue::Choice;
use super::requests::{Grant, Request};
use super::routes::RouteId;
use super::tenants::Holding;
use crate::policy::Limits;
use crate::rejection::{Reason, Verdict};
use crate::weight::Weight;

/// A request that wants to start.
#[derive(Clone, Copy)]
pub(super) struct Candidate {
    pub(super) stance: Stance,
    pub(super) lane: LaneId,
    pub(super) route: Option<RouteId>,
    /// It is `None` for a tenant that is not known yet.
    pub(super) tenant: Option<TenantId>,
    pub(super) holding: Holding,
    /// The tenant's other requests in the lane. They are counted only under a learned limit.
    pub(super) presence: u32,
    pub(super) weight: Weight,
    pub(super) cost: u64,
    pub(super) slots: u16,
}

#[derive(Clone, Copy)]
pub(super) enum Stance {
    /// The request is new, so those that wait come first.
    Arriving {
        /// It is `None` if the request must start now or never.
        longest_wait: Option<Duration>,
        may_queue: bool,
        is_blocked: bool,
        rejects_over_rate: bool,
        /// What its tenant has waiting before it.
        ahead: Tokens,
        /// Whether any request waits that no cap holds back, and whether any waits under its limit.
        is_contended: bool,
        has_rivals: bool,
    },
    /// The queue has picked the request.
    InTurn { pick: Pick, may_preempt: bool },
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Ruling {
    Run,
    Wait(Blocker),
    Reject(Refusal),
}

/// What must change before a request can start.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Blocker {
    /// Its tenant must get tokens.
    TenantRate,
    /// The partition must get tokens, which it will by this time.
    PartitionRate(Time),
    /// Its tenant must be this many slots under its cap.
    Cap { width: u16 },
    /// Slots must be freed.
    Slots,
    /// Headroom is free, but the queue must pick the request for it.
    Order,
    /// The load under its learned limit must fall. If that `has_room`, the queue must only pick it.
    Limit { has_room: bool },
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Refusal {
    Blocked,
    /// A rate would keep the request waiting for this long, which it may not.
    OverRate {
        is_tenants: bool,
        wait: Duration,
    },
}

impl Refusal {
    pub(super) fn reason(self) -> Reason {
        if self == Self::Blocked { Reason::Blocked } else { Reason::RateLimited }
    }

    /// Puts the true time to retry in the verdict, where that is known.
    pub(super) fn advise(self, verdict: Verdict) -> Verdict {
        match self {
            Self::Blocked => verdict,
            Self::OverRate { wait, .. } => Verdict::after(verdict.reason, verdict.class, wait),
        }
    }
}

pub(super) struct Granter {
    pub(super) slots: Slots,
    pub(super) wide: WideRequests,
    pub(super) rates: Rates,
    pub(super) learned: Learned,
}

impl Granter {
    pub(super) fn new(limits: &Limits, seed: u64) -> Self {
        Self {
            slots: Slots::new(limits),
            wide: WideRequests::default(),
            rates: Rates::new(limits, seed),
            learned: Learned::new(limits),
        }
    }

    pub(super) fn configure(&mut self, limits: &Limits, now: Time) {
        self.slots.configure(limits, self.slots.ceiling());
        self.rates.configure(limits, now);
        self.learned.configure(limits, now);
    }

    /// When time alone may next let a request start.
    pub(super) fn next_wake(&self) -> Time {
        self.rates.next_wake().min(self.learned.next_wake())
    }

    pub(super) fn check(&self, candidate: &Candidate, now: Time) -> Ruling {
        if matches!(candidate.stance, Stance::Arriving { is_blocked: true, .. }) {
            return Ruling::Reject(Refusal::Blocked);
        }
        if let ruling @ (Ruling::Wait(_) | Ruling::Reject(_)) = self.rates.check(candidate, now) {
            return ruling;
        }
        let blocker = match (self.slots.check(candidate), self.learned.check(candidate)) {
            (Some(cap @ Blocker::Cap { .. }), _) => Some(cap),
            // Slots are neither kept nor preempted for a request that its limit holds back.
            (_, Some(limit @ Blocker::Limit { has_room: false })) => Some(limit),
            (slots, limit) => slots.filter(|&it| it != Blocker::Order).or(limit).or(slots),
        };
        blocker.map_or(Ruling::Run, Ruling::Wait)
    }

    /// Takes what the request needs. Its tenant must be known.
    pub(super) fn commit(&mut self, candidate: &Candidate, now: Time) -> Grant {
        let (class, slots) = (candidate.lane.class(), self.slots.width(candidate));
        let pick = match candidate.stance {
            Stance::Arriving { .. } => None,
            Stance::InTurn { pick, .. } => Some(pick),
        };
        self.slots.occupy(class, slots, pick);
        self.rates.take(candidate, now);
        let is_light = self.learned.occupy(candidate, slots);
        Grant { slots, pick: pick.unwrap_or(Pick::Ordinary), is_light }
    }

    pub(super) fn release(&mut self, request: &Request) {
        self.slots.vacate(request.lane.class(), request.slots, request.pick);
        self.learned.vacate(request);
    }

    /// Forgets what held requests back in the last round of grants.
    pub(super) fn begin_round(&mut self) {
        self.rates.hold_until(None);
        self.learned.begin_round();
    }

    /// Notes why the request whose turn it is may not start. Returns whether another request may.
    pub(super) fn block(
        &mut self,
        choice: Choice,
        candidate: &Candidate,
        blocker: Blocker,
    ) -> bool {
        match blocker {
            Blocker::PartitionRate(until) => {
                self.rates.hold_until(Some(until));
                return false;
            }
            Blocker::Slots | Blocker::Order => {
                return self.wide.keep_slots_for(choice, &self.slots);
            }
            Blocker::Limit { .. } => self.learned.close(candidate),
            Blocker::TenantRate | Blocker::Cap { .. } => {}
        }
        self.stop_keeping_for(choice.offer.request);
        true
    }

    /// Call it when a request stops waiting, or may no longer run.
    pub(super) fn stop_keeping_for(&mut self, request: RequestId) {
        self.wide.release(request, &mut self.slots);
    }
}

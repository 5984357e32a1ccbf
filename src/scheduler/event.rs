//! What the scheduler decided, as values for the caller to act on once the lock is free.

use arrayvec::ArrayVec;

use super::episodes::EpisodeReport;
use super::ids::{CallId, Pick, RequestId};
use crate::decision::Decision;
use crate::name::Name;
use crate::rejection::Reason;
use crate::ticket::Class;

/// The events of one operation, in order. An ordinary operation has too few to need an allocation.
#[derive(Default)]
pub(crate) struct Events {
    latest: ArrayVec<Event, 4>,
    first_wake: Option<RequestId>,
    /// It is set if there are more events, a second request to wake, or anything but an event.
    overflow: Option<Box<Overflow>>,
    wakes_several: bool,
}

#[derive(Default)]
struct Overflow {
    earlier: Vec<Event>,
    notices: Vec<Notice>,
    woken_calls: Vec<CallId>,
}

impl Events {
    pub(crate) fn push(&mut self, kind: Kind, labels: Labels) {
        self.add(Event { kind, labels, wake: None });
    }

    pub(super) fn push_widened(&mut self, slots: i32, labels: Labels) {
        if slots != 0 {
            self.push(Kind::Widened { slots }, labels);
        }
    }

    /// Adds an event that the request's future has to see.
    pub(super) fn push_and_wake(&mut self, kind: Kind, labels: Labels, request: RequestId) {
        self.wakes_several |= self.first_wake.is_some();
        self.first_wake = self.first_wake.or(Some(request));
        self.add(Event { kind, labels, wake: Some(request) });
    }

    fn add(&mut self, event: Event) {
        if let Err(full) = self.latest.try_push(event) {
            self.spill(full.element());
        }
    }

    #[cold]
    fn spill(&mut self, event: Event) {
        self.overflow.get_or_insert_default().earlier.extend(self.latest.drain(..));
        self.latest.push(event);
    }

    pub(super) fn wake_call(&mut self, call: CallId) {
        self.overflow.get_or_insert_default().woken_calls.push(call);
    }

    pub(crate) fn woken_calls(&self) -> impl Iterator<Item = CallId> {
        self.overflow.iter().flat_map(|overflow| &overflow.woken_calls).copied()
    }

    #[cold]
    pub(super) fn notify(&mut self, notice: Notice) {
        self.overflow.get_or_insert_default().notices.push(notice);
    }

    /// The events, if there are few, with no notice and at most one request to wake.
    pub(crate) fn as_few(&self) -> Option<&[Event]> {
        (self.overflow.is_none() && !self.wakes_several).then_some(&self.latest)
    }

    pub(crate) fn first_wake(&self) -> Option<RequestId> {
        self.first_wake
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = &Event> {
        self.overflow.iter().flat_map(|overflow| &overflow.earlier).chain(&self.latest)
    }

    pub(crate) fn notices(&self) -> impl Iterator<Item = &Notice> {
        self.overflow.iter().flat_map(|overflow| &overflow.notices)
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Event {
    pub(crate) kind: Kind,
    pub(crate) labels: Labels,
    /// The request whose future has something new to see.
    pub(crate) wake: Option<RequestId>,
}

/// The metric labels of a request, as positions in the policy in force.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Labels {
    pub(crate) class: Class,
    pub(crate) tenant: u16,
    pub(crate) tier: u16,
    pub(crate) profile: u16,
}

impl Labels {
    /// The position of the label `other`. It is past the end of every list of labels.
    pub(super) const OTHER: u16 = u16::MAX;

    /// The labels of a request that the policy does not name.
    pub(crate) fn unnamed(class: Class) -> Self {
        Self { class, tenant: Self::OTHER, tier: Self::OTHER, profile: Self::OTHER }
    }

    pub(crate) fn event(self, kind: Kind) -> Event {
        Event { kind, labels: self, wake: None }
    }

    pub(super) fn position(position: Option<u32>) -> u16 {
        position.and_then(|position| position.try_into().ok()).unwrap_or(Self::OTHER)
    }
}

/// What a request held when it left.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Held {
    Nothing,
    Place,
    Slot,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Kind {
    Queued,
    /// The request has a slot, in exchange for what it held.
    Dispatched {
        from: Held,
        pick: Pick,
    },
    /// A wide request has taken this many slots beyond its first, or has freed them.
    Widened {
        slots: i32,
    },
    /// Its future has collected the slot.
    Admitted {
        waited_seconds: f32,
        cost: u64,
    },
    Rejected {
        from: Held,
        reason: Reason,
    },
    Cancelled {
        from: Held,
    },
    Settled {
        cost: u64,
    },
    Refunded,
    /// `settled` is the request's final cost, unless that was reported earlier.
    Released {
        settled: Option<u64>,
    },
    /// The request was running, and its slot was taken back.
    Revoked {
        reason: Reason,
    },
    /// Observe mode let the request in. `blocked` says that it would have been rejected, not queued.
    Observed {
        blocked: bool,
    },
    /// A rate, its tenant's or else its partition's, kept a new request from starting at once.
    OverRate {
        is_tenants: bool,
    },
    /// An upstream refused the request for its rate.
    UpstreamRefusal,
    /// The ticket named a tier that the policy does not declare.
    UnknownTier,
    /// It comes with the rejection of a request that could not have been answered in time.
    RejectedEarly,
}

/// Something rare that the operator should hear of.
#[derive(Debug)]
pub(crate) enum Notice {
    /// The partition's own controller has decided something, or the load of the open routes has changed.
    Ceiling { decision: Decision, is_new: bool },
    /// An episode has begun, or has ended.
    Episode(EpisodeReport),
    /// A ticket names a tier that the policy does not declare. It is reported once.
    UnknownTier(Name),
    /// The policy or an override names a tenant that differs only in case from one with traffic.
    CaseMismatch { named: Name, seen: Name },
}

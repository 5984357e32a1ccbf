//! What the scheduler decided, as values for the caller to act on once the lock is free.

use arrayvec::ArrayVec;

use super::request::RequestId;
use crate::rejection::Reason;
use crate::ticket::Class;

/// The events of one operation, in order. An ordinary one has few enough to need no allocation.
#[derive(Default)]
pub(crate) struct Events {
    earlier: Vec<Event>,
    latest: ArrayVec<Event, 4>,
    first_wake: Option<RequestId>,
    /// Whether there are `earlier` ones, or a second request to wake.
    is_bulky: bool,
}

impl Events {
    #[inline(always)]
    pub(crate) fn push(&mut self, event: Event) {
        if event.wake.is_some() {
            self.is_bulky |= self.first_wake.is_some();
            self.first_wake = self.first_wake.or(event.wake);
        }
        if self.latest.is_full() {
            self.spill();
        }
        self.latest.push(event);
    }

    #[cold]
    fn spill(&mut self) {
        self.is_bulky = true;
        self.earlier.extend(self.latest.drain(..));
    }

    /// The events and the request to wake, if there are few of the one and at most one of the other.
    #[inline]
    pub(crate) fn as_few(&self) -> Option<(&[Event], Option<RequestId>)> {
        (!self.is_bulky).then_some((&self.latest, self.first_wake))
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = &Event> {
        self.earlier.iter().chain(&self.latest)
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Event {
    pub(crate) kind: Kind,
    pub(crate) tags: Tags,
    /// The request whose future has something new to see.
    pub(crate) wake: Option<RequestId>,
}

/// What a request is counted under: positions in the policy in force, kept small.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Tags {
    pub(crate) class: Class,
    /// Each is `u16::MAX`, which is past the end of any list of labels, for none.
    pub(crate) tenant: u16,
    pub(crate) tier: u16,
    pub(crate) profile: u16,
}

impl Tags {
    #[inline(always)]
    pub(crate) fn new(
        class: Class,
        tenant: Option<u32>,
        tier: Option<u32>,
        profile: Option<u32>,
    ) -> Self {
        let small = |position: Option<u32>| {
            position.and_then(|position| position.try_into().ok()).unwrap_or(u16::MAX)
        };
        Self { class, tenant: small(tenant), tier: small(tier), profile: small(profile) }
    }
}

/// What a request held when it left.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Claim {
    Nothing,
    Place,
    Slot,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Kind {
    Queued,
    /// It has a slot, in exchange for what it held.
    Dispatched {
        from: Claim,
        promoted: bool,
    },
    /// Its future has collected the slot.
    Admitted {
        waited_seconds: f32,
        cost: u64,
    },
    Rejected {
        from: Claim,
        reason: Reason,
    },
    Cancelled {
        from: Claim,
    },
    Settled {
        cost: u64,
    },
    Refunded,
    /// `settled` is its final cost, unless it had one before.
    Released {
        settled: Option<u64>,
    },
    /// It was running, and its slot was taken back.
    Revoked {
        reason: Reason,
    },
    /// It was let in by observe mode. `blocked` if it would have been rejected, not made to wait.
    Observed {
        blocked: bool,
    },
    /// Its future must be polled, to arm a timer.
    NewDeadline,
}

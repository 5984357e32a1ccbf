//! What the scheduler decided, as values for the caller to act on once the lock is free.

use std::time::Duration;

use smallvec::SmallVec;

use super::request::RequestId;
use crate::rejection::Reason;
use crate::ticket::Class;

pub(crate) type Events = SmallVec<[Event; 4]>;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Event {
    pub(crate) kind: Kind,
    pub(crate) tags: Tags,
    /// The request whose future has something new to see.
    pub(crate) wake: Option<RequestId>,
}

/// What a request is counted under. Positions are those in the policy in force.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Tags {
    pub(crate) class: Class,
    pub(crate) tenant: Option<u32>,
    pub(crate) profile: Option<u32>,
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
        waited: Duration,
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
    Released,
}

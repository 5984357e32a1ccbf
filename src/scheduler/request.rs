//! One request, from its arrival until its future or permit lets go of it.

use super::deadlines::Filed;
use super::fair::OnCredit;
use super::flows::FlowId;
use super::lanes::LaneKey;
use super::store::{Id, Links};
use super::tenants::TenantId;
use super::time::Time;
use crate::name::Name;
use crate::rejection::Verdict;

/// Valid for as long as its owner, a future or a permit, has not given it up.
pub(crate) type RequestId = Id<Request>;

/// Refers to a request without owning it, and to nothing once that request has ended.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct RequestRef {
    pub(crate) id: RequestId,
    pub(super) arrival: Time,
}

pub(crate) struct Request {
    pub(super) stage: Stage,
    /// Its cell among the unbooked requests, while it is one.
    pub(super) unbooked: Option<u8>,
    /// These two are unset while it is unbooked, and may be forgotten once it is rejected or revoked.
    pub(super) flow: FlowId,
    pub(super) tenant: TenantId,
    pub(super) lane: LaneKey,
    pub(super) cost: u64,
    /// Unique among the partition's requests.
    pub(super) arrival: Time,
    pub(super) deadline: Time,
    pub(super) filed: Filed,
    pub(super) in_deadlines: Links<Self>,
    /// The contended time at dispatch.
    pub(super) started: u64,
    pub(super) on_credit: OnCredit,
    pub(super) promoted: bool,
    /// Whether it is in its class's list of requests that can be preempted.
    pub(super) preemptible: bool,
    pub(super) in_preemptible: Links<Self>,
}

pub(super) enum Stage {
    Waiting {
        in_flow: Links<Request>,
    },
    /// It has a slot that its future has not collected yet. `at` is zero if it never waited.
    Granted {
        at: Time,
    },
    Running(Running),
    /// It holds nothing, and its future has yet to learn why.
    Rejected {
        verdict: Verdict,
        tenant: Id<Name>,
    },
    /// It holds nothing, but its permit and guards still exist.
    Revoked {
        verdict: Verdict,
        tenant: Id<Name>,
        holders: u32,
    },
}

#[derive(Clone, Copy)]
pub(super) struct Running {
    /// The cost metered so far, or the final cost once `concluded`.
    pub(super) metered: u64,
    pub(super) concluded: bool,
    /// The permit and its guards.
    pub(super) holders: u32,
}

impl Request {
    #[inline]
    pub(super) fn new(
        tenant: TenantId,
        flow: FlowId,
        lane: LaneKey,
        cost: u64,
        arrival: Time,
    ) -> Self {
        Self {
            stage: Stage::Granted { at: Time::ZERO },
            unbooked: None,
            flow,
            tenant,
            lane,
            cost,
            arrival,
            deadline: Time::NEVER,
            filed: Filed::Nowhere,
            in_deadlines: Links::NONE,
            started: 0,
            on_credit: OnCredit::default(),
            promoted: false,
            preemptible: false,
            in_preemptible: Links::NONE,
        }
    }

    pub(super) fn in_flow(&mut self) -> &mut Links<Self> {
        match &mut self.stage {
            Stage::Waiting { in_flow } => in_flow,
            _ => unreachable!("only waiting requests are in a flow's queue"),
        }
    }
}

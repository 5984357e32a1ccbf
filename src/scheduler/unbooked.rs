//! Requests that run at once, at a time when it makes no difference whose they are.
//!
//! While slots are spare and every tenant is treated alike, a request is only counted. It is booked
//! to its tenant, and given its deadline, at the next reading of the clock, which comes before anything
//! can wait and before every snapshot. Most have ended by then, and so never touch the tenant table.
//! Those that have not are the sample that recent usage is estimated from.

use std::time::Duration;

use super::Scheduler;
use super::event::{Claim, Event, Events, Kind};
use super::request::{Request, RequestId, Stage};
use super::store::Id;
use super::time::Time;
use crate::name::Name;
use crate::policy::Charge;
use crate::ticket::Ticket;
use crate::weight::Weight;

/// What is left to do for one request. There are at most as many as readings are skipped.
pub(super) struct Unbooked {
    id: RequestId,
    tenant: Name,
    weight: Option<Weight>,
    timeout: Option<Duration>,
}

impl Scheduler {
    /// Cost is left out, because a sample could miss the one request that matters.
    #[inline]
    pub(super) fn may_defer_booking(&self, ticket: &Ticket) -> bool {
        !self.clock.fresh
            && !self.has_terms
            && !self.closed
            && ticket.group.is_none()
            && self.rules.charge == Charge::SlotTime
    }

    #[inline]
    pub(super) fn start_unbooked(&mut self, ticket: &Ticket, out: &mut Events) -> RequestId {
        let lane = self.lanes.key(None, ticket.class);
        let request =
            Request::new(Id::UNSET, Id::UNSET, lane, ticket.cost, self.clock.stamp_arrival());
        let id =
            self.requests.insert(Request { unbooked: Some(self.unbooked.len() as u8), ..request });
        self.unbooked.push(Unbooked {
            id,
            tenant: ticket.tenant.clone(),
            weight: ticket.weight,
            timeout: ticket.timeout,
        });
        self.count_slot(ticket.class);
        out.push(Event {
            kind: Kind::Dispatched { from: Claim::Nothing, promoted: false },
            tags: self.tags_of(None, lane),
            wake: None,
        });
        id
    }

    #[inline]
    pub(super) fn drop_unbooked(&mut self, position: u8) {
        self.unbooked.swap_remove(position.into());
        if let Some(moved) = self.unbooked.get(usize::from(position)) {
            self.requests[moved.id].unbooked = Some(position);
        }
    }

    /// Call before the clock moves on to `now`, so that the time since the last reading counts as usage.
    pub(super) fn book(&mut self, now: Time) {
        // In order, so that a tenant's latest ticket is the last to set its weight.
        self.unbooked
            .sort_unstable_by_key(|unbooked| std::cmp::Reverse(self.requests[unbooked.id].arrival));
        while let Some(Unbooked { id, tenant, weight, timeout }) = self.unbooked.pop() {
            let class = self.requests[id].lane.class();
            let ticket = Ticket { tenant, weight, timeout, class, ..Ticket::new("") };
            let placement = self.place(&ticket);
            let (tenant, flow) = self.flow_for(&ticket, &placement);
            self.leave_idle(tenant);
            let request = &mut self.requests[id];
            (request.tenant, request.flow, request.unbooked) = (tenant, flow, None);
            self.open_account(id);
            if matches!(self.requests[id].stage, Stage::Granted { .. }) {
                self.await_collection(id, &ticket, now);
            }
        }
    }
}

//! The deadlines of requests that wait, have not collected their slot, or may go idle.

use super::request::{Request, RequestId};
use super::store::{Arena, Key, Links, List, Seat, Tournament};
use super::time::Time;
use crate::ticket::PerClass;

/// Where a request's deadline is kept.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Filed {
    Nowhere,
    InOrder,
    OutOfOrder(Seat),
}

impl Key for Time {
    const LAST: Self = Self::NEVER;

    fn precedes(&self, other: &Self) -> bool {
        self < other
    }
}

pub(super) struct Deadlines {
    /// A class's timeout gives deadlines in the order of arrival, which need only a list.
    in_order: PerClass<List<Request>>,
    out_of_order: Tournament<Time, Request>,
    /// No deadline is earlier than this.
    soonest: Time,
}

fn links(request: &mut Request) -> &mut Links<Request> {
    &mut request.in_deadlines
}

impl Deadlines {
    pub(super) fn new() -> Self {
        Self {
            in_order: PerClass::default(),
            out_of_order: Tournament::default(),
            soonest: Time::NEVER,
        }
    }

    pub(super) fn soonest(&self) -> Time {
        self.soonest
    }

    #[inline]
    pub(super) fn insert(&mut self, requests: &mut Arena<Request>, id: RequestId, deadline: Time) {
        let list = &mut self.in_order[requests[id].lane.class()];
        requests[id].deadline = deadline;
        requests[id].filed = if deadline == Time::NEVER {
            Filed::Nowhere
        } else if list.last.is_none_or(|last| requests[last].deadline <= deadline) {
            list.push(requests, links, id);
            Filed::InOrder
        } else {
            Filed::OutOfOrder(self.out_of_order.push(id, deadline))
        };
        self.soonest = self.soonest.min(deadline);
    }

    #[inline]
    pub(super) fn remove(&mut self, requests: &mut Arena<Request>, id: RequestId) {
        match std::mem::replace(&mut requests[id].filed, Filed::Nowhere) {
            Filed::Nowhere => {}
            Filed::InOrder => self.in_order[requests[id].lane.class()].remove(requests, links, id),
            Filed::OutOfOrder(seat) => self.out_of_order.remove(seat),
        }
    }

    /// The request with the earliest deadline, if that has come. The caller removes it.
    pub(super) fn due(&mut self, requests: &Arena<Request>, now: Time) -> Option<RequestId> {
        if now < self.soonest {
            return None;
        }
        let heads = self.in_order.0.iter().filter_map(|list| list.first);
        let heads = heads.chain(self.out_of_order.first().map(|(_, id)| id));
        let earliest = heads.min_by_key(|&id| requests[id].deadline);
        self.soonest = earliest.map_or(Time::NEVER, |id| requests[id].deadline);
        earliest.filter(|_| self.soonest <= now)
    }
}

//! The deadlines of requests that wait, have not collected their slot, or may go idle.

use std::time::Duration;

use super::request::{Request, RequestId};
use super::store::{Arena, Heap, Links, List, Positions};
use super::time::Time;
use crate::ticket::PerClass;

/// Where a request's deadline is kept.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Filed {
    Nowhere,
    Undated,
    InOrder,
    OutOfOrder,
}

pub(super) struct Deadlines {
    /// A class's timeout gives deadlines in the order of arrival, which need only a list.
    in_order: PerClass<List<Request>>,
    out_of_order: Heap<Time, Request>,
    positions: Positions,
    /// Granted without a reading of the clock. Their `deadline` holds the timeout, which starts
    /// at the next reading. Nearly all are collected before that.
    undated: List<Request>,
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
            out_of_order: Heap::default(),
            positions: Positions::default(),
            undated: List::default(),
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
            self.out_of_order.push(&mut self.positions, id, deadline);
            Filed::OutOfOrder
        };
        self.soonest = self.soonest.min(deadline);
    }

    #[inline]
    pub(super) fn insert_undated(
        &mut self,
        requests: &mut Arena<Request>,
        id: RequestId,
        timeout: Duration,
    ) {
        let request = &mut requests[id];
        (request.deadline, request.filed) = (Time::ZERO.plus(timeout), Filed::Undated);
        self.undated.push(requests, links, id);
    }

    #[inline]
    pub(super) fn remove(&mut self, requests: &mut Arena<Request>, id: RequestId) {
        match std::mem::replace(&mut requests[id].filed, Filed::Nowhere) {
            Filed::Nowhere => {}
            Filed::Undated => self.undated.remove(requests, links, id),
            Filed::InOrder => self.in_order[requests[id].lane.class()].remove(requests, links, id),
            Filed::OutOfOrder => self.out_of_order.remove(&mut self.positions, id),
        }
    }

    #[inline]
    pub(super) fn any_may_be_due(&self, now: Time) -> bool {
        self.soonest <= now || self.undated.first.is_some()
    }

    /// The request with the earliest deadline, if that has come. The caller removes it.
    pub(super) fn due(&mut self, requests: &mut Arena<Request>, now: Time) -> Option<RequestId> {
        while let Some(id) = self.undated.first {
            self.remove(requests, id);
            self.insert(requests, id, now.plus(requests[id].deadline.since(Time::ZERO)));
        }
        if now < self.soonest {
            return None;
        }
        let heads = self.in_order.0.iter().filter_map(|list| list.first);
        let heads = heads.chain(self.out_of_order.peek().map(|(_, id)| id));
        let earliest = heads.min_by_key(|&id| requests[id].deadline);
        self.soonest = earliest.map_or(Time::NEVER, |id| requests[id].deadline);
        earliest.filter(|_| self.soonest <= now)
    }
}

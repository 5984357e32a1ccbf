//! Entering and leaving the queue. Every claim that waiting makes is made and released here.

use super::Scheduler;
use super::flows::Flow;
use super::request::{Request, RequestId, Stage};
use super::store::Links;

/// Why a request leaves the queue.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Exit {
    Dispatched,
    Unserved,
}

impl Scheduler {
    pub(super) fn enqueue(&mut self, id: RequestId) {
        let request = &mut self.requests[id];
        request.stage = Stage::Waiting { in_flow: Links::NONE };
        let Request { flow, tenant, lane, arrival, .. } = *request;

        self.queued += 1;
        self.classes[lane.class()].queued += 1;
        let tenant = &mut self.tenants.items[tenant];
        self.waiting_tenants += usize::from(tenant.queued == 0);
        tenant.queued += 1;
        self.lanes[lane].arrivals.push_back(arrival);
        let Flow { queue, queued, arrivals, .. } = &mut self.tree[flow];
        queue.push(&mut self.requests, Request::in_flow, id);
        (*queued, *arrivals) = (*queued + 1, *arrivals + 1);
        if *queued == 1 || self.has_options {
            self.reconsider_flow(flow);
        }
        self.note_backlog(flow);
    }

    /// The caller gives the request its next stage.
    #[inline(always)]
    pub(super) fn dequeue(&mut self, id: RequestId, exit: Exit) {
        let Request { flow, tenant, lane, .. } = self.requests[id];

        self.queued -= 1;
        self.classes[lane.class()].queued -= 1;
        let owner = &mut self.tenants.items[tenant];
        owner.queued -= 1;
        self.waiting_tenants -= usize::from(owner.queued == 0);
        let Flow { queue, queued, arrivals, .. } = &mut self.tree[flow];
        *queued -= 1;
        let retired = match exit {
            Exit::Dispatched => self.lanes[lane].arrivals.pop_front(),
            Exit::Unserved if *arrivals > *queued => self.lanes[lane].arrivals.pop_back(),
            Exit::Unserved => None,
        };
        *arrivals -= u32::from(retired.is_some());
        queue.remove(&mut self.requests, Request::in_flow, id);
        if *arrivals == 0 {
            self.reconsider_flow(flow);
        }
        self.note_backlog(flow);
        if exit == Exit::Unserved {
            self.touch(tenant);
            self.enter_idle(tenant);
        }
    }
}

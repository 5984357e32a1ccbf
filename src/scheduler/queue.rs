//! Entering and leaving the queue. Every claim that waiting makes is made and released here.

use super::Scheduler;
use super::backlog::PileId;
use super::flows::{Flow, FlowId, GroupId};
use super::request::{Request, RequestId, Stage};
use super::store::Links;
use super::tenants::TenantId;
use crate::ticket::Class;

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
        let owner = &mut self.tenants.items[tenant];
        self.waiting_tenants += usize::from(owner.queued == 0);
        owner.queued += 1;
        self.lanes[lane].arrivals.push_back(arrival);
        let Flow { queue, queued, arrivals, pile, .. } = &mut self.tree[flow];
        queue.push(&mut self.requests, Request::in_flow, id);
        (*queued, *arrivals) = (*queued + 1, *arrivals + 1);
        let was_empty = pile.is_none();
        let pile = pile.unwrap_or_else(|| self.join_pile(flow));
        self.backlog.add(pile);
        if was_empty || self.has_options {
            self.reconsider_flow(flow);
        }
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
        let Flow { queue, queued, arrivals, pile, .. } = &mut self.tree[flow];
        *queued -= 1;
        let retired = match exit {
            Exit::Dispatched => self.lanes[lane].arrivals.pop_front(),
            Exit::Unserved if *arrivals > *queued => self.lanes[lane].arrivals.pop_back(),
            Exit::Unserved => None,
        };
        *arrivals -= u32::from(retired.is_some());
        queue.remove(&mut self.requests, Request::in_flow, id);
        if let Some(pile) = *pile {
            self.backlog.subtract(pile);
            self.backlog.close_if_empty(pile);
        }
        if *queued == 0 {
            *pile = None;
        }
        if *arrivals == 0 {
            self.reconsider_flow(flow);
        }
        if exit == Exit::Unserved {
            self.touch(tenant);
            self.enter_idle(tenant);
        }
    }

    pub(super) fn pile_of(
        &self,
        tenant: TenantId,
        class: Class,
        group: Option<GroupId>,
    ) -> Option<PileId> {
        let flows = self.flows(tenant).map(|flow| &self.tree[flow]);
        flows
            .filter(|flow| flow.lane.class() == class && flow.group == group)
            .find_map(|flow| flow.pile)
    }

    fn join_pile(&mut self, flow: FlowId) -> PileId {
        let Flow { tenant, lane, group, .. } = self.tree[flow];
        let pile = self.pile_of(tenant, lane.class(), group).unwrap_or_else(|| {
            let group = group.map(|group| self.group_pile(group, lane.class()));
            let owner = &self.tenants.items[tenant];
            let weight = self.tenant_weight(&owner.name, owner.standing, None);
            self.backlog.open(tenant, lane.class(), group, weight)
        });
        *self.tree[flow].pile.insert(pile)
    }

    fn group_pile(&mut self, id: GroupId, class: Class) -> PileId {
        self.groups.items[id].piles[class].unwrap_or_else(|| {
            let pile = self
                .backlog
                .open_group(class, self.group_weight(&self.groups.items[id].name, None));
            *self.groups.items[id].piles[class].insert(pile)
        })
    }
}

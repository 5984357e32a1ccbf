//! Keeps the backlog's piles in step with the flows.
//!
//! Only a full queue needs them, so entering and leaving the queue just marks the flow, and the
//! marked flows are counted before a victim is chosen.

use super::Scheduler;
use super::backlog::PileId;
use super::flows::{Flow, FlowId, GroupId};
use super::tenants::TenantId;
use crate::ticket::Class;

/// Bounds the work that one arrival can meet. Further flows are counted as they change.
const MAX_UNCOUNTED: usize = if cfg!(test) { 4 } else { 1024 };

impl Scheduler {
    /// Call when the length of a flow's queue has changed.
    #[inline]
    pub(super) fn note_backlog(&mut self, flow: FlowId) {
        if !self.uncounted.contains(flow) {
            self.mark_or_count(flow);
        }
    }

    #[inline(never)]
    fn mark_or_count(&mut self, flow: FlowId) {
        if self.uncounted.len() < MAX_UNCOUNTED {
            self.uncounted.add(flow);
        } else {
            self.count_flow(flow);
        }
    }

    pub(super) fn count_backlog(&mut self) {
        while let Some(flow) = self.uncounted.pop() {
            if self.tree.has_leaf(flow) {
                self.count_flow(flow);
            }
        }
    }

    pub(super) fn count_flow(&mut self, id: FlowId) {
        let Flow { queued, counted, pile, .. } = self.tree[id];
        if queued != counted {
            let pile = pile.unwrap_or_else(|| self.pile_for(id));
            self.backlog.recount(pile, counted, queued);
            self.backlog.close_if_empty(pile);
            let flow = &mut self.tree[id];
            (flow.counted, flow.pile) = (queued, (queued > 0).then_some(pile));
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

    fn pile_for(&mut self, flow: FlowId) -> PileId {
        let Flow { tenant, lane, group, .. } = self.tree[flow];
        self.pile_of(tenant, lane.class(), group).unwrap_or_else(|| {
            let group = group.map(|group| self.group_pile(group, lane.class()));
            let standing = self.standing(tenant);
            let weight = self.tenant_weight(&self.tenants.items[tenant].name, standing, None);
            self.backlog.open(tenant, lane.class(), group, weight)
        })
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

//! Flows: the FIFO of one tenant in one lane and group. Also the groups that they hang from.

use super::Scheduler;
use super::backlog::PileId;
use super::fair::{Level, Node};
use super::lanes::LaneKey;
use super::request::Request;
use super::store::{Id, List};
use super::tenants::TenantId;
use crate::name::Name;
use crate::ticket::PerClass;

/// Tickets can name any group, so this bounds both the memory of one tenant and the walk over its
/// flows. Only flows that the policy declares can exceed it.
const MAX_FLOWS_PER_TENANT: usize = 64;

pub(super) type FlowId = Id<Node<Flow>>;
pub(super) type GroupId = Id<Group>;

pub(super) struct Flow {
    pub(super) tenant: TenantId,
    pub(super) lane: LaneKey,
    pub(super) group: Option<GroupId>,
    /// The tenant's next flow.
    pub(super) next: Option<FlowId>,
    pub(super) queue: List<Request>,
    pub(super) queued: u32,
    /// How many of its lane's arrival times it accounts for: fewer than `queued` once a cap has held it back.
    pub(super) arrivals: u32,
    /// Set exactly while the queue has requests. Flows that differ only in profile share one.
    pub(super) pile: Option<PileId>,
}

/// Exists while any flow is in it.
pub(super) struct Group {
    pub(super) name: Name,
    pub(super) levels: Vec<(LaneKey, Id<Level<Flow>>)>,
    pub(super) piles: PerClass<Option<PileId>>,
}

impl AsRef<Name> for Group {
    fn as_ref(&self) -> &Name {
        &self.name
    }
}

impl Scheduler {
    #[inline]
    pub(super) fn flows(&self, tenant: TenantId) -> impl Iterator<Item = FlowId> {
        std::iter::successors(self.tenants.items[tenant].first_flow, |&flow| self.tree[flow].next)
    }

    #[inline(always)]
    pub(super) fn find_flow(
        &self,
        tenant: TenantId,
        lane: LaneKey,
        group: Option<&Name>,
    ) -> Option<FlowId> {
        let group = match group {
            Some(name) => Some(self.groups.get(name)?),
            None => None,
        };
        self.flows(tenant)
            .find(|&flow| self.tree[flow].lane == lane && self.tree[flow].group == group)
    }

    fn is_live(&self, flow: FlowId) -> bool {
        self.tree[flow].queue.first.is_some() || self.tree.is_running(flow)
    }

    /// Whether the tenant has that flow, or may add it.
    pub(super) fn has_room_for_flow(&self, tenant: TenantId, lane: LaneKey, group: &Name) -> bool {
        self.flows(tenant).filter(|&flow| self.is_live(flow)).count() < MAX_FLOWS_PER_TENANT
            || self.find_flow(tenant, lane, Some(group)).is_some()
    }

    pub(super) fn add_flow(
        &mut self,
        tenant: TenantId,
        lane: LaneKey,
        group: Option<&Name>,
    ) -> FlowId {
        if self.flows(tenant).count() >= MAX_FLOWS_PER_TENANT {
            self.remove_least_indebted_flow(tenant);
        }
        let (group, level) = match group {
            Some(name) => {
                let (group, level) = self.group_level(name, lane);
                (Some(group), level)
            }
            None => (None, self.lanes[lane].root),
        };
        let owner = &self.tenants.items[tenant];
        let weight = self.tenant_weight(&owner.name, owner.standing, Some(lane));
        let next = owner.first_flow;
        let flow = Flow {
            tenant,
            lane,
            group,
            next,
            queue: List::default(),
            queued: 0,
            arrivals: 0,
            pile: None,
        };
        let id = self.tree.add_leaf(level, weight, flow);
        self.tenants.items[tenant].first_flow = Some(id);
        self.may_be_overfull = true;
        id
    }

    fn group_level(&mut self, name: &Name, lane: LaneKey) -> (GroupId, Id<Level<Flow>>) {
        let hash = self.groups.hash(name);
        let id = self.groups.find(hash, name).unwrap_or_else(|| {
            let group = Group {
                name: name.clone(),
                levels: Vec::with_capacity(1),
                piles: PerClass::default(),
            };
            self.groups.insert(hash, group)
        });
        if let Some(&(_, level)) = self.groups.items[id].levels.iter().find(|(key, _)| *key == lane)
        {
            return (id, level);
        }
        let level =
            self.tree.add_branch(self.lanes[lane].root, self.group_weight(name, Some(lane)));
        self.groups.items[id].levels.push((lane, level));
        (id, level)
    }

    pub(super) fn flow_debt(&mut self, flow: FlowId) -> f64 {
        self.tree.debt(flow, &self.tariff(self.tree[flow].lane))
    }

    fn remove_least_indebted_flow(&mut self, tenant: TenantId) {
        let idle: Vec<_> = self.flows(tenant).filter(|&flow| !self.is_live(flow)).collect();
        // The oldest flow is last, and should be the one to go among equals.
        if let Some(flow) =
            idle.into_iter().rev().min_by_key(|&flow| self.flow_debt(flow).to_bits())
        {
            self.remove_flow(flow);
        }
    }

    /// Removes a flow that has no request, and its group if nothing else is in that.
    pub(super) fn remove_flow(&mut self, id: FlowId) {
        let Flow { tenant, lane, group, next, .. } = self.tree[id];
        let previous = self.flows(tenant).take_while(|&flow| flow != id).last();
        match previous {
            Some(previous) => self.tree[previous].next = next,
            None => self.tenants.items[tenant].first_flow = next,
        }
        let level_is_gone = self.tree.remove(id);
        let Some(group) = group.filter(|_| level_is_gone) else { return };
        self.groups.items[group].levels.retain(|(key, _)| *key != lane);
        if self.groups.items[group].levels.is_empty() {
            for pile in self.groups.items[group].piles.0.into_iter().flatten() {
                self.backlog.close_if_empty(pile);
            }
            self.groups.remove(group);
        }
    }
}

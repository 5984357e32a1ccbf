//! Flows and the groups that they belong to. A flow is the queue of one tenant in one lane and group.

use super::displacement::{Newcomer, Rival};
use super::lanes::Lanes;
use super::ranking::{AccountId, Ranking, Scope};
use super::subtenants::{MemberId, SplitId, Subtenants};
use super::wfq::{ContendedClock, LevelId, NodeId, Tree};
use crate::name::Name;
use crate::policy::Charge;
use crate::scheduler::config::{Config, GroupChoice, TenantConfig};
use crate::scheduler::ids::{EntryId, EntryKey, LaneId, TenantId};
use crate::scheduler::store::{Cursor, Id, List, Table};
use crate::ticket::{Class, PerClass};

/// Tickets can name any group, so this bounds both the memory of one tenant and the walk over its
/// flows. Only flows that the policy declares can exceed it.
const MAX_FLOWS_PER_TENANT: usize = 64;

pub(super) type FlowId = NodeId;
pub(super) type GroupId = Id<Group>;

pub(super) struct Flow {
    pub(super) lane: LaneId,
    group: Option<GroupId>,
    /// The tenant's next flow.
    pub(super) next: Option<FlowId>,
    /// Flows that differ only in profile share one.
    pub(super) account: AccountId,
    /// The requests without a subtenant.
    pub(super) queue: List<EntryKey>,
    pub(super) split: Option<SplitId>,
    /// It counts those with a subtenant too.
    pub(super) queued: u32,
    /// How many of its lane's arrival times are this flow's. They are fewer than `queued` once a cap
    /// has held it back.
    pub(super) arrivals: u32,
}

/// The last request of a FIFO, and that FIFO's length.
pub(super) struct Tail {
    pub(super) entry: EntryId,
    pub(super) waiting: u32,
}

/// A group exists while any flow is in it.
pub(super) struct Group {
    name: Name,
    levels: Vec<(LaneId, LevelId)>,
    accounts: PerClass<Option<AccountId>>,
}

impl AsRef<Name> for Group {
    fn as_ref(&self) -> &Name {
        &self.name
    }
}

/// Which slots a tenant may take, given those that it holds.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) enum Eligibility {
    Capped,
    #[default]
    Ordinary,
    /// It has nothing in flight, and the policy keeps headroom for such tenants.
    EmptyHanded,
}

/// The queue's part of a tenant's record.
#[derive(Default)]
pub(crate) struct TenantFlows {
    pub(super) newest: Option<FlowId>,
    pub(super) eligibility: Eligibility,
    pub(super) places: u32,
}

/// A tenant, as the queue sees it.
pub(crate) struct Owner<'a> {
    pub(crate) id: TenantId,
    pub(crate) name: &'a Name,
    pub(crate) config: &'a TenantConfig,
    pub(crate) flows: &'a mut TenantFlows,
}

/// What a change to the flows needs to look up.
#[derive(Clone, Copy)]
pub(super) struct Surroundings<'a> {
    pub(super) config: &'a Config,
    pub(super) lanes: &'a Lanes,
    pub(super) clock: &'a ContendedClock,
}

/// Invariant: each flow is a leaf of the tree and refers to one account. A group has a branch for
/// each lane, and an account for each class, in which it has flows.
pub(super) struct Flows {
    /// Only this component adds flows to these three, or removes any.
    pub(super) tree: Tree<Flow>,
    pub(super) ranking: Ranking,
    pub(super) subtenants: Subtenants,
    groups: Table<Group>,
}

impl Flows {
    pub(super) fn new(charge: Charge, seed: u64) -> Self {
        Self {
            tree: Tree::new(),
            ranking: Ranking::default(),
            subtenants: Subtenants::new(charge),
            groups: Table::new(seed),
        }
    }

    #[cfg(test)]
    pub(super) fn is_empty(&mut self) -> bool {
        self.tree.len() + self.ranking.len() + self.groups.items.len() == 0
            && self.tree.active_weight() == 0
            && self.subtenants.is_empty()
    }

    pub(super) fn of(&self, tenant: &TenantFlows) -> impl Iterator<Item = FlowId> + use<'_> {
        std::iter::successors(tenant.newest, |&flow| self.tree[flow].next)
    }

    pub(super) fn find(
        &self,
        tenant: &TenantFlows,
        lane: LaneId,
        group: Option<&Name>,
    ) -> Option<FlowId> {
        let group = match group {
            Some(name) => Some(self.groups.get(name)?),
            None => None,
        };
        self.of(tenant).find(|&id| (self.tree[id].lane, self.tree[id].group) == (lane, group))
    }

    /// The flow's subtenants, which it has from now on.
    pub(super) fn split(&mut self, id: FlowId) -> SplitId {
        let Flow { split, queued, .. } = &mut self.tree[id];
        *split.get_or_insert_with(|| self.subtenants.split(*queued))
    }

    /// The FIFO of one of the flow's subtenants, or the flow's own.
    pub(super) fn fifo(&mut self, id: FlowId, member: Option<MemberId>) -> &mut List<EntryKey> {
        member.and_then(|member| self.subtenants.queue(member)).unwrap_or(&mut self.tree[id].queue)
    }

    /// The subtenant of one of the flow's requests, if the flow is split.
    pub(super) fn member_of(&self, id: FlowId, entry: EntryId) -> Option<MemberId> {
        Some(self.subtenants.member_of(self.tree[id].split?, entry))
    }

    /// The request that the flow would run next.
    pub(super) fn head(&mut self, id: FlowId) -> Option<EntryId> {
        let member = self.tree[id].split.and_then(|split| self.subtenants.pick(split));
        self.fifo(id, member).first
    }

    /// The request that the flow would give up: the newest of its subtenant with the most waiting.
    pub(super) fn tail(&mut self, id: FlowId) -> Option<Tail> {
        let longest = self.tree[id].split.and_then(|split| self.subtenants.longest(split));
        let entry = self.fifo(id, longest.map(|longest| longest.member)).last?;
        Some(Tail {
            entry,
            waiting: longest.map_or(self.tree[id].queued, |longest| longest.waiting),
        })
    }

    /// How many requests a subtenant has waiting in all of its tenant's flows of one class.
    pub(super) fn waiting_of(
        &self,
        tenant: &TenantFlows,
        class: Class,
        name: Option<&Name>,
    ) -> u32 {
        let flows =
            self.of(tenant).map(|id| &self.tree[id]).filter(|flow| flow.lane.class() == class);
        let waiting = flows.map(|flow| match flow.split {
            Some(split) => self.subtenants.waiting(split, name),
            None if name.is_none() => flow.queued,
            None => 0,
        });
        waiting.sum()
    }

    pub(super) fn splits(&self, tenant: &TenantFlows) -> impl Iterator<Item = SplitId> + use<'_> {
        self.of(tenant).filter_map(|id| self.tree[id].split)
    }

    fn is_live(&self, flow: FlowId) -> bool {
        self.tree[flow].queued > 0 || self.tree.is_running(flow)
    }

    /// The group's name, unless the tenant has too many flows to join one more undeclared group.
    pub(super) fn allowed_group<'a>(
        &self,
        tenant: &TenantFlows,
        lane: LaneId,
        group: &'a GroupChoice,
    ) -> Option<&'a Name> {
        let is_allowed = !group.is_undeclared
            || self.of(tenant).filter(|&flow| self.is_live(flow)).count() < MAX_FLOWS_PER_TENANT
            || self.find(tenant, lane, Some(&group.name)).is_some();
        is_allowed.then_some(&group.name)
    }

    #[inline(never)]
    pub(super) fn add(
        &mut self,
        owner: &mut Owner,
        lane: LaneId,
        group: Option<&Name>,
        around: Surroundings,
    ) -> FlowId {
        if self.of(owner.flows).count() >= MAX_FLOWS_PER_TENANT {
            self.remove_least_indebted(owner.flows, around.clock);
        }
        let (class, profile) = (lane.class(), around.lanes.position(lane));
        let joined = group.map(|name| self.join_group(name, lane, around));
        let (group, level) = (joined.map(|(id, _)| id), joined.map(|(_, level)| level));
        let account = self.account(owner.flows, class, group).unwrap_or_else(|| {
            let group = group.and_then(|id| self.groups.items[id].accounts[class]);
            self.ranking.open(Scope { class, group }, Some(owner.id), owner.config.weight())
        });
        self.ranking.retain(account);
        let (next, queue) = (owner.flows.newest, List::default());
        let id = self.tree.add_leaf(
            level.unwrap_or(around.lanes[lane].root()),
            around.config.tenant_service_weight(owner.name, owner.config, profile),
            Flow { lane, group, next, account, queue, split: None, queued: 0, arrivals: 0 },
        );
        *owner.flows.newest.insert(id)
    }

    /// Makes sure that the group has a level in the lane, and an account in its class.
    fn join_group(
        &mut self,
        name: &Name,
        lane: LaneId,
        around: Surroundings,
    ) -> (GroupId, LevelId) {
        let Surroundings { config, lanes, .. } = around;
        let hash = self.groups.hash(name);
        let id = self.groups.find(hash, name).unwrap_or_else(|| {
            let (name, levels) = (name.clone(), Vec::with_capacity(1));
            self.groups.insert(hash, Group { name, levels, accounts: PerClass::default() })
        });
        let (group, class) = (&mut self.groups.items[id], lane.class());
        group.accounts[class].get_or_insert_with(|| {
            self.ranking.open(Scope { class, group: None }, None, config.group_weight(name, None))
        });
        if let Some(&(_, level)) = group.levels.iter().find(|&&(other, _)| other == lane) {
            return (id, level);
        }
        let weight = config.group_service_weight(name, lanes.position(lane));
        let level = self.tree.add_branch(lanes[lane].root(), weight);
        group.levels.push((lane, level));
        (id, level)
    }

    fn account(
        &self,
        tenant: &TenantFlows,
        class: Class,
        group: Option<GroupId>,
    ) -> Option<AccountId> {
        let mut flows = self.of(tenant).map(|flow| &self.tree[flow]);
        Some(flows.find(|flow| flow.lane.class() == class && flow.group == group)?.account)
    }

    /// Where an arriving request would be counted, were it to wait.
    pub(super) fn newcomer(
        &self,
        tenant: &TenantFlows,
        settings: &TenantConfig,
        class: Class,
        group: Option<&Name>,
        config: &Config,
    ) -> Newcomer {
        let id = group.and_then(|name| self.groups.get(name));
        let is_new_group = group.is_some() && id.is_none();
        let group = group.map(|name| Rival {
            account: id.and_then(|id| self.groups.items[id].accounts[class]),
            weight: config.group_weight(name, None),
        });
        let account = self.account(tenant, class, id).filter(|_| !is_new_group);
        Newcomer { class, group, tenant: Rival { account, weight: settings.weight() } }
    }

    pub(super) fn group_name(&self, flow: FlowId) -> Option<&Name> {
        Some(&self.groups.items[self.tree[flow].group?].name)
    }

    /// The debt, in work, that forgetting the tenant would cancel.
    pub(super) fn debt(&mut self, tenant: &TenantFlows, clock: &ContendedClock) -> f64 {
        let (mut debt, mut next) = (0.0, tenant.newest);
        while let Some(flow) = next {
            debt += self.tree.debt(flow, &clock.context(0));
            next = self.tree[flow].next;
        }
        debt
    }

    fn remove_least_indebted(&mut self, tenant: &mut TenantFlows, clock: &ContendedClock) {
        let idle: Vec<_> = self.of(tenant).filter(|&flow| !self.is_live(flow)).collect();
        // The oldest flow is last, and should be the one to go among equals.
        let debt = |&flow: &FlowId| self.tree.debt(flow, &clock.context(0)).to_bits();
        if let Some(flow) = idle.into_iter().rev().min_by_key(debt) {
            self.remove(tenant, flow);
        }
    }

    /// Removes a flow that has no request, and its group if nothing else is in that.
    pub(super) fn remove(&mut self, tenant: &mut TenantFlows, id: FlowId) {
        debug_assert!(!self.is_live(id));
        let Flow { lane, group, next, account, split, .. } = self.tree[id];
        split.into_iter().for_each(|split| self.subtenants.remove(split));
        match self.of(tenant).take_while(|&flow| flow != id).last() {
            Some(previous) => self.tree[previous].next = next,
            None => tenant.newest = next,
        }
        let (level_is_gone, account_is_gone) =
            (self.tree.remove(id), self.ranking.release(account));
        let Some(id) = group.filter(|_| level_is_gone) else { return };
        let group = &mut self.groups.items[id];
        group.accounts[lane.class()].take_if(|_| account_is_gone);
        group.levels.retain(|&(other, _)| other != lane);
        if group.levels.is_empty() {
            debug_assert!(group.accounts == PerClass::default());
            self.groups.remove(id);
        }
    }

    /// Applies the tenant's present weights, to its backlog too.
    pub(super) fn reweigh_tenant(&mut self, owner: &Owner, around: Surroundings) {
        let Surroundings { config, lanes, clock } = around;
        let mut next = owner.flows.newest;
        while let Some(id) = next {
            let Flow { lane, account, .. } = self.tree[id];
            let weight =
                config.tenant_service_weight(owner.name, owner.config, lanes.position(lane));
            self.tree.set_weight(id, weight, &clock.context(lanes[lane].typical_hold()));
            self.ranking.set_weight(account, owner.config.weight());
            next = self.tree[id].next;
        }
    }

    pub(super) fn reweigh_group(&mut self, id: GroupId, around: Surroundings) {
        let (Surroundings { config, lanes, clock }, group) = (around, &self.groups.items[id]);
        for &(lane, level) in &group.levels {
            if let Some(branch) = self.tree.branch_of(level) {
                let weight = config.group_service_weight(&group.name, lanes.position(lane));
                self.tree.set_weight(branch, weight, &clock.context(lanes[lane].typical_hold()));
            }
        }
        for account in group.accounts.0.into_iter().flatten() {
            self.ranking.set_weight(account, config.group_weight(&group.name, None));
        }
    }

    pub(super) fn group(&self, name: &Name) -> Option<GroupId> {
        self.groups.get(name)
    }

    pub(super) fn scan_groups(&self, cursor: &mut Cursor, count: usize) -> Option<Vec<GroupId>> {
        self.groups.items.scan(cursor, count)
    }
}

//! How the policy applies to a ticket, a tenant and a group.

use super::Scheduler;
use super::event::Tags;
use super::flows::GroupId;
use super::lanes::LaneKey;
use super::store::NameHash;
use super::tenants::{Standing, TenantId};
use crate::name::Name;
use crate::policy::{Terms, WeightTable};
use crate::ticket::Ticket;
use crate::weight::Weight;

/// Where a ticket belongs. Working it out changes nothing, so a rejection leaves no trace.
pub(super) struct Placement {
    pub(super) hash: NameHash,
    pub(super) tenant: Option<TenantId>,
    pub(super) standing: Standing,
    pub(super) lane: LaneKey,
    pub(super) group: Option<Name>,
}

impl Scheduler {
    #[inline]
    pub(super) fn place(&mut self, ticket: &Ticket) -> Placement {
        let hash = self.tenants.hash(&ticket.tenant);
        let tenant = self.tenants.find(hash, &ticket.tenant);
        let listed = match tenant {
            Some(id) => self.standing(id).listed,
            None => self.rules.tenants.position(&ticket.tenant),
        };
        let standing = Standing { listed, ticket_weight: ticket.weight.unwrap_or(Weight::ONE) };
        let profile = ticket.profile.as_ref().and_then(|name| self.rules.profiles.position(name));
        let lane = self.lanes.key(profile, ticket.class);
        let may_be_grouped =
            ticket.group.is_some() || listed.is_some() || self.rules.other_weight.is_some();
        let group = may_be_grouped
            .then(|| self.group_for(ticket, tenant, standing, lane).cloned())
            .flatten();
        Placement { hash, tenant, standing, lane, group }
    }

    fn group_for<'a>(
        &'a self,
        ticket: &'a Ticket,
        tenant: Option<TenantId>,
        standing: Standing,
        lane: LaneKey,
    ) -> Option<&'a Name> {
        static OTHER: Name = Name::OTHER;
        if let Some(group) = self.terms(standing).and_then(|terms| terms.group.as_ref()) {
            return Some(group);
        }
        let claimed = ticket.group.as_ref();
        if claimed.is_some_and(|group| self.declared_group_weight(group, Some(lane)).is_some()) {
            return claimed;
        }
        if self.rules.other_weight.is_some() {
            let is_named =
                self.declared_tenant_weight(&ticket.tenant, standing, Some(lane)).is_some();
            return (!is_named).then_some(&OTHER);
        }
        claimed
            .filter(|group| tenant.is_none_or(|tenant| self.has_room_for_flow(tenant, lane, group)))
    }

    #[inline]
    fn terms(&self, standing: Standing) -> Option<&Terms> {
        standing.listed.map(|position| self.rules.tenants.at(position))
    }

    fn weight_table(&self, lane: Option<LaneKey>) -> Option<&WeightTable> {
        Some(self.rules.profiles.at(self.lanes.position(lane?)?))
    }

    fn declared_tenant_weight(
        &self,
        name: &Name,
        standing: Standing,
        lane: Option<LaneKey>,
    ) -> Option<Weight> {
        let in_profile = self.weight_table(lane).and_then(|table| table.tenants.get(name));
        in_profile.copied().or_else(|| Some(self.terms(standing)?.weight.unwrap_or(Weight::ONE)))
    }

    fn declared_group_weight(&self, name: &Name, lane: Option<LaneKey>) -> Option<Weight> {
        let in_profile = self.weight_table(lane).and_then(|table| table.groups.get(name));
        in_profile.or_else(|| self.rules.groups.get(name)).copied()
    }

    /// In a lane, or without one, for places in the queue, which all profiles share.
    pub(super) fn tenant_weight(
        &self,
        name: &Name,
        standing: Standing,
        lane: Option<LaneKey>,
    ) -> Weight {
        self.declared_tenant_weight(name, standing, lane).unwrap_or(standing.ticket_weight)
    }

    pub(super) fn group_weight(&self, name: &Name, lane: Option<LaneKey>) -> Weight {
        let other = self.rules.other_weight.filter(|_| *name == Name::OTHER);
        other.or_else(|| self.declared_group_weight(name, lane)).unwrap_or(Weight::ONE)
    }

    /// The tenant's standing under the policy in force.
    #[inline]
    pub(super) fn standing(&mut self, id: TenantId) -> Standing {
        let tenant = &self.tenants.items[id];
        if tenant.policy_version != self.policy_version {
            let listed = self.rules.tenants.position(&tenant.name);
            self.set_standing(id, Standing { listed, ..tenant.standing });
        }
        self.tenants.items[id].standing
    }

    /// Applies new terms to the tenant's backlog too.
    #[cold]
    pub(super) fn set_standing(&mut self, id: TenantId, standing: Standing) {
        let tenant = &mut self.tenants.items[id];
        (tenant.standing, tenant.policy_version) = (standing, self.policy_version);
        let mut next = tenant.first_flow;
        while let Some(flow) = next {
            let (name, lane) = (&self.tenants.items[id].name, self.tree[flow].lane);
            if let Some(pile) = self.tree[flow].pile {
                self.backlog.set_weight(pile, self.tenant_weight(name, standing, None));
            }
            self.tree.set_weight(
                flow,
                self.tenant_weight(name, standing, Some(lane)),
                &self.tariff(lane),
            );
            next = self.tree[flow].next;
        }
    }

    pub(super) fn reweigh_group(&mut self, id: GroupId) {
        let group = &self.groups.items[id];
        for &(lane, level) in &group.levels {
            if let Some(branch) = self.tree.branch_of(level) {
                self.tree.set_weight(
                    branch,
                    self.group_weight(&group.name, Some(lane)),
                    &self.tariff(lane),
                );
            }
        }
        for pile in group.piles.0.into_iter().flatten() {
            self.backlog.set_weight(pile, self.group_weight(&group.name, None));
        }
    }

    #[inline(always)]
    pub(super) fn tags(&mut self, tenant: TenantId, lane: LaneKey) -> Tags {
        if self.rules.tenants.is_empty() && self.rules.profiles.is_empty() {
            return Tags { class: lane.class(), tenant: None, profile: None };
        }
        let standing = self.standing(tenant);
        self.tags_of(standing, lane)
    }

    #[inline]
    pub(super) fn tags_of(&self, standing: Standing, lane: LaneKey) -> Tags {
        Tags { class: lane.class(), tenant: standing.listed, profile: self.lanes.position(lane) }
    }
}

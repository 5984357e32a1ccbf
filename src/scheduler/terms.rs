//! How the policy applies to a ticket, a tenant and a group.

use super::Scheduler;
use super::event::Tags;
use super::flows::GroupId;
use super::lanes::LaneKey;
use super::portions::portion_of;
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
    #[inline(always)]
    pub(super) fn place(&mut self, ticket: &Ticket) -> Placement {
        let hash = self.tenants.hash(&ticket.tenant);
        let tenant = self.tenants.find(hash, &ticket.tenant);
        let standing = Standing::unnamed(ticket.weight.unwrap_or(Weight::ONE));
        if self.has_terms || ticket.group.is_some() {
            return self.place_by_terms(ticket, hash, tenant, standing);
        }
        Placement { hash, tenant, standing, lane: self.lanes.key(None, ticket.class), group: None }
    }

    #[inline(never)]
    fn place_by_terms(
        &mut self,
        ticket: &Ticket,
        hash: NameHash,
        tenant: Option<TenantId>,
        standing: Standing,
    ) -> Placement {
        let standing = Standing {
            tier: ticket.tier.as_ref().and_then(|name| self.rules.tiers.position(name)),
            ticket_weight: standing.ticket_weight,
            ..match tenant {
                Some(id) => self.standing(id),
                None => Standing {
                    listed: self.rules.tenants.position(&ticket.tenant),
                    throttle: self.overrides.throttle(&ticket.tenant),
                    ..standing
                },
            }
        };
        let profile = ticket.profile.as_ref().and_then(|name| self.rules.profiles.position(name));
        let class = self
            .term(standing, |terms| terms.max_class)
            .map_or(ticket.class, |most| most.min(ticket.class));
        let lane = self.lanes.key(profile, class);
        let group = self.group_for(ticket, tenant, standing, lane).cloned();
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
        if let Some(group) = self.term(standing, |terms| terms.group.as_ref()) {
            return Some(group);
        }
        let claimed = ticket.group.as_ref();
        if claimed.is_some_and(|group| self.declared_group_weight(group, Some(lane)).is_some()) {
            return claimed;
        }
        if self.rules.other_weight.is_some() {
            let is_named = standing.listed.is_some()
                || self.profile_weight(&ticket.tenant, Some(lane)).is_some();
            return (!is_named).then_some(&OTHER);
        }
        claimed
            .filter(|group| tenant.is_none_or(|tenant| self.has_room_for_flow(tenant, lane, group)))
    }

    /// One term, from the tenant's own, or else its tier's, or else everyone's.
    #[inline]
    pub(super) fn term<'a, T>(
        &'a self,
        standing: Standing,
        get: impl Fn(&'a Terms) -> Option<T>,
    ) -> Option<T> {
        let own = standing.listed.and_then(|position| get(self.rules.tenants.at(position)));
        own.or_else(|| get(self.rules.tiers.at(standing.tier?)))
            .or_else(|| get(&self.rules.default_tenant))
    }

    pub(super) fn is_blocked(&self, standing: Standing) -> bool {
        standing.throttle == Some(0) || self.term(standing, |terms| terms.blocked) == Some(true)
    }

    fn weight_table(&self, lane: Option<LaneKey>) -> Option<&WeightTable> {
        Some(self.rules.profiles.at(self.lanes.position(lane?)?))
    }

    fn profile_weight(&self, tenant: &Name, lane: Option<LaneKey>) -> Option<Weight> {
        self.weight_table(lane)?.tenants.get(tenant).copied()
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
        let declared =
            self.profile_weight(name, lane).or_else(|| self.term(standing, |terms| terms.weight));
        let is_named = standing.listed.is_some() || standing.tier.is_some();
        let whole = declared.unwrap_or(if is_named { Weight::ONE } else { standing.ticket_weight });
        if lane.is_some() { portion_of(whole, &self.portions.tenants, name) } else { whole }
    }

    pub(super) fn group_weight(&self, name: &Name, lane: Option<LaneKey>) -> Weight {
        let other = self.rules.other_weight.filter(|_| *name == Name::OTHER);
        let whole = other.or_else(|| self.declared_group_weight(name, lane)).unwrap_or(Weight::ONE);
        if lane.is_some() { portion_of(whole, &self.portions.groups, name) } else { whole }
    }

    /// The tenant's standing under the policy in force.
    #[inline]
    pub(super) fn standing(&mut self, id: TenantId) -> Standing {
        let tenant = &self.tenants.items[id];
        if tenant.policy_version != self.policy_version {
            let listed = self.rules.tenants.position(&tenant.name);
            let tier = tenant.standing.tier.and_then(|old| *self.moved_tiers.get(old as usize)?);
            self.set_standing(id, Standing { listed, tier, ..tenant.standing });
        }
        self.tenants.items[id].standing
    }

    /// Applies new terms to the tenant's backlog too. They may let some of it run.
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
            self.reconsider_flow(flow);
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
    pub(super) fn tags(&self, tenant: TenantId, lane: LaneKey) -> Tags {
        let tenant = self.has_terms.then(|| &self.tenants.items[tenant]);
        // In the midst of a change of policy, a tenant's positions may be those of the old one.
        let current = tenant.filter(|tenant| tenant.policy_version == self.policy_version);
        self.tags_of(current.map(|tenant| tenant.standing), lane)
    }

    #[inline(always)]
    pub(super) fn tags_of(&self, standing: Option<Standing>, lane: LaneKey) -> Tags {
        match standing.filter(|_| self.has_terms) {
            Some(standing) => {
                Tags::new(lane.class(), standing.listed, standing.tier, self.lanes.position(lane))
            }
            None => Tags::new(lane.class(), None, None, None),
        }
    }
}

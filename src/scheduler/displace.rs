//! Who may wait: the tenant's cap, the shared budget, and who gives up a place when either is full.

use super::Scheduler;
use super::backlog::Claimant;
use super::event::Events;
use super::flows::Flow;
use super::request::RequestId;
use super::tenants::TenantId;
use super::terms::Placement;
use crate::rejection::Reason;
use crate::ticket::{Class, Ticket};

impl Scheduler {
    /// Finds a place in the queue, displacing a request if it must. On error nothing has changed.
    #[inline]
    pub(super) fn make_room(
        &mut self,
        ticket: &Ticket,
        placement: &Placement,
        out: &mut Events,
    ) -> Result<(), Reason> {
        let own_cap =
            self.has_terms.then(|| self.term(placement.standing, |terms| terms.max_queued));
        let cap = own_cap.flatten().unwrap_or(self.limits.max_queued_requests_per_tenant);
        let at_cap = placement.tenant.filter(|&id| self.tenants.items[id].queued as usize >= cap);
        if at_cap.is_none() && self.queued < self.limits.queue_budget {
            return Ok(());
        }
        self.displace(ticket, placement, at_cap, out)
    }

    /// `at_cap` is the ticket's tenant, if it is that tenant's queue that is full.
    #[inline(never)]
    fn displace(
        &mut self,
        ticket: &Ticket,
        placement: &Placement,
        at_cap: Option<TenantId>,
        out: &mut Events,
    ) -> Result<(), Reason> {
        let reason = if at_cap.is_some() { Reason::TenantQueueFull } else { Reason::QueueFull };
        if !self.limits.displacement || self.limits.queue_budget == 0 {
            return Err(reason);
        }
        let victim = match at_cap {
            Some(tenant) => classes_below(placement.lane.class())
                .find_map(|class| self.newest(tenant, |flow| flow.lane.class() == class)),
            None => self.victim(ticket, placement),
        };
        self.reject(victim.ok_or(reason)?, Reason::Displaced, out);
        Ok(())
    }

    fn victim(&mut self, ticket: &Ticket, placement: &Placement) -> Option<RequestId> {
        let own = placement.lane.class();
        let floor = self.limits.queue_budget / 10;
        let is_under_floor = self.classes[own].queued < floor;
        let mut donors = Class::ALL.into_iter().filter(|&class| class < own || is_under_floor);
        let (tenant, pile) = match donors.find(|&class| self.classes[class].queued > floor) {
            Some(class) => self.backlog.victim(class)?,
            None => {
                let (group, tenant) = self.claimants(ticket, placement);
                self.backlog.victim_above(own, group, tenant)?
            }
        };
        self.newest(tenant, |flow| flow.pile == Some(pile))
    }

    /// Where the newcomer would be counted: in its group, if it has one, and as a tenant.
    fn claimants(&self, ticket: &Ticket, placement: &Placement) -> (Option<Claimant>, Claimant) {
        let class = placement.lane.class();
        let group_id = placement.group.as_ref().and_then(|name| self.groups.get(name));
        let group = placement.group.as_ref().map(|name| Claimant {
            pile: group_id.and_then(|id| self.groups.items[id].piles[class]),
            weight: self.group_weight(name, None),
        });
        let group_is_new = group.is_some() && group_id.is_none();
        let tenant = Claimant {
            pile: placement
                .tenant
                .filter(|_| !group_is_new)
                .and_then(|id| self.pile_of(id, class, group_id)),
            weight: self.tenant_weight(&ticket.tenant, placement.standing, None),
        };
        (group, tenant)
    }

    /// The tenant's newest waiting request among the flows that match.
    fn newest(&self, tenant: TenantId, matches: impl Fn(&Flow) -> bool) -> Option<RequestId> {
        let flows = self.flows(tenant).map(|flow| &self.tree[flow]).filter(|flow| matches(flow));
        flows.filter_map(|flow| flow.queue.last).max_by_key(|&id| self.requests[id].arrival)
    }
}

/// From the lowest up.
fn classes_below(class: Class) -> impl Iterator<Item = Class> {
    Class::ALL.into_iter().take_while(move |&lower| lower < class)
}

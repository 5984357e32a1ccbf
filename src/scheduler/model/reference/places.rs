//! The reference's account of who may wait.

use super::{Reference, Request};
use crate::name::Name;
use crate::rejection::Reason;
use crate::scheduler::RequestId;
use crate::ticket::{Class, Ticket};

/// A group, if the tenant is `None`; otherwise a tenant, within or outside a group.
#[derive(Clone, Copy)]
struct Party<'a> {
    group: Option<&'a Name>,
    tenant: Option<&'a Name>,
}

impl<'a> Party<'a> {
    fn tenant_of(request: &'a Request) -> Self {
        Self { group: request.group.as_ref(), tenant: Some(&request.tenant) }
    }

    /// The tenant's group, or the tenant if it has none.
    fn outermost(self) -> Self {
        Self { tenant: self.tenant.filter(|_| self.group.is_none()), ..self }
    }

    fn has(self, request: &Request) -> bool {
        self.group == request.group.as_ref()
            && self.tenant.is_none_or(|tenant| *tenant == request.tenant)
    }
}

impl Reference {
    /// The requests of which one must be displaced for the ticket to wait: none if there is room.
    pub(super) fn victims(&self, ticket: &Ticket) -> Result<Vec<RequestId>, Reason> {
        let (lane, group) = self.describe(ticket);
        let own: Vec<_> =
            self.waiting().filter(|request| request.tenant == ticket.tenant).collect();
        let cap = self.ticket_terms(ticket).find_map(|terms| terms.max_queued);
        let (reason, victims) =
            if own.len() >= cap.unwrap_or(self.limits.max_queued_requests_per_tenant) {
                let lowest = own.iter().rev().min_by_key(|request| request.lane.class);
                (
                    Reason::TenantQueueFull,
                    Vec::from_iter(
                        lowest
                            .filter(|request| request.lane.class < lane.class)
                            .map(|request| request.id),
                    ),
                )
            } else if self.waiting().count() >= self.limits.queue_budget {
                (Reason::QueueFull, self.victims_in_full_queue(ticket, lane.class, group.as_ref()))
            } else {
                return Ok(Vec::new());
            };
        let possible =
            self.limits.displacement && self.limits.queue_budget > 0 && !victims.is_empty();
        if possible { Ok(victims) } else { Err(reason) }
    }

    fn victims_in_full_queue(
        &self,
        ticket: &Ticket,
        class: Class,
        group: Option<&Name>,
    ) -> Vec<RequestId> {
        let in_class = |class| {
            self.waiting().filter(|request| request.lane.class == class).collect::<Vec<_>>()
        };
        let floor = self.limits.queue_budget / 10;
        let may_take = |&other: &Class| {
            in_class(other).len() > floor && (other < class || in_class(class).len() < floor)
        };
        if let Some(donor) = Class::ALL.into_iter().find(may_take) {
            return self.newest_of_tallest(&in_class(donor), 0.0);
        }
        let (queued, newcomer) = (in_class(class), Party { group, tenant: Some(&ticket.tenant) });
        let claim = |party: Party| {
            let count = queued.iter().filter(|request| party.has(request)).count() + 1;
            count as f64 / self.weight(party, |_| ticket.weight.map_or(1.0, |weight| weight.get()))
        };
        let victims = self.newest_of_tallest(&queued, claim(newcomer.outermost()));
        if !victims.is_empty() || group.is_none() {
            return victims;
        }
        self.newest_within(&queued, newcomer.outermost(), claim(newcomer))
    }

    fn weight(&self, party: Party, from_ticket: impl Fn(&Name) -> f64) -> f64 {
        let declared = match (party.tenant, party.group) {
            (Some(tenant), _) => match self.rules.tenants.get(tenant) {
                Some(terms) => terms.weight,
                None if self.tiers[tenant].is_some() => None,
                None => return from_ticket(tenant),
            },
            (None, Some(group)) if *group == Name::OTHER => self.rules.other_weight,
            (None, group) => self.rules.groups.get(group.unwrap()).copied(),
        };
        declared.map_or(1.0, |weight| weight.get())
    }

    /// Those of `parties` with the most queued per weight, if that is more than `above`.
    fn tallest<'a>(
        &self,
        queued: &[&Request],
        parties: Vec<Party<'a>>,
        above: f64,
    ) -> Vec<Party<'a>> {
        let height = |party: Party| {
            queued.iter().filter(|request| party.has(request)).count() as f64
                / self.weight(party, |tenant| self.ticket_weights[tenant])
        };
        let most = parties.iter().map(|&party| height(party)).fold(0.0, f64::max);
        parties.into_iter().filter(|&party| height(party) == most && most > above).collect()
    }

    fn newest_of_tallest(&self, queued: &[&Request], above: f64) -> Vec<RequestId> {
        let parties = queued.iter().map(|request| Party::tenant_of(request).outermost()).collect();
        self.tallest(queued, parties, above)
            .into_iter()
            .flat_map(|party| self.newest_within(queued, party, 0.0))
            .collect()
    }

    fn newest_within(&self, queued: &[&Request], party: Party, above: f64) -> Vec<RequestId> {
        let tenants = queued
            .iter()
            .filter(|request| party.has(request))
            .map(|request| Party::tenant_of(request))
            .collect();
        let newest = |tenant: Party| queued.iter().rfind(|request| tenant.has(request)).unwrap().id;
        self.tallest(queued, tenants, above).into_iter().map(newest).collect()
    }
}

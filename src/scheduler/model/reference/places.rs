//! The reference's account of who gives up a place or a slot.

use super::{Lane, Reference, Request};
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

/// What may happen to a request that has to wait.
#[derive(Default)]
pub(super) struct Place {
    pub(super) is_free: bool,
    /// It may displace any one of these.
    pub(super) victims: Vec<RequestId>,
    /// It may be refused, for this reason.
    pub(super) refusal: Option<Reason>,
}

/// Those of `requests` that are in `party`.
fn within<'a>(requests: &[&'a Request], party: Party) -> Vec<&'a Request> {
    requests.iter().copied().filter(|request| party.has(request)).collect()
}

/// A way to divide requests among rivals.
type Level = for<'a> fn(&'a Request) -> Party<'a>;
const OUTER: Level = |request| Party::tenant_of(request).outermost();
const INNER: Level = |request| Party::tenant_of(request);

impl Reference {
    pub(super) fn place_for(&self, ticket: &Ticket) -> Place {
        let class = self.describe(ticket).0.class;
        let own: Vec<_> =
            self.waiting().filter(|request| request.tenant == ticket.tenant).collect();
        let cap = self.ticket_settings(ticket).find_map(|settings| settings.max_queued);
        let is_at_cap = own.len() >= cap.unwrap_or(self.limits.max_queued_requests_per_tenant);
        let reason = if is_at_cap { Reason::TenantQueueFull } else { Reason::QueueFull };
        let (victims, may_refuse) = if !is_at_cap
            && self.waiting().count() < self.limits.queue_budget
        {
            return Place { is_free: true, ..Place::default() };
        } else if !self.limits.displacement || self.limits.queue_budget == 0 {
            (Vec::new(), true)
        } else if is_at_cap {
            let lowest =
                own.iter().map(|request| request.lane.class).min().filter(|&lowest| lowest < class);
            (
                self.tails(&Vec::from_iter(
                    own.iter().copied().filter(|it| Some(it.lane.class) == lowest),
                )),
                lowest.is_none(),
            )
        } else {
            self.victims_in_full_queue(ticket)
        };
        let may_displace = self.limits.displacement && self.limits.queue_budget > 0;
        let siblings = if may_displace && may_refuse {
            self.longer_siblings(ticket, &own)
        } else {
            Vec::new()
        };
        let is_one_flow = own
            .iter()
            .all(|request| (&request.lane, &request.group) == (&own[0].lane, &own[0].group));
        let refusal = (may_refuse && (siblings.is_empty() || !is_one_flow)).then_some(reason);
        Place { is_free: false, victims: [victims, siblings].concat(), refusal }
    }

    /// The newest requests of the tenant's subtenants that have at least two more waiting than the ticket's.
    fn longer_siblings(&self, ticket: &Ticket, own: &[&Request]) -> Vec<RequestId> {
        let in_class = own
            .iter()
            .copied()
            .filter(|request| request.lane.class == self.describe(ticket).0.class);
        let length = |subtenant: &Option<Name>| {
            in_class.clone().filter(|it| it.subtenant == *subtenant).count()
        };
        self.tails(&Vec::from_iter(
            in_class.clone().filter(|it| length(&it.subtenant) >= length(&ticket.subtenant) + 2),
        ))
    }

    /// Which of one tenant's requests may give up its place: the newest, or that of a subtenant.
    fn tails(&self, queued: &[&Request]) -> Vec<RequestId> {
        // A flow stays split by subtenant for a while after the last of them has gone.
        let is_split = self.requests.iter().any(|request| request.subtenant.is_some());
        let is_last = |&position: &usize| {
            !queued[position + 1..]
                .iter()
                .any(|later| !is_split || later.shares_fifo_with(queued[position]))
        };
        (0..queued.len()).filter(is_last).map(|position| queued[position].id).collect()
    }

    /// The possible victims, and whether there may be none.
    fn victims_in_full_queue(&self, ticket: &Ticket) -> (Vec<RequestId>, bool) {
        let (Lane { class, .. }, group) = self.describe(ticket);
        let in_class =
            |class| Vec::from_iter(self.waiting().filter(|request| request.lane.class == class));
        let floor = self.limits.queue_budget / 10;
        let may_take = |&other: &Class| {
            in_class(other).len() > floor && (other < class || in_class(class).len() < floor)
        };
        if let Some(donor) = Class::ALL.into_iter().find(may_take) {
            let queued = in_class(donor);
            return (self.newest_of(&queued, self.worst(&queued, OUTER)), false);
        }
        let (queued, newcomer) =
            (in_class(class), Party { group: group.as_ref(), tenant: Some(&ticket.tenant) });
        let (mut losers, mut may_refuse) =
            self.worse_than(&queued, OUTER, newcomer.outermost(), ticket);
        let own_group = within(&queued, newcomer.outermost());
        if may_refuse && group.is_some() {
            let (members, may_spare_them) = self.worse_than(&own_group, INNER, newcomer, ticket);
            losers.extend(members);
            may_refuse = may_spare_them;
        }
        (self.newest_of(&queued, losers), may_refuse)
    }

    /// The rivals that may lose a place to the newcomer, and whether none may.
    fn worse_than<'a>(
        &self,
        queued: &[&'a Request],
        level: Level,
        newcomer: Party,
        ticket: &Ticket,
    ) -> (Vec<Party<'a>>, bool) {
        let waiting = within(queued, newcomer).len() + 1;
        let weight = self.weight(newcomer, |_| ticket.weight.map_or(1.0, |weight| weight.get()));
        let longest = self.longest(queued, queued, level);
        let is_longer = |&party: &Party| self.per_weight(queued, party) > waiting as f64 / weight;
        if !longest.iter().any(is_longer) && waiting > 4 {
            (Vec::new(), true)
        } else if longest.iter().any(is_longer) && !self.any_is_short(queued, &longest) {
            (longest, false)
        } else {
            (
                queued
                    .iter()
                    .filter(|request| !newcomer.has(request))
                    .map(|request| level(request))
                    .collect(),
                true,
            )
        }
    }

    fn any_is_short(&self, queued: &[&Request], parties: &[Party]) -> bool {
        parties.iter().any(|&party| within(queued, party).len() <= 4)
    }

    /// The rivals that may lose a place when one must.
    fn worst<'a>(&self, queued: &[&'a Request], level: Level) -> Vec<Party<'a>> {
        let longest = self.longest(queued, queued, level);
        if self.any_is_short(queued, &longest) {
            queued.iter().map(|request| level(request)).collect()
        } else {
            longest
        }
    }

    fn newest_of(&self, queued: &[&Request], parties: Vec<Party>) -> Vec<RequestId> {
        let tenants =
            parties.into_iter().flat_map(|party| self.worst(&within(queued, party), INNER));
        tenants.flat_map(|tenant| self.tails(&within(queued, tenant))).collect()
    }

    /// The newest preemptible request of each tenant that is furthest over its share of the class.
    pub(super) fn preemption_victims(&self, class: Class) -> Vec<RequestId> {
        let counted = self.in_flight().filter(|request| request.counts_for_preemption);
        let running: Vec<_> = counted.filter(|request| request.lane.class == class).collect();
        let exposed: Vec<_> =
            running.iter().copied().filter(|request| request.preemptible.is_some()).collect();
        let tenants = self.longest(&running, &exposed, OUTER).into_iter();
        let tenants =
            tenants.flat_map(|party| self.longest(&running, &within(&exposed, party), INNER));
        let newest =
            |tenant| within(&exposed, tenant).into_iter().max_by_key(|request| request.preemptible);
        tenants.map(|tenant| newest(tenant).unwrap().id).collect()
    }

    fn weight(&self, party: Party, from_ticket: impl Fn(&Name) -> f64) -> f64 {
        let declared = match (party.tenant, party.group) {
            (Some(tenant), _) => match self.rules.tenants.get(tenant) {
                Some(settings) => settings.weight,
                None if self.tiers[tenant].is_some() => None,
                None => return from_ticket(tenant),
            },
            (None, Some(group)) if *group == Name::OTHER => self.rules.other_weight,
            (None, group) => self.rules.groups.get(group.unwrap()).copied(),
        };
        declared.map_or(1.0, |weight| weight.get())
    }

    fn per_weight(&self, requests: &[&Request], party: Party) -> f64 {
        within(requests, party).len() as f64
            / self.weight(party, |tenant| self.ticket_weights[tenant])
    }

    /// Among the owners of `candidates`, those with the most `requests` per weight.
    fn longest<'a>(
        &self,
        requests: &[&Request],
        candidates: &[&'a Request],
        level: Level,
    ) -> Vec<Party<'a>> {
        let parties = candidates.iter().map(|request| level(request));
        let most =
            parties.clone().map(|party| self.per_weight(requests, party)).fold(0.0, f64::max);
        parties.filter(|&party| self.per_weight(requests, party) == most).collect()
    }
}

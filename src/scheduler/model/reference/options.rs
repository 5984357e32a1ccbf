//! The reference's account of tiers, caps, overrides, reservations, headroom and revocation.

use super::{Reference, Request, Stage};
use crate::name::Name;
use crate::policy::Terms;
use crate::rejection::Reason;
use crate::scheduler::Throttle;
use crate::ticket::{Class, Ticket};

impl Reference {
    pub(super) fn tier_of(&self, ticket: &Ticket) -> Option<Name> {
        ticket.tier.clone().filter(|tier| self.rules.tiers.get(tier).is_some())
    }

    /// The terms that apply, most specific first.
    pub(super) fn terms(
        &self,
        tenant: &Name,
        tier: Option<&Name>,
    ) -> impl Iterator<Item = &Terms> + use<'_> {
        let tier = tier.and_then(|tier| self.rules.tiers.get(tier));
        [self.rules.tenants.get(tenant), tier, Some(&self.rules.default_tenant)]
            .into_iter()
            .flatten()
    }

    pub(super) fn ticket_terms(&self, ticket: &Ticket) -> impl Iterator<Item = &Terms> + use<'_> {
        self.terms(&ticket.tenant, ticket.tier.as_ref())
    }

    fn throttle(&self, tenant: &Name) -> Option<usize> {
        let throttle = self.overrides.get(tenant).filter(|throttle| throttle.expiry > self.now)?;
        Some(throttle.max_in_flight as usize)
    }

    /// Why the ticket may not even wait. If it may, its tier is from now on its tenant's.
    pub(super) fn screen(&mut self, ticket: &Ticket) -> Result<(), Reason> {
        let by_policy = self.ticket_terms(ticket).find_map(|terms| terms.blocked) == Some(true);
        if self.closed {
            return Err(Reason::Closed);
        }
        if !self.limits.observe && (by_policy || self.throttle(&ticket.tenant) == Some(0)) {
            return Err(Reason::Blocked);
        }
        self.tiers.insert(ticket.tenant.clone(), self.tier_of(ticket));
        Ok(())
    }

    pub(in super::super) fn set_override(
        &mut self,
        tenant: &Name,
        throttle: Option<Throttle>,
        evict: bool,
    ) {
        self.overrides.remove(tenant);
        self.overrides.extend(throttle.map(|throttle| (tenant.clone(), throttle)));
        self.has_had_caps |= throttle.is_some();
        self.evicted = evict.then(|| tenant.clone());
    }

    fn held(&self, by: impl Fn(&Request) -> bool) -> usize {
        self.in_flight().filter(|request| by(request)).count()
    }

    fn reserved(&self, class: Class) -> usize {
        let higher: usize = Class::ALL
            .into_iter()
            .filter(|&other| other > class)
            .map(|other| self.reserved(other))
            .sum();
        let wanted = self.limits.reserved_slots[class]
            .max((self.limits.reserved_share[class] * self.ceiling() as f64) as usize);
        wanted.min(self.ceiling().saturating_sub(1) - higher)
    }

    /// The slots that the class could take, were `freed` more free.
    pub(super) fn slots_for(&self, class: Class, freed: usize) -> usize {
        let unused = |other| {
            self.reserved(other).saturating_sub(self.held(|request| request.lane.class == other))
        };
        let kept: usize = Class::ALL.into_iter().filter(|&other| other != class).map(unused).sum();
        (self.ceiling() + freed).saturating_sub(self.in_flight().count() + kept)
    }

    pub(super) fn may_run(&self, tenant: &Name, class: Class, freed: usize) -> bool {
        let held = self.held(|request| request.tenant == *tenant);
        let by_policy =
            self.terms(tenant, self.tiers[tenant].as_ref()).find_map(|terms| terms.max_in_flight);
        let is_capped = [by_policy, self.throttle(tenant).filter(|&cap| cap > 0)]
            .into_iter()
            .flatten()
            .any(|cap| held >= cap);
        let needed = if held == 0 { 1 } else { self.limits.headroom + 1 };
        self.limits.observe || (!is_capped && self.slots_for(class, freed) >= needed)
    }

    /// The class that should preempt now, and the position of its victim.
    pub(super) fn due_preemption(&self) -> Option<(Class, usize)> {
        let helped =
            self.waiting().filter(|request| self.may_run(&request.tenant, request.lane.class, 1));
        let class = helped
            .map(|request| request.lane.class)
            .max()
            .filter(|&class| self.limits.preemption.is_some_and(|least| class >= least))?;
        let victims = self.requests.iter().enumerate().filter(|(_, request)| {
            let lower = request.lane.class;
            matches!(request.stage, Stage::Granted | Stage::Running)
                && request.preemptible.is_some()
                && lower < class
                && self.held(|other| other.lane.class == lower) > self.reserved(lower)
        });
        let victim = victims.min_by_key(|(_, request)| {
            (request.lane.class, std::cmp::Reverse(request.preemptible))
        })?;
        Some((class, victim.0))
    }

    pub(super) fn check_preemption(&mut self, position: usize) {
        assert_eq!(self.eligible().count(), 0, "preempted while a slot was free");
        let (class, victim) = self.due_preemption().expect("preempted for nobody");
        assert_eq!(position, victim);
        self.preempting = Some(class);
    }

    /// The order of the next dispatch, if it can be preempted.
    pub(super) fn expose(&self) -> Option<usize> {
        let last = self.requests.iter().filter_map(|request| request.preemptible).max();
        self.limits.preemption.map(|_| last.map_or(0, |last| last + 1))
    }

    pub(in super::super) fn progress(&mut self, position: usize) {
        let request = &mut self.requests[position];
        if request.stage == Stage::Running {
            request.preemptible = None;
            request.idle_at = Some(self.now.plus(self.limits.idle_timeout))
                .filter(|&at| at != crate::scheduler::Time::NEVER);
        }
    }
}

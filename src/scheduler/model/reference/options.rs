//! The reference's account of tiers, caps, overrides, reservations, headroom and revocation.

use super::{Reference, Request, Stage};
use crate::name::Name;
use crate::policy::TenantRules;
use crate::rejection::Reason;
use crate::scheduler::{CapShares, Throttle};
use crate::ticket::{Class, Ticket};

impl Reference {
    pub(super) fn tier_of(&self, ticket: &Ticket) -> Option<Name> {
        ticket.tier.clone().filter(|tier| self.rules.tiers.get(tier).is_some())
    }

    /// The settings that apply, most specific first.
    pub(super) fn settings(
        &self,
        tenant: &Name,
        tier: Option<&Name>,
    ) -> impl Iterator<Item = &TenantRules> + use<'_> {
        let tier = tier.and_then(|tier| self.rules.tiers.get(tier));
        [self.rules.tenants.get(tenant), tier, Some(&self.rules.default_tenant)]
            .into_iter()
            .flatten()
    }

    pub(super) fn ticket_settings(
        &self,
        ticket: &Ticket,
    ) -> impl Iterator<Item = &TenantRules> + use<'_> {
        self.settings(&ticket.tenant, ticket.tier.as_ref())
    }

    fn throttle(&self, tenant: &Name) -> Option<usize> {
        let throttle = self.overrides.get(tenant).filter(|throttle| throttle.expiry > self.now)?;
        Some(throttle.max_in_flight as usize)
    }

    /// Why the ticket may not even wait. If it may, its tier is from now on its tenant's.
    pub(super) fn screen(&mut self, ticket: &Ticket) -> Result<(), Reason> {
        let by_policy =
            self.ticket_settings(ticket).find_map(|settings| settings.blocked) == Some(true);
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

    pub(in super::super) fn share_caps(&mut self, caps: &CapShares) {
        self.cap_shares = caps.tenants.clone();
    }

    pub(super) fn headroom(&self) -> usize {
        self.limits.headroom.min(self.spare_share.map_or(usize::MAX, |share| share.headroom))
    }

    pub(super) fn held(&self, by: impl Fn(&Request) -> bool) -> usize {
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
        self.spare_share
            .map_or(wanted, |share| share.reserved[class])
            .min(self.ceiling().saturating_sub(1) - higher)
    }

    /// The slots that the class could take, were `freed` more free.
    pub(super) fn slots_for(&self, class: Class, freed: usize) -> usize {
        let unused = |other| {
            self.reserved(other).saturating_sub(self.held(|request| request.lane.class == other))
        };
        let kept: usize = Class::ALL.into_iter().filter(|&other| other != class).map(unused).sum();
        (self.ceiling() + freed).saturating_sub(self.in_flight().count() + kept)
    }

    pub(super) fn is_capped(&self, tenant: &Name) -> bool {
        let by_policy = self
            .settings(tenant, self.tiers[tenant].as_ref())
            .find_map(|settings| settings.max_in_flight);
        let cap =
            [by_policy, self.throttle(tenant).filter(|&cap| cap > 0)].into_iter().flatten().min();
        let share = self.cap_shares.get(tenant).map_or(usize::MAX, |&share| share as usize);
        cap.is_some_and(|cap| self.held(|request| request.tenant == *tenant) >= cap.min(share))
            || !self.time_to_token(tenant, 0).is_zero()
    }

    pub(super) fn is_empty_handed(&self, tenant: &Name) -> bool {
        self.held(|request| request.tenant == *tenant) == 0
    }

    pub(super) fn has_only_headroom(&self, class: Class) -> bool {
        !self.limits.observe && (1..=self.headroom()).contains(&self.slots_for(class, 0))
    }

    /// Whether a request may take a slot. `headroom_is_open` lets any tenant take headroom.
    pub(super) fn may_run(&self, tenant: &Name, class: Class, headroom_is_open: bool) -> bool {
        let may_take_headroom = headroom_is_open || self.is_empty_handed(tenant);
        let needed = if may_take_headroom { 1 } else { self.headroom() + 1 };
        self.limits.observe || (!self.is_capped(tenant) && self.slots_for(class, 0) >= needed)
    }

    /// The class that should preempt now, and the class that it should take from.
    pub(super) fn due_preemption(&self) -> Option<(Class, Class)> {
        let helped = self.waiting().filter(|request| {
            !self.is_capped(&request.tenant) && self.slots_for(request.lane.class, 1) > 0
        });
        let class = helped.map(|request| request.lane.class).max();
        let class =
            class.filter(|&class| self.limits.preemption.is_some_and(|least| class >= least))?;
        let donors = self.in_flight().filter(|request| request.preemptible.is_some());
        let donors = donors.map(|request| request.lane.class).filter(|&lower| {
            lower < class && self.held(|other| other.lane.class == lower) > self.reserved(lower)
        });
        Some((class, donors.min()?))
    }

    pub(super) fn check_preemption(&mut self, position: usize) {
        assert_eq!(self.eligible().len(), 0, "preempted while a slot was free");
        let (class, donor) = self.due_preemption().expect("preempted for nobody");
        assert!(self.preemption_victims(donor).contains(&self.requests[position].id));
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
            (request.preemptible, request.is_responding) = (None, true);
            self.restart_idle_time(position);
        }
    }

    pub(in super::super) fn add_guard(&mut self, position: usize) {
        let request = &mut self.requests[position];
        (request.guards, request.preemptible) = (request.guards + 1, None);
        self.restart_idle_time(position);
    }

    pub(super) fn restart_idle_time(&mut self, position: usize) {
        let request = &mut self.requests[position];
        let can_go_idle = request.is_responding && request.guards == 0;
        request.idle_at = can_go_idle.then(|| self.now.plus(self.limits.idle_timeout));
    }
}

//! Which settings apply to a ticket: the policy, its tiers, and the operator's overrides.
//!
//! A tenant's settings are resolved once into a [`TenantConfig`], which is kept on the tenant.

mod cap_shares;
mod overrides;
mod weight_factors;

use std::sync::Arc;
use std::time::Duration;

pub(crate) use self::cap_shares::CapShares;
use self::overrides::Overrides;
pub(crate) use self::overrides::Throttle;
pub(crate) use self::weight_factors::WeightFactors;
use self::weight_factors::scale;
use super::clock::Time;
use super::event::{Events, Labels, Notice};
use crate::name::{Name, NameMap};
use crate::policy::{Charge, Limits, Rules, TenantRules, WeightTable};
use crate::rate::{Measure, Rate, RateSet};
use crate::ticket::{Class, Ticket};
use crate::weight::Weight;

/// The most names that are warned about under one policy.
const MAX_WARNINGS: usize = 64;

/// The settings of one tenant, under one policy and its latest ticket.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct TenantConfig {
    version: Version,
    /// These three are positions in the policy of that version.
    listed: Option<u32>,
    tier: Option<u32>,
    group: Option<u32>,
    tenant_label: u16,
    tier_label: u16,
    declared_weight: Option<Weight>,
    ticket_weight: Weight,
    pub(super) max_in_flight: u32,
    pub(super) max_queued: u32,
    pub(super) max_class: Class,
    pub(super) blocked: bool,
    pub(super) has_rates: bool,
    pub(super) rejects_over_rate: bool,
}

impl TenantConfig {
    /// The weight outside any profile. It also decides places in the queue, which profiles share.
    pub(super) fn weight(&self) -> Weight {
        self.declared_weight.unwrap_or(self.ticket_weight)
    }

    /// These settings, but with the ticket weight of `earlier`.
    pub(super) fn with_weight_of(self, earlier: &Self) -> Self {
        Self { ticket_weight: earlier.ticket_weight, ..self }
    }
}

/// How often the policy has been replaced, and how often an override has been set.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
struct Version {
    policy: u32,
    overrides: u32,
}

/// The group that a request competes in.
#[derive(Clone)]
pub(super) struct GroupChoice {
    pub(super) name: Name,
    /// Whether the group is only the ticket's word. One tenant may be in only so many of those.
    pub(super) is_undeclared: bool,
}

/// Invariant: the positions in a `TenantConfig` are used only while its policy version is this one's.
pub(super) struct Config {
    rules: Arc<Rules>,
    limits: Limits,
    charge: Charge,
    version: Version,
    /// For each tier of the previous policy, its position in this one.
    moved_tiers: Vec<Option<u32>>,
    overrides: Overrides,
    factors: WeightFactors,
    cap_shares: CapShares,
    has_warned_of_tier: bool,
    warned_of_case: NameMap<()>,
}

impl Config {
    pub(super) fn new(rules: Arc<Rules>, limits: Limits) -> Self {
        Self {
            charge: rules.charge,
            rules,
            limits,
            version: Version::default(),
            moved_tiers: Vec::new(),
            overrides: Overrides::new(),
            factors: WeightFactors::default(),
            cap_shares: CapShares::default(),
            has_warned_of_tier: false,
            warned_of_case: NameMap::default(),
        }
    }

    pub(super) fn limits(&self) -> &Limits {
        &self.limits
    }

    pub(super) fn rules(&self) -> &Arc<Rules> {
        &self.rules
    }

    pub(super) fn charge(&self) -> Charge {
        self.charge
    }

    /// Whether the policy or an override gives some tenant a rate.
    pub(super) fn has_rates(&self) -> bool {
        let named = self.rules.tenants.iter().chain(self.rules.tiers.iter()).map(|(_, it)| it);
        let mut all = [&self.rules.default_tenant].into_iter().chain(named);
        all.any(|rules| !rules.rates.is_empty()) || self.overrides.has_rates()
    }

    /// Returns the old policy, so that it can be dropped outside the lock.
    pub(super) fn replace(&mut self, rules: Arc<Rules>, limits: Limits) -> Arc<Rules> {
        self.limits = limits;
        self.version.policy = self.version.policy.wrapping_add(1);
        self.moved_tiers =
            self.rules.tiers.names().map(|name| rules.tiers.position(name)).collect();
        self.has_warned_of_tier = false;
        self.warned_of_case.clear();
        std::mem::replace(&mut self.rules, rules)
    }

    pub(super) fn set_override(&mut self, tenant: &Name, throttle: Option<Throttle>) {
        self.overrides.set(tenant, throttle);
        if throttle.is_some() {
            // Every tenant is then resolved again at its next request, which finds a mismatch of case.
            self.version.overrides = self.version.overrides.wrapping_add(1);
        }
    }

    pub(super) fn next_override_expiry(&self) -> Time {
        self.overrides.next_expiry()
    }

    pub(super) fn expired_override(&self, now: Time) -> Option<Name> {
        self.overrides.expired(now).cloned()
    }

    /// Returns the old factors.
    pub(super) fn set_weight_factors(&mut self, factors: WeightFactors) -> WeightFactors {
        std::mem::replace(&mut self.factors, factors)
    }

    /// Returns the old shares. A tenant that is in neither follows at its next request.
    pub(super) fn set_cap_shares(&mut self, shares: CapShares) -> CapShares {
        if shares.peers != self.cap_shares.peers {
            self.version.overrides = self.version.overrides.wrapping_add(1);
        }
        std::mem::replace(&mut self.cap_shares, shares)
    }

    /// The tenant's cap, of which `max_in_flight` may be only a share.
    pub(super) fn whole_cap(&self, name: &Name, tenant: &TenantConfig) -> u32 {
        if tenant.max_in_flight == u32::MAX || !self.is_current(tenant) {
            return tenant.max_in_flight;
        }
        Layers::of(&self.rules, tenant.listed, tenant.tier).cap(self.overrides.max_in_flight(name))
    }

    /// Whether `known` is what `resolve` would give for this ticket. A ticket with an unknown tier
    /// never matches, because it has to be counted.
    pub(super) fn matches(&self, known: &TenantConfig, ticket: &Ticket) -> bool {
        known.version == self.version
            && known.ticket_weight == ticket.weight.unwrap_or(Weight::ONE)
            && ticket.tier.as_ref() == known.tier.map(|tier| self.rules.tiers.name_at(tier))
    }

    /// The settings of the ticket's tenant, and whether the ticket names an unknown tier.
    pub(super) fn resolve(
        &mut self,
        ticket: &Ticket,
        known: Option<&TenantConfig>,
        out: &mut Events,
    ) -> Resolved {
        let tier = ticket.tier.as_ref().and_then(|name| self.rules.tiers.position(name));
        let unknown_tier = ticket.tier.as_ref().filter(|_| tier.is_none());
        if let Some(name) = unknown_tier.filter(|_| !self.has_warned_of_tier) {
            self.has_warned_of_tier = true;
            out.notify(Notice::UnknownTier(name.clone()));
        }
        let ticket_weight = ticket.weight.unwrap_or(Weight::ONE);
        let config = match known.filter(|known| known.version == self.version && known.tier == tier)
        {
            Some(known) => TenantConfig { ticket_weight, ..*known },
            None => self.look_up(&ticket.tenant, tier, ticket_weight, out),
        };
        Resolved { config, has_unknown_tier: unknown_tier.is_some() }
    }

    /// Resolves a known tenant again, after a change of policy or of its override.
    pub(super) fn refresh(
        &mut self,
        tenant: &Name,
        known: &TenantConfig,
        out: &mut Events,
    ) -> TenantConfig {
        let moved = |old: u32| *self.moved_tiers.get(old as usize)?;
        let tier = if self.is_current(known) { known.tier } else { known.tier.and_then(moved) };
        self.look_up(tenant, tier, known.ticket_weight, out)
    }

    fn look_up(
        &mut self,
        tenant: &Name,
        tier: Option<u32>,
        ticket_weight: Weight,
        out: &mut Events,
    ) -> TenantConfig {
        let (rules, throttle) = (&*self.rules, self.overrides.max_in_flight(tenant));
        let listed = rules.tenants.position(tenant);
        let layers = Layers::of(rules, listed, tier);
        let max_queued = layers.first(|layer| layer.max_queued);
        let is_named = listed.is_some() || tier.is_some();
        let config = TenantConfig {
            version: self.version,
            listed,
            tier,
            group: layers.first(|layer| rules.groups.position(layer.group.as_ref()?)),
            tenant_label: Labels::position(listed),
            tier_label: Labels::position(tier),
            declared_weight: layers.first(|layer| layer.weight).or(is_named.then_some(Weight::ONE)),
            ticket_weight,
            max_in_flight: self.cap_shares.share(tenant, layers.cap(throttle)),
            max_queued: narrow(max_queued.unwrap_or(self.limits.max_queued_requests_per_tenant)),
            max_class: layers.first(|layer| layer.max_class).unwrap_or(Class::System),
            blocked: throttle == Some(0) || layers.first(|layer| layer.blocked) == Some(true),
            has_rates: layers.rates().chain(self.overrides.rates(tenant)).next().is_some(),
            rejects_over_rate: layers.first(|layer| layer.reject_over_rate) == Some(true),
        };
        self.check_case(tenant, out);
        config
    }

    /// The rates of a tenant whose settings are current.
    pub(super) fn rates(
        &self,
        name: &Name,
        tenant: &TenantConfig,
    ) -> impl Iterator<Item = (Measure, Rate)> + use<'_> {
        Layers::of(&self.rules, tenant.listed, tenant.tier)
            .rates()
            .chain(self.overrides.rates(name))
    }

    /// Warns if the policy or an override names this tenant in another case, and not in its own.
    pub(super) fn check_case(&mut self, seen: &Name, out: &mut Events) {
        let (rules, overrides) = (&*self.rules, &self.overrides);
        if rules.tenants.is_empty() && overrides.is_empty() {
            return;
        }
        let lowercase = seen.to_lowercase();
        let in_policy = (rules.tenants_by_lowercase.get(&lowercase))
            .filter(|_| rules.tenants.get(seen).is_none());
        let in_override = (overrides.find_lowercase(&lowercase))
            .filter(|_| overrides.max_in_flight(seen).is_none());
        for named in in_policy.into_iter().chain(in_override) {
            let warned = &mut self.warned_of_case;
            if warned.len() < MAX_WARNINGS && warned.insert(named.clone(), ()).is_none() {
                out.notify(Notice::CaseMismatch { named: named.clone(), seen: seen.clone() });
            }
        }
    }

    /// Whether the tenant was resolved under the policy in force. While a new policy is being
    /// applied step by step, some were not.
    pub(super) fn is_current(&self, tenant: &TenantConfig) -> bool {
        tenant.version.policy == self.version.policy
    }

    pub(super) fn labels(&self, tenant: &TenantConfig, class: Class, profile: u16) -> Labels {
        if !self.is_current(tenant) {
            return Labels::unnamed(class);
        }
        Labels { class, tenant: tenant.tenant_label, tier: tenant.tier_label, profile }
    }

    /// The position of the ticket's profile, if the policy declares it.
    pub(super) fn profile(&self, ticket: &Ticket) -> Option<u32> {
        self.rules.profiles.position(ticket.profile.as_ref()?)
    }

    pub(super) fn timeout(&self, ticket: &Ticket, class: Class) -> Duration {
        let longest = self.limits.queue_timeout[class];
        ticket.timeout.map_or(longest, |own| own.min(longest))
    }

    pub(super) fn group(&self, ticket: &Ticket, tenant: &TenantConfig) -> Option<GroupChoice> {
        if ticket.group.is_none() && tenant.group.is_none() && self.rules.other_weight.is_none() {
            return None;
        }
        let declared = |name: &Name| Some(GroupChoice { name: name.clone(), is_undeclared: false });
        if let Some(position) = tenant.group {
            return declared(self.rules.groups.name_at(position));
        }
        let (claimed, profile) = (ticket.group.as_ref(), self.profile(ticket));
        if let Some(name) = claimed.filter(|name| self.declared_weight(name, profile).is_some()) {
            return declared(name);
        }
        if self.rules.other_weight.is_some() {
            let is_named = tenant.listed.is_some()
                || (tenant.tier.is_some() && self.rules.other_excludes_tiers)
                || self.weight_in_profile(&ticket.tenant, profile).is_some();
            return if is_named { None } else { declared(&Name::OTHER) };
        }
        claimed.map(|name| GroupChoice { name: name.clone(), is_undeclared: true })
    }

    fn weight_table(&self, profile: Option<u32>) -> Option<&WeightTable> {
        Some(self.rules.profiles.at(profile?))
    }

    fn weight_in_profile(&self, tenant: &Name, profile: Option<u32>) -> Option<Weight> {
        self.weight_table(profile)?.tenants.get(tenant).copied()
    }

    fn declared_weight(&self, group: &Name, profile: Option<u32>) -> Option<Weight> {
        let in_profile = self.weight_table(profile).and_then(|table| table.groups.get(group));
        in_profile.or_else(|| self.rules.groups.get(group)).copied()
    }

    /// The weight by which a tenant is served in a profile.
    pub(super) fn tenant_service_weight(
        &self,
        name: &Name,
        tenant: &TenantConfig,
        profile: Option<u32>,
    ) -> Weight {
        let whole = self.weight_in_profile(name, profile).unwrap_or(tenant.weight());
        scale(whole, &self.factors.tenants, name)
    }

    /// The weight by which a group is served in a profile.
    pub(super) fn group_service_weight(&self, name: &Name, profile: Option<u32>) -> Weight {
        scale(self.group_weight(name, profile), &self.factors.groups, name)
    }

    pub(super) fn group_weight(&self, name: &Name, profile: Option<u32>) -> Weight {
        let other = self.rules.other_weight.filter(|_| *name == Name::OTHER);
        other.or_else(|| self.declared_weight(name, profile)).unwrap_or(Weight::ONE)
    }
}

fn narrow(cap: usize) -> u32 {
    cap.try_into().unwrap_or(u32::MAX)
}

pub(super) struct Resolved {
    pub(super) config: TenantConfig,
    pub(super) has_unknown_tier: bool,
}

/// A tenant's own rules, its tier's and the default tenant's. The first that sets a value decides.
struct Layers<'a>([Option<&'a TenantRules>; 3]);

impl<'a> Layers<'a> {
    fn of(rules: &'a Rules, listed: Option<u32>, tier: Option<u32>) -> Self {
        let (own, tier) =
            (listed.map(|at| rules.tenants.at(at)), tier.map(|at| rules.tiers.at(at)));
        Self([own, tier, Some(&rules.default_tenant)])
    }

    fn cap(&self, throttle: Option<u32>) -> u32 {
        // A block stops new arrivals only, so it is no cap.
        let throttle = throttle.filter(|&cap| cap > 0).unwrap_or(u32::MAX);
        self.first(|layer| layer.max_in_flight).map_or(u32::MAX, narrow).min(throttle)
    }

    fn rates(&self) -> impl Iterator<Item = (Measure, Rate)> + use<'a> {
        RateSet::first_of(self.0.into_iter().flatten().map(|layer| &layer.rates))
    }

    fn first<T>(&self, get: impl Fn(&TenantRules) -> Option<T>) -> Option<T> {
        self.0.into_iter().flatten().find_map(get)
    }
}

#[cfg(test)]
impl Config {
    pub(super) fn of(policy: crate::PolicyBuilder) -> Self {
        let rules = policy.build().unwrap().rules;
        Self::new(rules.clone(), rules.default_limits().clone())
    }

    pub(super) fn settings(&mut self, ticket: &Ticket) -> TenantConfig {
        self.resolve(ticket, None, &mut Events::default()).config
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Policy, TenantPolicy};

    #[test]
    fn resolved_settings_match_until_the_ticket_or_the_policy_changes() {
        let policy = Policy::builder().capacity(8).tenant("acme", TenantPolicy::new().weight(3.0));
        let pro = |policy: crate::PolicyBuilder, cap| {
            policy.tier("pro", TenantPolicy::new().weight(2.0).max_in_flight(cap))
        };
        let (mut config, ticket) = (Config::of(pro(policy.clone(), 4)), Ticket::new("acme"));
        let known = config.settings(&ticket.clone().tier("pro"));
        assert_eq!((known.weight().get(), known.max_in_flight), (3.0, 4));
        assert!(config.matches(&known, &ticket.clone().tier("pro")));
        assert!(!config.matches(&known, &ticket));

        let Config { rules, limits, .. } =
            Config::of(pro(policy.tier("free", TenantPolicy::new()), 5));
        config.replace(rules, limits);
        assert!(!config.matches(&known, &ticket.clone().tier("pro")));
        let refreshed = config.refresh(&ticket.tenant, &known, &mut Events::default());
        assert_eq!(refreshed.max_in_flight, 5);
    }
}

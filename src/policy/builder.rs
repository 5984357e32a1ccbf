//! Collects a policy's fields, and validates them as a whole.

use std::sync::Arc;

use super::partition::Settings;
use super::setters::settings_methods;
use super::{
    Charge, Declared, Limits, PartitionPolicy, Policy, PolicyError, ProfilePolicy, Rules,
    TenantPolicy, valid_weight,
};
use crate::name::Name;

/// Builds a [`Policy`]. Declaring a name again replaces the earlier declaration.
#[derive(Clone, Debug, Default)]
#[must_use = "call `build` to get the policy"]
pub struct PolicyBuilder {
    pub(super) name: Option<Name>,
    pub(super) charge: Charge,
    pub(super) settings: Settings,
    pub(super) partitions: Declared<PartitionPolicy>,
    pub(super) default_partition: Option<Name>,
    pub(super) refuse_unknown_partitions: bool,
    pub(super) tenants: Declared<TenantPolicy>,
    pub(super) tiers: Declared<TenantPolicy>,
    pub(super) default_tenant: TenantPolicy,
    pub(super) groups: Declared<f64>,
    pub(super) profiles: Declared<ProfilePolicy>,
    pub(super) other_weight: Option<f64>,
    pub(super) other_excludes_tiers: bool,
}

impl PolicyBuilder {
    /// Sets how many requests may run at once, in a policy without partitions. Zero pauses dispatch.
    pub fn capacity(mut self, slots: usize) -> Self {
        self.settings.capacity = Some(slots);
        self
    }

    settings_methods!();

    /// Sets what tenants share. Default: [`Charge::SlotTime`].
    pub fn charge(mut self, charge: Charge) -> Self {
        self.charge = charge;
        self
    }

    /// Gives a tenant its own settings. The first 32 also get their own metric label.
    pub fn tenant(mut self, name: impl AsRef<str>, policy: TenantPolicy) -> Self {
        self.tenants.insert(Name::new(name.as_ref()), policy);
        self
    }

    /// Declares a tier, such as "free" or "pro". Each tenant whose [ticket names it](crate::Ticket::tier)
    /// gets these settings for itself, so tenants need no listing.
    pub fn tier(mut self, name: impl AsRef<str>, policy: TenantPolicy) -> Self {
        self.tiers.insert(Name::new(name.as_ref()), policy);
        self
    }

    /// Sets the settings of every tenant, where neither its own nor its tier's do.
    pub fn default_tenant(mut self, policy: TenantPolicy) -> Self {
        self.default_tenant = policy;
        self
    }

    /// Declares a group and its weight. Its tenants divide one share between them.
    /// A group that only tickets name has weight 1.
    pub fn group(mut self, name: impl AsRef<str>, weight: f64) -> Self {
        self.groups.insert(Name::new(name.as_ref()), weight);
        self
    }

    /// Puts every tenant that the policy names neither itself nor by its group into one group of
    /// this weight, so that making up new ids gains nothing. If your customers are known only by their
    /// tier, also set [`other_excludes_tiers`](Self::other_excludes_tiers), or they join that group too.
    pub fn other_weight(mut self, weight: f64) -> Self {
        self.other_weight = Some(weight);
        self
    }

    /// Sets whether a ticket with a declared [tier](Self::tier) counts as named, and so stays out of the
    /// group of [`other_weight`](Self::other_weight). Leave out the tier of callers who can make up ids.
    /// Default: `false`.
    pub fn other_excludes_tiers(mut self, excludes: bool) -> Self {
        self.other_excludes_tiers = excludes;
        self
    }

    /// Declares a profile. Tickets that name an undeclared one share the default profile.
    pub fn profile(mut self, name: impl AsRef<str>, policy: ProfilePolicy) -> Self {
        self.profiles.insert(Name::new(name.as_ref()), policy);
        self
    }

    /// Declares a partition.
    pub fn partition(mut self, name: impl AsRef<str>, policy: PartitionPolicy) -> Self {
        self.partitions.insert(Name::new(name.as_ref()), policy);
        self
    }

    /// Sets the partition for tickets that name none, or an unknown one. Default: the first declared.
    pub fn default_partition(mut self, name: impl AsRef<str>) -> Self {
        self.default_partition = Some(Name::new(name.as_ref()));
        self
    }

    /// Sets whether a ticket that names an undeclared partition is rejected with
    /// [`UnknownPartition`](crate::Reason::UnknownPartition). Default: `false`.
    pub fn refuse_unknown_partitions(mut self, refuse: bool) -> Self {
        self.refuse_unknown_partitions = refuse;
        self
    }

    /// Sets the `admission` label on every metric, which tells apart the admissions of one
    /// process. Default: `default`.
    pub fn name(mut self, name: impl AsRef<str>) -> Self {
        self.name = Some(Name::new(name.as_ref()));
        self
    }

    /// Validates the policy.
    ///
    /// # Errors
    ///
    /// If any field is invalid. The error names the first.
    pub fn build(self) -> Result<Policy, PolicyError> {
        let partitions = self.limits()?;
        let groups = self.groups.validate("group", |path, weight| valid_weight(path, *weight))?;
        let default_partition = self.default_partition.as_ref().map_or(Ok(0), |name| {
            let unknown = || {
                PolicyError::new("default_partition", format!("{name:?}"), "a declared partition")
            };
            self.partitions.position(name).ok_or_else(unknown)
        })?;
        if self.name.as_ref().is_some_and(|name| name.as_str().is_empty()) {
            return Err(PolicyError::new("name", "\"\"", "at least one character"));
        }
        let tenants =
            self.tenants.validate("tenant", |path, tenant| tenant.validate(path, &groups))?;
        let tiers = self.tiers.validate("tier", |path, tier| tier.validate(path, &groups))?;
        let default_tenant = self.default_tenant.validate("default_tenant", &groups)?;
        let mut tenants_by_lowercase = Declared::default();
        tenants
            .names()
            .for_each(|name| tenants_by_lowercase.insert(name.to_lowercase(), name.clone()));
        let rules = Rules {
            name: self.name.unwrap_or_else(|| Name::new("default")),
            charge: self.charge,
            partitions,
            declares_partitions: !self.partitions.is_empty(),
            default_partition,
            refuse_unknown_partitions: self.refuse_unknown_partitions,
            tenants,
            tiers,
            default_tenant,
            tenants_by_lowercase,
            groups,
            profiles: self.profiles.validate("profile", |path, profile| profile.validate(path))?,
            other_weight: self
                .other_weight
                .map(|weight| valid_weight("other_weight", weight))
                .transpose()?,
            other_excludes_tiers: self.other_excludes_tiers,
        };
        Ok(Policy { rules: Arc::new(rules) })
    }

    fn limits(&self) -> Result<Declared<Limits>, PolicyError> {
        self.settings.validate("")?;
        let mut limits = self.partitions.validate("partition", |path, partition| {
            partition.settings.validate(&format!("{path}."))?;
            partition.settings.inherit(&self.settings, &format!("{path}."))
        })?;
        if limits.is_empty() {
            limits.insert(Name::new("default"), self.settings.inherit(&self.settings, "")?);
        }
        Ok(limits)
    }
}

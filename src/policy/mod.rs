//! The operator's rules: builders that take anything, and the validated data that they build.

mod builder;
mod declared;
mod error;
#[cfg(feature = "config")]
mod file;
mod overrides;
mod partition;
mod profile;
mod setters;
mod tenant;

use std::fmt;
use std::sync::Arc;

pub use builder::PolicyBuilder;
pub(crate) use declared::Declared;
pub use error::PolicyError;
pub use overrides::Override;
pub(crate) use partition::Limits;
pub use partition::{Fallback, PartitionPolicy};
pub use profile::ProfilePolicy;
pub(crate) use profile::WeightTable;
pub use tenant::TenantPolicy;
pub(crate) use tenant::TenantRules;

use crate::name::Name;
use crate::rate::RateSet;
use crate::weight::Weight;

/// What tenants share fairly.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Charge {
    /// The time for which a request holds its slot, times its ticket's cost. It accrues while the
    /// request runs, so slow requests cannot crowd out fast ones.
    #[default]
    SlotTime,
    /// The ticket's cost, such as tokens: charged provisionally at dispatch, and replaced when
    /// the permit is [settled](crate::Permit::settle).
    Cost,
}

/// A validated set of rules for an [`Admission`](crate::Admission). Clones share their data.
///
/// ```
/// use tower_fair_admission::{Policy, TenantPolicy};
///
/// let policy = Policy::builder()
///     .capacity(64)
///     .tenant("acme", TenantPolicy::new().weight(3.0))
///     .build()?;
/// # Ok::<(), tower_fair_admission::PolicyError>(())
/// ```
#[derive(Clone, PartialEq)]
pub struct Policy {
    pub(crate) rules: Arc<Rules>,
}

impl Policy {
    /// Starts a policy. It needs a [capacity](PolicyBuilder::capacity) or a
    /// [partition](PolicyBuilder::partition); all else has a default.
    pub fn builder() -> PolicyBuilder {
        PolicyBuilder::default()
    }

    /// Starts a policy that needs no numbers. It is [`builder`](Self::builder) with other defaults:
    /// [`adaptive`](PolicyBuilder::adaptive), [`deadline_aware`](PolicyBuilder::deadline_aware),
    /// [`yield_before_call`](PolicyBuilder::yield_before_call) and
    /// [`share_profiles`](PolicyBuilder::share_profiles) are on, and one tenant may use the whole queue
    /// budget, since displacement protects the others. A capacity is an optional upper bound.
    ///
    /// ```
    /// use tower_fair_admission::{Policy, TenantPolicy};
    ///
    /// let policy = Policy::auto().tier("pro", TenantPolicy::new().weight(10.0)).build()?;
    /// # Ok::<(), tower_fair_admission::PolicyError>(())
    /// ```
    pub fn auto() -> PolicyBuilder {
        PolicyBuilder { settings: PartitionPolicy::auto().settings, ..PolicyBuilder::default() }
    }

    /// The preset of a [`FairPool`](crate::FairPool) of `size` connections, with the name `pool`.
    ///
    /// One request may ask for hundreds of connections at once. A sixteenth of the pool, rounded up, is
    /// [headroom](PolicyBuilder::headroom) for tenants that hold none. From a size of 8, one more is reserved for
    /// [`System`](crate::Class::System), which a request that holds a connection may use for its second.
    pub fn pool(size: usize) -> PolicyBuilder {
        Self::builder()
            .name("pool")
            .capacity(size.max(1))
            .queue_budget(16_384)
            .max_queued_requests_per_tenant(usize::MAX)
            .headroom(if size > 1 { size.div_ceil(16) } else { 0 })
            .reserved_slots(crate::Class::System, usize::from(size >= 8))
    }

    /// The [fallback](PartitionPolicy::fallback) of a partition, or `None` if the policy does not declare
    /// it. With this, a new policy can be checked before it is put in force.
    pub fn fallback(&self, partition: impl AsRef<str>) -> Option<Fallback> {
        self.rules.partitions.get(&Name::new(partition.as_ref())).map(|limits| limits.fallback)
    }
}

impl fmt::Debug for Policy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.rules.fmt(f)
    }
}

/// A policy with every default filled in.
#[derive(Debug, PartialEq)]
pub(crate) struct Rules {
    pub(crate) name: Name,
    pub(crate) charge: Charge,
    /// Never empty: a policy that declares none has one implicit pool.
    pub(crate) partitions: Declared<Limits>,
    pub(crate) declares_partitions: bool,
    pub(crate) default_partition: u32,
    pub(crate) refuse_unknown_partitions: bool,
    pub(crate) tenants: Declared<TenantRules>,
    pub(crate) tiers: Declared<TenantRules>,
    pub(crate) default_tenant: TenantRules,
    /// The declared tenants by their names in lower case, to find a mismatch of case.
    pub(crate) tenants_by_lowercase: Declared<Name>,
    pub(crate) groups: Declared<Weight>,
    pub(crate) profiles: Declared<WeightTable>,
    pub(crate) other_weight: Option<Weight>,
    pub(crate) other_excludes_tiers: bool,
}

impl Rules {
    pub(crate) fn default_limits(&self) -> &Limits {
        self.partitions.at(self.default_partition)
    }

    pub(crate) fn observing_partitions(&self) -> impl Iterator<Item = &Name> {
        self.partitions.iter().filter(|(_, limits)| limits.observe).map(|(name, _)| name)
    }
}

fn valid_weight(field: impl fmt::Display, value: f64) -> Result<Weight, PolicyError> {
    Weight::checked(value).ok_or_else(|| PolicyError::new(field, value, Weight::ALLOWED))
}

/// `prefix` starts the path of each field.
fn validate_rates(prefix: &str, rates: &RateSet) -> Result<(), PolicyError> {
    for (field, rates) in [("request_rate", &rates.requests), ("cost_rate", &rates.cost)] {
        if let Some(rate) = rates.iter().find(|rate| !rate.is_valid()) {
            return Err(PolicyError::new(format!("{prefix}{field}"), rate, crate::Rate::ALLOWED));
        }
    }
    Ok(())
}

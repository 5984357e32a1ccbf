//! The settings of one tenant.

use super::{Declared, PolicyError, valid_weight, validate_rates};
use crate::name::Name;
use crate::rate::{Rate, RateSet};
use crate::ticket::Class;
use crate::weight::Weight;

/// The settings of a named tenant, of each tenant in a [tier](super::PolicyBuilder::tier), or of
/// [everyone](super::PolicyBuilder::default_tenant). For each setting, the first of those three that
/// sets it decides. Caps and rates count in each partition separately, and in a fleet for all its replicas together.
///
/// ```
/// use tower_fair_admission::{Class, Policy, TenantPolicy};
///
/// let policy = Policy::builder()
///     .capacity(64)
///     .tier("free", TenantPolicy::new().max_in_flight(2).max_class(Class::Default))
///     .group("research", 2.0)
///     .tenant("vision", TenantPolicy::new().group("research").weight(3.0))
///     .build()?;
/// # Ok::<(), tower_fair_admission::PolicyError>(())
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct TenantPolicy {
    pub(super) weight: Option<f64>,
    /// Its weight is filled in by validation.
    pub(super) rules: TenantRules,
}

/// A validated [`TenantPolicy`].
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct TenantRules {
    pub(crate) weight: Option<Weight>,
    pub(crate) group: Option<Name>,
    pub(crate) max_in_flight: Option<usize>,
    pub(crate) max_queued: Option<usize>,
    pub(crate) max_class: Option<Class>,
    pub(crate) blocked: Option<bool>,
    pub(crate) rates: RateSet,
    pub(crate) reject_over_rate: Option<bool>,
}

impl TenantPolicy {
    /// A policy that sets nothing.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets the tenant's share relative to its rivals', from `1e-6` to `1e6`. Default: 1.
    pub fn weight(mut self, weight: f64) -> Self {
        self.weight = Some(weight);
        self
    }

    /// Puts the tenant in a [declared group](super::PolicyBuilder::group), whatever its tickets say.
    pub fn group(mut self, name: impl AsRef<str>) -> Self {
        self.rules.group = Some(Name::new(name.as_ref()));
        self
    }

    /// Caps the slots that the tenant holds, even while others are free. It must be above zero.
    pub fn max_in_flight(mut self, slots: usize) -> Self {
        self.rules.max_in_flight = Some(slots);
        self
    }

    /// Gives the tenant its own
    /// [`max_queued_requests_per_tenant`](super::PolicyBuilder::max_queued_requests_per_tenant).
    pub fn max_queued(mut self, requests: usize) -> Self {
        self.rules.max_queued = Some(requests);
        self
    }

    /// Lowers the class of the tenant's tickets to this. It never raises one.
    pub fn max_class(mut self, class: Class) -> Self {
        self.rules.max_class = Some(class);
        self
    }

    /// Sets whether the tenant's requests are rejected with [`Blocked`](crate::Reason::Blocked).
    pub fn blocked(mut self, blocked: bool) -> Self {
        self.rules.blocked = Some(blocked);
        self
    }

    /// Limits how many requests the tenant starts. Each call adds a rate, and all of them apply.
    ///
    /// A tenant over its rate waits in its own queue, and delays nobody. A request that could not start
    /// before its timeout is rejected at once, with [`RateLimited`](crate::Reason::RateLimited).
    pub fn request_rate(mut self, rate: Rate) -> Self {
        self.rules.rates.requests.push(rate);
        self
    }

    /// As [`request_rate`](Self::request_rate), for the [cost](crate::Ticket::cost) of its requests.
    ///
    /// The ticket's cost is taken at dispatch, and corrected by metering and settlement, which may leave a
    /// debt. A request that is larger than the burst runs when the bucket is full.
    pub fn cost_rate(mut self, rate: Rate) -> Self {
        self.rules.rates.cost.push(rate);
        self
    }

    /// Sets whether a request over the tenant's rates is rejected at once, instead of waiting. Default: `false`.
    pub fn reject_over_rate(mut self, reject: bool) -> Self {
        self.rules.reject_over_rate = Some(reject);
        self
    }

    pub(super) fn validate(
        &self,
        path: &str,
        groups: &Declared<Weight>,
    ) -> Result<TenantRules, PolicyError> {
        let rules = &self.rules;
        validate_rates(&format!("{path}."), &rules.rates)?;
        if let Some(group) = rules.group.as_ref().filter(|group| groups.get(group).is_none()) {
            return Err(PolicyError::new(
                format!("{path}.group"),
                format!("{group:?}"),
                "a declared group",
            ));
        }
        for (field, cap) in
            [("max_in_flight", rules.max_in_flight), ("max_queued", rules.max_queued)]
        {
            if cap == Some(0) {
                return Err(PolicyError::new(
                    format!("{path}.{field}"),
                    0,
                    "above zero (to shut a tenant out, set `blocked`)",
                ));
            }
        }
        let weight = self.weight.map(|weight| valid_weight(format_args!("{path}.weight"), weight));
        Ok(TenantRules { weight: weight.transpose()?, ..rules.clone() })
    }
}

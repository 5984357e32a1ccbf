//! The settings that each partition may have for itself.

use std::time::Duration;

use super::setters::settings_methods;
use super::{PolicyError, validate_rates};
use crate::rate::{Rate, RateSet};
use crate::ticket::{Class, PerClass};

/// The ceiling of a partition while the feed has none for it: the entry has expired or is
/// missing, or the sender is gone. The static capacity remains the upper bound.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Fallback {
    /// The static capacity.
    #[default]
    Capacity,
    /// The last ceiling that was published, or the static capacity if none ever was.
    KeepLast,
    /// This ceiling.
    Ceiling(usize),
}

/// A pool of slots that cannot be lent to other pools, such as one model's servers.
///
/// It inherits what it does not set from the [`PolicyBuilder`](super::PolicyBuilder).
///
/// ```
/// use tower_fair_admission::{PartitionPolicy, Policy};
///
/// let policy = Policy::builder()
///     .partition("small", PartitionPolicy::new(256))
///     .partition("large", PartitionPolicy::new(16).queue_budget(64))
///     .build()?;
/// # Ok::<(), tower_fair_admission::PolicyError>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct PartitionPolicy {
    pub(super) settings: Settings,
}

impl PartitionPolicy {
    /// A partition that runs at most `capacity` requests at once.
    pub fn new(capacity: usize) -> Self {
        Self { settings: Settings { capacity: Some(capacity), ..Settings::default() } }
    }

    /// A partition with the defaults of [`Policy::auto`](super::Policy::auto), which finds its own ceiling.
    pub fn auto() -> Self {
        Self { settings: Settings { is_auto: true, ..Settings::default() } }
    }

    settings_methods!();
}

/// A partition's settings as given; `None` inherits.
#[derive(Clone, Debug, Default)]
pub(super) struct Settings {
    pub(super) capacity: Option<usize>,
    pub(super) queue_budget: Option<usize>,
    pub(super) max_queued_requests_per_tenant: Option<usize>,
    pub(super) queue_timeout: Option<Duration>,
    pub(super) class_queue_timeout: PerClass<Option<Duration>>,
    pub(super) starvation_threshold: Option<Duration>,
    pub(super) class_starvation_threshold: PerClass<Option<Duration>>,
    pub(super) promotion_share: Option<f64>,
    pub(super) displacement: Option<bool>,
    pub(super) max_tracked_tenants: Option<usize>,
    pub(super) fallback: Option<Fallback>,
    pub(super) reserved_slots: PerClass<Option<usize>>,
    pub(super) reserved_share: PerClass<Option<f64>>,
    pub(super) headroom: Option<usize>,
    pub(super) preemption: Option<Option<Class>>,
    pub(super) idle_timeout: Option<Duration>,
    pub(super) observe: Option<bool>,
    pub(super) adaptive: Option<bool>,
    pub(super) deadline_aware: Option<bool>,
    pub(super) yield_before_call: Option<bool>,
    pub(super) share_profiles: Option<bool>,
    pub(super) request_rate: Vec<Rate>,
    pub(super) cost_rate: Vec<Rate>,
    /// Whether the defaults are those of `Policy::auto`.
    pub(super) is_auto: bool,
}

/// A partition's settings with every default filled in.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Limits {
    pub(crate) capacity: usize,
    pub(crate) queue_budget: usize,
    pub(crate) max_queued_requests_per_tenant: usize,
    pub(crate) queue_timeout: PerClass<Duration>,
    pub(crate) starvation_threshold: PerClass<Duration>,
    pub(crate) promotion_share: f64,
    pub(crate) displacement: bool,
    pub(crate) max_tracked_tenants: usize,
    pub(crate) fallback: Fallback,
    pub(crate) reserved_slots: PerClass<usize>,
    pub(crate) reserved_share: PerClass<f64>,
    pub(crate) headroom: usize,
    /// The lowest class that may preempt.
    pub(crate) preemption: Option<Class>,
    pub(crate) idle_timeout: Duration,
    pub(crate) observe: bool,
    pub(crate) adaptive: bool,
    pub(crate) deadline_aware: bool,
    pub(crate) yield_before_call: bool,
    pub(crate) share_profiles: bool,
    pub(crate) rates: RateSet,
}

impl Limits {
    pub(crate) fn may_preempt(&self, class: Class) -> bool {
        self.preemption.is_some_and(|least| class >= least)
    }

    /// Whether anything is learned for each route.
    pub(crate) fn has_routes(&self) -> bool {
        self.adaptive || self.deadline_aware
    }

    pub(crate) fn has_idle_timeout(&self) -> bool {
        self.idle_timeout != Duration::MAX
    }
}

impl Settings {
    /// Checks what is set here. `prefix` starts the path of each field.
    pub(super) fn validate(&self, prefix: &str) -> Result<(), PolicyError> {
        if self.max_queued_requests_per_tenant == Some(0) {
            let field = format!("{prefix}max_queued_requests_per_tenant");
            return Err(PolicyError::new(
                field,
                0,
                "above zero (to shed instead of queueing, set `queue_budget` to 0)",
            ));
        }
        if let Some(share) = self.promotion_share.filter(|share| !(0.0..=0.5).contains(share)) {
            return Err(PolicyError::new(
                format!("{prefix}promotion_share"),
                share,
                "a number from 0 to 0.5",
            ));
        }
        if self.idle_timeout == Some(Duration::ZERO) {
            return Err(PolicyError::new(format!("{prefix}idle_timeout"), "0s", "above zero"));
        }
        for class in Class::ALL {
            if let Some(share) =
                self.reserved_share[class].filter(|share| !(0.0..=1.0).contains(share))
            {
                return Err(PolicyError::new(
                    format!("{prefix}reserved_share.{class}"),
                    share,
                    "a number from 0 to 1",
                ));
            }
        }
        validate_rates(
            prefix,
            &RateSet { requests: self.request_rate.clone(), cost: self.cost_rate.clone() },
        )
    }

    pub(super) fn inherit(&self, base: &Self, prefix: &str) -> Result<Limits, PolicyError> {
        let no_capacity = || {
            PolicyError::new(
                format!("{prefix}capacity"),
                "not set",
                "set, for the policy or for each of its partitions",
            )
        };
        let timeout =
            |from: &Self, class: Class| from.class_queue_timeout[class].or(from.queue_timeout);
        let threshold = |from: &Self, class: Class| {
            from.class_starvation_threshold[class].or(from.starvation_threshold)
        };
        let observe = self.observe.or(base.observe).unwrap_or(false);
        let is_auto = self.is_auto || base.is_auto;
        let adaptive = self.adaptive.or(base.adaptive).unwrap_or(is_auto);
        let either = |own: &[Rate], base: &[Rate]| if own.is_empty() { base } else { own }.to_vec();
        let rates = RateSet {
            requests: either(&self.request_rate, &base.request_rate),
            cost: either(&self.cost_rate, &base.cost_rate),
        };
        let capacity = self
            .capacity
            .or(base.capacity)
            .or((adaptive || !rates.is_empty()).then_some(usize::MAX));
        Ok(Limits {
            capacity: capacity.ok_or_else(no_capacity)?,
            queue_budget: self.queue_budget.or(base.queue_budget).unwrap_or(1024),
            max_queued_requests_per_tenant: self
                .max_queued_requests_per_tenant
                .or(base.max_queued_requests_per_tenant)
                .unwrap_or(if is_auto { usize::MAX } else { 64 }),
            queue_timeout: PerClass::from_fn(|class| {
                timeout(self, class).or(timeout(base, class)).unwrap_or(Duration::from_secs(30))
            }),
            starvation_threshold: PerClass::from_fn(|class| {
                threshold(self, class).or(threshold(base, class)).unwrap_or(Duration::from_secs(10))
            }),
            promotion_share: self.promotion_share.or(base.promotion_share).unwrap_or(0.1),
            displacement: self.displacement.or(base.displacement).unwrap_or(true),
            max_tracked_tenants: self
                .max_tracked_tenants
                .or(base.max_tracked_tenants)
                .unwrap_or(65_536),
            fallback: self.fallback.or(base.fallback).unwrap_or_default(),
            reserved_slots: PerClass::from_fn(|class| {
                self.reserved_slots[class].or(base.reserved_slots[class]).unwrap_or(0)
            }),
            reserved_share: PerClass::from_fn(|class| {
                self.reserved_share[class].or(base.reserved_share[class]).unwrap_or(0.0)
            }),
            headroom: self.headroom.or(base.headroom).unwrap_or(0),
            // Observing takes nothing away.
            preemption: self.preemption.or(base.preemption).flatten().filter(|_| !observe),
            idle_timeout: self
                .idle_timeout
                .or(base.idle_timeout)
                .filter(|_| !observe)
                .unwrap_or(Duration::MAX),
            rates,
            observe,
            adaptive,
            deadline_aware: self.deadline_aware.or(base.deadline_aware).unwrap_or(is_auto),
            yield_before_call: self.yield_before_call.or(base.yield_before_call).unwrap_or(is_auto),
            share_profiles: self.share_profiles.or(base.share_profiles).unwrap_or(is_auto),
        })
    }
}

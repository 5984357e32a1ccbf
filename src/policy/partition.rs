//! The settings that each partition may have for itself.

use std::time::Duration;

use super::PolicyError;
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
        Ok(())
    }

    pub(super) fn inherit(&self, base: &Self) -> Result<Limits, PolicyError> {
        let no_capacity =
            || PolicyError::new("capacity", "not set", "set when no partition is declared");
        let timeout =
            |from: &Self, class: Class| from.class_queue_timeout[class].or(from.queue_timeout);
        let threshold = |from: &Self, class: Class| {
            from.class_starvation_threshold[class].or(from.starvation_threshold)
        };
        Ok(Limits {
            capacity: self.capacity.ok_or_else(no_capacity)?,
            queue_budget: self.queue_budget.or(base.queue_budget).unwrap_or(1024),
            max_queued_requests_per_tenant: self
                .max_queued_requests_per_tenant
                .or(base.max_queued_requests_per_tenant)
                .unwrap_or(64),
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
        })
    }
}

/// The setters that `PolicyBuilder` and `PartitionPolicy` share, for a type with a `settings` field.
macro_rules! settings_methods {
    () => {
        /// Sets how many requests may wait in a partition, over all tenants and classes.
        /// Zero sheds what cannot run at once. Default: 1024.
        pub fn queue_budget(mut self, requests: usize) -> Self {
            self.settings.queue_budget = Some(requests);
            self
        }

        /// Sets how many requests one tenant may have waiting in a partition, over all classes,
        /// profiles and groups. It must be above zero. Default: 64.
        pub fn max_queued_requests_per_tenant(mut self, requests: usize) -> Self {
            self.settings.max_queued_requests_per_tenant = Some(requests);
            self
        }

        /// Sets how long a request may wait. `Duration::MAX` means for ever. Default: 30 s.
        pub fn queue_timeout(mut self, timeout: std::time::Duration) -> Self {
            self.settings.queue_timeout = Some(timeout);
            self
        }

        /// Gives one class its own [`queue_timeout`](Self::queue_timeout).
        pub fn class_queue_timeout(
            mut self,
            class: crate::Class,
            timeout: std::time::Duration,
        ) -> Self {
            self.settings.class_queue_timeout[class] = Some(timeout);
            self
        }

        /// Sets how long a class waits behind higher ones before it is promoted.
        /// `Duration::MAX` means that it never is. Default: 10 s.
        pub fn starvation_threshold(mut self, threshold: std::time::Duration) -> Self {
            self.settings.starvation_threshold = Some(threshold);
            self
        }

        /// Gives one class its own [`starvation_threshold`](Self::starvation_threshold).
        pub fn class_starvation_threshold(
            mut self,
            class: crate::Class,
            threshold: std::time::Duration,
        ) -> Self {
            self.settings.class_starvation_threshold[class] = Some(threshold);
            self
        }

        /// Sets the most that promotions may take, both of dispatches and of the ceiling (though
        /// they may always hold one slot). From 0, which turns promotion off, to 0.5. Default: 0.1.
        pub fn promotion_share(mut self, share: f64) -> Self {
            self.settings.promotion_share = Some(share);
            self
        }

        /// Sets whether a request that finds the queue full may take the place of one with a
        /// weaker claim. Without it, a few busy tenants can lock out the rest. Default: `true`.
        pub fn displacement(mut self, enabled: bool) -> Self {
            self.settings.displacement = Some(enabled);
            self
        }

        /// Sets how many tenants a partition remembers. One with a request waiting or running is
        /// never forgotten, even above this number. Default: 65,536.
        pub fn max_tracked_tenants(mut self, tenants: usize) -> Self {
            self.settings.max_tracked_tenants = Some(tenants);
            self
        }

        /// Sets the ceiling to use while the capacity feed has none. Default: the static capacity.
        pub fn fallback(mut self, fallback: crate::Fallback) -> Self {
            self.settings.fallback = Some(fallback);
            self
        }
    };
}

pub(super) use settings_methods;

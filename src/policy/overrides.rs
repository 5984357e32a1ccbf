//! An operator's order about one tenant.

use std::time::Duration;

use crate::rate::Rate;

/// Throttles or blocks one tenant at run time. See [`Admission::set_override`](crate::Admission::set_override).
///
/// ```
/// use std::time::Duration;
/// use tower_fair_admission::{Admission, Override, Policy};
///
/// let admission = Admission::new(Policy::builder().capacity(64).build()?);
/// admission.set_override("acme", Override::throttle(2).expires_in(Duration::from_secs(600)));
/// admission.set_override("scraper", Override::block().evict_queued());
/// admission.set_override("globex", Override::unlimited().request_rate("10/s".parse()?));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use = "an override does nothing until it is set"]
pub struct Override {
    /// Zero blocks.
    pub(crate) max_in_flight: u32,
    pub(crate) lifetime: Duration,
    pub(crate) evict_queued: bool,
    pub(crate) request_rate: Option<Rate>,
    pub(crate) cost_rate: Option<Rate>,
}

impl Override {
    /// Caps the slots that the tenant holds in each partition, unless the policy's cap is lower.
    /// Running requests go on. Zero is the same as [`block`](Self::block).
    pub fn throttle(max_in_flight: usize) -> Self {
        Self {
            max_in_flight: max_in_flight.try_into().unwrap_or(u32::MAX),
            lifetime: Duration::MAX,
            evict_queued: false,
            request_rate: None,
            cost_rate: None,
        }
    }

    /// Rejects the tenant's new requests with [`Blocked`](crate::Reason::Blocked). Those already
    /// waiting still run, unless they are [evicted](Self::evict_queued).
    pub fn block() -> Self {
        Self::throttle(0)
    }

    /// An override that limits nothing until it is given a rate.
    pub fn unlimited() -> Self {
        Self::throttle(usize::MAX)
    }

    /// Limits the requests that the tenant starts in each partition, beside any rates in the policy.
    /// A zero in the rate counts as one.
    pub fn request_rate(self, rate: Rate) -> Self {
        Self { request_rate: Some(rate.clamped()), ..self }
    }

    /// As [`request_rate`](Self::request_rate), for the cost of its requests.
    pub fn cost_rate(self, rate: Rate) -> Self {
        Self { cost_rate: Some(rate.clamped()), ..self }
    }

    /// Lifts the override this long after it is set. Default: never.
    pub fn expires_in(mut self, lifetime: Duration) -> Self {
        self.lifetime = lifetime;
        self
    }

    /// Also rejects the requests that the tenant has waiting now: as `Blocked` under a block,
    /// and as [`Displaced`](crate::Reason::Displaced) under a throttle.
    pub fn evict_queued(mut self) -> Self {
        self.evict_queued = true;
        self
    }
}

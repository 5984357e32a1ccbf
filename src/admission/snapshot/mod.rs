//! What an admission is doing, and who is causing it.

mod collect;
mod fair_shares;

use std::time::Duration;

#[cfg(feature = "admin")]
pub(super) use self::collect::overrides;
pub(super) use self::collect::take;
use crate::decision::Decision;
use crate::episode::{Episode, RouteSnapshot};
use crate::name::Name;
use crate::policy::Override;
use crate::rate::Rate;
use crate::revision::FeedState;
use crate::scheduler::{Occupancy, Setbacks};
use crate::ticket::{Class, PerClass};

/// The state of an [`Admission`](super::Admission) at about one moment.
///
/// A partition's counts agree with each other. Its tenants are read in steps, so as not to hold up
/// requests, and under load may be from a moment later.
///
/// ```
/// use tower_fair_admission::{Admission, Policy, Ticket};
///
/// let admission = Admission::new(Policy::builder().capacity(8).build()?);
/// let _permit = admission.try_acquire(Ticket::new("acme"))?;
///
/// let snapshot = admission.snapshot();
/// assert_eq!(snapshot.in_flight(), 1);
/// assert_eq!(snapshot.partitions()[0].top_tenants()[0].name(), "acme");
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Snapshot {
    partitions: Vec<PartitionSnapshot>,
    overrides: Vec<OverrideSnapshot>,
}

impl Snapshot {
    /// The slots that are held, in all partitions.
    pub fn in_flight(&self) -> usize {
        self.partitions.iter().map(PartitionSnapshot::in_flight).sum()
    }

    /// Requests that wait, in all partitions.
    pub fn queued(&self) -> usize {
        self.partitions.iter().map(PartitionSnapshot::queued).sum()
    }

    /// Tenants that are remembered. One that uses two partitions counts twice.
    pub fn tracked_tenants(&self) -> usize {
        self.partitions.iter().map(PartitionSnapshot::tracked_tenants).sum()
    }

    /// The declared partitions in order, then removed ones that are still draining.
    pub fn partitions(&self) -> &[PartitionSnapshot] {
        &self.partitions
    }

    /// The overrides in force, by tenant.
    pub fn overrides(&self) -> &[OverrideSnapshot] {
        &self.overrides
    }

    /// The partition of this name. A policy without partitions has one, `default`.
    pub fn partition(&self, name: impl AsRef<str>) -> Option<&PartitionSnapshot> {
        let name = Name::new(name.as_ref());
        self.partitions.iter().find(|partition| partition.name == name)
    }
}

/// One partition in a [`Snapshot`].
#[derive(Clone, Debug)]
pub struct PartitionSnapshot {
    name: Name,
    draining: bool,
    observing: bool,
    capacity: usize,
    ceiling: usize,
    feed_state: Option<FeedState>,
    adaptive_ceiling: Option<usize>,
    adaptive_ceiling_age: Option<Duration>,
    decision: Option<Decision>,
    rejected_early: u64,
    rate_limited_for: Option<Duration>,
    learned_rate: Option<f64>,
    classes: PerClass<Occupancy>,
    tracked_tenants: usize,
    top_tenants: Vec<TenantSnapshot>,
    episodes: Vec<Episode>,
    top_routes: Vec<RouteSnapshot>,
}

impl PartitionSnapshot {
    /// The partition's name.
    pub fn name(&self) -> &str {
        self.name.as_str()
    }

    /// Whether the policy has removed the partition, which now only finishes its requests.
    pub fn is_draining(&self) -> bool {
        self.draining
    }

    /// Whether it is in [observe mode](crate::PolicyBuilder::observe), so that the ceiling binds nothing.
    pub fn is_observing(&self) -> bool {
        self.observing
    }

    /// The static capacity. It is `usize::MAX` if there is none.
    pub fn capacity(&self) -> usize {
        self.capacity
    }

    /// The ceiling in force. It is `usize::MAX` if there is none. While routes are limited, it is their
    /// limits with the room for light tenants, plus what the other routes have in flight.
    pub fn ceiling(&self) -> usize {
        self.ceiling
    }

    /// Whether the feed has a ceiling for the partition, or why not. `None` without a feed.
    pub fn feed_state(&self) -> Option<FeedState> {
        self.feed_state
    }

    /// The last ceiling that the feed published, even if it has lapsed.
    pub fn adaptive_ceiling(&self) -> Option<usize> {
        self.adaptive_ceiling
    }

    /// How long ago that ceiling was set.
    pub fn adaptive_ceiling_age(&self) -> Option<Duration> {
        self.adaptive_ceiling_age
    }

    /// What the partition's [controller](crate::capacity) last decided, and why, while one runs.
    /// Under [`adaptive`](crate::PolicyBuilder::adaptive) it has no ceiling, and the reason `open`, while
    /// nothing needs limiting.
    pub fn decision(&self) -> Option<Decision> {
        self.decision
    }

    /// How many requests have ever been rejected under [`deadline_aware`](crate::PolicyBuilder::deadline_aware),
    /// because they could not have been answered before their clients gave up.
    pub fn rejected_early(&self) -> u64 {
        self.rejected_early
    }

    /// How long the partition's own rates, or an upstream's limit, will hold back its next request.
    pub fn rate_limited_for(&self) -> Option<Duration> {
        self.rate_limited_for
    }

    /// The requests a second that it keeps to, while it has [learned](crate::Meter::rate_limited) an upstream's limit.
    pub fn learned_rate(&self) -> Option<f64> {
        self.learned_rate
    }

    /// The slots that are held.
    pub fn in_flight(&self) -> usize {
        self.classes.0.iter().map(|class| class.in_flight).sum()
    }

    /// Requests that wait.
    pub fn queued(&self) -> usize {
        self.classes.0.iter().map(|class| class.queued).sum()
    }

    /// The slots that one class holds.
    pub fn class_in_flight(&self, class: Class) -> usize {
        self.classes[class].in_flight
    }

    /// Requests of one class that wait.
    pub fn class_queued(&self, class: Class) -> usize {
        self.classes[class].queued
    }

    /// Tenants that are remembered.
    pub fn tracked_tenants(&self) -> usize {
        self.tracked_tenants
    }

    /// The top ten tenants by each of slots, queue, recent usage, recent rejections and what observe mode
    /// let in, named in the policy or not. Those with the most requests in flight and queued come first.
    pub fn top_tenants(&self) -> &[TenantSnapshot] {
        &self.top_tenants
    }

    /// The last eight spells in which [`adaptive`](crate::PolicyBuilder::adaptive) limited routes, or in
    /// observe mode would have. The newest comes first.
    pub fn episodes(&self) -> &[Episode] {
        &self.episodes
    }

    /// Under [`adaptive`](crate::PolicyBuilder::adaptive), the ten routes with the most in flight. Limited
    /// ones come first.
    pub fn top_routes(&self) -> &[RouteSnapshot] {
        &self.top_routes
    }
}

/// One tenant in a [`PartitionSnapshot`]. Recent figures halve every ten seconds.
#[derive(Clone, Debug)]
pub struct TenantSnapshot {
    name: Name,
    in_flight: usize,
    queued: usize,
    recent_share: f64,
    fair_share: f64,
    recent_wait: Duration,
    setbacks: Setbacks,
    rate_limited_for: Option<Duration>,
    top_subtenants: Vec<SubtenantSnapshot>,
}

impl TenantSnapshot {
    /// The tenant's id.
    pub fn name(&self) -> &str {
        self.name.as_str()
    }

    /// The slots that it holds.
    pub fn in_flight(&self) -> usize {
        self.in_flight
    }

    /// Its requests that wait.
    pub fn queued(&self) -> usize {
        self.queued
    }

    /// Its part of the partition's recent usage, from 0 to 1.
    pub fn recent_share(&self) -> f64 {
        self.recent_share
    }

    /// Its part of the slots, were they shared out by weight among the requests now in flight and
    /// queued, within each tenant's cap. Classes, profiles and other replicas are left out.
    pub fn fair_share(&self) -> f64 {
        self.fair_share
    }

    /// The mean wait of its recently admitted requests.
    pub fn recent_wait(&self) -> Duration {
        self.recent_wait
    }

    /// Its recent rejections. Among hundreds of rejected tenants, the smallest counts are lost.
    pub fn recent_rejections(&self) -> u64 {
        self.setbacks.rejections
    }

    /// Its recent requests that would have had to wait, but for [observe mode](crate::PolicyBuilder::observe).
    pub fn recent_would_wait(&self) -> u64 {
        self.setbacks.would_wait
    }

    /// Its recent requests that a block or a rate would have refused, but for observe mode.
    pub fn recent_would_refuse(&self) -> u64 {
        self.setbacks.would_refuse
    }

    /// How long its own rates, or a pause, will hold back its next request.
    pub fn rate_limited_for(&self) -> Option<Duration> {
        self.rate_limited_for
    }

    /// Its five [subtenants](crate::Ticket::subtenant) with the most in flight and queued, the busiest first.
    pub fn top_subtenants(&self) -> &[SubtenantSnapshot] {
        &self.top_subtenants
    }
}

/// One subtenant in a [`TenantSnapshot`].
#[derive(Clone, Debug)]
pub struct SubtenantSnapshot {
    name: Name,
    held: Occupancy,
}

impl SubtenantSnapshot {
    /// The name on its tickets.
    pub fn name(&self) -> &str {
        self.name.as_str()
    }

    /// The slots that it holds.
    pub fn in_flight(&self) -> usize {
        self.held.in_flight
    }

    /// Its requests that wait.
    pub fn queued(&self) -> usize {
        self.held.queued
    }
}

/// One [`Override`](crate::Override) in a [`Snapshot`].
#[derive(Clone, Debug)]
pub struct OverrideSnapshot {
    tenant: Name,
    order: Override,
    expires_in: Option<Duration>,
    is_enforced: bool,
}

impl OverrideSnapshot {
    /// The tenant's id.
    pub fn tenant(&self) -> &str {
        self.tenant.as_str()
    }

    /// The slots that the tenant may hold in each partition. Zero means that it is blocked, and
    /// `u32::MAX` that there is no cap.
    pub fn max_in_flight(&self) -> usize {
        self.order.max_in_flight as usize
    }

    /// Its limit on requests, if it has one.
    pub fn request_rate(&self) -> Option<Rate> {
        self.order.request_rate
    }

    /// Its limit on cost, if it has one.
    pub fn cost_rate(&self) -> Option<Rate> {
        self.order.cost_rate
    }

    /// How long is left, if it expires.
    pub fn expires_in(&self) -> Option<Duration> {
        self.expires_in
    }

    /// Whether every partition enforces it. One in [observe mode](crate::PolicyBuilder::observe) only
    /// counts what the override would have done.
    pub fn is_enforced(&self) -> bool {
        self.is_enforced
    }
}

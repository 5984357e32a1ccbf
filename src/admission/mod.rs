//! The handle that users hold, and the async shell around each partition's scheduler.

mod acquire;
mod blocking;
mod current;
mod directory;
mod dispatcher;
mod feed;
mod handle;
mod nested;
mod partition;
mod permit;
mod provenance;
#[cfg(test)]
mod races;
mod registry;
mod request;
mod shards;
#[cfg(feature = "fleet-no-provider")]
mod shared_overrides;
mod signal;
mod snapshot;
mod state;
mod sync;
mod timer;
mod turn;
#[cfg(feature = "http")]
mod uploads;
mod waiters;

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::{Poll, Waker};
use std::time::Duration;

use tokio::runtime::Handle;
use tokio::sync::watch;

pub use self::acquire::Acquire;
pub(crate) use self::acquire::Pending;
pub(crate) use self::blocking::Prelude;
pub(crate) use self::current::{provenance, within};
use self::directory::{Directory, Found, ShardRef};
pub use self::dispatcher::Dispatcher;
use self::feed::{Feed, Watcher};
pub(crate) use self::handle::{Levels, PartitionHandle};
use self::nested::Nested;
pub use self::permit::{Meter, Permit, SlotGuard};
pub(crate) use self::provenance::Provenance;
use self::registry::Registry;
#[cfg(feature = "http")]
pub(crate) use self::request::Progress;
use self::request::{Phase, RequestHandle};
pub use self::snapshot::{
    OverrideSnapshot, PartitionSnapshot, Snapshot, SubtenantSnapshot, TenantSnapshot,
};
pub use self::turn::Turn;
#[cfg(feature = "http")]
pub(crate) use self::uploads::Upload;
#[cfg(feature = "fleet-no-provider")]
pub(crate) use self::{
    handle::Totals, registry::OverrideInForce, shared_overrides::OverrideHandle, signal::Signal,
};
use crate::name::Name;
use crate::policy::{Override, Policy, PolicyError, Rules};
use crate::rejection::{Reason, Rejection, Verdict};
use crate::revision::CapacityRevision;
use crate::scheduler::{Held, Kind, Labels, Patience};
use crate::telemetry::log;
use crate::ticket::{Class, Ticket};

/// Decides whose request runs next. Clones share the same slots and queues.
///
/// Wrap a service with a [`FairAdmissionLayer`](crate::FairAdmissionLayer), or use it directly:
///
/// ```
/// use tower_fair_admission::{Admission, Policy, Ticket};
///
/// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// let admission = Admission::new(Policy::builder().capacity(64).build()?);
/// let permit = admission.acquire(Ticket::new("acme")).await?;
/// // Do the work, and then free the slot.
/// drop(permit);
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct Admission {
    shared: Arc<Shared>,
}

struct Shared {
    directory: Directory,
    registry: Arc<Registry>,
    watcher: Option<Arc<Watcher>>,
    #[cfg(feature = "http")]
    uploads: Arc<uploads::Uploads>,
    has_refused: AtomicBool,
    has_met_unknown_partition: AtomicBool,
}

impl Admission {
    /// An admission that needs no numbers. It limits nothing while the service is healthy. Under overload
    /// it limits the routes that cause it, finds how much they can have, and shares that fairly. It
    /// needs no runtime yet, and there is no task to spawn. To add tiers or other settings, start from
    /// [`Policy::auto`].
    ///
    /// ```
    /// use tower_fair_admission::{Admission, Ticket};
    ///
    /// let admission = Admission::auto();
    /// let permit = admission.try_acquire(Ticket::new("acme"))?;
    /// # Ok::<(), tower_fair_admission::Rejection>(())
    /// ```
    pub fn auto() -> Self {
        Self::new(Policy::auto().build().expect("the preset is a valid policy"))
    }

    /// An admission that follows the policy, and no feed. It needs no runtime yet.
    ///
    /// Its metrics are registered now, so install the `metrics` recorder first.
    pub fn new(policy: Policy) -> Self {
        Self::start(policy, Arc::new(Registry::new(None)), None)
    }

    /// An admission whose ceilings follow `feed`, never above the static capacities.
    ///
    /// The feed's present value applies at once. One task watches for revisions; it ends with the
    /// last handle, future and permit, or with the sender.
    ///
    /// ```
    /// use tokio::sync::watch;
    /// use tower_fair_admission::{Admission, CapacityRevision, PartitionPolicy, Policy};
    ///
    /// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
    /// let policy = Policy::builder().partition("api", PartitionPolicy::new(64)).build()?;
    /// let (ceilings, feed) = watch::channel(CapacityRevision::new().with_ceiling("api", 16));
    /// let admission = Admission::with_feed(policy, feed)?;
    /// ceilings.send_modify(|revision| revision.set_ceiling("api", 32));
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// If the policy declares no partition, or there is no tokio runtime.
    pub fn with_feed(
        policy: Policy,
        feed: watch::Receiver<CapacityRevision>,
    ) -> Result<Self, PolicyError> {
        require_partitions(&policy.rules)?;
        let runtime = Handle::try_current().map_err(|_| {
            PolicyError::of_setup(
                "`with_feed` was called outside a tokio runtime, and needs one to watch the feed",
            )
        })?;
        let revision = feed.borrow().clone();
        let registry = Arc::new(Registry::new(Some(Feed { revision, ended: false })));
        let watched = registry.clone();
        let watcher = Watcher::spawn(&runtime, feed, move |update| watched.update_feed(update));
        Ok(Self::start(policy, registry, Some(Arc::new(watcher))))
    }

    fn start(
        Policy { rules }: Policy,
        registry: Arc<Registry>,
        watcher: Option<Arc<Watcher>>,
    ) -> Self {
        let partitions = registry.declare(&rules, watcher.as_ref(), |partitions| partitions);
        Self {
            shared: Arc::new(Shared {
                directory: Directory::new(rules, partitions),
                registry,
                watcher,
                #[cfg(feature = "http")]
                uploads: Arc::default(),
                has_refused: AtomicBool::new(false),
                has_met_unknown_partition: AtomicBool::new(false),
            }),
        }
    }

    /// Takes a slot, or a place in the queue, **now**, and returns the future of the outcome.
    ///
    /// For its timeout to fire on time, poll it on a tokio runtime that has timers enabled.
    /// It fails with a [`Rejection`] for any [`Reason`] but `Refused` and `Idle`.
    ///
    /// Inside a request of the same tenant and partition, it borrows that request's slot, so nesting cannot
    /// deadlock. One call borrows at a time, and further ones queue. Blocks, rates and costs apply as ever.
    pub fn acquire(&self, mut ticket: Ticket) -> Acquire {
        Acquire::new(self.enter(&mut ticket))
    }

    /// Takes a slot if one is free now.
    ///
    /// # Errors
    ///
    /// [`Reason::QueueFull`] if the request would have to wait for a slot, and [`Reason::RateLimited`] if for
    /// a rate; otherwise as [`acquire`](Self::acquire).
    pub fn try_acquire(&self, ticket: Ticket) -> Result<Permit, Rejection> {
        let Some((partition, refused)) = self.route(&ticket) else { return Ok(Permit::exempt()) };
        if let Some(reason) = refused {
            return Err(*partition.refuse(&ticket, reason));
        }
        if ticket.time_left().is_some_and(|left| left.is_zero()) {
            return Err(*partition.refuse(&ticket, Reason::TimedOut));
        }
        if let Some(lender) =
            provenance(Some(&ticket)).and_then(|it| it.lender(&partition, &ticket))
        {
            let nested = Nested { partition: partition.clone(), lender, ticket: ticket.clone() };
            if let Some(outcome) = nested.try_acquire() {
                return outcome.map(|mut permit| permit.hand_over()).map_err(|it| *it);
            }
        }
        if let Some(request) = RequestHandle::start_on_shard(&partition, &ticket) {
            let mut permit = Permit::of(RequestHandle::new(partition, request, Phase::Uncollected));
            let collected = permit.handle.as_mut().map(|handle| handle.collect(Waker::noop()));
            if let Some(Poll::Ready(Err(rejection))) = collected {
                return Err(*rejection);
            }
            return Ok(permit.hand_over());
        }
        match partition.arrive(&partition.shard, &ticket, Patience::NowOrNever) {
            Ok((request, admitted)) => Ok(Permit::running(partition, request, admitted)),
            Err(verdict) => Err(partition.unboxed_rejection(verdict, ticket.tenant)),
        }
    }

    /// Counts work that is already running, such as jobs found after a restart. It takes a slot
    /// even above the ceiling or after [`close`](Self::close), and in the default partition if its
    /// own is unknown.
    pub fn adopt(&self, ticket: Ticket) -> Permit {
        let Some((partition, _)) = self.route(&ticket) else { return Permit::exempt() };
        let (request, admitted) = partition.operate(|state, events| {
            let request = state.scheduler.adopt(&ticket, events);
            (request, partition.collect(state, request.id, events))
        });
        Permit::running(partition, request, admitted)
    }

    /// A new [`Dispatcher`], with no tenant ready. Make one for each table or queue of jobs.
    pub fn dispatcher(&self) -> Dispatcher {
        Dispatcher::new(self.clone())
    }

    #[inline]
    pub(crate) fn enter(&self, ticket: &mut Ticket) -> Pending {
        match self.route(ticket) {
            Some((partition, None))
                if ticket.deadline.is_some()
                    || ticket.attachment.is_some()
                    || current::is_set() =>
            {
                self.enter_with_context(partition, ticket)
            }
            Some((partition, None)) => Pending::enter(partition, ticket),
            Some((partition, Some(reason))) => {
                Pending::unheld(Some(partition.refuse(ticket, reason)))
            }
            None => Pending::unheld(None).made_for(ticket, provenance(Some(ticket))),
        }
    }

    /// As `enter`, for a request that has a deadline or is inside another.
    #[inline(never)]
    fn enter_with_context(&self, partition: Arc<ShardRef>, ticket: &mut Ticket) -> Pending {
        match ticket.time_left() {
            Some(Duration::ZERO) => {
                return Pending::unheld(Some(partition.refuse(ticket, Reason::TimedOut)));
            }
            Some(left) => ticket.shorten_timeout(left),
            None => {}
        }
        let Some(outer) = provenance(Some(ticket)) else {
            return Pending::enter(partition, ticket);
        };
        let whole = ticket.clone();
        // A tier is the outer policy's word, and means nothing to a policy without tiers.
        if ticket.attachment.is_some() && self.shared.directory.table().rules.tiers.is_empty() {
            ticket.tier = None;
        }
        let Some(lender) = outer.lender(&partition, ticket) else {
            return Pending::enter(partition, ticket).made_for(&whole, Some(outer));
        };
        let wait = Nested { partition, lender, ticket: ticket.clone() }.acquire();
        Pending::nested(async move { Ok(wait.await?.made_for(&whole, Some(outer))) })
    }

    /// Whether the tenant's cap or a rate would keep it from taking a free slot.
    pub(crate) fn holds_back(&self, ticket: &Ticket) -> bool {
        let (partition, _) = self.shared.directory.find(None);
        partition
            .operate_beside_loans(|state, _| state.scheduler.readings().holds_back(&ticket.tenant))
    }

    /// The rejection of work that has ended because its runtime has.
    pub(crate) fn closed_rejection(&self) -> Rejection {
        let (partition, _) = self.shared.directory.find(None);
        partition
            .unboxed_rejection(Verdict::permanent(Reason::Closed, Class::Default), Name::new(""))
    }

    /// The ticket's partition, and any reason to refuse it there. `None` for an exempt ticket.
    #[inline]
    fn route(&self, ticket: &Ticket) -> Option<(Arc<ShardRef>, Option<Reason>)> {
        let (partition, route) = self.shared.directory.find(ticket.partition.as_ref());
        if ticket.exempt {
            partition.series.count_exempt();
            return None;
        }
        let Found::Unknown { refused } = route else { return Some((partition, None)) };
        partition.series.count_unknown_partition();
        if !self.shared.has_met_unknown_partition.swap(true, Relaxed) {
            log::first_unknown_partition(ticket.partition.as_ref());
        }
        Some((partition, refused.then_some(Reason::UnknownPartition)))
    }

    /// Learns from a request's method and path as the HTTP layer does, and returns the route that it has found so
    /// far, such as `GET /users/{id}`. It is for tools that read logs, and gives `None` unless a partition is
    /// [`adaptive`](crate::PolicyBuilder::adaptive). Needs the `http` feature.
    #[cfg(feature = "http")]
    pub fn learn_route(&self, tenant: &str, method: &str, path: &str) -> Option<String> {
        let target = crate::route::Target { method, path, is_rpc: false };
        Some(self.shared.registry.finder.name(self.find_route(target, &Name::new(tenant))?.get()))
    }

    /// The key of the request's route, unless no partition tells routes apart.
    #[cfg(feature = "http")]
    pub(crate) fn find_route(
        &self,
        target: crate::route::Target,
        tenant: &Name,
    ) -> Option<std::num::NonZeroU64> {
        self.shared.registry.finder.find(target, tenant)
    }

    /// Begins to watch a request whose body, of this size if that is known, is on a shared connection.
    #[cfg(feature = "http")]
    pub(crate) fn upload(&self, bytes: Option<u64>) -> Box<Upload> {
        Box::new(Upload::new(self.shared.uploads.clone(), bytes))
    }

    /// Rejects a request that has no ticket.
    #[inline]
    pub(crate) fn refuse(&self) -> Pending {
        Pending::unheld(self.refusal())
    }

    /// It gives `None` in observe mode.
    fn refusal(&self) -> Option<Box<Rejection>> {
        if !self.shared.has_refused.swap(true, Relaxed) {
            log::first_refusal();
        }
        let (partition, _) = self.shared.directory.find(None);
        let observe = self.shared.directory.table().rules.default_limits().observe;
        let kind = if observe {
            Kind::Observed { blocked: true }
        } else {
            Kind::Rejected { from: Held::Nothing, reason: Reason::Refused }
        };
        partition.series.record(&Labels::unnamed(Class::Default).event(kind), None);
        if observe {
            partition.series.count_exempt();
            return None;
        }
        Some(
            partition.rejection(Verdict::permanent(Reason::Refused, Class::Default), Name::new("")),
        )
    }

    /// Replaces the policy, whole or not at all.
    ///
    /// Debts are kept, and new weights apply to the requests already waiting. Lowered caps,
    /// budgets and timeouts apply to new arrivals only. A removed partition takes no more requests
    /// and drains. What tenants have used of their rates counts under the new ones, and also in a new
    /// default partition that replaces the old one.
    ///
    /// It takes time in proportion to the tenants remembered, but holds no lock for long.
    ///
    /// # Errors
    ///
    /// If the policy changes the [`charge`](crate::PolicyBuilder::charge) or the
    /// [`name`](crate::PolicyBuilder::name), or declares no partition although there is a feed.
    pub fn reconfigure(&self, policy: Policy) -> Result<(), PolicyError> {
        let (Shared { directory, registry, watcher, .. }, rules) = (&*self.shared, policy.rules);
        let current = directory.table().rules.clone();
        require_same("charge", &rules.charge, &current.charge)?;
        require_same("name", &rules.name, &current.name)?;
        if watcher.is_some() {
            require_partitions(&rules)?;
        }
        let old = registry.declare(&rules, watcher.as_ref(), |partitions| {
            let (table, heir) = (directory.table(), &partitions[rules.default_partition as usize]);
            let old = &table.default_partition().partition;
            if table.find(heir).is_none() && !partitions.iter().any(|it| Arc::ptr_eq(it, old)) {
                heir.inherit_rates(old);
            }
            directory.replace(rules.clone(), partitions)
        });
        if old.routing != directory.table().routing {
            for partition in registry.partitions() {
                partition.operate(|state, events| state.scheduler.wake_calls(events));
            }
        }
        log::reconfigured(&rules.name);
        if !registry.overrides().is_empty() {
            warn_if_observing(&rules);
        }
        Ok(())
    }

    /// [Loads](Policy::load) a policy file and [puts it in force](Self::reconfigure).
    /// It blocks while it reads. Needs the `config` feature.
    ///
    /// # Errors
    ///
    /// If the file is unreadable or invalid. The running policy then stays, and a warning is logged.
    #[cfg(feature = "config")]
    pub fn reload(&self, path: impl AsRef<std::path::Path>) -> Result<(), PolicyError> {
        let result = Policy::load(&path).and_then(|policy| self.reconfigure(policy));
        result.inspect_err(|error| log::reload_refused(path.as_ref(), error))
    }

    /// Throttles or blocks one tenant in every partition, replacing any override that it has.
    /// Overrides outlast [`reconfigure`](Self::reconfigure), and show in the [`snapshot`](Self::snapshot).
    ///
    /// A partition in [observe mode](crate::PolicyBuilder::observe) enforces no override. That is
    /// logged as a warning, and [shown](OverrideSnapshot::is_enforced) in the snapshot.
    pub fn set_override(&self, tenant: impl AsRef<str>, limit: Override) {
        self.change_override(&Name::new(tenant.as_ref()), Some(limit));
    }

    /// Lifts the tenant's override, if it has one.
    pub fn remove_override(&self, tenant: impl AsRef<str>) {
        self.change_override(&Name::new(tenant.as_ref()), None);
    }

    fn change_override(
        &self,
        tenant: &Name,
        order: Option<Override>,
    ) -> Option<registry::OverrideInForce> {
        let in_force = self.shared.registry.set_override(tenant, order);
        log::override_changed(tenant, order);
        if order.is_some() {
            warn_if_observing(&self.shared.directory.table().rules);
        }
        in_force
    }

    /// Reports what is running and waiting, and whose it is.
    ///
    /// It takes time in proportion to the tenants remembered, but holds no lock for long.
    pub fn snapshot(&self) -> Snapshot {
        snapshot::take(&self.shared.directory.table(), &self.shared.registry)
    }

    #[cfg(feature = "admin")]
    pub(crate) fn overrides(&self) -> Vec<OverrideSnapshot> {
        snapshot::overrides(&self.shared.directory.table(), &self.shared.registry)
    }

    /// The state of the rates of a rejected request's tenant.
    #[cfg(feature = "http")]
    pub(crate) fn quotas(&self, rejection: &Rejection) -> Vec<crate::scheduler::Quota> {
        let (partition, _) = self.shared.directory.find(Some(&rejection.partition));
        partition
            .operate_beside_loans(|state, _| state.scheduler.readings().quotas(&rejection.tenant))
    }

    pub(crate) fn name(&self) -> Name {
        self.shared.directory.table().rules.name.clone()
    }

    /// The slots in flight and the requests waiting, in the declared partitions.
    pub(crate) fn demand(&self) -> usize {
        self.shared.directory.table().partitions.iter().map(|it| it.partition.demand()).sum()
    }

    /// Registers the metrics again with the recorder that is installed now, and sets the gauges.
    ///
    /// If your exporter drops idle series, as Prometheus's does under `idle_timeout`, call this just before
    /// each rendering: series that have vanished return, and the others stay. From the first call, each
    /// request costs a few more atomic operations.
    pub fn refresh_metrics(&self) {
        self.shared.registry.refresh_metrics();
    }

    /// Rejects every waiting request, and all that come later, with [`Reason::Closed`].
    /// Requests that hold a slot go on, and so do exempt ones.
    ///
    /// ```
    /// # use tower_fair_admission::{Admission, Policy};
    /// # #[tokio::main] async fn main() {
    /// # let admission = Admission::new(Policy::builder().capacity(8).build().unwrap());
    /// // To shut down gracefully:
    /// admission.close();
    /// admission.drained().await;
    /// # }
    /// ```
    pub fn close(&self) {
        self.shared.registry.close();
        log::closed(&self.name());
    }

    /// Completes when no request is running or waiting. Call [`close`](Self::close) first, or new
    /// ones may keep it from ever completing.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future changes nothing.
    pub async fn drained(&self) {
        while let Some(busy) =
            self.shared.registry.partitions().into_iter().find(|partition| !partition.is_drained())
        {
            busy.drained().await;
        }
    }

    /// The handle for a loop that will publish the partition's ceiling.
    pub(crate) fn handle(&self, partition: &str) -> Result<PartitionHandle, PolicyError> {
        if self.shared.watcher.is_none() {
            return Err(PolicyError::of_setup(
                "the admission follows no ceiling: make it with `Admission::with_feed`",
            ));
        }
        let table = self.shared.directory.table();
        let Some(position) = table.rules.partitions.position(&Name::new(partition)) else {
            let declared: Vec<_> = table.rules.partitions.names().collect();
            let allowed = format!("one that the policy declares: {declared:?}");
            return Err(PolicyError::new("partition", format!("{partition:?}"), allowed));
        };
        Ok(PartitionHandle::new(&table.partitions[position as usize].partition))
    }

    /// Whether this is the channel that the admission takes its ceilings from.
    #[cfg_attr(not(feature = "fleet-no-provider"), allow(dead_code))]
    pub(crate) fn follows(&self, feed: &watch::Receiver<CapacityRevision>) -> bool {
        self.shared.watcher.as_ref().is_some_and(|watcher| watcher.feed.same_channel(feed))
    }
}

impl fmt::Debug for Admission {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Admission").field("name", &self.name()).finish_non_exhaustive()
    }
}

fn warn_if_observing(rules: &Rules) {
    rules.observing_partitions().for_each(log::override_not_enforced);
}

fn require_partitions(rules: &Rules) -> Result<(), PolicyError> {
    if rules.declares_partitions {
        return Ok(());
    }
    let allowed = "declared to use a capacity feed, because each ceiling names its partition: \
        replace `.capacity(n)` with `.partition(name, PartitionPolicy::new(n))`";
    Err(PolicyError::new("partition", "not declared", allowed))
}

fn require_same<T: PartialEq + fmt::Debug>(
    field: &str,
    new: &T,
    current: &T,
) -> Result<(), PolicyError> {
    if new == current {
        return Ok(());
    }
    Err(PolicyError::new(
        field,
        format!("{new:?}"),
        format!("{current:?}, since it cannot change while running"),
    ))
}

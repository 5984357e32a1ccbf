//! What a running request holds: the permit, its meter, and guards on its slot.

use std::fmt;
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::task::{Poll, Waker};
use std::time::Duration;

use once_cell::race::OnceBox;
use tokio::sync::OwnedSemaphorePermit;

use super::blocking::Prelude;
use super::directory::ShardRef;
use super::provenance::Provenance;
use super::request::{Phase, Progress, RequestHandle};
use crate::adaptive::Ending;
use crate::rejection::Rejection;
use crate::scheduler::{Admitted, Events, Outcome, RequestRef, Running, Upstream, Wait};
use crate::ticket::{Class, Ticket};

/// The right to run one request. Dropping it frees the slot.
///
/// A request's cost is made final once, by the first of [`settle`](Self::settle),
/// [`refund`](Self::refund) and the same calls on a [`Meter`]. If the slot is freed without any,
/// the cost is the larger of the ticket's and what was metered, so hanging up evades nothing.
///
/// ```
/// use tower_fair_admission::{Admission, Charge, Policy, Ticket};
///
/// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// let admission = Admission::new(Policy::builder().capacity(8).charge(Charge::Cost).build()?);
/// let permit = admission.acquire(Ticket::new("acme").cost(1_000)).await?;
/// let tokens_used = 240;
/// permit.settle(tokens_used);
/// # Ok(()) }
/// ```
#[must_use = "dropping a permit frees its slot"]
pub struct Permit {
    /// It is `None` for an exempt request, and inside the crate for one that was rejected or has let go.
    pub(super) handle: Option<RequestHandle>,
    /// Most requests have none, and it is boxed to keep their futures small.
    nesting: OnceBox<Nesting>,
}

#[derive(Default)]
struct Nesting {
    loan: Mutex<Option<Box<Loan>>>,
    provenance: OnceLock<Arc<Provenance>>,
}

/// An outer request's slot, while nested work runs on it.
pub(super) struct Loan {
    pub(super) _guard: SlotGuard,
    pub(super) _turn: OwnedSemaphorePermit,
}

impl Permit {
    #[inline]
    pub(super) fn of(handle: RequestHandle) -> Self {
        Self { handle: Some(handle), nesting: OnceBox::new() }
    }

    /// The permit of a request whose slot has been collected.
    pub(super) fn running(
        partition: Arc<ShardRef>,
        request: RequestRef,
        admitted: Option<Admitted>,
    ) -> Self {
        let mut handle = RequestHandle::new(partition, request, Phase::Answered);
        admitted.into_iter().for_each(|admitted| handle.admit(admitted));
        Self::of(handle)
    }

    #[inline]
    pub(super) fn exempt() -> Self {
        Self { handle: None, nesting: OnceBox::new() }
    }

    pub(super) fn on_loan(self, loan: Box<Loan>) -> Self {
        let nesting = Nesting { loan: Mutex::new(Some(loan)), provenance: OnceLock::new() };
        Self { nesting: OnceBox::with_value(Box::new(nesting)), ..self }
    }

    #[inline]
    fn return_loan(&self) {
        drop(self.nesting.get().and_then(|it| it.loan.lock().ok()?.take()));
    }

    /// Keeps its ticket, and the request that it runs inside.
    pub(super) fn made_for(self, ticket: &Ticket, outer: Option<Arc<Provenance>>) -> Self {
        self.remember(ticket, outer);
        self
    }

    pub(super) fn remember(&self, ticket: &Ticket, outer: Option<Arc<Provenance>>) {
        self.nesting
            .get_or_init(Box::default)
            .provenance
            .get_or_init(|| Provenance::new(ticket, self.handle.as_ref(), outer));
    }

    /// It is `None` for a request that had no ticket, or has lost its slot without having been asked.
    pub(super) fn provenance(&self) -> Option<Arc<Provenance>> {
        let known = || self.nesting.get()?.provenance.get();
        if known().is_none() {
            self.remember(&self.handle.as_ref()?.ticket()?, None);
        }
        known().cloned()
    }

    /// Frees the slot after an answer, and gives what keeps the ticket current for the rest of the response.
    #[cfg(feature = "http")]
    pub(crate) fn release_early(&mut self) -> Self {
        self.provenance();
        self.finish();
        self.take()
    }

    /// How long the request waited in the queue, to the microsecond. It is zero for one that ran at once.
    pub fn waited(&self) -> Duration {
        self.wait().duration()
    }

    #[inline]
    fn wait(&self) -> Wait {
        self.handle.as_ref().map_or(Wait::default(), |handle| handle.waited)
    }

    /// The class that it runs in. An exempt request has none.
    pub(crate) fn class(&self) -> Option<Class> {
        self.handle.as_ref().map(|handle| handle.class)
    }

    /// Replaces the provisional charge with `cost` (at most 2^32), and frees the slot.
    /// Under [`Charge::SlotTime`](crate::Charge::SlotTime) the cost only feeds the metrics.
    pub fn settle(self, cost: u64) {
        if let Some(handle) = self.handle {
            handle.settle(cost);
        }
    }

    /// Erases the provisional charge, and frees the slot. For a request that did no work.
    /// Under [`Charge::SlotTime`](crate::Charge::SlotTime), the time already held stays charged.
    pub fn refund(mut self) {
        self.enter(Phase::Unused);
    }

    /// A handle that meters, settles or refunds this request without owning its slot.
    pub fn meter(&self) -> Meter {
        Meter {
            waited: self.wait(),
            target: self
                .handle
                .as_ref()
                .map(|handle| (Arc::downgrade(&handle.partition), handle.request)),
        }
    }

    /// Says that the response has begun, or gone on. From the first call the request cannot be
    /// [preempted](crate::PolicyBuilder::preemption), and the [idle timeout](crate::PolicyBuilder::idle_timeout)
    /// runs; each later call, and each [`Meter::add`], restarts it. The first call also ends the latency
    /// that a [controller](crate::capacity) sees, which otherwise ends with the permit. The HTTP layer
    /// does this for you.
    #[inline]
    pub fn progress(&self) {
        self.advance(Progress::Frame);
    }

    /// Returns whether the request still has its slot.
    #[inline]
    pub(crate) fn advance(&self, progress: Progress) -> bool {
        self.handle.as_ref().is_none_or(|handle| handle.progress(progress))
    }

    /// Completes if the slot is taken back, by preemption or the idle timeout; with both off it never
    /// does. The slot is then already another request's, so stop the work.
    ///
    /// ```
    /// # async fn run(mut permit: tower_fair_admission::Permit, work: impl Future<Output = ()>) {
    /// tokio::select! {
    ///     () = work => {}
    ///     rejection = permit.revoked() => eprintln!("{rejection}"),
    /// }
    /// # }
    /// ```
    ///
    /// # Cancel safety
    ///
    /// Dropping the future changes nothing.
    pub async fn revoked(&mut self) -> Rejection {
        let poll = |waker: &Waker| self.revocation(Some(waker)).map_or(Poll::Pending, Poll::Ready);
        *std::future::poll_fn(|cx| poll(cx.waker())).await
    }

    /// Why the slot was taken back, if it was. Otherwise `waker` is woken when it is.
    pub(crate) fn revocation(&self, waker: Option<&Waker>) -> Option<Box<Rejection>> {
        let handle = self.handle.as_ref()?;
        handle.partition.revocation(handle.request, waker)
    }

    /// Whether the slot can be taken back before the response begins.
    #[inline]
    pub(crate) fn is_preemptible(&self) -> bool {
        self.handle.as_ref().is_some_and(|handle| handle.preemptible)
    }

    /// Whether `revocation` could have anything to say now.
    #[cfg(feature = "http")]
    #[inline]
    pub(crate) fn may_be_revoked(&self) -> bool {
        self.handle.as_ref().is_some_and(RequestHandle::may_be_revoked)
    }

    /// Moves it out, to a caller who does the work.
    #[inline]
    pub(crate) fn hand_over(&mut self) -> Self {
        self.enter(Phase::Answered);
        self.take()
    }

    #[inline]
    pub(crate) fn take(&mut self) -> Self {
        std::mem::replace(self, Self::exempt())
    }

    /// Says that the work may be cancelled. From now on, dropping the permit before
    /// [`progress`](Self::progress) or [`settle`](Self::settle) means that the client has hung up, where it
    /// would otherwise count as an answer. [`adaptive`](crate::PolicyBuilder::adaptive) and
    /// [`deadline_aware`](crate::PolicyBuilder::deadline_aware) learn from that. The layers do this for you.
    ///
    /// ```
    /// # async fn run(mut permit: tower_fair_admission::Permit, work: impl Future<Output = ()>) {
    /// permit.expect_progress();
    /// work.await;
    /// permit.progress();
    /// # }
    /// ```
    #[inline]
    pub fn expect_progress(&mut self) {
        self.enter(Phase::Unanswered);
    }

    /// What the request should do before it calls the inner service.
    #[inline]
    pub(crate) fn prelude(&self) -> Prelude {
        self.handle.as_ref().map_or(Prelude::Nothing, |handle| handle.partition.blocking.prelude())
    }

    /// Reports how long the handler ran before it first awaited or ended.
    pub(crate) fn report_first_poll(&self, busy: Duration) {
        self.handle.iter().for_each(|handle| handle.partition.blocking.observe(busy));
    }

    /// Ends the latency as a response's status says. The default rule applies only under `adaptive`.
    #[cfg(feature = "http")]
    pub(crate) fn classify(&self, ending: Ending, is_default_rule: bool) {
        let Some(RequestHandle { partition, request, .. }) = &self.handle else { return };
        if !partition.shard.advance(*request, crate::scheduler::Step::Running, true) {
            partition.report(*request, |mut request, _| request.classify(ending, is_default_rule));
        }
    }

    /// Frees the slot after an answer.
    #[inline]
    pub(crate) fn finish(&mut self) {
        self.enter(Phase::Answered);
        self.handle = None;
        self.return_loan();
    }

    /// Frees the slot after an error. A request that never reached the service is refunded.
    #[inline]
    pub(crate) fn fail(&mut self) {
        if self.handle.as_ref().is_some_and(|handle| handle.phase == Phase::Unanswered) {
            self.enter(Phase::Failed);
        }
        self.handle = None;
        self.return_loan();
    }

    #[inline]
    fn enter(&mut self, phase: Phase) {
        if let Some(handle) = &mut self.handle {
            handle.phase = phase;
        }
    }
}

/// Reports what a running request costs, without owning its slot.
///
/// The HTTP layer puts one in each request's extensions. Once the cost is final, or the slot is
/// free, reports do nothing; nor do they for an exempt request, or on `Meter::default()`, which is for
/// testing a handler without the layer.
///
/// ```
/// use axum::Extension;
/// use tower_fair_admission::Meter;
///
/// async fn search(Extension(meter): Extension<Meter>) -> &'static str {
///     let rows_scanned = 5_000;
///     meter.settle(rows_scanned);
///     "found"
/// }
/// ```
#[derive(Clone, Default)]
pub struct Meter {
    target: Option<(Weak<ShardRef>, RequestRef)>,
    waited: Wait,
}

impl Meter {
    /// How long the request waited in the queue, as [`Permit::waited`] says.
    pub fn waited(&self) -> Duration {
        self.waited.duration()
    }

    /// Adds to the cost so far. Under [`Charge::Cost`](crate::Charge::Cost) it counts at once,
    /// so a long stream weighs on its tenant while it runs.
    pub fn add(&self, cost: u64) {
        self.report(|mut request, _| request.meter(cost));
    }

    /// As [`Permit::settle`], but the slot stays held. `cost` is the total, metered cost included.
    pub fn settle(&self, cost: u64) {
        self.report(|mut request, events| request.conclude_early(Outcome::Settled(cost), events));
    }

    /// As [`Permit::refund`], but the slot stays held.
    pub fn refund(&self) {
        self.report(|mut request, events| {
            request.end_latency(Ending::Void);
            request.conclude_early(Outcome::Refunded, events);
        });
    }

    /// Tells the partition's [controller](crate::capacity) that the backend timed out on this request,
    /// or refused it for lack of room. It changes no charge, and does nothing without a controller.
    ///
    /// Call it before the response's first frame,
    /// and before any refund; and only for faults that a tenant cannot cause on purpose.
    pub fn overloaded(&self) {
        self.report(|mut request, _| request.end_latency(Ending::Overloaded));
    }

    /// Says that an upstream refused this request for its rate. The request is refunded.
    ///
    /// With a `pause`, the partition starts nothing for that long, and for five minutes at most. Under
    /// [`adaptive`](crate::PolicyBuilder::adaptive) it also learns the upstream's pace, with or without a pause.
    /// Call it before the response's first frame, and only for refusals that concern all tenants.
    pub fn rate_limited(&self, pause: Option<Duration>) {
        self.report_refusal(Upstream::Shared, pause);
    }

    /// As [`rate_limited`](Self::rate_limited), for an upstream with a key for each tenant. Only this
    /// request's tenant is paused, and no pace is learned.
    pub fn tenant_rate_limited(&self, pause: Option<Duration>) {
        self.report_refusal(Upstream::PerTenant, pause);
    }

    pub(crate) fn report_refusal(&self, upstream: Upstream, pause: Option<Duration>) {
        self.report(|mut request, events| request.rate_limited(upstream, pause, events));
    }

    /// The state of its tenant's rates.
    #[cfg(feature = "http")]
    pub(crate) fn quotas(&self) -> Vec<crate::scheduler::Quota> {
        let mut quotas = Vec::new();
        self.report(|request, _| quotas = request.quotas());
        quotas
    }

    /// Keeps the slot until the guard is dropped too, for work that outlives its request: a
    /// spawned query, or an upgraded connection. While it exists, neither preemption nor the idle
    /// timeout takes the slot. It is `None` if the request holds no slot.
    ///
    /// ```
    /// # async fn long_query() {}
    /// # fn handle(meter: tower_fair_admission::Meter) {
    /// let guard = meter.guard();
    /// tokio::spawn(async move {
    ///     long_query().await;
    ///     drop(guard);
    /// });
    /// # }
    /// ```
    pub fn guard(&self) -> Option<SlotGuard> {
        SlotGuard::of(self.target.as_ref()?)
    }

    fn report(&self, report: impl FnOnce(Running, &mut Events)) {
        let Some((partition, request)) = &self.target else { return };
        if let Some(partition) = partition.upgrade() {
            partition.report(*request, report);
        }
    }
}

/// Keeps a request's slot after its permit is gone. See [`Meter::guard`].
#[must_use = "dropping the guard lets the slot go"]
pub struct SlotGuard {
    _handle: RequestHandle,
}

impl SlotGuard {
    pub(super) fn of((partition, request): &(Weak<ShardRef>, RequestRef)) -> Option<Self> {
        let (partition, request) = (partition.upgrade()?, *request);
        let held = partition.report(request, |mut request, _| request.add_guard())?;
        held.then(|| SlotGuard { _handle: RequestHandle::new(partition, request, Phase::Guarded) })
    }
}

impl fmt::Debug for Permit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let partition = self.handle.as_ref().map(|handle| &handle.partition.name);
        f.debug_struct("Permit").field("partition", &partition).finish_non_exhaustive()
    }
}

impl fmt::Debug for Meter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Meter").finish_non_exhaustive()
    }
}

impl fmt::Debug for SlotGuard {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SlotGuard").finish_non_exhaustive()
    }
}

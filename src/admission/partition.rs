//! One partition: a scheduler behind a lock, and its shards. No other code takes that lock.
//!
//! Waking a task, dropping a waker and recording a metric all run the user's code, which may panic or
//! come back here. So they happen in [`Partition::unlock`], after the lock is free. That is also the
//! one place where the timer is armed, whichever operation made a deadline appear.

use std::hash::{BuildHasher, RandomState};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::task::{Poll, Waker};

use tokio::runtime;
use tokio::time::Instant;

use super::blocking::BlockingDetector;
use super::feed::{Feed, Following, Watcher};
use super::shards::{ShardLock, Shards};
use super::signal::Signal;
use super::state::State;
use super::sync::{self, Mutex, MutexGuard};
use super::timer::Timed;
use super::waiters::{DrainKey, Taken};
use crate::adaptive::Ending;
use crate::episode::Episode;
use crate::name::Name;
use crate::policy::{Limits, Rules};
use crate::rejection::{Reason, Rejection, Verdict};
use crate::route::RouteFinder;
use crate::scheduler::{
    Admitted, Chore, Dismissal, EpisodeReport, Events, Handover, Holder, Notice, Occupancy,
    Outcome, Patience, RequestId, RequestRef, Running, Scheduler, Time,
};
use crate::telemetry::{PartitionSeries, log};
use crate::ticket::Ticket;

pub(super) struct Partition {
    pub(super) name: Arc<Name>,
    pub(super) series: PartitionSeries,
    pub(super) blocking: BlockingDetector,
    /// It is raised when a request waits or is shed, and on closing.
    pub(super) shortage: Arc<Signal>,
    pub(super) finder: Arc<RouteFinder>,
    /// The instant that is `Time::ZERO`.
    origin: Instant,
    state: Mutex<State>,
    pub(super) shards: Shards,
    /// It stays set, because a request may have been revoked before the timeout was turned off.
    has_had_idle_timeout: AtomicBool,
    this: Weak<Self>,
    /// Waiting requests need revisions even after the last `Admission` is gone.
    _watcher: Option<Arc<Watcher>>,
}

/// How a running request lets go.
#[derive(Clone, Copy)]
pub(super) struct Release {
    pub(super) holder: Holder,
    pub(super) outcome: Outcome,
    pub(super) ending: Option<Ending>,
}

impl Partition {
    pub(super) fn new(
        name: &Name,
        rules: &Arc<Rules>,
        limits: &Limits,
        finder: Arc<RouteFinder>,
        watcher: Option<Arc<Watcher>>,
    ) -> Arc<Self> {
        let seed = RandomState::new().hash_one(());
        let (scheduler, origin) =
            (Scheduler::new(rules.clone(), limits.clone(), seed), sync::now());
        let state = State::new(scheduler);
        let partition = Arc::new_cyclic(|this| Self {
            name: Arc::new(name.clone()),
            series: PartitionSeries::new(rules, name),
            origin,
            blocking: BlockingDetector::new(limits.yield_before_call),
            shortage: Arc::default(),
            finder,
            state: Mutex::new(state),
            shards: Shards::default(),
            has_had_idle_timeout: AtomicBool::new(limits.has_idle_timeout()),
            this: this.clone(),
            _watcher: watcher,
        });
        partition.refresh_limiting();
        partition
    }

    pub(super) fn now(&self) -> Time {
        self.time_at(sync::now())
    }

    pub(super) fn time_at(&self, instant: Instant) -> Time {
        Time::ZERO.plus(instant.saturating_duration_since(self.origin))
    }

    pub(super) fn describe(&self, report: &EpisodeReport) -> Episode {
        Episode::new(report, self.now(), &self.finder)
    }

    // The lock.

    /// Runs an operation that needs no time, once nothing is out on loan. It must return, not drop, any
    /// waker that it takes.
    pub(super) fn locked<R>(&self, operation: impl FnOnce(&mut State, &mut Events) -> R) -> R {
        let (mut state, mut events) = (self.lock_and_recall(), Events::default());
        let result = operation(&mut state, &mut events);
        self.unlock(state, &events);
        result
    }

    /// As `locked`, for an operation that must first see the time and what has expired.
    pub(super) fn operate<R>(&self, operation: impl FnOnce(&mut State, &mut Events) -> R) -> R {
        let now = self.now();
        self.locked(|state, events| {
            state.scheduler.tick(now, events);
            operation(state, events)
        })
    }

    /// As `locked`, for an operation on one request, which leaves the loans out.
    fn locked_beside_loans<R>(&self, operation: impl FnOnce(&mut State, &mut Events) -> R) -> R {
        let (mut state, mut events) = (self.state.lock(), Events::default());
        let result = operation(&mut state, &mut events);
        self.unlock(state, &events);
        result
    }

    pub(super) fn operate_beside_loans<R>(
        &self,
        operation: impl FnOnce(&mut State, &mut Events) -> R,
    ) -> R {
        let now = self.now();
        self.locked_beside_loans(|state, events| {
            self.shards.tick(now, state, events);
            operation(state, events)
        })
    }

    fn lock_and_recall(&self) -> MutexGuard<'_, State> {
        let mut state = self.state.lock();
        state.scheduler.lender().begin_recall();
        while state.scheduler.lender().has_loans() {
            let mut events = Events::default();
            self.shards.recall(self.now(), &mut state, &mut events);
            self.unlock(state, &events);
            self.state.let_others_in();
            state = self.state.lock();
        }
        state.scheduler.lender().end_recall();
        state
    }

    /// Repeats `step` for as long as it has more to do, and lets requests in between.
    pub(super) fn in_steps(&self, mut step: impl FnMut(&mut Scheduler, &mut Events) -> bool) {
        while self.operate(|state, events| step(&mut state.scheduler, events)) {
            self.state.let_others_in();
        }
    }

    /// Finishes the work that an operation has left for later batches.
    pub(super) fn catch_up(&self) {
        self.in_steps(|scheduler, _| scheduler.has_due_work());
    }

    fn unlock(&self, mut state: MutexGuard<'_, State>, events: &Events) {
        state.scheduler.trim();
        let is_ordinary = !state.waiters.is_drain_awaited()
            && !state.timers.would_miss(state.scheduler.next_deadline())
            && state.relabelled.is_none()
            && *state.scheduler.dropped_quotas() == 0
            && !state.scheduler.lender().must_recall();
        let Some(few) = events.as_few().filter(|_| is_ordinary) else {
            return self.unlock_fully(state, events);
        };
        let waker = events.first_wake().map(|id| state.waiters.take(id));
        drop(state);
        few.iter().for_each(|event| self.series.record(event, None));
        if let Some(waker) = waker {
            waker.wake();
        }
    }

    #[inline(never)]
    fn unlock_fully(&self, mut state: MutexGuard<'_, State>, events: &Events) {
        let State { scheduler, waiters, .. } = &mut *state;
        let mut requests = events.iter().filter_map(|event| Some(waiters.take(event.wake?)));
        // The first is kept apart, so that an operation that wakes one request allocates nothing.
        let (first, mut others) = (requests.next(), requests.collect::<Vec<_>>());
        others.extend(events.woken_calls().map(|call| waiters.take_call(call)));
        if waiters.is_drain_awaited() && scheduler.readings().occupancy() == Occupancy::default() {
            others.extend(waiters.take_draining());
        }
        let (capacity, ceiling) = (scheduler.limits().capacity, scheduler.readings().ceiling());
        let deadline = state.scheduler.next_deadline();
        let (arms, relabelled) = (state.timers.arm(deadline), state.relabelled.clone());
        let must_recall = state.scheduler.lender().must_recall();
        let dropped_quotas = std::mem::take(state.scheduler.dropped_quotas());
        drop(state);

        if dropped_quotas > 0 {
            self.series.count_dropped_quotas(dropped_quotas);
        }
        events.iter().for_each(|event| self.series.record(event, relabelled.as_deref()));
        for notice in events.notices() {
            match notice {
                Notice::Ceiling { decision, is_new } => {
                    self.series.set_ceiling(capacity, ceiling);
                    if *is_new {
                        self.series.record_decision(*decision);
                        log::ceiling_changed(&self.name, ceiling);
                    }
                }
                Notice::Episode(report) => {
                    let episode = self.describe(report);
                    let is_ongoing = episode.is_ongoing();
                    self.series.set_limiting(is_ongoing, episode.is_enforced(), is_ongoing.into());
                    log::episode(&self.name, &episode);
                }
                Notice::UnknownTier(tier) => log::unknown_tier(&self.name, tier),
                Notice::CaseMismatch { named, seen } => log::case_mismatch(&self.name, named, seen),
            }
        }
        first.into_iter().chain(others).for_each(Taken::wake);
        arms.into_iter().for_each(|arm| arm.finish(&self.this));
        if must_recall {
            self.locked(|_, _| {});
        }
    }

    // One request.

    /// Takes a request to the scheduler, which may then lend to the shard. One that cannot wait is collected.
    #[inline(never)]
    pub(super) fn arrive(
        &self,
        shard: &ShardLock,
        ticket: &Ticket,
        patience: Patience,
    ) -> Result<(RequestRef, Option<Admitted>), Verdict> {
        let attempt = |state: &mut State, events: &mut Events| {
            Some(state.scheduler.arrive(ticket, patience, events)?.map(|request| {
                shard.borrow(request.id, ticket, state);
                let is_due = patience == Patience::NowOrNever;
                (request, is_due.then(|| self.collect(state, request.id, events)).flatten())
            }))
        };
        self.operate_beside_loans(attempt)
            .or_else(|| self.operate(attempt))
            .expect("nothing is out on loan")
    }

    pub(super) fn refuse(&self, ticket: &Ticket, reason: Reason) -> Box<Rejection> {
        let verdict = self
            .operate_beside_loans(|state, events| state.scheduler.refuse(ticket, reason, events));
        self.rejection(verdict, ticket.tenant.clone())
    }

    /// The id of a request that has not ended. If a shard has it, the scheduler takes it over.
    fn id_of(&self, request: RequestRef, state: &mut State) -> RequestId {
        match request.shard() {
            None => request.id,
            Some(_) => self.shards.resolve(request, state).expect("its owner has not let go"),
        }
    }

    /// Reports on a request through the scheduler, unless it has ended.
    pub(super) fn report<R>(
        &self,
        request: RequestRef,
        report: impl FnOnce(Running, &mut Events) -> R,
    ) -> Option<R> {
        self.operate_beside_loans(|state, events| {
            let id = self.shards.resolve(request, state)?;
            Some(report(state.scheduler.running(id), events))
        })
    }

    /// The slots in flight plus the requests waiting.
    pub(super) fn demand(&self) -> usize {
        self.locked_beside_loans(|state, _| {
            let Occupancy { in_flight, queued } = state.scheduler.readings().occupancy();
            in_flight + queued + self.shards.in_flight(state)
        })
    }

    pub(super) fn rejection(&self, verdict: Verdict, tenant: Name) -> Box<Rejection> {
        Box::new(self.unboxed_rejection(verdict, tenant))
    }

    pub(super) fn unboxed_rejection(&self, verdict: Verdict, tenant: Name) -> Rejection {
        let rejection =
            Rejection { verdict, tenant, partition: self.name.clone(), waited_micros: 0 };
        log::rejected(&rejection);
        if matches!(verdict.reason, Reason::QueueFull | Reason::TimedOut) {
            self.shortage.raise();
        }
        rejection
    }

    fn dismissed(&self, Dismissal { verdict, tenant, waited }: Dismissal) -> Box<Rejection> {
        let mut rejection = self.rejection(verdict, tenant);
        rejection.waited_micros = waited.duration().as_micros().try_into().unwrap_or(u32::MAX);
        rejection
    }

    /// Collects the request's slot, if it has been granted one.
    pub(super) fn collect(
        &self,
        state: &mut State,
        id: RequestId,
        events: &mut Events,
    ) -> Option<Admitted> {
        let admitted @ Admitted { event, .. } = state.scheduler.collect(id)?;
        events.push(event.kind, event.labels);
        Some(admitted)
    }

    /// Polls a request that has had no outcome yet. After an error the request is gone.
    pub(super) fn poll(
        &self,
        request: RequestRef,
        waker: &Waker,
    ) -> Poll<Result<Admitted, Box<Rejection>>> {
        self.look(request, waker, false)
    }

    fn look(
        &self,
        request: RequestRef,
        waker: &Waker,
        has_ticked: bool,
    ) -> Poll<Result<Admitted, Box<Rejection>>> {
        let (mut state, mut events) = (self.state.lock(), Events::default());
        let id = self.id_of(request, &mut state);
        let Some(admitted) = self.collect(&mut state, id, &mut events) else {
            return self.poll_ungranted(state, request, id, waker, has_ticked);
        };
        self.unlock(state, &events);
        Poll::Ready(Ok(admitted))
    }

    #[inline(never)]
    fn poll_ungranted(
        &self,
        mut state: MutexGuard<'_, State>,
        request: RequestRef,
        id: RequestId,
        waker: &Waker,
        has_ticked: bool,
    ) -> Poll<Result<Admitted, Box<Rejection>>> {
        let mut events = Events::default();
        if let Some(dismissal) = state.scheduler.take_rejection(id) {
            drop(state);
            return Poll::Ready(Err(self.dismissed(dismissal)));
        }
        // The timer task may not have had its turn yet, so look at the clock here too. A first poll
        // comes straight after the arrival's own look, and can leave it to a running timer.
        let is_timed = state.timers.are_running();
        if !has_ticked && (state.waiters.contains(id) || !is_timed) {
            let now = self.now();
            if state.scheduler.next_deadline() <= now {
                // Without its waker, the request is not woken for what it is about to see.
                let _old = state.waiters.take(id);
                self.shards.tick(now, &mut state, &mut events);
                self.unlock(state, &events);
                return self.look(request, waker, true);
            }
        }
        let _old = state.waiters.insert(id, waker);
        state.timers.add_current_runtime();
        let must_go_on = !is_timed && state.scheduler.has_due_work();
        self.unlock(state, &events);
        self.shortage.raise();
        if must_go_on {
            waker.wake_by_ref();
        }
        Poll::Pending
    }

    pub(super) fn cancel(&self, request: RequestRef) {
        let _old = self.operate_beside_loans(|state, events| {
            let id = self.id_of(request, state);
            // It comes first, so that in a long queue this cache miss and the request's overlap.
            let waker = state.waiters.take(id);
            state.scheduler.cancel(id, events);
            waker
        });
    }

    #[cfg(feature = "http")]
    pub(super) fn displace(&self, request: RequestRef) {
        self.operate_beside_loans(|state, events| {
            let id = self.id_of(request, state);
            state.scheduler.displace(id, events);
        });
    }

    pub(super) fn release(
        &self,
        request: RequestRef,
        Release { holder, outcome, ending }: Release,
    ) {
        let _old = self.operate_beside_loans(|state, events| {
            let id = self.id_of(request, state);
            let State { scheduler, waiters, .. } = state;
            let mut request = scheduler.running(id);
            if let Some(ending) = ending {
                request.end_latency(ending);
            }
            if outcome != Outcome::Unsettled {
                request.conclude(outcome, events);
            }
            request.release(holder, events);
            (holder == Holder::Permit).then(|| waiters.take(id))
        });
    }

    /// Whether a request whose response has begun may have been revoked.
    pub(super) fn may_revoke_idle(&self) -> bool {
        self.has_had_idle_timeout.load(Relaxed)
    }

    /// Notes that the response has begun or gone on. Returns whether the request still has its slot.
    pub(super) fn progress(&self, request: RequestRef, ends_latency: bool) -> bool {
        self.locked_beside_loans(|state, events| {
            let id = self.id_of(request, state);
            let is_timed = ends_latency && state.scheduler.running(id).is_timed();
            let can_go_idle = state.scheduler.limits().has_idle_timeout();
            if is_timed || can_go_idle {
                self.shards.tick(self.now(), state, events);
            }
            if is_timed {
                state.scheduler.running(id).end_latency(Ending::Responded);
            }
            if can_go_idle && !state.timers.are_running() {
                state.timers.add_current_runtime();
            }
            state.scheduler.running(id).progress()
        })
    }

    /// Why the request lost its slot, if it has. Otherwise `waker` is woken when it does.
    pub(super) fn revocation(
        &self,
        request: RequestRef,
        waker: Option<&Waker>,
    ) -> Option<Box<Rejection>> {
        let (dismissal, _old) = self.locked_beside_loans(|state, _| {
            let id = self.id_of(request, state);
            let old = waker.map(|waker| {
                let old = state.waiters.insert(id, waker);
                state.timers.add_current_runtime();
                old
            });
            (state.scheduler.dismissal(id), old)
        });
        dismissal.map(|dismissal| self.dismissed(dismissal))
    }

    // The partition as a whole.

    /// The caller must then `follow` the feed, which puts any new capacity to use.
    pub(super) fn reconfigure(&self, rules: &Arc<Rules>, limits: &Limits) {
        self.has_had_idle_timeout.fetch_or(limits.has_idle_timeout(), Relaxed);
        self.blocking.switch(limits.yield_before_call);
        let relabelled = self.series.relabel(rules).map(Arc::new);
        let (_old_series, (mut chore, _old_rules)) = self.locked(|state, _| {
            if limits.has_idle_timeout() {
                state.timers.add_current_runtime();
            }
            let old_series = std::mem::replace(&mut state.relabelled, relabelled);
            (
                old_series,
                Chore::reconfigure(&mut state.scheduler, rules.clone(), limits.clone(), self.now()),
            )
        });
        self.in_steps(|scheduler, events| chore.step(scheduler, events));
        self.refresh_limiting();
    }

    /// Counts what has been used of the rates in a partition that this one replaces.
    pub(super) fn inherit_rates(&self, old: &Self) {
        let (mut handover, mut has_more) = (Handover::default(), true);
        while has_more {
            has_more = old.operate(|state, _| handover.read(&mut state.scheduler));
            self.operate(|state, _| handover.write(&mut state.scheduler));
        }
    }

    /// The series of episodes exist under `adaptive` before there is one, so that the first is a rise.
    pub(super) fn refresh_limiting(&self) {
        let state = self.locked(|State { scheduler, .. }, _| {
            let Limits { adaptive, observe, .. } = *scheduler.limits();
            adaptive.then(|| (scheduler.readings().is_in_episode(), !observe))
        });
        if let Some((is_limiting, is_enforced)) = state {
            self.series.set_limiting(is_limiting, is_enforced, 0);
        }
    }

    /// Registers every series again, and sets the gauges. Callers hold the registry's feed.
    pub(super) fn refresh_metrics(&self) {
        self.series.register_again();
        let rules = self.locked(|state, _| state.scheduler.readings().rules().clone());
        let relabelled = self.series.relabel(&rules).map(Arc::new);
        let (_old, following, classes, capacity, ceiling) = self.operate(|state, _| {
            let (old, scheduler) =
                (std::mem::replace(&mut state.relabelled, relabelled), &mut state.scheduler);
            (
                old,
                state.following,
                scheduler.readings().classes(),
                scheduler.limits().capacity,
                scheduler.readings().ceiling(),
            )
        });
        self.series.set_occupancy(classes);
        self.series.set_ceiling(capacity, ceiling);
        following.set_gauges(&Following::default(), &self.series, sync::now());
        self.refresh_limiting();
    }

    /// Works out the ceiling afresh. Callers hold the registry's feed, so gauges are set in order.
    pub(super) fn follow(&self, feed: Option<&Feed>) {
        let now = sync::now();
        let (before, after, capacity, old_ceiling, ceiling) = self.operate(|state, events| {
            let (before, old_ceiling) = (state.following, state.scheduler.readings().ceiling());
            state.following = before.update(feed, &self.name, now);
            let (scheduler, after) = (&mut state.scheduler, state.following);
            scheduler.set_ceiling(after.ceiling(scheduler.limits().fallback), events);
            (
                before,
                after,
                scheduler.limits().capacity,
                old_ceiling,
                scheduler.readings().ceiling(),
            )
        });
        self.catch_up();
        self.series.set_ceiling(capacity, ceiling);
        if ceiling != old_ceiling {
            log::ceiling_changed(&self.name, ceiling);
        }
        after.report_change(&before, &self.name, ceiling, &self.series, now);
    }

    pub(super) fn is_drained(&self) -> bool {
        self.operate(|state, _| state.scheduler.readings().occupancy() == Occupancy::default())
    }

    /// Completes once the partition has been empty at some moment.
    pub(super) async fn drained(&self) {
        let mut waiting = AwaitingDrain { partition: self, key: None };
        std::future::poll_fn(|cx| {
            let waker = cx.waker().clone();
            let (is_drained, _old) = self.locked(|state, _| {
                let old = waiting.key.take().map(|key| state.waiters.cancel_drain(key));
                if matches!(old, Some(None)) {
                    return (true, Some(Taken::new(Some(waker))));
                }
                waiting.key = Some(state.waiters.await_drain(waker));
                state.timers.add_current_runtime();
                (false, old.flatten())
            });
            if is_drained { Poll::Ready(()) } else { Poll::Pending }
        })
        .await;
    }
}

struct AwaitingDrain<'a> {
    partition: &'a Partition,
    key: Option<DrainKey>,
}

impl Drop for AwaitingDrain<'_> {
    fn drop(&mut self) {
        let _old =
            self.key.map(|key| self.partition.locked(|state, _| state.waiters.cancel_drain(key)));
    }
}

impl Timed for Partition {
    fn on_timer(&self, runtime: runtime::Id, waker: &Waker) -> Option<Instant> {
        let (wake_at, _old) = self.operate_beside_loans(|state, _| {
            let deadline = state.scheduler.next_deadline();
            let wake_at = self.origin.checked_add(deadline.since(Time::ZERO));
            let wake_at = wake_at.filter(|_| deadline != Time::NEVER);
            (wake_at, state.timers.reschedule(runtime, deadline, waker))
        });
        if wake_at.is_some_and(|at| at <= sync::now()) {
            self.state.let_others_in();
        }
        wake_at
    }

    fn on_runtime_shutdown(&self, runtime: runtime::Id) {
        let _old = self.locked(|state, _| state.timers.remove(runtime));
    }
}

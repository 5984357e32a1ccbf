//! One partition: a scheduler behind a lock, and the wakers and metrics that act on its decisions.

use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::task::Waker;
use std::time::Duration;

use tokio::sync::Notify;
use tokio::time::Instant;

use super::feed::{Following, Watcher};
use super::stopwatch::Stopwatch;
use super::sync::{self, Mutex, MutexGuard};
use super::timer::Timers;
use crate::decision::Decision;
use crate::name::Name;
use crate::policy::{Limits, Rules};
use crate::rejection::{Rejection, Verdict};
use crate::scheduler::{Cursor, Event, Events, RequestId, Scheduler, Time};
use crate::telemetry::{NamedSeries, PartitionSeries, log};

pub(super) struct Partition {
    pub(super) name: Arc<Name>,
    pub(super) series: PartitionSeries,
    /// The instant that is `Time::ZERO`.
    pub(super) origin: Instant,
    pub(super) stopwatch: Stopwatch,
    state: Mutex<State>,
    drained: Notify,
    /// Waiting requests need revisions even after the last `Admission` is gone.
    _watcher: Option<Arc<Watcher>>,
}

pub(super) struct State {
    pub(super) scheduler: Scheduler,
    pub(super) wakers: Wakers,
    pub(super) timers: Timers,
    pub(super) following: Following,
    /// The latest, while a controller runs.
    pub(super) decision: Option<Decision>,
    named_series: Option<Arc<NamedSeries>>,
    pub(super) drain_is_awaited: bool,
}

/// The waker of each request whose future is pending, by the request's index.
#[derive(Default)]
pub(super) struct Wakers(Vec<Option<Waker>>);

impl Wakers {
    #[inline]
    pub(super) fn is_set(&self, id: RequestId) -> bool {
        self.0.get(id.index()).is_some_and(Option::is_some)
    }

    /// Returns any waker that this replaces, to be dropped outside the lock.
    #[inline]
    pub(super) fn set(&mut self, id: RequestId, waker: &Waker) -> Option<Waker> {
        if self.0.len() <= id.index() {
            self.0.resize(id.index() + 1, None);
        }
        match &mut self.0[id.index()] {
            Some(current) if current.will_wake(waker) => None,
            slot => slot.replace(waker.clone()),
        }
    }

    #[inline]
    pub(super) fn take(&mut self, id: RequestId) -> Option<Waker> {
        self.0.get_mut(id.index())?.take()
    }
}

impl Partition {
    pub(super) fn new(
        name: &Name,
        rules: &Arc<Rules>,
        limits: &Limits,
        watcher: Option<Arc<Watcher>>,
    ) -> Self {
        let series = PartitionSeries::new(&rules.name, name);
        let state = State {
            scheduler: Scheduler::new(
                rules.clone(),
                limits.clone(),
                RandomState::new().hash_one(()),
            ),
            wakers: Wakers::default(),
            timers: Timers::default(),
            following: Following::default(),
            decision: None,
            named_series: series.named(rules).map(Arc::new),
            drain_is_awaited: false,
        };
        Self {
            name: Arc::new(name.clone()),
            series,
            origin: sync::now(),
            stopwatch: Stopwatch::new(),
            state: Mutex::new(state),
            drained: Notify::new(),
            _watcher: watcher,
        }
    }

    #[inline]
    pub(super) fn now(&self) -> Time {
        self.time_at(sync::now())
    }

    #[inline]
    pub(super) fn time_at(&self, instant: Instant) -> Time {
        Time::ZERO.plus(instant.saturating_duration_since(self.origin))
    }

    /// Runs `operation` under the lock, and acts on what it decided once the lock is free.
    ///
    /// Waking a task, dropping a waker and recording a metric can all run the user's code, which
    /// may come back here. So `operation` must return, not drop, any waker that it takes.
    #[inline]
    pub(super) fn locked<R>(&self, operation: impl FnOnce(&mut State, &mut Events) -> R) -> R {
        self.go_on(self.lock(), operation)
    }

    /// For a step that may get by without [`Events`]. See `locked` for what it must not do.
    #[inline]
    pub(super) fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock()
    }

    /// As `locked`, with the lock already taken.
    #[inline]
    pub(super) fn go_on<R>(
        &self,
        mut state: MutexGuard<'_, State>,
        operation: impl FnOnce(&mut State, &mut Events) -> R,
    ) -> R {
        let mut events = Events::default();
        let result = operation(&mut state, &mut events);
        self.unlock(state, &events);
        result
    }

    /// Ends a step that had one event, and wakes nobody. Inlined, it records only that kind of event.
    #[inline(always)]
    pub(super) fn unlock_after(&self, state: MutexGuard<'_, State>, event: Event) {
        if state.named_series.is_some() {
            return self.go_on(state, |_, events| events.push(event));
        }
        drop(state);
        self.series.record(&event, None);
    }

    fn unlock(&self, mut state: MutexGuard<'_, State>, events: &Events) {
        state.scheduler.end();
        let drained = state.drain_is_awaited && state.scheduler.is_drained();
        match events.as_few() {
            Some((few, wake)) if !drained => {
                let waker = wake.and_then(|id| state.wakers.take(id));
                let named_series = if few.is_empty() { None } else { state.named_series.clone() };
                drop(state);
                few.iter().for_each(|event| self.series.record(event, named_series.as_deref()));
                if let Some(waker) = waker {
                    waker.wake();
                }
            }
            _ => self.unlock_and_wake_all(state, events, drained),
        }
    }

    #[cold]
    fn unlock_and_wake_all(
        &self,
        mut state: MutexGuard<'_, State>,
        events: &Events,
        drained: bool,
    ) {
        let wakers: Vec<_> =
            events.iter().filter_map(|event| state.wakers.take(event.wake?)).collect();
        let named_series = state.named_series.clone();
        state.drain_is_awaited &= !drained;
        drop(state);

        events.iter().for_each(|event| self.series.record(event, named_series.as_deref()));
        wakers.into_iter().for_each(Waker::wake);
        if drained {
            self.drained.notify_waiters();
        }
    }

    /// As `locked`, for an operation that must first see the time and what has expired.
    #[inline]
    pub(super) fn operate<R>(&self, operation: impl FnOnce(&mut State, &mut Events) -> R) -> R {
        self.locked(|state, events| {
            state.scheduler.begin(|| self.now(), events);
            operation(state, events)
        })
    }

    pub(super) fn rejection(&self, verdict: Verdict, tenant: Name) -> Rejection {
        let rejection = Rejection { verdict, tenant, partition: self.name.clone() };
        log::rejected(&rejection);
        rejection
    }

    /// The caller must then apply the feed, which puts any new capacity to use.
    pub(super) fn reconfigure(&self, rules: &Arc<Rules>, limits: &Limits) {
        let named_series = self.series.named(rules).map(Arc::new);
        // Not `operate`: events from before the change would be counted under the new labels.
        let replaced = self.locked(|state, _| {
            let old_series = std::mem::replace(&mut state.named_series, named_series);
            (old_series, state.scheduler.reconfigure(rules.clone(), limits.clone(), self.now()))
        });
        drop(replaced);
        let mut cursor = Cursor::default();
        self.in_steps(|scheduler| scheduler.reweigh_step(&mut cursor));
    }

    /// Repeats `step` under the lock for as long as it has more to do.
    pub(super) fn in_steps(&self, mut step: impl FnMut(&mut Scheduler) -> bool) {
        while self.locked(|state, events| {
            state.scheduler.begin_at(self.now(), events);
            step(&mut state.scheduler)
        }) {
            // The lock is not fair: without a pause, this thread would have it back before a
            // blocked request had woken up to take it.
            std::thread::sleep(Duration::from_micros(20));
        }
    }

    pub(super) fn is_drained(&self) -> bool {
        self.operate(|state, _| state.scheduler.is_drained())
    }

    pub(super) async fn drained(&self) {
        // Made first, so that it sees a notification that comes before it is polled.
        let notified = self.drained.notified();
        self.operate(|state, _| state.drain_is_awaited = true);
        notified.await;
    }
}

//! A partition's shards, each behind a lock of its own.
//!
//! A shard's lock may be taken while the partition's is held, and never the other way round. Metrics are
//! recorded after it is free.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use super::state::State;
use super::sync::{Mutex, MutexGuard};
use crate::scheduler::{Events, Labels, RequestId, RequestRef, SHARDS, Shard, Step, Time};
use crate::telemetry::NamedSeries;
use crate::ticket::Ticket;

/// The series of a policy that has replaced the first. The outer count is one shard's own, so that cloning
/// it touches no shared memory.
#[derive(Clone, Default)]
#[expect(clippy::redundant_allocation)]
pub(super) struct Relabelled(Option<Arc<Arc<NamedSeries>>>);

impl Relabelled {
    #[inline]
    pub(super) fn series(&self) -> Option<&NamedSeries> {
        self.0.as_deref().map(|named| &**named)
    }
}

struct Local {
    shard: Shard,
    relabelled: Relabelled,
}

/// Processors fetch cache lines in pairs, and no two shards may share a pair.
#[repr(align(128))]
pub(super) struct ShardLock {
    number: usize,
    /// A hint that spares a saturated partition the lock of a closed shard.
    is_lent_to: AtomicBool,
    local: Mutex<Local>,
}

impl ShardLock {
    #[inline]
    fn operate<R>(
        &self,
        operation: impl FnOnce(&mut Shard) -> Option<R>,
    ) -> Option<(R, Relabelled)> {
        let mut local = self.local.lock();
        Some((operation(&mut local.shard)?, local.relabelled.clone()))
    }

    #[inline]
    pub(super) fn start(
        &self,
        ticket: &Ticket,
        now: impl FnOnce() -> Time,
    ) -> Option<(RequestRef, Labels)> {
        self.is_lent_to.load(Relaxed).then(|| self.local.lock().shard.start(ticket, now))?
    }

    // Each of the following does nothing for a request that is not here.

    #[inline]
    pub(super) fn collect(&self, request: RequestRef) -> Option<((Labels, u64), Relabelled)> {
        request.shard().and_then(|_| self.operate(|shard| shard.collect(request)))
    }

    pub(super) fn ticket(&self, request: RequestRef) -> Option<Ticket> {
        request.shard().and_then(|_| self.local.lock().shard.running_ticket(request))
    }

    pub(super) fn advance(&self, request: RequestRef, step: Step, is_answered: bool) -> bool {
        request
            .shard()
            .and_then(|_| self.local.lock().shard.advance(request, step, is_answered))
            .is_some()
    }

    #[inline]
    pub(super) fn finish(
        &self,
        request: RequestRef,
        cost: Option<u64>,
        is_hang_up: bool,
        now: impl FnOnce() -> Time,
    ) -> Option<((Labels, u64), Relabelled)> {
        request
            .shard()
            .and_then(|_| self.operate(|shard| shard.finish(request, cost, is_hang_up, now)))
    }

    /// Borrows after a request of this shard's threads has had to come to the scheduler.
    pub(super) fn borrow(&self, id: RequestId, ticket: &Ticket, state: &mut State) {
        if !state.scheduler.lender().may_lend(id, ticket) {
            return;
        }
        let mut local = self.local.lock();
        state.scheduler.lender().lend(&mut local.shard, id, ticket);
        if !self.is_lent_to.load(Relaxed)
            && state.scheduler.lender().borrowers().any(|it| it == self.number)
        {
            local.relabelled = Relabelled(state.relabelled.clone().map(Arc::new));
            self.is_lent_to.store(true, Relaxed);
        }
    }
}

/// A shard is made when a thread first uses it. The other methods need the partition's lock.
#[derive(Default)]
pub(super) struct Shards([OnceLock<Arc<ShardLock>>; SHARDS]);

impl Shards {
    pub(super) fn get(&self, number: usize) -> Arc<ShardLock> {
        let local =
            || Mutex::new(Local { shard: Shard::new(number), relabelled: Relabelled::default() });
        let new =
            || Arc::new(ShardLock { number, is_lent_to: AtomicBool::new(false), local: local() });
        self.0[number].get_or_init(new).clone()
    }

    fn lock(&self, number: usize) -> Option<MutexGuard<'_, Local>> {
        Some(self.0[number].get()?.local.lock())
    }

    /// The request's id in the scheduler, which takes it over from its shard if need be. It is `None` if
    /// the request has ended.
    pub(super) fn resolve(&self, request: RequestRef, state: &mut State) -> Option<RequestId> {
        if let Some(mut local) = request.shard().and_then(|number| self.lock(number)) {
            state.scheduler.lender().take_over(&mut local.shard, request);
        }
        state.scheduler.resolve(request)
    }

    /// Ticks the scheduler, with the shards' counts if it needs them.
    #[inline]
    pub(super) fn tick(&self, now: Time, state: &mut State, events: &mut Events) {
        let mut lender = state.scheduler.lender();
        if lender.needs_counts(now) {
            for mut local in lender.borrowers().filter_map(|number| self.lock(number)) {
                lender.count(&mut local.shard);
            }
        }
        state.scheduler.tick(now, events);
    }

    /// Takes one batch of loans back.
    pub(super) fn recall(&self, now: Time, state: &mut State, events: &mut Events) {
        let mut lender = state.scheduler.lender();
        let Some(lock) = lender.borrowers().find_map(|number| self.0[number].get()) else { return };
        let mut local = lock.local.lock();
        lock.is_lent_to.store(false, Relaxed);
        lender.recall(&mut local.shard, now, events);
        if local.shard.running() == 0 {
            // The partition keeps these series until the recall is over, so no user code runs here.
            local.relabelled = Relabelled::default();
        }
    }

    pub(super) fn in_flight(&self, state: &mut State) -> usize {
        let borrowers = state.scheduler.lender().borrowers().filter_map(|number| self.lock(number));
        borrowers.map(|local| local.shard.running()).sum()
    }
}

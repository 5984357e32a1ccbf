//! Locks and the clock. The unit tests swap in loom's, to explore every interleaving.

#[cfg(test)]
use loom::sync as primitives;
#[cfg(not(test))]
use std::sync as primitives;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{PoisonError, TryLockError};

pub(super) use primitives::MutexGuard;

/// Spins between attempts, before the thread sleeps: some microseconds in all. To loom they would
/// only be more interleavings of the same thing.
const BACKOFF: &[u32] = if cfg!(test) { &[] } else { &[32, 64, 128, 256] };

/// How often a long task yields its processor to a thread that is about to take the lock.
const MAX_YIELDS: usize = if cfg!(test) { 0 } else { 1000 };

/// A mutex that ignores poison, because `Drop` must release a slot even while unwinding.
pub(super) struct Mutex<T> {
    inner: primitives::Mutex<T>,
    /// How often a thread has gone to sleep for the lock, and how often such a thread has then got it.
    blocked: AtomicUsize,
    unblocked: AtomicUsize,
}

impl<T> Mutex<T> {
    pub(super) fn new(value: T) -> Self {
        let inner = primitives::Mutex::new(value);
        Self { inner, blocked: AtomicUsize::new(0), unblocked: AtomicUsize::new(0) }
    }

    #[inline]
    pub(super) fn lock(&self) -> MutexGuard<'_, T> {
        self.try_lock().unwrap_or_else(|| self.lock_after_backoff())
    }

    #[inline]
    fn try_lock(&self) -> Option<MutexGuard<'_, T>> {
        match self.inner.try_lock() {
            Ok(guard) => Some(guard),
            Err(TryLockError::Poisoned(poisoned)) => Some(poisoned.into_inner()),
            Err(TryLockError::WouldBlock) => None,
        }
    }

    /// A scheduler's state spans many cache lines, and each change of hands moves them to another
    /// core. Standing back lets the holder get through a few operations while it has them, which on
    /// two saturated cores gave half as much throughput again.
    #[cold]
    fn lock_after_backoff(&self) -> MutexGuard<'_, T> {
        for &pauses in BACKOFF {
            (0..pauses).for_each(|_| std::hint::spin_loop());
            if let Some(guard) = self.try_lock() {
                return guard;
            }
        }
        self.blocked.fetch_add(1, Relaxed);
        let guard = self.inner.lock().unwrap_or_else(PoisonError::into_inner);
        self.unblocked.fetch_add(1, Relaxed);
        guard
    }

    /// Call it between the steps of a long task. The lock is not fair, so without this the task would
    /// have it back before a blocked thread had woken up. With no thread blocked, it returns at once.
    pub(super) fn let_others_in(&self) {
        let blocked = self.blocked.load(Relaxed);
        let is_served = || self.unblocked.load(Relaxed).wrapping_sub(blocked) as isize >= 0;
        (0..MAX_YIELDS).take_while(|_| !is_served()).for_each(|_| std::thread::yield_now());
    }
}

#[cfg(not(test))]
#[inline]
pub(super) fn now() -> tokio::time::Instant {
    tokio::time::Instant::now()
}

/// A number for the current thread. Threads take them in turn, so that a pool's threads get different ones.
#[cfg(not(test))]
#[inline]
pub(super) fn shard() -> usize {
    static NEXT: AtomicUsize = AtomicUsize::new(0);
    thread_local!(static NUMBER: usize = NEXT.fetch_add(1, Relaxed));
    NUMBER.with(|&number| number)
}

#[cfg(test)]
pub(super) use super::races::{now, shard};

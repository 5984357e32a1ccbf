//! Locks and the clock. The unit tests swap in loom's, to explore every interleaving.

#[cfg(test)]
use loom::sync as primitives;
#[cfg(not(test))]
use std::sync as primitives;
use std::sync::{PoisonError, TryLockError};

pub(super) use primitives::MutexGuard;

/// Spins between attempts, before the thread sleeps: some microseconds in all. To loom they would
/// only be more interleavings of the same thing.
const BACKOFF: &[u32] = if cfg!(test) { &[] } else { &[32, 64, 128, 256] };

/// A mutex that ignores poison, because `Drop` must release a slot even while unwinding.
pub(super) struct Mutex<T>(primitives::Mutex<T>);

impl<T> Mutex<T> {
    pub(super) fn new(value: T) -> Self {
        Self(primitives::Mutex::new(value))
    }

    #[inline]
    pub(super) fn lock(&self) -> MutexGuard<'_, T> {
        self.try_lock().unwrap_or_else(|| self.lock_after_backoff())
    }

    #[inline]
    fn try_lock(&self) -> Option<MutexGuard<'_, T>> {
        match self.0.try_lock() {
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
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[cfg(not(test))]
#[inline]
pub(super) fn now() -> tokio::time::Instant {
    tokio::time::Instant::now()
}

#[cfg(test)]
pub(super) use super::races::now;

//! Locks and the clock. The unit tests swap in loom's, to explore every interleaving.

#[cfg(test)]
use loom::sync as primitives;
#[cfg(not(test))]
use std::sync as primitives;
use std::sync::PoisonError;

pub(super) use primitives::MutexGuard;

/// A mutex that ignores poison, because `Drop` must release a slot even while unwinding.
pub(super) struct Mutex<T>(primitives::Mutex<T>);

impl<T> Mutex<T> {
    pub(super) fn new(value: T) -> Self {
        Self(primitives::Mutex::new(value))
    }

    #[inline]
    pub(super) fn lock(&self) -> MutexGuard<'_, T> {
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

//! Whether handlers keep the runtime's thread for long, under the `yield_before_call` setting.
//!
//! Such a handler ends before the next request is even read, so the queue forms in the runtime, where
//! nothing is fair. Yielding first lets the runtime hand over every request that has arrived.

use std::cell::Cell;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::Duration;

/// A handler that runs this long without awaiting costs far more than a yield does.
const LONG_POLL: Duration = Duration::from_micros(100);
/// After such a handler, requests yield until this many in a row have been short.
const MEMORY: u32 = 64;
/// While none yields, one request in this many is timed.
const SAMPLING: u8 = 32;
const OFF: u32 = u32::MAX;

/// What a request should do before it calls the inner service.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Prelude {
    Nothing,
    Time,
    YieldAndTime,
}

/// It holds how many more requests should yield, or `OFF`. A lost update costs one yield at most.
pub(super) struct BlockingDetector(AtomicU32);

impl BlockingDetector {
    pub(super) fn new(is_on: bool) -> Self {
        Self(AtomicU32::new(if is_on { MEMORY } else { OFF }))
    }

    pub(super) fn switch(&self, is_on: bool) {
        self.0.store(if is_on { MEMORY } else { OFF }, Relaxed);
    }

    #[inline]
    pub(super) fn prelude(&self) -> Prelude {
        thread_local!(static CALLS: Cell<u8> = const { Cell::new(0) });
        match self.0.load(Relaxed) {
            OFF => Prelude::Nothing,
            0 if CALLS.replace(CALLS.get().wrapping_add(1)) % SAMPLING != 0 => Prelude::Nothing,
            0 => Prelude::Time,
            _ => Prelude::YieldAndTime,
        }
    }

    /// `busy` is how long a handler ran before it first awaited or ended.
    pub(super) fn observe(&self, busy: Duration) {
        _ = self.0.fetch_update(Relaxed, Relaxed, |left| match left {
            OFF => None,
            _ if busy >= LONG_POLL => Some(MEMORY),
            _ => left.checked_sub(1),
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn requests_yield_from_a_long_poll_until_many_short_ones() {
        let detector = BlockingDetector::new(true);
        let yields = || detector.prelude() == Prelude::YieldAndTime;
        (0..MEMORY).for_each(|_| detector.observe(LONG_POLL / 2));
        assert!(!yields());
        assert_eq!((0..320).filter(|_| detector.prelude() == Prelude::Time).count(), 10);
        detector.observe(LONG_POLL);
        assert!(yields());
        detector.switch(false);
        detector.observe(LONG_POLL);
        assert!(!yields());
    }
}

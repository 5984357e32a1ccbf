//! The wakers of pending requests, and of the tasks that wait for the partition to drain.

use std::task::Waker;

use crate::scheduler::{CallId, RequestId, SideTable};
use crate::unwind::contain;

/// A waker that has been taken out, to be woken or dropped once the lock is free. Both run the
/// user's code, so a panic in either is contained.
#[must_use = "drop it after the lock is free"]
#[derive(Default)]
pub(super) struct Taken(Option<Waker>);

impl Taken {
    pub(super) fn new(waker: Option<Waker>) -> Self {
        Self(waker)
    }

    pub(super) fn wake(mut self) {
        if let Some(waker) = self.0.take() {
            contain(|| waker.wake());
        }
    }
}

impl Drop for Taken {
    fn drop(&mut self) {
        if let Some(waker) = self.0.take() {
            contain(|| drop(waker));
        }
    }
}

/// Identifies one call of `drained`.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct DrainKey(u64);

/// Invariant: a request's waker is removed before the request's id is reused.
#[derive(Default)]
pub(super) struct Waiters {
    requests: SideTable<Waker>,
    /// Those of a dispatcher's calls.
    calls: SideTable<Waker>,
    draining: Vec<(DrainKey, Waker)>,
    last_key: u64,
}

impl Waiters {
    pub(super) fn contains(&self, id: RequestId) -> bool {
        self.requests.get(id).is_some()
    }

    /// Returns the waker that this replaces. If cloning `waker` panics, nothing has changed.
    pub(super) fn insert(&mut self, id: RequestId, waker: &Waker) -> Taken {
        match self.requests.get(id) {
            Some(current) if current.will_wake(waker) => Taken(None),
            _ => Taken(self.requests.insert(id, waker.clone())),
        }
    }

    pub(super) fn take(&mut self, id: RequestId) -> Taken {
        Taken(self.requests.take(id))
    }

    /// The call must have no waker.
    pub(super) fn insert_call(&mut self, id: CallId, waker: &Waker) {
        self.calls.insert(id, waker.clone());
    }

    pub(super) fn take_call(&mut self, id: CallId) -> Taken {
        Taken(self.calls.take(id))
    }

    pub(super) fn is_drain_awaited(&self) -> bool {
        !self.draining.is_empty()
    }

    pub(super) fn await_drain(&mut self, waker: Waker) -> DrainKey {
        self.last_key += 1;
        self.draining.push((DrainKey(self.last_key), waker));
        DrainKey(self.last_key)
    }

    /// It gives `None` if that caller has been woken.
    pub(super) fn cancel_drain(&mut self, key: DrainKey) -> Option<Taken> {
        let position = self.draining.iter().position(|&(other, _)| other == key)?;
        Some(Taken(Some(self.draining.swap_remove(position).1)))
    }

    pub(super) fn take_draining(&mut self) -> impl Iterator<Item = Taken> {
        self.draining.drain(..).map(|(_, waker)| Taken(Some(waker)))
    }
}

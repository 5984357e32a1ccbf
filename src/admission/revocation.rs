//! How the holder of a permit reports progress, and learns that its slot was taken back.

use std::sync::Arc;
use std::task::{Poll, Waker};

use super::partition::Partition;
use crate::rejection::Rejection;
use crate::scheduler::RequestId;

impl Partition {
    pub(super) fn progress(self: &Arc<Self>, id: RequestId) {
        let arm = self.locked(|state, events| {
            state.scheduler.begin_at(self.now(), events);
            state.scheduler.progress(id);
            state.timers.cover(state.scheduler.next_deadline())
        });
        arm.finish(self);
    }

    pub(super) fn poll_revoked(self: &Arc<Self>, id: RequestId, waker: &Waker) -> Poll<Rejection> {
        let (revocation, _old_waker, arm) = self.locked(|state, _| {
            let arm = state.timers.cover(state.scheduler.next_deadline());
            (state.scheduler.revocation(id), state.wakers.set(id, waker), arm)
        });
        arm.finish(self);
        revocation
            .map_or(Poll::Pending, |(verdict, tenant)| Poll::Ready(self.rejection(verdict, tenant)))
    }
}

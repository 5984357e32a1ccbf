//! The task that watches the capacity feed, and what a revision means for a partition.

use tokio::runtime::Handle;
use tokio::sync::watch;
use tokio::task::AbortHandle;
use tokio::time::{Instant, timeout_at};

use crate::name::Name;
use crate::policy::Fallback;
use crate::revision::{CapacityRevision, FeedState, Published};
use crate::telemetry::{PartitionSeries, log};

/// The latest that the feed has said.
pub(super) struct Feed {
    pub(super) revision: CapacityRevision,
    pub(super) ended: bool,
}

pub(super) enum Update {
    Revision(CapacityRevision),
    Ended,
}

impl Feed {
    pub(super) fn apply(&mut self, update: Update) {
        match update {
            Update::Revision(revision) => self.revision = revision,
            Update::Ended => self.ended = true,
        }
    }

    fn lookup(&self, partition: &Name, now: Instant) -> (FeedState, Option<Published>) {
        let entry = self.revision.ceilings.get(partition).copied();
        let state = match entry {
            _ if self.ended => FeedState::Ended,
            None => FeedState::Missing,
            Some(Published { expiry: Some(expiry), .. }) if expiry <= now => FeedState::Expired,
            Some(_) => FeedState::Live,
        };
        (state, entry)
    }
}

/// What a partition has had from the feed.
#[derive(Clone, Copy, Default)]
pub(super) struct Following {
    /// `None` without a feed.
    pub(super) state: Option<FeedState>,
    pub(super) last: Option<Published>,
    /// Whether the ceiling has lapsed. It has not while the publishers have yet to begin.
    is_cause_for_warning: bool,
}

impl Following {
    pub(super) fn update(self, feed: Option<&Feed>, partition: &Name, now: Instant) -> Self {
        let (state, entry) = feed.map(|feed| feed.lookup(partition, now)).unzip();
        let next = Self { state, last: entry.flatten().or(self.last), ..self };
        let has_begun = next.last.is_some()
            || feed.is_some_and(|feed| feed.ended || !feed.revision.ceilings.is_empty());
        Self {
            is_cause_for_warning: next.is_lapsed() && (has_begun || self.is_cause_for_warning),
            ..next
        }
    }

    /// Sets the gauges and writes the logs for what differs from `before`.
    pub(super) fn report_change(
        &self,
        before: &Self,
        partition: &Name,
        ceiling: usize,
        series: &PartitionSeries,
        now: Instant,
    ) {
        self.set_gauges(before, series, now);
        match (self.state, before.is_cause_for_warning, self.is_cause_for_warning) {
            (Some(state), false, true) => log::ceiling_lapsed(partition, state, ceiling),
            (_, true, false) => log::ceiling_restored(partition, ceiling),
            _ => {}
        }
    }

    pub(super) fn set_gauges(&self, before: &Self, series: &PartitionSeries, now: Instant) {
        if let Some(last) = self.last.filter(|&last| Some(last) != before.last) {
            series.set_adaptive_ceiling(last.ceiling, now.saturating_duration_since(last.at));
        }
        if self.state != before.state {
            series.set_lapsed(self.is_lapsed());
        }
    }

    pub(super) fn ceiling(&self, fallback: Fallback) -> Option<usize> {
        match (self.state?, fallback) {
            (FeedState::Live, _) | (_, Fallback::KeepLast) => self.last.map(|last| last.ceiling),
            (_, Fallback::Capacity) => None,
            (_, Fallback::Ceiling(ceiling)) => Some(ceiling),
        }
    }

    fn is_lapsed(&self) -> bool {
        self.state.is_some_and(|state| state != FeedState::Live)
    }
}

/// Ends the watching task when the last handle, future and permit have let go of it.
pub(super) struct Watcher {
    task: AbortHandle,
    /// It is kept to tell the channel from others.
    pub(super) feed: watch::Receiver<CapacityRevision>,
}

impl Watcher {
    /// Only a revision or an expiry wakes the task: it shares nothing with requests but the lock.
    pub(super) fn spawn(
        runtime: &Handle,
        mut feed: watch::Receiver<CapacityRevision>,
        apply: impl Fn(Update) + Send + 'static,
    ) -> Self {
        let (listener, kept) = (Listener(apply), feed.clone());
        let task = runtime.spawn(async move {
            loop {
                // Read before the revision is applied, so that no expiry falls between the two.
                let now = Instant::now();
                let revision = feed.borrow_and_update().clone();
                let expiries = revision.ceilings.values().filter_map(|entry| entry.expiry);
                let next_expiry = expiries.filter(|&expiry| expiry > now).min();
                listener.tell(Update::Revision(revision));
                let changed = match next_expiry {
                    Some(expiry) => timeout_at(expiry, feed.changed()).await.unwrap_or(Ok(())),
                    None => feed.changed().await,
                };
                if changed.is_err() {
                    break;
                }
            }
        });
        Self { task: task.abort_handle(), feed: kept }
    }
}

impl Drop for Watcher {
    fn drop(&mut self) {
        self.task.abort();
    }
}

/// However the task ends, no ceiling must stay in force that nobody is left to expire.
struct Listener<F: Fn(Update)>(F);

impl<F: Fn(Update)> Listener<F> {
    fn tell(&self, update: Update) {
        self.0(update);
    }
}

impl<F: Fn(Update)> Drop for Listener<F> {
    fn drop(&mut self) {
        self.tell(Update::Ended);
    }
}

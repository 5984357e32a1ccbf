//! The task that watches the capacity feed, and what a revision means for a partition.

use std::sync::Arc;

use tokio::runtime::Handle;
use tokio::sync::watch;
use tokio::task::AbortHandle;
use tokio::time::{Instant, timeout_at};

use super::partition::Partition;
use super::roster::Roster;
use super::sync;
use crate::name::Name;
use crate::policy::Fallback;
use crate::revision::{CapacityRevision, FeedState, Published};
use crate::telemetry::log;

/// The latest word from the feed.
pub(super) struct Feed {
    pub(super) revision: CapacityRevision,
    pub(super) ended: bool,
}

impl Feed {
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
    /// Lapsed, and not merely on a feed whose publishers have yet to begin.
    is_cause_for_warning: bool,
}

impl Following {
    fn ceiling(&self, fallback: Fallback) -> Option<usize> {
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

impl Partition {
    /// Works out the ceiling afresh. Callers hold the roster's feed, so gauges are set in order.
    pub(super) fn follow(&self, feed: Option<&Feed>) {
        let now = sync::now();
        let (state, entry) = feed.map(|feed| feed.lookup(&self.name, now)).unzip();
        let (before, after, capacity, old_ceiling, ceiling) = self.locked(|locked, events| {
            let scheduler = &mut locked.scheduler;
            let (before, old_ceiling) = (locked.following, scheduler.ceiling());
            let mut after = Following { state, last: entry.flatten().or(before.last), ..before };
            let has_begun = after.last.is_some()
                || feed.is_some_and(|feed| feed.ended || !feed.revision.ceilings.is_empty());
            after.is_cause_for_warning =
                after.is_lapsed() && (has_begun || before.is_cause_for_warning);
            locked.following = after;
            scheduler.begin_at(self.now(), events);
            scheduler.set_adaptive_ceiling(after.ceiling(scheduler.limits().fallback), events);
            (before, after, scheduler.limits().capacity, old_ceiling, scheduler.ceiling())
        });

        self.series.set_ceiling(capacity, ceiling);
        if ceiling != old_ceiling {
            log::ceiling_changed(&self.name, ceiling);
        }
        if let Some(last) = after.last.filter(|&last| Some(last) != before.last) {
            self.series.set_adaptive_ceiling(last.ceiling, now.saturating_duration_since(last.at));
        }
        if state != before.state {
            self.series.set_lapsed(after.is_lapsed());
        }
        match (state, before.is_cause_for_warning, after.is_cause_for_warning) {
            (Some(state), false, true) => log::ceiling_lapsed(&self.name, state, ceiling),
            (_, true, false) => log::ceiling_restored(&self.name, ceiling),
            _ => {}
        }
    }
}

/// Ends the watching task when the last handle, future and permit have let go of it.
pub(super) struct Watcher {
    task: AbortHandle,
    /// To tell the channel from others.
    #[cfg(feature = "fleet")]
    pub(super) feed: watch::Receiver<CapacityRevision>,
}

impl Watcher {
    /// Only a revision or an expiry wakes the task: it shares nothing with requests but the lock.
    pub(super) fn spawn(
        runtime: &Handle,
        roster: Arc<Roster>,
        mut feed: watch::Receiver<CapacityRevision>,
    ) -> Self {
        let roster = EndsFeed(roster);
        #[cfg(feature = "fleet")]
        let kept = feed.clone();
        let task = runtime.spawn(async move {
            loop {
                // Read before the revision is applied, so that no expiry falls between the two.
                let now = Instant::now();
                let revision = feed.borrow_and_update().clone();
                let expiries = revision.ceilings.values().filter_map(|entry| entry.expiry);
                let next_expiry = expiries.filter(|&expiry| expiry > now).min();
                roster.0.update_feed(|latest| latest.revision = revision);
                let changed = match next_expiry {
                    Some(expiry) => timeout_at(expiry, feed.changed()).await.unwrap_or(Ok(())),
                    None => feed.changed().await,
                };
                if changed.is_err() {
                    break;
                }
            }
        });
        Self {
            task: task.abort_handle(),
            #[cfg(feature = "fleet")]
            feed: kept,
        }
    }
}

impl Drop for Watcher {
    fn drop(&mut self) {
        self.task.abort();
    }
}

/// However the task ends, no ceiling must stay in force that nobody is left to expire.
struct EndsFeed(Arc<Roster>);

impl Drop for EndsFeed {
    fn drop(&mut self) {
        self.0.update_feed(|latest| latest.ended = true);
    }
}

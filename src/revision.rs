//! The value that travels on the capacity feed.

use tokio::time::Instant;

use crate::name::{Name, NameMap};

/// The adaptive ceilings of any number of partitions.
///
/// A ceiling is a **total**: how many requests may run at once, those already running included.
/// A partition that the revision leaves out takes its [`Fallback`](crate::Fallback), so
/// publishers that share a channel each change their own entry with `send_modify`:
///
/// ```
/// use std::time::Duration;
/// use tokio::{sync::watch, time::Instant};
/// use tower_fair_admission::CapacityRevision;
///
/// let (feed, _receiver) = watch::channel(CapacityRevision::new().with_ceiling("small", 64));
/// let expiry = Instant::now() + Duration::from_secs(5);
/// feed.send_modify(|revision| revision.set_ceiling_until("large", 8, expiry));
/// assert_eq!(feed.borrow().ceiling("small"), Some(64));
/// ```
#[derive(Clone, Debug, Default)]
pub struct CapacityRevision {
    pub(crate) ceilings: NameMap<Published>,
}

/// One partition's entry in a revision.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Published {
    pub(crate) ceiling: usize,
    pub(crate) at: Instant,
    pub(crate) expiry: Option<Instant>,
}

impl CapacityRevision {
    /// A revision that sets no ceiling.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a ceiling that does not expire.
    #[must_use]
    pub fn with_ceiling(mut self, partition: impl AsRef<str>, ceiling: usize) -> Self {
        self.set_ceiling(partition, ceiling);
        self
    }

    /// Sets a ceiling that does not expire, and leaves the others alone.
    pub fn set_ceiling(&mut self, partition: impl AsRef<str>, ceiling: usize) {
        self.publish(partition.as_ref(), ceiling, None);
    }

    /// Sets a ceiling that lapses at `expiry` unless it is set again, and leaves the others alone.
    pub fn set_ceiling_until(
        &mut self,
        partition: impl AsRef<str>,
        ceiling: usize,
        expiry: Instant,
    ) {
        self.publish(partition.as_ref(), ceiling, Some(expiry));
    }

    /// Withdraws a partition's ceiling.
    pub fn remove_ceiling(&mut self, partition: impl AsRef<str>) {
        self.ceilings.remove(&Name::new(partition.as_ref()));
    }

    /// A partition's ceiling, whether or not it has expired.
    pub fn ceiling(&self, partition: impl AsRef<str>) -> Option<usize> {
        self.ceilings.get(&Name::new(partition.as_ref())).map(|entry| entry.ceiling)
    }

    pub(crate) fn publish(&mut self, partition: &str, ceiling: usize, expiry: Option<Instant>) {
        let entry = Published { ceiling, at: Instant::now(), expiry };
        self.ceilings.insert(Name::new(partition), entry);
    }
}

/// What the capacity feed says about a partition. Unless it is `Live`, the partition's
/// [`Fallback`](crate::Fallback) applies.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum FeedState {
    /// The latest revision has a ceiling for the partition that has not expired.
    Live,
    /// The latest revision leaves the partition out.
    Missing,
    /// The partition's ceiling has expired.
    Expired,
    /// The sender was dropped, or the runtime that watched it has shut down.
    Ended,
}

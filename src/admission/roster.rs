//! Every partition that still exists, declared or draining, and the changes that reach them all.

use std::sync::{Arc, Weak};

use super::feed::{Feed, Watcher};
use super::partition::Partition;
use super::sync::Mutex;
use crate::policy::Rules;

pub(super) struct Roster {
    /// Also serialises revisions and changes of policy. No request takes it.
    feed: Mutex<Option<Feed>>,
    members: Mutex<Members>,
}

#[derive(Default)]
struct Members {
    /// Weak, because a removed partition lasts only as long as its requests.
    partitions: Vec<Weak<Partition>>,
    closed: bool,
}

impl Roster {
    pub(super) fn new(feed: Option<Feed>) -> Self {
        Self { feed: Mutex::new(feed), members: Mutex::new(Members::default()) }
    }

    pub(super) fn partitions(&self) -> Vec<Arc<Partition>> {
        self.members.lock().partitions.iter().filter_map(Weak::upgrade).collect()
    }

    pub(super) fn update_feed(&self, update: impl FnOnce(&mut Feed)) {
        if let Some(feed) = &mut *self.feed.lock() {
            update(feed);
            self.partitions().iter().for_each(|partition| partition.follow(Some(feed)));
        }
    }

    /// Brings each partition that `rules` declares up to date, adding those that are new, and hands
    /// them to `install` in order, before any other change can begin.
    pub(super) fn declare<R>(
        &self,
        rules: &Arc<Rules>,
        watcher: Option<&Arc<Watcher>>,
        install: impl FnOnce(Vec<Arc<Partition>>) -> R,
    ) -> R {
        let feed = self.feed.lock();
        let existing = self.partitions();
        let declared = rules.partitions.iter().map(|(name, limits)| {
            let partition = match existing.iter().find(|partition| *partition.name == *name) {
                Some(partition) => {
                    partition.reconfigure(rules, limits);
                    partition.clone()
                }
                None => self.enrol(Partition::new(name, rules, limits, watcher.cloned())),
            };
            partition.follow(feed.as_ref());
            partition
        });
        install(declared.collect())
    }

    fn enrol(&self, partition: Partition) -> Arc<Partition> {
        let partition = Arc::new(partition);
        let mut members = self.members.lock();
        members.partitions.retain(|member| member.strong_count() > 0);
        members.partitions.push(Arc::downgrade(&partition));
        let closed = members.closed;
        drop(members);
        if closed {
            close(&partition);
        }
        partition
    }

    pub(super) fn close(&self) {
        self.members.lock().closed = true;
        self.partitions().iter().for_each(|partition| close(partition));
    }
}

fn close(partition: &Partition) {
    partition.operate(|state, events| state.scheduler.close(events));
}

//! Which partition a ticket goes to. Requests read this without a lock.

use std::ops::Deref;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock, Weak};

use arc_swap::ArcSwap;

use super::partition::Partition;
use super::shards::ShardLock;
use super::sync;
use crate::name::Name;
use crate::policy::Rules;
use crate::scheduler::SHARDS;

/// How the threads of one shard refer to a partition. Requests count their references here, so that
/// threads do not contend for the partition's count.
#[repr(align(128))]
pub(super) struct ShardRef {
    pub(super) partition: Arc<Partition>,
    pub(super) shard: Arc<ShardLock>,
}

impl Deref for ShardRef {
    type Target = Partition;

    fn deref(&self) -> &Partition {
        &self.partition
    }
}

/// A partition that the policy in force declares.
pub(super) struct Declared {
    pub(super) partition: Arc<Partition>,
    references: [OnceLock<Arc<ShardRef>>; SHARDS],
}

pub(super) struct Table {
    pub(super) rules: Arc<Rules>,
    /// In the order of `rules.partitions`.
    pub(super) partitions: Vec<Arc<Declared>>,
    /// It changes whenever some ticket may go to another partition than before.
    pub(super) routing: u64,
}

impl Table {
    fn new(rules: Arc<Rules>, partitions: Vec<Arc<Partition>>, old: Option<&Self>) -> Self {
        let declare = |partition: Arc<Partition>| {
            let known = old.and_then(|old| old.find(&partition)).cloned();
            known
                .unwrap_or_else(|| Arc::new(Declared { partition, references: Default::default() }))
        };
        let mut new =
            Self { rules, partitions: partitions.into_iter().map(declare).collect(), routing: 0 };
        if let Some(old) = old {
            let is_same = new.partitions.len() == old.partitions.len()
                && new.partitions.iter().all(|it| old.find(&it.partition).is_some())
                && Arc::ptr_eq(new.default_partition(), old.default_partition());
            new.routing = old.routing + u64::from(!is_same);
        }
        new
    }

    pub(super) fn find(&self, partition: &Partition) -> Option<&Arc<Declared>> {
        self.partitions.iter().find(|declared| std::ptr::eq(&*declared.partition, partition))
    }

    pub(super) fn default_partition(&self) -> &Arc<Declared> {
        &self.partitions[self.rules.default_partition as usize]
    }
}

pub(super) enum Found {
    Direct,
    /// The ticket's partition is unknown, so this is the default one.
    Unknown {
        refused: bool,
    },
}

pub(super) struct Directory {
    table: ArcSwap<Table>,
    /// While the first default partition stays the default, a ticket that names no partition reaches
    /// it without loading the table. The references are weak, so that a removed partition can end.
    first_default: Weak<Declared>,
    shortcuts: [OnceLock<Weak<ShardRef>>; SHARDS],
    is_first_default_current: AtomicBool,
}

impl Directory {
    pub(super) fn new(rules: Arc<Rules>, partitions: Vec<Arc<Partition>>) -> Self {
        let table = Table::new(rules, partitions, None);
        Self {
            first_default: Arc::downgrade(table.default_partition()),
            shortcuts: Default::default(),
            is_first_default_current: AtomicBool::new(true),
            table: ArcSwap::from_pointee(table),
        }
    }

    pub(super) fn table(&self) -> Arc<Table> {
        self.table.load_full()
    }

    fn is_first_default(&self, declared: &Arc<Declared>) -> bool {
        Arc::as_ptr(declared) == self.first_default.as_ptr()
    }

    /// Returns the old table, so that it can be dropped outside any lock.
    pub(super) fn replace(&self, rules: Arc<Rules>, partitions: Vec<Arc<Partition>>) -> Arc<Table> {
        let new = Table::new(rules, partitions, Some(&self.table()));
        self.is_first_default_current
            .store(self.is_first_default(new.default_partition()), Ordering::Release);
        self.table.swap(Arc::new(new))
    }

    /// A request that races with a change of policy may reach a partition that has just been
    /// removed. It is served there, as if it had come a moment earlier.
    #[inline]
    pub(super) fn find(&self, name: Option<&Name>) -> (Arc<ShardRef>, Found) {
        let shard = sync::shard() % SHARDS;
        if name.is_none() && self.is_first_default_current.load(Ordering::Acquire) {
            if let Some(partition) = self.shortcuts[shard].get().and_then(Weak::upgrade) {
                return (partition, Found::Direct);
            }
        }
        self.look_up(name, shard)
    }

    fn look_up(&self, name: Option<&Name>, shard: usize) -> (Arc<ShardRef>, Found) {
        let table = self.table.load();
        let (rules, name) = (&table.rules, name.filter(|_| table.rules.declares_partitions));
        let (declared, found) = match name.map(|name| rules.partitions.position(name)) {
            None => (table.default_partition(), Found::Direct),
            Some(Some(position)) => (&table.partitions[position as usize], Found::Direct),
            Some(None) => {
                let refused = rules.refuse_unknown_partitions && !rules.default_limits().observe;
                (table.default_partition(), Found::Unknown { refused })
            }
        };
        let new = || {
            Arc::new(ShardRef {
                partition: declared.partition.clone(),
                shard: declared.partition.shards.get(shard),
            })
        };
        let reference = declared.references[shard].get_or_init(new);
        if self.is_first_default(declared) {
            self.shortcuts[shard].get_or_init(|| Arc::downgrade(reference));
        }
        (reference.clone(), found)
    }
}

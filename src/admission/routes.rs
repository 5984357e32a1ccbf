//! Which partition a ticket goes to. Requests read this without a lock.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};

use arc_swap::ArcSwap;

use super::partition::Partition;
use crate::name::Name;
use crate::policy::Rules;

pub(super) struct Routes {
    table: ArcSwap<Table>,
    /// While the first default partition stays the default, a ticket that names no partition reaches
    /// it without loading the table. The reference is weak, so that a removed partition can end.
    first_default: Weak<Partition>,
    is_first_default_current: AtomicBool,
}

pub(super) struct Table {
    pub(super) rules: Arc<Rules>,
    /// In the order of `rules.partitions`.
    pub(super) partitions: Vec<Arc<Partition>>,
}

impl Table {
    fn default_partition(&self) -> &Arc<Partition> {
        &self.partitions[self.rules.default_partition as usize]
    }
}

pub(super) enum Route {
    Direct,
    /// The ticket's partition is unknown, so this is the default one.
    Unknown {
        refused: bool,
    },
}

impl Routes {
    pub(super) fn new(table: Table) -> Self {
        Self {
            first_default: Arc::downgrade(table.default_partition()),
            is_first_default_current: AtomicBool::new(true),
            table: ArcSwap::from_pointee(table),
        }
    }

    pub(super) fn table(&self) -> Arc<Table> {
        self.table.load_full()
    }

    /// Returns the old table, so that it can be dropped outside any lock.
    pub(super) fn replace(&self, new: Table) -> Arc<Table> {
        let is_same = Arc::as_ptr(new.default_partition()) == self.first_default.as_ptr();
        self.is_first_default_current.store(is_same, Ordering::Release);
        self.table.swap(Arc::new(new))
    }

    /// A request that races with a change of policy may reach a partition that has just been
    /// removed. It is served there, as if it had come a moment earlier.
    #[inline]
    pub(super) fn find(&self, name: Option<&Name>) -> (Arc<Partition>, Route) {
        if name.is_none() && self.is_first_default_current.load(Ordering::Acquire) {
            if let Some(partition) = self.first_default.upgrade() {
                return (partition, Route::Direct);
            }
        }
        self.look_up(name)
    }

    fn look_up(&self, name: Option<&Name>) -> (Arc<Partition>, Route) {
        let table = self.table.load();
        let (rules, name) = (&table.rules, name.filter(|_| table.rules.declares_partitions));
        match name.map(|name| rules.partitions.position(name)) {
            None => (table.default_partition().clone(), Route::Direct),
            Some(Some(position)) => (table.partitions[position as usize].clone(), Route::Direct),
            Some(None) => {
                let refused = rules.refuse_unknown_partitions && !rules.default_limits().observe;
                (table.default_partition().clone(), Route::Unknown { refused })
            }
        }
    }
}

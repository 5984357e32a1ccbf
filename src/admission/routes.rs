//! Which partition a ticket goes to.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, PoisonError, RwLock, RwLockReadGuard};

use super::partition::Partition;
use crate::name::Name;
use crate::policy::Rules;

pub(super) struct Routes {
    table: RwLock<Table>,
    /// The first default partition. While it stays the default, tickets that name no partition
    /// reach it without taking the table's lock.
    home: Arc<Partition>,
    home_is_default: AtomicBool,
}

#[derive(Clone)]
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
            home: table.default_partition().clone(),
            home_is_default: AtomicBool::new(true),
            table: RwLock::new(table),
        }
    }

    pub(super) fn table(&self) -> RwLockReadGuard<'_, Table> {
        self.table.read().unwrap_or_else(PoisonError::into_inner)
    }

    /// Returns the old table, so that it is dropped outside the lock.
    pub(super) fn replace(&self, new: Table) -> Table {
        let mut table = self.table.write().unwrap_or_else(PoisonError::into_inner);
        self.home_is_default
            .store(Arc::ptr_eq(new.default_partition(), &self.home), Ordering::Release);
        std::mem::replace(&mut table, new)
    }

    /// A request that races with a change of policy may reach a partition that has just been
    /// removed. It is served there, as if it had come a moment earlier.
    #[inline(always)]
    pub(super) fn find(&self, name: Option<&Name>) -> (Arc<Partition>, Route) {
        if name.is_none() && self.home_is_default.load(Ordering::Acquire) {
            return (self.home.clone(), Route::Direct);
        }
        self.look_up(name)
    }

    fn look_up(&self, name: Option<&Name>) -> (Arc<Partition>, Route) {
        let table = self.table();
        let name = name.filter(|_| table.rules.declares_partitions);
        match name.map(|name| table.rules.partitions.position(name)) {
            None => (table.default_partition().clone(), Route::Direct),
            Some(Some(position)) => (table.partitions[position as usize].clone(), Route::Direct),
            Some(None) => (
                table.default_partition().clone(),
                Route::Unknown {
                    refused: table.rules.refuse_unknown_partitions
                        && !table.rules.default_limits().observe,
                },
            ),
        }
    }
}

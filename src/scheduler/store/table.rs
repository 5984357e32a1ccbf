//! An arena whose items can also be found by name.

use std::hash::BuildHasher;

use foldhash::SharedSeed;
use foldhash::fast::SeedableRandomState;
use hashbrown::HashTable;

use super::arena::{Arena, Id, RETAINED};
use crate::name::Name;

/// A name's hash, computed once and kept so that growing the index reads no item.
#[derive(Clone, Copy)]
pub(crate) struct NameHash(pub(crate) u32);

impl NameHash {
    /// The index reads both ends of a 64-bit hash.
    fn wide(self) -> u64 {
        u64::from(self.0) << 32 | u64::from(self.0)
    }
}

/// Every item is in the index exactly once, under the hash of its name.
pub(crate) struct Table<T, K = T> {
    /// Add and remove items through the table, never here.
    pub(crate) items: Arena<T, K>,
    index: HashTable<(NameHash, Id<K>)>,
    hasher: SeedableRandomState,
}

impl<T: AsRef<Name>, K> Table<T, K> {
    /// Names come from clients, so `seed` must be secret.
    pub(crate) fn new(seed: u64) -> Self {
        let hasher = SeedableRandomState::with_seed(seed, SharedSeed::global_random());
        Self { items: Arena::default(), index: HashTable::new(), hasher }
    }

    pub(crate) fn hash(&self, name: &Name) -> NameHash {
        NameHash(self.hasher.hash_one(name) as u32)
    }

    pub(crate) fn find(&self, hash: NameHash, name: &Name) -> Option<Id<K>> {
        let entry = self.index.find(hash.wide(), |&(_, id)| self.items[id].as_ref() == name);
        entry.map(|&(_, id)| id)
    }

    pub(crate) fn get(&self, name: &Name) -> Option<Id<K>> {
        self.find(self.hash(name), name)
    }

    /// The name must not be in the table yet.
    pub(crate) fn insert(&mut self, hash: NameHash, item: T) -> Id<K> {
        let id = self.items.insert(item);
        self.index.insert_unique(hash.wide(), (hash, id), |(hash, _)| hash.wide());
        id
    }

    pub(crate) fn remove(&mut self, id: Id<K>) {
        let hash = self.hash(self.items[id].as_ref());
        if let Ok(entry) = self.index.find_entry(hash.wide(), |&(_, other)| other == id) {
            entry.remove();
        }
        self.items.remove(id);
        let wanted = self.index.len().max(RETAINED);
        if self.index.capacity() > 8 * wanted {
            self.index.shrink_to(2 * wanted, |(hash, _)| hash.wide());
        }
        debug_assert_eq!(self.index.len(), self.items.len());
    }
}

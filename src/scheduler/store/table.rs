//! An arena whose items can also be found by name.

use std::hash::BuildHasher;

use foldhash::SharedSeed;
use foldhash::fast::SeedableRandomState;
use hashbrown::HashTable;

use super::{Arena, Id};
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

pub(crate) struct Table<T> {
    /// Add and remove items through the table, never here.
    pub(crate) items: Arena<T>,
    index: HashTable<(NameHash, Id<T>)>,
    hasher: SeedableRandomState,
}

impl<T: AsRef<Name>> Table<T> {
    /// Names come from clients, so `seed` must be secret.
    pub(crate) fn new(seed: u64) -> Self {
        let hasher = SeedableRandomState::with_seed(seed, SharedSeed::global_random());
        Self { items: Arena::default(), index: HashTable::new(), hasher }
    }

    #[inline]
    pub(crate) fn hash(&self, name: &Name) -> NameHash {
        NameHash(self.hasher.hash_one(name) as u32)
    }

    #[inline]
    pub(crate) fn find(&self, hash: NameHash, name: &Name) -> Option<Id<T>> {
        let entry = self.index.find(hash.wide(), |&(_, id)| self.items[id].as_ref() == name);
        entry.map(|&(_, id)| id)
    }

    pub(crate) fn get(&self, name: &Name) -> Option<Id<T>> {
        self.find(self.hash(name), name)
    }

    /// The name must not be in the table yet.
    pub(crate) fn insert(&mut self, hash: NameHash, item: T) -> Id<T> {
        let id = self.items.insert(item);
        self.index.insert_unique(hash.wide(), (hash, id), |(hash, _)| hash.wide());
        id
    }

    pub(crate) fn remove(&mut self, id: Id<T>) {
        let hash = self.hash(self.items[id].as_ref());
        if let Ok(entry) = self.index.find_entry(hash.wide(), |&(_, other)| other == id) {
            entry.remove();
        }
        self.items.remove(id);
    }
}

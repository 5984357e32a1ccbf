//! Storage with typed indices that are reused.
//!
//! Unlike `slab`, it checks in debug builds only that an index is in use. A request looks up
//! dozens of items, so that check was a measurable part of its cost.

use std::marker::PhantomData;
use std::num::NonZeroU32;
use std::ops::{Index, IndexMut};

/// The place of a `T` in its [`Arena`]. An optional one takes four bytes too.
pub(crate) struct Id<T>(NonZeroU32, PhantomData<fn() -> T>);

impl<T> Id<T> {
    /// Past the end of every arena.
    pub(crate) const UNSET: Self = Self(NonZeroU32::MAX, PhantomData);

    fn new(index: usize) -> Self {
        Self(NonZeroU32::MIN.saturating_add(index as u32), PhantomData)
    }

    pub(crate) fn index(self) -> usize {
        self.0.get() as usize - 1
    }
}

impl<T> Clone for Id<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Id<T> {}

impl<T> PartialEq for Id<T> {
    fn eq(&self, other: &Self) -> bool {
        self.0 == other.0
    }
}

impl<T> std::fmt::Debug for Id<T> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "#{}", self.index())
    }
}

pub(crate) struct Arena<T> {
    /// A removed item stays here until its place is reused.
    items: Vec<T>,
    in_use: Vec<bool>,
    free: Vec<Id<T>>,
}

impl<T> Arena<T> {
    #[inline(always)]
    pub(crate) fn insert(&mut self, item: T) -> Id<T> {
        let Some(id) = self.free.pop() else {
            self.items.push(item);
            self.in_use.push(true);
            return Id::new(self.items.len() - 1);
        };
        self.items[id.index()] = item;
        self.in_use[id.index()] = true;
        id
    }

    #[inline(always)]
    pub(crate) fn remove(&mut self, id: Id<T>) {
        assert!(std::mem::take(&mut self.in_use[id.index()]), "removed twice");
        self.free.push(id);
    }

    pub(crate) fn get(&self, id: Id<T>) -> Option<&T> {
        self.id_at(id.index()).map(|id| &self[id])
    }

    pub(crate) fn len(&self) -> usize {
        self.items.len() - self.free.len()
    }

    /// One more than the highest index that can be in use.
    pub(crate) fn span(&self) -> usize {
        self.items.len()
    }

    /// The id of the item at `index`, for walks that let go of the lock on the way.
    pub(crate) fn id_at(&self, index: usize) -> Option<Id<T>> {
        self.in_use.get(index)?.then(|| Id::new(index))
    }

    pub(crate) fn values_mut(&mut self) -> impl Iterator<Item = &mut T> {
        self.items.iter_mut().zip(&self.in_use).filter_map(|(item, in_use)| in_use.then_some(item))
    }
}

impl<T> Default for Arena<T> {
    fn default() -> Self {
        Self { items: Vec::new(), in_use: Vec::new(), free: Vec::new() }
    }
}

impl<T> Index<Id<T>> for Arena<T> {
    type Output = T;

    #[inline]
    fn index(&self, id: Id<T>) -> &T {
        debug_assert!(self.in_use[id.index()]);
        &self.items[id.index()]
    }
}

impl<T> IndexMut<Id<T>> for Arena<T> {
    #[inline]
    fn index_mut(&mut self, id: Id<T>) -> &mut T {
        debug_assert!(self.in_use[id.index()]);
        &mut self.items[id.index()]
    }
}

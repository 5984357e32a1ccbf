//! A slab with typed indices.

use std::marker::PhantomData;
use std::num::NonZeroU32;
use std::ops::{Index, IndexMut};

use slab::Slab;

/// The place of a `T` in its [`Arena`]. An optional one takes four bytes too.
pub(crate) struct Id<T>(NonZeroU32, PhantomData<fn() -> T>);

impl<T> Id<T> {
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

pub(crate) struct Arena<T>(Slab<T>);

impl<T> Arena<T> {
    #[inline]
    pub(crate) fn insert(&mut self, item: T) -> Id<T> {
        Id::new(self.0.insert(item))
    }

    #[inline]
    pub(crate) fn remove(&mut self, id: Id<T>) -> T {
        self.0.remove(id.index())
    }

    pub(crate) fn get(&self, id: Id<T>) -> Option<&T> {
        self.0.get(id.index())
    }

    pub(crate) fn len(&self) -> usize {
        self.0.len()
    }

    /// One more than the highest index that can be in use.
    pub(crate) fn span(&self) -> usize {
        self.0.capacity()
    }

    /// The id of the item at `index`, for walks that let go of the lock on the way.
    pub(crate) fn id_at(&self, index: usize) -> Option<Id<T>> {
        self.0.contains(index).then(|| Id::new(index))
    }

    pub(crate) fn values_mut(&mut self) -> impl Iterator<Item = &mut T> {
        self.0.iter_mut().map(|(_, item)| item)
    }
}

impl<T> Default for Arena<T> {
    fn default() -> Self {
        Self(Slab::new())
    }
}

impl<T> Index<Id<T>> for Arena<T> {
    type Output = T;

    #[inline]
    fn index(&self, id: Id<T>) -> &T {
        &self.0[id.index()]
    }
}

impl<T> IndexMut<Id<T>> for Arena<T> {
    #[inline]
    fn index_mut(&mut self, id: Id<T>) -> &mut T {
        &mut self.0[id.index()]
    }
}

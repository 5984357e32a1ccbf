//! The items of an arena that need another look.

use super::Id;

/// It holds each index once, so it never outgrows the arena. An item may be removed, and its index
/// reused, while it is marked.
pub(crate) struct Marks<T> {
    ids: Vec<Id<T>>,
    is_marked: Vec<bool>,
}

impl<T> Marks<T> {
    #[inline]
    pub(crate) fn contains(&self, id: Id<T>) -> bool {
        self.is_marked.get(id.index()) == Some(&true)
    }

    pub(crate) fn len(&self) -> usize {
        self.ids.len()
    }

    /// The item must not be marked yet.
    pub(crate) fn add(&mut self, id: Id<T>) {
        self.is_marked.resize(self.is_marked.len().max(id.index() + 1), false);
        self.is_marked[id.index()] = true;
        self.ids.push(id);
    }

    pub(crate) fn pop(&mut self) -> Option<Id<T>> {
        self.ids.pop().inspect(|id| self.is_marked[id.index()] = false)
    }
}

impl<T> Default for Marks<T> {
    fn default() -> Self {
        Self { ids: Vec::new(), is_marked: Vec::new() }
    }
}

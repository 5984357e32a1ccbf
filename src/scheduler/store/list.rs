//! A doubly linked list through the items of an arena.

use super::{Arena, Id};

/// An item's neighbours in one list.
pub(crate) struct Links<K> {
    pub(crate) previous: Option<Id<K>>,
    pub(crate) next: Option<Id<K>>,
}

impl<K> Links<K> {
    pub(crate) const NONE: Self = Self { previous: None, next: None };
}

/// Each method takes `links`, which picks this list's [`Links`] out of an item.
pub(crate) struct List<K> {
    pub(crate) first: Option<Id<K>>,
    pub(crate) last: Option<Id<K>>,
}

impl<K> List<K> {
    pub(crate) fn push<T>(
        &mut self,
        items: &mut Arena<T, K>,
        links: impl Fn(&mut T) -> &mut Links<K>,
        id: Id<K>,
    ) {
        *links(&mut items[id]) = Links { previous: self.last, next: None };
        match self.last.replace(id) {
            Some(last) => links(&mut items[last]).next = Some(id),
            None => self.first = Some(id),
        }
    }

    /// The item must be in this list.
    pub(crate) fn remove<T>(
        &mut self,
        items: &mut Arena<T, K>,
        links: impl Fn(&mut T) -> &mut Links<K>,
        id: Id<K>,
    ) {
        let Links { previous, next } = *links(&mut items[id]);
        match previous {
            Some(previous) => links(&mut items[previous]).next = next,
            None => self.first = next,
        }
        match next {
            Some(next) => links(&mut items[next]).previous = previous,
            None => self.last = previous,
        }
    }
}

impl<K> Default for List<K> {
    fn default() -> Self {
        Self { first: None, last: None }
    }
}

//! A doubly linked list through the items of an arena.

use super::{Arena, Id};

/// An item's neighbours in one list.
pub(crate) struct Links<T> {
    previous: Option<Id<T>>,
    pub(crate) next: Option<Id<T>>,
}

impl<T> Links<T> {
    pub(crate) const NONE: Self = Self { previous: None, next: None };
}

/// Each method takes `links`, which picks this list's [`Links`] out of an item.
pub(crate) struct List<T> {
    pub(crate) first: Option<Id<T>>,
    pub(crate) last: Option<Id<T>>,
}

impl<T> List<T> {
    #[inline]
    pub(crate) fn push(
        &mut self,
        items: &mut Arena<T>,
        links: impl Fn(&mut T) -> &mut Links<T>,
        id: Id<T>,
    ) {
        *links(&mut items[id]) = Links { previous: self.last, next: None };
        match self.last.replace(id) {
            Some(last) => links(&mut items[last]).next = Some(id),
            None => self.first = Some(id),
        }
    }

    /// The item must be in this list.
    #[inline]
    pub(crate) fn remove(
        &mut self,
        items: &mut Arena<T>,
        links: impl Fn(&mut T) -> &mut Links<T>,
        id: Id<T>,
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

impl<T> Default for List<T> {
    fn default() -> Self {
        Self { first: None, last: None }
    }
}

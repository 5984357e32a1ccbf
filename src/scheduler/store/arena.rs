//! A slab with typed indices that returns the memory of a burst.
//!
//! The first items live in one vector. The rest live in small pages, and a page is freed when its
//! last item is removed. `slab` cannot do that, because one late item keeps its whole vector alive.

use std::marker::PhantomData;
use std::num::NonZeroU32;
use std::ops::{Index, IndexMut};

/// How many items a container may keep memory for, however few it holds.
pub(crate) const RETAINED: usize = 1024;
pub(super) const PAGE: usize = u64::BITS as usize;

/// The index of an item in its [`Arena`]. An optional one takes four bytes too.
pub(crate) struct Id<K>(NonZeroU32, PhantomData<fn() -> K>);

impl<K> Id<K> {
    /// An index past the end of every arena.
    pub(crate) const UNSET: Self = Self(NonZeroU32::MAX, PhantomData);

    pub(in crate::scheduler) fn new(index: usize) -> Self {
        Self(NonZeroU32::MIN.saturating_add(index as u32), PhantomData)
    }

    pub(in crate::scheduler) fn index(self) -> usize {
        self.0.get() as usize - 1
    }
}

impl<K> Clone for Id<K> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<K> Copy for Id<K> {}

impl<K> PartialEq for Id<K> {
    fn eq(&self, other: &Self) -> bool {
        self.0 == other.0
    }
}

impl<K> Eq for Id<K> {}

impl<K> std::hash::Hash for Id<K> {
    fn hash<H: std::hash::Hasher>(&self, state: &mut H) {
        self.0.hash(state);
    }
}

impl<K> std::fmt::Debug for Id<K> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "#{}", self.index())
    }
}

/// The page of an index past the retained ones, and the position in that page.
pub(super) fn locate(index: usize) -> (usize, usize) {
    (index.wrapping_sub(RETAINED) / PAGE, index % PAGE)
}

struct Page<T> {
    items: Vec<T>,
    /// One bit for each item that is in use.
    in_use: u64,
}

/// Items of type `T`, indexed by `Id<K>`. A separate `K` lets a module hold ids without importing `T`.
///
/// A removed item is dropped when its place is reused or its page is freed.
pub(crate) struct Arena<T, K = T> {
    items: Vec<T>,
    in_use: Vec<bool>,
    free: Vec<Id<K>>,
    pages: Vec<Page<T>>,
    /// Every page that is not full. Items are added to the last.
    pages_with_room: Vec<usize>,
    paged: usize,
}

impl<T, K> Arena<T, K> {
    pub(crate) fn insert(&mut self, item: T) -> Id<K> {
        let Some(id) = self.free.pop() else { return self.grow(item) };
        self.items[id.index()] = item;
        self.in_use[id.index()] = true;
        id
    }

    #[inline(never)]
    fn grow(&mut self, item: T) -> Id<K> {
        if self.items.len() < RETAINED {
            self.items.push(item);
            self.in_use.push(true);
            return Id::new(self.items.len() - 1);
        }
        let number = self.pages_with_room.pop().unwrap_or_else(|| {
            self.pages.push(Page { items: Vec::new(), in_use: 0 });
            self.pages.len() - 1
        });
        let page = &mut self.pages[number];
        let position = page.in_use.trailing_ones() as usize;
        if let Some(place) = page.items.get_mut(position) {
            *place = item;
        } else {
            page.items.reserve_exact(PAGE - position);
            page.items.push(item);
        }
        page.in_use |= 1 << position;
        if page.in_use != u64::MAX {
            self.pages_with_room.push(number);
        }
        self.paged += 1;
        Id::new(RETAINED + number * PAGE + position)
    }

    pub(crate) fn remove(&mut self, id: Id<K>) {
        debug_assert!(self.contains(id), "removed twice");
        let Some(in_use) = self.in_use.get_mut(id.index()) else { return self.remove_paged(id) };
        *in_use = false;
        self.free.push(id);
    }

    #[inline(never)]
    fn remove_paged(&mut self, id: Id<K>) {
        let (number, position) = locate(id.index());
        let page = &mut self.pages[number];
        if page.in_use == u64::MAX {
            self.pages_with_room.push(number);
        }
        page.in_use &= !(1 << position);
        self.paged -= 1;
        // The page that takes the next item stays, so that a steady load allocates nothing.
        if page.in_use == 0 && self.pages_with_room.last() != Some(&number) {
            page.items = Vec::new();
        } else if let [.., below, _] = self.pages_with_room[..] {
            if self.pages[below].in_use == 0 {
                self.pages[below].items = Vec::new();
            }
        }
    }

    fn contains(&self, id: Id<K>) -> bool {
        self.in_use.get(id.index()).copied().unwrap_or_else(|| {
            let (number, position) = locate(id.index());
            self.pages.get(number).is_some_and(|page| page.in_use >> position & 1 == 1)
        })
    }

    pub(crate) fn get(&self, id: Id<K>) -> Option<&T> {
        self.contains(id).then(|| &self[id])
    }

    pub(crate) fn len(&self) -> usize {
        self.items.len() - self.free.len() + self.paged
    }

    /// Whether any item is in a page, so that removing items could free memory.
    pub(crate) fn has_pages(&self) -> bool {
        self.paged > 0
    }

    /// The ids among the cursor's next `count` indices, or `None` once the cursor is at the end.
    pub(crate) fn scan(&self, cursor: &mut Cursor, count: usize) -> Option<Vec<Id<K>>> {
        let span = self.items.len() + if self.has_pages() { self.pages.len() * PAGE } else { 0 };
        let indices = cursor.0..span.min(cursor.0.saturating_add(count));
        cursor.0 = cursor.0.max(indices.end);
        let ids = indices.clone().map(Id::new).filter(|&id| self.contains(id));
        (!indices.is_empty()).then(|| ids.collect())
    }

    pub(crate) fn values_mut(&mut self) -> impl Iterator<Item = &mut T> {
        let paged = self.pages.iter_mut().flat_map(|Page { items, in_use }| {
            items.iter_mut().zip((0..).map(|position| *in_use >> position & 1 == 1))
        });
        let all = self.items.iter_mut().zip(self.in_use.iter().copied()).chain(paged);
        all.filter_map(|(item, in_use)| in_use.then_some(item))
    }
}

/// How far a scan of an arena has got. Items may come and go between its steps.
#[derive(Default)]
pub(crate) struct Cursor(usize);

impl<T, K> Default for Arena<T, K> {
    fn default() -> Self {
        Self {
            items: Vec::new(),
            in_use: Vec::new(),
            free: Vec::new(),
            pages: Vec::new(),
            pages_with_room: Vec::new(),
            paged: 0,
        }
    }
}

impl<T, K> Index<Id<K>> for Arena<T, K> {
    type Output = T;

    fn index(&self, id: Id<K>) -> &T {
        debug_assert!(self.contains(id));
        self.items.get(id.index()).unwrap_or_else(|| paged(&self.pages, id.index()))
    }
}

impl<T, K> IndexMut<Id<K>> for Arena<T, K> {
    fn index_mut(&mut self, id: Id<K>) -> &mut T {
        debug_assert!(self.contains(id));
        self.items.get_mut(id.index()).unwrap_or_else(|| paged_mut(&mut self.pages, id.index()))
    }
}

// These two are out of line because a request looks up dozens of items, nearly all retained.

#[cold]
#[inline(never)]
fn paged<T>(pages: &[Page<T>], index: usize) -> &T {
    let (number, position) = locate(index);
    &pages[number].items[position]
}

#[cold]
#[inline(never)]
fn paged_mut<T>(pages: &mut [Page<T>], index: usize) -> &mut T {
    let (number, position) = locate(index);
    &mut pages[number].items[position]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn items_keep_their_ids_and_a_burst_gives_its_pages_back() {
        let (mut arena, mut rng) = (Arena::<usize>::default(), fastrand::Rng::with_seed(1));
        for is_shuffled in [false, true] {
            let mut ids: Vec<_> = (0..10_000).map(|n| (arena.insert(n), n)).collect();
            let last = ids.pop().unwrap();
            if is_shuffled {
                rng.shuffle(&mut ids);
            }
            for (id, n) in ids {
                assert_eq!(arena[id], n);
                arena.remove(id);
                assert_eq!(arena.get(id), None);
            }
            assert_eq!(arena.scan(&mut Cursor::default(), usize::MAX), Some(vec![last.0]));
            assert_eq!(Vec::from_iter(arena.values_mut().map(|n| *n)), [last.1]);
            assert!(arena.pages.iter().filter(|page| page.items.capacity() > 0).count() <= 2);
            arena.remove(last.0);
            assert_eq!((arena.len(), arena.has_pages()), (0, false));
        }
    }
}

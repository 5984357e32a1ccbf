//! Optional values for the ids of an arena that is kept elsewhere. It is paged as an arena is.

use super::arena::{Id, PAGE, RETAINED, locate};

struct Page<T> {
    values: Vec<Option<T>>,
    count: usize,
}

pub(crate) struct SideTable<T> {
    values: Vec<Option<T>>,
    pages: Vec<Page<T>>,
}

impl<T> SideTable<T> {
    pub(crate) fn get<K>(&self, id: Id<K>) -> Option<&T> {
        let (number, position) = locate(id.index());
        let paged = || self.pages.get(number)?.values.get(position);
        self.values.get(id.index()).or_else(paged)?.as_ref()
    }

    /// Returns the value that this replaces.
    pub(crate) fn insert<K>(&mut self, id: Id<K>, value: T) -> Option<T> {
        match self.values.get_mut(id.index()) {
            Some(place) => place.replace(value),
            None => self.grow(id.index(), value),
        }
    }

    #[inline(never)]
    fn grow(&mut self, index: usize, value: T) -> Option<T> {
        if index < RETAINED {
            self.values.resize_with(index + 1, || None);
            return self.values[index].replace(value);
        }
        let (number, position) = locate(index);
        if self.pages.len() <= number {
            self.pages.resize_with(number + 1, || Page { values: Vec::new(), count: 0 });
        }
        let page = &mut self.pages[number];
        page.values.resize_with(PAGE, || None);
        let replaced = page.values[position].replace(value);
        page.count += usize::from(replaced.is_none());
        replaced
    }

    pub(crate) fn take<K>(&mut self, id: Id<K>) -> Option<T> {
        if let Some(place) = self.values.get_mut(id.index()) {
            return place.take();
        }
        let (number, position) = locate(id.index());
        let page = self.pages.get_mut(number)?;
        let value = page.values.get_mut(position)?.take()?;
        page.count -= 1;
        if page.count == 0 {
            page.values = Vec::new();
        }
        Some(value)
    }
}

impl<T> Default for SideTable<T> {
    fn default() -> Self {
        Self { values: Vec::new(), pages: Vec::new() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_are_found_in_any_page_and_empty_pages_are_freed() {
        let mut table = SideTable::default();
        let ids = [5_000, 3, RETAINED - 1, RETAINED, 5_001].map(Id::<()>::new);
        for (n, id) in ids.into_iter().enumerate() {
            assert_eq!((table.get(id).copied(), table.take(id)), (None, None));
            assert_eq!((table.insert(id, 9), table.insert(id, n)), (None, Some(9)));
        }
        for (n, id) in ids.into_iter().enumerate() {
            assert_eq!((table.get(id).copied(), table.take(id)), (Some(n), Some(n)));
        }
        assert!(table.pages.iter().all(|page| page.values.capacity() == 0));
    }
}

//! A min-heap whose items can be re-keyed and removed by id.

use super::Id;

/// Four children halve the depth, and so the cache misses, of a large heap.
const CHILDREN: usize = 4;

/// Where each item of one arena is in its heap. Heaps that never share an item can share this.
#[derive(Default)]
pub(crate) struct Positions(Vec<u32>);

impl Positions {
    fn of<T>(&self, id: Id<T>) -> usize {
        self.0[id.index()] as usize
    }
}

pub(crate) trait Key: Copy {
    fn precedes(&self, other: &Self) -> bool;
}

impl<K: Ord + Copy> Key for K {
    #[inline]
    fn precedes(&self, other: &Self) -> bool {
        self < other
    }
}

pub(crate) struct Heap<K, T>(Vec<(K, Id<T>)>);

impl<K: Key, T> Heap<K, T> {
    pub(crate) fn peek(&self) -> Option<(K, Id<T>)> {
        self.0.first().copied()
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(crate) fn key(&self, positions: &Positions, id: Id<T>) -> K {
        self.0[positions.of(id)].0
    }

    pub(crate) fn push(&mut self, positions: &mut Positions, id: Id<T>, key: K) {
        if positions.0.len() <= id.index() {
            positions.0.resize(id.index() + 1, 0);
        }
        self.0.push((key, id));
        self.settle(positions, self.0.len() - 1, (key, id));
    }

    pub(crate) fn update(&mut self, positions: &mut Positions, id: Id<T>, key: K) {
        self.settle(positions, positions.of(id), (key, id));
    }

    pub(crate) fn remove(&mut self, positions: &mut Positions, id: Id<T>) {
        if let Some(last) = self.0.pop().filter(|&(_, last)| last != id) {
            self.settle(positions, positions.of(id), last);
        }
    }

    /// Changes every key. Unlike the rest, this takes time in proportion to the heap.
    pub(crate) fn map_keys(&mut self, positions: &mut Positions, change: impl Fn(K) -> K) {
        for (key, id) in std::mem::take(&mut self.0) {
            self.push(positions, id, change(key));
        }
    }

    /// Moves the hole at `hole` to where `entry` belongs, and fills it.
    fn settle(&mut self, positions: &mut Positions, start: usize, entry: (K, Id<T>)) {
        let (entries, positions) = (self.0.as_mut_slice(), positions.0.as_mut_slice());
        let mut hole = start;
        let mut fill = |entries: &mut [(K, Id<T>)], hole: usize, entry: (K, Id<T>)| {
            entries[hole] = entry;
            positions[entry.1.index()] = hole as u32;
        };
        while hole > 0 && entry.0.precedes(&entries[(hole - 1) / CHILDREN].0) {
            let parent = (hole - 1) / CHILDREN;
            fill(entries, hole, entries[parent]);
            hole = parent;
        }
        if hole == start {
            while let Some(child) =
                least_child(entries, hole).filter(|&child| entries[child].0.precedes(&entry.0))
            {
                fill(entries, hole, entries[child]);
                hole = child;
            }
        }
        fill(entries, hole, entry);
    }
}

#[inline]
fn least_child<K: Key, T>(entries: &[(K, T)], parent: usize) -> Option<usize> {
    let first = parent * CHILDREN + 1;
    let children = entries.get(first..)?;
    let lesser = |a: usize, b: usize| if children[b].0.precedes(&children[a].0) { b } else { a };
    let least = match children.len() {
        CHILDREN.. => lesser(lesser(0, 1), lesser(2, 3)),
        few => (0..few).reduce(lesser)?,
    };
    Some(first + least)
}

impl<K, T> Default for Heap<K, T> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

#[cfg(test)]
mod tests {
    use super::super::Arena;
    use super::*;

    #[test]
    fn the_least_key_is_on_top_after_any_change() {
        let mut rng = fastrand::Rng::with_seed(1);
        let (mut heap, mut positions) = (Heap::default(), Positions::default());
        let (mut keys, mut ids) = (Arena::<u32>::default(), Vec::new());
        for step in 0..20_000 {
            let key = rng.u32(..1000);
            if ids.len() < 2 || rng.usize(..200) > ids.len() {
                ids.push(keys.insert(key));
                heap.push(&mut positions, ids[ids.len() - 1], key);
            } else if rng.bool() {
                let id = ids[rng.usize(..ids.len())];
                keys[id] = key;
                heap.update(&mut positions, id, key);
            } else {
                let id = ids.swap_remove(rng.usize(..ids.len()));
                assert_eq!(heap.key(&positions, id), keys[id]);
                keys.remove(id);
                heap.remove(&mut positions, id);
            }
            if step % 1000 == 0 {
                heap.map_keys(&mut positions, |key| 1000 - key);
                keys.values_mut().for_each(|key| *key = 1000 - *key);
            }
            assert_eq!(heap.peek().map(|(key, _)| key), ids.iter().map(|&id| keys[id]).min());
        }
    }
}

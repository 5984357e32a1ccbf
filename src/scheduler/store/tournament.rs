//! A priority queue whose items can be re-keyed and removed: a tournament tree (Knuth, *The Art of
//! Computer Programming*, volume 3, section 5.2.3).
//!
//! An item keeps its seat, and a change replays only the matches above that seat. Unlike a heap's,
//! that path is known before any key is read, so its cache misses overlap, and most changes stop
//! after a match or two.

use std::num::NonZeroU32;

use super::arena::{Id, RETAINED};

pub(crate) trait Key: Copy {
    /// The key of a vacant seat. Every key in use must precede it.
    const LAST: Self;

    fn precedes(&self, other: &Self) -> bool;
}

/// An item's place in its tournament, from `push` until `remove`.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Seat(NonZeroU32);

impl Seat {
    fn new(index: u32) -> Self {
        Self(NonZeroU32::MIN.saturating_add(index))
    }

    fn index(self) -> usize {
        self.0.get() as usize - 1
    }
}

pub(crate) struct Tournament<K, T> {
    /// By seat. There are none while it is empty, so that a past crowd makes no path longer.
    entries: Vec<(K, Id<T>)>,
    /// The seat that won each match. Match 1 is the final, and match `n` is between the winners of
    /// `2n` and `2n + 1`. The second half holds each seat, unopposed.
    winners: Vec<u32>,
    vacant: Vec<Seat>,
}

impl<K: Key, T> Tournament<K, T> {
    /// The item whose key precedes all others.
    pub(crate) fn first(&self) -> Option<(K, Id<T>)> {
        Some(self.entries[*self.winners.get(1)? as usize])
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    pub(crate) fn key(&self, seat: Seat) -> K {
        self.entries[seat.index()].0
    }

    /// An item picked at random. A vacant seat stands for the nearest winner above it, so the choice
    /// is not quite uniform.
    pub(crate) fn sample(&self, rng: &mut fastrand::Rng) -> Option<Id<T>> {
        let seats = self.entries.len();
        let mut round = seats + rng.usize(..seats.max(1));
        while round > 0 {
            let (key, id) = self.entries[self.winners[round] as usize];
            if key.precedes(&K::LAST) {
                return Some(id);
            }
            round /= 2;
        }
        None
    }

    pub(crate) fn push(&mut self, id: Id<T>, key: K) -> Seat {
        let seat = self.vacant.pop().unwrap_or_else(|| self.grow());
        self.entries[seat.index()].1 = id;
        self.update(seat, key);
        seat
    }

    pub(crate) fn remove(&mut self, seat: Seat) {
        if self.vacant.len() + 1 == self.entries.len() {
            self.entries.clear();
            self.winners.clear();
            self.vacant.clear();
            if self.entries.capacity() > RETAINED {
                *self = Self::default();
            }
        } else {
            self.vacant.push(seat);
            self.update(seat, K::LAST);
        }
    }

    pub(crate) fn update(&mut self, seat: Seat, key: K) {
        self.entries[seat.index()].0 = key;
        self.replay(seat);
    }

    #[inline(never)]
    fn replay(&mut self, seat: Seat) {
        let (entries, winners) = (self.entries.as_slice(), self.winners.as_mut_slice());
        let (mut winner, mut best) = (seat.index() as u32, &entries[seat.index()].0);
        let mut round = entries.len() + seat.index();
        while round > 1 {
            let rival = winners[round ^ 1];
            let rival_key = &entries[rival as usize].0;
            round /= 2;
            // A tie keeps the winner near the last change, so that equals are served from warm memory.
            if rival_key.precedes(best) {
                if winners[round] == rival {
                    break;
                }
                (winner, best) = (rival, rival_key);
            }
            winners[round] = winner;
        }
    }

    /// Changes every key. Unlike the rest, this takes time in proportion to the tournament.
    pub(crate) fn map_keys(&mut self, change: impl Fn(K) -> K) {
        for (key, _) in self.entries.iter_mut().filter(|(key, _)| key.precedes(&K::LAST)) {
            *key = change(*key);
        }
        self.replay_all();
    }

    /// Doubles the seats, and returns the first new one.
    fn grow(&mut self) -> Seat {
        let (old, new) = (self.entries.len() as u32, (2 * self.entries.len()).max(1));
        self.entries.resize(new, (K::LAST, Id::UNSET));
        self.vacant.extend((old + 1..new as u32).rev().map(Seat::new));
        self.replay_all();
        Seat::new(old)
    }

    fn replay_all(&mut self) {
        let Self { entries, winners, .. } = self;
        winners.resize(entries.len(), 0);
        winners.extend(0..entries.len() as u32);
        for round in (1..entries.len()).rev() {
            let (left, right) = (winners[2 * round], winners[2 * round + 1]);
            let right_wins = entries[right as usize].0.precedes(&entries[left as usize].0);
            winners[round] = if right_wins { right } else { left };
        }
    }
}

impl<K, T> Default for Tournament<K, T> {
    fn default() -> Self {
        Self { entries: Vec::new(), winners: Vec::new(), vacant: Vec::new() }
    }
}

#[cfg(test)]
mod tests {
    use super::super::Arena;
    use super::*;

    impl Key for u32 {
        const LAST: Self = Self::MAX;

        fn precedes(&self, other: &Self) -> bool {
            self < other
        }
    }

    #[test]
    fn the_least_key_is_first_after_any_change() {
        let mut rng = fastrand::Rng::with_seed(1);
        let mut tournament = Tournament::default();
        let (mut keys, mut seated) = (Arena::<u32>::default(), Vec::new());
        for step in 0..40_000 {
            let (key, crowd) = (rng.u32(..1000), if step / 2000 % 2 == 0 { 200 } else { 2 });
            if rng.usize(..crowd) >= seated.len() {
                let id = keys.insert(key);
                seated.push((id, tournament.push(id, key)));
            } else if rng.bool() {
                let (id, seat) = seated[rng.usize(..seated.len())];
                keys[id] = key;
                tournament.update(seat, key);
            } else {
                let (id, seat) = seated.swap_remove(rng.usize(..seated.len()));
                assert_eq!(tournament.key(seat), keys[id]);
                keys.remove(id);
                tournament.remove(seat);
            }
            if step % 1000 == 0 {
                tournament.map_keys(|key| 1000 - key);
                keys.values_mut().for_each(|key| *key = 1000 - *key);
            }
            let least = seated.iter().map(|&(id, _)| keys[id]).min();
            assert_eq!(tournament.first().map(|(key, id)| [key, keys[id]]), least.map(|k| [k, k]));
            assert_eq!(tournament.is_empty(), seated.is_empty());
            let sample = tournament.sample(&mut rng);
            assert_eq!(seated.iter().any(|&(id, _)| Some(id) == sample), !seated.is_empty());
        }
    }
}

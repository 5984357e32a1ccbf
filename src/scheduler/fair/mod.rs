//! Hierarchical weighted fair queueing.
//!
//! A [`Tree`] is a forest of levels. Each level orders its members by service per weight; a member
//! is a leaf, or a branch with a level of its own. Every operation on a leaf is repeated on the
//! branch above it, so groups and tenants follow the same rules.
//!
//! A stored key is a lower bound. Keys grow as time passes, and only the first is ever brought up to
//! date for that; whatever can lower a key re-keys it at once.

mod level;
mod share;

use level::VirtualClock;
use share::{Share, Virtual};

use super::store::{Arena, Id, Key, Seat, Tournament};
use crate::policy::Charge;
use crate::weight::Weight;

/// What it takes to price service at this moment. Times are contended microseconds.
#[derive(Clone, Copy)]
pub(super) struct Tariff {
    pub(super) charge: Charge,
    pub(super) now: u64,
    /// When the current spell of contention began. Older debts are void.
    pub(super) era: u64,
    /// Service taken while nobody waits is not charged.
    pub(super) contended: bool,
    pub(super) typical_hold: u64,
}

/// A change to what a leaf owes, in work.
#[derive(Clone, Copy, Default)]
pub(super) struct Adjustment {
    pub(super) load_removed: u64,
    pub(super) charged: u128,
    pub(super) refunded: u128,
}

/// For the leaf and the branch above it, whether a request began without debt.
#[derive(Clone, Copy, Default)]
pub(super) struct OnCredit([bool; 2]);

/// Equal keys are served in the order in which they were set.
#[derive(Clone, Copy)]
#[repr(C, packed(8))] // So that one and its id take 32 bytes, not 48.
struct Turn {
    key: Virtual,
    order: u64,
}

impl Key for Turn {
    const LAST: Self = Self { key: Virtual::MAX, order: u64::MAX };

    /// `<=` means `==` where it stands, and takes fewer instructions.
    #[inline]
    fn precedes(&self, other: &Self) -> bool {
        self.key < other.key || (self.key <= other.key && self.order < other.order)
    }
}

/// The sets of waiting leaves that can be picked from. A branch is in a set if any of its leaves is.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Set {
    /// Those with a request to dispatch.
    All,
    /// Those among them whose tenant has nothing in flight. It is kept only under headroom.
    EmptyHanded,
}

pub(super) struct Level<T> {
    clock: VirtualClock,
    sets: [Tournament<Turn, Node<T>>; 2],
    branch: Option<Id<Node<T>>>,
    members: u32,
}

impl<T> Level<T> {
    /// Stores a member's present key. An unchanged one goes behind its equals, so that requests that
    /// cost nothing still take turns.
    #[inline(always)]
    fn rekey(&mut self, member: &Node<T>, last_order: &mut u64, tariff: &Tariff) {
        *last_order += 1;
        let turn = Turn { key: member.share.key(tariff), order: *last_order };
        for (set, seat) in self.sets.iter_mut().zip(member.seats) {
            if let Some(seat) = seat {
                set.update(seat, turn);
            }
        }
    }
}

pub(super) struct Node<T> {
    share: Share,
    level: Id<Level<T>>,
    /// In each set of its level that it is in.
    seats: [Option<Seat>; 2],
    role: Role<T>,
}

enum Role<T> {
    Leaf(T),
    Branch(Id<Level<T>>),
}

impl<T> Node<T> {
    fn is_ready(&self) -> bool {
        self.seats[Set::All as usize].is_some()
    }

    fn is_active(&self) -> bool {
        self.is_ready() || self.share.running > 0
    }
}

pub(super) struct Tree<T> {
    nodes: Arena<Node<T>>,
    levels: Arena<Level<T>>,
    last_order: u64,
}

impl<T> Tree<T> {
    pub(super) fn new() -> Self {
        Self { nodes: Arena::default(), levels: Arena::default(), last_order: 0 }
    }

    pub(super) fn len(&self) -> usize {
        self.nodes.len()
    }

    #[cfg(test)]
    pub(super) fn active_weight(&mut self) -> u64 {
        self.levels.values_mut().map(|level| level.clock.active_weight).sum()
    }

    pub(super) fn add_root(&mut self) -> Id<Level<T>> {
        self.levels.insert(Level {
            clock: VirtualClock::default(),
            sets: Default::default(),
            branch: None,
            members: 0,
        })
    }

    /// Adds a branch to `root`, and returns the level beneath it.
    pub(super) fn add_branch(&mut self, root: Id<Level<T>>, weight: Weight) -> Id<Level<T>> {
        let below = self.add_root();
        self.levels[below].branch = Some(self.add(root, weight, Role::Branch(below)));
        below
    }

    pub(super) fn add_leaf(&mut self, level: Id<Level<T>>, weight: Weight, leaf: T) -> Id<Node<T>> {
        self.add(level, weight, Role::Leaf(leaf))
    }

    fn add(&mut self, level: Id<Level<T>>, weight: Weight, role: Role<T>) -> Id<Node<T>> {
        self.levels[level].members += 1;
        self.nodes.insert(Node { share: Share::new(weight), level, seats: [None; 2], role })
    }

    /// Removes an inactive leaf, and the branch above it if that was its last. Returns whether
    /// a branch went too.
    pub(super) fn remove(&mut self, id: Id<Node<T>>) -> bool {
        let level = self.nodes[id].level;
        self.nodes.remove(id);
        self.levels[level].members -= 1;
        let Level { members: 0, branch: Some(branch), .. } = self.levels[level] else {
            return false;
        };
        self.levels.remove(level);
        self.remove(branch);
        true
    }

    pub(super) fn is_empty(&self, level: Id<Level<T>>) -> bool {
        self.levels[level].members == 0
    }

    pub(super) fn branch_of(&self, level: Id<Level<T>>) -> Option<Id<Node<T>>> {
        self.levels[level].branch
    }

    pub(super) fn is_running(&self, id: Id<Node<T>>) -> bool {
        self.nodes[id].share.running > 0
    }

    #[inline]
    pub(super) fn is_in(&self, id: Id<Node<T>>, set: Set) -> bool {
        self.nodes[id].seats[set as usize].is_some()
    }

    /// The leaf begins to wait, with a request of `own_size` where that is known.
    pub(super) fn join(&mut self, leaf: Id<Node<T>>, own_size: Option<u64>, tariff: &Tariff) {
        self.enter(leaf, Set::All, tariff, |clock, share| {
            if share.running == 0 {
                clock.activate(share.weight());
            }
            clock.join(share, own_size, tariff);
        });
    }

    pub(super) fn join_empty_handed(&mut self, leaf: Id<Node<T>>, tariff: &Tariff) {
        self.enter(leaf, Set::EmptyHanded, tariff, |_, _| {});
    }

    fn enter(
        &mut self,
        leaf: Id<Node<T>>,
        set: Set,
        tariff: &Tariff,
        prepare: impl Fn(&mut VirtualClock, &mut Share),
    ) {
        let mut next = Some(leaf);
        while let Some(id) = next.filter(|&id| !self.is_in(id, set)) {
            let node = &mut self.nodes[id];
            let level = &mut self.levels[node.level];
            node.share.sync(tariff);
            prepare(&mut level.clock, &mut node.share);
            self.last_order += 1;
            let turn = Turn { key: node.share.key(tariff), order: self.last_order };
            node.seats[set as usize] = Some(level.sets[set as usize].push(id, turn));
            next = level.branch;
        }
    }

    /// The leaf must be in the set.
    pub(super) fn leave(&mut self, leaf: Id<Node<T>>, set: Set) {
        let mut next = Some(leaf);
        while let Some(id) = next {
            let node = &mut self.nodes[id];
            let level = &mut self.levels[node.level];
            if let Some(seat) = node.seats[set as usize].take() {
                level.sets[set as usize].remove(seat);
            }
            if set == Set::All && !node.is_active() {
                level.clock.deactivate(node.share.weight());
            }
            next = level.branch.filter(|_| level.sets[set as usize].is_empty());
        }
    }

    /// The leaf of the set under `root` whose turn it is.
    #[inline(always)]
    pub(super) fn pick(
        &mut self,
        root: Id<Level<T>>,
        set: Set,
        tariff: &Tariff,
    ) -> Option<Id<Node<T>>> {
        let mut level = &mut self.levels[root];
        loop {
            let (turn, id) = level.sets[set as usize].first()?;
            let node = &mut self.nodes[id];
            node.share.sync(tariff);
            match node.role {
                _ if node.share.key(tariff) > turn.key => {
                    level.rekey(node, &mut self.last_order, tariff)
                }
                Role::Leaf(_) => return Some(id),
                Role::Branch(below) => level = &mut self.levels[below],
            }
        }
    }

    /// A request of the leaf takes a slot. A leaf that it waited in must still be ready.
    #[inline(always)]
    pub(super) fn start(&mut self, leaf: Id<Node<T>>, cost: u64, tariff: &Tariff) -> OnCredit {
        let (mut on_credit, mut out_of_range) = (OnCredit::default(), false);
        let mut next = Some(leaf);
        for on_credit in &mut on_credit.0 {
            let Some(id) = next else { break };
            let node = &mut self.nodes[id];
            let level = &mut self.levels[node.level];
            if !node.is_active() {
                level.clock.activate(node.share.weight());
            }
            node.share.sync(tariff);
            if tariff.contended {
                if !node.is_ready() {
                    level.clock.join(&mut node.share, None, tariff);
                }
                // Service out of turn says nothing about where the others stand.
                let is_first =
                    |set: &Tournament<_, _>| set.first().is_some_and(|(_, first)| first == id);
                if level.sets[Set::All as usize].is_empty() || level.sets.iter().any(is_first) {
                    level.clock.serve(&mut node.share, tariff);
                    out_of_range |= level.clock.excess() > 0;
                }
                *on_credit = node.share.tag <= node.share.joined_at;
            }
            node.share.running += 1;
            node.share.load += cost;
            next = level.branch;
        }
        if out_of_range {
            self.rebase();
        }
        on_credit
    }

    /// Changes what a running request owes.
    pub(super) fn adjust(&mut self, leaf: Id<Node<T>>, change: Adjustment, tariff: &Tariff) {
        let mut next = Some(leaf);
        while let Some(id) = next {
            let node = &mut self.nodes[id];
            let level = &mut self.levels[node.level];
            apply(&mut node.share, change, tariff);
            level.rekey(node, &mut self.last_order, tariff);
            next = level.branch;
        }
    }

    /// A request gives up its slot, with a last `change`, having cost `work` in all.
    #[inline]
    pub(super) fn finish(
        &mut self,
        leaf: Id<Node<T>>,
        change: Adjustment,
        work: u128,
        on_credit: OnCredit,
        tariff: &Tariff,
    ) {
        let mut next = Some(leaf);
        for on_credit in on_credit.0 {
            let Some(id) = next else { break };
            let node = &mut self.nodes[id];
            let level = &mut self.levels[node.level];
            apply(&mut node.share, change, tariff);
            if tariff.contended && work > 0 {
                level.clock.finish(&mut node.share, work, on_credit, tariff);
            }
            node.share.running -= 1;
            if !node.is_active() {
                level.clock.deactivate(node.share.weight());
            }
            level.rekey(node, &mut self.last_order, tariff);
            next = level.branch;
        }
    }

    /// Service from now on counts at the new weight; the debt so far stays as it is.
    pub(super) fn set_weight(&mut self, id: Id<Node<T>>, weight: Weight, tariff: &Tariff) {
        let node = &mut self.nodes[id];
        if node.share.weight() == weight {
            return;
        }
        node.share.sync(tariff);
        let level = &mut self.levels[node.level];
        if node.is_active() {
            level.clock.deactivate(node.share.weight());
            level.clock.activate(weight);
        }
        node.share.set_weight(weight);
        level.rekey(node, &mut self.last_order, tariff);
    }

    /// The debt, in work, that removing this leaf would cancel.
    pub(super) fn debt(&mut self, id: Id<Node<T>>, tariff: &Tariff) -> f64 {
        let node = &mut self.nodes[id];
        let level = &mut self.levels[node.level];
        node.share.sync(tariff);
        let own = level.clock.debt(&node.share, tariff);
        match level.branch.filter(|_| level.members == 1) {
            Some(branch) => own.max(self.debt(branch, tariff)),
            None => own,
        }
    }

    /// Moves virtual time back, with every tag, in the levels that are running out of range. This
    /// visits all nodes, but takes extreme costs and extreme weights together, for weeks, to be needed.
    #[cold]
    fn rebase(&mut self) {
        for node in self.nodes.values_mut() {
            node.share.shift(self.levels[node.level].clock.excess());
        }
        for level in self.levels.values_mut().filter(|level| level.clock.excess() > 0) {
            let excess = level.clock.excess();
            for set in &mut level.sets {
                set.map_keys(|turn| Turn { key: turn.key.saturating_sub(excess), ..turn });
            }
            level.clock.shift(excess);
        }
    }
}

#[inline]
fn apply(share: &mut Share, change: Adjustment, tariff: &Tariff) {
    share.sync(tariff);
    share.load -= change.load_removed;
    if tariff.contended {
        share.add(change.charged);
    }
    if change.refunded > 0 {
        share.subtract(change.refunded);
    }
}

impl<T> std::ops::Index<Id<Node<T>>> for Tree<T> {
    type Output = T;

    #[inline]
    fn index(&self, id: Id<Node<T>>) -> &T {
        match &self.nodes[id].role {
            Role::Leaf(leaf) => leaf,
            Role::Branch(_) => unreachable!("only leaves are indexed"),
        }
    }
}

impl<T> std::ops::IndexMut<Id<Node<T>>> for Tree<T> {
    #[inline]
    fn index_mut(&mut self, id: Id<Node<T>>) -> &mut T {
        match &mut self.nodes[id].role {
            Role::Leaf(leaf) => leaf,
            Role::Branch(_) => unreachable!("only leaves are indexed"),
        }
    }
}

//! Hierarchical weighted fair queueing (WFQ), in its start-time form: Goyal, Vin and Cheng,
//! "Start-time Fair Queueing", SIGCOMM 1996. Service is charged as it is received, as in Sheng et al.,
//! "Fairness in Serving Large Language Models", OSDI 2024, since a request's size is not known in advance.
//!
//! A [`Tree`] is a forest of levels. Each level orders its members by service per weight; a member
//! is a leaf, or a branch with a level of its own. Every operation on a leaf is repeated on the
//! branch above it, so groups and tenants follow the same rules.
//!
//! A member's tag is its service over its weight, and the next to run has the least tag plus outstanding work
//! per weight. Virtual time marks where a member with neither debt nor credit stands. It follows the tags of those
//! that are dispatched in turn, and also advances by newcomers' work over the active weight, which keeps a steady
//! member's turn coming. A member that begins to wait is lifted to virtual time less its allowance.
//!
//! Invariant: a stored key is a lower bound of the member's true key. Keys grow as time passes, and
//! only the first is brought up to date for that. Whatever can lower a key stores it again at once.

mod context;
mod level;
mod share;

pub(super) use self::context::{Adjustment, ChargeContext, ContendedClock, FinalCharge};
pub(super) use self::level::VirtualClock;
pub(super) use self::share::Share;
use self::share::Virtual;
use crate::scheduler::store::{Arena, Id, Key, Seat, Tournament};
use crate::weight::Weight;

pub(super) enum NodeKey {}

pub(super) type NodeId = Id<NodeKey>;
pub(super) type LevelId = Id<Level>;

/// How a request began.
#[derive(Clone, Copy, Default)]
pub(super) struct Start([Balance; 2]);

/// Where a leaf, or the branch above it, stood in its level at a dispatch.
#[derive(Clone, Copy, Default, PartialEq)]
enum Balance {
    #[default]
    InDebt,
    OnCredit,
    /// Headroom took it past a rival in this level.
    OutOfTurn,
}

/// Equal keys are served in the order in which they were set.
#[derive(Clone, Copy)]
#[repr(C, packed(8))] // So that one and its id take 32 bytes, not 48.
struct Priority {
    key: Virtual,
    order: u64,
}

impl Key for Priority {
    const LAST: Self = Self { key: Virtual::MAX, order: u64::MAX };

    /// The second comparison could be `==`, but `<=` takes fewer instructions.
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

pub(super) struct Level {
    clock: VirtualClock,
    sets: [Tournament<Priority, NodeKey>; 2],
    branch: Option<NodeId>,
    members: u32,
}

impl Level {
    /// Stores a member's present key. An unchanged one goes behind its equals, so that requests that
    /// cost nothing still take turns.
    fn rekey<T>(&mut self, member: &Node<T>, last_order: &mut u64, context: &ChargeContext) {
        *last_order += 1;
        let turn = Priority { key: member.share.key(context), order: *last_order };
        for (set, seat) in self.sets.iter_mut().zip(member.seats) {
            if let Some(seat) = seat {
                set.update(seat, turn);
            }
        }
    }
}

struct Node<T> {
    share: Share,
    level: LevelId,
    /// In each set of its level that it is in.
    seats: [Option<Seat>; 2],
    role: Role<T>,
}

enum Role<T> {
    Leaf(T),
    Branch(LevelId),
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
    nodes: Arena<Node<T>, NodeKey>,
    levels: Arena<Level>,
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

    pub(super) fn add_root(&mut self) -> LevelId {
        self.levels.insert(Level {
            clock: VirtualClock::default(),
            sets: Default::default(),
            branch: None,
            members: 0,
        })
    }

    /// Removes a level that has no members, and no branch above it.
    pub(super) fn remove_root(&mut self, root: LevelId) {
        debug_assert!(self.is_empty(root));
        self.levels.remove(root);
    }

    /// Adds a branch to `root`, and returns the level beneath it.
    pub(super) fn add_branch(&mut self, root: LevelId, weight: Weight) -> LevelId {
        let below = self.add_root();
        self.levels[below].branch = Some(self.add(root, weight, Role::Branch(below)));
        below
    }

    pub(super) fn add_leaf(&mut self, level: LevelId, weight: Weight, leaf: T) -> NodeId {
        self.add(level, weight, Role::Leaf(leaf))
    }

    fn add(&mut self, level: LevelId, weight: Weight, role: Role<T>) -> NodeId {
        self.levels[level].members += 1;
        self.nodes.insert(Node { share: Share::new(weight), level, seats: [None; 2], role })
    }

    /// Removes an inactive leaf, and the branch above it if that was its last. Returns whether
    /// a branch went too.
    pub(super) fn remove(&mut self, id: NodeId) -> bool {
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

    pub(super) fn is_empty(&self, level: LevelId) -> bool {
        self.levels[level].members == 0
    }

    pub(super) fn branch_of(&self, level: LevelId) -> Option<NodeId> {
        self.levels[level].branch
    }

    pub(super) fn running(&self, id: NodeId) -> u32 {
        self.nodes[id].share.running
    }

    pub(super) fn is_running(&self, id: NodeId) -> bool {
        self.nodes[id].share.running > 0
    }

    pub(super) fn is_in(&self, id: NodeId, set: Set) -> bool {
        self.nodes[id].seats[set as usize].is_some()
    }

    /// The leaf begins to wait, with a request of `own_size` where that is known.
    pub(super) fn join(&mut self, leaf: NodeId, own_size: Option<u64>, context: &ChargeContext) {
        self.enter(leaf, Set::All, context, |clock, share| {
            if share.running == 0 {
                clock.activate(share.weight());
            }
            clock.join(share, own_size, context);
        });
    }

    pub(super) fn join_empty_handed(&mut self, leaf: NodeId, context: &ChargeContext) {
        self.enter(leaf, Set::EmptyHanded, context, |_, _| {});
    }

    fn enter(
        &mut self,
        leaf: NodeId,
        set: Set,
        context: &ChargeContext,
        prepare: impl Fn(&mut VirtualClock, &mut Share),
    ) {
        let mut next = Some(leaf);
        while let Some(id) = next.filter(|&id| !self.is_in(id, set)) {
            let node = &mut self.nodes[id];
            let level = &mut self.levels[node.level];
            node.share.sync(context);
            prepare(&mut level.clock, &mut node.share);
            self.last_order += 1;
            let turn = Priority { key: node.share.key(context), order: self.last_order };
            node.seats[set as usize] = Some(level.sets[set as usize].push(id, turn));
            next = level.branch;
        }
    }

    /// The leaf must be in the set.
    pub(super) fn leave(&mut self, leaf: NodeId, set: Set) {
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
    pub(super) fn pick(
        &mut self,
        root: LevelId,
        set: Set,
        context: &ChargeContext,
    ) -> Option<NodeId> {
        let mut level = &mut self.levels[root];
        loop {
            let (turn, id) = level.sets[set as usize].first()?;
            let node = &mut self.nodes[id];
            node.share.sync(context);
            match node.role {
                _ if node.share.key(context) > turn.key => {
                    level.rekey(node, &mut self.last_order, context)
                }
                Role::Leaf(_) => return Some(id),
                Role::Branch(below) => level = &mut self.levels[below],
            }
        }
    }

    /// A request of the leaf takes a slot. A leaf that it waited in must still be ready.
    pub(super) fn start(
        &mut self,
        leaf: NodeId,
        load: u64,
        out_of_turn: bool,
        context: &ChargeContext,
    ) -> Start {
        let (mut start, mut out_of_range) = (Start::default(), false);
        let mut next = Some(leaf);
        for balance in &mut start.0 {
            let Some(id) = next else { break };
            let node = &mut self.nodes[id];
            let level = &mut self.levels[node.level];
            if !node.is_active() {
                level.clock.activate(node.share.weight());
            }
            node.share.sync(context);
            if context.contended {
                if !node.is_ready() {
                    level.clock.join(&mut node.share, None, context);
                }
                // Service out of turn says nothing about where the others stand.
                let first = level.sets[Set::All as usize].first();
                let is_first = first.is_none_or(|(_, first)| first == id);
                if is_first {
                    level.clock.serve(&mut node.share, context);
                    out_of_range |= level.clock.excess() > 0;
                }
                if out_of_turn && !is_first {
                    *balance = Balance::OutOfTurn;
                } else if node.share.tag <= node.share.joined_at {
                    *balance = Balance::OnCredit;
                }
            }
            node.share.running += 1;
            node.share.load += load;
            next = level.branch;
        }
        if out_of_range {
            self.rebase();
        }
        start
    }

    /// Changes what a running request owes.
    pub(super) fn adjust(&mut self, leaf: NodeId, change: Adjustment, context: &ChargeContext) {
        let mut next = Some(leaf);
        while let Some(id) = next {
            let node = &mut self.nodes[id];
            let level = &mut self.levels[node.level];
            apply(&mut node.share, change, context);
            level.rekey(node, &mut self.last_order, context);
            next = level.branch;
        }
    }

    /// A request gives up its slot.
    pub(super) fn finish(
        &mut self,
        leaf: NodeId,
        &FinalCharge { change, work, .. }: &FinalCharge,
        start: Start,
        context: &ChargeContext,
    ) {
        let mut next = Some(leaf);
        for balance in start.0 {
            let Some(id) = next else { break };
            let node = &mut self.nodes[id];
            let level = &mut self.levels[node.level];
            apply(&mut node.share, change, context);
            if balance == Balance::OutOfTurn {
                level.clock.forgive(&mut node.share, work, context);
            } else if context.contended && work > 0 {
                level.clock.finish(&mut node.share, work, balance == Balance::OnCredit, context);
            }
            node.share.running -= 1;
            if !node.is_active() {
                level.clock.deactivate(node.share.weight());
            }
            level.rekey(node, &mut self.last_order, context);
            next = level.branch;
        }
    }

    /// Service from now on counts at the new weight; the debt so far stays as it is.
    pub(super) fn set_weight(&mut self, id: NodeId, weight: Weight, context: &ChargeContext) {
        let node = &mut self.nodes[id];
        if node.share.weight() == weight {
            return;
        }
        node.share.sync(context);
        let level = &mut self.levels[node.level];
        if node.is_active() {
            level.clock.deactivate(node.share.weight());
            level.clock.activate(weight);
        }
        node.share.set_weight(weight);
        level.rekey(node, &mut self.last_order, context);
    }

    /// The debt, in work, that removing this leaf would cancel.
    pub(super) fn debt(&mut self, id: NodeId, context: &ChargeContext) -> f64 {
        let node = &mut self.nodes[id];
        let level = &mut self.levels[node.level];
        node.share.sync(context);
        let own = level.clock.debt(&node.share, context);
        match level.branch.filter(|_| level.members == 1) {
            Some(branch) => own.max(self.debt(branch, context)),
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
                set.map_keys(|turn| Priority { key: turn.key.saturating_sub(excess), ..turn });
            }
            level.clock.shift(excess);
        }
    }
}

fn apply(share: &mut Share, change: Adjustment, context: &ChargeContext) {
    share.sync(context);
    share.load -= change.load_removed;
    if context.contended {
        share.add(change.charged);
    }
    if change.refunded > 0 {
        share.subtract(change.refunded);
    }
}

impl<T> std::ops::Index<NodeId> for Tree<T> {
    type Output = T;

    fn index(&self, id: NodeId) -> &T {
        match &self.nodes[id].role {
            Role::Leaf(leaf) => leaf,
            Role::Branch(_) => unreachable!("only leaves are indexed"),
        }
    }
}

impl<T> std::ops::IndexMut<NodeId> for Tree<T> {
    fn index_mut(&mut self, id: NodeId) -> &mut T {
        match &mut self.nodes[id].role {
            Role::Leaf(leaf) => leaf,
            Role::Branch(_) => unreachable!("only leaves are indexed"),
        }
    }
}

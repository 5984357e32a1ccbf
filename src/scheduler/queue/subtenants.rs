//! Equal shares for the subtenants within one flow, by the same fair queueing as in [`wfq`](super::wfq).
//!
//! A flow is *split* once a ticket names a subtenant in it. Its requests then wait in one FIFO for each
//! subtenant. Those without a name stay in the flow's own FIFO, and count as one subtenant.

use std::collections::HashMap;

use super::typical::Typical;
use super::wfq::{Adjustment, ChargeContext, ContendedClock, LevelId, NodeId, Set, Start, Tree};
use crate::name::{Name, NameMap};
use crate::policy::Charge;
use crate::rate::Measure;
use crate::scheduler::ids::{EntryId, EntryKey};
use crate::scheduler::report::Occupancy;
use crate::scheduler::store::{Arena, Id, Key, Links, List, RETAINED, Seat, SideTable, Tournament};
use crate::weight::Weight;

/// Tickets can name any subtenant, so only this many are remembered once they have no request.
const MAX_IDLE: usize = RETAINED;
/// This bounds the work of a snapshot.
const MAX_REPORTED: usize = 2 * MAX_IDLE;

pub(super) type SplitId = Id<Split>;
pub(super) type MemberId = Id<Member>;

/// The subtenants of one flow.
pub(super) struct Split {
    root: LevelId,
    unnamed: Option<MemberId>,
    members: List<Member>,
    by_waiting: Tournament<Waiting, Member>,
    typical: Typical,
}

/// One subtenant in one flow.
pub(super) struct Member {
    split: SplitId,
    name: Option<Name>,
    node: NodeId,
    /// It stays empty for the one without a name.
    queue: List<EntryKey>,
    waiting: u32,
    /// In slots.
    in_flight: u32,
    /// In requests, some of which may hold no slot.
    running: u32,
    seat: Option<Seat>,
    in_split: Links<Member>,
    in_idle: Links<Member>,
}

impl Member {
    fn is_idle(&self) -> bool {
        self.name.is_some() && self.waiting == 0 && self.running == 0
    }
}

/// The longest queue comes first.
#[derive(Clone, Copy)]
struct Waiting(u32);

impl Key for Waiting {
    const LAST: Self = Self(0);

    fn precedes(&self, other: &Self) -> bool {
        self.0 > other.0
    }
}

/// A request that is in a named subtenant, or began to run in a split flow.
#[derive(Clone, Copy)]
struct Membership {
    member: MemberId,
    /// The contended time at dispatch.
    started: u64,
    start: Start,
}

/// A subtenant with requests waiting.
#[derive(Clone, Copy)]
pub(super) struct Longest {
    pub(super) member: MemberId,
    pub(super) waiting: u32,
}

/// Invariant: a member is ready in `tree`, and has a seat in `by_waiting`, exactly while it has
/// requests waiting. It is in `idle` exactly while it has a name and no request.
pub(super) struct Subtenants {
    tree: Tree<MemberId>,
    splits: Arena<Split>,
    members: Arena<Member>,
    by_name: HashMap<(SplitId, Name), MemberId, foldhash::fast::RandomState>,
    /// The longest idle comes first.
    idle: List<Member>,
    idle_count: usize,
    memberships: SideTable<Membership>,
    /// Subtenants compete even while only their tenant's cap holds them back, so they have their own clock.
    clock: ContendedClock,
}

impl Subtenants {
    pub(super) fn new(charge: Charge) -> Self {
        Self {
            tree: Tree::new(),
            splits: Arena::default(),
            members: Arena::default(),
            by_name: HashMap::default(),
            idle: List::default(),
            idle_count: 0,
            memberships: SideTable::default(),
            clock: ContendedClock::new(charge),
        }
    }

    #[cfg(test)]
    pub(super) fn is_empty(&self) -> bool {
        self.splits.len() + self.members.len() + self.by_name.len() + self.idle_count == 0
    }

    pub(super) fn advance(&mut self, nanos: u64) {
        if self.clock.is_contended() {
            self.clock.advance(nanos);
        }
    }

    /// Ends every debt, unless subtenants still compete.
    pub(super) fn forgive_debts(&mut self) {
        if !self.clock.is_contended() {
            self.clock.start_era();
        }
    }

    fn context(&self, split: SplitId) -> ChargeContext {
        self.clock.context(self.splits[split].typical.hold())
    }

    /// Splits a flow that has `waiting` requests without a subtenant.
    pub(super) fn split(&mut self, waiting: u32) -> SplitId {
        let split = self.splits.insert(Split {
            root: self.tree.add_root(),
            unnamed: None,
            members: List::default(),
            by_waiting: Tournament::default(),
            typical: Typical::UNKNOWN,
        });
        let unnamed = self.add_member(split, None);
        self.splits[split].unnamed = Some(unnamed);
        self.set_waiting(unnamed, waiting, None);
        split
    }

    /// Forgets the subtenants of a flow that has no request.
    pub(super) fn remove(&mut self, split: SplitId) {
        while let Some(member) = self.splits[split].members.first {
            self.remove_member(member);
        }
        self.tree.remove_root(self.splits[split].root);
        self.splits.remove(split);
    }

    fn add_member(&mut self, split: SplitId, name: Option<Name>) -> MemberId {
        let node = self.tree.add_leaf(self.splits[split].root, Weight::ONE, Id::UNSET);
        let id = self.members.insert(Member {
            split,
            name,
            node,
            queue: List::default(),
            waiting: 0,
            in_flight: 0,
            running: 0,
            seat: None,
            in_split: Links::NONE,
            in_idle: Links::NONE,
        });
        self.tree[node] = id;
        self.splits[split].members.push(&mut self.members, |member| &mut member.in_split, id);
        self.track_idle(id, false);
        id
    }

    fn remove_member(&mut self, id: MemberId) {
        let Member { split, node, ref mut name, .. } = self.members[id];
        if let Some(name) = name.take() {
            self.by_name.remove(&(split, name));
            self.track_idle(id, true);
        }
        self.splits[split].members.remove(&mut self.members, |member| &mut member.in_split, id);
        self.tree.remove(node);
        self.members.remove(id);
        if self.by_name.capacity() > 8 * self.by_name.len().max(RETAINED) {
            self.by_name.shrink_to(self.by_name.capacity() / 4);
        }
    }

    /// Keeps the idle list in step with a member that has just changed.
    fn track_idle(&mut self, id: MemberId, was_idle: bool) {
        let is_idle = self.members[id].is_idle();
        if was_idle {
            self.idle.remove(&mut self.members, |member| &mut member.in_idle, id);
        }
        if is_idle {
            self.idle.push(&mut self.members, |member| &mut member.in_idle, id);
        }
        self.idle_count = self.idle_count + usize::from(is_idle) - usize::from(was_idle);
        if let Some(oldest) = self.idle.first.filter(|_| self.idle_count > MAX_IDLE) {
            self.remove_member(oldest);
        }
    }

    fn find(&self, split: SplitId, name: Option<&Name>) -> Option<MemberId> {
        match name {
            Some(name) => self.by_name.get(&(split, name.clone())).copied(),
            None => self.splits[split].unnamed,
        }
    }

    /// Puts a new request in a named subtenant. The caller must `enqueue` or `start` it.
    pub(super) fn assign(&mut self, split: SplitId, name: &Name, entry: EntryId) {
        let member = self.find(split, Some(name)).unwrap_or_else(|| {
            let member = self.add_member(split, Some(name.clone()));
            self.by_name.insert((split, name.clone()), member);
            member
        });
        self.memberships.insert(entry, Membership { member, started: 0, start: Start::default() });
    }

    pub(super) fn member_of(&self, split: SplitId, entry: EntryId) -> MemberId {
        let named = self.memberships.get(entry).map(|membership| membership.member);
        named.or(self.splits[split].unnamed).expect("a split has its unnamed member")
    }

    /// The member's FIFO, unless that is the flow's own.
    pub(super) fn queue(&mut self, id: MemberId) -> Option<&mut List<EntryKey>> {
        let member = &mut self.members[id];
        member.name.is_some().then_some(&mut member.queue)
    }

    /// Counts a request that has joined the member's FIFO. `size` is its size, if that is known.
    pub(super) fn enqueue(&mut self, id: MemberId, size: Option<u64>) {
        self.set_waiting(id, self.members[id].waiting + 1, size);
    }

    /// Counts a request that has left the member's FIFO.
    pub(super) fn dequeue(&mut self, id: MemberId) {
        self.set_waiting(id, self.members[id].waiting - 1, None);
    }

    /// Forgets a request that has left the queue unserved.
    pub(super) fn withdraw(&mut self, entry: EntryId) {
        self.memberships.take(entry);
    }

    fn set_waiting(&mut self, id: MemberId, waiting: u32, size: Option<u64>) {
        let context = self.context(self.members[id].split);
        let member = &mut self.members[id];
        let (was_idle, by_waiting) = (member.is_idle(), &mut self.splits[member.split].by_waiting);
        member.waiting = waiting;
        match (member.seat, waiting) {
            (None, 0) => {}
            (None, _) => {
                member.seat = Some(by_waiting.push(id, Waiting(waiting)));
                self.tree.join(member.node, size, &context);
                self.clock.add_ready_flow();
            }
            (Some(seat), 0) => {
                by_waiting.remove(seat);
                member.seat = None;
                self.tree.leave(member.node, Set::All);
                self.clock.remove_ready_flow();
            }
            (Some(seat), _) => by_waiting.update(seat, Waiting(waiting)),
        }
        self.track_idle(id, was_idle);
    }

    /// The member whose turn it is.
    pub(super) fn pick(&mut self, split: SplitId) -> Option<MemberId> {
        let node = self.tree.pick(self.splits[split].root, Set::All, &self.context(split))?;
        Some(self.tree[node])
    }

    /// Begins to charge a request. One that waited must still be in its FIFO.
    pub(super) fn start(&mut self, split: SplitId, entry: EntryId, load: u64, slots: u16) {
        let (id, context) = (self.member_of(split, entry), self.context(split));
        let member = &mut self.members[id];
        let (was_idle, start) =
            (member.is_idle(), self.tree.start(member.node, load, false, &context));
        member.in_flight += u32::from(slots);
        member.running += 1;
        self.memberships.insert(entry, Membership { member: id, started: context.now, start });
        self.splits[split].typical.start(slots);
        self.track_idle(id, was_idle);
    }

    /// Changes what a running request owes. One that began before its flow was split owes nothing.
    pub(super) fn adjust(&mut self, entry: EntryId, change: Adjustment) {
        let Some(&Membership { member, .. }) = self.memberships.get(entry) else { return };
        let Member { split, node, .. } = self.members[member];
        self.tree.adjust(node, change, &self.context(split));
    }

    /// Ends a request that holds slots. `final_cost` is `None` if it never ran.
    pub(super) fn finish(
        &mut self,
        entry: EntryId,
        load: u64,
        slots: u16,
        final_cost: Option<u64>,
        scarce: Option<Measure>,
    ) {
        let Some(Membership { member, started, start }) = self.memberships.take(entry) else {
            return;
        };
        let Member { split, node, .. } = self.members[member];
        let context = self.context(split);
        let charge = context.final_charge(load, started, final_cost);
        let typical = &mut self.splits[split].typical;
        typical.finish(slots, charge.held);
        typical.weigh(&charge);
        self.tree.finish(node, &context.by_tokens(charge, scarce, typical.work()), start, &context);
        self.members[member].in_flight -= u32::from(slots);
        self.members[member].running -= 1;
        self.track_idle(member, false);
    }

    /// The member with the most requests waiting.
    pub(super) fn longest(&self, split: SplitId) -> Option<Longest> {
        let (Waiting(waiting), member) = self.splits[split].by_waiting.first()?;
        Some(Longest { member, waiting })
    }

    pub(super) fn waiting(&self, split: SplitId, name: Option<&Name>) -> u32 {
        self.find(split, name).map_or(0, |id| self.members[id].waiting)
    }

    /// Adds what the named members hold to `totals`. Of very many, it takes the oldest and the longest queue.
    pub(super) fn report(&self, split: SplitId, totals: &mut NameMap<Occupancy>) {
        let longest = self.longest(split).map(|longest| longest.member);
        let all = std::iter::successors(self.splits[split].members.first, |&id| {
            self.members[id].in_split.next
        });
        for id in all.take(MAX_REPORTED).filter(|&id| Some(id) != longest).chain(longest) {
            let member = &self.members[id];
            if let Some(name) = member.name.as_ref().filter(|_| !member.is_idle()) {
                let total = totals.entry(name.clone()).or_default();
                total.in_flight += member.in_flight as usize;
                total.queued += member.waiting as usize;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn made_up_names_are_forgotten_but_not_one_with_a_request() {
        let (mut subtenants, mut entries) = (Subtenants::new(Charge::SlotTime), Arena::default());
        let (split, kept, passing) = (subtenants.split(0), entries.insert(()), entries.insert(()));
        subtenants.assign(split, &Name::new("kept"), kept);
        subtenants.start(split, kept, 1, 1);
        for name in 0..3 * MAX_IDLE {
            subtenants.assign(split, &Name::new(&name.to_string()), passing);
            subtenants.start(split, passing, 1, 1);
            subtenants.finish(passing, 1, 1, Some(1), None);
        }
        let mut totals = NameMap::default();
        subtenants.report(split, &mut totals);
        assert_eq!(
            Vec::from_iter(totals),
            [(Name::new("kept"), Occupancy { in_flight: 1, queued: 0 })]
        );
        assert_eq!(subtenants.members.len(), MAX_IDLE + 2);

        subtenants.finish(kept, 1, 1, Some(1), None);
        subtenants.remove(split);
        assert!(subtenants.is_empty());
    }
}

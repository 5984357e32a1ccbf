//! Who has the most waiting per weight, which decides who loses a place in a full queue.

use std::cmp::Reverse;

use super::store::{Arena, Heap, Id, Positions};
use super::tenants::TenantId;
use crate::ticket::{Class, PerClass};
use crate::weight::Weight;

pub(super) type PileId = Id<Pile>;

/// Requests per weight, greatest first. The bits of a positive float order as its value does.
type Height = Reverse<u32>;

/// The waiting requests of one class, over all profiles: a group's, or one tenant's within or
/// outside a group.
pub(super) struct Pile {
    queued: u32,
    weight: Weight,
    class: Class,
    group: Option<PileId>,
    owner: Owner,
}

enum Owner {
    Tenant(TenantId),
    Group(Box<Heap<Height, Pile>>),
}

/// Where a request would be counted, were it to wait.
#[derive(Clone, Copy)]
pub(super) struct Claimant {
    pub(super) pile: Option<PileId>,
    pub(super) weight: Weight,
}

/// A pile is in a heap while it has requests. Its key there is an upper bound, lowered only when
/// a victim is needed, so that dispatch does no work here.
#[derive(Default)]
pub(super) struct Backlog {
    piles: Arena<Pile>,
    classes: PerClass<Heap<Height, Pile>>,
    positions: Positions,
}

fn height(queued: u32, weight: Weight) -> Height {
    Reverse(((f64::from(queued) / weight.get()) as f32).to_bits())
}

impl Backlog {
    #[cfg(test)]
    pub(super) fn len(&self) -> usize {
        self.piles.len()
    }

    pub(super) fn open_group(&mut self, class: Class, weight: Weight) -> PileId {
        self.piles.insert(Pile {
            queued: 0,
            weight,
            class,
            group: None,
            owner: Owner::Group(Box::default()),
        })
    }

    pub(super) fn open(
        &mut self,
        tenant: TenantId,
        class: Class,
        group: Option<PileId>,
        weight: Weight,
    ) -> PileId {
        self.piles.insert(Pile { queued: 0, weight, class, group, owner: Owner::Tenant(tenant) })
    }

    pub(super) fn close_if_empty(&mut self, id: PileId) {
        if self.piles[id].queued == 0 {
            self.piles.remove(id);
        }
    }

    /// The heap of a group's tenants, or else of the class's groups and ungrouped tenants.
    fn heap(
        &mut self,
        class: Class,
        group: Option<PileId>,
    ) -> (&mut Heap<Height, Pile>, &mut Positions) {
        let heap = match group.map(|group| &mut self.piles[group].owner) {
            Some(Owner::Group(members)) => members,
            _ => &mut self.classes[class],
        };
        (heap, &mut self.positions)
    }

    pub(super) fn add(&mut self, id: PileId) {
        let pile = &mut self.piles[id];
        pile.queued += 1;
        let Pile { queued, weight, class, group, .. } = *pile;
        if queued == 1 {
            let (heap, positions) = self.heap(class, group);
            heap.push(positions, id, height(queued, weight));
        } else {
            self.raise(id);
        }
        if let Some(group) = group {
            self.add(group);
        }
    }

    pub(super) fn subtract(&mut self, id: PileId) {
        let pile = &mut self.piles[id];
        pile.queued -= 1;
        let Pile { queued, class, group, .. } = *pile;
        if queued == 0 {
            let (heap, positions) = self.heap(class, group);
            heap.remove(positions, id);
        }
        if let Some(group) = group {
            self.subtract(group);
        }
    }

    pub(super) fn set_weight(&mut self, id: PileId, weight: Weight) {
        self.piles[id].weight = weight;
        if self.piles[id].queued > 0 {
            self.raise(id);
        }
    }

    fn raise(&mut self, id: PileId) {
        let Pile { queued, weight, class, group, .. } = self.piles[id];
        let (heap, positions) = self.heap(class, group);
        if height(queued, weight) < heap.key(positions, id) {
            heap.update(positions, id, height(queued, weight));
        }
    }

    fn tallest(&mut self, class: Class, group: Option<PileId>) -> Option<(Height, PileId)> {
        loop {
            let (bound, id) = self.heap(class, group).0.peek()?;
            let actual = height(self.piles[id].queued, self.piles[id].weight);
            if actual == bound {
                return Some((actual, id));
            }
            let (heap, positions) = self.heap(class, group);
            heap.update(positions, id, actual);
        }
    }

    /// The tenant's pile that `id` is, or else the tallest within it.
    fn descend(&mut self, id: PileId) -> Option<(TenantId, PileId)> {
        match self.piles[id].owner {
            Owner::Tenant(tenant) => Some((tenant, id)),
            Owner::Group(_) => {
                let (_, member) = self.tallest(self.piles[id].class, Some(id))?;
                self.descend(member)
            }
        }
    }

    /// The group, then tenant, with the most waiting per weight in a class.
    pub(super) fn victim(&mut self, class: Class) -> Option<(TenantId, PileId)> {
        let (_, id) = self.tallest(class, None)?;
        self.descend(id)
    }

    /// As `victim`, but only one with more per weight than the claimant would have. A claimant
    /// whose group can take from no other may still take from within it.
    pub(super) fn victim_above(
        &mut self,
        class: Class,
        group: Option<Claimant>,
        tenant: Claimant,
    ) -> Option<(TenantId, PileId)> {
        let id = match group {
            None => self.taller_than(class, None, tenant),
            Some(group) => self
                .taller_than(class, None, group)
                .or_else(|| self.taller_than(class, Some(group.pile?), tenant)),
        };
        self.descend(id?)
    }

    fn taller_than(
        &mut self,
        class: Class,
        within: Option<PileId>,
        claimant: Claimant,
    ) -> Option<PileId> {
        let queued = claimant.pile.map_or(0, |pile| self.piles[pile].queued);
        let (tallest, id) = self.tallest(class, within)?;
        (tallest < height(queued + 1, claimant.weight)).then_some(id)
    }
}

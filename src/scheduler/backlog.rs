//! Who has the most waiting per weight, which decides who loses a place in a full queue.

use super::store::{Arena, Id, Key, Seat, Tournament};
use super::tenants::TenantId;
use crate::ticket::{Class, PerClass};
use crate::weight::Weight;

pub(super) type PileId = Id<Pile>;

/// Requests per weight. The greatest comes first.
#[derive(Clone, Copy)]
struct Height(f32);

impl Height {
    fn of(queued: u32, weight: Weight) -> Self {
        Self((f64::from(queued) / weight.get()) as f32)
    }
}

impl Key for Height {
    const LAST: Self = Self(0.0);

    fn precedes(&self, other: &Self) -> bool {
        self.0 > other.0
    }
}

/// The waiting requests of one class, over all profiles: a group's, or one tenant's within or
/// outside a group.
pub(super) struct Pile {
    queued: u32,
    weight: Weight,
    class: Class,
    group: Option<PileId>,
    /// Among its rivals, while it has requests.
    seat: Option<Seat>,
    owner: Owner,
}

enum Owner {
    Tenant(TenantId),
    Group(Box<Tournament<Height, Pile>>),
}

/// Where a request would be counted, were it to wait.
#[derive(Clone, Copy)]
pub(super) struct Claimant {
    pub(super) pile: Option<PileId>,
    pub(super) weight: Weight,
}

#[derive(Default)]
pub(super) struct Backlog {
    piles: Arena<Pile>,
    classes: PerClass<Tournament<Height, Pile>>,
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
            seat: None,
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
        self.piles.insert(Pile {
            queued: 0,
            weight,
            class,
            group,
            seat: None,
            owner: Owner::Tenant(tenant),
        })
    }

    pub(super) fn close_if_empty(&mut self, id: PileId) {
        if self.piles[id].queued == 0 {
            self.piles.remove(id);
        }
    }

    /// A group's tenants, or else the class's groups and ungrouped tenants.
    fn rivals(&mut self, class: Class, group: Option<PileId>) -> &mut Tournament<Height, Pile> {
        match group.map(|group| &mut self.piles[group].owner) {
            Some(Owner::Group(members)) => members,
            _ => &mut self.classes[class],
        }
    }

    /// One of the pile's flows has `now` requests, where it had `before`.
    pub(super) fn recount(&mut self, id: PileId, before: u32, now: u32) {
        self.piles[id].queued = self.piles[id].queued - before + now;
        self.rank(id);
        if let Some(group) = self.piles[id].group {
            self.recount(group, before, now);
        }
    }

    pub(super) fn set_weight(&mut self, id: PileId, weight: Weight) {
        self.piles[id].weight = weight;
        self.rank(id);
    }

    fn rank(&mut self, id: PileId) {
        let Pile { queued, weight, class, group, seat, .. } = self.piles[id];
        let rivals = self.rivals(class, group);
        match (seat, queued) {
            (None, 0) => {}
            (None, 1..) => self.piles[id].seat = Some(rivals.push(id, Height::of(queued, weight))),
            (Some(seat), 1..) => rivals.update(seat, Height::of(queued, weight)),
            (Some(seat), 0) => {
                rivals.remove(seat);
                self.piles[id].seat = None;
            }
        }
    }

    /// The tenant's pile that `id` is, or else the tallest within it.
    fn descend(&mut self, id: PileId) -> Option<(TenantId, PileId)> {
        match self.piles[id].owner {
            Owner::Tenant(tenant) => Some((tenant, id)),
            Owner::Group(_) => {
                let (_, member) = self.rivals(self.piles[id].class, Some(id)).first()?;
                self.descend(member)
            }
        }
    }

    /// The group, then tenant, with the most waiting per weight in a class.
    pub(super) fn victim(&mut self, class: Class) -> Option<(TenantId, PileId)> {
        let (_, id) = self.rivals(class, None).first()?;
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
        let (tallest, id) = self.rivals(class, within).first()?;
        tallest.precedes(&Height::of(queued + 1, claimant.weight)).then_some(id)
    }
}

//! Who has the most waiting per weight, which decides who loses a place in a full queue.

use super::store::{Arena, Id, Key, Seat, Tournament};
use super::tenants::TenantId;
use crate::ticket::{Class, PerClass};
use crate::weight::Weight;

pub(super) type PileId = Id<Pile>;

/// Requests per weight. The greatest comes first.
#[derive(Clone, Copy, PartialEq)]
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

/// A pile's key among its rivals is an upper bound, lowered only when a victim is needed, so that
/// dispatch does no work here.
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

    #[inline]
    pub(super) fn add(&mut self, id: PileId) {
        let mut next = Some(id);
        while let Some(id) = next {
            self.piles[id].queued += 1;
            next = self.piles[id].group;
            self.raise(id);
        }
    }

    #[inline]
    pub(super) fn subtract(&mut self, id: PileId) {
        let mut next = Some(id);
        while let Some(id) = next {
            let pile = &mut self.piles[id];
            pile.queued -= 1;
            let Pile { queued, class, group, .. } = *pile;
            if let Some(seat) = pile.seat.take_if(|_| queued == 0) {
                self.rivals(class, group).remove(seat);
            }
            next = group;
        }
    }

    pub(super) fn set_weight(&mut self, id: PileId, weight: Weight) {
        self.piles[id].weight = weight;
        if self.piles[id].queued > 0 {
            self.raise(id);
        }
    }

    #[inline(always)]
    fn raise(&mut self, id: PileId) {
        let Pile { queued, weight, class, group, seat, .. } = self.piles[id];
        let (rivals, height) = (self.rivals(class, group), Height::of(queued, weight));
        match seat {
            None => self.piles[id].seat = Some(rivals.push(id, height)),
            Some(seat) if height.precedes(&rivals.key(seat)) => rivals.update(seat, height),
            Some(_) => {}
        }
    }

    fn tallest(&mut self, class: Class, group: Option<PileId>) -> Option<(Height, PileId)> {
        loop {
            let (bound, id) = self.rivals(class, group).first()?;
            let Pile { queued, weight, seat, .. } = self.piles[id];
            let actual = Height::of(queued, weight);
            if actual == bound {
                return Some((actual, id));
            }
            self.rivals(class, group).update(seat?, actual);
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
        tallest.precedes(&Height::of(queued + 1, claimant.weight)).then_some(id)
    }
}

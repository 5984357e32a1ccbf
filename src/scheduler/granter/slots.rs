//! Whether a request may start now: the ceiling, reservations, headroom and tenants' caps.

use super::{Blocker, Candidate, Stance};
use crate::policy::Limits;
use crate::scheduler::ids::Pick;
use crate::ticket::{Class, PerClass};

/// Without it, rounding could turn a share of one in ten into one in eleven.
const ROUNDING_MARGIN: f64 = 1.0 + 1e-9;

/// Reserved shares may add up to everything, which would leave no learned limit to be a part of.
const MIN_UNRESERVED: f64 = 0.1;

/// Wide requests are narrowed beyond this, so that a tenant's count cannot overflow.
const MAX_HELD: u32 = u32::MAX / 2;

/// Which requests of a class may take a slot.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub(crate) enum Access {
    /// No slot is free for the class.
    None,
    /// Only headroom is free. It may be filled while a tenant with nothing in flight wants a slot.
    Headroom,
    Open,
}

/// The slots that are kept for some requests only.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct SpareSlots {
    pub(crate) headroom: usize,
    pub(crate) reserved: PerClass<usize>,
}

impl SpareSlots {
    /// What the policy keeps under a ceiling.
    pub(crate) fn of(limits: &Limits, ceiling: usize) -> Self {
        let by_share =
            |class| (ceiling as f64 * limits.reserved_share[class] * ROUNDING_MARGIN) as usize;
        let reserved = PerClass::from_fn(|class| limits.reserved_slots[class].max(by_share(class)));
        Self { headroom: limits.headroom, reserved }.within(ceiling)
    }

    /// What the policy keeps on top of a learned limit. A share is a part of the two together.
    pub(crate) fn beside(limits: &Limits, slots: usize) -> Self {
        let shared: f64 = limits.reserved_share.0.iter().sum();
        let whole = slots as f64 / (1.0 - shared).max(MIN_UNRESERVED);
        let by_share = |class| (whole * limits.reserved_share[class]) as usize;
        let reserved = PerClass::from_fn(|class| limits.reserved_slots[class].max(by_share(class)));
        Self { headroom: limits.headroom, reserved }
    }

    /// Higher classes come first, and one slot stays open to all.
    fn within(mut self, ceiling: usize) -> Self {
        let mut left = ceiling.saturating_sub(1);
        for class in Class::ALL.into_iter().rev() {
            self.reserved[class] = self.reserved[class].min(left);
            left -= self.reserved[class];
        }
        self
    }
}

/// The class of the wide request that free slots are kept for.
#[derive(Clone, Copy)]
struct Kept {
    class: Class,
    is_from_higher_classes: bool,
}

/// Invariants: `in_flight` is the sum of `by_class`, and the reservations leave one slot open to all.
pub(crate) struct Slots {
    /// The smaller of the static capacity and the adaptive ceiling.
    ceiling: usize,
    in_flight: usize,
    by_class: PerClass<usize>,
    reserved: PerClass<usize>,
    /// Whether there are reservations, or slots are kept for a wide request.
    has_claims: bool,
    kept: Option<Kept>,
    headroom: usize,
    /// It takes the place of the policy's, where that is for several schedulers together.
    spare_share: Option<SpareSlots>,
    observe: bool,
    out_of_turn: usize,
    promotion_share: f64,
    promoted: usize,
    dispatches_since_promotion: u32,
    last_promoted: Class,
}

impl Slots {
    pub(crate) fn new(limits: &Limits) -> Self {
        let mut slots = Self {
            ceiling: 0,
            in_flight: 0,
            by_class: PerClass::default(),
            reserved: PerClass::default(),
            has_claims: false,
            kept: None,
            headroom: 0,
            spare_share: None,
            observe: false,
            out_of_turn: 0,
            promotion_share: 0.0,
            promoted: 0,
            dispatches_since_promotion: u32::MAX,
            last_promoted: Class::Bulk,
        };
        slots.configure(limits, limits.capacity);
        slots
    }

    /// Sets the ceiling, up to the capacity. Reservations are worked out afresh, so that none drifts
    /// as the ceiling moves.
    pub(crate) fn configure(&mut self, limits: &Limits, ceiling: usize) {
        self.ceiling = ceiling.min(limits.capacity);
        self.observe = limits.observe;
        self.promotion_share = limits.promotion_share * ROUNDING_MARGIN;
        SpareSlots { headroom: self.headroom, reserved: self.reserved } =
            self.spare(limits, self.ceiling);
        self.has_claims = self.kept.is_some() || self.reserved != PerClass::default();
    }

    fn spare(&self, limits: &Limits, ceiling: usize) -> SpareSlots {
        let Some(share) = self.spare_share else { return SpareSlots::of(limits, ceiling) };
        SpareSlots { headroom: share.headroom.min(limits.headroom), ..share.within(ceiling) }
    }

    /// It applies with the next ceiling, or a slot that is being given up could be filled in between.
    pub(crate) fn set_spare_share(&mut self, share: Option<SpareSlots>) {
        self.spare_share = share;
    }

    /// Closes free slots to all but the wide request of this class whose turn has come.
    pub(crate) fn keep_for(&mut self, class: Class, is_from_higher_classes: bool) {
        (self.kept, self.has_claims) = (Some(Kept { class, is_from_higher_classes }), true);
    }

    pub(crate) fn keep_nothing(&mut self) {
        (self.kept, self.has_claims) = (None, self.reserved != PerClass::default());
    }

    pub(crate) fn is_keeping(&self) -> bool {
        self.kept.is_some()
    }

    /// Whether a request of the class may go out of turn, to a slot that is otherwise kept for a wide request.
    pub(crate) fn has_headroom_beside_wide(&self, class: Class) -> bool {
        !self.may_overtake(class)
            && self.may_skip_turn()
            && self.unreserved_for(class, self.in_flight) > 0
    }

    /// Whether the class may take slots that are kept for a wide request.
    pub(crate) fn may_overtake(&self, class: Class) -> bool {
        self.kept.is_none_or(|kept| class > kept.class && !kept.is_from_higher_classes)
    }

    /// How many slots a request takes if it starts now: no more than it could ever get.
    pub(crate) fn width(&self, &Candidate { lane, holding, slots, .. }: &Candidate) -> u16 {
        if slots <= 1 {
            return slots;
        }
        let others = Class::ALL.into_iter().filter(|&other| other != lane.class());
        let open = self.ceiling - others.map(|other| self.reserved[other]).sum::<usize>();
        // Requests that come out of turn may never all have ended.
        let open = open.saturating_sub(self.out_of_turn);
        let countable = MAX_HELD.saturating_sub(holding.held);
        open.min(holding.cap.min(countable) as usize).clamp(1, slots.into()) as u16
    }

    pub(crate) fn check(&self, candidate: &Candidate) -> Option<Blocker> {
        let (class, holding, width) =
            (candidate.lane.class(), candidate.holding, self.width(candidate));
        if holding.is_capped() || holding.held.saturating_add(width.into()) > holding.cap {
            return Some(Blocker::Cap { width });
        }
        // A wide request leaves headroom free, unless its tenant has nothing in flight or it may preempt.
        let fits = |may_preempt: bool| {
            let spare = if holding.held > 0 && !may_preempt { self.headroom } else { 0 };
            self.unreserved_for(class, self.in_flight) >= spare.saturating_add(width.into())
        };
        let is_wide = candidate.slots > 1;
        let is_contended = match candidate.stance {
            Stance::InTurn { may_preempt, .. } if is_wide => {
                return (!fits(may_preempt)).then_some(Blocker::Slots);
            }
            Stance::InTurn { pick: Pick::OutOfTurn, .. }
                if self.has_headroom_beside_wide(class) =>
            {
                return None;
            }
            Stance::InTurn { .. } => {
                return (self.allowed(class) == Access::None).then_some(Blocker::Slots);
            }
            Stance::Arriving { is_contended, .. } => is_contended,
        };
        match self.allowed(class) {
            _ if is_wide && !(self.may_overtake(class) && fits(false)) => Some(Blocker::Slots),
            Access::Open => None,
            Access::Headroom if holding.held == 0 && !is_contended => None,
            Access::Headroom if holding.held == 0 && !is_wide => Some(Blocker::Order),
            _ if holding.held == 0 && !is_wide && self.has_headroom_beside_wide(class) => {
                Some(Blocker::Order)
            }
            _ => Some(Blocker::Slots),
        }
    }

    pub(crate) fn ceiling(&self) -> usize {
        self.ceiling
    }

    pub(crate) fn in_flight(&self) -> usize {
        self.in_flight
    }

    pub(crate) fn class_in_flight(&self, class: Class) -> usize {
        self.by_class[class]
    }

    pub(crate) fn is_full(&self) -> bool {
        self.in_flight >= self.ceiling
    }

    fn unused_reservation(&self, class: Class) -> usize {
        self.reserved[class].saturating_sub(self.by_class[class])
    }

    /// How many slots headroom and reservations may be keeping from the requests that wait.
    pub(crate) fn kept_free(&self) -> usize {
        let unused: usize = Class::ALL.map(|class| self.unused_reservation(class)).iter().sum();
        unused.saturating_add(self.headroom)
    }

    /// The slots that the class could take if `in_flight` were held.
    fn free_for(&self, class: Class, in_flight: usize) -> usize {
        if !self.has_claims {
            return self.ceiling.saturating_sub(in_flight);
        }
        let free = self.unreserved_for(class, in_flight);
        match self.kept {
            _ if self.may_overtake(class) => free,
            Some(kept) if kept.class == class => 0,
            _ => free.min(self.unused_reservation(class)),
        }
    }

    fn unreserved_for(&self, class: Class, in_flight: usize) -> usize {
        let free = self.ceiling.saturating_sub(in_flight);
        let others = Class::ALL.into_iter().filter(|&other| other != class);
        free.saturating_sub(others.map(|other| self.unused_reservation(other)).sum())
    }

    /// What the policy allows the class, whether or not it is enforced.
    fn allowed(&self, class: Class) -> Access {
        match self.free_for(class, self.in_flight) {
            0 => Access::None,
            free if free <= self.headroom => Access::Headroom,
            _ => Access::Open,
        }
    }

    /// Which waiting requests of the class may take a slot.
    pub(crate) fn access(&self, class: Class) -> Access {
        if self.observe { Access::Open } else { self.allowed(class) }
    }

    pub(crate) fn has_headroom(&self) -> bool {
        self.headroom > 0
    }

    /// Whether one more request may be admitted out of turn.
    pub(crate) fn may_skip_turn(&self) -> bool {
        self.out_of_turn < self.headroom
    }

    /// Whether one slot taken from another class would let this class run. Headroom is no obstacle,
    /// because the exchange leaves as many slots free as before.
    pub(crate) fn would_gain_from_preemption(&self, class: Class) -> bool {
        self.in_flight.checked_sub(1).is_some_and(|rest| self.free_for(class, rest) > 0)
    }

    /// The slots that the class could take if all that lower classes can spare were preempted.
    pub(crate) fn free_after_preemption(
        &self,
        class: Class,
        preemptible: &PerClass<usize>,
    ) -> usize {
        let donors = Class::ALL.into_iter().filter(|&donor| donor < class);
        let spare = donors.map(|donor| {
            preemptible[donor].min(self.by_class[donor].saturating_sub(self.reserved[donor]))
        });
        self.unreserved_for(class, self.in_flight - spare.sum::<usize>())
    }

    pub(crate) fn is_over_reservation(&self, class: Class) -> bool {
        self.by_class[class] > self.reserved[class]
    }

    /// The classes that may be promoted now, in the order in which they take turns. `learned` is the
    /// ceiling that the learned limits amount to.
    pub(crate) fn promotable(&self, learned: usize) -> impl Iterator<Item = Class> + use<> {
        let (share, last) = (self.promotion_share, self.last_promoted);
        let has_room = (f64::from(self.dispatches_since_promotion) + 1.0) * share >= 1.0
            && self.promoted < ((self.ceiling.min(learned) as f64 * share) as usize).max(1);
        let turns = Class::ALL.into_iter().rev().cycle().skip_while(move |&class| class != last);
        turns.skip(1).take(if has_room { Class::ALL.len() } else { 0 })
    }

    /// `pick` is `None` for a request that did not wait.
    pub(crate) fn occupy(&mut self, class: Class, width: u16, pick: Option<Pick>) {
        self.in_flight += usize::from(width);
        self.by_class[class] += usize::from(width);
        let Some(pick) = pick else { return };
        self.dispatches_since_promotion = self.dispatches_since_promotion.saturating_add(1);
        match pick {
            Pick::Ordinary => {}
            Pick::Promoted => {
                self.promoted += 1;
                (self.dispatches_since_promotion, self.last_promoted) = (0, class);
            }
            Pick::OutOfTurn => {
                debug_assert!(self.may_skip_turn());
                self.out_of_turn += 1;
            }
        }
    }

    pub(crate) fn vacate(&mut self, class: Class, width: u16, pick: Pick) {
        self.in_flight -= usize::from(width);
        self.by_class[class] -= usize::from(width);
        match pick {
            Pick::Ordinary => {}
            Pick::Promoted => self.promoted -= 1,
            Pick::OutOfTurn => self.out_of_turn -= 1,
        }
        debug_assert_eq!(self.in_flight, self.by_class.0.iter().sum::<usize>());
        debug_assert!(self.promoted + self.out_of_turn <= self.in_flight);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Policy;

    #[test]
    fn headroom_lies_below_the_reservations_of_other_classes() {
        let policy = Policy::builder().capacity(4).headroom(1).reserved_slots(Class::System, 2);
        let mut slots = Slots::new(policy.build().unwrap().rules.default_limits());
        assert_eq!(slots.access(Class::Bulk), Access::Open);
        slots.occupy(Class::Bulk, 1, None);
        assert_eq!(slots.access(Class::Bulk), Access::Headroom);

        slots.occupy(Class::Bulk, 1, Some(Pick::OutOfTurn));
        assert_eq!(
            [Class::Bulk, Class::System].map(|c| slots.access(c)),
            [Access::None, Access::Open]
        );
        assert!(!slots.may_skip_turn());
        slots.vacate(Class::Bulk, 1, Pick::OutOfTurn);
        assert!(slots.may_skip_turn());
    }
}

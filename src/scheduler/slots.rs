//! Whether a request may start now: the ceiling, reservations, headroom and tenants' caps.

use crate::policy::Limits;
use crate::ticket::{Class, PerClass};

/// Without it, rounding could turn a share of one in ten into one in eleven.
const ROUNDING_MARGIN: f64 = 1.0 + 1e-9;

/// Which requests of a class may take a slot.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub(super) enum Access {
    /// No slot is free for the class.
    None,
    /// Only headroom is free. It may be filled while a tenant with nothing in flight wants a slot.
    Headroom,
    Open,
}

/// Which slots a tenant may take, given those that it holds.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) enum Eligibility {
    Capped,
    #[default]
    Ordinary,
    /// It has nothing in flight, and the policy keeps headroom for such tenants.
    EmptyHanded,
}

/// Why a request has its slot.
#[derive(Clone, Copy, Debug, PartialEq)]
#[allow(clippy::enum_variant_names, reason = "the manual says \"out of turn\"")]
pub(crate) enum Turn {
    Ordinary,
    /// Its class was starved by higher ones.
    Promoted,
    /// It took headroom, ahead of the request that the ordinary order had picked.
    OutOfTurn,
}

/// Invariants: `in_flight` is the sum of `by_class`, and the reservations leave one slot open to all.
pub(super) struct Slots {
    /// The smaller of the static capacity and the adaptive ceiling.
    ceiling: usize,
    in_flight: usize,
    by_class: PerClass<usize>,
    reserved: PerClass<usize>,
    has_reservations: bool,
    headroom: usize,
    observe: bool,
    /// Whether the ceiling is only an experiment on a backend that may be healthy.
    is_tentative: bool,
    out_of_turn: usize,
    promotion_share: f64,
    promoted: usize,
    dispatches_since_promotion: u32,
    last_promoted: Class,
}

impl Slots {
    pub(super) fn new(limits: &Limits) -> Self {
        let mut slots = Self {
            ceiling: 0,
            in_flight: 0,
            by_class: PerClass::default(),
            reserved: PerClass::default(),
            has_reservations: false,
            headroom: 0,
            observe: false,
            is_tentative: false,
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
    pub(super) fn configure(&mut self, limits: &Limits, ceiling: usize) {
        self.ceiling = ceiling.min(limits.capacity);
        (self.headroom, self.observe) = (limits.headroom, limits.observe);
        self.promotion_share = limits.promotion_share * ROUNDING_MARGIN;
        self.reserved = reservations(limits, self.ceiling);
        self.has_reservations = self.reserved != PerClass::default();
    }

    /// The least ceiling under which `load` slots can be in use, beside the reservations that are idle now.
    pub(super) fn ceiling_for(&self, limits: &Limits, load: usize) -> usize {
        let mut ceiling = load;
        // A reserved share grows with the ceiling, so this takes a few rounds to settle.
        for _ in 0..64 {
            let reserved = reservations(limits, ceiling);
            let idle = Class::ALL.map(|class| reserved[class].saturating_sub(self.by_class[class]));
            match load.saturating_add(idle.iter().sum()) {
                enough if enough <= ceiling => break,
                more => ceiling = more,
            }
        }
        ceiling
    }

    pub(super) fn set_tentative(&mut self, is_tentative: bool) {
        self.is_tentative = is_tentative;
    }

    #[inline]
    pub(super) fn ceiling(&self) -> usize {
        self.ceiling
    }

    #[inline]
    pub(super) fn in_flight(&self) -> usize {
        self.in_flight
    }

    pub(super) fn class_in_flight(&self, class: Class) -> usize {
        self.by_class[class]
    }

    #[inline]
    pub(super) fn is_full(&self) -> bool {
        self.in_flight >= self.ceiling
    }

    fn unused_reservation(&self, class: Class) -> usize {
        self.reserved[class].saturating_sub(self.by_class[class])
    }

    /// How many slots headroom and reservations may be keeping from the requests that wait.
    pub(super) fn kept_free(&self) -> usize {
        let unused: usize = Class::ALL.map(|class| self.unused_reservation(class)).iter().sum();
        unused.saturating_add(self.headroom)
    }

    /// The slots that the class could take if `in_flight` were held.
    #[inline]
    fn free_for(&self, class: Class, in_flight: usize) -> usize {
        let free = self.ceiling.saturating_sub(in_flight);
        if !self.has_reservations {
            return free;
        }
        let others = Class::ALL.into_iter().filter(|&other| other != class);
        free.saturating_sub(others.map(|other| self.unused_reservation(other)).sum())
    }

    /// What the policy allows the class, whether or not it is enforced.
    #[inline]
    fn allowed(&self, class: Class) -> Access {
        match self.free_for(class, self.in_flight) {
            0 => Access::None,
            free if free <= self.headroom => Access::Headroom,
            _ => Access::Open,
        }
    }

    /// Which waiting requests of the class may take a slot.
    #[inline]
    pub(super) fn access(&self, class: Class) -> Access {
        if self.observe { Access::Open } else { self.allowed(class) }
    }

    /// Which slots the tenant's waiting requests may take.
    #[inline]
    pub(super) fn eligibility(&self, held: u32, cap: u32) -> Eligibility {
        match held {
            _ if self.observe => Eligibility::Ordinary,
            _ if held >= cap => Eligibility::Capped,
            0 if self.headroom > 0 => Eligibility::EmptyHanded,
            _ => Eligibility::Ordinary,
        }
    }

    /// What the policy allows a new request of a tenant that holds `held` slots, enforced or not.
    #[inline]
    pub(super) fn access_on_arrival(&self, class: Class, held: u32, cap: u32) -> Access {
        match self.allowed(class) {
            _ if held >= cap => Access::None,
            Access::Headroom if held > 0 => Access::None,
            access => access,
        }
    }

    #[inline]
    pub(super) fn has_headroom(&self) -> bool {
        self.headroom > 0
    }

    /// Whether one more request may be admitted out of turn.
    pub(super) fn may_skip_turn(&self) -> bool {
        self.out_of_turn < self.headroom
    }

    /// Whether one slot taken from another class would let this class run. Headroom is no obstacle,
    /// because the exchange leaves as many slots free as before. No work is thrown away for a tentative ceiling.
    pub(super) fn would_gain_from_preemption(&self, class: Class) -> bool {
        !self.is_tentative
            && self.in_flight.checked_sub(1).is_some_and(|rest| self.free_for(class, rest) > 0)
    }

    pub(super) fn is_over_reservation(&self, class: Class) -> bool {
        self.by_class[class] > self.reserved[class]
    }

    /// The classes that may be promoted now, in the order in which they take turns.
    pub(super) fn promotable(&self) -> impl Iterator<Item = Class> + use<> {
        let (share, last) = (self.promotion_share, self.last_promoted);
        let has_room = (f64::from(self.dispatches_since_promotion) + 1.0) * share >= 1.0
            && self.promoted < ((self.ceiling as f64 * share) as usize).max(1);
        let turns = Class::ALL.into_iter().rev().cycle().skip_while(move |&class| class != last);
        turns.skip(1).take(if has_room { Class::ALL.len() } else { 0 })
    }

    /// Counts a request that did not wait.
    #[inline]
    pub(super) fn occupy(&mut self, class: Class) {
        self.in_flight += 1;
        self.by_class[class] += 1;
    }

    /// Counts a request that comes from the queue.
    #[inline]
    pub(super) fn dispatch(&mut self, class: Class, turn: Turn) {
        self.occupy(class);
        self.dispatches_since_promotion = self.dispatches_since_promotion.saturating_add(1);
        match turn {
            Turn::Ordinary => {}
            Turn::Promoted => {
                self.promoted += 1;
                (self.dispatches_since_promotion, self.last_promoted) = (0, class);
            }
            Turn::OutOfTurn => {
                debug_assert!(self.may_skip_turn());
                self.out_of_turn += 1;
            }
        }
    }

    #[inline]
    pub(super) fn vacate(&mut self, class: Class, turn: Turn) {
        self.in_flight -= 1;
        self.by_class[class] -= 1;
        match turn {
            Turn::Ordinary => {}
            Turn::Promoted => self.promoted -= 1,
            Turn::OutOfTurn => self.out_of_turn -= 1,
        }
        debug_assert_eq!(self.in_flight, self.by_class.0.iter().sum::<usize>());
        debug_assert!(self.promoted + self.out_of_turn <= self.in_flight);
    }
}

/// The slots that are reserved under a ceiling. Higher classes come first, and one slot stays open to all.
fn reservations(limits: &Limits, ceiling: usize) -> PerClass<usize> {
    let (mut reserved, mut left) = (PerClass::default(), ceiling.saturating_sub(1));
    for class in Class::ALL.into_iter().rev() {
        let by_share = (ceiling as f64 * limits.reserved_share[class] * ROUNDING_MARGIN) as usize;
        reserved[class] = limits.reserved_slots[class].max(by_share).min(left);
        left -= reserved[class];
    }
    reserved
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
        slots.occupy(Class::Bulk);
        assert_eq!(slots.access_on_arrival(Class::Bulk, 0, 1), Access::Headroom);
        assert_eq!(slots.access_on_arrival(Class::Bulk, 1, 9), Access::None);
        assert_eq!(slots.access_on_arrival(Class::System, 1, 1), Access::None);

        slots.dispatch(Class::Bulk, Turn::OutOfTurn);
        assert_eq!(
            [Class::Bulk, Class::System].map(|c| slots.access(c)),
            [Access::None, Access::Open]
        );
        assert!(!slots.may_skip_turn());
        slots.vacate(Class::Bulk, Turn::OutOfTurn);
        assert!(slots.may_skip_turn());
    }
}

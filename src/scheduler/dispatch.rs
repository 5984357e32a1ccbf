//! Which class gets a free slot: strict priority, with promotion of starved classes, headroom for
//! tenants that hold nothing, and preemption.

use super::clock::Time;
use super::ids::RequestId;
use super::queue::{Offer, Queue};
use super::slots::{Access, Slots, Turn};
use crate::policy::Limits;
use crate::ticket::Class;

#[derive(Clone, Copy)]
pub(super) struct Choice {
    pub(super) class: Class,
    pub(super) offer: Offer,
    pub(super) turn: Turn,
}

/// A running request that should give its slot to a waiting one.
pub(super) struct Preemption {
    pub(super) victim: RequestId,
    pub(super) for_class: Class,
}

/// The state of one choice.
pub(super) struct Dispatch<'a> {
    pub(super) queue: &'a mut Queue,
    pub(super) slots: &'a Slots,
    pub(super) limits: &'a Limits,
    pub(super) now: Time,
}

impl Dispatch<'_> {
    /// The request that should take a free slot.
    ///
    /// Headroom is filled only while a tenant with nothing in flight waits for it. That tenant gets
    /// the slot out of turn, unless as many requests run out of turn as there is headroom. Beyond
    /// that the ordinary order decides, or many small tenants would take every slot.
    #[inline]
    pub(super) fn next(&mut self) -> Option<Choice> {
        if self.slots.is_full() && !self.limits.observe {
            return None;
        }
        let claim = if self.slots.has_headroom() { self.claim_to_headroom() } else { None };
        let least = if claim.is_some() { Access::Headroom } else { Access::Open };
        let ordinary = self.in_order(least)?;
        let Some(claim) = claim else { return Some(ordinary) };
        let is_out_of_turn = self.slots.may_skip_turn()
            && claim.offer.slots == 1
            && self.slots.access(ordinary.class) == Access::Headroom
            && ordinary.turn == Turn::Ordinary
            && !ordinary.offer.is_empty_handed;
        Some(if is_out_of_turn { claim } else { ordinary })
    }

    #[inline(never)]
    fn claim_to_headroom(&mut self) -> Option<Choice> {
        Class::ALL.into_iter().rev().find_map(|class| {
            let is_due =
                self.queue.class_len(class) > 0 && self.slots.access(class) == Access::Headroom;
            let offer = is_due.then(|| self.queue.offer_of_empty_handed(class))??;
            Some(Choice { class, offer, turn: Turn::OutOfTurn })
        })
    }

    /// The ordinary order, among the classes that have at least this access to a slot.
    #[inline]
    fn in_order(&mut self, least: Access) -> Option<Choice> {
        let mut classes = Class::ALL.into_iter().rev();
        let (highest, offer) =
            classes.find_map(|class| Some((class, self.offer(class, least)?)))?;
        let others_wait = self.queue.class_len(highest) < self.queue.len();
        let promotion = if others_wait { self.promotion(highest, least) } else { None };
        promotion.or(Some(Choice { class: highest, offer, turn: Turn::Ordinary }))
    }

    #[inline]
    fn offer(&mut self, class: Class, least: Access) -> Option<Offer> {
        (self.queue.class_len(class) > 0 && self.slots.access(class) >= least)
            .then(|| self.queue.offer(class))?
    }

    #[inline(never)]
    fn promotion(&mut self, highest: Class, least: Access) -> Option<Choice> {
        self.slots.promotable().filter(|&class| class < highest).find_map(|class| {
            let offer = self.offer(class, least)?;
            (self.now.since(offer.waiting_since) >= self.limits.starvation_threshold[class])
                .then_some(Choice { class, offer, turn: Turn::Promoted })
        })
    }

    /// Call it only when no waiting request can take a free slot.
    #[inline]
    pub(super) fn preemption(&mut self) -> Option<Preemption> {
        let least = self.limits.preemption?;
        let for_class = Class::ALL.into_iter().rfind(|&class| {
            class >= least
                && self.slots.would_gain_from_preemption(class)
                && self.offer(class, Access::None).is_some()
        })?;
        self.preemption_for(for_class)
    }

    /// As `preemption`, with the request that it is for. That may be one that slots are `kept` for.
    pub(super) fn preemption_beside(
        &mut self,
        kept: Option<Choice>,
    ) -> Option<(Choice, Preemption)> {
        let Some(preemption @ Preemption { for_class: class, .. }) = self.preemption() else {
            return kept.zip(self.preemption_for(kept?.class));
        };
        Some((Choice { class, offer: self.queue.offer(class)?, turn: Turn::Ordinary }, preemption))
    }

    /// The victim is of the lowest class that has one to spare. No work is thrown away for a
    /// tentative ceiling.
    fn preemption_for(&mut self, for_class: Class) -> Option<Preemption> {
        if !self.limits.may_preempt(for_class) || self.slots.is_tentative() {
            return None;
        }
        let mut donors = (Class::ALL.into_iter())
            .filter(|&class| class < for_class && self.slots.is_over_reservation(class));
        let victim = donors.find_map(|class| self.queue.preemption_victim(class))?;
        Some(Preemption { victim, for_class })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::scheduler::queue::{TenantFlows, tests::Fixture};
    use crate::scheduler::slots::Eligibility;
    use crate::{Policy, Ticket};

    #[test]
    fn headroom_goes_out_of_turn_only_as_often_as_it_has_slots() {
        let mut fixture = Fixture::new(Policy::builder().capacity(2).headroom(1));
        let [urgent, small] =
            [(Class::System, Eligibility::Ordinary), (Class::Bulk, Eligibility::EmptyHanded)].map(
                |(class, eligibility)| {
                    let ticket = Ticket::new(class.as_str()).class(class);
                    fixture.enqueue(&ticket, &mut TenantFlows::default(), eligibility)
                },
            );
        let limits = fixture.config.limits();
        for (running, expected) in [
            (Turn::Ordinary, (small, Turn::OutOfTurn)),
            (Turn::OutOfTurn, (urgent, Turn::Ordinary)),
        ] {
            let mut slots = Slots::new(limits);
            slots.dispatch(Class::Bulk, 1, running);
            let queue = &mut fixture.queue;
            let choice = Dispatch { queue, slots: &slots, limits, now: Time::ZERO }.next().unwrap();
            assert_eq!((choice.offer.entry, choice.turn), expected);
        }
    }
}

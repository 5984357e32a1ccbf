//! Which class gets a free slot: strict priority, with promotion of starved classes, headroom for
//! tenants that hold nothing, and preemption.

use super::clock::Time;
use super::granter::{Access, Blocker, Candidate, Granter, Learned, Slots};
use super::ids::{Pick, RequestId};
use super::ledger::Ledger;
use super::queue::{Choice, Offer, Queue};
use crate::policy::Limits;
use crate::ticket::Class;

/// The request whose turn it is, and a running one that should give it a slot if none is free.
pub(super) struct Next {
    pub(super) choice: Choice,
    pub(super) victim: Option<RequestId>,
}

/// A wide request that slots are kept for goes first once it has enough, or if it `is_unwanted`.
pub(super) fn next(
    ledger: &mut Ledger,
    granter: &mut Granter,
    is_unwanted: impl Fn(RequestId) -> bool,
) -> Option<Next> {
    let (Granter { slots, wide, learned, .. }, now) = (granter, ledger.clock.now());
    let kept = wide.next(slots, ledger.limits(), now);
    let ready = kept.filter(|&kept| {
        ledger.limits().observe
            || slots.check(&ledger.contender(kept)) != Some(Blocker::Slots)
            || is_unwanted(kept.offer.request)
    });
    let mut order =
        Order { queue: &mut ledger.queue, slots, learned, limits: ledger.config.limits(), now };
    match ready.or_else(|| order.next()) {
        Some(choice) => Some(Next { choice, victim: None }),
        None => order.preemption(kept),
    }
}

/// The running request to preempt so that a blocked one can start. `named` is the one that `next` gave.
pub(super) fn victim(
    blocker: Blocker,
    named: Option<RequestId>,
    candidate: &Candidate,
    ledger: &mut Ledger,
    Granter { slots, learned, .. }: &Granter,
) -> Option<RequestId> {
    let (class, queue) = (candidate.lane.class(), &mut ledger.queue);
    match blocker {
        Blocker::Slots => named.filter(|_| {
            candidate.slots == 1
                || slots.free_after_preemption(class, queue.preemptible_slots())
                    >= slots.width(candidate).into()
        }),
        Blocker::Limit { .. } if ledger.config.limits().may_preempt(class) => {
            let is_useful = learned.would_gain_from_preemption(candidate);
            let mut donors = Class::ALL.into_iter().filter(|&donor| is_useful && donor < class);
            donors.find_map(|donor| queue.preemption_victim(donor, candidate.lane.limit()))
        }
        _ => None,
    }
}

/// The state of one choice.
struct Order<'a> {
    queue: &'a mut Queue,
    slots: &'a Slots,
    learned: &'a Learned,
    limits: &'a Limits,
    now: Time,
}

impl Order<'_> {
    /// The request that should take a free slot.
    ///
    /// Headroom is filled only while a tenant with nothing in flight waits for it. That tenant gets
    /// the slot out of turn, unless as many requests run out of turn as there is headroom. Beyond
    /// that the ordinary order decides, or many small tenants would take every slot.
    fn next(&mut self) -> Option<Choice> {
        if self.slots.is_full() && !self.limits.observe {
            return None;
        }
        if self.slots.is_keeping() && !self.limits.observe {
            // Headroom stays open beside the wide request, but only out of turn.
            let claim = self.slots.may_skip_turn().then(|| self.claim_to_headroom(true)).flatten();
            if claim.is_some() {
                return self.in_order(Access::Open).or(claim);
            }
        }
        let claim = if self.slots.has_headroom() { self.claim_to_headroom(false) } else { None };
        let least = if claim.is_some() { Access::Headroom } else { Access::Open };
        let ordinary = self.in_order(least)?;
        let Some(claim) = claim else { return Some(ordinary) };
        let is_out_of_turn = self.slots.may_skip_turn()
            && claim.offer.slots == 1
            && self.slots.access(ordinary.class) == Access::Headroom
            && ordinary.pick == Pick::Ordinary
            && !ordinary.offer.is_empty_handed;
        Some(if is_out_of_turn { claim } else { ordinary })
    }

    #[inline(never)]
    fn claim_to_headroom(&mut self, is_beside_wide: bool) -> Option<Choice> {
        Class::ALL.into_iter().rev().find_map(|class| {
            let (queue, closed) = (&mut *self.queue, self.learned.closed(class));
            let offer = match is_beside_wide {
                _ if queue.class_len(class) == 0 => None,
                true if self.slots.has_headroom_beside_wide(class) => {
                    queue.narrow_offer_of_empty_handed(class, closed)
                }
                false if self.slots.access(class) == Access::Headroom => {
                    queue.offer_of_empty_handed(class, closed)
                }
                _ => None,
            };
            Some(Choice { class, offer: offer?, pick: Pick::OutOfTurn })
        })
    }

    /// The ordinary order, among the classes that have at least this access to a slot.
    fn in_order(&mut self, least: Access) -> Option<Choice> {
        let mut classes = Class::ALL.into_iter().rev();
        let (highest, offer) =
            classes.find_map(|class| Some((class, self.offer(class, least)?)))?;
        let others_wait = self.queue.class_len(highest) < self.queue.len();
        let promotion = if others_wait { self.promotion(highest, least) } else { None };
        promotion.or(Some(Choice { class: highest, offer, pick: Pick::Ordinary }))
    }

    fn offer(&mut self, class: Class, least: Access) -> Option<Offer> {
        (self.queue.class_len(class) > 0 && self.slots.access(class) >= least)
            .then(|| self.queue.offer(class, self.learned.closed(class)))?
    }

    #[inline(never)]
    fn promotion(&mut self, highest: Class, least: Access) -> Option<Choice> {
        self.slots.promotable(self.learned.total()).filter(|&class| class < highest).find_map(
            |class| {
                let offer = self.offer(class, least)?;
                (self.now.since(offer.waiting_since) >= self.limits.starvation_threshold[class])
                    .then_some(Choice { class, offer, pick: Pick::Promoted })
            },
        )
    }

    /// Call it only when no waiting request can take a free slot. The request that it is for may be one
    /// that slots are `kept` for.
    fn preemption(&mut self, kept: Option<Choice>) -> Option<Next> {
        let least = self.limits.preemption?;
        let waiting = Class::ALL.into_iter().rev().find_map(|class| {
            let would_gain = class >= least && self.slots.would_gain_from_preemption(class);
            let offer = would_gain.then(|| self.offer(class, Access::None))??;
            Some(Choice { class, offer, pick: Pick::Ordinary })
        });
        waiting.into_iter().chain(kept).find_map(|choice| self.preemption_for(choice))
    }

    /// The victim is of the lowest class that has one to spare.
    fn preemption_for(&mut self, choice: Choice) -> Option<Next> {
        let mut donors = Class::ALL.into_iter().filter(|&class| {
            class < choice.class
                && self.limits.may_preempt(choice.class)
                && self.slots.is_over_reservation(class)
        });
        let victim = donors.find_map(|class| self.queue.preemption_victim(class, None))?;
        Some(Next { choice, victim: Some(victim) })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::scheduler::queue::Eligibility;
    use crate::scheduler::queue::{TenantFlows, tests::Fixture};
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
            (Pick::Ordinary, (small, Pick::OutOfTurn)),
            (Pick::OutOfTurn, (urgent, Pick::Ordinary)),
        ] {
            let mut slots = Slots::new(limits);
            slots.occupy(Class::Bulk, 1, Some(running));
            let queue = &mut fixture.queue;
            let choice = Order {
                queue,
                slots: &slots,
                learned: &Learned::new(limits),
                limits,
                now: Time::ZERO,
            }
            .next()
            .unwrap();
            assert_eq!((choice.offer.entry, choice.pick), expected);
        }
    }
}

//! Requests that take several slots at once. When such a request's turn has come, freed slots are kept
//! for it, as Kubernetes' API Priority and Fairness does for requests of several seats.

use std::time::Duration;

use super::slots::Slots;
use crate::policy::Limits;
use crate::scheduler::clock::Time;
use crate::scheduler::ids::{Pick, RequestId};
use crate::scheduler::queue::Choice;

/// Invariant: `slots` is keeping free slots exactly while there is a `next`, and that request waits.
#[derive(Default)]
pub(crate) struct WideRequests {
    next: Option<Choice>,
}

impl WideRequests {
    pub(crate) fn is_keeping_slots(&self) -> bool {
        self.next.is_some()
    }

    /// The request that slots are being kept for. Higher classes may take them until it is starved.
    pub(crate) fn next(&self, slots: &mut Slots, limits: &Limits, now: Time) -> Option<Choice> {
        let choice = self.next?;
        let threshold = match choice.pick {
            Pick::Promoted => Duration::ZERO,
            _ if limits.promotion_share > 0.0 => limits.starvation_threshold[choice.class],
            _ => Duration::MAX,
        };
        slots.keep_for(choice.class, now.since(choice.offer.waiting_since) >= threshold);
        Some(choice)
    }

    /// Keeps freed slots for this request, unless they are kept for one of its class or higher.
    /// Returns whether anything changed.
    pub(crate) fn keep_slots_for(&mut self, choice: Choice, slots: &Slots) -> bool {
        let takes_over = self.next.is_none() || slots.may_overtake(choice.class);
        if takes_over {
            self.next = Some(choice);
        }
        takes_over
    }

    /// Call it when a request stops waiting, or may no longer run.
    pub(crate) fn release(&mut self, request: RequestId, slots: &mut Slots) {
        if self.next.take_if(|next| next.offer.request == request).is_some() {
            slots.keep_nothing();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::scheduler::granter::Access;
    use crate::scheduler::queue::Eligibility;
    use crate::scheduler::queue::{TenantFlows, tests::Fixture};
    use crate::{Class, Policy, Ticket};

    #[test]
    fn kept_slots_are_open_to_higher_classes_until_the_request_is_starved() {
        let threshold = Duration::from_secs(3);
        let mut fixture =
            Fixture::new(Policy::builder().capacity(4).starvation_threshold(threshold));
        fixture.enqueue(&Ticket::new("a"), &mut TenantFlows::default(), Eligibility::Ordinary);
        let (class, limits) = (Class::Default, fixture.config.limits());
        let choice = Choice {
            class,
            offer: fixture.queue.offer(class, Default::default()).unwrap(),
            pick: Pick::Ordinary,
        };
        let (mut wide, mut slots) = (WideRequests::default(), Slots::new(limits));
        let open = |slots: &Slots| Class::ALL.map(|class| slots.access(class) == Access::Open);

        assert!(wide.keep_slots_for(choice, &slots));
        wide.next(&mut slots, limits, Time::ZERO);
        assert_eq!(open(&slots), [false, false, true, true]);
        wide.next(&mut slots, limits, Time::ZERO.plus(threshold));
        assert_eq!(open(&slots), [false; 4]);
        wide.release(choice.offer.request, &mut slots);
        assert_eq!(open(&slots), [true; 4]);
    }
}

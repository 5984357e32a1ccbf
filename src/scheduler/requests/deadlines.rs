//! A priority queue of deadlines, which takes constant time for those that come in order.

use crate::scheduler::clock::Time;
use crate::scheduler::ids::{RequestId, RequestKey};
use crate::scheduler::store::{Arena, Links, List, Seat, Tournament};
use crate::ticket::{Class, PerClass};

/// A request's deadline, and where it is kept.
pub(super) struct Deadline {
    pub(super) at: Time,
    place: Place,
    links: Links<RequestKey>,
}

#[derive(Clone, Copy, PartialEq)]
enum Place {
    Nowhere,
    InOrder(Class),
    OutOfOrder(Seat),
}

impl Deadline {
    /// A deadline that is not in the queue yet.
    pub(super) fn new(at: Time) -> Self {
        Self { at, place: Place::Nowhere, links: Links::NONE }
    }
}

pub(super) trait HasDeadline {
    fn deadline(&mut self) -> &mut Deadline;

    fn links(&mut self) -> &mut Links<RequestKey> {
        &mut self.deadline().links
    }
}

/// Invariant: each list is sorted, and no deadline is earlier than `soonest`.
pub(super) struct Deadlines {
    /// A class's timeout gives deadlines in the order of arrival, and those need only a list.
    in_order: PerClass<List<RequestKey>>,
    out_of_order: Tournament<Time, RequestKey>,
    soonest: Time,
}

impl Deadlines {
    pub(super) fn new() -> Self {
        Self {
            in_order: PerClass::default(),
            out_of_order: Tournament::default(),
            soonest: Time::NEVER,
        }
    }

    pub(super) fn soonest(&self) -> Time {
        self.soonest
    }

    pub(super) fn insert<T: HasDeadline>(
        &mut self,
        items: &mut Arena<T, RequestKey>,
        id: RequestId,
        class: Class,
        at: Time,
    ) {
        debug_assert!(items[id].deadline().place == Place::Nowhere);
        let list = &mut self.in_order[class];
        let place = if at == Time::NEVER {
            Place::Nowhere
        } else if list.last.is_none_or(|last| items[last].deadline().at <= at) {
            list.push(items, T::links, id);
            Place::InOrder(class)
        } else {
            Place::OutOfOrder(self.out_of_order.push(id, at))
        };
        let deadline = items[id].deadline();
        (deadline.at, deadline.place) = (at, place);
        self.soonest = self.soonest.min(at);
    }

    pub(super) fn remove<T: HasDeadline>(
        &mut self,
        items: &mut Arena<T, RequestKey>,
        id: RequestId,
    ) {
        let deadline = items[id].deadline();
        deadline.at = Time::NEVER;
        match std::mem::replace(&mut deadline.place, Place::Nowhere) {
            Place::Nowhere => {}
            Place::InOrder(class) => self.in_order[class].remove(items, T::links, id),
            Place::OutOfOrder(seat) => self.out_of_order.remove(seat),
        }
    }

    /// The request with the earliest deadline, if that has come. The caller removes it.
    pub(super) fn due<T: HasDeadline>(
        &mut self,
        items: &mut Arena<T, RequestKey>,
        now: Time,
    ) -> Option<RequestId> {
        if now < self.soonest {
            return None;
        }
        let heads = self.in_order.0.iter().filter_map(|list| list.first);
        let heads = heads.map(|id| (items[id].deadline().at, id)).chain(self.out_of_order.first());
        let earliest = heads.min_by_key(|&(at, _)| at);
        self.soonest = earliest.map_or(Time::NEVER, |(at, _)| at);
        earliest.filter(|&(at, _)| at <= now).map(|(_, id)| id)
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    impl HasDeadline for Deadline {
        fn deadline(&mut self) -> &mut Deadline {
            self
        }
    }

    #[test]
    fn deadlines_come_due_in_order_however_they_were_added() {
        let at = |millis| Time::ZERO.plus(Duration::from_millis(millis));
        let (mut deadlines, mut items) = (Deadlines::new(), Arena::default());
        for (millis, class) in [5, 9, 2, 7, 30, 1].into_iter().zip(Class::ALL[..2].iter().cycle()) {
            let id = items.insert(Deadline::new(Time::NEVER));
            deadlines.insert(&mut items, id, *class, at(millis));
        }
        for millis in [1, 2, 5, 7, 9] {
            let id = deadlines.due(&mut items, at(9)).unwrap();
            assert_eq!(items[id].at, at(millis));
            deadlines.remove(&mut items, id);
        }
        assert_eq!((deadlines.due(&mut items, at(9)), deadlines.soonest()), (None, at(30)));
    }
}

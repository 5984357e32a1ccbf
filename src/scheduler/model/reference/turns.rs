//! The reference's account of who runs next.

use super::{GRACE, Lane, Reference, Request, Stage};
use crate::scheduler::Time;
use crate::ticket::{Class, Ticket};

impl Reference {
    pub(super) fn can_run(&self, ticket: &Ticket) -> bool {
        self.may_run(&ticket.tenant, self.describe(ticket).0.class, 0)
    }

    /// The waiting requests that could take a slot now.
    pub(super) fn eligible(&self) -> impl Iterator<Item = &Request> {
        self.waiting().filter(|request| self.may_run(&request.tenant, request.lane.class, 0))
    }

    fn oldest(&self, class: Class) -> Option<(Time, &Lane)> {
        let lanes = self.arrivals.iter().filter(|(lane, _)| lane.class == class);
        lanes
            .filter_map(|(lane, times)| Some((*times.first()?, lane)))
            .min_by_key(|&(time, _)| time)
    }

    fn may_promote(&self) -> bool {
        let share = self.limits.promotion_share;
        let window = if share == 0.0 { return false } else { (1.0 / share).round() as usize };
        let too_soon = self.dispatches.iter().rev().take(window - 1).any(Option::is_some);
        !too_soon
            && self.in_flight().filter(|request| request.promoted).count()
                < (self.ceiling() / window).max(1)
    }

    fn starved_class(&self, highest: Class) -> Option<Class> {
        let is_starved = |&class: &Class| {
            let waited = self.oldest(class).map(|(time, _)| self.now.since(time));
            class < highest
                && self.eligible().any(|request| request.lane.class == class)
                && waited.is_some_and(|waited| waited >= self.limits.starvation_threshold[class])
        };
        let starved: Vec<_> = Class::ALL.into_iter().rev().filter(is_starved).collect();
        let last = self.dispatches.iter().rev().find_map(|&class| class);
        starved.iter().find(|&&class| Some(class) < last).or(starved.first()).copied()
    }

    pub(super) fn dispatch(&mut self, position: usize, promoted: bool) {
        let chosen = &self.requests[position];
        let is_same_flow = |other: &&Request| {
            (&other.tenant, &other.lane, &other.group)
                == (&chosen.tenant, &chosen.lane, &chosen.group)
        };
        assert_eq!(
            self.eligible().find(is_same_flow).map(|first| first.id),
            Some(chosen.id),
            "above the ceiling, or out of order"
        );

        let highest = self.eligible().map(|request| request.lane.class).max().unwrap();
        let class = chosen.lane.class;
        let ages_are_known = !self.has_had_caps && self.limits.headroom == 0;
        match self.preempting {
            Some(preempting) => assert_eq!((class, promoted), (preempting, false)),
            None if ages_are_known => {
                let promotion = self.starved_class(highest).filter(|_| self.may_promote());
                assert_eq!((class, promoted), (promotion.unwrap_or(highest), promotion.is_some()));
            }
            None if promoted => assert!(class < highest && self.may_promote()),
            None => assert_eq!(class, highest),
        }
        assert!(!ages_are_known || self.oldest(class).unwrap().1 == &chosen.lane);

        self.preempting = None;
        self.dispatches.push(promoted.then_some(class));
        self.requests[position].preemptible = self.expose().filter(|_| !promoted);
        let chosen = &mut self.requests[position];
        self.arrivals.get_mut(&chosen.lane).unwrap().remove(0);
        (chosen.stage, chosen.promoted) = (Stage::Granted, promoted);
        chosen.deadline = chosen.deadline.max(Some(self.now.plus(GRACE)));
    }
}

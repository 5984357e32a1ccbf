//! The reference's account of who runs next.

use super::{GRACE, Lane, Reference, Request, Stage};
use crate::scheduler::Time;
use crate::ticket::{Class, Ticket};

impl Reference {
    fn has_slot(&self) -> bool {
        self.in_flight().count() < self.ceiling()
    }

    pub(super) fn can_run(&self, _: &Ticket) -> bool {
        self.has_slot()
    }

    /// The waiting requests that could take a slot now.
    pub(super) fn eligible(&self) -> impl Iterator<Item = &Request> {
        self.waiting().filter(|_| self.has_slot())
    }

    fn oldest(&self, class: Class) -> Option<(Time, &Lane)> {
        let lanes = self.arrivals.iter().filter(|(lane, _)| lane.class == class);
        lanes
            .filter_map(|(lane, times)| Some((*times.first()?, lane)))
            .min_by_key(|&(time, _)| time)
    }

    fn promoted_class(&self, highest: Class) -> Option<Class> {
        let share = self.limits.promotion_share;
        let window = if share == 0.0 { return None } else { (1.0 / share).round() as usize };
        let too_soon = self.dispatches.iter().rev().take(window - 1).any(Option::is_some);
        if too_soon
            || self.in_flight().filter(|request| request.promoted).count()
                >= (self.ceiling() / window).max(1)
        {
            return None;
        }
        let is_starved = |&class: &Class| {
            let waited = self.oldest(class).map(|(time, _)| self.now.since(time));
            class < highest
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
        let promotion = self.promoted_class(highest);
        assert_eq!(promoted, promotion.is_some());
        assert_eq!(self.oldest(promotion.unwrap_or(highest)).unwrap().1, &chosen.lane);

        self.dispatches.push(promotion);
        let chosen = &mut self.requests[position];
        self.arrivals.get_mut(&chosen.lane).unwrap().remove(0);
        (chosen.stage, chosen.promoted) = (Stage::Granted, promoted);
        chosen.deadline = chosen.deadline.max(Some(self.now.plus(GRACE)));
    }
}

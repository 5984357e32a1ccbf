//! The reference's account of who runs next.

use super::{GRACE, Lane, Reference, Request, Stage};
use crate::scheduler::Time;
use crate::ticket::{Class, Ticket};

impl Reference {
    pub(super) fn can_run(&self, ticket: &Ticket) -> bool {
        self.may_run(&ticket.tenant, self.describe(ticket).0.class, false)
    }

    /// The waiting requests that could take a slot now.
    pub(super) fn eligible(&self) -> Vec<&Request> {
        let is_open = self.claim_to_headroom().is_some();
        self.waiting()
            .filter(|request| self.may_run(&request.tenant, request.lane.class, is_open))
            .collect()
    }

    /// The highest class in which a tenant with nothing in flight waits for headroom.
    fn claim_to_headroom(&self) -> Option<Class> {
        let claims = self.waiting().filter(|request| {
            self.is_empty_handed(&request.tenant) && !self.is_capped(&request.tenant)
        });
        claims
            .map(|request| request.lane.class)
            .filter(|&class| self.has_only_headroom(class))
            .max()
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
                && self.eligible().iter().any(|request| request.lane.class == class)
                && waited.is_some_and(|waited| waited >= self.limits.starvation_threshold[class])
        };
        let starved: Vec<_> = Class::ALL.into_iter().rev().filter(is_starved).collect();
        let last = self.dispatches.iter().rev().find_map(|&class| class);
        starved.iter().find(|&&class| Some(class) < last).or(starved.first()).copied()
    }

    pub(super) fn dispatch(&mut self, position: usize, promoted: bool, out_of_turn: bool) {
        let chosen = &self.requests[position];
        let is_same_flow = |other: &&Request| other.shares_fifo_with(chosen);
        assert_eq!(self.waiting().find(is_same_flow).map(|first| first.id), Some(chosen.id));
        let class = chosen.lane.class;
        let is_open = self.preempting.is_some() || self.claim_to_headroom().is_some();
        assert!(self.may_run(&chosen.tenant, class, is_open), "above the ceiling or a cap");

        let highest =
            self.eligible().iter().map(|request| request.lane.class).max().unwrap_or(class);
        let may_skip_turn = self.held(|request| request.out_of_turn) < self.headroom();
        if may_skip_turn && self.has_only_headroom(class) && !promoted && self.preempting.is_none()
        {
            assert!(self.is_empty_handed(&chosen.tenant), "headroom went to a tenant with a slot");
        }
        let ages_are_known = !self.has_had_caps && self.limits.headroom == 0;
        match self.preempting {
            Some(preempting) => assert_eq!((class, promoted), (preempting, false)),
            None if out_of_turn => {
                assert!(may_skip_turn && self.claim_to_headroom() == Some(class))
            }
            None if ages_are_known => {
                let promotion = self.starved_class(highest).filter(|_| self.may_promote());
                assert_eq!((class, promoted), (promotion.unwrap_or(highest), promotion.is_some()));
            }
            None if promoted => assert!(class < highest && self.may_promote()),
            None => assert_eq!(class, highest),
        }
        assert!(!ages_are_known || self.oldest(class).unwrap().1 == &chosen.lane);

        self.take_token(&self.requests[position].tenant.clone());
        self.preempting = None;
        self.dispatches.push(promoted.then_some(class));
        self.requests[position].preemptible = self.expose().filter(|_| !promoted && !out_of_turn);
        let chosen = &mut self.requests[position];
        self.arrivals.get_mut(&chosen.lane).unwrap().remove(0);
        (chosen.stage, chosen.promoted, chosen.out_of_turn) =
            (Stage::Granted, promoted, out_of_turn);
        chosen.counts_for_preemption = self.limits.preemption.is_some();
        chosen.deadline = chosen.deadline.max(self.now.plus(GRACE));
    }
}

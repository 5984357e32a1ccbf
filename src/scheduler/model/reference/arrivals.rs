//! The reference's account of a request's arrival.

use std::time::Duration;

use super::{GRACE, Lane, Reference, Request, Stage};
use crate::name::Name;
use crate::rejection::{Reason, Verdict};
use crate::scheduler::{Event, Held, Kind, RequestId};
use crate::ticket::{Class, Ticket};

impl Reference {
    /// The ticket as a request, not yet in the list.
    pub(super) fn describe(&self, ticket: &Ticket) -> (Lane, Option<Name>) {
        let profile = ticket.profile.clone().filter(|name| self.rules.profiles.get(name).is_some());
        let listed = self.rules.tenants.get(&ticket.tenant);
        let declared = ticket.group.clone().filter(|name| self.rules.groups.get(name).is_some());
        let undeclared = match self.rules.other_weight {
            Some(_) => listed.is_none().then_some(Name::OTHER),
            None => ticket.group.clone(),
        };
        let group = listed.and_then(|settings| settings.group.clone()).or(declared).or(undeclared);
        let class = self
            .ticket_settings(ticket)
            .find_map(|settings| settings.max_class)
            .unwrap_or(Class::System)
            .min(ticket.class);
        (Lane { class, profile }, group)
    }

    pub(super) fn timeout(&self, ticket: &Ticket) -> Duration {
        let class = self.describe(ticket).0.class;
        self.limits.queue_timeout[class].min(ticket.timeout.unwrap_or(Duration::MAX))
    }

    fn add(&mut self, ticket: &Ticket, id: RequestId, stage: Stage) {
        let (lane, group) = self.describe(ticket);
        let mut timeout = self.timeout(ticket);
        self.last_arrival = self.now.max(self.last_arrival.plus(Duration::from_nanos(1)));
        if stage == Stage::Waiting {
            self.arrivals.entry(lane.clone()).or_default().push(self.last_arrival);
        } else {
            timeout = timeout.max(GRACE);
            self.take_token(&ticket.tenant);
        }
        self.ticket_weights
            .insert(ticket.tenant.clone(), ticket.weight.map_or(1.0, |weight| weight.get()));
        self.tiers.insert(ticket.tenant.clone(), self.tier_of(ticket));
        self.requests.push(Request {
            preemptible: self.expose().filter(|_| stage != Stage::Waiting),
            idle_at: None,
            id,
            stage,
            has_permit: true,
            guards: 0,
            is_responding: false,
            tenant: ticket.tenant.clone(),
            subtenant: ticket.subtenant.clone(),
            lane,
            group,
            cost: ticket.cost,
            metered: 0,
            concluded: false,
            promoted: false,
            out_of_turn: false,
            counts_for_preemption: self.limits.preemption.is_some(),
            deadline: self.now.plus(timeout),
        });
    }

    pub(in super::super) fn arrive(
        &mut self,
        ticket: &Ticket,
        result: Result<RequestId, Verdict>,
        events: &[Event],
    ) {
        let screened = self.screen(ticket);
        let (mut events, rate_wait) = self.follow_prelude(ticket, events);
        let screened = screened.and(screen_rate(rate_wait, self.timeout(ticket)));
        if screened.is_err() {
            assert_eq!(result.err().map(|verdict| verdict.reason), screened.err());
        } else if self.can_run(ticket) && rate_wait.is_zero() {
            self.add(ticket, result.unwrap(), self.first_stage(ticket));
        } else {
            let place = self.place_for(ticket);
            let will_wait = !self.timeout(ticket).is_zero();
            match result {
                Err(verdict) => assert_eq!(Some(verdict.reason), place.refusal),
                Ok(_) if place.is_free => {}
                Ok(_) if !will_wait => assert!(!place.victims.is_empty()),
                Ok(_) => {
                    let victim = events[0].wake.filter(|id| place.victims.contains(id));
                    let displaced = Kind::Rejected { from: Held::Place, reason: Reason::Displaced };
                    assert_eq!(events[0].kind, displaced);
                    self.leave(self.position(victim.unwrap()), Stage::Rejected(Reason::Displaced));
                    self.count(&events[0]);
                    events = &events[1..];
                }
            }
            result.into_iter().for_each(|id| self.add(ticket, id, Stage::Waiting));
        }
        self.follow(events);
    }

    /// A request that could take headroom must first compete for it, if others wait.
    fn first_stage(&self, ticket: &Ticket) -> Stage {
        let is_contended = self.waiting().any(|request| !self.is_capped(&request.tenant));
        let competes = is_contended && self.has_only_headroom(self.describe(ticket).0.class);
        if competes { Stage::Waiting } else { Stage::Granted }
    }

    /// Follows what happens before the ticket itself is seen to. Its new tier can let its tenant's
    /// backlog run or preempt, and its want of a slot can reclaim grants that nobody collected.
    /// Its wait for a token is judged between the two.
    fn follow_prelude<'a>(
        &mut self,
        ticket: &Ticket,
        events: &'a [Event],
    ) -> (&'a [Event], Duration) {
        let is_for_the_ticket = |event: &Event| {
            !matches!(
                event.kind,
                Kind::Dispatched { from: Held::Place, .. }
                    | Kind::Rejected { from: Held::Slot, .. }
                    | Kind::Revoked { .. }
                    | Kind::Refunded
            )
        };
        let (before, rest) = events.split_at(events.iter().position(is_for_the_ticket).unwrap());
        let is_reclaim =
            |event: &Event| matches!(event.kind, Kind::Rejected { reason: Reason::TimedOut, .. });
        let (by_tier, reclaims) =
            before.split_at(before.iter().position(is_reclaim).unwrap_or(before.len()));
        self.follow(by_tier);
        let rate_wait = self.wait_for_rate(ticket);
        self.follow(reclaims);
        (rest, rate_wait)
    }

    pub(in super::super) fn try_start(
        &mut self,
        ticket: &Ticket,
        result: Result<RequestId, Verdict>,
        events: &[Event],
    ) {
        let screened = self.screen(ticket);
        let (events, rate_wait) = self.follow_prelude(ticket, events);
        let screened = screened.and(screen_rate(rate_wait, Duration::ZERO));
        let reason = result.err().map(|verdict| verdict.reason);
        if screened.is_err() || !self.can_run(ticket) {
            assert_eq!(reason, screened.err().or(Some(Reason::QueueFull)));
            return self.follow(events);
        }
        let stage = self.first_stage(ticket);
        assert!(result.is_ok() || (stage, reason) == (Stage::Waiting, Some(Reason::QueueFull)));
        // A request that lost the headroom is named only by its rejection.
        self.add(ticket, result.unwrap_or_else(|_| events.last().unwrap().wake.unwrap()), stage);
        self.follow(events);
        if result.is_err() {
            self.requests.last_mut().unwrap().stage = Stage::Gone;
        }
    }

    /// A shard has started the request, which the scheduler would have had to do as well.
    pub(in super::super) fn start_on_shard(&mut self, ticket: &Ticket, id: RequestId) {
        assert_eq!((self.screen(ticket), self.wait_for_rate(ticket)), (Ok(()), Duration::ZERO));
        assert!(self.can_run(ticket) && self.first_stage(ticket) == Stage::Granted);
        self.add(ticket, id, Stage::Running);
        let class = self.describe(ticket).0.class;
        self.gauges[class].in_flight += 1;
    }

    pub(in super::super) fn finish_on_shard(&mut self, position: usize, cost: u64) {
        self.release(position, true);
        assert_eq!(self.conclusion.take(), Some(Some(cost)));
        self.gauges[self.requests[position].lane.class].in_flight -= 1;
    }

    pub(in super::super) fn adopt(&mut self, ticket: &Ticket, id: RequestId) {
        self.add(ticket, id, Stage::Running);
        self.requests.last_mut().unwrap().preemptible = None;
    }
}

fn screen_rate(wait: Duration, patience: Duration) -> Result<(), Reason> {
    if wait > patience { Err(Reason::RateLimited) } else { Ok(()) }
}

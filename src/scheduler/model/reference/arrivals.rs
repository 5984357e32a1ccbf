//! The reference's account of a request's arrival.

use std::time::Duration;

use super::{GRACE, Lane, Reference, Request, Stage};
use crate::name::Name;
use crate::rejection::{Reason, Verdict};
use crate::scheduler::{Claim, Event, Kind, RequestId, RequestRef};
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
        let group = listed.and_then(|terms| terms.group.clone()).or(declared).or(undeclared);
        let class = self
            .ticket_terms(ticket)
            .find_map(|terms| terms.max_class)
            .unwrap_or(Class::System)
            .min(ticket.class);
        (Lane { class, profile }, group)
    }

    fn add(&mut self, ticket: &Ticket, id: RequestId, stage: Stage) {
        let (lane, group) = self.describe(ticket);
        let mut timeout =
            self.limits.queue_timeout[lane.class].min(ticket.timeout.unwrap_or(Duration::MAX));
        self.last_arrival = self.now.max(self.last_arrival.plus(Duration::from_nanos(1)));
        if stage == Stage::Waiting {
            assert!(self.clock_was_read);
            self.arrivals.entry(lane.clone()).or_default().push(self.last_arrival);
        } else {
            timeout = timeout.max(GRACE);
        }
        self.ticket_weights
            .insert(ticket.tenant.clone(), ticket.weight.map_or(1.0, |weight| weight.get()));
        self.tiers.insert(ticket.tenant.clone(), self.tier_of(ticket));
        self.requests.push(Request {
            preemptible: self.expose().filter(|_| stage != Stage::Waiting),
            idle_at: None,
            id,
            stage,
            holders: 1,
            tenant: ticket.tenant.clone(),
            lane,
            group,
            cost: ticket.cost,
            metered: 0,
            concluded: false,
            promoted: false,
            timeout,
            deadline: self.clock_was_read.then(|| self.now.plus(timeout)),
        });
    }

    pub(in super::super) fn arrive(
        &mut self,
        ticket: &Ticket,
        result: Result<RequestId, Verdict>,
        mut events: &[Event],
    ) {
        let screened = self.screen(ticket);
        events = self.follow_new_tier(events);
        let can_run = screened.is_ok() && self.can_run(ticket);
        let expected =
            screened.and_then(|()| if can_run { Ok(Vec::new()) } else { self.victims(ticket) });
        match (result, expected) {
            (Err(verdict), Err(reason)) => assert_eq!(verdict.reason, reason),
            (Ok(id), Ok(victims)) => {
                if !victims.is_empty() {
                    let victim =
                        events[0].wake.filter(|id| victims.contains(id)).expect("the wrong victim");
                    assert_eq!(
                        events[0].kind,
                        Kind::Rejected { from: Claim::Place, reason: Reason::Displaced }
                    );
                    self.leave(self.position(victim), Stage::Rejected(Reason::Displaced));
                    self.count(&events[0]);
                    events = &events[1..];
                }
                self.add(ticket, id, if can_run { Stage::Granted } else { Stage::Waiting });
            }
            (result, expected) => panic!("got {result:?}, expected {expected:?}"),
        }
        self.follow(events);
    }

    /// A ticket's new tier can let its tenant's backlog run, or preempt, before the ticket itself is seen to.
    fn follow_new_tier<'a>(&mut self, events: &'a [Event]) -> &'a [Event] {
        let is_for_the_ticket = |event: &Event| {
            !matches!(
                event.kind,
                Kind::Dispatched { from: Claim::Place, .. }
                    | Kind::Rejected { reason: Reason::Preempted, .. }
                    | Kind::Revoked { .. }
                    | Kind::Refunded
            )
        };
        let (before, rest) = events.split_at(events.iter().position(is_for_the_ticket).unwrap());
        self.follow(before);
        rest
    }

    pub(in super::super) fn try_run(
        &mut self,
        ticket: &Ticket,
        result: Result<RequestRef, Verdict>,
        events: &[Event],
    ) {
        let screened = self.screen(ticket);
        let events = self.follow_new_tier(events);
        let expected =
            screened.err().or_else(|| (!self.can_run(ticket)).then_some(Reason::QueueFull));
        assert_eq!(result.err().map(|verdict| verdict.reason), expected);
        if let Ok(request) = result {
            self.add(ticket, request.id, Stage::Running);
        }
        self.follow(events);
    }

    pub(in super::super) fn adopt(&mut self, ticket: &Ticket, request: RequestRef) {
        self.add(ticket, request.id, Stage::Running);
        self.requests.last_mut().unwrap().preemptible = None;
    }
}

//! A request arrives: it runs, waits or is rejected.

use std::time::Duration;

use super::Scheduler;
use super::dispatch::COLLECTION_GRACE;
use super::event::{Claim, Event, Events, Kind};
use super::flows::FlowId;
use super::outcome::Admitted;
use super::request::{Request, RequestId, RequestRef};
use super::tenants::{Standing, TenantId};
use super::terms::Placement;
use super::time::Time;
use crate::rejection::{Reason, Verdict};
use crate::ticket::{Class, Ticket};

/// A request that runs from the moment that it arrives.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Started {
    pub(crate) request: RequestRef,
    pub(crate) revocable: bool,
}

impl Scheduler {
    /// Takes a request in, in an operation begun at a known time. Its owner must then `collect` it,
    /// `take_rejection` or `cancel` it.
    pub(crate) fn arrive(
        &mut self,
        ticket: &Ticket,
        out: &mut Events,
    ) -> Result<RequestRef, Verdict> {
        let placement = self.place(ticket);
        if self.screen(ticket, &placement, out)? {
            let id = self.start(ticket, &placement, out);
            self.await_collection(id, ticket, self.clock.now);
            return Ok(self.reference(id));
        }
        self.make_room(ticket, &placement, out)
            .map_err(|reason| self.turn_away(ticket, &placement, reason, out))?;
        let timeout = self.timeout(ticket, placement.lane.class());
        let id = self.register(ticket, &placement, Kind::Queued, out);
        self.enqueue(id);
        self.deadlines.insert(&mut self.requests, id, self.clock.now.plus(timeout));
        if self.has_options {
            // It may preempt.
            self.dispatch(out);
        }
        if timeout.is_zero() {
            self.expire(out);
        }
        Ok(self.reference(id))
    }

    fn timeout(&self, ticket: &Ticket, class: Class) -> Duration {
        let longest = self.limits.queue_timeout[class];
        ticket.timeout.map_or(longest, |own| own.min(longest))
    }

    /// Sets the deadline by which a request that did not wait must collect its slot.
    pub(super) fn await_collection(&mut self, id: RequestId, ticket: &Ticket, now: Time) {
        let timeout = self.timeout(ticket, self.requests[id].lane.class()).max(COLLECTION_GRACE);
        self.deadlines.insert(&mut self.requests, id, now.plus(timeout));
    }

    /// Runs a request now or never. Its owner must `release` it.
    pub(crate) fn try_run(
        &mut self,
        ticket: &Ticket,
        out: &mut Events,
    ) -> Result<Started, Verdict> {
        let placement = self.place(ticket);
        if !self.screen(ticket, &placement, out)? {
            return Err(self.turn_away(ticket, &placement, Reason::QueueFull, out));
        }
        Ok(self.run(ticket, &placement, out))
    }

    /// Gives a request a slot whatever the ceiling. Its owner must `release` it.
    pub(crate) fn adopt(&mut self, ticket: &Ticket, out: &mut Events) -> Started {
        let placement = self.place(ticket);
        let started = self.run(ticket, &placement, out);
        self.shield_from_preemption(started.request.id);
        // Its tier may have raised the tenant's cap.
        self.dispatch(out);
        started
    }

    fn run(&mut self, ticket: &Ticket, placement: &Placement, out: &mut Events) -> Started {
        let id = self.start(ticket, placement, out);
        self.note_admission(id, 0.0);
        let Admitted { revocable, event } = self.admit(id, 0.0);
        out.push(event);
        Started { request: self.reference(id), revocable }
    }

    #[inline]
    fn reference(&self, id: RequestId) -> RequestRef {
        RequestRef { id, arrival: self.requests[id].arrival }
    }

    /// Whether the ticket can run now, unless it may not even wait.
    #[inline(always)]
    fn screen(
        &mut self,
        ticket: &Ticket,
        placement: &Placement,
        out: &mut Events,
    ) -> Result<bool, Verdict> {
        if self.closed {
            Err(self.turn_away(ticket, placement, Reason::Closed, out))
        } else if self.has_options {
            self.screen_by_options(ticket, placement, out)
        } else {
            Ok(self.in_flight < self.ceiling)
        }
    }

    #[inline(never)]
    fn screen_by_options(
        &mut self,
        ticket: &Ticket,
        placement: &Placement,
        out: &mut Events,
    ) -> Result<bool, Verdict> {
        let blocked = self.is_blocked(placement.standing);
        if blocked && !self.limits.observe {
            return Err(self.turn_away(ticket, placement, Reason::Blocked, out));
        }
        // A new tier may raise the cap on requests that are waiting, and those go first.
        if let Some(tenant) = placement
            .tenant
            .filter(|&id| self.tenants.items[id].standing.tier != placement.standing.tier)
        {
            self.set_standing(
                tenant,
                Standing { tier: placement.standing.tier, ..self.tenants.items[tenant].standing },
            );
            self.dispatch(out);
        }
        let can_run = self.can_run(placement);
        if self.limits.observe && (blocked || !can_run) {
            out.push(Event {
                kind: Kind::Observed { blocked },
                tags: self.tags_of(Some(placement.standing), placement.lane),
                wake: None,
            });
        }
        Ok(can_run || self.limits.observe)
    }

    #[inline]
    fn start(&mut self, ticket: &Ticket, placement: &Placement, out: &mut Events) -> RequestId {
        let id = self.register(
            ticket,
            placement,
            Kind::Dispatched { from: Claim::Nothing, promoted: false },
            out,
        );
        self.occupy_slot(id);
        self.reconsider(self.requests[id].tenant);
        id
    }

    /// Makes the request's record. The caller gives it a slot or a place, as `kind` says.
    #[inline(always)]
    fn register(
        &mut self,
        ticket: &Ticket,
        placement: &Placement,
        kind: Kind,
        out: &mut Events,
    ) -> RequestId {
        let (tenant, flow) = self.flow_for(ticket, placement);
        self.leave_idle(tenant);
        out.push(Event {
            kind,
            tags: self.tags_of(Some(placement.standing), placement.lane),
            wake: None,
        });
        self.requests.insert(Request::new(
            tenant,
            flow,
            placement.lane,
            ticket.cost,
            self.clock.stamp_arrival(),
        ))
    }

    /// Counts a request that the caller will not let in, and gives its verdict.
    pub(crate) fn refuse(&mut self, ticket: &Ticket, reason: Reason, out: &mut Events) -> Verdict {
        let placement = self.place(ticket);
        self.turn_away(ticket, &placement, reason, out)
    }

    fn turn_away(
        &mut self,
        ticket: &Ticket,
        placement: &Placement,
        reason: Reason,
        out: &mut Events,
    ) -> Verdict {
        let tags = self.tags_of(Some(placement.standing), placement.lane);
        out.push(Event { kind: Kind::Rejected { from: Claim::Nothing, reason }, tags, wake: None });
        self.rejections.count(placement.hash, &ticket.tenant, self.clock.period);
        if reason == Reason::QueueFull {
            self.note_turned_away(&ticket.tenant, placement.standing, placement.group.as_ref());
        }
        self.verdict(reason, placement.tenant, placement.lane)
    }

    #[inline(always)]
    pub(super) fn flow_for(
        &mut self,
        ticket: &Ticket,
        placement: &Placement,
    ) -> (TenantId, FlowId) {
        let Placement { hash, standing, lane, .. } = *placement;
        let tenant =
            placement.tenant.unwrap_or_else(|| self.remember(hash, &ticket.tenant, standing));
        let known = &self.tenants.items[tenant];
        if known.standing != standing || known.policy_version != self.policy_version {
            self.set_standing(tenant, standing);
        }
        let group = placement.group.as_ref();
        (
            tenant,
            self.find_flow(tenant, lane, group)
                .unwrap_or_else(|| self.add_flow(tenant, lane, group)),
        )
    }
}

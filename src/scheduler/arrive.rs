//! A request arrives: it runs, waits or is rejected.

use super::Scheduler;
use super::deadlines::Filed;
use super::dispatch::COLLECTION_GRACE;
use super::event::{Claim, Event, Events, Kind};
use super::fair::OnCredit;
use super::flows::FlowId;
use super::request::{Request, RequestId, RequestRef, Stage};
use super::store::Links;
use super::tenants::TenantId;
use super::terms::Placement;
use super::time::Time;
use crate::rejection::{Reason, Verdict};
use crate::ticket::Ticket;

impl Scheduler {
    /// Takes a request in. Its owner must then `poll` it to an outcome, or `cancel` it.
    #[inline]
    pub(crate) fn arrive(
        &mut self,
        ticket: &Ticket,
        out: &mut Events,
    ) -> Result<RequestId, Verdict> {
        let placement = self.place(ticket);
        let can_run = self.can_run();
        let room = match (self.closed, can_run) {
            (true, _) => Err(Reason::Closed),
            (false, true) => Ok(()),
            (false, false) => self.make_room(ticket, &placement, out),
        };
        room.map_err(|reason| self.turn_away(ticket, &placement, reason, out))?;

        let class_timeout = self.limits.queue_timeout[placement.lane.class()];
        let timeout = ticket.timeout.map_or(class_timeout, |own| own.min(class_timeout));
        if can_run {
            let id = self.start(ticket, &placement, out);
            let timeout = timeout.max(COLLECTION_GRACE);
            if self.clock.fresh {
                self.deadlines.insert(&mut self.requests, id, self.clock.now.plus(timeout));
            } else {
                self.deadlines.insert_undated(&mut self.requests, id, timeout);
            }
            return Ok(id);
        }
        let id = self.register(ticket, &placement, Kind::Queued, out);
        self.enqueue(id);
        self.deadlines.insert(&mut self.requests, id, self.clock.now.plus(timeout));
        if timeout.is_zero() {
            self.expire(out);
        }
        Ok(id)
    }

    /// Runs a request now or never. Its owner must `release` it.
    pub(crate) fn try_run(
        &mut self,
        ticket: &Ticket,
        out: &mut Events,
    ) -> Result<RequestRef, Verdict> {
        match (self.closed, self.can_run()) {
            (true, _) => Err(self.refuse(ticket, Reason::Closed, out)),
            (false, false) => Err(self.refuse(ticket, Reason::QueueFull, out)),
            (false, true) => Ok(self.adopt(ticket, out)),
        }
    }

    /// Gives a request a slot whatever the ceiling. Its owner must `release` it.
    pub(crate) fn adopt(&mut self, ticket: &Ticket, out: &mut Events) -> RequestRef {
        let placement = self.place(ticket);
        let id = self.start(ticket, &placement, out);
        self.collect(id, 0.0, out)
    }

    /// Nothing waits while a slot is free, so running at once jumps no queue.
    fn can_run(&self) -> bool {
        self.in_flight < self.ceiling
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
            tags: self.tags_of(placement.standing, placement.lane),
            wake: None,
        });
        self.requests.insert(Request {
            stage: Stage::Granted { at: Time::ZERO },
            flow,
            tenant,
            lane: placement.lane,
            cost: ticket.cost,
            arrival: self.clock.stamp_arrival(),
            deadline: Time::NEVER,
            filed: Filed::Nowhere,
            in_deadlines: Links::NONE,
            started: 0,
            on_credit: OnCredit::default(),
            promoted: false,
        })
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
        let tags = self.tags_of(placement.standing, placement.lane);
        out.push(Event { kind: Kind::Rejected { from: Claim::Nothing, reason }, tags, wake: None });
        self.rejections.count(placement.hash, &ticket.tenant, self.clock.period);
        self.verdict(reason, placement.tenant, placement.lane)
    }

    #[inline(always)]
    fn flow_for(&mut self, ticket: &Ticket, placement: &Placement) -> (TenantId, FlowId) {
        let Placement { hash, standing, lane, .. } = *placement;
        let tenant =
            placement.tenant.unwrap_or_else(|| self.remember(hash, &ticket.tenant, standing));
        if self.tenants.items[tenant].standing != standing {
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

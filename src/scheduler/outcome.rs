//! How waiting ends: a request is collected, cancelled, or rejected after it was taken in.

use super::Scheduler;
use super::event::{Claim, Event, Events, Kind};
use super::lanes::LaneKey;
use super::queue::Exit;
use super::request::{Request, RequestId, RequestRef, Running, Stage};
use super::slots::Outcome;
use super::tenants::TenantId;
use crate::rejection::{Reason, Verdict};

/// With jitter of up to half as much again, advice stays within 1 to 60 seconds.
const RETRY_SECONDS: (f32, f32) = (1.0, 40.0);

impl Scheduler {
    /// The request's outcome, if it has one. After `Ok` the owner must `release` the request;
    /// after `Err` it is gone.
    #[inline(always)]
    pub(crate) fn poll(
        &mut self,
        id: RequestId,
        out: &mut Events,
    ) -> Option<Result<RequestRef, Verdict>> {
        let request = &mut self.requests[id];
        match request.stage {
            Stage::Waiting { .. } | Stage::Running(_) | Stage::Revoked { .. } => None,
            Stage::Rejected(verdict) => {
                self.requests.remove(id);
                Some(Err(verdict))
            }
            Stage::Granted { at } => {
                let waited = at.seconds_since(request.arrival);
                if request.unbooked.is_none() {
                    self.deadlines.remove(&mut self.requests, id);
                }
                Some(Ok(self.collect(id, waited, out)))
            }
        }
    }

    #[inline(always)]
    pub(super) fn collect(
        &mut self,
        id: RequestId,
        waited_seconds: f32,
        out: &mut Events,
    ) -> RequestRef {
        let request = &mut self.requests[id];
        request.stage = Stage::Running(Running { metered: 0, concluded: false, holders: 1 });
        let Request { tenant, lane, cost, arrival, preemptible, unbooked, .. } = *request;
        if unbooked.is_none() {
            let recent = &mut self.tenants.items[tenant].recent;
            recent.admitted += 1.0;
            recent.waited_seconds += waited_seconds;
        }
        out.push(Event {
            kind: Kind::Admitted { waited_seconds, cost },
            tags: self.tags(tenant, lane),
            wake: None,
        });
        RequestRef {
            id,
            arrival,
            revocable: preemptible || (self.has_options && self.limits.revokes()),
        }
    }

    /// The owner gives up a request that it has not polled to an outcome.
    pub(crate) fn cancel(&mut self, id: RequestId, out: &mut Events) {
        let Request { tenant, lane, .. } = self.requests[id];
        if let Some(from) = self.withdraw(id) {
            out.push(Event {
                kind: Kind::Cancelled { from },
                tags: self.tags(tenant, lane),
                wake: None,
            });
        }
        self.requests.remove(id);
        self.dispatch(out);
    }

    /// Releases whatever a request holds that has not begun to run, and says what that was.
    fn withdraw(&mut self, id: RequestId) -> Option<Claim> {
        self.deadlines.remove(&mut self.requests, id);
        match self.requests[id].stage {
            Stage::Waiting { .. } => {
                self.dequeue(id, Exit::Unserved);
                Some(Claim::Place)
            }
            Stage::Granted { .. } => {
                self.vacate_slot(id);
                Some(Claim::Slot)
            }
            Stage::Running(_) | Stage::Rejected(_) | Stage::Revoked { .. } => None,
        }
    }

    pub(super) fn reject(&mut self, id: RequestId, reason: Reason, out: &mut Events) {
        let Some(from) = self.withdraw(id) else { return };
        let Request { tenant, flow, lane, .. } = self.requests[id];
        self.requests[id].stage = Stage::Rejected(self.verdict(reason, Some(tenant), lane));
        let name = &self.tenants.items[tenant].name;
        self.rejections.count(self.tenants.hash(name), name, self.clock.period);
        if reason == Reason::TimedOut && self.turned_away.is_some() {
            let group = self.tree[flow].group.map(|group| self.groups.items[group].name.clone());
            let (name, standing) = (name.clone(), self.standing(tenant));
            self.note_turned_away(&name, standing, group.as_ref());
        }
        out.push(Event {
            kind: Kind::Rejected { from, reason },
            tags: self.tags(tenant, lane),
            wake: Some(id),
        });
    }

    /// Rejects what is past its deadline, and hands on the slots of grants that nobody collected.
    #[inline]
    pub(super) fn expire(&mut self, out: &mut Events) {
        if self.next_deadline() <= self.clock.now {
            self.expire_due(out);
        }
    }

    fn expire_due(&mut self, out: &mut Events) {
        if self.overrides.soonest <= self.clock.now {
            self.expire_overrides();
        }
        while let Some(id) = self.deadlines.due(&self.requests, self.clock.now) {
            let is_running = matches!(self.requests[id].stage, Stage::Running(_));
            self.take_back(
                id,
                if is_running { Reason::Idle } else { Reason::TimedOut },
                Outcome::Unsettled,
                out,
            );
        }
        self.dispatch(out);
    }

    /// Rejects every waiting request, and all that arrive from now on.
    pub(crate) fn close(&mut self, out: &mut Events) {
        self.closed = true;
        for index in 0..self.requests.span() {
            let waiting = self
                .requests
                .id_at(index)
                .filter(|&id| matches!(self.requests[id].stage, Stage::Waiting { .. }));
            if let Some(id) = waiting {
                self.reject(id, Reason::Closed, out);
            }
        }
    }

    /// Advises coming back when the tenant's backlog should have drained.
    pub(super) fn verdict(
        &mut self,
        reason: Reason,
        tenant: Option<TenantId>,
        lane: LaneKey,
    ) -> Verdict {
        if !reason.is_retryable() {
            return Verdict::permanent(reason);
        }
        let tenant = tenant.map(|id| &self.tenants.items[id]);
        let (queued, in_flight) = tenant.map_or((0, 0), |tenant| (tenant.queued, tenant.in_flight));
        let own_hold =
            tenant.map(|tenant| tenant.recent.hold_micros).filter(|&micros| micros > 0.0);
        let hold = own_hold.unwrap_or(self.lanes[lane].typical_hold() as f32) / 1e6;
        let equal_share = self.ceiling as f32 / self.waiting_tenants.max(1) as f32;
        let seconds = (queued + 1) as f32 * hold / equal_share.max(in_flight as f32);
        let seconds =
            seconds.clamp(RETRY_SECONDS.0, RETRY_SECONDS.1) * (1.0 + self.jitter.f32() / 2.0);
        Verdict { reason, retry_after_millis: (seconds * 1000.0) as u16 }
    }
}

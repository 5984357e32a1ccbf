//! How waiting ends: a request is collected, cancelled, or rejected after it was taken in.

use super::Scheduler;
use super::event::{Claim, Event, Events, Kind};
use super::lanes::LaneKey;
use super::queue::Exit;
use super::request::{Request, RequestId, Running, Stage};
use super::slots::Outcome;
use super::tenants::TenantId;
use crate::name::Name;
use crate::rejection::{Reason, Verdict};

/// With jitter of up to half as much again, advice stays within 1 to 60 seconds.
const RETRY_SECONDS: (f32, f32) = (1.0, 40.0);

/// A request that has begun to run.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Admitted {
    /// Whether its holder need ever look for a revocation.
    pub(crate) revocable: bool,
    pub(crate) event: Event,
}

impl Scheduler {
    /// Hands over the request's slot, if it has been granted one. The owner must then `release` it.
    #[inline(always)]
    pub(crate) fn collect(&mut self, id: RequestId) -> Option<Admitted> {
        let Request { stage: Stage::Granted { at }, arrival, unbooked, .. } = self.requests[id]
        else {
            return None;
        };
        let waited_seconds = at.seconds_since(arrival);
        if unbooked.is_none() {
            self.note_admission(id, waited_seconds);
        }
        Some(self.admit(id, waited_seconds))
    }

    #[inline(always)]
    pub(super) fn admit(&mut self, id: RequestId, waited_seconds: f32) -> Admitted {
        let request = &mut self.requests[id];
        request.stage = Stage::Running(Running { metered: 0, concluded: false, holders: 1 });
        let Request { tenant, lane, cost, preemptible, .. } = *request;
        let revocable = preemptible || (self.has_options && self.limits.revokes());
        let kind = Kind::Admitted { waited_seconds, cost };
        Admitted { revocable, event: Event { kind, tags: self.tags(tenant, lane), wake: None } }
    }

    #[inline]
    pub(super) fn note_admission(&mut self, id: RequestId, waited_seconds: f32) {
        let recent = &mut self.tenants.items[self.requests[id].tenant].recent;
        recent.admitted += 1.0;
        recent.waited_seconds += waited_seconds;
        self.deadlines.remove(&mut self.requests, id);
    }

    /// Why the request was rejected, and whose it was, if it has been. It is then gone.
    #[inline]
    pub(crate) fn take_rejection(&mut self, id: RequestId) -> Option<(Verdict, Name)> {
        let Stage::Rejected { verdict, tenant } = self.requests[id].stage else { return None };
        let name = self.dismissed[tenant].clone();
        self.dismissed.remove(tenant);
        self.requests.remove(id);
        Some((verdict, name))
    }

    /// The owner gives up a request whose slot or rejection it has not taken.
    pub(crate) fn cancel(&mut self, id: RequestId, out: &mut Events) {
        let Request { tenant, lane, .. } = self.requests[id];
        if let Some(from) = self.withdraw(id) {
            out.push(Event {
                kind: Kind::Cancelled { from },
                tags: self.tags(tenant, lane),
                wake: None,
            });
        }
        if self.take_rejection(id).is_none() {
            self.requests.remove(id);
        }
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
            Stage::Running(_) | Stage::Rejected { .. } | Stage::Revoked { .. } => None,
        }
    }

    pub(super) fn reject(&mut self, id: RequestId, reason: Reason, out: &mut Events) {
        let Some(from) = self.withdraw(id) else { return };
        let Request { tenant, flow, lane, .. } = self.requests[id];
        let verdict = self.verdict(reason, Some(tenant), lane);
        let name = &self.tenants.items[tenant].name;
        self.requests[id].stage =
            Stage::Rejected { verdict, tenant: self.dismissed.insert(name.clone()) };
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

    #[inline(never)]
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

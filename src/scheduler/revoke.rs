//! Taking a slot back: for a higher class, or because its request has gone idle.

use super::Scheduler;
use super::deadlines::Filed;
use super::event::{Event, Events, Kind};
use super::request::{Request, RequestId, Stage};
use super::slots::Outcome;
use super::store::Links;
use crate::name::Name;
use crate::rejection::{Reason, Verdict};
use crate::ticket::Class;

fn links(request: &mut Request) -> &mut Links<Request> {
    &mut request.in_preemptible
}

impl Scheduler {
    /// Call when a request takes a slot. A promoted one is safe, or promotion would be for nothing.
    #[inline]
    pub(super) fn expose_to_preemption(&mut self, id: RequestId) {
        if self.limits.preemption.is_some() && !self.requests[id].promoted {
            let class = self.requests[id].lane.class();
            self.requests[id].preemptible = true;
            self.preemptible[class].push(&mut self.requests, links, id);
        }
    }

    #[inline]
    pub(super) fn shield_from_preemption(&mut self, id: RequestId) {
        if std::mem::take(&mut self.requests[id].preemptible) {
            self.preemptible[self.requests[id].lane.class()].remove(&mut self.requests, links, id);
        }
    }

    /// Frees one slot for a waiting request that may preempt, and returns that request's class.
    pub(super) fn preempt(&mut self, out: &mut Events) -> Option<Class> {
        let (least, in_flight) = (self.limits.preemption?, self.in_flight.checked_sub(1)?);
        let class = Class::ALL
            .into_iter()
            .rfind(|&class| class >= least && self.offer(class, in_flight).is_some())?;
        let has_spare =
            |&lower: &Class| lower < class && self.classes[lower].in_flight > self.reserved[lower];
        let victim = Class::ALL
            .into_iter()
            .filter(has_spare)
            .find_map(|lower| self.preemptible[lower].last)?;
        self.take_back(victim, Reason::Preempted, Outcome::Refunded, out);
        Some(class)
    }

    /// Rejects a request that has not begun to run, or revokes one that has.
    pub(super) fn take_back(
        &mut self,
        id: RequestId,
        reason: Reason,
        outcome: Outcome,
        out: &mut Events,
    ) {
        let Request { tenant, lane, stage: Stage::Running(running), .. } = self.requests[id] else {
            return self.reject(id, reason, out);
        };
        self.conclude(id, outcome, out);
        self.vacate_slot(id);
        let verdict = self.verdict(reason, Some(tenant), lane);
        let name = self.dismissed.insert(self.tenants.items[tenant].name.clone());
        self.requests[id].stage =
            Stage::Revoked { verdict, tenant: name, holders: running.holders };
        out.push(Event {
            kind: Kind::Revoked { reason },
            tags: self.tags(tenant, lane),
            wake: Some(id),
        });
    }

    /// One holder of a revoked request lets go.
    pub(super) fn release_revoked(&mut self, id: RequestId) {
        if let Stage::Revoked { holders, tenant, .. } = &mut self.requests[id].stage {
            *holders -= 1;
            if *holders == 0 {
                self.dismissed.remove(*tenant);
                self.requests.remove(id);
            }
        }
    }

    /// Why the request lost its slot, and whose it was, if it has.
    pub(crate) fn revocation(&self, id: RequestId) -> Option<(Verdict, Name)> {
        let Stage::Revoked { verdict, tenant, .. } = self.requests[id].stage else { return None };
        Some((verdict, self.dismissed[tenant].clone()))
    }

    /// The response has begun, or gone on: the request is safe from preemption, and its idle time
    /// starts again.
    pub(crate) fn progress(&mut self, id: RequestId) {
        if matches!(self.requests[id].stage, Stage::Running(_)) {
            self.shield_from_preemption(id);
            self.deadlines.remove(&mut self.requests, id);
            let deadline = self.clock.now.plus(self.limits.idle_timeout);
            self.deadlines.insert(&mut self.requests, id, deadline);
        }
    }

    /// Metering is progress, but does not begin the response.
    pub(super) fn restart_idle_time(&mut self, id: RequestId) {
        if self.requests[id].filed != Filed::Nowhere {
            self.progress(id);
        }
    }
}

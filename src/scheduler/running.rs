//! What can happen to a request while it runs: its cost, its progress, and its end.

use std::time::Duration;

use super::Scheduler;
use super::event::{Events, Kind};
use super::granter::{Correction, LONGEST_PAUSE, Tokens, UpstreamRefusal};
use super::ids::RequestId;
use super::requests::{CostChange, Holder, Outcome, Stage};
use crate::adaptive::Ending;
use crate::ticket::Ticket;

/// Whose requests an upstream has a limit for.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Upstream {
    Shared,
    PerTenant,
}

/// A request that has been collected, and that its owner has not released.
pub(crate) struct Running<'a> {
    scheduler: &'a mut Scheduler,
    id: RequestId,
}

impl<'a> Running<'a> {
    pub(super) fn new(scheduler: &'a mut Scheduler, id: RequestId) -> Self {
        Self { scheduler, id }
    }

    /// Who it is for, unless it has lost its slot.
    pub(crate) fn ticket(&self) -> Option<Ticket> {
        let ledger = &self.scheduler.ledger;
        let request = Some(&ledger.requests[self.id]).filter(|request| request.has_slot())?;
        let ticket = ledger.requests.details(self.id).class(request.lane.class());
        Some(Ticket { tenant: ledger.tenants[request.tenant].name.clone(), ..ticket })
    }

    pub(crate) fn is_timed(&self) -> bool {
        self.scheduler.timing.is_timing(self.id)
    }

    /// Ends the request's latency, unless that has ended already.
    pub(crate) fn end_latency(&mut self, ending: Ending) {
        let Scheduler { timing, ledger, granter, .. } = &mut *self.scheduler;
        timing.stop(self.id, ending, ledger, &mut granter.learned);
    }

    /// Ends the latency as a response's status says. The default rule applies only under `adaptive`.
    #[cfg(feature = "http")]
    pub(crate) fn classify(&mut self, ending: Ending, is_default_rule: bool) {
        if self.scheduler.limits().adaptive || !is_default_rule {
            self.end_latency(ending);
        }
    }

    /// Adds to the cost that the request is known to have had. That is progress too, once the
    /// response has begun.
    pub(crate) fn meter(&mut self, cost: u64) {
        self.scheduler.ledger.restart_idle_time(self.id);
        if let Some(change) = self.scheduler.ledger.requests.meter(self.id, cost) {
            self.recharge(change);
        }
    }

    /// Makes the cost final, unless it is already. The slot stays held.
    pub(crate) fn conclude(&mut self, outcome: Outcome, out: &mut Events) {
        let Scheduler { ledger, granter, .. } = &mut *self.scheduler;
        let Some(change) = ledger.requests.conclude(self.id, outcome) else { return };
        let mut kind = Kind::Settled { cost: change.after };
        if outcome == Outcome::Refunded {
            granter.rates.return_request(&ledger.requests[self.id], ledger.clock.now());
            kind = Kind::Refunded;
        }
        out.push(kind, ledger.labels_of(self.id));
        self.recharge(change);
    }

    /// As `conclude`, for a request that goes on running. Tokens that come back are put to use.
    pub(crate) fn conclude_early(&mut self, outcome: Outcome, out: &mut Events) {
        self.conclude(outcome, out);
        self.scheduler.grant_waiting(out);
    }

    fn recharge(&mut self, change: CostChange) {
        let Scheduler { ledger, granter, .. } = &mut *self.scheduler;
        let request = &ledger.requests[self.id];
        let (tenant, (returned, taken)) = (request.tenant, change.billed(request.cost));
        let [taken, returned] = [taken, returned].map(|cost| Tokens { requests: 0, cost });
        let correction = Correction { taken, returned, since: request.granted };
        if granter.rates.correct(tenant, correction, ledger.clock.now()) {
            self.scheduler.review(tenant, None);
        }
        self.scheduler.ledger.recharge(self.id, change);
    }

    /// An upstream has refused the request for its rate.
    pub(crate) fn rate_limited(
        &mut self,
        upstream: Upstream,
        pause: Option<Duration>,
        out: &mut Events,
    ) {
        let start = self.scheduler.timing.start_of(self.id);
        self.end_latency(Ending::Void);
        let Scheduler { ledger, granter, .. } = &mut *self.scheduler;
        let (request, now) = (&ledger.requests[self.id], ledger.clock.now());
        let (Stage::Running(_), tenant) = (request.stage, request.tenant) else { return };
        let pause = pause.filter(|pause| !pause.is_zero()).map(|pause| pause.min(LONGEST_PAUSE));
        out.push(Kind::UpstreamRefusal, ledger.labels_of(self.id));
        match (upstream, pause) {
            (Upstream::Shared, _) => {
                let refusal =
                    start.map(|it| UpstreamRefusal { serial: it.serial, started: it.at, pause });
                granter.rates.refused(pause, refusal, now);
            }
            (Upstream::PerTenant, Some(pause)) => {
                granter.rates.pause_tenant(tenant, &ledger.tenants[tenant].name, now.plus(pause));
                self.scheduler.loans.is_stale |= ledger.tenants[tenant].accounts > 0;
                self.scheduler.review(tenant, None);
            }
            (Upstream::PerTenant, None) => {}
        }
        self.conclude_early(Outcome::Refunded, out);
    }

    /// The response has begun, or gone on. The request is safe from preemption, and its idle time
    /// starts again. This needs a tick only under an idle timeout. Returns whether it still has its slot.
    pub(crate) fn progress(&mut self) -> bool {
        let ledger = &mut self.scheduler.ledger;
        let has_slot = ledger.requests.begin_response(self.id);
        if has_slot {
            ledger.shield(self.id);
            ledger.restart_idle_time(self.id);
        }
        has_slot
    }

    /// Adds a guard, which must be released too. The slot is then never taken back, because the work
    /// is out of the layer's reach. This needs no tick. Returns whether there was a slot to guard.
    pub(crate) fn add_guard(&mut self) -> bool {
        let ledger = &mut self.scheduler.ledger;
        let has_slot = ledger.requests.add_guard(self.id);
        if has_slot {
            ledger.shield(self.id);
        }
        has_slot
    }

    /// One holder lets go. The last frees the slot.
    pub(crate) fn release(mut self, holder: Holder, out: &mut Events) {
        let (id, ledger) = (self.id, &mut self.scheduler.ledger);
        if !ledger.requests.let_go(id, holder) {
            return ledger.restart_idle_time(id);
        }
        let change = ledger.requests.conclude(id, Outcome::Unsettled);
        if let Some(change) = change {
            self.recharge(change);
        }
        let scheduler = self.scheduler;
        // A revoked request has no slot left to free.
        if let Some(cost) = scheduler.ledger.requests[id].metered() {
            out.push(
                Kind::Released { settled: change.map(|_| cost) },
                scheduler.ledger.labels_of(id),
            );
            scheduler.vacate(id, Some(cost), out);
        }
        scheduler.ledger.remove(id);
        scheduler.grant_waiting(out);
    }

    /// The state of its tenant's rates.
    #[cfg(feature = "http")]
    pub(crate) fn quotas(&self) -> Vec<super::Quota> {
        let Scheduler { ledger, granter, .. } = &*self.scheduler;
        let request = &ledger.requests[self.id];
        let tenant = request.metered().map(|_| request.tenant);
        tenant.map_or(Vec::new(), |id| granter.rates.quotas(id, ledger.clock.now()))
    }
}

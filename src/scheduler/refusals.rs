//! The requests that are turned away, or would be but for observe mode: whose they are, and when their
//! clients should try again.

use super::event::{Events, Held, Kind};
use super::granter::{Blocker, Granter, Refusal, Ruling};
use super::ids::{LaneId, RequestId, TenantId};
use super::ledger::{Arrival, Ledger};
use super::report::{ShedDemand, describe};
use super::requests::Request;
use super::stats::{FrequentTenants, Observations};
use super::tenants::Tenant;
use crate::rejection::{Reason, Verdict};

/// With jitter of up to half as much again, the advice stays within 1 to 60 seconds.
const MIN_SECONDS: f32 = 1.0;
const MAX_SECONDS: f32 = 40.0;

pub(super) struct Refusals {
    pub(super) rejections: FrequentTenants,
    pub(super) observations: Observations,
    pub(super) shed: ShedDemand,
    jitter: fastrand::Rng,
}

/// The request that a verdict is for.
struct Subject {
    tenant: Option<TenantId>,
    lane: LaneId,
    cost: u64,
}

impl Refusals {
    /// Clients see the jitter, so it gets only a part of the secret `seed`.
    pub(super) fn new(seed: u64) -> Self {
        Self {
            rejections: FrequentTenants::default(),
            observations: Observations::default(),
            shed: ShedDemand::default(),
            jitter: fastrand::Rng::with_seed(seed >> 48),
        }
    }

    /// Counts a new request that a rate keeps from starting at once.
    pub(super) fn note(
        &self,
        ruling: &Ruling,
        arrival: &Arrival,
        ledger: &Ledger,
        out: &mut Events,
    ) {
        let is_tenants = match *ruling {
            Ruling::Wait(Blocker::TenantRate) => true,
            Ruling::Wait(Blocker::PartitionRate(_)) => false,
            Ruling::Reject(Refusal::OverRate { is_tenants, .. }) => is_tenants,
            _ => return,
        };
        out.push(Kind::OverRate { is_tenants }, ledger.labels(&arrival.config, arrival.lane));
    }

    /// Observe mode: counts what would have happened to a new request, and lets it run.
    pub(super) fn observe(
        &mut self,
        ruling: Ruling,
        arrival: &Arrival,
        ledger: &Ledger,
        out: &mut Events,
    ) -> Ruling {
        if !matches!(
            ruling,
            Ruling::Run | Ruling::Wait(Blocker::Order | Blocker::Limit { has_room: true })
        ) {
            let blocked = matches!(ruling, Ruling::Reject(_));
            self.observations.count(
                blocked,
                arrival.hash,
                &arrival.ticket.tenant,
                ledger.clock.period(),
            );
            out.push(Kind::Observed { blocked }, ledger.labels(&arrival.config, arrival.lane));
        }
        Ruling::Run
    }

    /// Counts a new request that is rejected, and gives its verdict.
    pub(super) fn refuse(
        &mut self,
        arrival: &Arrival,
        reason: Reason,
        ledger: &Ledger,
        granter: &Granter,
        out: &mut Events,
    ) -> Verdict {
        let Arrival { ticket, hash, tenant, ref config, lane, .. } = *arrival;
        out.push(Kind::Rejected { from: Held::Nothing, reason }, ledger.labels(config, lane));
        self.rejections.count(hash, &ticket.tenant, ledger.clock.period());
        if reason == Reason::QueueFull {
            self.shed.count(&ticket.tenant, lane.class(), || {
                let group = ledger.config.group(ticket, config).map(|group| group.name);
                describe(&ticket.tenant, config, group.as_ref(), &ledger.config)
            });
        }
        self.verdict(reason, Subject { tenant, lane, cost: ticket.cost }, ledger, granter)
    }

    /// Counts a request that is about to be taken out of the queue and rejected.
    pub(super) fn count(&mut self, id: RequestId, reason: Reason, ledger: &Ledger) {
        let Request { tenant, lane, entry, .. } = ledger.requests[id];
        let Tenant { name, hash, config, .. } = &ledger.tenants[tenant];
        self.rejections.count(*hash, name, ledger.clock.period());
        if matches!(reason, Reason::TimedOut | Reason::QueueFull) {
            let describe = || describe(name, config, ledger.queue.group_of(entry), &ledger.config);
            self.shed.count(name, lane.class(), describe);
        }
    }

    pub(super) fn verdict_on(
        &mut self,
        id: RequestId,
        reason: Reason,
        ledger: &Ledger,
        granter: &Granter,
    ) -> Verdict {
        let Request { tenant, lane, cost, .. } = ledger.requests[id];
        self.verdict(reason, Subject { tenant: Some(tenant), lane, cost }, ledger, granter)
    }

    /// The advice is to wait until a rate allows the request, or else until its tenant's backlog has drained.
    fn verdict(
        &mut self,
        reason: Reason,
        subject: Subject,
        ledger: &Ledger,
        granter: &Granter,
    ) -> Verdict {
        let (Subject { tenant: id, lane, cost }, now) = (subject, ledger.clock.now());
        let (class, rates, tenant) =
            (lane.class(), &granter.rates, id.map(|id| &ledger.tenants[id]));
        if !reason.is_retryable() {
            return Verdict::permanent(reason, class);
        }
        if let Some((id, tenant)) =
            id.zip(tenant).filter(|(_, it)| it.is_over_rate || reason == Reason::RateLimited)
        {
            let own = rates.tenant_ready_at(id, ledger.ahead_of(tenant, class, None), cost, now);
            return Verdict::after(
                reason,
                class,
                own.max(rates.partition_ready_at(cost, now)).since(now),
            );
        }
        let ceiling =
            granter.learned.slots(lane).unwrap_or(usize::MAX).min(granter.slots.ceiling());
        let equal_share = ceiling as f32 / ledger.tenants.waiting().max(1) as f32;
        let slots = equal_share.max(tenant.map_or(0.0, |tenant| tenant.in_flight as f32));
        let own_hold = tenant.and_then(|tenant| tenant.usage.typical_hold_micros());
        let hold = own_hold.unwrap_or(ledger.queue.typical_hold_micros(lane) as f32) / 1e6;
        let seconds = (tenant.map_or(0, |tenant| tenant.queued) + 1) as f32 * hold / slots;
        let seconds = seconds.clamp(MIN_SECONDS, MAX_SECONDS) * (1.0 + self.jitter.f32() / 2.0);
        let advice = Verdict { reason, class, retry_after_millis: (seconds * 1000.0) as u32 };
        let held = rates.held_until().map(|at| Verdict::after(reason, class, at.since(now)));
        held.filter(|held| held.retry_after_millis > advice.retry_after_millis).unwrap_or(advice)
    }
}

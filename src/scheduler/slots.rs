//! Holding a slot, and what it costs: provisional charges, metering, settlement and release.

use super::Scheduler;
use super::deadlines::Filed;
use super::event::{Event, Events, Kind};
use super::fair::Adjustment;
use super::request::{Request, RequestId, RequestRef, Running, Stage};
use super::tenants::Tenant;
use crate::policy::Charge;
use crate::ticket::{Class, MAX_COST};

/// How a request's cost is made final. The first outcome wins.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Outcome {
    Settled(u64),
    Refunded,
    /// Nobody said: the larger of the estimate and what was metered stands.
    Unsettled,
}

impl Scheduler {
    #[inline(always)]
    pub(super) fn occupy_slot(&mut self, id: RequestId) {
        self.count_slot(self.requests[id].lane.class());
        self.open_account(id);
    }

    #[inline]
    pub(super) fn count_slot(&mut self, class: Class) {
        self.in_flight += 1;
        self.classes[class].in_flight += 1;
    }

    #[inline]
    pub(super) fn uncount_slot(&mut self, class: Class) {
        self.in_flight -= 1;
        self.classes[class].in_flight -= 1;
    }

    /// Starts to charge a request's slot to its tenant.
    #[inline(always)]
    pub(super) fn open_account(&mut self, id: RequestId) {
        let Request { flow, tenant, lane, cost, .. } = self.requests[id];
        let tariff = self.tariff(lane);
        let request = &mut self.requests[id];
        request.on_credit = self.tree.start(flow, cost, &tariff);
        request.started = tariff.now;

        self.lanes[lane].running += 1;
        let tenant = self.touch(tenant);
        tenant.in_flight += 1;
        tenant.recent.load += if tariff.charge == Charge::SlotTime { cost } else { 0 };
        self.expose_to_preemption(id);
    }

    /// Frees the slot of a request that is concluded, or else was never collected and so costs
    /// nothing. The caller removes it or gives it its next stage.
    #[inline]
    pub(super) fn vacate_slot(&mut self, id: RequestId) {
        let Request { lane, unbooked, .. } = self.requests[id];
        self.uncount_slot(lane.class());
        match unbooked {
            Some(cell) => self.unbooked.remove(cell),
            None => self.close_account(id),
        }
    }

    #[inline(never)]
    fn close_account(&mut self, id: RequestId) {
        let Request { flow, tenant, lane, cost, started, on_credit, promoted, filed, .. } =
            self.requests[id];
        let tariff = self.tariff(lane);
        let final_cost = self.running(id).map(|running| running.metered);
        let held = tariff.now - started;
        let times_cost = |micros: u64| u128::from(cost) * u128::from(micros);

        let mut change = Adjustment { load_removed: cost, ..Adjustment::default() };
        let mut work = 0;
        match (tariff.charge, final_cost) {
            // Every request costs at least one tick, or instant ones would ignore their weights.
            (Charge::SlotTime, Some(_)) => {
                change.charged = times_cost(u64::from(held == 0));
                work = times_cost(held.max(1));
            }
            (Charge::SlotTime, None) => {
                change.refunded = times_cost(tariff.now - started.max(tariff.era))
            }
            (Charge::Cost, Some(final_cost)) => {
                (change.load_removed, work) = (0, final_cost.into())
            }
            (Charge::Cost, None) => {}
        }
        self.tree.finish(flow, change, work, on_credit, &tariff);

        let Tenant { recent, in_flight, .. } = self.touch(tenant);
        *in_flight -= 1;
        if tariff.charge == Charge::SlotTime {
            recent.load -= cost;
            recent.usage += change.charged as i64 as f32;
        }
        if final_cost.is_some() && held > 0 {
            recent.observe_hold(held);
            self.lanes[lane].observe_hold(held);
        }

        self.lanes[lane].running -= 1;
        self.promotions.in_flight -= usize::from(promoted);
        self.shield_from_preemption(id);
        if filed != Filed::Nowhere {
            self.deadlines.remove(&mut self.requests, id);
        }
        self.reconsider(tenant);

        self.enter_idle(tenant);
    }

    #[inline]
    fn running(&mut self, id: RequestId) -> Option<&mut Running> {
        match &mut self.requests[id].stage {
            Stage::Running(running) => Some(running),
            _ => None,
        }
    }

    /// The request's id, if it has not ended.
    pub(crate) fn resolve(&self, request: RequestRef) -> Option<RequestId> {
        self.requests
            .get(request.id)
            .is_some_and(|found| found.arrival == request.arrival)
            .then_some(request.id)
    }

    /// Adds to the cost that a running request is known to have had.
    pub(crate) fn meter(&mut self, id: RequestId, cost: u64) {
        self.restart_idle_time(id);
        if let Some(running) = self.running(id).filter(|running| !running.concluded) {
            let before = running.metered;
            running.metered = before.saturating_add(cost).min(MAX_COST);
            self.recharge(id, before);
        }
    }

    /// Makes the cost final, unless it is already. The slot stays held.
    pub(crate) fn conclude(&mut self, id: RequestId, outcome: Outcome, out: &mut Events) {
        let Some(cost) = self.finalize(id, outcome) else { return };
        let Request { tenant, lane, .. } = self.requests[id];
        let kind =
            if outcome == Outcome::Refunded { Kind::Refunded } else { Kind::Settled { cost } };
        out.push(Event { kind, tags: self.tags(tenant, lane), wake: None });
    }

    /// The final cost, unless there was one already.
    #[inline(always)]
    fn finalize(&mut self, id: RequestId, outcome: Outcome) -> Option<u64> {
        let estimate = self.requests[id].cost;
        let running = self.running(id).filter(|running| !running.concluded)?;
        let cost = match outcome {
            Outcome::Settled(cost) => cost.min(MAX_COST),
            Outcome::Refunded => 0,
            Outcome::Unsettled => estimate.max(running.metered),
        };
        running.concluded = true;
        let before = std::mem::replace(&mut running.metered, cost);
        self.recharge(id, before);
        Some(cost)
    }

    /// Under `Charge::Cost`, follows a change in the known cost from `before`. What is known counts
    /// as service, and what is left of the estimate as provisional.
    #[inline]
    fn recharge(&mut self, id: RequestId, before: u64) {
        if self.rules.charge == Charge::Cost {
            self.recharge_cost(id, before);
        }
    }

    fn recharge_cost(&mut self, id: RequestId, before: u64) {
        let Request { flow, tenant, lane, cost: estimate, .. } = self.requests[id];
        let Some(&mut Running { metered, concluded, .. }) = self.running(id) else { return };
        let provisional = if concluded { 0 } else { estimate.saturating_sub(metered) };
        let change = Adjustment {
            load_removed: estimate.saturating_sub(before) - provisional,
            charged: metered.saturating_sub(before).into(),
            refunded: before.saturating_sub(metered).into(),
        };

        self.tree.adjust(flow, change, &self.tariff(lane));
        let recent = &mut self.touch(tenant).recent;
        recent.usage = (recent.usage + (metered as i64 - before as i64) as f32).max(0.0);
    }

    /// Adds a holder to a running request, who must `release` it too.
    pub(crate) fn hold(&mut self, id: RequestId) -> bool {
        // Its work is out of the layer's reach, so taking the slot would stop nothing.
        self.shield_from_preemption(id);
        self.running(id).map(|running| running.holders += 1).is_some()
    }

    /// One holder lets go. The last frees the slot.
    #[inline]
    pub(crate) fn release(&mut self, id: RequestId, out: &mut Events) {
        let Some(running) = self.running(id) else { return self.release_revoked(id) };
        running.holders -= 1;
        if running.holders > 0 {
            return;
        }
        let Request { tenant, lane, .. } = self.requests[id];
        let kind = Kind::Released { settled: self.finalize(id, Outcome::Unsettled) };
        out.push(Event { kind, tags: self.tags(tenant, lane), wake: None });
        self.vacate_slot(id);
        self.requests.remove(id);
        self.dispatch(out);
    }
}

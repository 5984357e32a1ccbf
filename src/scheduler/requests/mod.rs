//! Every request, from its arrival until its future or permit lets go of it.
//!
//! A request that starts while nothing waits is *deferred*: it holds a slot and counts for its
//! tenant, but has no entry in the queue and no deadline yet. Most such requests end that way.

mod deadlines;

use std::ops::Index;
use std::time::Duration;

use self::deadlines::{Deadline, Deadlines, HasDeadline};
use super::clock::{Time, Wait};
use super::config::GroupChoice;
use super::ids::{EntryId, LaneId, RequestId, RequestKey, TenantId};
use super::slots::Turn;
use super::store::{Arena, Cursor, Id, List};
use crate::name::Name;
use crate::rejection::Verdict;
use crate::ticket::MAX_COST;

/// A grant is not reclaimed for at least this long. One that is made just before the deadline, or
/// for a ticket that will not wait at all, can then still be collected.
pub(super) const COLLECTION_GRACE: Duration = Duration::from_millis(10);
/// This bounds the work of the first request that has to wait.
const MAX_DEFERRED: usize = 1024;

/// Refers to a request without owning it, and to nothing once that request has ended.
#[derive(Clone, Copy, Debug, PartialEq)]
#[repr(C, packed(4))] // So that a permit takes 32 bytes, not 40.
pub(crate) struct RequestRef {
    pub(crate) id: RequestId,
    arrival: Time,
}

/// How a request's cost is made final. The first outcome wins.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Outcome {
    Settled(u64),
    Refunded,
    /// Nobody reported a cost, so the larger of the estimate and the metered cost stands.
    Unsettled,
}

/// Who keeps a running request's slot.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Holder {
    Permit,
    Guard,
}

/// Why a request was rejected or revoked, and whose it was.
#[derive(Clone)]
pub(crate) struct Dismissal {
    pub(crate) verdict: Verdict,
    pub(crate) tenant: Name,
    pub(crate) waited: Wait,
}

/// Where in the queue a deferred request will be counted, beyond its tenant and lane.
pub(super) struct Placement {
    pub(super) group: Option<GroupChoice>,
    pub(super) subtenant: Option<Name>,
}

pub(super) struct Request {
    pub(super) stage: Stage,
    /// The tenant may be forgotten once the request is rejected or revoked.
    pub(super) tenant: TenantId,
    pub(super) lane: LaneId,
    pub(super) cost: u64,
    /// It is unique among the partition's requests.
    pub(super) arrival: Time,
    /// It is `None` while the request is deferred.
    pub(super) entry: Option<EntryId>,
    pub(super) turn: Turn,
    pub(super) preemptible: bool,
    /// A hash of the ticket's route, or zero.
    pub(super) route: u16,
    /// Whether its wait ends early, to leave time for an answer.
    pub(super) has_short_wait: bool,
    /// The slots that it asks for, and then those that it holds.
    pub(super) slots: u16,
    /// Whether it stands for a ready tenant, and has not been given out as a turn yet.
    pub(super) is_standing: bool,
    placement: Option<Id<Placement>>,
    deadline: Deadline,
}

impl HasDeadline for Request {
    #[inline]
    fn deadline(&mut self) -> &mut Deadline {
        &mut self.deadline
    }
}

#[derive(Clone, Copy)]
pub(super) enum Stage {
    Waiting,
    /// It has a slot that its future has not collected yet.
    Granted {
        waited: Wait,
    },
    Running(Running),
    /// It holds nothing, and its future has yet to learn why.
    Rejected(Id<Dismissal>),
    /// It holds nothing, but its permit still exists.
    Revoked(Id<Dismissal>),
}

#[derive(Clone, Copy)]
pub(super) struct Running {
    /// The cost metered so far, or the final cost once `concluded`.
    metered: u64,
    concluded: bool,
    has_permit: bool,
    is_responding: bool,
    guards: u32,
}

/// What a new request is made from.
pub(super) struct NewRequest {
    pub(super) tenant: TenantId,
    pub(super) lane: LaneId,
    pub(super) cost: u64,
    pub(super) arrival: Time,
    pub(super) deadline: Time,
    pub(super) route: u16,
    pub(super) has_short_wait: bool,
    pub(super) slots: u16,
}

/// How a request's known cost has changed.
#[derive(Clone, Copy)]
pub(super) struct CostChange {
    pub(super) before: u64,
    pub(super) after: u64,
    pub(super) is_final: bool,
}

impl CostChange {
    /// What rates count before and after it: the estimate, until the known cost is final or above it.
    pub(super) fn billed(self, estimate: u64) -> (u64, u64) {
        (
            self.before.max(estimate),
            if self.is_final { self.after } else { self.after.max(estimate) },
        )
    }
}

impl Request {
    /// The known cost of a running request.
    #[inline]
    pub(super) fn metered(&self) -> Option<u64> {
        match self.stage {
            Stage::Running(running) => Some(running.metered),
            _ => None,
        }
    }

    /// The part of the estimate that metering and settlement have not yet replaced.
    pub(super) fn provisional_cost(&self) -> u64 {
        match self.stage {
            Stage::Running(Running { concluded: true, .. }) => 0,
            Stage::Running(Running { metered, .. }) => self.cost.saturating_sub(metered),
            _ => self.cost,
        }
    }
}

/// Invariants: a request that holds a place or a slot either has an entry or is in `deferred`. Only
/// a request with an entry is in `deadlines`. A guarded request has no deadline and is not preemptible.
pub(super) struct Requests {
    items: Arena<Request, RequestKey>,
    deadlines: Deadlines,
    /// In the order of arrival.
    deferred: List<RequestKey>,
    deferred_count: usize,
    placements: Arena<Placement>,
    dismissals: Arena<Dismissal>,
}

impl Requests {
    pub(super) fn new() -> Self {
        Self {
            items: Arena::default(),
            deadlines: Deadlines::new(),
            deferred: List::default(),
            deferred_count: 0,
            placements: Arena::default(),
            dismissals: Arena::default(),
        }
    }

    #[cfg(test)]
    pub(super) fn is_empty(&self) -> bool {
        self.items.len() + self.placements.len() + self.dismissals.len() == 0
    }

    #[inline]
    fn insert(&mut self, new: NewRequest, stage: Stage, preemptible: bool) -> RequestRef {
        let NewRequest { tenant, lane, cost, arrival, deadline, route, has_short_wait, slots } =
            new;
        let id = self.items.insert(Request {
            stage,
            tenant,
            lane,
            cost,
            arrival,
            entry: None,
            turn: Turn::Ordinary,
            preemptible,
            route,
            has_short_wait,
            slots,
            is_standing: false,
            placement: None,
            deadline: Deadline::new(deadline),
        });
        RequestRef { id, arrival }
    }

    /// Adds a waiting request. The caller must `attach` its entry.
    #[inline]
    pub(super) fn insert_waiting(&mut self, new: NewRequest) -> RequestRef {
        self.insert(new, Stage::Waiting, false)
    }

    /// Adds a request that has been granted a slot, as deferred.
    #[inline]
    pub(super) fn insert_deferred(&mut self, new: NewRequest, preemptible: bool) -> RequestRef {
        let request = self.insert(new, Stage::Granted { waited: Wait::default() }, preemptible);
        self.deferred.push(&mut self.items, Request::links, request.id);
        self.deferred_count += 1;
        request
    }

    pub(super) fn set_standing(&mut self, id: RequestId, is_standing: bool) {
        self.items[id].is_standing = is_standing;
    }

    pub(super) fn reference(&self, id: RequestId) -> RequestRef {
        RequestRef { id, arrival: self[id].arrival }
    }

    pub(super) fn set_placement(&mut self, id: RequestId, placement: Placement) {
        self.items[id].placement = Some(self.placements.insert(placement));
    }

    #[inline]
    pub(super) fn oldest_deferred(&self) -> Option<RequestId> {
        self.deferred.first
    }

    #[inline]
    pub(super) fn has_too_many_deferred(&self) -> bool {
        self.deferred_count > MAX_DEFERRED
    }

    pub(super) fn placement(&self, id: RequestId) -> Option<&Placement> {
        Some(&self.placements[self.items[id].placement?])
    }

    /// Takes a request off the deferred list, because it ends or is about to get an entry.
    #[inline]
    pub(super) fn undefer(&mut self, id: RequestId) {
        if let Some(placement) = self.items[id].placement.take() {
            self.placements.remove(placement);
        }
        self.deferred.remove(&mut self.items, Request::links, id);
        self.deferred_count -= 1;
    }

    /// Gives a request its entry in the queue, and starts to watch its deadline.
    #[inline]
    pub(super) fn attach(&mut self, id: RequestId, entry: EntryId) {
        let request = &mut self.items[id];
        debug_assert!(request.entry.is_none());
        request.entry = Some(entry);
        let (class, at) = (request.lane.class(), request.deadline.at);
        self.deadlines.insert(&mut self.items, id, class, at);
    }

    #[inline]
    pub(super) fn clear_deadline(&mut self, id: RequestId) {
        self.deadlines.remove(&mut self.items, id);
    }

    pub(super) fn set_deadline(&mut self, id: RequestId, at: Time) {
        debug_assert!(self.items[id].entry.is_some() || at == Time::NEVER);
        self.clear_deadline(id);
        let class = self.items[id].lane.class();
        self.deadlines.insert(&mut self.items, id, class, at);
    }

    /// No deadline is earlier than this.
    #[inline]
    pub(super) fn next_deadline(&self) -> Time {
        self.deadlines.soonest()
    }

    /// A request whose deadline has come. The caller dismisses it or clears its deadline.
    pub(super) fn due(&mut self, now: Time) -> Option<RequestId> {
        self.deadlines.due(&mut self.items, now)
    }

    /// Gives a waiting request its slot.
    #[inline]
    pub(super) fn grant(
        &mut self,
        id: RequestId,
        slots: u16,
        turn: Turn,
        preemptible: bool,
        now: Time,
    ) {
        let request = &mut self.items[id];
        debug_assert!(matches!(request.stage, Stage::Waiting));
        request.stage = Stage::Granted { waited: Wait::between(request.arrival, now) };
        (request.slots, request.turn, request.preemptible) = (slots, turn, preemptible);
        if request.deadline.at < now.plus(COLLECTION_GRACE) {
            self.set_deadline(id, now.plus(COLLECTION_GRACE));
        }
    }

    /// Makes a granted request a running one, and returns how long it waited.
    #[inline]
    pub(super) fn collect(&mut self, id: RequestId) -> Option<Wait> {
        let stage = &mut self.items[id].stage;
        let Stage::Granted { waited } = *stage else { return None };
        *stage = Stage::Running(Running {
            metered: 0,
            concluded: false,
            has_permit: true,
            is_responding: false,
            guards: 0,
        });
        self.clear_deadline(id);
        Some(waited)
    }

    #[inline]
    fn running(&mut self, id: RequestId) -> Option<&mut Running> {
        match &mut self.items[id].stage {
            Stage::Running(running) => Some(running),
            _ => None,
        }
    }

    pub(super) fn meter(&mut self, id: RequestId, cost: u64) -> Option<CostChange> {
        let running = self.running(id).filter(|running| !running.concluded)?;
        let after = running.metered.saturating_add(cost).min(MAX_COST);
        Some(CostChange {
            before: std::mem::replace(&mut running.metered, after),
            after,
            is_final: false,
        })
    }

    /// Makes the cost of a running request final, unless it is already.
    #[inline]
    pub(super) fn conclude(&mut self, id: RequestId, outcome: Outcome) -> Option<CostChange> {
        let estimate = self.items[id].cost;
        let running = self.running(id).filter(|running| !running.concluded)?;
        let after = match outcome {
            Outcome::Settled(cost) => cost.min(MAX_COST),
            Outcome::Refunded => 0,
            Outcome::Unsettled => estimate.max(running.metered),
        };
        running.concluded = true;
        Some(CostChange {
            before: std::mem::replace(&mut running.metered, after),
            after,
            is_final: true,
        })
    }

    /// Makes the request safe from preemption, and returns whether it was not before.
    pub(super) fn shield(&mut self, id: RequestId) -> bool {
        std::mem::take(&mut self.items[id].preemptible)
    }

    /// Returns whether the request is running.
    pub(super) fn begin_response(&mut self, id: RequestId) -> bool {
        self.running(id).map(|running| running.is_responding = true).is_some()
    }

    /// Whether the idle timeout applies: the response has begun, and no guard keeps the slot.
    pub(super) fn can_go_idle(&self, id: RequestId) -> bool {
        matches!(self[id].stage, Stage::Running(Running { is_responding: true, guards: 0, .. }))
    }

    /// Sets when a running request counts as idle. One that cannot go idle loses its deadline.
    pub(super) fn set_idle_deadline(&mut self, id: RequestId, at: Time) {
        if matches!(self[id].stage, Stage::Running(_)) {
            self.set_deadline(id, if self.can_go_idle(id) { at } else { Time::NEVER });
        }
    }

    /// Returns whether the request was running, so that there is a slot to guard.
    pub(super) fn add_guard(&mut self, id: RequestId) -> bool {
        let is_running = self.running(id).map(|running| running.guards += 1).is_some();
        self.set_idle_deadline(id, Time::NEVER);
        is_running
    }

    /// One holder of a running request lets go. Returns whether it was the last.
    #[inline]
    pub(super) fn let_go(&mut self, id: RequestId, holder: Holder) -> bool {
        let Some(running) = self.running(id) else { return true };
        match holder {
            Holder::Permit => running.has_permit = false,
            Holder::Guard => running.guards -= 1,
        }
        !running.has_permit && running.guards == 0
    }

    /// Rejects a request that has not begun to run, or revokes one that has. It must hold nothing.
    pub(super) fn dismiss(&mut self, id: RequestId, dismissal: Dismissal) {
        let (dismissal, stage) = (self.dismissals.insert(dismissal), &mut self.items[id].stage);
        *stage = match stage {
            Stage::Running(running) => {
                debug_assert_eq!(running.guards, 0);
                Stage::Revoked(dismissal)
            }
            _ => Stage::Rejected(dismissal),
        };
    }

    #[inline]
    pub(super) fn dismissal(&self, id: RequestId) -> Option<Dismissal> {
        let (Stage::Rejected(key) | Stage::Revoked(key)) = self[id].stage else { return None };
        Some(self.dismissals[key].clone())
    }

    /// Forgets a request that holds nothing.
    #[inline]
    pub(super) fn remove(&mut self, id: RequestId) {
        if let Stage::Rejected(dismissal) | Stage::Revoked(dismissal) = self[id].stage {
            self.dismissals.remove(dismissal);
        }
        self.items.remove(id);
    }

    /// The request's id, if it has not ended.
    pub(super) fn resolve(&self, request: RequestRef) -> Option<RequestId> {
        let found = self.items.get(request.id)?;
        (found.arrival == { request.arrival }).then_some(request.id)
    }

    pub(super) fn scan(&self, cursor: &mut Cursor, count: usize) -> Option<Vec<RequestId>> {
        self.items.scan(cursor, count)
    }
}

impl Index<RequestId> for Requests {
    type Output = Request;

    #[inline]
    fn index(&self, id: RequestId) -> &Request {
        &self.items[id]
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ticket::Class;

    #[test]
    fn a_deferred_grant_has_no_deadline_until_it_gets_an_entry() {
        let (mut requests, deadline) = (Requests::new(), Time::ZERO.plus(COLLECTION_GRACE));
        let (tenant, entry) = (Arena::default().insert(()), Arena::default().insert(()));
        let lane = LaneId::new(0, Class::Default);
        let new = NewRequest {
            tenant,
            lane,
            cost: 5,
            arrival: Time::ZERO,
            deadline,
            route: 0,
            has_short_wait: false,
            slots: 1,
        };
        let request = requests.insert_deferred(new, false);
        assert_eq!((requests.due(deadline), requests.oldest_deferred()), (None, Some(request.id)));

        requests.undefer(request.id);
        requests.attach(request.id, entry);
        assert_eq!((requests.due(deadline), requests.oldest_deferred()), (Some(request.id), None));
        requests.collect(request.id).unwrap();
        assert_eq!(requests.due(deadline), None);
        requests.remove(request.id);
        assert_eq!(requests.resolve(request), None);
    }
}

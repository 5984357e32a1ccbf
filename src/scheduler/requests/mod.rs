//! Every request, from its arrival until its future or permit lets go of it.

mod deadlines;

use std::collections::HashMap;
use std::ops::Index;
use std::time::Duration;

use self::deadlines::{Deadline, Deadlines, HasDeadline};
use super::clock::{Time, Wait};
use super::ids::{EntryId, LaneId, Pick, RequestId, RequestKey, TenantId};
use super::routes::RouteId;
use super::store::{Arena, Cursor, Id, RETAINED, SideTable};
use crate::name::Name;
use crate::rejection::Verdict;
use crate::ticket::{self, MAX_COST, Ticket};
use crate::weight::Weight;

/// A grant is not reclaimed for at least this long. One that is made just before the deadline, or
/// for a ticket that will not wait at all, can then still be collected.
pub(super) const COLLECTION_GRACE: Duration = Duration::from_millis(10);
/// Refers to a request without owning it, and to nothing once that request has ended.
#[derive(Clone, Copy, Debug, PartialEq)]
#[repr(C, packed(4))] // So that a permit takes 32 bytes, not 40.
pub(crate) struct RequestRef {
    /// Its index in the scheduler, or on the shard that started it.
    pub(crate) id: RequestId,
    /// It is unique within the partition. On a shard it has `LENT` and the shard's number in its top byte.
    pub(super) serial: u64,
}

const LENT: u64 = 1 << 63;
const SHARD_SHIFT: u32 = 56;

impl RequestRef {
    fn of(id: RequestId, arrival: Time) -> Self {
        Self { id, serial: arrival.nanos_since(Time::ZERO) & !LENT }
    }

    pub(super) fn lent_serial(shard: usize, count: u64) -> u64 {
        LENT | (shard as u64) << SHARD_SHIFT | count
    }

    /// The shard that started it, if one did. It may have become the scheduler's since.
    pub(crate) fn shard(self) -> Option<usize> {
        (self.serial >= LENT).then_some(((self.serial & !LENT) >> SHARD_SHIFT) as usize)
    }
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

/// What a request is given.
#[derive(Clone, Copy)]
pub(super) struct Grant {
    pub(super) slots: u16,
    pub(super) pick: Pick,
    /// Whether it counts among the light tenants' requests under its limit.
    pub(super) is_light: bool,
}

pub(super) struct Request {
    pub(super) stage: Stage,
    /// The tenant may be forgotten once the request is rejected or revoked.
    pub(super) tenant: TenantId,
    pub(super) lane: LaneId,
    pub(super) cost: u64,
    /// It is unique among the partition's requests.
    pub(super) arrival: Time,
    /// When it got its slot, if it has.
    pub(super) granted: Time,
    /// It is valid while the request holds a place or a slot.
    pub(super) entry: EntryId,
    pub(super) pick: Pick,
    pub(super) is_light: bool,
    pub(super) preemptible: bool,
    /// It is `None` unless the policy tells routes apart.
    pub(super) route: Option<RouteId>,
    /// A hash of its tenant, subtenant and route.
    pub(super) client: u32,
    /// Whether its wait ends early, to leave time for an answer.
    pub(super) has_short_wait: bool,
    /// The slots that it asks for, and then those that it holds.
    pub(super) slots: u16,
    /// Whether it stands for a ready tenant, and has not been given out as a turn yet.
    pub(super) is_standing: bool,
    deadline: Deadline,
}

impl HasDeadline for Request {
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
    pub(super) route: Option<RouteId>,
    pub(super) client: u32,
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
    pub(super) fn metered(&self) -> Option<u64> {
        match self.stage {
            Stage::Running(running) => Some(running.metered),
            _ => None,
        }
    }

    /// When a waiting request times out.
    pub(super) fn expiry(&self) -> Time {
        self.deadline.at
    }

    pub(super) fn has_slot(&self) -> bool {
        matches!(self.stage, Stage::Granted { .. } | Stage::Running(_))
    }

    /// Whether it holds a place or a slot.
    pub(super) fn is_live(&self) -> bool {
        !matches!(self.stage, Stage::Rejected(_) | Stage::Revoked(_))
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

/// The parts of a ticket that follow the work, and that the scheduler does not otherwise keep as they are.
#[derive(Clone, Default)]
struct Details {
    subtenant: Option<Name>,
    tier: Option<Name>,
    group: Option<Name>,
    weight: Option<Weight>,
    deadline: Option<ticket::Deadline>,
}

/// Invariant: a guarded request has no deadline and is not preemptible.
pub(super) struct Requests {
    items: Arena<Request, RequestKey>,
    deadlines: Deadlines,
    dismissals: Arena<Dismissal>,
    /// The requests that came from shards, by the serial that their owners know, and the reverse.
    aliases: HashMap<u64, RequestId, foldhash::fast::RandomState>,
    serials: SideTable<u64>,
    details: SideTable<Details>,
}

impl Requests {
    pub(super) fn new() -> Self {
        let (items, dismissals, aliases, serials, details) = Default::default();
        Self { items, deadlines: Deadlines::new(), dismissals, aliases, serials, details }
    }

    #[cfg(test)]
    pub(super) fn is_empty(&self) -> bool {
        self.items.len() + self.dismissals.len() + self.aliases.len() == 0
    }

    /// Adds a waiting request. The caller must `attach` its entry.
    pub(super) fn insert(&mut self, new: NewRequest) -> RequestRef {
        let NewRequest { tenant, lane, cost, arrival, deadline, route, client, slots } = new;
        let id = self.items.insert(Request {
            stage: Stage::Waiting,
            tenant,
            lane,
            cost,
            arrival,
            granted: arrival,
            entry: EntryId::UNSET,
            pick: Pick::Ordinary,
            is_light: false,
            preemptible: false,
            route,
            client,
            has_short_wait: false,
            slots,
            is_standing: false,
            deadline: Deadline::new(deadline),
        });
        RequestRef::of(id, arrival)
    }

    pub(super) fn keep_details(&mut self, id: RequestId, ticket: &Ticket) {
        let Ticket { subtenant, tier, group, weight, deadline, .. } = ticket;
        if subtenant.is_some()
            || tier.is_some()
            || group.is_some()
            || weight.is_some()
            || deadline.is_some()
        {
            let [subtenant, tier, group] = [subtenant, tier, group].map(Clone::clone);
            self.details.insert(
                id,
                Details { subtenant, tier, group, weight: *weight, deadline: *deadline },
            );
        }
    }

    /// A ticket with those details, and no tenant.
    pub(super) fn details(&self, id: RequestId) -> Ticket {
        let Details { subtenant, tier, group, weight, deadline } =
            self.details.get(id).cloned().unwrap_or_default();
        Ticket { subtenant, tier, group, weight, deadline, ..Ticket::new("") }
    }

    pub(super) fn set_waiting(&mut self, id: RequestId, has_short_wait: bool, is_standing: bool) {
        (self.items[id].has_short_wait, self.items[id].is_standing) = (has_short_wait, is_standing);
    }

    pub(super) fn reference(&self, id: RequestId) -> RequestRef {
        RequestRef::of(id, self[id].arrival)
    }

    /// Gives a request its entry in the queue, and starts to watch its deadline.
    pub(super) fn attach(&mut self, id: RequestId, entry: EntryId) {
        let request = &mut self.items[id];
        request.entry = entry;
        let (class, at) = (request.lane.class(), request.deadline.at);
        self.deadlines.insert(&mut self.items, id, class, at);
    }

    pub(super) fn clear_deadline(&mut self, id: RequestId) {
        self.deadlines.remove(&mut self.items, id);
    }

    pub(super) fn set_deadline(&mut self, id: RequestId, at: Time) {
        self.clear_deadline(id);
        let class = self.items[id].lane.class();
        self.deadlines.insert(&mut self.items, id, class, at);
    }

    /// No deadline is earlier than this.
    pub(super) fn next_deadline(&self) -> Time {
        self.deadlines.soonest()
    }

    /// A request whose deadline has come. The caller dismisses it or clears its deadline.
    pub(super) fn due(&mut self, now: Time) -> Option<RequestId> {
        self.deadlines.due(&mut self.items, now)
    }

    /// Gives a waiting request its slot.
    pub(super) fn grant(&mut self, id: RequestId, grant: Grant, preemptible: bool, now: Time) {
        let request = &mut self.items[id];
        let waited = Wait::between(request.arrival, now);
        request.granted = now;
        debug_assert!(matches!(request.stage, Stage::Waiting));
        (request.stage, request.preemptible) = (Stage::Granted { waited }, preemptible);
        Grant { slots: request.slots, pick: request.pick, is_light: request.is_light } = grant;
    }

    pub(super) fn allow_for_collection(&mut self, id: RequestId, now: Time) {
        if self.items[id].deadline.at < now.plus(COLLECTION_GRACE) {
            self.set_deadline(id, now.plus(COLLECTION_GRACE));
        }
    }

    /// Makes a granted request a running one, and returns how long it waited.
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

    pub(super) fn dismissal(&self, id: RequestId) -> Option<Dismissal> {
        let (Stage::Rejected(key) | Stage::Revoked(key)) = self[id].stage else { return None };
        Some(self.dismissals[key].clone())
    }

    /// Forgets a request that holds nothing.
    pub(super) fn remove(&mut self, id: RequestId) {
        self.details.take(id);
        if let Stage::Rejected(dismissal) | Stage::Revoked(dismissal) = self[id].stage {
            self.dismissals.remove(dismissal);
        }
        if let Some(serial) = (!self.aliases.is_empty()).then(|| self.serials.take(id)).flatten() {
            self.aliases.remove(&serial);
            if self.aliases.is_empty() {
                self.aliases.shrink_to(RETAINED);
            }
        }
        self.items.remove(id);
    }

    /// Lets a shard's reference go on referring to its request, which is now here.
    pub(super) fn alias(&mut self, request: RequestRef, id: RequestId) {
        self.aliases.insert(request.serial, id);
        self.serials.insert(id, request.serial);
    }

    /// The request's id, if it has not ended.
    pub(super) fn resolve(&self, request: RequestRef) -> Option<RequestId> {
        if request.shard().is_some() {
            return self.aliases.get(&{ request.serial }).copied();
        }
        let found = self.items.get(request.id)?;
        (RequestRef::of(request.id, found.arrival) == request).then_some(request.id)
    }

    pub(super) fn scan(&self, cursor: &mut Cursor, count: usize) -> Option<Vec<RequestId>> {
        self.items.scan(cursor, count)
    }
}

impl Index<RequestId> for Requests {
    type Output = Request;

    fn index(&self, id: RequestId) -> &Request {
        &self.items[id]
    }
}

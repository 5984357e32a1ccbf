//! Requests that run at once, at a time when it makes no difference whose they are.
//!
//! While slots are spare and every tenant is treated alike, a request is only counted. It is booked
//! to its tenant, and given its deadline, at the next reading of the clock, which comes before anything
//! can wait and before every snapshot. Most have ended by then, and so never touch the tenant table.
//! Those that have not are the sample that recent usage is estimated from.

use std::time::Duration;

use arrayvec::ArrayVec;

use super::Scheduler;
use super::event::{Claim, Event, Kind};
use super::request::{Request, RequestId, RequestRef, Running, Stage};
use super::store::Id;
use super::time::{SKIPPED_READINGS, Time};
use crate::name::Name;
use crate::policy::Charge;
use crate::ticket::Ticket;
use crate::weight::Weight;

/// What is left to do for one request.
struct Booking {
    id: RequestId,
    tenant: Name,
    weight: Option<Weight>,
    timeout: Option<Duration>,
}

/// There are at most as many as readings are skipped, so one word says which cells are in use.
#[derive(Default)]
pub(super) struct Unbooked {
    cells: Vec<Booking>,
    in_use: u64,
}

const _: () = assert!(SKIPPED_READINGS as u32 <= u64::BITS);

impl Unbooked {
    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.in_use == 0
    }

    #[cfg(test)]
    pub(super) fn len(&self) -> usize {
        self.in_use.count_ones() as usize
    }

    #[inline]
    fn next_cell(&self) -> u8 {
        self.in_use.trailing_ones() as u8
    }

    #[inline(always)]
    fn insert(&mut self, booking: Booking) {
        let cell = self.next_cell();
        self.in_use |= 1 << cell;
        match self.cells.get_mut(usize::from(cell)) {
            Some(cell) => *cell = booking,
            None => self.cells.push(booking),
        }
    }

    #[inline]
    pub(super) fn remove(&mut self, cell: u8) {
        self.in_use &= !(1 << cell);
    }

    /// The cells in use, which are free from now on.
    fn take(&mut self) -> ArrayVec<u8, 64> {
        let in_use = std::mem::take(&mut self.in_use);
        (0..self.cells.len() as u8).filter(|cell| in_use >> cell & 1 == 1).collect()
    }
}

impl Scheduler {
    /// Takes a request in without a reading of the clock, if it can be left unbooked. Cost never
    /// is, because a sample could miss the one request that matters.
    #[inline(always)]
    pub(crate) fn arrive_unbooked(&mut self, ticket: &Ticket) -> Option<(RequestRef, Event)> {
        if self.needs_time()
            || self.has_terms
            || self.closed
            || ticket.group.is_some()
            || self.rules.charge == Charge::Cost
        {
            return None;
        }
        self.clock.skip_reading();
        let lane = self.lanes.key(None, ticket.class);
        let arrival = self.clock.stamp_arrival();
        let id = self.requests.insert(Request {
            unbooked: Some(self.unbooked.next_cell()),
            ..Request::new(Id::UNSET, Id::UNSET, lane, ticket.cost, arrival)
        });
        self.unbooked.insert(Booking {
            id,
            tenant: ticket.tenant.clone(),
            weight: ticket.weight,
            timeout: ticket.timeout,
        });
        self.count_slot(ticket.class);
        let kind = Kind::Dispatched { from: Claim::Nothing, promoted: false };
        Some((
            RequestRef { id, arrival },
            Event { kind, tags: self.tags_of(None, lane), wake: None },
        ))
    }

    /// As `release`, if the request is still unbooked and nothing was reported about it.
    #[inline(always)]
    pub(crate) fn release_unbooked(&mut self, id: RequestId) -> Option<Event> {
        let Request { unbooked: Some(cell), lane, cost, ref stage, .. } = self.requests[id] else {
            return None;
        };
        let is_untouched =
            matches!(stage, Stage::Running(Running { metered: 0, concluded: false, holders: 1 }));
        if !is_untouched || self.needs_time() {
            return None;
        }
        self.clock.skip_reading();
        self.uncount_slot(lane.class());
        self.unbooked.remove(cell);
        self.requests.remove(id);
        let kind = Kind::Released { settled: Some(cost) };
        Some(Event { kind, tags: self.tags_of(None, lane), wake: None })
    }

    /// Call before the clock moves on to `now`, so that the time since the last reading counts as usage.
    #[inline(never)]
    pub(super) fn book(&mut self, now: Time) {
        // In order, so that a tenant's latest ticket is the last to set its weight.
        let mut cells = self.unbooked.take();
        cells.sort_unstable_by_key(|&cell| {
            self.requests[self.unbooked.cells[usize::from(cell)].id].arrival
        });
        for cell in cells {
            let Booking { id, ref tenant, weight, timeout } =
                self.unbooked.cells[usize::from(cell)];
            let class = self.requests[id].lane.class();
            let ticket =
                Ticket { tenant: tenant.clone(), weight, timeout, class, ..Ticket::new("") };
            let placement = self.place(&ticket);
            let (tenant, flow) = self.flow_for(&ticket, &placement);
            self.leave_idle(tenant);
            let request = &mut self.requests[id];
            (request.tenant, request.flow, request.unbooked) = (tenant, flow, None);
            self.open_account(id);
            if matches!(self.requests[id].stage, Stage::Granted { .. }) {
                self.await_collection(id, &ticket, now);
            }
        }
    }
}

//! Drives shards as the admission does, and tells the reference what they have done.

use super::reference::Reference;
use super::take;
use crate::scheduler::{Events, RequestId, RequestRef, Scheduler, Shard, Time};
use crate::ticket::Ticket;

pub(super) const SHARDS: usize = 2;
/// The reference knows a lent request by an id from here on, until the scheduler has taken it over.
const FIRST_ID: usize = 1 << 20;

pub(super) struct Shards {
    shards: [Shard; SHARDS],
    /// Each lent request's position in the reference.
    lent: Vec<(usize, RequestRef)>,
    pub(super) starts: usize,
}

impl Default for Shards {
    fn default() -> Self {
        Self { shards: std::array::from_fn(Shard::new), lent: Vec::new(), starts: 0 }
    }
}

impl Shards {
    pub(super) fn lent(&self) -> Vec<RequestId> {
        self.lent.iter().map(|&(position, _)| RequestId::new(FIRST_ID + position)).collect()
    }

    /// Returns whether the shard has started the request.
    pub(super) fn start(
        &mut self,
        shard: usize,
        ticket: &Ticket,
        reference: &mut Reference,
        now: Time,
    ) -> bool {
        let Some((request, _)) = self.shards[shard].start(ticket, || now) else { return false };
        self.shards[shard].collect(request).unwrap();
        let position = reference.requests.len();
        reference.start_on_shard(ticket, RequestId::new(FIRST_ID + position));
        self.lent.push((position, request));
        self.starts += 1;
        true
    }

    pub(super) fn borrow(
        &mut self,
        shard: usize,
        id: RequestId,
        ticket: &Ticket,
        scheduler: &mut Scheduler,
    ) {
        if scheduler.lender().may_lend(id, ticket) {
            scheduler.lender().lend(&mut self.shards[shard], id, ticket);
        }
    }

    fn remove(&mut self, position: usize) -> Option<(RequestRef, &mut Shard)> {
        let (_, request) = self.lent.remove(self.lent.iter().position(|it| it.0 == position)?);
        Some((request, &mut self.shards[request.shard()?]))
    }

    /// Returns whether the request was a shard's.
    pub(super) fn finish(&mut self, position: usize, reference: &mut Reference, now: Time) -> bool {
        let Some((request, shard)) = self.remove(position) else { return false };
        let (_, cost) = shard.finish(request, None, false, || now).unwrap();
        reference.finish_on_shard(position, cost);
        true
    }

    pub(super) fn take_over(
        &mut self,
        position: usize,
        scheduler: &mut Scheduler,
        reference: &mut Reference,
    ) {
        if let Some((request, shard)) = self.remove(position) {
            scheduler.lender().take_over(shard, request);
            reference.requests[position].id = scheduler.resolve(request).unwrap();
        }
    }

    pub(super) fn recall(
        &mut self,
        scheduler: &mut Scheduler,
        reference: &mut Reference,
        now: Time,
    ) {
        let mut events = Events::default();
        while let Some(shard) = scheduler.lender().borrowers().next() {
            scheduler.lender().recall(&mut self.shards[shard], now, &mut events);
        }
        for (position, request) in self.lent.drain(..) {
            reference.requests[position].id = scheduler.resolve(request).unwrap();
        }
        reference.follow(&take(&mut events));
    }
}

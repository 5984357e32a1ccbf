//! Who runs next: the class, then the profile, then the fair queue's choice.

use std::time::Duration;

use super::Scheduler;
use super::event::{Claim, Event, Events, Kind};
use super::lanes::LaneKey;
use super::queue::Exit;
use super::request::{RequestId, Stage};
use crate::ticket::Class;

/// A grant is safe from being reclaimed for at least this long, so that one made just before the
/// deadline, or for a ticket that will not wait at all, can still be collected.
pub(super) const COLLECTION_GRACE: Duration = Duration::from_millis(10);

/// What bounds the promotion of starved classes.
pub(super) struct Promotions {
    pub(super) in_flight: usize,
    dispatches_since_last: u32,
    last_class: Class,
}

impl Promotions {
    pub(super) fn new() -> Self {
        Self { in_flight: 0, dispatches_since_last: u32::MAX, last_class: Class::Bulk }
    }

    fn have_room(&self, share: f64, ceiling: usize) -> bool {
        // Without the margin, rounding could turn one in ten into one in eleven.
        let share = share * (1.0 + 1e-9);
        (f64::from(self.dispatches_since_last) + 1.0) * share >= 1.0
            && self.in_flight < ((ceiling as f64 * share) as usize).max(1)
    }
}

impl Scheduler {
    /// Fills free slots. Everything that can free one, or raise the ceiling, ends with this.
    #[inline]
    pub(super) fn dispatch(&mut self, out: &mut Events) {
        while self.queued > 0 && self.in_flight < self.ceiling && self.dispatch_one(out).is_some() {
        }
        if self.queued == 0 && self.in_flight < self.ceiling {
            // Everyone has had all that they asked for, so nobody owes anything.
            self.clock.start_era();
        }
    }

    #[inline(never)]
    fn dispatch_one(&mut self, out: &mut Events) -> Option<()> {
        let (lane, promoted) = self.next_lane()?;
        let flow = self.tree.pick(self.lanes[lane].root, &self.tariff(lane))?;
        let (tenant, id) = (self.tree[flow].tenant, self.tree[flow].queue.first?);

        self.requests[id].promoted = promoted;
        self.promotions.dispatches_since_last =
            self.promotions.dispatches_since_last.saturating_add(1);
        if promoted {
            self.promotions = Promotions {
                in_flight: self.promotions.in_flight + 1,
                dispatches_since_last: 0,
                last_class: lane.class(),
            };
        }
        self.occupy_slot(id);
        self.dequeue(id, Exit::Dispatched);
        self.grant(id);
        let kind = Kind::Dispatched { from: Claim::Place, promoted };
        out.push(Event { kind, tags: self.tags(tenant, lane), wake: Some(id) });
        Some(())
    }

    fn grant(&mut self, id: RequestId) {
        self.requests[id].stage = Stage::Granted { at: self.clock.now };
        let earliest_reclaim = self.clock.now.plus(COLLECTION_GRACE);
        if self.requests[id].deadline < earliest_reclaim {
            self.deadlines.remove(&mut self.requests, id);
            self.deadlines.insert(&mut self.requests, id, earliest_reclaim);
        }
    }

    /// The lane to serve, and whether that is a promotion.
    fn next_lane(&self) -> Option<(LaneKey, bool)> {
        let highest = Class::ALL.into_iter().rfind(|&class| self.classes[class].queued > 0)?;
        if self.classes[highest].queued < self.queued {
            if let Some(lane) = self.starved_lane(highest) {
                return Some((lane, true));
            }
        }
        self.lanes.oldest(highest).map(|(_, lane)| (lane, false))
    }

    fn starved_lane(&self, highest: Class) -> Option<LaneKey> {
        if !self.promotions.have_room(self.limits.promotion_share, self.ceiling) {
            return None;
        }
        // Downwards from the class that was promoted last, and round again, so that they take turns.
        let turns = Class::ALL
            .into_iter()
            .rev()
            .cycle()
            .skip_while(|&class| class != self.promotions.last_class);
        turns.skip(1).take(Class::ALL.len()).filter(|&class| class < highest).find_map(|class| {
            let (arrival, lane) = self.lanes.oldest(class)?;
            (self.clock.now.since(arrival) >= self.limits.starvation_threshold[class])
                .then_some(lane)
        })
    }
}

//! Who runs next: the class, then the profile, then the fair queue's choice.

use std::time::Duration;

use super::Scheduler;
use super::event::{Claim, Event, Events, Kind};
use super::fair::Set;
use super::flows::FlowId;
use super::queue::Exit;
use super::request::{Request, RequestId, Stage};
use super::time::Time;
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

    fn count(&mut self, class: Class, promoted: bool) {
        self.dispatches_since_last = self.dispatches_since_last.saturating_add(1);
        if promoted {
            *self =
                Self { in_flight: self.in_flight + 1, dispatches_since_last: 0, last_class: class };
        }
    }
}

/// The flow that a class would serve, and how long the class has waited.
#[derive(Clone, Copy)]
pub(super) struct Offer {
    flow: FlowId,
    waiting_since: Time,
}

impl Scheduler {
    /// Fills free slots. Everything that can let a waiting request run ends with this.
    #[inline]
    pub(super) fn dispatch(&mut self, out: &mut Events) {
        while self.ready_flows > 0
            && (self.in_flight < self.ceiling || self.has_options)
            && self.dispatch_one(out).is_some()
        {}
        if self.ready_flows == 0 && self.in_flight < self.ceiling {
            // Everyone has had all that they may, so nobody owes anything.
            self.clock.start_era();
        }
    }

    #[inline(never)]
    fn dispatch_one(&mut self, out: &mut Events) -> Option<()> {
        let (offer, promoted) = match self.choose() {
            Some(choice) => choice,
            None => {
                let class = self.preempt(out)?;
                (self.offer(class, self.in_flight)?, false)
            }
        };
        let id = self.tree[offer.flow].queue.first?;
        let Request { tenant, lane, .. } = self.requests[id];
        self.requests[id].promoted = promoted;
        self.promotions.count(lane.class(), promoted);
        self.occupy_slot(id);
        self.dequeue(id, Exit::Dispatched);
        self.reconsider(tenant);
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

    /// The offer to take, and whether that is a promotion.
    fn choose(&mut self) -> Option<(Offer, bool)> {
        let mut classes = Class::ALL.into_iter().rev();
        let (highest, offer) =
            classes.find_map(|class| Some((class, self.offer(class, self.in_flight)?)))?;
        if self.classes[highest].queued < self.queued {
            if let Some(starved) = self.starved_offer(highest) {
                return Some((starved, true));
            }
        }
        Some((offer, false))
    }

    #[inline(never)]
    fn starved_offer(&mut self, highest: Class) -> Option<Offer> {
        if !self.promotions.have_room(self.limits.promotion_share, self.ceiling) {
            return None;
        }
        // Downwards from the class that was promoted last, and round again, so that they take turns.
        let last = self.promotions.last_class;
        let turns = Class::ALL.into_iter().rev().cycle().skip_while(|&class| class != last);
        turns.skip(1).take(Class::ALL.len()).filter(|&class| class < highest).find_map(|class| {
            let offer = self.offer(class, self.in_flight)?;
            (self.clock.now.since(offer.waiting_since) >= self.limits.starvation_threshold[class])
                .then_some(offer)
        })
    }

    /// What the class would run if `in_flight` slots were held.
    #[inline(always)]
    pub(super) fn offer(&mut self, class: Class, in_flight: usize) -> Option<Offer> {
        if self.classes[class].queued == 0 { None } else { self.offer_of_waiting(class, in_flight) }
    }

    #[inline]
    fn offer_of_waiting(&mut self, class: Class, in_flight: usize) -> Option<Offer> {
        if self.limits.observe || self.access(class, in_flight)? == Set::All {
            let (waiting_since, lane) = self.lanes.oldest(class)?;
            let flow = self.tree.pick(self.lanes[lane].root, Set::All, &self.tariff(lane))?;
            return Some(Offer { flow, waiting_since });
        }
        self.offer_to_empty_handed(class)
    }

    /// A lane's oldest arrival may be one that headroom keeps waiting, so this compares the candidates.
    #[inline(never)]
    fn offer_to_empty_handed(&mut self, class: Class) -> Option<Offer> {
        let offers = self.lanes.keys(class).filter_map(|lane| {
            let flow =
                self.tree.pick(self.lanes[lane].root, Set::EmptyHanded, &self.tariff(lane))?;
            Some(Offer { flow, waiting_since: self.requests[self.tree[flow].queue.first?].arrival })
        });
        offers.min_by_key(|offer| offer.waiting_since)
    }
}

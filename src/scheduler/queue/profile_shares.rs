//! Equal slot time for the profiles of a class, under the `share_profiles` setting: start-time fair
//! queueing as in [`wfq`](super::wfq), but with so few rivals that each is simply looked at.

use super::lanes::Lanes;
use crate::scheduler::ids::{LaneId, LimitSet};
use crate::ticket::{Class, PerClass};

/// Slot time, in contended microseconds.
#[derive(Clone, Copy, Default)]
struct Share {
    served: u128,
    /// The contended time up to which `served` is current.
    synced_at: u64,
}

/// Invariant: a lane's share is synced whenever the number of its running requests changes.
#[derive(Default)]
pub(super) struct ProfileShares {
    by_lane: Vec<Share>,
    /// A profile that was idle counts as having had this much, so it banks nothing.
    floor: PerClass<u128>,
}

impl ProfileShares {
    /// Call it before a request of the lane starts or ends.
    pub(super) fn sync(&mut self, lanes: &Lanes, lane: LaneId, now: u64) -> u128 {
        if self.by_lane.len() <= lane.index() {
            self.by_lane.resize(lane.index() + 1, Share { served: 0, synced_at: now });
        }
        let share = &mut self.by_lane[lane.index()];
        let accrued = u128::from(lanes[lane].holds.running()) * u128::from(now - share.synced_at);
        *share = Share {
            served: (share.served + accrued).max(self.floor[lane.class()]),
            synced_at: now,
        };
        share.served
    }

    /// A request of the lane starts.
    pub(super) fn start(&mut self, lanes: &Lanes, lane: LaneId, now: u64) {
        let (class, served) = (lane.class(), self.sync(lanes, lane, now));
        // It may have started out of turn, and those that wait must keep what they are owed.
        let all = || lanes.of_class(class, LimitSet::default());
        let ready = all().filter(|&other| lanes[other].is_ready());
        let least = ready.map(|other| self.sync(lanes, other, now)).min().unwrap_or(served);
        let allowance: u128 = all().map(|other| outstanding(lanes, other, 1)).sum();
        self.floor[class] = self.floor[class].max(least.saturating_sub(allowance));
    }

    /// The lane with the least slot time, among those with a request that is ready.
    pub(super) fn pick(
        &mut self,
        lanes: &Lanes,
        class: Class,
        closed: LimitSet,
        now: u64,
    ) -> Option<LaneId> {
        let ready = lanes.of_class(class, closed).filter(|&lane| lanes[lane].is_ready());
        ready.min_by_key(|&lane| self.sync(lanes, lane, now) + outstanding(lanes, lane, 0))
    }
}

/// What is running counts in advance, or one lane would take every free slot at once.
fn outstanding(lanes: &Lanes, lane: LaneId, more: u64) -> u128 {
    u128::from(lanes[lane].holds.running() + more) * u128::from(lanes[lane].typical_hold())
}

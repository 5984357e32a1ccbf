//! Lanes: the queue of one class in one profile under one learned limit, and the choice between them.

use std::collections::VecDeque;
use std::ops::{Index, IndexMut};

use super::typical::Typical;
use super::wfq::{ChargeContext, ContendedClock, LevelId, Share, Tree, VirtualClock};
use crate::adaptive::LIMITS;
use crate::name::Name;
use crate::policy::Rules;
use crate::scheduler::clock::Time;
use crate::scheduler::event::Labels;
use crate::scheduler::ids::{LaneId, LimitSet};
use crate::scheduler::store::RETAINED;
use crate::ticket::{Class, PerClass};
use crate::weight::Weight;

pub(super) struct Lane {
    root: LevelId,
    /// One time for each request that is ready, oldest first, tied to none of them. A dispatch retires
    /// the oldest whichever request ran, or one low-weight waiter would keep its profile first for
    /// ever. Any other exit retires the newest.
    arrivals: VecDeque<Time>,
    pub(super) typical: Typical,
    /// Its slot time, while lanes share by that.
    share: Share,
    was_ready: bool,
}

impl Lane {
    pub(super) fn root(&self) -> LevelId {
        self.root
    }

    pub(super) fn add_arrival(&mut self, arrival: Time) {
        debug_assert!(self.arrivals.back().is_none_or(|&last| last <= arrival));
        self.was_ready &= self.is_ready();
        self.arrivals.push_back(arrival);
    }

    pub(super) fn retire_oldest(&mut self) {
        self.arrivals.pop_front();
        self.release_memory();
    }

    pub(super) fn retire_newest(&mut self, count: u32) {
        self.arrivals.truncate(self.arrivals.len() - count as usize);
        self.release_memory();
    }

    fn release_memory(&mut self) {
        if self.arrivals.capacity() > 8 * self.arrivals.len().max(RETAINED) {
            self.arrivals.shrink_to(self.arrivals.capacity() / 4);
        }
    }

    /// Whether it has a request that no cap holds back.
    pub(super) fn is_ready(&self) -> bool {
        !self.arrivals.is_empty()
    }

    /// Brings its share up to date, and returns what its slot time is charged by.
    fn sync(&mut self, clock: &ContendedClock) -> ChargeContext {
        let context = clock.context(self.typical.hold()).in_slot_time();
        self.share.sync(&context);
        self.share.load = self.typical.running();
        context
    }

    pub(super) fn typical_hold(&self) -> u64 {
        self.typical.hold()
    }
}

struct Profile {
    name: Name,
    /// Its position in the policy. It is `None` for the default profile, and for a removed one.
    position: Option<u32>,
    label: u16,
}

/// Invariant: there is a lane for each class and limit of each profile, and the default profile comes first.
#[derive(Default)]
pub(super) struct Lanes {
    profiles: Vec<Profile>,
    by_position: Vec<u32>,
    lanes: Vec<Lane>,
    /// How many requests wait under no limit and under each, and where there are any.
    waiting: [u32; LIMITS + 1],
    in_use: LimitSet,
    /// Whether the lanes of a class get equal slot time. Otherwise the oldest request goes first.
    pub(super) share_slot_time: bool,
    virtual_clocks: PerClass<VirtualClock>,
}

impl Lanes {
    pub(super) fn new<T>(rules: &Rules, tree: &mut Tree<T>) -> Self {
        let mut lanes = Self::default();
        lanes.add(Name::OTHER, tree);
        lanes.declare(rules, tree);
        lanes
    }

    /// Follows a new policy. A removed profile drains, and is reused once it remembers nobody.
    pub(super) fn declare<T>(&mut self, rules: &Rules, tree: &mut Tree<T>) {
        for profile in &mut self.profiles {
            profile.position = rules.profiles.position(&profile.name);
        }
        self.by_position.clear();
        for (position, name) in (0..).zip(rules.profiles.names()) {
            let is_unused = |index: usize| {
                let mut lanes =
                    self.lanes.chunks(LaneId::IN_A_PROFILE as usize).skip(index).take(1).flatten();
                self.profiles[index].position.is_none()
                    && lanes.all(|lane| tree.is_empty(lane.root))
            };
            let index = (self.profiles.iter().position(|profile| profile.name == *name))
                .or_else(|| (1..self.profiles.len()).find(|&index| is_unused(index)))
                .unwrap_or_else(|| self.add(name.clone(), tree));
            let profile = &mut self.profiles[index];
            (profile.name, profile.position) = (name.clone(), Some(position));
            self.by_position.push(index as u32);
        }
        for profile in &mut self.profiles {
            profile.label = Labels::position(profile.position);
        }
    }

    fn add<T>(&mut self, name: Name, tree: &mut Tree<T>) -> usize {
        self.lanes.extend((0..LaneId::IN_A_PROFILE).map(|_| Lane {
            root: tree.add_root(),
            arrivals: VecDeque::new(),
            typical: Typical::UNKNOWN,
            share: Share::new(Weight::ONE),
            was_ready: false,
        }));
        self.profiles.push(Profile { name, position: None, label: 0 });
        self.profiles.len() - 1
    }

    /// The lane of the profile at `position` in the policy, or of the default profile.
    pub(super) fn find(&self, position: Option<u32>, class: Class) -> LaneId {
        LaneId::new(position.map_or(0, |position| self.by_position[position as usize]), class)
    }

    pub(super) fn position(&self, lane: LaneId) -> Option<u32> {
        self.profiles[lane.profile()].position
    }

    pub(super) fn label(&self, lane: LaneId) -> u16 {
        self.profiles[lane.profile()].label
    }

    pub(super) fn has_profiles(&self) -> bool {
        self.profiles.len() > 1
    }

    /// Counts a request that begins to wait in the lane, or ends its wait.
    pub(super) fn count(&mut self, lane: LaneId, change: i32) {
        let waiting = &mut self.waiting[lane.limit().map_or(0, |id| id + 1)];
        *waiting = waiting.wrapping_add_signed(change);
        if *waiting == 0 {
            self.in_use.remove(lane.limit())
        } else {
            self.in_use.insert(lane.limit())
        }
    }

    pub(super) fn waiting_under(&self, limit: usize) -> u32 {
        self.waiting[limit + 1]
    }

    /// The class's lanes in which a request may be waiting, but for those under the `closed` limits.
    pub(super) fn of_class(
        &self,
        class: Class,
        closed: LimitSet,
    ) -> impl Iterator<Item = LaneId> + use<> {
        let (profiles, limits) =
            (0..self.profiles.len() as u32, self.in_use.without(closed).iter());
        let under = move |lane: LaneId| {
            limits.clone().map(move |limit| limit.map_or(lane, |id| lane.under(id)))
        };
        profiles.flat_map(move |profile| under(LaneId::new(profile, class)))
    }

    /// A request of the lane takes its slots.
    pub(super) fn start(&mut self, id: LaneId, slots: u16, clock: &ContendedClock) {
        let lane = &mut self.lanes[id.index()];
        lane.typical.start(slots);
        if self.share_slot_time {
            lane.sync(clock);
        }
    }

    /// A request of the lane ends after these contended microseconds.
    pub(super) fn finish(&mut self, id: LaneId, slots: u16, held: u64, clock: &ContendedClock) {
        let lane = &mut self.lanes[id.index()];
        lane.typical.finish(slots, held);
        if self.share_slot_time {
            let (context, work) = (lane.sync(clock), u128::from(held) * u128::from(slots));
            self.virtual_clocks[id.class()].finish(&mut lane.share, work, false, &context);
        }
    }

    /// The ready lane with the least slot time. There are so few that each is simply looked at.
    pub(super) fn least_served(
        &mut self,
        class: Class,
        closed: LimitSet,
        clock: &ContendedClock,
    ) -> Option<LaneId> {
        let (candidates, virtual_clock) =
            (self.of_class(class, closed), &mut self.virtual_clocks[class]);
        let keys = candidates.filter_map(|id| {
            let lane = &mut self.lanes[id.index()];
            let context = lane.is_ready().then(|| lane.sync(clock))?;
            if !std::mem::replace(&mut lane.was_ready, true) {
                // A lane that was idle banks nothing.
                virtual_clock.join(&mut lane.share, Some(0), &context);
            }
            Some((lane.share.key(&context), id))
        });
        let (_, id) = keys.min_by_key(|&(key, _)| key)?;
        virtual_clock.serve(&mut self.lanes[id.index()].share, &clock.context(0));
        Some(id)
    }

    /// The lane of this class with the oldest arrival, and that arrival.
    pub(super) fn oldest(&self, class: Class, closed: LimitSet) -> Option<(Time, LaneId)> {
        let oldest_in = |lane: LaneId| Some((*self[lane].arrivals.front()?, lane));
        if !self.has_profiles() && self.in_use.iter().eq([None]) {
            return oldest_in(self.find(None, class));
        }
        self.of_class(class, closed).filter_map(oldest_in).min_by_key(|&(arrival, _)| arrival)
    }
}

impl Index<LaneId> for Lanes {
    type Output = Lane;

    fn index(&self, lane: LaneId) -> &Lane {
        &self.lanes[lane.index()]
    }
}

impl IndexMut<LaneId> for Lanes {
    fn index_mut(&mut self, lane: LaneId) -> &mut Lane {
        &mut self.lanes[lane.index()]
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Policy, ProfilePolicy};

    #[test]
    fn a_profile_keeps_its_lanes_when_the_policy_moves_it() {
        let rules = |names: &[&str]| {
            let declare =
                |policy: crate::PolicyBuilder, name| policy.profile(name, ProfilePolicy::new());
            names.iter().fold(Policy::builder().capacity(1), declare).build().unwrap().rules
        };
        let mut tree = Tree::<()>::new();
        let mut lanes = Lanes::new(&rules(&["a", "b"]), &mut tree);
        let lane = lanes.find(Some(1), Class::Bulk);
        lanes[lane].add_arrival(Time::ZERO);
        lanes.count(lane, 1);
        lanes.declare(&rules(&["b", "c"]), &mut tree);
        assert_eq!(
            lanes.oldest(Class::Bulk, LimitSet::default()),
            Some((Time::ZERO, lanes.find(Some(0), Class::Bulk)))
        );
        assert_eq!((lanes.label(lane), lanes.profiles.len()), (0, 3));
    }
}

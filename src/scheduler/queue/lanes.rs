//! Lanes: the queue of one class in one profile, and the choice between profiles.

use std::collections::VecDeque;
use std::ops::{Index, IndexMut};

use super::hold_time::HoldTime;
use super::wfq::{LevelId, Tree};
use crate::name::Name;
use crate::policy::Rules;
use crate::scheduler::clock::Time;
use crate::scheduler::event::Labels;
use crate::scheduler::ids::LaneId;
use crate::scheduler::store::RETAINED;
use crate::ticket::Class;

pub(super) struct Lane {
    root: LevelId,
    /// One time for each request that is ready, oldest first, tied to none of them. A dispatch retires
    /// the oldest whichever request ran, or one low-weight waiter would keep its profile first for
    /// ever. Any other exit retires the newest.
    arrivals: VecDeque<Time>,
    pub(super) holds: HoldTime,
}

impl Lane {
    #[inline]
    pub(super) fn root(&self) -> LevelId {
        self.root
    }

    #[inline]
    pub(super) fn add_arrival(&mut self, arrival: Time) {
        debug_assert!(self.arrivals.back().is_none_or(|&last| last <= arrival));
        self.arrivals.push_back(arrival);
    }

    #[inline]
    pub(super) fn retire_oldest(&mut self) {
        self.arrivals.pop_front();
        self.release_memory();
    }

    pub(super) fn retire_newest(&mut self, count: u32) {
        self.arrivals.truncate(self.arrivals.len() - count as usize);
        self.release_memory();
    }

    #[inline]
    fn release_memory(&mut self) {
        if self.arrivals.capacity() > 8 * self.arrivals.len().max(RETAINED) {
            self.arrivals.shrink_to(self.arrivals.capacity() / 4);
        }
    }

    /// Whether it has a request that no cap holds back.
    pub(super) fn is_ready(&self) -> bool {
        !self.arrivals.is_empty()
    }

    #[inline]
    pub(super) fn typical_hold(&self) -> u64 {
        self.holds.typical()
    }
}

struct Profile {
    name: Name,
    /// Its position in the policy. It is `None` for the default profile, and for a removed one.
    position: Option<u32>,
    label: u16,
}

/// Invariant: there is a lane for each class of each profile, and the default profile comes first.
pub(super) struct Lanes {
    profiles: Vec<Profile>,
    by_position: Vec<u32>,
    lanes: Vec<Lane>,
}

impl Lanes {
    pub(super) fn new<T>(rules: &Rules, tree: &mut Tree<T>) -> Self {
        let mut lanes = Self { profiles: Vec::new(), by_position: Vec::new(), lanes: Vec::new() };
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
                let is_empty = |class| tree.is_empty(self[LaneId::new(index as u32, class)].root);
                self.profiles[index].position.is_none() && Class::ALL.into_iter().all(is_empty)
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
        self.lanes.extend(Class::ALL.map(|_| Lane {
            root: tree.add_root(),
            arrivals: VecDeque::new(),
            holds: HoldTime::UNKNOWN,
        }));
        self.profiles.push(Profile { name, position: None, label: 0 });
        self.profiles.len() - 1
    }

    /// The lane of the profile at `position` in the policy, or of the default profile.
    #[inline]
    pub(super) fn find(&self, position: Option<u32>, class: Class) -> LaneId {
        LaneId::new(position.map_or(0, |position| self.by_position[position as usize]), class)
    }

    pub(super) fn position(&self, lane: LaneId) -> Option<u32> {
        self.profiles[lane.profile()].position
    }

    #[inline]
    pub(super) fn label(&self, lane: LaneId) -> u16 {
        self.profiles[lane.profile()].label
    }

    pub(super) fn has_profiles(&self) -> bool {
        self.profiles.len() > 1
    }

    pub(super) fn of_class(&self, class: Class) -> impl Iterator<Item = LaneId> + use<> {
        (0..self.profiles.len() as u32).map(move |profile| LaneId::new(profile, class))
    }

    /// The lane of this class with the oldest arrival, and that arrival.
    #[inline]
    pub(super) fn oldest(&self, class: Class) -> Option<(Time, LaneId)> {
        let oldest_in = |lane: LaneId| Some((*self[lane].arrivals.front()?, lane));
        if !self.has_profiles() {
            return oldest_in(self.find(None, class));
        }
        self.of_class(class).filter_map(oldest_in).min_by_key(|&(arrival, _)| arrival)
    }
}

impl Index<LaneId> for Lanes {
    type Output = Lane;

    #[inline]
    fn index(&self, lane: LaneId) -> &Lane {
        &self.lanes[lane.index()]
    }
}

impl IndexMut<LaneId> for Lanes {
    #[inline]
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
        lanes.declare(&rules(&["b", "c"]), &mut tree);
        assert_eq!(lanes.oldest(Class::Bulk), Some((Time::ZERO, lanes.find(Some(0), Class::Bulk))));
        assert_eq!((lanes.label(lane), lanes.profiles.len()), (0, 3));
    }
}

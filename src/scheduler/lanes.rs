//! Lanes: the queue of one class in one profile, and the choice between profiles.

use std::collections::VecDeque;

use super::fair::{Level, Tree};
use super::flows::Flow;
use super::store::Id;
use super::time::Time;
use crate::name::Name;
use crate::policy::Rules;
use crate::ticket::{Class, PerClass};

#[derive(Clone, Copy, PartialEq)]
pub(super) struct LaneKey {
    /// An index into `Lanes::profiles`, which stays the same when the policy changes.
    profile: u32,
    pub(super) class: Class,
}

pub(super) struct Lane {
    pub(super) root: Id<Level<Flow>>,
    /// One time for each waiting request, oldest first, tied to none of them. A dispatch retires
    /// the oldest whichever request ran, or one low-weight waiter would keep its profile first for
    /// ever. Any other exit retires the newest.
    pub(super) arrivals: VecDeque<Time>,
    pub(super) running: u32,
    /// In microseconds, weighted by time: the hold that a slot picked at random is in the midst of.
    pub(super) typical_hold: f64,
}

impl Lane {
    /// Learns from a request that is still counted in `running`.
    pub(super) fn observe_hold(&mut self, micros: u64) {
        let hold = micros as f64;
        // The average spans two turnovers of the lane's slots, and one hold speaks for one slot.
        let span = f64::from(self.running) * hold.max(2.0 * self.typical_hold);
        self.typical_hold += (hold - self.typical_hold) * hold / span;
    }
}

struct Profile {
    name: Name,
    /// Its position in the policy. `None` for the default profile, and for a removed one.
    declared: Option<u32>,
    lanes: PerClass<Lane>,
}

pub(super) struct Lanes {
    /// The default profile comes first.
    profiles: Vec<Profile>,
    by_position: Vec<u32>,
}

impl Lanes {
    pub(super) fn new(rules: &Rules, tree: &mut Tree<Flow>) -> Self {
        let mut lanes = Self { profiles: Vec::new(), by_position: Vec::new() };
        lanes.add(Name::OTHER, tree);
        lanes.declare(rules, tree);
        lanes
    }

    /// Follows a new policy. A removed profile drains, and is reused once it remembers nobody.
    pub(super) fn declare(&mut self, rules: &Rules, tree: &mut Tree<Flow>) {
        for profile in &mut self.profiles {
            profile.declared = rules.profiles.position(&profile.name);
        }
        self.by_position.clear();
        for (position, name) in (0..).zip(rules.profiles.names()) {
            let is_unused = |profile: &Profile| {
                profile.declared.is_none()
                    && profile.lanes.0.iter().all(|lane| tree.is_empty(lane.root))
            };
            let index = (self.profiles.iter().position(|profile| profile.name == *name))
                .or_else(|| {
                    (1..self.profiles.len()).find(|&index| is_unused(&self.profiles[index]))
                })
                .unwrap_or_else(|| self.add(name.clone(), tree));
            let profile = &mut self.profiles[index];
            (profile.name, profile.declared) = (name.clone(), Some(position));
            self.by_position.push(index as u32);
        }
    }

    fn add(&mut self, name: Name, tree: &mut Tree<Flow>) -> usize {
        let lanes = PerClass::from_fn(|_| Lane {
            root: tree.add_root(),
            arrivals: VecDeque::new(),
            running: 0,
            typical_hold: 1.0,
        });
        self.profiles.push(Profile { name, declared: None, lanes });
        self.profiles.len() - 1
    }

    /// The lane of the profile at `position` in the policy, or of the default profile.
    #[inline]
    pub(super) fn key(&self, position: Option<u32>, class: Class) -> LaneKey {
        LaneKey {
            profile: position.map_or(0, |position| self.by_position[position as usize]),
            class,
        }
    }

    #[inline]
    pub(super) fn position(&self, key: LaneKey) -> Option<u32> {
        self.profiles[key.profile as usize].declared
    }

    /// The lane of this class with the oldest arrival, and that arrival.
    pub(super) fn oldest(&self, class: Class) -> Option<(Time, LaneKey)> {
        let fronts = (0..).zip(&self.profiles).filter_map(|(index, profile)| {
            Some((*profile.lanes[class].arrivals.front()?, LaneKey { profile: index, class }))
        });
        fronts.min_by_key(|&(arrival, _)| arrival)
    }
}

impl std::ops::Index<LaneKey> for Lanes {
    type Output = Lane;

    #[inline]
    fn index(&self, key: LaneKey) -> &Lane {
        &self.profiles[key.profile as usize].lanes[key.class]
    }
}

impl std::ops::IndexMut<LaneKey> for Lanes {
    #[inline]
    fn index_mut(&mut self, key: LaneKey) -> &mut Lane {
        &mut self.profiles[key.profile as usize].lanes[key.class]
    }
}

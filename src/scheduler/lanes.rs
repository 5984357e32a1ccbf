//! Lanes: the queue of one class in one profile, and the choice between profiles.

use std::collections::VecDeque;

use super::fair::{Level, Tree};
use super::flows::Flow;
use super::store::Id;
use super::time::Time;
use crate::name::Name;
use crate::policy::Rules;
use crate::ticket::Class;

/// A profile's index, which stays the same when the policy changes, and a class.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct LaneKey(u32);

impl LaneKey {
    const CLASSES: u32 = Class::ALL.len() as u32;

    fn new(profile: u32, class: Class) -> Self {
        Self(profile * Self::CLASSES + class as u32)
    }

    #[inline]
    fn profile(self) -> usize {
        (self.0 / Self::CLASSES) as usize
    }

    #[inline]
    pub(super) fn class(self) -> Class {
        match self.0 % Self::CLASSES {
            0 => Class::Bulk,
            1 => Class::Default,
            2 => Class::Interactive,
            _ => Class::System,
        }
    }
}

pub(super) struct Lane {
    pub(super) root: Id<Level<Flow>>,
    /// One time for each waiting request, oldest first, tied to none of them. A dispatch retires
    /// the oldest whichever request ran, or one low-weight waiter would keep its profile first for
    /// ever. Any other exit retires the newest.
    pub(super) arrivals: VecDeque<Time>,
    pub(super) running: u32,
    /// In microseconds, weighted by time: the hold that a slot picked at random is in the midst of.
    typical_hold: f64,
    /// The same, rounded, since it is read far more often than it changes.
    whole_typical_hold: u64,
}

impl Lane {
    /// Learns from a request that is still counted in `running`.
    pub(super) fn observe_hold(&mut self, micros: u64) {
        let hold = micros as f64;
        // The average spans two turnovers of the lane's slots, and one hold speaks for one slot.
        let span = f64::from(self.running) * hold.max(2.0 * self.typical_hold);
        self.typical_hold += (hold - self.typical_hold) * hold / span;
        self.whole_typical_hold = self.typical_hold as u64;
    }

    #[inline]
    pub(super) fn typical_hold(&self) -> u64 {
        self.whole_typical_hold
    }
}

struct Profile {
    name: Name,
    /// Its position in the policy. `None` for the default profile, and for a removed one.
    declared: Option<u32>,
}

pub(super) struct Lanes {
    /// The default profile comes first.
    profiles: Vec<Profile>,
    by_position: Vec<u32>,
    /// By `LaneKey`.
    lanes: Vec<Lane>,
}

impl Lanes {
    pub(super) fn new(rules: &Rules, tree: &mut Tree<Flow>) -> Self {
        let mut lanes = Self { profiles: Vec::new(), by_position: Vec::new(), lanes: Vec::new() };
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
            let is_unused = |index: usize| {
                let is_empty = |class| tree.is_empty(self[LaneKey::new(index as u32, class)].root);
                self.profiles[index].declared.is_none() && Class::ALL.into_iter().all(is_empty)
            };
            let index = (self.profiles.iter().position(|profile| profile.name == *name))
                .or_else(|| (1..self.profiles.len()).find(|&index| is_unused(index)))
                .unwrap_or_else(|| self.add(name.clone(), tree));
            let profile = &mut self.profiles[index];
            (profile.name, profile.declared) = (name.clone(), Some(position));
            self.by_position.push(index as u32);
        }
    }

    fn add(&mut self, name: Name, tree: &mut Tree<Flow>) -> usize {
        let lanes = Class::ALL.map(|_| Lane {
            root: tree.add_root(),
            arrivals: VecDeque::new(),
            running: 0,
            typical_hold: 1.0,
            whole_typical_hold: 1,
        });
        self.lanes.extend(lanes);
        self.profiles.push(Profile { name, declared: None });
        self.profiles.len() - 1
    }

    /// The lane of the profile at `position` in the policy, or of the default profile.
    #[inline]
    pub(super) fn key(&self, position: Option<u32>, class: Class) -> LaneKey {
        LaneKey::new(position.map_or(0, |position| self.by_position[position as usize]), class)
    }

    #[inline]
    pub(super) fn position(&self, key: LaneKey) -> Option<u32> {
        self.profiles[key.profile()].declared
    }

    pub(super) fn keys(&self, class: Class) -> impl Iterator<Item = LaneKey> + use<> {
        (0..self.profiles.len() as u32).map(move |profile| LaneKey::new(profile, class))
    }

    /// The lane of this class with the oldest arrival, and that arrival.
    #[inline]
    pub(super) fn oldest(&self, class: Class) -> Option<(Time, LaneKey)> {
        let oldest_in = |key: LaneKey| Some((*self[key].arrivals.front()?, key));
        if self.profiles.len() == 1 {
            return oldest_in(self.key(None, class));
        }
        self.keys(class).filter_map(oldest_in).min_by_key(|&(arrival, _)| arrival)
    }
}

impl std::ops::Index<LaneKey> for Lanes {
    type Output = Lane;

    #[inline]
    fn index(&self, key: LaneKey) -> &Lane {
        &self.lanes[key.0 as usize]
    }
}

impl std::ops::IndexMut<LaneKey> for Lanes {
    #[inline]
    fn index_mut(&mut self, key: LaneKey) -> &mut Lane {
        &mut self.lanes[key.0 as usize]
    }
}

//! The ids by which components refer to each other's records, without importing them.

use super::store::Id;
use crate::adaptive::{LIMITS, LimitId};
use crate::ticket::Class;

pub(crate) enum RequestKey {}
pub(crate) enum TenantKey {}
pub(crate) enum EntryKey {}
pub(crate) enum CallKey {}

/// It is valid until its owner, a future or a permit, gives the request up.
pub(crate) type RequestId = Id<RequestKey>;
pub(crate) type TenantId = Id<TenantKey>;
/// A request's record in the queue.
pub(super) type EntryId = Id<EntryKey>;

/// One call of a dispatcher's `next`.
pub(crate) type CallId = Id<CallKey>;

/// How a request came by its slot.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Pick {
    Ordinary,
    /// Its class was starved by higher ones.
    Promoted,
    /// It took headroom, ahead of the request that the ordinary order had picked.
    OutOfTurn,
}

/// A set of learned limits. Its member `None` stands for the requests under no limit.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct LimitSet(u8);

impl LimitSet {
    fn bit(limit: Option<LimitId>) -> u8 {
        1 << limit.map_or(0, |id| id + 1)
    }

    pub(super) fn contains(self, limit: Option<LimitId>) -> bool {
        self.0 & Self::bit(limit) != 0
    }

    pub(super) fn insert(&mut self, limit: Option<LimitId>) {
        self.0 |= Self::bit(limit);
    }

    pub(super) fn remove(&mut self, limit: Option<LimitId>) {
        self.0 &= !Self::bit(limit);
    }

    pub(super) fn without(self, other: Self) -> Self {
        Self(self.0 & !other.0)
    }

    pub(super) fn iter(self) -> impl Iterator<Item = Option<LimitId>> + Clone {
        let rests = std::iter::successors(Some(self.0), |&rest| Some(rest & rest.wrapping_sub(1)));
        rests.take_while(|&rest| rest != 0).map(|it| (it.trailing_zeros() as usize).checked_sub(1))
    }
}

/// One class in one profile, under one learned limit or none. The profile's index stays the same when
/// the policy changes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct LaneId(u32);

impl LaneId {
    const CLASSES: u32 = Class::ALL.len() as u32;
    pub(super) const IN_A_PROFILE: u32 = Self::CLASSES * (LIMITS as u32 + 1);

    /// The lane under no limit.
    pub(super) fn new(profile: u32, class: Class) -> Self {
        Self(profile * Self::IN_A_PROFILE + class as u32)
    }

    /// Call it on a lane under no limit.
    pub(super) fn under(self, limit: LimitId) -> Self {
        Self(self.0 + (limit as u32 + 1) * Self::CLASSES)
    }

    pub(super) fn index(self) -> usize {
        self.0 as usize
    }

    pub(super) fn profile(self) -> usize {
        (self.0 / Self::IN_A_PROFILE) as usize
    }

    pub(super) fn limit(self) -> Option<LimitId> {
        ((self.0 % Self::IN_A_PROFILE / Self::CLASSES) as usize).checked_sub(1)
    }

    pub(super) fn class(self) -> Class {
        match self.0 % Self::CLASSES {
            0 => Class::Bulk,
            1 => Class::Default,
            2 => Class::Interactive,
            _ => Class::System,
        }
    }
}

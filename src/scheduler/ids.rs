//! The ids by which components refer to each other's records, without importing them.

use super::store::Id;
use crate::ticket::Class;

pub(crate) enum RequestKey {}
pub(crate) enum TenantKey {}
pub(crate) enum EntryKey {}

/// It is valid until its owner, a future or a permit, gives the request up.
pub(crate) type RequestId = Id<RequestKey>;
pub(super) type TenantId = Id<TenantKey>;
/// A request's record in the queue.
pub(super) type EntryId = Id<EntryKey>;

/// One class in one profile. The profile's index stays the same when the policy changes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct LaneId(u32);

impl LaneId {
    const CLASSES: u32 = Class::ALL.len() as u32;

    #[inline]
    pub(super) fn new(profile: u32, class: Class) -> Self {
        Self(profile * Self::CLASSES + class as u32)
    }

    #[inline]
    pub(super) fn index(self) -> usize {
        self.0 as usize
    }

    #[inline]
    pub(super) fn profile(self) -> usize {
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

//! Who has used what lately, for the snapshot and for advice on retries. No decision depends on it.

mod rejections;
mod usage;

pub(super) use rejections::Rejections;
pub(super) use usage::Usage;

//! Who has used what lately, for the snapshot and for advice on retries. No decision depends on it.

mod frequent;
mod observations;
mod usage;

pub(super) use self::frequent::FrequentTenants;
pub(super) use self::observations::Observations;
pub(crate) use self::observations::Setbacks;
pub(super) use usage::Usage;

//! Who has used what lately, for reports and for advice on retries. No decision here depends on it.

mod frequent;
mod observations;
mod usage;

pub(super) use self::frequent::FrequentTenants;
pub(super) use self::observations::Observations;
pub(crate) use self::observations::Setbacks;
pub(crate) use self::usage::Consumption;
pub(super) use self::usage::Usage;

//! Whose requests observe mode has let in against the policy.

use super::FrequentTenants;
use crate::name::{Name, NameMap};
use crate::scheduler::clock::Period;
use crate::scheduler::store::NameHash;

/// How often lately a tenant was rejected, and what observe mode has spared it.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Setbacks {
    pub(crate) rejections: u64,
    pub(crate) would_wait: u64,
    pub(crate) would_refuse: u64,
}

#[derive(Default)]
pub(crate) struct Observations {
    would_wait: FrequentTenants,
    would_refuse: FrequentTenants,
}

impl Observations {
    pub(crate) fn count(&mut self, is_refusal: bool, hash: NameHash, tenant: &Name, now: Period) {
        let tenants = if is_refusal { &mut self.would_refuse } else { &mut self.would_wait };
        tenants.count(hash, tenant, now);
    }

    /// These counts by tenant, beside those of real rejections.
    pub(crate) fn with(
        &mut self,
        rejections: &mut FrequentTenants,
        now: Period,
    ) -> NameMap<Setbacks> {
        let mut all = NameMap::<Setbacks>::default();
        let mut add = |tenants: &mut FrequentTenants, field: fn(&mut Setbacks) -> &mut u64| {
            for (name, count) in tenants.counts(now) {
                *field(all.entry(name.clone()).or_default()) = count;
            }
        };
        add(rejections, |setbacks| &mut setbacks.rejections);
        add(&mut self.would_wait, |setbacks| &mut setbacks.would_wait);
        add(&mut self.would_refuse, |setbacks| &mut setbacks.would_refuse);
        all
    }
}

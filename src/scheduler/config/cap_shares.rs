//! This scheduler's parts of tenants' caps, for when part of their traffic is served elsewhere.

use crate::name::{Name, NameMap};

#[derive(Clone, Default)]
pub(crate) struct CapShares {
    pub(crate) tenants: NameMap<u32>,
    /// A tenant that is not listed shares its cap equally with this many other schedulers.
    pub(crate) peers: u32,
}

impl CapShares {
    pub(super) fn share(&self, tenant: &Name, cap: u32) -> u32 {
        if cap == u32::MAX {
            return cap;
        }
        let equal = || cap.div_ceil(self.peers.saturating_add(1));
        self.tenants.get(tenant).map_or_else(equal, |&share| share.min(cap))
    }
}

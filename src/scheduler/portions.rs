//! The part of a tenant's or a group's weight that counts here, when the rest is at other replicas.

use crate::name::{Name, NameMap};
use crate::weight::Weight;

/// One that is not listed has all of its weight here.
#[derive(Clone, Default)]
pub(crate) struct Portions {
    pub(crate) tenants: NameMap<f64>,
    pub(crate) groups: NameMap<f64>,
}

pub(super) fn portion_of(weight: Weight, portions: &NameMap<f64>, name: &Name) -> Weight {
    portions.get(name).and_then(|portion| Weight::clamped(weight.get() * portion)).unwrap_or(weight)
}

#[cfg(feature = "fleet")]
impl super::Scheduler {
    /// Service from now on counts at the new weights. It takes time in proportion to the names listed.
    pub(crate) fn set_portions(&mut self, new: &Portions) {
        let old = std::mem::replace(&mut self.portions, new.clone());
        for name in old.tenants.keys().chain(new.tenants.keys()) {
            if let Some(tenant) = self.tenants.get(name) {
                let standing = self.standing(tenant);
                self.set_standing(tenant, standing);
            }
        }
        for name in old.groups.keys().chain(new.groups.keys()) {
            if let Some(group) = self.groups.get(name) {
                self.reweigh_group(group);
            }
        }
    }
}

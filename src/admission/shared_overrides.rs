//! How a task reads and sets an admission's overrides, without keeping it alive.

use std::sync::{Arc, Weak};

use super::registry::OverrideInForce;
use super::{Admission, Shared};
use crate::name::{Name, NameMap};
use crate::policy::Override;

pub(crate) struct OverrideHandle(Weak<Shared>);

impl OverrideHandle {
    pub(crate) fn new(admission: &Admission) -> Self {
        Self(Arc::downgrade(&admission.shared))
    }

    /// `None` once the admission is gone.
    pub(crate) fn list(&self) -> Option<NameMap<OverrideInForce>> {
        Some(self.0.upgrade()?.registry.overrides().into_iter().collect())
    }

    /// Returns what is in force afterwards.
    pub(crate) fn set(&self, tenant: &Name, order: Option<Override>) -> Option<OverrideInForce> {
        Admission { shared: self.0.upgrade()? }.change_override(tenant, order)
    }
}

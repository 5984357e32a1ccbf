//! The weight table of one profile.

use super::{Declared, PolicyError, valid_weight};
use crate::name::Name;
use crate::weight::Weight;

/// A table of weights that apply to one profile, usually a model, in place of the policy's own.
///
/// Each profile keeps its own debts, so heavy use of one costs a tenant nothing in another.
///
/// ```
/// use tower_fair_admission::{Policy, ProfilePolicy};
///
/// let policy = Policy::builder()
///     .capacity(64)
///     .profile("chat", ProfilePolicy::new())
///     .profile("embeddings", ProfilePolicy::new().tenant_weight("search", 10.0))
///     .build()?;
/// # Ok::<(), tower_fair_admission::PolicyError>(())
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct ProfilePolicy {
    pub(super) tenants: Declared<f64>,
    pub(super) groups: Declared<f64>,
}

/// A validated [`ProfilePolicy`].
#[derive(Debug, PartialEq)]
pub(crate) struct WeightTable {
    pub(crate) tenants: Declared<Weight>,
    pub(crate) groups: Declared<Weight>,
}

impl ProfilePolicy {
    /// A profile that changes no weight.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets a tenant's weight in this profile.
    pub fn tenant_weight(mut self, tenant: impl AsRef<str>, weight: f64) -> Self {
        self.tenants.insert(Name::new(tenant.as_ref()), weight);
        self
    }

    /// Sets a group's weight in this profile.
    pub fn group_weight(mut self, group: impl AsRef<str>, weight: f64) -> Self {
        self.groups.insert(Name::new(group.as_ref()), weight);
        self
    }

    pub(super) fn validate(&self, path: &str) -> Result<WeightTable, PolicyError> {
        let check = |path: &str, weight: &f64| valid_weight(path, *weight);
        Ok(WeightTable {
            tenants: self.tenants.validate(&format!("{path}.tenant_weight"), check)?,
            groups: self.groups.validate(&format!("{path}.group_weight"), check)?,
        })
    }
}

//! The terms of one tenant.

use super::{Declared, PolicyError, valid_weight};
use crate::name::Name;
use crate::weight::Weight;

/// The terms of a tenant that the policy names.
///
/// ```
/// use tower_fair_admission::{Policy, TenantPolicy};
///
/// let policy = Policy::builder()
///     .capacity(64)
///     .group("research", 2.0)
///     .tenant("vision", TenantPolicy::new().group("research").weight(3.0))
///     .build()?;
/// # Ok::<(), tower_fair_admission::PolicyError>(())
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct TenantPolicy {
    weight: Option<f64>,
    group: Option<Name>,
}

/// A validated [`TenantPolicy`].
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Terms {
    pub(crate) weight: Option<Weight>,
    pub(crate) group: Option<Name>,
}

impl TenantPolicy {
    /// The default terms.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets the tenant's share relative to its rivals', from `1e-6` to `1e6`. Default: 1.
    pub fn weight(mut self, weight: f64) -> Self {
        self.weight = Some(weight);
        self
    }

    /// Puts the tenant in a [declared group](super::PolicyBuilder::group), whatever its tickets say.
    pub fn group(mut self, name: impl AsRef<str>) -> Self {
        self.group = Some(Name::new(name.as_ref()));
        self
    }

    pub(super) fn validate(
        &self,
        path: &str,
        groups: &Declared<Weight>,
    ) -> Result<Terms, PolicyError> {
        if let Some(group) = self.group.as_ref().filter(|group| groups.get(group).is_none()) {
            return Err(PolicyError::new(
                format!("{path}.group"),
                format!("{group:?}"),
                "a declared group",
            ));
        }
        let weight = self.weight.map(|weight| valid_weight(format_args!("{path}.weight"), weight));
        Ok(Terms { weight: weight.transpose()?, group: self.group.clone() })
    }
}

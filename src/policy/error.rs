//! Why a policy was refused.

use std::fmt;

/// A policy that cannot be used. It names the field, its value and what is allowed.
///
/// ```
/// use tower_fair_admission::Policy;
///
/// let error = Policy::builder().capacity(8).other_weight(0.0).build().unwrap_err();
/// assert_eq!(error.field(), "other_weight");
/// assert_eq!(
///     error.to_string(),
///     "`other_weight` is 0, but must be a number from 0.000001 to 1000000",
/// );
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PolicyError {
    field: String,
    value: String,
    allowed: String,
}

impl PolicyError {
    pub(crate) fn new(
        field: impl fmt::Display,
        value: impl fmt::Display,
        allowed: impl fmt::Display,
    ) -> Self {
        Self { field: field.to_string(), value: value.to_string(), allowed: allowed.to_string() }
    }

    /// The path of the field at fault, such as `tenant."acme".weight`.
    pub fn field(&self) -> &str {
        &self.field
    }
}

impl fmt::Display for PolicyError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "`{}` is {}, but must be {}", self.field, self.value, self.allowed)
    }
}

impl std::error::Error for PolicyError {}

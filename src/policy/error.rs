//! Why a policy was refused.

use std::fmt;

/// A policy that cannot be used, or not in the way that was asked. It names the field, its value and
/// what is allowed.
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
    pub(super) field: String,
    pub(super) message: String,
    pub(super) line: Option<usize>,
}

impl PolicyError {
    pub(crate) fn new(
        field: impl fmt::Display,
        value: impl fmt::Display,
        allowed: impl fmt::Display,
    ) -> Self {
        Self {
            field: field.to_string(),
            message: format!("`{field}` is {value}, but must be {allowed}"),
            line: None,
        }
    }

    /// For a fault in how the parts are put together, which no field is to blame for.
    pub(crate) fn of_setup(message: &str) -> Self {
        Self { field: String::new(), message: message.to_owned(), line: None }
    }

    /// The path of the field at fault, such as `tenant."acme".weight`. It is empty if the fault
    /// is with no one field.
    pub fn field(&self) -> &str {
        &self.field
    }

    /// The line of the policy file that is at fault, counting from 1.
    pub fn line(&self) -> Option<usize> {
        self.line
    }
}

impl fmt::Display for PolicyError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.line {
            Some(line) => write!(f, "line {line}: {}", self.message),
            None => f.write_str(&self.message),
        }
    }
}

impl std::error::Error for PolicyError {}

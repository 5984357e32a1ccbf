//! Why the server could not be used.

use std::fmt;

/// A URL that cannot be used, or a server that cannot be reached or that refuses. Its text names
/// the cause, and never holds the password.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct FleetError {
    pub(super) message: String,
}

impl fmt::Display for FleetError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for FleetError {}

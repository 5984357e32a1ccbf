//! Why a scrape gave no report.

use std::fmt;

/// A page of metrics, or a metric's name, that cannot be used. Its text names the cause.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ScrapeError {
    pub(super) cause: &'static str,
    message: String,
}

impl ScrapeError {
    /// `cause` is a metric label.
    pub(super) fn new(cause: &'static str, message: impl fmt::Display) -> Self {
        Self { cause, message: message.to_string() }
    }
}

impl fmt::Display for ScrapeError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for ScrapeError {}

//! What the scraper reports about itself.

use std::fmt;

use metrics::Label;

use super::log::TARGET;
use super::names;

pub(crate) fn count_failure(cause: &'static str) {
    names::SCRAPE_FAILURES.counter(vec![Label::new("cause", cause)]).increment(1);
}

/// The URL's user and query are left out, since either may hold a secret.
pub(crate) fn log_change(url: &http::Uri, error: Option<impl fmt::Display>) {
    let (host, port, path) = (url.host(), url.port_u16(), url.path());
    match error.map(|error| error.to_string()) {
        Some(error) => {
            tracing::warn!(target: TARGET, ?host, port, ?path, ?error, "cannot scrape a replica")
        }
        None => tracing::info!(target: TARGET, ?host, port, ?path, "scraping a replica again"),
    }
}

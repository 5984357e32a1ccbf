//! The deadline of the Connect protocol, whose requests are otherwise ordinary HTTP.

use std::time::Duration;

use http::{HeaderMap, HeaderName};

use crate::ticket::Ticket;

static TIMEOUT: HeaderName = HeaderName::from_static("connect-timeout-ms");

/// Bounds the ticket's wait by the client's deadline, which is one to ten digits.
#[inline]
pub(super) fn bound_wait(headers: &HeaderMap, ticket: Option<&mut Ticket>) {
    let digits = headers.get(&TIMEOUT).and_then(|value| value.to_str().ok());
    let digits =
        digits.filter(|text| text.len() <= 10 && text.bytes().all(|byte| byte.is_ascii_digit()));
    if let Some((ticket, millis)) = ticket.zip(digits.and_then(|digits| digits.parse().ok())) {
        ticket.shorten_timeout(Duration::from_millis(millis));
    }
}

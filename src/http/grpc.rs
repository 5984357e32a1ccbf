//! What gRPC asks of the layer: its deadline on the way in, and a trailers-only status on the way out.

use std::time::Duration;

use bytes::Bytes;
use http::header::CONTENT_TYPE;
use http::{HeaderMap, HeaderValue, Response};
use tokio::time::Instant;

use crate::rejection::{Reason, Rejection};
use crate::ticket::Ticket;

/// The longer ones come first, since each starts with the next.
const CONTENT_TYPES: [&str; 3] =
    ["application/grpc-web-text", "application/grpc-web", "application/grpc"];

const INVALID_ARGUMENT: u16 = 3;
const DEADLINE_EXCEEDED: u16 = 4;
const PERMISSION_DENIED: u16 = 7;
const RESOURCE_EXHAUSTED: u16 = 8;
const UNAVAILABLE: u16 = 14;

pub(super) struct Grpc {
    content_type: HeaderValue,
    deadline: Option<Instant>,
}

impl Grpc {
    /// Recognises a gRPC request, and bounds its ticket's wait by the client's deadline.
    pub(super) fn detect(headers: &HeaderMap, ticket: Option<&mut Ticket>) -> Option<Self> {
        let header = headers.get(CONTENT_TYPE)?;
        let given = header.as_bytes();
        let is_given = |known: &&str| {
            given
                .get(..known.len())
                .is_some_and(|start| start.eq_ignore_ascii_case(known.as_bytes()))
        };
        let known = CONTENT_TYPES.into_iter().find(is_given)?;
        // A client that asked for `+json` takes any other subtype in the answer for an error.
        let has_subtype = given.get(known.len()) == Some(&b'+');
        let content_type =
            if has_subtype { header.clone() } else { HeaderValue::from_static(known) };
        let timeout = headers.get("grpc-timeout").and_then(|value| parse_timeout(value.as_bytes()));
        if let (Some(ticket), Some(timeout)) = (ticket, timeout) {
            ticket.shorten_timeout(timeout);
        }
        Some(Self {
            content_type,
            deadline: timeout.and_then(|timeout| Instant::now().checked_add(timeout)),
        })
    }

    /// The status goes in the headers: a client may retry only if it has seen no others.
    pub(super) fn response(self, rejection: &Rejection) -> Response<Bytes> {
        let reason = rejection.reason();
        let status = match reason {
            Reason::TenantQueueFull
            | Reason::QueueFull
            | Reason::Displaced
            | Reason::RateLimited => RESOURCE_EXHAUSTED,
            Reason::TimedOut
                if self.deadline.is_some_and(|deadline| deadline <= Instant::now()) =>
            {
                DEADLINE_EXCEEDED
            }
            Reason::TimedOut | Reason::Closed | Reason::Preempted | Reason::Idle => UNAVAILABLE,
            Reason::Refused | Reason::Blocked => PERMISSION_DENIED,
            Reason::UnknownPartition => INVALID_ARGUMENT,
        };
        let mut response = Response::new(Bytes::new());
        let headers = response.headers_mut();
        headers.insert(CONTENT_TYPE, self.content_type);
        headers.insert("grpc-status", status.into());
        headers.insert("grpc-message", HeaderValue::from_static(reason.as_str()));
        if reason.is_retryable() {
            let millis = i32::try_from(rejection.verdict.retry_after_millis).unwrap_or(i32::MAX);
            headers.insert("grpc-retry-pushback-ms", millis.into());
        }
        response
    }
}

/// One to eight digits, and a unit.
fn parse_timeout(value: &[u8]) -> Option<Duration> {
    let (unit, digits) = value.split_last()?;
    if !(1..=8).contains(&digits.len()) || !digits.iter().all(u8::is_ascii_digit) {
        return None;
    }
    let count = digits.iter().fold(0, |count, digit| count * 10 + u64::from(digit - b'0'));
    Some(match unit {
        b'H' => Duration::from_secs(count * 3600),
        b'M' => Duration::from_secs(count * 60),
        b'S' => Duration::from_secs(count),
        b'm' => Duration::from_millis(count),
        b'u' => Duration::from_micros(count),
        b'n' => Duration::from_nanos(count),
        _ => return None,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn timeouts_parse_in_every_unit_and_malformed_ones_do_not() {
        let nanos = |text: &str| parse_timeout(text.as_bytes()).map(|timeout| timeout.as_nanos());
        let units = ["2H", "2M", "2S", "25m", "2u", "99999999n"].map(|text| nanos(text).unwrap());
        assert_eq!(
            units,
            [7_200_000_000_000, 120_000_000_000, 2_000_000_000, 25_000_000, 2_000, 99_999_999]
        );
        for malformed in ["", "S", "5", "5s", "+5S", "-5S", "1.5S", "123456789S", " 5S"] {
            assert_eq!(nanos(malformed), None, "{malformed:?}");
        }
    }
}

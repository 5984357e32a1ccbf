//! The headers in which a client says how long it will wait.

use std::time::Duration;

use http::{HeaderMap, HeaderName, HeaderValue};

pub(super) const GRPC: &str = "grpc-timeout";
pub(super) const CONNECT: &str = "connect-timeout-ms";
/// HTTP has no header of its own for this, and Envoy's is the most common.
pub(super) const ENVOY: &str = "x-envoy-expected-rq-timeout-ms";

/// The most that the eight digits of a gRPC timeout hold, and the ten of Connect's.
const GRPC_MOST: u128 = 99_999_999;
const CONNECT_MOST: u128 = 9_999_999_999;

fn number(digits: &[u8], most_digits: usize) -> Option<u64> {
    let is_valid =
        (1..=most_digits).contains(&digits.len()) && digits.iter().all(u8::is_ascii_digit);
    is_valid.then(|| digits.iter().fold(0, |count, digit| count * 10 + u64::from(digit - b'0')))
}

/// Reads the value of one of the three headers.
pub(super) fn parse(name: &str, value: &[u8]) -> Option<Duration> {
    if name != GRPC {
        // To Envoy, zero means no timeout.
        return number(value, 10).filter(|&it| it > 0 || name != ENVOY).map(Duration::from_millis);
    }
    let (unit, digits) = value.split_last()?;
    let count = number(digits, 8)?;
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

/// Sets one of the three headers.
pub(super) fn write(headers: &mut HeaderMap, name: &'static str, left: Duration) {
    let text = match left.as_millis() {
        millis if name != GRPC => millis.clamp(1, CONNECT_MOST).to_string(),
        0 => format!("{}n", left.as_nanos()),
        millis @ ..=GRPC_MOST => format!("{millis}m"),
        millis => format!("{}S", (millis / 1000).min(GRPC_MOST)),
    };
    if let Ok(value) = HeaderValue::try_from(text) {
        _ = headers.try_insert(HeaderName::from_static(name), value);
    }
}

/// Lowers each timeout that a request states to the time that is left.
pub(super) fn shorten(headers: &mut HeaderMap, left: Duration) {
    for name in [GRPC, CONNECT, ENVOY] {
        let stated = headers.get(name).and_then(|value| parse(name, value.as_bytes()));
        if stated.is_some_and(|stated| stated > left) {
            write(headers, name, left);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn timeouts_parse_in_every_unit_and_malformed_ones_do_not() {
        let nanos = |text: &str| parse(GRPC, text.as_bytes()).map(|timeout| timeout.as_nanos());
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

//! An upstream's answer that says to send less.

use std::time::{Duration, SystemTime};

use http::header::{DATE, RETRY_AFTER};
use http::{HeaderMap, StatusCode};

use crate::admission::Permit;
use crate::scheduler::Upstream;

/// An upstream's refusal of a request for its rate.
///
/// [`follow_pushback`](crate::HttpAdmissionLayer::follow_pushback) reads these for you. For a client
/// with a response type of its own, such as reqwest's, use this in
/// [`on_result`](crate::FairAdmissionLayer::on_result):
///
/// ```
/// # use tower_fair_admission::{Meter, Pushback};
/// # fn hook(response: &http::Response<()>, meter: &Meter) {
/// if let Some(pushback) = Pushback::of(response.status(), response.headers()) {
///     meter.rate_limited(pushback.delay());
/// }
/// # }
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Pushback {
    delay: Option<Duration>,
}

impl Pushback {
    /// Recognises a 429 or `RESOURCE_EXHAUSTED`, and a 503 or `UNAVAILABLE` that says how long to wait.
    ///
    /// The delay is the first that is usable of `grpc-retry-pushback-ms`, `retry-after-ms` and
    /// `Retry-After`. A date counts from the response's `Date`, if it has one.
    pub fn of(status: StatusCode, headers: &HeaderMap) -> Option<Self> {
        let needs_delay =
            match (headers.get("grpc-status").map(|code| code.as_bytes()), status.as_u16()) {
                (Some(b"8"), _) | (None, 429) => false,
                (Some(b"14"), _) | (None, 503) => true,
                _ => return None,
            };
        let delay = delay(headers);
        (delay.is_some() || !needs_delay).then_some(Self { delay })
    }

    /// How long the upstream asked to be left alone. It is `None` if that was missing, malformed or past.
    pub fn delay(self) -> Option<Duration> {
        self.delay
    }
}

pub(super) fn report_pushback(
    permit: &Permit,
    upstream: Upstream,
    status: StatusCode,
    headers: &HeaderMap,
) {
    if let Some(pushback) = Pushback::of(status, headers) {
        permit.meter().report_refusal(upstream, pushback.delay);
    }
}

fn delay(headers: &HeaderMap) -> Option<Duration> {
    let text = |name: &str| Some(headers.get(name)?.to_str().ok()?.trim());
    let number = |name, per_second: f64| {
        let number =
            text(name)?.parse::<f64>().ok().filter(|number| number.is_finite() && *number > 0.0)?;
        Some(Duration::try_from_secs_f64(number / per_second).unwrap_or(Duration::MAX))
    };
    let date = |name| httpdate::parse_http_date(text(name)?).ok();
    let until_date = || {
        let now = date(DATE.as_str()).unwrap_or_else(SystemTime::now);
        date(RETRY_AFTER.as_str())?.duration_since(now).ok().filter(|delay| !delay.is_zero())
    };
    (number("grpc-retry-pushback-ms", 1000.0).or_else(|| number("retry-after-ms", 1000.0)))
        .or_else(|| number(RETRY_AFTER.as_str(), 1.0))
        .or_else(until_date)
}

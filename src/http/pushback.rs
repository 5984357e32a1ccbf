//! An upstream's answer that says to send less.

use std::time::Duration;

use http::{HeaderMap, StatusCode};

use super::respond::REASON;
use super::wait::StatedWait;
use crate::admission::Permit;
use crate::rejection::Reason;
use crate::scheduler::Upstream;

/// An upstream's refusal of a request for its rate.
///
/// [`follow_pushback`](crate::HttpAdmissionLayer::follow_pushback) reads these for you. For a client
/// with a response type of its own, use this in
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
    /// Recognises a 429 or `RESOURCE_EXHAUSTED`, and a 403, 503, 529 or `UNAVAILABLE` that says how long to wait.
    ///
    /// The delay is the first that is usable of `grpc-retry-pushback-ms`, `retry-after-ms` and `Retry-After`.
    /// Without those, it is the reset of the limit that is used up, from `RateLimit` or a header such as
    /// `x-ratelimit-reset`. A date counts from the response's `Date`, if it has one.
    pub fn of(status: StatusCode, headers: &HeaderMap) -> Option<Self> {
        let is_refusal =
            match (headers.get("grpc-status").map(|code| code.as_bytes()), status.as_u16()) {
                (Some(b"8"), _) | (None, 429) => true,
                (Some(b"14"), _) | (None, 403 | 503 | 529) => false,
                _ => return None,
            };
        let wait = StatedWait(headers);
        let delay = wait.for_retry().or_else(|| wait.for_reset(is_refusal));
        (delay.is_some() || is_refusal).then_some(Self { delay })
    }

    /// How long the upstream asked to be left alone. It is `None` if that was missing, malformed or past.
    pub fn delay(self) -> Option<Duration> {
        self.delay
    }
}

/// Who an upstream's pushback is for.
#[derive(Clone, Copy)]
pub(super) enum Pausing {
    Always(Upstream),
    /// The upstream knows the tenant, and its answer says whether it concerns all.
    ByStatus,
}

pub(super) fn report_pushback(
    permit: &Permit,
    pausing: Pausing,
    status: StatusCode,
    headers: &HeaderMap,
) {
    let Some(pushback) = Pushback::of(status, headers) else { return };
    let has = |name, value: &str| headers.get(name).is_some_and(|it| it == value);
    let upstream = match pausing {
        Pausing::Always(upstream) => upstream,
        Pausing::ByStatus if status.is_client_error() || has("grpc-status", "8") => {
            Upstream::PerTenant
        }
        // One tenant's backlog has outlasted the upstream's queue timeout.
        Pausing::ByStatus
            if [REASON, "grpc-message"]
                .into_iter()
                .any(|it| has(it, Reason::TimedOut.as_str())) =>
        {
            Upstream::PerTenant
        }
        Pausing::ByStatus => Upstream::Shared,
    };
    permit.meter().report_refusal(upstream, pushback.delay);
}

//! A rejection as an HTTP response, in the form of RFC 9457.

use bytes::Bytes;
use http::header::{CONTENT_TYPE, RETRY_AFTER};
use http::{HeaderValue, Response, StatusCode};

use crate::rejection::{Reason, Rejection};

/// The body is made of the crate's own words only, so nothing in it needs escaping.
pub(super) fn response(rejection: &Rejection) -> Response<Bytes> {
    let reason = rejection.reason();
    let status = match reason {
        Reason::TenantQueueFull | Reason::QueueFull | Reason::Displaced | Reason::RateLimited => {
            StatusCode::TOO_MANY_REQUESTS
        }
        // Not 408, which blames the client and makes some browsers repeat the request at once.
        Reason::TimedOut | Reason::Closed | Reason::Preempted | Reason::Idle => {
            StatusCode::SERVICE_UNAVAILABLE
        }
        Reason::Refused | Reason::Blocked => StatusCode::FORBIDDEN,
        Reason::UnknownPartition => StatusCode::BAD_REQUEST,
    };
    let body = format!(
        r#"{{"title":"{title}","status":{status},"detail":"{reason}","code":"{code}"}}"#,
        title = status.canonical_reason().unwrap_or_default(),
        status = status.as_u16(),
        code = reason.as_str(),
    );
    let mut response = Response::new(Bytes::from(body));
    *response.status_mut() = status;
    let headers = response.headers_mut();
    headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/problem+json"));
    if reason.is_retryable() {
        headers.insert(RETRY_AFTER, rejection.verdict.retry_after_millis.div_ceil(1000).into());
    }
    response
}

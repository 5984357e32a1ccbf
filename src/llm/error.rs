//! Errors in the shape that OpenAI's clients read.

use std::fmt;

use bytes::Bytes;
use http::header::{CONTENT_TYPE, RETRY_AFTER};
use http::{HeaderValue, Response, StatusCode};

use crate::rejection::Rejection;
use crate::telemetry;

/// Turns a rejection's response into OpenAI's error shape. Pass it to
/// [`on_rejection`](crate::HttpAdmissionLayer::on_rejection).
///
/// The status stays, and `error.code` is [`Reason::as_str`](crate::Reason::as_str). The headers
/// `retry-after-ms`, `retry-after` and `x-should-retry` steer the official clients' own retries.
pub fn openai_rejection(rejection: &Rejection, response: Response<Bytes>) -> Response<Bytes> {
    let reason = rejection.reason();
    let retry_after_millis = reason.is_retryable().then_some(rejection.verdict.retry_after_millis);
    reshape(response, reason.as_str(), &reason.to_string(), retry_after_millis)
}

/// Why a request did not get as far as the admission layer.
#[derive(Debug)]
pub(super) enum Refusal {
    NoTicket,
    TooLarge { limit: usize },
    BufferFull,
    BodyFailed,
    Invalid(String),
    UnknownModel(String),
}

impl Refusal {
    pub(super) fn into_response(self) -> Response<Bytes> {
        let (status, code) = match self {
            Self::NoTicket => (StatusCode::UNAUTHORIZED, "unauthenticated"),
            Self::TooLarge { .. } => (StatusCode::PAYLOAD_TOO_LARGE, "request_too_large"),
            Self::BufferFull => (StatusCode::TOO_MANY_REQUESTS, "buffer_full"),
            Self::BodyFailed | Self::Invalid(_) => (StatusCode::BAD_REQUEST, "invalid_body"),
            Self::UnknownModel(_) => (StatusCode::NOT_FOUND, "model_not_found"),
        };
        telemetry::llm::count_refusal(code);
        let mut response = Response::default();
        *response.status_mut() = status;
        reshape(response, code, &self.to_string(), matches!(self, Self::BufferFull).then_some(1000))
    }
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::NoTicket => f.write_str("the request was not authenticated as any tenant"),
            Self::TooLarge { limit } => write!(f, "the request's body is over {limit} bytes"),
            Self::BufferFull => f.write_str("too much request data is waiting"),
            Self::BodyFailed => f.write_str("the request's body could not be read to its end"),
            Self::Invalid(cause) => write!(f, "the request's body is not valid: {cause:.200}"),
            Self::UnknownModel(model) => write!(f, "the model `{model:.200}` does not exist"),
        }
    }
}

fn reshape(
    mut response: Response<Bytes>,
    code: &str,
    message: &str,
    retry_after_millis: Option<u32>,
) -> Response<Bytes> {
    let kind = match response.status() {
        StatusCode::TOO_MANY_REQUESTS => "rate_limit_error",
        StatusCode::UNAUTHORIZED => "authentication_error",
        StatusCode::FORBIDDEN => "permission_error",
        status if status.is_server_error() => "server_error",
        _ => "invalid_request_error",
    };
    let error = serde_json::json!({ "error": { "message": message, "type": kind, "param": null, "code": code } });
    *response.body_mut() = error.to_string().into();

    let headers = response.headers_mut();
    headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
    let should_retry = if retry_after_millis.is_some() { "true" } else { "false" };
    headers.insert("x-should-retry", HeaderValue::from_static(should_retry));
    if let Some(millis) = retry_after_millis {
        headers.insert("retry-after-ms", millis.into());
        headers.insert(RETRY_AFTER, millis.div_ceil(1000).into());
    }
    response
}

//! A rejection as a response, in the form of the request's protocol.
//!
//! The bodies are made of the crate's own words only, so nothing in them needs escaping.

use bytes::Bytes;
use http::header::{CONTENT_TYPE, RETRY_AFTER};
use http::{HeaderMap, HeaderValue, Response, StatusCode};
use tokio::time::Instant;

use super::protocol::{Caller, Protocol};
use crate::pool::PoolError;
use crate::rejection::{Reason, Rejection};

/// The response header that has the reason, as `grpc-message` does under gRPC.
pub(super) const REASON: &str = "admission-rejection";
/// The flag of the message that ends a Connect stream.
const END_OF_STREAM: u8 = 2;

/// One kind of error in each protocol.
struct Code {
    http: StatusCode,
    grpc: u16,
    connect: &'static str,
}

impl Code {
    fn of(reason: Reason, is_past_deadline: bool) -> Self {
        let (http, grpc, connect) = match reason {
            Reason::TenantQueueFull
            | Reason::QueueFull
            | Reason::Displaced
            | Reason::RateLimited => (StatusCode::TOO_MANY_REQUESTS, 8, "resource_exhausted"),
            Reason::TimedOut if is_past_deadline => {
                (StatusCode::GATEWAY_TIMEOUT, 4, "deadline_exceeded")
            }
            // Not 408, which blames the client and makes some browsers repeat the request at once.
            Reason::TimedOut | Reason::Closed | Reason::Preempted | Reason::Idle => {
                (StatusCode::SERVICE_UNAVAILABLE, 14, "unavailable")
            }
            Reason::Refused | Reason::Blocked => (StatusCode::FORBIDDEN, 7, "permission_denied"),
            Reason::UnknownPartition => (StatusCode::BAD_REQUEST, 3, "invalid_argument"),
        };
        Self { http, grpc, connect }
    }
}

pub(super) fn respond(
    rejection: &Rejection,
    Caller { protocol, deadline }: Caller,
) -> Response<Bytes> {
    let (reason, millis) = (rejection.reason(), rejection.verdict.retry_after_millis);
    let is_past_deadline = protocol.is_rpc() && deadline.is_some_and(|at| at <= Instant::now());
    let Code { http, grpc, connect } = Code::of(reason, is_past_deadline);
    let connect_error = || format!(r#"{{"code":"{connect}","message":"{reason}"}}"#);
    let mut response = Response::new(Bytes::new());
    let (status, content_type, body) = match protocol {
        // The status goes in the headers: a client may retry only if it has seen no others.
        Protocol::Grpc(content_type) => {
            let headers = response.headers_mut();
            headers.insert(CONTENT_TYPE, content_type);
            headers.insert("grpc-status", grpc.into());
            headers.insert("grpc-message", HeaderValue::from_static(reason.as_str()));
            if reason.is_retryable() {
                headers.insert(
                    "grpc-retry-pushback-ms",
                    i32::try_from(millis).unwrap_or(i32::MAX).into(),
                );
            }
            return response;
        }
        // RFC 9457.
        Protocol::Http => {
            let (title, status) = (http.canonical_reason().unwrap_or_default(), http.as_u16());
            let code = reason.as_str();
            let body = format!(
                r#"{{"title":"{title}","status":{status},"detail":"{reason}","code":"{code}"}}"#
            );
            (http, HeaderValue::from_static("application/problem+json"), body.into_bytes())
        }
        Protocol::Connect => {
            (http, HeaderValue::from_static("application/json"), connect_error().into_bytes())
        }
        Protocol::ConnectStream(content_type) => {
            let message = format!(r#"{{"error":{}}}"#, connect_error());
            let length = (message.len() as u32).to_be_bytes();
            (
                StatusCode::OK,
                content_type,
                [&[END_OF_STREAM][..], &length, message.as_bytes()].concat(),
            )
        }
    };
    (*response.status_mut(), *response.body_mut()) = (status, body.into());
    response.headers_mut().insert(CONTENT_TYPE, content_type);
    response.headers_mut().insert(REASON, HeaderValue::from_static(reason.as_str()));
    if reason.is_retryable() {
        response.headers_mut().insert(RETRY_AFTER, millis.div_ceil(1000).into());
    }
    response
}

/// A response extension that asks the layer outside to answer as it would for a rejection of its own.
#[derive(Clone)]
pub(super) struct RejectedInside(pub(super) Rejection);

impl Rejection {
    /// The response that the HTTP layer gives for this rejection, for a handler to return. A layer outside
    /// the handler applies its [`on_rejection`](super::HttpAdmissionLayer::on_rejection) and other options to it.
    /// Needs the `http` feature.
    pub fn to_response<B: From<Bytes>>(&self) -> Response<B> {
        let mut response = respond(self, Caller::default()).map(B::from);
        response.extensions_mut().insert(RejectedInside(self.clone()));
        response
    }

    /// The status that the HTTP layer gives a gRPC call for this rejection. Needs the `http` feature.
    ///
    /// ```
    /// # fn status(rejection: tower_fair_admission::Rejection) -> Option<tonic::Status> {
    /// tonic::Status::from_header_map(&rejection.to_grpc_headers())
    /// # }
    /// ```
    pub fn to_grpc_headers(&self) -> HeaderMap {
        let protocol = Protocol::Grpc(HeaderValue::from_static("application/grpc"));
        let mut headers = respond(self, Caller { protocol, deadline: None }).into_parts().0.headers;
        headers.remove(CONTENT_TYPE);
        headers
    }
}

impl<E> PoolError<E> {
    /// The [rejection's response](Rejection::to_response), or an empty 500 for the pool's own error.
    /// Needs the `http` feature.
    pub fn to_response<B: From<Bytes>>(&self) -> Response<B> {
        if let Self::Rejected(rejection) = self {
            return rejection.to_response();
        }
        let mut response = Response::new(Bytes::new().into());
        *response.status_mut() = StatusCode::INTERNAL_SERVER_ERROR;
        response
    }
}

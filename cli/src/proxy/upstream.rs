//! Sends an admitted request to the service.

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::{Context, Poll};
use std::time::Duration;

use axum::response::{IntoResponse, Response};
use futures::future::BoxFuture;
use http::header::{CONNECTION, CONTENT_TYPE, COOKIE, HOST, TE, TRANSFER_ENCODING, UPGRADE};
use http::request::Parts;
use http::uri::{Authority, PathAndQuery, Scheme};
use http::{HeaderValue, Request, StatusCode, Uri, Version};
use http_body::Body as _;
use hyper::body::Incoming;
use hyper_util::client::legacy::Error;
use tokio::time::timeout;
use tower_fair_admission::Refund;

use super::activity::Activity;
use super::arguments::Arguments;
use super::clients::Clients;
use super::forwarding::{has_unknown_coding, join_lines};
use super::upload::{Progress, Upload};

/// A response extension that marks the service's own responses.
#[derive(Clone, Copy)]
pub struct FromUpstream;

#[derive(Clone)]
pub struct Upstream(Arc<Shared>);

struct Shared {
    authority: Authority,
    clients: Clients,
    prefers_http2: bool,
    timeout: Duration,
    stream_timeout: Duration,
    /// Only the first of a run of failed connections is logged.
    is_down: AtomicBool,
}

enum Failure {
    Transport(Error),
    UpstreamStalled,
    ClientStalled,
}

impl Upstream {
    pub fn new(arguments: &Arguments) -> Self {
        Self(Arc::new(Shared {
            authority: arguments.upstream.clone(),
            clients: Clients::new(arguments.timeout),
            prefers_http2: arguments.http2,
            timeout: arguments.timeout,
            stream_timeout: arguments.stream_timeout,
            is_down: AtomicBool::new(false),
        }))
    }
}

impl tower::Service<Request<Incoming>> for Upstream {
    type Response = Response;
    type Error = Infallible;
    type Future = BoxFuture<'static, Result<Response, Infallible>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<Incoming>) -> Self::Future {
        let shared = self.0.clone();
        Box::pin(async move { Ok(shared.forward(request).await) })
    }
}

impl Shared {
    async fn forward(&self, request: Request<Incoming>) -> Response {
        let (mut head, body) = request.into_parts();
        head.version = head.extensions.remove().unwrap_or(head.version);
        let body = Some(body).filter(|body| !body.is_end_stream());
        if self.address(&mut head, body.as_ref()).is_err() {
            return StatusCode::BAD_REQUEST.into_response();
        }
        // A server may close a connection at any time, so a request that is safe to repeat gets a second try.
        let second = (body.is_none() && head.method.is_safe()).then(|| head.clone());
        let result = match (self.attempt(head, body).await, second) {
            (Err(Failure::Transport(error)), Some(head)) if !error.is_connect() => {
                Box::pin(self.attempt(head, None)).await
            }
            (result, _) => result,
        };
        match result {
            Ok(response) if has_unknown_coding(response.headers()) => {
                (StatusCode::BAD_GATEWAY, "the upstream used an unknown transfer coding\n")
                    .into_response()
            }
            Ok(mut response) => {
                self.is_down.store(false, Relaxed);
                *response.version_mut() = Version::HTTP_11;
                response.extensions_mut().insert(FromUpstream);
                response
            }
            Err(failure) => self.explain(failure),
        }
    }

    /// Chooses the protocol, and fits the head to it.
    fn address(&self, head: &mut Parts, body: Option<&Incoming>) -> Result<(), http::Error> {
        let (is_grpc, headers) = (is_grpc(head), &mut head.headers);
        if is_grpc || self.prefers_http2 && !headers.contains_key(UPGRADE) {
            head.version = Version::HTTP_2;
            // The authority is the service's, and `Host` may not differ from it.
            if let Some(host) = headers.remove(HOST) {
                headers.entry("x-forwarded-host").or_insert(host);
            }
        } else {
            if std::mem::replace(&mut head.version, Version::HTTP_11) == Version::HTTP_2 {
                join_lines(headers, &COOKIE, b"; ");
            }
            if headers.contains_key(TE) {
                headers.append(CONNECTION, HeaderValue::from_static("te"));
            }
            // Without this, hyper would drop the body of a GET.
            if body.is_some_and(|body| body.size_hint().exact().is_none()) {
                headers.insert(TRANSFER_ENCODING, HeaderValue::from_static("chunked"));
            }
        }
        let path = head.uri.path_and_query().cloned().unwrap_or(PathAndQuery::from_static("/"));
        let uri = Uri::builder().scheme(Scheme::HTTP).authority(self.authority.clone());
        head.uri = uri.path_and_query(path).build()?;
        head.extensions.clear();
        Ok(())
    }

    /// The timeout starts again whenever the upload moves.
    async fn attempt(&self, head: Parts, body: Option<Incoming>) -> Result<Response, Failure> {
        // A gRPC stream may send its head only with its first message.
        let limit = if is_grpc(&head) { self.stream_timeout } else { self.timeout };
        let Some(body) = body else {
            let response = self.clients.send(Request::from_parts(head, Upload(None)));
            let response = timeout(limit, response).await.or(Err(Failure::UpstreamStalled))?;
            return response.map_err(Failure::Transport);
        };
        let progress =
            Arc::new(Progress { activity: Activity::new(), awaits_client: AtomicBool::new(false) });
        let response =
            self.clients.send(Request::from_parts(head, Upload(Some((body, progress.clone())))));
        let failure = tokio::select! {
            biased;
            response = response => match response {
                Ok(response) => return Ok(response),
                Err(error) => Failure::Transport(error),
            },
            () = progress.activity.idle_for(limit) => Failure::UpstreamStalled,
        };
        Err(if progress.awaits_client.load(Relaxed) { failure.of_the_client() } else { failure })
    }

    fn explain(&self, failure: Failure) -> Response {
        match failure {
            Failure::Transport(error) if error.is_connect() => {
                if !self.is_down.swap(true, Relaxed) {
                    tracing::warn!(?error, "the upstream is down");
                }
                (StatusCode::BAD_GATEWAY, axum::Extension(Refund::new()), "the upstream is down\n")
                    .into_response()
            }
            Failure::Transport(error) => {
                tracing::warn!(?error, "the upstream did not answer");
                (StatusCode::BAD_GATEWAY, "the upstream did not answer\n").into_response()
            }
            Failure::UpstreamStalled => {
                (StatusCode::GATEWAY_TIMEOUT, "the upstream did not answer in time\n")
                    .into_response()
            }
            Failure::ClientStalled => {
                (StatusCode::REQUEST_TIMEOUT, "the request's body stopped\n").into_response()
            }
        }
    }
}

/// gRPC-Web is left out, since it needs no HTTP/2.
fn is_grpc(head: &Parts) -> bool {
    let subtype = head
        .headers
        .get(CONTENT_TYPE)
        .and_then(|it| it.as_bytes().strip_prefix(b"application/grpc"));
    head.version == Version::HTTP_2 && subtype.is_some_and(|it| !it.starts_with(b"-"))
}

impl Failure {
    /// What it means if the upload was waiting for the client, or had broken off.
    fn of_the_client(self) -> Self {
        use std::error::Error as _;
        match self {
            Self::Transport(error)
                if !error
                    .source()
                    .and_then(|it| it.downcast_ref())
                    .is_some_and(hyper::Error::is_user) =>
            {
                Self::Transport(error)
            }
            _ => Self::ClientStalled,
        }
    }
}

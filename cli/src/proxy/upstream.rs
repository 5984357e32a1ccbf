//! Sends an admitted request to the service.

use std::convert::Infallible;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::{Context, Poll};
use std::time::Duration;

use axum::body::{Body, Bytes};
use axum::response::{IntoResponse, Response};
use futures::future::BoxFuture;
use http::header::{CONNECTION, CONTENT_TYPE, COOKIE, HOST, TE, TRANSFER_ENCODING, UPGRADE};
use http::request::Parts;
use http::uri::{Authority, PathAndQuery, Scheme};
use http::{HeaderValue, Request, StatusCode, Uri, Version};
use http_body::{Body as _, Frame, SizeHint};
use hyper::body::Incoming;
use hyper_util::client::legacy::{Client, Error, connect::HttpConnector};
use hyper_util::rt::{TokioExecutor, TokioTimer};
use tokio::time::timeout;
use tower_fair_admission::Refund;

use super::activity::Activity;
use super::arguments::Arguments;
use super::forwarding::{has_unknown_coding, join_lines};

/// How many bytes of one body are held at each step of its way.
pub const BUFFER: u32 = 128 << 10;
/// How many requests a client may have on one HTTP/2 connection.
pub const STREAMS: u32 = 256;
pub const CONNECTION_WINDOW: u32 = (STREAMS + 1) * BUFFER;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// Some servers close an idle connection after two seconds, and lose a request that is sent just then.
const IDLE_TIMEOUT: Duration = Duration::from_secs(1);

/// A response extension that marks the service's own responses.
#[derive(Clone, Copy)]
pub struct FromUpstream;

#[derive(Clone)]
pub struct Upstream(Arc<Shared>);

struct Shared {
    authority: Authority,
    http1: Client<HttpConnector, Upload>,
    http2: Client<HttpConnector, Upload>,
    prefers_http2: bool,
    timeout: Duration,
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
        let mut connector = HttpConnector::new();
        connector.set_nodelay(true);
        connector.set_connect_timeout(Some(CONNECT_TIMEOUT));
        let mut builder = Client::builder(TokioExecutor::new());
        builder
            .pool_timer(TokioTimer::new())
            .pool_idle_timeout(IDLE_TIMEOUT)
            .http1_max_buf_size(BUFFER as usize);
        let http1 = builder.build(connector.clone());
        // All clients share this connection, so those that stop reading must not use up its window.
        builder.http2_only(true).pool_idle_timeout(None).timer(TokioTimer::new());
        builder
            .http2_initial_stream_window_size(BUFFER)
            .http2_initial_connection_window_size(i32::MAX as u32);
        builder.http2_max_send_buf_size(BUFFER as usize);
        Self(Arc::new(Shared {
            authority: arguments.upstream.clone(),
            http1,
            http2: builder.build(connector),
            prefers_http2: arguments.http2,
            timeout: arguments.timeout,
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
                response.map(Body::new)
            }
            Err(failure) => self.explain(failure),
        }
    }

    /// Chooses the protocol, and fits the head to it.
    fn address(&self, head: &mut Parts, body: Option<&Incoming>) -> Result<(), http::Error> {
        let headers = &mut head.headers;
        let subtype = headers
            .get(CONTENT_TYPE)
            .and_then(|it| it.as_bytes().strip_prefix(b"application/grpc"));
        let is_grpc =
            head.version == Version::HTTP_2 && subtype.is_some_and(|it| !it.starts_with(b"-"));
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
    async fn attempt(
        &self,
        head: Parts,
        body: Option<Incoming>,
    ) -> Result<http::Response<Incoming>, Failure> {
        let client = if head.version == Version::HTTP_2 { &self.http2 } else { &self.http1 };
        let Some(body) = body else {
            let response = client.request(Request::from_parts(head, Upload(None)));
            let response =
                timeout(self.timeout, response).await.or(Err(Failure::UpstreamStalled))?;
            return response.map_err(Failure::Transport);
        };
        let progress =
            Arc::new(Progress { activity: Activity::new(), awaits_client: AtomicBool::new(false) });
        let response =
            client.request(Request::from_parts(head, Upload(Some((body, progress.clone())))));
        let failure = tokio::select! {
            biased;
            response = response => match response {
                Ok(response) => return Ok(response),
                Err(error) => Failure::Transport(error),
            },
            () = progress.activity.idle_for(self.timeout) => Failure::UpstreamStalled,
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

struct Progress {
    activity: Activity,
    awaits_client: AtomicBool,
}

/// A request's body, if it has one, which reports how it moves.
struct Upload(Option<(Incoming, Arc<Progress>)>);

impl http_body::Body for Upload {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<hyper::Result<Frame<Bytes>>>> {
        let Some((body, progress)) = &mut self.0 else { return Poll::Ready(None) };
        let poll = Pin::new(body).poll_frame(cx);
        progress
            .awaits_client
            .store(matches!(poll, Poll::Pending | Poll::Ready(Some(Err(_)))), Relaxed);
        if poll.is_ready() {
            progress.activity.touch();
        }
        poll
    }

    fn is_end_stream(&self) -> bool {
        self.0.as_ref().is_none_or(|(body, _)| body.is_end_stream())
    }

    fn size_hint(&self) -> SizeHint {
        self.0.as_ref().map_or(SizeHint::with_exact(0), |(body, _)| body.size_hint())
    }
}

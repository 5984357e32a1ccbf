//! Sends a request on to a replica of its partition, and to another if that one fails.

use std::sync::Arc;
use std::time::Duration;

use axum::Extension;
use axum::body::{Body, Bytes};
use axum::response::{IntoResponse, Response};
use http::header::{AUTHORIZATION, CONTENT_LENGTH, RETRY_AFTER};
use http::request::Parts;
use http::{HeaderValue, Request, StatusCode, Uri};
use hyper::body::Incoming;
use hyper_rustls::{HttpsConnector, HttpsConnectorBuilder};
use hyper_util::client::legacy::{Client, connect::HttpConnector};
use hyper_util::rt::TokioExecutor;
use rustls::{ClientConfig, RootCertStore, crypto::aws_lc_rs::default_provider};
use tokio::time::timeout;
use tower::BoxError;
use tower_fair_admission::Refund;

use super::config::Partition;
use super::errors::error;
use super::replicas::{Outcome, Place, Replicas, Url};
use crate::relay::{Ending, Patience, relay, remove_hop_headers};

/// Only these go upstream, so that a client's key and cookies do not.
const FORWARDED: [&str; 5] =
    ["content-type", "accept", "accept-encoding", "anthropic-version", "anthropic-beta"];
const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);

pub type HttpClient = Client<HttpsConnector<HttpConnector>, Body>;

pub fn client() -> Result<HttpClient, BoxError> {
    let mut tcp = HttpConnector::new();
    tcp.set_connect_timeout(Some(CONNECT_TIMEOUT));
    tcp.set_keepalive(Some(Duration::from_secs(30)));
    tcp.set_nodelay(true);
    tcp.enforce_http(false);
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
    let tls = ClientConfig::builder_with_provider(default_provider().into())
        .with_safe_default_protocol_versions()?
        .with_root_certificates(roots)
        .with_no_client_auth();
    let connector = HttpsConnectorBuilder::new().with_tls_config(tls).https_or_http();
    let connector = connector.enable_http1().wrap_connector(tcp);
    // llama.cpp closes a connection after a stream without saying so, and a request sent on it
    // is lost. Beside a generation, a new connection costs nothing.
    Ok(Client::builder(TokioExecutor::new()).pool_max_idle_per_host(0).build(connector))
}

/// One partition's settings. A reload makes a new one, around the same `replicas`.
pub struct Upstream {
    pub replicas: Arc<Replicas>,
    pub urls: Vec<Url>,
    pub authorization: Option<HeaderValue>,
    max_requests_per_replica: usize,
    response_timeout: Duration,
    patience: Patience,
    client: HttpClient,
}

pub struct Call {
    pub head: Parts,
    pub body: Bytes,
    pub is_stream: bool,
    /// The only replica that can serve it.
    pub pinned_to: Option<Url>,
}

/// A response extension with the replica that made the response.
#[derive(Clone)]
pub struct ServedBy(pub Url);

enum Attempt {
    Answered(http::Response<Incoming>),
    /// The replica has done no work.
    Down,
    /// Its queue is full, or it is loading. It has done no work, and is not to blame.
    Busy,
    /// The engine may have begun, or the request may be the cause, so there is no retry and no refund.
    Lost(Response),
}

pub fn uri(replica: &str, path: &str) -> Result<Uri, String> {
    let uri = format!("{replica}{path}").parse::<Uri>().ok();
    uri.filter(|uri| matches!(uri.scheme_str(), Some("http" | "https")) && path.starts_with('/'))
        .ok_or_else(|| {
            format!("{replica:?} and {path:?} must make a URL like http://host:port/path")
        })
}

impl Upstream {
    /// It changes nothing in `replicas`.
    pub fn new(
        partition: &Partition,
        replicas: Arc<Replicas>,
        client: HttpClient,
    ) -> Result<Self, BoxError> {
        let mut urls: Vec<Url> = Vec::new();
        for url in partition.replicas.iter().map(|url| url.trim().trim_end_matches('/').into()) {
            urls.extend(Some(url).filter(|url| !urls.contains(url)));
        }
        urls.iter().try_for_each(|url| uri(url, &partition.metrics_path).map(drop))?;
        let authorization = partition.api_key.as_ref().map(|key| format!("Bearer {key}").parse());
        Ok(Self {
            replicas,
            urls,
            authorization: authorization
                .transpose()
                .map_err(|_| "`api_key` must be printable ASCII")?,
            max_requests_per_replica: partition.max_requests_per_replica,
            response_timeout: Duration::from_secs(partition.response_timeout_seconds),
            patience: Patience {
                with_upstream: Duration::from_secs(partition.frame_timeout_seconds),
                with_client: Duration::from_secs(partition.stall_seconds),
            },
            client,
        })
    }

    /// An error that is not the client's is tried once more elsewhere. It counts against its replica only if the
    /// second one does better, so that a request that breaks every engine ejects none.
    pub async fn forward(&self, call: &Call) -> Response {
        let (mut tried, mut suspect) = (Vec::new(), None::<(http::Response<Incoming>, Place)>);
        let mut is_any_busy = false;
        while let Some(place) = self.pick(call, &tried) {
            tried.push(place.url.clone());
            match self.attempt(&place.url, call).await {
                Attempt::Down => self.replicas.record(&place.url, Outcome::Down),
                Attempt::Busy => is_any_busy = true,
                Attempt::Lost(response) => {
                    if response.status().is_server_error() {
                        self.replicas.record(&place.url, Outcome::Failed);
                    }
                    return response;
                }
                Attempt::Answered(response)
                    if is_suspect(response.status()) && suspect.is_none() =>
                {
                    suspect = Some((response, place));
                }
                Attempt::Answered(response) => {
                    let is_served = response.status().is_success();
                    let blamed = suspect.filter(|_| is_served).map(|(_, first)| first.url.clone());
                    let response = self.pass_on(response, place);
                    blamed.iter().for_each(|url| self.replicas.record(url, Outcome::Failed));
                    return response;
                }
            }
        }
        let refusal = match suspect {
            Some((response, place)) => return self.pass_on(response, place),
            None if tried.is_empty() || is_any_busy => {
                error(StatusCode::TOO_MANY_REQUESTS, "upstream_full", "every engine is full")
            }
            None => error(StatusCode::BAD_GATEWAY, "upstream_down", "no engine is up"),
        };
        (Extension(Refund::new()), [(RETRY_AFTER, "1")], refusal).into_response()
    }

    /// For a call that generates nothing. It takes no place, and says nothing about the replica's health.
    pub async fn look_up(&self, replica: &Url, call: &Call, held: impl Send + 'static) -> Response {
        match self.attempt(replica, call).await {
            Attempt::Answered(response) => {
                without_hop_headers(response).map(|body| relay(body, self.patience, |_| drop(held)))
            }
            Attempt::Down => error(StatusCode::BAD_GATEWAY, "upstream_down", "the engine is down"),
            Attempt::Busy => {
                error(StatusCode::TOO_MANY_REQUESTS, "upstream_full", "the engine is full")
            }
            Attempt::Lost(response) => response,
        }
    }

    fn pick(&self, call: &Call, tried: &[Url]) -> Option<Place> {
        let last_resort = !tried.is_empty() || call.pinned_to.is_some();
        self.replicas.pick(self.max_requests_per_replica, last_resort, |url| {
            !tried.contains(url) && call.pinned_to.as_ref().is_none_or(|only| only == url)
        })
    }

    async fn attempt(&self, replica: &str, call: &Call) -> Attempt {
        let Ok(request) = self.request(replica, call) else {
            return Attempt::Lost(error(
                StatusCode::BAD_REQUEST,
                "invalid_url",
                "the URL cannot be passed on",
            ));
        };
        // Without a stream, the head comes only once everything has been generated.
        let limit =
            if call.is_stream { self.patience.with_upstream } else { self.response_timeout };
        match timeout(limit, self.client.request(request)).await {
            Ok(Ok(response)) if response.status() == StatusCode::SERVICE_UNAVAILABLE => {
                Attempt::Busy
            }
            Ok(Ok(response)) => Attempt::Answered(response),
            Ok(Err(failure)) if failure.is_connect() => {
                tracing::warn!(replica, ?failure, "the engine is down");
                Attempt::Down
            }
            Ok(Err(failure)) => {
                tracing::warn!(replica, ?failure, "the engine did not answer");
                Attempt::Lost(error(
                    StatusCode::BAD_GATEWAY,
                    "upstream_failed",
                    "the engine did not answer",
                ))
            }
            Err(_) => {
                tracing::warn!(replica, ?limit, "the engine did not answer in time");
                Attempt::Lost(error(
                    StatusCode::GATEWAY_TIMEOUT,
                    "upstream_timeout",
                    "the engine did not answer in time",
                ))
            }
        }
    }

    fn request(
        &self,
        replica: &str,
        Call { head, body, .. }: &Call,
    ) -> Result<Request<Body>, BoxError> {
        let path = head.uri.path_and_query().map_or("/", |path| path.as_str());
        let mut request = Request::builder().method(&head.method).uri(uri(replica, path)?);
        let forwarded = head.headers.iter().filter(|(name, _)| FORWARDED.contains(&name.as_str()));
        for (name, value) in
            forwarded.chain(self.authorization.iter().map(|key| (&AUTHORIZATION, key)))
        {
            request = request.header(name, value);
        }
        Ok(request.body(body.clone().into())?)
    }

    fn pass_on(&self, response: http::Response<Incoming>, place: Place) -> Response {
        let (mut response, replicas) = (without_hop_headers(response), self.replicas.clone());
        let status = response.status();
        response.extensions_mut().insert(ServedBy(place.url.clone()));
        if status == StatusCode::TOO_MANY_REQUESTS {
            response.extensions_mut().insert(Refund::new());
        }
        let finish = move |ending| {
            let place = place;
            if status.is_success() {
                let outcome =
                    if ending == Ending::Complete { Outcome::Served } else { Outcome::Failed };
                replicas.record(&place.url, outcome);
            }
        };
        response.map(|body| relay(body, self.patience, finish))
    }
}

/// The gateway has checked the key and the model, so an engine that knows neither is set up wrongly.
fn is_suspect(status: StatusCode) -> bool {
    matches!(status.as_u16(), 401 | 403 | 404 | 500..)
}

/// The length goes too. With it, hyper would drop the body before its end, which would look like a hang-up.
fn without_hop_headers<B>(mut response: http::Response<B>) -> http::Response<B> {
    remove_hop_headers(response.headers_mut());
    response.headers_mut().remove(CONTENT_LENGTH);
    response
}

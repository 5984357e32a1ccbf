//! Sends a request on to the least busy replica of its partition.

use std::cmp::Reverse;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use axum::body::{Body, Bytes};
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use http::header::{AUTHORIZATION, CONNECTION, RETRY_AFTER, TRANSFER_ENCODING};
use http::request::Parts;
use http::{HeaderValue, Request, StatusCode, Uri};
use http_body_util::{BodyExt, StreamBody};
use hyper::body::Incoming;
use hyper_rustls::{HttpsConnector, HttpsConnectorBuilder};
use hyper_util::client::legacy::{Client, connect::HttpConnector};
use hyper_util::rt::TokioExecutor;
use rustls::{ClientConfig, RootCertStore, crypto::aws_lc_rs::default_provider};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};
use tokio::time::Instant;
use tower::BoxError;
use tower_fair_admission::Refund;

use super::config::Partition;

/// Only these go upstream, so that a client's key and cookies do not.
const FORWARDED: [&str; 5] =
    ["content-type", "accept", "accept-encoding", "anthropic-version", "anthropic-beta"];
const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
/// A replica that was down is tried last for this long.
const SHUNNED: Duration = Duration::from_secs(5);

pub struct Upstream {
    replicas: Vec<Replica>,
    stall: Duration,
    pub authorization: Option<HeaderValue>,
    client: Client<HttpsConnector<HttpConnector>, Body>,
}

struct Replica {
    url: String,
    room: Arc<Semaphore>,
    shunned_until: Mutex<Instant>,
}

impl Replica {
    fn uri(&self, path: &str) -> Result<Uri, BoxError> {
        let uri = format!("{}{path}", self.url).parse::<Uri>().ok();
        let uri = uri.filter(|uri| {
            matches!(uri.scheme_str(), Some("http" | "https")) && path.starts_with('/')
        });
        Ok(uri.ok_or_else(|| {
            format!("{:?} and {path:?} must make a URL like http://host:port/path", self.url)
        })?)
    }
}

pub fn error(status: StatusCode, kind: &str, code: &str, message: &str) -> Response {
    let error =
        serde_json::json!({ "message": message, "type": kind, "param": null, "code": code });
    (status, Json(serde_json::json!({ "error": error }))).into_response()
}

impl Upstream {
    pub fn new(partition: &Partition) -> Result<Self, BoxError> {
        let replica = |url: &String| Replica {
            url: url.trim().trim_end_matches('/').to_owned(),
            room: Arc::new(Semaphore::new(
                partition.max_requests_per_replica.min(Semaphore::MAX_PERMITS),
            )),
            shunned_until: Mutex::new(Instant::now()),
        };
        let mut connector = HttpConnector::new();
        connector.set_connect_timeout(Some(CONNECT_TIMEOUT));
        connector.set_keepalive(Some(Duration::from_secs(30)));
        connector.set_nodelay(true);
        connector.enforce_http(false);
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
        let tls = ClientConfig::builder_with_provider(default_provider().into())
            .with_safe_default_protocol_versions()?
            .with_root_certificates(roots)
            .with_no_client_auth();
        let connector = HttpsConnectorBuilder::new()
            .with_tls_config(tls)
            .https_or_http()
            .enable_http1()
            .wrap_connector(connector);
        // llama.cpp closes a connection after a stream without saying so, and a request sent on it
        // is lost. Beside a generation, a new connection costs nothing.
        let client =
            Client::builder(TokioExecutor::new()).pool_max_idle_per_host(0).build(connector);
        let authorization = partition.api_key.as_ref().map(|key| format!("Bearer {key}").parse());
        Ok(Self {
            replicas: partition.replicas.iter().map(replica).collect(),
            stall: Duration::from_secs(partition.stall_seconds),
            authorization: authorization
                .transpose()
                .map_err(|_| "`api_key` must be printable ASCII")?,
            client,
        })
    }

    pub fn urls(&self, path: &str) -> Result<Vec<Uri>, BoxError> {
        self.replicas.iter().map(|replica| replica.uri(path)).collect()
    }

    pub async fn forward(&self, head: Parts, body: Bytes) -> Response {
        let (mut replicas, now) = (Vec::from_iter(&self.replicas), Instant::now());
        replicas.sort_by_cached_key(|replica| {
            (
                *replica.shunned_until.lock().unwrap() > now,
                Reverse(replica.room.available_permits()),
            )
        });
        let bad_gateway =
            |code, message| error(StatusCode::BAD_GATEWAY, "server_error", code, message);
        let mut refusal = error(
            StatusCode::TOO_MANY_REQUESTS,
            "rate_limit_error",
            "upstream_full",
            "every engine is full",
        );
        for replica in replicas {
            let Ok(room) = replica.room.clone().try_acquire_owned() else { continue };
            let cause = match self.client.request(self.request(replica, &head, &body)).await {
                Ok(response) if response.status() == StatusCode::SERVICE_UNAVAILABLE => {
                    "503".to_owned()
                }
                Ok(response) => return self.pass_on(response, room),
                Err(failure) if failure.is_connect() => format!("{failure:?}"),
                // The engine may have begun, or the request may be the cause: no retry, no refund.
                Err(failure) => {
                    tracing::warn!(replica = replica.url, ?failure, "the engine did not answer");
                    return bad_gateway("upstream_failed", "the engine did not answer");
                }
            };
            tracing::warn!(replica = replica.url, cause, "the engine is down");
            *replica.shunned_until.lock().unwrap() = Instant::now() + SHUNNED;
            refusal = bad_gateway("upstream_down", "no engine is up");
        }
        (Extension(Refund::new()), [(RETRY_AFTER, "1")], refusal).into_response()
    }

    fn request(&self, replica: &Replica, head: &Parts, body: &Bytes) -> Request<Body> {
        let mut request = Request::post(replica.uri(head.uri.path()).unwrap_or_default());
        let forwarded = head.headers.iter().filter(|(name, _)| FORWARDED.contains(&name.as_str()));
        for (name, value) in
            forwarded.chain(self.authorization.iter().map(|key| (&AUTHORIZATION, key)))
        {
            request = request.header(name, value);
        }
        request.body(body.clone().into()).expect("its parts are valid already")
    }

    /// A task reads the engine, because hyper stops polling a body whose client has stopped reading,
    /// and that would hold the replica's room for ever.
    fn pass_on(&self, response: http::Response<Incoming>, room: OwnedSemaphorePermit) -> Response {
        let (mut head, mut body) = response.into_parts();
        for name in [CONNECTION.as_str(), TRANSFER_ENCODING.as_str(), "keep-alive"] {
            head.headers.remove(name);
        }
        if head.status == StatusCode::TOO_MANY_REQUESTS {
            head.extensions.insert(Refund::new());
        }
        let ((sender, mut frames), stall) = (mpsc::channel(2), self.stall);
        tokio::spawn(async move {
            let (_room, Ok(last_word)) = (room, sender.reserve().await) else { return };
            loop {
                let frame = tokio::select! {
                    frame = body.frame() => frame,
                    () = sender.closed() => None,
                };
                let Some(frame) = frame else { return };
                if sender.send_timeout(frame.map_err(BoxError::from), stall).await.is_err() {
                    return last_word.send(Err("the client stopped reading".into()));
                }
            }
        });
        let frames = futures::stream::poll_fn(move |cx| frames.poll_recv(cx));
        Response::from_parts(head, Body::new(StreamBody::new(frames)))
    }
}

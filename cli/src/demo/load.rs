//! Clients that send at random times over HTTP/2, whatever the answers.

use std::net::SocketAddr;
use std::ops::Range;
use std::time::Duration;

use axum::body::Body;
use axum::http::{Request, Response};
use hyper_util::client::legacy::{Client, connect::HttpConnector};
use hyper_util::rt::TokioExecutor;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until, timeout};
use tower::BoxError;

/// A server takes only so many requests on one connection.
const CONNECTIONS: usize = 16;

/// Requests of one kind. Times are in seconds from the start of the run.
#[derive(Clone, Debug)]
pub struct Source {
    /// The tenants are this name with a number, and send alike.
    pub name: &'static str,
    pub tenants: u32,
    /// A random id is added to it.
    pub path: &'static str,
    /// Requests a second, from all tenants together.
    pub rate: f64,
    /// When a client hangs up.
    pub patience: f64,
    pub active: Range<f64>,
}

/// One request. It has no latency if it was rejected or given up.
#[derive(Clone, Copy, Debug)]
pub struct Call {
    pub sent: f64,
    pub latency: Option<f64>,
}

fn client() -> Client<HttpConnector, Body> {
    let mut connector = HttpConnector::new();
    connector.set_nodelay(true);
    Client::builder(TokioExecutor::new()).http2_only(true).build(connector)
}

fn request(server: SocketAddr, path: &str, tenant: &str) -> Result<Request<Body>, BoxError> {
    let request = Request::get(format!("http://{server}{path}"));
    Ok(request.header("x-tenant", tenant).body(Body::empty())?)
}

impl Source {
    /// Requests that are open a second after the source has stopped are given up.
    pub async fn run(self, server: SocketAddr) -> Result<Vec<Call>, BoxError> {
        let (start, clients) = (Instant::now(), [(); CONNECTIONS].map(|()| client()));
        let mut random = fastrand::Rng::with_seed(self.rate.to_bits() ^ self.path.len() as u64);
        let (mut next, mut calls) = (self.active.start, JoinSet::new());
        while next < self.active.end {
            sleep_until(start + Duration::from_secs_f64(next)).await;
            let tenant = format!("{}-{}", self.name, random.u32(1..=self.tenants));
            let request = request(server, &format!("{}/{}", self.path, random.u32(..)), &tenant)?;
            let patience = Duration::from_secs_f64(self.patience.min(self.active.end + 1.0 - next));
            let response = timeout(patience, clients[calls.len() % CONNECTIONS].request(request));
            let sent = start.elapsed().as_secs_f64();
            calls.spawn(async move {
                let is_served = matches!(response.await, Ok(Ok(it)) if it.status().is_success());
                Call { sent, latency: is_served.then(|| start.elapsed().as_secs_f64() - sent) }
            });
            next -= (1.0 - random.f64()).ln() / self.rate;
        }
        Ok(calls.join_all().await)
    }
}

/// Opens streams, each for a tenant of its own. They stay open until the responses are dropped.
pub async fn open_streams(
    server: SocketAddr,
    path: &str,
    count: usize,
) -> Result<Vec<Response<hyper::body::Incoming>>, BoxError> {
    let client = client();
    let open = async |n| Ok(client.request(request(server, path, &format!("reader-{n}"))?).await?);
    futures::future::try_join_all((0..count).map(open)).await
}

/// What became of the calls that were sent within some time.
pub struct Summary {
    pub sent: usize,
    /// Sorted.
    pub latencies: Vec<f64>,
}

impl Summary {
    pub fn of(calls: &[Call], time: Range<f64>) -> Self {
        let calls = calls.iter().filter(|call| time.contains(&call.sent));
        let mut latencies = Vec::from_iter(calls.clone().filter_map(|call| call.latency));
        latencies.sort_by(f64::total_cmp);
        Self { sent: calls.count(), latencies }
    }

    pub fn served(&self) -> f64 {
        self.latencies.len() as f64 / self.sent as f64
    }

    /// It is infinite if too few were served.
    pub fn latency(&self, quantile: f64) -> f64 {
        let rank = (self.sent as f64 * quantile) as usize;
        self.latencies.get(rank).copied().unwrap_or(f64::INFINITY)
    }
}

/// How many of the calls were answered within this time.
pub fn answers_within(calls: &[Call], time: Range<f64>) -> usize {
    calls
        .iter()
        .filter(|call| call.latency.is_some_and(|it| time.contains(&(call.sent + it))))
        .count()
}

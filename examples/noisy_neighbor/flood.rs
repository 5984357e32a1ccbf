//! The clients: one HTTP/2 connection for each tenant, sending at random times whatever the answers.

use std::fmt;
use std::net::SocketAddr;
use std::time::Duration;

use axum::body::Body;
use axum::http::Request;
use hyper_util::client::legacy::{Client, connect::HttpConnector};
use hyper_util::rt::TokioExecutor;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until, timeout};
use tower::BoxError;

pub const QUIET_TENANTS: usize = 4;
/// Requests a second from each of them.
pub const QUIET_RATE: f64 = 20.0;

#[derive(Clone, Copy)]
pub struct Flood {
    pub noisy_tenants: usize,
    /// Requests a second from all of them together.
    pub noisy_rate: f64,
    /// When a client hangs up.
    pub patience: Duration,
    pub length: Duration,
}

pub struct Outcome {
    pub tenant: String,
    pub sent: usize,
    /// Of the requests that were served, sorted.
    pub latencies: Vec<Duration>,
    /// How many were served before the flood ended.
    pub served_in_time: usize,
}

impl Flood {
    /// Reports on the quiet tenants, and then the noisy ones.
    pub async fn run(self, server: SocketAddr) -> Result<Vec<Outcome>, BoxError> {
        let noisy_rate = self.noisy_rate / self.noisy_tenants as f64;
        let quiet = (1..=QUIET_TENANTS).map(|n| (format!("quiet-{n}"), QUIET_RATE));
        let noisy = (1..=self.noisy_tenants).map(|n| (format!("noisy-{n}"), noisy_rate));
        let tenants = quiet
            .chain(noisy)
            .zip(1..)
            .map(|((name, rate), seed)| tenant(server, name, rate, seed, self));
        futures::future::try_join_all(tenants).await
    }
}

async fn tenant(
    server: SocketAddr,
    tenant: String,
    rate: f64,
    seed: u64,
    flood: Flood,
) -> Result<Outcome, BoxError> {
    let end = Instant::now() + flood.length;
    let mut connector = HttpConnector::new();
    connector.set_nodelay(true);
    let client = Client::builder(TokioExecutor::new()).http2_only(true).build(connector);
    let (mut random, mut next, mut answers) =
        (fastrand::Rng::with_seed(seed), Instant::now(), JoinSet::new());
    while next < end {
        sleep_until(next).await;
        next += Duration::from_secs_f64(-(1.0 - random.f64()).ln() / rate);
        let request = Request::get(format!("http://{server}/"))
            .header("x-tenant", &tenant)
            .body(Body::empty())?;
        let (sent, response) = (Instant::now(), timeout(flood.patience, client.request(request)));
        answers.spawn(async move {
            // A server may close a connection on which very many requests were cancelled.
            let response = response.await.ok()?.ok()?;
            response.status().is_success().then(|| (sent, Instant::now()))
        });
    }

    let mut outcome =
        Outcome { tenant, sent: answers.len(), latencies: Vec::new(), served_in_time: 0 };
    for (sent, answered) in answers.join_all().await.into_iter().flatten() {
        outcome.latencies.push(answered - sent);
        outcome.served_in_time += usize::from(answered <= end);
    }
    outcome.latencies.sort();
    Ok(outcome)
}

impl Outcome {
    pub const HEADING: &str = "  served      p50      p99";

    /// All of `outcomes` as one.
    pub fn total(outcomes: &[Self]) -> Self {
        let mut latencies: Vec<_> = outcomes.iter().flat_map(|one| one.latencies.clone()).collect();
        latencies.sort();
        Self {
            tenant: "total".into(),
            sent: outcomes.iter().map(|one| one.sent).sum(),
            latencies,
            served_in_time: outcomes.iter().map(|one| one.served_in_time).sum(),
        }
    }
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:>7.1}%", 100.0 * self.latencies.len() as f64 / self.sent as f64)?;
        [50, 99].into_iter().try_for_each(|percentile| {
            match self.latencies.get(self.latencies.len() * percentile / 100) {
                Some(latency) => write!(f, "{:>6} ms", latency.as_millis()),
                None => write!(f, "{:>9}", "-"),
            }
        })
    }
}

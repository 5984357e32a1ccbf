//! The clients: one HTTP/2 connection for each tenant, sending at random times whatever the answers.

use std::fmt;
use std::net::SocketAddr;
use std::time::Duration;

use axum::body::Body;
use axum::http::Request;
use hyper_util::client::legacy::{Client, connect::HttpConnector};
use hyper_util::rt::TokioExecutor;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until};
use tower::BoxError;

/// Requests a second from all noisy tenants together, and from each quiet one.
pub const NOISY_RATE: f64 = 4000.0;
pub const QUIET_RATE: f64 = 20.0;

pub struct Outcome {
    pub tenant: String,
    pub sent: usize,
    /// Of the requests that were served, sorted.
    pub latencies: Vec<Duration>,
    /// How many were served before the flood ended.
    pub served_in_time: usize,
}

/// Reports on the quiet tenants, and then the noisy ones.
pub async fn run(
    server: SocketAddr,
    noisy: usize,
    length: Duration,
) -> Result<Vec<Outcome>, BoxError> {
    let quiet = (1..=4).map(|n| (format!("quiet-{n}"), QUIET_RATE));
    let noisy = (1..=noisy).map(|n| (format!("noisy-{n}"), NOISY_RATE / noisy as f64));
    let end = Instant::now() + length;
    let tenants = quiet
        .chain(noisy)
        .zip(1..)
        .map(|((name, rate), seed)| tenant(server, name, rate, seed, end));
    futures::future::try_join_all(tenants).await
}

async fn tenant(
    server: SocketAddr,
    tenant: String,
    rate: f64,
    seed: u64,
    end: Instant,
) -> Result<Outcome, BoxError> {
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
        let (sent, response) = (Instant::now(), client.request(request));
        answers.spawn(async move {
            response.await.map(|response| (response.status(), sent, Instant::now()))
        });
    }

    let mut outcome =
        Outcome { tenant, sent: answers.len(), latencies: Vec::new(), served_in_time: 0 };
    for answer in answers.join_all().await {
        let (status, sent, answered) = answer?;
        if status.is_success() {
            outcome.latencies.push(answered - sent);
            outcome.served_in_time += usize::from(answered <= end);
        }
    }
    outcome.latencies.sort();
    Ok(outcome)
}

impl Outcome {
    pub const HEADING: &str = "  served      p50      p99";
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

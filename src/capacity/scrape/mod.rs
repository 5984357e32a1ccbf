//! Reads engines' reports from their Prometheus endpoints.

mod error;
mod metrics;
mod text;

use std::collections::HashMap;
use std::error::Error;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::{HeaderMap, HeaderName, HeaderValue, Request, Uri};
use http_body_util::{BodyExt, Empty, LengthLimitError, Limited};
use hyper_rustls::{ConfigBuilderExt, HttpsConnector, HttpsConnectorBuilder};
use hyper_util::client::legacy::{Client, connect::HttpConnector};
use hyper_util::rt::TokioExecutor;
use rustls::{ClientConfig, RootCertStore};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::{MissedTickBehavior, interval, timeout};

pub use self::error::ScrapeError;
pub use self::metrics::EngineMetrics;
use super::{EngineReport, Engines};
use crate::telemetry::scrape as telemetry;

type HttpClient = Client<HttpsConnector<HttpConnector>, Empty<Bytes>>;

/// Keeps [`Engines`] up to date from each replica's Prometheus endpoint. Needs the `scrape` feature.
///
/// Each URL has a task of its own, so one that is slow, dead or garbled affects no other: its report
/// only goes stale. `https` is checked against the system's root certificates.
///
/// ```
/// use tokio::sync::watch;
/// use tower_fair_admission::capacity::{Engines, Scraper};
///
/// # #[tokio::main(flavor = "current_thread")] async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// let engines = Engines::new();
/// // Keep the sender to change the list as replicas come and go.
/// let (_replicas, urls) = watch::channel(vec!["http://127.0.0.1:8000/metrics".parse()?]);
/// let scraping = Scraper::new(engines.clone()).run(urls); // Spawn it.
/// # Ok(()) }
/// ```
#[derive(Clone)]
#[must_use = "a scraper does nothing until it is run"]
pub struct Scraper {
    engines: Engines,
    metrics: EngineMetrics,
    interval: Duration,
    timeout: Duration,
    max_bytes: usize,
    headers: HeaderMap,
}

impl Scraper {
    /// A scraper of any engine that [`EngineMetrics`] knows.
    pub fn new(engines: Engines) -> Self {
        Self {
            engines,
            metrics: EngineMetrics::default(),
            interval: Duration::from_millis(500),
            timeout: Duration::from_secs(2),
            max_bytes: 4 << 20,
            headers: HeaderMap::new(),
        }
    }

    /// Sets which gauges to read.
    pub fn metrics(mut self, metrics: EngineMetrics) -> Self {
        self.metrics = metrics;
        self
    }

    /// Sets the time between scrapes of a replica, from 10 ms to an hour. The default is 500 ms.
    pub fn interval(mut self, interval: Duration) -> Self {
        self.interval = interval.clamp(Duration::from_millis(10), Duration::from_secs(3600));
        self
    }

    /// Sets how long one scrape may take, from connecting to its last byte. The default is 2 s.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = timeout;
        self
    }

    /// Sets the size of the largest page that is read. The default is 4 MiB.
    pub fn max_bytes(mut self, bytes: usize) -> Self {
        self.max_bytes = bytes;
        self
    }

    /// Sends a header with each scrape, such as `Authorization`.
    pub fn header(mut self, name: HeaderName, value: HeaderValue) -> Self {
        self.headers.append(name, value);
        self
    }

    /// Scrapes whatever `urls` lists. Each URL is a replica, which is removed when it leaves the
    /// list. If the sender is dropped, the last list stays. It never completes.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future stops all scraping, and the reports go stale.
    pub async fn run(self, mut urls: watch::Receiver<Vec<Uri>>) {
        let (scraper, client) = (Arc::new(self), client());
        let mut tasks: HashMap<Uri, JoinSet<()>> = HashMap::new();
        loop {
            let listed = urls.borrow_and_update().clone();
            let mut unlisted = std::mem::take(&mut tasks);
            for url in listed {
                tasks.entry(url).or_insert_with_key(|url| {
                    unlisted.remove(url).unwrap_or_else(|| {
                        scraper.engines.add(url.to_string());
                        JoinSet::from_iter([scraper.clone().follow(client.clone(), url.clone())])
                    })
                });
            }
            for (url, mut task) in unlisted {
                // Awaited, or a last report could put the replica back.
                task.shutdown().await;
                scraper.engines.remove(url.to_string());
            }
            if urls.changed().await.is_err() {
                return std::future::pending().await;
            }
        }
    }

    async fn follow(self: Arc<Self>, client: HttpClient, url: Uri) {
        let (mut ticks, mut is_failing) = (interval(self.interval), false);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            ticks.tick().await;
            let outcome =
                timeout(self.timeout, self.scrape(&client, &url)).await.unwrap_or_else(|_| {
                    Err(ScrapeError::new(
                        "timeout",
                        format!("no whole answer in {:?}", self.timeout),
                    ))
                });
            match &outcome {
                Ok(report) => self.engines.report(url.to_string(), *report),
                Err(error) => telemetry::count_failure(error.cause),
            }
            if outcome.is_err() != std::mem::replace(&mut is_failing, outcome.is_err()) {
                telemetry::log_change(&url, outcome.err());
            }
        }
    }

    async fn scrape(&self, client: &HttpClient, url: &Uri) -> Result<EngineReport, ScrapeError> {
        let mut request = Request::new(Empty::new());
        (*request.uri_mut(), *request.headers_mut()) = (url.clone(), self.headers.clone());
        let response = client.request(request).await.map_err(|error| unreachable(&error))?;
        if !response.status().is_success() {
            return Err(ScrapeError::new(
                "status",
                format!("the answer was {}", response.status()),
            ));
        }
        match Limited::new(response.into_body(), self.max_bytes).collect().await {
            Ok(page) => self.metrics.parse(&String::from_utf8_lossy(&page.to_bytes())),
            Err(error) if error.is::<LengthLimitError>() => Err(ScrapeError::new(
                "too_large",
                format!("the page is over {} bytes", self.max_bytes),
            )),
            Err(error) => Err(unreachable(&*error)),
        }
    }
}

fn unreachable(error: &(dyn Error + 'static)) -> ScrapeError {
    let chain = std::iter::successors(Some(error), |&error| error.source());
    ScrapeError::new("connection", chain.map(ToString::to_string).collect::<Vec<_>>().join(": "))
}

/// It names its cryptography, so that it neither needs nor sets the process's default.
fn client() -> HttpClient {
    let tls = ClientConfig::builder_with_provider(Arc::new(
        rustls::crypto::aws_lc_rs::default_provider(),
    ))
    .with_safe_default_protocol_versions()
    .expect("its own provider supports the default versions of TLS");
    // A machine without root certificates can still scrape plain HTTP.
    let tls = tls
        .clone()
        .with_native_roots()
        .unwrap_or_else(|_| tls.with_root_certificates(RootCertStore::empty()));
    let connector = HttpsConnectorBuilder::new()
        .with_tls_config(tls.with_no_client_auth())
        .https_or_http()
        .enable_http1();
    Client::builder(TokioExecutor::new()).build(connector.build())
}

/// Without the headers, which may hold a secret.
impl fmt::Debug for Scraper {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Scraper")
            .field("interval", &self.interval)
            .field("timeout", &self.timeout)
            .field("max_bytes", &self.max_bytes)
            .finish_non_exhaustive()
    }
}

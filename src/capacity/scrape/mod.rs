//! Reads engines' reports from their Prometheus endpoints.

mod client;
mod error;
mod metrics;
mod target;
mod text;

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use http::{HeaderMap, HeaderName, HeaderValue, Uri};
use rustls::RootCertStore;
use rustls::pki_types::{CertificateDer, pem::PemObject};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::{MissedTickBehavior, interval, timeout};

use self::client::{Client, Settings};
pub use self::error::ScrapeError;
pub use self::metrics::EngineMetrics;
use self::target::{Target, resolve_in_origin};
use super::{EngineReport, Engines};
use crate::telemetry::scrape as telemetry;

/// Keeps [`Engines`] up to date from each replica's Prometheus endpoint. Needs the `scrape` feature.
///
/// Each URL has a task of its own, so one that is slow, dead or garbled affects no other: its report
/// only goes stale. A URL's user and password are sent as basic authentication, and never logged.
/// Redirects are followed within the URL's origin.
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
    settings: Settings,
}

impl Scraper {
    /// A scraper of any engine that [`EngineMetrics`] knows.
    pub fn new(engines: Engines) -> Self {
        Self {
            engines,
            metrics: EngineMetrics::default(),
            interval: Duration::from_millis(500),
            timeout: Duration::from_secs(2),
            settings: Settings { headers: HeaderMap::new(), max_bytes: 4 << 20, roots: None },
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
        self.settings.max_bytes = bytes;
        self
    }

    /// Sends a header with each scrape, such as `Authorization`.
    pub fn header(mut self, name: HeaderName, value: HeaderValue) -> Self {
        self.settings.headers.append(name, value);
        self
    }

    /// Checks the certificates of `https` replicas against these roots, in PEM, instead of the system's.
    ///
    /// # Errors
    ///
    /// If there is no certificate, or one cannot be read.
    pub fn root_certificates(mut self, pem: impl AsRef<[u8]>) -> Result<Self, ScrapeError> {
        let invalid = |cause: &dyn fmt::Display| {
            ScrapeError::new("roots", format!("cannot read the root certificates: {cause}"))
        };
        let mut roots = RootCertStore::empty();
        for certificate in CertificateDer::pem_slice_iter(pem.as_ref()) {
            roots
                .add(certificate.map_err(|error| invalid(&error))?)
                .map_err(|error| invalid(&error))?;
        }
        if roots.is_empty() {
            return Err(invalid(&"there is no `BEGIN CERTIFICATE` section"));
        }
        self.settings.roots = Some(roots);
        Ok(self)
    }

    /// Scrapes whatever `urls` lists. Each URL is a replica, which is removed when it leaves the
    /// list. If the sender is dropped, the last list stays. It never completes.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future stops all scraping, and the reports go stale.
    pub async fn run(self, mut urls: watch::Receiver<Vec<Uri>>) {
        let client = Arc::new(Client::new(self.settings.clone()));
        let scraper = Arc::new(self);
        let mut tasks: HashMap<Uri, JoinSet<()>> = HashMap::new();
        loop {
            let listed = urls.borrow_and_update().clone();
            let mut unlisted = std::mem::take(&mut tasks);
            for url in listed {
                tasks.entry(url).or_insert_with_key(|url| {
                    unlisted.remove(url).unwrap_or_else(|| {
                        let target = Target::new(url);
                        scraper.engines.add(target.url.to_string());
                        JoinSet::from_iter([scraper.clone().follow(client.clone(), target)])
                    })
                });
            }
            for (url, mut task) in unlisted {
                // Awaited, or a last report could put the replica back.
                task.shutdown().await;
                scraper.engines.remove(Target::new(&url).url.to_string());
            }
            if urls.changed().await.is_err() {
                return std::future::pending().await;
            }
        }
    }

    async fn follow(self: Arc<Self>, client: Arc<Client>, target: Target) {
        let (mut ticks, mut is_failing) = (interval(self.interval), false);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            ticks.tick().await;
            let outcome =
                timeout(self.timeout, self.scrape(&client, &target)).await.unwrap_or_else(|_| {
                    Err(ScrapeError::new(
                        "timeout",
                        format!("no whole answer in {:?}", self.timeout),
                    ))
                });
            match &outcome {
                Ok(report) => self.engines.report(target.url.to_string(), *report),
                Err(error) => telemetry::count_failure(error.cause),
            }
            if outcome.is_err() != std::mem::replace(&mut is_failing, outcome.is_err()) {
                telemetry::log_change(&target.url, outcome.err());
            }
        }
    }

    async fn scrape(&self, client: &Client, target: &Target) -> Result<EngineReport, ScrapeError> {
        let page = client.get(target, target.url.clone()).await?;
        // TGI's page is empty until its first request, but so may be that of any other server.
        if let Some(url) =
            page.trim().is_empty().then(|| resolve_in_origin(&target.url, "info")).flatten()
        {
            if client
                .get(target, url)
                .await
                .is_ok_and(|info| info.contains("text-generation-router"))
            {
                return Ok(EngineReport::new());
            }
        }
        self.metrics.parse(&page)
    }
}

/// Without the headers, which may hold a secret.
impl fmt::Debug for Scraper {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Scraper")
            .field("interval", &self.interval)
            .field("timeout", &self.timeout)
            .field("max_bytes", &self.settings.max_bytes)
            .finish_non_exhaustive()
    }
}

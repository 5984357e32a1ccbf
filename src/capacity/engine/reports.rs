//! What engines say about their load, and where it is left for the controller.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use tokio::time::Instant;

/// The load of one replica of an LLM engine.
///
/// ```
/// use tower_fair_admission::capacity::EngineReport;
///
/// let report = EngineReport::new().running(48).waiting(2).kv_cache_use(0.93).limit(256);
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[must_use]
pub struct EngineReport {
    pub(in crate::capacity) running: usize,
    pub(in crate::capacity) waiting: usize,
    pub(in crate::capacity) deferred: usize,
    pub(in crate::capacity) kv_cache_use: Option<f64>,
    pub(in crate::capacity) limit: Option<usize>,
}

impl EngineReport {
    /// The report of an idle engine.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets how many requests are in the engine's batch.
    pub fn running(mut self, requests: usize) -> Self {
        self.running = requests;
        self
    }

    /// Sets how many are in the engine's own queue, waiting for room in the batch.
    pub fn waiting(mut self, requests: usize) -> Self {
        self.waiting = requests;
        self
    }

    /// Sets how many more wait for something other than room, such as a place for their LoRA adapter.
    /// They hold slots, and are no sign of overload.
    pub fn deferred(mut self, requests: usize) -> Self {
        self.deferred = requests;
        self
    }

    /// Sets the part of the KV cache that is in use. It is clamped to `0..=1`, and ignored if NaN.
    pub fn kv_cache_use(mut self, part: f64) -> Self {
        self.kv_cache_use = (!part.is_nan()).then(|| part.clamp(0.0, 1.0));
        self
    }

    /// Sets the most that the engine will run at once. Zero is taken for unknown.
    pub fn limit(mut self, requests: usize) -> Self {
        self.limit = (requests > 0).then_some(requests);
        self
    }
}

/// The replicas behind one partition, and the latest report of each. Clones share them.
///
/// Feed it from anywhere, or with the `Scraper` of the feature `scrape`. See [`EngineController`](super::EngineController).
#[derive(Clone, Debug, Default)]
pub struct Engines {
    replicas: Arc<Mutex<Replicas>>,
}

pub(super) type Replicas = BTreeMap<String, Option<Received>>;

#[derive(Clone, Copy, Debug)]
pub(super) struct Received {
    pub(super) report: EngineReport,
    pub(super) at: Instant,
}

impl Engines {
    /// None yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a replica that has not reported yet, so that its silence counts.
    pub fn add(&self, replica: impl AsRef<str>) {
        self.replicas().entry(replica.as_ref().to_owned()).or_default();
    }

    /// Records a replica's load as of now, and adds the replica if it is new.
    pub fn report(&self, replica: impl AsRef<str>, report: EngineReport) {
        let received = Received { report, at: Instant::now() };
        self.replicas().insert(replica.as_ref().to_owned(), Some(received));
    }

    /// Forgets a replica, and takes its part out of the ceiling.
    pub fn remove(&self, replica: impl AsRef<str>) {
        self.replicas().remove(replica.as_ref());
    }

    pub(super) fn replicas(&self) -> MutexGuard<'_, Replicas> {
        self.replicas.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

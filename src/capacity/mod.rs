//! Controllers that find a partition's ceiling, and move it as the backend changes.
//!
//! | The backend | Use |
//! |---|---|
//! | is anything that gets slower when it has too much to do | [`adaptive`](crate::PolicyBuilder::adaptive), or [`LatencyController`] |
//! | is a set of LLM engines that report their load | [`EngineController`] |
//! | tells you in some other way | your own [`Controller`] |
//!
//! ```
//! use tokio::sync::watch;
//! use tower_fair_admission::capacity::LatencyController;
//! use tower_fair_admission::{Admission, CapacityRevision, PartitionPolicy, Policy};
//!
//! # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! // The static capacity is the most that the controller may choose.
//! let policy = Policy::builder().partition("api", PartitionPolicy::new(512)).build()?;
//!
//! let (ceilings, feed) = watch::channel(CapacityRevision::new());
//! let admission = Admission::with_feed(policy, feed)?;
//! tokio::spawn(admission.control("api", LatencyController::new(), ceilings)?);
//! # Ok(()) }
//! ```

mod control;
mod controller;
mod engine;
mod latency;
#[cfg(feature = "scrape-no-provider")]
mod scrape;

pub use self::control::ControlLoop;
pub use self::controller::{Controller, Observation};
pub use self::engine::{EngineController, EngineReport, Engines};
pub use self::latency::LatencyController;
#[cfg(feature = "scrape-no-provider")]
pub use self::scrape::{EngineMetrics, ScrapeError, Scraper};
pub use crate::decision::Decision;

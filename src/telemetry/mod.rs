//! Every metric name and tracing event. Nothing here may be called with a partition's lock held.

#[cfg(feature = "fleet-no-provider")]
pub(crate) mod fleet;
#[cfg(feature = "llm")]
pub(crate) mod llm;
pub(crate) mod log;
mod named;
mod names;
mod register;
#[cfg(feature = "scrape-no-provider")]
pub(crate) mod scrape;
mod series;
pub(crate) mod span;
#[cfg(feature = "metrics-024")]
mod v024;

pub(crate) use named::NamedSeries;
pub(crate) use series::PartitionSeries;

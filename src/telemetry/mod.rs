//! Every metric name and tracing event. Nothing here may be called with a partition's lock held.

pub(crate) mod log;
mod names;
mod series;

pub(crate) use series::{NamedSeries, PartitionSeries};

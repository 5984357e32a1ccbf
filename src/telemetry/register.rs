//! Registers a metric's series with the recorder. A series whose registration panics records nothing.

use metrics::{Counter, Gauge, Histogram, Label};

use super::names::Metric;
use crate::unwind::contain;

/// The labels that every series of a partition has.
#[derive(Clone)]
pub(super) struct PartitionLabels(pub(super) [Label; 2]);

impl PartitionLabels {
    pub(super) fn with(&self, more: &[(&'static str, &str)]) -> Vec<Label> {
        let more = more.iter().map(|&(key, value)| Label::new(key, value.to_owned()));
        self.0.iter().cloned().chain(more).collect()
    }
}

impl Metric {
    pub(super) fn counter(&self, labels: Vec<Label>) -> Counter {
        let register = || {
            metrics::describe_counter!(self.name, self.unit, self.description);
            let counter = metrics::counter!(self.name, labels.clone());
            #[cfg(feature = "metrics-024")]
            let counter = super::v024::counter(counter, self, &labels);
            // An exporter that drops idle series takes this for activity.
            counter.increment(0);
            counter
        };
        contain(register).unwrap_or_else(Counter::noop)
    }

    pub(super) fn gauge(&self, labels: Vec<Label>) -> Gauge {
        let register = || {
            metrics::describe_gauge!(self.name, self.unit, self.description);
            let gauge = metrics::gauge!(self.name, labels.clone());
            #[cfg(feature = "metrics-024")]
            let gauge = super::v024::gauge(gauge, self, &labels);
            gauge
        };
        contain(register).unwrap_or_else(Gauge::noop)
    }

    pub(super) fn histogram(&self, labels: Vec<Label>) -> Histogram {
        let register = || {
            metrics::describe_histogram!(self.name, self.unit, self.description);
            let histogram = metrics::histogram!(self.name, labels.clone());
            #[cfg(feature = "metrics-024")]
            let histogram = super::v024::histogram(histogram, self, &labels);
            histogram
        };
        contain(register).unwrap_or_else(Histogram::noop)
    }
}

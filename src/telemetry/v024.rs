//! Reports to version 0.24 of the `metrics` facade too. Each version has a recorder of its own.

use std::sync::Arc;

use metrics::{Counter, CounterFn, Gauge, GaugeFn, Histogram, HistogramFn, Label};
use metrics_024 as old;

use super::names::Metric;

/// One series in each version.
struct Both<New, Old>(New, Old);

fn convert(metric: &Metric, labels: &[Label]) -> (old::Unit, Vec<old::Label>) {
    let label = |label: &Label| old::Label::new(label.key().to_owned(), label.value().to_owned());
    let unit = old::Unit::from_string(metric.unit.as_str()).unwrap_or(old::Unit::Count);
    (unit, labels.iter().map(label).collect())
}

pub(super) fn counter(new: Counter, metric: &Metric, labels: &[Label]) -> Counter {
    let (unit, labels) = convert(metric, labels);
    old::describe_counter!(metric.name, unit, metric.description);
    Counter::from_arc(Arc::new(Both(new, old::counter!(metric.name, labels))))
}

pub(super) fn gauge(new: Gauge, metric: &Metric, labels: &[Label]) -> Gauge {
    let (unit, labels) = convert(metric, labels);
    old::describe_gauge!(metric.name, unit, metric.description);
    Gauge::from_arc(Arc::new(Both(new, old::gauge!(metric.name, labels))))
}

pub(super) fn histogram(new: Histogram, metric: &Metric, labels: &[Label]) -> Histogram {
    let (unit, labels) = convert(metric, labels);
    old::describe_histogram!(metric.name, unit, metric.description);
    Histogram::from_arc(Arc::new(Both(new, old::histogram!(metric.name, labels))))
}

macro_rules! forward {
    ($($method:ident($value:ty)),*) => {$(
        fn $method(&self, value: $value) {
            self.0.$method(value);
            self.1.$method(value);
        }
    )*};
}

impl CounterFn for Both<Counter, old::Counter> {
    forward!(increment(u64), absolute(u64));
}

impl GaugeFn for Both<Gauge, old::Gauge> {
    forward!(increment(f64), decrement(f64), set(f64));
}

impl HistogramFn for Both<Histogram, old::Histogram> {
    forward!(record(f64));
}

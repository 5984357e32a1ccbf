//! Factors that scale tenants' and groups' weights, for when part of their traffic is served elsewhere.

use crate::name::{Name, NameMap};
use crate::weight::Weight;

/// A name that is not listed keeps its whole weight.
#[derive(Clone, Default)]
pub(crate) struct WeightFactors {
    pub(crate) tenants: NameMap<f64>,
    pub(crate) groups: NameMap<f64>,
}

pub(super) fn scale(weight: Weight, factors: &NameMap<f64>, name: &Name) -> Weight {
    factors.get(name).and_then(|factor| Weight::clamped(weight.get() * factor)).unwrap_or(weight)
}

//! Judges figures by their worst seed.

use std::collections::HashMap;

use crate::bed::Scenario;
use crate::support::seeds;

/// Collects the figures that miss their bounds, so that one run shows them all.
#[derive(Default)]
pub struct Misses(Vec<String>);

impl Misses {
    /// One run for each seed, to take several figures from.
    pub fn runs<T>(run: impl Fn(u64) -> T) -> HashMap<u64, T> {
        seeds(1).map(|seed| (seed, run(seed))).collect()
    }

    pub fn at_least(&mut self, least: f64, what: &str, figure: impl Fn(u64) -> f64) {
        let figures = seeds(1).map(|seed| (figure(seed), seed));
        let (worst, seed) = figures.min_by(|a, b| a.0.total_cmp(&b.0)).unwrap();
        let line = format!("{what}: {:.3} at seed {seed}", worst.abs());
        println!("{line}");
        self.0.extend((worst < least || worst.is_nan()).then_some(line));
    }

    pub fn at_most(&mut self, most: f64, what: &str, figure: impl Fn(u64) -> f64) {
        self.at_least(-most, what, |seed| -figure(seed));
    }

    pub fn goodput(&mut self, least: f64, what: &str, scenario: &Scenario) {
        self.at_least(least, what, |seed| scenario.goodput(&scenario.run_auto(seed)));
    }

    #[track_caller]
    pub fn assert_none(self) {
        assert!(self.0.is_empty(), "{:#?}", self.0);
    }
}

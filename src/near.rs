//! Comparison of floating-point figures in the components' tests.

/// The tolerance allows for figures that pass through an `f32`.
#[track_caller]
pub(crate) fn assert_near(actual: f64, expected: f64) {
    let is_near = actual == expected || (actual - expected).abs() < 1e-4 * actual.abs().max(1.0);
    assert!(is_near, "{actual} is not {expected}");
}

//! A weight that is known to be in range.

/// A share of service relative to other weights, within `MIN..=MAX`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Weight(f32);

impl Weight {
    pub(crate) const ONE: Self = Self(1.0);
    const MIN: f64 = 1e-6;
    const MAX: f64 = 1e6;
    pub(crate) const ALLOWED: &str = "a number from 0.000001 to 1000000";

    /// For a policy, which is refused if a weight is out of range.
    pub(crate) fn checked(value: f64) -> Option<Self> {
        (Self::MIN..=Self::MAX).contains(&value).then_some(Self(value as f32))
    }

    /// For a ticket, whose odd values are never an error.
    pub(crate) fn clamped(value: f64) -> Option<Self> {
        (value.is_finite() && value > 0.0).then(|| Self(value.clamp(Self::MIN, Self::MAX) as f32))
    }

    /// The shortest decimal that reads back as this weight.
    #[cfg(feature = "config")]
    pub(crate) fn as_written(self) -> f64 {
        self.0.to_string().parse().unwrap_or(self.get())
    }

    #[inline]
    pub(crate) fn get(self) -> f64 {
        f64::from(self.0)
    }
}

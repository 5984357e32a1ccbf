//! What a controller concludes at one step.

/// A [controller](crate::capacity::Controller)'s ceiling, and why.
///
/// The reason becomes a metric label, so take it from a small set of words in snake case.
///
/// ```
/// use tower_fair_admission::capacity::Decision;
///
/// let decision = Decision::new(16, "pool_size");
/// assert_eq!((decision.ceiling(), decision.reason()), (Some(16), "pool_size"));
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct Decision {
    ceiling: Option<usize>,
    reason: &'static str,
}

impl Decision {
    /// Sets a total ceiling.
    pub fn new(ceiling: usize, reason: &'static str) -> Self {
        Self { ceiling: Some(ceiling), reason }
    }

    /// Withdraws the ceiling, so that the policy's [`Fallback`](crate::Fallback) applies.
    pub fn fallback(reason: &'static str) -> Self {
        Self { ceiling: None, reason }
    }

    /// The ceiling, or `None` for the fallback.
    pub fn ceiling(&self) -> Option<usize> {
        self.ceiling
    }

    /// Why.
    pub fn reason(&self) -> &'static str {
        self.reason
    }
}

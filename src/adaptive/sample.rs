//! What the limiter is told about single requests. Times are in seconds.

/// How the timing of a request ends. The first ending wins.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) enum Ending {
    Responded,
    Overloaded,
    /// The service gave an error that nobody has called overload.
    Failed,
    /// The client gave up, so all that is known is that the answer would have taken longer.
    HungUp,
    /// The request did no work, or says nothing about the backend.
    #[default]
    Void,
}

/// A request that is timed. The limiter hears of it when it starts, and again when it ends.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Sample {
    pub(crate) start: f64,
    /// Tells apart samples that start at the same time.
    pub(crate) serial: u32,
    /// A hash of the tenant's name.
    pub(crate) tenant: u32,
    pub(crate) end: Option<End>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct End {
    pub(crate) latency: f32,
    pub(crate) ending: Ending,
}

impl Sample {
    /// The latency, or the least that it can still be.
    pub(super) fn age(&self, now: f64) -> f64 {
        self.end.map_or(now - self.start, |end| end.latency.into())
    }

    pub(super) fn is_answered(&self) -> bool {
        self.ending() == Some(Ending::Responded)
    }

    pub(super) fn ending(&self) -> Option<Ending> {
        self.end.map(|end| end.ending)
    }
}

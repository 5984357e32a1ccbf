//! What the limiter is told: single requests, and the state of the partition.

use std::time::Duration;

/// How the timing of a request ends. The first ending wins.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) enum Ending {
    Responded,
    Overloaded,
    /// The service gave an error that nobody has called overload.
    Failed,
    /// The client gave up, so all that is known is that the answer would have taken longer.
    HungUp,
    /// It did no work, or says nothing about the backend.
    #[default]
    Void,
}

/// One request that has ended.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Sample {
    /// When it was granted its slot, on the clock of `Reading::now`.
    pub(crate) start: f64,
    /// In seconds: its time in the service, and before that in the queue.
    pub(crate) latency: f32,
    pub(crate) waited: f32,
    /// A hash of its tenant, route and lane. Requests of one kind are compared with each other.
    pub(crate) kind: u32,
    /// How many were in flight when it began, and whether that was all that the ceiling allowed.
    pub(crate) in_flight: u32,
    pub(crate) was_full: bool,
    pub(crate) ending: Ending,
}

/// The latest samples, oldest first. More than this between two steps would add little.
#[derive(Clone, Copy)]
pub(crate) struct Samples {
    items: [Sample; Self::MAX],
    len: usize,
}

impl Samples {
    pub(crate) const MAX: usize = 128;

    pub(crate) fn as_slice(&self) -> &[Sample] {
        &self.items[..self.len]
    }
}

impl FromIterator<Sample> for Samples {
    fn from_iter<I: IntoIterator<Item = Sample>>(samples: I) -> Self {
        let mut items = [Sample::default(); Self::MAX];
        let len = items.iter_mut().zip(samples).map(|(item, sample)| *item = sample).count();
        Self { items, len }
    }
}

impl std::fmt::Debug for Samples {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} samples", self.len)
    }
}

/// A partition at one step.
pub(crate) struct Reading<'a> {
    /// In seconds since `origin`, which is a time since the Unix epoch.
    pub(crate) now: f64,
    pub(crate) origin: Duration,
    /// The most that the ceiling can be, whatever the limiter says.
    pub(crate) capacity: usize,
    pub(crate) in_flight: usize,
    pub(crate) queued: usize,
    pub(crate) queue_budget: usize,
    /// In observe mode no ceiling has any effect.
    pub(crate) is_observing: bool,
    pub(crate) samples: &'a [Sample],
}

#[cfg(test)]
impl Sample {
    pub(super) fn answer(latency: f32) -> Self {
        Self { latency, ending: Ending::Responded, ..Self::default() }
    }
}

#[cfg(test)]
impl Reading<'_> {
    /// One request runs, one waits, and none has ended.
    pub(super) fn at(now: f64) -> Self {
        let (origin, capacity) = (Duration::ZERO, usize::MAX);
        let (in_flight, queued, queue_budget) = (1, 1, 1024);
        Self {
            now,
            origin,
            capacity,
            in_flight,
            queued,
            queue_budget,
            is_observing: false,
            samples: &[],
        }
    }
}

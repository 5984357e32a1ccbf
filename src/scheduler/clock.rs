//! Time as a value. The scheduler knows only what it was last told.

use std::time::Duration;

use super::store::Key;

/// Recent figures halve this often.
pub(super) const HALF_LIFE: Duration = Duration::from_secs(10);

/// Nanoseconds since the partition was made.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Time(u64);

impl Time {
    pub(crate) const ZERO: Self = Self(0);
    pub(crate) const NEVER: Self = Self(u64::MAX);
    pub(super) const LAST_BEFORE_NEVER: Self = Self(u64::MAX - 1);

    pub(crate) fn plus(self, duration: Duration) -> Self {
        let whole = duration.as_secs().saturating_mul(1_000_000_000);
        Self(self.0.saturating_add(whole).saturating_add(duration.subsec_nanos().into()))
    }

    pub(super) fn minus(self, duration: Duration) -> Self {
        Self(self.0.saturating_sub(Self::ZERO.plus(duration).0))
    }

    /// The earliest time after this one.
    pub(super) fn next(self) -> Self {
        Self(self.0.saturating_add(1))
    }

    pub(crate) fn since(self, earlier: Self) -> Duration {
        Duration::from_nanos(self.nanos_since(earlier))
    }

    /// The time since the partition was made.
    pub(crate) fn seconds(self) -> f64 {
        self.0 as f64 * 1e-9
    }

    pub(super) fn nanos_since(self, earlier: Self) -> u64 {
        self.0.saturating_sub(earlier.0)
    }

    pub(super) fn seconds_since(self, earlier: Self) -> f32 {
        self.nanos_since(earlier) as i64 as f32 * 1e-9
    }
}

/// A request's time in the queue, in nanoseconds.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Wait(u64);

impl Wait {
    pub(super) fn between(arrival: Time, end: Time) -> Self {
        Self(end.nanos_since(arrival))
    }

    pub(super) fn after(self, arrival: Time) -> Time {
        Time(arrival.0 + self.0)
    }

    pub(crate) fn seconds(self) -> f32 {
        self.0 as i64 as f32 * 1e-9
    }

    /// In whole microseconds, which hides the nanoseconds that keep arrivals distinct.
    pub(crate) fn duration(self) -> Duration {
        Duration::from_micros(self.0.div_ceil(1000))
    }
}

impl Key for Time {
    const LAST: Self = Self::NEVER;

    fn precedes(&self, other: &Self) -> bool {
        self < other
    }
}

/// A count of half-lives.
#[derive(Clone, Copy, Default, PartialEq, PartialOrd)]
pub(super) struct Period(u32);

impl Period {
    pub(super) fn next(self) -> Self {
        Self(self.0.wrapping_add(1))
    }

    pub(super) fn since(self, earlier: Self) -> u32 {
        self.0.wrapping_sub(earlier.0)
    }

    /// The part of a figure from `earlier` that is left now.
    pub(super) fn fade(self, earlier: Self) -> f32 {
        1u32.checked_shl(self.since(earlier)).map_or(0.0, |divisor| 1.0 / divisor as f32)
    }
}

/// Invariant: the time never decreases, and `period` is the number of half-lives in it.
#[derive(Default)]
pub(super) struct Clock {
    now: Time,
    period: Period,
    period_end: Time,
    last_arrival: Time,
}

impl Clock {
    pub(super) fn now(&self) -> Time {
        self.now
    }

    pub(super) fn period(&self) -> Period {
        self.period
    }

    pub(super) fn advance(&mut self, now: Time) {
        self.now = self.now.max(now);
        if self.now >= self.period_end {
            let periods = (self.now.0 / HALF_LIFE.as_nanos() as u64) as u32;
            (self.period, self.period_end) =
                (Period(periods), Time::ZERO.plus(HALF_LIFE * (periods + 1)));
        }
    }

    pub(super) fn last_arrival(&self) -> Option<Time> {
        Some(self.last_arrival).filter(|&at| at > Time::ZERO)
    }

    /// Requests have come up to this time that were not stamped.
    pub(super) fn note_arrival(&mut self, time: Time) {
        self.last_arrival = self.last_arrival.max(time);
    }

    /// The time of an arrival, made later than any other's. It thereby gives the order of arrivals,
    /// and tells apart requests that reuse an index.
    pub(super) fn stamp_arrival(&mut self) -> Time {
        self.last_arrival = self.now.max(self.last_arrival.next());
        self.last_arrival
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn time_never_goes_back_and_arrivals_are_distinct() {
        let mut clock = Clock::default();
        clock.advance(Time::ZERO.plus(HALF_LIFE * 2));
        clock.advance(Time::ZERO);
        assert_eq!(clock.period().fade(Period::default()), 0.25);
        assert_eq!(clock.stamp_arrival(), Time::ZERO.plus(HALF_LIFE * 2));
        assert!(clock.stamp_arrival() > clock.now());
        assert_eq!(clock.now().plus(Duration::MAX), Time::NEVER);
    }
}

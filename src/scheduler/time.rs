//! Time as the scheduler knows it: what it was last told.

use std::time::Duration;

use super::recent::Period;

/// While requests come this fast and nobody waits, one reading of the clock serves many.
const BUSY_GAP: Duration = Duration::from_millis(1);
/// Odd, so that the readings fall on arrivals and releases alike.
pub(super) const SKIPPED_READINGS: u8 = 63;

/// Nanoseconds since the partition was made.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Time(u64);

impl Time {
    pub(crate) const ZERO: Self = Self(0);
    pub(crate) const NEVER: Self = Self(u64::MAX);

    #[inline]
    pub(crate) fn plus(self, duration: Duration) -> Self {
        Self(self.0.saturating_add(u64::try_from(duration.as_nanos()).unwrap_or(u64::MAX)))
    }

    #[inline]
    pub(crate) fn since(self, earlier: Self) -> Duration {
        Duration::from_nanos(self.0.saturating_sub(earlier.0))
    }

    #[inline]
    pub(super) fn seconds_since(self, earlier: Self) -> f32 {
        self.0.saturating_sub(earlier.0) as i64 as f32 / 1e9
    }

    /// How many whole periods of `seconds` have passed.
    #[inline]
    pub(super) fn periods(self, seconds: u64) -> u32 {
        (self.0 / (seconds * 1_000_000_000)) as u32
    }
}

#[derive(Default)]
pub(super) struct Clock {
    /// The last reading. It is always current while a request waits.
    pub(super) now: Time,
    readings_to_skip: u8,
    last_arrival: Time,
    /// Time passes for slot-time charges only while a request waits. So a request that starts and
    /// ends without contention needs no reading, and leaves no debt.
    contended_nanos: u64,
    contended_micros: u64,
    pub(super) period: Period,
    era: u64,
    era_is_used: bool,
}

impl Clock {
    /// Whether to take a reading that only the statistics need.
    #[inline]
    pub(super) fn is_due(&self) -> bool {
        self.readings_to_skip == 0
    }

    /// Only while no reading is due.
    #[inline]
    pub(super) fn skip_reading(&mut self) {
        self.readings_to_skip -= 1;
    }

    /// `contended` says whether a request has waited since the last reading.
    #[inline]
    pub(super) fn advance(&mut self, now: Time, contended: bool) {
        let elapsed = now.0.saturating_sub(self.now.0);
        if contended {
            self.contended_nanos += elapsed;
            self.contended_micros = self.contended_nanos / 1000;
        }
        let busy = u128::from(elapsed) < BUSY_GAP.as_nanos();
        self.readings_to_skip = if busy { SKIPPED_READINGS } else { 0 };
        self.now = self.now.max(now);
        self.period = Period::of(self.now);
    }

    /// The time of an arrival, nudged to be later than any other's, so that it also gives the
    /// order of arrivals and tells apart requests that reuse an index.
    #[inline]
    pub(super) fn stamp_arrival(&mut self) -> Time {
        self.last_arrival = self.now.max(Time(self.last_arrival.0.saturating_add(1)));
        self.last_arrival
    }

    /// In microseconds.
    #[inline]
    pub(super) fn contended_time(&self) -> u64 {
        self.contended_micros
    }

    /// The contended time at which the current era began.
    pub(super) fn era(&self) -> u64 {
        self.era
    }

    /// Debts can arise from now on, even if no time passes.
    pub(super) fn note_contention(&mut self) {
        self.era_is_used = true;
    }

    /// Voids every debt, without visiting any: each account notices when it is next touched.
    #[inline]
    pub(super) fn start_era(&mut self) {
        if std::mem::take(&mut self.era_is_used) {
            self.contended_nanos += 1000;
            self.contended_micros += 1;
            self.era = self.contended_micros;
        }
    }
}

//! One tenant's recent use, as counters with exponential decay.

use std::time::Duration;

use crate::scheduler::clock::{Clock, HALF_LIFE, Period, Time};

/// Slot time that accrued longer ago than this, unseen, is not recent.
const WINDOW_SECONDS: f32 = HALF_LIFE.as_secs_f32() * 1.5;

/// A reading of a tenant's recent use.
#[derive(Clone, Copy, Default)]
pub(crate) struct Consumption {
    used: f32,
    period: Period,
}

impl Consumption {
    pub(crate) fn recent(self) -> f64 {
        self.used.into()
    }

    /// What has been added since an earlier reading.
    #[cfg_attr(not(feature = "fleet-no-provider"), allow(dead_code))]
    pub(crate) fn since(self, earlier: Self) -> f64 {
        (self.used - earlier.used * self.period.fade(earlier.period)).into()
    }
}

/// Invariant: the counters are faded up to `period`, and `load` has accrued up to `updated_at`.
#[derive(Clone, Copy, Default)]
pub(crate) struct Usage {
    period: Period,
    /// In cost, or under slot time in microseconds times cost.
    used: f32,
    admitted: f32,
    waited_seconds: f32,
    /// A moving average over requests, which does not fade with time.
    hold_micros: f32,
    /// Under slot time, the summed cost of the running requests.
    load: u64,
    updated_at: Time,
}

impl Usage {
    /// Brings the counters up to date. Call it before any other change.
    pub(crate) fn update(&mut self, clock: &Clock) {
        self.fade_to(clock.period());
        if self.load > 0 {
            let seconds = clock.now().seconds_since(self.updated_at).min(WINDOW_SECONDS);
            self.used += self.load as i64 as f32 * seconds * 1e6;
        }
        self.updated_at = clock.now();
    }

    fn fade_to(&mut self, period: Period) {
        if self.period < period {
            let fade = period.fade(std::mem::replace(&mut self.period, period));
            self.used *= fade;
            self.admitted *= fade;
            self.waited_seconds *= fade;
        }
    }

    /// Adds the counters of requests that have ended.
    pub(crate) fn merge(&mut self, mut other: Self) {
        self.fade_to(other.period);
        other.fade_to(self.period);
        (self.used, self.admitted) = (self.used + other.used, self.admitted + other.admitted);
    }

    /// Adds the slot time of a request that was never part of the load.
    pub(crate) fn add_slot_time(&mut self, load: u64, seconds: f32) {
        self.used += load as i64 as f32 * (seconds.min(WINDOW_SECONDS) * 1e6 + 1.0);
    }

    pub(crate) fn has_admissions(&self) -> bool {
        self.admitted > 0.0
    }

    /// The period of the last update.
    pub(crate) fn period(&self) -> Period {
        self.period
    }

    pub(crate) fn add_load(&mut self, load: u64) {
        self.load += load;
    }

    /// The request counts for a microsecond more than it ran, so that instant requests show too.
    pub(crate) fn remove_load(&mut self, load: u64) {
        self.load -= load;
        self.used += load as i64 as f32;
    }

    pub(crate) fn add_cost(&mut self, change: i64) {
        self.used = (self.used + change as f32).max(0.0);
    }

    pub(crate) fn count_admission(&mut self, waited_seconds: f32) {
        self.admitted += 1.0;
        self.waited_seconds += waited_seconds;
    }

    pub(crate) fn observe_hold(&mut self, micros: u64) {
        let step = if self.hold_micros == 0.0 { 1.0 } else { 0.25 };
        self.hold_micros += (micros as i64 as f32 - self.hold_micros) * step;
    }

    pub(crate) fn used(&self) -> Consumption {
        Consumption { used: self.used, period: self.period }
    }

    /// Under slot time, the summed cost of the running requests' slots.
    pub(crate) fn load(&self) -> u64 {
        self.load
    }

    pub(crate) fn mean_wait(&self) -> Duration {
        Duration::try_from_secs_f32(self.waited_seconds / self.admitted).unwrap_or_default()
    }

    pub(crate) fn typical_hold_micros(&self) -> Option<f32> {
        (self.hold_micros > 0.0).then_some(self.hold_micros)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn slot_time_accrues_while_it_is_held_and_then_halves() {
        let (mut clock, mut usage) = (Clock::default(), Usage::default());
        let mut used_at = |seconds, usage: &mut Usage| {
            clock.advance(Time::ZERO.plus(Duration::from_secs(seconds)));
            usage.update(&clock);
            (usage.used().recent() / 1e6).round()
        };
        usage.add_load(4);
        assert_eq!(used_at(9, &mut usage), 36.0);
        usage.remove_load(4);
        assert_eq!(used_at(25, &mut usage), 9.0);
    }

    #[test]
    fn recent_waits_count_for_more_and_hold_times_are_smoothed() {
        let (mut clock, mut usage) = (Clock::default(), Usage::default());
        (0..2).for_each(|_| usage.count_admission(1.0));
        usage.add_cost(8);
        let earlier = usage.used();
        clock.advance(Time::ZERO.plus(HALF_LIFE));
        usage.update(&clock);
        usage.count_admission(5.0);
        usage.add_cost(3);
        assert_eq!((usage.mean_wait().as_secs_f32(), usage.used().since(earlier)), (3.0, 3.0));

        assert_eq!(usage.typical_hold_micros(), None);
        [100, 500].into_iter().for_each(|micros| usage.observe_hold(micros));
        assert_eq!(usage.typical_hold_micros(), Some(200.0));
    }
}

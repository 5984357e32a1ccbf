//! When to probe although nothing looks wrong.
//!
//! A process that starts into overload has never seen a healthy latency, and a replica's own cut removes
//! only its part of a shared queue. So probes start at multiples of a period of wall-clock time. Periods
//! are powers of two, so replicas that choose different ones still meet at the longer.

use super::sample::Reading;
use super::trial::Trial;

#[derive(Clone, Debug, Default)]
pub(super) struct Schedule {
    /// How many probes in a row have agreed with the baseline. Each makes the period longer.
    confirmations: u32,
    /// Whether latency has moved in a way that this limiter's own load does not explain.
    suspects_others: bool,
    /// Whether the first baseline may have had anybody's queue in it.
    started_open: bool,
    checked_at: f64,
    was_observing: bool,
}

impl Schedule {
    pub(super) fn starting_open() -> Self {
        Self { started_open: true, ..Self::default() }
    }

    pub(super) fn confirm(&mut self) {
        self.suspects_others &= !self.is_confirmed();
        self.confirmations = self.confirmations.saturating_add(1);
    }

    pub(super) fn doubt(&mut self) {
        self.confirmations = 0;
        self.suspects_others |= self.started_open;
    }

    pub(super) fn is_confirmed(&self) -> bool {
        self.confirmations > 0
    }

    pub(super) fn suspect_others(&mut self) {
        self.suspects_others = true;
    }

    pub(super) fn suspects_others(&self) -> bool {
        self.suspects_others
    }

    /// A limiter that started low has a baseline without a queue of its own. It needs the wall clock
    /// only once it suspects that others share the backend.
    pub(super) fn is_due(&self, latest: &Trial, reading: &Reading) -> bool {
        let (latencies, least_seconds) = match (self.confirmations, latest.is_limited()) {
            (0, true) => (16.0, 1.0),
            (1, true) => (64.0, 2.0),
            (_, true) => (128.0, 4.0),
            (0, false) => (2.0, 0.25),
            (1, false) => (128.0, 8.0),
            (_, false) => (1024.0, 64.0),
        };
        let period = (latencies * latest.hold).max(least_seconds).log2().ceil().exp2();
        let is_shared = self.started_open || self.suspects_others;
        let phase = if is_shared { reading.origin.as_secs_f64() % period } else { 0.0 };
        let turn = |time: f64| ((time + phase) / period).floor();
        turn(reading.now) > turn(self.checked_at) || self.was_observing
    }

    /// Whatever was due by now has been started or skipped.
    pub(super) fn advance(&mut self, reading: &Reading) {
        (self.checked_at, self.was_observing) = (reading.now, reading.is_observing);
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    /// The wall-clock times at which probes are due in 100 s, in tenths of a second.
    fn probes(origin_millis: u64, hold: f64) -> Vec<u64> {
        let (mut schedule, origin) =
            (Schedule::starting_open(), Duration::from_millis(origin_millis));
        let latest = Trial { full: 1.0, hold, ..Trial::default() };
        let is_due = |&tenth: &u64| {
            let reading = Reading { origin, ..Reading::at(tenth as f64 / 10.0) };
            let is_due = schedule.is_due(&latest, &reading);
            schedule.advance(&reading);
            is_due
        };
        (0..1000).filter(is_due).map(|tenth| tenth + origin_millis / 100).collect()
    }

    #[test]
    fn replicas_meet_whenever_they_started_and_whatever_their_periods() {
        let (quick, slow) = (probes(1_000_350, 0.1), probes(1_003_750, 0.3));
        assert_eq!((quick.len(), slow.len()), (50, 12));
        assert!(slow.iter().all(|time| *time > 11_000 || quick.contains(time)));
    }

    #[test]
    fn each_confirmation_makes_the_period_longer_until_a_doubt() {
        for (full, periods) in [(1.0, [32, 128, 256, 32]), (0.0, [4, 256, 2048, 4])] {
            let (mut schedule, latest) =
                (Schedule::default(), Trial { full, ..Trial::steady(1.5) });
            let changes = [Schedule::confirm, Schedule::confirm, Schedule::doubt, Schedule::doubt];
            for (period, change) in periods.into_iter().zip(changes) {
                let is_due = |&second: &i32| schedule.is_due(&latest, &Reading::at(second.into()));
                assert_eq!((0..9999).find(is_due), Some(period));
                change(&mut schedule);
            }
            assert!(!schedule.suspects_others());
        }
    }

    #[test]
    fn two_confirmations_in_a_row_clear_a_suspicion() {
        let mut schedule = Schedule::starting_open();
        schedule.doubt();
        schedule.confirm();
        assert!(schedule.suspects_others());
        schedule.confirm();
        assert!(!schedule.suspects_others());
    }
}

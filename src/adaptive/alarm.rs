//! Whether requests have begun to be late: a cumulative sum (Page, "Continuous Inspection Schemes",
//! Biometrika 1954) over the requests that outlive a threshold. It needs no answers.

use super::sample::Sample;

/// The sum grows while more than this part of the requests is late, or more where that is ordinary.
const TOLERATED: f64 = 0.35;
/// The sum at which pacing slows down, at which a limit is cut, and at which limiting may begin.
const SUSPECT: f64 = 1.9;
const RAISED: f64 = 3.8;
const CERTAIN: f64 = 5.8;
/// The sum stops here, so that it falls to zero soon after the lateness ends.
const HIGHEST: f64 = 8.0;
/// A queue that clears within this many seconds is only a burst, as in CoDel (RFC 8289).
const STANDING: f64 = 0.2;

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Alarm {
    sum: f64,
    /// When the first late request started, and when it was found to be late.
    onset: f64,
    noticed: f64,
    /// The last request, if it was late, and when that was found.
    latest: Option<(Sample, f64)>,
}

impl Alarm {
    /// `excused` is the part of the requests that may be late on an ordinary day, beyond what is tolerated.
    pub(super) fn count(&mut self, sample: &Sample, is_late: bool, excused: f64, now: f64) {
        if self.sum == 0.0 {
            (self.onset, self.noticed) = (sample.start, now);
        }
        let tolerated = TOLERATED + (1.0 - TOLERATED) * excused;
        self.sum = (self.sum + f64::from(is_late) - tolerated).clamp(0.0, HIGHEST);
        self.latest = is_late.then_some((*sample, now));
    }

    /// Follows a request that has ended since it was counted.
    pub(super) fn update(&mut self, sample: &Sample) {
        if let Some((latest, _)) = self.latest.as_mut().filter(|it| it.0.serial == sample.serial) {
            *latest = *sample;
        }
    }

    /// Moves one tenant's late requests to an alarm of their own.
    pub(super) fn split(&mut self, late: f64) -> Self {
        let sum = late * (1.0 - TOLERATED);
        self.sum = (self.sum - sum).max(0.0);
        Self { sum, ..*self }
    }

    pub(super) fn onset(&self) -> f64 {
        self.onset
    }

    pub(super) fn last_late(&self) -> Option<f64> {
        self.latest.map(|(_, at)| at)
    }

    /// Whether the last request was late, and started after this time.
    pub(super) fn is_late_since(&self, time: f64) -> bool {
        self.latest.is_some_and(|(latest, _)| latest.start >= time)
    }

    /// When the last request started, if it was found late after this time and still runs.
    pub(super) fn stuck_since(&self, time: f64) -> Option<f64> {
        self.latest
            .filter(|(latest, at)| latest.end.is_none() && *at > time)
            .map(|(latest, _)| latest.start)
    }

    pub(super) fn is_suspect(&self) -> bool {
        self.sum >= SUSPECT
    }

    pub(super) fn is_raised(&self) -> bool {
        self.sum >= RAISED
    }

    /// Whether requests are certainly late, and have been for longer than a burst explains.
    pub(super) fn is_standing(&self, now: f64) -> bool {
        let has_lasted = |(latest, _): (Sample, f64)| match latest.end {
            None => now - self.noticed >= STANDING,
            Some(_) => latest.start - self.onset >= STANDING,
        };
        self.sum >= CERTAIN && self.latest.is_some_and(has_lasted)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lateness_must_be_common_and_must_last() {
        let stands = |late_in_four: u32, seconds: f64| {
            let mut alarm = Alarm::default();
            for serial in 0..100 {
                let start = seconds * f64::from(serial) / 100.0;
                alarm.count(
                    &Sample { start, serial, ..Sample::default() },
                    3 - serial % 4 < late_in_four,
                    0.0,
                    start,
                );
            }
            alarm.is_standing(seconds)
        };
        assert_eq!([stands(1, 10.0), stands(4, 0.1), stands(3, 0.5)], [false, false, true]);
    }
}

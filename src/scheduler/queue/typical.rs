//! The typical request among some rivals. A running request is charged that much in advance.

use super::wfq::FinalCharge;

/// The typical work is averaged over about this many requests.
const MEMORY: f32 = 64.0;

/// Invariant: `rounded` is `hold` without its fraction.
pub(super) struct Typical {
    /// In slots.
    running: u64,
    /// In microseconds, weighted by time: the length of the hold that a slot picked at random is in.
    hold: f64,
    /// The hold is read far more often than it changes.
    rounded: u64,
    work: f32,
}

impl Typical {
    pub(super) const UNKNOWN: Self = Self { running: 0, hold: 1.0, rounded: 1, work: 0.0 };

    pub(super) fn running(&self) -> u64 {
        self.running
    }

    pub(super) fn start(&mut self, slots: u16) {
        self.running += u64::from(slots);
    }

    /// A request ends. One that took no contended time says nothing about holds.
    pub(super) fn finish(&mut self, slots: u16, micros: u64) {
        if micros > 0 && slots > 0 {
            let hold = micros as i64 as f64;
            // The average spans two turnovers of the slots, and one hold speaks for its own slots.
            let span = self.running as i64 as f64 * hold.max(2.0 * self.hold);
            self.hold += (hold - self.hold) * hold * f64::from(slots) / span;
            self.rounded = self.hold as i64 as u64;
        }
        self.running -= u64::from(slots);
    }

    /// Takes in a request that has ended under contention, and returns its size in typical requests.
    pub(super) fn weigh(&mut self, &FinalCharge { rough_work: work, .. }: &FinalCharge) -> f32 {
        self.work += (work - self.work) * if self.work > 0.0 { 1.0 / MEMORY } else { 1.0 };
        if work > 0.0 { work / self.work } else { 0.0 }
    }

    pub(super) fn work(&self) -> f32 {
        self.work
    }

    pub(super) fn hold(&self) -> u64 {
        self.rounded
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_hold_counts_by_its_part_of_the_slots() {
        let mut typical = Typical::UNKNOWN;
        typical.start(4);
        typical.finish(3, 1001);
        assert_eq!((typical.hold(), typical.running()), (751, 1));
    }

    #[test]
    fn a_request_is_sized_against_the_recent_ones() {
        let mut typical = Typical::UNKNOWN;
        let charge = |rough_work| FinalCharge { rough_work, ..FinalCharge::default() };
        let sizes = [0.0, 2.0, 130.0].map(|work| typical.weigh(&charge(work)));
        assert_eq!(sizes, [0.0, 1.0, 130.0 / 4.0]);
    }
}

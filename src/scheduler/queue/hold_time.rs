//! How long requests typically keep their slots, which is what a running one is charged in advance.

/// Invariant: `rounded` is `typical` without its fraction.
pub(super) struct HoldTime {
    /// In slots.
    running: u64,
    /// In microseconds, weighted by time: the length of the hold that a slot picked at random is in.
    typical: f64,
    /// It is read far more often than it changes.
    rounded: u64,
}

impl HoldTime {
    pub(super) const UNKNOWN: Self = Self { running: 0, typical: 1.0, rounded: 1 };

    pub(super) fn running(&self) -> u64 {
        self.running
    }

    pub(super) fn start(&mut self, slots: u16) {
        self.running += u64::from(slots);
    }

    /// A request ends after `micros` of contended time. Zero teaches nothing.
    pub(super) fn finish(&mut self, slots: u16, micros: u64) {
        if micros > 0 {
            let hold = micros as i64 as f64;
            // The average spans two turnovers of the slots, and one hold speaks for its own slots.
            let span = self.running as i64 as f64 * hold.max(2.0 * self.typical);
            self.typical += (hold - self.typical) * hold * f64::from(slots) / span;
            self.rounded = self.typical as i64 as u64;
        }
        self.running -= u64::from(slots);
    }

    pub(super) fn typical(&self) -> u64 {
        self.rounded
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_hold_counts_by_its_part_of_the_slots() {
        let mut holds = HoldTime::UNKNOWN;
        [1, 3].into_iter().for_each(|slots| holds.start(slots));
        holds.finish(3, 1001);
        assert_eq!((holds.typical(), holds.running()), (751, 1));
    }
}

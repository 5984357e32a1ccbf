//! One limit on the slots of one or more routes.

/// The most limits in force at once. Further routes share the limit whose requests are most like theirs.
pub(crate) const LIMITS: usize = 7;
/// The least mean load. Below one slot, a limit leaves pauses between requests.
const LEAST_LEVEL: f64 = 0.25;
/// After a level has made requests late, the limit stays below this part of it at first.
const PLATEAU: f64 = 0.92;
/// The limit passes that level again after this many latencies, plus the shorter figure of a period.
const LATENCIES_TO_RETURN: f64 = 12.0;
const RETURN: Period = Period { latencies: 28.0, seconds: 1.0 };
/// Where another limit may have been to blame, the latency counts as these seconds at most.
const LONGEST_ON_SUSPICION: f64 = 1.0;
/// The least and the largest rise in one step, as logarithms, and how quickly the steps grow.
const LEAST_STEP: f64 = 0.05;
const LARGEST_STEP: f64 = 0.45;
const LARGEST_QUICK_STEP: f64 = 0.2;
const STEP_GROWTH: f64 = 1.7;

/// The first step of a pacing limit, as a logarithm, and how quickly the steps grow.
const FIRST_PACING_STEP: f64 = 0.4;
const PACING_STEP_GROWTH: f64 = 1.25;
/// A limit is needed while it is full for this part of the time, averaged over these seconds.
const FULL: f64 = 0.6;
const FULLNESS_MEMORY: f64 = 1.0;

/// A time that depends on the requests' latency.
#[derive(Clone, Copy)]
pub(super) struct Period {
    pub(super) latencies: f64,
    pub(super) seconds: f64,
}

impl Period {
    pub(super) fn longer(self, latency: f64) -> f64 {
        self.seconds.max(self.latencies * latency)
    }

    pub(super) fn shorter(self, latency: f64) -> f64 {
        self.seconds.min(self.latencies * latency)
    }
}

pub(crate) type LimitId = usize;

/// What the queue says of one limit since the last step.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Queueing {
    pub(crate) waiting: u32,
    /// The slots of light tenants.
    pub(crate) light: u32,
    pub(crate) has_held_back: bool,
}

/// The level that last made requests late, and when.
#[derive(Clone, Copy, Debug)]
struct TooHigh {
    level: f64,
    at: f64,
    hold_time: f64,
}

#[derive(Clone, Debug)]
pub(crate) struct Limit {
    /// The load to allow on average.
    level: f64,
    least: f64,
    /// The whole number of slots to allow now.
    slots: u32,
    /// The slot time by which the load has stayed under `level`.
    credit: f64,
    /// The only tenant that it applies to, while nobody else has been late.
    pub(crate) only: Option<u32>,
    /// A pacing limit has no evidence behind it, so it may delay a request but never reject one.
    pub(crate) is_pacing: bool,
    pub(crate) load: u32,
    pub(super) queueing: Queueing,
    /// How long its requests usually hold their slots, in seconds.
    pub(super) hold_time: f64,
    /// The load of its routes on an ordinary day.
    pub(super) usual: f64,
    pub(super) since: f64,
    pub(super) changed: f64,
    pub(super) last_held_back: f64,
    /// The recent part of the time for which it was full, and when it last held requests back while that was high.
    fullness: f64,
    pub(super) last_full: f64,
    /// The level to go back to if a rise or a cut turns out to be wrong.
    pub(super) previous: f64,
    step: f64,
    pub(super) risen: f64,
    too_high: Option<TooHigh>,
}

impl Limit {
    pub(super) fn pacing(level: f64, now: f64) -> Self {
        Self {
            level,
            least: LEAST_LEVEL,
            slots: level as u32,
            credit: 0.0,
            only: None,
            is_pacing: true,
            load: 0,
            queueing: Queueing::default(),
            hold_time: 0.0,
            usual: 0.0,
            since: now,
            changed: now,
            last_held_back: now,
            fullness: 1.0,
            last_full: now,
            previous: level,
            step: FIRST_PACING_STEP,
            too_high: None,
            risen: now,
        }
    }

    pub(crate) fn level(&self) -> f64 {
        self.level
    }

    pub(crate) fn slots(&self) -> u32 {
        self.slots
    }

    /// How many slots light tenants may have beyond the limit.
    pub(crate) fn room(&self) -> u32 {
        self.level.sqrt() as u32 + 1
    }

    pub(super) fn set(&mut self, level: f64, now: f64) {
        (self.level, self.changed) = (level.clamp(self.least, f64::from(u32::MAX / 4)), now);
        self.round();
    }

    /// Rounds the level up or down so that the mean load meets it, as a delta-sigma modulator does.
    pub(super) fn advance(&mut self, load: u32, queueing: Queueing, seconds: f64, now: f64) {
        let credit = self.credit + (self.level - f64::from(load)) * seconds;
        let most = self.hold_time.max(seconds);
        (self.credit, self.load, self.queueing) = (credit.clamp(-most, most), load, queueing);
        if queueing.has_held_back {
            self.last_held_back = now;
        }
        let is_full = queueing.has_held_back || load >= self.slots.max(1);
        self.fullness +=
            (f64::from(is_full) - self.fullness) * (seconds / FULLNESS_MEMORY).min(1.0);
        if self.fullness > FULL {
            self.last_full = self.last_held_back;
        }
        self.round();
    }

    fn round(&mut self) {
        self.slots = if self.credit >= 0.0 { self.level.ceil() } else { self.level.floor() } as u32;
    }

    /// Whether it has held a request back since it last changed.
    pub(super) fn binds(&self) -> bool {
        self.last_held_back > self.changed
    }

    /// Whether the load has come down to the limit.
    pub(super) fn is_met(&self) -> bool {
        let level = self.level.ceil() as u32;
        self.load <= level.max(self.queueing.light.min(level + self.room()))
    }

    /// The most that it may be raised to now. As in CUBIC (RFC 9438), the limit stays just under the
    /// level that made requests late, and passes it slowly at first.
    fn highest(&self, now: f64) -> f64 {
        let Some(TooHigh { level, at, hold_time }) = self.too_high else { return f64::INFINITY };
        let more = if hold_time > 0.0 { RETURN.shorter(hold_time) } else { RETURN.seconds };
        let age = (now - at) / (LATENCIES_TO_RETURN * hold_time + more);
        level * (PLATEAU + (1.0 - PLATEAU) * age.powi(3))
    }

    /// Rises by a step that grows for as long as rises do no harm.
    pub(super) fn rise(&mut self, now: f64) {
        // Too many slow requests take long to drain, so quick steps must be small.
        let most = ((now - self.changed) / self.hold_time).max(LARGEST_QUICK_STEP);
        let wanted = self.level * self.step.min(most).exp();
        if wanted <= self.highest(now) {
            self.step = (self.step * STEP_GROWTH).min(LARGEST_STEP);
        }
        self.risen = now;
        self.raise_to(wanted, now);
    }

    pub(super) fn raise_to(&mut self, level: f64, now: f64) {
        self.set(level.min(self.highest(now)).max(self.level), now);
    }

    pub(super) fn keep_within(&mut self, least: f64, most: f64) {
        (self.level, self.least) = (self.level.min(most).max(least), least);
        self.round();
    }

    /// Lets more in. The steps grow, so that a flood meets small ones and a large burst few.
    /// They start again while some requests look late.
    pub(super) fn widen(&mut self, is_suspect: bool, now: f64) {
        if is_suspect {
            self.step = FIRST_PACING_STEP;
        }
        self.set(self.level.max(self.load.into()) * self.step.exp(), now);
        self.step *= PACING_STEP_GROWTH;
    }

    pub(super) fn is_lowest(&self) -> bool {
        self.level <= self.least
    }

    pub(super) fn is_at_usual(&self) -> bool {
        self.level <= self.least.max(self.usual)
    }

    pub(super) fn speed_up(&mut self) {
        self.step = LARGEST_STEP;
    }

    pub(super) fn slow_down(&mut self) {
        self.step = LEAST_STEP;
    }

    pub(super) fn mark_too_high(&mut self, level: f64, is_sure: bool, now: f64) {
        let hold_time =
            if is_sure { self.hold_time } else { self.hold_time.min(LONGEST_ON_SUSPICION) };
        (self.too_high, self.step) = (Some(TooHigh { level, at: now, hold_time }), LEAST_STEP);
    }

    /// Forgets what has made requests late, so that it can climb quickly.
    pub(super) fn start_afresh(&mut self) {
        (self.too_high, self.step) = (None, LARGEST_STEP);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn whole_slots_average_out_at_a_fractional_level() {
        for level in [0.25, 1.5, 7.9] {
            let (mut limit, mut total) = (Limit::pacing(level, 0.0), 0);
            for step in 0..1000 {
                total += limit.slots();
                limit.advance(limit.slots(), Queueing::default(), 0.01, f64::from(step) / 100.0);
            }
            assert!((f64::from(total) / 1000.0 - level).abs() < 0.01, "{total} for {level}");
        }
    }
}

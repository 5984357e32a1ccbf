//! Finds the ceiling from latency. It has no clock or lock: readings come in, and decisions go out.
//!
//! It steers latency to a little above a baseline, as TCP Vegas does (Brakmo and Peterson, IEEE JSAC
//! 1995). It measures that baseline with brief cuts that replicas make at the same moment, as BBR does
//! (Cardwell et al., ACM Queue 2016). `docs/adaptive-capacity.md` explains it in one page.
//!
//! Shifts, steps and depths are natural logarithms of ratios. Times are in seconds.

mod baseline;
mod pace;
mod probe;
mod sample;
mod schedule;
mod steering;
#[cfg(test)]
mod tests;
mod trial;
mod window;

use std::time::Duration;

use self::baseline::Baseline;
use self::pace::{LEAST_SAMPLES, Pace};
use self::probe::{Effect, Probe};
pub(crate) use self::sample::{Ending, Reading, Sample, Samples};
use self::schedule::Schedule;
use self::steering::Steering;
use self::trial::{Shift, Trial};
use self::window::{MAX_ANSWERS, Window};
use crate::decision::Decision;

/// Latency this far above the target is too much for steering, and calls for a probe.
const ALARM: f64 = 0.18;
/// With fewer in flight and room to spare, slower answers are put down to the requests themselves.
const LIGHT_LOAD: f64 = 8.0;
/// A standard error that is good enough for any step.
const PRECISION: f64 = 0.04;
/// The most that replicas' clocks may differ.
const CLOCK_SKEW: f64 = 0.1;
/// How long a ceiling that holds nothing back is kept.
const UNUSED_CEILING_LIFETIME: f64 = 60.0;

/// Invariant: there is no `latest` trial during a probe.
#[derive(Clone, Debug)]
pub(crate) struct Limiter {
    steering: Steering,
    schedule: Schedule,
    pace: Pace,
    window: Window,
    probe: Option<Probe>,
    baseline: Option<Baseline>,
    latest: Option<Trial>,
    /// Whether the latest trial confirmed the baseline by itself.
    has_room: bool,
    min_limit: f64,
    starts_open: bool,
    last_limited: f64,
}

impl Limiter {
    /// A limiter that limits nothing until it has evidence.
    pub(crate) fn open() -> Self {
        Self {
            starts_open: true,
            schedule: Schedule::starting_open(),
            ..Self::starting_at(f64::INFINITY)
        }
    }

    pub(crate) fn starting_at(limit: f64) -> Self {
        Self {
            steering: Steering::new(limit),
            schedule: Schedule::default(),
            pace: Pace::default(),
            window: Window::first(),
            probe: None,
            baseline: None,
            latest: None,
            has_room: false,
            min_limit: 1.0,
            starts_open: false,
            last_limited: 0.0,
        }
    }

    pub(crate) fn set_limit(&mut self, limit: usize) {
        self.steering = Steering::new(limit as f64);
    }

    pub(crate) fn set_min_limit(&mut self, limit: usize) {
        self.min_limit = limit.max(1) as f64;
    }

    /// Whether a probe is holding back requests that the backend may have room for.
    pub(crate) fn is_tentative(&self) -> bool {
        self.probe.as_ref().is_some_and(Probe::is_costly)
    }

    /// How long until the next step.
    pub(crate) fn interval(&self) -> Duration {
        self.pace.interval()
    }

    pub(crate) fn step(&mut self, reading: &Reading) -> Decision {
        let before = self.steering.ceiling();
        let usual = self.baseline.as_ref().map(|baseline| baseline.trial().usual);
        self.window.add(reading, before, usual);
        self.pace.watch(reading);
        if let Some((trial, shift)) = self.finished_trial(reading.now) {
            self.pace.learn(&trial, usual);
            self.learn(trial, shift, reading);
            self.clamp(reading);
            let is_same = self.steering.ceiling() == before;
            self.window = if is_same { Window::open(reading.now) } else { Window::default() };
        } else {
            if !reading.is_observing {
                self.keep_moving(reading);
                self.probe_on_schedule(reading);
            }
            self.clamp(reading);
            self.schedule.advance(reading);
        }
        debug_assert!(self.probe.is_none() || self.latest.is_none());
        match self.steering.limit().is_finite() {
            true => Decision::new(self.steering.ceiling(), self.steering.reason()),
            false => Decision::fallback(self.steering.reason()),
        }
    }

    fn clamp(&mut self, reading: &Reading) {
        let capacity = reading.capacity as f64;
        if self.steering.limit() > capacity {
            let limit = if self.starts_open { f64::INFINITY } else { capacity };
            self.steering.set(limit, "at_capacity");
        }
        self.steering.set(self.steering.limit().max(self.min_limit), self.steering.reason());
    }

    /// A trial lasts until its result is clear, or precise, or as precise as it is worth waiting for.
    fn finished_trial(&mut self, now: f64) -> Option<(Trial, Option<Shift>)> {
        let (count, age) = (self.window.count(), self.window.age(now));
        let hold = self.baseline.as_ref().map_or(0.0, |baseline| baseline.trial().hold);
        let least_age = hold.min(self.pace.hold()) * if self.probe.is_some() { 0.5 } else { 2.0 };
        if !self.pace.may_look(count, age, self.steering.ceiling(), least_age) {
            return None;
        }
        let (trial, target) = (self.window.examine()?, self.steering.target());
        let shift = self.baseline.as_ref().and_then(|baseline| baseline.shift_of(&trial));
        let is_known = match (&self.probe, shift) {
            (Some(probe), _) => probe.is_decided_by(&trial, age),
            (None, Some(Shift { value, error, own_error, .. })) => {
                let is_low = value + error < target && own_error < 0.1;
                own_error <= PRECISION || value - 3.0 * error > target || is_low
            }
            // A first baseline is only a guess, and in a flood it gets worse with every moment.
            (None, None) => self.baseline.is_none() || count >= 5 * LEAST_SAMPLES,
        };
        let is_long = count >= MAX_ANSWERS
            || (count >= 3 * LEAST_SAMPLES && age >= 15.0 * trial.median.max(trial.hold / 4.0));
        let is_enough = count >= self.pace.least_samples() && (is_known || is_long);
        (is_enough || trial.has_collapsed()).then_some((trial, shift))
    }

    /// The ceiling that a cut starts from: the one in force if it binds, and otherwise the load.
    fn load(&self, trial: &Trial, reading: &Reading) -> f64 {
        let ceiling = self.steering.limit().min(reading.capacity as f64);
        let running = trial.in_flight.max(reading.in_flight as f64);
        if trial.is_limited() { ceiling } else { running.min(ceiling) }
    }

    fn is_light(&self, trial: &Trial, reading: &Reading) -> bool {
        let load = self.load(trial, reading);
        load.round() <= self.min_limit || (load < LIGHT_LOAD && !trial.is_limited())
    }

    fn learn(&mut self, trial: Trial, shift: Option<Shift>, reading: &Reading) {
        if trial.has_collapsed() {
            (self.probe, self.latest) = (None, None);
            if !reading.is_observing && (trial.is_limited() || !self.is_light(&trial, reading)) {
                self.steering.collapse(self.load(&trial, reading).min(2.0 * trial.in_flight));
                self.last_limited = reading.now;
            }
            return;
        }
        match self.probe.take() {
            Some(probe) if reading.is_observing => self.steering.set(probe.restore(), "steady"),
            Some(probe) => self.after_probe(&probe, &trial, shift, reading),
            None => {
                let known = self.baseline.as_ref().zip(shift);
                self.has_room = known.is_some_and(|(it, shift)| it.is_confirmed_by(&trial, shift));
                // Of a trial that clients cut short, only the quick answers are known.
                let least = if trial.is_truncated { -0.5 } else { -0.1 };
                match shift.filter(|shift| shift.value > least - 2.0 * shift.error) {
                    Some(shift) => self.steer(&trial, shift, reading),
                    None => self.start_over(&trial, shift, reading),
                }
                self.latest = self.probe.is_none().then_some(trial);
            }
        }
    }

    /// For the first trial, a new kind of traffic, or a backend that has become quicker.
    fn start_over(&mut self, trial: &Trial, shift: Option<Shift>, reading: &Reading) {
        self.baseline = Some(match shift {
            // A trial that was picked for being quick was probably quick in part by chance.
            Some(shift) => Baseline::new(trial, shift.own_error),
            None => Baseline::guess(trial, reading.in_flight),
        });
        if shift.is_some_and(|shift| shift.value < -0.3 - 2.0 * shift.error) {
            self.schedule.suspect_others();
            self.schedule.doubt();
        } else if trial.is_limited() {
            self.schedule.doubt();
        }
        self.raise(trial, self.steering.target(), reading);
    }

    fn steer(&mut self, trial: &Trial, shift: Shift, reading: &Reading) {
        let (target, is_limited) = (self.steering.target(), trial.is_limited());
        let excess = shift.value - target;
        // A backlog that is draining by itself, as after a pause, needs no cut.
        let is_draining = !is_limited && (reading.in_flight as f64) < 0.9 * trial.in_flight;
        let is_alarming = excess > ALARM + 2.0 * shift.error && !is_draining;
        if excess <= 0.0 {
            // Noise must not slow a climb, unless replicas would all climb by it together.
            let doubt = if self.schedule.suspects_others() { 0.0 } else { shift.error };
            self.raise(trial, doubt - excess, reading);
        } else if reading.is_observing {
        } else if self.is_light(trial, reading) {
            // Nothing is learned here, but a ceiling at its least must be able to rise again.
            if is_limited {
                self.baseline = Some(Baseline::new(trial, 0.0));
            }
        } else if is_limited && self.steering.is_untried() {
            self.steering.lower(excess);
        } else if is_alarming || (is_limited && self.steering.has_sunk()) {
            // Where latency is high, a replica that opened again would take what the others gave up.
            let restore = match is_limited {
                true => self.steering.highest_recent(),
                false if shift.latency < target + ALARM => self.steering.limit(),
                false => (1.25 * self.load(trial, reading)).min(self.steering.limit()),
            };
            self.cut(
                Probe::new(trial, restore, shift.latency - shift.error - target, false),
                reading,
            );
        } else if is_limited && excess > shift.own_error / 2.0 {
            self.steering.lower(excess);
        }
    }

    /// Latency may be `room` below the target.
    fn raise(&mut self, trial: &Trial, room: f64, reading: &Reading) {
        if trial.full >= 0.02 && !reading.is_observing {
            self.last_limited = reading.now;
            return self.steering.raise(room, reading.capacity as f64);
        }
        if self.starts_open && reading.now - self.last_limited > UNUSED_CEILING_LIFETIME {
            self.steering.set(f64::INFINITY, "open");
        }
        self.steering.stay(trial.in_flight);
    }

    fn cut(&mut self, probe: Probe, reading: &Reading) {
        let load = self.load(probe.before(), reading);
        self.steering.set((load / probe.depth().exp()).round().min(load.round() - 1.0), "probing");
        (self.probe, self.latest, self.last_limited) = (Some(probe), None, reading.now);
    }

    /// Cuts again while there may be more queue to remove, and otherwise ends the probe.
    fn after_probe(
        &mut self,
        probe: &Probe,
        trial: &Trial,
        shift: Option<Shift>,
        reading: &Reading,
    ) {
        let Some(effect) = probe.effect(trial) else {
            self.baseline = Some(Baseline::new(trial, 0.0));
            self.schedule.doubt();
            return self.steering.set(probe.restore(), "steady");
        };
        // A trial with few of the baseline's kinds is compared with it by way of the one before.
        let indirect =
            || Some(self.baseline.as_ref()?.shift_of(probe.before())?.then(effect.change));
        let (limit, shift) = (self.steering.limit(), shift.or_else(indirect).unwrap_or_default());
        let excess = shift.latency - shift.error - self.steering.target();
        let is_idle_cut = effect.cut > 0.2 && effect.fall.abs() < 0.3 * effect.cut;
        if is_idle_cut && shift.value > 0.15 + 2.0 * shift.error {
            self.schedule.suspect_others();
        }
        let is_expected = shift.is_negligible() && self.schedule.is_confirmed();
        let has_queue = effect.shows_queue() && !trial.is_truncated && !is_expected;
        let next = if self.is_light(trial, reading) {
            None
        } else if has_queue || (excess > ALARM && effect.is_unsettled()) {
            let is_far_from_known = shift.value < -0.1 && effect.fall > 0.85 * effect.cut;
            let depth = if is_far_from_known { 1.5 * probe.depth() } else { excess };
            Some(probe.deeper(trial, &effect, limit, depth))
        } else {
            (excess > 0.5 && !probe.was_flat()).then(|| probe.again(trial, &effect, limit))
        };
        let Some(next) = next else { return self.end_probe(probe, trial, &effect, shift) };
        if shift.value < 0.0 {
            self.baseline = Some(Baseline::new(trial, 0.0));
        }
        self.schedule.doubt();
        self.cut(next, reading);
    }

    fn end_probe(&mut self, probe: &Probe, trial: &Trial, effect: &Effect, shift: Shift) {
        let fall = effect.fall.max(0.0);
        // Where latency would have begun to grow.
        let knee = self.steering.limit() * (effect.cut - fall).exp().max(1.0);
        let was_too_high = fall > self.steering.target() + 0.1 + effect.change.error;
        let limit = if was_too_high { (1.15 * knee).min(probe.restore()) } else { probe.restore() };
        let last_good = if limit.is_finite() { limit.min(knee) } else { probe.before().in_flight };
        self.steering.settle(limit, last_good, probe.is_costly() && !was_too_high);

        // Other replicas may be keeping latency up. If each aimed well above what it found, they would
        // drive each other upwards, so the aim then rises only a little with each probe.
        let offset = match self.schedule.suspects_others() && !probe.is_costly() {
            true => (fall - self.steering.target() + 0.05).max(-shift.value).min(0.0),
            false => 0.0,
        };
        if shift.is_negligible() && !trial.is_truncated {
            self.baseline = self.baseline.as_ref().map(|baseline| baseline.refined(trial));
        } else if !trial.is_truncated || (shift.value > 0.0 && trial.failed < 0.2) {
            self.baseline = Some(Baseline::new(trial, offset));
        }
        let is_harmless = probe.is_costly() && shift.value > 0.0;
        match (shift.is_negligible() && !probe.found_queue()) || is_harmless {
            true => self.schedule.confirm(),
            false => self.schedule.doubt(),
        }
    }

    fn probe_on_schedule(&mut self, reading: &Reading) {
        let Some(latest) = &self.latest else { return };
        let is_busy = reading.in_flight as f64 >= latest.in_flight / 2.0;
        let is_wanted = match latest.is_limited() {
            true => self.steering.ceiling() > 2,
            false => {
                self.starts_open
                    && latest.count >= 3 * LEAST_SAMPLES
                    && latest.in_flight >= LIGHT_LOAD
            }
        };
        let is_joint = latest.is_limited() && self.schedule.suspects_others();
        let is_needless = self.has_room && (!is_joint || self.steering.reason() == "at_capacity");
        let is_due = self.schedule.is_due(latest, reading);
        if is_due && is_busy && is_wanted && !is_needless && !self.is_light(latest, reading) {
            // Some replicas may miss a joint probe, so the others must cut enough to make up for them.
            let depth = self.steering.target() + if is_joint { 0.7 } else { 0.19 };
            let all_have_cut = reading.now + CLOCK_SKEW + latest.median / 2.0;
            self.window =
                if is_joint { Window::not_before(all_have_cut) } else { Window::default() };
            self.cut(Probe::new(latest, self.steering.limit(), depth, true), reading);
        }
    }

    /// Acts on what can go wrong while no trial can end.
    fn keep_moving(&mut self, reading: &Reading) {
        let is_stalled = self.pace.is_stalled(reading.now);
        let is_crowded = reading.queued > reading.queue_budget / 2;
        let gives_up = |probe: &mut Probe| {
            probe.is_routine() && (is_stalled || (is_crowded && probe.is_costly()))
        };
        let is_full = reading.in_flight >= self.steering.ceiling();
        if let Some(probe) = self.probe.take_if(gives_up) {
            self.schedule.confirm();
            self.steering.set(probe.restore(), "steady");
            self.window = Window::default();
        } else if is_stalled && is_full && self.steering.reason() != "overloaded" {
            // Streams may hold every slot. One more request shows whether the backend has room.
            self.pace.count_stall();
            self.steering.set(reading.in_flight as f64 + 1.0, "rising");
        } else if let Some(load) = self.load_before_thrashing(reading).filter(|_| !is_full) {
            self.steering.settle(1.5 * load, 0.0, true);
            (self.window, self.latest, self.last_limited) = (Window::default(), None, reading.now);
        }
    }

    /// A backend that thrashes answers too little for any trial to end. It shows as requests that pile
    /// up much faster than they are answered, where there had been answers under load before.
    fn load_before_thrashing(&self, reading: &Reading) -> Option<f64> {
        let (in_flight, count) = (reading.in_flight as f64, self.window.count());
        let (load, patience) = match &self.latest {
            Some(latest) => (latest.in_flight, 2.0 * self.pace.hold()),
            None if self.baseline.is_none() && count >= 3 => {
                // Only the earliest requests have been answered, and that was long ago.
                let load =
                    Some(self.window.mean_in_flight()).filter(|load| in_flight > 6.0 * load)?;
                (load, 3.0 * self.window.shortest())
            }
            None => return None,
        };
        let has_piled_up = in_flight > load + 2.0 * count as f64 + load.max(16.0);
        let is_late = self.window.age(reading.now) > patience.max(0.25);
        (has_piled_up && is_late && load >= LIGHT_LOAD / 2.0).then_some(load)
    }
}

//! Finds the ceiling from latency. It has no clock or lock: readings come in, and decisions go out.
//!
//! It steers latency to a little above a baseline, as TCP Vegas does (Brakmo and Peterson, IEEE JSAC
//! 1995). It measures that baseline with brief cuts that replicas make at the same moment, as BBR does
//! (Cardwell et al., ACM Queue 2016). `docs/adaptive-capacity.md` explains it in one page.
//!
//! Shifts, steps and depths are natural logarithms of ratios.

mod sample;
mod trial;
mod window;

use std::f64::consts::LN_2;
use std::time::Duration;

pub(crate) use self::sample::{Ending, Reading, Sample, Samples};
use self::trial::{Shift, Trial};
use self::window::{MAX_ANSWERS, Window};
use crate::decision::Decision;

/// Latency this far above the target is too much for steering, and calls for a probe.
const ALARM: f64 = 0.18;
/// A probe cuts by a third. That is more than the target is above the baseline, so a baseline cannot
/// creep up. Further cuts double in depth, up to three quarters.
const FIRST_CUT: f64 = 0.405;
const DEEPEST_CUT: f64 = 2.0 * LN_2;
/// If latency fell by this part of what the ceiling did, the backend had a queue.
const QUEUED: f64 = 0.65;
const SMALLEST_STRIDE: f64 = 0.03;
/// With fewer in flight and room to spare, slower answers are put down to the requests themselves.
const LIGHT_LOAD: f64 = 8.0;
const LEAST_SAMPLES: usize = 10;
/// A standard error that is good enough for any decision.
const PRECISION: f64 = 0.04;
/// Seconds: the shortest trial, the most that replicas' clocks may differ, and how long a ceiling
/// that holds nothing back is kept.
const SHORTEST_TRIAL: f64 = 0.01;
const CLOCK_SKEW: f64 = 0.1;
const UNUSED_CEILING_LIFETIME: f64 = 60.0;

#[derive(Clone, Debug)]
pub(crate) struct Limiter {
    /// The ceiling before rounding. It is infinite while nothing is limited.
    limit: f64,
    min_limit: f64,
    starts_open: bool,
    reason: &'static str,
    baseline: Option<Baseline>,
    window: Window,
    /// The last trial outside a probe.
    latest: Option<Trial>,
    probe: Option<Probe>,
    /// The most that the next step may be. It doubles while the ceiling rises, and halves at a turn.
    stride: f64,
    /// The last ceiling at which latency was on target.
    last_good: f64,
    /// Where to go on from once a backend that failed everything answers again.
    resume_at: f64,
    /// About how long a request takes now, in seconds.
    pace: Option<f64>,
    /// In wall-clock seconds.
    stepped_at: f64,
    last_ending: f64,
    last_limited: f64,
    /// How often the ceiling was raised since then, because nothing ended.
    stalls: i32,
}

/// Latency without a queue: a trial's, shifted by `offset`.
#[derive(Clone, Debug)]
struct Baseline {
    trial: Trial,
    offset: f64,
    /// Whether a probe has found no queue behind it.
    is_confirmed: bool,
}

#[derive(Clone, Debug)]
struct Probe {
    before: Trial,
    /// The ceiling to return to if the backend had no queue.
    restore: f64,
    depth: f64,
    /// Whether it came by the clock, with nothing looking wrong.
    is_routine: bool,
}

impl Limiter {
    /// A limiter that limits nothing until it has evidence.
    pub(crate) fn open() -> Self {
        Self { starts_open: true, reason: "open", ..Self::starting_at(f64::INFINITY) }
    }

    pub(crate) fn starting_at(limit: f64) -> Self {
        Self {
            limit,
            min_limit: 1.0,
            starts_open: false,
            reason: "starting",
            baseline: None,
            window: Window::not_before(0.0),
            latest: None,
            probe: None,
            stride: LN_2,
            last_good: 0.0,
            resume_at: 0.0,
            pace: None,
            stepped_at: 0.0,
            last_ending: 0.0,
            last_limited: 0.0,
            stalls: 0,
        }
    }

    pub(crate) fn set_limit(&mut self, limit: usize) {
        self.limit = limit as f64;
    }

    pub(crate) fn set_min_limit(&mut self, limit: usize) {
        self.min_limit = limit.max(1) as f64;
    }

    /// How long until the next step.
    pub(crate) fn interval(&self) -> Duration {
        Duration::from_secs_f64(self.pace.map_or(0.002, |pace| (pace / 8.0).clamp(0.001, 0.25)))
    }

    pub(crate) fn step(&mut self, reading: &Reading) -> Decision {
        let (now, before) = (reading.now.as_secs_f64(), self.ceiling());
        let usual = self.baseline.as_ref().map(|baseline| baseline.trial.median);
        self.window.add(reading, before, usual);
        if !reading.samples.is_empty() || reading.queued == 0 {
            (self.last_ending, self.stalls) = (now, 0);
        }
        if let Some((trial, shift)) = self.finished_trial(now) {
            self.window = Window::open(now);
            self.pace = Some(trial.median.max(if trial.has_collapsed() { usual.unwrap_or(0.0) } else { 0.0 }));
            self.learn(trial, shift, reading);
        } else if !reading.is_observing {
            self.keep_moving(reading);
            self.probe_on_schedule(reading);
        }
        self.stepped_at = now;

        let capacity = reading.capacity as f64;
        if self.limit > capacity && self.limit.is_finite() {
            match self.starts_open {
                true => self.set(f64::INFINITY, "open"),
                false => self.set(capacity, "at_capacity"),
            }
        }
        self.limit = self.limit.max(self.min_limit);
        if self.ceiling() != before && self.probe.as_ref().is_none_or(|probe| !probe.is_routine) {
            self.window = Window::default();
        }
        match self.limit.is_finite() {
            true => Decision::new(self.ceiling(), self.reason),
            false => Decision::fallback(self.reason),
        }
    }

    fn ceiling(&self) -> usize {
        self.limit.round() as usize
    }

    fn set(&mut self, limit: f64, reason: &'static str) {
        (self.limit, self.reason) = (limit, if limit.is_finite() { reason } else { "open" });
    }

    /// How far above the baseline latency should be. A short queue keeps the backend busy. The part
    /// that is one request long gives a small replica its place beside a large one.
    fn target(&self) -> f64 {
        (1.2 + 1.0 / self.limit.max(2.0)).ln()
    }

    fn shift_from_baseline(&self, trial: &Trial) -> Option<Shift> {
        let baseline = self.baseline.as_ref()?;
        let shift = trial.shift_from(&baseline.trial)?;
        Some(Shift { value: shift.value - baseline.offset, ..shift })
    }

    /// A trial lasts until its result is clear, or precise, or as precise as it is worth waiting for.
    fn finished_trial(&mut self, now: f64) -> Option<(Trial, Option<Shift>)> {
        let (count, age) = (self.window.count(), self.window.age(now));
        let least_age = self.pace.unwrap_or(0.0) * if self.probe.is_some() { 0.5 } else { 1.0 };
        if count < LEAST_SAMPLES.min(self.ceiling().saturating_mul(3)) || age < least_age.max(SHORTEST_TRIAL) {
            return None;
        }
        let trial = self.window.examine()?;
        let shift = self.shift_from_baseline(&trial);
        let (decisive, threshold) = match &self.probe {
            Some(probe) => (trial.shift_from(&probe.before), -QUEUED * probe.depth),
            None if self.baseline.is_none() => (trial.shift_from(&trial), 0.0),
            None => (shift, self.target()),
        };
        let is_known = decisive.map_or(count >= 5 * LEAST_SAMPLES, |shift| {
            let is_clear = (shift.value - threshold).abs() > 3.0 * shift.error;
            shift.own_error <= PRECISION || (is_clear && shift.own_error <= 3.0 * PRECISION)
        });
        let is_long = count >= MAX_ANSWERS || (count >= 30 && age >= 40.0 * trial.median);
        (trial.has_collapsed() || (count >= LEAST_SAMPLES && is_known) || is_long)
            .then_some((trial, shift))
    }

    /// The ceiling that a cut starts from: the one in force if it binds, and otherwise the load.
    fn load(&self, trial: &Trial, reading: &Reading) -> f64 {
        let ceiling = self.limit.min(reading.capacity as f64);
        if trial.full > 0.5 { ceiling } else { trial.in_flight.max(reading.in_flight as f64).min(ceiling) }
    }

    fn is_light(&self, trial: &Trial, reading: &Reading) -> bool {
        let load = self.load(trial, reading);
        load.round() <= self.min_limit || (load < LIGHT_LOAD && trial.full <= 0.5)
    }

    fn learn(&mut self, trial: Trial, shift: Option<Shift>, reading: &Reading) {
        if trial.has_collapsed() {
            (self.probe, self.latest) = (None, None);
            if !reading.is_observing && (trial.full > 0.5 || !self.is_light(&trial, reading)) {
                self.resume_at = self.resume_at.max(self.last_good / 2.0);
                (self.last_good, self.stride) = (0.0, LN_2);
                self.set(self.load(&trial, reading).min(2.0 * trial.in_flight) / 3.0, "overloaded");
            }
            return;
        }
        match self.probe.take() {
            Some(probe) if reading.is_observing => self.set(probe.restore, "steady"),
            Some(probe) => self.after_probe(probe, trial, shift, reading),
            None => {
                self.after_trial(&trial, shift, reading);
                self.latest = self.probe.is_none().then_some(trial);
            }
        }
    }

    fn set_baseline(&mut self, trial: &Trial, offset: f64, is_confirmed: bool) {
        self.baseline = Some(Baseline { trial: trial.clone(), offset, is_confirmed });
    }

    fn after_trial(&mut self, trial: &Trial, shift: Option<Shift>, reading: &Reading) {
        let is_light = self.is_light(trial, reading);
        let Some(shift) = shift.filter(|shift| shift.value > -0.1 - 2.0 * shift.error) else {
            // The first trial, a new kind of traffic, or a backend that has become quicker.
            self.set_baseline(trial, 0.0, false);
            return self.raise(trial, self.target(), reading);
        };
        let excess = shift.value - self.target();
        let is_alarming = excess > ALARM + 2.0 * shift.error;
        if excess <= 0.0 {
            self.raise(trial, -excess, reading);
        } else if reading.is_observing {
        } else if is_light {
            self.set_baseline(trial, 0.0, false);
        } else if trial.full > 0.5 && self.limit > self.last_good + 0.5 && self.last_good > 0.0 {
            // The last step went too far.
            self.stride = ((self.limit / self.last_good).ln() / 4.0).max(SMALLEST_STRIDE);
            let reason = if excess > ALARM { "falling" } else { "steady" };
            self.set((self.limit * (-excess * 0.7).exp()).max(self.last_good), reason);
        } else if is_alarming || (trial.full > 0.5 && self.limit < 0.8 * self.last_good) {
            let (before, restore) = (trial.clone(), self.limit.max(self.last_good));
            self.cut(Probe { before, restore, depth: FIRST_CUT, is_routine: false }, reading);
        } else if trial.full > 0.5 {
            self.stride = (self.stride / 2.0).max(SMALLEST_STRIDE);
            self.set(self.limit * (-excess.min(ALARM) / 2.0).exp(), "falling");
        }
    }

    /// Latency is `room` below the target.
    fn raise(&mut self, trial: &Trial, room: f64, reading: &Reading) {
        let now = reading.now.as_secs_f64();
        if trial.full < 0.02 || reading.is_observing {
            let is_stale = self.starts_open && now - self.last_limited > UNUSED_CEILING_LIFETIME;
            self.last_good = if self.limit.is_finite() { self.limit } else { trial.in_flight };
            return self.set(if is_stale { f64::INFINITY } else { self.limit }, "underused");
        }
        (self.last_good, self.last_limited) = (self.limit.min(reading.capacity as f64), now);
        let limit = self.limit.max(std::mem::take(&mut self.resume_at) / self.stride.exp());
        if room > self.target() / 2.0 {
            self.set(limit * self.stride.exp(), "rising");
            self.stride = (2.0 * self.stride).min(LN_2);
        } else {
            self.stride = (self.stride / 2.0).max(SMALLEST_STRIDE);
            self.set(limit * (room / 2.0).exp(), "steady");
        }
    }

    fn cut(&mut self, probe: Probe, reading: &Reading) {
        let load = self.load(&probe.before, reading);
        self.set((load / probe.depth.exp()).round().min(load.round() - 1.0), "probing");
        (self.probe, self.latest) = (Some(probe), None);
        self.last_limited = reading.now.as_secs_f64();
    }

    /// A slower backend and a longer queue look alike, but only the queue shrinks with the ceiling.
    fn after_probe(&mut self, probe: Probe, trial: Trial, shift: Option<Shift>, reading: &Reading) {
        let Some(change) = trial.shift_from(&probe.before) else {
            self.set_baseline(&trial, 0.0, true);
            return self.set(probe.restore, "steady");
        };
        let (fall, cut) = (-change.value, (probe.before.in_flight / trial.in_flight).ln());
        let can_cut = self.limit.round() > self.min_limit && !self.is_light(&trial, reading);
        let was_confirmed = self.baseline.as_ref().is_some_and(|baseline| baseline.is_confirmed);
        let above_baseline = shift.map_or(0.0, |shift| shift.value);
        let margin = 0.1 + shift.map_or(0.0, |shift| shift.error);
        let had_queue = if cut > 0.0 { fall > QUEUED * cut.max(0.2) } else { fall < QUEUED * cut };
        // The load was still growing, or another replica's was, so the two trials do not show our cut.
        let is_unsettled = above_baseline > self.target() + ALARM
            && (cut.abs() < 0.2 || (cut > 0.0 && fall < -0.1 - 2.0 * change.error));
        // Where latency would have begun to grow.
        let knee = (probe.before.in_flight * (-fall.max(0.0)).exp() / trial.in_flight).max(1.0) * self.limit;
        let is_at_baseline = above_baseline.abs() <= margin && was_confirmed;

        if (had_queue || is_unsettled) && can_cut && !is_at_baseline {
            let depth = match above_baseline {
                _ if !had_queue => probe.depth,
                excess if excess > 0.0 => excess.min(2.0 * probe.depth),
                _ if fall > 0.85 * cut => 1.5 * probe.depth,
                _ => FIRST_CUT,
            };
            if above_baseline < 0.0 {
                self.set_baseline(&trial, 0.0, false);
            }
            let restore = if had_queue { self.limit } else { probe.restore };
            let depth = depth.clamp(FIRST_CUT, DEEPEST_CUT);
            return self.cut(Probe { before: trial, restore, depth, is_routine: false }, reading);
        }
        // A routine probe that other replicas did not join must not raise the baseline.
        let is_limiting = probe.before.full > 0.5;
        let offset = if probe.is_routine && is_limiting { (0.05 - above_baseline).min(0.0) } else { 0.0 };
        let has_moved = !probe.is_routine && is_limiting && above_baseline > self.target();
        self.set_baseline(&trial, offset, !has_moved);
        let limit = match had_queue && !probe.is_routine {
            true => (knee * 1.15).min(probe.restore),
            false => probe.restore,
        };
        self.stride = if probe.is_routine { self.stride } else { 4.0 * SMALLEST_STRIDE };
        self.last_good = if limit.is_finite() { limit.min(knee) } else { probe.before.in_flight };
        self.set(limit, "steady");
    }

    /// A process that starts into overload has never seen a healthy latency, so probes also run when
    /// nothing looks wrong. They start on a grid of wall-clock time, so that replicas probe together.
    fn probe_on_schedule(&mut self, reading: &Reading) {
        let (Some(latest), Some(baseline)) = (&self.latest, &self.baseline) else { return };
        let (now, is_limiting) = (reading.now.as_secs_f64(), latest.full > 0.5);
        let (latencies, least_seconds) = match (baseline.is_confirmed, is_limiting) {
            (false, _) => (8.0, 0.25),
            (true, true) => (100.0, 4.0),
            (true, false) => (1000.0, 60.0),
        };
        let period = (latencies * latest.median).max(least_seconds).log2().ceil().exp2();
        let start = (now / period).floor() * period;
        let is_due = start > self.stepped_at && (is_limiting || self.starts_open);
        let is_busy = reading.in_flight as f64 >= latest.in_flight / 2.0;
        // While the ceiling rises and latency does not, every trial confirms the baseline.
        if is_due && is_busy && self.reason != "rising" && !self.is_light(latest, reading) {
            let skew = if baseline.is_confirmed && is_limiting { CLOCK_SKEW } else { 0.0 };
            let (before, restore) = (latest.clone(), self.limit);
            self.cut(Probe { before, restore, depth: FIRST_CUT, is_routine: true }, reading);
            self.window = if skew > 0.0 { Window::not_before(now + skew + self.pace.unwrap_or(0.0) / 2.0) } else { Window::default() };
        }
    }

    /// Keeps a cut from doing harm while no trial can end.
    fn keep_moving(&mut self, reading: &Reading) {
        let (now, Some(pace)) = (reading.now.as_secs_f64(), self.pace) else { return };
        let is_stalled = now - self.last_ending > pace.max(SHORTEST_TRIAL) * 4f64.powi(self.stalls + 1);
        let is_crowded = reading.queued > reading.queue_budget / 2;
        let gives_up = |probe: &mut Probe| is_stalled || (is_crowded && probe.is_routine && probe.before.full <= 0.5);
        if let Some(probe) = self.probe.take_if(gives_up) {
            self.baseline.iter_mut().for_each(|baseline| baseline.is_confirmed = true);
            self.set(probe.restore, "steady");
        } else if is_stalled && reading.in_flight >= self.ceiling() && self.reason != "overloaded" {
            // Streams may hold every slot. One more request shows whether the backend has room.
            self.stalls += 1;
            self.set(reading.in_flight as f64 + 1.0, "rising");
        }
    }
}

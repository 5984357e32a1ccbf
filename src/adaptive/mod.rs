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
const QUEUED: f64 = 0.7;
const SMALLEST_STRIDE: f64 = 0.03;
const USUAL_STRIDE: f64 = 0.1;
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
    /// A shift from the baseline that one probe could not undo. The backend may have become slower, or
    /// other replicas may be filling it, so the shift is tolerated until all have probed together.
    doubt: Option<f64>,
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
    hold: f64,
    was_observing: bool,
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
    /// How many probes in a row have found no queue behind it.
    confirmations: i32,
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
            doubt: None,
            window: Window::not_before(0.0),
            latest: None,
            probe: None,
            stride: LN_2,
            last_good: 0.0,
            resume_at: 0.0,
            pace: None,
            hold: 0.0,
            was_observing: false,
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
            // Quick refusals say nothing of how long work takes.
            let least = usual.filter(|_| trial.has_collapsed()).unwrap_or(0.0);
            (self.pace, self.hold) = (Some(trial.median.max(least)), trial.hold.max(least));
            let dbg = format!(
                "{:.2} r{:x} L{:.0} n{} if{:.0}/{} m{:.3} f{:.2} s{:.2}±{:.2} c{:.2?}",
                now % 1000.0,
                (self as *const Self as usize >> 4) % 251,
                self.limit,
                trial.count,
                trial.in_flight,
                reading.in_flight,
                trial.median,
                trial.failed,
                shift.map_or(f64::NAN, |s| s.value),
                shift.map_or(0.0, |s| s.error),
                self.probe
                    .as_ref()
                    .and_then(|p| trial.shift_from(&p.before))
                    .map(|c| (c.value, c.error))
            );
            let wp = self.probe.is_some(); //DBG
            self.learn(trial, shift, reading);
            if std::env::var("DBG").is_ok_and(|v| v == "all" || wp || self.probe.is_some()) {
                println!(
                    "{} > {:.0}{:.2} k{}",
                    dbg.replace("Some", "").replace("cNone", ""),
                    self.limit,
                    self.reason,
                    self.confirmations()
                );
            } //DBG
            self.clamp(reading);
            self.window =
                if self.ceiling() == before { Window::open(now) } else { Window::default() };
        } else if !reading.is_observing {
            self.keep_moving(reading);
            self.probe_on_schedule(reading);
        }
        (self.stepped_at, self.was_observing) = (now, reading.is_observing);
        self.clamp(reading);
        match self.limit.is_finite() {
            true => Decision::new(self.ceiling(), self.reason),
            false => Decision::fallback(self.reason),
        }
    }

    fn clamp(&mut self, reading: &Reading) {
        let capacity = reading.capacity as f64;
        if self.limit > capacity {
            self.set(if self.starts_open { f64::INFINITY } else { capacity }, "at_capacity");
        }
        self.limit = self.limit.max(self.min_limit);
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
        Some(Shift {
            value: shift.value - baseline.offset,
            latency: shift.latency - baseline.offset,
            ..shift
        })
    }

    /// A trial lasts until its result is clear, or precise, or as precise as it is worth waiting for.
    fn finished_trial(&mut self, now: f64) -> Option<(Trial, Option<Shift>)> {
        let (count, age) = (self.window.count(), self.window.age(now));
        let usual = self.baseline.as_ref().map_or(0.0, |baseline| baseline.trial.median);
        let least_age =
            usual.min(self.pace.unwrap_or(0.0)) / if self.probe.is_some() { 2.0 } else { 1.0 };
        if count < LEAST_SAMPLES.min(self.ceiling().saturating_mul(3))
            || age < least_age.max(SHORTEST_TRIAL)
        {
            return None;
        }
        let trial = self.window.examine()?;
        let shift = self.shift_from_baseline(&trial);
        let is_known = |shift: Option<Shift>, above: f64, below: f64| {
            shift.map_or(count >= 5 * LEAST_SAMPLES, |Shift { value, error, own_error, .. }| {
                own_error <= PRECISION || value - 3.0 * error > above || value + 2.0 * error < below
            })
        };
        let is_known = match &self.probe {
            // A healthy service cannot wait for precision.
            Some(Probe { before, is_routine: true, .. })
                if before.full <= 0.5 && age > 1.5 * before.hold =>
            {
                true
            }
            Some(Probe { before, .. }) => {
                let half_cut = (trial.in_flight / before.in_flight).ln() / 2.0;
                let change = trial.shift_from(before);
                is_known(change, half_cut, half_cut)
                    && change.is_none_or(|change| {
                        change.own_error < 0.1 || change.value.abs() > 3.0 * change.error
                    })
            }
            // A first baseline is only a guess, and in a flood it gets worse with every moment.
            None if self.baseline.is_none() => true,
            None => {
                is_known(shift, self.target(), self.target())
                    && shift.is_none_or(|shift| shift.own_error < 0.1 || shift.value > 0.0)
            }
        };
        let is_long = count >= MAX_ANSWERS
            || (count >= 30 && age >= 30.0 * trial.median.max(trial.hold / 4.0));
        (trial.has_collapsed() || (count >= LEAST_SAMPLES && is_known) || is_long)
            .then_some((trial, shift))
    }

    /// The ceiling that a cut starts from: the one in force if it binds, and otherwise the load.
    fn load(&self, trial: &Trial, reading: &Reading) -> f64 {
        let ceiling = self.limit.min(reading.capacity as f64);
        if trial.full > 0.5 {
            ceiling
        } else {
            trial.in_flight.max(reading.in_flight as f64).min(ceiling)
        }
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

    fn set_baseline(&mut self, trial: &Trial, offset: f64, confirmations: i32) {
        self.doubt = None;
        self.baseline = Some(Baseline { trial: trial.clone(), offset, confirmations });
    }

    fn confirmations(&self) -> i32 {
        self.baseline.as_ref().map_or(0, |baseline| baseline.confirmations)
    }

    fn after_trial(&mut self, trial: &Trial, shift: Option<Shift>, reading: &Reading) {
        let Some(shift) = shift.filter(|shift| shift.value > -0.1 - 2.0 * shift.error) else {
            // The first trial, a new kind of traffic, or a backend that has become quicker.
            if !trial.is_truncated || self.baseline.is_none() {
                self.set_baseline(trial, 0.0, 0);
            }
            return self.raise(trial, self.target(), reading);
        };
        self.doubt = self.doubt.filter(|_| shift.value > self.target() / 2.0);
        let excess = shift.value - self.target().max(self.doubt.unwrap_or(0.0) + 0.1);
        // A backlog that is draining by itself, as after a pause, needs no cut.
        let is_draining = trial.full <= 0.5 && (reading.in_flight as f64) < 0.9 * trial.in_flight;
        let is_alarming = excess > ALARM + 2.0 * shift.error && !is_draining;
        if excess <= 0.0 {
            self.raise(trial, -excess, reading);
        } else if reading.is_observing {
        } else if self.is_light(trial, reading) {
            // Nothing is learned here, but a ceiling at its least must be able to rise again.
            if trial.full > 0.5 {
                self.set_baseline(trial, 0.0, 0);
            }
        } else if trial.full > 0.5 && self.limit > self.last_good + 0.5 && self.last_good > 0.0 {
            // The last step went too far.
            let step = (self.limit / self.last_good).ln();
            self.stride =
                if excess > step { (step / 4.0).max(SMALLEST_STRIDE) } else { USUAL_STRIDE };
            let reason = if excess > ALARM { "falling" } else { "steady" };
            self.set((self.limit * (-excess * 0.7).exp()).max(self.last_good), reason);
        } else if is_alarming || (trial.full > 0.5 && self.limit < 0.8 * self.last_good) {
            let restore =
                if trial.full > 0.5 { self.limit.max(self.last_good) } else { self.limit };
            let depth = (shift.latency - shift.error - self.target()).clamp(FIRST_CUT, DEEPEST_CUT);
            self.cut(Probe { before: trial.clone(), restore, depth, is_routine: false }, reading);
        } else if trial.full > 0.5 {
            self.stride = self.stride.min(USUAL_STRIDE);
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
            self.stride = USUAL_STRIDE;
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
            self.set_baseline(&trial, 0.0, 1);
            return self.set(probe.restore, "steady");
        };
        let (fall, cut) = (-change.value, (probe.before.in_flight / trial.in_flight).ln());
        let (above, error) = shift.map_or((0.0, 0.0), |shift| (shift.value, shift.error));
        let is_above = above > 0.1 + error;
        let least_fall = if is_above { 0.5 } else { QUEUED } * cut.max(0.2);
        let had_queue = fall > least_fall.max(2.0 * change.error);
        // Latency that is still high and still moving may be moved by other replicas' cuts.
        let excess = shift.map_or(0.0, |shift| shift.latency - shift.error) - self.target();
        let is_unsettled =
            excess > ALARM && (cut.abs() < 0.2 || change.latency.abs() > 0.1 + 2.0 * change.error);
        let is_as_expected = self.confirmations() > 0
            && above.abs() < 0.1 + error
            && (probe.is_routine || fall > 0.3);
        let can_cut = !trial.is_truncated && !self.is_light(&trial, reading);

        if (had_queue || is_unsettled) && !is_as_expected && can_cut {
            let is_far_from_known = above < -0.1 && fall > 0.85 * cut;
            let depth = if is_far_from_known { 1.5 * probe.depth } else { excess };
            if above < 0.0 {
                self.set_baseline(&trial, 0.0, 0);
            }
            let restore = if had_queue { self.limit * 1.2 } else { probe.restore };
            let depth = depth.clamp(FIRST_CUT, DEEPEST_CUT);
            return self.cut(Probe { before: trial, restore, depth, is_routine: false }, reading);
        }
        if trial.is_truncated {
        } else if !is_above {
            self.set_baseline(&trial, (0.03 - above).min(0.0), self.confirmations() + 1);
        } else if probe.is_routine && self.doubt.is_some() {
            self.set_baseline(&trial, 0.0, 1);
        } else {
            self.doubt = Some(above.max(above + fall - 0.1));
        }
        // Where latency would have begun to grow.
        let knee = self.limit * (cut - fall.max(0.0)).exp().max(1.0);
        let is_lower = !probe.is_routine && fall > 0.3 + change.error;
        let limit = if is_lower { (1.15 * knee).min(probe.restore) } else { probe.restore };
        self.stride = if probe.is_routine { self.stride } else { USUAL_STRIDE };
        self.last_good = if limit.is_finite() { limit.min(knee) } else { probe.before.in_flight };
        self.set(limit, "steady");
    }

    /// A process that starts into overload has never seen a healthy latency, so probes also run when
    /// nothing looks wrong. They start on a grid of wall-clock time, so that replicas probe together.
    fn probe_on_schedule(&mut self, reading: &Reading) {
        let Some(latest) = &self.latest else { return };
        let (now, is_limiting, confirmations) =
            (reading.now.as_secs_f64(), latest.full > 0.5, self.confirmations());
        let (latencies, least_seconds) = match (confirmations, is_limiting) {
            _ if self.doubt.is_some() => (16.0, 1.0),
            (0, _) => (4.0, 0.25),
            (1, true) => (32.0, 2.0),
            (1, false) => (128.0, 8.0),
            (_, true) => (128.0, 4.0),
            (_, false) => (1024.0, 64.0),
        };
        let period = (latencies * latest.hold).max(least_seconds).log2().ceil().exp2();
        let is_due = (now / period).floor() * period > self.stepped_at || self.was_observing;
        let is_busy = reading.in_flight as f64 >= latest.in_flight / 2.0;
        let is_loaded =
            self.starts_open && latest.in_flight >= LIGHT_LOAD && latest.count >= 3 * LEAST_SAMPLES;
        let is_wanted = (is_limiting || is_loaded) && !self.is_light(latest, reading);
        // While the ceiling rises quickly and latency does not, every trial confirms the baseline.
        if is_due && is_busy && is_wanted && !(self.reason == "rising" && self.stride > 0.4) {
            let waits_for_others = is_limiting && (confirmations > 0 || self.doubt.is_some());
            let suspected = self.doubt.filter(|_| is_limiting).unwrap_or(0.0);
            let depth = suspected.clamp(FIRST_CUT, LN_2);
            let (before, restore) = (latest.clone(), self.limit);
            let start = now + CLOCK_SKEW + before.median / 2.0;
            self.cut(Probe { before, restore, depth, is_routine: true }, reading);
            self.window =
                if waits_for_others { Window::not_before(start) } else { Window::default() };
        }
    }

    /// Keeps a cut from doing harm while no trial can end.
    fn keep_moving(&mut self, reading: &Reading) {
        let (now, longest) = (reading.now.as_secs_f64(), self.hold.max(SHORTEST_TRIAL));
        let is_stalled =
            self.pace.is_some() && now - self.last_ending > longest * 4f64.powi(self.stalls + 1);
        let is_crowded = reading.queued > reading.queue_budget / 2;
        let gives_up = |probe: &mut Probe| {
            is_stalled || (is_crowded && probe.is_routine && probe.before.full <= 0.5)
        };
        if let Some(probe) = self.probe.take_if(gives_up) {
            if std::env::var("DBG").is_ok() {
                println!("{:.2} giveup {is_stalled}", now % 1000.0);
            } //DBG
            self.baseline.iter_mut().for_each(|baseline| baseline.confirmations += 1);
            self.set(probe.restore, "steady");
            self.window = Window::default();
        } else if is_stalled && reading.in_flight >= self.ceiling() && self.reason != "overloaded" {
            // Streams may hold every slot. One more request shows whether the backend has room.
            self.stalls += 1;
            self.set(reading.in_flight as f64 + 1.0, "rising");
        }
    }
}

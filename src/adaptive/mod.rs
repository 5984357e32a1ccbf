//! Finds the ceiling from latency. It has no clock or lock: readings come in, and decisions go out.
//!
//! It steers latency to a little above a baseline, as TCP Vegas does (Brakmo and Peterson, IEEE JSAC
//! 1995). It measures that baseline with brief cuts that replicas make at the same moment, as BBR does
//! (Cardwell et al., ACM Queue 2016). `docs/adaptive-capacity.md` explains it in one page.
//!
//! Shifts, steps and depths are natural logarithms of ratios. Times are in seconds.

mod probe;
mod sample;
mod schedule;
mod steering;
mod trial;
mod window;

use std::time::Duration;

use self::probe::{GREATEST_DEPTH, LEAST_DEPTH, Probe};
pub(crate) use self::sample::{Ending, Reading, Sample, Samples};
use self::schedule::Schedule;
use self::steering::Steering;
use self::trial::{Shift, Trial};
use self::window::{MAX_ANSWERS, Window};
use crate::decision::Decision;

#[rustfmt::skip] fn k(name: &str, usual: f64) -> f64 { static K: std::sync::LazyLock<Vec<(String, f64)>> = std::sync::LazyLock::new(|| std::env::vars().filter_map(|(n, v)| Some((n.strip_prefix("k_")?.to_owned(), v.parse().ok()?))).collect()); K.iter().find(|e| e.0 == name).map_or(usual, |e| e.1) } //DBG

/// Latency this far above the target is too much for steering, and calls for a probe.
const ALARM: f64 = 0.18;
/// With fewer in flight and room to spare, slower answers are put down to the requests themselves.
const LIGHT_LOAD: f64 = 8.0;
const LEAST_SAMPLES: usize = 10;
/// A standard error that is good enough for any step.
const PRECISION: f64 = 0.04;
const SHORTEST_TRIAL: f64 = 0.01;
/// The most that replicas' clocks may differ.
const CLOCK_SKEW: f64 = 0.1;
/// How long a ceiling that holds nothing back is kept.
const UNUSED_CEILING_LIFETIME: f64 = 60.0;

#[derive(Clone, Debug)]
pub(crate) struct Limiter {
    steering: Steering,
    schedule: Schedule,
    window: Window,
    probe: Option<Probe>,
    baseline: Option<Baseline>,
    /// The last trial outside a probe.
    latest: Option<Trial>,
    min_limit: f64,
    starts_open: bool,
    /// The median latency of the last trial, and its `hold`.
    pace: Option<f64>,
    hold: f64,
    dispersion: f64,
    was_observing: bool,
    last_ending: f64,
    last_limited: f64,
    /// How often the ceiling was raised since the last ending, because nothing ended.
    stalls: i32,
}

/// Latency without a queue: a trial's, shifted by `offset`.
#[derive(Clone, Debug)]
struct Baseline {
    trial: Trial,
    offset: f64,
}

impl Baseline {
    fn shift_of(&self, trial: &Trial) -> Option<Shift> {
        let shift = trial.shift_from(&self.trial)?;
        Some(Shift { value: shift.value - self.offset, latency: shift.latency - self.offset, ..shift })
    }
}

impl Limiter {
    /// A limiter that limits nothing until it has evidence.
    pub(crate) fn open() -> Self {
        Self { starts_open: true, ..Self::starting_at(f64::INFINITY) }
    }

    pub(crate) fn starting_at(limit: f64) -> Self {
        Self {
            steering: Steering::new(limit),
            schedule: Schedule::default(),
            window: Window::first(),
            probe: None,
            baseline: None,
            latest: None,
            min_limit: 1.0,
            starts_open: false,
            pace: None,
            hold: 0.0,
            dispersion: 1.0,
            was_observing: false,
            last_ending: 0.0,
            last_limited: 0.0,
            stalls: 0,
        }
    }

    pub(crate) fn set_limit(&mut self, limit: usize) {
        self.steering = Steering::new(limit as f64);
    }

    pub(crate) fn set_min_limit(&mut self, limit: usize) {
        self.min_limit = limit.max(1) as f64;
    }

    /// How long until the next step.
    pub(crate) fn interval(&self) -> Duration {
        Duration::from_secs_f64(self.pace.map_or(0.002, |pace| (pace / 8.0).clamp(0.001, 0.25)))
    }

    pub(crate) fn step(&mut self, reading: &Reading) -> Decision {
        let (now, before) = (reading.now.as_secs_f64(), self.steering.ceiling());
        let usual = self.baseline.as_ref().map(|baseline| baseline.trial.median);
        self.window.add(reading, before, usual);
        if !reading.samples.is_empty() || reading.queued == 0 {
            (self.last_ending, self.stalls) = (now, 0);
        }
        if let Some((trial, shift)) = self.finished_trial(now) {
            // Quick refusals say nothing of how long work takes.
            let least = usual.filter(|_| trial.has_collapsed()).unwrap_or(0.0);
            (self.pace, self.hold) = (Some(trial.median.max(least)), trial.hold.max(least));
            #[rustfmt::skip] let dbg = (k("dbg", 0.0) > 0.0).then(|| format!("{:.2} r{:x} L{:.0} n{} if{:.0}/{} m{:.3} f{:.2} s{:.2}±{:.2} c{:.2?}", now % 1000.0, (self as *const Self as usize >> 4) % 251, self.steering.limit(), trial.count, trial.in_flight, reading.in_flight, trial.median, trial.failed, shift.map_or(f64::NAN, |s| s.value), shift.map_or(0.0, |s| s.error), self.probe.as_ref().and_then(|p| trial.shift_from(&p.before)).map(|c| (c.value, c.error)))); //DBG
            self.dispersion = trial.dispersion.min(k("dcap", 10.0)).max(self.dispersion * 0.95);
            let wp = self.probe.is_some(); //DBG
            self.learn(trial, shift, reading);
            #[rustfmt::skip] let _ = dbg.filter(|_| k("dbg", 0.0) > 1.0 || wp || self.probe.is_some() || self.steering.reason() == "overloaded").map(|dbg| println!("{} > {:.0}{:.2}", dbg.replace("Some", "").replace("cNone", ""), self.steering.limit(), self.steering.reason())); //DBG
            self.clamp(reading);
            let is_same = self.steering.ceiling() == before;
            self.window = if is_same { Window::open(now) } else { Window::default() };
        } else {
            if !reading.is_observing {
                self.keep_moving(reading);
                self.probe_on_schedule(reading);
                self.clamp(reading);
            }
            self.schedule.advance(now);
            self.was_observing = reading.is_observing;
        }
        match self.steering.limit().is_finite() {
            true => Decision::new(self.steering.ceiling(), self.steering.reason()),
            false => Decision::fallback(self.steering.reason()),
        }
    }

    fn clamp(&mut self, reading: &Reading) {
        let (limit, capacity) = (self.steering.limit(), reading.capacity as f64);
        if limit > capacity {
            let limit = if self.starts_open { f64::INFINITY } else { capacity };
            self.steering.set(limit, "at_capacity");
        }
        self.steering.set(self.steering.limit().max(self.min_limit), self.steering.reason());
    }

    /// A trial lasts until its result is clear, or precise, or as precise as it is worth waiting for.
    fn finished_trial(&mut self, now: f64) -> Option<(Trial, Option<Shift>)> {
        let (count, age) = (self.window.count(), self.window.age(now));
        // It must be long enough to have seen the slow requests too.
        let usual = self.baseline.as_ref().map_or(0.0, |baseline| baseline.trial.hold);
        let least_age = usual.min(self.hold) / if self.probe.is_some() { k("pa", 2.0) } else { 1.0 };
        let least_count = LEAST_SAMPLES.min(self.steering.ceiling().saturating_mul(3));
        if count < least_count || age < least_age.max(SHORTEST_TRIAL) {
            return None;
        }
        let trial = self.window.examine()?;
        let shift = self.baseline.as_ref().and_then(|baseline| baseline.shift_of(&trial));
        let target = self.steering.target();
        let is_known = match (&self.probe, shift) {
            (Some(probe), _) => probe.is_decided_by(&trial, age),
            (None, Some(Shift { value, error, own_error, .. })) => {
                let is_low = value + 2.0 * error < target && own_error < 0.1;
                own_error <= PRECISION || value - 3.0 * error > target || is_low
            }
            // A first baseline is only a guess, and in a flood it gets worse with every moment.
            (None, None) => self.baseline.is_none() || count >= 5 * LEAST_SAMPLES,
        };
        let is_long = count >= MAX_ANSWERS
            || (count >= (3 * LEAST_SAMPLES).max((k("disp", 8.0) * self.dispersion) as usize) && age >= k("long", 30.0) * trial.median.max(trial.hold / 4.0));
        let is_finished = trial.has_collapsed() || (count >= LEAST_SAMPLES.max((k("disp", 8.0) * self.dispersion) as usize) && is_known) || is_long;
        is_finished.then_some((trial, shift))
    }

    /// The ceiling that a cut starts from: the one in force if it binds, and otherwise the load.
    fn load(&self, trial: &Trial, reading: &Reading) -> f64 {
        let ceiling = self.steering.limit().min(reading.capacity as f64);
        let running = trial.in_flight.max(reading.in_flight as f64);
        if trial.full > 0.5 { ceiling } else { running.min(ceiling) }
    }

    fn is_light(&self, trial: &Trial, reading: &Reading) -> bool {
        let load = self.load(trial, reading);
        load.round() <= self.min_limit || (load < LIGHT_LOAD && trial.full <= 0.5)
    }

    fn learn(&mut self, trial: Trial, shift: Option<Shift>, reading: &Reading) {
        if trial.has_collapsed() {
            (self.probe, self.latest) = (None, None);
            if !reading.is_observing && (trial.full > 0.5 || !self.is_light(&trial, reading)) {
                self.steering.collapse(self.load(&trial, reading).min(2.0 * trial.in_flight));
            }
            return;
        }
        match self.probe.take() {
            Some(probe) if reading.is_observing => self.steering.set(probe.restore, "steady"),
            Some(probe) => self.after_probe(probe, trial, shift, reading),
            None => {
                self.after_trial(&trial, shift, reading);
                self.latest = self.probe.is_none().then_some(trial);
            }
        }
    }

    fn set_baseline(&mut self, trial: &Trial, offset: f64) {
        self.baseline = Some(Baseline { trial: trial.clone(), offset });
    }

    fn after_trial(&mut self, trial: &Trial, shift: Option<Shift>, reading: &Reading) {
        let target = self.steering.target();
        let Some(shift) = shift.filter(|shift| shift.value > -(if trial.is_truncated { 0.5 } else { 0.1 }) - 2.0 * shift.error) else {
            // The first trial, a new kind of traffic, or a backend that has become quicker.
            // The first few answers of many requests are the quickest, and not typical.
            let unanswered = (reading.in_flight as f64 / trial.count as f64).max(1.0);
            self.set_baseline(trial, if shift.is_none() { k("first", 0.15) * unanswered.ln() } else { 0.0 });
            self.schedule.doubt();
            return self.raise(trial, target, reading);
        };
        let excess = shift.value - target;
        let is_limiting = trial.full > 0.5;
        // A backlog that is draining by itself, as after a pause, needs no cut.
        let is_draining = !is_limiting && (reading.in_flight as f64) < 0.9 * trial.in_flight;
        let is_alarming = excess > ALARM + 2.0 * shift.error && !is_draining;
        if excess <= 0.0 {
            self.raise(trial, -excess, reading);
        } else if reading.is_observing {
        } else if self.is_light(trial, reading) {
            // Nothing is learned here, but a ceiling at its least must be able to rise again.
            if is_limiting {
                self.set_baseline(trial, 0.0);
            }
        } else if is_limiting && self.steering.is_untried() {
            self.steering.lower(excess);
        } else if is_alarming || (is_limiting && self.steering.has_sunk()) {
            let restore = if is_limiting { self.steering.highest_recent() } else if shift.latency < target + ALARM { self.steering.limit() } else { (k("re", 1.25) * self.load(trial, reading)).min(self.steering.limit()) };
            let depth = shift.latency - shift.error - target;
            let before = trial.clone();
            self.cut(Probe { before, restore, depth, is_routine: false, found_queue: false, was_flat: false }, reading);
        } else if is_limiting {
            self.steering.lower(excess);
        }
    }

    /// Latency is `room` below the target.
    fn raise(&mut self, trial: &Trial, room: f64, reading: &Reading) {
        let now = reading.now.as_secs_f64();
        if trial.full >= 0.02 && !reading.is_observing {
            self.last_limited = now;
            return self.steering.raise(room, reading.capacity as f64);
        }
        if self.starts_open && now - self.last_limited > UNUSED_CEILING_LIFETIME {
            self.steering.set(f64::INFINITY, "open");
        }
        self.steering.stay(trial.in_flight);
    }

    fn cut(&mut self, mut probe: Probe, reading: &Reading) {
        probe.depth = probe.depth.clamp(LEAST_DEPTH, GREATEST_DEPTH);
        let load = self.load(&probe.before, reading);
        self.steering.set((load / probe.depth.exp()).round().min(load.round() - 1.0), "probing");
        (self.probe, self.latest) = (Some(probe), None);
        self.last_limited = reading.now.as_secs_f64();
    }

    fn after_probe(&mut self, probe: Probe, trial: Trial, shift: Option<Shift>, reading: &Reading) {
        let Some(effect) = probe.effect(&trial) else {
            self.set_baseline(&trial, 0.0);
            self.schedule.confirm();
            return self.steering.set(probe.restore, "steady");
        };
        let (limit, target) = (self.steering.limit(), self.steering.target());
        let (above, error) = shift.map_or((0.0, 0.0), |shift| (shift.value, shift.error));
        let excess = shift.map_or(0.0, |shift| shift.latency - shift.error) - target;
        let is_as_before = above.abs() < k("same", 0.1) + error;
        let has_more = (effect.shows_queue() && !(is_as_before && self.schedule.is_confirmed())) || (excess > ALARM && effect.is_unsettled());
        let was_flat = !has_more;
        let has_more = has_more || (excess > k("two", 0.18) && !probe.was_flat);
        if has_more && !trial.is_truncated && !self.is_light(&trial, reading) {
            let is_far_from_known = above < -0.1 && effect.fall > 0.85 * effect.cut;
            let depth = if is_far_from_known { 1.5 * probe.depth } else if was_flat { 0.0 } else { excess };
            if above < 0.0 {
                self.set_baseline(&trial, 0.0);
            }
            self.schedule.doubt();
            let restore = if effect.shows_queue() { limit * 1.2 } else if effect.fall > 0.2 { probe.restore.min(1.2 * probe.before.in_flight) } else { probe.restore };
            let found_queue = probe.found_queue || effect.shows_queue();
            return self.cut(Probe { before: trial, restore, depth, is_routine: false, found_queue, was_flat }, reading);
        }

        // Where latency would have begun to grow.
        let fall = effect.fall.max(0.0);
        let knee = limit * (effect.cut - fall).exp().max(1.0);
        let is_lower = fall > target + 0.1 + effect.change.error;
        let limit = if is_lower { (1.15 * knee).min(probe.restore) } else { probe.restore };
        let last_good = if limit.is_finite() { limit.min(knee) } else { probe.before.in_flight };
        self.steering.settle(limit, last_good, probe.is_costly() && !is_lower);

        // Other replicas may be keeping latency up. If each aimed above what it found, they would
        // drive each other upwards, so the aim rises only a little with each probe.
        let rise = (fall - self.steering.target() + k("slack", 0.05)).max(-above).min(0.0);
        if !trial.is_truncated || above > 0.0 {
            self.set_baseline(&trial, if probe.is_costly() { 0.0 } else { rise });
        }
        match (is_as_before && !probe.found_queue) || (!limit.is_finite() && above > -0.1 - error) {
            true => self.schedule.confirm(),
            false => self.schedule.doubt(),
        }
    }

    fn probe_on_schedule(&mut self, reading: &Reading) {
        let Some(latest) = &self.latest else { return };
        let (now, is_limiting) = (reading.now.as_secs_f64(), latest.full > 0.5);
        let is_due = self.schedule.is_due(latest, now) || self.was_observing;
        let is_busy = reading.in_flight as f64 >= latest.in_flight / 2.0;
        let is_loaded = latest.in_flight >= LIGHT_LOAD && latest.count >= 3 * LEAST_SAMPLES;
        let is_wanted = is_limiting || (is_loaded && self.starts_open);
        if is_due && is_busy && is_wanted && !self.is_light(latest, reading) && !self.steering.is_climbing() {
            let depth = if is_limiting { self.steering.target() + if self.schedule.is_confirmed() { k("depth", 0.3) } else { k("deep", 0.7) } } else { LEAST_DEPTH };
            let (before, restore) = (latest.clone(), self.steering.limit());
            let all_have_cut = now + CLOCK_SKEW + before.median / 2.0;
            self.cut(Probe { before, restore, depth, is_routine: true, found_queue: false, was_flat: false }, reading);
            self.window = if is_limiting { Window::not_before(all_have_cut) } else { Window::default() };
        }
    }

    /// Keeps a cut from doing harm while no trial can end.
    fn keep_moving(&mut self, reading: &Reading) {
        let (now, longest) = (reading.now.as_secs_f64(), self.hold.max(SHORTEST_TRIAL));
        let is_stalled =
            self.pace.is_some() && now - self.last_ending > longest * 4f64.powi(self.stalls + 1);
        let is_crowded = reading.queued > reading.queue_budget / 2;
        let gives_up = |probe: &mut Probe| (is_stalled && k("gu", 0.0) > 0.0) || (probe.is_routine && (is_stalled || (is_crowded && probe.is_costly())));
        if let Some(probe) = self.probe.take_if(gives_up) {
            #[rustfmt::skip] let _ = (k("dbg", 0.0) > 0.0).then(|| println!("{:.2} giveup {is_stalled}", now % 1000.0)); //DBG
            self.schedule.confirm();
            self.steering.set(probe.restore, "steady");
            self.window = Window::default();
        } else if is_stalled
            && reading.in_flight >= self.steering.ceiling()
            && self.steering.reason() != "overloaded"
        {
            // Streams may hold every slot. One more request shows whether the backend has room.
            self.stalls += 1;
            self.steering.set(reading.in_flight as f64 + 1.0, "rising");
        } else if let Some(usual) = self.load_before_swamping(reading) {
            #[rustfmt::skip] let _ = (k("dbg", 0.0) > 0.0).then(|| println!("{:.2} swamped {} {usual}", now % 1000.0, reading.in_flight)); //DBG
            self.steering.settle(k("su", 1.5) * usual, 0.0, true);
            (self.window, self.latest, self.last_limited) = (Window::default(), None, now);
        }
    }

    /// A backend that thrashes answers too little for any trial to end. It shows as requests that pile
    /// up much faster than they are answered, where there had been answers under load before.
    fn load_before_swamping(&self, reading: &Reading) -> Option<f64> {
        let (in_flight, count) = (reading.in_flight as f64, self.window.count());
        let (usual, patience) = match &self.latest {
            Some(latest) => (latest.in_flight, k("sa", 2.0) * self.hold),
            None if self.baseline.is_none() && count >= k("sn", 3.0) as usize && in_flight > k("so", 6.0) * self.window.mean_in_flight() => {
                (self.window.mean_in_flight(), k("ss", 3.0) * self.window.shortest())
            }
            None => return None,
        };
        let is_swamped = self.window.age(reading.now.as_secs_f64()) > patience.max(k("sm", 0.25))
            && in_flight > usual + 2.0 * count as f64 + usual.max(16.0);
        (is_swamped && usual >= k("sl", 4.0) && self.steering.limit() > in_flight).then_some(usual)
    }
}

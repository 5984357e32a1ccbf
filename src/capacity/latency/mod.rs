//! Finds the ceiling from latency.
//!
//! Latencies and the factors below are natural logarithms, so that their differences are ratios.

mod window;

use std::f64::consts::LN_2;
use std::time::Duration;

use self::window::{Finding, Trial, Window};
use super::{Controller, Decision, Observation};

/// Latency is steered to 1.25 times the baseline: a short queue in the backend keeps it busy.
const TARGET: f64 = 0.223;
/// A further 1.2 times is too far for steering, and may mean that the baseline has moved.
const ALARM: f64 = 0.182;
/// A probe divides the ceiling by 1.5 to 4. The least must be more than `TARGET`: then each probe
/// lowers a baseline that is too high, and none can creep up.
const PROBE_DEPTH: (f64, f64) = (0.405, 2.0 * LN_2);
/// If latency fell by this much of what the ceiling did, the backend may still have a queue.
const STILL_QUEUED: f64 = 0.75;
/// Two trials of the same thing seldom differ by more than this.
const NOISE: f64 = 0.13;
/// With fewer in flight and room to spare, slower answers are put down to the requests themselves.
/// A probe would leave so few slots that the next burst would wait.
const LIGHT_LEVEL: f64 = 8.0;
const TRIALS_BETWEEN_PROBES: u32 = 16;
const TRIALS_UNTIL_RECHECK: u32 = 4;

/// Finds the ceiling of any backend that gets slower when it has too much to do.
///
/// It keeps latency a quarter above what it is without queueing, and measures that baseline by
/// lowering the ceiling for a moment now and then. Latency is the time from admission to the first
/// frame of the response, so neither the wait in the queue nor the length of a stream moves it. Mark
/// timeouts and refusals with [`Meter::overloaded`](crate::Meter::overloaded).
///
/// Its reasons are `starting`, `rising`, `steady`, `falling`, `probing`, `overloaded`, `underused` and
/// `at_capacity`. See [`capacity`](crate::capacity) for an example.
#[derive(Clone, Debug)]
pub struct LatencyController {
    min_ceiling: usize,
    /// The ceiling before rounding, so that small steps add up.
    limit: f64,
    reason: &'static str,
    baseline: Option<f64>,
    /// While probing, the trial to compare with.
    probed_from: Option<Point>,
    trials_until_probe: u32,
    /// Whether the last probe failed to confirm the baseline.
    is_in_doubt: bool,
    /// A step up is doubled this many times. It grows while latency does not answer.
    momentum: i32,
    /// About how long a request takes. `None` before the first.
    pace: Option<Duration>,
    is_idle: bool,
    window: Window,
}

/// The latency that a trial found at a limit.
#[derive(Clone, Copy, Debug)]
struct Point {
    limit: f64,
    level: f64,
    limited: bool,
    is_probe: bool,
    latency: f64,
    error: f64,
    mean: f64,
}

impl Point {
    /// It errs on the high side: a baseline that is too low starves the backend, and one that is too
    /// high only lengthens its queue a little.
    fn as_baseline(self) -> f64 {
        self.latency + (2.0 * self.error).min(0.1)
    }
}

impl Default for LatencyController {
    fn default() -> Self {
        Self::new()
    }
}

impl LatencyController {
    /// A controller that starts at a ceiling of 8, and may go down to 1.
    pub fn new() -> Self {
        Self {
            min_ceiling: 1,
            limit: 8.0,
            reason: "starting",
            baseline: None,
            probed_from: None,
            trials_until_probe: TRIALS_BETWEEN_PROBES,
            is_in_doubt: true,
            momentum: 3,
            pace: None,
            is_idle: false,
            window: Window::default(),
        }
    }

    /// Sets where it starts. It doubles at most once in four latencies and ten new responses, so raise
    /// this if requests are slow, or are long streams.
    #[must_use]
    pub fn initial_ceiling(mut self, ceiling: usize) -> Self {
        self.limit = ceiling as f64;
        self
    }

    /// Sets the least that it may choose, which is never below 1.
    #[must_use]
    pub fn min_ceiling(mut self, ceiling: usize) -> Self {
        self.min_ceiling = ceiling.max(1);
        self
    }

    fn ceiling(&self) -> usize {
        self.limit.round() as usize
    }

    fn learn(&mut self, Trial { level, limited, finding }: Trial) {
        let level = level.min(self.ceiling() as f64);
        let probed_from = self.probed_from.take();
        match finding {
            Finding::Overload(wasted) => {
                let from = if limited { level } else { self.limit };
                self.set(from * (1.0 - wasted).clamp(0.5, 0.9), "overloaded");
                self.momentum = -2;
            }
            Finding::Latency { latency, error, mean } => {
                let is_probe = probed_from.is_some();
                let point =
                    Point { limit: self.limit, level, limited, is_probe, latency, error, mean };
                match probed_from {
                    Some(before) => self.after_probe(before, point),
                    None => self.after_trial(point),
                }
            }
        }
    }

    fn after_trial(&mut self, point: Point) {
        let baseline = self.baseline.get_or_insert(point.as_baseline());
        // With a margin, since the least of many noisy trials would be too low.
        *baseline = baseline.min(point.latency + 3.0 * point.error + NOISE);
        if self.excess(point) > ALARM || (point.limited && self.trials_until_probe == 0) {
            self.probe(point);
        } else {
            self.steer(point);
        }
    }

    fn probe(&mut self, from: Point) {
        let is_light = !from.limited && from.level < LIGHT_LEVEL;
        if is_light || from.level.round() <= self.min_ceiling as f64 {
            self.set_baseline(from.as_baseline(), is_light);
            return self.steer(from);
        }
        let depth = self.excess(from).clamp(PROBE_DEPTH.0, PROBE_DEPTH.1);
        self.set((from.level / depth.exp()).floor(), "probing");
        self.probed_from = Some(from);
        self.momentum = 0;
    }

    /// A slower backend and a longer queue look alike, but only the queue shrinks with the ceiling.
    fn after_probe(&mut self, before: Point, point: Point) {
        let cut = (before.level / point.level).ln();
        // Both kinds of mean must agree, since noise fools them in different ways.
        let fall = (before.latency - point.latency).min(before.mean - point.mean + 0.05);
        let old = self.baseline.unwrap_or(point.latency);
        if fall < -NOISE {
            // Something else changed meanwhile, so the two cannot be compared.
            self.after_trial(point);
        } else if point.limited && fall > STILL_QUEUED * cut {
            let was_in_doubt = self.is_in_doubt;
            self.set_baseline(old.min(point.as_baseline()), true);
            if was_in_doubt && point.latency < old - NOISE {
                self.probe(point);
            } else {
                self.after_trial(point);
            }
        } else if before.limited && !before.is_probe && point.latency > old + ALARM + NOISE {
            // The trial that raised the alarm may be partly from before the change.
            self.probe(point);
        } else {
            self.set_baseline(point.as_baseline(), (point.as_baseline() - old).abs() > ALARM);
            self.steer(before);
        }
    }

    fn set_baseline(&mut self, latency: f64, is_in_doubt: bool) {
        (self.baseline, self.is_in_doubt) = (Some(latency), is_in_doubt);
        self.trials_until_probe =
            if is_in_doubt { TRIALS_UNTIL_RECHECK } else { TRIALS_BETWEEN_PROBES };
    }

    /// Goes half of the way that a simple queue would call for, which is stable for a backend that
    /// thrashes too.
    fn steer(&mut self, point: Point) {
        let excess = self.excess(point).max(-TARGET);
        if !point.limited && excess <= ALARM {
            return self.set(point.limit, "underused");
        }
        let is_unloaded = excess < -TARGET / 2.0;
        let step =
            if is_unloaded { -excess / 2.0 * 2f64.powi(self.momentum) } else { -excess / 2.0 };
        let from = if point.limited { point.limit } else { point.level };
        let reason = match excess {
            _ if is_unloaded => "rising",
            _ if excess > TARGET / 2.0 => "falling",
            _ => "steady",
        };
        self.set(from * step.clamp(-LN_2, LN_2).exp(), reason);
        if is_unloaded {
            self.momentum = (self.momentum + 1).min(3);
        } else {
            self.momentum = 0;
            self.trials_until_probe = self.trials_until_probe.saturating_sub(1);
        }
    }

    /// How far a latency is above the target.
    fn excess(&self, point: Point) -> f64 {
        point.latency - self.baseline.unwrap_or(point.latency) - TARGET
    }

    fn set(&mut self, limit: f64, reason: &'static str) {
        (self.limit, self.reason) = (limit, reason);
    }

    fn keep_pace(&mut self, seen: &Observation) {
        let (responded, ended) = (seen.timings.responded, seen.timings.all());
        self.is_idle = ended.count == 0 && seen.in_flight() == 0;
        let sample = if responded.count > 0 { responded } else { ended };
        if sample.count > 0 {
            let mean = sample.time().div_f64(sample.count as f64);
            let pace = self.pace.unwrap_or(mean);
            // Timeouts may lengthen it, but quick refusals say nothing of how long work takes.
            let mean = if responded.count > 0 { mean } else { mean.max(pace) };
            let part = (sample.count as f64 / 32.0).min(1.0);
            self.pace = Some(pace.mul_f64(1.0 - part) + mean.mul_f64(part));
        }
    }
}

impl Controller for LatencyController {
    fn step(&mut self, seen: &Observation) -> Decision {
        self.keep_pace(seen);
        if let Some(pace) = self.pace {
            self.window.add(seen, self.ceiling(), pace);
            let is_probing = self.probed_from.is_some();
            let expected = self.baseline.filter(|_| !is_probing).map(|baseline| baseline + TARGET);
            if let Some(trial) = self.window.trial(pace, expected) {
                self.window = Window::default();
                self.learn(trial);
            }
        }
        if self.limit > seen.capacity() as f64 {
            self.set(seen.capacity() as f64, "at_capacity");
        }
        self.limit = self.limit.max(self.min_ceiling as f64);
        Decision::new(self.ceiling(), self.reason)
    }

    fn interval(&self) -> Duration {
        match self.pace {
            _ if self.is_idle && self.pace.is_some() => Duration::from_millis(100),
            Some(pace) => (pace / 3).clamp(Duration::from_millis(2), Duration::from_millis(250)),
            None => Duration::from_millis(10),
        }
    }
}

//! Moves the limits of an episode to the highest load at which its witnesses are on time.
//!
//! A witness is a stream that has been late in the episode, or that belongs to a limited route. Delay
//! is kept near a target as in TCP Vegas (Brakmo and Peterson, IEEE JSAC 1995), and the target is
//! higher for a smaller limit as in Swift (Kumar et al., SIGCOMM 2020), so that replicas share a backend.

use super::limit::{Limit, LimitId};
use super::limits::{Limits, MUCH_SLOWER};
use super::route::{Route, SILENCE};
use super::stream::{FAILING, Stream};

/// A limited route may be slower than usual by the first part, plus the second over the root of its limit.
const OWN_ALLOWANCE: (f64, f64) = (0.12, 0.35);
/// Another route may be slower by this part, and these seconds.
const VICTIM_ALLOWANCE: (f64, f64) = (0.3, 0.004);
/// A window is judged once its error is this part of the allowance, or it has this many requests.
const PRECISION: f64 = 0.35;
const LARGEST_WINDOW: f64 = 128.0;
/// A window is judged sooner if it is this many standard errors from the target.
const CLEAR: f64 = 2.5;
/// A window covers two hold times, or these seconds if that is less.
const LONGEST_SPAN: f64 = 0.15;
/// Pressure is delay over the allowance. Under the first figure a limit climbs, and over the second it falls.
const SLACK: f64 = 0.5;
const EXCESS: f64 = 2.5;
/// Between those figures, limits move by this part for each unit of pressure.
const GAIN: f64 = 0.06;
const SHARED_RISE: (f64, f64) = (8.0, 0.6);
/// So many small cuts in a row lead to larger ones.
const PATIENCE: u8 = 4;
/// The first cut and the deepest, as the part that they keep. Each is twice as deep as the one before.
const FIRST_CUT: f64 = 0.88;
const DEEPEST_CUT: f64 = 0.5;
/// Cuts are judged once they have kept only this part. They pay if latency has fallen to the second.
const JUDGED_AT: f64 = 0.6;
const PAYS: f64 = 0.8;
/// Latency this many times the usual may come from a backlog that other replicas have yet to cut. It is
/// accepted only after this many latencies, and these seconds.
const GRAVE: (f64, f64, f64) = (2.2, 10.0, 4.0);
/// Cuts that have not paid stop once they have kept only this part.
const LEAST_UNPAID: f64 = 0.15;
/// A new normal under this many times the old one may be another replica's doing. It then becomes the
/// target, with this margin, and not the baseline. Otherwise replicas would outbid each other.
const MILD: (f64, f64) = (2.2, 1.04);
/// When cuts are taken back, a limit grows by at most this factor at once.
const MOST_RESTORED: f64 = 4.0;
/// A late witness is waited for during this many of its latencies, and at least these seconds.
const AWAITED: (f64, f64) = (6.0, 1.0);
/// Latencies are compared once their error is this part of them.
const COMPARABLE: f64 = 0.05;
/// A dip keeps this part of the limits. The first comes after this many hold times, and at least
/// these seconds; they get up to this many times rarer while they confirm the baseline.
const DIP: f64 = 0.74;
const DEEPER_DIP: f64 = 0.6;
const DIP_INTERVAL: (f64, f64) = (24.0, 16.0);
const RAREST_DIPS: f64 = 8.0;
/// Other replicas have begun their dips after this many seconds.
const REPLICA_SKEW: f64 = 0.25;
/// A cut is waited for during this many hold times, and at least these seconds.
const LONGEST_DRAIN: (f64, f64) = (4.0, 10.0);
/// If nothing ends for this many latencies, and at least these seconds, one more request is let in.
const STANDSTILL: (f64, f64) = (4.0, 2.0);

#[derive(Clone, Copy, Debug, PartialEq)]
enum Phase {
    /// Small steps. `tried` is the limit that has just risen alone.
    Steady { tried: Option<LimitId>, late_steps: u8 },
    /// Cuts, until the witnesses are on time or the cuts are seen not to pay. `kept` is the part of
    /// the load that is left of that at which latency was last compared.
    Falling { last_cut: f64, kept: f64 },
    /// A short cut that measures the baseline again, which may have been learned under load.
    Dipping { began: f64, is_deep: bool },
}

/// What the witnesses' windows say together.
#[derive(Clone, Copy)]
struct Verdict {
    pressure: f64,
    /// Whether some window holds only requests that started under the present limits.
    is_fresh: bool,
}

#[derive(Clone, Debug)]
pub(super) struct Steering {
    phase: Phase,
    changed: f64,
    /// Whether the load has yet to come down to the last cut.
    is_draining: bool,
    /// When cuts began, or were last seen to pay.
    last_paid: f64,
    began: f64,
    next_dip: f64,
    dip_rarity: f64,
    last_tried: LimitId,
    reason: &'static str,
    has_evidence: bool,
    is_restored: bool,
    /// Whether cuts have not paid, so that other routes should be limited or the latency accepted.
    is_futile: bool,
    /// Whether more demand explained the lateness, which makes a slower backend unlikely.
    pub(super) has_demand: bool,
    /// The least load while it drains.
    least_load: u32,
    /// When the lateness began that is being answered.
    pub(super) onset: f64,
}

/// The routes and their limits, at one step.
pub(super) struct Plant<'a> {
    pub(super) routes: &'a mut [Route],
    pub(super) limits: &'a mut Limits,
    pub(super) now: f64,
}

/// A witness, with the delay that it may have.
struct Witness<'a> {
    stream: &'a mut Stream,
    allowance: f64,
    is_victim: bool,
    last_answer: f64,
}

impl Witness<'_> {
    /// The window's delay over the allowance, once that is known well enough.
    fn pressure(&self, least_span: f64) -> Option<f64> {
        let (window, span) = (self.stream.window(), self.stream.window_span());
        if window.count() == 0.0
            || span.end - span.start < least_span && window.count() < LARGEST_WINDOW * 8.0
        {
            return None;
        }
        if window.is_failing() {
            // While others have answers, these errors are the tenant's own.
            return (window.count() >= FAILING && self.last_answer <= span.start.min(span.end - SILENCE))
                .then_some(f64::INFINITY);
        }
        let Some(baseline) = self.stream.baseline() else { return Some(0.0) };
        let pressure =
            ((window.level() / baseline.level()).ln() - baseline.error()) / self.allowance;
        let error = window.error() / self.allowance;
        let is_known = error <= PRECISION || (pressure - 1.0).abs() > CLEAR * error;
        let pressure = pressure - if self.is_victim { 2.0 * error } else { (error - PRECISION).clamp(0.0, 1.0) };
        (is_known || self.is_victim && window.count() >= 16.0 || window.count() >= LARGEST_WINDOW)
            .then_some(pressure)
    }

    /// A stream without a baseline has had only errors, which are judged by its window.
    fn is_alarmed(&self) -> bool {
        self.stream.alarm.is_raised() && self.stream.baseline().is_some()
    }

    fn is_comparable(&self) -> bool {
        let window = self.stream.window();
        window.count() >= LARGEST_WINDOW / 2.0
            || window.count() > 0.0 && window.error() <= COMPARABLE
    }
}

fn own_allowance(level: f64) -> f64 { OWN_ALLOWANCE.0 + OWN_ALLOWANCE.1 / level.sqrt() }

impl Plant<'_> {
    fn witnesses(&mut self) -> impl Iterator<Item = Witness<'_>> {
        let limits = &*self.limits;
        self.routes.iter_mut().flat_map(move |route| {
            let (limit, last_answer) = (limits.steered_of(route), route.last_answer);
            route.streams_mut().filter(|stream| stream.is_witness).map(move |stream| {
                // Quick requests beside a hog's slow ones are its victims, although they share its route.
                let own = limit
                    .filter(|it| stream.usual() * MUCH_SLOWER >= it.hold_time)
                    .map(|it| it.level().max(it.usual));
                let allowance = match own {
                    Some(level) => own_allowance(level),
                    None => VICTIM_ALLOWANCE.0 + VICTIM_ALLOWANCE.1 / stream.usual(),
                };
                Witness {
                    allowance: allowance.ln_1p(),
                    is_victim: own.is_none(),
                    last_answer,
                    stream,
                }
            })
        })
    }

    fn hold_time(&self) -> f64 {
        self.limits.steered().map(|limit| limit.hold_time).fold(0.0, f64::max)
    }

    fn least_span(&self) -> f64 {
        LONGEST_SPAN.min(self.hold_time())
    }

    fn restart_streams(&mut self) {
        let now = self.now;
        self.routes.iter_mut().flat_map(Route::streams_mut).for_each(|stream| stream.restart(now));
    }

    fn scale(&mut self, factor: f64) {
        for (_, limit) in self.limits.cuttable() {
            limit.set(limit.level() * factor, self.now);
        }
    }

    fn remember_levels(&mut self) {
        self.limits.steered_mut().for_each(|limit| limit.previous = limit.level());
    }

    fn restore_levels(&mut self) {
        self.limits.steered_mut().for_each(|limit| limit.set(limit.previous, self.now));
    }
}

impl Steering {
    pub(super) fn new(onset: f64, now: f64) -> Self {
        Self {
            phase: Phase::Steady { tried: None, late_steps: 0 },
            changed: now,
            is_draining: false,
            last_paid: now,
            began: now,
            next_dip: now + 1.0,
            dip_rarity: 1.0,
            last_tried: 0,
            reason: "starting",
            has_evidence: false,
is_restored: false,
            is_futile: false,
            onset,
            has_demand: false,
            least_load: 0,
        }
    }

    pub(super) fn reason(&self) -> &'static str {
        self.reason
    }

    pub(super) fn is_steady(&self) -> bool {
        matches!(self.phase, Phase::Steady { .. })
    }

    pub(super) fn is_futile(&self) -> bool {
 self.is_futile
}

    pub(super) fn has_evidence(&self) -> bool {
        self.has_evidence
    }

    /// Whether the limits may be lower than the backend needs.
    pub(super) fn is_tentative(&self) -> bool {
        matches!(self.phase, Phase::Dipping { .. })
    }

    /// Begins to judge a cut that has kept this part of the load.
    pub(super) fn fall(&mut self, kept: f64, plant: &mut Plant) {
        let now = plant.now;
        for Witness { stream, .. } in plant.witnesses().filter(|it| it.stream.alarm.is_suspect()) {
            stream.before_cuts = Some(stream.present(now));
        }
        plant.witnesses().for_each(|witness| witness.stream.reopen_window(now));
        self.last_paid = now;
        self.has_evidence = true;
        self.enter(Phase::Falling { last_cut: kept, kept }, "falling", plant);
    }

    pub(super) fn dip(&mut self, plant: &mut Plant) {
 let kept = if self.is_tentative() { DEEPER_DIP } else { DIP };
        plant.remember_levels();
        for (_, limit) in plant.limits.cuttable() {
            let level = limit.level();
limit.set((level * kept / (1.0 + own_allowance(level))).max(limit.usual.min(level)), plant.now);
        }
        self.enter(Phase::Dipping { began: plant.now, is_deep: self.is_tentative() }, "probing", plant);
    }

    /// Replicas begin an episode at about the same time. Their dips are at fixed times after that, so
    /// that they all dip together and see the backend without each other's queue.
    fn schedule_dip(&mut self, plant: &Plant) {
        let earliest =
            plant.now - self.began + self.dip_rarity * DIP_INTERVAL.0 * plant.hold_time();
        let grid = earliest.max(1.0).log2().ceil().exp2().min(DIP_INTERVAL.1);
        self.next_dip = self.began + grid * ((earliest / grid).floor() + 1.0);
    }

    fn enter(&mut self, phase: Phase, reason: &'static str, plant: &mut Plant) {
        (self.phase, self.reason, self.changed) = (phase, reason, plant.now);
        (self.is_futile, self.least_load) = (false, u32::MAX);
        self.is_draining = !matches!(phase, Phase::Steady { .. });
        if !self.is_draining {
            plant.witnesses().for_each(|witness| witness.stream.before_cuts = None);
            plant.restart_streams();
        }
    }

    fn settle(&mut self, plant: &mut Plant) {
        self.enter(Phase::Steady { tried: None, late_steps: 0 }, "steady", plant);
    }

    pub(super) fn step(&mut self, plant: &mut Plant) {
        if self.is_futile {
            // No further route has explained the lateness since the last step.
            return self.give_up(plant);
        }
        let longest = LONGEST_DRAIN.1.max(LONGEST_DRAIN.0 * plant.hold_time());
        let load = plant.limits.steered().map(|limit| limit.load).sum();
        if self.is_draining && load < self.least_load {
            (self.least_load, self.changed) = (load, plant.now);
            // The requests that a cut was made for show their latency only as they end.
            let now = plant.now;
            for Witness { stream, .. } in plant.witnesses() {
                let present = stream.present(now);
                stream.before_cuts = stream.before_cuts.map(|before| before.max(PAYS * PAYS * present));
            }
        }
        if self.is_draining && (plant.limits.are_met() || plant.now - self.changed > longest) {
            (self.is_draining, self.changed) = (false, plant.now);
            plant.restart_streams();
        }
        match self.phase {
            Phase::Steady { tried, late_steps } => self.when_steady(tried, late_steps, plant),
            Phase::Falling { last_cut, kept } => self.when_falling(last_cut, kept, plant),
            Phase::Dipping { began, is_deep } => self.when_dipping(began, is_deep, plant),
        }
    }

    /// Judges the windows that are ready, and opens new ones.
    fn take_verdict(&self, plant: &mut Plant) -> Option<Verdict> {
        let (now, least_span, mut verdict) = (plant.now, plant.least_span(), None::<Verdict>);
        let is_first = self.reason == "starting";
        for witness in plant.witnesses() {
            let Some(pressure) = witness.pressure(least_span) else { continue };
            let is_fresh = witness.stream.window_span().start >= self.changed;
            let all = verdict.get_or_insert(Verdict { pressure, is_fresh });
            *all = Verdict {
                pressure: all.pressure.max(pressure),
                is_fresh: all.is_fresh || is_fresh,
            };
            witness.stream.before_cuts = (pressure > 1.0).then(|| witness.stream.window().level());
            if is_first && witness.stream.is_rough() {
                // The load is still that under which the baseline was taken.
                witness.stream.extend_baseline()
            } else if pressure < SLACK && witness.stream.is_rough() {
                witness.stream.refine()
            } else {
                _ = witness.stream.lower_baseline()
            }
            witness.stream.reopen_window(now);
        }
        verdict
    }

    fn when_steady(&mut self, tried: Option<LimitId>, late_steps: u8, plant: &mut Plant) {
        let now = plant.now;
        let has_alarm = plant.witnesses().any(|witness| witness.is_alarmed());
        let verdict = self.take_verdict(plant);
        let pressure = verdict.map_or(0.0, |verdict| verdict.pressure);
        let is_restored = self.is_restored;
        self.is_restored &= verdict.is_none() && !has_alarm;
        if has_alarm || pressure > EXCESS || (pressure > 1.0 && late_steps >= PATIENCE) {
            if is_restored {
                // Load does explain the latency that was just accepted.
                plant.witnesses().for_each(|witness| witness.stream.retract());
            }
            return self.back_off(tried, plant);
        }
        if now >= self.next_dip {
            self.schedule_dip(plant);
            if self.reason == "steady"
                && plant.limits.steered().any(|it| now - it.last_full < LONGEST_SPAN)
            {
                return self.dip(plant);
            }
        }
        if verdict.is_none() {
            return self.end_standstill(plant);
        }
        let binds = plant.limits.steered().any(Limit::binds);
        if pressure <= 1.0 && !(binds && verdict.is_some_and(|verdict| verdict.is_fresh)) {
            self.reason = if binds { self.reason } else { "underused" };
            return;
        }
        plant.witnesses().for_each(|witness| witness.stream.before_cuts = None);
        let is_alone = plant.limits.steered().count() == 1;
        let is_climbing = pressure < SLACK || (pressure <= 1.0 && !is_alone);
        let next = plant.limits.next_binding(self.last_tried).filter(|_| is_climbing);
        plant.remember_levels();
        if pressure > 1.0 {
            plant.scale((GAIN * (1.0 - pressure)).exp());
        }
        for (id, limit) in plant.limits.steered_with_ids() {
            if next == Some(id) {
                // The other limits' witnesses may speak sooner than this one's.
                if is_alone || now - limit.risen >= SHARED_RISE.1.min(SHARED_RISE.0 * limit.hold_time) { limit.rise(now); }
            } else if (SLACK..=1.0).contains(&pressure) && limit.binds() {
                let level = limit.level() * (GAIN * (1.0 - pressure)).exp();
                limit.set(level.min(limit.highest(now).max(limit.level())), now);
            }
            if pressure >= SLACK && tried == Some(id) && (pressure > 1.0 || next.is_none()) {
                limit.slow_down();
            }
        }
        let late_steps = if pressure > 1.0 { late_steps + 1 } else { 0 };
        self.phase = Phase::Steady { tried: next, late_steps };
        (self.changed, self.last_tried) = (now, next.unwrap_or(self.last_tried));
        self.reason = if pressure < SLACK { "rising" } else { "steady" };
    }

    /// Answers lateness. A limit that has just risen alone takes the blame, and otherwise all do.
    fn back_off(&mut self, tried: Option<LimitId>, plant: &mut Plant) {
        let now = plant.now;
        self.onset = now;
        let tried = tried.filter(|&id| plant.limits.cuttable().any(|it| it.0 == id));
        let (is_alone, is_only_suspect) =
            (plant.limits.steered().count() == 1, plant.limits.cuttable().count() == 1);
        for (id, limit) in plant.limits.cuttable() {
            let (level, previous) =
                (limit.level().min(f64::from(limit.load) + 1.0), limit.previous);
            limit.previous = level;
            if tried.is_none_or(|tried| tried == id) {
                if tried.is_some() || is_only_suspect {
                    limit.mark_too_high(level, is_alone, now);
                }
                limit.set((FIRST_CUT * level).min(tried.map_or(level, |_| previous)), now);
            }
        }
        self.fall(FIRST_CUT, plant);
    }

    /// Streams that never end can hold every slot, and then nothing would ever be learned.
    fn end_standstill(&mut self, plant: &mut Plant) {
        let now = plant.now;
        let limited = || plant.routes.iter().filter(|it| plant.limits.steered_of(it).is_some());
        let last_end = limited().map(|route| route.last_end).fold(self.changed, f64::max);
        let latency = limited().map(|route| route.hold_time()).fold(0.0, f64::max);
        if now - last_end > STANDSTILL.1.max(STANDSTILL.0 * latency) {
            for limit in plant.limits.steered_mut().filter(|limit| limit.binds()) {
                limit.set(limit.level() + 1.0, now);
                (self.changed, self.reason) = (now, "rising");
            }
        }
    }

    fn when_falling(&mut self, last_cut: f64, kept: f64, plant: &mut Plant) {
        let (now, least_span) = (plant.now, plant.least_span());
        let is_judged = kept <= JUDGED_AT || plant.limits.are_lowest();
        // A late witness speaks before one that is on time, and then the one with the most requests.
        let is_awaited = |it: &Stream| {
            it.before_cuts
                .is_some_and(|level| now - self.changed < AWAITED.1.max(AWAITED.0 * level))
        };
        let awaits_some = plant.witnesses().any(|witness| is_awaited(witness.stream));
        let ready = plant.witnesses().filter_map(|it| Some((it.pressure(least_span)?, it)));
        let ready = ready.filter(|(pressure, it)| {
            *pressure > 1.0 || it.stream.before_cuts.is_some() || !awaits_some
        });
        let rank =
            |(pressure, it): &(f64, Witness)| (*pressure > 1.0, it.stream.window().count() as u64);
        let Some((pressure, witness)) = ready.max_by_key(rank) else {
            let stood =
                now - self.changed > 2.0 * LONGEST_DRAIN.1.max(LONGEST_DRAIN.0 * plant.hold_time());
            if stood && !plant.witnesses().any(|witness| witness.stream.alarm.is_suspect()) {
                self.settle(plant);
            }
            return;
        };
        if pressure <= 1.0 {
            let from = witness.stream.window_span().start;
            witness.stream.lower_baseline();
            witness.stream.reopen_window(now);
            if plant.witnesses().any(|it| {
                it.is_alarmed() && it.stream.alarm.is_raised_since(from) && it.stream.alarm.last_late().is_some()
            }) {
                return;
            }
            // Lateness has ended at the present load, which may still be above the limit.
            for limit in plant.limits.steered_mut().filter(|limit| !limit.is_met()) {
                limit.set(f64::from(limit.load).min(limit.highest(now)).max(limit.level()), now);
                limit.slow_down();
            }
            return self.settle(plant);
        }
        let (window, usual) = (*witness.stream.window(), witness.stream.usual());
        let (before, is_first) =
            (witness.stream.before_cuts.unwrap_or(0.0), witness.stream.before_cuts.is_none());
        if self.is_draining || is_first {
            witness.stream.before_cuts = Some(before.max(window.level()));
            witness.stream.reopen_window(now);
            // Slow requests take long to drain, and meanwhile no more should start.
            if self.is_draining && kept > JUDGED_AT && window.level() > before {
                plant.scale(FIRST_CUT);
                self.phase = Phase::Falling { last_cut, kept: kept * FIRST_CUT };
            }
            return;
        }
        if !is_judged && window.level() < PAYS * before {
            // The backlog is clearing.
            witness.stream.before_cuts = Some(window.level());
            return witness.stream.reopen_window(now);
        }
        let paid = (PAYS * before).max((usual + before) / 2.0);
        let is_clear = (window.level() / paid).ln().abs() > CLEAR * window.error();
        if is_judged && !is_clear && !witness.is_comparable() {
            return;
        }
        let has_paid = window.level() * window.error().exp() <= paid;
        let is_low = plant.limits.steered().all(Limit::is_at_usual);
        let may_cut_on = self.has_demand && kept > JUDGED_AT * JUDGED_AT && !is_low;
        if is_judged && !has_paid && !window.is_failing() && !may_cut_on {
            let is_grave = self.has_demand && window.level() > GRAVE.0 * usual;
            if !is_grave || now - self.last_paid > GRAVE.2.max(GRAVE.1 * window.level()) {
                return self.is_futile = true;
            }
            if kept < LEAST_UNPAID || is_low {
                return plant.witnesses().for_each(|witness| witness.stream.reopen_window(now));
            }
        }
        // Each judgement takes a latency, so a long backlog is worth a deeper cut.
let deepest = if has_paid { (usual / window.level()).sqrt().clamp(0.25, DEEPEST_CUT) } else { DEEPEST_CUT };
let cut = deepest.max(last_cut * last_cut);
        if is_judged && has_paid {
            self.last_paid = now;
            plant.remember_levels();
            for Witness { stream, .. } in
                plant.witnesses().filter(|it| it.stream.window().count() > 0.0)
            {
                stream.before_cuts = stream.before_cuts.map(|_| stream.window().level());
            }
        }
        plant.scale(cut);
        plant.limits.steered_mut().for_each(Limit::speed_up);
        let phase = Phase::Falling {
            last_cut: cut,
            kept: if is_judged && has_paid { cut } else { kept * cut },
        };
        self.enter(phase, if window.is_failing() { "overloaded" } else { "falling" }, plant);
    }

    /// The cuts have not paid, so the latency is the new normal.
    fn give_up(&mut self, plant: &mut Plant) {
        let now = plant.now;
        for limit in plant.limits.steered_mut() {
            limit.set(limit.previous.min(MOST_RESTORED * limit.level().max(1.0)), now);
            limit.start_afresh();
        }
        for Witness { stream, allowance, .. } in plant.witnesses() {
            let (window, usual) =
                (*stream.window(), stream.baseline().map_or(0.0, |it| it.level()));
            if window.count() == 0.0 {
                if stream.before_cuts.is_some() || stream.present(now) > GRAVE.0 * usual {
                    stream.relearn(now);
                }
            } else if window.level() > usual && !window.is_failing() {
                let is_mild = self.has_demand && window.level() < MILD.0 * usual;
                let part = if is_mild { MILD.1 / allowance.exp() } else { 1.0 };
                stream.accept(part.max(usual / window.level()), now);
            }
        }
        (self.dip_rarity, self.is_restored) = (1.0, true);
        self.settle(plant);
    }

    fn when_dipping(&mut self, began: f64, is_deep: bool, plant: &mut Plant) {
        let now = plant.now;
        if self.has_demand && now - began < REPLICA_SKEW {
            return plant.witnesses().for_each(|witness| witness.stream.reopen_window(now));
        }
        let stood = now - self.changed > LONGEST_DRAIN.1.max(LONGEST_DRAIN.0 * plant.hold_time());
        if self.is_draining || !(stood || plant.witnesses().any(|witness| witness.is_comparable()))
        {
            return;
        }
        let mut is_quicker = false;
        for witness in plant.witnesses().filter(|it| it.stream.window().count() > 0.0) {
            is_quicker |= witness.is_comparable() && witness.stream.is_quicker(if is_deep { 0.75 } else { 0.88 });
            // Other windows count only when they are quick, so a young baseline may be too low.
            let is_near = witness.stream.window().level() < witness.stream.usual() * (1.5 * witness.allowance).exp();
            if !witness.stream.lower_baseline() && is_near {
                witness.stream.extend_baseline();
            }
        }
        if is_quicker && !plant.limits.are_lowest() {
            (self.dip_rarity, self.has_evidence) = (1.0, true);
            return self.dip(plant);
        }
        self.dip_rarity = RAREST_DIPS.min(2.0 * self.dip_rarity);
        self.schedule_dip(plant);
        plant.restore_levels();
        self.settle(plant);
    }
}

//! Moves the limits of an episode to the highest load at which its witnesses are on time.
//!
//! Pressure is a witness's delay over the delay that it may have. The limits rise while it is low, and
//! are cut while it is high. Cuts that do not lower the latency are taken back.

use super::limit::{Limit, LimitId, Period};
use super::plant::{CLEAR, LONGEST_SPAN, Plant, Witness, own_allowance};

/// Under this pressure a limit climbs, and over the next one it is cut.
const SLACK: f64 = 0.5;
const EXCESS: f64 = 2.5;
/// Between those figures, limits move by this part for each unit of pressure.
const GAIN: f64 = 0.06;
/// So many small steps down in a row lead to a cut.
const PATIENCE: u8 = 4;
/// One of several limits rises at most this often, since the others' witnesses may speak sooner than its own.
const SHARED_RISE: Period = Period { latencies: 8.0, seconds: 0.6 };
/// The part of the load that the first cut keeps. Each cut is twice as deep as the one before, down to
/// the next figure, or to the last if cuts are paying and the backlog is long.
const FIRST_CUT: f64 = 0.88;
const DEEP_CUT: f64 = 0.5;
const DEEPEST_CUT: f64 = 0.25;
/// Cuts are judged once they have kept only this part. They pay if latency has fallen to the next figure.
const JUDGED_AT: f64 = 0.6;
const PAYS: f64 = 0.8;
/// Cuts that have not paid stop once they have kept only this part.
const LEAST_UNPAID: f64 = 0.15;
/// After more demand, latency this many times the usual may come from a backlog that other replicas have
/// yet to cut. It is accepted only after a wait.
const GRAVE: f64 = 2.2;
const GRAVE_WAIT: Period = Period { latencies: 10.0, seconds: 4.0 };
/// A milder latency becomes the target, with this margin, and not the baseline. Otherwise replicas would
/// outbid each other.
const TARGET_MARGIN: f64 = 1.04;
/// When cuts are taken back, a limit grows by at most this factor at once.
const MOST_RESTORED: f64 = 4.0;
/// A late witness is waited for this long before others may end the cuts.
const AWAITED: Period = Period { latencies: 6.0, seconds: 1.0 };
/// The load is given this long to come down to a cut.
const LONGEST_DRAIN: Period = Period { latencies: 4.0, seconds: 10.0 };
/// If nothing ends for this long, one more request is let in.
const STANDSTILL: Period = Period { latencies: 4.0, seconds: 2.0 };
/// A dip keeps this part of the load that the baseline suggests. If latency falls to the second part of
/// the baseline, that had a queue in it, and a deep dip follows.
const DIP: Dip = Dip { keeps: 0.74, reveals: 0.88 };
const DEEP_DIP: Dip = Dip { keeps: 0.6, reveals: 0.75 };
/// Dips are this many latencies apart, and up to the next figure times more while they find nothing.
const LATENCIES_BETWEEN_DIPS: f64 = 24.0;
const RAREST_DIPS: f64 = 8.0;
/// Dips fall on multiples of a power of two seconds, up to this one.
const COARSEST_GRID: f64 = 16.0;
/// Other replicas have begun their dips after this many seconds.
const REPLICA_SKEW: f64 = 0.25;
/// A dip may raise a young baseline if its latency is within this many allowances of it.
const NEAR_BASELINE: f64 = 1.5;

#[derive(Clone, Copy, Debug, PartialEq)]
struct Dip {
    keeps: f64,
    reveals: f64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Phase {
    /// The limits are those under which the baseline is being taken.
    Starting,
    /// Small steps. `tried` is the limit that has just risen alone.
    Steady { tried: Option<LimitId>, late_steps: u8 },
    /// Cuts, until the witnesses are on time or the cuts are seen not to pay. `kept` is the part of
    /// the load that is left of that at which latency was last compared.
    Falling { last_cut: f64, kept: f64 },
    /// Cuts have just been taken back, and their latency has been accepted.
    Restored,
    /// A short cut that measures the baseline again, which may have been learned under load.
    Dipping { began: f64, dip: Dip },
}

const STEADY: Phase = Phase::Steady { tried: None, late_steps: 0 };

/// What follows from cuts that have not paid, unless a further route can be limited first.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Futility {
    Wait,
    GiveUp,
}

#[derive(Clone, Debug)]
pub(super) struct Steering {
    phase: Phase,
    reason: &'static str,
    began: f64,
    changed: f64,
    /// While the load has yet to come down to the last cut, the least that it has been.
    draining: Option<u32>,
    /// When cuts began, or were last seen to pay.
    last_paid: f64,
    futility: Option<Futility>,
    next_dip: f64,
    dip_rarity: f64,
    last_tried: LimitId,
    has_evidence: bool,
    /// Whether more demand explained the lateness, which makes a slower backend unlikely.
    pub(super) has_demand: bool,
    /// When the lateness began that is being answered.
    pub(super) onset: f64,
}

impl Steering {
    pub(super) fn new(onset: f64, now: f64) -> Self {
        Self {
            phase: Phase::Starting,
            reason: "starting",
            began: now,
            changed: now,
            draining: None,
            last_paid: now,
            futility: None,
            next_dip: now + 1.0,
            dip_rarity: 1.0,
            last_tried: 0,
            has_evidence: false,
            has_demand: false,
            onset,
        }
    }

    pub(super) fn reason(&self) -> &'static str {
        self.reason
    }

    pub(super) fn is_steady(&self) -> bool {
        !matches!(self.phase, Phase::Falling { .. } | Phase::Dipping { .. })
    }

    /// Whether cuts have not paid, so that further routes should be limited.
    pub(super) fn is_futile(&self) -> bool {
        self.futility.is_some()
    }

    pub(super) fn has_evidence(&self) -> bool {
        self.has_evidence
    }

    /// Whether the limits may be lower than the backend needs.
    pub(super) fn is_tentative(&self) -> bool {
        matches!(self.phase, Phase::Dipping { .. })
    }

    fn enter(&mut self, phase: Phase, reason: &'static str, plant: &mut Plant) {
        (self.phase, self.reason, self.changed, self.futility) = (phase, reason, plant.now, None);
        self.draining = (!self.is_steady()).then_some(u32::MAX);
        if self.is_steady() {
            plant.witnesses().for_each(|witness| witness.stream.before_cuts = None);
            plant.restart_streams();
        }
    }

    pub(super) fn step(&mut self, plant: &mut Plant) {
        if self.futility.take() == Some(Futility::GiveUp) {
            return self.give_up(plant);
        }
        self.follow_drain(plant);
        match self.phase {
            Phase::Starting | Phase::Restored => self.when_steady(None, 0, plant),
            Phase::Steady { tried, late_steps } => self.when_steady(tried, late_steps, plant),
            Phase::Falling { last_cut, kept } => self.when_falling(last_cut, kept, plant),
            Phase::Dipping { began, dip } => self.when_dipping(began, dip, plant),
        }
    }

    fn has_stood(&self, plant: &Plant) -> bool {
        plant.now - self.changed > LONGEST_DRAIN.longer(plant.hold_time())
    }

    /// A cut is judged by the requests that start once the load has come down to it.
    fn follow_drain(&mut self, plant: &mut Plant) {
        let (Some(least), now) = (self.draining, plant.now) else { return };
        let load = plant.limits.steered().map(|limit| limit.load).sum();
        if load < least {
            (self.draining, self.changed) = (Some(load), now);
            // The requests that the cut was made for show their latency only as they end.
            for Witness { stream, .. } in plant.witnesses() {
                let surely = PAYS * PAYS * stream.present(now);
                stream.before_cuts = stream.before_cuts.map(|before| before.max(surely));
            }
        }
        if plant.limits.are_met() || self.has_stood(plant) {
            (self.draining, self.changed) = (None, now);
            plant.restart_streams();
        }
    }

    // Small steps.

    /// Judges the windows that are ready, and opens new ones. Returns the highest pressure, and whether
    /// some window held only requests that started under the present limits.
    fn judge_windows(&self, plant: &mut Plant) -> Option<(f64, bool)> {
        let now = plant.now;
        let judge = |witness: Witness| {
            let (pressure, stream) = (witness.pressure()?, witness.stream);
            let is_fresh = stream.window_span().start >= self.changed;
            stream.before_cuts = (pressure > 1.0).then(|| stream.window().level());
            match stream.is_rough() {
                true if self.phase == Phase::Starting => stream.extend_baseline(),
                true if pressure < SLACK => stream.refine(),
                _ => _ = stream.lower_baseline(),
            }
            stream.reopen_window(now);
            Some((pressure, is_fresh))
        };
        plant.witnesses().filter_map(judge).reduce(|a, b| (a.0.max(b.0), a.1 || b.1))
    }

    fn when_steady(&mut self, tried: Option<LimitId>, late_steps: u8, plant: &mut Plant) {
        let (now, has_alarm) = (plant.now, plant.witnesses().any(|witness| witness.is_alarmed()));
        let verdict = self.judge_windows(plant);
        let (pressure, is_fresh) = verdict.unwrap_or_default();
        if has_alarm || pressure > EXCESS || (pressure > 1.0 && late_steps >= PATIENCE) {
            return self.back_off(tried, plant);
        }
        if now >= self.next_dip {
            self.schedule_dip(plant);
            let is_full = plant.limits.steered().any(|it| now - it.last_full < LONGEST_SPAN);
            if self.reason == "steady" && is_full {
                return self.dip(plant);
            }
        }
        if verdict.is_none() {
            return self.end_standstill(plant);
        }
        let binds = plant.limits.steered().any(Limit::binds);
        if pressure <= 1.0 && !(binds && is_fresh) {
            self.phase = Phase::Steady { tried, late_steps };
            self.reason = if binds { self.reason } else { "underused" };
            return;
        }
        let next = self.move_limits(pressure, tried, plant);
        let late_steps = if pressure > 1.0 { late_steps + 1 } else { 0 };
        self.phase = Phase::Steady { tried: next, late_steps };
        (self.changed, self.last_tried) = (now, next.unwrap_or(self.last_tried));
        self.reason = if pressure < SLACK { "rising" } else { "steady" };
    }

    /// Returns the limit that has been tried higher. Limits take turns, so that lateness has one suspect.
    fn move_limits(
        &self,
        pressure: f64,
        tried: Option<LimitId>,
        plant: &mut Plant,
    ) -> Option<LimitId> {
        let (now, is_alone) = (plant.now, plant.limits.steered().count() == 1);
        let is_climbing = pressure < SLACK || (pressure <= 1.0 && !is_alone);
        let next = plant.limits.next_binding(self.last_tried).filter(|_| is_climbing);
        let factor = (GAIN * (1.0 - pressure)).exp();
        plant.witnesses().for_each(|witness| witness.stream.before_cuts = None);
        plant.remember_levels();
        if pressure > 1.0 {
            plant.scale(factor);
        }
        for (id, limit) in plant.limits.steered_with_ids() {
            if next == Some(id) {
                if is_alone || now - limit.risen >= SHARED_RISE.shorter(limit.hold_time) {
                    limit.rise(now);
                }
            } else if (SLACK..=1.0).contains(&pressure) && limit.binds() {
                limit.raise_to(limit.level() * factor, now);
            }
            if pressure >= SLACK && tried == Some(id) && (pressure > 1.0 || next.is_none()) {
                limit.slow_down();
            }
        }
        next
    }

    /// Streams that never end can hold every slot, and then nothing would ever be learned.
    fn end_standstill(&mut self, plant: &mut Plant) {
        let limited = plant.routes.iter().filter(|it| plant.limits.steered_of(it).is_some());
        let last_end = limited.map(|route| route.last_end).fold(self.changed, f64::max);
        if plant.now - last_end > STANDSTILL.longer(plant.hold_time()) {
            for limit in plant.limits.steered_mut().filter(|limit| limit.binds()) {
                limit.set(limit.level() + 1.0, plant.now);
                (self.changed, self.reason) = (plant.now, "rising");
            }
        }
    }

    // Cuts.

    /// Answers lateness. A limit that has just risen alone takes the blame, and otherwise all do.
    fn back_off(&mut self, tried: Option<LimitId>, plant: &mut Plant) {
        if self.phase == Phase::Restored {
            // Load does explain the latency that was just accepted.
            plant.witnesses().for_each(|witness| witness.stream.retract());
        }
        let tried = tried.filter(|&id| plant.limits.cuttable().any(|it| it.0 == id));
        let is_alone = plant.limits.steered().count() == 1;
        let is_identified = tried.is_some() || plant.limits.cuttable().count() == 1;
        for (id, limit) in plant.limits.cuttable() {
            let level = limit.level().min(f64::from(limit.load) + 1.0);
            let previous = std::mem::replace(&mut limit.previous, level);
            if tried.is_none_or(|tried| tried == id) {
                if is_identified {
                    limit.mark_too_high(level, is_alone, plant.now);
                }
                limit.set((FIRST_CUT * level).min(tried.map_or(level, |_| previous)), plant.now);
            }
        }
        self.onset = plant.now;
        self.fall(FIRST_CUT, plant);
    }

    /// Begins to judge a cut that has kept this part of the load.
    pub(super) fn fall(&mut self, kept: f64, plant: &mut Plant) {
        let now = plant.now;
        for Witness { stream, .. } in plant.witnesses().filter(|it| it.stream.alarm.is_suspect()) {
            stream.before_cuts = Some(stream.present(now));
        }
        plant.reopen_windows();
        (self.last_paid, self.has_evidence) = (now, true);
        self.enter(Phase::Falling { last_cut: kept, kept }, "falling", plant);
    }

    /// The witness that judges the cuts: a late one before one that is on time, and then the busiest.
    fn speaker<'a>(&self, plant: &'a mut Plant) -> Option<(f64, Witness<'a>)> {
        let waited = plant.now - self.changed;
        let mut late = plant.witnesses().filter_map(|witness| witness.stream.before_cuts);
        let awaits_some = late.any(|before| waited < AWAITED.longer(before));
        drop(late);
        let ready = plant.witnesses().filter_map(|witness| Some((witness.pressure()?, witness)));
        ready
            .filter(|(pressure, it)| {
                *pressure > 1.0 || it.stream.before_cuts.is_some() || !awaits_some
            })
            .max_by_key(|(pressure, it)| (*pressure > 1.0, it.stream.window().count() as u64))
    }

    fn when_falling(&mut self, last_cut: f64, kept: f64, plant: &mut Plant) {
        let (now, is_judged) = (plant.now, kept <= JUDGED_AT || plant.limits.are_lowest());
        let Some((pressure, witness)) = self.speaker(plant) else {
            if self.has_stood(plant) && !plant.witnesses().any(|it| it.stream.alarm.is_suspect()) {
                self.enter(STEADY, "steady", plant);
            }
            return;
        };
        let (is_comparable, stream) = (witness.is_comparable(), witness.stream);
        let (window, usual) = (*stream.window(), stream.usual());
        if pressure <= 1.0 {
            let from = stream.window_span().start;
            stream.lower_baseline();
            stream.reopen_window(now);
            return self.end_cuts(from, plant);
        }
        let before = stream.before_cuts.unwrap_or(0.0);
        if self.draining.is_some() || stream.before_cuts.is_none() {
            stream.before_cuts = Some(before.max(window.level()));
            stream.reopen_window(now);
            // Slow requests take long to drain, and meanwhile no more should start.
            if self.draining.is_some() && kept > JUDGED_AT && window.level() > before {
                plant.scale(FIRST_CUT);
                self.phase = Phase::Falling { last_cut, kept: kept * FIRST_CUT };
            }
            return;
        }
        if !is_judged && window.level() < PAYS * before {
            // The backlog is clearing.
            stream.before_cuts = Some(window.level());
            return stream.reopen_window(now);
        }
        let gain = ((PAYS * before).max((usual + before) / 2.0) / window.level()).ln();
        if is_judged && gain.abs() <= CLEAR * window.error() && !is_comparable {
            return;
        }
        let has_paid = gain >= window.error();
        if is_judged && has_paid {
            self.last_paid = now;
            plant.remember_levels();
            for Witness { stream, .. } in
                plant.witnesses().filter(|it| it.stream.window().count() > 0.0)
            {
                stream.before_cuts = stream.before_cuts.map(|_| stream.window().level());
            }
        } else if is_judged
            && !window.is_failing()
            && !self.may_cut_unpaid(kept, window.level(), usual, plant)
        {
            return;
        }
        // Each judgement takes a latency, so a long backlog is worth a deeper cut.
        let deepest = if has_paid { (usual / window.level()).sqrt() } else { DEEP_CUT };
        let cut = deepest.clamp(DEEPEST_CUT, DEEP_CUT).max(last_cut * last_cut);
        plant.scale(cut);
        plant.limits.steered_mut().for_each(Limit::speed_up);
        let kept = if is_judged && has_paid { cut } else { kept * cut };
        let reason = if window.is_failing() { "overloaded" } else { "falling" };
        self.enter(Phase::Falling { last_cut: cut, kept }, reason, plant);
    }

    /// Settles, unless some request that started after `from` was late too.
    fn end_cuts(&mut self, from: f64, plant: &mut Plant) {
        if plant.witnesses().any(|it| it.is_alarmed() && it.stream.alarm.is_late_since(from)) {
            return;
        }
        // Lateness has ended at the present load, which may still be above the limit.
        for limit in plant.limits.steered_mut().filter(|limit| !limit.is_met()) {
            limit.raise_to(limit.load.into(), plant.now);
            limit.slow_down();
        }
        self.enter(STEADY, "steady", plant);
    }

    /// Decides what follows from cuts that have left this `latency`. Returns whether to cut again.
    fn may_cut_unpaid(&mut self, kept: f64, latency: f64, usual: f64, plant: &mut Plant) -> bool {
        let (is_low, unpaid) =
            (plant.limits.steered().all(Limit::is_at_usual), plant.now - self.last_paid);
        if self.has_demand && kept > JUDGED_AT * JUDGED_AT && !is_low {
            return true;
        }
        if !self.has_demand || latency <= GRAVE * usual || unpaid > GRAVE_WAIT.longer(latency) {
            self.futility = Some(Futility::GiveUp);
            return false;
        }
        self.futility = (unpaid > GRAVE_WAIT.seconds).then_some(Futility::Wait);
        let may_cut = kept >= LEAST_UNPAID && !is_low;
        if !may_cut {
            plant.reopen_windows();
        }
        may_cut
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
                if stream.before_cuts.is_some() || stream.present(now) > GRAVE * usual {
                    stream.relearn(now);
                }
            } else if window.level() > usual && !window.is_failing() {
                let is_mild = self.has_demand && window.level() < GRAVE * usual;
                let part = if is_mild { TARGET_MARGIN / allowance.exp() } else { 1.0 };
                stream.accept(part.max(usual / window.level()), now);
            }
        }
        self.dip_rarity = 1.0;
        self.schedule_dip(plant);
        self.enter(Phase::Restored, "steady", plant);
    }

    // Dips.

    /// Replicas begin an episode at about the same time. Their dips are at fixed times after that, so
    /// that they all dip together and see the backend without each other's queue.
    fn schedule_dip(&mut self, plant: &Plant) {
        let earliest =
            plant.now - self.began + self.dip_rarity * LATENCIES_BETWEEN_DIPS * plant.hold_time();
        let grid = earliest.max(1.0).log2().ceil().exp2().min(COARSEST_GRID);
        self.next_dip = self.began + grid * ((earliest / grid).floor() + 1.0);
    }

    pub(super) fn dip(&mut self, plant: &mut Plant) {
        let dip = if self.is_tentative() { DEEP_DIP } else { DIP };
        plant.remember_levels();
        for (_, limit) in plant.limits.cuttable() {
            let level = limit.level() * dip.keeps / (1.0 + own_allowance(limit));
            limit.set(level.max(limit.usual.min(limit.level())), plant.now);
        }
        self.enter(Phase::Dipping { began: plant.now, dip }, "probing", plant);
    }

    fn when_dipping(&mut self, began: f64, dip: Dip, plant: &mut Plant) {
        if self.has_demand && plant.now - began < REPLICA_SKEW {
            return plant.reopen_windows();
        }
        let is_over = self.has_stood(plant) || plant.witnesses().any(|it| it.is_comparable());
        if self.draining.is_some() || !is_over {
            return;
        }
        let mut is_quicker = false;
        for witness in plant.witnesses().filter(|it| it.stream.window().count() > 0.0) {
            is_quicker |= witness.is_comparable() && witness.stream.is_quicker(dip.reveals);
            // Other windows count only when they are quick, so a young baseline may be too low.
            let near = witness.stream.usual() * (NEAR_BASELINE * witness.allowance).exp();
            if !witness.stream.lower_baseline() && witness.stream.window().level() < near {
                witness.stream.extend_baseline();
            }
        }
        if is_quicker && !plant.limits.are_lowest() {
            (self.dip_rarity, self.has_evidence) = (1.0, true);
            return self.dip(plant);
        }
        self.dip_rarity = RAREST_DIPS.min(2.0 * self.dip_rarity);
        self.schedule_dip(plant);
        plant.limits.steered_mut().for_each(|limit| limit.set(limit.previous, plant.now));
        self.enter(STEADY, "steady", plant);
    }
}

//! The latency of one kind of request: what it is on an ordinary day, and what it is now.
//!
//! Samples are read in the order of their starts, so that quick ones do not come first. They are read
//! twice: one at a time for the [`Alarm`], and then in batches for a winsorized mean.

use std::collections::VecDeque;

use super::alarm::Alarm;
use super::latency::Latency;
use super::sample::{End, Ending, Sample};

const BATCH: usize = 8;
/// More samples than this are not followed at once.
const MOST_PENDING: usize = 128;
/// A latency counts as at most this many typical ones, plus `JITTER` times as many.
const WINSOR: f64 = 6.0;
/// In seconds. A delay this short raises no alarm, however quick the requests are.
const JITTER: f64 = 0.015;
/// A request is late beyond the typical latency by this many standard deviations, kept between these
/// logarithms.
const LATE_DEVIATIONS: f64 = 1.75;
const LEAST_MARGIN: f64 = 0.7;
const LARGEST_MARGIN: f64 = 1.6;
/// This part of the requests may always be late.
const ORDINARY_LATENESS: f64 = 0.25;
/// A request that was given up late counts as this many times as long, since it would have gone on.
const GIVEN_UP: f32 = 2.0;
/// A baseline may have missed a kind of slow request whose share is this over its count.
const ROUGHNESS: f64 = 4.0;
/// While the baseline is rough, a request is waited for during at least these seconds.
const LEAST_ROUGH_CAP: f64 = 1.0;
/// A baseline of this many requests is no longer refined.
const MATURE: f64 = 512.0;
/// On an ordinary day the baseline is looked at again after this many requests.
const REVIEW: f64 = 64.0;
/// A backend is failing once this many requests in a row have had no answer.
pub(super) const FAILING: f64 = 24.0;
/// A new normal needs this many requests.
const PLATEAU: f64 = 16.0;
/// A difference of this many standard errors is taken to be real.
const SIGNIFICANT: f64 = 2.5;
/// For this many seconds after latency has risen, a further rise is a trend.
const TREND_MEMORY: f64 = 3600.0;
/// Latency has a trend once it has been this high for these seconds, and has stalled at the last figure.
const TREND: Slowdown = Slowdown { factor: 3.0, seconds: 0.1 };
const TREND_SECONDS: f64 = 2.0;
const STALL: Slowdown = Slowdown { factor: 16.0, seconds: 1.0 };
/// One batch this slow is a reason to pace more slowly.
const DOUBTFUL: Slowdown = Slowdown { factor: 1.5, seconds: 0.005 };
/// A mature baseline is replaced by a quicker one only on this many standard errors more.
const MATURITY: f64 = 2.0;

/// A latency that is a multiple of the usual one, and some seconds more.
struct Slowdown {
    factor: f64,
    seconds: f64,
}

impl Slowdown {
    fn of(&self, usual: f64) -> f64 {
        self.factor * usual + self.seconds
    }
}

/// The baseline as it was before a higher latency was accepted in its place.
#[derive(Clone, Copy, Debug)]
struct Rise {
    from: Latency,
    onset: f64,
    accepted: f64,
}

#[derive(Clone, Debug, Default)]
pub(super) struct Stream {
    /// Oldest first. The alarm has seen the first `checked`.
    pending: VecDeque<Sample>,
    checked: usize,
    baseline: Option<Latency>,
    rise: Option<Rise>,
    pub(super) alarm: Alarm,
    /// The alarm leaves out requests that started before this.
    alarm_from: f64,
    /// The requests that started from `window_from` to `window_to`.
    window: Latency,
    window_from: f64,
    window_to: f64,
    last_batch: Latency,
    last_batch_start: f64,
    /// When the last batch started that was too quick for a trend.
    last_quick: f64,
    /// Whether its lateness steers the limits.
    pub(super) is_witness: bool,
    /// Its latency before the cuts that are being judged, if it was late then.
    pub(super) before_cuts: Option<f64>,
}

impl Stream {
    /// Returns whether the sample is followed.
    pub(super) fn start(&mut self, sample: Sample) -> bool {
        // Batches that wait for slow requests must not keep new ones from the alarm.
        if self.pending.len() == MOST_PENDING && self.checked > MOST_PENDING / 2 {
            self.pending.remove(self.checked - 1);
            self.checked -= 1;
        }
        let has_room = self.pending.len() < MOST_PENDING;
        self.pending.extend(has_room.then_some(sample));
        has_room
    }

    pub(super) fn end(&mut self, mut sample: Sample) {
        self.alarm.update(&sample);
        let Some(position) = self.pending.iter().position(|it| it.serial == sample.serial) else {
            return;
        };
        let says_nothing = sample.end.is_none_or(|end| match end.ending {
            Ending::Void => true,
            Ending::Failed => f64::from(end.latency) < self.usual(),
            Ending::Responded | Ending::Overloaded | Ending::HungUp => false,
        });
        let is_late = |end: &&mut End| f64::from(end.latency) > self.usual();
        if let Some(end) =
            sample.end.as_mut().filter(|it| it.ending == Ending::HungUp).filter(is_late)
        {
            end.latency *= GIVEN_UP;
        }
        self.pending[position] = sample;
        if says_nothing {
            self.pending.remove(position);
            self.checked -= usize::from(position < self.checked);
        }
    }

    /// Shows the alarm the next sample that is known to be late or on time, and returns both.
    pub(super) fn check_next(&mut self, now: f64) -> Option<(Sample, bool)> {
        loop {
            let sample = *self.pending.get(self.checked)?;
            let is_late =
                sample.age(now) > self.threshold() || sample.ending() == Some(Ending::Overloaded);
            if !is_late && sample.end.is_none() {
                return None;
            }
            self.checked += 1;
            if sample.start >= self.alarm_from && (is_late || sample.is_answered()) {
                let excused = self.baseline.as_ref().map_or(0.0, excused);
                self.alarm.count(&sample, is_late, excused, now);
                return Some((sample, is_late));
            }
        }
    }

    fn threshold(&self) -> f64 {
        self.baseline.map_or(f64::INFINITY, |it| it.typical() * margin(&it).exp() + JITTER)
    }

    /// Moves every batch whose mean is known into the window.
    pub(super) fn measure(&mut self, now: f64) {
        while let Some(cap) = self.cap_of_known_batch(now) {
            let (first, last) = (self.pending[0].start, self.pending[BATCH - 1].start);
            // A quick failure must not make the backend look quick.
            let answered = self.pending.range(..BATCH).filter(|it| it.is_answered());
            let least =
                answered.map(|it| it.age(now)).reduce(f64::min).unwrap_or(0.0).max(self.usual());
            let mut batch = Latency::default();
            for sample in self.pending.drain(..BATCH) {
                let least = if sample.is_answered() { 0.0 } else { least };
                batch.add(sample.age(now).max(least).min(cap), sample.ending());
            }
            (self.checked, self.last_batch) = (self.checked.saturating_sub(BATCH), batch);
            self.last_batch_start = first;
            if batch.level() <= TREND.of(self.original()) {
                self.last_quick = last;
            }
            let is_quick_failure = batch.is_failing() && batch.typical() < LEAST_ROUGH_CAP;
            if self.baseline.is_none() && batch.refused_share() < 0.5 && !is_quick_failure {
                self.baseline = Some(batch);
            } else if first >= self.window_from {
                self.window.merge(&batch);
                self.window_to = last;
            }
        }
    }

    fn cap_of_known_batch(&self, now: f64) -> Option<f64> {
        let cap = WINSOR * (self.oldest_median(now)?.max(self.usual()) + JITTER);
        let is_first = self.baseline.is_none_or(|baseline| baseline.count() < PLATEAU);
        let cap = cap.max(if is_first { LEAST_ROUGH_CAP } else { self.threshold() });
        let is_known = |sample: &Sample| sample.end.is_some() || sample.age(now) >= cap;
        self.pending.range(..BATCH).all(is_known).then_some(cap)
    }

    /// The least that the median of the oldest batch can be.
    fn oldest_median(&self, now: f64) -> Option<f64> {
        self.pending.get(BATCH - 1)?;
        let mut ages: [_; BATCH] = std::array::from_fn(|index| self.pending[index].age(now));
        Some(*ages.select_nth_unstable_by(BATCH / 2, f64::total_cmp).1)
    }

    /// Follows the latency while it steers nothing. A standing rise becomes the new normal.
    pub(super) fn review(&mut self, now: f64) {
        self.rise.take_if(|rise| now - rise.accepted > TREND_MEMORY);
        if self.alarm.is_standing(now) && self.window_from < self.alarm.onset() {
            // The window has requests from before the rise.
            self.reopen_window(now);
        }
        let wanted = match self.alarm.is_standing(now) {
            true => PLATEAU,
            false => self.baseline.map_or(REVIEW, |baseline| baseline.count().min(REVIEW)),
        };
        if self.window.count() < wanted
            || self.window.is_failing() && self.window.count() < 2.0 * FAILING
        {
            return;
        }
        if self.alarm.is_standing(now) && !self.window.is_failing() {
            self.accept(1.0, now);
        } else {
            self.refine();
            self.reopen_window(self.window_to);
        }
    }

    /// Whether the window is clearly under this part of the baseline.
    pub(super) fn is_quicker(&self, part: f64) -> bool {
        self.baseline.is_some_and(|it| {
            self.window.errors_above(&it) < -SIGNIFICANT && self.window.level() < part * it.level()
        })
    }

    /// Whether the baseline rests on few requests.
    pub(super) fn is_rough(&self) -> bool {
        self.baseline.is_some_and(|baseline| baseline.count() < REVIEW)
    }

    /// Lets the window improve the baseline, unless it is clearly slower.
    pub(super) fn refine(&mut self) {
        let is_alike = self.baseline.is_some_and(|it| self.window.errors_above(&it) < SIGNIFICANT);
        if !self.lower_baseline() && is_alike {
            self.extend_baseline();
        }
    }

    /// Adds the window to a baseline that is still young.
    pub(super) fn extend_baseline(&mut self) {
        let Some(baseline) = self.baseline.as_mut().filter(|it| it.count() < MATURE) else {
            return;
        };
        let is_refusing =
            self.window.refused_share() > baseline.refused_share() + ORDINARY_LATENESS;
        if !self.window.is_failing() && !is_refusing {
            baseline.merge(&self.window);
        }
    }

    /// Makes the window the baseline if it is clearly quicker, and returns whether it was.
    pub(super) fn lower_baseline(&mut self) -> bool {
        let is_quicker = |it: Latency| {
            // A few requests of a wide mix may all be of the quick kind.
            self.window.count() >= BATCH as f64 * it.spread().powi(2)
                && self.window.errors_above(&it)
                    < -SIGNIFICANT - MATURITY * it.count().min(MATURE) / MATURE
        };
        let is_lower = !self.window.is_failing() && self.baseline.is_none_or(is_quicker);
        if is_lower {
            self.baseline = Some(self.window);
            self.rise.take_if(|rise| self.window.errors_above(&rise.from) < SIGNIFICANT);
        }
        is_lower
    }

    /// Makes this part of the window's latency the baseline, although it is slower.
    pub(super) fn accept(&mut self, part: f64, now: f64) {
        if let Some(from) = self.baseline.replace(self.window.scaled(part)) {
            let first = Rise { from, onset: self.alarm.onset().min(now), accepted: now };
            self.rise = Some(Rise { accepted: now, ..self.rise.unwrap_or(first) });
        }
        self.restart(now);
    }

    /// Takes back the rises that were accepted, since load has turned out to explain them.
    pub(super) fn retract(&mut self) {
        self.baseline = self.rise.take().map(|rise| rise.from).or(self.baseline);
    }

    /// Learns the baseline afresh if requests are slower than it says.
    pub(super) fn forget(&mut self, now: f64) {
        if self.alarm.is_suspect() || self.is_slower() {
            self.relearn(now);
        }
    }

    /// Takes the baseline from the requests that start from now on.
    pub(super) fn relearn(&mut self, now: f64) {
        self.restart(now);
        (self.baseline, self.rise, self.before_cuts) = (None, None, None);
        self.last_batch = Latency::default();
    }

    fn is_slower(&self) -> bool {
        self.baseline.is_some_and(|it| {
            self.last_batch.count() > 0.0 && self.last_batch.errors_above(&it) > SIGNIFICANT
        })
    }

    /// Whether requests have lately been slower than usual, on evidence too weak to limit anything.
    pub(super) fn is_doubtful_since(&self, time: f64) -> bool {
        self.alarm.is_suspect() && self.alarm.last_late().is_some_and(|at| at > time)
            || self.last_batch_start > time
                && self.is_slower()
                && self.last_batch.typical() > DOUBTFUL.of(self.usual())
    }

    /// Whether a batch that started after this time was on time, and the latest one is.
    pub(super) fn is_on_time_since(&self, time: f64) -> bool {
        self.baseline.is_some()
            && self.last_batch_start > time
            && !self.is_slower()
            && !self.alarm.is_suspect()
    }

    /// Judges by the requests that start from now on.
    pub(super) fn restart(&mut self, now: f64) {
        (self.alarm, self.alarm_from) = (Alarm::default(), now);
        self.reopen_window(now);
        if self.baseline.is_some() {
            self.pending.clear();
            self.checked = 0;
        }
    }

    pub(super) fn reopen_window(&mut self, from: f64) {
        (self.window, self.window_from, self.window_to) = (Latency::default(), from, from);
    }

    /// Moves a tenant that has been late `late` times to a stream of its own.
    pub(super) fn split(&mut self, tenant: u32, late: f64) -> Self {
        let is_own = |sample: &Sample| sample.tenant == tenant;
        let checked = self.pending.range(..self.checked).filter(|it| is_own(it)).count();
        let (own, rest) = self.pending.drain(..).partition(is_own);
        (self.pending, self.checked) = (rest, self.checked - checked);
        self.reopen_window(self.window_to);
        Self { pending: own, checked, alarm: self.alarm.split(late), ..self.clone() }
    }

    /// When latency began to rise, if it has gone on rising or answers have stopped. Load may then
    /// explain it, although there are no more requests than before.
    pub(super) fn worsening_since(&self, last_answer: f64, now: f64) -> Option<f64> {
        let is_stalled = self.present(now).min(now - last_answer) > STALL.of(self.original())
            && self.last_batch.typical() < self.threshold();
        let is_failing = self.window.count() >= FAILING && last_answer < self.window_from;
        (is_stalled || is_failing || (self.rise.is_some() && now - self.last_quick > TREND_SECONDS))
            .then(|| self.rise.map_or(self.alarm.onset(), |rise| rise.onset))
    }

    /// The usual latency before any rise.
    pub(super) fn original(&self) -> f64 {
        self.rise.map_or(self.usual(), |rise| rise.from.typical())
    }

    pub(super) fn baseline(&self) -> Option<&Latency> {
        self.baseline.as_ref()
    }

    /// The typical latency on an ordinary day, or zero while that is unknown.
    pub(super) fn usual(&self) -> f64 {
        self.baseline.map_or(0.0, |baseline| baseline.typical())
    }

    /// A rough figure for the latest latency, which needs no answers.
    pub(super) fn present(&self, now: f64) -> f64 {
        self.last_batch.level().max(self.oldest_median(now).unwrap_or(0.0))
    }

    pub(super) fn window(&self) -> &Latency {
        &self.window
    }

    /// The time in which the window's requests started.
    pub(super) fn window_span(&self) -> std::ops::Range<f64> {
        self.window_from..self.window_to
    }

    /// How many of its samples still run.
    pub(super) fn running(&self) -> usize {
        self.pending.iter().filter(|sample| sample.end.is_none()).count()
    }
}

/// How far beyond the typical latency a request is late, as a logarithm.
fn margin(baseline: &Latency) -> f64 {
    (LATE_DEVIATIONS * baseline.spread()).clamp(LEAST_MARGIN, LARGEST_MARGIN)
        + 2.0 * baseline.error()
}

/// The part of the requests that may be late on an ordinary day, beyond those that always may.
/// Cantelli's inequality bounds it for any distribution.
fn excused(baseline: &Latency) -> f64 {
    let beyond = 1.0 / (1.0 + (margin(baseline) / baseline.spread()).powi(2));
    let unseen = ROUGHNESS / baseline.count();
    let excess = (beyond - ORDINARY_LATENESS) / (1.0 - ORDINARY_LATENESS);
    excess.max(baseline.refused_share()).max(unseen).min(1.0)
}

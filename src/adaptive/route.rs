//! One route: its load, and its requests' latency.
//!
//! A tenant that is late again and again gets a stream of its own. Its heavy queries, lock waits and
//! errors then say nothing about anybody else.

use arrayvec::ArrayVec;

use super::failures::Failures;
use super::history::{History, with_chance};
use super::limit::LimitId;
use super::sample::{Ending, Sample};
use super::stream::Stream;

/// The most tenants that are watched for lateness, and the most that have their own stream.
const SUSPECTS: usize = 6;
const OWN_STREAMS: usize = 4;
/// A tenant gets its own stream once this many more of its requests were late than on time.
const LATE_FOR_OWN_STREAM: u8 = 6;
/// The stream goes after this many seconds without a request.
const OWN_STREAM_LIFETIME: f64 = 60.0;
/// A backend has stopped answering if it has not done so for these seconds.
pub(super) const SILENCE: f64 = 1.0;
/// A tenant with fewer requests in flight is no hog.
const LEAST_FOR_HOG: f64 = 6.0;
/// A new hog holds this part of the route, and this many times its usual share.
const NEW_HOGS_PART: f64 = 0.15;
const NEW_HOGS_GROWTH: f64 = 3.0;
/// A route is paced from twice the load that it has carried well, plus this margin. A route that takes
/// over `SLOW` seconds hardly notices pacing, and has half the margin.
const PACING_MARGIN: f64 = 16.0;
const SLOW: f64 = 0.2;
/// The load that it has carried well is forgotten with this time constant, in seconds.
const PROVEN_MEMORY: f64 = 600.0;

#[derive(Clone, Debug)]
struct OwnStream {
    tenant: u32,
    since: f64,
    last_start: f64,
    stream: Stream,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Route {
    /// In slots.
    pub(crate) in_flight: u32,
    pub(crate) limit: Option<LimitId>,
    /// Its load before it was limited.
    pub(super) usual_load: f64,
    /// The highest load that it has lately carried without lateness.
    pub(super) proven_load: f64,
    pub(super) history: History,
    /// When a sample last ended, and when the last one that was answered had started.
    pub(super) last_end: f64,
    pub(super) last_answer: f64,
    failures: Failures,
    shared: Stream,
    own: Vec<OwnStream>,
    suspects: ArrayVec<(u32, u8), SUSPECTS>,
}

impl Route {
    pub(crate) fn count_starts(&mut self, requests: u32) {
        self.history.count_starts(requests);
    }

    /// Takes in a sample that has started or ended. Returns whether its end is wanted too.
    pub(crate) fn observe(&mut self, sample: Sample) -> bool {
        if sample.end.is_none() && self.limit.is_none() {
            self.history.record_tenant(sample.tenant, sample.start);
        }
        let is_answering = sample.start - self.last_answer < SILENCE + 2.0 * self.usual_latency();
        if sample.end.is_none() && is_answering && self.failures.keeps_failing(sample.tenant) {
            return true;
        }
        let own = self.own.iter_mut().find(|own| own.tenant == sample.tenant);
        let stream = own.map_or(&mut self.shared, |own| {
            own.last_start = own.last_start.max(sample.start);
            &mut own.stream
        });
        match sample.end {
            None => stream.start(sample),
            Some(end) => {
                self.last_end = self.last_end.max(sample.start + f64::from(end.latency));
                if end.ending == Ending::Responded {
                    self.last_answer = self.last_answer.max(sample.start);
                }
                self.failures.count(sample.tenant, end.ending);
                stream.end(sample);
                false
            }
        }
    }

    /// The load from which the route is paced.
    pub(crate) fn pacing_threshold(&self) -> u32 {
        let is_slow = self.usual_latency() > SLOW;
        (2.0 * self.proven_load + if is_slow { PACING_MARGIN / 2.0 } else { PACING_MARGIN }) as u32
    }

    /// The typical latency on an ordinary day in seconds, or zero while that is unknown.
    pub(crate) fn usual_latency(&self) -> f64 {
        self.shared.usual()
    }

    pub(crate) fn present_latency(&self, now: f64) -> f64 {
        self.streams().map(|(_, stream)| stream.present(now)).fold(0.0, f64::max)
    }

    pub(crate) fn usual_load(&self, is_limited: bool, now: f64) -> f64 {
        if is_limited { self.usual_load } else { self.history.load_before(now) }
    }

    /// The usual latency of its slowest stream.
    pub(super) fn hold_time(&self) -> f64 {
        self.streams().map(|(_, stream)| stream.usual()).fold(0.0, f64::max)
    }

    /// Reads the samples, and records the load of the last `seconds`.
    pub(super) fn advance(&mut self, seconds: f64, is_limited: bool, now: f64) {
        while let Some((sample, is_late)) = self.shared.check_next(now) {
            self.watch_tenant(sample, is_late, now);
        }
        self.shared.measure(now);
        self.own.retain(|own| now - own.last_start < OWN_STREAM_LIFETIME);
        for OwnStream { stream, since, .. } in &mut self.own {
            while stream.check_next(now).is_some() {}
            stream.measure(now);
            // The others are on time, so this tenant's requests are simply slower, or its errors its own.
            let is_slower = stream.alarm.is_raised()
                && self.shared.is_on_time_since(stream.alarm.onset().max(*since));
            if is_slower || stream.baseline().is_none() && now - self.last_answer < SILENCE {
                stream.forget(now);
            }
        }
        if is_limited {
            return self.history.skip();
        }
        self.history.record(self.in_flight.into(), seconds, now);
        self.proven_load *= 1.0 - (seconds / PROVEN_MEMORY).min(1.0);
        if !self.is_late() {
            self.proven_load = self.proven_load.max(self.history.load_before(now));
        }
    }

    /// Finds the tenants that are late most, as Misra and Gries find frequent items.
    fn watch_tenant(&mut self, Sample { tenant, start, .. }: Sample, is_late: bool, now: f64) {
        match (self.suspects.iter().position(|suspect| suspect.0 == tenant), is_late) {
            (Some(known), true) => self.suspects[known].1 += 1,
            (Some(known), false) => self.suspects[known].1 -= 1,
            (None, true) if self.suspects.is_full() => {
                self.suspects.iter_mut().for_each(|(_, score)| *score -= 1);
            }
            (None, true) => self.suspects.push((tenant, 1)),
            (None, false) => return,
        }
        let is_due = self.suspects.contains(&(tenant, LATE_FOR_OWN_STREAM));
        self.suspects.retain(|(_, score)| (1..LATE_FOR_OWN_STREAM).contains(score));
        if is_due && self.own.len() < OWN_STREAMS {
            let stream = self.shared.split(tenant, LATE_FOR_OWN_STREAM.into());
            self.own.push(OwnStream { tenant, since: now, last_start: start, stream });
        }
    }

    /// Each stream, with its tenant if it has only one.
    pub(super) fn streams(&self) -> impl Iterator<Item = (Option<u32>, &Stream)> + Clone {
        let own = self.own.iter().map(|own| (Some(own.tenant), &own.stream));
        [(None, &self.shared)].into_iter().chain(own)
    }

    pub(super) fn streams_mut(&mut self) -> impl Iterator<Item = &mut Stream> {
        [&mut self.shared].into_iter().chain(self.own.iter_mut().map(|own| &mut own.stream))
    }

    /// The load that would make no request late, if its own latency shows that. By Little's law, it is the
    /// throughput times the usual latency.
    pub(super) fn load_without_queue(&self, now: f64) -> Option<f64> {
        let late = self.streams().filter(|(_, stream)| stream.alarm.is_suspect());
        let part = late.map(|(_, stream)| stream.usual() / stream.present(now)).reduce(f64::min)?;
        Some(part.min(1.0) * f64::from(self.in_flight))
    }

    pub(super) fn is_quick(&self) -> bool {
        0.0 < self.hold_time() && self.hold_time() < SLOW
    }

    /// The start of its latest request, if the route is quick, and that request was found late after `time`
    /// and still runs.
    pub(super) fn stuck_since(&self, time: f64) -> Option<f64> {
        let alarms = self.streams().map(|(_, stream)| &stream.alarm).filter(|_| self.is_quick());
        alarms.filter_map(|alarm| alarm.stuck_since(time)).reduce(f64::min)
    }

    pub(super) fn is_late(&self) -> bool {
        self.streams().any(|(_, stream)| stream.alarm.is_suspect())
    }

    /// When its latency began to rise, if it goes on rising.
    pub(super) fn worsening_since(&self, now: f64) -> Option<f64> {
        let late = self.streams().filter(|(_, stream)| stream.alarm.is_standing(now));
        late.filter_map(|(_, stream)| stream.worsening_since(self.last_answer, now))
            .reduce(f64::min)
    }

    pub(super) fn load_before_build_up(&self, now: f64) -> Option<f64> {
        let usual = self.history.rate_before_build_up(now)? * self.shared.original();
        (f64::from(self.in_flight) > with_chance(usual)).then_some(usual)
    }

    pub(super) fn has_grown_since(&self, onset: f64) -> bool {
        f64::from(self.in_flight) > with_chance(self.history.load_before(onset))
    }

    /// Whether it has grown because more requests come, and not only because they take longer.
    pub(super) fn has_more_demand_since(&self, onset: f64, waiting: u32) -> bool {
        let growth = f64::from(self.in_flight + waiting) - self.history.load_before(onset);
        self.has_grown_since(onset) && 2.0 * self.history.extra_since(onset, waiting) > growth
    }

    /// Whether a late tenant holds far more of it than its usual share of the requests, or most of it
    /// while that `harms_others`.
    pub(super) fn has_hog(&self, harms_others: bool) -> bool {
        self.own.iter().any(|OwnStream { tenant, stream, .. }| {
            let (held, usual) = (stream.running() as f64, self.history.share_of(*tenant));
            let part = held / f64::from(self.in_flight.max(1));
            let is_new = part > NEW_HOGS_PART && part > NEW_HOGS_GROWTH * usual;
            held >= LEAST_FOR_HOG && (is_new || harms_others && part > 0.5)
        })
    }
}

//! Learns an upstream's rate limit from its refusals, and spaces requests to fit it.
//!
//! At a refusal the upstream's allowance is used up. What it accepted between two refusals, over the time
//! between them, is therefore its limit, whether it counts by token bucket or by window. The pace restarts
//! a little below that, and then rises slowly at first and faster later, as TCP CUBIC does (RFC 9438).

use std::time::Duration;

use crate::scheduler::clock::Time;

/// The pace after a refusal, as a part of the limit.
const RESTART: f64 = 0.95;
/// After `x` cycles without a refusal, the pace has grown by `exp(GROWTH * x²)`.
const GROWTH: f64 = 0.2;
/// After this many cycles, nothing is paced any more.
const LAST_CYCLE: f64 = 6.0;
/// A cycle has at least this many requests, which keeps refusals to a few in a hundred.
const SHORTEST_CYCLE: f64 = 50.0;
/// In seconds. The pace grows no faster than this allows, however many requests there are.
const QUICKEST_CYCLE: f64 = 0.5;
/// Fewer accepted requests than this say nothing about the limit.
const LEAST_ACCEPTED: u64 = 4;
/// In requests a second.
const SLOWEST: f64 = 0.05;
/// How far back the first estimate looks.
const HORIZON: Duration = Duration::from_secs(10);
const LONGEST_BACKOFF: Duration = Duration::from_secs(5);
/// Timers are this late at worst, so requests may catch up by as much.
const TIMER_SLACK: Duration = Duration::from_millis(2);

/// How many requests the upstream had accepted by some time.
#[derive(Clone, Copy, Default)]
struct Mark {
    time: Time,
    /// Of the requests up to this serial number, those that have not been refused so far.
    serial: u64,
    accepted: u64,
}

/// A request that the upstream refused.
pub(crate) struct Refusal {
    /// What `count_start` gave for it.
    pub(crate) serial: u64,
    pub(crate) started: Time,
    /// For how long the upstream asked for silence.
    pub(crate) pause: Option<Duration>,
}

#[derive(Clone, Copy)]
struct Estimate {
    /// In requests a second.
    limit: f64,
    /// In requests.
    cycle: f64,
    /// Growth is counted from here.
    since: Mark,
}

#[derive(Default)]
pub(super) struct Pacer {
    started: u64,
    last_start: Time,
    refused: u64,
    last_refused_serial: u64,
    /// Two recent marks, for an estimate that leaves out a slow beginning.
    older: Mark,
    newer: Mark,
    /// The older of those when the last run of refusals began.
    before_last_run: Mark,
    /// The ends of the last run of refusals, and of the one before.
    last_run: Option<Mark>,
    previous_run: Option<Mark>,
    /// The last serial number when that run began. Refusals of requests up to it belong to the run, in any order.
    in_last_run: u64,
    /// Where the present run of refusals began.
    run_start: Mark,
    estimate: Option<Estimate>,
    next_start: Time,
}

impl Pacer {
    /// No request should start before this.
    pub(super) fn ready_at(&self) -> Time {
        self.next_start
    }

    /// In requests a second, if there is one.
    pub(super) fn pace(&self, now: Time) -> Option<f64> {
        let Estimate { limit, cycle, since } = self.estimate?;
        // Time counts too, so that a limit is forgotten in a lull.
        let seconds = now.since(since.time).as_secs_f64();
        let by_time = seconds / (2.0 * cycle / limit).max(30.0);
        let cycles = ((self.started - since.serial) as f64 / cycle)
            .min(seconds / QUICKEST_CYCLE)
            .max(by_time);
        (cycles < LAST_CYCLE).then(|| limit * RESTART * (GROWTH * cycles * cycles).exp())
    }

    /// A request has been given its turn.
    pub(super) fn space(&mut self, now: Time) {
        match self.pace(now) {
            Some(pace) => {
                let late = now.since(self.next_start).min(TIMER_SLACK);
                self.next_start = now.plus(Duration::from_secs_f64(1.0 / pace)).minus(late);
            }
            None => (self.estimate, self.last_run, self.previous_run) = (None, None, None),
        }
    }

    /// Requests have gone to the upstream. Returns the last one's serial number.
    pub(super) fn count_starts(&mut self, count: u32, now: Time) -> u64 {
        let here = Mark { time: now, serial: self.started, accepted: self.started - self.refused };
        match self.estimate {
            _ if count == 0 => return self.started,
            None if now > self.last_start.plus(HORIZON) || self.started == 0 => {
                (self.older, self.newer) = (here, here)
            }
            None if now < self.newer.time.plus(HORIZON) => {}
            Some(it)
                if (here.accepted.saturating_sub(self.newer.accepted) as f64) < 0.75 * it.cycle => {
            }
            _ => (self.older, self.newer) = (self.newer, here),
        }
        (self.started, self.last_start) = (self.started + u64::from(count), now);
        self.started
    }

    pub(super) fn refused(&mut self, Refusal { serial, started, pause }: Refusal, now: Time) {
        if serial > self.started || self.refused >= self.started {
            // It began before the pacer was last reset.
            return;
        }
        // Unpaced requests come in bursts, and the upstream may have accepted the last of a burst.
        let latest = if self.last_run.is_none() { self.started } else { serial };
        (self.refused, self.last_refused_serial) =
            (self.refused + 1, self.last_refused_serial.max(latest));
        // Marks were made before it was known that this one would be refused.
        let marks =
            [&mut self.older, &mut self.newer, &mut self.before_last_run, &mut self.run_start]
                .into_iter();
        for mark in marks.chain(&mut self.last_run).chain(&mut self.previous_run) {
            mark.accepted = mark.accepted.saturating_sub((serial <= mark.serial).into());
        }
        let (serial, time) =
            (self.last_refused_serial, pause.map_or(started, |pause| now.plus(pause)));
        let here = Mark { time, serial, accepted: serial.saturating_sub(self.refused) };

        if here.accepted > self.run_start.accepted || self.last_run.is_none() {
            self.run_start = Mark { time: now, ..here };
        } else if pause.is_none() {
            // Nothing gets through, so wait for a part of the time that this has lasted.
            let backoff = (now.since(self.run_start.time) / 4).min(LONGEST_BACKOFF);
            self.next_start = self.next_start.max(now.plus(backoff));
        }
        let is_new = serial > self.in_last_run;
        match self.last_run {
            Some(last) if is_new && here.accepted >= last.accepted + LEAST_ACCEPTED => {
                (self.previous_run, self.last_run) = (Some(last), Some(here));
                (self.in_last_run, self.before_last_run) = (self.started, self.older);
            }
            Some(last) if is_new && here.accepted > last.accepted => {}
            Some(last) => self.last_run = Some(Mark { time: last.time.max(time), ..here }),
            None => {
                (self.last_run, self.in_last_run, self.before_last_run) =
                    (Some(here), self.started, self.older)
            }
        }
        self.estimate_limit(here, pause.unwrap_or_default(), now);
    }

    fn estimate_limit(&mut self, here: Mark, pause: Duration, now: Time) {
        // A burst at the start is no rate, so the first estimate is over a second at least.
        let shortest = if self.previous_run.is_some() { 0.001 } else { 1.0 };
        // A pause is usually rounded up to a whole second, in which the upstream had room again.
        let end = here.time.minus(pause.min(Duration::from_secs(1)));
        let measure = |from: Mark| {
            let accepted = here.accepted.saturating_sub(from.accepted) as f64;
            (accepted / end.since(from.time).as_secs_f64().max(shortest), accepted)
        };
        let is_recent = |older: &Mark| {
            self.previous_run.is_none_or(|run| older.accepted > run.accepted + LEAST_ACCEPTED)
        };
        let marks =
            self.previous_run.into_iter().chain(Some(self.before_last_run).filter(is_recent));
        let (limit, accepted) = marks
            .map(measure)
            .fold((0.0, 0.0), |most: (f64, f64), it| (most.0.max(it.0), most.1.max(it.1)));
        let limit = match self.estimate {
            _ if accepted >= LEAST_ACCEPTED as f64 => limit.max(SLOWEST),
            earlier => earlier.map_or(1.0, |earlier| earlier.limit),
        };
        // Each refusal may cost a pause, so cycles grow until they are much longer than one.
        let between_pauses = limit * (20.0 * pause.as_secs_f64()).min(20.0);
        let cycle = between_pauses.clamp(accepted, 3.0 * accepted).max(SHORTEST_CYCLE);
        let since = Mark { time: here.time.max(now), serial: self.started, ..here };
        (self.estimate, self.newer) = (Some(Estimate { limit, cycle, since }), here);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::near::assert_near;

    #[test]
    fn the_limit_is_what_was_accepted_over_the_time_and_the_pause_and_is_forgotten_in_a_lull() {
        let (mut pacer, at) =
            (Pacer::default(), |millis| Time::ZERO.plus(Duration::from_millis(millis)));
        let serial = (0..=1000).map(|millis| pacer.count_starts(1, at(millis))).max().unwrap();
        assert_eq!(pacer.pace(at(1000)), None);
        pacer.refused(
            Refusal { serial, started: at(1000), pause: Some(Duration::from_secs(10)) },
            at(1000),
        );
        assert_eq!(
            (pacer.pace(at(11_000)), pacer.pace(at(600_000))),
            (Some(100.0 * RESTART), None)
        );
    }

    #[test]
    fn the_refusals_of_one_burst_give_the_same_pace_in_any_order() {
        for seed in 0..50 {
            let (mut pacer, mut rng) = (Pacer::default(), fastrand::Rng::with_seed(seed));
            let mut serials: Vec<_> = (0..200).map(|_| pacer.count_starts(1, Time::ZERO)).collect();
            rng.shuffle(&mut serials[..if seed == 0 { 120 } else { 200 }]);
            for &serial in &serials[..120] {
                pacer.refused(Refusal { serial, started: Time::ZERO, pause: None }, Time::ZERO);
                // A retry starts before the other refusals are in.
                if pacer.started == 200 {
                    pacer.count_starts(1, Time::ZERO);
                }
            }
            assert!((70.0..=80.0).contains(&pacer.pace(Time::ZERO).unwrap()), "seed {seed}");
        }
    }

    fn at(millis: u64) -> Time {
        Time::ZERO.plus(Duration::from_millis(millis))
    }

    impl Pacer {
        /// Requests that the upstream accepts, one each `gap` milliseconds.
        fn accept(&mut self, millis: std::ops::Range<u64>, gap: usize) -> &mut Self {
            millis.step_by(gap).for_each(|millis| _ = self.count_starts(1, at(millis)));
            self
        }

        fn refuse(&mut self, millis: u64, pause_millis: Option<u64>) -> &mut Self {
            let (serial, pause) =
                (self.count_starts(1, at(millis)), pause_millis.map(Duration::from_millis));
            self.refused(Refusal { serial, started: at(millis), pause }, at(millis));
            self
        }

        fn limit(&self) -> f64 {
            self.estimate.unwrap().limit
        }
    }

    #[test]
    fn the_pace_grows_with_requests_but_not_too_fast_and_slowly_with_time_alone() {
        let pace_after = |requests: u64, millis: u64| {
            let mut pacer = Pacer::default();
            pacer.accept(0..2000, 10).refuse(2000, None).accept(2000..2000 + requests, 1);
            pacer.pace(at(2000 + millis)).map(|pace| (pace / (100.0 * RESTART)).ln() / GROWTH)
        };
        // A cycle is the 200 requests that were accepted.
        for (requests, millis, cycles) in [(400, 4000, 2.0), (400, 750, 1.5), (0, 90_000, 3.0)] {
            assert_near(pace_after(requests, millis).unwrap(), cycles * cycles);
        }
        assert_eq!(pace_after(1200, 4000), None);

        let mut slow = Pacer::default();
        slow.accept(0..8000, 2000).refuse(8000, None);
        assert_near(slow.pace(at(208_000)).unwrap(), 0.5 * RESTART * GROWTH.exp());
    }

    #[test]
    fn requests_are_spaced_and_catch_up_only_by_a_timers_slack() {
        let mut pacer = Pacer::default();
        pacer.accept(0..2000, 10).refuse(2000, None).space(at(2000));
        assert_near(pacer.ready_at().since(at(2000)).as_secs_f64(), 1.0 / 95.0 - 0.002);
        pacer.space(at(999_000));
        assert!(pacer.estimate.is_none() && pacer.ready_at() < at(3000));
    }

    #[test]
    fn an_estimate_leaves_out_a_slow_beginning_and_later_ones_count_from_the_last_refusal() {
        let mut pacer = Pacer::default();
        pacer.accept(0..20_000, 1000).accept(20_000..35_000, 10).refuse(35_000, None);
        assert_near(pacer.limit(), 100.0);
        pacer.accept(35_000..36_000, 25).refuse(36_000, None);
        assert_near(pacer.limit(), 40.0);
        // Fewer than four say nothing about the limit.
        pacer.accept(36_000..36_030, 10).refuse(36_030, None);
        assert!((40.0..43.0).contains(&pacer.limit()));
        pacer.accept(37_000..99_000, 1000).accept(99_000..102_000, 5).refuse(102_000, None);
        assert_near(pacer.limit(), 200.0);

        assert_near(
            Pacer::default()
                .accept(0..1, 1)
                .accept(11_000..13_000, 10)
                .refuse(13_000, None)
                .limit(),
            100.0,
        );
        assert_near(Pacer::default().accept(0..3, 1).refuse(3, None).limit(), 1.0);
    }

    #[test]
    fn cycles_grow_until_they_are_much_longer_than_a_pause() {
        for (pause, cycle) in [(10, 200.0), (250, 500.0), (1000, 600.0)] {
            let mut pacer = Pacer::default();
            pacer.accept(0..2000, 10).refuse(2000, Some(pause));
            assert_near(pacer.estimate.unwrap().cycle, cycle);
        }
    }

    #[test]
    fn while_nothing_gets_through_it_backs_off_by_a_quarter_of_that_time() {
        let mut pacer = Pacer::default();
        pacer.accept(0..2000, 10).refuse(2000, None);
        assert_eq!(pacer.refuse(6000, None).ready_at(), at(7000));
        assert_eq!(pacer.refuse(8000, Some(10)).ready_at(), at(7000));
        assert_eq!(pacer.refuse(60_000, None).ready_at(), at(65_000));
        pacer.accept(65_000..65_001, 1).refuse(66_000, None);
        assert_eq!(pacer.refuse(68_000, None).ready_at(), at(68_500));
    }

    #[test]
    fn a_refusal_from_before_a_reset_is_ignored() {
        let mut pacer = Pacer::default();
        pacer.accept(0..5, 1).refused(Refusal { serial: 6, started: at(0), pause: None }, at(5));
        assert_eq!(pacer.pace(at(5)), None);
    }
}

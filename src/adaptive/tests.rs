//! The limiter's rules, one at a time. Trials are made up, so each lies just to one side of a threshold.

use std::f64::consts::LN_2;

use super::*;
use crate::near::assert_near;

/// The target at a ceiling of 70: the logarithm of 1.21.
const TARGET: f64 = 0.190_620_36;

/// Its baseline is one second with 40 in flight.
fn limiter(limit: f64) -> Limiter {
    let baseline = Some(Baseline::new(&with_room(0.0, 40.0), 0.0));
    Limiter { baseline, ..Limiter::starting_at(limit) }
}

fn with_room(shift: f64, in_flight: f64) -> Trial {
    Trial { in_flight, ..Trial::steady(shift.exp()) }
}

fn limited(shift: f64, in_flight: f64) -> Trial {
    Trial { full: 1.0, ..with_room(shift, in_flight) }
}

fn of_another_kind(mut trial: Trial) -> Trial {
    trial.answers.iter_mut().for_each(|answer| answer.kind += 1);
    trial
}

fn busy(now: f64, in_flight: usize) -> Reading<'static> {
    Reading { in_flight, ..Reading::at(now) }
}

fn observing() -> Reading<'static> {
    Reading { is_observing: true, ..Reading::at(0.0) }
}

impl Limiter {
    fn told(mut self, trial: Trial, error: f64, reading: &Reading) -> Self {
        let shift = self.baseline.as_ref().and_then(|baseline| baseline.shift_of(&trial));
        self.learn(trial, shift.map(|shift| Shift { error, own_error: error, ..shift }), reading);
        self
    }

    fn after(self, trial: Trial, error: f64) -> Self {
        let reading = busy(0.0, trial.in_flight as usize);
        self.told(trial, error, &reading)
    }

    fn with(mut self, change: impl FnOnce(&mut Self)) -> Self {
        change(&mut self);
        self
    }

    fn suspicious(self) -> Self {
        self.with(|it| it.schedule.suspect_others())
    }

    fn confirmed(self) -> Self {
        self.with(|it| it.schedule.confirm())
    }

    /// How far the baseline is above one second.
    fn baseline_shift(&self) -> f64 {
        -self.baseline.as_ref().unwrap().shift_of(&Trial::steady(1.0)).unwrap().value
    }

    fn restore(&self) -> f64 {
        self.probe.as_ref().unwrap().restore()
    }

    #[track_caller]
    fn assert(&self, limit: f64, reason: &str) -> &Self {
        assert_eq!(self.steering.reason(), reason);
        assert_near(self.steering.limit(), limit);
        self
    }
}

#[test]
fn a_binding_ceiling_is_steered_towards_the_target_and_probed_far_above_it() {
    let after = |excess: f64, error| limiter(70.0).after(limited(TARGET + excess, 70.0), error);
    after(-TARGET, 0.0).assert(140.0, "rising");
    after(-0.04, 0.0).assert(70.0 * 0.02_f64.exp(), "steady");
    after(-0.04, 0.04).assert(70.0 * 0.04_f64.exp(), "steady");
    after(0.04, 0.1).assert(70.0, "starting");
    after(0.06, 0.1).assert(70.0 * (-0.03_f64).exp(), "falling");
    after(0.37, 0.1).assert(70.0 * (-0.1_f64).exp(), "falling");
    after(0.39, 0.1).assert(47.0, "probing");
    assert_eq!(after(1.0, 0.1).assert(28.0, "probing").restore(), 70.0);

    let beside_others = limiter(70.0).suspicious().after(limited(TARGET - 0.04, 70.0), 0.04);
    beside_others.assert(70.0 * 0.02_f64.exp(), "steady");
}

#[test]
fn a_step_up_is_taken_back_without_a_probe_and_a_long_descent_gets_one() {
    let from = |last_good| limiter(70.0).with(|it| it.steering.settle(70.0, last_good, false));
    from(50.0).after(limited(TARGET + 1.0, 70.0), 0.0).assert(50.0, "falling");
    let sunk = from(100.0).after(limited(TARGET + 0.1, 70.0), 0.0);
    assert_eq!(sunk.assert(47.0, "probing").restore(), 100.0);
    from(100.0).after(with_room(TARGET + 0.1, 40.0), 0.0).assert(70.0, "steady");
}

#[test]
fn a_ceiling_with_room_is_cut_from_the_load_unless_that_is_light_or_draining() {
    let after = |load, now_running| {
        limiter(70.0).told(with_room(TARGET + 1.0, load), 0.0, &busy(0.0, now_running))
    };
    assert_eq!(after(40.0, 37).assert(15.0, "probing").restore(), 50.0);
    assert!(after(40.0, 37).is_tentative());
    after(40.0, 60).assert(22.0, "probing");
    after(40.0, 36).assert(15.0, "probing");
    after(40.0, 35).assert(70.0, "starting");
    after(8.0, 8).assert(3.0, "probing");
    assert_near(after(7.0, 7).assert(70.0, "starting").baseline_shift(), 0.0);

    for (excess, restore) in [(0.17, 70.0), (0.19, 50.0)] {
        let refusing = Trial { refused: 0.3, ..with_room(TARGET + excess, 40.0) };
        assert_eq!(limiter(70.0).after(refusing, 0.0).restore(), restore);
    }
}

#[test]
fn at_its_least_the_ceiling_takes_any_latency_as_the_baseline() {
    let least = limiter(70.0).with(|it| it.set_min_limit(70)).after(limited(1.0, 70.0), 0.0);
    assert_near(least.assert(70.0, "starting").baseline_shift(), 1.0);
    limiter(2.0).after(limited(0.7, 2.0), 0.0).assert(1.0, "probing");
}

#[test]
fn a_collapse_cuts_to_a_third_unless_the_backend_is_nearly_idle() {
    let failing = |trial| Trial { failed: 1.0, wasted: 1.0, ..trial };
    let after = |trial| limiter(60.0).after(failing(trial), 0.0);
    after(limited(0.0, 60.0)).assert(20.0, "overloaded");
    after(limited(0.0, 12.0)).assert(8.0, "overloaded");
    after(with_room(0.0, 30.0)).assert(10.0, "overloaded");
    after(with_room(0.0, 7.0)).assert(60.0, "starting");
    limiter(60.0).told(failing(limited(0.0, 60.0)), 0.0, &observing()).assert(60.0, "starting");
}

#[test]
fn observe_mode_moves_no_ceiling_and_ends_a_probe() {
    limiter(70.0).told(limited(1.0, 70.0), 0.0, &observing()).assert(70.0, "starting");
    limiter(70.0).told(limited(0.0, 70.0), 0.0, &observing()).assert(70.0, "underused");
    halved(1.5).told(limited(0.8, 100.0), 0.0, &observing()).assert(200.0, "steady");
}

#[test]
fn a_clearly_quicker_trial_becomes_the_baseline() {
    let after = |trial| limiter(70.0).confirmed().after(trial, 0.15);
    assert_near(after(with_room(-0.39, 40.0)).baseline_shift(), 0.0);
    assert_near(after(with_room(-0.41, 40.0)).baseline_shift(), -0.26);
    let truncated = |shift| Trial { is_truncated: true, ..with_room(shift, 40.0) };
    assert_near(after(truncated(-0.79)).baseline_shift(), 0.0);
    assert_near(after(truncated(-0.81)).baseline_shift(), -0.66);

    let doubts = |trial| {
        let schedule = after(trial).schedule;
        (!schedule.is_confirmed(), schedule.suspects_others())
    };
    assert_eq!(doubts(with_room(-0.59, 40.0)), (false, false));
    assert_eq!(doubts(limited(-0.59, 70.0)), (true, false));
    assert_eq!(doubts(with_room(-0.61, 40.0)), (true, true));
}

#[test]
fn a_ceiling_that_has_held_nothing_back_for_a_minute_is_lifted() {
    let idle_until = |now, starts_open| {
        Limiter { starts_open, ..limiter(35.0) }
            .told(Trial { full: 0.02, ..with_room(0.0, 30.0) }, 0.0, &busy(100.0, 30))
            .told(with_room(0.0, 30.0), 0.0, &busy(now, 30))
    };
    idle_until(160.0, true).assert(70.0, "underused");
    idle_until(161.0, true).assert(f64::INFINITY, "open");
    idle_until(161.0, false).assert(70.0, "underused");
}

#[test]
fn the_ceiling_stays_between_its_least_and_the_capacity() {
    let clamped = |limiter: Limiter, capacity| {
        limiter.with(|it| it.clamp(&Reading { capacity, ..Reading::at(0.0) }))
    };
    clamped(limiter(70.0), 70).assert(70.0, "starting");
    clamped(limiter(70.0), 50).assert(50.0, "at_capacity");
    clamped(Limiter::open().with(|it| it.set_limit(70)), 50).assert(f64::INFINITY, "open");
    clamped(limiter(0.3), 50).assert(1.0, "starting");
}

/// A probe has cut a binding ceiling from 200 to 100.
fn halved(shift_before: f64) -> Limiter {
    let probe = Probe::new(&limited(shift_before, 200.0), 200.0, LN_2, false);
    limiter(200.0).with(|it| it.cut(probe, &busy(0.0, 200)))
}

#[test]
fn a_probe_cuts_again_while_latency_follows_it() {
    let deeper = halved(1.5).confirmed().after(limited(1.5 - LN_2, 100.0), 0.05);
    assert_eq!(deeper.assert(57.0, "probing").restore(), 120.0);
    assert_near(deeper.baseline_shift(), 0.0);
    assert!(!deeper.schedule.is_confirmed() && !deeper.schedule.suspects_others());

    // The baseline itself had a queue in it, of unknown length.
    let below = halved(0.0).after(limited(-LN_2, 100.0), 0.0);
    assert_near(below.assert(35.0, "probing").baseline_shift(), -LN_2);
    halved(0.0).after(limited(-0.55, 100.0), 0.0).assert(67.0, "probing");

    // Latency fell too little for a queue of its own, but it is moving and still high.
    halved(0.7).after(limited(0.4, 100.0), 0.0).assert(67.0, "probing");
    halved(0.55).after(limited(0.35, 100.0), 0.0).assert(200.0, "steady");
}

#[test]
fn a_probe_ends_a_little_above_where_latency_began_to_grow() {
    let knee = 200.0 / 0.4_f64.exp();
    let ended = halved(0.4).after(limited(0.0, 100.0), 0.0);
    assert!(ended.assert(1.15 * knee, "steady").schedule.is_confirmed());
    ended.after(limited(2.0, 154.0), 0.0).assert(knee, "falling");
    halved(0.28).after(limited(0.0, 100.0), 0.0).assert(200.0, "steady");
    halved(0.3).after(limited(0.0, 100.0), 0.0).assert(230.0 / 0.3_f64.exp(), "steady");

    // Back at the baseline, it looks further only if the baseline is in doubt and the trial is whole.
    halved(LN_2).confirmed().after(limited(0.0, 100.0), 0.0).assert(115.0, "steady");
    let truncated = Trial { is_truncated: true, ..limited(0.0, 100.0) };
    halved(LN_2).after(truncated, 0.0).assert(115.0, "steady");
    let further = halved(LN_2).after(limited(0.0, 100.0), 0.0);
    further.assert(67.0, "probing");
    assert!(!further.after(limited(0.0, 67.0), 0.0).schedule.is_confirmed());
}

#[test]
fn a_backend_that_is_only_slower_gets_its_ceiling_back_and_a_new_baseline() {
    let flat = |shift, error| halved(shift).confirmed().after(limited(shift, 100.0), error);
    let (alone, beside_others) = (flat(0.24, 0.05), flat(0.26, 0.05));
    assert_near(alone.assert(200.0, "steady").baseline_shift(), 0.24);
    assert!(!alone.schedule.is_confirmed() && !alone.schedule.suspects_others());
    // The aim rises only by 0.05 beyond what was found.
    assert_near(beside_others.baseline_shift() + 1.2035_f64.ln(), 0.26 + 0.05);
    assert_near(flat(0.12, 0.0).baseline_shift(), 0.12);
    // A trial that agrees with the baseline is averaged with it.
    assert_near(flat(0.08, 0.0).baseline_shift(), 0.04);
    assert_near(halved(0.12).suspicious().after(limited(0.12, 100.0), 0.0).baseline_shift(), 0.0);

    flat(0.68, 0.0).assert(200.0, "steady");
    let second_look = flat(1.5, 0.0);
    second_look.assert(67.0, "probing");
    second_look.after(limited(1.5, 67.0), 0.0).assert(200.0, "steady");
}

#[test]
fn a_truncated_trial_only_ever_raises_the_baseline_and_only_if_few_failed() {
    for (shift, failed, baseline) in [(0.12, 0.1, 0.12), (0.12, 0.2, 0.0), (-0.12, 0.1, 0.0)] {
        let trial = Trial { is_truncated: true, failed, ..limited(shift, 100.0) };
        assert_near(halved(shift).after(trial, 0.0).baseline_shift(), baseline);
    }
}

#[test]
fn a_needless_probe_of_an_open_ceiling_opens_it_again_and_makes_the_next_rarer() {
    let probed = |shift| {
        let probe = Probe::new(&with_room(shift, 200.0), f64::INFINITY, LN_2, true);
        let cut = limiter(f64::INFINITY).with(|it| it.cut(probe, &busy(0.0, 200)));
        cut.after(limited(shift, 100.0), 0.0)
    };
    let slower = probed(0.4);
    assert_near(slower.assert(f64::INFINITY, "open").baseline_shift(), 0.4);
    assert!(slower.schedule.is_confirmed() && !probed(-0.4).schedule.is_confirmed());
    assert_eq!(slower.with(|it| it.steering.set(1.0, "steady")).steering.highest_recent(), 200.0);
}

#[test]
fn a_probe_is_given_up_if_the_traffic_changes_under_it() {
    let ended = halved(1.0).confirmed().after(of_another_kind(limited(0.0, 100.0)), 0.0);
    assert!(!ended.assert(200.0, "steady").schedule.is_confirmed());
}

#[test]
fn routine_probes_are_only_for_a_busy_partition_whose_baseline_may_hide_a_queue() {
    let due = |limiter: Limiter, latest, in_flight| {
        Limiter { latest: Some(latest), ..limiter }
            .with(|it| it.probe_on_schedule(&busy(16.0, in_flight)))
    };
    let (full, with_proof) =
        (|| limited(0.0, 70.0), || Limiter { has_room: true, ..limiter(70.0) });
    due(limiter(70.0), full(), 35).assert(47.0, "probing");
    due(limiter(70.0), full(), 34).assert(70.0, "starting");
    due(limiter(70.0).confirmed(), full(), 70).assert(70.0, "starting");
    due(limiter(3.0), limited(0.0, 3.0), 3).assert(2.0, "probing");
    due(limiter(2.0), limited(0.0, 2.0), 2).assert(2.0, "starting");
    due(limiter(70.0).with(|it| it.set_min_limit(70)), full(), 70).assert(70.0, "starting");
    due(with_proof(), full(), 70).assert(70.0, "starting");
    due(with_proof().suspicious(), full(), 70).assert(29.0, "probing");
    let at_capacity = with_proof().suspicious().with(|it| it.steering.set(70.0, "at_capacity"));
    due(at_capacity, full(), 70).assert(70.0, "at_capacity");

    let sparse = |count, in_flight| Trial { count, ..with_room(0.0, in_flight) };
    due(Limiter::open().suspicious(), sparse(30, 9.0), 9).assert(6.0, "probing");
    due(Limiter::open(), sparse(29, 9.0), 9).assert(f64::INFINITY, "open");
    due(Limiter::open(), sparse(30, 7.0), 9).assert(f64::INFINITY, "open");
    due(limiter(70.0), sparse(30, 9.0), 9).assert(70.0, "starting");
}

#[test]
fn a_joint_probe_ignores_requests_from_before_all_replicas_have_cut() {
    for (start, count) in [(16.59, 0), (16.61, 5)] {
        let mut limiter =
            Limiter { latest: Some(limited(0.0, 70.0)), ..limiter(70.0).suspicious() };
        limiter.probe_on_schedule(&busy(16.0, 70));
        let samples = &[Sample { start, ..Sample::answer(1.0) }; 10];
        _ = limiter.step(&Reading { samples, ..busy(18.0, 29) });
        assert_eq!(limiter.window.count(), count);
    }
}

#[test]
fn a_routine_probe_gives_way_to_a_stall_and_a_costly_one_to_a_crowded_queue() {
    let survives = |before: Trial, is_routine, now, queued| {
        let mut limiter = limiter(70.0);
        limiter.pace.learn(&before, None);
        limiter.cut(Probe::new(&before, 70.0, LN_2, is_routine), &busy(0.0, 1));
        limiter.keep_moving(&Reading { queued, ..busy(now, 1) });
        assert_eq!(limiter.probe.is_none(), limiter.steering.limit() == 70.0);
        limiter.probe.is_some()
    };
    let (full, roomy) = (|| limited(0.0, 70.0), || with_room(0.0, 40.0));
    assert!(survives(full(), true, 3.0, 1024) && !survives(full(), true, 5.0, 1));
    assert!(survives(roomy(), true, 3.0, 512) && !survives(roomy(), true, 3.0, 513));
    assert!(survives(roomy(), false, 5.0, 1024));
}

#[test]
fn a_stall_at_the_ceiling_lets_one_more_in_unless_the_backend_has_collapsed() {
    let at = |now, in_flight, reason| {
        limiter(70.0).with(|it| {
            it.steering.set(70.0, reason);
            it.pace.learn(&limited(0.0, 70.0), None);
            it.keep_moving(&busy(now, in_flight));
        })
    };
    at(5.0, 70, "steady").assert(71.0, "rising");
    at(3.0, 70, "steady").assert(70.0, "steady");
    at(5.0, 69, "steady").assert(70.0, "steady");
    at(5.0, 70, "overloaded").assert(70.0, "overloaded");
}

#[test]
fn requests_that_pile_up_bring_back_the_load_at_which_there_were_answers() {
    let at = |now, in_flight, latest: Option<f64>, answers| {
        let mut limiter = Limiter::open();
        limiter.latest = latest.map(|load| with_room(0.0, load));
        limiter.latest.iter().for_each(|latest| limiter.pace.learn(latest, None));
        let samples = &vec![Sample { in_flight: 10, ..Sample::answer(2.0) }; answers];
        limiter.window.add(&Reading { samples, ..Reading::at(0.0) }, usize::MAX, None);
        limiter.keep_moving(&busy(now, in_flight));
        Some(limiter.steering.limit()).filter(|limit| limit.is_finite())
    };
    assert_eq!([at(2.1, 47, Some(20.0), 3), at(2.1, 27, Some(4.0), 3)], [Some(30.0), Some(6.0)]);
    assert_eq!([at(2.0, 47, Some(20.0), 3), at(2.1, 46, Some(20.0), 3)], [None; 2]);
    assert_eq!(at(2.1, 99, Some(3.0), 3), None);
    // Before any trial, it goes by the first few answers.
    assert_eq!(at(6.1, 61, None, 3), Some(15.0));
    assert_eq!([at(5.9, 61, None, 3), at(6.1, 60, None, 3), at(6.1, 61, None, 2)], [None; 3]);
}

#[test]
fn a_trial_lasts_until_it_is_precise_or_clear_or_long() {
    // The logarithms of its latencies lie evenly over `range`, whose middle is `shift`.
    let ends = |mut limiter: Limiter, count: u16, shift: f32, range: f32, age| {
        let latency = |rank| (shift + range * (f32::from(rank) / f32::from(count) - 0.5)).exp();
        let samples: &Vec<_> = &(0..count).map(|rank| Sample::answer(latency(rank))).collect();
        limiter.pace.learn(&Trial::steady(1.0), None);
        limiter.window.add(&Reading { samples, ..Reading::at(0.0) }, 70, None);
        limiter.finished_trial(age).is_some()
    };
    let known = |count, shift, range, age| ends(limiter(70.0), count, shift, range, age);
    assert!(known(10, 0.19, 0.0, 2.0) && !known(10, 0.19, 0.0, 1.9) && !known(9, 0.19, 0.0, 2.0));
    assert!(ends(halved(0.0), 10, 0.0, 0.0, 0.5) && !ends(halved(0.0), 10, 0.0, 0.0, 0.4));

    // With 30 answers over this range, the shift has an error of about 0.08.
    let noisy = |count, shift, age| known(count, shift, 1.2, age);
    assert!(!noisy(30, 0.19, 2.0) && !noisy(30, 0.38, 2.0));
    assert!(noisy(30, 0.55, 2.0) && noisy(30, 0.05, 2.0));
    assert!(!known(30, -1.0, 4.0, 2.0));
    assert!(noisy(30, 0.19, 19.0) && !noisy(30, 0.19, 17.0) && !noisy(29, 0.19, 19.0));

    assert!(ends(Limiter::open(), 10, 0.0, 1.2, 0.1));
    let baseline = Some(Baseline::new(&of_another_kind(Trial::steady(1.0)), 0.0));
    let unlike =
        |count| ends(Limiter { baseline: baseline.clone(), ..limiter(70.0) }, count, 0.0, 0.0, 2.0);
    assert!(unlike(50) && !unlike(49));
}

//! Finds out how many of the requests that wait in the engines are not waiting for room.
//!
//! Many engines report one total, although a request may wait for its LoRA adapter while others overtake
//! it. Cutting the ceiling for those empties the batch. So now and then the ceiling is moved a little: if
//! the batch follows, the queue was not for room. A probe upwards finds such deferred requests, and a probe
//! downwards finds that they have gone.

/// The first step, as a part of the running requests. It doubles after each success.
const FIRST_STEP: f64 = 0.08;
const LARGEST_STEP: f64 = 0.4;
/// How long the engines are watched once a step has reached them.
const WATCH_SECONDS: f64 = 1.0;
/// A step that has not reached them by then tells nothing.
const PATIENCE_SECONDS: f64 = 15.0;
/// After a step has worked, the next one comes soon, since a step can fail by chance.
/// The rest grows with each failure, and a batch that shrinks ends it.
const SHORT_REST_SECONDS: f64 = 1.5;
const LONG_REST_SECONDS: f64 = 180.0;

/// Unless the batch has shrunk, a queue must have stood for this long.
const STANDING_SECONDS: f64 = 15.0;

/// The sum of the engines' reports.
#[derive(Clone, Copy)]
pub(super) struct Load {
    pub(super) running: f64,
    pub(super) waiting: f64,
    pub(super) replicas: f64,
    /// Whether a step would reach the queues.
    pub(super) can_probe: bool,
    /// How many more they hold than the ceiling lets in.
    pub(super) excess: f64,
    /// What the KV cache says about room, if it is reported.
    pub(super) has_room: Option<bool>,
}

impl Load {
    fn batch(self) -> f64 {
        self.running / self.replicas
    }
}

#[derive(Clone, Copy, Debug)]
enum State {
    Resting { seconds: f64, peak_batch: f64 },
    Moving(Experiment),
}

#[derive(Clone, Copy, Debug)]
struct Experiment {
    step: f64,
    /// It is added to the step, which would otherwise let nothing in.
    excess: f64,
    running_before: f64,
    waiting_before: f64,
    seconds: f64,
    watched_seconds: f64,
}

#[derive(Clone, Debug)]
pub(super) struct Probe {
    state: State,
    deferred: f64,
    relative_step: f64,
    rest_seconds: f64,
}

impl Probe {
    pub(super) fn new() -> Self {
        Self {
            state: State::Resting { seconds: LONG_REST_SECONDS, peak_batch: 0.0 },
            deferred: 0.0,
            relative_step: FIRST_STEP,
            rest_seconds: LONG_REST_SECONDS,
        }
    }

    /// How many of the waiting requests are taken to be deferred.
    pub(super) fn deferred(&self) -> f64 {
        self.deferred
    }

    /// What to add to the ceiling, while an experiment runs. Nothing else should move it meanwhile.
    pub(super) fn step(&self) -> Option<f64> {
        if let State::Moving(experiment) = self.state {
            Some(experiment.step + experiment.excess)
        } else {
            None
        }
    }

    /// Returns the slots that the engines have just been shown to have beyond those known.
    pub(super) fn observe(&mut self, load: Load, elapsed: f64) -> f64 {
        match self.state {
            State::Resting { seconds, peak_batch } => {
                self.rest(load, seconds + elapsed, peak_batch.max(load.batch()));
                if load.waiting == 0.0 || load.has_room == Some(false) {
                    self.deferred *= (-elapsed / 8.0).exp();
                }
                0.0
            }
            State::Moving(experiment) => self.watch(experiment, load, elapsed),
        }
    }

    fn rest(&mut self, load: Load, seconds: f64, peak_batch: f64) {
        // A queue for room empties now and then. One of deferred requests does not.
        let seconds = if load.can_probe {
            seconds
        } else {
            seconds.min(self.rest_seconds - STANDING_SECONDS)
        };
        self.state = State::Resting { seconds, peak_batch };
        let is_settled = load.excess <= load.replicas + 0.1 * load.running;
        // A batch that the KV cache limits varies by itself, and most of all while it fills from empty.
        let usual_least = match (load.has_room, is_settled) {
            (Some(true), _) => 0.9,
            (_, true) => 0.7,
            (_, false) => 0.5,
        };
        let has_shrunk = load.batch() < peak_batch * usual_least;
        let is_due = has_shrunk || (is_settled && seconds >= self.rest_seconds);
        if is_due && load.can_probe && load.has_room != Some(false) {
            if has_shrunk {
                self.rest_seconds = SHORT_REST_SECONDS;
            }
            self.begin_upwards(load);
        }
    }

    fn begin_upwards(&mut self, load: Load) {
        self.begin((load.running * self.relative_step).ceil().max(1.0), load);
    }

    fn begin_downwards(&mut self, load: Load) {
        let step = self.deferred.round().min((load.running * FIRST_STEP).ceil());
        if step >= 1.0 { self.begin(-step, load) } else { self.end(load) }
    }

    fn begin(&mut self, step: f64, load: Load) {
        let (running_before, waiting_before) = (load.running, load.waiting);
        let experiment = Experiment {
            step,
            excess: load.excess,
            running_before,
            waiting_before,
            seconds: 0.0,
            watched_seconds: 0.0,
        };
        self.state = State::Moving(experiment);
    }

    fn end(&mut self, load: Load) {
        self.state = State::Resting { seconds: 0.0, peak_batch: load.batch() };
        self.relative_step = FIRST_STEP;
        self.rest_seconds = (4.0 * self.rest_seconds).min(LONG_REST_SECONDS);
    }

    fn watch(&mut self, mut experiment: Experiment, load: Load, elapsed: f64) -> f64 {
        let Experiment { step, running_before, waiting_before, .. } = experiment;
        let (gained, queued) = (load.running - running_before, load.waiting - waiting_before);
        let has_arrived = (gained + queued) / step >= 0.5;
        experiment.seconds += elapsed;
        if has_arrived || experiment.watched_seconds > 0.0 {
            experiment.watched_seconds += elapsed;
        }
        self.state = State::Moving(experiment);
        // The engines are shrinking, which the ceiling must follow at once.
        let is_swamped = queued > 2.0 * step.abs() + 2.0 + 0.1 * running_before;
        if is_swamped || experiment.seconds > PATIENCE_SECONDS {
            self.end(load);
        } else if experiment.watched_seconds >= WATCH_SECONDS && has_arrived {
            match (step > 0.0, gained / step > 0.5) {
                (true, true) => {
                    let known = std::mem::replace(&mut self.deferred, waiting_before);
                    self.relative_step = (2.0 * self.relative_step).min(LARGEST_STEP);
                    self.rest_seconds = SHORT_REST_SECONDS;
                    self.state = State::Resting { seconds: f64::MAX, peak_batch: load.batch() };
                    return gained + (known - waiting_before).max(0.0);
                }
                // The step must first leave the engines again, so it is taken back with the next one.
                (true, false) => self.begin_downwards(Load {
                    running: running_before,
                    waiting: waiting_before,
                    ..load
                }),
                (false, true) => self.end(load),
                (false, false) => {
                    self.deferred = (self.deferred + step).max(0.0);
                    self.begin_downwards(load);
                }
            }
        }
        0.0
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::near::assert_near;

    /// Two replicas with a standing queue.
    fn load(running: f64, waiting: f64) -> Load {
        Load { running, waiting, replicas: 2.0, can_probe: true, excess: 0.0, has_room: None }
    }

    /// It has stepped up by 8 from 100 running and 20 waiting.
    fn moving() -> Probe {
        let mut probe = Probe::new();
        probe.observe(load(100.0, 20.0), 1.0);
        assert_eq!(probe.step(), Some(8.0));
        probe
    }

    fn seconds_to_next_step(probe: &mut Probe, load: Load) -> Option<u32> {
        (1..999).find(|_| {
            probe.observe(load, 1.0);
            probe.step().is_some()
        })
    }

    #[test]
    fn steps_grow_while_the_batch_follows_and_what_waited_counts_as_deferred() {
        let mut probe = moving();
        assert_eq!(probe.observe(load(103.0, 20.0), 2.0), 0.0);
        assert_eq!(probe.observe(load(105.0, 23.0), 0.5), 0.0);
        assert_eq!(probe.observe(load(105.0, 23.0), 0.5), 5.0);
        assert_eq!((probe.deferred(), probe.step()), (20.0, None));
        probe.observe(Load { excess: 3.0, ..load(105.0, 14.0) }, 0.1);
        assert_eq!(probe.step(), Some(17.0 + 3.0));
        assert_eq!(probe.observe(load(122.0, 14.0), 1.0), 17.0 + 6.0);
    }

    #[test]
    fn deferred_requests_are_given_up_in_steps_until_the_batch_follows() {
        let mut probe = Probe { deferred: 12.0, ..moving() };
        probe.observe(load(104.0, 24.0), 1.0);
        assert_eq!(probe.step(), Some(-8.0));
        probe.observe(load(100.0, 12.0), 1.0);
        assert_eq!((probe.deferred(), probe.step()), (4.0, Some(-4.0)));
        probe.observe(load(96.0, 12.0), 1.0);
        assert_eq!((probe.deferred(), probe.step()), (4.0, None));

        probe.observe(Load { can_probe: false, ..load(96.0, 0.0) }, 4.0);
        probe.observe(Load { has_room: Some(false), ..load(96.0, 4.0) }, 12.0);
        assert_near(probe.deferred(), 4.0 * (-2_f64).exp());
    }

    #[test]
    fn a_step_ends_if_the_engines_shrink_or_it_never_reaches_them() {
        let goes_on = |load, seconds| {
            let mut probe = moving();
            probe.observe(load, seconds);
            probe.step().is_some()
        };
        assert!(goes_on(load(72.0, 48.0), 1.0) && !goes_on(load(71.0, 49.0), 1.0));
        assert!(goes_on(load(100.0, 20.0), 15.0) && !goes_on(load(100.0, 20.0), 15.1));
    }

    #[test]
    fn each_failure_makes_the_rest_four_times_as_long() {
        let mut probe = Probe { rest_seconds: SHORT_REST_SECONDS, ..moving() };
        for rest in [6, 24, 96, 180] {
            probe.observe(load(100.0, 28.0), 1.0);
            assert_eq!(seconds_to_next_step(&mut probe, load(100.0, 20.0)), Some(rest));
        }
        let mut probe = Probe::new();
        probe.observe(Load { can_probe: false, ..load(100.0, 0.0) }, 1.0);
        assert_eq!(seconds_to_next_step(&mut probe, load(100.0, 20.0)), Some(15));
    }

    #[test]
    fn a_batch_that_shrinks_ends_the_rest_unless_the_cache_is_full() {
        let largest_shrunk = |has_room, excess| {
            (1..100).rev().find(|&running| {
                let mut probe = moving();
                probe.observe(load(100.0, 28.0), 1.0);
                probe.observe(Load { has_room, excess, ..load(running.into(), 20.0) }, 1.0);
                probe.step().is_some()
            })
        };
        assert_eq!(largest_shrunk(Some(true), 0.0), Some(89));
        assert_eq!([largest_shrunk(None, 8.8), largest_shrunk(None, 9.0)], [Some(69), Some(49)]);
        assert_eq!(largest_shrunk(Some(false), 0.0), None);
    }
}

//! Finds out how many of the requests that wait in the engines are not waiting for room.
//!
//! Many engines report one total, although a request may wait for its LoRA adapter while others overtake
//! it. Cutting the ceiling for those empties the batch. So now and then the ceiling is moved a little: if
//! the batch follows, the queue was not for room. A probe upwards finds such deferred requests, and a probe
//! downwards finds that they have gone.

/// The first step, as a part of the running requests. It doubles after each success.
const FIRST_STEP: f64 = 0.1;
const LARGEST_STEP: f64 = 0.4;
/// How long the engines are watched once a step has reached them.
const WATCH_SECONDS: f64 = 1.5;
/// A step that has not reached them by then tells nothing.
const PATIENCE_SECONDS: f64 = 15.0;
const FIRST_REST_SECONDS: f64 = 3.0;
const LONGEST_REST_SECONDS: f64 = 120.0;

/// The sum of the engines' reports.
#[derive(Clone, Copy)]
pub(super) struct Load {
    pub(super) running: f64,
    pub(super) waiting: f64,
    /// Whether the engines hold no more than the ceiling lets in, and the admission has more for them.
    pub(super) is_at_ceiling: bool,
    /// What the KV cache says about room, if it is reported.
    pub(super) has_room: Option<bool>,
}

#[derive(Clone, Copy, Debug)]
enum State {
    Resting { seconds: f64, peak_running: f64 },
    Moving(Experiment),
}

#[derive(Clone, Copy, Debug)]
struct Experiment {
    step: f64,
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
            state: State::Resting { seconds: 0.0, peak_running: 0.0 },
            deferred: 0.0,
            relative_step: FIRST_STEP,
            rest_seconds: FIRST_REST_SECONDS,
        }
    }

    /// How many of the waiting requests are taken to be deferred.
    pub(super) fn deferred(&self) -> f64 {
        self.deferred
    }

    /// What to add to the ceiling, while an experiment runs. Nothing else should move it meanwhile.
    pub(super) fn step(&self) -> Option<f64> {
        if let State::Moving(experiment) = self.state { Some(experiment.step) } else { None }
    }

    /// Returns the slots that the engines have just been shown to have beyond those known.
    pub(super) fn observe(&mut self, load: Load, elapsed: f64) -> f64 {
        match self.state {
            State::Resting { seconds, peak_running } => {
                self.rest(load, seconds + elapsed, peak_running.max(load.running));
                if load.waiting == 0.0 {
                    self.deferred *= (-elapsed / 8.0).exp();
                }
                0.0
            }
            State::Moving(experiment) => self.watch(experiment, load, elapsed),
        }
    }

    fn rest(&mut self, load: Load, seconds: f64, peak_running: f64) {
        self.state = State::Resting { seconds, peak_running };
        // A batch that the KV cache limits varies by itself, so only a deep fall is suspect there.
        let has_shrunk =
            load.running < peak_running * if load.has_room == Some(true) { 0.9 } else { 0.7 };
        if has_shrunk {
            self.rest_seconds = FIRST_REST_SECONDS;
        }
        if !load.is_at_ceiling
            || load.waiting == 0.0
            || (seconds < self.rest_seconds && !has_shrunk)
        {
            return;
        }
        if load.has_room == Some(false) {
            self.begin_downwards(load)
        } else {
            self.begin_upwards(load)
        }
    }

    fn begin_upwards(&mut self, load: Load) {
        self.begin((load.running * self.relative_step).round().max(1.0), load);
    }

    fn begin_downwards(&mut self, load: Load) {
        let step = self.deferred.round().min((load.running * FIRST_STEP).ceil());
        if step >= 1.0 { self.begin(-step, load) } else { self.end(load) }
    }

    fn begin(&mut self, step: f64, load: Load) {
        let (running_before, waiting_before) = (load.running, load.waiting);
        let experiment =
            Experiment { step, running_before, waiting_before, seconds: 0.0, watched_seconds: 0.0 };
        self.state = State::Moving(experiment);
    }

    fn end(&mut self, load: Load) {
        self.state = State::Resting { seconds: 0.0, peak_running: load.running };
        self.relative_step = FIRST_STEP;
        self.rest_seconds = (4.0 * self.rest_seconds).min(LONGEST_REST_SECONDS);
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
                    self.rest_seconds = FIRST_REST_SECONDS;
                    self.state = State::Resting { seconds: f64::MAX, peak_running: load.running };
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

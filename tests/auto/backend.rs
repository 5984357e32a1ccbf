//! A simulated backend. Its own time is exact, and only its answers wait for the timer's next millisecond.

use std::cell::RefCell;
use std::collections::{BTreeMap, HashMap, VecDeque};
use std::rc::Rc;

use tokio::sync::{Notify, oneshot};
use tokio::time::{Instant, timeout_at};

use crate::support::secs;

/// What a backend does with more requests than it has slots.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Discipline {
    /// They wait, first come first served.
    Pool,
    /// All run, and share the slots.
    Shared,
    /// As `Shared`, and the total work done falls too: by a third at twice the slots, and down to a quarter.
    Thrashing,
}

/// The virtual time at which a job ends, as bits, and its id.
type Finish = (u64, u64);

struct State {
    discipline: Discipline,
    slots: usize,
    speed: f64,
    time: f64,
    /// The work that a job which had always been running would have had.
    virtual_time: f64,
    running: BTreeMap<Finish, ()>,
    waiting: VecDeque<(u64, f64)>,
    jobs: HashMap<u64, (oneshot::Sender<()>, Option<Finish>)>,
    last_id: u64,
}

impl State {
    fn rate(&self) -> f64 {
        let crowding = (self.running.len() as f64 / self.slots as f64).max(1.0);
        self.speed
            / match self.discipline {
                Discipline::Pool => 1.0,
                Discipline::Shared => crowding,
                Discipline::Thrashing => crowding * ((1.0 + crowding) / 2.0).min(4.0),
            }
    }

    fn next_end(&self) -> Option<f64> {
        let (&(finish, _), ()) = self.running.first_key_value()?;
        Some(self.time + (f64::from_bits(finish) - self.virtual_time).max(0.0) / self.rate())
    }

    fn advance(&mut self, now: f64) {
        loop {
            while self.discipline != Discipline::Pool || self.running.len() < self.slots {
                let Some((id, work)) = self.waiting.pop_front() else { break };
                if let Some((_, finish)) = self.jobs.get_mut(&id) {
                    self.running
                        .insert(*finish.insert(((self.virtual_time + work).to_bits(), id)), ());
                }
            }
            let end = self.next_end().filter(|&end| end <= now + 1e-9);
            let until = end.unwrap_or(now).max(self.time);
            self.virtual_time += (until - self.time) * self.rate();
            self.time = until;
            let Some(((_, id), ())) = end.and_then(|_| self.running.pop_first()) else { return };
            self.jobs.remove(&id);
        }
    }
}

pub struct Backend {
    start: Instant,
    state: RefCell<State>,
    changed: Notify,
}

impl Backend {
    pub fn start(discipline: Discipline, slots: usize) -> Rc<Self> {
        let state = RefCell::new(State {
            discipline,
            slots,
            speed: 1.0,
            time: 0.0,
            virtual_time: 0.0,
            running: BTreeMap::new(),
            waiting: VecDeque::new(),
            jobs: HashMap::new(),
            last_id: 0,
        });
        let backend = Rc::new(Self { start: Instant::now(), state, changed: Notify::new() });
        tokio::task::spawn_local(backend.clone().drive());
        backend
    }

    async fn drive(self: Rc<Self>) {
        loop {
            self.state.borrow_mut().advance(self.start.elapsed().as_secs_f64());
            let next = self.state.borrow().next_end().unwrap_or(f64::MAX).min(1e8);
            _ = timeout_at(self.start + secs(next), self.changed.notified()).await;
        }
    }

    fn change<R>(&self, change: impl FnOnce(&mut State) -> R) -> R {
        let (state, now) = (&mut *self.state.borrow_mut(), self.start.elapsed().as_secs_f64());
        state.advance(now);
        self.changed.notify_one();
        change(state)
    }

    pub fn set_slots(&self, slots: usize) {
        self.change(|state| state.slots = slots);
    }

    /// A pause counts as the usual speed.
    pub fn speed(&self) -> f64 {
        Some(self.state.borrow().speed).filter(|&speed| speed > 1e-6).unwrap_or(1.0)
    }

    pub fn set_speed(&self, speed: f64) {
        self.change(|state| state.speed = speed.max(1e-9));
    }

    /// Does `work` seconds of work. If it `runs_on`, dropping the future does not stop it.
    pub async fn serve(&self, work: f64, runs_on: bool) {
        struct Job<'a>(&'a Backend, u64);
        impl Drop for Job<'_> {
            fn drop(&mut self) {
                self.0.change(|state| {
                    let (_, finish) = state.jobs.remove(&self.1)?;
                    state.running.remove(&finish?)
                });
            }
        }
        let (sender, ended) = oneshot::channel();
        let id = self.change(|state| {
            state.last_id += 1;
            state.jobs.insert(state.last_id, (sender, None));
            state.waiting.push_back((state.last_id, work));
            state.last_id
        });
        let _job = (!runs_on).then(|| Job(self, id));
        // The sender is dropped when the job ends.
        _ = ended.await;
    }
}

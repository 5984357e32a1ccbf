//! Engines that batch continuously within a KV budget, behind a least-loaded balancer, under
//! constant overload. Their telemetry arrives a second late.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};

use tokio::task::JoinSet;
use tokio::time::sleep;
use tower_fair_admission::capacity::{EngineReport, Engines};
use tower_fair_admission::{Admission, Permit, Ticket};

use crate::support::secs;

const KV_TOKENS: usize = 40_000;
const MOST_RUNNING: usize = 256;
pub const REPLICAS: usize = 4;

struct Sequence {
    _permit: Permit,
    context: usize,
    left: usize,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Condition {
    #[default]
    Up,
    /// Taken out of the fleet. It finishes what it has.
    Removed,
    /// It serves, but its reports do not arrive.
    Unreadable,
    /// Still listed, but it gets no requests and sends no reports.
    Dead,
}

#[derive(Default)]
struct Replica {
    condition: Condition,
    running: Vec<Sequence>,
    waiting: VecDeque<Sequence>,
}

impl Replica {
    fn kv_tokens(&self) -> usize {
        self.running.iter().map(|sequence| sequence.context).sum()
    }

    fn is_serving(&self) -> bool {
        matches!(self.condition, Condition::Up | Condition::Unreadable)
    }

    /// Fills the batch for one token each, and returns how many seconds that takes.
    fn schedule(&mut self) -> f64 {
        let (mut kv_tokens, mut prefill) = (self.kv_tokens() + self.running.len(), 0);
        while kv_tokens > KV_TOKENS {
            // As in vLLM, the newest is thrown out, and its context must be computed again.
            let preempted = self.running.pop().unwrap();
            kv_tokens -= preempted.context + 1;
            self.waiting.push_front(preempted);
        }
        while self.running.len() < MOST_RUNNING
            && self
                .waiting
                .front()
                .is_some_and(|next| kv_tokens + next.context < KV_TOKENS * 99 / 100)
        {
            let next = self.waiting.pop_front().unwrap();
            (kv_tokens, prefill) = (kv_tokens + next.context + 1, prefill + next.context);
            self.running.push(next);
        }
        0.02 + 0.000_1 * self.running.len() as f64 + 0.000_02 * prefill as f64
    }
}

#[derive(Default)]
struct State {
    replicas: [Replica; REPLICAS],
    tokens: usize,
}

pub struct Fleet {
    state: Arc<Mutex<State>>,
    engines: Engines,
    _tasks: JoinSet<()>,
}

#[derive(Debug)]
pub struct Measured {
    pub tokens_a_second: f64,
    pub waiting_per_replica: f64,
}

impl Fleet {
    pub fn start(admission: &Admission, engines: &Engines, reports_kv: bool) -> Self {
        let (state, mut tasks) = (Arc::<Mutex<State>>::default(), JoinSet::new());
        tasks.spawn(balance(state.clone(), admission.clone()));
        for index in 0..REPLICAS {
            tasks.spawn(generate(state.clone(), index));
            tasks.spawn(report(state.clone(), index, engines.clone(), reports_kv));
        }
        Self { state, engines: engines.clone(), _tasks: tasks }
    }

    pub fn set(&self, index: usize, condition: Condition) {
        self.state.lock().unwrap().replicas[index].condition = condition;
        if condition == Condition::Removed {
            self.engines.remove(index.to_string());
        }
    }

    pub fn scale_to(&self, replicas: usize) {
        (0..REPLICAS).for_each(|index| {
            self.set(index, if index < replicas { Condition::Up } else { Condition::Removed })
        });
    }

    pub async fn measure(&self, seconds: usize) -> Measured {
        let (mut waiting, mut samples) = (0, 0);
        self.state.lock().unwrap().tokens = 0;
        for _ in 0..10 * seconds {
            sleep(secs(0.1)).await;
            for replica in
                self.state.lock().unwrap().replicas.iter().filter(|replica| replica.is_serving())
            {
                (waiting, samples) = (waiting + replica.waiting.len(), samples + 1);
            }
        }
        Measured {
            tokens_a_second: self.state.lock().unwrap().tokens as f64 / seconds as f64,
            waiting_per_replica: waiting as f64 / f64::from(samples),
        }
    }
}

async fn balance(state: Arc<Mutex<State>>, admission: Admission) {
    let mut random = fastrand::Rng::with_seed(1);
    loop {
        let permit = admission.acquire(Ticket::new("acme")).await.unwrap();
        let sequence = Sequence {
            _permit: permit,
            context: random.usize(50..1000),
            left: random.usize(20..500),
        };
        let mut state = state.lock().unwrap();
        let serving = state.replicas.iter_mut().filter(|replica| replica.is_serving());
        let least_loaded =
            serving.min_by_key(|replica| replica.running.len() + replica.waiting.len());
        least_loaded.unwrap().waiting.push_back(sequence);
    }
}

async fn generate(state: Arc<Mutex<State>>, index: usize) {
    loop {
        let seconds = state.lock().unwrap().replicas[index].schedule();
        sleep(secs(seconds)).await;
        let State { replicas, tokens } = &mut *state.lock().unwrap();
        *tokens += replicas[index].running.len();
        replicas[index].running.retain_mut(|sequence| {
            (sequence.context, sequence.left) = (sequence.context + 1, sequence.left - 1);
            sequence.left > 0
        });
    }
}

async fn report(state: Arc<Mutex<State>>, index: usize, engines: Engines, reports_kv: bool) {
    let mut on_the_way = VecDeque::new();
    loop {
        sleep(secs(0.5)).await;
        let replica = &state.lock().unwrap().replicas[index];
        let report =
            EngineReport::new().running(replica.running.len()).waiting(replica.waiting.len());
        let kv_cache_use = replica.kv_tokens() as f64 / KV_TOKENS as f64;
        on_the_way.push_back(if reports_kv { report.kv_cache_use(kv_cache_use) } else { report });
        let arrived = if on_the_way.len() > 2 { on_the_way.pop_front() } else { None };
        if let Some(report) = arrived.filter(|_| replica.condition == Condition::Up) {
            engines.report(index.to_string(), report);
        }
    }
}

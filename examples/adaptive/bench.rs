//! A backend that serves so many at once and queues the rest, under more clients than it can serve.
//! Run it on tokio's paused clock.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::sync::{oneshot, watch};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, sleep_until};
use tower::util::BoxCloneService;
use tower::{BoxError, Layer, ServiceExt, service_fn};
use tower_fair_admission::capacity::LatencyController;
use tower_fair_admission::{
    Admission, CapacityRevision, FairAdmissionLayer, PartitionPolicy, Policy, Ticket,
};

const CLIENTS: usize = 1000;
/// A controller has this many service times to follow a step.
pub const SETTLING: u32 = 150;

/// How the backend behaves for a while.
#[derive(Clone, Copy, Debug)]
pub struct Phase {
    /// How many it serves at once.
    pub slots: usize,
    /// The mean time to serve one.
    pub service: Duration,
    /// The sigma of a lognormal spread of that time; 0 for none.
    pub spread: f64,
    /// Whether serving takes longer in proportion as there are more requests than slots.
    pub thrashes: bool,
    /// How long it lasts, in service times.
    pub length: u32,
}

impl Phase {
    pub const USUAL: Self = Self {
        slots: 64,
        service: Duration::from_millis(20),
        spread: 0.0,
        thrashes: false,
        length: 600,
    };

    pub fn steps(self) -> [Self; 3] {
        [64, 16, 64].map(|slots| Self { slots, ..self })
    }
}

struct Backend {
    phase: Phase,
    serving: usize,
    queue: VecDeque<oneshot::Sender<()>>,
    random: fastrand::Rng,
    /// The latencies of the requests that ended since this was last taken.
    latencies: Vec<Duration>,
}

impl Backend {
    fn fill_slots(&mut self) {
        while self.serving < self.phase.slots && self.queue.pop_front().is_some() {
            self.serving += 1;
        }
    }

    fn service_time(&mut self) -> Duration {
        let Phase { slots, service, spread, thrashes, .. } = self.phase;
        let radius = (-2.0 * (1.0 - self.random.f64()).ln()).sqrt();
        let normal = radius * (std::f64::consts::TAU * self.random.f64()).cos();
        let crowding = if thrashes { 1.0 + self.queue.len() as f64 / slots as f64 } else { 1.0 };
        let seconds =
            service.as_secs_f64() * crowding * (spread * normal - spread * spread / 2.0).exp();
        // The timer would round up, and so change the mean.
        Duration::from_millis((seconds * 1000.0).round() as u64)
    }
}

async fn serve(backend: Arc<Mutex<Backend>>) -> Result<(), Infallible> {
    let (arrival, (place, turn)) = (Instant::now(), oneshot::channel());
    let change = |change: &mut dyn FnMut(&mut Backend)| {
        let mut backend = backend.lock().unwrap();
        change(&mut backend);
        backend.fill_slots();
    };
    backend.lock().unwrap().queue.push_back(place);
    change(&mut |_| {});
    // The sender is dropped when the request has a slot.
    _ = turn.await;
    let service_time = backend.lock().unwrap().service_time();
    sleep(service_time).await;
    change(&mut |backend| {
        backend.serving -= 1;
        backend.latencies.push(arrival.elapsed());
    });
    Ok(())
}

pub type Bare = BoxCloneService<usize, (), Infallible>;
pub type Limited = BoxCloneService<usize, (), BoxError>;

/// Puts a limiter in front of the backend.
pub type Limiter = fn(Bare) -> Limited;

pub fn latency_controller(backend: Bare) -> Limited {
    let partition = PartitionPolicy::new(CLIENTS).queue_timeout(Duration::MAX);
    let policy = Policy::builder().partition("api", partition).build().unwrap();

    let (ceilings, feed) = watch::channel(CapacityRevision::new());
    let admission = Admission::with_feed(policy, feed).unwrap();
    tokio::spawn(admission.control("api", LatencyController::new(), ceilings).unwrap());

    let tenant = |client: &usize| Ticket::new((client % 20).to_string());
    FairAdmissionLayer::new(admission, tenant).layer(backend).boxed_clone()
}

pub fn auto(backend: Bare) -> Limited {
    let admission = Admission::new(Policy::auto().queue_timeout(Duration::MAX).build().unwrap());
    let tenant = |client: &usize| Ticket::new((client % 20).to_string());
    FairAdmissionLayer::new(admission, tenant).layer(backend).boxed_clone()
}

/// What the backend saw during ten service times.
#[derive(Clone, Copy, Debug)]
pub struct Sample {
    pub seconds: f64,
    /// Under constant overload, this is the limiter's ceiling.
    pub in_backend: usize,
    pub served: usize,
    pub total_latency: Duration,
}

#[derive(Debug)]
pub struct Record {
    pub phase: Phase,
    pub samples: Vec<Sample>,
}

impl Record {
    /// The part of the ideal throughput that `samples` had.
    pub fn goodput(&self, samples: &[Sample]) -> f64 {
        let served: usize = samples.iter().map(|sample| sample.served).sum();
        served as f64 / (10 * self.phase.slots * samples.len()) as f64
    }

    /// Their mean latency in the backend, as a multiple of the service time.
    pub fn latency(&self, samples: &[Sample]) -> f64 {
        let served: usize = samples.iter().map(|sample| sample.served).sum();
        let total: Duration = samples.iter().map(|sample| sample.total_latency).sum();
        total.div_duration_f64(self.phase.service) / served.max(1) as f64
    }

    pub fn settled(&self) -> &[Sample] {
        &self.samples[SETTLING as usize / 10..]
    }
}

pub async fn run(limiter: Limiter, phases: &[Phase], seed: u64) -> Vec<Record> {
    let random = fastrand::Rng::with_seed(seed);
    let backend = Backend {
        phase: phases[0],
        serving: 0,
        queue: VecDeque::new(),
        random,
        latencies: Vec::new(),
    };
    let backend = Arc::new(Mutex::new(backend));
    let shared = backend.clone();
    let service = limiter(service_fn(move |_| serve(shared.clone())).boxed_clone());
    let mut clients = JoinSet::new();
    for client in 0..CLIENTS {
        let service = service.clone();
        clients.spawn(async move {
            loop {
                service
                    .clone()
                    .oneshot(client)
                    .await
                    .expect("every client has a place in the queue");
            }
        });
    }

    let (start, mut records) = (Instant::now(), Vec::new());
    let mut next = start;
    for &phase in phases {
        backend.lock().unwrap().phase = phase;
        let mut samples = Vec::new();
        for _ in 0..phase.length / 10 {
            next += 10 * phase.service;
            sleep_until(next).await;
            let mut backend = backend.lock().unwrap();
            samples.push(Sample {
                seconds: (next - start).as_secs_f64(),
                in_backend: backend.serving + backend.queue.len(),
                served: backend.latencies.len(),
                total_latency: backend.latencies.drain(..).sum(),
            });
        }
        records.push(Record { phase, samples });
    }
    assert!(clients.try_join_next().is_none(), "a client failed");
    records
}

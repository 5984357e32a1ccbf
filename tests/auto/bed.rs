//! The test bed: some backends, traffic and faults as data, run on the paused clock through the HTTP
//! layer. A run depends only on its seed. Times are in seconds.

use std::cell::{Cell, RefCell};
use std::convert::Infallible;
use std::ops::Range;
use std::rc::Rc;

use fastrand::Rng;
use http::{Request, Response, StatusCode};
use tokio::task::{LocalSet, spawn_local};
use tokio::time::{Instant, sleep, sleep_until, timeout};
use tower::{Layer, ServiceExt, service_fn};
use tower_fair_admission::{
    Admission, Class, Episode, ExtensionExtractor, FairAdmissionLayer, Policy, PolicyBuilder,
    Ticket,
};

use crate::backend::{Backend, Discipline};
use crate::support::{admission, paused_runtime, secs};

#[derive(Clone, Copy, Debug)]
pub enum Arrivals {
    /// Poisson, so many a second.
    Open(f64),
    /// So many clients, each of which sends again at once.
    Closed(usize),
}

/// The work of one request.
#[derive(Clone, Copy, Debug)]
pub enum Work {
    /// Lognormal, with this mean and sigma.
    Lognormal(f64, f64),
    /// The first mean, but this part of the requests has the second. Both vary by half either way.
    Mixed(f64, f64, f64),
    /// It waits this long for a dead dependency, outside the backend, and answers 504.
    Dead(f64),
}

impl Work {
    pub fn usual(mean: f64) -> Self {
        Self::Lognormal(mean, 0.3)
    }

    pub fn mean(self) -> f64 {
        match self {
            Self::Lognormal(mean, _) | Self::Dead(mean) => mean,
            Self::Mixed(quick, slow, part) => quick + (slow - quick) * part,
        }
    }

    fn draw(self, rng: &mut Rng) -> f64 {
        match self {
            Self::Lognormal(mean, sigma) => {
                let radius = (-2.0 * (1.0 - rng.f64()).ln()).sqrt();
                let normal = radius * (std::f64::consts::TAU * rng.f64()).cos();
                mean * (sigma * normal - sigma * sigma / 2.0).exp()
            }
            Self::Mixed(quick, slow, part) => {
                (0.5 + rng.f64()) * if rng.f64() < part { slow } else { quick }
            }
            Self::Dead(seconds) => seconds,
        }
    }
}

#[derive(Clone, Debug)]
pub struct Traffic {
    pub arrivals: Arrivals,
    pub work: Work,
    /// `{}` stands for an id.
    pub path: &'static str,
    /// Zero is the scenario's main backend, and its `others` follow.
    pub backend: usize,
    pub tenants: usize,
    /// Traffic of the same population has the same tenants, of which the first sends most, by Zipf's law.
    /// Without one, it has tenants of its own, which send alike.
    pub population: Option<&'static str>,
    pub class: Class,
    /// When clients hang up, and whether their tickets say so.
    pub patience: Option<f64>,
    pub states_deadline: bool,
    pub active: Range<f64>,
}

impl Traffic {
    pub fn new(arrivals: Arrivals, work: Work) -> Self {
        let (class, active) = (Class::Default, 0.0..1e8);
        Self {
            arrivals,
            work,
            path: "/",
            backend: 0,
            tenants: 20,
            population: None,
            class,
            patience: None,
            states_deadline: false,
            active,
        }
    }

    pub fn tenants(self, tenants: usize) -> Self {
        Self { tenants, ..self }
    }

    pub fn to(self, path: &'static str, backend: usize) -> Self {
        Self { path, backend, ..self }
    }

    pub fn patience(self, seconds: f64) -> Self {
        Self { patience: Some(seconds), ..self }
    }

    pub fn active(self, active: Range<f64>) -> Self {
        Self { active, ..self }
    }
}

#[derive(Clone, Copy, Debug)]
pub enum Fault {
    Slots(usize),
    /// A multiple of the backend's speed. Zero is a pause.
    Speed(f64),
    /// The same for one of the other backends.
    SpeedOf(usize, f64),
    /// All replicas but one stop, and their traffic goes to that one.
    OneReplica,
    /// Observe mode ends.
    Enforce,
}

#[derive(Clone, Debug)]
pub struct Scenario {
    pub discipline: Discipline,
    pub slots: usize,
    pub others: Vec<(Discipline, usize)>,
    /// Whether work goes on after its client has hung up.
    pub runs_on: bool,
    pub replicas: usize,
    pub traffic: Vec<Traffic>,
    pub faults: Vec<(f64, Fault)>,
    /// The time that is measured. The run ends with it.
    pub window: Range<f64>,
}

/// What one kind of traffic got within the window.
#[derive(Clone, Debug, Default)]
pub struct Outcome {
    /// Of the answers, as their clients saw them.
    pub latencies: Vec<f64>,
    pub works: Vec<f64>,
    pub in_backend: f64,
    pub rejected: usize,
    pub hung_up: usize,
    /// Of the requests that were sent within the window and whose outcome is known: all, and those that
    /// were answered within twice their own time and 50 ms.
    pub judged: usize,
    pub on_time: usize,
    /// The longest wait in the queue of an answered request.
    pub longest_wait: f64,
    /// The first replica's, at the end.
    pub episodes: Vec<Episode>,
}

impl Outcome {
    pub fn served(&self) -> f64 {
        let answered = self.latencies.len();
        answered as f64 / (answered + self.rejected + self.hung_up) as f64
    }

    pub fn on_time(&self) -> f64 {
        self.on_time as f64 / self.judged as f64
    }

    pub fn latency(&self, quantile: f64) -> f64 {
        let mut sorted = self.latencies.clone();
        sorted.sort_by(f64::total_cmp);
        sorted.get((sorted.len() as f64 * quantile) as usize).copied().unwrap_or(f64::INFINITY)
    }

    /// The answers' time in the backend, as a multiple of their work.
    pub fn slowdown(&self) -> f64 {
        self.in_backend / self.works.iter().sum::<f64>()
    }

    pub fn total(all: &[Self]) -> Self {
        let mut total = Self::default();
        for one in all {
            total.latencies.extend(&one.latencies);
            total.works.extend(&one.works);
            total.in_backend += one.in_backend;
            (total.rejected, total.hung_up) =
                (total.rejected + one.rejected, total.hung_up + one.hung_up);
        }
        total
    }
}

impl Scenario {
    pub fn pool(
        slots: usize,
        traffic: impl IntoIterator<Item = Traffic>,
        window: Range<f64>,
    ) -> Self {
        let (discipline, traffic) = (Discipline::Pool, traffic.into_iter().collect());
        Self {
            discipline,
            slots,
            others: vec![],
            runs_on: false,
            replicas: 1,
            traffic,
            faults: vec![],
            window,
        }
    }

    pub fn fault(mut self, at: f64, fault: Fault) -> Self {
        self.faults.push((at, fault));
        self
    }

    /// The part of the main backend's time that went into answers which their clients got.
    pub fn goodput(&self, outcomes: &[Outcome]) -> f64 {
        let main = outcomes.iter().zip(&self.traffic).filter(|(_, traffic)| traffic.backend == 0);
        let work: f64 = main.flat_map(|(outcome, _)| &outcome.works).sum();
        work / self.slots as f64 / (self.window.end - self.window.start)
    }

    pub fn run_auto(&self, seed: u64) -> Vec<Outcome> {
        self.run(Policy::auto(), seed)
    }

    pub fn run_unlimited(&self, seed: u64) -> Vec<Outcome> {
        self.run(Policy::builder().capacity(usize::MAX), seed)
    }

    pub fn run(&self, policy: PolicyBuilder, seed: u64) -> Vec<Outcome> {
        LocalSet::new().block_on(&paused_runtime(), async {
            let backends = [(self.discipline, self.slots)].into_iter().chain(self.others.clone());
            let world = Rc::new(World {
                scenario: self.clone(),
                start: Instant::now(),
                backends: backends
                    .map(|(discipline, slots)| Backend::start(discipline, slots))
                    .collect(),
                replicas: RefCell::new(
                    (0..self.replicas).map(|_| admission(policy.clone())).collect(),
                ),
                outcomes: RefCell::new(vec![Outcome::default(); self.traffic.len()]),
            });
            for source in 0..self.traffic.len() {
                spawn_local(world.clone().drive(source, Rng::with_seed(seed << 8 | source as u64)));
            }
            for &(at, fault) in &self.faults {
                sleep_until(world.start + secs(at)).await;
                match fault {
                    Fault::Slots(slots) => world.backends[0].set_slots(slots),
                    Fault::Speed(speed) => world.backends[0].set_speed(speed),
                    Fault::SpeedOf(backend, speed) => world.backends[backend].set_speed(speed),
                    Fault::OneReplica => {
                        world.replicas.borrow_mut().drain(1..).for_each(|replica| replica.close())
                    }
                    Fault::Enforce => world.replicas.borrow().iter().for_each(|replica| {
                        replica.reconfigure(policy.clone().observe(false).build().unwrap()).unwrap()
                    }),
                }
            }
            sleep_until(world.start + secs(self.window.end)).await;
            let mut outcomes = world.outcomes.borrow().clone();
            outcomes[0].episodes =
                world.replicas.borrow()[0].snapshot().partitions()[0].episodes().to_vec();
            outcomes
        })
    }
}

struct World {
    scenario: Scenario,
    start: Instant,
    backends: Vec<Rc<Backend>>,
    replicas: RefCell<Vec<Admission>>,
    outcomes: RefCell<Vec<Outcome>>,
}

impl World {
    fn now(&self) -> f64 {
        self.start.elapsed().as_secs_f64()
    }

    async fn drive(self: Rc<Self>, source: usize, mut rng: Rng) {
        let Traffic { arrivals, active: Range { start, end }, work, .. } =
            self.scenario.traffic[source];
        sleep(secs(start)).await;
        match arrivals {
            Arrivals::Open(rate) => {
                let mut next = start;
                while next < end {
                    sleep_until(self.start + secs(next)).await;
                    spawn_local(self.clone().request(source, rng.usize(..), rng.fork()));
                    next -= (1.0 - rng.f64()).ln() / rate;
                }
            }
            Arrivals::Closed(clients) => (0..clients).for_each(|client| {
                let (world, mut rng) = (self.clone(), rng.fork());
                spawn_local(async move {
                    while world.now() < end {
                        if !world.clone().request(source, client, rng.fork()).await {
                            sleep(secs(work.mean())).await;
                        }
                    }
                });
            }),
        }
    }

    /// Returns whether it was let in.
    async fn request(self: Rc<Self>, source: usize, client: usize, mut rng: Rng) -> bool {
        let traffic = &self.scenario.traffic[source];
        let (work, patience) = (traffic.work.draw(&mut rng), secs(traffic.patience.unwrap_or(1e8)));
        let zipf = (traffic.tenants as f64 + 1.0).powf(rng.f64()) as usize;
        let tenant = match traffic.population {
            Some(population) => format!("{population}-{zipf}"),
            None => format!("{source}-{}", client % traffic.tenants),
        };
        let ticket = Ticket::new(tenant).class(traffic.class);
        let ticket = if traffic.states_deadline { ticket.timeout(patience) } else { ticket };
        let path = traffic.path.replace("{}", &rng.u32(..).to_string());
        let (backend, in_backend) = (&self.backends[traffic.backend], Cell::new(0.0));
        let replica = rng.choice(self.replicas.borrow().iter()).unwrap().clone();
        let layer = FairAdmissionLayer::new(replica, ExtensionExtractor::new()).http();
        let service = layer.layer(service_fn(async |_| {
            let (began, mut response) = (self.now(), Response::new(String::new()));
            if let Work::Dead(_) = traffic.work {
                sleep(secs(work)).await;
                *response.status_mut() = StatusCode::GATEWAY_TIMEOUT;
            } else {
                backend.serve(work, self.scenario.runs_on).await;
            }
            in_backend.set(self.now() - began);
            Ok::<_, Infallible>(response)
        }));
        let (sent, alone) = (self.now(), work / backend.speed());
        let request = Request::get(path).extension(ticket).body(()).unwrap();
        // A request that is still running when the run ends is late if it has run for too long.
        let (window, due) = (&self.scenario.window, sent + 2.0 * alone + 0.05);
        let is_judged = window.contains(&sent) && due < window.end;
        self.outcomes.borrow_mut()[source].judged += usize::from(is_judged);
        let response = timeout(patience, service.oneshot(request)).await.map(Result::unwrap);

        let (now, status) = (self.now(), response.as_ref().map(Response::status));
        let outcome = &mut self.outcomes.borrow_mut()[source];
        outcome.on_time += usize::from(is_judged && status == Ok(StatusCode::OK) && now <= due);
        match status {
            _ if !window.contains(&now) => {}
            Ok(StatusCode::OK) => {
                outcome.latencies.push(now - sent);
                outcome.works.push(alone);
                outcome.in_backend += in_backend.get();
                outcome.longest_wait = outcome.longest_wait.max(now - sent - in_backend.get());
            }
            Ok(_) => outcome.rejected += 1,
            Err(_) => outcome.hung_up += 1,
        }
        response.is_err() || status == Ok(StatusCode::OK)
    }
}

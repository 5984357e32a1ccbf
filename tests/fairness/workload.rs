//! Describes traffic as data, runs it, and reports what each source got.

use std::cell::RefCell;
use std::ops::Range;
use std::rc::Rc;
use std::time::Duration;

use tokio::task::{LocalSet, spawn_local};
use tokio::time::{Instant, sleep, sleep_until, timeout};
use tower_fair_admission::{Admission, PolicyBuilder, Ticket};

use crate::support::{admission, paused_runtime, secs};

/// One stream of requests. Times are in seconds.
#[derive(Clone)]
pub struct Source {
    /// Makes the ticket of the source's nth request.
    ticket: Rc<dyn Fn(u64) -> Ticket>,
    pattern: Pattern,
    /// The mean; each hold is uniform within ±50% of it.
    hold: f64,
    pause: f64,
    /// How long a client waits after a rejection. By default it is a tenth of the hold.
    retry: Option<f64>,
    active: Range<f64>,
    /// The final cost, given the hold.
    settles: Option<fn(Duration) -> u64>,
}

#[derive(Clone, Copy)]
enum Pattern {
    /// Each sends again as soon as it has an answer.
    Clients(usize),
    PoissonPerSecond(f64),
}

impl Source {
    /// Forty clients.
    pub fn busy(ticket: Ticket) -> Self {
        Self::minting(move |_| ticket.clone())
    }

    pub fn minting(ticket: impl Fn(u64) -> Ticket + 'static) -> Self {
        Self {
            ticket: Rc::new(ticket),
            pattern: Pattern::Clients(40),
            hold: 1.0,
            pause: 0.0,
            retry: None,
            active: 0.0..f64::MAX,
            settles: None,
        }
    }

    pub fn clients(self, clients: usize) -> Self {
        Self { pattern: Pattern::Clients(clients), ..self }
    }

    pub fn per_second(self, rate: f64) -> Self {
        Self { pattern: Pattern::PoissonPerSecond(rate), ..self }
    }

    pub fn hold(self, hold: f64) -> Self {
        Self { hold, ..self }
    }

    pub fn pause(self, pause: f64) -> Self {
        Self { pause, ..self }
    }

    pub fn retry(self, after: f64) -> Self {
        Self { retry: Some(after), ..self }
    }

    pub fn from(self, start: f64) -> Self {
        Self { active: start..self.active.end, ..self }
    }

    pub fn until(self, end: f64) -> Self {
        Self { active: self.active.start..end, ..self }
    }

    pub fn settles(self, cost: fn(Duration) -> u64) -> Self {
        Self { settles: Some(cost), ..self }
    }
}

/// What one source got within the measured window.
#[derive(Clone, Debug, Default)]
pub struct Served {
    /// The mean number held.
    pub slots: f64,
    /// The mean number that its requests would have held, had all been admitted.
    pub demand: f64,
    pub rejected: usize,
    pub preempted: usize,
    /// Of the requests admitted, sorted.
    pub waits: Vec<f64>,
}

impl Served {
    pub fn p99_wait(&self) -> f64 {
        self.waits[self.waits.len() * 99 / 100]
    }
}

/// The mean number of slots that these sources held together.
pub fn slots(served: &[Served]) -> f64 {
    served.iter().map(|served| served.slots).sum()
}

/// The part of these sources' requests that was admitted.
pub fn admitted(served: &[Served]) -> f64 {
    let admitted: usize = served.iter().map(|served| served.waits.len()).sum();
    let rejected: usize = served.iter().map(|served| served.rejected).sum();
    admitted as f64 / (admitted + rejected) as f64
}

struct Stream {
    source: Source,
    admission: Admission,
    start: Instant,
    window: Range<f64>,
    state: RefCell<(fastrand::Rng, u64, Served)>,
}

impl Stream {
    fn now(&self) -> f64 {
        self.start.elapsed().as_secs_f64()
    }

    fn random(&self) -> f64 {
        self.state.borrow_mut().0.f64()
    }

    fn is_active(&self) -> bool {
        self.now() < self.source.active.end
    }

    async fn request(self: Rc<Self>) {
        let (sent, number) = (self.now(), self.state.borrow().1);
        self.state.borrow_mut().1 += 1;
        let measured = self.window.contains(&sent);
        // In whole milliseconds, which is what the timer would make of it.
        let hold = Duration::from_millis(
            (self.source.hold * (0.5 + self.random()) * 1000.0).ceil() as u64,
        );
        let ticket = (self.source.ticket)(number);
        let width = ticket.get_slots() as f64;
        if measured {
            self.state.borrow_mut().2.demand +=
                width * hold.as_secs_f64() / (self.window.end - self.window.start);
        }
        let Ok(mut permit) = self.admission.acquire(ticket).await else {
            self.state.borrow_mut().2.rejected += usize::from(measured);
            return sleep(secs(self.source.retry.unwrap_or(self.source.hold / 10.0))).await;
        };
        let (began, Range { start, end }) = (self.now(), self.window.clone());
        let slots_until =
            |ended: f64| width * (ended.min(end) - began.max(start)).max(0.0) / (end - start);
        let planned = slots_until(began + hold.as_secs_f64());
        {
            let served = &mut self.state.borrow_mut().2;
            served.slots += planned;
            served.waits.extend(measured.then_some(began - sent));
        }
        if timeout(hold, permit.revoked()).await.is_ok() {
            let served = &mut self.state.borrow_mut().2;
            served.slots += slots_until(self.now()) - planned;
            served.preempted += usize::from(measured);
        } else if let Some(cost) = self.source.settles {
            permit.settle(cost(hold));
        }
    }

    async fn drive(self: Rc<Self>) {
        sleep(secs(self.source.active.start)).await;
        match self.source.pattern {
            Pattern::Clients(clients) => {
                (0..clients).for_each(|_| drop(spawn_local(self.clone().client())))
            }
            Pattern::PoissonPerSecond(rate) => {
                let mut next = self.now();
                while self.is_active() {
                    spawn_local(self.clone().request());
                    next -= (1.0 - self.random()).ln() / rate;
                    sleep_until(self.start + secs(next)).await;
                }
            }
        }
    }

    async fn client(self: Rc<Self>) {
        while self.is_active() {
            self.clone().request().await;
            if self.source.pause > 0.0 {
                sleep(secs(self.source.pause)).await;
            }
        }
    }
}

/// Runs until the end of `window`, and reports on each source in order.
pub fn run(
    policy: PolicyBuilder,
    window: Range<f64>,
    sources: impl IntoIterator<Item = Source>,
) -> Vec<Served> {
    run_seeded(0, policy, window, sources)
}

/// As `run`, with other random numbers for each seed.
pub fn run_seeded(
    seed: u64,
    policy: PolicyBuilder,
    window: Range<f64>,
    sources: impl IntoIterator<Item = Source>,
) -> Vec<Served> {
    LocalSet::new().block_on(&paused_runtime(), async {
        let (admission, start) = (admission(policy), Instant::now());
        let stream = |(source, seed)| {
            let state = RefCell::new((fastrand::Rng::with_seed(seed), 0, Served::default()));
            let stream = Rc::new(Stream {
                source,
                admission: admission.clone(),
                start,
                window: window.clone(),
                state,
            });
            spawn_local(stream.clone().drive());
            stream
        };
        let streams: Vec<_> = sources.into_iter().zip((seed << 32) + 1..).map(stream).collect();
        sleep(secs(window.end)).await;
        let served = streams.iter().map(|stream| {
            let mut served = stream.state.borrow().2.clone();
            served.waits.sort_by(f64::total_cmp);
            served
        });
        served.collect()
    })
}

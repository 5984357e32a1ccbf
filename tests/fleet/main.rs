//! Replicas that share a ceiling through a real server, which each test starts on loopback. They run
//! on the real clock, since the server does.

#![cfg(unix)]

mod connecting;
mod leases;
mod outages;
mod policy;
mod quotas;
#[path = "../../examples/fleet/server.rs"]
mod server;
mod shares;
mod stored;
#[path = "../support/mod.rs"]
mod support;
mod topologies;

use std::collections::HashMap;
use std::time::Duration;

use server::{Server, free_port};
use support::{policy, secs};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep};
use tower_fair_admission::fleet::{Fleet, FleetCeiling};
use tower_fair_admission::{
    Admission, CapacityRevision, Fallback, PartitionPolicy, PolicyBuilder, Ticket,
};

const CEILING: usize = 30;
const FALLBACK: usize = 10;
/// At the default tick.
const LEASE: Duration = Duration::from_secs(3);
const LEASES_KEY: &str = "fair-admission:v1:{test:api}:leases";

fn server() -> Server {
    Server::start(free_port(), "").unwrap()
}

fn command<T: redis::FromRedisValue>(server: &Server, words: &[&str]) -> T {
    let mut connection = redis::Client::open(server.url()).unwrap().get_connection().unwrap();
    redis::cmd(words[0]).arg(&words[1..]).query(&mut connection).unwrap()
}

/// Dropping it is as if its process were killed: it says nothing to the server.
struct Replica {
    admission: Admission,
    tasks: JoinSet<()>,
    ceilings: watch::Receiver<CapacityRevision>,
}

impl Replica {
    fn new(server: &Server) -> Self {
        Self::with(server, policy(CEILING))
    }

    fn with(server: &Server, policy: PolicyBuilder) -> Self {
        Self::of(
            &Fleet::new(server.url(), "test").unwrap(),
            policy,
            FleetCeiling::new("api", CEILING),
            CEILING,
        )
    }

    fn of(fleet: &Fleet, policy: PolicyBuilder, ceiling: FleetCeiling, capacity: usize) -> Self {
        let partition = PartitionPolicy::new(capacity).fallback(Fallback::Ceiling(FALLBACK));
        let (sender, ceilings) = watch::channel(CapacityRevision::new());
        let admission = Admission::with_feed(
            policy.partition("api", partition).build().unwrap(),
            ceilings.clone(),
        )
        .unwrap();
        let tasks = JoinSet::from_iter([fleet.join(&admission, ceiling, sender).unwrap()]);
        Self { admission, tasks, ceilings }
    }

    /// Adds clients that each send again at once. Only the tenant `shed` may be rejected.
    fn load(mut self, clients: u64, ticket: Ticket) -> Self {
        for client in 0..clients {
            let (admission, ticket, mut random) =
                (self.admission.clone(), ticket.clone(), fastrand::Rng::with_seed(client));
            self.tasks.spawn(async move {
                loop {
                    let outcome = admission.acquire(ticket.clone()).await;
                    assert!(outcome.is_ok() || ticket.tenant() == "shed");
                    sleep(Duration::from_millis(random.u64(10..30))).await;
                }
            });
        }
        self
    }

    fn busy(self, tenant: &str) -> Self {
        self.load(40, Ticket::new(tenant))
    }

    fn lease(&self) -> usize {
        self.ceilings.borrow().ceiling("api").unwrap()
    }

    fn in_flight(&self) -> usize {
        self.admission.snapshot().in_flight()
    }
}

/// The replicas are all on this thread, so each look sees them at one moment.
async fn watch_until(
    replicas: &[Replica],
    limit: Duration,
    mut is_done: impl FnMut() -> bool,
) -> bool {
    let start = Instant::now();
    while start.elapsed() < limit {
        let held: Vec<_> =
            replicas.iter().map(|replica| replica.lease().max(replica.in_flight())).collect();
        assert!(held.iter().sum::<usize>() <= CEILING, "{held:?} is above the ceiling");
        if is_done() {
            return true;
        }
        sleep(secs(0.005)).await;
    }
    false
}

#[track_caller]
fn leases_become<'a>(
    replicas: &'a [Replica],
    limit: Duration,
    expected: &'a [usize],
) -> impl Future<Output = ()> {
    let (leases, caller) = (
        || replicas.iter().map(Replica::lease).collect::<Vec<_>>(),
        std::panic::Location::caller(),
    );
    async move {
        assert!(
            watch_until(replicas, limit, || leases() == expected).await,
            "{caller}: {:?}, not {expected:?}",
            leases()
        );
    }
}

/// The mean slots that each tenant holds over the whole fleet, once it has settled.
async fn shares(replicas: &[Replica]) -> HashMap<String, f64> {
    watch_until(replicas, LEASE, || false).await;
    let (mut held, mut samples) = (HashMap::<_, f64>::new(), 0.0);
    watch_until(replicas, 2 * LEASE, || {
        for snapshot in replicas.iter().map(|replica| replica.admission.snapshot()) {
            for tenant in snapshot.partitions()[0].top_tenants() {
                *held.entry(tenant.name().to_owned()).or_default() += tenant.in_flight() as f64;
            }
        }
        samples += 1.0;
        false
    })
    .await;
    held.values_mut().for_each(|held| *held /= samples);
    println!("{held:.2?}");
    held
}

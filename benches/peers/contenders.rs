//! The layers under test, each around the same inner service.

use std::convert::Infallible;
use std::hint::black_box;
use std::pin::Pin;
use std::task::{Context, Poll};

use metrics_exporter_prometheus::PrometheusBuilder;
use tower::{Layer, Service, ServiceBuilder};
use tower_fair_admission::{
    Admission, FairAdmissionLayer, Policy, PolicyBuilder, TenantPolicy, Ticket,
};

/// A request is its tenant's id, 16 bytes long.
#[derive(Clone, Copy)]
pub struct Request(&'static str);

impl AsRef<str> for Request {
    fn as_ref(&self) -> &str {
        self.0
    }
}

pub fn tenants(count: usize) -> Vec<Request> {
    (0..count).map(|n| Request(format!("tenant-{n:09}").leak())).collect()
}

pub trait Contender: Service<Request, Future: Send, Error: Send> + Clone + Send + 'static {}
impl<S: Service<Request, Future: Send, Error: Send> + Clone + Send + 'static> Contender for S {}

/// A service, and its future, that does nothing but perhaps yield once.
#[derive(Clone, Copy)]
pub struct Inner {
    pub yields: bool,
}

impl Service<Request> for Inner {
    type Response = ();
    type Error = Infallible;
    type Future = Self;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, _: Request) -> Self {
        *self
    }
}

impl Future for Inner {
    type Output = Result<(), Infallible>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        if !std::mem::take(&mut self.yields) {
            return Poll::Ready(Ok(()));
        }
        cx.waker().wake_by_ref();
        Poll::Pending
    }
}

/// How many may run, and how many must be able to wait.
#[derive(Clone, Copy)]
pub struct Room {
    pub limit: usize,
    pub waiters: usize,
}

pub fn concurrency_limit(room: Room, inner: Inner) -> impl Contender {
    ServiceBuilder::new().concurrency_limit(room.limit).service(inner)
}

/// What slot time and deadlines cost before any fairness: one reading as a request arrives, and one
/// as it ends.
pub fn clocked(room: Room, inner: Inner) -> impl Contender {
    fn read_clock<T>(value: T) -> T {
        black_box(tokio::time::Instant::now());
        value
    }
    ServiceBuilder::new()
        .map_request(read_clock)
        .map_response(read_clock)
        .service(concurrency_limit(room, inner))
}

pub fn buffered(room: Room, inner: Inner) -> impl Contender {
    ServiceBuilder::new().buffer(room.waiters).concurrency_limit(room.limit).service(inner)
}

pub fn tower_acc(Room { limit, .. }: Room, inner: Inner) -> impl Contender {
    let fixed = tower_acc::Aimd::builder().initial_limit(limit).min_limit(limit).max_limit(limit);
    tower_acc::ConcurrencyLimitLayer::new(fixed.build()).layer(inner)
}

pub fn firq(room: Room, inner: Inner) -> impl Contender {
    let key = |tenant: &Request| {
        firq_tower::TenantKey::from(tenant.0["tenant-".len()..].parse::<u64>().unwrap())
    };
    let firq = firq_tower::Firq::new()
        .with_in_flight_limit(room.limit)
        .with_max_global(room.waiters)
        .with_max_per_tenant(room.waiters);
    firq.build(key).layer(inner)
}

/// The default policy, with its queue limits raised only where the waiters would not fit.
fn policy(room: Room) -> PolicyBuilder {
    let policy = Policy::builder().capacity(room.limit);
    if room.waiters > 1024 {
        policy.queue_budget(room.waiters).max_queued_requests_per_tenant(room.waiters)
    } else {
        policy
    }
}

pub fn admission(room: Room) -> Admission {
    Admission::new(policy(room).build().unwrap())
}

pub fn layered(admission: Admission, inner: Inner) -> impl Contender {
    FairAdmissionLayer::new(admission, |tenant: &Request| Ticket::new(tenant)).layer(inner)
}

pub fn fair(room: Room, inner: Inner) -> impl Contender {
    layered(admission(room), inner)
}

pub fn auto(room: Room, inner: Inner) -> impl Contender {
    // The upper bound makes it wait where the others do.
    let policy = Policy::auto().capacity(room.limit).queue_budget(room.waiters);
    layered(Admission::new(policy.build().unwrap()), inner)
}

/// What policies have in production: tiers, a named tenant, a cap and headroom.
pub fn production_admission(room: Room) -> Admission {
    let policy = policy(room)
        .tier("free", TenantPolicy::new().max_in_flight(4))
        .tier("pro", TenantPolicy::new().weight(10.0).max_in_flight(48))
        .tenant("tenant-000000000", TenantPolicy::new().weight(2.0))
        .default_tenant(TenantPolicy::new().max_in_flight(48))
        .headroom(room.limit / 8);
    Admission::new(policy.build().unwrap())
}

pub fn fair_in_production(room: Room, inner: Inner) -> impl Contender {
    let ticket = |tenant: &Request| Ticket::new(tenant).tier("pro");
    FairAdmissionLayer::new(production_admission(room), ticket).layer(inner)
}

pub fn with_prometheus<T>(make: impl FnOnce() -> T) -> T {
    let recorder = PrometheusBuilder::new().set_buckets(&[0.01, 1.0]).unwrap().build_recorder();
    metrics::with_local_recorder(&recorder, make)
}

//! The cost of single operations, with their allocations: `cargo bench --bench operations`.

use std::time::Duration;

use divan::{AllocProfiler, Bencher, black_box};
use futures::FutureExt;
use tower_fair_admission::{
    Admission, Charge, Override, PartitionPolicy, Policy, PolicyBuilder, TenantPolicy, Ticket,
};

#[global_allocator]
static ALLOCATOR: AllocProfiler = AllocProfiler::system();

const TENANT: &str = "tenant-000000001";

fn main() {
    divan::main();
}

fn admission(policy: PolicyBuilder) -> Admission {
    Admission::new(policy.capacity(64).build().unwrap())
}

#[divan::bench(args = [16, 36, 200, 4000])]
fn ticket_by_id_length(bencher: Bencher, length: usize) {
    let id = "x".repeat(length);
    bencher.bench_local(|| drop(black_box(Ticket::new(black_box(&id)))));
}

#[divan::bench(args = ["default", "cost", "named tenant", "group", "partition"])]
fn acquire_and_release(bencher: Bencher, case: &str) {
    let (policy, ticket) = (Policy::builder(), Ticket::new(TENANT));
    let (policy, ticket) = match case {
        "cost" => (policy.charge(Charge::Cost), ticket.cost(100)),
        "named tenant" => (policy.tenant(TENANT, TenantPolicy::new()), ticket),
        "group" => (policy, ticket.group("group")),
        "partition" => {
            (policy.partition("pool", PartitionPolicy::new(64)), ticket.partition("pool"))
        }
        _ => (policy, ticket),
    };
    let admission = admission(policy);
    bencher
        .bench_local(|| drop(admission.acquire(ticket.clone()).now_or_never().unwrap().unwrap()));
}

#[divan::bench]
fn try_acquire_and_release(bencher: Bencher) {
    let admission = admission(Policy::builder());
    bencher.bench_local(|| drop(admission.try_acquire(Ticket::new(black_box(TENANT))).unwrap()));
}

#[divan::bench]
fn meter(bencher: Bencher) {
    let permit =
        admission(Policy::builder().charge(Charge::Cost)).try_acquire(Ticket::new(TENANT)).unwrap();
    let meter = permit.meter();
    bencher.bench_local(|| meter.add(1));
}

/// The request that finds one override expired, among so many that stay.
#[divan::bench(args = [30, 30_000], sample_size = 1)]
fn request_at_an_overrides_expiry(bencher: Bencher, overrides: usize) {
    let admission = admission(Policy::builder());
    let throttle = |lifetime| Override::throttle(1).expires_in(lifetime);
    (0..overrides)
        .for_each(|n| admission.set_override(n.to_string(), throttle(Duration::from_secs(3600))));
    let expire_one = || {
        admission.set_override("brief", throttle(Duration::from_micros(500)));
        std::thread::sleep(Duration::from_millis(1));
    };
    bencher.with_inputs(expire_one).bench_local_values(|()| {
        drop(admission.try_acquire(Ticket::new(TENANT)).unwrap());
    });
}

/// A request over its tenant's rate joins the queue and leaves it, among so many tenants that each have
/// one waiting. Or with `IS_OVER_RATE` false, a request within its tenant's rate runs.
#[divan::bench(args = [100, 100_000], consts = [false, true])]
fn rate_limited_tenants<const IS_OVER_RATE: bool>(bencher: Bencher, tenants: usize) {
    let rate = if IS_OVER_RATE { "1/day" } else { "1000000000/day" };
    let policy =
        Policy::builder().default_tenant(TenantPolicy::new().request_rate(rate.parse().unwrap()));
    let admission = admission(
        policy
            .queue_budget(usize::MAX)
            .queue_timeout(Duration::MAX)
            .max_tracked_tenants(usize::MAX),
    );
    let tickets: Vec<_> = (0..tenants).map(|n| Ticket::new(format!("tenant-{n:09}"))).collect();
    tickets.iter().for_each(|ticket| drop(admission.try_acquire(ticket.clone()).unwrap()));
    let _waiting: Vec<_> = tickets
        .iter()
        .filter(|_| IS_OVER_RATE)
        .map(|ticket| admission.acquire(ticket.clone()))
        .collect();
    let mut turns = tickets.iter().cycle();
    bencher.bench_local(|| {
        let outcome = admission.acquire(turns.next().unwrap().clone()).now_or_never();
        assert_eq!(outcome.is_none(), IS_OVER_RATE);
    });
}

#[divan::bench(args = [100, 1_000_000])]
fn turn_among_ready_tenants(bencher: Bencher, tenants: usize) {
    let dispatcher = admission(Policy::builder()).dispatcher();
    assert!((0..tenants).all(|n| dispatcher.mark_ready(Ticket::new(format!("tenant-{n:09}")))));
    bencher.bench_local(|| drop(dispatcher.next().now_or_never().unwrap().unwrap().into_permit()));
}

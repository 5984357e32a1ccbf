//! The cost of single operations, with their allocations: `cargo bench --bench operations`.

use divan::{AllocProfiler, Bencher, black_box};
use futures::FutureExt;
use tower_fair_admission::{
    Admission, Charge, PartitionPolicy, Policy, PolicyBuilder, TenantPolicy, Ticket,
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

//! The controllers, against simulated backends, and the scraper.

mod adapters;
#[path = "../../examples/adaptive/bench.rs"]
#[allow(dead_code, reason = "the tests leave out some limiters")]
mod bench;
#[path = "../support/client.rs"]
mod client;
mod control;
mod engines;
mod latency;
mod pages;
#[path = "../../examples/adaptive/plot.rs"]
mod plot;
mod scraper;
mod simulated_fleet;
#[path = "../support/mod.rs"]
mod support;

use tokio::sync::watch;
use tower_fair_admission::capacity::Controller;
use tower_fair_admission::{
    Admission, CapacityRevision, PartitionPolicy, PartitionSnapshot, PolicyBuilder,
};

const CAPACITY: usize = 1000;

/// An admission with one partition, `pool`, under `controller`.
fn controlled(controller: impl Controller + Send + 'static) -> Admission {
    controlled_under(support::roomy(CAPACITY), controller)
}

fn controlled_under(
    policy: PolicyBuilder,
    controller: impl Controller + Send + 'static,
) -> Admission {
    let policy = policy.partition("pool", PartitionPolicy::new(CAPACITY));
    let (ceilings, feed) = watch::channel(CapacityRevision::new());
    let admission = Admission::with_feed(policy.build().unwrap(), feed).unwrap();
    tokio::spawn(
        admission
            .control("pool", Box::new(controller) as Box<dyn Controller + Send>, ceilings)
            .unwrap(),
    );
    admission
}

fn pool(admission: &Admission) -> PartitionSnapshot {
    admission.snapshot().partitions()[0].clone()
}

/// The ceiling in force, and the controller's reason.
fn decided(admission: &Admission) -> (usize, &'static str) {
    let pool = pool(admission);
    (pool.ceiling(), pool.decision().unwrap().reason())
}

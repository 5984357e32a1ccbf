//! Requests that run at once are counted on their thread's shard. Nothing that a user sees may show that.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use tokio::time::sleep;
use tower_fair_admission::{Admission, Override, Permit, Reason, TenantPolicy, Ticket};

use crate::support::{Line, Metrics, admission, assert_near, count, counts, policy, secs};

fn hold(admission: &Admission, tenant: &str, count: usize) -> Vec<Permit> {
    (0..count).map_while(|_| admission.try_acquire(Ticket::new(tenant)).ok()).collect()
}

fn on_other_threads(admission: &Admission, tenant: &str, count: usize) -> Vec<Permit> {
    let one = |_| std::thread::scope(|s| s.spawn(|| hold(admission, tenant, count)).join());
    (0..4).flat_map(one).flatten().collect()
}

#[test]
fn credits_that_other_threads_have_left_idle_can_all_be_used() {
    for capacity in [3, 16, 1000] {
        let admission = admission(policy(capacity));
        drop(on_other_threads(&admission, "earlier", capacity / 4));
        assert_eq!(hold(&admission, "acme", capacity + 1).len(), capacity);
    }
}

#[test]
fn threads_together_exceed_neither_the_ceiling_nor_a_cap() {
    for (capacity, cap) in [(40, 1000), (1000, 40)] {
        let limits = TenantPolicy::new().max_in_flight(cap);
        let admission = admission(policy(capacity).default_tenant(limits));
        let (running, most) = (AtomicUsize::new(0), AtomicUsize::new(0));
        let work = |seed| {
            let mut rng = fastrand::Rng::with_seed(seed);
            for _ in 0..2000 {
                let permits = hold(&admission, "acme", if rng.u8(..50) == 0 { 45 } else { 3 });
                most.fetch_max(running.fetch_add(permits.len(), SeqCst) + permits.len(), SeqCst);
                running.fetch_sub(permits.len(), SeqCst);
            }
        };
        std::thread::scope(|scope| (0..4).for_each(|seed| _ = scope.spawn(move || work(seed))));
        assert_eq!((most.into_inner(), counts(&admission)), (40, (0, 0)));
    }
}

#[test]
fn a_block_and_a_lower_capacity_apply_to_the_next_request() {
    let admission = admission(policy(100));
    drop(hold(&admission, "acme", 10));
    admission.set_override("acme", Override::block());
    assert_eq!(admission.try_acquire(Ticket::new("acme")).unwrap_err().reason(), Reason::Blocked);

    let _running = on_other_threads(&admission, "globex", 5);
    drop(hold(&admission, "globex", 10));
    admission.reconfigure(policy(21).build().unwrap()).unwrap();
    assert_eq!(hold(&admission, "globex", 10).len(), 1);
}

#[tokio::test(start_paused = true)]
async fn the_snapshot_and_the_metrics_count_every_request() {
    let metrics = Metrics::install();
    let admission = admission(policy(100));
    for _ in 0..50 {
        let _permits = [hold(&admission, "large", 3), hold(&admission, "small", 1)];
        sleep(secs(0.02)).await;
    }
    let _running = hold(&admission, "large", 7);
    assert_eq!(["admitted_total", "in_flight"].map(|name| metrics.sum(name, &[])), [207.0, 7.0]);
    let snapshot = admission.snapshot();
    let top = &snapshot.partitions()[0].top_tenants()[0];
    assert_eq!((top.name(), top.in_flight()), ("large", 7));
    assert_near(top.recent_share(), 0.75, 0.02);
}

#[tokio::test(start_paused = true)]
async fn requests_that_were_running_when_contention_began_are_charged_from_then_on() {
    let mut line = Line::new(policy(40));
    let _long = hold(&line.admission, "early", 30);
    line.send(10, Ticket::new("blocker"));
    line.send(20, Ticket::new("early"));
    line.send(20, Ticket::new("late"));
    sleep(secs(1.0)).await;
    assert_eq!(count(&line.serve(10), "late"), 10);
}

//! A request that starts while nothing waits is deferred: it has no entry in the queue yet. The rules
//! hold for it too.

use std::pin::pin;

use futures::FutureExt;
use tokio::time::sleep;
use tower_fair_admission::{Admission, Charge, Permit, PolicyBuilder, Reason, Ticket};

use crate::support::{admission, counts, policy, poll_once, secs, settle};

fn run(admission: &Admission, ticket: Ticket) -> Permit {
    admission.acquire(ticket).now_or_never().unwrap().unwrap()
}

/// One that has just seen a request.
fn busy(policy: PolicyBuilder) -> Admission {
    let admission = admission(policy);
    drop(run(&admission, Ticket::new("first")));
    admission
}

#[tokio::test(start_paused = true)]
async fn a_guard_keeps_the_slot() {
    let admission = busy(policy(100));
    let permit = run(&admission, Ticket::new("acme"));
    let guard = permit.meter().guard().unwrap();
    drop(permit);
    assert_eq!(counts(&admission), (1, 0));
    drop(guard);
    assert_eq!(counts(&admission), (0, 0));
}

#[tokio::test(start_paused = true)]
async fn drained_sees_the_last_request_end() {
    let admission = busy(policy(100));
    let permit = run(&admission, Ticket::new("acme"));
    let watched = admission.clone();
    let drained = tokio::spawn(async move { watched.drained().await });
    settle().await;
    assert!(!drained.is_finished());
    drop(permit);
    settle().await;
    assert!(drained.is_finished());
}

#[tokio::test(start_paused = true)]
async fn an_uncollected_grant_is_reclaimed_at_its_tickets_timeout() {
    let admission = busy(policy(100));
    let forgotten = pin!(admission.acquire(Ticket::new("acme").timeout(secs(1.0))));
    assert_eq!(counts(&admission), (1, 0));
    sleep(secs(1.0)).await;
    assert_eq!(counts(&admission), (0, 0));
    let outcome = poll_once(forgotten).map(|outcome| outcome.unwrap_err().reason());
    assert_eq!(outcome, Reason::TimedOut.into());
}

#[tokio::test(start_paused = true)]
async fn every_tenant_is_counted() {
    for charge in [Charge::SlotTime, Charge::Cost] {
        let admission = busy(policy(100).charge(charge));
        (0..200).for_each(|n| drop(run(&admission, Ticket::new(n.to_string()))));
        assert_eq!(admission.snapshot().tracked_tenants(), 201);
    }
}

#[tokio::test(start_paused = true)]
async fn the_snapshot_names_a_hog_that_came_and_went() {
    let admission = busy(policy(1000));
    let held: Vec<_> = (0..30).map(|_| run(&admission, Ticket::new("hog"))).collect();
    sleep(secs(9.0)).await;
    drop(held);
    let _begun = run(&admission, Ticket::new("newcomer"));
    sleep(secs(0.5)).await;
    let snapshot = admission.snapshot();
    let tenants = snapshot.partitions()[0].top_tenants();
    let share = |name| tenants.iter().find(|t| t.name() == name).map(|t| t.recent_share());
    assert!(share("hog") > Some(0.99) && share("newcomer") < Some(0.01), "{tenants:?}");
}

//! Requests that follow one another closely while slots are spare take a shorter way through the
//! scheduler. The rules hold there too.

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
async fn cost_is_never_sampled() {
    let admission = busy(policy(100).charge(Charge::Cost));
    (0..200).for_each(|n| drop(run(&admission, Ticket::new(n.to_string()))));
    assert_eq!(admission.snapshot().tracked_tenants(), 201);
}

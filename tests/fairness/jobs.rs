//! Job queues, whose claims take time.

use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::Rc;

use fastrand::Rng;
use tokio::task::{LocalSet, spawn_local};
use tokio::time::sleep;
use tower_fair_admission::{Admission, Charge, Dispatcher, Policy, PolicyBuilder, Ticket};

use crate::support::{admission, assert_near, paused_runtime, policy, secs, seeds};

const JOB: f64 = 0.05;

/// The jobs that each tenant has begun.
type Begun = Rc<RefCell<HashMap<String, f64>>>;

/// In whole milliseconds, which is what the timer would make of it.
fn job_time(rng: &mut Rng) -> std::time::Duration {
    secs((JOB * 1000.0 * (0.5 + rng.f64())).round() / 1000.0)
}

/// Every tenant has endless jobs. One called `dear` finds after each claim that the job costs 3.
fn work(dispatcher: Dispatcher, claim: f64, seed: u64, begun: Begun) {
    let mut rng = Rng::with_seed(seed);
    spawn_local(async move {
        while let Ok(turn) = dispatcher.next().await {
            let (begun, job) = (begun.clone(), job_time(&mut rng));
            spawn_local(async move {
                sleep(secs(claim)).await;
                *begun.borrow_mut().entry(turn.tenant().to_owned()).or_default() += 1.0;
                let (cost, permit) =
                    (if turn.tenant() == "dear" { 3 } else { 1 }, turn.into_permit());
                permit.meter().settle(cost);
                sleep(job).await;
            });
        }
    });
}

fn run(
    policy: PolicyBuilder,
    claim: f64,
    seed: u64,
    script: impl AsyncFnOnce(&Admission, &Dispatcher, &Begun),
) -> HashMap<String, f64> {
    LocalSet::new().block_on(&paused_runtime(), async {
        let (admission, begun) = (admission(policy), Begun::default());
        let dispatcher = admission.dispatcher();
        work(dispatcher.clone(), claim, seed, begun.clone());
        script(&admission, &dispatcher, &begun).await;
        begun.take()
    })
}

fn for_ten_seconds(tickets: Vec<Ticket>) -> impl AsyncFnOnce(&Admission, &Dispatcher, &Begun) {
    async move |_, dispatcher, _| {
        assert!(tickets.into_iter().all(|ticket| dispatcher.mark_ready(ticket)));
        sleep(secs(10.0)).await;
    }
}

#[test]
fn one_tenant_keeps_every_worker_busy_and_weights_hold() {
    for (workers, claim) in [(64, 0.002), (64, 0.01), (6, 0.01), (320, 0.01)] {
        for seed in seeds(1) {
            let possible = workers as f64 * 10.0 / (JOB + claim);
            let alone =
                run(policy(workers), claim, seed, for_ten_seconds(vec![Ticket::new("heavy")]));
            assert!(alone["heavy"] >= 0.95 * possible, "{alone:?} of {possible}");

            let tickets = (0..10)
                .map(|n| Ticket::new(n.to_string()))
                .chain([Ticket::new("heavy").weight(10.0)]);
            let shared = run(policy(workers), claim, seed, for_ten_seconds(tickets.collect()));
            assert_near(shared["heavy"], shared.values().sum::<f64>() / 2.0, 0.05);
        }
    }
}

#[test]
fn a_cost_that_is_known_only_after_the_claim_counts() {
    let begun = run(
        policy(16).charge(Charge::Cost),
        0.002,
        0,
        for_ten_seconds(vec![Ticket::new("dear"), Ticket::new("cheap")]),
    );
    assert_near(begun["cheap"] / begun["dear"], 3.0, 0.05);
}

#[test]
fn a_new_tenants_job_runs_within_a_round_of_ten_thousand_others() {
    for policy in [policy(64), Policy::auto().capacity(64)] {
        run(policy, 0.002, 0, async |_, dispatcher, begun| {
            assert!((0..10_000).all(|n| dispatcher.mark_ready(Ticket::new(n.to_string()))));
            let total = || begun.borrow().values().sum::<f64>();
            sleep(secs(11.0)).await;
            let before = total();
            dispatcher.mark_ready(Ticket::new("new"));
            while !begun.borrow().contains_key("new") {
                sleep(secs(0.05)).await;
                assert!(total() - before <= 10_000.0);
            }
        });
    }
}

#[test]
fn turns_of_two_dispatchers_and_requests_share_one_order() {
    for seed in seeds(1) {
        let begun = run(policy(16), 0.0, seed, async |admission, dispatcher, begun| {
            dispatcher.mark_ready(Ticket::new("jobs").weight(2.0));
            let other = admission.dispatcher();
            other.mark_ready(Ticket::new("mail"));
            work(other, 0.0, seed + 1, begun.clone());
            for client in 0..30 {
                let (admission, begun, mut rng) =
                    (admission.clone(), begun.clone(), Rng::with_seed(client));
                spawn_local(async move {
                    while let Ok(_permit) = admission.acquire(Ticket::new("api")).await {
                        *begun.borrow_mut().entry("api".into()).or_default() += 1.0;
                        sleep(job_time(&mut rng)).await;
                    }
                });
            }
            sleep(secs(30.0)).await;
        });
        for (tenant, slots) in [("jobs", 8.0), ("mail", 4.0), ("api", 4.0)] {
            assert_near(begun[tenant] * JOB / 30.0, slots, 0.05);
        }
    }
}

//! Services that are healthy, or that one tenant only harms for itself. `auto` must leave them alone.

use std::cell::{Cell, RefCell};
use std::convert::Infallible;
use std::time::Duration;

use axum::body::Body;
use fastrand::Rng;
use http::{Request, Response};
use tokio::task::{LocalSet, spawn_local};
use tokio::time::{Instant, sleep, timeout};
use tower::{Layer, ServiceExt, service_fn};
use tower_fair_admission::{
    Admission, ExtensionExtractor, FairAdmissionLayer, Policy, PolicyBuilder, Rate, TenantPolicy,
    Ticket,
};

use crate::bed::Arrivals::{Closed, Open};
use crate::bed::{Scenario, Traffic, Work};
use crate::misses::Misses;
use crate::support::{admission, paused_runtime, secs, seeds};

/// What the handler does with a request.
#[derive(Clone, Copy)]
enum Reply {
    After(f64),
    Status(f64, u16),
    Grpc(f64, &'static str),
    IdleStream,
}

/// Returns the response, and how long the request waited for its slot.
async fn call(
    admission: &Admission,
    ticket: Ticket,
    path: &str,
    reply: Reply,
) -> (Response<Body>, Duration) {
    let (sent, waited) = (Instant::now(), Cell::new(Duration::MAX));
    let handler = service_fn(async |_| {
        waited.set(sent.elapsed());
        let (seconds, response, body) = match reply {
            Reply::After(seconds) => (seconds, Response::builder(), Body::empty()),
            Reply::Status(seconds, status) => {
                (seconds, Response::builder().status(status), Body::empty())
            }
            Reply::Grpc(seconds, code) => {
                let response = Response::builder().header("content-type", "application/grpc");
                (seconds, response.header("grpc-status", code), Body::empty())
            }
            Reply::IdleStream => {
                let events = futures::stream::pending::<Result<String, Infallible>>();
                (0.0, Response::builder(), Body::from_stream(events))
            }
        };
        sleep(secs(seconds)).await;
        Ok::<_, Infallible>(response.body(body).unwrap())
    });
    let service =
        FairAdmissionLayer::new(admission.clone(), ExtensionExtractor::new()).http().layer(handler);
    let response =
        service.oneshot(Request::get(path).extension(ticket).body(()).unwrap()).await.unwrap();
    (response.map(Body::new), waited.get())
}

/// Starts `rate` calls a second at random times, for these seconds, and waits for them all.
async fn send<F: Future + 'static>(
    rate: f64,
    seconds: f64,
    seed: u64,
    call: impl Fn(usize) -> F,
) -> Vec<F::Output> {
    let (mut rng, start, mut next, mut calls) =
        (Rng::with_seed(seed), Instant::now(), 0.0, Vec::new());
    while next < seconds {
        tokio::time::sleep_until(start + secs(next)).await;
        calls.push(spawn_local(call(calls.len())));
        next -= (1.0 - rng.f64()).ln() / rate;
    }
    futures::future::try_join_all(calls).await.unwrap()
}

/// The waits of four quiet tenants' requests of 20 ms, sorted.
async fn quiet_waits(
    admission: &Admission,
    path: &'static str,
    rate: f64,
    seed: u64,
) -> Vec<Duration> {
    let mut waits = send(rate, 40.0, seed, |n| {
        let admission = admission.clone();
        async move {
            call(&admission, Ticket::new(format!("quiet-{}", n % 4)), path, Reply::After(0.02))
                .await
                .1
        }
    })
    .await;
    waits.sort();
    waits
}

fn simulate<T>(policy: PolicyBuilder, run: impl AsyncFnOnce(Admission) -> T) -> T {
    LocalSet::new().block_on(&paused_runtime(), async { run(admission(policy)).await })
}

#[test]
fn idle_streams_keep_no_other_request_waiting() {
    for (streams, pause) in [(30, 0.0), (100, 0.0), (100, 0.1), (1000, 0.0), (300, 0.01)] {
        for headroom in [0, 4] {
            simulate(Policy::auto().headroom(headroom), async |admission| {
                let open = async |n: usize| {
                    sleep(secs(5.0 + pause * n as f64)).await;
                    call(
                        &admission,
                        Ticket::new(format!("quiet-{}", n % 7)),
                        "/events",
                        Reply::IdleStream,
                    )
                    .await
                };
                let streams = futures::future::join_all((0..streams).map(open));
                let (streams, waits) =
                    futures::join!(streams, quiet_waits(&admission, "/items", 100.0, 1));
                assert!(streams.iter().all(|(response, _)| response.status() == 200));
                assert_eq!(waits.last(), Some(&Duration::ZERO), "{} streams", streams.len());
                assert!(admission.snapshot().partitions()[0].episodes().is_empty());
            });
        }
    }
}

#[test]
fn one_tenants_errors_and_deadlines_keep_nobody_else_waiting() {
    let replies = [
        Reply::Grpc(0.005, "4"),
        Reply::Status(0.005, 503),
        Reply::Status(1.0, 504),
        Reply::Status(0.1, 500),
    ];
    for (seed, (case, reply)) in
        seeds(1).flat_map(|seed| replies.into_iter().enumerate().map(move |it| (seed, it)))
    {
        for (quiet_rate, failing_rate) in [(500.0, 1000.0), (10.0, 1000.0), (10.0, 50.0)] {
            let waits = simulate(Policy::auto(), async |admission| {
                let failing = async {
                    sleep(secs(10.0)).await;
                    send(failing_rate, 30.0, seed + 100, |_| {
                        let admission = admission.clone();
                        async move { drop(call(&admission, Ticket::new("failing"), "/", reply).await) }
                    })
                    .await
                };
                futures::join!(quiet_waits(&admission, "/", quiet_rate, seed), failing).0
            });
            let (p99, worst) = (waits[waits.len() * 99 / 100], waits[waits.len() - 1]);
            assert!(
                p99 <= secs(0.005) && worst < secs(1.0),
                "case {case} at {quiet_rate}/s: {p99:?}, {worst:?}"
            );
        }
    }
}

#[test]
fn one_subtenants_hang_ups_do_not_reject_another() {
    for (rate, patience) in [(20, 0.03), (200, 0.003), (5, 0.3)] {
        let tenant = TenantPolicy::new().request_rate(Rate::new(rate, secs(1.0)));
        simulate(Policy::auto().tenant("acme", tenant), async |admission| {
            let (statuses, end) = (RefCell::new(Vec::new()), Instant::now() + secs(120.0));
            let ticket = |subtenant| Ticket::new("acme").subtenant(subtenant);
            let typing = async {
                while Instant::now() < end {
                    _ = timeout(
                        secs(patience),
                        call(&admission, ticket("search"), "/", Reply::After(2.0 * patience)),
                    )
                    .await;
                    sleep(secs(10.0 / rate as f64)).await;
                }
            };
            let batches = async {
                while Instant::now() < end {
                    let one = async |_| {
                        let status = call(&admission, ticket("batch"), "/", Reply::After(0.01))
                            .await
                            .0
                            .status();
                        statuses.borrow_mut().push(status);
                    };
                    futures::future::join_all((0..rate.min(12) * 5).map(one)).await;
                }
            };
            futures::join!(typing, batches);
            let statuses = statuses.into_inner();
            assert!(
                statuses.len() > 200 && statuses.iter().all(|&status| status == 200),
                "{rate}/s"
            );
        });
    }
}

#[test]
fn requests_that_take_minutes_are_all_served() {
    let mut misses = Misses::default();
    for (work, sigma) in [(60.0, 0.1), (120.0, 0.5), (300.0, 0.3)] {
        for arrivals in [Open(20.0 / work), Open(500.0 / work), Closed(200)] {
            let traffic = Traffic::new(arrivals, Work::Lognormal(work, sigma));
            let scenario = Scenario::pool(1000, [traffic], 0.0..10.0 * work);
            misses.at_least(1.0, &format!("{arrivals:?} of {work} s"), |seed| {
                scenario.run_auto(seed)[0].served()
            });
        }
    }
    misses.assert_none();
}

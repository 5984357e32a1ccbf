//! The loop around a controller: what it shows one, and what it does with the answer.

use std::convert::Infallible;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use axum::body::Body;
use futures::StreamExt;
use http::{Request, Response};
use tokio::sync::watch;
use tokio::time::{sleep, timeout};
use tower::{BoxError, Layer, ServiceExt, service_fn};
use tower_fair_admission::capacity::{Controller, Decision, LatencyController, Observation};
use tower_fair_admission::{
    Admission, CapacityRevision, FairAdmissionLayer, FeedState, PartitionPolicy, Policy, Refund,
    Ticket,
};

use crate::client::text;
use crate::support::{Metrics, admission, policy, secs, settle};
use crate::{CAPACITY, controlled, decided, pool};

/// Steps once a minute.
#[derive(Clone, Default)]
struct Spy(Arc<Mutex<Vec<Observation>>>);

impl Controller for Spy {
    fn step(&mut self, seen: &Observation) -> Decision {
        self.0.lock().unwrap().push(*seen);
        Decision::new(2, "spying")
    }

    fn interval(&self) -> Duration {
        secs(60.0)
    }
}

impl Spy {
    /// Responses, their mean latency in seconds, and overloads, as of the next step.
    async fn next(&self) -> (u64, Option<f64>, u64) {
        let steps = self.0.lock().unwrap().len();
        while self.0.lock().unwrap().len() == steps {
            sleep(secs(1.0)).await;
        }
        let seen = self.0.lock().unwrap()[steps];
        (seen.responses(), seen.mean_latency().map(|mean| mean.as_secs_f64()), seen.overloaded())
    }
}

#[tokio::test(start_paused = true)]
async fn a_permits_latency_runs_from_admission_to_its_first_progress_or_its_end() {
    let spy = Spy::default();
    let admission = controlled(spy.clone());
    settle().await;
    let acquire = || admission.acquire(Ticket::new("acme"));
    let (stream, plain, waiter) = (acquire().await.unwrap(), acquire().await.unwrap(), acquire());
    sleep(secs(1.0)).await;
    stream.progress();
    sleep(secs(1.0)).await;
    stream.progress();
    let stale = plain.meter();
    drop(plain);
    let waiter = waiter.await.unwrap();
    sleep(secs(6.0)).await;
    waiter.settle(1);
    assert_eq!(spy.next().await, (3, Some(3.0), 0));

    acquire().await.unwrap().refund();
    let refused = acquire().await.unwrap();
    let (healthy, meter) = (acquire(), refused.meter());
    (0..3).for_each(|_| meter.overloaded());
    drop(refused);
    let (healthy, _queued) = (healthy.await.unwrap(), acquire());
    [stale, meter, stream.meter()].iter().for_each(|ended| ended.overloaded());
    assert_eq!(spy.next().await, (0, None, 1));
    let seen = *spy.0.lock().unwrap().last().unwrap();
    assert_eq!(
        (seen.elapsed(), seen.capacity(), seen.in_flight(), seen.queued()),
        (secs(60.0), CAPACITY, 2, 1)
    );
    drop(healthy);
}

#[tokio::test(start_paused = true)]
async fn over_http_latency_ends_at_the_first_frame_and_refunds_have_none() {
    let spy = Spy::default();
    let layer =
        FairAdmissionLayer::new(controlled(spy.clone()), |_: &Request<_>| Ticket::new("acme"))
            .on_result(|result: &Result<Response<Body>, Infallible>, meter| {
                if result.as_ref().is_ok_and(|response| response.status() == 504) {
                    meter.overloaded();
                }
            });
    let service = layer.http().layer(service_fn(async |request: Request<&str>| {
        sleep(secs(1.0)).await;
        let frames = futures::stream::iter(0..5).then(async |_| {
            sleep(secs(2.0)).await;
            Ok::<_, Infallible>("frame")
        });
        let response = Response::builder();
        Ok(match *request.body() {
            "stream" => response.body(Body::from_stream(frames)),
            "whole" => response.body("whole".into()),
            "empty" => response.body(Body::empty()),
            "refund" => response.extension(Refund::new()).body("later".into()),
            _ => response.status(504).body("timeout".into()),
        }
        .unwrap())
    }));
    for (kind, expected) in [
        ("stream", (1, Some(3.0), 0)),
        ("whole", (1, Some(1.0), 0)),
        ("empty", (1, Some(1.0), 0)),
        ("refund", (0, None, 0)),
        ("timeout", (0, None, 1)),
    ] {
        text(service.clone().oneshot(Request::new(kind)).await.unwrap()).await;
        assert_eq!(spy.next().await, expected, "{kind}");
    }
}

#[tokio::test(start_paused = true)]
async fn unmarked_errors_and_hang_ups_count_as_overload_only_if_nobody_is_answered() {
    for (is_answered, fails) in [(false, false), (false, true), (true, false), (true, true)] {
        let admission = controlled(LatencyController::new().initial_ceiling(20));
        let layer = FairAdmissionLayer::new(admission.clone(), |_: &usize| Ticket::new("acme"));
        let service = layer.layer(service_fn(move |client: usize| async move {
            let is_lucky = is_answered && client < 3;
            sleep(secs(if is_lucky || fails { 0.5 } else { 9.0 })).await;
            if is_lucky { Ok(()) } else { Err(BoxError::from("timed out")) }
        }));
        let client = async |client| loop {
            _ = timeout(secs(1.0), service.clone().oneshot(client)).await;
        };
        _ = timeout(secs(30.0), futures::future::join_all((0..30).map(client))).await;
        let (ceiling, reason) = decided(&admission);
        assert!(if is_answered { ceiling >= 20 } else { ceiling <= 10 }, "{ceiling} {reason}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_tenant_that_keeps_hanging_up_lowers_nobodys_ceiling() {
    let admission = controlled(LatencyController::new().initial_ceiling(20));
    let layer = FairAdmissionLayer::new(admission.clone(), |tenant: &&str| Ticket::new(tenant));
    let service = layer.layer(service_fn(async |_| {
        sleep(secs(0.02)).await;
        Ok::<_, Infallible>(())
    }));
    let client = async |(tenant, patience, pause)| loop {
        _ = timeout(secs(patience), service.clone().oneshot(tenant)).await;
        sleep(secs(pause)).await;
    };
    let clients = [("steady", 9.0, 0.2)].into_iter().chain([("fickle", 0.005, 0.0); 30]);
    _ = timeout(secs(30.0), futures::future::join_all(clients.map(client))).await;
    assert!(decided(&admission).0 >= 20, "{:?}", decided(&admission));
}

struct Scripted(Arc<Mutex<Decision>>);

impl Controller for Scripted {
    fn step(&mut self, _: &Observation) -> Decision {
        *self.0.lock().unwrap()
    }
}

fn fixed(ceiling: usize) -> Scripted {
    Scripted(Arc::new(Mutex::new(Decision::new(ceiling, "fixed"))))
}

#[tokio::test(start_paused = true)]
async fn decisions_and_reasons_show_in_the_snapshot_and_the_metrics() {
    let (metrics, controller) = (Metrics::install(), fixed(5));
    let script = controller.0.clone();
    let admission = controlled(controller);
    sleep(secs(10.1)).await;
    assert_eq!(decided(&admission), (5, "fixed"));
    assert_eq!(metrics.sum("adaptive_ceiling", &[]), 5.0);
    assert_eq!(
        metrics.sum("controller_decisions_total", &["partition=pool", "reason=fixed"]),
        11.0
    );

    *script.lock().unwrap() = Decision::fallback("blind");
    sleep(secs(0.25)).await;
    assert_eq!(decided(&admission), (CAPACITY, "blind"));
    assert_eq!(pool(&admission).feed_state(), Some(FeedState::Missing));
    assert_eq!(metrics.sum("controller_decisions_total", &["reason=blind"]), 1.0);
    metrics.assert_documented();
}

fn two_partitions() -> (Admission, watch::Sender<CapacityRevision>) {
    let policy = Policy::builder()
        .partition("a", PartitionPolicy::new(50))
        .partition("b", PartitionPolicy::new(60));
    let (ceilings, feed) = watch::channel(CapacityRevision::new());
    (Admission::with_feed(policy.build().unwrap(), feed).unwrap(), ceilings)
}

#[tokio::test(start_paused = true)]
async fn when_one_of_two_controllers_stops_only_its_ceiling_lapses() {
    let (admission, ceilings) = two_partitions();
    let a = tokio::spawn(admission.control("a", fixed(5), ceilings.clone()).unwrap());
    let b = tokio::spawn(admission.control("b", fixed(6), ceilings).unwrap());
    let state = || {
        let state = |name| {
            admission.snapshot().partition(name).map(|it| (it.ceiling(), it.decision().is_some()))
        };
        [state("a").unwrap(), state("b").unwrap()]
    };
    sleep(secs(20.0)).await;
    assert_eq!(state(), [(5, true), (6, true)]);
    a.abort();
    sleep(secs(3.9)).await;
    assert_eq!(state(), [(5, false), (6, true)]);
    sleep(secs(1.2)).await;
    assert_eq!(state(), [(50, false), (6, true)]);

    drop(admission);
    timeout(secs(1.0), b).await.expect("it outlived its partition").unwrap();
}

#[tokio::test(start_paused = true)]
async fn requests_never_wake_a_controller() {
    let ((admission, ceilings), polls) = (two_partitions(), Arc::new(AtomicUsize::new(0)));
    let mut control = Box::pin(admission.control("a", LatencyController::new(), ceilings).unwrap());
    let counted = polls.clone();
    tokio::spawn(std::future::poll_fn(move |cx| {
        counted.fetch_add(1, Relaxed);
        control.as_mut().poll(cx)
    }));
    for _ in 0..10_000 {
        admission.acquire(Ticket::new("acme")).await.unwrap().meter().overloaded();
        tokio::task::yield_now().await;
    }
    assert_eq!(polls.load(Relaxed), 1);
}

#[tokio::test]
async fn a_controller_needs_a_feed_and_a_declared_partition() {
    let (with_feed, ceilings) = two_partitions();
    let error = |admission: &Admission, name| {
        admission.control(name, fixed(1), ceilings.clone()).unwrap_err().to_string()
    };
    assert!(error(&admission(policy(1)), "default").contains("Admission::with_feed"));
    assert_eq!(
        error(&with_feed, "c"),
        r#"`partition` is "c", but must be one that the policy declares: ["a", "b"]"#
    );
}

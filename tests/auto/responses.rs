//! `auto` under `.http()`: what responses mean, streams, and handlers that never await.

use std::cell::Cell;
use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use axum::body::Body;
use futures::future::join_all;
use http::{HeaderName, Request, Response};
use http_body_util::BodyExt;
use tokio::sync::Semaphore;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, timeout};
use tower::{Layer, ServiceExt, service_fn};
use tower_fair_admission::{Admission, FairAdmissionLayer, HeaderExtractor, Policy, ResponseKind};

use crate::client::{listen, text};
use crate::settings::usual_ceiling;
use crate::support::{admission, secs, seeds};

fn layer(admission: &Admission) -> FairAdmissionLayer<HeaderExtractor> {
    let tenants = HeaderExtractor::new(HeaderName::from_static("x-tenant"));
    FairAdmissionLayer::new(admission.clone(), tenants)
}

fn from(tenant: impl ToString) -> http::request::Builder {
    Request::builder().header("x-tenant", tenant.to_string())
}

/// The ceiling before and after a full backend starts to give every request this answer, so late.
async fn ceilings_around(status: u16, grpc: Option<&'static str>, delay: f64) -> [usize; 2] {
    let (admission, pool, start) = (Admission::auto(), Semaphore::new(16), Instant::now());
    let classify = |status: http::StatusCode, headers: &_| match status.as_u16() {
        299 => ResponseKind::Overload,
        _ => ResponseKind::of(status, headers),
    };
    let layer = layer(&admission).http();
    let layer = if status == 299 { layer.classify(classify) } else { layer };
    let service = layer.layer(service_fn(async |request: Request<f64>| {
        let mut response = Response::builder();
        if start.elapsed() < secs(60.0) {
            let _connection = pool.acquire().await;
            sleep(secs(*request.body())).await;
        } else {
            sleep(secs(delay)).await;
            response = grpc
                .into_iter()
                .fold(response.status(status), |it, code| it.header("grpc-status", code));
        }
        Ok::<_, Infallible>(response.body(Body::empty()).unwrap())
    }));
    let client = async |client| {
        let mut rng = fastrand::Rng::with_seed(client);
        loop {
            _ = service
                .clone()
                .oneshot(from(client % 20).body(0.05 + 0.1 * rng.f64()).unwrap())
                .await;
        }
    };
    let watch = async {
        sleep(secs(50.0)).await;
        let before = usual_ceiling(&admission, 0).await;
        let mut highest = 0;
        for _ in 0..600 {
            sleep(secs(0.1)).await;
            highest = highest.max(admission.snapshot().partitions()[0].ceiling());
        }
        [before, highest]
    };
    tokio::select! {
        _ = (0..600).map(client).collect::<futures::future::JoinAll<_>>() => unreachable!(),
        ceilings = watch => ceilings,
    }
}

#[tokio::test(start_paused = true)]
async fn errors_that_nobody_marks_do_not_raise_the_ceiling() {
    for (status, grpc, delay) in [
        (504, None, 5.0),
        (504, None, 0.5),
        (503, None, 0.005),
        (500, None, 0.005),
        (200, Some("14"), 0.005),
        (299, None, 0.005),
    ] {
        let [before, highest] = ceilings_around(status, grpc, delay).await;
        assert!(2 * highest <= 3 * before, "{status} after {delay} s: {before}, then {highest}");
    }
    let [before, highest] = ceilings_around(200, None, 0.02).await;
    assert!(highest > 4 * before, "real answers that are quick must raise it");
}

#[tokio::test(start_paused = true)]
async fn grpc_timeouts_keep_their_goodput() {
    let (pool, start) = (Arc::new(Semaphore::new(16)), Instant::now());
    let service =
        layer(&Admission::auto()).http().layer(service_fn(move |request: Request<f64>| {
            let pool = pool.clone();
            async move {
                let _connection = pool.acquire().await;
                sleep(secs(*request.body())).await;
                Ok::<_, Infallible>(Response::new(Body::empty()))
            }
        }));
    let (mut rng, mut requests, mut next) = (fastrand::Rng::with_seed(1), JoinSet::new(), 0.0);
    while next < 60.0 {
        tokio::time::sleep_until(start + secs(next)).await;
        let work = 0.05 + 0.1 * rng.f64();
        let request = from(rng.u8(..20))
            .header("content-type", "application/grpc")
            .header("grpc-timeout", "1S");
        let response = timeout(secs(1.0), service.clone().oneshot(request.body(work).unwrap()));
        requests.spawn(async move {
            let is_served =
                response.await.is_ok_and(|it| !it.unwrap().headers().contains_key("grpc-status"));
            if is_served && (20..60).contains(&start.elapsed().as_secs()) { work } else { 0.0 }
        });
        next -= (1.0 - rng.f64()).ln() / 320.0;
    }
    let goodput = requests.join_all().await.iter().sum::<f64>() / 16.0 / 40.0;
    assert!(goodput >= 0.9, "{goodput}");
}

#[tokio::test(start_paused = true)]
async fn endless_streams_do_not_hold_up_short_requests() {
    for (seed, streams, rate) in seeds(3).flat_map(|seed| [(seed, 20, 100.0), (seed, 200, 1000.0)])
    {
        let service =
            layer(&Admission::auto()).http().layer(service_fn(async |request: Request<f64>| {
                sleep(secs(*request.body())).await;
                let frames = futures::stream::pending::<Result<String, Infallible>>();
                let is_stream = request.headers()["x-tenant"] == "streams";
                Ok::<_, Infallible>(Response::new(if is_stream {
                    Body::from_stream(frames)
                } else {
                    Body::empty()
                }))
            }));
        let (mut rng, mut short, mut open) =
            (fastrand::Rng::with_seed(seed), JoinSet::new(), JoinSet::new());
        let (start, mut next) = (Instant::now(), 0.0);
        while next < 45.0 {
            tokio::time::sleep_until(start + secs(next)).await;
            while next > 30.0 && open.len() < streams {
                let response = service.clone().oneshot(from("streams").body(0.02).unwrap());
                open.spawn(async { response.await.unwrap().collect().await.is_ok() });
            }
            let request = from(rng.u8(..20)).body(0.01 + 0.02 * rng.f64()).unwrap();
            short.spawn(timeout(secs(1.0), service.clone().oneshot(request)));
            next -= (1.0 - rng.f64()).ln() / rate;
        }
        let (mut served, sent) = (0, short.len());
        while let Some(result) = short.join_next().await {
            served += usize::from(result.unwrap().is_ok_and(|it| it.unwrap().status() == 200));
        }
        assert!(100 * served >= 99 * sent, "seed {seed}, {streams} streams: {served} of {sent}");
    }
}

/// The median number of the noisy tenant's handlers that start between a quiet request and its own.
async fn noisy_requests_ahead(admission: Admission, patience: Duration) -> usize {
    let runtime =
        tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
    let handled = Arc::new(AtomicUsize::new(0));
    let counter = handled.clone();
    let handler = async move || {
        let (position, start) = (counter.fetch_add(1, SeqCst), std::time::Instant::now());
        while start.elapsed() < secs(0.001) {}
        position.to_string()
    };
    let app =
        axum::Router::new().route("/", axum::routing::get(handler)).layer(layer(&admission).http());
    let (listener, address) = runtime.spawn(listen()).await.unwrap();
    runtime.spawn(axum::serve(listener, app).into_future());

    let connect = || {
        hyper_util::client::legacy::Client::builder(hyper_util::rt::TokioExecutor::new())
            .build_http()
    };
    let request =
        |tenant| from(tenant).uri(format!("http://{address}/")).body(Body::empty()).unwrap();
    let is_done = Cell::new(false);
    let noisy = async |client: hyper_util::client::legacy::Client<_, Body>| {
        while !is_done.get() {
            text(client.request(request("noisy")).await.unwrap()).await;
        }
    };
    let quiet = async {
        let (client, mut ahead) = (connect(), Vec::new());
        // Finding the ceiling takes about a second, and much longer if other processes disturb the latency.
        let (start, mut low_readings) = (Instant::now(), 0);
        while low_readings < 10 && start.elapsed() < patience {
            sleep(secs(0.1)).await;
            low_readings += usize::from(admission.snapshot().partitions()[0].ceiling() <= 6);
        }
        for _ in 0..41 {
            sleep(secs(0.03)).await;
            let before = handled.load(SeqCst);
            let position: usize =
                text(client.request(request("quiet")).await.unwrap()).await.parse().unwrap();
            ahead.push(position - before);
        }
        is_done.set(true);
        ahead.sort_unstable();
        ahead[20]
    };
    let (_, ahead) = tokio::join!(join_all((0..48).map(|_| noisy(connect()))), quiet);
    runtime.shutdown_background();
    ahead
}

#[tokio::test]
async fn handlers_that_never_await_queue_fairly() {
    let fair = noisy_requests_ahead(Admission::auto(), secs(90.0)).await;
    let without = admission(Policy::auto().yield_before_call(false));
    let unfair = noisy_requests_ahead(without, secs(4.0)).await;
    println!("a quiet request waits behind {fair}, and without yielding behind {unfair}");
    assert!(fair <= 8 && unfair > 16, "{fair} and {unfair}");
}

#[tokio::test(start_paused = true)]
async fn the_status_page_shows_the_ceiling_and_its_reason() {
    let admission = Admission::auto();
    let partition = async || {
        let request = Request::get("/?format=json").body(Body::empty()).unwrap();
        let json = text(
            tower_fair_admission::StatusService::new(admission.clone())
                .oneshot(request)
                .await
                .unwrap(),
        )
        .await;
        serde_json::from_str::<serde_json::Value>(&json).unwrap()["partitions"][0].clone()
    };
    let open = partition().await;
    assert!(open["capacity"].is_null() && open["ceiling"].is_null());
    assert_eq!(open["decision"]["reason"], "open");

    let _clients =
        crate::settings::flood(&admission, tower_fair_admission::Ticket::new("acme"), 200);
    sleep(secs(30.0)).await;
    let limited = partition().await;
    assert!(limited["ceiling"].as_u64().unwrap() < 40);
    assert_eq!(limited["decision"]["ceiling"], limited["ceiling"]);
}

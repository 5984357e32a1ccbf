//! A real server under sustained overload, with disconnects, panics, a moving ceiling and most options on.
//! `SOAK_SECONDS` sets how long it runs.

#[path = "support/client.rs"]
mod client;
#[path = "support/mod.rs"]
mod support;

use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use axum::{Router, body::Body, extract::Request, routing::get, serve::ListenerExt};
use futures::StreamExt;
use http_body_util::BodyExt;
use hyper_util::{client::legacy::Client, rt::TokioExecutor};
use metrics_exporter_prometheus::PrometheusBuilder;
use support::{counts, eventually, metric_sum, secs};
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout};
use tower_fair_admission::{
    Admission, CapacityRevision, Class, FairAdmissionLayer, PartitionPolicy, Policy, TenantPolicy,
    Ticket,
};

/// Eight slots of 20 ms serve at most 400 requests a second; h2load alone sends 4,000.
const SLOTS: usize = 8;
const WORK: f64 = 0.02;

/// Requests that reached the layer, and those among them whose clients wait for an answer.
static ARRIVED: AtomicU64 = AtomicU64::new(0);
static ARRIVED_PATIENT: AtomicU64 = AtomicU64::new(0);

fn ticket(request: &Request) -> Ticket {
    let number = ARRIVED.fetch_add(1, Relaxed);
    ARRIVED_PATIENT.fetch_add(u64::from(!request.headers().contains_key("x-may-hang-up")), Relaxed);
    let ticket = Ticket::new(request.headers()["x-tenant"].to_str().unwrap());
    let ticket =
        ticket.subtenant((number / 4).to_string()).slots(if number % 17 == 0 { 3 } else { 1 });
    let ticket = if ticket.tenant().ends_with("--h1") { ticket.tier("limited") } else { ticket };
    ticket.class([Class::Bulk, Class::Default, Class::Interactive][number as usize % 3])
}

fn app(admission: &Admission) -> Router {
    let frames = || {
        futures::stream::iter(0..2)
            .then(async |_| sleep(secs(WORK / 2.0)).await)
            .map(|()| Ok::<_, Infallible>("frame"))
    };
    // Unwinds as a panic does, without printing one.
    let panics = async || -> () { std::panic::resume_unwind(Box::new(())) };
    Router::new()
        .route("/plain", get(async || sleep(secs(WORK)).await))
        .route("/stream", get(async move || Body::from_stream(frames())))
        .route("/panic", get(panics))
        .layer(FairAdmissionLayer::new(admission.clone(), ticket).http())
}

/// Runs h2load for about two seconds at a time, and returns how many requests it sent.
async fn h2load(server: SocketAddr, protocol: &[&str], end: Instant) -> u64 {
    let mut sent = 0;
    while Instant::now() < end {
        let output = tokio::process::Command::new("h2load")
            .args(protocol)
            .args(["-H", &format!("x-tenant: h2load{}", protocol[0])])
            .args(["plain", "stream"].map(|path| format!("http://{server}/{path}")))
            .kill_on_drop(true)
            .output();
        let output = timeout(secs(120.0), output)
            .await
            .expect("a request hung")
            .expect("h2load is not installed");
        let report = String::from_utf8(output.stdout).unwrap();
        let line = report.lines().find(|line| line.starts_with("requests:")).expect(&report);
        assert!(line.ends_with(" 0 errored, 0 timeout"), "{line}");
        sent += line.split(' ').nth(1).unwrap().parse::<u64>().unwrap();
    }
    sent
}

/// Sends requests that panic the handler, and hangs up on others at random moments.
async fn unruly_client(server: SocketAddr, seed: u64, end: Instant) {
    let mut rng = fastrand::Rng::with_seed(seed);
    let client = Client::builder(TokioExecutor::new()).http2_only(seed % 2 == 0).build_http();
    while Instant::now() < end {
        let request = Request::get(format!(
            "http://{server}/{}",
            rng.choice(["plain", "stream", "stream", "panic"]).unwrap()
        ));
        let request = request
            .header("x-tenant", rng.u32(..500))
            .header("x-may-hang-up", "yes")
            .body(Body::empty())
            .unwrap();
        let exchange = async { client.request(request).await.ok()?.collect().await.ok() };
        drop(timeout(secs(rng.f64() * 0.08), exchange).await);
        sleep(secs(0.05)).await;
    }
}

/// Takes turns for jobs beside the requests, and returns how many it had.
async fn run_jobs(admission: Admission, end: Instant) -> u64 {
    let (dispatcher, mut turns) = (admission.dispatcher(), 0);
    dispatcher.mark_ready(Ticket::new("jobs").class(Class::Interactive));
    while Instant::now() < end {
        let _permit = dispatcher.next().await.unwrap().into_permit();
        turns += 1;
        sleep(secs(WORK)).await;
    }
    turns
}

fn resident_mib() -> f64 {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let kib =
        status.lines().find_map(|line| line.strip_prefix("VmRSS:")?.split_whitespace().next());
    kib.unwrap().parse::<f64>().unwrap() / 1024.0
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs Linux and h2load (Debian's nghttp2-client)"]
async fn overload_leaves_nothing_behind() {
    let length =
        secs(std::env::var("SOAK_SECONDS").map_or(15.0, |seconds| seconds.parse().unwrap()));
    let metrics = PrometheusBuilder::new().set_buckets(&[0.1]).unwrap().install_recorder().unwrap();
    let (ceilings, feed) = watch::channel(CapacityRevision::new());
    let policy = Policy::auto()
        .tier("limited", TenantPolicy::new().request_rate("20/s".parse().unwrap()))
        .headroom(1)
        .partition("pool", PartitionPolicy::new(SLOTS))
        .queue_budget(24)
        .max_queued_requests_per_tenant(16);
    let admission = Admission::with_feed(
        policy.queue_timeout(secs(0.25)).starvation_threshold(secs(0.1)).build().unwrap(),
        feed,
    )
    .unwrap();
    let (listener, server) = client::listen().await;
    tokio::spawn(
        axum::serve(listener.tap_io(|tcp| drop(tcp.set_nodelay(true))), app(&admission))
            .into_future(),
    );

    let end = Instant::now() + length;
    let unruly: Vec<_> =
        (0..16).map(|seed| tokio::spawn(unruly_client(server, seed, end))).collect();
    let jobs = tokio::spawn(run_jobs(admission.clone(), end));
    let operator = async {
        let (mut rng, mut memory) = (fastrand::Rng::with_seed(1), Vec::new());
        while Instant::now() < end {
            ceilings.send_modify(|revision| revision.set_ceiling("pool", rng.usize(..=SLOTS)));
            sleep(secs(0.2)).await;
            assert!(admission.snapshot().in_flight() <= SLOTS);
            metrics.run_upkeep();
            memory.push(resident_mib());
        }
        drop(ceilings);
        memory
    };
    let (http2, http1, memory) = tokio::join!(
        h2load(server, &["-m64", "-c4", "--rps=1000", "-n8000"], end),
        h2load(server, &["--h1", "-c32", "--rps=50", "-n1600"], end),
        operator,
    );
    futures::future::try_join_all(unruly).await.unwrap();
    let turns = jobs.await.unwrap();
    assert!(turns > 0);

    let sum = |name, labels: &[&str]| metric_sum(&metrics.render(), name, labels) as u64;
    let outcomes =
        || ["admitted_total", "rejected_total", "cancelled_total"].map(|name| sum(name, &[]));
    eventually("every request is counted once", || {
        outcomes().iter().sum::<u64>() == ARRIVED.load(Relaxed) + turns
    })
    .await;
    eventually("nothing is held", || {
        counts(&admission) == (0, 0) && sum("in_flight", &[]) + sum("queued", &[]) == 0
    })
    .await;
    assert_eq!(ARRIVED_PATIENT.load(Relaxed), http1 + http2);
    assert_eq!(sum("settled_cost_total", &[]) + sum("refunds_total", &[]), outcomes()[0]);
    assert!(
        outcomes()[2] > 0
            && ["displaced", "timed_out", "queue_full", "rate_limited"]
                .iter()
                .all(|reason| sum("rejected_total", &[&format!("reason={reason}")]) > 0)
    );

    let peak = |samples: &[f64]| samples.iter().copied().fold(0.0, f64::max);
    let (early, late) = (peak(&memory[..memory.len() / 2]), peak(&memory[memory.len() / 2..]));
    println!(
        "{length:?}: {ARRIVED:?} requests; admitted, rejected, cancelled {:?}; peak memory {early:.1} then {late:.1} MiB",
        outcomes()
    );
    assert!(late <= early + 2.0, "memory grew");
}

//! axum's hello world on loopback under wrk: one thread for the server, and one for the load.
//!
//! The machine's speed drifts by more than a layer costs. So one run of wrk meets every app, and the
//! server changes between them many times a second.

use std::process::{Command, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use axum::{Router, extract::Request, http::HeaderName, response::Response, routing::get};
use futures::TryFutureExt;
use http_body_util::BodyExt;
use tower::{ServiceBuilder, ServiceExt, layer::util::Identity, service_fn};
use tower_fair_admission::{Admission, FairAdmissionLayer, HeaderExtractor};

use crate::contenders::{Room, admission, production_admission, with_prometheus};
use crate::load::runtime;
use crate::table::{Row, Sample, compare};

const TURN: Duration = Duration::from_millis(20);
const ROUNDS: usize = 501;

fn bare() -> Router {
    Router::new().route("/", get(async || "hello"))
}

fn layered(admission: fn(Room) -> Admission) -> Router {
    let tenants = HeaderExtractor::new(HeaderName::from_static("x-tenant"));
    let admission = admission(Room { limit: 64, waiters: 1024 });
    bare().layer(FairAdmissionLayer::new(admission, tenants).http())
}

/// What the layer owes to HTTP whatever it decides: an extension, and a body of its own.
fn wrapping() -> Router {
    let layers = ServiceBuilder::new()
        .map_request(|mut request: Request| {
            request.extensions_mut().insert([0_u64; 3]);
            request
        })
        .map_response(|response: Response| response.map(|body| body.map_frame(|frame| frame)));
    bare().layer(layers)
}

struct Switch {
    apps: Vec<Router>,
    current: AtomicUsize,
    requests: AtomicUsize,
}

impl Switch {
    async fn requests_per_second(&self, app: usize) -> Sample {
        self.current.store(app, Relaxed);
        self.requests.store(0, Relaxed);
        let start = Instant::now();
        tokio::time::sleep(TURN).await;
        (self.requests.load(Relaxed) as f64 / start.elapsed().as_secs_f64()).into()
    }
}

pub fn hello_world() {
    if Command::new("wrk").arg("--version").output().is_err() {
        return println!("\nThe axum table needs `wrk`, which is not installed.");
    }
    let (names, apps): (Vec<_>, Vec<_>) = [
        ("no layer", bare()),
        ("fair admission", layered(admission)),
        ("fair admission, production policy", layered(production_admission)),
        ("fair admission, auto", layered(|_| Admission::auto())),
        ("fair admission, auto and Prometheus", with_prometheus(|| layered(|_| Admission::auto()))),
        ("only an extension and a body", wrapping()),
        ("a layer that does nothing", bare().layer(Identity::new())),
        ("no layer again (the noise)", bare()),
    ]
    .into_iter()
    // As `axum::serve` does, so that no route is built for each request.
    .map(|(name, app)| (name, app.with_state(())))
    .unzip();
    let switch = Arc::new(Switch { apps, current: 0.into(), requests: 0.into() });

    let runtime = runtime(1);
    let listener = runtime.block_on(tokio::net::TcpListener::bind("127.0.0.1:0")).unwrap();
    let url = format!("http://{}/", listener.local_addr().unwrap());
    let shared = switch.clone();
    let service = service_fn(move |request: Request| {
        shared.requests.fetch_add(1, Relaxed);
        let app = shared.apps[shared.current.load(Relaxed)].clone();
        app.oneshot(request).inspect_ok(|response| assert!(response.status().is_success()))
    });
    runtime
        .spawn(axum::serve(listener, axum::ServiceExt::into_make_service(service)).into_future());

    let mut wrk = Command::new("wrk")
        .args(["-t1", "-c32", "-d120s", "-H", "x-tenant: tenant-000000001", &url])
        .stdout(Stdio::null())
        .spawn()
        .unwrap();
    let (runtime, switch) = (&runtime, &switch);
    let rows = names.into_iter().enumerate().map(|(app, name)| -> Row {
        (name, Box::new(move || runtime.block_on(switch.requests_per_second(app))))
    });
    compare("axum hello world under wrk", "requests/s", ROUNDS, rows.collect());
    wrk.kill().unwrap();
    wrk.wait().unwrap();
}

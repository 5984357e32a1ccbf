//! Three tenants share one account with an upstream that allows 200 calls a second, first with
//! retries alone and then with the layer. See docs/rates.md.
//!
//! `cargo run --release --example shared_upstream`

use std::net::SocketAddr;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use axum::{Router, routing::get};
use http::{Request, Response, StatusCode};
use hyper_util::{client::legacy::Client, rt::TokioExecutor};
use tokio::time::{Instant, Sleep, sleep};
use tower::{BoxError, Service, ServiceBuilder, ServiceExt, retry};
use tower_fair_admission::{Admission, ExtensionExtractor, FairAdmissionLayer, Ticket};

const LIMIT: f64 = 200.0;
const BURST: f64 = 40.0;
/// Each tenant's name, its number of clients, and how long they rest between calls.
const TENANTS: [(&str, usize, Duration); 3] = [
    ("crawler", 90, Duration::ZERO),
    ("importer", 20, Duration::ZERO),
    ("quiet", 2, Duration::from_millis(100)),
];

/// Counts the calls that it refuses. It does not say when to come back.
async fn upstream(refused: Arc<AtomicUsize>) -> Result<SocketAddr, BoxError> {
    let bucket = Arc::new(Mutex::new((BURST, Instant::now())));
    let handler = async move || {
        let is_allowed = {
            let (tokens, since) = &mut *bucket.lock().unwrap();
            *tokens = BURST.min(
                *tokens + LIMIT * std::mem::replace(since, Instant::now()).elapsed().as_secs_f64(),
            );
            let is_allowed = *tokens >= 1.0;
            *tokens -= f64::from(is_allowed);
            is_allowed
        };
        refused.fetch_add(usize::from(!is_allowed), Relaxed);
        sleep(Duration::from_millis(if is_allowed { 20 } else { 5 })).await;
        if is_allowed { StatusCode::OK } else { StatusCode::TOO_MANY_REQUESTS }
    };
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await?;
    let address = listener.local_addr()?;
    tokio::spawn(axum::serve(listener, Router::new().route("/", get(handler))).into_future());
    Ok(address)
}

/// Repeats a refused call this many times.
#[derive(Clone)]
struct Retries(u8);

impl<B, E> retry::Policy<Request<String>, Response<B>, E> for Retries {
    type Future = Sleep;

    fn retry(
        &mut self,
        _: &mut Request<String>,
        result: &mut Result<Response<B>, E>,
    ) -> Option<Sleep> {
        result
            .as_ref()
            .ok()
            .filter(|response| response.status() == StatusCode::TOO_MANY_REQUESTS)?;
        self.0 = self.0.checked_sub(1)?;
        Some(sleep(Duration::from_millis(10)))
    }

    fn clone_request(&mut self, request: &Request<String>) -> Option<Request<String>> {
        Some(request.clone())
    }
}

/// The calls of one tenant.
#[derive(Clone, Copy, Default)]
pub struct Calls {
    pub succeeded: usize,
    pub failed: usize,
}

async fn drive<S, B>(client: S, server: SocketAddr, length: Duration) -> [Calls; 3]
where
    S: Service<Request<String>, Response = Response<B>> + Clone,
{
    let (end, calls) = (Instant::now() + length, Mutex::new([Calls::default(); 3]));
    let one_client = async |tenant: usize| {
        let (name, _, rest) = TENANTS[tenant];
        while Instant::now() < end {
            let request = Request::get(format!("http://{server}/"))
                .extension(Ticket::new(name))
                .body(String::new());
            let result = client.clone().oneshot(request.expect("the address is valid")).await;
            match result.is_ok_and(|response| response.status().is_success()) {
                true => calls.lock().unwrap()[tenant].succeeded += 1,
                false => calls.lock().unwrap()[tenant].failed += 1,
            }
            sleep(rest).await;
        }
    };
    let clients = (0..3).flat_map(|tenant| std::iter::repeat_n(tenant, TENANTS[tenant].1));
    futures::future::join_all(clients.map(one_client)).await;
    calls.into_inner().unwrap()
}

/// Returns each tenant's calls, and how many attempts the upstream refused.
pub async fn run(has_layer: bool, length: Duration) -> Result<([Calls; 3], usize), BoxError> {
    let refused = Arc::new(AtomicUsize::new(0));
    let (server, http) =
        (upstream(refused.clone()).await?, Client::builder(TokioExecutor::new()).build_http());
    // The retry goes outside the layer, so that each attempt waits for its tenant's turn.
    let retrying = ServiceBuilder::new().retry(Retries(2));
    let calls = if has_layer {
        let fair = FairAdmissionLayer::new(Admission::auto(), ExtensionExtractor::new())
            .http()
            .follow_pushback();
        drive(retrying.layer(fair).service(http), server, length).await
    } else {
        drive(retrying.service(http), server, length).await
    };
    Ok((calls, refused.load(Relaxed)))
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    for (title, has_layer) in [("Retries alone", false), ("With the layer", true)] {
        let (calls, refused) = run(has_layer, Duration::from_secs(10)).await?;
        let accepted: usize = calls.iter().map(|calls| calls.succeeded).sum();
        println!("{title}: the upstream accepted {accepted} attempts, and refused {refused}");
        for ((name, ..), Calls { succeeded, failed }) in TENANTS.iter().zip(calls) {
            let share = 100 * succeeded / accepted.max(1);
            println!(
                "  {name:9} {share:3}% of those accepted; {failed} of its {} calls failed",
                succeeded + failed
            );
        }
    }
    Ok(())
}

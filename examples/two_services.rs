//! An edge calls a backend, which queries PostgreSQL. One tenant floods the edge with reports, and is held
//! back where the scarce thing is: at the backend's pool.
//!
//! `DATABASE_URL=postgres://user@localhost/db cargo run --example two_services`

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use axum::extract::{Path, State};
use axum::http::{HeaderName, Request, Response, StatusCode, Uri};
use axum::{Router, routing::get};
use hyper_util::client::legacy::Client;
use hyper_util::rt::TokioExecutor;
use sqlx::postgres::{PgPool, PgPoolOptions};
use tokio::time::{Instant, Sleep, sleep};
use tower::retry::budget::{Budget, TpsBudget};
use tower::{BoxError, ServiceBuilder, ServiceExt};
use tower_fair_admission::{
    Admission, BaggageExtractor, CurrentExtractor, FairAdmissionLayer, FairPool, HeaderExtractor,
};

const CONNECTIONS: u32 = 16;

/// Only the edge may be able to reach it, since it believes the tenant that it is told.
fn backend(pool: PgPool) -> Router {
    async fn query(State(db): State<FairPool<PgPool>>, Path(kind): Path<String>) -> Response<Body> {
        let seconds = if kind == "report" { 0.5 } else { 0.005 };
        let query = sqlx::query("SELECT pg_sleep($1)").bind(seconds);
        // `run` keeps the tenant's turn until the query has ended, even if the caller hangs up.
        match db.run(async move |pool| query.execute(&pool).await).await {
            Ok(_) => Response::new("done\n".into()),
            Err(error) => error.to_response(),
        }
    }
    Router::new()
        .route("/{kind}", get(query))
        .layer(FairAdmissionLayer::new(Admission::auto(), BaggageExtractor::new()).http())
        .with_state(FairPool::new(pool, CONNECTIONS as usize))
}

/// Tries a failed call once more, while the budget lasts. A 429 is not tried again, since it was meant.
#[derive(Clone)]
struct RetryOnce {
    budget: Arc<TpsBudget>,
    is_retry: bool,
}

impl<B, E> tower::retry::Policy<Uri, Response<B>, E> for RetryOnce {
    type Future = Sleep;

    fn retry(&mut self, _: &mut Uri, result: &mut Result<Response<B>, E>) -> Option<Sleep> {
        if !result.as_ref().map_or(true, |it| it.status() == StatusCode::SERVICE_UNAVAILABLE) {
            self.budget.deposit();
            return None;
        }
        let may_retry = !std::mem::replace(&mut self.is_retry, true) && self.budget.withdraw();
        may_retry.then(|| sleep(Duration::from_millis(fastrand::u64(10..100))))
    }

    fn clone_request(&mut self, uri: &Uri) -> Option<Uri> {
        Some(uri.clone())
    }
}

fn edge(backend: SocketAddr) -> Router {
    // The retry is outside the layer, so that each attempt waits for its turn and for any pushback.
    let client = ServiceBuilder::new()
        .retry(RetryOnce { budget: Arc::default(), is_retry: false })
        .map_request(|uri: Uri| Request::get(uri).body(Body::empty()).unwrap_or_default())
        .layer(
            FairAdmissionLayer::new(Admission::auto(), CurrentExtractor::new()).http().propagate(),
        )
        .service(Client::builder(TokioExecutor::new()).build_http());
    let forward = async move |uri: Uri| {
        let uri =
            format!("http://{backend}{}", uri.path()).parse().or(Err(StatusCode::NOT_FOUND))?;
        client.oneshot(uri).await.or(Err(StatusCode::BAD_GATEWAY))
    };
    let tenants = HeaderExtractor::new(HeaderName::from_static("x-tenant"));
    Router::new()
        .route("/{kind}", get(forward))
        .layer(FairAdmissionLayer::new(Admission::auto(), tenants).http())
}

async fn serve(app: Router) -> Result<SocketAddr, BoxError> {
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await?;
    let address = listener.local_addr()?;
    tokio::spawn(axum::serve(listener, app).into_future());
    Ok(address)
}

/// Sends `count` requests at a steady rate for eight seconds. Gives the sorted times of those that succeeded
/// within `patience`.
async fn send(
    edge: SocketAddr,
    tenant: &str,
    kind: &str,
    count: u32,
    patience: Duration,
) -> Vec<Duration> {
    let client = Client::builder(TokioExecutor::new()).build_http();
    let one = async |n| {
        sleep(Duration::from_secs(8) * n / count).await;
        let request = Request::get(format!("http://{edge}/{kind}")).header("x-tenant", tenant);
        let (start, response) = (Instant::now(), client.request(request.body(Body::empty()).ok()?));
        let response = tokio::time::timeout(patience, response).await.ok()?.ok()?;
        response.status().is_success().then(|| start.elapsed())
    };
    let times = futures::future::join_all((0..count).map(one)).await;
    let mut times = Vec::from_iter(times.into_iter().flatten());
    times.sort();
    times
}

/// The times of the quiet tenant's 160 lookups, and of the noisy one's 640 reports.
pub async fn run(database: &str) -> Result<(Vec<Duration>, Vec<Duration>), BoxError> {
    let pool = PgPoolOptions::new().max_connections(CONNECTIONS).connect(database).await?;
    let edge = serve(edge(serve(backend(pool)).await?)).await?;
    Ok(tokio::join!(
        send(edge, "quiet", "lookup", 160, Duration::from_secs(1)),
        send(edge, "noisy", "report", 640, Duration::from_secs(2)),
    ))
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let database =
        std::env::var("DATABASE_URL").or(Err("set DATABASE_URL to a PostgreSQL's URL"))?;
    let (lookups, reports) = run(&database).await?;
    let median = lookups.get(lookups.len() / 2).copied().unwrap_or_default();
    println!(
        "The quiet tenant got {} of 160 lookups, with a median of {median:.0?}.",
        lookups.len()
    );
    println!("The noisy tenant got {} of 640 reports.", reports.len());
    Ok(())
}

//! `FairPool` before a simulated pool. `tests/postgres` has real ones.

use std::sync::Arc;

use axum::{Router, routing::get};
use futures::future::join_all;
use tokio::sync::{AcquireError, OwnedSemaphorePermit, Semaphore};
use tokio::time::{Instant, sleep, timeout};
use tower::ServiceExt;
use tower_fair_admission::{
    Admission, FairPool, Override, PoolError, Pooled, StatusService, Ticket,
};

use crate::client::text;
use crate::support::{Metrics, counts, secs, settle};
use crate::{door, request};

type Pool = FairPool<Arc<Semaphore>>;

fn pool(size: usize) -> Pool {
    FairPool::new(Arc::new(Semaphore::new(size)), size)
}

async fn connect(pool: &Pool) -> Result<Pooled<OwnedSemaphorePermit>, PoolError<AcquireError>> {
    pool.get(|pool| pool.clone().acquire_owned()).await
}

async fn query(pool: Pool, seconds: f64) -> bool {
    let Ok(_connection) = connect(&pool).await else { return false };
    sleep(secs(seconds)).await;
    true
}

fn spawn_for<T: Send + 'static>(
    tenant: &str,
    work: impl Future<Output = T> + Send + 'static,
) -> tokio::task::JoinHandle<T> {
    tokio::spawn(Ticket::new(tenant).scope(work))
}

/// The longest of 20 lookups of 5 ms, in seconds.
async fn slowest_lookup(pool: &Pool) -> f64 {
    let mut slowest = 0.0_f64;
    for _ in 0..20 {
        sleep(secs(0.13)).await;
        let start = Instant::now();
        assert!(spawn_for("quiet", query(pool.clone(), 0.005)).await.unwrap());
        slowest = slowest.max(start.elapsed().as_secs_f64());
    }
    slowest
}

#[tokio::test(start_paused = true)]
async fn a_flood_of_slow_queries_delays_no_lookup() {
    for (size, seconds) in [(2, 0.5), (5, 2.0), (16, 0.5), (100, 5.0)] {
        let pool = pool(size);
        (0..50 * size).for_each(|_| drop(spawn_for("noisy", query(pool.clone(), seconds))));
        assert!(slowest_lookup(&pool).await < 0.01, "{size} connections");
    }
}

#[tokio::test(start_paused = true)]
async fn an_idle_pool_rejects_no_query_of_wide_requests() {
    for (size, requests, queries) in [(16, 5, 20), (4, 3, 300), (1, 2, 10)] {
        let pool = pool(size);
        let one = |_| spawn_for("acme", join_all((0..queries).map(|_| query(pool.clone(), 0.01))));
        let all = join_all((0..requests).map(one)).await;
        assert!(all.into_iter().flat_map(Result::unwrap).all(|is_served| is_served));
    }
}

#[tokio::test(start_paused = true)]
async fn requests_that_want_a_second_connection_finish_and_stall_nobody() {
    for (size, tenants) in [(16, 1), (4, 1), (16, 3), (16, 40)] {
        let pool = pool(size);
        let greedy = |n| {
            let pool = pool.clone();
            spawn_for(&format!("greedy-{}", n % tenants), async move {
                let _first = connect(&pool).await.unwrap();
                sleep(secs(0.02)).await;
                query(pool.clone(), 0.02).await
            })
        };
        let greedy = Vec::from_iter((0..2 * size).map(greedy));
        assert!(slowest_lookup(&pool).await < 1.0, "{size} connections, {tenants} tenants");
        assert!(join_all(greedy).await.into_iter().all(Result::unwrap));
        assert_eq!(counts(pool.admission()), (0, 0));
    }
}

#[tokio::test(start_paused = true)]
async fn work_that_has_begun_keeps_its_turn_after_its_caller_has_left() {
    let pool = pool(1);
    let work = async |_| {
        sleep(secs(5.0)).await;
        Ticket::current().ok_or("no ticket")
    };
    let abandoned =
        Ticket::new("acme").scope(async { tokio::join!(pool.run(work), pool.run(work)) });
    assert!(timeout(secs(1.0), abandoned).await.is_err());
    assert_eq!(counts(pool.admission()), (1, 0));
    let start = Instant::now();
    assert_eq!(Ticket::new("globex").scope(pool.run(work)).await.unwrap().tenant(), "globex");
    assert_eq!(start.elapsed().as_secs(), 9);
}

#[tokio::test(start_paused = true)]
async fn the_pools_own_error_frees_the_turn_and_is_a_500() {
    let pool = pool(1);
    let error = pool.get(async |_| Err::<(), _>("the database is down")).await.unwrap_err();
    assert_eq!(error.to_string(), "the database is down");
    assert_eq!(error.to_response::<axum::body::Body>().status(), 500);
    assert_eq!(counts(pool.admission()), (0, 0));
}

fn app(pool: &Pool) -> Router {
    let pool = pool.clone();
    let handler = async move || {
        let _connection =
            connect(&pool).await.map_err(|it| it.to_response::<axum::body::Body>())?;
        sleep(secs(0.5)).await;
        Ok::<_, axum::response::Response>(())
    };
    Router::new().route("/", get(handler))
}

#[tokio::test(start_paused = true)]
async fn a_rejection_in_a_handler_is_answered_as_the_layers_own() {
    let (pool, admission) = (pool(4), Admission::auto());
    let answer = async |app: &Router, headers| {
        let response = app.clone().oneshot(request("acme", headers)).await.unwrap();
        (response.status(), response.headers().clone(), text(response).await)
    };
    let plain = app(&pool).layer(door(&admission));
    for headers in [&[][..], &[("content-type", "application/grpc")]] {
        admission.set_override("acme", Override::block());
        let at_the_door = answer(&plain, headers).await;
        admission.remove_override("acme");
        pool.admission().set_override("acme", Override::block());
        assert_eq!(answer(&plain, headers).await, at_the_door);
    }
}

#[tokio::test(start_paused = true)]
async fn waits_for_the_pool_are_no_evidence_for_auto_and_show_to_the_operator() {
    let metrics = Metrics::install();
    let (pool, admission) = (pool(16), Admission::auto());
    let app = app(&pool).layer(door(&admission));
    for (count, pause) in [(100, 0.1), (800, 0.0125)] {
        for _ in 0..count {
            tokio::spawn(app.clone().oneshot(request("noisy", &[])));
            sleep(secs(pause)).await;
        }
    }
    settle().await;
    let (snapshot, waiting) = (admission.snapshot(), counts(pool.admission()).1);
    assert!(snapshot.partitions()[0].episodes().is_empty() && snapshot.queued() == 0);
    assert!(waiting > 300);

    pool.admission().refresh_metrics();
    assert_eq!(metrics.sum("queued", &["admission=pool"]), waiting as f64);
    let page = StatusService::new(admission).include(pool.admission());
    let json = page.oneshot(http::Request::get("/?format=json").body(()).unwrap()).await.unwrap();
    let json: serde_json::Value = serde_json::from_str(&text(json).await).unwrap();
    let shown = &json["partitions"][1];
    assert_eq!((&shown["name"], &shown["queued"]), (&"pool/default".into(), &waiting.into()));
}

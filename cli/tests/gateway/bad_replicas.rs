//! The gateway before engines that fail or hang.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

use axum::{Router, body::Body, routing::post};
use futures::{StreamExt, stream};
use http::StatusCode;
use http_body_util::BodyExt;
use tokio::time::{Instant, sleep};

use crate::client::text;
use crate::error_of;
use crate::gateway::{CHAT, Gateway, ask, engine, long_stream, serve, short};
use crate::support::{counts, eventually, secs};

#[derive(Default)]
struct Broken {
    calls: AtomicUsize,
    is_mended: AtomicBool,
}

async fn broken() -> (SocketAddr, Arc<Broken>) {
    let state = Arc::<Broken>::default();
    let seen = state.clone();
    let answer = async move || {
        seen.calls.fetch_add(1, Relaxed);
        if seen.is_mended.load(Relaxed) {
            StatusCode::OK
        } else {
            StatusCode::INTERNAL_SERVER_ERROR
        }
    };
    (serve(Router::new().route(CHAT, post(answer))).await, state)
}

#[tokio::test]
async fn a_replica_that_fails_at_once_is_ejected_until_it_recovers() {
    let (address, replica) = broken().await;
    let gateway = Gateway::start(&[address, engine().await], "").await;
    let one = async |_| {
        let response = ask(gateway.api, "sk-a", short()).await;
        assert_eq!(response.status(), 200);
        text(response).await;
    };
    stream::iter(0..100).for_each_concurrent(4, one).await;
    assert!(replica.calls.swap(0, Relaxed) < 15);

    replica.is_mended.store(true, Relaxed);
    let start = Instant::now();
    while replica.calls.load(Relaxed) < 10 {
        assert!(start.elapsed() < secs(40.0), "it was never taken back");
        one(0).await;
    }
}

#[tokio::test]
async fn the_last_replica_is_never_ejected() {
    let (address, replica) = broken().await;
    let gateway = Gateway::start(&[address], "").await;
    for _ in 0..10 {
        assert_eq!(ask(gateway.api, "sk-a", short()).await.status(), 500);
    }
    replica.is_mended.store(true, Relaxed);
    assert_eq!(ask(gateway.api, "sk-a", short()).await.status(), 200);
}

#[tokio::test]
async fn a_replica_that_hangs_loses_its_requests_and_then_its_place() {
    let timeouts = "response_timeout_seconds = 1\nframe_timeout_seconds = 1";
    let silent = serve(Router::new().route(CHAT, post(std::future::pending::<()>))).await;
    let stalls = async || {
        Body::from_stream(stream::iter([Ok::<_, String>("data: {}\n\n")]).chain(stream::pending()))
    };
    let stalling = serve(Router::new().route(CHAT, post(stalls))).await;

    let gateway = Gateway::start(&[stalling], timeouts).await;
    assert!(ask(gateway.api, "sk-a", long_stream()).await.into_body().collect().await.is_err());
    eventually("the slot is free", || counts(&gateway.admission) == (0, 0)).await;

    let gateway = Gateway::start(&[silent, engine().await], timeouts).await;
    for _ in 0..3 {
        let (status, code, _) = error_of(ask(gateway.api, "sk-a", short()).await).await;
        assert_eq!((status, code.as_str()), (504, "upstream_timeout"));
    }
    sleep(secs(0.01)).await;
    assert_eq!(ask(gateway.api, "sk-a", short()).await.status(), 200);
}

#[tokio::test]
async fn a_replica_that_answers_503_is_busy_and_stays_in() {
    let calls = Arc::new(AtomicUsize::new(0));
    let seen = calls.clone();
    let full = post(async move || (seen.fetch_add(1, Relaxed), StatusCode::SERVICE_UNAVAILABLE).1);
    let full = serve(Router::new().route(CHAT, full)).await;
    let gateway = Gateway::start(&[full, engine().await], "").await;
    for _ in 0..10 {
        let response = ask(gateway.api, "sk-a", short()).await;
        assert_eq!(response.status(), 200);
        text(response).await;
    }
    assert_eq!(calls.load(Relaxed), 10);

    let gateway = Gateway::start(&[full], "").await;
    let (status, code, _) = error_of(ask(gateway.api, "sk-a", short()).await).await;
    assert_eq!((status, code.as_str()), (429, "upstream_full"));
}

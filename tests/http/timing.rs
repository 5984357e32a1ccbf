//! What one request shows of its wait, and the deadlines and subtypes of RPC protocols.

use axum::{Extension, Router, routing::get};
use tower::ServiceExt;
use tower_fair_admission::{Meter, TenantPolicy, Ticket};
use tower_http::trace::TraceLayer;
use tracing::field::Empty;

use crate::client::text;
use crate::support::{Log, admission, policy, secs};
use crate::{layer, request};

#[tokio::test(start_paused = true)]
async fn the_wait_shows_in_the_handler_the_header_and_the_span() {
    let (log, bulk_only) =
        (Log::of_this_thread(), TenantPolicy::new().max_class("bulk".parse().unwrap()));
    let admission = admission(policy(1).queue_timeout(secs(1.0)).default_tenant(bulk_only));
    let handler = async |Extension(meter): Extension<Meter>| {
        ([("server-timing", "db;dur=1")], format!("{:?}", meter.waited()))
    };
    let span = |_: &axum::extract::Request| {
        tracing::info_span!(
            "request",
            admission.outcome = Empty,
            admission.wait_ms = Empty,
            admission.class = Empty
        )
    };
    let app = Router::new()
        .route("/", get(handler))
        .layer(layer(&admission).server_timing().record_in_span())
        .layer(TraceLayer::new_for_http().make_span_with(span));
    let behind = async |seconds| {
        let blocker = admission.try_acquire(Ticket::new("blocker")).unwrap();
        let response = tokio::spawn(app.clone().oneshot(request(&[])));
        tokio::time::sleep(secs(seconds)).await;
        drop(blocker);
        response.await.unwrap().unwrap()
    };

    let response = behind(0.25).await;
    assert_eq!(
        Vec::from_iter(response.headers().get_all("server-timing")),
        ["db;dur=1", "queue;dur=250"]
    );
    assert_eq!(text(response).await, "250ms");
    assert_eq!(behind(2.0).await.headers()["server-timing"], "queue;dur=1000");
    for fields in [
        r#"outcome="admitted" admission.wait_ms=250.0"#,
        r#"outcome="timed_out" admission.wait_ms=1000.0"#,
    ] {
        assert_eq!(
            log.lines_with(&[fields, r#"admission.class="bulk"}"#, "finished"]),
            1,
            "{}",
            log.text()
        );
    }

    let plain = Router::new().route("/", get(async || ())).layer(layer(&admission));
    assert!(!plain.oneshot(request(&[])).await.unwrap().headers().contains_key("server-timing"));
}

#[tokio::test(start_paused = true)]
async fn a_connect_deadline_bounds_the_wait_and_a_malformed_one_does_not() {
    let app = Router::new()
        .route("/", get(async || ()))
        .layer(layer(&admission(policy(0).queue_timeout(secs(9.0)))));
    for (header, wait) in [
        ("250", 0.25),
        ("9999999999", 9.0),
        ("+250", 9.0),
        ("2.5", 9.0),
        ("", 9.0),
        ("00000000250", 9.0),
    ] {
        let start = tokio::time::Instant::now();
        let response =
            app.clone().oneshot(request(&[("connect-timeout-ms", header)])).await.unwrap();
        assert_eq!((response.status().as_u16(), start.elapsed()), (503, secs(wait)), "{header}");
    }
}

#[tokio::test]
async fn a_grpc_rejection_keeps_the_subtype() {
    let app = Router::new()
        .route("/", get(async || ()))
        .layer(layer(&admission(policy(0).queue_budget(0))));
    for content_type in
        ["application/grpc", "application/grpc+json", "application/grpc-web-text+proto"]
    {
        let response =
            app.clone().oneshot(request(&[("content-type", content_type)])).await.unwrap();
        assert_eq!(
            [&response.headers()["content-type"], &response.headers()["grpc-status"]],
            [content_type, "8"]
        );
    }
}

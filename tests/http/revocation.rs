//! Preemption and the idle timeout, through the layer.

use std::convert::Infallible;

use axum::{Router, body::Body, routing::get};
use futures::StreamExt;
use http_body_util::BodyExt;
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep};
use tower::ServiceExt;
use tower_fair_admission::{Class, Reason, Rejection, Ticket};

use crate::support::{admission, counts, policy, secs, settle};
use crate::{layer, request};

#[tokio::test(start_paused = true)]
async fn a_client_that_stops_reading_loses_its_slot_and_a_slow_stream_never_does() {
    let admission = admission(policy(2).idle_timeout(secs(30.0)));
    let frames = || {
        futures::stream::iter(0..180)
            .then(async |_| sleep(secs(20.0)).await)
            .map(|()| Ok::<_, Infallible>("frame"))
    };
    let app = Router::new()
        .route("/", get(async move || Body::from_stream(frames())))
        .layer(layer(&admission));
    let mut stalled = app.clone().oneshot(request(&[])).await.unwrap().into_body();
    let slow = tokio::spawn(app.oneshot(request(&[])).await.unwrap().into_body().collect());

    stalled.frame().await.unwrap().unwrap();
    let last_read = Instant::now();
    let _next = admission.acquire(Ticket::new("next")).await.unwrap();
    assert_eq!(last_read.elapsed(), secs(30.0));
    let error = stalled.frame().await.unwrap().unwrap_err().into_inner();
    assert_eq!(error.downcast::<Rejection>().unwrap().reason(), Reason::Idle);
    assert_eq!(slow.await.unwrap().unwrap().to_bytes().len(), 180 * "frame".len());
    assert_eq!(counts(&admission), (1, 0));
}

#[tokio::test(start_paused = true)]
async fn a_preempted_handler_is_dropped_and_answered_with_503_but_a_stream_is_safe() {
    let admission = admission(policy(2).preemption(Class::System));
    let (alive, mut handler_dropped) = mpsc::channel::<()>(1);
    let never = async move || {
        let _alive = alive;
        std::future::pending::<()>().await;
    };
    let working = tokio::spawn(
        Router::new().route("/", get(never)).layer(layer(&admission)).oneshot(request(&[])),
    );
    settle().await;
    let streaming = Router::new()
        .route("/", get(async || "unread"))
        .layer(layer(&admission))
        .oneshot(request(&[]))
        .await
        .unwrap();

    let _urgent = [(); 2].map(|()| admission.acquire(Ticket::new("urgent").class(Class::System)));
    let response = working.await.unwrap().unwrap();
    assert!(response.status() == 503 && response.headers().contains_key("retry-after"));
    assert_eq!((handler_dropped.recv().await, counts(&admission)), (None, (2, 1)));
    assert_eq!(crate::client::text(streaming).await, "unread");
}

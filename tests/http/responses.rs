//! Rejections, refunds and the meter.

use axum::extract::Request;
use axum::{Extension, Router, http::StatusCode, routing::get};
use http::{HeaderName, Response};
use hyper::body::Body;
use tower::ServiceExt;
use tower_fair_admission::{
    Admission, Charge, Class, FairAdmissionLayer, Meter, Override, PartitionPolicy, Policy, Reason,
    Refund, Rejection, Ticket,
};

use crate::client::text;
use crate::support::{Metrics, admission, counts, policy, secs, settle};
use crate::{layer, request};

/// The response to a request that is rejected for `reason`.
async fn rejected(reason: Reason, headers: &[(&str, &str)]) -> Response<axum::body::Body> {
    let policy = Policy::builder()
        .partition("pool", PartitionPolicy::new(0))
        .refuse_unknown_partitions(true);
    let admission = admission(policy.queue_budget(1).max_queued_requests_per_tenant(1));
    if reason == Reason::Blocked {
        admission.set_override("acme", Override::block());
    }
    let ticket = match reason {
        Reason::Refused => None,
        Reason::UnknownPartition => Some(Ticket::new("acme").partition("unknown")),
        _ => Some(Ticket::new("acme")),
    };
    let _before = match reason {
        Reason::TenantQueueFull => Some(admission.acquire(Ticket::new("acme"))),
        Reason::QueueFull => Some(admission.acquire(Ticket::new("rival"))),
        _ => None,
    };
    let layer = FairAdmissionLayer::new(admission.clone(), move |_: &Request| ticket.clone());
    let response = tokio::spawn(
        Router::new().route("/", get(async || ())).layer(layer.http()).oneshot(request(headers)),
    );
    settle().await;
    let _after = (reason == Reason::Displaced)
        .then(|| admission.acquire(Ticket::new("urgent").class(Class::System)));
    if reason == Reason::Closed {
        admission.close();
    }
    let response = response.await.unwrap().unwrap();
    assert_eq!(response.extensions().get::<Rejection>().unwrap().reason(), reason);
    response
}

const STATUSES: [(Reason, &str, u16, &str); 8] = [
    (Reason::Blocked, "blocked", 403, "7"),
    (Reason::TenantQueueFull, "tenant_queue_full", 429, "8"),
    (Reason::QueueFull, "queue_full", 429, "8"),
    (Reason::Displaced, "displaced", 429, "8"),
    (Reason::TimedOut, "timed_out", 503, "14"),
    (Reason::Closed, "closed", 503, "14"),
    (Reason::Refused, "refused", 403, "7"),
    (Reason::UnknownPartition, "unknown_partition", 400, "3"),
];

fn advice<B>(response: &Response<B>, header: &str) -> (Option<u128>, u128) {
    let given =
        response.headers().get(header).map(|value| value.to_str().unwrap().parse().unwrap());
    (given, response.extensions().get::<Rejection>().unwrap().retry_after().as_millis())
}

#[tokio::test(start_paused = true)]
async fn each_reason_has_its_status_code_and_advice() {
    for (reason, code, status, _) in STATUSES {
        let response = rejected(reason, &[("content-type", "application/json")]).await;
        assert_eq!(
            (response.status().as_u16(), response.headers()["content-type"].to_str().unwrap()),
            (status, "application/problem+json")
        );
        let (retry_after, millis) = advice(&response, "retry-after");
        assert_eq!(retry_after, (status > 403).then_some(millis.div_ceil(1000)));
        let length = response.body().size_hint().exact();
        let body = text(response).await;
        assert_eq!(length, Some(body.len() as u64));
        let problem: serde_json::Value = serde_json::from_str(&body).unwrap();
        assert_eq!(
            (&problem["code"], &problem["status"], &problem["detail"]),
            (&code.into(), &status.into(), &reason.to_string().into())
        );
    }
}

#[tokio::test(start_paused = true)]
async fn grpc_requests_get_a_trailers_only_status() {
    for (reason, code, http_status, status) in STATUSES {
        let response =
            rejected(reason, &[("content-type", "application/grpc+proto"), ("grpc-timeout", "1H")])
                .await;
        assert!(response.status() == 200 && response.body().is_end_stream());
        let headers =
            ["content-type", "grpc-status", "grpc-message"].map(|name| &response.headers()[name]);
        assert_eq!(headers, ["application/grpc+proto", status, code]);
        let (pushback, millis) = advice(&response, "grpc-retry-pushback-ms");
        assert_eq!(pushback, (http_status > 403).then_some(millis));
    }
    for web in ["application/grpc-web", "application/grpc-web-text"] {
        assert_eq!(
            rejected(Reason::Closed, &[("content-type", web)]).await.headers()["content-type"],
            web
        );
    }
}

#[tokio::test(start_paused = true)]
async fn the_grpc_deadline_bounds_the_wait() {
    let start = tokio::time::Instant::now();
    let response = rejected(
        Reason::TimedOut,
        &[("content-type", "application/grpc"), ("grpc-timeout", "250m")],
    )
    .await;
    assert_eq!(
        (start.elapsed(), response.headers()["grpc-status"].to_str().unwrap()),
        (secs(0.25), "4")
    );
}

#[tokio::test]
async fn users_can_replace_the_response() {
    let layer = layer(&admission(policy(0).queue_budget(0)))
        .on_rejection(|rejection, response| response.map(|_| rejection.tenant().to_owned().into()));
    let response = Router::new()
        .route("/", get(async || ()))
        .layer(layer)
        .oneshot(request(&[]))
        .await
        .unwrap();
    assert_eq!((response.status().as_u16(), text(response).await.as_str()), (429, "acme"));
}

const MARKER: HeaderName = HeaderName::from_static("x-local-refusal");

async fn refunds_and_cost<H: axum::handler::Handler<T, ()>, T: 'static>(
    handler: H,
    headers: &[(&str, &str)],
) -> [f64; 2] {
    let metrics = Metrics::install();
    let app = Router::new()
        .route("/", get(handler))
        .layer(layer(&admission(policy(1).charge(Charge::Cost))).refund_header(MARKER));
    let response = app.oneshot(request(headers)).await.unwrap();
    assert!(
        !response.headers().contains_key(MARKER) && response.extensions().get::<Refund>().is_none()
    );
    drop(response);
    ["refunds_total", "settled_cost_total"].map(|name| metrics.sum(name, &[]))
}

#[tokio::test]
async fn a_marked_refusal_is_refunded_and_its_marker_stripped() {
    const REFUSED: StatusCode = StatusCode::TOO_MANY_REQUESTS;
    assert_eq!(
        refunds_and_cost(async || (REFUSED, Extension(Refund::new()), "no"), &[]).await,
        [1.0, 0.0]
    );
    assert_eq!(refunds_and_cost(async || (REFUSED, [(MARKER, "1")]), &[]).await, [1.0, 0.0]);
    assert_eq!(
        refunds_and_cost(async || (REFUSED, Extension(Refund::new()), [(MARKER, "1")]), &[]).await,
        [1.0, 0.0]
    );
    assert_eq!(refunds_and_cost(async || REFUSED, &[]).await, [0.0, 1.0]);
}

#[tokio::test]
async fn a_client_cannot_have_the_marker_echoed() {
    let echo = async |request: Request| request.headers().clone();
    assert_eq!(
        refunds_and_cost(echo, &[(MARKER.as_str(), "1"), (MARKER.as_str(), "2")]).await,
        [0.0, 1.0]
    );
}

#[tokio::test]
async fn a_handler_can_meter_its_request() {
    let handler = async |Extension(meter): Extension<Meter>| meter.add(70);
    assert_eq!(refunds_and_cost(handler, &[]).await, [0.0, 70.0]);
}

#[tokio::test(start_paused = true)]
async fn a_guard_keeps_the_slot_when_the_client_hangs_up() {
    let admission: Admission = admission(policy(1));
    let handler = async |Extension(meter): Extension<Meter>| {
        let guard = meter.guard();
        let query = tokio::spawn(async move {
            tokio::time::sleep(secs(60.0)).await;
            drop(guard);
        });
        query.await.unwrap();
    };
    let app = Router::new().route("/", get(handler)).layer(layer(&admission));
    tokio::time::timeout(secs(1.0), app.oneshot(request(&[]))).await.unwrap_err();
    assert_eq!(counts(&admission), (1, 0));
    tokio::time::sleep(secs(60.0)).await;
    assert_eq!(counts(&admission), (0, 0));
}

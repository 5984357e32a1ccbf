//! Connect's errors, and the deadline that the inner service is told.

use std::convert::Infallible;

use axum::body::Body;
use http::{Request, Response};
use http_body_util::BodyExt;
use serde_json::Value;
use tokio::time::sleep;
use tower::{Layer, ServiceExt, service_fn};
use tower_fair_admission::{Admission, Ticket};

use crate::support::{admission, policy, secs};
use crate::{layer, request};

/// The inner service answers with the request's headers.
async fn echo(admission: &Admission, request: Request<Body>) -> Response<Vec<u8>> {
    let inner = service_fn(async |request: Request<Body>| {
        let mut response = Response::new(Body::empty());
        *response.headers_mut() = request.into_parts().0.headers;
        Ok::<_, Infallible>(response)
    });
    let (head, body) = layer(admission).layer(inner).oneshot(request).await.unwrap().into_parts();
    Response::from_parts(head, body.collect().await.unwrap().to_bytes().into())
}

#[tokio::test(start_paused = true)]
async fn a_connect_request_is_rejected_in_connects_form() {
    const UNARY: (&str, &str) = ("connect-protocol-version", "1");
    let (full, paused) = (admission(policy(0).queue_budget(0)), admission(policy(0)));
    let mut get = request(&[]);
    *get.uri_mut() = "/a.B/C?encoding=json&connect=v1".parse().unwrap();
    for (admission, request, status, code) in [
        (&full, request(&[UNARY]), 429, "resource_exhausted"),
        (&full, get, 429, "resource_exhausted"),
        (&paused, request(&[UNARY, ("connect-timeout-ms", "50")]), 504, "deadline_exceeded"),
    ] {
        let response = echo(admission, request).await;
        let error: Value = serde_json::from_slice(response.body()).unwrap();
        assert_eq!((response.status().as_u16(), error["code"].as_str()), (status, Some(code)));
        assert!(
            response.headers()["content-type"] == "application/json"
                && error["message"].is_string()
        );
    }

    let response =
        echo(&full, request(&[UNARY, ("content-type", "application/connect+proto")])).await;
    assert!(
        response.status() == 200
            && response.headers()["content-type"] == "application/connect+proto"
    );
    let (envelope, message) = response.body().split_at(5);
    assert_eq!(envelope, [2, 0, 0, 0, message.len() as u8]);
    assert_eq!(
        serde_json::from_slice::<Value>(message).unwrap()["error"]["code"],
        "resource_exhausted"
    );
}

#[tokio::test(start_paused = true)]
async fn the_time_in_the_queue_is_taken_off_the_timeout() {
    for (name, given, wait, sent) in [
        ("grpc-timeout", "1S", 0.4, "600m"),
        ("grpc-timeout", "1S", 0.0, "1S"),
        ("grpc-timeout", "99999999H", 4.0, "99999999S"),
        ("connect-timeout-ms", "10000", 4.0, "6000"),
        ("x-envoy-expected-rq-timeout-ms", "100", 0.04, "60"),
    ] {
        let admission = admission(policy(1));
        let blocker = (wait > 0.0).then(|| admission.try_acquire(Ticket::new("blocker")));
        let request = request(&[("content-type", "application/grpc"), (name, given)]);
        let release = async { (sleep(secs(wait)).await, drop(blocker)) };
        assert_eq!(tokio::join!(echo(&admission, request), release).0.headers()[name], sent);
    }
}

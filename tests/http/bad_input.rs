//! No header can cause a panic, a hang or a leak.

use axum::{Router, body::Body, routing::get};
use http::{HeaderName, HeaderValue, Request};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;
use tower::ServiceExt;
use tower_fair_admission::{FairAdmissionLayer, PartitionPolicy, Policy};

use crate::extractors::everything;
use crate::support::{admission, counts, for_all, paused_runtime, secs};

const HEADERS: [&str; 10] = [
    "x-tenant",
    "class",
    "partition",
    "profile",
    "group",
    "tier",
    "cost",
    "content-type",
    "grpc-timeout",
    "refund",
];

fn value() -> impl Strategy<Value = HeaderValue> {
    let known = [
        "",
        " ",
        "0",
        "NaN",
        "-1",
        "18446744073709551615",
        "1e999",
        "system",
        "application/grpc",
        "99999999H",
        "0n",
    ];
    let bytes = prop_oneof![
        3 => select(known.to_vec()).prop_map(|text| text.as_bytes().to_vec()),
        1 => select(&[b'9', b' ', b'x', 0xff]).prop_map(|byte| vec![byte; 65_536]),
        1 => vec(0x20..=0xffu8, 0..50),
    ];
    bytes.prop_filter_map("not a header value", |bytes| HeaderValue::from_bytes(&bytes).ok())
}

#[test]
fn any_headers_get_a_response() {
    // Each header is missing, given once, or repeated.
    let request = vec(prop_oneof![1 => vec(value(), 0..=2), 2 => vec(value(), 1)], HEADERS.len());
    for_all(vec(request, 1..8), |requests| {
        paused_runtime().block_on(async {
            let admission = admission(
                Policy::builder().partition("pool", PartitionPolicy::new(1)).queue_budget(3),
            );
            let layer = FairAdmissionLayer::new(admission.clone(), everything())
                .http()
                .refund_header(HeaderName::from_static("refund"));
            let app = Router::new()
                .route("/", get(async || tokio::time::sleep(secs(20.0)).await))
                .layer(layer);
            let responses = requests.into_iter().map(|values| {
                let mut request = Request::new(Body::empty());
                for (name, values) in HEADERS.into_iter().zip(values) {
                    values
                        .into_iter()
                        .for_each(|value| _ = request.headers_mut().append(name, value));
                }
                app.clone().oneshot(request)
            });
            for response in tokio::time::timeout(secs(60.0), futures::future::join_all(responses))
                .await
                .unwrap()
            {
                assert!([200, 403, 429, 503].contains(&response.unwrap().status().as_u16()));
            }
            assert_eq!(counts(&admission), (0, 0));
        });
    });
}

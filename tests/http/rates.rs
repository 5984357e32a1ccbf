//! Rates in responses: the ones that the layer writes, and an upstream's.

use std::convert::Infallible;

use axum::{Router, routing::get};
use http::{HeaderMap, HeaderName, Response, StatusCode};
use http_body_util::{BodyExt, Empty};
use tower::{Layer, ServiceExt, service_fn};
use tower_fair_admission::{Pushback, TenantPolicy, Ticket};

use crate::support::{admission, policy, secs};
use crate::{layer, request};

fn headers(pairs: &[(&'static str, &str)]) -> HeaderMap {
    pairs
        .iter()
        .map(|&(name, value)| (HeaderName::from_static(name), value.parse().unwrap()))
        .collect()
}

#[tokio::test(start_paused = true)]
async fn responses_give_the_tenants_quota_and_the_true_time_to_retry() {
    let plan = TenantPolicy::new()
        .request_rate("2/h".parse().unwrap())
        .cost_rate("5/100ms".parse().unwrap());
    let layer = layer(&admission(policy(9).queue_timeout(secs(30.0)).default_tenant(plan)))
        .rate_limit_headers();
    #[cfg(feature = "llm")]
    let layer = layer.openai_rate_limit_headers();
    let app = Router::new().route("/", get(async || ())).layer(layer);
    for (status, left, reset) in [(200, 1, 1800), (200, 0, 3600), (429, 0, 3600)] {
        let response = app.clone().oneshot(request(&[])).await.unwrap();
        let all = |name| {
            Vec::from_iter(response.headers().get_all(name).iter().map(|it| it.to_str().unwrap()))
                .join(", ")
        };
        assert_eq!(response.status(), status);
        assert_eq!(all("ratelimit-policy"), r#""requests";q=2;w=3600, "cost";q=50;w=1;qu="cost""#);
        assert_eq!(
            all("ratelimit"),
            format!(r#""requests";r={left};t=1800, "cost";r={};t=1"#, left + 3)
        );
        assert_eq!(all("retry-after"), if status == 429 { "1800" } else { "" });
        #[cfg(feature = "llm")]
        assert_eq!(
            [
                "x-ratelimit-limit-tokens",
                "x-ratelimit-remaining-requests",
                "x-ratelimit-reset-requests"
            ]
            .map(all),
            ["5".into(), left.to_string(), format!("{reset}s")]
        );
    }
    let grpc = app.oneshot(request(&[("content-type", "application/grpc")])).await.unwrap();
    assert_eq!(
        [&grpc.headers()["grpc-status"], &grpc.headers()["grpc-retry-pushback-ms"]],
        ["8", "1800000"]
    );
}

#[test]
fn an_upstreams_delay_is_read_in_every_form() {
    const NOW: (&str, &str) = ("date", "Sun, 06 Nov 1994 08:49:37 GMT");
    const LATER: (&str, &str) = ("date", "Wed, 18 May 2033 03:33:20 GMT");
    const RESET: &str = "x-ratelimit-reset";
    for (status, given, expected) in [
        (429, &[("retry-after", "2")][..], Some(Some(2.0))),
        (429, &[("retry-after", "2"), ("retry-after-ms", "1500.0")], Some(Some(1.5))),
        (503, &[("retry-after", "Sun, 06 Nov 1994 08:50:00 GMT"), NOW], Some(Some(23.0))),
        (429, &[("retry-after", "Sun, 06 Nov 1994 08:50:00 GMT")], Some(None)),
        (429, &[("retry-after", "-5"), ("retry-after-ms", "NaN")], Some(None)),
        (429, &[], Some(None)),
        (503, &[], None),
        (403, &[("retry-after", "60")], Some(Some(60.0))),
        (529, &[("retry-after", "60")], Some(Some(60.0))),
        (403, &[], None),
        (403, &[(RESET, "2000000060"), ("x-ratelimit-remaining", "0"), LATER], Some(Some(60.0))),
        (403, &[(RESET, "2000000060"), ("x-ratelimit-remaining", "7"), LATER], None),
        (429, &[(RESET, "2000000060000"), LATER], Some(Some(60.0))),
        (429, &[("ratelimit-reset", "30")], Some(Some(30.0))),
        (429, &[("ratelimit", r#""a";r=5;t=99, "b";r=0;t=9"#)], Some(Some(9.0))),
        (429, &[("ratelimit", "limit=10, remaining=0, reset=5")], Some(Some(5.0))),
        (
            429,
            &[("x-ratelimit-reset-tokens", "1.5s"), ("x-ratelimit-remaining-tokens", "9")],
            Some(Some(1.5)),
        ),
        (
            429,
            &[
                ("x-ratelimit-reset-tokens", "20ms"),
                ("x-ratelimit-reset-requests", "6m0s"),
                ("x-ratelimit-remaining-requests", "0"),
            ],
            Some(Some(360.0)),
        ),
        (
            429,
            &[("anthropic-ratelimit-tokens-reset", "1994-11-06T08:50:00Z"), NOW],
            Some(Some(23.0)),
        ),
        (429, &[(RESET, "1e300"), ("ratelimit", ";t=;r"), ("ratelimit-reset", "-1")], Some(None)),
        (200, &[("retry-after", "2")], None),
        (200, &[("grpc-status", "14"), ("grpc-retry-pushback-ms", "250")], Some(Some(0.25))),
        (200, &[("grpc-status", "8"), ("grpc-retry-pushback-ms", "-1")], Some(None)),
        (200, &[("grpc-status", "14")], None),
    ] {
        let pushback = Pushback::of(StatusCode::from_u16(status).unwrap(), &headers(given));
        assert_eq!(
            pushback.map(Pushback::delay),
            expected.map(|delay| delay.map(secs)),
            "{status} {given:?}"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_layer_around_a_client_pauses_only_if_asked_and_never_beyond_the_cap() {
    let absurd = headers(&[("retry-after", &"9".repeat(40))]);
    let trailers = headers(&[("grpc-status", "8"), ("grpc-retry-pushback-ms", "7000")]);
    for (option, (status, head, trailers), expected) in [
        (0, (429, absurd.clone(), None), [0.0, 0.0]),
        (1, (429, absurd.clone(), None), [300.0, 300.0]),
        (2, (429, absurd, None), [300.0, 0.0]),
        (1, (200, HeaderMap::new(), Some(trailers)), [7.0, 7.0]),
    ] {
        let admission = admission(policy(9));
        let layers = [
            layer(&admission),
            layer(&admission).follow_pushback(),
            layer(&admission).follow_pushback_per_tenant(),
        ];
        let client = layers[option].layer(service_fn(async |_| {
            let mut response = Response::new(
                Empty::<hyper::body::Bytes>::new()
                    .with_trailers(std::future::ready(trailers.clone().map(Ok))),
            );
            (*response.status_mut(), *response.headers_mut()) =
                (status.try_into().unwrap(), head.clone());
            Ok::<_, Infallible>(response)
        }));
        let response = client.oneshot(request(&[])).await.unwrap();
        assert_eq!(response.status(), status);
        response.into_body().collect().await.unwrap();
        let wait = |tenant| {
            admission
                .try_acquire(Ticket::new(tenant))
                .map_or_else(|it| it.retry_after(), |_| secs(0.0))
        };
        assert_eq!(["acme", "other"].map(wait), expected.map(secs));
    }
}

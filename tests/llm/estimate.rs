//! `EstimateLayer`, and the shape of rejections.

use std::convert::Infallible;
use std::future::pending;

use axum::body::{Body, Bytes};
use futures::{FutureExt, StreamExt, stream};
use http::{HeaderMap, Request, Response};
use http_body_util::BodyExt;
use proptest::prelude::*;
use tower::{Layer, ServiceExt, service_fn};
use tower_fair_admission::llm::{BufferedBody, Estimate, EstimateLayer, openai_rejection};
use tower_fair_admission::{ExtensionExtractor, FairAdmissionLayer, ResponseBody, Ticket};

use crate::support::{Metrics, admission, for_all, policy};
use crate::{chunked, error_of};

fn layer() -> EstimateLayer {
    EstimateLayer::new(|model, ticket| {
        (model == "m").then(|| ticket.partition("pool").profile(model))
    })
}

fn post<B>(tenant: &str, body: B) -> Request<B> {
    Request::post("/").extension(Ticket::new(tenant)).body(body).unwrap()
}

/// The inner service sends the request back.
async fn send(
    layer: &EstimateLayer,
    request: Request<Body>,
) -> Response<ResponseBody<BufferedBody>> {
    let echo = service_fn(async |request: Request<BufferedBody>| {
        let (head, body) = request.into_parts();
        let mut response = Response::new(body);
        *response.extensions_mut() = head.extensions;
        Ok::<_, Infallible>(response)
    });
    layer.layer(echo).oneshot(request).await.unwrap()
}

#[tokio::test]
async fn it_completes_the_ticket_and_passes_the_body_on_unchanged() {
    let json = "\u{feff} {\"messages\": [{\"content\": \"é\\\"model\\\":\"}],\r\n\"mod\\u0065l\":\"m\", \"max_tokens\": 1000}";
    let trailers = HeaderMap::from_iter([("x-sum".parse().unwrap(), 7.into())]);
    let body = chunked(json.as_bytes().chunks(3))
        .with_trailers(std::future::ready(Some(Ok(trailers.clone()))));
    let response =
        send(&layer().input_price(2).output_price(5), post("acme", Body::new(body))).await;

    let cost = 2 * json.len().div_ceil(4) as u64 + 5 * 1000;
    assert_eq!(
        response.extensions().get(),
        Some(&Ticket::new("acme").partition("pool").profile("m").cost(cost))
    );
    assert_eq!(response.extensions().get::<Estimate>().unwrap().model(), "m");
    let received = response.into_body().collect().await.unwrap();
    assert_eq!(received.trailers(), Some(&trailers));
    assert_eq!(received.to_bytes(), json);
}

#[tokio::test]
async fn what_a_client_declares_can_only_raise_its_estimate() {
    let layer = layer().input_price(0).expected_output_tokens(100);
    for (declared, output) in [
        (r#""stream": true"#, 100),
        (r#""max_tokens": 1, "n": 0"#, 100),
        (r#""max_tokens": -1, "n_predict": null, "n": [], "prompt": []"#, 100),
        (r#""max_tokens": 5000, "max_completion_tokens": 1"#, 5000),
        (r#""max_completion_tokens": "700""#, 700),
        (r#""max_output_tokens": 2e3"#, 2000),
        (r#""n_predict": 300, "n": 2, "best_of": 3"#, 900),
        (r#""prompt": ["a", "b"], "n": 2"#, 400),
        (r#""prompt": [ [1], [2], [3] ]"#, 300),
        (r#""prompt": [1, 2, 3]"#, 100),
        (r#""max_tokens": 1e999, "n": 1e30"#, 65_536),
    ] {
        let response =
            send(&layer, post("acme", format!(r#"{{"model": "m", {declared}}}"#).into())).await;
        assert_eq!(response.extensions().get::<Estimate>().unwrap().cost(), output, "{declared}");
    }
}

#[tokio::test]
async fn bad_requests_get_an_error_that_names_the_cause() {
    let metrics = Metrics::install();
    let long_name = format!(r#"{{"model": "{}"}}"#, "é".repeat(100_000));
    for (body, status, cause) in [
        ("", 400, "expected a JSON object"),
        (r#"["m"]"#, 400, "expected a JSON object"),
        (r#"{"model": "m",}"#, 400, "trailing comma at line 1 column 15"),
        (r#"{"model": "m"} {}"#, 400, "trailing characters"),
        (r#"{"messages": []}"#, 400, "missing field `model`"),
        (r#"{"model": 7}"#, 400, "expected a string"),
        (r#"{"model": "m", "model": "large"}"#, 400, "duplicate field `model`"),
        (r#"{"model": "\"}<b>"}"#, 404, "the model `\"}<b>` does not exist"),
        (&long_name, 404, "éé` does not exist"),
    ] {
        let response = send(&layer(), post("acme", body.to_owned().into())).await;
        assert_eq!(response.headers()["x-should-retry"], "false");
        let error = error_of(response).await;
        assert!(error.0 == status && error.2.contains(cause) && error.2.len() < 500, "{error:?}");
    }
    let broken = Body::from_stream(stream::iter([Ok("{"), Err("reset")]));
    assert_eq!(error_of(send(&layer(), post("acme", broken)).await).await.0, 400);
    let never_sent = Body::from_stream(stream::pending::<Result<Bytes, Infallible>>());
    assert_eq!(error_of(send(&layer(), Request::new(never_sent)).await).await.0, 401);
    assert_eq!(metrics.sum("llm_refused_total", &["code=model_not_found"]), 2.0);
    metrics.assert_documented();

    let get =
        Request::get("/v1/models").extension(Ticket::new("acme")).body(Body::empty()).unwrap();
    assert_eq!(send(&layer(), get).await.extensions().get(), Some(&Ticket::new("acme")));
}

fn json_of(bytes: usize) -> String {
    format!("{:bytes$}", r#"{"model":"m"}"#)
}

#[tokio::test]
async fn a_body_over_the_limit_is_refused_without_being_read_to_its_end() {
    let small = layer().max_body_bytes(100);
    assert_eq!(send(&small, post("acme", json_of(100).into())).await.status(), 200);
    assert_eq!(
        send(&small, post("acme", chunked([json_of(60), " ".repeat(40)]))).await.status(),
        200
    );
    let endless = Body::from_stream(stream::repeat(Ok::<_, Infallible>(" ")));
    let error = error_of(send(&small, post("acme", endless)).await).await;
    assert_eq!((error.0, error.2.as_str()), (413, "the request's body is over 100 bytes"));

    let too_long = Body::from(vec![0; (32 << 20) + 1]).inspect_frame(|_| panic!("it was read"));
    assert_eq!(send(&layer(), post("acme", Body::new(too_long))).await.status(), 413);
}

#[tokio::test]
async fn one_tenant_cannot_fill_the_buffer_and_room_comes_back() {
    let layer = layer().max_buffered_bytes(10_000);
    let mut held = Vec::new();
    let mut fill = async |tenant| loop {
        let response = send(&layer, post(tenant, json_of(1000).into())).await;
        if response.status() != 200 {
            assert_eq!(response.headers()["retry-after-ms"], "1000");
            assert_eq!(error_of(response).await.1, "buffer_full");
            return held.len();
        }
        held.push(response);
    };
    assert_eq!(
        [fill("a").await, fill("b").await, fill("c").await, fill("d").await, fill("e").await],
        [5, 8, 9, 10, 10]
    );
    held.clear();

    let stalled = Body::from_stream(
        stream::iter([Ok::<_, Infallible>(json_of(9000))]).chain(stream::once(pending())),
    );
    let mut upload = Box::pin(send(&layer, post("a", stalled)));
    assert!((&mut upload).now_or_never().is_none());
    assert_eq!(send(&layer, post("b", json_of(2000).into())).await.status(), 429);
    drop(upload);
    assert_eq!(send(&layer, post("a", json_of(10_000).into())).await.status(), 200);
}

#[test]
fn any_body_is_passed_on_whole_or_refused() {
    let nearly_json = r#"\{"model":"m"(,"(n|prompt|max_tokens|x)":([-0-9e.]{1,25}|"\PC{0,4}"|\[{1,300}|\["",\[\]\]))*\}"#;
    for_all(prop_oneof![any::<Vec<u8>>(), nearly_json.prop_map(String::into_bytes)], |body| {
        let response = send(&layer(), post("acme", body.clone().into())).now_or_never().unwrap();
        if response.status() == 200 {
            assert!(response.extensions().get::<Estimate>().unwrap().cost() > 256);
            assert_eq!(response.collect().now_or_never().unwrap().unwrap().to_bytes(), body);
        } else {
            assert_eq!(error_of(response).now_or_never().unwrap().0, 400);
        }
    });
}

#[tokio::test]
async fn rejections_have_openais_shape_and_retry_headers() {
    let admission = admission(policy(0).queue_budget(0));
    let fair = FairAdmissionLayer::new(admission.clone(), ExtensionExtractor::new());
    let service = fair
        .http()
        .on_rejection(openai_rejection)
        .layer(service_fn(async |_| Ok::<_, Infallible>(Response::new(Body::empty()))));

    let response = service.clone().oneshot(post("acme", ())).await.unwrap();
    let number = |name: &str| response.headers()[name].to_str().unwrap().parse::<u32>().unwrap();
    assert!((1000..=60_000).contains(&number("retry-after-ms")));
    assert_eq!(number("retry-after"), number("retry-after-ms").div_ceil(1000));
    assert_eq!(response.headers()["x-should-retry"], "true");
    assert_eq!(error_of(response).await, (429, "queue_full".into(), "the queue is full".into()));

    let response = service.clone().oneshot(Request::new(())).await.unwrap();
    assert!(
        response.headers()["x-should-retry"] == "false"
            && !response.headers().contains_key("retry-after-ms")
    );
    assert_eq!(error_of(response).await.0, 403);
    admission.close();
    assert_eq!(error_of(service.oneshot(post("acme", ())).await.unwrap()).await.0, 503);
}

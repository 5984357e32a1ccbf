//! Requests whose size or declared bound says little about what they use.

use std::convert::Infallible;
use std::future::pending;
use std::time::Duration;

use axum::body::Body;
use http::response::Builder;
use http::{Request, Response};
use http_body_util::BodyExt;
use serde_json::{Value, json};
use tokio::time::{sleep, timeout};
use tower::{ServiceBuilder, ServiceExt};
use tower_fair_admission::llm::{EstimateLayer, MeterLayer, Usage};
use tower_fair_admission::{Admission, Charge, ExtensionExtractor, FairAdmissionLayer, Ticket};

use crate::metering::{events, stream_of};
use crate::support::{admission, assert_near, policy, secs};

const CHAT: &str = "/v1/chat/completions";

fn layer() -> EstimateLayer {
    EstimateLayer::new(|_, ticket| Some(ticket))
}

fn post(path: &str, tenant: &str, body: &Value) -> Request<Body> {
    Request::post(path).extension(Ticket::new(tenant)).body(body.to_string().into()).unwrap()
}

async fn serve(
    admission: &Admission,
    layer: EstimateLayer,
    mut request: Request<Body>,
    response: impl Future<Output = Response<Body>>,
    patience: Duration,
) -> Usage {
    let (usage, mut response) = (Usage::new(), Some(response));
    request.extensions_mut().insert(usage.clone());
    let response = std::sync::Mutex::new(response.take());
    let service = ServiceBuilder::new()
        .layer(layer)
        .layer(FairAdmissionLayer::new(admission.clone(), ExtensionExtractor::new()).http())
        .layer(MeterLayer::new())
        .service_fn(|_| {
            let response = response.lock().unwrap().take().unwrap();
            async { Ok::<_, Infallible>(response.await) }
        });
    _ = timeout(patience, async {
        service.oneshot(request).await.unwrap().into_body().collect().await
    })
    .await;
    usage
}

/// The client gives up after 0.3 s.
async fn usage_of(
    layer: EstimateLayer,
    path: &str,
    body: Value,
    response: Option<(Builder, Body)>,
) -> Usage {
    let response = async {
        let Some((head, body)) = response else { return pending().await };
        head.body(body).unwrap()
    };
    serve(
        &admission(policy(1).charge(Charge::Cost)),
        layer,
        post(path, "acme", &body),
        response,
        secs(0.3),
    )
    .await
}

fn never_ending(start: String) -> Body {
    use futures::{StreamExt, stream};
    Body::from_stream(stream::iter([Ok::<_, Infallible>(start)]).chain(stream::pending()))
}

fn base64() -> String {
    "A".repeat(2_796_000)
}

fn chat(part: Value) -> Value {
    json!({ "model": "m", "messages": [{ "role": "user", "content": [part] }] })
}

fn image() -> Value {
    json!({ "type": "image_url", "image_url": { "url": format!("data:image/png;base64,{}", base64()) } })
}

async fn input_of(layer: EstimateLayer, body: Value) -> f64 {
    usage_of(layer, CHAT, body, Some((Builder::new().status(400), Body::empty()))).await.cost()
        as f64
}

#[tokio::test(start_paused = true)]
async fn an_inline_image_costs_an_image_however_the_request_ends() {
    let piece = stream_of(&[r#"{"choices":[{"delta":{"content":"a"}}]}"#]);
    for response in [
        (events(), Body::from(piece.clone())),
        (events(), never_ending(piece)),
        (Builder::new().status(500), Body::empty()),
    ] {
        assert_near(
            usage_of(layer(), CHAT, chat(image()), Some(response)).await.cost() as f64,
            790.0,
            0.03,
        );
    }
}

#[tokio::test(start_paused = true)]
async fn media_counts_as_such_in_each_api_and_at_its_own_price() {
    let layer = || layer().image_tokens(1000).audio_tokens_per_mib(2000).file_tokens_per_mib(5000);
    let source = json!({ "type": "base64", "media_type": "x", "data": base64() });
    let responses =
        |part| json!({ "model": "m", "input": [{ "role": "user", "content": [part] }] });
    for (body, tokens) in [
        (chat(image()), 1000.0),
        (
            chat(
                json!({ "type": "image_url", "image_url": { "url": "https://example.com/a.png" } }),
            ),
            1000.0,
        ),
        (chat(json!({ "type": "image", "source": source })), 1000.0),
        (
            chat(
                json!({ "type": "tool_result", "content": [{ "type": "image", "source": source }] }),
            ),
            1000.0,
        ),
        (responses(json!({ "type": "input_image", "image_url": base64() })), 1000.0),
        (
            chat(
                json!({ "type": "input_audio", "input_audio": { "data": base64(), "format": "wav" } }),
            ),
            4000.0,
        ),
        (chat(json!({ "type": "file", "file": { "file_data": base64() } })), 10_000.0),
        (chat(json!({ "type": "document", "source": source })), 10_000.0),
    ] {
        assert_near(input_of(layer(), body).await, tokens, 0.06);
    }
}

#[tokio::test(start_paused = true)]
async fn text_that_looks_like_an_image_is_text() {
    let url = &image()["image_url"]["url"];
    for body in [
        chat(json!({ "type": "text", "text": url })),
        chat(json!({ "type": "text", "text": image().to_string() })),
        chat(json!({ "type": "text", "text": "", "image_url": { "url": url } })),
        chat(json!({ "type": "image_url", "image_url": { "url": "x" }, "text": url })),
        chat(json!({ "type": "document", "source": { "type": "text", "data": url } })),
        json!({ "model": "m", "tools": [{ "content": [image()] }] }),
    ] {
        assert_near(input_of(layer(), body).await, 699_000.0, 0.01);
    }
}

#[tokio::test(start_paused = true)]
async fn giving_up_costs_what_the_engine_could_have_done_by_then() {
    let charge = async |layer, body| usage_of(layer, CHAT, body, None).await.output_tokens();
    let long = |choices| json!({ "model": "m", "max_tokens": 32_000, "n": choices });
    assert_eq!(charge(layer(), long(1)).await, 300);
    assert_eq!(charge(layer(), long(4)).await, 1200);
    assert_eq!(charge(layer().max_output_tokens_per_second(330), long(1)).await, 99);
    assert_eq!(charge(layer().max_output_tokens_per_second(u64::MAX), long(1)).await, 32_000);
}

#[tokio::test(start_paused = true)]
async fn cached_input_counts_once_in_each_spelling_and_at_its_own_price() {
    for usage in [
        json!({ "prompt_tokens": 10_010, "cache_read_input_tokens": 10_000, "completion_tokens": 100 }),
        json!({ "prompt_tokens": 10_010, "prompt_tokens_details": { "cached_tokens": 10_000 }, "completion_tokens": 100 }),
        json!({ "input_tokens": 10_010, "input_tokens_details": { "cached_tokens": 10_000 }, "output_tokens": 100 }),
        json!({ "input_tokens": 10, "cache_read_input_tokens": 10_000, "output_tokens": 100 }),
    ] {
        for (layer, cost) in
            [(layer(), 10_110), (layer().input_price(10).cached_input_price(1), 10_200)]
        {
            let response = (Builder::new(), json!({ "usage": usage }).to_string().into());
            let used = usage_of(layer, CHAT, json!({ "model": "m" }), Some(response)).await;
            assert_eq!(
                (used.input_tokens(), used.cached_input_tokens(), used.cost()),
                (10_010, 10_000, cost),
                "{usage}"
            );
        }
    }
}

#[tokio::test(start_paused = true)]
async fn running_usage_is_added_up_over_the_choices() {
    let chunk = |index| {
        let usage = json!({ "prompt_tokens": 10, "completion_tokens": 800 });
        json!({ "choices": [{ "index": index, "delta": { "content": "a" } }], "usage": usage })
            .to_string()
    };
    let response = (
        events(),
        never_ending(stream_of(&[&chunk(0), &chunk(1), &chunk(2), &chunk(3), &chunk(0)])),
    );
    assert_eq!(
        usage_of(layer(), CHAT, json!({ "model": "m", "n": 4 }), Some(response)).await.cost(),
        3210
    );
}

#[tokio::test(start_paused = true)]
async fn counting_tokens_is_not_charged_as_a_generation() {
    let body = json!({ "model": "m", "max_tokens": 1000, "messages": ["word".repeat(10_000)] });
    for response in [Some((Builder::new(), r#"{"input_tokens":10000}"#.into())), None] {
        let used = usage_of(layer(), "/v1/messages/count_tokens", body.clone(), response).await;
        assert_eq!((used.output_tokens(), used.cost()), (0, 101));
    }
}

/// How many requests each of two busy tenants gets, from an engine of four slots that reports this usage.
async fn served(layer: EstimateLayer, tenants: [(Value, Value); 2]) -> [f64; 2] {
    let admission = admission(policy(4).charge(Charge::Cost));
    let counts = [0, 1].map(|_| std::cell::Cell::new(0.0));
    let clients = (0..16).map(async |client: usize| {
        let (body, usage) = &tenants[client % 2];
        while counts[0].get() + counts[1].get() < 200.0 {
            let response = async {
                sleep(secs(1.0)).await;
                counts[client % 2].set(counts[client % 2].get() + 1.0);
                Response::new(json!({ "usage": usage }).to_string().into())
            };
            serve(
                &admission,
                layer.clone(),
                post(CHAT, ["a", "b"][client % 2], body),
                response,
                secs(1e6),
            )
            .await;
        }
    });
    futures::future::join_all(clients).await;
    counts.map(|count| count.get())
}

#[tokio::test(start_paused = true)]
async fn a_tenant_that_sends_images_gets_as_many_tokens_as_its_rival() {
    let usage = json!({ "prompt_tokens": 790, "completion_tokens": 100 });
    let image = json!({ "type": "image_url", "image_url": { "url": "A".repeat(100_000) } });
    let text = json!({ "type": "text", "text": "word".repeat(770) });
    let [images, rival] =
        served(layer(), [(chat(image), usage.clone()), (chat(text), usage)]).await;
    assert_near(images / rival, 1.0, 0.1);
}

#[tokio::test(start_paused = true)]
async fn a_cached_prefix_costs_its_tenant_only_its_own_price() {
    let tenant = |cached: usize| {
        let usage =
            json!({ "input_tokens": 500, "cache_read_input_tokens": cached, "output_tokens": 250 });
        (chat(json!({ "type": "text", "text": "word".repeat(cached + 500) })), usage)
    };
    let [full_price, _] = served(layer(), [tenant(30_000), tenant(0)]).await;
    let [free, rival] = served(layer().cached_input_price(0), [tenant(30_000), tenant(0)]).await;
    println!("at the full price {full_price}; free, {free} to {rival}");
    assert!(full_price < 15.0);
    assert_near(free / rival, 1.0, 0.4);
}

#[tokio::test(start_paused = true)]
async fn a_partial_figure_is_never_taken_for_the_whole() {
    let steps = json!([
        { "type": "compaction", "input_tokens": 80_000, "cache_read_input_tokens": 100_000, "output_tokens": 3500 },
        { "type": "message", "input_tokens": 23_000, "output_tokens": 1000 },
    ]);
    let compacted = json!({ "input_tokens": 23_000, "output_tokens": 1000, "iterations": steps });
    let reasoned = json!({ "prompt_tokens": 20, "completion_tokens": 424, "total_tokens": 1016 });
    let last_choice = json!([{ "index": 0, "delta": {} }]);
    for (document, expected) in [
        (json!({ "type": "message_delta", "usage": compacted }), (203_000, 4500)),
        (json!({ "usage": reasoned }), (20, 996)),
        (json!({ "choices": last_choice, "x_groq": { "id": "a", "usage": reasoned } }), (20, 996)),
        (json!({ "choices": [{ "index": 0, "usage": reasoned }] }), (20, 996)),
        (
            json!({ "usage": reasoned, "z": { "usage": { "prompt_tokens": 1, "total_tokens": 1 } } }),
            (20, 996),
        ),
        (json!({ "usage": { "prompt_tokens": 20, "total_tokens": 1016 } }), (20, 996)),
        (json!({ "usage": { "completion_tokens": 16, "total_tokens": 1016 } }), (1000, 16)),
    ] {
        let text = document.to_string();
        for response in
            [(Builder::new(), text.clone().into()), (events(), stream_of(&[&text, &text]).into())]
        {
            let used = usage_of(layer(), CHAT, json!({ "model": "m" }), Some(response)).await;
            assert_eq!((used.input_tokens(), used.output_tokens()), expected, "{document}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn encoded_media_are_not_text_whatever_their_part_is_called() {
    let (pdf, png) = (
        format!("data:application/pdf;base64,{}", &base64()[..411_000]),
        format!("iVBOR{}", base64()),
    );
    let item = |item| json!({ "model": "m", "input": [item] });
    let picture = json!({ "type": "input_image", "image_url": image()["image_url"]["url"] });
    for (body, tokens) in [
        (chat(json!({ "type": "document_url", "document_url": pdf })), 4000.0),
        (chat(json!({ "type": "new_kind", "blob": { "mime": "x", "bytes": png } })), 765.0),
        (item(json!({ "type": "custom_tool_call_output", "output": [picture] })), 765.0),
        (item(json!({ "type": "image_generation_call", "result": base64() })), 765.0),
        (json!({ "model": "m", "messages": [{ "role": "user", "images": [png, png] }] }), 1530.0),
        (item(json!({ "type": "function_call_output", "output": pdf })), 102_750.0),
        (chat(json!({ "type": "tool_use", "input": { "file": pdf } })), 102_750.0),
    ] {
        assert_near(input_of(layer(), body).await, tokens, 0.06);
    }
}

//! `MeterLayer`: what each kind of response is charged.

use std::convert::Infallible;

use axum::body::Body;
use futures::FutureExt;
use http::response::Builder;
use http::{Request, Response};
use http_body_util::BodyExt;
use proptest::prelude::*;
use tower::{ServiceBuilder, ServiceExt};
use tower_fair_admission::llm::{EstimateLayer, MeterLayer};
use tower_fair_admission::{
    Admission, Charge, ExtensionExtractor, FairAdmissionLayer, Refund, Ticket,
};

use crate::chunked;
use crate::support::{Line, Metrics, admission, counts, for_all, policy};

const CHAT: &str = include_str!("../captures/chat-stream-usage.sse");
const CHAT_WITHOUT_USAGE: &str = include_str!("../captures/chat-stream-no-usage.sse");
const MESSAGES: &str = include_str!("../captures/messages-stream.sse");
const RESPONSES: &str = include_str!("../captures/responses-stream.sse");

/// Ten tokens of input, by its size.
const REQUEST: &str = r#"{"model": "m", "max_tokens": 500, "n":1}"#;
const ESTIMATE: (u64, u64) = (10, 500);
/// Keeps the two kinds of token apart in one cost.
const INPUT_PRICE: u64 = 10_000;

pub fn events() -> Builder {
    Response::builder().header("content-type", "Text/Event-Stream; charset=utf-8")
}

/// The response as the client gets it. Text in its extensions is the request to send.
fn pass(admission: &Admission, response: Response<Body>) -> Body {
    let json = response.extensions().get().copied().unwrap_or(REQUEST);
    let response = std::sync::Mutex::new(Some(response));
    let service = ServiceBuilder::new()
        .layer(EstimateLayer::new(|_, ticket| Some(ticket)).input_price(INPUT_PRICE))
        .layer(FairAdmissionLayer::new(admission.clone(), ExtensionExtractor::new()).http())
        .layer(MeterLayer::new())
        .service_fn(async |request: Request<_>| {
            assert_eq!(request.headers()["accept-encoding"], "identity");
            Ok::<_, Infallible>(response.lock().unwrap().take().unwrap())
        });
    let request =
        Request::post("/").header("accept-encoding", "gzip").extension(Ticket::new("acme"));
    Body::new(
        service.oneshot(request.body(Body::from(json)).unwrap()).now_or_never().unwrap().unwrap(),
    )
}

/// The input and output tokens that are charged, if the client reads so many frames.
fn charge_after(
    metrics: &Metrics,
    response: Response<Body>,
    frames: usize,
) -> ((u64, u64), Vec<u8>) {
    let admission = admission(policy(1).charge(Charge::Cost));
    let before = metrics.sum("settled_cost_total", &[]);
    let (mut body, mut received) = (pass(&admission, response), Vec::new());
    // Each frame must be there at once.
    for frame in std::iter::from_fn(|| body.frame().now_or_never().unwrap()).take(frames) {
        received.extend(frame.ok().and_then(|frame| frame.into_data().ok()).unwrap_or_default());
    }
    drop(body);
    assert_eq!(counts(&admission), (0, 0));
    let cost = (metrics.sum("settled_cost_total", &[]) - before) as u64;
    ((cost / INPUT_PRICE, cost % INPUT_PRICE), received)
}

fn charge(head: Builder, body: impl Into<Body>) -> (u64, u64) {
    charge_after(&Metrics::install(), head.body(body.into()).unwrap(), usize::MAX).0
}

pub fn stream_of(documents: &[&str]) -> String {
    documents.iter().map(|document| format!("data: {document}\n\n")).collect()
}

#[test]
fn real_responses_are_charged_what_the_engine_used() {
    for (stream, tokens) in
        [(CHAT, (37, 8)), (CHAT_WITHOUT_USAGE, (37, 4)), (MESSAGES, (37, 4)), (RESPONSES, (37, 4))]
    {
        assert_eq!(charge(events(), stream), tokens, "{stream}");
    }
    assert_eq!(charge(Builder::new(), include_str!("../captures/chat-plain.json")), (37, 8));
    assert_eq!(charge(Builder::new(), include_str!("../captures/completion-native.json")), (5, 4));
    // This engine reports the output of only one of the two choices.
    assert_eq!(charge(Builder::new(), include_str!("../captures/chat-plain-n2.json")), (37, 8));
}

#[test]
fn each_apis_usage_is_read_from_its_own_place_only() {
    let decoy = r#""text":"\"},\"usage\":{\"prompt_tokens\":1}\\", "metadata":{"usage":{"input_tokens":1}}"#;
    for (usage, tokens) in [
        (
            r#"{"prompt_tokens":9,"completion_tokens":7,"completion_tokens_details":{"output_tokens":1}}"#,
            (9, 7),
        ),
        (r#"{ "input_tokens" : 9.0 , "output_tokens" : 7 }"#, (9, 7)),
        (
            r#"{"input_tokens":1,"cache_creation_input_tokens":20,"cache_read_input_tokens":300,"output_tokens":7}"#,
            (321, 7),
        ),
        (r#"{"prompt_tokens":9,"total_tokens":9}"#, (9, 0)),
        (
            r#"{"prompt_tokens":-9,"cache_creation_input_tokens_x":5,"completion_tokens":7}"#,
            (10, 7),
        ),
    ] {
        assert_eq!(
            charge(Builder::new(), format!(r#"{{{decoy},"usage":{usage},{decoy}}}"#)),
            tokens,
            "{usage}"
        );
    }
}

#[test]
fn running_totals_replace_each_other() {
    let anthropic = stream_of(&[
        r#"{"type":"message_start","message":{"usage":{"input_tokens":5,"cache_read_input_tokens":30,"output_tokens":1}}}"#,
        r#"{"type":"message_delta","usage":{"input_tokens":6,"output_tokens":20}}"#,
        r#"{"type":"message_delta","usage":{"input_tokens":null,"output_tokens":25}}"#,
    ]);
    assert_eq!(charge(events(), anthropic), (36, 25));

    // Two choices, each with its own total, and no last word.
    let chunk = |tokens| {
        format!(
            r#"{{"choices":[{{"delta":{{"content":"a"}}}}],"usage":{{"prompt_tokens":3,"completion_tokens":{tokens}}}}}"#
        )
    };
    assert_eq!(charge(events(), stream_of(&[&chunk(1), &chunk(1), &chunk(2), &chunk(2)])), (3, 4));
}

#[test]
fn input_that_is_reported_in_part_lowers_no_charge() {
    let chunk = |input| {
        format!(
            r#"{{"choices":[{{"text":"a"}}],"usage":{{"prompt_tokens":{input},"completion_tokens":1}}}}"#
        )
    };
    assert_eq!(charge(events(), stream_of(&[&chunk(50), &chunk(1)])), (50, 2));
    assert_eq!(charge(events(), stream_of(&[&chunk(0)])), (10, 1));

    let (metrics, total) =
        (Metrics::install(), r#"{"choices":[],"usage":{"prompt_tokens":4,"completion_tokens":1}}"#);
    let of_batch = |head: Builder, body: String| {
        let head = head.extension(r#"{"model": "m", "prompt": ["long", "a"] }"#);
        charge_after(&metrics, head.body(body.into()).unwrap(), usize::MAX).0
    };
    assert_eq!(of_batch(events(), stream_of(&[&chunk(1)])), (10, 1));
    assert_eq!(of_batch(events(), stream_of(&[&chunk(1), total])), (4, 1));
    assert_eq!(of_batch(Builder::new(), chunk(4)), (4, 1));
    let first_only = r#"{"choices":[{"text":"a"},{"text":"twenty bytes of text"}],"timings":{"prompt_n":1,"predicted_n":1}}"#;
    assert_eq!(of_batch(Builder::new(), first_only.into()), (10, 5));
}

#[test]
fn without_usage_a_stream_costs_its_input_and_what_was_counted() {
    for delta in [
        r#"{"choices":[{"text":"ab"}],"usage":null}"#,
        r#"{"choices":[{"delta":{"role":"assistant","reasoning":"abc","reasoning_content":"abc"}}]}"#,
        r#"{"choices":[{"delta":{"tool_calls":[{"id":"0123456789","function":{"arguments":"{\""}}]}}]}"#,
        r#"{"type":"content_block_delta","delta":{"type":"thinking_delta","thinking":"a"}}"#,
        r#"{"type":"response.output_text.delta","delta":"a"}"#,
    ] {
        assert_eq!(
            charge(
                events(),
                stream_of(&[delta, r#"{"choices":[{"delta":{"content":""}}]}"#, delta, "[DONE]"])
            ),
            (10, 2),
            "{delta}"
        );
    }
    assert_eq!(
        charge(events(), stream_of(&[&format!(r#"{{"delta":"{}"}}"#, "word".repeat(50))])),
        (10, 50)
    );
}

#[test]
fn pressing_stop_neither_evades_the_charge_nor_costs_the_whole_bound() {
    let metrics = Metrics::install();
    let stop_after = |stream: &'static str, frames| {
        charge_after(
            &metrics,
            events().body(chunked(stream.split_inclusive("\n\n"))).unwrap(),
            frames,
        )
        .0
    };
    assert_eq!([0, 2, 4].map(|frames| stop_after(CHAT, frames)), [(10, 0), (10, 1), (10, 4)]);
    assert_eq!(stop_after(MESSAGES, 5), (37, 4));
    let failing =
        Body::from_stream(futures::stream::iter([Ok(&CHAT[..700]), Err("the engine died")]));
    assert_eq!(charge(events(), failing), (10, 1));
}

#[test]
fn a_body_that_cannot_be_read_keeps_the_estimate_and_is_counted() {
    let plain = include_str!("../captures/chat-plain.json");
    for (head, body, cause) in [
        (events().header("content-encoding", "gzip"), CHAT, "compressed"),
        (events(), "data: {\"token\":{\"text\":\"a\"}}\n\n", "unknown_events"),
        (Builder::new(), "<html>", "no_usage"),
        (Builder::new(), &plain[..plain.len() - 10], "no_usage"),
    ] {
        let metrics = Metrics::install();
        assert_eq!(charge_after(&metrics, head.body(body.into()).unwrap(), usize::MAX).0, ESTIMATE);
        assert_eq!(metrics.sum("llm_unreadable_total", &[&format!("cause={cause}")]), 1.0);
        metrics.assert_documented();
    }
}

#[test]
fn an_error_costs_its_input_unless_it_is_refunded() {
    let error = include_str!("../captures/error-400.json");
    assert_eq!(charge(Builder::new().status(400), error), (10, 0));
    assert_eq!(charge(Builder::new().status(429).extension(Refund::new()), error), (0, 0));
}

#[tokio::test(start_paused = true)]
async fn a_stream_weighs_on_its_tenant_while_it_runs() {
    for (frames, next) in [(0, "acme"), (1, "rival")] {
        let mut line = Line::new(policy(3).charge(Charge::Cost));
        let usage = stream_of(&[r#"{"usage":{"prompt_tokens":1000,"completion_tokens":0}}"#]);
        let mut stream =
            pass(&line.admission, events().body(chunked([usage, String::new()])).unwrap());
        line.send(1, Ticket::new("blocker"));
        line.send(2, Ticket::new("rival").cost(1_000_000));
        line.send(1, Ticket::new("acme"));
        for _ in 0..frames {
            stream.frame().await;
        }
        assert_eq!(line.serve(1), [next]);
    }
}

#[test]
fn any_split_and_any_line_ending_give_the_same_charge_and_the_same_bytes() {
    let metrics = Metrics::install();
    let streams = prop::sample::select(vec![
        (CHAT, 8),
        (CHAT_WITHOUT_USAGE, 4),
        (MESSAGES, 4),
        (RESPONSES, 4),
    ]);
    for_all((streams, any::<u64>(), 1..400usize), |((stream, output), seed, longest)| {
        let mut random = fastrand::Rng::with_seed(seed);
        let stream = stream.replace(r#","usage":"#, ",\n: keep-alive\ndatum: }\ndata:\"usage\":");
        let mut text = if random.bool() { "\u{feff}".to_owned() } else { String::new() };
        for line in stream.lines() {
            // A CR and then an LF would be one ending.
            let endings = if line.is_empty() && text.ends_with('\r') { 2 } else { 3 };
            text.extend([line, ["\r", "\r\n", "\n"][random.usize(..endings)]]);
        }
        let mut rest = text.as_bytes();
        let chunks = std::iter::from_fn(|| {
            let chunk;
            (chunk, rest) = Some(rest)
                .filter(|rest| !rest.is_empty())?
                .split_at(random.usize(..=longest).min(rest.len()));
            Some(chunk.to_vec())
        });
        let response = events().body(chunked(chunks)).unwrap();
        assert_eq!(charge_after(&metrics, response, usize::MAX), ((37, output), text.into_bytes()));
    });
}

#[test]
fn garbage_passes_unchanged_and_costs_the_same_however_it_is_split() {
    let metrics = Metrics::install();
    let words = r#"(data:|\n|\r|\n\n|"usage":|"delta":|"choices":|"output_tokens":|[{}\[\]",:\\]|[0-9]{1,30}|\PC)*"#;
    let garbage = prop_oneof![any::<Vec<u8>>(), words.prop_map(String::into_bytes)];
    for_all((garbage, any::<bool>()), |(bytes, is_stream)| {
        let charge = |size| {
            let head = if is_stream { events() } else { Builder::new() };
            charge_after(
                &metrics,
                head.body(chunked(bytes.chunks(size).map(<[u8]>::to_vec))).unwrap(),
                usize::MAX,
            )
        };
        assert_eq!(charge(1), (charge(usize::MAX).0, bytes.clone()));
    });
}

#[test]
fn an_event_of_any_size_is_read_without_being_kept() {
    let filler = axum::body::Bytes::from(r#"[{"text":"padding"},"#.repeat(1000));
    let start = r#"data: {"type":"response.completed","response":{"output":"#.into();
    let end = format!(
        "0{},\"usage\":{{\"input_tokens\":3,\"output_tokens\":4}}}}}}\n\n",
        "]".repeat(500_000)
    )
    .into();
    let frames: Vec<_> = [vec![start], vec![filler; 500], vec![end]].concat();
    assert_eq!(charge(events(), chunked(frames.clone())), (3, 4));

    let mut body = pass(&admission(policy(1)), events().body(chunked(frames)).unwrap());
    let memory =
        allocation_counter::measure(|| while body.frame().now_or_never().unwrap().is_some() {});
    assert!(memory.bytes_total < 1000, "{memory:?}");
}

//! A stand-in for an engine, so that the gateway runs anywhere. It runs no model: it repeats one word,
//! for two requests at a time, and reports its load as llama.cpp does.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use axum::extract::State;
use axum::response::{IntoResponse, Response, Sse, sse::Event};
use axum::routing::{get, post};
use axum::{Json, Router};
use futures::{StreamExt, stream};
use serde_json::{Value, json};
use tokio::net::TcpListener;
use tokio::sync::Semaphore;
use tokio::time::sleep;

pub const MODEL: &str = "simulated";
const SLOTS: usize = 2;
const TOKEN: &str = "simulated ";
const TOKEN_TIME: Duration = Duration::from_millis(10);

#[derive(Clone)]
struct Engine {
    slots: Arc<Semaphore>,
    /// Each waiting request holds one of these.
    places: Arc<Semaphore>,
}

pub async fn serve(listener: TcpListener) -> std::io::Result<()> {
    let [slots, places] =
        [SLOTS, Semaphore::MAX_PERMITS].map(|count| Arc::new(Semaphore::new(count)));
    let app = Router::new()
        .route("/v1/chat/completions", post(chat))
        .route(
            "/v1/models",
            get(async || Json(json!({ "object": "list", "data": [{ "id": MODEL }] }))),
        )
        .route("/metrics", get(metrics));
    axum::serve(listener, app.with_state(Engine { slots, places })).await
}

async fn metrics(State(engine): State<Engine>) -> String {
    let running = SLOTS - engine.slots.available_permits();
    let waiting = Semaphore::MAX_PERMITS - engine.places.available_permits();
    format!("llamacpp:requests_processing {running}\nllamacpp:requests_deferred {waiting}\n")
}

async fn chat(State(engine): State<Engine>, Json(request): Json<Value>) -> Response {
    let place = engine.places.acquire().await;
    let slot = engine.slots.acquire_owned().await;
    drop(place);

    let input = request["messages"].to_string().len() as u32 / 5;
    let output = request["max_tokens"].as_u64().unwrap_or(16).min(4096) as u32;
    let usage = json!({ "prompt_tokens": input, "completion_tokens": output, "total_tokens": input + output });
    let answer = |object: &str, choices: Value, usage: &Value| json!({ "id": MODEL, "object": object, "created": 0, "model": MODEL, "choices": choices, "usage": usage });
    if request["stream"] != true {
        sleep(TOKEN_TIME * output).await;
        let message = json!({ "role": "assistant", "content": TOKEN.repeat(output as usize) });
        let choices = json!([{ "index": 0, "message": message, "finish_reason": "length" }]);
        return Json(answer("chat.completion", choices, &usage)).into_response();
    }
    let chunk = |choices, usage| answer("chat.completion.chunk", choices, usage).to_string();
    let token = chunk(json!([{ "index": 0, "delta": { "content": TOKEN } }]), &Value::Null);
    let tokens = stream::repeat(token).take(output as usize).then(async |token| {
        sleep(TOKEN_TIME).await;
        token
    });
    let usage =
        (request["stream_options"]["include_usage"] == true).then(|| chunk(json!([]), &usage));
    let events = tokens.chain(stream::iter(usage.into_iter().chain(["[DONE]".to_owned()]))).map(
        move |data| {
            let _held_until_the_stream_is_dropped = &slot;
            Ok::<_, Infallible>(Event::default().data(data))
        },
    );
    Sse::new(events).into_response()
}

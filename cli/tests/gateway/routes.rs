//! What the gateway serves beside generation, and what it writes down.

use std::net::SocketAddr;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use axum::{Json, Router, extract::Request};
use http::Response;
use http_body_util::BodyExt;
use hyper::body::Incoming;
use serde_json::{Value, json};

use crate::client::text;
use crate::error_of;
use crate::gateway::{
    CHAT, Gateway, POLICY, ask, engine, long_stream, request, send, serve, short,
};
use crate::support::{Metrics, eventually};

async fn json_of(response: Response<Incoming>) -> Value {
    serde_json::from_str(&text(response).await).unwrap()
}

/// An engine that says what it was asked, and gives each answer a new id.
async fn echo(name: &'static str) -> SocketAddr {
    static ANSWERS: AtomicUsize = AtomicUsize::new(0);
    let answer = async move |request: Request| {
        let (id, asked) =
            (ANSWERS.fetch_add(1, Relaxed), format!("{} {}", request.method(), request.uri()));
        Json(json!({ "id": format!("resp_{id}"), "replica": name, "asked": asked }))
    };
    serve(Router::new().fallback(answer)).await
}

#[tokio::test]
async fn other_routes_and_the_query_string_are_passed_on() {
    let gateway = Gateway::start(&[echo("only").await], "").await;
    for path in [
        "/v1/messages?beta=true",
        "/v1/messages/count_tokens?beta=true",
        "/v1/rerank",
        "/v1/embeddings",
    ] {
        let answer = json_of(send(request("POST", gateway.api, path, "sk-a"), short()).await).await;
        assert_eq!(answer["asked"], format!("POST {path}"));
    }
    let model =
        |id| send(request("GET", gateway.api, &format!("/v1/models/{id}"), "sk-a"), Value::Null);
    assert_eq!(json_of(model("org/m").await).await["id"], "org/m");
    assert_eq!(error_of(model("x").await).await.1, "model_not_found");
}

#[tokio::test]
async fn a_stored_response_is_found_at_its_replica_and_only_by_its_owner() {
    let (first, second) = (echo("first").await, echo("second").await);
    let mut gateway = Gateway::start(&[second], "").await;
    let api = gateway.api;
    let create = |key, body| send(request("POST", api, "/v1/responses", key), body);
    let id = json_of(create("sk-a", short()).await).await["id"].as_str().unwrap().to_owned();
    let both = fair_admission::gateway::config::Config::parse(&crate::gateway::config(
        &[first, second],
        "",
    ))
    .unwrap();
    gateway
        .installer
        .install(&both, tower_fair_admission::Policy::from_toml(POLICY).unwrap())
        .unwrap();
    assert_eq!(json_of(create("sk-a", short()).await).await["replica"], "first");

    let next = json!({ "model": "m", "previous_response_id": id });
    assert_eq!(json_of(create("sk-a", next.clone()).await).await["replica"], "second");
    assert_eq!(error_of(create("sk-b", next).await).await.1, "response_not_found");
    for (method, rest) in [("GET", "?stream=false"), ("POST", "/cancel"), ("DELETE", "")] {
        let path = format!("/v1/responses/{id}{rest}");
        let answer = json_of(send(request(method, api, &path, "sk-a"), Value::Null).await).await;
        assert_eq!(
            [&answer["replica"], &answer["asked"]],
            [&json!("second"), &json!(format!("{method} {path}"))]
        );
        assert_eq!(send(request(method, api, &path, "sk-b"), Value::Null).await.status(), 404);
    }
}

#[tokio::test]
async fn errors_of_the_messages_api_have_anthropics_shape() {
    let policy = format!("{POLICY}[tenant.b]\nrequest_rate = '1/day'");
    let gateway = Gateway::under(&policy, &[echo("only").await], "").await;
    assert_eq!(ask(gateway.api, "sk-b", short()).await.status(), 200);
    for (key, body, status, kind) in [
        ("sk-c", short(), 401, "authentication_error"),
        ("sk-a", json!({ "model": "x" }), 404, "not_found_error"),
        ("sk-a", json!([]), 400, "invalid_request_error"),
        ("sk-b", short(), 429, "rate_limit_error"),
    ] {
        let response = send(request("POST", gateway.api, "/v1/messages", key), body).await;
        assert_eq!(response.status(), status);
        assert_eq!(response.headers().contains_key("www-authenticate"), status == 401);
        assert_eq!(response.headers().contains_key("retry-after"), status == 429);
        let error = json_of(response).await;
        assert_eq!([&error["type"], &error["error"]["type"]], ["error", kind]);
        assert!(error["error"]["message"].as_str().unwrap().len() > 10);
    }
}

#[tokio::test]
async fn the_priority_header_is_limited_by_the_tenants_class() {
    let metrics = Metrics::install();
    let gateway = Gateway::start(&[echo("only").await], "").await;
    for (key, asked) in
        [("sk-a", "interactive"), ("sk-a", "nonsense"), ("sk-a", "bulk"), ("sk-acme", "system")]
    {
        text(
            send(request("POST", gateway.api, CHAT, key).header("x-priority", asked), short())
                .await,
        )
        .await;
    }
    let admitted = |class| metrics.sum("admitted_total", &[&format!("class={class}")]);
    assert_eq!(["bulk", "default", "interactive", "system"].map(admitted), [1.0, 2.0, 1.0, 0.0]);
}

#[tokio::test]
async fn each_request_has_one_usage_line_without_its_key_or_prompt() {
    let gateway = Gateway::start(&[engine().await], "").await;
    let body = json!({ "model": "m", "max_tokens": 3, "messages": ["a secret question"] });
    let used = json_of(ask(gateway.api, "sk-a", body).await).await["usage"].clone();
    text(ask(gateway.api, "sk-secret", short()).await).await;
    text(ask(gateway.api, "sk-a", json!({ "model": "secret" })).await).await;
    ask(gateway.api, "sk-b", long_stream()).await.frame().await;
    eventually("all are written", || gateway.usage_lines().len() == 4).await;

    let lines = gateway.usage_lines();
    let column = |key: &str| Value::from_iter(lines.iter().map(|line| line[key].clone()));
    assert_eq!(column("tenant"), json!(["a", null, "a", "b"]));
    assert_eq!(column("model"), json!(["m", null, null, "m"]));
    assert_eq!(column("outcome"), json!(["ok", "invalid_api_key", "error", "cancelled"]));
    assert_eq!(
        [&lines[0]["input_tokens"], &lines[0]["output_tokens"]],
        [&used["prompt_tokens"], &json!(3)]
    );
    assert!(lines[0]["wait_ms"].is_u64() && lines[3]["output_tokens"].as_u64() > Some(0));
    let all = json!(lines).to_string();
    assert!(!all.contains("secret") && !all.contains("sk-"), "{all}");
}

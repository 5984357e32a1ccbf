//! The LLM layers, and the gateway example before a simulated engine.

#![allow(dead_code, reason = "the gateway's `main` is left out")]

mod bad_replicas;
mod charges;
#[path = "../support/client.rs"]
mod client;
mod end_to_end;
mod estimate;
mod gateway;
mod gateway_process;
mod gateway_routes;
mod metering;
#[path = "../../examples/fleet/server.rs"]
mod server;
#[path = "../support/mod.rs"]
mod support;

#[path = "../../examples/llm_gateway/ceilings.rs"]
mod ceilings;
#[path = "../../examples/llm_gateway/config.rs"]
mod config;
#[path = "../../examples/llm_gateway/errors.rs"]
mod errors;
#[path = "../../examples/llm_gateway/fleet.rs"]
mod fleet;
#[path = "../../examples/llm_gateway/relay.rs"]
mod relay;
#[path = "../../examples/llm_gateway/replicas.rs"]
mod replicas;
#[path = "../../examples/llm_gateway/routes.rs"]
mod routes;
#[path = "../../examples/llm_gateway/setup.rs"]
mod setup;
#[path = "../../examples/llm_gateway/simulated.rs"]
mod simulated;
#[path = "../../examples/llm_gateway/stored.rs"]
mod stored;
#[path = "../../examples/llm_gateway/upstream.rs"]
mod upstream;
#[path = "../../examples/llm_gateway/usage.rs"]
mod usage;

use std::convert::Infallible;

use axum::body::{Body, Bytes};
use http::Response;
use serde_json::Value;

/// A body of unknown length, with a frame for each chunk.
fn chunked<C: Into<Bytes>>(chunks: impl IntoIterator<Item = C>) -> Body {
    let chunks: Vec<_> =
        chunks.into_iter().map(|chunk| Ok::<Bytes, Infallible>(chunk.into())).collect();
    Body::from_stream(futures::stream::iter(chunks))
}

/// The status, code and message of an error, which must have OpenAI's shape.
async fn error_of<B: http_body::Body<Error: std::fmt::Debug>>(
    response: Response<B>,
) -> (u16, String, String) {
    assert_eq!(response.headers()["content-type"], "application/json");
    let status = response.status().as_u16();
    let body: Value = serde_json::from_str(&client::text(response).await).unwrap();
    let text = |key: &str| body["error"][key].as_str().unwrap().to_owned();
    assert!(text("type").ends_with("_error") && body["error"].get("param") == Some(&Value::Null));
    (status, text("code"), text("message"))
}

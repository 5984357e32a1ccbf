//! Errors, in the shape that each API's clients read.

use axum::Json;
use axum::body::{Body, to_bytes};
use axum::extract::Request;
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use http::header::{CONTENT_LENGTH, CONTENT_TYPE};
use http::{HeaderValue, StatusCode};
use serde_json::{Value, json};

const LARGEST_ERROR: usize = 64 << 10;

/// A response extension with the code of an error that the gateway made itself.
#[derive(Clone, Copy)]
pub struct Code(pub &'static str);

/// An error in OpenAI's shape.
pub fn error(status: StatusCode, code: &'static str, message: &str) -> Response {
    let kind = match status.as_u16() {
        401 => "authentication_error",
        429 => "rate_limit_error",
        500.. => "server_error",
        _ => "invalid_request_error",
    };
    let error = json!({ "message": message, "type": kind, "param": null, "code": code });
    (status, axum::Extension(Code(code)), Json(json!({ "error": error }))).into_response()
}

/// Gives every error of the Messages API Anthropic's shape, whichever layer or engine made it.
pub async fn reshape_for_anthropic(request: Request, next: Next) -> Response {
    let is_anthropic = request.uri().path().starts_with("/v1/messages");
    let response = next.run(request).await;
    if !is_anthropic || response.status().as_u16() < 400 {
        return response;
    }
    let (mut head, body) = response.into_parts();
    let bytes = to_bytes(body, LARGEST_ERROR).await.unwrap_or_default();
    let given: Value = serde_json::from_slice(&bytes).unwrap_or_default();
    if given["type"] == "error" && given["error"].is_object() {
        return Response::from_parts(head, bytes.into());
    }
    let kind = match head.status.as_u16() {
        401 => "authentication_error",
        403 => "permission_error",
        404 => "not_found_error",
        413 => "request_too_large",
        429 => "rate_limit_error",
        503 | 529 => "overloaded_error",
        504 => "timeout_error",
        500.. => "api_error",
        _ => "invalid_request_error",
    };
    let message =
        [&given["error"]["message"], &given["message"]].into_iter().find_map(Value::as_str);
    let message = message.or(head.status.canonical_reason()).unwrap_or_default();
    let error = json!({ "type": "error", "error": { "type": kind, "message": message } });
    head.headers.remove(CONTENT_LENGTH);
    head.headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
    Response::from_parts(head, Body::from(error.to_string()))
}

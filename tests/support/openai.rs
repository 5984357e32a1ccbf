//! Reads OpenAI's errors.

use http::Response;
use serde_json::Value;

use crate::client;

/// The status, code and message of an error, which must have OpenAI's shape.
pub async fn error_of<B: http_body::Body<Error: std::fmt::Debug>>(
    response: Response<B>,
) -> (u16, String, String) {
    assert_eq!(response.headers()["content-type"], "application/json");
    let status = response.status().as_u16();
    let body: Value = serde_json::from_str(&client::text(response).await).unwrap();
    let text = |key: &str| body["error"][key].as_str().unwrap().to_owned();
    assert!(text("type").ends_with("_error") && body["error"].get("param") == Some(&Value::Null));
    (status, text("code"), text("message"))
}

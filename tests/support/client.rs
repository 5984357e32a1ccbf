//! An HTTP client for servers on loopback.

#![allow(dead_code, reason = "each test binary uses its own part")]

use std::net::SocketAddr;

use axum::body::Body;
use http::{Request, Response};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper_util::client::legacy::Client;
use hyper_util::rt::TokioExecutor;
use tokio::net::TcpListener;

pub async fn listen() -> (TcpListener, SocketAddr) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap();
    (listener, address)
}

/// Sends a GET on a connection of its own.
pub async fn get(server: SocketAddr, path: &str, tenant: Option<&str>) -> Response<Incoming> {
    let request =
        tenant.iter().fold(Request::get(format!("http://{server}{path}")), |request, &tenant| {
            request.header("x-tenant", tenant)
        });
    Client::builder(TokioExecutor::new())
        .build_http()
        .request(request.body(Body::empty()).unwrap())
        .await
        .unwrap()
}

pub async fn text<B: BodyExt<Error: std::fmt::Debug>>(response: Response<B>) -> String {
    String::from_utf8(response.into_body().collect().await.unwrap().to_bytes().to_vec()).unwrap()
}

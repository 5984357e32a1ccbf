//! Runs the gateway example in this process, over real sockets.

use std::net::SocketAddr;

use axum::{Router, body::Body};
use http::request::Builder;
use http::{Request, Response};
use hyper::body::Incoming;
use hyper_util::client::legacy::Client;
use hyper_util::rt::TokioExecutor;
use serde_json::{Value, json};
use tempfile::NamedTempFile;
use tower_fair_admission::{Admission, Policy};

use crate::client::listen;
use fair_admission::gateway::config::Config;
use fair_admission::gateway::setup::Installer;
use fair_admission::gateway::usage::UsageLog;
use fair_admission::gateway::{routes, simulated};

pub const POLICY: &str = include_str!("../../samples/policy.toml");
pub const CHAT: &str = "/v1/chat/completions";

pub struct Gateway {
    pub admission: Admission,
    pub api: SocketAddr,
    pub installer: Installer,
    log: UsageLog,
    lines: NamedTempFile,
}

pub async fn serve(app: Router) -> SocketAddr {
    let (listener, address) = listen().await;
    tokio::spawn(axum::serve(listener, app).into_future());
    address
}

pub async fn engine() -> SocketAddr {
    let (listener, address) = listen().await;
    tokio::spawn(simulated::serve(listener));
    address
}

pub fn config(replicas: &[SocketAddr], settings: &str) -> String {
    let replicas: Vec<_> = replicas.iter().map(|address| format!("http://{address}/")).collect();
    let keys = "keys = { sk-a = 'a', sk-b = 'b', sk-acme = 'acme' }";
    format!(
        "{keys}\n[partition.small]\nmodels = ['m', 'org/m']\nreplicas = {replicas:?}\n{settings}"
    )
}

impl Gateway {
    pub async fn start(replicas: &[SocketAddr], settings: &str) -> Self {
        Self::under(POLICY, replicas, settings).await
    }

    pub async fn under(policy: &str, replicas: &[SocketAddr], settings: &str) -> Self {
        let (config, lines) =
            (Config::parse(&config(replicas, settings)).unwrap(), NamedTempFile::new().unwrap());
        let installer = Installer::new(&config, Policy::from_toml(policy).unwrap()).unwrap();
        let log = UsageLog::new(lines.reopen().unwrap());
        let api = serve(routes::api(&config, &installer, log.clone())).await;
        Self { admission: installer.admission.clone(), api, installer, log, lines }
    }

    pub fn usage_lines(&self) -> Vec<Value> {
        self.log.flush();
        let text = std::fs::read_to_string(&self.lines).unwrap();
        text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }
}

pub fn request(method: &str, api: SocketAddr, path: &str, key: &str) -> Builder {
    let request = Request::builder().method(method).uri(format!("http://{api}{path}"));
    request
        .header("authorization", format!("Bearer {key}"))
        .header("content-type", "application/json")
}

pub async fn send(request: Builder, body: Value) -> Response<Incoming> {
    let body = if body.is_null() { Body::empty() } else { body.to_string().into() };
    Client::builder(TokioExecutor::new())
        .build_http()
        .request(request.body(body).unwrap())
        .await
        .unwrap()
}

pub async fn ask(api: SocketAddr, key: &str, body: Value) -> Response<Incoming> {
    send(request("POST", api, CHAT, key), body).await
}

pub fn long_stream() -> Value {
    json!({ "model": "m", "stream": true, "max_tokens": 4000 })
}

pub fn short() -> Value {
    json!({ "model": "m", "max_tokens": 1 })
}

//! A multi-tenant API with plans, users, anonymous callers, exports, streams, metrics and an admin page.
//! See docs/saas.md.
//!
//! ```text
//! cargo run --features admin --example saas_api [ADDRESS]
//! curl -i -H 'authorization: Bearer acme-web' localhost:3000/items
//! ```

mod auth;

use std::convert::Infallible;
use std::hash::{BuildHasher, RandomState};
use std::net::SocketAddr;
use std::time::Duration;

use axum::extract::ws::{Message, WebSocket, WebSocketUpgrade};
use axum::extract::{MatchedPath, Request, State};
use axum::middleware::{from_fn, from_fn_with_state};
use axum::response::{IntoResponse, Response, Sse, sse::Event};
use axum::{Extension, Router, routing::get};
use futures::{StreamExt, stream};
use metrics_exporter_prometheus::{PrometheusBuilder, PrometheusHandle};
use tokio::{net::TcpListener, time::sleep};
use tower::BoxError;
use tower_fair_admission::{
    AdminService, Admission, Class, FairAdmissionLayer, Meter, Policy, PolicyError, StatusService,
    TenantPolicy, Ticket,
};
use tower_http::trace::{DefaultOnResponse, TraceLayer};
use tracing::{Level, field::Empty, info_span};

/// The size of the database's pool.
const CONNECTIONS: usize = 16;
const CONNECTIONS_OF_AN_EXPORT: usize = 4;

pub fn policy() -> Result<Policy, PolicyError> {
    Policy::auto()
        .capacity(CONNECTIONS)
        .tier("pro", TenantPolicy::new().weight(10.0))
        .tier("free", TenantPolicy::new().max_in_flight(4))
        // All anonymous callers together have the weight of one free account.
        .group("anonymous", 1.0)
        .tier("anonymous", TenantPolicy::new().group("anonymous").max_in_flight(2).max_queued(8))
        .build()
}

/// Adds what the route needs to the ticket that authentication made.
fn ticket(request: &Request) -> Option<Ticket> {
    let route = request.extensions().get::<MatchedPath>().map_or("", MatchedPath::as_str);
    let ticket = request.extensions().get::<Ticket>()?.clone().route(route);
    Some(match route {
        "/health" => ticket.exempt(),
        "/export" => ticket.class(Class::Bulk).slots(CONNECTIONS_OF_AN_EXPORT),
        "/events" | "/socket" => ticket.release_at_head(),
        _ => ticket,
    })
}

async fn items(Extension(meter): Extension<Meter>) -> String {
    sleep(Duration::from_millis(20)).await;
    format!("three items, after {} ms in the queue\n", meter.waited().as_millis())
}

async fn export() -> &'static str {
    sleep(Duration::from_secs(1)).await;
    "id,name\n"
}

async fn events() -> impl IntoResponse {
    Sse::new(stream::repeat(()).then(async |()| {
        sleep(Duration::from_secs(1)).await;
        Ok::<_, Infallible>(Event::default().data("tick"))
    }))
}

/// An open socket holds no slot, so each of its messages takes one.
async fn socket(
    State(admission): State<Admission>,
    Extension(ticket): Extension<Ticket>,
    upgrade: WebSocketUpgrade,
) -> Response {
    upgrade.on_upgrade(async move |mut socket: WebSocket| {
        while let Some(Ok(message)) = socket.recv().await {
            let Message::Text(text) = message else { continue };
            let answer = match admission.acquire(ticket.clone().route("message")).await {
                Ok(_permit) => text.to_uppercase(),
                Err(rejection) => rejection.to_string(),
            };
            _ = socket.send(answer.into()).await;
        }
    })
}

fn operators(admission: Admission, metrics: PrometheusHandle, token: &str) -> Router {
    let admin = AdminService::new(admission.clone(), |request| {
        request.extensions.get::<auth::Operator>().map(|operator| operator.0.clone())
    });
    let status = StatusService::new(admission.clone()).admin_path("/ops/overrides");
    let render = async move || {
        admission.refresh_metrics();
        metrics.render()
    };
    Router::new()
        .route_service("/ops/status", status)
        .route_service("/ops/overrides", admin)
        .route("/ops/metrics", get(render))
        .route_layer(from_fn_with_state(token.into(), auth::require_operator))
}

pub async fn serve(
    listener: TcpListener,
    admission: Admission,
    metrics: PrometheusHandle,
    token: &str,
) -> std::io::Result<()> {
    let span = |request: &Request| {
        let path = request.uri().path();
        info_span!(
            "request",
            path,
            admission.outcome = Empty,
            admission.wait_ms = Empty,
            admission.class = Empty
        )
    };
    let trace = TraceLayer::new_for_http()
        .make_span_with(span)
        .on_response(DefaultOnResponse::new().level(Level::INFO));
    // On a router, the last layer is the outermost.
    let app = Router::new()
        .route("/health", get(async || "ok\n"))
        .route("/items", get(items))
        .route("/export", get(export))
        .route("/events", get(events))
        .route("/socket", get(socket))
        .with_state(admission.clone())
        .layer(
            FairAdmissionLayer::new(admission.clone(), ticket)
                .http()
                .server_timing()
                .record_in_span(),
        )
        .layer(from_fn(auth::identify))
        .layer(trace)
        .merge(operators(admission, metrics, token));
    axum::serve(listener, app.into_make_service_with_connect_info::<SocketAddr>()).await
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    tracing_subscriber::fmt().init();
    let metrics =
        PrometheusBuilder::new().set_buckets(&[0.001, 0.01, 0.1, 1.0, 10.0])?.install_recorder()?;
    let listener =
        TcpListener::bind(std::env::args().nth(1).unwrap_or("127.0.0.1:3000".into())).await?;
    let token = format!("{:x}", RandomState::new().hash_one(()));
    println!("open http://{}/ops/status?token={token}", listener.local_addr()?);
    Ok(serve(listener, Admission::new(policy()?), metrics, &token).await?)
}

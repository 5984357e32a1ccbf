//! An axum server with a streamed route, an exempt health check, Prometheus metrics and graceful
//! shutdown on Ctrl-C.
//!
//! ```text
//! cargo run --example axum_server [ADDRESS]
//! curl -N -H 'x-tenant: acme' localhost:3000/stream
//! curl localhost:3000/metrics
//! ```

use std::convert::Infallible;
use std::time::Duration;

use axum::{Router, body::Body, extract::Request, routing::get};
use futures::StreamExt;
use metrics_exporter_prometheus::PrometheusBuilder;
use tokio::net::TcpListener;
use tower::BoxError;
use tower_fair_admission::{Admission, FairAdmissionLayer, Policy, Ticket};

/// A real server takes the tenant from its authentication, not from a header that clients set.
fn ticket(request: &Request) -> Option<Ticket> {
    if request.uri().path() == "/health" {
        return Some(Ticket::new("probe").exempt());
    }
    Some(Ticket::new(request.headers().get("x-tenant")?.to_str().ok()?))
}

/// Holds its slot until the last line is sent, or the client hangs up.
async fn stream() -> Body {
    Body::from_stream(futures::stream::iter(1..=10).then(async |line| {
        tokio::time::sleep(Duration::from_millis(100)).await;
        Ok::<_, Infallible>(format!("line {line}\n"))
    }))
}

pub async fn serve(
    listener: TcpListener,
    stop: impl Future + Send + 'static,
) -> Result<(), BoxError> {
    // The recorder comes first, because an `Admission` registers its metrics when it is made.
    let metrics = PrometheusBuilder::new()
        .set_buckets(&[0.001, 0.01, 0.1, 1.0, 10.0, 30.0])?
        .install_recorder()?;
    let admission = Admission::new(Policy::builder().capacity(4).build()?);

    let app = Router::new()
        .route("/", get(async || "hello\n"))
        .route("/stream", get(stream))
        .route("/health", get(async || "ok\n"))
        .layer(FairAdmissionLayer::new(admission.clone(), ticket).http())
        // Routes added after the layer are outside it.
        .route("/metrics", get(async move || metrics.render()));

    let closing = admission.clone();
    let shutdown = async move {
        stop.await;
        // Waiting requests get a 503 now; running ones finish.
        closing.close();
    };
    axum::serve(listener, app).with_graceful_shutdown(shutdown).await?;
    admission.drained().await;
    Ok(())
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let listener =
        TcpListener::bind(std::env::args().nth(1).unwrap_or("127.0.0.1:3000".into())).await?;
    println!("listening on http://{}", listener.local_addr()?);
    serve(listener, tokio::signal::ctrl_c()).await
}

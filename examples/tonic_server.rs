//! A tonic server whose unary and streaming calls share four slots fairly.
//!
//! It serves gRPC's standard health service, whose code comes ready-made, so it builds without
//! protoc: `Check` is unary and `Watch` is a stream. Add your own services in the same way.
//!
//! `cargo run --example tonic_server [ADDRESS]`

use std::time::Duration;

use http::HeaderName;
use tokio::net::TcpListener;
use tonic::transport::{Server, server::TcpIncoming};
use tower::BoxError;
use tower_fair_admission::{Admission, FairAdmissionLayer, HeaderExtractor, Policy};

pub fn admission() -> Result<Admission, BoxError> {
    let policy = Policy::builder()
        .capacity(4)
        .max_queued_requests_per_tenant(8)
        .queue_timeout(Duration::from_secs(5));
    Ok(Admission::new(policy.build()?))
}

pub async fn serve(listener: TcpListener, admission: Admission) -> Result<(), BoxError> {
    let (_reporter, health) = tonic_health::server::health_reporter();
    // Metadata is headers. A real server takes the tenant from its authentication instead.
    let tenants = HeaderExtractor::new(HeaderName::from_static("x-tenant"));
    Server::builder()
        // Without `.http()`, a stream would give up its slot as soon as it began.
        .layer(FairAdmissionLayer::new(admission, tenants).http())
        .add_service(health)
        .serve_with_incoming(TcpIncoming::from(listener).with_nodelay(Some(true)))
        .await?;
    Ok(())
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let listener =
        TcpListener::bind(std::env::args().nth(1).unwrap_or("127.0.0.1:50051".into())).await?;
    println!("listening on {}", listener.local_addr()?);
    serve(listener, admission()?).await
}

//! The program that `.ci/outside` builds: the README's axum app, and a tonic app.

include!("readme.rs");

use tonic::transport::{Endpoint, Server, server::TcpIncoming};
use tonic_health::pb::{HealthCheckRequest, health_client::HealthClient};
use tower::{BoxError, ServiceExt};
use tower_fair_admission::Policy;

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    for (tenant, status) in [("acme", 200), ("", 403)] {
        let request = axum::http::Request::get("/").header("x-tenant", tenant).body(String::new())?;
        assert_eq!(app().oneshot(request).await?.status(), status);
    }

    let admission = Admission::new(Policy::builder().capacity(1).queue_budget(0).build()?);
    let tenants = HeaderExtractor::new(HeaderName::from_static("x-tenant")).anonymous("guest");
    let incoming = TcpIncoming::bind("127.0.0.1:0".parse()?)?;
    let url = format!("http://{}", incoming.local_addr()?);
    let (_reporter, health) = tonic_health::server::health_reporter();
    let mut server = Server::builder().layer(FairAdmissionLayer::new(admission, tenants).http());
    tokio::spawn(server.add_service(health).serve_with_incoming(incoming));

    let mut client = HealthClient::new(Endpoint::new(url)?.connect().await?);
    let _stream = client.watch(HealthCheckRequest::default()).await?;
    let refusal = client.check(HealthCheckRequest::default()).await.unwrap_err();
    assert_eq!(refusal.code(), tonic::Code::ResourceExhausted);
    Ok(())
}

//! A hyper server whose ceiling moves while it runs: type a number to set it, or 0 to pause.
//!
//! ```text
//! cargo run --example hyper_server [ADDRESS]
//! curl -H 'x-tenant: acme' localhost:3000
//! ```

use std::convert::Infallible;
use std::time::Duration;

use http::{HeaderName, Request, Response};
use http_body_util::Full;
use hyper::body::{Bytes, Incoming};
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::{server::conn::auto, service::TowerToHyperService};
use tokio::{net::TcpListener, sync::watch};
use tower::{BoxError, ServiceBuilder};
use tower_fair_admission::{
    Admission, CapacityRevision, FairAdmissionLayer, HeaderExtractor, PartitionPolicy, Policy,
};

async fn hello(_: Request<Incoming>) -> Result<Response<Full<Bytes>>, Infallible> {
    tokio::time::sleep(Duration::from_millis(100)).await;
    Ok(Response::new("hello\n".into()))
}

pub fn admission(feed: watch::Receiver<CapacityRevision>) -> Result<Admission, BoxError> {
    // A feed sets ceilings by partition, and never above the static capacity.
    let policy = Policy::builder().partition("api", PartitionPolicy::new(64)).build()?;
    Ok(Admission::with_feed(policy, feed)?)
}

pub async fn serve(listener: TcpListener, admission: Admission) -> Result<(), BoxError> {
    // A real server takes the tenant from its authentication instead.
    let tenants = HeaderExtractor::new(HeaderName::from_static("x-tenant"));
    let service = ServiceBuilder::new()
        .layer(FairAdmissionLayer::new(admission, tenants).http())
        .service_fn(hello);
    loop {
        let (socket, _) = listener.accept().await?;
        let service = TowerToHyperService::new(service.clone());
        tokio::spawn(async move {
            auto::Builder::new(TokioExecutor::new())
                .serve_connection(TokioIo::new(socket), service)
                .await
        });
    }
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let (ceilings, feed) = watch::channel(CapacityRevision::new().with_ceiling("api", 4));
    std::thread::spawn(move || {
        for line in std::io::stdin().lines().map_while(Result::ok) {
            match line.trim().parse() {
                Ok(ceiling) => {
                    ceilings.send_modify(|revision| revision.set_ceiling("api", ceiling))
                }
                Err(error) => eprintln!("{line:?} is not a ceiling: {error}"),
            }
        }
    });
    let listener =
        TcpListener::bind(std::env::args().nth(1).unwrap_or("127.0.0.1:3000".into())).await?;
    println!("listening on http://{}; the ceiling is 4, type another", listener.local_addr()?);
    serve(listener, admission(feed)?).await
}

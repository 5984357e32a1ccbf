//! The status page under simulated load: 40,000 quiet tenants, a few busy ones, a flood that is
//! throttled after twenty seconds, and a ceiling that moves.
//!
//! `cargo run --features status --example status_page [ADDRESS]`

use std::time::Duration;

use axum::Router;
use tokio::{net::TcpListener, sync::watch, time::sleep};
use tower::BoxError;
use tower_fair_admission::{
    Admission, CapacityRevision, Override, PartitionPolicy, Policy, StatusService, TenantPolicy,
    Ticket,
};

/// Sends `rate` requests a second, each holding its slot for about a fifth of a second.
fn send(admission: &Admission, rate: u32, ticket: impl Fn() -> Ticket + Send + 'static) {
    let (admission, mut ticks) =
        (admission.clone(), tokio::time::interval(Duration::from_secs(1) / rate));
    tokio::spawn(async move {
        loop {
            ticks.tick().await;
            let acquire = admission.acquire(ticket());
            tokio::spawn(async {
                if let Ok(_permit) = acquire.await {
                    sleep(Duration::from_millis(fastrand::u64(100..300))).await;
                }
            });
        }
    });
}

pub fn start() -> Result<Admission, BoxError> {
    let (ceilings, feed) = watch::channel(CapacityRevision::new().with_ceiling("api", 48));
    let policy = Policy::builder()
        .partition("api", PartitionPolicy::new(64))
        .tenant("acme", TenantPolicy::new().weight(3.0));
    let admission = Admission::with_feed(policy.build()?, feed)?;
    send(&admission, 40, || Ticket::new(format!("customer-{}", fastrand::u32(..40_000))));
    for (tenant, rate) in [("scraper", 600), ("acme", 90), ("globex", 60), ("initech", 15)] {
        send(&admission, rate, move || Ticket::new(tenant));
    }

    let operator = admission.clone();
    tokio::spawn(async move {
        sleep(Duration::from_secs(20)).await;
        operator
            .set_override("scraper", Override::throttle(4).expires_in(Duration::from_secs(600)));
    });
    tokio::spawn(async move {
        for ceiling in [48, 32, 40].into_iter().cycle() {
            ceilings.send_modify(|revision| revision.set_ceiling("api", ceiling));
            sleep(Duration::from_secs(9)).await;
        }
    });
    Ok(admission)
}

pub async fn serve(listener: TcpListener, admission: Admission) -> Result<(), BoxError> {
    // It shows tenant ids: in production, put your authentication in front of it.
    Ok(axum::serve(listener, Router::new().route_service("/", StatusService::new(admission)))
        .await?)
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let listener =
        TcpListener::bind(std::env::args().nth(1).unwrap_or("127.0.0.1:3000".into())).await?;
    println!("open http://{}", listener.local_addr()?);
    serve(listener, start()?).await
}

//! Floods one axum application on loopback, with and without this crate, and shows what the quiet
//! tenants got.

pub mod application;
pub mod load;

use std::sync::Arc;
use std::time::Duration;

use application::{CONNECTIONS, Flood};
use axum::Router;
use axum::http::HeaderName;
use tokio::sync::Semaphore;
use tower::{BoxError, limit::ConcurrencyLimit};
use tower_fair_admission::{Admission, FairAdmissionLayer, HeaderExtractor};

pub const FLOOD: Flood = Flood { is_of_exports: false, load: 2.5, patience: 5.0, length: 12.0 };

/// The application on a simulated database. As on a real one, a query runs on after its client has left.
pub fn app() -> Router {
    let pool = Arc::new(Semaphore::new(CONNECTIONS));
    application::router(move |seconds| {
        let connection = pool.clone().acquire_owned();
        async move {
            let connection = connection.await?;
            let query = tokio::spawn(async move {
                tokio::time::sleep(Duration::from_secs_f64(seconds)).await;
                drop(connection);
            });
            Ok(query.await?)
        }
    })
}

pub fn protect(app: Router, admission: Admission) -> Router {
    let tenants = HeaderExtractor::new(HeaderName::from_static("x-tenant"));
    app.layer(FairAdmissionLayer::new(admission, tenants).http())
}

pub async fn run() -> Result<(), BoxError> {
    let Flood { load, patience, length, .. } = FLOOD;
    println!("An application has a pool of {CONNECTIONS} connections, and 100 idle streams.");
    println!("For {length} s, one tenant asks for {load} times the reports that the pool can run,");
    println!("and hangs up after {patience} s. The others give up on a request after a second.\n");
    println!(
        "{:22}{:>16}{:>12}{:>16}{:>12}",
        "", "lookups served", "median", "other route", "goodput"
    );
    let admission = Admission::auto();
    let limited = Router::new().fallback_service(ConcurrencyLimit::new(app(), 128));
    // Each has a database of its own, and mostly sleeps, so they can run side by side.
    let (free, limited, fair) = futures::try_join!(
        FLOOD.run(app()),
        FLOOD.run(limited),
        FLOOD.run(protect(app(), admission.clone()))
    )?;
    for (name, outcome) in
        [("no limit", free), ("ConcurrencyLimit(128)", limited), ("Admission::auto()", fair)]
    {
        let median = Some(1000.0 * outcome.lookups.latency(0.5)).filter(|it| it.is_finite());
        println!(
            "{name:22}{:>15.0}%{:>12}{:>15.0}%{:>11.0}%",
            100.0 * outcome.lookups.served(),
            median.map_or("-".to_owned(), |it| format!("{it:.0} ms")),
            100.0 * outcome.profiles.served(),
            100.0 * outcome.goodput,
        );
    }
    for episode in admission.snapshot().partitions()[0].episodes() {
        println!("\n{episode}");
    }
    Ok(())
}

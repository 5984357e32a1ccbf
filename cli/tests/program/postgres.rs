//! The README's line before an axum application.

use std::sync::{Arc, Mutex};

use axum::extract::Request;
use tower::util::MapRequestLayer;
use tower_fair_admission::{Admission, Meter};

use crate::server::Postgres;
use fair_admission::demo::application::{Flood, Outcome, router};

/// Also gives the paths of the requests that waited for a slot. Abandoned queries run on, so each run has
/// a server of its own.
async fn run(flood: Flood, admission: Option<&Admission>) -> (Outcome, Vec<String>) {
    let server = tokio::task::spawn_blocking(Postgres::start).await.unwrap();
    let pool = server.pool();
    let app = router(move |seconds| {
        let pool = pool.clone();
        async move { Ok(pool.get().await?.batch_execute(&format!("SELECT pg_sleep({seconds})")).await?) }
    });
    let delayed = Arc::new(Mutex::new(Vec::new()));
    let record = delayed.clone();
    let app = app.layer(MapRequestLayer::new(move |request: Request| {
        if request.extensions().get::<Meter>().is_some_and(|meter| !meter.waited().is_zero()) {
            record.lock().unwrap().push(request.uri().path().to_owned());
        }
        request
    }));
    let app = admission.iter().fold(app, |app, &it| fair_admission::demo::protect(app, it.clone()));
    let outcome = flood.run(app).await.unwrap();
    println!(
        "{flood:?}, protected: {}: lookups {:.3} (median {:.3} s), other route {:.3} (p99 {:.3} s), goodput {:.3}",
        admission.is_some(),
        outcome.lookups.served(),
        outcome.lookups.latency(0.5),
        outcome.profiles.served(),
        outcome.profiles.latency(0.99),
        outcome.goodput,
    );
    (outcome, std::mem::take(&mut delayed.lock().unwrap()))
}

const REPORTS: Flood = Flood { is_of_exports: false, load: 2.5, patience: 60.0, length: 24.0 };

#[tokio::test]
#[ignore = "needs postgresql"]
async fn a_calm_application_is_left_alone() {
    let admission = Admission::auto();
    let (outcome, delayed) = run(Flood { load: 0.0, ..REPORTS }, Some(&admission)).await;
    assert_eq!((outcome.lookups.served(), outcome.profiles.served()), (1.0, 1.0));
    assert!(admission.snapshot().partitions()[0].episodes().is_empty());
    // The streams open all at once, so they are paced.
    assert!(delayed.iter().all(|path| path == "/events"), "{delayed:?}");
}

async fn assert_protects_from(flood: Flood) {
    let admission = Admission::auto();
    let (outcome, delayed) = run(flood, Some(&admission)).await;
    assert!(!delayed.iter().any(|path| path.starts_with("/profiles")));
    assert!(outcome.lookups.served() >= 0.97 && outcome.goodput >= 0.8);
    assert_eq!(outcome.profiles.served(), 1.0);
    let snapshot = admission.snapshot();
    let episode = &snapshot.partitions()[0].episodes()[0];
    assert_eq!(episode.tenants().next(), Some("noisy-1"));
    assert!(episode.routes().iter().all(|route| !route.name().contains("profiles")), "{episode}");
}

#[tokio::test]
#[ignore = "needs postgresql"]
async fn a_flood_takes_an_unprotected_application_down() {
    let (outcome, _) = run(Flood { patience: 5.0, ..REPORTS }, None).await;
    assert!(outcome.lookups.served() < 0.1);
}

#[tokio::test]
#[ignore = "needs postgresql"]
async fn a_patient_flood_of_reports_is_held_back() {
    assert_protects_from(REPORTS).await;
}

#[tokio::test]
#[ignore = "needs postgresql"]
async fn a_flood_of_reports_that_hangs_up_is_held_back() {
    assert_protects_from(Flood { patience: 5.0, ..REPORTS }).await;
}

#[tokio::test]
#[ignore = "needs postgresql"]
async fn a_patient_flood_of_exports_is_held_back() {
    assert_protects_from(Flood { is_of_exports: true, ..REPORTS }).await;
}

#[tokio::test]
#[ignore = "needs postgresql"]
async fn a_flood_of_exports_that_hangs_up_is_held_back() {
    assert_protects_from(Flood { is_of_exports: true, patience: 5.0, ..REPORTS }).await;
}

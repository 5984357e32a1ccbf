//! The scraper, against servers on loopback.

use std::convert::Infallible;

use axum::{Router, body::Body, routing::get};
use http::{HeaderMap, StatusCode, Uri, header::AUTHORIZATION};
use tokio::sync::watch;
use tower_fair_admission::capacity::{EngineController, Engines, Scraper};

use crate::client::listen;
use crate::support::{Metrics, eventually, secs};
use crate::{CAPACITY, controlled, decided};

async fn full_engine(headers: HeaderMap) -> Result<&'static str, StatusCode> {
    let page = "llamacpp:requests_processing 9\nllamacpp:requests_deferred 1\n";
    headers
        .get(AUTHORIZATION)
        .filter(|key| *key == "Bearer key")
        .map(|_| page)
        .ok_or(StatusCode::UNAUTHORIZED)
}

#[tokio::test]
async fn bad_replicas_affect_no_other_and_the_list_can_change() {
    let (metrics, (listener, address), (_, nobody)) =
        (Metrics::install(), listen().await, listen().await);
    let endless = futures::stream::repeat(Ok::<_, Infallible>("# padding\n"));
    let app = Router::new()
        .route("/good", get(full_engine))
        .route("/silent", get(std::future::pending::<()>))
        .route(
            "/stalled",
            get(async || {
                Body::from_stream(futures::stream::pending::<Result<String, Infallible>>())
            }),
        )
        .route("/endless", get(async || Body::from_stream(endless)))
        .route("/garbled", get(async || &b"llamacpp:requests_processing \xff"[..]))
        .route("/empty", get(async || ""));
    tokio::spawn(axum::serve(listener, app).into_future());
    let url = |path: &str| format!("http://{address}/{path}").parse::<Uri>().unwrap();
    let good =
        |count| (0..count).map(|replica| url(&format!("good?{replica}"))).collect::<Vec<_>>();
    let mut bad = ["silent", "stalled", "endless", "garbled", "empty", "absent"].map(url).to_vec();
    bad.push(format!("http://{nobody}/").parse().unwrap());

    let (engines, (list, urls)) =
        (Engines::new(), watch::channel([bad, good(7), good(2)].concat()));
    let admission = controlled(EngineController::new(engines.clone()).max_age(secs(1.5)));
    let scraper = Scraper::new(engines).interval(secs(0.05)).timeout(secs(1.0)).max_bytes(1000);
    let scraping =
        tokio::spawn(scraper.header(AUTHORIZATION, "Bearer key".parse().unwrap()).run(urls));
    eventually("the good ones count", || decided(&admission) == (70, "replicas_silent")).await;
    eventually("the slow ones time out", || metrics.text().contains(r#"cause="timeout""#)).await;
    for cause in ["connection", "status", "too_large", "garbled", "missing"] {
        assert!(metrics.sum("scrape_failures_total", &[&format!("cause={cause}")]) > 0.0);
    }
    metrics.assert_documented();

    list.send(good(2)).unwrap();
    eventually("replicas leave", || decided(&admission) == (20, "engines_full")).await;
    list.send(good(3)).unwrap();
    drop(list);
    eventually("a replica joins", || decided(&admission) == (30, "engines_full")).await;
    scraping.abort();
    eventually("scraping stops", || decided(&admission) == (CAPACITY, "telemetry_stale")).await;
}

//! The scraper, against servers on loopback.

use std::convert::Infallible;

use std::sync::Arc;

use axum::{Router, body::Body, response::Redirect, routing::get};
use http::{HeaderMap, StatusCode, Uri, header::AUTHORIZATION};
use rustls::pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::sync::watch;
use tower_fair_admission::capacity::{EngineController, Engines, Scraper};

use crate::client::listen;
use crate::support::{Log, Metrics, certificate, eventually, secs};
use crate::{CAPACITY, controlled, decided};

const PAGE: &str = "llamacpp:requests_processing 9\nllamacpp:requests_deferred 1\n";

async fn full_engine(headers: HeaderMap) -> Result<&'static str, StatusCode> {
    headers
        .get(AUTHORIZATION)
        .filter(|key| *key == "Bearer key")
        .map(|_| PAGE)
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

fn scrape(
    scraper: impl FnOnce(Scraper) -> Scraper,
    url: String,
) -> tower_fair_admission::Admission {
    let engines = Engines::new();
    tokio::spawn(
        scraper(Scraper::new(engines.clone())).run(watch::channel(vec![url.parse().unwrap()]).1),
    );
    controlled(EngineController::new(engines))
}

#[tokio::test]
async fn credentials_follow_a_redirect_within_the_origin_only_and_are_not_logged() {
    let (log, (listener, address), (other, elsewhere)) =
        (Log::of_this_thread(), listen().await, listen().await);
    let guarded = async |headers: HeaderMap| {
        // It is `me:s3cret/`.
        if headers[AUTHORIZATION] == "Basic bWU6czNjcmV0Lw==" { PAGE } else { "" }
    };
    let app = Router::new()
        .route("/metrics", get(async || Redirect::temporary("metrics/")))
        .route("/metrics/", get(guarded))
        .route("/loop", get(async || Redirect::temporary("/loop")))
        .route("/away", get(async move || Redirect::temporary(&format!("http://{elsewhere}/"))));
    tokio::spawn(axum::serve(listener, app).into_future());
    let [good, _away, _looping] = ["metrics", "away", "loop"]
        .map(|path| scrape(|scraper| scraper, format!("http://me:s3cret%2F@{address}/{path}")));
    eventually("two fail", || {
        log.lines_with(&["another origin"]) + log.lines_with(&["3 redirects"]) == 2
    })
    .await;
    eventually("one is read", || crate::pool(&good).ceiling() == 10).await;
    assert!(futures::FutureExt::now_or_never(other.accept()).is_none());
    assert_eq!(log.lines_with(&["s3cret"]), 0);
}

#[tokio::test]
async fn a_tgi_that_has_had_no_traffic_is_idle() {
    let (listener, address) = listen().await;
    let info = get(async || r#"{"router":"text-generation-router"}"#);
    tokio::spawn(
        axum::serve(
            listener,
            Router::new().route("/metrics", get(async || "")).route("/info", info),
        )
        .into_future(),
    );
    let admission = scrape(|scraper| scraper, format!("http://{address}/metrics"));
    eventually("it is read", || {
        crate::pool(&admission).decision().is_some_and(|it| it.reason() == "engines_have_room")
    })
    .await;
}

#[tokio::test]
#[ignore = "needs openssl"]
async fn https_works_and_an_unknown_certificate_is_refused() {
    let (log, folder, (listener, address)) = (Log::of_this_thread(), certificate(), listen().await);
    let (chain, key) = (
        folder.path().join("cert"),
        PrivateKeyDer::from_pem_file(folder.path().join("key")).unwrap(),
    );
    let tls = rustls::ServerConfig::builder_with_provider(
        rustls::crypto::aws_lc_rs::default_provider().into(),
    );
    let tls = tls.with_safe_default_protocol_versions().unwrap().with_no_client_auth();
    let tls =
        tls.with_single_cert(vec![CertificateDer::from_pem_file(&chain).unwrap()], key).unwrap();
    let acceptor = tokio_rustls::TlsAcceptor::from(Arc::new(tls));
    tokio::spawn(async move {
        loop {
            let Ok(mut stream) = acceptor.accept(listener.accept().await.unwrap().0).await else {
                continue;
            };
            _ = stream.read(&mut [0; 1024]).await;
            _ = stream.write_all(format!("HTTP/1.0 200 OK\r\n\r\n{PAGE}").as_bytes()).await;
            _ = stream.shutdown().await;
        }
    });
    let url = format!("https://{address}/metrics");
    let trusting = scrape(
        |scraper| scraper.root_certificates(std::fs::read(&chain).unwrap()).unwrap(),
        url.clone(),
    );
    let doubting = scrape(|scraper| scraper, url);
    eventually("it is read", || crate::pool(&trusting).ceiling() == 10).await;
    eventually("it is refused", || log.lines_with(&["WARN", "certificate"]) == 1).await;
    assert_eq!(crate::pool(&doubting).ceiling(), CAPACITY);
    assert!(Scraper::new(Engines::new()).root_certificates("nonsense").is_err());
}

//! `FairMiddleware`, with reqwest and a server on loopback.

use axum::response::{IntoResponse, Redirect};
use axum::{Router, body::Body, routing::get};
use futures::{StreamExt, stream};
use http::{HeaderMap, StatusCode};
use reqwest_middleware::{ClientBuilder, ClientWithMiddleware, Error};
use tokio::time::{Instant, timeout};
use tower_fair_admission::{FairMiddleware, Reason, Rejection, Ticket};

use crate::client::listen;
use crate::support::{admission, counts, eventually, policy, secs};

async fn server() -> String {
    let endless = async || {
        Body::from_stream(stream::iter([Ok::<_, std::io::Error>("first")]).chain(stream::pending()))
    };
    let baggage = async |headers: HeaderMap| format!("{:?}", headers.get("baggage"));
    let refusal = async || (StatusCode::TOO_MANY_REQUESTS, [("retry-after", "60")]).into_response();
    let app = Router::new()
        .route("/endless", get(endless))
        .route("/baggage", get(baggage))
        .route("/moved", get(async || Redirect::to("/baggage")))
        .route("/silent", get(std::future::pending::<()>))
        .route("/refusal", get(refusal));
    let (listener, address) = listen().await;
    tokio::spawn(axum::serve(listener, app).into_future());
    format!("http://{address}")
}

fn client(middleware: FairMiddleware) -> ClientWithMiddleware {
    ClientBuilder::new(reqwest::Client::builder().no_proxy().build().unwrap())
        .with(middleware)
        .build()
}

fn reason(error: Error) -> Reason {
    let Error::Middleware(error) = error else { panic!("{error}") };
    error.downcast_ref::<Rejection>().unwrap().reason()
}

#[tokio::test]
async fn a_slot_is_held_until_the_body_ends() {
    let (admission, url) = (admission(policy(2)), format!("{}/endless", server().await));
    let client = client(FairMiddleware::new(admission.clone()));
    let (opened, mut bodies) = tokio::sync::mpsc::unbounded_channel();
    for _ in 0..20 {
        let (call, opened) = (client.get(&url).send(), opened.clone());
        tokio::spawn(
            Ticket::new("acme").scope(async move { drop(opened.send(call.await.unwrap())) }),
        );
    }
    let [mut first, _second] = [bodies.recv().await.unwrap(), bodies.recv().await.unwrap()];
    assert_eq!(first.chunk().await.unwrap().unwrap(), "first");
    assert_eq!(counts(&admission), (2, 18));
    drop(first);
    eventually("one more opens", || counts(&admission) == (2, 17)).await;
}

#[tokio::test]
async fn the_wait_counts_against_the_timeout() {
    let (admission, url) = (admission(policy(1)), format!("{}/silent", server().await));
    let client = client(FairMiddleware::new(admission.clone()).timeout(secs(1.0)));
    let busy = admission.adopt(Ticket::new("other"));
    tokio::time::pause();
    let start = Instant::now();
    assert_eq!(reason(client.get(&url).send().await.unwrap_err()), Reason::TimedOut);
    assert_eq!(start.elapsed().as_secs(), 1);

    let (start, call) = (Instant::now(), client.get(&url).timeout(secs(10.0)).send());
    let (result, ()) = tokio::join!(call, async {
        tokio::time::sleep(secs(7.0)).await;
        drop(busy);
    });
    assert!(result.unwrap_err().is_timeout());
    assert_eq!((start.elapsed().as_secs(), counts(&admission)), (10, (0, 0)));
}

#[tokio::test]
async fn nothing_is_told_to_an_upstream_unless_asked() {
    let (middleware, base) = (FairMiddleware::new(admission(policy(1))), server().await);
    let told = "Some(\"admission.tenant=acme,admission.class=default\")";
    for (middleware, expected) in [(middleware.clone(), "None"), (middleware.propagate(), told)] {
        let call = client(middleware).get(format!("{base}/moved")).send();
        let response = Ticket::new("acme").scope(call).await.unwrap();
        assert_eq!(response.url().path(), "/baggage");
        assert_eq!(response.content_length(), Some(expected.len() as u64));
        assert_eq!(response.text().await.unwrap(), expected);
    }
}

#[tokio::test]
async fn pushback_pauses_all_or_one_tenant() {
    let (base, new) = (server().await, || FairMiddleware::new(admission(policy(4))));
    for (middleware, pauses_all) in
        [(new(), true), (new().follow_pushback_per_tenant(), false), (new().propagate(), false)]
    {
        let client = client(middleware);
        let call = async |tenant, path| {
            let request = client.get(format!("{base}/{path}")).with_extension(Ticket::new(tenant));
            timeout(secs(20.0), request.timeout(secs(1.0)).send()).await.unwrap()
        };
        assert_eq!(call("noisy", "refusal").await.unwrap().status(), 429);
        assert!(call("noisy", "baggage").await.is_err());
        assert_eq!(call("quiet", "baggage").await.is_err(), pauses_all);
    }
}

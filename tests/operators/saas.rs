//! The SaaS example, over real sockets.

#[path = "../../examples/saas_api/main.rs"]
#[allow(dead_code, reason = "its `main` is left out")]
mod saas_api;

use futures::{SinkExt, StreamExt};
use hyper_util::{client::legacy::Client, rt::TokioExecutor};
use tower_fair_admission::Admission;

use crate::client::{listen, text};
use crate::support::{Metrics, counts, eventually, metric_sum};

#[tokio::test]
async fn the_saas_example_does_what_its_guide_says() {
    let (metrics, (listener, address)) = (Metrics::install(), listen().await);
    let admission = Admission::new(saas_api::policy().unwrap());
    tokio::spawn(saas_api::serve(listener, admission.clone(), metrics.handle.clone(), "secret"));
    let send = |path: &str, key: &str, body: &str| {
        let request = http::Request::builder()
            .uri(format!("http://{address}{path}"))
            .header("content-type", "application/json");
        let request = if key.is_empty() {
            request
        } else {
            request.header("authorization", format!("Bearer {key}"))
        };
        let request = request.method(if body.is_empty() { "GET" } else { "POST" });
        Client::builder(TokioExecutor::new())
            .build_http()
            .request(request.body(body.to_owned()).unwrap())
    };
    let status = async |path, key, body| send(path, key, body).await.unwrap().status();
    assert_eq!(
        send("/items", "acme-web", "").await.unwrap().headers()["server-timing"],
        "queue;dur=0"
    );
    assert_eq!(
        [status("/items", "wrong", "").await, status("/ops/status", "acme-web", "").await],
        [401, 401]
    );

    let events = send("/events", "globex-web", "").await.unwrap();
    let (mut socket, _) =
        tokio_tungstenite::connect_async(format!("ws://{address}/socket")).await.unwrap();
    let mut say = async |text: &str| {
        socket.send(text.into()).await.unwrap();
        socket.next().await.unwrap().unwrap().to_string()
    };
    assert_eq!((say("hello").await, events.status().as_u16()), ("HELLO".into(), 200));
    assert_eq!(counts(&admission), (0, 0));

    tokio::spawn(send("/export", "acme-script", ""));
    eventually("the export runs", || counts(&admission) == (4, 0)).await;
    let page = text(send("/ops/status?token=secret&format=json", "", "").await.unwrap()).await;
    assert!(page.contains(r#""name":"nightly-sync""#), "{page}");

    assert_eq!(
        status("/ops/overrides", "secret", r#"{"tenant": "127.0.0.1", "max_in_flight": 0}"#).await,
        200
    );
    assert_eq!([status("/items", "", "").await, status("/health", "", "").await], [403, 200]);
    assert!(say("again").await.contains("blocked"));
    let exported = text(send("/ops/metrics", "secret", "").await.unwrap()).await;
    assert_eq!(metric_sum(&exported, "tier_rejected_total", &["tier=anonymous"]), 2.0);
}

//! The gateway example over real sockets.

use axum::{Router, body::Body, extract::Request, routing::post};
use http_body_util::BodyExt;
use serde_json::{Value, json};

use crate::client::{get, listen, text};
use crate::error_of;
use crate::gateway::{Gateway, ask, engine, long_stream, serve};
use crate::support::{Metrics, counts, eventually, secs};
use fair_admission::gateway::config::Config;

#[tokio::test]
async fn it_authenticates_proxies_and_charges_what_was_used() {
    let metrics = Metrics::install();
    let gateway = Gateway::start(&[engine().await], "").await;
    assert_eq!(error_of(ask(gateway.api, "sk-c", long_stream()).await).await.1, "invalid_api_key");
    assert_eq!(
        error_of(ask(gateway.api, "sk-a", json!({ "model": "x" })).await).await.1,
        "model_not_found"
    );
    assert_eq!(get(gateway.api, "/metrics", None).await.status(), 401);

    let answer = text(
        ask(gateway.api, "sk-a", json!({ "model": "m", "messages": ["what is two and two?"] }))
            .await,
    )
    .await;
    let used =
        serde_json::from_str::<Value>(&answer).unwrap()["usage"]["total_tokens"].as_f64().unwrap();
    assert_eq!(metrics.sum("settled_cost_total", &[]), used);

    let mut stream = ask(gateway.api, "sk-a", long_stream()).await;
    stream.frame().await.unwrap().unwrap();
    drop(stream);
    eventually("the hang-up is seen", || counts(&gateway.admission) == (0, 0)).await;
    assert!((12.0..2000.0).contains(&(metrics.sum("settled_cost_total", &[]) - used)));
}

#[tokio::test]
async fn the_ceiling_follows_the_engine_and_a_quiet_key_goes_ahead_of_a_flood() {
    let gateway = Gateway::start(&[engine().await], "").await;
    let (api, admission) = (gateway.api, &gateway.admission);
    let ceiling = || admission.snapshot().partitions()[0].ceiling();
    eventually("the engine is scraped", || ceiling() < 32).await;
    let hold = || tokio::spawn(async move { text(ask(api, "sk-a", long_stream()).await).await });
    let mut flood = Vec::new();
    for sent in 1..=20 {
        flood.push(hold());
        eventually(
            "it arrives",
            || matches!(counts(admission), (running, queued) if running + queued == sent),
        )
        .await;
    }
    eventually("the ceiling settles", || ceiling() == 3).await;

    let quiet = tokio::spawn(ask(api, "sk-b", json!({ "model": "m", "max_tokens": 1 })));
    eventually(
        "it waits",
        || matches!(counts(admission), (running, queued) if running + queued == 21),
    )
    .await;
    flood.drain(..counts(admission).0).for_each(|running| running.abort());
    // The one that goes first may lose the race into the engine's two slots.
    flood.drain(..2).for_each(|running| running.abort());
    assert_eq!(quiet.await.unwrap().status(), 200);
    assert!(counts(admission).1 > 0);
}

#[tokio::test]
async fn an_upstream_that_is_down_gives_502_and_a_refund_unless_another_is_up() {
    let metrics = Metrics::install();
    let (_, down) = listen().await;
    let gateway = Gateway::start(&[down], "").await;
    assert_eq!(error_of(ask(gateway.api, "sk-a", long_stream()).await).await.0, 502);
    assert_eq!(
        ["refunds_total", "settled_cost_total"].map(|name| metrics.sum(name, &[])),
        [1.0, 0.0]
    );

    let loading =
        serve(Router::new().fallback(async || http::StatusCode::SERVICE_UNAVAILABLE)).await;
    let gateway = Gateway::start(&[down, loading, engine().await], "").await;
    assert_eq!(ask(gateway.api, "sk-a", long_stream()).await.status(), 200);
}

#[tokio::test]
async fn the_last_line_check_answers_429_and_refunds() {
    let metrics = Metrics::install();
    let gateway = Gateway::start(&[engine().await], "max_requests_per_replica = 1").await;
    let _running = ask(gateway.api, "sk-a", long_stream()).await;
    let (status, code, _) = error_of(ask(gateway.api, "sk-b", long_stream()).await).await;
    assert_eq!((status, code.as_str()), (429, "upstream_full"));
    assert_eq!(metrics.sum("refunds_total", &[]), 1.0);
}

#[tokio::test]
async fn a_client_that_stops_reading_gives_up_its_room_at_the_engine() {
    let endless =
        async || Body::from_stream(futures::stream::repeat(Ok::<_, String>(" ".repeat(1 << 16))));
    let engine = serve(Router::new().route("/v1/chat/completions", post(endless))).await;
    let gateway =
        Gateway::start(&[engine], "max_requests_per_replica = 1\nstall_seconds = 1").await;
    let unread = ask(gateway.api, "sk-a", long_stream()).await;
    let served = async {
        while ask(gateway.api, "sk-b", long_stream()).await.status() != 200 {
            tokio::time::sleep(secs(0.1)).await;
        }
    };
    tokio::time::timeout(secs(20.0), served).await.unwrap();
    assert!(unread.into_body().collect().await.is_err());
}

#[tokio::test]
async fn the_engine_gets_the_body_unchanged_and_never_the_clients_key() {
    let echo = async |request: Request| {
        let headers = format!("{:?}", request.headers());
        assert!(headers.contains("Bearer engine-key") && !headers.contains("sk-a"), "{headers}");
        request.into_body().collect().await.unwrap().to_bytes()
    };
    let engine = serve(Router::new().route("/v1/chat/completions", post(echo))).await;
    let gateway = Gateway::start(&[engine], "api_key = 'engine-key'").await;
    let body = json!({ "model": "m", "prompt": "é".repeat(3 << 20) });
    let (sent, received) = (body.to_string(), text(ask(gateway.api, "sk-a", body).await).await);
    assert!(sent == received);
}

#[test]
fn the_sample_file_listens_on_loopback_only() {
    let config = Config::parse(include_str!("../../samples/gateway.toml")).unwrap();
    assert!(config.listen.ip().is_loopback() && config.admin_listen.ip().is_loopback());
}

#[test]
fn a_bad_gateway_file_is_named_by_its_cause_and_no_key_is_shown() {
    let partition =
        |name| format!("[partition.{name}]\nmodels = ['m']\nreplicas = ['http://127.0.0.1:1']\n");
    for (text, cause) in [
        ("[keys]\nsk-secret = acme".to_owned(), "line 2"),
        (
            format!("{}sk-secret = 'acme'", partition("a")),
            "line 4: unknown field here, expected one of",
        ),
        ("keys = 'sk-secret'".to_owned(), "line 1: invalid type"),
        (
            format!("keys.k = 'a'\n{}", partition("a").replace("//", "//me:secret@")),
            "use `api_key`",
        ),
        (partition("a"), "at least one key"),
        (
            format!("keys.sk-secret = 'a'\n{}{}", partition("a"), partition("b")),
            r#"in partition "a" and in "b""#,
        ),
    ] {
        let error = Config::parse(&text).err().unwrap();
        assert!(error.contains(cause) && !error.contains("secret"), "{error}");
    }
}

#[tokio::test]
#[ignore = "needs python3 with the packages openai and anthropic"]
async fn the_official_python_clients_work_through_it() {
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/../scripts/check_llm_gateway.py");
    let output = tokio::process::Command::new("python3")
        .args([script, &format!("http://{}", engine().await), "--seconds=0"])
        .args(["--program", env!("CARGO_BIN_EXE_fair-admission")])
        .output()
        .await
        .expect("python3 is not installed");
    let (report, log) =
        (String::from_utf8_lossy(&output.stdout), String::from_utf8_lossy(&output.stderr));
    assert!(output.status.success() && report.matches("ok ").count() == 5, "{report}{log}");
}

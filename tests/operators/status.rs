//! The status service, by HTTP and in a browser.

#[path = "../../examples/status_page.rs"]
#[allow(dead_code, reason = "its `main` is left out")]
mod status_page;

use axum::Router;
use serde_json::{Value, json};
use tower::ServiceExt;
use tower_fair_admission::{Admission, Override, PartitionPolicy, Policy, StatusService, Ticket};

use crate::client::{get, listen, text};
use crate::support::{Line, policy, secs};

pub const HOSTILE: &str = r#"<img src=x onerror="document.title='owned'"></script>"#;

fn flooded() -> Line {
    let mut line = Line::new(policy(2).max_queued_requests_per_tenant(3));
    line.send(7, Ticket::new(HOSTILE));
    line.admission.set_override(HOSTILE, Override::throttle(2));
    line.running();
    line
}

fn with_an_observing_partition() -> Policy {
    let policy = Policy::builder()
        .partition("default", PartitionPolicy::new(2))
        .partition("trial", PartitionPolicy::new(1).observe(true))
        .partition("automatic", PartitionPolicy::auto());
    policy.build().unwrap()
}

#[tokio::test(start_paused = true)]
async fn the_json_has_the_snapshot_and_nothing_can_be_changed() {
    let line = flooded();
    tokio::time::sleep(secs(1.0)).await;
    let send = |method: &str| {
        let request = http::Request::builder()
            .method(method)
            .uri("/any/path?token=1&format=json")
            .body(())
            .unwrap();
        StatusService::new(line.admission.clone()).oneshot(request)
    };
    assert_eq!(send("POST").await.unwrap().status(), 405);
    let response = send("GET").await.unwrap();
    assert_eq!(response.headers()["content-type"], "application/json");
    let none = json!({ "in_flight": 0, "queued": 0 });
    let expected = json!({
        "in_flight": 2, "queued": 3, "tracked_tenants": 1,
        "overrides": [{ "tenant": HOSTILE, "max_in_flight": 2, "expires_in_seconds": null }],
        "partitions": [{
            "name": "default", "draining": false, "observing": false, "capacity": 2, "ceiling": 2,
            "feed_state": null, "adaptive_ceiling": null, "adaptive_ceiling_age_seconds": null, "decision": null,
            "in_flight": 2, "queued": 3, "tracked_tenants": 1,
            "classes": { "bulk": none, "default": { "in_flight": 2, "queued": 3 }, "interactive": none, "system": none },
            "top_tenants": [{
                "name": HOSTILE, "in_flight": 2, "queued": 3, "recent_share": 1.0, "fair_share": 1.0,
                "recent_wait_seconds": 0.0, "recent_rejections": 2,
            }],
        }],
    });
    assert_eq!(serde_json::from_str::<Value>(response.body()).unwrap(), expected);
}

#[tokio::test]
async fn the_json_says_when_an_override_is_not_enforced() {
    let admission = crate::support::admission(policy(2).observe(true));
    admission.set_override("scraper", Override::block());
    let request = http::Request::get("/?format=json").body(()).unwrap();
    let response = StatusService::new(admission).oneshot(request).await.unwrap();
    let snapshot: Value = serde_json::from_str(response.body()).unwrap();
    assert_eq!(snapshot["overrides"][0]["enforced"], false);
}

#[tokio::test]
async fn the_example_shows_who_is_flooding() {
    let ((listener, address), admission) = (listen().await, status_page::start().unwrap());
    tokio::spawn(status_page::serve(listener, admission.clone()));
    crate::support::eventually("the flood is rejected", || {
        admission.snapshot().partitions()[0]
            .top_tenants()
            .first()
            .is_some_and(|tenant| tenant.recent_rejections() > 0)
    })
    .await;
    let snapshot: Value =
        serde_json::from_str(&text(get(address, "/?format=json", None).await).await).unwrap();
    let top = snapshot["partitions"][0]["top_tenants"].as_array().unwrap();
    assert_eq!(
        top.iter().max_by_key(|tenant| tenant["recent_rejections"].as_u64()).unwrap()["name"],
        "scraper"
    );
}

/// An admission whose one hostile tenant floods a route with a hostile name, and a backend of four slots.
fn in_an_episode() -> Admission {
    crate::support::paused_runtime().block_on(async {
        let (admission, backend) = (Admission::auto(), tokio::sync::Semaphore::new(4));
        let client = async |n: usize| {
            tokio::time::sleep(secs(if n == 0 { 0.0 } else { 10.0 })).await;
            loop {
                let ticket = Ticket::new(if n == 0 { "quiet" } else { HOSTILE }).route(HOSTILE);
                let _held = (admission.acquire(ticket).await.unwrap(), backend.acquire().await);
                tokio::time::sleep(secs(0.02)).await;
            }
        };
        _ = tokio::time::timeout(secs(20.0), futures::future::join_all((0..50).map(client))).await;
        admission
    })
}

#[tokio::test]
async fn the_json_has_the_episodes_and_the_busiest_routes() {
    let admission = std::thread::spawn(in_an_episode).join().unwrap();
    let request = http::Request::get("/?format=json").body(()).unwrap();
    let body = StatusService::new(admission).oneshot(request).await.unwrap().into_body();
    let partition = &serde_json::from_str::<Value>(&body).unwrap()["partitions"][0];
    let (episode, route) = (&partition["episodes"][0], &partition["top_routes"][0]);
    assert_eq!(
        [&episode["tenants"][0]["name"], &episode["routes"][0]["name"], &route["name"]],
        [HOSTILE; 3]
    );
    assert_eq!([&episode["ongoing"], &episode["enforced"]], [true; 2]);
    assert!(route["limit"].as_u64().unwrap() < 10 && episode["delayed"].as_u64().unwrap() > 100);
    assert!((route["usual_latency_seconds"].as_f64().unwrap() - 0.02).abs() < 0.005);
}

#[tokio::test]
#[cfg(unix)]
#[ignore = "needs chromium"]
async fn the_page_tells_what_happened_and_who_did_it() {
    let (admission, (listener, address)) =
        (std::thread::spawn(in_an_episode).join().unwrap(), listen().await);
    tokio::spawn(status_page::serve(listener, admission));
    let dom = crate::browser::dump_dom(&format!("http://{address}/"), secs(1.5)).await;
    assert!(dom.contains("<title>Admission status</title>") && !dom.contains("<img"), "{dom}");
    for text in [
        ">Since ",
        " is limited to ",
        "The tenant \"&lt;img",
        "<table class=\"routes\">",
        " ms</td><td class=\"alarm\">",
    ] {
        assert!(dom.split("<template").next().unwrap().contains(text), "{text} is not in {dom}");
    }
}

#[tokio::test]
#[cfg(unix)]
#[ignore = "needs chromium"]
async fn the_page_updates_live_and_names_stay_text() {
    let (mut line, (listener, address)) = (flooded(), listen().await);
    line.admission.reconfigure(with_an_observing_partition()).unwrap();
    let (service, admission) = (StatusService::new(line.admission.clone()), line.admission.clone());
    // Each request that the page makes finds one more tenant waiting.
    let arrive = tower::util::MapRequestLayer::new({
        let waiting = std::sync::Arc::new(std::sync::Mutex::new(Vec::new()));
        move |request: axum::extract::Request| {
            let mut waiting = waiting.lock().unwrap();
            let ticket = Ticket::new(format!("visitor-{}", waiting.len()));
            waiting.push(admission.acquire(ticket));
            request
        }
    });
    tokio::spawn(
        axum::serve(
            listener,
            Router::new().route_service("/ops/admission", service).route_layer(arrive),
        )
        .into_future(),
    );

    let dom = crate::browser::dump_dom(&format!("http://{address}/ops/admission"), secs(3.5)).await;

    assert!(dom.contains("<title>Admission status</title>") && !dom.contains("<img"), "{dom}");
    assert!(
        dom.contains("<td>&lt;img src=x onerror=") && dom.contains("is throttled to 2 in flight"),
        "{dom}"
    );
    assert!(dom.contains("in flight, but this is not enforced"), "{dom}");
    assert!(dom.contains("<td>visitor-3</td>") && dom.contains("ceiling 2"), "{dom}");
    assert!(
        dom.contains("ceiling unlimited") && dom.contains("open · nothing is limited"),
        "{dom}"
    );
    let queued_line = dom
        .split(r#"<polyline class="queued" points=""#)
        .nth(1)
        .unwrap()
        .split('"')
        .next()
        .unwrap();
    assert!(queued_line.split(' ').count() >= 3, "{queued_line}");
    assert_eq!(line.running().len(), 2);
}

//! Metrics by tier, and exporters as people set them up.

use axum::{Router, routing::get};
use axum_prometheus::PrometheusMetricLayer;
use metrics_exporter_prometheus::PrometheusBuilder;
use metrics_util::MetricKindMask;
use tower::ServiceExt;
use tower_fair_admission::{FairAdmissionLayer, Override, TenantPolicy, Ticket};

use crate::support::{Line, Metrics, admission, metric_sum, policy, secs};

#[tokio::test]
async fn axum_prometheus_gets_the_metrics_too() {
    let (current, (prometheus, handle)) = (Metrics::install(), PrometheusMetricLayer::pair());
    let layer = FairAdmissionLayer::new(
        admission(policy(3).name("older")),
        |_: &axum::extract::Request| Ticket::new("acme"),
    );
    let app = Router::new().route("/", get(async || ())).layer(layer.http()).layer(prometheus);
    app.oneshot(http::Request::new(String::new())).await.unwrap();
    assert!(handle.render().contains("axum_http_requests_total"));
    for text in [handle.render(), current.text()] {
        let names = ["admitted_total", "queue_wait_seconds_count", "ceiling"];
        assert_eq!(
            names.map(|name| metric_sum(&text, name, &["admission=older"])),
            [1.0, 1.0, 3.0]
        );
    }
}

#[test]
fn series_that_an_exporter_dropped_return_at_a_refresh() {
    let recorder = PrometheusBuilder::new()
        .idle_timeout(MetricKindMask::ALL, Some(secs(0.001)))
        .build_recorder();
    let (handle, _guard) = (recorder.handle(), metrics::set_default_local_recorder(&recorder));
    let admission = admission(policy(8).tier("pro", TenantPolicy::new()));
    let ticket = || Ticket::new("acme").tier("pro");
    let stream = admission.try_acquire(ticket().slots(2)).unwrap();
    // The exporter has its own clock, which cannot be paused.
    let lull = || std::thread::sleep(secs(0.02));
    assert!((0..100).any(|_| (lull(), handle.render().is_empty()).1));

    admission.refresh_metrics();
    drop(admission.try_acquire(ticket()));
    let names = [
        "admitted_total",
        "tier_admitted_total",
        "tier_queue_wait_seconds_count",
        "in_flight",
        "ceiling",
    ];
    let text = handle.render();
    assert_eq!(names.map(|name| metric_sum(&text, name, &[])), [1.0, 1.0, 1.0, 2.0, 8.0]);

    drop(stream);
    for _ in 0..3 {
        lull();
        admission.refresh_metrics();
        let text = handle.render();
        assert_eq!(
            ["admitted_total", "in_flight"].map(|name| metric_sum(&text, name, &[])),
            [1.0, 0.0]
        );
    }
}

#[tokio::test(start_paused = true)]
async fn waits_are_reported_by_tier() {
    let metrics = Metrics::install();
    let mut line = Line::blocked(policy(1).tier("free", TenantPolicy::new()));
    line.send(1, Ticket::new("acme").tier("free"));
    tokio::time::sleep(secs(2.0)).await;
    line.serve(1);
    let waited = |tier| metrics.sum("tier_queue_wait_seconds_sum", &[tier]).round();
    assert_eq!(["tier=free", "tier=other"].map(waited), [2.0, 0.0]);
    metrics.assert_documented();
}

#[tokio::test(start_paused = true)]
async fn observe_mode_says_who_would_have_waited_or_been_refused() {
    let metrics = Metrics::install();
    let free = TenantPolicy::new().max_in_flight(1);
    let mut line = Line::new(
        policy(99).observe(true).tier("free", free).tenant("scraper", TenantPolicy::new()),
    );
    line.admission.set_override("scraper", Override::block());
    line.send(4, Ticket::new("acme").tier("free"));
    line.send(2, Ticket::new("scraper"));
    line.send(1, Ticket::new("quiet"));
    assert_eq!(metrics.sum("tier_observed_total", &["tier=free", "would=wait"]), 3.0);
    assert_eq!(metrics.sum("tenant_observed_total", &["tenant=scraper", "would=refuse"]), 2.0);
    metrics.assert_documented();

    let snapshot = line.admission.snapshot();
    let top = snapshot.partitions()[0].top_tenants().iter();
    let top: Vec<_> =
        top.map(|it| (it.name(), it.recent_would_wait(), it.recent_would_refuse())).collect();
    assert_eq!(top, [("acme", 3, 0), ("scraper", 0, 2), ("quiet", 0, 0)]);
}

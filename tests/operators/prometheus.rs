//! The alert rules, the dashboard and the example's `/metrics`.

#[path = "../../examples/axum_server.rs"]
#[allow(dead_code, reason = "its `main` is left out")]
mod axum_server;

use std::process::Command;

use serde_json::{Value, json};
use tower_fair_admission::fleet::{Fleet, FleetCeiling};
use tower_fair_admission::{
    Admission, CapacityRevision, Fallback, PartitionPolicy, Policy, TenantPolicy,
};

use crate::client::{get, listen, text};
use crate::support::Metrics;

const ALERTS: &str = include_str!("../../docs/prometheus/alerts.yml");
const DASHBOARD: &str = include_str!("../../docs/prometheus/dashboard.json");

#[tokio::test]
async fn every_metric_in_the_rules_and_the_dashboard_exists() {
    let metrics = Metrics::install();
    let (sender, feed) =
        tokio::sync::watch::channel(CapacityRevision::new().with_ceiling("pool", 1));
    let policy = Policy::builder()
        .partition("pool", PartitionPolicy::new(1).adaptive(true).fallback(Fallback::Ceiling(1)))
        .tenant("a", TenantPolicy::new())
        .tier("b", TenantPolicy::new());
    let admission = Admission::with_feed(policy.build().unwrap(), feed).unwrap();
    // It is never polled, so it does not connect.
    let _lease = Fleet::new("redis://127.0.0.1", "test").unwrap().join(
        &admission,
        FleetCeiling::from_policy("pool"),
        sender,
    );
    let exported = metrics.text();
    for file in [ALERTS, DASHBOARD] {
        let words = file.split(|c: char| !c.is_ascii_alphanumeric() && c != '_');
        let names: Vec<_> = words.filter(|word| word.starts_with("fair_admission_")).collect();
        assert!(names.len() > 5);
        for name in names {
            assert!(exported.contains(&format!("\n{name}{{")), "{name} is not exported");
        }
    }
}

/// Runs `promtool check` on `input`, given as a file to `rules` and on standard input to `metrics`.
#[track_caller]
fn promtool_check(what: &str, input: &str) {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, input).unwrap();
    let mut command = Command::new("promtool");
    command
        .args(["check", what])
        .args((what == "rules").then_some(file.path()))
        .stdin(file.reopen().unwrap());
    let output = command.output().expect("promtool is not installed");
    assert!(
        output.status.success(),
        "{}",
        String::from_utf8_lossy(&[output.stdout, output.stderr].concat())
    );
}

#[tokio::test]
#[ignore = "needs promtool (Debian's prometheus)"]
async fn promtool_accepts_the_metrics_the_rules_and_the_dashboards_queries() {
    let (listener, address) = listen().await;
    tokio::spawn(axum_server::serve(listener, std::future::pending::<()>()));
    get(address, "/", Some("acme")).await;
    let exported = text(get(address, "/metrics", None).await).await;
    assert!(exported.contains("fair_admission_queue_wait_seconds_bucket"));
    promtool_check("metrics", &exported);
    promtool_check("rules", ALERTS);

    let dashboard: Value =
        serde_json::from_str(&DASHBOARD.replace("$__rate_interval", "5m")).unwrap();
    let queries = dashboard["panels"]
        .as_array()
        .unwrap()
        .iter()
        .flat_map(|panel| panel["targets"].as_array().unwrap());
    let rules: Vec<_> = queries
        .zip(0..)
        .map(|(query, n)| json!({ "record": format!("query_{n}"), "expr": query["expr"] }))
        .collect();
    promtool_check(
        "rules",
        &json!({ "groups": [{ "name": "dashboard", "rules": rules }] }).to_string(),
    );
}

//! axum's hello world on loopback under wrk: one thread for the server, and one for the load.

use std::process::Command;

use axum::{Router, http::HeaderName, routing::get};
use tower_fair_admission::{FairAdmissionLayer, HeaderExtractor};

use crate::contenders::{Room, admission, with_prometheus};
use crate::load::runtime;
use crate::table::{Sample, compare};

fn requests_per_second(app: Router) -> Sample {
    let report = runtime(1).block_on(async {
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}/", listener.local_addr().unwrap());
        tokio::spawn(axum::serve(listener, app).into_future());
        let wrk = move || {
            Command::new("wrk")
                .args(["-t1", "-c32", "-d1s", "-H", "x-tenant: tenant-000000001", &url])
                .output()
        };
        String::from_utf8(tokio::task::spawn_blocking(wrk).await.unwrap().unwrap().stdout).unwrap()
    });
    assert!(!report.contains("Non-2xx"), "{report}");
    let rate = report.lines().find_map(|line| line.strip_prefix("Requests/sec:")).expect(&report);
    rate.trim().parse::<f64>().unwrap().into()
}

pub fn hello_world() {
    if Command::new("wrk").arg("--version").output().is_err() {
        return println!("\nThe axum table needs `wrk`, which is not installed.");
    }
    let bare = || Router::new().route("/", get(async || "hello"));
    let layered = || {
        let tenants = HeaderExtractor::new(HeaderName::from_static("x-tenant"));
        bare().layer(
            FairAdmissionLayer::new(admission(Room { limit: 64, waiters: 1024 }), tenants).http(),
        )
    };
    compare(
        "axum hello world under wrk",
        "requests/s",
        15,
        vec![
            ("no layer", Box::new(|| requests_per_second(bare()))),
            ("fair admission", Box::new(|| requests_per_second(layered()))),
            (
                "fair admission, with Prometheus",
                Box::new(|| requests_per_second(with_prometheus(layered))),
            ),
            (
                "a layer that does nothing",
                Box::new(|| requests_per_second(bare().layer(tower::layer::util::Identity::new()))),
            ),
        ],
    );
}

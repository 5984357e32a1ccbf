//! Runs the code of each example, over real sockets where it serves any.

#![allow(dead_code, reason = "each example's `main` is left out")]

#[path = "../../examples/axum_server.rs"]
mod axum_server;
#[path = "../support/client.rs"]
mod client;
#[path = "../../examples/hyper_server.rs"]
mod hyper_server;
mod job_runner;
#[path = "../../examples/shared_upstream.rs"]
mod shared_upstream;
#[path = "../support/mod.rs"]
mod support;
#[path = "../../examples/tonic_server.rs"]
mod tonic_server;

use client::{get, listen, text};
use support::{counts, eventually, metric_sum, secs};
use tokio::sync::{oneshot, watch};
use tonic::Code;
use tonic_health::pb::{HealthCheckRequest, health_client::HealthClient};
use tower_fair_admission::CapacityRevision;

/// These tests run on the real clock, so those that load the machine must not run beside any other.
static MACHINE: tokio::sync::RwLock<()> = tokio::sync::RwLock::const_new(());

#[tokio::test]
async fn axum_server_streams_reports_and_shuts_down_gracefully() {
    // Its recorder is the process's, and would count the other tests' requests too.
    let _alone = MACHINE.write().await;
    let ((listener, address), (stop, stopped)) = (listen().await, oneshot::channel::<()>());
    let server = tokio::spawn(axum_server::serve(listener, stopped));
    let metric =
        async |name| metric_sum(&text(get(address, "/metrics", None).await).await, name, &[]);
    assert_eq!(get(address, "/", None).await.status(), 403);

    let streams =
        futures::future::join_all((0..4).map(|_| get(address, "/stream", Some("hog")))).await;
    let waiting = tokio::spawn(get(address, "/", Some("late")));
    assert_eq!(text(get(address, "/health", None).await).await, "ok\n");
    while metric("queued").await == 0.0 {
        assert!(!waiting.is_finished(), "the streams held no slots");
    }
    assert_eq!(metric("in_flight").await, 4.0);

    stop.send(()).unwrap();
    assert_eq!(waiting.await.unwrap().status(), 503);
    for stream in streams {
        assert_eq!(text(stream).await.lines().count(), 10);
    }
    server.await.unwrap().unwrap();
}

#[tokio::test]
async fn hyper_server_follows_its_feed() {
    let _quiet = MACHINE.read().await;
    let (ceilings, feed) = watch::channel(CapacityRevision::new().with_ceiling("api", 0));
    let (admission, (listener, address)) = (hyper_server::admission(feed).unwrap(), listen().await);
    tokio::spawn(hyper_server::serve(listener, admission.clone()));

    let response = tokio::spawn(get(address, "/", Some("acme")));
    eventually("the request waits", || counts(&admission) == (0, 1)).await;
    ceilings.send_modify(|revision| revision.set_ceiling("api", 1));
    assert_eq!(text(response.await.unwrap()).await, "hello\n");
}

#[tokio::test]
async fn tonic_server_holds_slots_for_streams_and_gives_clients_the_right_status() {
    let _quiet = MACHINE.read().await;
    let (admission, (listener, address)) = (tonic_server::admission().unwrap(), listen().await);
    tokio::spawn(tonic_server::serve(listener, admission.clone()));
    let channel = tonic::transport::Endpoint::new(format!("http://{address}"))
        .unwrap()
        .connect()
        .await
        .unwrap();
    let mut client = HealthClient::new(channel);
    let request = |tenant: &str| {
        let mut request = tonic::Request::new(HealthCheckRequest::default());
        request.metadata_mut().insert("x-tenant", tenant.parse().unwrap());
        request
    };
    client.check(request("acme")).await.unwrap();
    assert_eq!(client.check(request("")).await.unwrap_err().code(), Code::PermissionDenied);

    let mut streams = Vec::new();
    for _ in 0..4 {
        streams.push(client.watch(request("hog")).await.unwrap().into_inner());
    }
    streams[0].message().await.unwrap().unwrap();
    let check = |tenant| {
        let (mut client, request) = (client.clone(), request(tenant));
        tokio::spawn(async move { client.check(request).await })
    };
    let waiting: Vec<_> = (0..8).map(|_| check("hog")).collect();
    eventually("eight calls wait", || counts(&admission) == (4, 8)).await;
    let full = check("hog").await.unwrap().unwrap_err();
    assert_eq!((full.code(), full.message()), (Code::ResourceExhausted, "tenant_queue_full"));
    assert!(full.metadata().contains_key("grpc-retry-pushback-ms"));

    streams.pop();
    for call in waiting {
        call.await.unwrap().unwrap();
    }
    admission.close();
    assert_eq!(check("acme").await.unwrap().unwrap_err().code(), Code::Unavailable);
}

#[tokio::test]
async fn shared_upstream_is_refused_far_less_with_the_layer() {
    let _alone = MACHINE.write().await;
    let run = async |has_layer| shared_upstream::run(has_layer, secs(2.0)).await.unwrap();
    let (([.., alone], refused_alone), ([.., fair], refused_fair)) =
        (run(false).await, run(true).await);
    assert!(3 * refused_fair < refused_alone && fair.succeeded > alone.succeeded);
}

//! Services and clients that fail or stall.

use std::convert::Infallible;

use axum::body::{Body, Bytes};
use axum::{Router, routing::any};
use http_body_util::BodyExt;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::{Proxy, endless, read_to_end, send};
use crate::client::{get, listen, text};
use crate::support::secs;

const IMPATIENT: &str = "--tenant-header x-tenant --timeout 1s";

#[tokio::test]
async fn a_service_that_is_down_gives_502_and_one_line_in_the_log() {
    // The port is taken, but nothing listens on it.
    let socket = tokio::net::TcpSocket::new_v4().unwrap();
    socket.bind(([127, 0, 0, 1], 0).into()).unwrap();
    let proxy = Proxy::start(socket.local_addr().unwrap(), IMPATIENT, "").await;
    for _ in 0..3 {
        assert_eq!(get(proxy.address, "/", Some("acme")).await.status(), 502);
    }
    assert_eq!(proxy.log().matches("the upstream is down").count(), 1);
    tokio::spawn(axum::serve(socket.listen(8).unwrap(), Router::new()).into_future());
    assert_eq!(get(proxy.address, "/", Some("acme")).await.status(), 404);
}

#[tokio::test]
async fn only_a_safe_request_is_repeated_when_the_service_drops_a_connection() {
    let (listener, upstream) = listen().await;
    tokio::spawn(async move {
        for answers in [false, true].into_iter().cycle() {
            let mut stream = listener.accept().await.unwrap().0;
            assert!(stream.read(&mut [0; 4096]).await.unwrap() > 0);
            if answers {
                stream.write_all(b"HTTP/1.0 200 OK\r\n\r\nsecond").await.unwrap();
            }
        }
    });
    let proxy = Proxy::start(upstream, "--tenant-header x-tenant", "").await;
    assert_eq!(text(get(proxy.address, "/", None).await).await, "second");
    assert_eq!(send(proxy.request("/").method("POST"), Body::empty(), false).await.status(), 502);
}

#[tokio::test]
async fn a_stalled_service_gives_504_or_a_broken_body_but_a_stream_may_be_silent() {
    let app = Router::new()
        .route("/head", any(std::future::pending::<()>))
        .route("/body", any(async || ([("content-length", "100")], endless())))
        .route("/stream", any(async || endless()));
    let proxy = Proxy::before(app, IMPATIENT).await;
    let _stream = get(proxy.address, "/stream", None).await;
    assert_eq!(get(proxy.address, "/head", None).await.status(), 504);
    assert_eq!(
        send(proxy.request("/head").method("POST"), "whole".into(), false).await.status(),
        504
    );
    assert!(get(proxy.address, "/body", None).await.into_body().collect().await.is_err());
    proxy.reaches(1, 0).await;
}

#[tokio::test]
async fn a_client_that_stops_sending_is_dropped_but_a_slow_one_is_not() {
    let app = Router::new().fallback(async |body: String| body);
    let proxy = Proxy::before(app, "--tenant-header x-tenant --timeout 2s").await;
    let upload = "POST / HTTP/1.1\nHost: a\nConnection: close\nContent-Length: 12\n\n";
    let slow = async {
        let mut stream = proxy.open(upload).await;
        for _ in 0..12 {
            tokio::time::sleep(secs(0.25)).await;
            stream.write_all(b"x").await.unwrap();
        }
        read_to_end(stream).await
    };
    let stalled =
        ["", "GET / HTTP/1.1\nHo", "PRI * HTTP/2.0\n\nSM\n\n", upload].map(|it| proxy.exchange(it));
    let (slow, stalled) = tokio::join!(slow, futures::future::join_all(stalled));
    assert!(slow.ends_with("xxxxxxxxxxxx"), "{slow}");
    assert!(stalled[3].starts_with("HTTP/1.1 408"), "{}", stalled[3]);
    proxy.reaches(0, 0).await;
}

#[tokio::test]
async fn a_client_that_stops_reading_loses_its_slot_and_its_response() {
    let chunk = Ok::<_, Infallible>(Bytes::from(vec![0; 1 << 16]));
    let app =
        Router::new().fallback(async move || Body::from_stream(futures::stream::repeat(chunk)));
    let proxy = Proxy::before(app, IMPATIENT).await;
    for is_http2 in [false, true] {
        let unread = send(proxy.request("/"), Body::empty(), is_http2).await;
        proxy.reaches(0, 0).await;
        assert!(unread.into_body().collect().await.is_err());
    }
}

#[tokio::test]
async fn a_client_that_writes_its_whole_upload_first_still_reads_its_rejection() {
    let policy = "capacity = 1\n[tenant.banned]\nblocked = true";
    let proxy = Proxy::with_policy(Router::new(), "--tenant-header x-tenant", policy).await;
    let mut stream = proxy
        .open("POST / HTTP/1.1\nHost: a\nX-Tenant: banned\nContent-Length: 30000000\n\n")
        .await;
    stream.write_all(&vec![0; 30_000_000]).await.unwrap();
    assert!(read_to_end(stream).await.starts_with("HTTP/1.1 403"));
}

#[tokio::test]
async fn queued_http2_uploads_outlast_a_slow_one() {
    let app = Router::new().fallback(async |_: Bytes| tokio::time::sleep(secs(1.5)).await);
    let proxy = Proxy::with_policy(app, "--tenant-header x-tenant", "capacity = 1").await;
    let upload =
        || Body::from_stream(futures::stream::iter([Ok::<_, Infallible>("of no stated length")]));
    let calls = [(); 2].map(|()| send(proxy.request("/").method("POST"), upload(), true));
    assert!(futures::future::join_all(calls).await.iter().all(|it| it.status() == 200));
}

#[tokio::test]
async fn grpc_calls_may_be_many_and_slow_to_begin() {
    let late = async || {
        tokio::time::sleep(secs(1.5)).await;
        endless()
    };
    let proxy =
        Proxy::with_policy(Router::new().fallback(late), IMPATIENT, "capacity = 1000").await;
    // The service allows 200 streams on a connection.
    let call = |_| {
        send(proxy.request("/").header("content-type", "application/grpc"), Body::empty(), true)
    };
    let all = tokio::time::timeout(secs(30.0), futures::future::join_all((0..210).map(call))).await;
    assert!(all.unwrap().iter().all(|it| it.status() == 200));
}

//! What passes through, and what changes on the way.

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use axum::body::{Body, Bytes};
use axum::extract::{Request, WebSocketUpgrade};
use axum::{Router, routing::any};
use futures::{SinkExt, StreamExt, stream};
use http_body_util::BodyExt;
use tokio_tungstenite::tungstenite::Message;
use tonic_health::pb::{HealthCheckRequest, health_client::HealthClient};

use super::{BY_HEADER, Proxy, endless, send};
use crate::client::{listen, text};
use crate::support::secs;

/// Answers with the request as it arrived, with its headers sorted.
fn mirror() -> Router {
    Router::new().fallback(async |request: Request| {
        let (head, body) = request.into_parts();
        let line = |(name, value): (_, &http::HeaderValue)| {
            format!("{name}={}\n", value.to_str().unwrap())
        };
        let mut lines = Vec::from_iter(head.headers.iter().map(line));
        lines.sort();
        let (path, body) =
            (head.uri.path_and_query().unwrap(), body.collect().await.unwrap().to_bytes());
        let hop_headers = [
            ("connection", "x-inner"),
            ("x-inner", "1"),
            ("keep-alive", "timeout=5"),
            ("x-kept", "1"),
        ];
        (
            hop_headers,
            format!("{} {path} {:?}\n{}{body:?}", head.method, head.version, lines.concat()),
        )
    })
}

#[tokio::test]
async fn hop_headers_stop_and_forwarding_headers_grow() {
    let proxy = Proxy::before(mirror(), BY_HEADER).await;
    let request = "GET //a/../b%2F?q=%20 HTTP/1.1\nHost: shop\nConnection: close, X-Hop, upgrade\nX-Hop: 1\nKeep-Alive: 1\n\
        Upgrade: h2c\nProxy-Authorization: x\nTE: gzip\nVia: 1.1 edge\nX-Forwarded-For: 192.0.2.1\nX-Forwarded-For: 192.0.2.2\n\
        Forwarded: for=192.0.2.1\nAuthorization: kept\nTransfer-Encoding: chunked\n\n2\nhi\n0\n\n";
    let answer = proxy.exchange(request).await;
    let (head, body) = answer.split_once("\n\n").unwrap();
    let expected = "GET //a/../b%2F?q=%20 HTTP/1.1\nauthorization=kept\nforwarded=for=192.0.2.1, for=127.0.0.1\nhost=shop\n\
        transfer-encoding=chunked\nvia=1.1 edge, 1.1 fair-admission\nx-forwarded-for=192.0.2.1, 192.0.2.2, 127.0.0.1\nb\"hi\"";
    assert_eq!(body, expected);
    assert!(
        head.contains("x-kept: 1") && !head.contains("x-inner") && !head.contains("timeout=5"),
        "{head}"
    );
}

#[tokio::test]
async fn odd_requests_get_the_answers_of_the_specification() {
    let proxy = Proxy::before(mirror(), BY_HEADER).await;
    for (start, expected) in [
        ("OPTIONS * HTTP/1.1\nMax-Forwards: 2", "OPTIONS * HTTP/1.1\nhost=shop\nmax-forwards=1\n"),
        ("OPTIONS / HTTP/1.1\nMax-Forwards: 0", "content-length: 0"),
        ("GET http://elsewhere.invalid/a HTTP/1.1", "GET /a HTTP/1.1\nhost=elsewhere.invalid\n"),
        ("GET / HTTP/1.0", "via=1.0 fair-admission"),
        ("CONNECT elsewhere.invalid:443 HTTP/1.1", "HTTP/1.1 501"),
        ("POST / HTTP/1.1\nTransfer-Encoding: gzip, chunked", "HTTP/1.1 501"),
        ("GET / NONSENSE", "HTTP/1.1 400"),
    ] {
        let answer = proxy.exchange(&format!("{start}\nHost: shop\nConnection: close\n\n")).await;
        assert!(answer.contains(expected), "{start}: {answer}");
    }
    let get = proxy.exchange("GET / HTTP/1.0\n\n").await;
    let head = proxy.exchange("HEAD / HTTP/1.0\n\n").await;
    let length = get.split_once("\n\n").unwrap().1.len() + 1;
    assert!(
        head.contains(&format!("content-length: {length}\n")) && head.ends_with("\n\n"),
        "{head}"
    );
}

#[tokio::test]
async fn http2_clients_reach_a_service_of_either_version() {
    for (option, expected) in [
        ("", "HTTP/1.1\ncookie=a=1; b=2\nhost=shop\n"),
        ("--http2", "HTTP/2.0\ncookie=a=1\ncookie=b=2\nvia=2 "),
    ] {
        let proxy = Proxy::before(mirror(), &format!("{BY_HEADER} {option}")).await;
        let request = proxy.request("/").header("cookie", "a=1").header("cookie", "b=2");
        let answer = text(send(request, Body::empty(), true).await)
            .await
            .replace(&proxy.address.to_string(), "shop");
        assert!(answer.contains(expected), "{answer}");
    }
}

#[tokio::test]
async fn an_event_arrives_at_once_and_a_hang_up_frees_its_stream() {
    for is_http2 in [false, true] {
        let proxy = Proxy::before(Router::new().fallback(async || endless()), BY_HEADER).await;
        let mut events = send(proxy.request("/"), Body::empty(), is_http2).await.into_body();
        assert_eq!(events.frame().await.unwrap().unwrap().into_data().unwrap(), "data: 1\n\n");
        proxy.reaches(1, 0).await;
        drop(events);
        proxy.reaches(0, 0).await;
    }
}

#[tokio::test]
async fn large_bodies_pass_both_ways_no_faster_than_they_are_read() {
    const CHUNK: usize = 1 << 16;
    const CHUNKS: usize = 1500;
    let echo = Router::new().fallback(async |request: Request| request.into_body());
    let proxy = Proxy::before(echo, BY_HEADER).await;
    for is_http2 in [false, true] {
        let sent = Arc::new(AtomicUsize::new(0));
        let counter = sent.clone();
        let upload = stream::iter(0..CHUNKS).map(move |n| {
            counter.fetch_add(1, Relaxed);
            Ok::<_, Infallible>(Bytes::from(vec![n as u8; CHUNK]))
        });
        let request = proxy.request("/").method("POST");
        let mut echoed =
            send(request, Body::from_stream(upload), is_http2).await.into_body().into_data_stream();
        // Nothing is read yet, so the upload stops once the buffers on its way are full.
        tokio::time::sleep(secs(2.0)).await;
        assert!(sent.load(Relaxed) < CHUNKS / 2, "{sent:?}");
        let mut position = 0;
        while let Some(data) = echoed.next().await.map(Result::unwrap).filter(|it| !it.is_empty()) {
            let ends = [position, position + data.len() - 1].map(|at| (at / CHUNK) as u8);
            assert_eq!([data[0], data[data.len() - 1]], ends);
            position += data.len();
        }
        assert_eq!(position, CHUNKS * CHUNK);
    }
}

#[tokio::test]
async fn grpc_passes_with_its_streams_trailers_and_rejections() {
    let ((listener, upstream), (reporter, health)) =
        (listen().await, tonic_health::server::health_reporter());
    let server = tonic::transport::Server::builder().add_service(health);
    tokio::spawn(server.serve_with_incoming(tonic::transport::server::TcpIncoming::from(listener)));
    let proxy =
        Proxy::start(upstream, BY_HEADER, "preset = 'auto'\n[tenant.banned]\nblocked = true").await;
    let channel = tonic::transport::Endpoint::new(format!("http://{}", proxy.address))
        .unwrap()
        .connect_lazy();
    let mut client = HealthClient::new(channel);
    let request = |tenant: &str, service: &str| {
        let mut request = tonic::Request::new(HealthCheckRequest { service: service.into() });
        request.metadata_mut().insert("x-tenant", tenant.parse().unwrap());
        request
    };
    let answer = client.check(request("acme", "")).await.unwrap();
    assert_eq!(answer.metadata().get("grpc-status").unwrap(), "0");
    assert_eq!(
        client.check(request("acme", "missing")).await.unwrap_err().code(),
        tonic::Code::NotFound
    );
    assert_eq!(
        client.check(request("banned", "")).await.unwrap_err().code(),
        tonic::Code::PermissionDenied
    );
    let mut changes = client.watch(request("acme", "")).await.unwrap().into_inner();
    let first = changes.message().await.unwrap().unwrap();
    reporter.set_service_status("", tonic_health::ServingStatus::NotServing).await;
    assert_ne!(changes.message().await.unwrap().unwrap(), first);
}

#[tokio::test]
async fn a_websocket_passes_holds_no_slot_and_ends_when_it_is_silent() {
    let echo = async |upgrade: WebSocketUpgrade| {
        upgrade.on_upgrade(async |socket| {
            let (to, from) = socket.split();
            _ = from.forward(to).await;
        })
    };
    let options = format!("{BY_HEADER} --stream-timeout 3s");
    let proxy = Proxy::before(Router::new().route("/", any(echo)), &options).await;
    let (mut socket, _) =
        tokio_tungstenite::connect_async(format!("ws://{}/", proxy.address)).await.unwrap();
    proxy.reaches(0, 0).await;
    for message in [Message::text("hello"), Message::binary(vec![7; 1 << 20])] {
        socket.send(message.clone()).await.unwrap();
        assert_eq!(socket.next().await.unwrap().unwrap(), message);
    }
    assert!(tokio::time::timeout(secs(30.0), socket.next()).await.unwrap().unwrap().is_err());
}

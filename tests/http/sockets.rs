//! What depends on how axum and hyper really behave.

use std::net::SocketAddr;

use axum::body::{Body, Bytes};
use axum::{
    Router,
    extract::State,
    routing::{get, post},
};
use futures::future::join_all;
use http::Request;
use hyper::client::conn::http2::SendRequest;
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::service::TowerToHyperService;
use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;
use tokio::sync::watch;
use tower_fair_admission::{Admission, Ticket};

use crate::client::{self, listen};
use crate::support::{Metrics, admission, counts, eventually, policy, secs};
use crate::{TENANT, layer};

const MIB: u32 = 1 << 20;

async fn serve(app: Router) -> SocketAddr {
    let (listener, address) = listen().await;
    tokio::spawn(axum::serve(listener, app).into_future());
    address
}

async fn connect_http2(server: SocketAddr) -> SendRequest<Body> {
    let socket = TokioIo::new(TcpStream::connect(server).await.unwrap());
    let (sender, connection) =
        hyper::client::conn::http2::handshake(TokioExecutor::new(), socket).await.unwrap();
    tokio::spawn(connection);
    sender
}

fn upload(bytes: u32) -> Request<Body> {
    Request::post("http://localhost/")
        .header(TENANT, "acme")
        .body(vec![0; bytes as usize].into())
        .unwrap()
}

fn uploads(admission: &Admission) -> Router {
    Router::new()
        .route("/", post(async |body: Bytes| body.len().to_string()))
        .layer(layer(admission))
}

#[tokio::test]
async fn one_ceiling_covers_every_route_clone_and_connection() {
    let (admission, (open, gate)) = (admission(policy(5)), watch::channel(false));
    let handler = async |State(mut gate): State<watch::Receiver<bool>>| {
        drop(gate.wait_for(|&open| open).await)
    };
    let app =
        Router::new().route("/a", get(handler)).route("/b", get(handler)).layer(layer(&admission));
    let app = app
        .merge(Router::new().route("/c", get(handler)).route_layer(layer(&admission)))
        .with_state(gate.clone());
    let servers = [serve(app.clone()).await, serve(app).await];

    let requests =
        (0..30).map(|n| client::get(servers[n % 2], ["/a", "/b", "/c"][n % 3], Some("acme")));
    let responses = tokio::spawn(join_all(requests));
    eventually("all have arrived", || counts(&admission) == (5, 25)).await;
    open.send(true).unwrap();
    assert!(responses.await.unwrap().iter().all(|response| response.status() == 200));
}

/// Sends eight uploads on one connection while the only slot is held, frees it, and counts successes.
async fn uploads_that_finish(timeout: f64, connection_window: u32) -> usize {
    let (admission, (listener, address)) =
        (admission(policy(1).queue_timeout(secs(timeout))), listen().await);
    let service = TowerToHyperService::new(uploads(&admission));
    tokio::spawn(async move {
        let (socket, _) = listener.accept().await.unwrap();
        socket.set_nodelay(true).unwrap();
        let mut server = hyper::server::conn::http2::Builder::new(TokioExecutor::new());
        server
            .max_concurrent_streams(8)
            .initial_stream_window_size(MIB)
            .initial_connection_window_size(connection_window);
        server.serve_connection(TokioIo::new(socket), service).await
    });
    let blocker = admission.try_acquire(Ticket::new("blocker")).unwrap();
    let mut client = connect_http2(address).await;
    let responses = tokio::spawn(join_all((0..8).map(|_| client.send_request(upload(MIB)))));
    eventually("all have arrived", || counts(&admission).1 == 8).await;
    drop(blocker);
    let statuses: Vec<_> =
        responses.await.unwrap().into_iter().map(|response| response.unwrap().status()).collect();
    assert!(statuses.iter().all(|&status| status == 200 || status == 429));
    statuses.iter().filter(|&&status| status == 200).count()
}

#[tokio::test]
async fn http2_uploads_finish_when_the_connection_window_covers_every_stream() {
    assert_eq!(uploads_that_finish(30.0, 9 * MIB).await, 8);
}

#[tokio::test]
async fn with_the_default_window_waiting_uploads_give_way_to_admitted_ones() {
    assert!((1..8).contains(&uploads_that_finish(1e6, MIB).await));
    for (capacity, count, is_sized) in [(2, 8, true), (2, 8, false), (1, 80, true)] {
        let admission = admission(crate::support::roomy(capacity));
        let mut client = connect_http2(serve(uploads(&admission)).await).await;
        let send = |_| {
            let unknown = |body: Body| Body::from_stream(body.into_data_stream());
            let request = upload(16 * MIB / count - 1);
            client.send_request(if is_sized { request } else { request.map(unknown) })
        };
        let responses = tokio::time::timeout(secs(60.0), join_all((0..count).map(send))).await;
        let statuses =
            Vec::from_iter(responses.unwrap().into_iter().map(|it| it.unwrap().status().as_u16()));
        assert!(statuses.iter().all(|status| [200, 429].contains(status)), "{statuses:?}");
        assert!(statuses.iter().filter(|&&status| status == 200).count() >= capacity);
    }
}

#[tokio::test(start_paused = true)]
async fn uploads_wait_behind_handlers_that_are_known_to_be_slow() {
    let slow = post(async || tokio::time::sleep(secs(5.0)).await);
    let app = Router::new().route("/", slow).layer(layer(&admission(policy(1))));
    let send = async |_| {
        let mut request = upload(MIB);
        *request.version_mut() = http::Version::HTTP_2;
        tower::ServiceExt::oneshot(app.clone(), request).await.unwrap().status()
    };
    send(0).await;
    assert_eq!(join_all((0..8).map(send)).await, [200; 8]);
}

#[tokio::test]
async fn a_client_that_hangs_up_while_queued_leaves_uncharged() {
    let metrics = Metrics::install();
    let admission = admission(policy(0).queue_timeout(secs(2.0)));
    let server = serve(uploads(&admission)).await;
    let hang_up = async |client: Box<dyn Send>| {
        eventually("it waits", || counts(&admission) == (0, 1)).await;
        drop(client);
        eventually("it leaves", || counts(&admission) == (0, 0)).await;
        ["cancelled_total", "rejected_total", "admitted_total", "settled_cost_total"]
            .map(|name| metrics.sum(name, &[]))
    };
    let http1 = async |head: &str, body: usize| {
        let mut socket = TcpStream::connect(server).await.unwrap();
        let request =
            format!("{head}\r\nhost: localhost\r\nx-tenant: acme\r\n\r\n{}", "x".repeat(body));
        socket.write_all(request.as_bytes()).await.unwrap();
        Box::new(socket)
    };
    assert_eq!(hang_up(http1("GET / HTTP/1.1", 0).await).await, [1.0, 0.0, 0.0, 0.0]);

    let mut connection = connect_http2(server).await;
    assert_eq!(hang_up(Box::new(connection.send_request(upload(0)))).await, [2.0, 0.0, 0.0, 0.0]);

    // hyper does not read the socket again until the body is, so this one stays until its timeout.
    let unread = http1("POST / HTTP/1.1\r\ncontent-length: 1000000", 50_000).await;
    assert_eq!(hang_up(unread).await, [2.0, 1.0, 0.0, 0.0]);
}

//! Accepts clients' connections, and closes those that do nothing.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use axum::serve::Listener;
use futures::FutureExt;
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use hyper_util::server::conn::auto::Builder;
use tokio::net::{TcpListener, TcpStream};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::activity::Activity;
use super::clients::BUFFER;
use super::exchange::Proxy;
use super::socket::Socket;

/// How many requests a client may have on one HTTP/2 connection.
const STREAMS: u32 = 256;

pub async fn serve(
    mut listener: TcpListener,
    proxy: Proxy,
    patience: Duration,
    stop: CancellationToken,
    tasks: TaskTracker,
) {
    let mut builder = Builder::new(TokioExecutor::new());
    builder.http1().max_buf_size(BUFFER as usize);
    // The window covers all streams, so that queued uploads cannot block an admitted one.
    builder
        .http2()
        .max_concurrent_streams(STREAMS)
        .initial_stream_window_size(BUFFER)
        .initial_connection_window_size((STREAMS + 1) * BUFFER)
        .max_send_buf_size(BUFFER as usize)
        .max_header_list_size(BUFFER)
        .timer(TokioTimer::new())
        .keep_alive_interval(patience)
        .keep_alive_timeout(patience);
    let server = Arc::new(Server { builder, proxy, patience });
    while let Some((stream, peer)) = stop.run_until_cancelled(Listener::accept(&mut listener)).await
    {
        tasks.spawn(server.clone().serve(stream, peer, stop.child_token()));
    }
}

struct Server {
    builder: Builder<TokioExecutor>,
    proxy: Proxy,
    patience: Duration,
}

impl Server {
    /// Each request has timeouts of its own. A connection without one is idle unless it moves data.
    async fn serve(self: Arc<Self>, stream: TcpStream, peer: SocketAddr, stop: CancellationToken) {
        let (activity, client) = (Activity::new(), super::forwarding::Client::new(peer));
        let service = service_fn(|request| {
            self.proxy.answer(request, &client, activity.busy()).map(Ok::<_, Infallible>)
        });
        let connection = self.builder.serve_connection_with_upgrades(
            TokioIo::new(Socket::new(stream, activity.clone())),
            service,
        );
        let mut connection = pin!(connection);
        tokio::select! {
            biased;
            _ = &mut connection => return,
            () = activity.idle_for(self.patience) => {}
            () = stop.cancelled() => {}
        }
        connection.as_mut().graceful_shutdown();
        activity.touch();
        tokio::select! {
            _ = connection => {}
            () = activity.idle_for(self.patience) => {}
        }
    }
}

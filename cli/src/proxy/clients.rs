//! The connections to the service.

use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use axum::body::Body;
use http::{Request, Response, Version};
use http_body_util::BodyExt;
use hyper_util::client::legacy::{Builder, Client, Error, connect::HttpConnector};
use hyper_util::rt::{TokioExecutor, TokioTimer};

use super::upload::Upload;

/// How many bytes of one body are held at each step of its way.
pub const BUFFER: u32 = 128 << 10;
/// A server should allow this many streams on a connection (RFC 9113, section 6.5.2). Further ones might wait
/// there, in the order of their arrival.
const STREAMS: usize = 100;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// Some servers close an idle connection after two seconds, and lose a request that is sent just then.
const IDLE_TIMEOUT: Duration = Duration::from_secs(1);
/// gRPC servers drop a client that pings more often.
const PING_INTERVAL: Duration = Duration::from_secs(300);

type HttpClient = Client<HttpConnector, Upload>;

pub struct Clients {
    http1: HttpClient,
    /// Each has one connection, and each of its streams holds a reference.
    http2: Mutex<Vec<Arc<HttpClient>>>,
    http2_builder: Builder,
    connector: HttpConnector,
}

impl Clients {
    pub fn new(timeout: Duration) -> Self {
        let mut connector = HttpConnector::new();
        connector.set_nodelay(true);
        connector.set_connect_timeout(Some(timeout.min(CONNECT_TIMEOUT)));
        // Otherwise hyper would keep a connection for as long as the service leaves its bytes unread.
        #[cfg(target_os = "linux")]
        connector.set_tcp_user_timeout(Some((2 * timeout).min(Duration::from_secs(86_400))));
        let mut builder = Client::builder(TokioExecutor::new());
        builder
            .timer(TokioTimer::new())
            .pool_timer(TokioTimer::new())
            .pool_idle_timeout(IDLE_TIMEOUT);
        let http1 = builder.http1_max_buf_size(BUFFER as usize).build(connector.clone());
        // Clients that stop reading must not use up the window of a connection that they share with others.
        builder
            .http2_only(true)
            .pool_idle_timeout(None)
            .http2_initial_stream_window_size(BUFFER)
            .http2_initial_connection_window_size(2 * STREAMS as u32 * BUFFER)
            .http2_max_send_buf_size(BUFFER as usize)
            .http2_keep_alive_interval(PING_INTERVAL)
            .http2_keep_alive_timeout(timeout);
        Self { http1, http2: Mutex::default(), http2_builder: builder, connector }
    }

    pub async fn send(&self, request: Request<Upload>) -> Result<Response<Body>, Error> {
        if request.version() != Version::HTTP_2 {
            return Ok(self.http1.request(request).await?.map(Body::new));
        }
        let client = self.http2_with_room();
        let response = client.request(request).await?;
        Ok(response.map(|body| {
            Body::new(body.map_frame(move |frame| {
                let _held = &client;
                frame
            }))
        }))
    }

    fn http2_with_room(&self) -> Arc<HttpClient> {
        let mut clients = self.http2.lock().unwrap_or_else(PoisonError::into_inner);
        clients.iter().find(|it| Arc::strong_count(it) <= STREAMS).cloned().unwrap_or_else(|| {
            let client = Arc::new(self.http2_builder.build(self.connector.clone()));
            clients.push(client.clone());
            client
        })
    }
}

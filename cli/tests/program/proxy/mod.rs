//! The proxy as a process, before services on loopback.

mod operating;
mod protocols;
mod stalls;
mod tenants;

use std::net::SocketAddr;
use std::process::Stdio;

use axum::extract::Request;
use axum::{Router, body::Body};
use hyper::body::Incoming;
use hyper_util::client::legacy::Client;
use hyper_util::rt::TokioExecutor;
use serde_json::Value;
use tempfile::NamedTempFile;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;
use tokio::process::{Child, Command};

use crate::client::{get, listen, text};
use crate::support::secs;

const BY_HEADER: &str = "--tenant-header x-tenant";

struct Proxy {
    child: Child,
    address: SocketAddr,
    admin: SocketAddr,
    log: NamedTempFile,
    policy: NamedTempFile,
}

impl Proxy {
    async fn before(app: Router, options: &str) -> Self {
        Self::with_policy(app, options, "").await
    }

    async fn with_policy(app: Router, options: &str, policy: &str) -> Self {
        let (listener, upstream) = listen().await;
        tokio::spawn(axum::serve(listener, app).into_future());
        Self::start(upstream, options, policy).await
    }

    async fn start(upstream: SocketAddr, options: &str, policy_text: &str) -> Self {
        let [log, policy] = [(); 2].map(|()| NamedTempFile::new().unwrap());
        let mut command = Command::new(crate::PROGRAM);
        command.args([
            "proxy",
            &format!("http://{upstream}"),
            "--listen=127.0.0.1:0",
            "--admin-listen=127.0.0.1:0",
        ]);
        if !policy_text.is_empty() {
            std::fs::write(&policy, format!("version = 1\n{policy_text}")).unwrap();
            command.arg("--policy").arg(policy.path());
        }
        command
            .args(options.split_whitespace())
            .stderr(log.reopen().unwrap())
            .stdout(Stdio::piped());
        let mut child = command.kill_on_drop(true).spawn().unwrap();
        let mut lines = BufReader::new(child.stdout.take().unwrap()).lines();
        let mut address = async || {
            let line = lines.next_line().await.unwrap();
            let line = line.unwrap_or_else(|| panic!("{:?}", std::fs::read_to_string(&log)));
            line.rsplit("//").next().unwrap().parse().unwrap()
        };
        Self { address: address().await, admin: address().await, child, log, policy }
    }

    fn request(&self, path: &str) -> http::request::Builder {
        Request::get(format!("http://{}{path}", self.address))
    }

    /// Sends this text on a new connection.
    async fn open(&self, text: &str) -> TcpStream {
        let mut stream = TcpStream::connect(self.address).await.unwrap();
        stream.write_all(text.replace('\n', "\r\n").as_bytes()).await.unwrap();
        stream
    }

    /// All that comes back until the proxy closes the connection.
    async fn exchange(&self, text: &str) -> String {
        read_to_end(self.open(text).await).await
    }

    async fn status(&self) -> Value {
        serde_json::from_str(&text(get(self.admin, "/?format=json", None).await).await).unwrap()
    }

    /// Waits until so many requests are in flight, and so many queued.
    async fn reaches(&self, in_flight: u64, queued: u64) {
        for _ in 0..2000 {
            let status = self.status().await;
            if status["in_flight"] == in_flight && status["queued"] == queued {
                return;
            }
            tokio::time::sleep(secs(0.01)).await;
        }
        panic!("never {in_flight} in flight and {queued} queued: {}", self.status().await);
    }

    fn log(&self) -> String {
        std::fs::read_to_string(&self.log).unwrap()
    }

    async fn signal(&self, name: &str) {
        let id = self.child.id().unwrap().to_string();
        assert!(
            Command::new("sh")
                .args(["-c", &format!("kill -{name} {id}")])
                .status()
                .await
                .unwrap()
                .success()
        );
    }
}

async fn read_to_end(mut stream: TcpStream) -> String {
    let mut bytes = Vec::new();
    _ = tokio::time::timeout(secs(30.0), stream.read_to_end(&mut bytes))
        .await
        .expect("it stayed open");
    String::from_utf8_lossy(&bytes).replace("\r\n", "\n")
}

async fn send(
    request: http::request::Builder,
    body: Body,
    is_http2: bool,
) -> http::Response<Incoming> {
    let client = Client::builder(TokioExecutor::new()).http2_only(is_http2).build_http();
    client.request(request.body(body).unwrap()).await.unwrap()
}

/// A body of one line that never ends.
fn endless() -> Body {
    use futures::{StreamExt, stream};
    Body::from_stream(
        stream::iter([Ok::<_, std::io::Error>("data: 1\n\n")]).chain(stream::pending()),
    )
}

//! What the proxy and the gateway give their operator: a log, metrics, the status page, reloads and a stop.

use std::net::SocketAddr;
use std::time::Duration;

use axum::{Router, routing::get};
use metrics_exporter_prometheus::{PrometheusBuilder, PrometheusHandle};
use tokio::net::{TcpListener, TcpSocket};
use tokio::time::timeout;
use tower::BoxError;
use tower_fair_admission::{Admission, StatusService};

use crate::signals::{Signal, Signals};

const TICK: Duration = Duration::from_millis(250);
/// A flood of new connections must wait in the fair queue, and not be dropped by the kernel.
const BACKLOG: u32 = 4096;

pub struct Operations {
    signals: Signals,
    metrics: PrometheusHandle,
}

impl Operations {
    /// This installs the process's recorder, so it must come before the admission is made.
    pub fn start() -> Result<Self, BoxError> {
        tracing_subscriber::fmt().with_writer(std::io::stderr).with_ansi(false).init();
        let metrics = PrometheusBuilder::new().set_buckets(&[0.01, 0.1, 1.0, 10.0, 60.0])?;
        Ok(Self { signals: Signals::new()?, metrics: metrics.install_recorder()? })
    }

    /// Serves the status page and `/metrics`, and says where.
    pub fn serve(&self, listener: TcpListener, admission: &Admission) -> Result<(), BoxError> {
        let metrics = self.metrics.clone();
        let routes = Router::new()
            .route("/metrics", get(async move || metrics.render()))
            .route_service("/", StatusService::new(admission.clone()));
        println!("status and /metrics on http://{}", listener.local_addr()?);
        tokio::spawn(axum::serve(listener, routes).into_future());
        Ok(())
    }

    /// Completes when the process is told to stop. Until then it calls `reload` on each tick, with whether
    /// the operator has asked for one.
    pub async fn until_stopped(&mut self, mut reload: impl FnMut(bool)) {
        loop {
            match timeout(TICK, self.signals.next()).await {
                Ok(Signal::Stop) => return,
                signal => reload(signal.is_ok()),
            }
            // Without this, waits pile up in the recorder whenever nothing scrapes it.
            self.metrics.run_upkeep();
        }
    }
}

/// Waits for running requests, unless they take too long.
pub async fn drain(grace: Duration, running: impl Future) -> Result<(), BoxError> {
    timeout(grace, running)
        .await
        .map(drop)
        .or(Err("some responses were cut off at shutdown".into()))
}

pub fn listen(address: SocketAddr) -> Result<TcpListener, String> {
    let bind = || {
        let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        socket.set_reuseaddr(cfg!(unix))?;
        socket.bind(address)?;
        socket.listen(BACKLOG)
    };
    bind().map_err(|error| format!("cannot listen on {address}: {error}"))
}

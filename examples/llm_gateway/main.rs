//! A reverse proxy that shares LLM engines fairly, by tokens. See `docs/llm.md`.
//!
//! `cargo run --release --all-features --example llm_gateway [gateway.toml]`
//!
//! Without a file it starts a simulated engine, and serves that.

mod config;
mod gateway;
mod simulated;
mod upstream;

use std::path::Path;
use std::process::ExitCode;
use std::time::Duration;

use axum::serve::ListenerExt;
use config::Config;
use metrics_exporter_prometheus::PrometheusBuilder;
use tokio::net::TcpListener;
use tower::BoxError;
use tower_fair_admission::Policy;

const SHUTDOWN_GRACE: Duration = Duration::from_secs(60);

async fn simulated_setup() -> Result<(Config, Policy), BoxError> {
    let engine = TcpListener::bind("127.0.0.1:0").await?;
    let (address, model) = (engine.local_addr()?, simulated::MODEL);
    tokio::spawn(simulated::serve(engine));
    let config = Config::parse(&format!(
        "keys = {{ sk-alice = 'alice', sk-bob = 'bob' }}
        partition.small = {{ models = ['{model}'], replicas = ['http://{address}'] }}"
    ))?;
    println!(
        "SIMULATED engine on http://{address}: no model is running. The keys are sk-alice and sk-bob."
    );
    println!(
        r#"curl -N http://{}/v1/chat/completions -H 'authorization: Bearer sk-alice' --json '{{"model":"{model}","stream":true}}'"#,
        config.listen,
    );
    Ok((config, Policy::from_toml(include_str!("policy.toml"))?))
}

async fn stop_signal() -> std::io::Result<()> {
    #[cfg(unix)]
    {
        use tokio::signal::unix::{SignalKind, signal};
        let mut terminate = signal(SignalKind::terminate())?;
        tokio::select! {
            _ = terminate.recv() => Ok(()),
            interrupted = tokio::signal::ctrl_c() => interrupted,
        }
    }
    #[cfg(not(unix))]
    tokio::signal::ctrl_c().await
}

async fn run(file: Option<&Path>) -> Result<(), BoxError> {
    tracing_subscriber::fmt().with_writer(std::io::stderr).init();
    let metrics =
        PrometheusBuilder::new().set_buckets(&[0.01, 0.1, 1.0, 10.0, 60.0])?.install_recorder()?;
    let (config, policy) = match file {
        Some(file) => {
            let config = Config::load(file)?;
            let policy = Policy::load(&config.policy)
                .map_err(|error| format!("{}: {error}", config.policy.display()))?;
            (config, policy)
        }
        None => simulated_setup().await?,
    };
    let gateway = gateway::start(&config, policy, metrics)?;
    if file.is_some() {
        gateway::reload_on_change(gateway.admission.clone(), config.policy);
    }

    let bind = async |address| {
        TcpListener::bind(address)
            .await
            .map_err(|error| format!("cannot listen on {address}: {error}"))
    };
    let (api, admin) = (bind(config.listen).await?, bind(config.admin_listen).await?);
    println!("API on http://{}/v1", api.local_addr()?);
    println!("status and /metrics on http://{}", admin.local_addr()?);
    tokio::spawn(axum::serve(admin, gateway.admin).into_future());
    // Each token should leave at once.
    let api = api.tap_io(|connection| _ = connection.set_nodelay(true));
    let (stop, stopped) = tokio::sync::oneshot::channel::<()>();
    let server = tokio::spawn(
        axum::serve(api, gateway.api)
            .with_graceful_shutdown(async { _ = stopped.await })
            .into_future(),
    );
    stop_signal().await?;
    gateway.admission.close();
    drop(stop);
    let finished = tokio::time::timeout(SHUTDOWN_GRACE, server).await;
    Ok(finished.map_err(|_| "some responses were cut off at shutdown")???)
}

#[tokio::main]
async fn main() -> ExitCode {
    let result = run(std::env::args_os().nth(1).as_ref().map(Path::new)).await;
    result
        .inspect_err(|error| eprintln!("error: {error}"))
        .map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}

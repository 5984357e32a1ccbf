//! A reverse proxy that shares LLM engines fairly, by tokens. See `docs/llm.md`.

mod ceilings;
mod config;
mod errors;
#[cfg_attr(not(feature = "fleet"), path = "no_fleet.rs")]
mod fleet;
mod relay;
mod reload;
mod replicas;
mod routes;
mod setup;
mod signals;
mod simulated;
mod stored;
mod upstream;
mod usage;

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use axum::serve::ListenerExt;
use axum::{Router, routing::get};
use clap::Parser;
use config::Config;
use metrics_exporter_prometheus::PrometheusBuilder;
use reload::Files;
use setup::Installer;
use signals::{Signal, Signals};
use tokio::net::TcpListener;
use tokio::time::timeout;
use tower::BoxError;
use tower_fair_admission::{Policy, StatusService};
use usage::UsageLog;

const SHUTDOWN_GRACE: Duration = Duration::from_secs(60);
const FILE_POLL: Duration = Duration::from_millis(250);

/// A reverse proxy that shares LLM engines fairly among API keys, by tokens.
///
/// It writes one line of JSON for each request to standard output, and its log to standard error. It reads its
/// files again when they change, or on SIGHUP. On SIGTERM or Ctrl-C, running requests have a minute to finish.
#[derive(Parser)]
#[command(name = "llm_gateway", version)]
struct Arguments {
    /// The gateway's TOML file, with its keys, models and replicas. Without one, it serves a simulated engine.
    file: Option<PathBuf>,
}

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

async fn run(mut files: Option<Files>) -> Result<(), BoxError> {
    tracing_subscriber::fmt().with_writer(std::io::stderr).with_ansi(false).init();
    let mut signals = Signals::new()?;
    let metrics =
        PrometheusBuilder::new().set_buckets(&[0.01, 0.1, 1.0, 10.0, 60.0])?.install_recorder()?;
    let (config, policy) = match &mut files {
        Some(files) => files.read()?,
        None => simulated_setup().await?,
    };
    let (mut installer, log) = (Installer::new(&config, policy)?, UsageLog::new(std::io::stdout()));
    let (exporter, status) = (metrics.clone(), StatusService::new(installer.admission.clone()));
    let admin_routes = Router::new()
        .route("/metrics", get(async move || exporter.render()))
        .route_service("/", status);

    let bind = async |address| {
        TcpListener::bind(address)
            .await
            .map_err(|error| format!("cannot listen on {address}: {error}"))
    };
    let (api, admin) = (bind(config.listen).await?, bind(config.admin_listen).await?);
    println!("API on http://{}/v1", api.local_addr()?);
    println!("status and /metrics on http://{}", admin.local_addr()?);
    tokio::spawn(axum::serve(admin, admin_routes).into_future());
    // Each token should leave at once.
    let api = api.tap_io(|connection| _ = connection.set_nodelay(true));
    let (stop, stopped) = tokio::sync::oneshot::channel::<()>();
    let server = tokio::spawn(
        axum::serve(api, routes::api(&config, &installer, log.clone()))
            .with_graceful_shutdown(async { _ = stopped.await })
            .into_future(),
    );
    loop {
        let signal = timeout(FILE_POLL, signals.next()).await.ok();
        match (signal, &mut files) {
            (Some(Signal::Stop), _) => break,
            (_, Some(files)) if signal.is_some() => files.reload(&mut installer, &config),
            (_, Some(files)) => {
                if files.have_changed() {
                    files.reload(&mut installer, &config);
                }
            }
            (_, None) => {}
        }
        // Without this, waits pile up in the recorder whenever nothing scrapes it.
        metrics.run_upkeep();
    }
    installer.admission.close();
    drop(stop);
    let finished = timeout(SHUTDOWN_GRACE, server).await;
    if let Some(fleet) = installer.ceilings.fleet.take() {
        _ = timeout(Duration::from_secs(2), fleet.left()).await;
    }
    log.flush();
    Ok(finished.map_err(|_| "some responses were cut off at shutdown")???)
}

#[tokio::main]
async fn main() -> ExitCode {
    let result = run(Arguments::parse().file.as_deref().map(Files::new)).await;
    result
        .inspect_err(|error| eprintln!("error: {error}"))
        .map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}

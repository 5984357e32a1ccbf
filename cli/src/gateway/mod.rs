//! A reverse proxy that shares LLM engines fairly, by tokens. See `docs/llm.md`.

mod ceilings;
pub mod config;
mod errors;
mod fleet;
mod reload;
mod replicas;
pub mod routes;
pub mod setup;
pub mod simulated;
mod stored;
mod upstream;
pub mod usage;

use std::path::PathBuf;
use std::time::Duration;

use axum::serve::ListenerExt;
use tokio::net::TcpListener;
use tokio::time::timeout;
use tower::BoxError;
use tower_fair_admission::Policy;

use self::config::Config;
use self::reload::Files;
use self::setup::Installer;
use self::usage::UsageLog;
use crate::operations::{Operations, drain, listen};

const SHUTDOWN_GRACE: Duration = Duration::from_secs(60);

/// Share LLM engines fairly among API keys, by tokens
///
/// The gateway writes one line of JSON for each request to standard output, and its log to standard error. It reads its
/// files again when they change, or on SIGHUP. On SIGTERM or Ctrl-C, running requests have a minute to finish.
#[derive(clap::Args)]
pub struct Arguments {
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
    Ok((config, Policy::from_toml(include_str!("../../samples/policy.toml"))?))
}

pub async fn run(arguments: Arguments) -> Result<(), BoxError> {
    let (mut operations, mut files) =
        (Operations::start()?, arguments.file.as_deref().map(Files::new));
    let (config, policy) = match &mut files {
        Some(files) => files.read()?,
        None => simulated_setup().await?,
    };
    let (mut installer, log) = (Installer::new(&config, policy)?, UsageLog::new(std::io::stdout()));
    let (api, admin) = (listen(config.listen)?, listen(config.admin_listen)?);
    println!("API on http://{}/v1", api.local_addr()?);
    operations.serve(admin, &installer.admission)?;
    // Each token should leave at once.
    let api = api.tap_io(|connection| _ = connection.set_nodelay(true));
    let (stop, stopped) = tokio::sync::oneshot::channel::<()>();
    let server = tokio::spawn(
        axum::serve(api, routes::api(&config, &installer, log.clone()))
            .with_graceful_shutdown(async { _ = stopped.await })
            .into_future(),
    );
    let reload = |is_asked| {
        let Some(files) = &mut files else { return };
        if files.have_changed() || is_asked {
            files.reload(&mut installer, &config);
        }
    };
    operations.until_stopped(reload).await;
    installer.admission.close();
    drop(stop);
    let finished = drain(SHUTDOWN_GRACE, server).await;
    if let Some(fleet) = installer.ceilings.fleet.take() {
        _ = timeout(Duration::from_secs(2), fleet.left()).await;
    }
    log.flush();
    finished
}

//! The commands of the program `fair-admission`. They are a library only for their tests, and any release may
//! change them.

pub mod demo;
pub mod gateway;
mod operations;
mod proxy;
mod relay;
pub mod replay;
mod signals;
mod watch;

use std::io::Write;
use std::path::{Path, PathBuf};

use clap::Parser;
use tokio::runtime::{Builder, Runtime};
use tower::BoxError;
use tower_fair_admission::Policy;

/// Shares a service fairly among its tenants.
#[derive(Parser)]
#[command(name = "fair-admission", version, propagate_version = true)]
pub enum Command {
    /// Flood an application on loopback, with and without fair admission
    Demo,
    Proxy(Box<proxy::Arguments>),
    Gateway(gateway::Arguments),
    Replay(replay::Arguments),
    /// Print a policy file with every default filled in, or what is wrong with it
    Check {
        /// The policy's TOML file
        file: PathBuf,
    },
}

impl Command {
    pub fn run(self) -> Result<(), BoxError> {
        let mut out = std::io::stdout();
        match self {
            Self::Demo => runtime()?.block_on(demo::run()),
            Self::Proxy(arguments) => runtime()?.block_on(proxy::run(*arguments)),
            Self::Gateway(arguments) => runtime()?.block_on(gateway::run(arguments)),
            Self::Replay(arguments) => replay::replay(&arguments, &mut out),
            Self::Check { file } => {
                Ok(out.write_all(toml::to_string(&load_policy(&file)?)?.as_bytes())?)
            }
        }
    }
}

fn runtime() -> std::io::Result<Runtime> {
    let is_one_core = std::thread::available_parallelism().is_ok_and(|cores| cores.get() == 1);
    if is_one_core { Builder::new_current_thread() } else { Builder::new_multi_thread() }
        .enable_all()
        .build()
}

fn load_policy(file: &Path) -> Result<Policy, String> {
    Policy::load(file).map_err(|error| format!("{}: {error}", file.display()))
}

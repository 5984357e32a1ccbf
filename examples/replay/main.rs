//! Replays request logs through the real scheduler on a paused clock, beside a FIFO queue and a
//! per-tenant cap alone, to show what a policy would have done. See docs/operations.md.
//!
//! `cargo run --release --all-features --example replay -- examples/replay/sample.csv --out plots`

pub mod columns;
pub mod formats;
pub mod plot;
pub mod report;
pub mod rivals;
pub mod simulate;
pub mod trace;

use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;

use clap::Parser;
use indicatif::{ProgressBar, ProgressStyle};
use tower::BoxError;

/// Replays request logs under FIFO, a per-tenant cap alone, and fair admission.
#[derive(Parser)]
#[command(name = "replay")]
pub struct Arguments {
    /// Logs in CSV or JSON Lines, with a time, and either a duration or input and output tokens. One
    /// without a tenant column is one tenant.
    #[arg(required = true, value_name = "LOG")]
    traces: Vec<PathBuf>,
    /// The column, or dotted path in JSON, that holds the time, end, tenant, duration, class, tier or
    /// subtenant. It can be repeated.
    #[arg(long = "column", value_name = "FIELD=NAME")]
    columns: Vec<columns::Mapping>,
    /// A policy file, of which the default partition is used
    #[arg(long, value_name = "FILE")]
    policy: Option<PathBuf>,
    /// Slots [default: the policy's, or else two thirds of the mean demand]
    #[arg(long, value_name = "N")]
    capacity: Option<u32>,
    /// A folder for the plots
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
}

pub fn replay(arguments: &Arguments, out: &mut impl Write) -> Result<(), BoxError> {
    let progress = ProgressBar::no_length()
        .with_style(ProgressStyle::with_template("{msg:10} {wide_bar} {percent}%")?);
    progress.set_message("reading");
    let trace = trace::read(&arguments.traces, &arguments.columns)?;
    for [one, other] in trace.lookalikes().into_iter().take(10) {
        eprintln!(
            "warning: {one:?} and {other:?} count as two tenants, but differ only in case or Unicode form"
        );
    }
    if let Some(name) = trace.tenants.iter().find(|name| name.eq_ignore_ascii_case("total")) {
        eprintln!(
            "warning: {name:?} counts as a tenant; remove its row if that is a spreadsheet's sum"
        );
    }
    let setup = rivals::Setup::new(&trace, arguments.policy.as_deref(), arguments.capacity)?;

    progress.set_message("replaying");
    progress.set_length((trace.requests.len() * setup.rivals.len()) as u64);
    let runs = std::thread::scope(|scope| {
        let threads = setup
            .rivals
            .each_ref()
            .map(|rival| scope.spawn(|| simulate::run(&trace, rival, &progress)));
        threads.map(|thread| thread.join().expect("a replay panicked"))
    });
    progress.finish_and_clear();

    let report = report::Report::new(&trace, &setup, runs);
    write!(out, "{report}")?;
    if let Some(folder) = &arguments.out {
        std::fs::create_dir_all(folder)
            .map_err(|error| format!("cannot create {}: {error}", folder.display()))?;
        for file in plot::draw(&report, folder)? {
            writeln!(out, "wrote {}", file.display())?;
        }
    }
    Ok(())
}

fn main() -> ExitCode {
    let result = replay(&Arguments::parse(), &mut std::io::stdout());
    result.map_or_else(
        |error| {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}

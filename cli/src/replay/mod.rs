//! Replays request logs through the real scheduler on a paused clock, beside a FIFO queue and a
//! per-tenant cap alone, to show what a policy would have done. See docs/operations.md.

pub mod columns;
mod formats;
mod plot;
mod report;
mod rivals;
mod routes;
mod simulate;
pub mod trace;

use std::io::Write;
use std::path::PathBuf;

use clap::Parser;
use indicatif::{ProgressBar, ProgressStyle};
use tower::BoxError;

/// Replay request logs under a policy, and list the routes that auto finds in them
#[derive(Parser)]
pub struct Arguments {
    /// Logs in CSV or JSON Lines, with a time, and either a duration or input and output tokens. One
    /// without a tenant column is one tenant.
    #[arg(required = true, value_name = "LOG")]
    traces: Vec<PathBuf>,
    /// The column, or dotted path in JSON, that holds the time, end, tenant, duration, class, tier,
    /// subtenant, method or path. It can be repeated.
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
    routes::write(&trace, out)?;
    if let Some(folder) = &arguments.out {
        std::fs::create_dir_all(folder)
            .map_err(|error| format!("cannot create {}: {error}", folder.display()))?;
        for file in plot::draw(&report, folder)? {
            writeln!(out, "wrote {}", file.display())?;
        }
    }
    Ok(())
}

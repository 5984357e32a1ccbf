//! Two worker processes take jobs from one SQLite table, first in order of id and then in fair turns.
//! See docs/job-queues.md.
//!
//! `cargo run --release --example job_runner`

pub mod store;
pub mod worker;

use std::path::PathBuf;
use std::time::Duration;

use clap::{Parser, ValueEnum};
use tokio::{process::Command, time::sleep};
use tower::BoxError;

use self::store::{Progress, Store};
use self::worker::Order;

/// Each tenant's jobs. They are enqueued in this order, half a second apart.
const TENANTS: [(&str, u32); 4] =
    [("bulk-import", 100_000), ("reports", 2_000), ("webhooks", 100), ("signup-mail", 1)];

#[derive(Parser)]
struct Arguments {
    /// Be one worker on this database, instead of running the comparison
    #[arg(long, value_name = "FILE")]
    worker: Option<PathBuf>,
    #[arg(long, default_value = "fair")]
    order: Order,
}

async fn compare(order: Order) -> Result<(), BoxError> {
    let (folder, name) = (tempfile::tempdir()?, order.to_possible_value().ok_or("no such order")?);
    let database = folder.path().join("jobs.sqlite");
    let store = Store::create(&database)?;
    let mut worker = Command::new(std::env::current_exe()?);
    worker.arg("--worker").arg(&database).args(["--order", name.get_name()]).kill_on_drop(true);
    let workers = [worker.spawn()?, worker.spawn()?];
    for (tenant, jobs) in TENANTS {
        store.enqueue(tenant, jobs)?;
        sleep(Duration::from_millis(500)).await;
    }
    sleep(Duration::from_secs(3)).await;
    drop(workers);

    let all =
        TENANTS.iter().map(|(tenant, _)| store.progress(tenant)).collect::<Result<Vec<_>, _>>()?;
    let total: u32 = all.iter().map(|progress| progress.done).sum();
    println!(
        "{}, after five seconds:",
        if order == Order::Fair { "Fair turns" } else { "ORDER BY id" }
    );
    for ((tenant, jobs), Progress { done, mean_wait, .. }) in TENANTS.into_iter().zip(all) {
        let wait =
            mean_wait.map_or("none has started".into(), |wait| format!("mean wait {wait:.0?}"));
        println!(
            "  {tenant:12} {done:5} of {jobs:6} done, {:3}% of the work; {wait}",
            100 * done / total.max(1)
        );
    }
    Ok(())
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    match Arguments::parse() {
        Arguments { worker: Some(database), order } => worker::work(&database, order).await,
        _ => compare(Order::ById).await.and(compare(Order::Fair).await),
    }
}

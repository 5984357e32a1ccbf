//! Three replicas, each a process of its own, before a backend with room for 30 requests. One tenant
//! reaches all three, and the other only the first. It runs them apart, then as a fleet, and prints
//! what each tenant got. It needs `redis-server`, which it starts itself.
//!
//! `cargo run --release --features fleet --example fleet`

mod server;

use std::process::{Command, Stdio};
use std::time::Duration;

use tokio::{sync::watch, time::sleep};
use tower::BoxError;
use tower_fair_admission::fleet::{Fleet, FleetCeiling};
use tower_fair_admission::{
    Admission, CapacityRevision, Fallback, PartitionPolicy, Policy, Ticket,
};

const CEILING: usize = 30;
const REPLICAS: usize = 3;
const TENANTS: [&str; 2] = ["everywhere", "pinned"];
const SAMPLES: usize = 200;

/// Prints the mean slots that each tenant held. Without a URL it stays apart from the others.
#[tokio::main(flavor = "current_thread")]
async fn replica(tenants: &[&'static str], url: Option<&String>) -> Result<(), BoxError> {
    let partition = PartitionPolicy::new(CEILING).fallback(Fallback::Ceiling(CEILING / REPLICAS));
    let (ceilings, feed) = watch::channel(CapacityRevision::new().with_ceiling("api", CEILING));
    let admission =
        Admission::with_feed(Policy::builder().partition("api", partition).build()?, feed)?;
    if let Some(url) = url {
        let fleet = Fleet::new(url, "example")?;
        fleet.check().await?;
        tokio::spawn(fleet.join(
            &admission,
            FleetCeiling::new("api", CEILING),
            ceilings.clone(),
        )?);
    }

    for &tenant in tenants.iter().flat_map(|tenant| [tenant; 60]) {
        let admission = admission.clone();
        tokio::spawn(async move {
            while let Ok(_permit) = admission.acquire(Ticket::new(tenant)).await {
                sleep(Duration::from_millis(fastrand::u64(10..30))).await;
            }
        });
    }
    sleep(Duration::from_secs(3)).await;
    let mut held = [0; TENANTS.len()];
    for _ in 0..SAMPLES {
        sleep(Duration::from_millis(20)).await;
        for tenant in admission.snapshot().partitions()[0].top_tenants() {
            held[usize::from(tenant.name() == TENANTS[1])] += tenant.in_flight();
        }
    }
    held.iter().for_each(|&held| println!("{}", held as f64 / SAMPLES as f64));
    Ok(())
}

fn run_replicas(title: &str, url: Option<String>) -> Result<(), BoxError> {
    let program = std::env::current_exe()?;
    let start = |index: usize| {
        Command::new(&program).arg(index.to_string()).args(&url).stdout(Stdio::piped()).spawn()
    };
    let mut held = [0.0; TENANTS.len()];
    for replica in (0..REPLICAS).map(start).collect::<Result<Vec<_>, _>>()? {
        let output = replica.wait_with_output()?;
        if !output.status.success() {
            return Err("a replica failed".into());
        }
        for (held, line) in held.iter_mut().zip(String::from_utf8(output.stdout)?.lines()) {
            *held += line.parse::<f64>()?;
        }
    }
    println!("{title:<12}{:>12.1}{:>12.1}{:>12.1}", held[0], held[1], held[0] + held[1]);
    Ok(())
}

fn main() -> Result<(), BoxError> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    if let Some(index) = arguments.first() {
        return replica(if index == "0" { &TENANTS } else { &TENANTS[..1] }, arguments.get(1));
    }
    let server =
        server::Server::start(server::free_port(), "").map_err(|error| error.to_string())?;
    println!(
        "Mean slots held over {REPLICAS} replicas, where the backend has {CEILING}; 7 s for each row\n"
    );
    println!("{:<12}{:>12}{:>12}{:>12}", "", TENANTS[0], TENANTS[1], "total");
    run_replicas("apart", None)?;
    run_replicas("as a fleet", Some(server.url()))
}

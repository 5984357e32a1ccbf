//! The load on a server from simulated replicas, with 100 tenants for each. Half of the tenants use two
//! replicas, and demands keep changing. It starts `redis-server` itself. With `limits`, every
//! tenant has a cap and a rate.
//!
//! `cargo bench --features fleet --bench fleet [-- limits] [REPLICAS...]`

#[path = "../examples/fleet/server.rs"]
mod server;

use std::time::Duration;

use redis::InfoDict;
use server::{Server, free_port};
use tokio::{sync::watch, time::sleep};
use tower::BoxError;
use tower_fair_admission::fleet::{Fleet, FleetCeiling};
use tower_fair_admission::{
    Admission, CapacityRevision, Fallback, PartitionPolicy, Policy, TenantPolicy, Ticket,
};

const SECONDS: f64 = 10.0;

#[tokio::main(flavor = "current_thread")]
async fn measure(replicas: usize) -> Result<(), BoxError> {
    let server = Server::start(free_port(), "")?;
    let mut policy = Policy::builder();
    if std::env::args().any(|argument| argument == "limits") {
        policy = policy
            .default_tenant(TenantPolicy::new().max_in_flight(4).request_rate("1/s".parse()?));
    }
    for replica in 0..replicas {
        let partition =
            PartitionPolicy::new(1000).fallback(Fallback::Ceiling(10)).queue_timeout(Duration::MAX);
        let (ceilings, feed) = watch::channel(CapacityRevision::new());
        let admission =
            Admission::with_feed(policy.clone().partition("api", partition).build()?, feed)?;
        tokio::spawn(Fleet::new(server.url(), "bench")?.join(
            &admission,
            FleetCeiling::new("api", 10 * replicas),
            ceilings,
        )?);
        for _ in 0..400 {
            let admission = admission.clone();
            let tenant = move || {
                format!("tenant-{:09}", (100 * replica + fastrand::usize(..150)) % (100 * replicas))
            };
            tokio::spawn(async move {
                while let Ok(_permit) = admission.acquire(Ticket::new(tenant())).await {
                    sleep(Duration::from_millis(fastrand::u64(50..150))).await;
                }
            });
        }
        sleep(Duration::from_millis(250) / replicas as u32).await;
    }
    let mut connection = redis::Client::open(server.url())?.get_connection()?;
    let mut info = || redis::cmd("INFO").arg("everything").query::<InfoDict>(&mut connection);
    sleep(Duration::from_secs(3)).await;
    let before = info()?;
    sleep(Duration::from_secs_f64(SECONDS)).await;
    let after = info()?;

    let figure = |info: &InfoDict, key: &str| {
        let text = info.get::<String>(key).expect(key);
        text.trim_start_matches("calls=").split(',').next().unwrap().parse::<f64>().unwrap()
    };
    let rate = |key| (figure(&after, key) - figure(&before, key)) / SECONDS;
    let (reports, busy) = (rate("cmdstat_evalsha"), rate("used_cpu_user") + rate("used_cpu_sys"));
    println!(
        "{replicas} replicas: {reports:.0} reports/s, {:.0} µs each, {:.1}% of a core, {:.0} kB/s in, {:.0} kB/s out, {:.1} MB in all",
        1e6 * busy / reports,
        100.0 * busy,
        rate("total_net_input_bytes") / 1e3,
        rate("total_net_output_bytes") / 1e3,
        figure(&after, "used_memory") / 1e6,
    );
    Ok(())
}

fn main() -> Result<(), BoxError> {
    let given: Vec<usize> = std::env::args().filter_map(|argument| argument.parse().ok()).collect();
    if given.is_empty() { vec![10, 100] } else { given }.into_iter().try_for_each(measure)
}

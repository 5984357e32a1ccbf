//! Quotas hold across replicas for many tenants, and for rolling rates.

use futures::future::join_all;
use tokio::time::{Instant, sleep};
use tower_fair_admission::{PolicyBuilder, TenantPolicy, Ticket};

use crate::server::Server;
use crate::support::{roomy, secs};
use crate::{CEILING, Replica, server};

async fn three(server: &Server, policy: PolicyBuilder, rate: &str) -> [Replica; 3] {
    let policy = policy.default_tenant(TenantPolicy::new().request_rate(rate.parse().unwrap()));
    let replicas = std::array::from_fn(|_| Replica::with(server, policy.clone()));
    // The first reports find the fleet's size.
    sleep(secs(1.5)).await;
    replicas
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn two_thousand_tenants_that_call_every_replica_each_get_one_quota() {
    let server = server();
    let replicas = three(&server, roomy(CEILING).queue_timeout(secs(30.0)), "10/day").await;
    let mut served = 0;
    for _ in 0..10 {
        for Replica { admission, .. } in &replicas {
            let call = async |n: u32| admission.acquire(Ticket::new(n.to_string())).await.is_ok();
            served += join_all((0..2000).map(call)).await.iter().filter(|&&it| it).count();
        }
        sleep(secs(0.2)).await;
    }
    println!("{} for each tenant", served as f64 / 2000.0);
    assert!((20_000..=24_000).contains(&served), "{served}");
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_rolling_rate_holds_for_the_fleet() {
    let server = server();
    let replicas = three(&server, roomy(CEILING), "30/4s rolling").await;
    let start = Instant::now();
    let client = async |Replica { admission, .. }: &Replica| {
        let mut starts = Vec::new();
        while start.elapsed() < secs(11.0) {
            drop(admission.acquire(Ticket::new("acme")).await.unwrap());
            starts.push(start.elapsed());
            sleep(secs(0.03)).await;
        }
        starts
    };
    let mut starts = join_all(replicas.iter().map(client)).await.concat();
    starts.sort();
    let within = |from| starts.iter().filter(|&&at| at >= from && at < from + secs(4.0)).count();
    let most = starts.iter().map(|&from| within(from)).max().unwrap();
    println!("{} in all, and {most} in one stretch", starts.len());
    assert!(most <= 36 && starts.len() >= 80);
}

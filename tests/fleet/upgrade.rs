//! Replicas of release 0.1 and of today in one fleet.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use tokio::time::sleep;
use tower_fair_admission::{Class, TenantPolicy, Ticket};

use crate::support::{assert_near, policy, secs};
use crate::{CEILING, LEASE, LEASES_KEY, Replica, server, watch_until};

/// Reports as a replica of that release does for one busy tenant, through that release's own script.
async fn old_replica(url: String, held: Arc<AtomicUsize>) {
    let mut connection =
        redis::Client::open(url).unwrap().get_multiplexed_async_connection().await.unwrap();
    let script = redis::Script::new(include_str!("tick-0.1.0.lua"));
    let keys = ["leases", "reports", "demands"].map(|name| LEASES_KEY.replace("leases", name));
    for tick in 1.. {
        let mut call = script.key(&keys);
        call.arg(("old", 3000, tick, held.load(Relaxed), &[10, CEILING, 30, 0, 1, 1], "told", 40));
        let (lease, ..): (usize, u32, u32, f64, Vec<u32>) =
            call.invoke_async(&mut connection).await.unwrap();
        held.store(lease, Relaxed);
        sleep(secs(0.25)).await;
    }
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn old_and_new_replicas_share_one_ceiling() {
    let (server, old) = (server(), Arc::new(AtomicUsize::new(0)));
    let task = tokio::spawn(old_replica(server.url(), old.clone()));
    let limits = TenantPolicy::new().max_in_flight(25).request_rate("10000/s".parse().unwrap());
    let new = || Replica::with(&server, policy(CEILING).default_tenant(limits.clone()));
    let settled = async |replicas: &[Replica]| {
        watch_until(replicas, LEASE + secs(2.0), || {
            let held = replicas.iter().map(|replica| replica.lease().max(replica.in_flight()));
            assert!(held.sum::<usize>() + old.load(Relaxed) <= CEILING);
            false
        })
        .await;
        old.load(Relaxed) as f64
    };
    let mut replicas = vec![new().busy("a"), new().busy("b")];
    assert_near(settled(&replicas).await, 10.0, 0.1);
    // The old script takes a replica's classes together, and clears up after one that has died.
    replicas[1] = new().load(40, Ticket::new("urgent").class(Class::Interactive));
    settled(&replicas).await;
    assert!(replicas[1].lease() >= 10 && old.load(Relaxed) >= 2 && !task.is_finished());
}

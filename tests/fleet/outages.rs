//! A server that is stopped, frozen or restarted empty.

use std::process::Command;

use tokio::time::Instant;

use crate::server::Server;
use crate::support::{Log, Metrics, eventually, secs};
use crate::{CEILING, FALLBACK, LEASE, Replica, command, leases_become, server};

const SETTLED: [usize; 3] = [22, 7, 1];

async fn skewed(server: &Server) -> [Replica; 3] {
    let replicas = [
        Replica::new(server).busy("a"),
        Replica::new(server).load(7, tower_fair_admission::Ticket::new("b")),
        Replica::new(server),
    ];
    leases_become(&replicas, 2 * LEASE, &SETTLED).await;
    replicas
}

/// Waits for `is_done`, while each replica stays within its last lease or its fallback, and the busy
/// ones never stop serving.
async fn ride_out(replicas: &[Replica], mut is_done: impl FnMut() -> bool) {
    eventually("the fleet comes through", || {
        for (replica, last) in replicas.iter().zip(SETTLED) {
            assert!(replica.lease() <= last.max(FALLBACK), "{} after {last}", replica.lease());
        }
        assert!(replicas[..2].iter().all(|replica| replica.lease() > 0));
        is_done()
    })
    .await;
}

/// `end` begins the outage, and `restore` ends it.
async fn falls_back_and_recovers<T>(
    end: impl FnOnce(Server) -> T,
    restore: impl FnOnce(T) -> Server,
) {
    let (log, metrics, server) = (Log::of_this_thread(), Metrics::install(), server());
    let mut replicas = skewed(&server).await;
    assert_eq!(
        ["fleet_fallback", "fleet_replicas", "fleet_ceiling"].map(|name| metrics.sum(name, &[])),
        [0.0, 3.0, 30.0]
    );
    metrics.assert_documented();

    let (ended, start) = (end(server), Instant::now());
    ride_out(&replicas, || replicas.iter().all(|replica| replica.lease() == FALLBACK)).await;
    println!("on the fallback after {:?}", start.elapsed());
    ride_out(&replicas, || start.elapsed() > LEASE + secs(1.0)).await;
    assert!(
        replicas.iter().map(Replica::in_flight).sum::<usize>() <= CEILING
            && replicas[0].in_flight() == FALLBACK
    );
    assert_eq!(
        [metrics.sum("fleet_fallback", &[]), metrics.sum("ceiling_lapsed", &[])],
        [1.0, 0.0]
    );

    let _server = restore(ended);
    ride_out(&replicas, || replicas[2].lease() < FALLBACK).await;
    leases_become(&replicas, 2 * LEASE, &SETTLED).await;
    assert_eq!(metrics.sum("fleet_fallback", &[]), 0.0);
    assert_eq!(
        [log.lines_with(&["WARN"]), log.lines_with(&["INFO", "fleet again"])],
        [3, 3],
        "{}",
        log.text()
    );
    assert!(
        replicas.iter_mut().all(|replica| replica.tasks.try_join_next().is_none()),
        "a request failed"
    );
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn while_the_server_is_stopped_each_replica_takes_its_fallback() {
    falls_back_and_recovers(|server| server.port, |port| Server::start(port, "").unwrap()).await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn while_the_server_is_frozen_each_replica_takes_its_fallback() {
    let signal = |name: &str, server: Server| {
        assert!(
            Command::new("kill")
                .args([name, &server.process.id().to_string()])
                .status()
                .unwrap()
                .success()
        );
        server
    };
    falls_back_and_recovers(|server| signal("-STOP", server), |server| signal("-CONT", server))
        .await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_server_that_is_suddenly_empty_does_not_lease_everything_to_the_first_to_ask() {
    let (log, server) = (Log::of_this_thread(), server());
    let replicas = skewed(&server).await;
    for words in [&["FLUSHALL"][..], &["SCRIPT", "FLUSH"], &["CLIENT", "KILL", "TYPE", "normal"]] {
        command::<()>(&server, words);
    }
    let start = Instant::now();
    ride_out(&replicas, || start.elapsed() > LEASE).await;
    leases_become(&replicas, LEASE, &SETTLED).await;
    assert_eq!(log.lines_with(&["WARN"]), 0, "{}", log.text());
}

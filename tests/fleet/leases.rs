//! How slots move between replicas, and what the server keeps.

use std::collections::HashMap;

use redis::RedisResult;
use tokio::sync::watch;
use tokio::time::{Instant, sleep};
use tower_fair_admission::fleet::{Fleet, FleetCeiling};
use tower_fair_admission::{CapacityRevision, Ticket};

use crate::server::Server;
use crate::support::{eventually, policy, roomy, secs};
use crate::{CEILING, LEASE, LEASES_KEY, Replica, command, leases_become, server, watch_until};

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_slot_moves_only_once_its_holder_has_drained_it() {
    let server = server();
    let mut replicas = vec![Replica::new(&server)];
    leases_become(&replicas, 2 * LEASE, &[30]).await;
    let mut running: Vec<_> =
        (0..30).map(|_| replicas[0].admission.adopt(Ticket::new("slow"))).collect();
    replicas.push(Replica::new(&server).busy("late"));
    leases_become(&replicas, LEASE, &[15, 0]).await;
    assert!(!watch_until(&replicas, LEASE + secs(0.5), || replicas[1].lease() > 0).await);
    running.truncate(26);
    leases_become(&replicas, LEASE, &[15, 4]).await;
    running.clear();
    leases_become(&replicas, LEASE, &[1, 29]).await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_new_replica_serves_within_one_lease_and_a_dead_ones_slots_are_back_within_two() {
    let server = server();
    let mut replicas = vec![Replica::new(&server).busy("a"), Replica::new(&server).busy("b")];
    leases_become(&replicas, 2 * LEASE, &[15, 15]).await;
    let start = Instant::now();
    replicas.push(Replica::new(&server).busy("a"));
    assert!(watch_until(&replicas, LEASE, || replicas[2].in_flight() > 0).await);
    println!("serving after {:?}", start.elapsed());

    sleep(secs(1.0)).await;
    drop(replicas.remove(0));
    let start = Instant::now();
    assert!(
        watch_until(&replicas, 2 * LEASE, || replicas
            .iter()
            .all(|replica| replica.in_flight() == 15))
        .await
    );
    println!("back in use after {:?}", start.elapsed());
    let demands: HashMap<String, usize> =
        command(&server, &["HGETALL", &LEASES_KEY.replace("leases", "demands")]);
    assert_eq!(demands, [("ta".to_owned(), 40), ("tb".to_owned(), 40)].into());
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn the_ceiling_follows_a_controller_and_the_least_that_any_replica_says() {
    let server = server();
    let (fleet, (totals, total)) = (
        Fleet::new(server.url(), "test").unwrap(),
        watch::channel(CapacityRevision::new().with_ceiling("api", 12)),
    );
    let follower = Replica::of(
        &fleet,
        policy(CEILING),
        FleetCeiling::new("api", CEILING).follow(total),
        CEILING,
    );
    let replicas = [follower.busy("a"), Replica::new(&server).busy("b")];
    leases_become(&replicas, 2 * LEASE, &[6, 6]).await;
    totals.send_modify(|revision| revision.set_ceiling_until("api", 0, Instant::now() + secs(2.0)));
    leases_become(&replicas, LEASE, &[0, 0]).await;
    leases_become(&replicas, 2 * LEASE, &[15, 15]).await;
    totals.send_modify(|revision| revision.set_ceiling("api", 2));
    leases_become(&replicas, LEASE, &[1, 1]).await;
    drop(totals);
    leases_become(&replicas, LEASE, &[15, 15]).await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn with_fewer_slots_than_replicas_they_take_turns() {
    let server = server();
    let fleet = Fleet::new(server.url(), "test").unwrap().interval(secs(0.1));
    let replicas = ["a", "b", "c"]
        .map(|tenant| Replica::of(&fleet, policy(1), FleetCeiling::new("api", 1), 9).busy(tenant));
    let mut served = [false; 3];
    let all_served = || {
        served
            .iter_mut()
            .zip(&replicas)
            .for_each(|(served, replica)| *served |= replica.lease() == 1);
        served == [true; 3]
    };
    assert!(watch_until(&replicas, 5 * LEASE, all_served).await);
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn reports_are_bounded_and_keys_are_versioned_prefixed_and_expire() {
    let server = server();
    let fleet = Fleet::new(server.url(), "}a:b é").unwrap();
    let replica = Replica::of(&fleet, roomy(CEILING), FleetCeiling::new("api", CEILING), CEILING);
    let waiting: Vec<_> = (0..20_000)
        .map(|id| replica.admission.acquire(Ticket::new(format!("{id:1000}"))))
        .collect();
    let key = |name| format!("fair-admission:v1:{{%7Da%3Ab%20%C3%A9:api}}:{name}");
    eventually("it reports", || command::<usize>(&server, &["HLEN", &key("demands")]) == 64).await;

    let mut keys: Vec<String> = command(&server, &["KEYS", "*"]);
    keys.sort();
    assert_eq!(keys, ["demands", "leases", "reports"].map(key));
    let reports: Vec<Vec<u8>> = command(&server, &["HVALS", &key("reports")]);
    assert!(reports.len() == 1 && reports[0].len() < 16 << 10);
    drop((replica, waiting));
    eventually("the keys expire", || command::<usize>(&server, &["DBSIZE"]) == 0).await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn what_a_replica_of_version_1_stored_is_honoured() {
    const VERSION_1: &str = "
        local expiry = redis.call('TIME')[1] * 1000 + 60000
        redis.call('HSET', KEYS[1], 'old', cmsgpack.pack({ expiry, 0, 7, 5, 8, 24, 120, 0, 0.75, 0.75, 0, 0, 0, 0, 5, 8 }))
        redis.call('HSET', KEYS[2], 'old', cmsgpack.pack({ { 'tshared' }, { 120 } }))
        redis.call('HSET', KEYS[3], 'tshared', 120)";
    let (server, keys) =
        (server(), ["leases", "reports", "demands"].map(|name| LEASES_KEY.replace("leases", name)));
    command::<()>(&server, &["EVAL", VERSION_1, "3", &keys[0], &keys[1], &keys[2]]);
    // A quarter of the tenant's demand is here, and the old replica's ceiling is 24.
    let mut replicas = [Replica::new(&server).busy("shared")];
    leases_become(&replicas, LEASE, &[6]).await;
    // It is due 20.4 with three more tenants, but the old replica holds 8.
    replicas = replicas.map(|replica| replica.busy("a").busy("b").busy("c"));
    leases_become(&replicas, LEASE, &[16]).await;
}

/// Sends a report by hand. `lists` is Lua for the first of its lists, and the rest are empty.
fn report(server: &Server, id: &str, tick: u64, using: u64, lists: &str) -> RedisResult<()> {
    let pack = format!("return cmsgpack.pack({lists}{})", ", {}".repeat(8));
    let lists: Vec<u8> = command(server, &["EVAL", &pack, "0"]);
    redis::Script::new(include_str!("../../src/fleet/tick.lua"))
        .key(&["a", "b", "c"])
        .arg((id, 60_000, tick, using, 10, 30, &[0; 23], lists))
        .invoke(&mut redis::Client::open(server.url())?.get_connection()?)
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn totals_stay_the_sum_of_the_reports() {
    let server = server();
    for (tick, (id, lists, totals)) in (1..).zip([
        ("one", "{'ta', 'tb'}, {3, 4}", [Some(3), Some(4), None]),
        ("two", "{'ta', 'ta', 'ha'}, {5, 9, 4}, {0}, {6}", [Some(8), Some(4), Some(4)]),
        // The claim is cut to what the other leaves, and then only to what is in flight.
        ("one", "{'ta', 'ha'}, {3, 5}, {1}, {6}", [Some(8), None, Some(6)]),
        ("one", "{'ha'}, {5}, {3}, {6}", [Some(5), None, Some(7)]),
        ("two", "{}", [None, None, Some(3)]),
    ]) {
        report(&server, id, tick, 0, lists).unwrap();
        let stored: [Option<u32>; 3] = command(&server, &["HMGET", "c", "ta", "tb", "ha"]);
        assert_eq!(stored, totals, "after {lists}");
    }
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_report_that_was_overtaken_changes_nothing() {
    let server = server();
    let report = |tick, using| report(&server, "id", tick, using, "{}");
    report(2, 20).unwrap();
    let stored: Vec<u8> = command(&server, &["HGET", "a", "id"]);
    assert!(report(1, 0).unwrap_err().to_string().contains("a later report"));
    assert_eq!(command::<Vec<u8>>(&server, &["HGET", "a", "id"]), stored);
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_replica_that_is_closed_gives_its_lease_back_once_it_has_drained() {
    let server = server();
    let mut replicas = [Replica::new(&server).busy("stays"), Replica::new(&server)];
    let running: Vec<_> =
        (0..10).map(|_| replicas[1].admission.adopt(Ticket::new("leaves"))).collect();
    let start = Instant::now();
    replicas[1].admission.close();
    eventually("the other has the rest", || start.elapsed() > LEASE && replicas[0].lease() == 20)
        .await;
    assert!(replicas[1].tasks.try_join_next().is_none());

    drop(running);
    replicas[1].tasks.join_next().await.unwrap().unwrap();
    assert_eq!(command::<usize>(&server, &["HLEN", LEASES_KEY]), 1);
    leases_become(&replicas, LEASE / 3, &[30, 0]).await;
}

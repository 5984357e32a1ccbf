//! Clusters and Sentinel, while nodes die and slots move.

use tokio::time::sleep;
use tower_fair_admission::fleet::{Fleet, FleetCeiling};

use crate::server::{Server, free_port};
use crate::support::{Log, certificate_for, eventually, policy, secs};
use crate::{CEILING, LEASE, LEASES_KEY, Replica, command, leases_become, watch_until};

fn replica(fleet: &Fleet, tenant: &str) -> Replica {
    Replica::of(fleet, policy(CEILING), FleetCeiling::new("api", CEILING), CEILING).busy(tenant)
}

fn id(node: &Server) -> String {
    command(node, &["CLUSTER", "MYID"])
}

/// The first node owns every slot.
async fn cluster() -> [Server; 2] {
    cluster_with([String::new(), String::new()]).await
}

async fn cluster_with(more: [String; 2]) -> [Server; 2] {
    let buses = [free_port(), free_port()];
    let settings = |node: usize| {
        let (bus, more) = (buses[node], &more[node]);
        format!(
            "--cluster-enabled yes --cluster-port {bus} --repl-diskless-sync-delay 0 --repl-ping-replica-period 1 {more}"
        )
    };
    let [owner, other] = [0, 1].map(|node| Server::start(free_port(), &settings(node)).unwrap());
    command::<()>(&owner, &["CLUSTER", "ADDSLOTSRANGE", "0", "16383"]);
    command::<()>(
        &other,
        &["CLUSTER", "MEET", "127.0.0.1", &owner.port.to_string(), &buses[0].to_string()],
    );
    let is_up = |node| command::<String>(node, &["CLUSTER", "INFO"]).contains("cluster_state:ok");
    eventually("the cluster forms", || is_up(&owner) && is_up(&other)).await;
    [owner, other]
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn in_a_cluster_any_node_will_do_and_leases_outlast_a_slot_migration() {
    let (log, [owner, other]) = (Log::of_this_thread(), cluster().await);
    let seeds =
        Fleet::with_seeds([format!("redis://127.0.0.1:{}", free_port()), other.url()], "test")
            .unwrap();
    seeds.check().await.unwrap();
    let replicas = [Replica::new(&owner).busy("a"), replica(&seeds, "b")];
    let stays_even = async |seconds| {
        assert!(
            !watch_until(&replicas, secs(seconds), || replicas
                .iter()
                .any(|replica| replica.lease() != 15))
            .await
        );
    };
    leases_become(&replicas, 2 * LEASE, &[15, 15]).await;

    let slot = command::<u16>(&owner, &["CLUSTER", "KEYSLOT", LEASES_KEY]).to_string();
    command::<()>(&other, &["CLUSTER", "SETSLOT", &slot, "IMPORTING", &id(&owner)]);
    command::<()>(&owner, &["CLUSTER", "SETSLOT", &slot, "MIGRATING", &id(&other)]);
    let migrate = |name| {
        command::<()>(
            &owner,
            &[
                "MIGRATE",
                "127.0.0.1",
                &other.port.to_string(),
                &LEASES_KEY.replace("leases", name),
                "0",
                "1000",
            ],
        );
    };
    // With some keys moved the answer is TRYAGAIN, and with all of them it is ASK.
    migrate("reports");
    stays_even(1.0).await;
    ["leases", "demands"].into_iter().for_each(migrate);
    stays_even(3.5).await;
    for node in [&other, &owner] {
        command::<()>(node, &["CLUSTER", "SETSLOT", &slot, "NODE", &id(&other)]);
    }
    stays_even(1.0).await;
    assert_eq!(
        (command::<usize>(&other, &["HLEN", LEASES_KEY]), log.lines_with(&["WARN"])),
        (2, 0),
        "{}",
        log.text()
    );
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_replica_whose_only_seed_dies_finds_the_node_that_takes_over() {
    let [owner, heir] = cluster().await;
    command::<()>(&heir, &["CLUSTER", "REPLICATE", &id(&owner)]);
    eventually("the heir is listed", || {
        command::<Vec<Vec<redis::Value>>>(&owner, &["CLUSTER", "SLOTS"])[0].len() == 4
    })
    .await;
    let replicas = [Replica::new(&owner).busy("a"), Replica::new(&owner).busy("b")];
    leases_become(&replicas, 2 * LEASE, &[15, 15]).await;
    drop(owner);
    leases_become(&replicas, LEASE, &[10, 10]).await;
    command::<()>(&heir, &["CLUSTER", "FAILOVER", "TAKEOVER"]);
    leases_become(&replicas, 3 * LEASE, &[15, 15]).await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn sentinel_leads_to_the_new_primary() {
    let settings = "--requirepass secret --masterauth secret --repl-diskless-sync-delay 0";
    let primary = Server::start(free_port(), settings).unwrap();
    let _heir =
        Server::start(free_port(), &format!("{settings} --replicaof 127.0.0.1 {}", primary.port))
            .unwrap();
    sleep(secs(1.0)).await;
    let watched = format!(
        "sentinel monitor Main 127.0.0.1 {} 1\nsentinel auth-pass Main secret\n",
        primary.port
    );
    let sentinel = Server::sentinel(
        free_port(),
        &format!("{watched}sentinel down-after-milliseconds Main 1000"),
    )
    .unwrap();

    let sentinels = [format!("redis://127.0.0.1:{}", free_port()), sentinel.url()];
    let fleet = |url| Fleet::new(url, "test").unwrap().via_sentinels(&sentinels).unwrap();
    assert!(
        fleet("redis://:secret@unknown")
            .check()
            .await
            .unwrap_err()
            .to_string()
            .contains("not found")
    );
    let fleet = fleet("redis://:secret@Main");
    let replicas = [replica(&fleet, "a"), replica(&fleet, "b")];
    leases_become(&replicas, 2 * LEASE, &[15, 15]).await;
    drop(primary);
    leases_become(&replicas, LEASE, &[10, 10]).await;
    leases_become(&replicas, 6 * LEASE, &[15, 15]).await;
}

#[tokio::test]
#[ignore = "needs redis-server and openssl"]
async fn a_cluster_may_announce_addresses_that_its_certificate_does_not_name() {
    let (folder, ports) = (certificate_for("DNS:localhost"), [free_port(), free_port()]);
    let path = folder.path().display();
    let files = format!(
        "--tls-cert-file {path}/cert --tls-key-file {path}/key --tls-ca-cert-file {path}/cert"
    );
    let tls = |port| format!("--tls-port {port} {files} --tls-auth-clients no --tls-cluster yes");
    let _nodes = cluster_with(ports.map(tls)).await;
    let fleet = Fleet::new(format!("rediss://localhost:{}", ports[1]), "test").unwrap();
    let fleet =
        fleet.root_certificates(std::fs::read(folder.path().join("cert")).unwrap()).unwrap();
    fleet.check().await.unwrap();
    leases_become(&[replica(&fleet, "a")], 2 * LEASE, &[CEILING]).await;
}

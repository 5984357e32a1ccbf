//! What release 0.2 has stored in a server opens whole, and a server that loses data loses nothing that a
//! replica knows.

use tokio::time::sleep;
use tower_fair_admission::fleet::Fleet;
use tower_fair_admission::{Override, Reason, TenantPolicy, Ticket};

use crate::server::Server;
use crate::support::{eventually, policy, secs};
use crate::{CEILING, Replica, command, server};

/// Two overrides, a removal, and a bucket of 10 a day that lacks 7, in the formats of that release.
const WRITE: &str = "
local key, now = 'fair-admission:v1:{test}:overrides', redis.call('TIME')[1] * 1000
redis.call('HSET', key, 'epoch', '00ff00ff00ff00ff', 'version', 3,
  'tblocked', cmsgpack.pack({ 1, -1, '0;true;;' }),
  'tslowed', cmsgpack.pack({ 2, now + 3600000, '2;false;100/s;5000/min' }),
  'tfreed', cmsgpack.pack({ 3, now + 3600000, '' }))
redis.call('ZADD', 'fair-admission:v1:{test:api}:buckets',
  now + 7 * 8640000, 'r10/86400000000000/10:metered')";

#[tokio::test]
#[ignore = "needs redis-server"]
async fn overrides_and_buckets_of_release_0_2_are_in_force() {
    let server = server();
    command::<()>(&server, &["EVAL", WRITE, "0"]);
    let quota = TenantPolicy::new().request_rate("10/day".parse().unwrap());
    let mut replica = Replica::with(&server, policy(CEILING).tenant("metered", quota));
    let admission = replica.admission.clone();
    replica.tasks.spawn(Fleet::new(server.url(), "test").unwrap().share_overrides(&admission));
    eventually("all is read", || {
        replica.lease() > 0 && admission.snapshot().overrides().len() == 2
    })
    .await;

    let snapshot = admission.snapshot();
    let slowed = snapshot.overrides().iter().find(|it| it.tenant() == "slowed").unwrap();
    assert_eq!((slowed.max_in_flight(), slowed.cost_rate()), (2, "5000/min".parse().ok()));
    assert!(slowed.expires_in().is_some_and(|left| left > secs(3500.0)));
    assert_eq!(
        admission.try_acquire(Ticket::new("blocked")).unwrap_err().reason(),
        Reason::Blocked
    );

    drop(admission.try_acquire(Ticket::new("metered")).unwrap());
    sleep(secs(1.5)).await;
    assert_eq!(
        (0..10).filter(|_| admission.try_acquire(Ticket::new("metered")).is_ok()).count(),
        2
    );
}

/// Kills the server, and starts it again, from the snapshot that it last saved or empty.
fn restart(server: Server, has_snapshot: bool) -> Server {
    let (port, folder) = (server.port, tempfile::tempdir().unwrap());
    if has_snapshot {
        std::fs::copy(server.folder.path().join("dump.rdb"), folder.path().join("dump.rdb"))
            .unwrap();
    }
    drop(server);
    Server::start(port, &format!("--dir {}", folder.path().display())).unwrap()
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_restart_lifts_no_block_brings_none_back_and_refills_no_quota() {
    let run = async |has_snapshot, rate: &str| {
        let server = server();
        let quota = TenantPolicy::new().request_rate(rate.parse().unwrap());
        let policy = policy(CEILING).queue_timeout(secs(10.0)).tenant("metered", quota);
        let start = async |server: &Server| {
            let mut replica = Replica::with(server, policy.clone());
            replica.tasks.spawn(
                Fleet::new(server.url(), "test").unwrap().share_overrides(&replica.admission),
            );
            eventually("it has a lease", || replica.lease() > 0).await;
            replica
        };
        let spend = async |replica: &Replica, count| {
            let mut served = 0;
            for _ in 0..count {
                served +=
                    usize::from(replica.admission.acquire(Ticket::new("metered")).await.is_ok());
            }
            sleep(secs(1.0)).await;
            served
        };
        let blocked = |replica: &Replica| {
            Vec::from_iter(
                replica.admission.snapshot().overrides().iter().map(|it| it.tenant().to_owned()),
            )
        };
        let mut replicas = [start(&server).await, start(&server).await, start(&server).await];
        replicas[0].admission.set_override("b", Override::block());
        assert_eq!(spend(&replicas[0], 26).await, 26);
        command::<()>(&server, &["SAVE"]);
        replicas[1].admission.set_override("a", Override::block());
        replicas[2].admission.remove_override("b");
        assert_eq!(spend(&replicas[0], 100).await, 74);

        // The replica that spent the quota goes down with the server.
        replicas[0].tasks.abort_all();
        let server = restart(server, has_snapshot);
        crate::watch_until(&[], secs(2.0), || {
            (assert!(replicas.iter().all(|it| blocked(it) == ["a"])), false).1
        })
        .await;
        replicas[0] = start(&server).await;
        for replica in &replicas {
            assert_eq!((spend(replica, 10).await, blocked(replica)), (0, vec!["a".to_owned()]));
        }
    };
    tokio::join!(run(true, "100/day"), run(false, "100/day"), run(true, "100/day rolling"));
}

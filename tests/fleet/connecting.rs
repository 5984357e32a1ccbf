//! URLs, passwords, access lists and TLS.

use tokio::sync::watch;
use tower_fair_admission::fleet::{Fleet, FleetCeiling};
use tower_fair_admission::{Admission, CapacityRevision, PartitionPolicy};

use crate::server::{Server, free_port};
use crate::support::{Log, certificate, eventually, policy};
use crate::{CEILING, FALLBACK, LEASE, Replica, command, leases_become};

fn replica(fleet: &Fleet) -> [Replica; 1] {
    [Replica::of(fleet, policy(CEILING), FleetCeiling::new("api", CEILING), CEILING)]
}

#[test]
fn a_wrong_url_is_an_error_without_the_password() {
    for url in [
        "",
        "127.0.0.1:6379",
        "http://:secret@host",
        "redis://:secret@host:port",
        "redis://:secret",
        "redis://secret:1#x@host",
        "redis://:secret@host/x",
    ] {
        let error = Fleet::new(url, "test").unwrap_err();
        let text = format!("{error} {error:?}");
        assert!(text.contains("must be like `redis://") && !text.contains("secret"), "{text}");
    }
    let fleet = Fleet::new("redis://user:secret@127.0.0.1:1", "test").unwrap();
    assert!(!format!("{fleet:?}").contains("secret"));
}

#[tokio::test]
async fn joining_needs_a_stated_fallback_and_the_right_channels() {
    let (ceilings, feed) = watch::channel(CapacityRevision::new());
    let policy = policy(1).partition("api", PartitionPolicy::new(1)).build().unwrap();
    let admission = Admission::with_feed(policy, feed.clone()).unwrap();
    let fleet = Fleet::new(format!("redis://127.0.0.1:{}", free_port()), "test").unwrap();
    let error = |ceiling, ceilings| fleet.join(&admission, ceiling, ceilings).err().unwrap();
    let fixed = FleetCeiling::new("api", 1);
    assert_eq!(error(fixed.clone(), ceilings.clone()).field(), r#"partition."api".fallback"#);
    assert!(error(fixed.clone(), watch::Sender::default()).to_string().contains("the sender of"));
    assert!(error(fixed.follow(feed), ceilings).to_string().contains("another channel"));
}

#[tokio::test]
async fn a_replica_that_starts_without_its_server_runs_on_the_fallback() {
    let port = free_port();
    let fleet = Fleet::new(format!("redis://:secret@127.0.0.1:{port}"), "test").unwrap();
    let error = fleet.check().await.unwrap_err().to_string();
    assert!(error.contains(&format!("127.0.0.1:{port}: Connection refused")), "{error}");
    let replicas = replica(&fleet);
    assert_eq!(replicas[0].lease(), 0);
    leases_become(&replicas, LEASE, &[FALLBACK]).await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_password_works_and_a_wrong_one_is_named_but_not_shown() {
    let (log, server) =
        (Log::of_this_thread(), Server::start(free_port(), "--requirepass right/secret").unwrap());
    let fleet =
        |user: &str| Fleet::new(server.url().replace("//", &format!("//{user}")), "test").unwrap();
    for user in [":wrong-secret@", "nobody:wrong-secret@", ""] {
        let error = fleet(user).check().await.unwrap_err().to_string();
        assert!(
            error.to_lowercase().contains("authentication") && !error.contains("secret"),
            "{error}"
        );
    }
    leases_become(&replica(&fleet(":wrong-secret@")), LEASE, &[FALLBACK]).await;
    assert_eq!([log.lines_with(&["WARN", "authentication"]), log.lines_with(&["secret"])], [1, 0]);

    fleet(":right%2Fsecret@").check().await.unwrap();
    leases_become(&replica(&fleet(":right%2Fsecret@")), LEASE, &[CEILING]).await;
}

#[tokio::test]
#[ignore = "needs redis-server and openssl"]
async fn tls_works_and_an_unknown_certificate_is_refused() {
    let (folder, port) = (certificate(), free_port());
    let path = folder.path().display();
    let settings = format!(
        "--tls-port {port} --tls-cert-file {path}/cert --tls-key-file {path}/key --tls-auth-clients no --requirepass secret"
    );
    let _server = Server::start(free_port(), &settings).unwrap();
    eventually("it listens", || std::net::TcpStream::connect(("127.0.0.1", port)).is_ok()).await;

    let fleet = Fleet::new(format!("rediss://:secret@127.0.0.1:{port}"), "test").unwrap();
    let error = fleet.check().await.unwrap_err().to_string();
    assert!(error.contains("certificate"), "{error}");
    let fleet =
        fleet.root_certificates(std::fs::read(folder.path().join("cert")).unwrap()).unwrap();
    leases_become(&replica(&fleet), LEASE, &[CEILING]).await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn the_check_fails_wherever_leases_would_and_says_why() {
    let server = crate::server();
    let error = async |fleet: Result<Fleet, _>| {
        fleet.unwrap().check().await.err().map(|error| error.to_string())
    };
    let commands = "+evalsha +script|load +time +exists +del +pexpire +hget +hmget +hgetall +hset +hdel \
         +zadd +zmscore +zrange +zrem";
    for (rules, cause) in [
        (format!("~fair-admission:* {commands}"), None),
        (format!("~other:* {commands}"), Some("must allow the keys `fair-admission:*`")),
        (format!("%R~fair-admission:* {commands}"), Some("must allow the keys `fair-admission:*`")),
        (format!("~fair-admission:* {commands} -hmget"), Some("(HMGET)")),
        (format!("~fair-admission:* {commands} -zadd"), Some("(ZADD)")),
        (format!("~fair-admission:* {commands} -script|load"), Some("script|load")),
    ] {
        let words = ["ACL", "SETUSER", "fleet", "reset", "on", ">secret"]
            .into_iter()
            .chain(rules.split(' '));
        command::<()>(&server, &words.collect::<Vec<_>>());
        let error = error(Fleet::new(server.url().replace("//", "//fleet:secret@"), "test")).await;
        assert_eq!(error.is_some(), cause.is_some(), "{rules}: {error:?}");
        let (error, cause) = (error.unwrap_or_default(), cause.unwrap_or_default());
        assert!(error.contains(cause), "{error}");
    }
    eventually("nothing is left", || command::<usize>(&server, &["DBSIZE"]) == 0).await;

    let follower =
        Server::start(free_port(), &format!("--replicaof 127.0.0.1 {}", server.port)).unwrap();
    assert!(error(Fleet::new(follower.url(), "test")).await.unwrap().contains("read-only replica"));
    assert!(
        error(Fleet::with_seeds([server.url(), follower.url()], "test"))
            .await
            .unwrap()
            .contains("need a cluster")
    );
}

#[test]
#[ignore = "needs redis-server"]
fn the_tests_server_waits_for_a_port_that_is_briefly_held() {
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let port = listener.local_addr().unwrap().port();
    std::thread::spawn(move || {
        std::thread::sleep(std::time::Duration::from_millis(200));
        drop(listener);
    });
    let server = Server::start(port, "").unwrap();
    assert_eq!(command::<String>(&server, &["PING"]), "PONG");
}

#[test]
fn the_check_and_the_guide_have_every_command_of_the_scripts() {
    let scripts = [
        include_str!("../../src/fleet/tick.lua"),
        include_str!("../../src/fleet/rates.lua"),
        include_str!("../../src/fleet/overrides.lua"),
    ];
    let (check, guide) =
        (include_str!("../../src/fleet/check.lua"), include_str!("../../docs/fleet.md"));
    for call in scripts.iter().flat_map(|script| script.split("redis.call('").skip(1)) {
        let (command, _) = call.split_once('\'').unwrap();
        assert!(
            check.contains(&format!("'{command}'")) && guide.contains(&format!("`{command}`")),
            "{command}"
        );
    }
}

//! Fair shares, however a tenant is spread over the replicas.

use std::time::Duration;

use tower_fair_admission::fleet::{Fleet, FleetCeiling};
use tower_fair_admission::{Policy, PolicyBuilder, TenantPolicy, Ticket};

use crate::support::{assert_near, policy};
use crate::{CEILING, Replica, server, shares};

/// The slots of a tenant that is on all three replicas, and of one that is on the first alone.
async fn spread_and_pinned(policy: PolicyBuilder, spread: &str) -> (f64, f64) {
    let server = server();
    let replica = || Replica::with(&server, policy.clone()).busy(spread);
    let shares = shares(&[replica().busy("pinned"), replica(), replica()]).await;
    assert!(shares[spread] + shares["pinned"] >= 0.9 * CEILING as f64);
    (shares[spread], shares["pinned"])
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn reaching_every_replica_gains_nothing_whatever_the_id() {
    let (spread, pinned) = spread_and_pinned(policy(CEILING), "\"]] }{ %s\r\nFLUSHALL\0é").await;
    assert_near(spread / pinned, 1.0, 0.1);
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn weights_hold_whichever_tenant_is_the_heavier() {
    let heavier = |tenant| {
        spread_and_pinned(policy(CEILING).tenant(tenant, TenantPolicy::new().weight(3.0)), "spread")
    };
    let (first, second) = tokio::join!(heavier("spread"), heavier("pinned"));
    assert_near(first.0 / first.1, 3.0, 0.1);
    assert_near(second.1 / second.0, 3.0, 0.1);
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_group_is_one_share_across_the_fleet() {
    let (server, policy) =
        (server(), policy(CEILING).other_weight(1.0).tenant("listed", TenantPolicy::new()));
    let replica = |minted| Replica::with(&server, policy.clone()).busy(minted);
    let shares = shares(&[replica("a").busy("listed"), replica("b"), replica("c")]).await;
    assert_near((shares["a"] + shares["b"] + shares["c"]) / shares["listed"], 1.0, 0.1);
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn light_tenants_get_what_they_ask_and_lend_their_neighbour_no_weight() {
    let server = server();
    let crowded = (0..6).fold(Replica::new(&server).busy("a"), |replica, light| {
        replica.load(1, Ticket::new(light.to_string()))
    });
    let shares = shares(&[crowded, Replica::new(&server).busy("b"), Replica::new(&server)]).await;
    assert_near(shares["a"] / shares["b"], 1.0, 0.15);
    assert!(shares["0"] > 0.85, "{shares:?}");
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn slots_that_a_cap_or_a_capacity_would_leave_idle_go_to_others() {
    let server = server();
    let capped = Replica::with(
        &server,
        policy(CEILING).tenant("capped", TenantPolicy::new().max_in_flight(2)),
    );
    let small = Replica::of(
        &Fleet::new(server.url(), "test").unwrap(),
        policy(4),
        FleetCeiling::new("api", CEILING),
        4,
    );
    let shares =
        shares(&[capped.busy("capped"), small.busy("small"), Replica::new(&server).busy("free")])
            .await;
    for (tenant, slots) in [("capped", 2.0), ("small", 4.0), ("free", 24.0)] {
        assert_near(shares[tenant], slots, 0.05);
    }
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_replica_that_queues_nothing_still_gets_its_share() {
    let run = async |policy| {
        let server = server();
        shares(&[Replica::new(&server).busy("queued"), Replica::with(&server, policy).busy("shed")])
            .await
    };
    let runs = tokio::join!(
        run(policy(CEILING).queue_budget(0)),
        run(policy(CEILING).queue_timeout(Duration::ZERO))
    );
    for shares in [runs.0, runs.1] {
        assert_near(shares["shed"] / shares["queued"], 1.0, 0.1);
    }
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn headroom_does_not_come_out_of_a_light_tenants_lease() {
    let server = server();
    let replica = || Replica::with(&server, policy(CEILING).headroom(4));
    let shares = shares(&[replica().busy("heavy"), replica().load(5, Ticket::new("light"))]).await;
    assert!(shares["light"] > 4.9 && shares["heavy"] > 16.0);
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn under_skewed_load_the_ceiling_is_used() {
    let server = server();
    let light = Replica::new(&server).load(2, Ticket::new("light"));
    let shares = shares(&[Replica::new(&server).busy("heavy"), light, Replica::new(&server)]).await;
    assert!(shares["heavy"] + shares["light"] >= 0.9 * CEILING as f64 && shares["light"] > 1.9);
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn the_example_shows_the_difference() {
    let build =
        ["build", "--quiet", "--profile=test", "--workspace", "--all-features", "--example=fleet"];
    assert!(
        crate::support::outside_cargo(env!("CARGO")).args(build).status().await.unwrap().success()
    );
    let program = std::env::current_exe().unwrap().with_file_name("../examples/fleet");
    let output = tokio::process::Command::new(program).output();
    let table = String::from_utf8(output.await.unwrap().stdout).unwrap();
    let figures: Vec<f64> =
        table.lines().skip(3).flat_map(str::split_whitespace).flat_map(str::parse).collect();
    assert_eq!(figures.len(), 6, "{table}");
    figures
        .into_iter()
        .zip([75.0, 15.0, 90.0, 15.0, 15.0, 30.0])
        .for_each(|(figure, expected)| assert_near(figure, expected, 0.1));
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn automatic_admission_keeps_to_the_leases_and_their_shares() {
    let (spread, pinned) = spread_and_pinned(Policy::auto(), "spread").await;
    assert_near(spread / pinned, 1.0, 0.15);
}

//! Costs, classes, spare slots, caps, rates and overrides hold for the fleet as a whole.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use futures::StreamExt;
use tokio::time::{Instant, sleep};
use tower_fair_admission::fleet::{Fleet, FleetCeiling};
use tower_fair_admission::{
    Charge, Class, Override, PolicyBuilder, Rate, Reason, TenantPolicy, Ticket,
};

use crate::server::Server;
use crate::support::{assert_near, eventually, policy, secs};
use crate::{CEILING, LEASE, Replica, command, server, shares, watch_until};

fn replicas<const N: usize>(server: &Server, policy: &PolicyBuilder) -> [Replica; N] {
    std::array::from_fn(|_| Replica::with(server, policy.clone()))
}

/// The cost that some clients have been served.
#[derive(Clone, Default)]
struct Served(Arc<AtomicU64>);

impl Served {
    /// Adds 30 clients that each send again at once, and settle at `cost`.
    fn by(&self, replica: &mut Replica, ticket: Ticket, cost: u64, hold: Duration) {
        for client in 0..30 {
            let (admission, ticket, served) =
                (replica.admission.clone(), ticket.clone(), self.0.clone());
            let mut random = fastrand::Rng::with_seed(client);
            replica.tasks.spawn(async move {
                loop {
                    let permit = admission.acquire(ticket.clone()).await;
                    served.fetch_add(if permit.is_ok() { cost } else { 0 }, Relaxed);
                    sleep(hold.mul_f64(0.5 + random.f64())).await;
                    permit.into_iter().for_each(|permit| permit.settle(cost));
                }
            });
        }
    }

    async fn per_second(&self, replicas: &[Replica], after: Duration) -> f64 {
        watch_until(replicas, after, || false).await;
        let (before, start) = (self.0.load(Relaxed), Instant::now());
        watch_until(replicas, secs(5.0), || false).await;
        (self.0.load(Relaxed) - before) as f64 / start.elapsed().as_secs_f64()
    }
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn tenants_on_different_replicas_get_equal_cost() {
    let run = async |policy: PolicyBuilder, estimate: u64, cost: u64, hold: f64, expected: f64| {
        let (server, [dear, cheap]) = (server(), [Served::default(), Served::default()]);
        let mut replicas: [_; 2] = replicas(&server, &policy);
        dear.by(&mut replicas[0], Ticket::new("dear").cost(estimate), cost, secs(hold));
        cheap.by(&mut replicas[1], Ticket::new("cheap").cost(10), 10, secs(0.02));
        let (dear, cheap) =
            tokio::join!(dear.per_second(&replicas, LEASE), cheap.per_second(&replicas, LEASE));
        println!("cost a second: {dear:.0} to {cheap:.0}");
        assert_near(dear / cheap, expected, 0.2);
    };
    let by_cost = policy(CEILING).charge(Charge::Cost);
    tokio::join!(
        run(by_cost.clone(), 100, 100, 0.02, 1.0),
        run(by_cost.clone(), 1, 1000, 0.5, 1.0),
        run(by_cost.clone().tenant("dear", TenantPolicy::new().weight(3.0)), 100, 100, 0.02, 3.0),
        run(
            by_cost.group("g", 1.0).tenant("dear", TenantPolicy::new().group("g")),
            50,
            50,
            0.02,
            1.0
        ),
        run(policy(CEILING), 50, 50, 0.02, 1.0),
    );
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_higher_class_goes_first_across_replicas_and_a_lower_one_keeps_its_floor() {
    let run = async |policy| {
        let server = server();
        let [a, b, c] = replicas(&server, &policy);
        let bulk = || Ticket::new("bulk").class(Class::Bulk);
        shares(&[
            a.load(40, Ticket::new("urgent").class(Class::Interactive)),
            b.load(40, bulk()),
            c.load(40, bulk()),
        ])
        .await
    };
    let (plain, reserved) =
        tokio::join!(run(policy(CEILING)), run(policy(CEILING).reserved_slots(Class::Bulk, 12)));
    assert!(plain["urgent"] >= 24.0 && plain["bulk"] >= 2.0);
    assert!(reserved["bulk"] >= 11.5 && reserved["urgent"] >= 14.0);
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn headroom_and_reservations_are_kept_once_for_the_whole_fleet() {
    let run = async |policy| {
        let (server, mut names) = (server(), 0..);
        let replicas = replicas::<6>(&server, &policy)
            .map(|replica| replica.busy(&names.next().unwrap().to_string()));
        let in_use: f64 = shares(&replicas).await.values().sum();
        assert!((23.0..=26.5).contains(&in_use), "{in_use}");
    };
    tokio::join!(
        run(policy(CEILING).headroom(4)),
        run(policy(CEILING).reserved_slots(Class::System, 4))
    );
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn spare_slots_reach_any_replica_while_endless_requests_hold_the_rest() {
    let run = async |policy, class| {
        let server = server();
        let replicas: [_; 6] = replicas(&server, &policy);
        // The first reports find the fleet's size.
        sleep(secs(1.5)).await;
        let endless = replicas
            .iter()
            .flat_map(|replica| (0..30).map(|_| replica.admission.acquire(Ticket::new("hog"))));
        let _endless: tokio::task::JoinSet<_> = endless.collect();
        watch_until(&replicas, LEASE, || false).await;
        for replica in &replicas {
            let quiet = replica.admission.acquire(Ticket::new("quiet").class(class));
            assert!(tokio::time::timeout(secs(2.0), quiet).await.unwrap().is_ok());
        }
    };
    tokio::join!(
        run(policy(CEILING).headroom(2), Class::Default),
        run(policy(CEILING).reserved_slots(Class::System, 2), Class::System)
    );
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn sparse_requests_do_not_wait_for_a_hog_elsewhere() {
    let run = async |hold| {
        let server = server();
        let replicas =
            [Replica::new(&server).busy("hog"), Replica::new(&server), Replica::new(&server)];
        sleep(secs(2.0)).await;
        let mut waits = Vec::new();
        for replica in replicas[1..].iter().cycle().take(10) {
            let permit = replica.admission.acquire(Ticket::new("quiet")).await.unwrap();
            waits.push(permit.waited());
            tokio::spawn(async move { (sleep(secs(hold)).await, permit).0 });
            watch_until(&replicas, secs(1.0), || false).await;
        }
        waits.sort();
        println!("waits: {waits:?}");
        assert!(waits[5] <= secs(0.02) && replicas[0].lease() >= 22);
    };
    tokio::join!(run(0.02), run(2.5));
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_replica_with_sudden_demand_does_not_wait_for_its_tick() {
    let server = server();
    let fleet = Fleet::new(server.url(), "test").unwrap().interval(secs(60.0));
    let replica =
        || Replica::of(&fleet, policy(CEILING), FleetCeiling::new("api", CEILING), CEILING);
    // An old lease that holds nothing, so that the server is not warming up.
    let old = "redis.call('HSET', KEYS[1], 'old', cmsgpack.pack({ 9e15, 0, 1, 0, 0, 30, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0 }))";
    command::<()>(&server, &["EVAL", old, "1", crate::LEASES_KEY]);
    let replica = replica();
    eventually("it has a lease", || replica.lease() > 0).await;
    assert!(replica.lease() < 20);
    let _waiting: tokio::task::JoinSet<_> =
        (0..25).map(|_| replica.admission.acquire(Ticket::new("burst"))).collect();
    eventually("it has asked again", || replica.in_flight() == 25).await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_cap_holds_for_the_fleet_however_its_tenant_is_spread() {
    let run = async |cap: usize, clients: [u64; 3]| {
        let (server, mut clients) = (server(), clients.into_iter());
        let policy = policy(CEILING).tenant("capped", TenantPolicy::new().max_in_flight(cap));
        let replicas = replicas::<3>(&server, &policy)
            .map(|replica| replica.load(clients.next().unwrap(), Ticket::new("capped")));
        sleep(secs(1.0)).await;
        let (mut samples, mut sum, mut served) = (0.0, 0.0, [false; 3]);
        watch_until(&replicas, secs(9.0), || {
            let held = replicas.each_ref().map(Replica::in_flight);
            assert!(held.iter().sum::<usize>() <= cap, "{held:?} under a cap of {cap}");
            (samples, sum) = (samples + 1.0, sum + held.iter().sum::<usize>() as f64);
            served = [0, 1, 2].map(|replica| served[replica] || held[replica] > 0);
            false
        })
        .await;
        println!("cap {cap}: {:.2} held", sum / samples);
        // A slot that goes round is idle while it changes hands.
        assert!(sum / samples >= cap as f64 - 0.35);
        served
    };
    let served = tokio::join!(
        run(10, [20; 3]),
        run(6, [20; 3]),
        run(2, [20; 3]),
        run(12, [30, 2, 1]),
        run(9, [20, 0, 0])
    );
    assert_eq!([served.0, served.1, served.2, served.3], [[true; 3]; 4]);
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_rate_holds_for_the_fleet_however_its_tenant_is_spread() {
    let run = async |policy: PolicyBuilder, spread: usize, cost: u64, expected: f64| {
        let (server, served) = (server(), Served::default());
        let mut replicas: [_; 3] = replicas(&server, &policy);
        replicas[..spread]
            .iter_mut()
            .for_each(|replica| served.by(replica, Ticket::new("limited"), cost, secs(0.02)));
        let rate = served.per_second(&replicas, secs(1.5)).await;
        println!("on {spread}: {rate:.1} of {expected}");
        assert_near(rate, expected, 0.1);
    };
    let (rate, tenant) = (|text: &str| text.parse::<Rate>().unwrap(), TenantPolicy::new);
    let limited = |tenant| policy(CEILING).tenant("limited", tenant);
    tokio::join!(
        run(limited(tenant().request_rate(rate("100/s"))), 3, 1, 100.0),
        run(limited(tenant().request_rate(rate("100/s burst 5"))), 3, 1, 100.0),
        run(limited(tenant().request_rate(rate("100/s burst 5"))), 1, 1, 100.0),
        run(limited(tenant().request_rate(rate("50/s")).reject_over_rate(true)), 2, 1, 50.0),
        run(limited(tenant().cost_rate(rate("5000/s"))).charge(Charge::Cost), 3, 50, 5000.0),
        run(policy(CEILING).request_rate(rate("100/s burst 20")), 3, 1, 100.0),
    );
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_quota_is_spent_once_and_outlasts_the_replicas() {
    let (server, served) = (server(), Served::default());
    let policy = policy(CEILING)
        .default_tenant(TenantPolicy::new().request_rate("300/day".parse().unwrap()));
    let mut first: [_; 3] = replicas(&server, &policy.clone().queue_timeout(secs(10.0)));
    sleep(secs(1.5)).await;
    first.iter_mut().for_each(|replica| served.by(replica, Ticket::new("limited"), 1, secs(0.02)));
    sleep(secs(3.0)).await;
    assert_near(served.0.load(Relaxed) as f64, 300.0, 0.1);
    drop(first);
    eventually("only the rates are left", || command::<usize>(&server, &["DBSIZE"]) == 2).await;

    let [later] = replicas(&server, &policy.queue_timeout(secs(10.0)));
    eventually("it has a lease", || later.lease() > 0).await;
    assert_eq!(
        later.admission.acquire(Ticket::new("limited")).await.unwrap_err().reason(),
        Reason::RateLimited
    );
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn overrides_reach_the_replicas_that_ask_for_them() {
    let server = server();
    let sharing = || {
        let mut replica = Replica::new(&server);
        replica
            .tasks
            .spawn(Fleet::new(server.url(), "test").unwrap().share_overrides(&replica.admission));
        replica
    };
    let odd = "\"]] }{ %s\r\n;\0é";
    let is_blocked = |replica: &Replica, tenant| {
        replica
            .admission
            .try_acquire(Ticket::new(tenant))
            .is_err_and(|rejection| rejection.reason() == Reason::Blocked)
    };
    let (a, b, apart) = (sharing(), sharing(), Replica::new(&server));
    apart.admission.set_override("own", Override::block());
    a.admission.set_override(odd, Override::block());
    a.admission.set_override("brief", Override::block().expires_in(secs(3.0)));
    eventually("they arrive", || is_blocked(&b, odd) && is_blocked(&b, "brief")).await;
    assert!(!is_blocked(&apart, odd) && !is_blocked(&b, "own"));

    command::<()>(&server, &["FLUSHALL"]);
    let late = sharing();
    eventually("a later replica gets them", || is_blocked(&late, odd)).await;
    assert!(is_blocked(&a, odd) && is_blocked(&b, odd));
    sleep(secs(1.0)).await;
    late.admission.remove_override(odd);
    eventually("they end", || {
        [&a, &b, &late].iter().all(|replica| replica.admission.snapshot().overrides().is_empty())
    })
    .await;

    b.admission.set_override(
        "hog",
        Override::throttle(6).request_rate("1000/s burst 50".parse().unwrap()),
    );
    assert_near(shares(&[a.busy("hog"), b.busy("hog"), late.busy("hog")]).await["hog"], 6.0, 0.1);
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn job_queues_share_the_fleet_as_requests_do() {
    let server = server();
    let mut replicas: [_; 2] =
        replicas(&server, &policy(CEILING).tenant("capped", TenantPolicy::new().max_in_flight(4)));
    for (replica, tenants) in
        replicas.iter_mut().zip([&["capped", "spread", "pinned"][..], &["capped", "spread"]])
    {
        let dispatcher = replica.admission.dispatcher();
        tenants.iter().for_each(|tenant| assert!(dispatcher.mark_ready(Ticket::new(tenant))));
        replica.tasks.spawn(async move {
            let mut random = fastrand::Rng::with_seed(1);
            while let Ok(turn) = dispatcher.next().await {
                let (permit, work) = (turn.into_permit(), sleep(secs(0.01 + 0.02 * random.f64())));
                tokio::spawn(async { (work.await, permit).0 });
            }
        });
    }
    let shares = shares(&replicas).await;
    for (tenant, slots) in [("capped", 4.0), ("spread", 13.0), ("pinned", 13.0)] {
        assert_near(shares[tenant], slots, 0.15);
    }
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_tenant_that_waits_for_its_rate_does_not_keep_its_replica_from_draining() {
    let (server, slow) = (server(), TenantPolicy::new().request_rate("1/h".parse().unwrap()));
    let policy = policy(CEILING).headroom(4).reserved_slots(Class::System, 2).tenant("slow", slow);
    let first = Replica::with(&server, policy.clone())
        .busy("a")
        .load(3, Ticket::new("slow").class(Class::System));
    eventually("it has all that it may", || first.in_flight() >= 23).await;
    assert_near(shares(&[first, Replica::with(&server, policy).busy("b")]).await["b"], 12.0, 0.15);
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn what_is_spent_or_ordered_during_an_outage_holds_after_it() {
    let server = server();
    let policy = policy(CEILING)
        .queue_timeout(secs(10.0))
        .tenant("limited", TenantPolicy::new().request_rate("100/day".parse().unwrap()));
    let mut replicas: [_; 2] = replicas(&server, &policy);
    for Replica { admission, tasks, .. } in &mut replicas {
        tasks.spawn(Fleet::new(server.url(), "test").unwrap().share_overrides(admission));
    }
    let [a, b] = replicas.each_ref().map(|replica| &replica.admission);
    let spend = async |count| {
        let outcomes = futures::stream::iter(0..count)
            .then(async |_| a.acquire(Ticket::new("limited")).await.is_ok());
        outcomes.filter(|&is_served| std::future::ready(is_served)).count().await
    };
    ["tightened", "lifted", "kept"]
        .iter()
        .for_each(|tenant| a.set_override(tenant, Override::throttle(5)));
    assert_eq!(spend(10).await, 10);
    sleep(secs(1.5)).await;

    command::<()>(&server, &["ACL", "SETUSER", "default", "-evalsha"]);
    command::<()>(&server, &["DEL", "fair-admission:v1:{test}:overrides"]);
    a.set_override("tightened", Override::block());
    a.remove_override("lifted");
    assert_eq!(spend(80).await, 80);
    sleep(secs(1.0)).await;
    command::<()>(&server, &["ACL", "SETUSER", "default", "+evalsha"]);
    sleep(secs(1.5)).await;

    assert_eq!(spend(20).await, 10);
    for admission in [a, b] {
        let snapshot = admission.snapshot();
        let mut overrides: Vec<_> =
            snapshot.overrides().iter().map(|it| (it.tenant(), it.max_in_flight())).collect();
        overrides.sort();
        assert_eq!(overrides, [("kept", 5), ("tightened", 0)]);
    }
}

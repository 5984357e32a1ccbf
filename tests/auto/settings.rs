//! The four settings alone, and `auto` beside the crate's other parts.

use std::time::Duration;

use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, timeout};
use tower_fair_admission::{
    Admission, CapacityRevision, PartitionPolicy, Policy, ProfilePolicy, Reason, Ticket,
};

use crate::support::{Metrics, admission, assert_near, paused_runtime, policy, secs, settle};

/// Clients with bare permits that each send again at once, to a pool of 16 that takes about 100 ms.
pub fn flood(admission: &Admission, ticket: Ticket, clients: u64) -> JoinSet<()> {
    let pool = std::sync::Arc::new(tokio::sync::Semaphore::new(16));
    let client = |seed| {
        let (admission, ticket, pool) = (admission.clone(), ticket.clone(), pool.clone());
        let mut rng = fastrand::Rng::with_seed(seed);
        async move {
            while let Ok(_permit) = admission.acquire(ticket.clone()).await {
                let _connection = pool.acquire().await;
                sleep(secs(0.05 + 0.1 * rng.f64())).await;
            }
        }
    };
    (0..clients).map(client).collect()
}

/// The median over ten seconds, which leaves out the probes.
pub async fn usual_ceiling(admission: &Admission, partition: usize) -> usize {
    let mut ceilings = Vec::new();
    for _ in 0..100 {
        sleep(secs(0.1)).await;
        ceilings.push(admission.snapshot().partitions()[partition].ceiling());
    }
    ceilings.sort_unstable();
    ceilings[50]
}

#[test]
fn it_needs_no_runtime_to_start_and_leaves_no_task_behind() {
    let admission = Admission::auto();
    drop(admission.try_acquire(Ticket::new("acme")).unwrap());
    paused_runtime().block_on(async {
        let mut clients = flood(&admission, Ticket::new("acme"), 200);
        sleep(secs(20.0)).await;
        assert!((16..=26).contains(&usual_ceiling(&admission, 0).await));
        clients.shutdown().await;
        drop(admission);
        settle().await;
        assert_eq!(tokio::runtime::Handle::current().metrics().num_alive_tasks(), 0);
    });
}

#[tokio::test(start_paused = true)]
async fn each_partition_finds_its_own_ceiling_under_the_feeds_and_the_capacity() {
    let policy = Policy::builder()
        .partition("busy", PartitionPolicy::auto())
        .partition("idle", PartitionPolicy::auto())
        .partition(
            "small",
            PartitionPolicy::new(5).adaptive(true).max_queued_requests_per_tenant(500),
        );
    let (ceilings, feed) = watch::channel(CapacityRevision::new());
    let admission = Admission::with_feed(policy.build().unwrap(), feed).unwrap();
    let _clients =
        ["busy", "small"].map(|name| flood(&admission, Ticket::new("acme").partition(name), 200));
    sleep(secs(20.0)).await;
    assert!((16..=26).contains(&usual_ceiling(&admission, 0).await));
    assert_eq!(usual_ceiling(&admission, 1).await, usize::MAX);
    assert_eq!(usual_ceiling(&admission, 2).await, 5);

    ceilings.send_modify(|revision| revision.set_ceiling("busy", 10));
    assert_eq!(usual_ceiling(&admission, 0).await, 10);
    ceilings.send_modify(|revision| revision.set_ceiling("busy", 1000));
    sleep(secs(30.0)).await;
    assert!((16..=26).contains(&usual_ceiling(&admission, 0).await));
}

#[tokio::test(start_paused = true)]
async fn reconfigure_turns_the_adaptive_ceiling_on_and_off() {
    let with = |adaptive| Policy::auto().capacity(150).adaptive(adaptive).build().unwrap();
    let admission = Admission::new(with(false));
    let _clients = flood(&admission, Ticket::new("acme"), 200);
    assert_eq!(usual_ceiling(&admission, 0).await, 150);
    admission.reconfigure(with(true)).unwrap();
    sleep(secs(40.0)).await;
    assert!((16..=26).contains(&usual_ceiling(&admission, 0).await));
    admission.reconfigure(with(false)).unwrap();
    let snapshot = admission.snapshot();
    assert_eq!((snapshot.in_flight(), snapshot.partitions()[0].decision()), (150, None));
}

#[tokio::test(start_paused = true)]
async fn a_burst_from_one_tenant_is_not_rejected() {
    for (burst, policy) in
        [(240, Policy::auto()), (240, Policy::auto().capacity(16)), (1000, Policy::auto())]
    {
        let (admission, pool) = (admission(policy), tokio::sync::Semaphore::new(16));
        let request = async |_| {
            let _permit = admission.acquire(Ticket::new("acme")).await.unwrap();
            let _connection = pool.acquire().await;
            sleep(secs(0.05)).await;
        };
        let start = Instant::now();
        futures::future::join_all((0..burst).map(request)).await;
        assert!(
            start.elapsed() < secs(1.5 * 0.05 * f64::from(burst) / 16.0),
            "{:?}",
            start.elapsed()
        );
    }
}

/// The part of the slot time that goes to the flooded profile.
async fn flooded_share(admission: &Admission, works: [f64; 2]) -> f64 {
    let served = [0, 1].map(|_| std::cell::Cell::new(0.0));
    let client = async |profile: usize| {
        let name = ["large", "small"][profile];
        loop {
            let Ok(_permit) = admission.acquire(Ticket::new(name).profile(name)).await else {
                continue;
            };
            sleep(secs(works[profile])).await;
            served[profile].set(served[profile].get() + works[profile]);
        }
    };
    let clients = (0..64).map(|client_number| client(usize::from(client_number >= 60)));
    _ = timeout(secs(60.0), futures::future::join_all(clients)).await;
    served[0].get() / (served[0].get() + served[1].get())
}

#[tokio::test(start_paused = true)]
async fn profiles_share_slot_time_equally_only_when_asked() {
    let with = |shares| {
        let profiles = Policy::auto()
            .profile("large", ProfilePolicy::new())
            .profile("small", ProfilePolicy::new());
        profiles.capacity(4).share_profiles(shares).build().unwrap()
    };
    let admission = Admission::new(with(false));
    assert!(flooded_share(&admission, [0.1, 0.1]).await > 0.85);
    admission.reconfigure(with(true)).unwrap();
    for works in [[0.1, 0.1], [0.5, 0.05], [0.02, 0.2]] {
        let share = flooded_share(&admission, works).await;
        assert!((share - 0.5).abs() < 0.05, "{share} with {works:?}");
    }
}

/// How long a request waits behind a slot that is never freed.
async fn time_to_rejection(admission: &Admission, ticket: Ticket) -> f64 {
    let start = Instant::now();
    assert_eq!(admission.acquire(ticket).await.unwrap_err().reason(), Reason::TimedOut);
    start.elapsed().as_secs_f64()
}

async fn answer_in(admission: &Admission, latency: Duration) {
    for _ in 0..30 {
        let _permit = admission.acquire(Ticket::new("steady")).await.unwrap();
        sleep(latency).await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_request_that_could_not_be_answered_in_time_is_rejected_early_and_counted() {
    let metrics = Metrics::install();
    let admission = admission(policy(1).deadline_aware(true));
    answer_in(&admission, secs(1.0)).await;
    let _blocker = admission.try_acquire(Ticket::new("steady")).unwrap();
    let ticket = Ticket::new("acme").timeout(secs(5.0));
    assert!((3.0..4.0).contains(&time_to_rejection(&admission, ticket.clone()).await));
    assert_eq!(admission.snapshot().partitions()[0].rejected_early(), 1);
    assert_eq!(metrics.sum("rejected_early_total", &[]), 1.0);

    admission.reconfigure(policy(1).build().unwrap()).unwrap();
    assert_near(time_to_rejection(&admission, ticket).await, 5.0, 0.01);
    assert_eq!(admission.snapshot().partitions()[0].rejected_early(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_deadline_learned_from_hang_ups_affects_one_tenant_and_fades() {
    for hangs_up_while_running in [false, true] {
        let admission = admission(policy(1).deadline_aware(true).queue_timeout(secs(10.0)));
        answer_in(&admission, secs(0.1)).await;
        let blocker = || admission.try_acquire(Ticket::new("steady")).unwrap();
        let earlier = (!hangs_up_while_running).then(blocker);
        let request = async {
            let mut permit = admission.acquire(Ticket::new("hasty")).await.unwrap();
            permit.expect_progress();
            std::future::pending::<()>().await;
        };
        timeout(secs(2.0), request).await.unwrap_err();
        let _blocker = earlier.unwrap_or_else(blocker);

        assert!((0.9..1.1).contains(&time_to_rejection(&admission, Ticket::new("hasty")).await));
        assert_near(time_to_rejection(&admission, Ticket::new("other")).await, 10.0, 0.01);
        sleep(secs(120.0)).await;
        assert_near(time_to_rejection(&admission, Ticket::new("hasty")).await, 10.0, 0.01);
    }
}

#[tokio::test(start_paused = true)]
async fn a_shift_to_a_slow_route_is_no_overload() {
    let longest_wait = async |routes: [&str; 2]| {
        let (admission, start, longest) =
            (Admission::auto(), Instant::now(), std::cell::Cell::new(Duration::ZERO));
        let client = async |seed| {
            let mut rng = fastrand::Rng::with_seed(seed);
            while start.elapsed() < secs(40.0) {
                let (sent, is_slow) = (Instant::now(), start.elapsed() > secs(20.0));
                let _permit = admission
                    .acquire(Ticket::new("acme").route(routes[usize::from(is_slow)]))
                    .await;
                longest.set(longest.get().max(sent.elapsed()));
                sleep(secs((0.9 + 0.2 * rng.f64()) * if is_slow { 0.2 } else { 0.01 })).await;
            }
        };
        futures::future::join_all((0..50).map(client)).await;
        longest.get()
    };
    assert!(longest_wait(["/users", "/export"]).await < secs(0.25));
    assert!(longest_wait(["/", "/"]).await < secs(0.25));
}

#[test]
fn a_file_can_start_from_the_preset_or_name_each_setting() {
    let read = |text: &str| Policy::from_toml(&format!("version = 1\n{text}"));
    let written = |policy: Policy| serde_json::to_value(policy).unwrap();
    let settings =
        "adaptive = true\ndeadline_aware = true\nyield_before_call = true\nshare_profiles = true";
    for (text, built) in [
        ("preset = \"auto\"", Policy::auto()),
        (
            "preset = \"Auto\"\ncapacity = 9\nadaptive = false",
            Policy::auto().capacity(9).adaptive(false),
        ),
        (
            "[partition.a]\npreset = \"auto\"",
            Policy::builder().partition("a", PartitionPolicy::auto()),
        ),
        (
            settings,
            Policy::builder()
                .adaptive(true)
                .deadline_aware(true)
                .yield_before_call(true)
                .share_profiles(true),
        ),
    ] {
        let expected = written(built.build().unwrap());
        assert_eq!(written(read(text).unwrap()), expected, "{text}");
        assert_eq!(written(serde_json::from_value(expected.clone()).unwrap()), expected);
    }
    let error = read("preset = \"fast\"").unwrap_err().to_string();
    assert!(error.contains("preset") && error.contains("auto"), "{error}");
    assert!(read("deadline_aware = true").unwrap_err().to_string().contains("capacity"));
}

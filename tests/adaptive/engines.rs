//! `EngineController`.

use tokio::time::sleep;
use tower_fair_admission::capacity::{EngineController, EngineReport, Engines};
use tower_fair_admission::{Admission, FeedState, Ticket};

use crate::simulated_fleet::{Condition, Fleet};
use crate::support::{admission, policy, secs};
use crate::{CAPACITY, controlled, controlled_under, decided, pool};

const SETTLING_SECONDS: f64 = 30.0;

fn start() -> (Admission, Engines) {
    let engines = Engines::new();
    (controlled(EngineController::new(engines.clone())), engines)
}

/// The most tokens a second that any fixed ceiling gives.
async fn best_fixed(replicas: usize) -> f64 {
    let mut best = 0.0f64;
    for each in [40, 50, 55, 60, 65, 70, 80, 120] {
        let fleet = Fleet::start(&admission(policy(each * replicas)), &Engines::new(), true);
        fleet.scale_to(replicas);
        sleep(secs(SETTLING_SECONDS)).await;
        best = best.max(fleet.measure(120).await.tokens_a_second);
    }
    best
}

async fn assert_full_without_a_queue(what: &str, fleet: &Fleet, best: f64) {
    sleep(secs(SETTLING_SECONDS)).await;
    let measured = fleet.measure(120).await;
    let (part, waiting) = (measured.tokens_a_second / best, measured.waiting_per_replica);
    println!("{what}: {:.1}% of the best fixed ceiling, {waiting:.2} waiting", 100.0 * part);
    assert!(part >= 0.95 && waiting <= 2.0, "{what}: {part} of the best, {waiting} waiting");
}

#[tokio::test(start_paused = true)]
async fn it_follows_a_fleet_from_four_replicas_to_one_and_back() {
    let (four, one) = (best_fixed(4).await, best_fixed(1).await);
    for reports_kv in [true, false] {
        let (admission, engines) = start();
        let fleet = Fleet::start(&admission, &engines, reports_kv);
        for (replicas, best) in [(4, four), (1, one), (4, four)] {
            fleet.scale_to(replicas);
            assert_full_without_a_queue(
                &format!("{replicas} replicas, KV {reports_kv}"),
                &fleet,
                best,
            )
            .await;
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_silent_replica_keeps_its_part_only_if_it_still_serves() {
    let (admission, engines) = start();
    let fleet = Fleet::start(&admission, &engines, true);
    sleep(secs(SETTLING_SECONDS)).await;
    for (what, condition, serving) in [
        ("unreadable", Condition::Unreadable, 4),
        ("dead", Condition::Dead, 3),
        ("back", Condition::Unreadable, 4),
    ] {
        let best = best_fixed(serving).await;
        fleet.set(3, condition);
        assert_full_without_a_queue(what, &fleet, best).await;
        assert_eq!(decided(&admission).1, "replicas_silent");
    }
}

#[tokio::test(start_paused = true)]
async fn headroom_does_not_keep_it_from_growing() {
    let best = best_fixed(1).await;
    for reports_kv in [true, false] {
        let engines = Engines::new();
        let admission =
            controlled_under(policy(1).headroom(8), EngineController::new(engines.clone()));
        let fleet = Fleet::start(&admission, &engines, reports_kv);
        fleet.scale_to(1);
        // The one replica must first work off what the fallback let in.
        sleep(secs(8.0 * SETTLING_SECONDS)).await;
        let measured = fleet.measure(120).await;

        assert!(
            measured.tokens_a_second > 0.85 * best && measured.waiting_per_replica < 2.0,
            "{measured:?}"
        );
    }
}

async fn keep_reporting(
    engines: &Engines,
    replicas: &[&str],
    report: EngineReport,
    seconds: usize,
) {
    for _ in 0..2 * seconds {
        replicas.iter().for_each(|replica| engines.report(replica, report));
        sleep(secs(0.5)).await;
    }
}

#[tokio::test(start_paused = true)]
async fn the_ceiling_is_a_total_whatever_is_in_flight() {
    let (admission, engines) = start();
    let _running: Vec<_> = (0..20).map(|_| admission.adopt(Ticket::new("acme"))).collect();
    keep_reporting(&engines, &["a", "b"], EngineReport::new().running(10).waiting(30), 5).await;
    assert_eq!(decided(&admission), (22, "engines_queueing"));
    keep_reporting(&engines, &["a", "b"], EngineReport::new().running(10).waiting(1), 5).await;
    assert_eq!(decided(&admission), (22, "engines_full"));
}

#[tokio::test(start_paused = true)]
async fn a_lull_forgets_nothing_and_an_engines_own_limit_is_kept() {
    let (admission, engines) = start();
    keep_reporting(&engines, &["a"], EngineReport::new().limit(40), 1).await;
    assert_eq!(decided(&admission), (41, "engines_have_room"));
    keep_reporting(
        &engines,
        &["a"],
        EngineReport::new().running(40).kv_cache_use(0.1).limit(40),
        9,
    )
    .await;
    assert_eq!(decided(&admission).0, 41);
    keep_reporting(&engines, &["a"], EngineReport::new().kv_cache_use(f64::NAN), 60).await;
    assert_eq!(decided(&admission).0, 41);
    let absurd = EngineReport::new().running(usize::MAX).waiting(usize::MAX).kv_cache_use(-1.0);
    keep_reporting(&engines, &["a"], absurd, 1).await;
    assert_eq!(decided(&admission).0, CAPACITY);
}

#[tokio::test(start_paused = true)]
async fn without_enough_telemetry_traffic_goes_on_at_the_fallback_and_the_snapshot_says_why() {
    let (admission, engines) = start();
    let (all, full) = (["a", "b", "c", "d", "e"], EngineReport::new().running(3).waiting(1));
    sleep(secs(1.0)).await;
    assert_eq!(decided(&admission), (CAPACITY, "no_replicas"));
    all.iter().for_each(|replica| engines.add(replica));
    keep_reporting(&engines, &all[..2], full, 1).await;
    assert_eq!(decided(&admission), (CAPACITY, "telemetry_partial"));
    keep_reporting(&engines, &all, full, 1).await;
    assert_eq!(decided(&admission), (20, "engines_full"));

    sleep(secs(4.0)).await;
    assert_eq!(decided(&admission).0, 20);
    sleep(secs(1.0)).await;
    assert_eq!(decided(&admission), (CAPACITY, "telemetry_stale"));
    assert_eq!(pool(&admission).feed_state(), Some(FeedState::Missing));
    let permits: Result<Vec<_>, _> =
        (0..100).map(|_| admission.try_acquire(Ticket::new("acme"))).collect();
    assert!(permits.is_ok());
    keep_reporting(&engines, &all, full, 1).await;
    assert_eq!(decided(&admission), (20, "engines_full"));
}

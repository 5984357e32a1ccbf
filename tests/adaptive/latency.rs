//! `LatencyController`, always with its default settings unless a setting is the subject.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use tokio::sync::Semaphore;
use tokio::task::JoinSet;
use tokio::time::sleep;
use tower_fair_admission::capacity::LatencyController;
use tower_fair_admission::{Admission, Class, Permit, Ticket};

use crate::bench::{Phase, Record, latency_controller, run};
use crate::support::{counts, paused_runtime, roomy, secs};
use crate::{CAPACITY, controlled, controlled_under, decided};

const USUAL: Phase = Phase::USUAL;

fn simulate(phases: &[Phase], seed: u64) -> Vec<Record> {
    paused_runtime().block_on(async { run(latency_controller, phases, seed).await })
}

/// Every 150 service times after the first 150 of each phase must hold, not only their mean.
fn faults(records: &[Record], least_goodput: f64, most_latency: f64) -> Vec<String> {
    let mut faults = Vec::new();
    for record in records {
        for stretch in record.settled().chunks(15) {
            let (goodput, latency) = (record.goodput(stretch), record.latency(stretch));
            if goodput < least_goodput || latency > most_latency {
                faults.push(format!(
                    "{:?}: goodput {goodput}, latency {latency}, {stretch:?}",
                    record.phase
                ));
            }
        }
    }
    faults
}

#[track_caller]
fn assert_holds(records: &[Record], least_goodput: f64, most_latency: f64) {
    assert_eq!(faults(records, least_goodput, most_latency), [""; 0]);
}

#[test]
fn it_follows_a_backend_from_64_slots_to_16_and_back() {
    let records = simulate(&USUAL.steps(), 1);
    assert_holds(&records, 0.9, 1.5);

    let file = tempfile::NamedTempFile::new().unwrap();
    crate::plot::draw(&records, file.path()).unwrap();
    let svg = std::fs::read_to_string(file).unwrap();
    assert!(["Ceiling", "Goodput", "Latency"].iter().all(|title| svg.contains(title)));
}

#[test]
fn a_step_may_fall_anywhere_in_the_cycle_of_probes() {
    for length in (300..380).step_by(10) {
        assert_holds(
            &simulate(&[64, 16, 64].map(|slots| Phase { slots, length, ..USUAL }), 1),
            0.9,
            1.5,
        );
    }
}

#[test]
fn the_same_settings_suit_two_milliseconds_and_two_seconds() {
    for service in [Duration::from_millis(2), secs(2.0)] {
        assert_holds(&simulate(&Phase { service, ..USUAL }.steps(), 1), 0.85, 2.0);
    }
}

#[test]
fn the_same_settings_suit_lognormal_service_times() {
    let seeds = std::env::var("ADAPTIVE_SEEDS").map_or(8, |seeds| seeds.parse().unwrap());
    // A wider spread is past what 16 slots can always measure in time.
    for (spread, least_part) in [(0.5, 1.0), (1.0, 0.75)] {
        let holds = |&seed: &u64| {
            faults(&simulate(&Phase { spread, ..USUAL }.steps(), seed), 0.85, 2.0).is_empty()
        };
        let held = (1..=seeds).filter(holds).count();
        println!("sigma {spread}: {held} of {seeds} runs held");
        assert!(held as f64 >= least_part * seeds as f64);
    }
}

#[test]
fn the_same_settings_suit_a_backend_that_slows_when_overloaded() {
    assert_holds(&simulate(&Phase { thrashes: true, ..USUAL }.steps(), 1), 0.85, 2.0);
}

#[test]
fn a_latency_that_doubles_or_halves_for_good_becomes_the_baseline() {
    let slower = Phase { service: 2 * USUAL.service, ..USUAL };
    assert_holds(&simulate(&[USUAL, slower, Phase { slots: 16, ..slower }, USUAL], 1), 0.85, 2.0);
}

#[test]
fn it_finds_a_backend_that_is_smaller_than_its_first_guess() {
    assert_holds(&simulate(&[Phase { slots: 3, ..USUAL }], 1), 0.85, 2.0);
}

#[test]
fn an_hour_of_overload_lets_nothing_creep_up() {
    let hour = Phase { slots: 16, service: secs(0.2), spread: 0.5, length: 18_000, ..USUAL };
    let records = simulate(&[hour], 1);
    // Noise misleads a probe in a few hours of a hundred. No seed fixes which, since tenants' hashes are random.
    let dips = faults(&records, 0.85, 2.0);
    assert!(dips.len() <= 2, "{dips:?}");
    assert_holds(&records, 0.5, 2.0);
    assert!(records[0].goodput(records[0].settled()) >= 0.97);
    let settled = records[0].settled();
    let halves = <[_; 2]>::from(settled.split_at(settled.len() / 2));
    let [early, late] = halves.map(|samples| records[0].latency(samples));
    assert!((late - early).abs() < 0.05 && late < 1.3, "from {early} to {late}");
}

/// Clients that each send again at once, until the set is dropped.
fn clients<F: Future + Send>(
    admission: &Admission,
    count: usize,
    work: impl Fn(Permit) -> F + Clone + Send + 'static,
) -> JoinSet<()> {
    let client = |_| {
        let (admission, work) = (admission.clone(), work.clone());
        async move {
            loop {
                let permit = admission.acquire(Ticket::new("acme")).await.unwrap();
                work(permit).await;
            }
        }
    };
    (0..count).map(client).collect()
}

async fn healthy(_permit: Permit) {
    sleep(secs(0.02)).await;
}

async fn timing_out(permit: Permit) {
    sleep(secs(1.0)).await;
    permit.meter().overloaded();
}

async fn mean_ceiling(admission: &Admission, seconds: usize) -> f64 {
    let mut total = 0;
    for _ in 0..10 * seconds {
        sleep(secs(0.1)).await;
        total += decided(admission).0;
    }
    total as f64 / (10 * seconds) as f64
}

#[tokio::test(start_paused = true)]
async fn timeouts_of_equal_length_lower_it_to_one_and_health_brings_it_back() {
    let admission = controlled(LatencyController::new().initial_ceiling(200));
    let failing = clients(&admission, 300, timing_out);
    let mut ceilings = Vec::new();
    for _ in 0..150 {
        sleep(secs(1.0)).await;
        ceilings.push(decided(&admission).0);
    }
    assert!(ceilings[0] == 200 && ceilings.is_sorted_by(|a, b| a >= b), "{ceilings:?}");
    assert_eq!(decided(&admission), (1, "overloaded"));

    drop(failing);
    let _healthy = clients(&admission, 100, healthy);
    sleep(secs(10.0)).await;
    assert!(decided(&admission).0 >= 100, "{:?}", decided(&admission));
}

#[tokio::test(start_paused = true)]
async fn light_traffic_does_not_raise_it() {
    let admission = controlled(LatencyController::new().initial_ceiling(100));
    let _clients = clients(&admission, 10, healthy);
    assert_eq!(mean_ceiling(&admission, 60).await, 100.0);
    assert_eq!(decided(&admission), (100, "underused"));
}

#[tokio::test(start_paused = true)]
async fn light_traffic_that_gets_slower_is_not_held_back() {
    let admission = controlled(LatencyController::new().initial_ceiling(100));
    for seconds in [0.01, 0.1, 1.0] {
        let _clients =
            clients(
                &admission,
                3,
                move |permit| async move { (sleep(secs(seconds)).await, permit) },
            );
        assert_eq!(mean_ceiling(&admission, 60).await, 100.0);
    }
}

#[tokio::test(start_paused = true)]
async fn slots_that_the_policy_keeps_free_do_not_hide_that_the_ceiling_binds() {
    for policy in [
        roomy(1).headroom(10),
        roomy(1).reserved_slots(Class::System, 1),
        roomy(1).reserved_share(Class::System, 0.5),
    ] {
        let admission = controlled_under(policy, LatencyController::new());
        let _clients = clients(&admission, 200, healthy);
        sleep(secs(10.0)).await;
        assert_eq!(counts(&admission), (200, 0));
    }
}

#[tokio::test(start_paused = true)]
async fn rare_bursts_raise_it() {
    let admission = controlled(LatencyController::new());
    for _ in 0..20 {
        let send = async |_| {
            let _permit = admission.acquire(Ticket::new("acme")).await.unwrap();
            sleep(secs(1.0)).await;
        };
        futures::future::join_all((0..16).map(send)).await;
        sleep(secs(300.0)).await;
    }
    assert!(decided(&admission).0 >= 16, "{:?}", decided(&admission));
}

#[tokio::test(start_paused = true)]
async fn it_keeps_between_its_minimum_and_the_capacity() {
    let admission = controlled(LatencyController::new().min_ceiling(12));
    let failing = clients(&admission, 50, timing_out);
    assert_eq!(mean_ceiling(&admission, 30).await, 12.0);
    drop(failing);
    let _healthy = clients(&admission, CAPACITY + 100, healthy);
    sleep(secs(5.0)).await;
    let pool = crate::pool(&admission);
    assert_eq!((pool.adaptive_ceiling(), decided(&admission).1), (Some(CAPACITY), "at_capacity"));
}

#[tokio::test(start_paused = true)]
async fn a_backend_that_refuses_at_once_is_kept_nearly_full() {
    let (admission, slots) = (controlled(LatencyController::new()), Arc::new(Semaphore::new(40)));
    let _clients = clients(&admission, 200, move |permit| {
        let slot = slots.clone().try_acquire_owned();
        async move {
            sleep(secs(if slot.is_ok() { 0.05 } else { 0.001 })).await;
            slot.inspect_err(|_| permit.meter().overloaded()).is_ok()
        }
    });
    sleep(secs(10.0)).await;
    let mean = mean_ceiling(&admission, 30).await;
    assert!((34.0..44.0).contains(&mean), "{mean}");
}

#[tokio::test(start_paused = true)]
async fn neither_the_wait_in_the_queue_nor_the_length_of_a_stream_moves_it() {
    let settle_at = async |waiting, most_frames| {
        let (admission, present) =
            (controlled(LatencyController::new()), Arc::new(AtomicUsize::new(0)));
        let (start, random) = (tokio::time::Instant::now(), fastrand::Rng::with_seed(1));
        let random = Arc::new(std::sync::Mutex::new(random));
        let _clients = clients(&admission, waiting, move |permit| {
            // The first frame takes longer the more are in the backend. Streams grow as time passes.
            let (present, frames) =
                (present.clone(), start.elapsed().as_secs() * most_frames / 120);
            let frames = random.lock().unwrap().u64(..=frames);
            async move {
                let crowding = (present.fetch_add(1, Relaxed) + 1) as f64 / 16.0;
                sleep(secs(0.05 * crowding.max(1.0))).await;
                for _ in 0..=frames {
                    permit.progress();
                    sleep(secs(0.01)).await;
                }
                present.fetch_sub(1, Relaxed);
            }
        });
        sleep(secs(60.0)).await;
        mean_ceiling(&admission, 60).await
    };
    for (waiting, most_frames) in [(40, 0), (900, 0), (40, 100)] {
        let mean = settle_at(waiting, most_frames).await;
        assert!(
            (18.0..22.0).contains(&mean),
            "{mean} with {waiting} clients, {most_frames} frames"
        );
    }
}

//! An engine in which some requests wait for a place for their LoRA adapter, while others overtake them.

use std::collections::{HashSet, VecDeque};

use futures::FutureExt;
use tokio::time::sleep;
use tower_fair_admission::capacity::{EngineController, EngineReport, Engines};
use tower_fair_admission::{Admission, Permit, Ticket};

use crate::controlled;
use crate::support::{admission, roomy, secs};

const ADAPTER_PLACES: usize = 2;
const STEP_SECONDS: f64 = 0.025;

#[derive(Clone, Copy, Debug)]
struct Case {
    batch: usize,
    plain_clients: usize,
    /// Each has an adapter of its own.
    adapter_clients: usize,
    reports_kv: bool,
    reports_deferred: bool,
}

struct Sequence {
    _permit: Permit,
    client: usize,
    left: usize,
}

/// The mean batch, and the mean number that wait for room, over the last two of three minutes.
async fn run(admission: &Admission, engines: &Engines, case: Case, seed: u64) -> (f64, f64) {
    let mut random = fastrand::Rng::with_seed(seed);
    let acquire =
        |client: usize| (client, Box::pin(admission.acquire(Ticket::new(client.to_string()))));
    let mut admitting: Vec<_> =
        (0..case.plain_clients).map(|client| acquire(case.adapter_clients + client)).collect();
    let (mut running, mut waiting) = (Vec::<Sequence>::new(), VecDeque::new());
    let (mut batches, mut queues, mut on_the_way) = (0, 0, VecDeque::new());
    for step in 0..7200 {
        // With every other seed, they come once the ceiling has settled.
        if step == seed % 2 * 1600 {
            admitting.extend((0..case.adapter_clients).map(acquire));
        }
        admitting.retain_mut(|(client, permit)| {
            let sequence = |permit: Result<_, _>| Sequence {
                _permit: permit.unwrap(),
                client: *client,
                left: random.usize(20..400),
            };
            permit
                .now_or_never()
                .map(sequence)
                .map(|sequence| waiting.push_back(sequence))
                .is_none()
        });
        let has_adapter = |sequence: &Sequence| sequence.client < case.adapter_clients;
        let mut loaded: HashSet<_> =
            running.iter().filter(|it| has_adapter(it)).map(|it| it.client).collect();
        for sequence in std::mem::take(&mut waiting) {
            if running.len() < case.batch
                && (!has_adapter(&sequence)
                    || (loaded.len() < ADAPTER_PLACES && loaded.insert(sequence.client)))
            {
                running.push(sequence);
            } else {
                waiting.push_back(sequence);
            }
        }
        let deferred = waiting.iter().filter(|it| has_adapter(it)).count();
        if step >= 2400 {
            (batches, queues) = (batches + running.len(), queues + waiting.len() - deferred);
        }
        if step % 20 == 0 {
            let told = if case.reports_deferred { deferred } else { 0 };
            let report = EngineReport::new()
                .running(running.len())
                .waiting(waiting.len() - told)
                .deferred(told);
            let kv_cache_use = if case.reports_kv {
                0.6 * running.len() as f64 / case.batch as f64
            } else {
                f64::NAN
            };
            on_the_way.push_back(report.kv_cache_use(kv_cache_use));
            on_the_way
                .drain(..on_the_way.len() - 1)
                .for_each(|report| engines.report("engine", report));
        }
        sleep(secs(STEP_SECONDS)).await;
        running.retain_mut(|sequence| {
            sequence.left -= 1;
            admitting.extend((sequence.left == 0).then(|| acquire(sequence.client)));
            sequence.left > 0
        });
    }
    (batches as f64 / 4800.0, queues as f64 / 4800.0)
}

#[tokio::test(start_paused = true)]
async fn requests_that_wait_for_an_adapter_do_not_empty_the_batch() {
    let mut misses = Vec::new();
    for (batch, plain_clients, adapter_clients) in [(64, 100, 8), (32, 200, 20), (128, 150, 12)] {
        for (reports_kv, reports_deferred) in [(true, true), (true, false), (false, false)] {
            for seed in crate::support::seeds(2) {
                let (case, engines) = (
                    Case { batch, plain_clients, adapter_clients, reports_kv, reports_deferred },
                    Engines::new(),
                );
                let (most, unlimited_queue) =
                    run(&admission(roomy(1000)), &Engines::new(), case, seed).await;
                let (mean, queue) =
                    run(&controlled(EngineController::new(engines.clone())), &engines, case, seed)
                        .await;
                println!(
                    "{case:?}: {:.1}% of the throughput; {queue:.1} wait for room, against {unlimited_queue:.1}",
                    100.0 * mean / most
                );
                misses
                    .extend((mean < 0.85 * most || queue > unlimited_queue / 2.0).then_some(case));
            }
        }
    }
    assert!(misses.is_empty(), "{misses:?}");
}

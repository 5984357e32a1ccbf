//! `Admission::auto()` before an upstream whose rate limit it is not told.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::rc::Rc;

use fastrand::Rng;
use tokio::task::{LocalSet, spawn_local};
use tokio::time::{Instant, sleep};
use tower_fair_admission::{Admission, Ticket};

use crate::support::{paused_runtime, secs, seeds};

/// How the upstream counts. Each holds a length in seconds.
#[derive(Clone, Copy, Debug)]
enum Counting {
    TokenBucket(f64),
    FixedWindow(f64),
    SlidingWindow(f64),
}

#[derive(Clone, Copy, Debug)]
struct Case {
    per_second: f64,
    counting: Counting,
    says_when: bool,
}

#[derive(Default)]
struct Upstream {
    accepted: VecDeque<f64>,
    full_at: f64,
    /// For the busy tenant and the quiet one, the calls that succeeded and that did not.
    calls: [[f64; 2]; 2],
}

impl Upstream {
    /// The error is the time until a call would be accepted.
    fn call(&mut self, case: Case, now: f64) -> Result<(), f64> {
        let (length, oldest_counted) = match case.counting {
            Counting::TokenBucket(length) => {
                let full_at = self.full_at.max(now) + 1.0 / case.per_second;
                let wait = full_at - now - length;
                return if wait > 1e-9 {
                    Err(wait)
                } else {
                    Ok(()).inspect(|()| self.full_at = full_at)
                };
            }
            Counting::FixedWindow(length) => (length, (now / length).floor() * length),
            Counting::SlidingWindow(length) => (length, now - length),
        };
        self.accepted.drain(..self.accepted.partition_point(|&at| at < oldest_counted));
        match case.counting {
            _ if (self.accepted.len() as f64) < case.per_second * length => {
                Ok(()).inspect(|()| self.accepted.push_back(now))
            }
            Counting::FixedWindow(_) => Err(oldest_counted + length - now),
            _ => Err(self.accepted[0] + length - now),
        }
    }
}

/// The part of the limit that was used, the part of all calls that failed, and that of the quiet tenant's.
fn run(case: Case, seed: u64) -> [f64; 3] {
    let (Counting::TokenBucket(length)
    | Counting::FixedWindow(length)
    | Counting::SlidingWindow(length)) = case.counting;
    let measured = (3.0 * length).max(20.0)..(12.0 * length).max(120.0);
    let (upstream, mut rng) = (Rc::new(RefCell::new(Upstream::default())), Rng::with_seed(seed));
    LocalSet::new().block_on(&paused_runtime(), async {
        let (admission, start, phase) = (Admission::auto(), Instant::now(), rng.f64() * length);
        let (shared, window) = (upstream.clone(), measured.clone());
        let call = Rc::new(async move |tenant: usize, work: f64| {
            let outcome = admission.acquire(Ticket::new(tenant.to_string())).await;
            let now = start.elapsed().as_secs_f64();
            let answer = outcome.as_ref().ok().map(|_| shared.borrow_mut().call(case, now + phase));
            if window.contains(&now) && (answer.is_some() || tenant == 1) {
                shared.borrow_mut().calls[tenant][usize::from(answer != Some(Ok(())))] += 1.0;
            }
            sleep(secs(if matches!(answer, Some(Err(_))) { 0.005 } else { work })).await;
            if let (Ok(permit), Some(Err(wait))) = (outcome, answer) {
                permit.meter().rate_limited(case.says_when.then(|| secs(wait.ceil())));
            }
        });
        for _ in 0..(2.0 * case.per_second).max(200.0) as usize / 2 + 100 {
            let (call, mut rng) = (call.clone(), rng.fork());
            spawn_local(async move {
                loop {
                    call(0, 0.1 + 0.2 * rng.f64()).await;
                }
            });
        }
        while start.elapsed().as_secs_f64() < measured.end {
            let call = call.clone();
            spawn_local(async move { call(1, 0.2).await });
            sleep(secs(-(1.0 - rng.f64()).ln() * 20.0 / case.per_second)).await;
        }
    });
    let [busy, quiet] = upstream.borrow().calls;
    let (accepted, failed) = (busy[0] + quiet[0], busy[1] + quiet[1]);
    [
        accepted / case.per_second / (measured.end - measured.start),
        failed / (accepted + failed),
        quiet[1] / (quiet[0] + quiet[1]),
    ]
}

#[test]
fn an_upstreams_limit_is_learned_however_it_counts() {
    use Counting::{FixedWindow, SlidingWindow, TokenBucket};
    let mut misses = Vec::new();
    for (per_second, counting) in [
        (100.0, TokenBucket(1.0)),
        (100.0, TokenBucket(0.1)),
        (100.0, TokenBucket(10.0)),
        (100.0, FixedWindow(1.0)),
        (100.0, FixedWindow(10.0)),
        (100.0, SlidingWindow(1.0)),
        (100.0, SlidingWindow(10.0)),
        (10.0, TokenBucket(1.0)),
        (10.0, FixedWindow(10.0)),
        (10.0, FixedWindow(60.0)),
        (1000.0, TokenBucket(0.1)),
        (1000.0, FixedWindow(1.0)),
    ] {
        for says_when in [false, true] {
            let case = Case { per_second, counting, says_when };
            let worse = |a: [f64; 3], b: [f64; 3]| [a[0].min(b[0]), a[1].max(b[1]), a[2].max(b[2])];
            let [used, refused, quiet_failed] =
                seeds(1).map(|seed| run(case, seed)).reduce(worse).unwrap();
            println!(
                "{case:?}: {used:.3} used, {refused:.3} refused, {quiet_failed:.3} of the quiet failed"
            );
            let is_quiet_served = quiet_failed <= 0.05 || !says_when || per_second < 100.0;
            // A pause of a whole second can be longer than the upstream needed.
            let least_used = if says_when { 0.7 } else { 0.8 };
            misses.extend((used < least_used || refused > 0.1 || !is_quiet_served).then_some(case));
        }
    }
    assert!(misses.is_empty(), "{misses:?}");
}

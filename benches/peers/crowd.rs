//! What happens to a large crowd of waiters, stepped by hand.

use std::pin::Pin;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::{Context, Waker};
use std::time::{Duration, Instant};

use tower::ServiceExt;
use tower_fair_admission::{Acquire, Admission, Policy, PolicyBuilder, TenantPolicy, Ticket};

use crate::contenders::{Inner, Request, Room, concurrency_limit, fair, layered, tenants};
use crate::load::{USUAL, runtime, saturate};
use crate::table::{Sample, compare, per_request};

const LARGE: usize = 100_000;
/// Time enough to queue that many.
const FILLING: Duration = Duration::from_millis(500);

type Waiters = Vec<Pin<Box<Acquire>>>;

/// Nothing runs, and exactly `waiters` fit.
fn policy(waiters: usize) -> PolicyBuilder {
    Policy::builder().capacity(0).queue_budget(waiters)
}

fn is_pending(future: &mut Pin<Box<impl Future>>) -> bool {
    future.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_pending()
}

fn wait(admission: &Admission, ticket: Ticket) -> Pin<Box<Acquire>> {
    let mut future = Box::pin(admission.acquire(ticket));
    assert!(is_pending(&mut future));
    future
}

fn fill(admission: &Admission, tenants: &[Request]) -> Waiters {
    tenants.iter().map(|tenant| wait(admission, Ticket::new(tenant))).collect()
}

/// The time for each request to join a queue of `size` tenants and leave it by `exit`.
fn join_and_leave(size: usize, exit: fn(&Admission, Waiters, &[Request])) -> Sample {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_time()
        .start_paused(true)
        .build()
        .unwrap();
    let _entered = runtime.enter();
    let (admission, tenants) = (Admission::new(policy(size).build().unwrap()), tenants(2 * size));
    let round = || exit(&admission, fill(&admission, &tenants[..size]), &tenants[size..]);
    round();
    per_request(LARGE, || (0..LARGE / size).for_each(|_| round())).value.into()
}

/// As `join_and_leave`, for a queue that is one linked list, to show what cache misses alone cost.
fn cancel_in_concurrency_limit(size: usize) -> Sample {
    let service = concurrency_limit(Room { limit: 0, waiters: size }, Inner { yields: true });
    let tenant = tenants(1)[0];
    let round = || {
        let mut waiters: Vec<_> =
            (0..size).map(|_| Box::pin(service.clone().oneshot(tenant))).collect();
        assert!(waiters.iter_mut().all(is_pending));
        fastrand::Rng::with_seed(1).shuffle(&mut waiters);
    };
    round();
    per_request(LARGE, || (0..LARGE / size).for_each(|_| round())).value.into()
}

pub fn exits() {
    fn cancel(_: &Admission, mut waiters: Waiters, _: &[Request]) {
        fastrand::Rng::with_seed(1).shuffle(&mut waiters);
    }
    fn displace(admission: &Admission, mut waiters: Waiters, others: &[Request]) {
        let _heavier: Waiters =
            others.iter().map(|tenant| wait(admission, Ticket::new(tenant).weight(2.0))).collect();
        assert!(!waiters.iter_mut().any(is_pending));
    }
    fn expire(_: &Admission, mut waiters: Waiters, _: &[Request]) {
        futures::FutureExt::now_or_never(tokio::time::advance(Duration::from_secs(30)));
        assert!(!waiters.iter_mut().any(is_pending));
    }
    let exits = [
        ("Cancelled, in random order", cancel as fn(&_, _, &_)),
        ("Cancelled, oldest first", |_, _, _| {}),
        ("Displaced", displace),
        ("Expired", expire),
    ];
    for (title, exit) in exits {
        compare(
            &format!("{title}: from joining to leaving, by waiting tenants"),
            "ns",
            7,
            vec![
                ("100", Box::new(|| join_and_leave(100, exit))),
                ("100,000", Box::new(|| join_and_leave(LARGE, exit))),
            ],
        );
    }
    compare(
        "ConcurrencyLimit, cancelled in random order, by waiters",
        "ns",
        7,
        vec![
            ("100", Box::new(|| cancel_in_concurrency_limit(100))),
            ("100,000", Box::new(|| cancel_in_concurrency_limit(LARGE))),
        ],
    );
}

pub fn refusal() {
    let refuse = |each: usize| {
        let (runtime, tenants) = (runtime(1), tenants(16));
        let admission = Admission::new(policy(16 * each).build().unwrap());
        let _waiters: Vec<_> = (0..each).map(|_| fill(&admission, &tenants)).collect();
        let mut service = layered(admission, Inner { yields: true });
        per_request(LARGE, || {
            runtime.block_on(async {
                for &tenant in tenants.iter().cycle().take(LARGE) {
                    assert!((&mut service).oneshot(tenant).await.is_err());
                }
            })
        })
    };
    compare(
        "Refusing a request, through the layer",
        "ns",
        11,
        vec![
            ("admitting one under saturation", Box::new(|| saturate(USUAL, fair, 1))),
            ("the tenant is at its cap", Box::new(|| refuse(64))),
            ("the queue is full", Box::new(|| refuse(32))),
        ],
    );
}

/// The longest that a thread which keeps taking the lock is held up while `work` runs. That is at
/// least as long as the lock is ever held.
fn longest_stall(admission: &Admission, work: impl FnOnce()) -> Sample {
    let (permit, started, done) =
        (admission.adopt(Ticket::new("probe")), AtomicBool::new(false), AtomicBool::new(false));
    std::thread::scope(|scope| {
        let probe = scope.spawn(|| {
            let (meter, mut longest) = (permit.meter(), Duration::ZERO);
            started.store(true, Relaxed);
            while !done.load(Relaxed) {
                let start = Instant::now();
                meter.add(1);
                longest = longest.max(start.elapsed());
            }
            longest
        });
        while !started.load(Relaxed) {
            std::thread::yield_now();
        }
        work();
        done.store(true, Relaxed);
        (probe.join().unwrap().as_secs_f64() * 1e6).into()
    })
}

pub fn stalls() {
    let (admission, tenants) = (
        Admission::new(policy(LARGE).queue_timeout(Duration::MAX).build().unwrap()),
        tenants(LARGE),
    );
    let _waiters = fill(&admission, &tenants);
    let mut weights = [2.0, 0.5].into_iter().cycle();
    let reweigh_everyone = || {
        let settings = TenantPolicy::new().weight(weights.next().unwrap());
        let policy = tenants
            .iter()
            .fold(policy(LARGE), |policy, tenant| policy.tenant(tenant, settings.clone()))
            .build()
            .unwrap();
        longest_stall(&admission, || admission.reconfigure(policy).unwrap())
    };
    let dismiss_everyone = |dismiss: fn(&Admission, Instant)| {
        let (admission, due) =
            (Admission::new(policy(LARGE).build().unwrap()), Instant::now() + FILLING);
        let ticket = |tenant| Ticket::new(tenant).timeout(due - Instant::now());
        let _waiters: Waiters = tenants.iter().map(|id| wait(&admission, ticket(id))).collect();
        std::thread::sleep(due - Instant::now() - Duration::from_millis(5));
        longest_stall(&admission, || dismiss(&admission, due))
    };
    fn expire(admission: &Admission, due: Instant) {
        std::thread::sleep(due - Instant::now() + Duration::from_millis(100));
        assert_eq!(admission.snapshot().queued(), 0);
    }
    compare(
        "The longest wait for the lock, with 100,000 tenants waiting",
        "µs",
        11,
        vec![
            (
                "10 ms of nothing (the noise)",
                Box::new(|| {
                    longest_stall(&admission, || std::thread::sleep(Duration::from_millis(10)))
                }),
            ),
            (
                "snapshot",
                Box::new(|| {
                    longest_stall(&admission, || assert_eq!(admission.snapshot().queued(), LARGE))
                }),
            ),
            ("reconfigure, every weight changed", Box::new(reweigh_everyone)),
            ("close", Box::new(|| dismiss_everyone(|admission, _| admission.close()))),
            ("all expire at once", Box::new(|| dismiss_everyone(expire))),
        ],
    );
}

//! One admission at the door and inside the handler.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use futures::future::{BoxFuture, join_all};
use tokio::time::{Instant, sleep, timeout};
use tower::{BoxError, Layer, ServiceExt, service_fn};
use tower_fair_admission::{
    Admission, CurrentExtractor, FairAdmissionLayer, Override, Policy, Rate, Reason, TenantPolicy,
    Ticket,
};

use crate::support::{admission, counts, policy, roomy, secs, seeds, settle};

/// Runs `work` as the handler of a request.
async fn handle<T>(admission: &Admission, tenant: &str, work: impl Future<Output = T>) -> T {
    let layer = FairAdmissionLayer::new(admission.clone(), Ticket::clone);
    let work = std::rc::Rc::new(std::cell::Cell::new(Some(work)));
    let handler = service_fn(move |_| {
        let work = work.take().unwrap();
        async { Ok::<_, BoxError>(work.await) }
    });
    layer.layer(handler).oneshot(Ticket::new(tenant)).await.unwrap()
}

fn current() -> Ticket {
    Ticket::current().unwrap()
}

/// Calls itself through a layer, `width` times at once on each of `depth` levels. Only the last level works.
fn descend(
    admission: Admission,
    depth: u32,
    width: u32,
    load: Arc<Load>,
) -> BoxFuture<'static, ()> {
    let layer = FairAdmissionLayer::new(admission.clone(), CurrentExtractor::new());
    let service = layer.layer(service_fn(move |()| {
        let (admission, load) = (admission.clone(), load.clone());
        async move {
            if depth == 0 {
                load.most.fetch_max(load.now.fetch_add(1, Relaxed) + 1, Relaxed);
                sleep(secs(0.01)).await;
                load.now.fetch_sub(1, Relaxed);
                load.done.fetch_add(1, Relaxed);
            } else {
                let below =
                    (0..width).map(|_| descend(admission.clone(), depth - 1, width, load.clone()));
                join_all(below).await;
            }
            Ok::<_, BoxError>(())
        }
    }));
    Box::pin(futures::FutureExt::map(service.oneshot(()), Result::unwrap))
}

#[derive(Default)]
struct Load {
    now: AtomicUsize,
    most: AtomicUsize,
    done: AtomicUsize,
}

#[tokio::test(start_paused = true)]
async fn nesting_to_any_depth_finishes_within_the_capacity() {
    for seed in seeds(40) {
        let mut random = fastrand::Rng::with_seed(seed);
        let (capacity, requests) = (random.usize(1..=16), random.usize(1..60));
        let (depth, width) =
            if seed % 8 == 0 { (40, 1) } else { (random.u32(1..4), random.u32(1..4)) };
        let mut policy = roomy(capacity).headroom(random.usize(..capacity.min(3)));
        if random.bool() {
            policy = policy.default_tenant(TenantPolicy::new().max_in_flight(random.usize(1..4)));
        }
        let (admission, load) = (admission(policy), Arc::<Load>::default());
        let all = (0..requests).map(|n| {
            let (admission, load) = (admission.clone(), load.clone());
            let work = async move { descend(admission, depth, width, load).await };
            tokio::spawn(Ticket::new(format!("tenant-{}", n % 3)).scope(work))
        });
        let finished = timeout(secs(600.0), join_all(all)).await;
        assert!(finished.is_ok_and(|all| all.iter().all(Result::is_ok)), "seed {seed} deadlocked");
        assert_eq!(load.done.load(Relaxed), requests * width.pow(depth) as usize);
        assert!(load.most.load(Relaxed) <= capacity, "seed {seed}");
        assert_eq!(counts(&admission), (0, 0));
    }
}

#[tokio::test(start_paused = true)]
async fn further_nested_requests_use_free_slots() {
    let (admission, start) = (admission(roomy(4)), Instant::now());
    let query = async |_| {
        let _permit = admission.acquire(current()).await.unwrap();
        sleep(secs(1.0)).await;
    };
    handle(&admission, "acme", async { join_all((0..8).map(query)).await }).await;
    assert_eq!(start.elapsed().as_secs(), 2);
}

#[tokio::test(start_paused = true)]
async fn only_the_same_tenant_borrows_and_only_one_at_a_time() {
    let admission = admission(policy(1));
    handle(&admission, "acme", async {
        assert!(admission.try_acquire(Ticket::new("globex")).is_err());
        let borrowed = admission.try_acquire(Ticket::new("acme")).unwrap();
        assert!(admission.try_acquire(current()).is_err());
        drop(borrowed);
        assert!(admission.try_acquire(current()).is_ok());
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn a_borrowed_slot_stays_taken_after_its_request_has_ended() {
    let admission = admission(policy(1));
    let work = async { (admission.acquire(current()).await.unwrap(), current()) };
    let (borrowed, ticket) = handle(&admission, "acme", work).await;
    assert!(admission.try_acquire(Ticket::new("globex")).is_err());
    drop(borrowed);
    let _other = admission.try_acquire(Ticket::new("globex")).unwrap();
    assert!(ticket.scope(async { admission.try_acquire(current()) }).await.is_err());
}

#[tokio::test(start_paused = true)]
async fn a_spawned_task_borrows_through_its_scope() {
    let admission = admission(policy(1));
    let inner = admission.clone();
    let work = async move { inner.acquire(current()).await.map(drop) };
    let spawned = async { tokio::spawn(current().scope(work)).await };
    let finished = timeout(secs(1.0), handle(&admission, "acme", spawned)).await;
    assert!(matches!(finished, Ok(Ok(Ok(())))));
}

#[tokio::test(start_paused = true)]
async fn blocks_and_rates_apply_to_a_borrower() {
    let rate = TenantPolicy::new().request_rate("2/min".parse::<Rate>().unwrap());
    let admission =
        admission(Policy::builder().capacity(1).default_tenant(rate).queue_timeout(secs(40.0)));
    let start = Instant::now();
    handle(&admission, "acme", async {
        drop(admission.acquire(current()).await.unwrap());
        let impatient = admission.acquire(current().timeout(secs(1.0))).await;
        assert_eq!(impatient.unwrap_err().reason(), Reason::RateLimited);
        drop(admission.acquire(current()).await.unwrap());
        assert_eq!(start.elapsed().as_secs(), 30);
        admission.set_override("acme", Override::block());
        assert_eq!(admission.acquire(current()).await.unwrap_err().reason(), Reason::Blocked);
    })
    .await;
    settle().await;
    assert_eq!(counts(&admission), (0, 0));
}

//! The ceiling, and the feed that moves it.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use tokio::sync::watch;
use tokio::time::{Instant, sleep};
use tower_fair_admission::{
    Admission, CapacityRevision, Fallback, FeedState, PartitionPolicy, Policy, PolicyBuilder,
    Reason, Ticket,
};

use crate::support::{Line, counts, eventually, secs, settle};

fn pool(capacity: usize) -> PolicyBuilder {
    Policy::builder().partition("pool", PartitionPolicy::new(capacity))
}

fn ceiling(slots: usize) -> CapacityRevision {
    CapacityRevision::new().with_ceiling("pool", slots)
}

fn fed(policy: PolicyBuilder, first: CapacityRevision) -> (Line, watch::Sender<CapacityRevision>) {
    let (sender, feed) = watch::channel(first);
    (Line::of(Admission::with_feed(policy.build().unwrap(), feed).unwrap()), sender)
}

fn in_force(line: &Line, partition: &str) -> (usize, FeedState) {
    let snapshot = line.admission.snapshot();
    let partition = snapshot.partition(partition).unwrap();
    (partition.ceiling(), partition.feed_state().unwrap())
}

fn tasks() -> usize {
    tokio::runtime::Handle::current().metrics().num_alive_tasks()
}

#[tokio::test(start_paused = true)]
async fn the_ceiling_is_a_total_that_never_exceeds_the_capacity() {
    let (mut line, feed) = fed(pool(8), ceiling(2));
    line.send(20, Ticket::new("acme"));
    assert_eq!(counts(&line.admission), (2, 18));
    for (slots, running) in [(2, 2), (5, 5), (100, 8), (3, 8)] {
        feed.send(ceiling(slots)).unwrap();
        settle().await;
        assert_eq!(line.running().len(), running);
    }
    for running in [7, 6, 5, 4, 3, 3] {
        drop(line.take());
        assert_eq!(line.running().len(), running);
    }
}

#[tokio::test(start_paused = true)]
async fn at_ceiling_zero_timeouts_still_fire() {
    let (line, _feed) = fed(pool(8), ceiling(0));
    assert_eq!(
        line.admission.acquire(Ticket::new("acme")).await.unwrap_err().reason(),
        Reason::TimedOut
    );
}

#[tokio::test(start_paused = true)]
async fn a_request_that_waits_for_hours_runs_and_is_charged_to_its_tenant() {
    let (mut line, feed) =
        fed(pool(1).queue_timeout(std::time::Duration::MAX).max_tracked_tenants(0), ceiling(0));
    line.send(2, Ticket::new("patient"));
    sleep(secs(36_000.0)).await;
    assert_eq!(line.admission.snapshot().tracked_tenants(), 1);
    line.send(5, Ticket::new("rival"));
    feed.send(ceiling(1)).unwrap();
    sleep(secs(60.0)).await;
    assert_eq!(line.running(), ["patient"]);
    assert_eq!(line.serve(6), ["rival", "rival", "rival", "rival", "rival", "patient"]);
}

#[tokio::test(start_paused = true)]
async fn each_kind_of_lapse_takes_the_policys_fallback() {
    for (fallback, expected) in [
        (Fallback::Capacity, 8),
        (Fallback::KeepLast, 2),
        (Fallback::Ceiling(5), 5),
        (Fallback::Ceiling(50), 8),
    ] {
        let (line, feed) = fed(pool(8).fallback(fallback), ceiling(2));
        feed.send_modify(|revision| {
            revision.set_ceiling_until("pool", 2, Instant::now() + secs(5.0))
        });
        sleep(secs(4.999)).await;
        assert_eq!(in_force(&line, "pool"), (2, FeedState::Live));
        sleep(secs(0.002)).await;
        assert_eq!(in_force(&line, "pool"), (expected, FeedState::Expired));

        feed.send_modify(|revision| revision.remove_ceiling("pool"));
        settle().await;
        assert_eq!(in_force(&line, "pool"), (expected, FeedState::Missing));

        feed.send(ceiling(2)).unwrap();
        settle().await;
        assert_eq!(in_force(&line, "pool"), (2, FeedState::Live));
        drop(feed);
        settle().await;
        assert_eq!(in_force(&line, "pool"), (expected, FeedState::Ended));
        assert_eq!(tasks(), 0, "the watcher is still running");
    }
}

#[tokio::test(start_paused = true)]
async fn publishers_share_the_channel_and_a_ceiling_waits_for_its_partition() {
    let (line, feed) = fed(pool(8), ceiling(2));
    sleep(secs(7.0)).await;
    feed.send_modify(|revision| revision.set_ceiling_until("later", 3, Instant::now() + secs(5.0)));
    settle().await;
    line.admission
        .reconfigure(pool(8).partition("later", PartitionPolicy::new(9)).build().unwrap())
        .unwrap();
    assert_eq!(in_force(&line, "later"), (3, FeedState::Live));
    sleep(secs(5.999)).await;
    assert_eq!(
        (in_force(&line, "later"), in_force(&line, "pool")),
        ((9, FeedState::Expired), (2, FeedState::Live))
    );
    let snapshot = line.admission.snapshot();
    let pool = snapshot.partition("pool").unwrap();
    assert_eq!(
        (pool.capacity(), pool.adaptive_ceiling(), pool.adaptive_ceiling_age()),
        (8, Some(2), Some(secs(13.0)))
    );
}

#[tokio::test(start_paused = true)]
async fn the_watcher_lasts_as_long_as_any_handle_future_or_permit() {
    let (line, feed) = fed(pool(8).queue_timeout(std::time::Duration::MAX), ceiling(0));
    let waiting = line.admission.acquire(Ticket::new("acme"));
    drop(line);
    feed.send(ceiling(1)).unwrap();
    let permit = waiting.await.unwrap();
    let _meter = permit.meter();
    settle().await;
    assert_eq!(tasks(), 1);
    drop(permit);
    settle().await;
    assert_eq!((tasks(), feed.receiver_count()), (0, 0));
}

#[test]
fn a_feed_needs_partitions_and_a_runtime() {
    let with_feed = |policy: PolicyBuilder| {
        Admission::with_feed(policy.build().unwrap(), watch::channel(ceiling(1)).1).unwrap_err()
    };
    assert!(with_feed(pool(1)).to_string().contains("outside a tokio runtime"));
    assert!(
        with_feed(Policy::builder().capacity(1))
            .to_string()
            .contains("`partition` is not declared")
    );
}

/// The watcher has a runtime to itself, whose thread leaves its park only to poll it.
#[tokio::test]
async fn a_million_requests_never_wake_the_watcher() {
    let [parks, wakes] = [(); 2].map(|()| Arc::new(AtomicUsize::new(0)));
    let counter = |count: &Arc<AtomicUsize>| {
        let count = count.clone();
        move || _ = count.fetch_add(1, Ordering::SeqCst)
    };
    let watchers_runtime = tokio::runtime::Builder::new_current_thread()
        .on_thread_park(counter(&parks))
        .on_thread_unpark(counter(&wakes))
        .build()
        .unwrap();
    let (line, feed) = {
        let _entered = watchers_runtime.enter();
        fed(pool(8), ceiling(1))
    };
    let (stop, stopped) = tokio::sync::oneshot::channel::<()>();
    let (parks_before, wakes_before) = (parks.load(Ordering::SeqCst), wakes.load(Ordering::SeqCst));
    let thread = std::thread::spawn(move || watchers_runtime.block_on(stopped));
    eventually("the watcher is idle", || parks.load(Ordering::SeqCst) > parks_before).await;

    for _ in 0..500_000 {
        let requests = ["runs", "waits"].map(|tenant| line.admission.acquire(Ticket::new(tenant)));
        for request in requests {
            drop(request.await.unwrap());
        }
    }
    assert_eq!(wakes.load(Ordering::SeqCst), wakes_before);

    feed.send(ceiling(2)).unwrap();
    eventually("a revision wakes it", || wakes.load(Ordering::SeqCst) > wakes_before).await;
    stop.send(()).unwrap();
    thread.join().unwrap().unwrap();
    assert_eq!(in_force(&line, "pool"), (8, FeedState::Ended));
}

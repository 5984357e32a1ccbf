//! No waiter is left pending: not behind a future that nobody polls, nor by a panic in the user's code.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::task::{Context, Wake, Waker};

use metrics::{Counter, Gauge, Histogram, Key, KeyName, Metadata, Recorder, SharedString, Unit};
use tokio::sync::watch;
use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep, timeout};
use tower_fair_admission::capacity::LatencyController;
use tower_fair_admission::{
    Admission, CapacityRevision, Class, PartitionPolicy, Permit, Policy, Reason, Rejection, Ticket,
};

use crate::support::{admission, counts, policy, secs, settle};

/// A waiter that is polled only when it is woken.
async fn waiter(admission: &Admission, ticket: Ticket) -> JoinHandle<Result<Permit, Rejection>> {
    let task = tokio::spawn(admission.acquire(ticket));
    settle().await;
    task
}

#[track_caller]
fn soon<F: Future>(future: F) -> impl Future<Output = F::Output> {
    let caller = std::panic::Location::caller();
    async move { timeout(secs(5.0), future).await.unwrap_or_else(|_| panic!("hung at {caller}")) }
}

#[tokio::test(start_paused = true)]
async fn a_grant_that_nobody_polls_does_not_hold_up_the_next_waiter() {
    for is_granted_at_once in [true, false] {
        let admission = admission(policy(1));
        let blocker = (!is_granted_at_once).then(|| admission.try_acquire(Ticket::new("acme")));
        let forgotten = || Box::pin(admission.acquire(Ticket::new("acme").timeout(secs(0.1))));
        // The polled waiter may come first and still be served last, because its class is lower.
        let early = is_granted_at_once.then(forgotten);
        let next = waiter(&admission, Ticket::new("next").class(Class::Bulk));
        let (next, start) = (next.await, Instant::now());
        let _forgotten = early.unwrap_or_else(forgotten);
        drop(blocker);
        assert!(soon(next).await.unwrap().is_ok());
        assert!(start.elapsed() <= secs(0.1));
    }
}

#[tokio::test(start_paused = true)]
async fn drained_outlasts_a_future_that_nobody_polls() {
    let admission = admission(policy(1));
    let _forgotten = pin!(admission.acquire(Ticket::new("acme").timeout(secs(0.1))));
    admission.close();
    soon(admission.drained()).await;
}

#[tokio::test(start_paused = true)]
async fn progress_on_a_plain_thread_starts_the_idle_timeout() {
    let admission = admission(policy(1).idle_timeout(secs(1.0)));
    let permit = admission.try_acquire(Ticket::new("stalled")).unwrap();
    let next = waiter(&admission, Ticket::new("next")).await;
    std::thread::scope(|scope| drop(scope.spawn(|| permit.progress())));
    assert!(soon(next).await.unwrap().is_ok());
}

#[tokio::test(start_paused = true)]
async fn a_loop_of_requests_that_never_wait_still_yields() {
    let (admission, other) = (admission(policy(1)), tokio::spawn(async {}));
    for _ in 0..1000 {
        drop(admission.acquire(Ticket::new("acme")).await);
    }
    assert!(other.is_finished());
}

#[tokio::test(start_paused = true)]
async fn the_controller_of_a_removed_partition_ends() {
    let with = |name| Policy::builder().partition(name, PartitionPolicy::new(8)).build().unwrap();
    let (ceilings, feed) = watch::channel(CapacityRevision::new());
    let admission = Admission::with_feed(with("first"), feed).unwrap();
    let control = admission.control("first", LatencyController::new(), ceilings).unwrap();
    let running = tokio::spawn(control);
    admission.reconfigure(with("second")).unwrap();
    soon(running).await.unwrap();
}

/// A recorder or a waker that panics at its nth use after it is armed.
#[derive(Default)]
struct Faulty {
    uses_left: AtomicUsize,
    has_panicked: AtomicBool,
}

impl Faulty {
    fn arm(&self, nth: usize) {
        self.uses_left.store(nth, SeqCst);
    }

    fn run(&self) {
        if self.uses_left.fetch_update(SeqCst, SeqCst, |left| left.checked_sub(1)) == Ok(1) {
            self.has_panicked.store(true, SeqCst);
            std::panic::resume_unwind(Box::new("a fault in the user's code"));
        }
    }
}

impl Wake for Faulty {
    fn wake(self: Arc<Self>) {
        self.run();
    }
}

impl metrics::CounterFn for Faulty {
    fn increment(&self, _: u64) {
        self.run();
    }

    fn absolute(&self, _: u64) {}
}

impl metrics::GaugeFn for Faulty {
    fn increment(&self, _: f64) {
        self.run();
    }

    fn decrement(&self, _: f64) {
        self.run();
    }

    fn set(&self, _: f64) {
        self.run();
    }
}

struct FaultyRecorder(Arc<Faulty>);

impl Recorder for FaultyRecorder {
    fn describe_counter(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}
    fn describe_gauge(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}
    fn describe_histogram(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}

    fn register_counter(&self, _: &Key, _: &Metadata<'_>) -> Counter {
        Counter::from_arc(self.0.clone())
    }

    fn register_gauge(&self, _: &Key, _: &Metadata<'_>) -> Gauge {
        Gauge::from_arc(self.0.clone())
    }

    fn register_histogram(&self, _: &Key, _: &Metadata<'_>) -> Histogram {
        Histogram::noop()
    }
}

/// Goes through `try_acquire`, a permit's drop, the timer task and the feed's watcher.
#[tokio::test(start_paused = true)]
async fn a_recorder_that_panics_at_any_point_holds_up_nobody() {
    for nth in 1.. {
        let fault = Arc::new(Faulty::default());
        let recorder = FaultyRecorder(fault.clone());
        let _installed = metrics::set_default_local_recorder(&recorder);
        let (ceilings, feed) = watch::channel(CapacityRevision::new().with_ceiling("api", 1));
        let policy = Policy::builder().partition("api", PartitionPolicy::new(8)).build().unwrap();
        let admission = Admission::with_feed(policy, feed).unwrap();
        fault.arm(nth);

        let first = catch_unwind(AssertUnwindSafe(|| admission.try_acquire(Ticket::new("first"))));
        let second = waiter(&admission, Ticket::new("second")).await;
        _ = catch_unwind(AssertUnwindSafe(|| drop(first)));
        let mut held = vec![soon(second).await.unwrap().unwrap()];
        for wait in [0.1, 0.2] {
            let late = waiter(&admission, Ticket::new("late").timeout(secs(wait))).await;
            assert_eq!(soon(late).await.unwrap().unwrap_err().reason(), Reason::TimedOut);
        }
        for ceiling in [2, 3] {
            let next = waiter(&admission, Ticket::new("next")).await;
            ceilings.send_modify(|revision| revision.set_ceiling("api", ceiling));
            held.push(soon(next).await.unwrap().unwrap());
        }
        drop(held);
        assert_eq!(counts(&admission), (0, 0), "use {nth}");
        if !fault.has_panicked.load(SeqCst) {
            return assert!(nth > 20, "the recorder was hardly used");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_waker_that_panics_fails_only_its_own_request() {
    for cause in ["release", "timer", "feed"] {
        let (ceilings, feed) = watch::channel(CapacityRevision::new().with_ceiling("api", 1));
        let policy = Policy::builder().partition("api", PartitionPolicy::new(8)).build().unwrap();
        let admission = Admission::with_feed(policy, feed).unwrap();
        let mut blocker = admission.try_acquire(Ticket::new("blocker")).ok();

        let fault = Arc::new(Faulty::default());
        let mut faulty = pin!(admission.acquire(Ticket::new("acme").timeout(secs(0.1))));
        let waker = Waker::from(fault.clone());
        assert!(faulty.as_mut().poll(&mut Context::from_waker(&waker)).is_pending());
        fault.arm(1);
        let next = waiter(&admission, Ticket::new("acme")).await;
        let last = waiter(&admission, Ticket::new("acme").timeout(secs(1.0))).await;
        match cause {
            "release" => drop(blocker.take()),
            "timer" => sleep(secs(0.2)).await,
            _ => ceilings.send_modify(|revision| revision.set_ceiling("api", 2)),
        }
        settle().await;
        assert!(fault.has_panicked.load(SeqCst), "{cause}");
        ceilings.send_modify(|revision| revision.set_ceiling("api", 1 + blocker.iter().len()));
        let _running = soon(next).await.unwrap().unwrap();
        assert_eq!(soon(last).await.unwrap().unwrap_err().reason(), Reason::TimedOut, "{cause}");
    }
}

//! Cancellation, the ways round the queue, and shutdown.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::task::{Context, RawWaker, RawWakerVTable, Wake, Waker};
use std::time::Duration;

use tokio::time::sleep;
use tower_fair_admission::{Acquire, Admission, Meter, Permit, Policy, Reason, Rejection, Ticket};

use crate::support::{Line, admission, counts, policy, poll_once, secs, settle};

#[test]
fn the_types_can_cross_threads() {
    fn shared<T: Clone + Send + Sync + 'static>() {}
    fn sent<T: Send + Sync + 'static>() {}
    let _ = (
        shared::<Admission>,
        shared::<Ticket>,
        shared::<Meter>,
        shared::<Policy>,
        shared::<Rejection>,
        sent::<Acquire>,
        sent::<Permit>,
    );

    // Ambiguous, and so an error, for a type that is `Unpin`.
    trait NotUnpin<Marker> {
        const HOLDS: bool = true;
    }
    impl<T> NotUnpin<()> for T {}
    impl<T: Unpin> NotUnpin<u8> for T {}
    const { assert!(<Acquire as NotUnpin<_>>::HOLDS) };
}

#[test]
fn a_future_holds_its_place_from_the_call_and_gives_it_up_at_any_stage() {
    let admission = admission(Policy::builder().capacity(1));
    let acquire = || Box::pin(admission.acquire(Ticket::new("acme")));
    let (unpolled_grant, unpolled, mut polled, granted_later, mut last) =
        (acquire(), acquire(), acquire(), acquire(), acquire());
    assert!(poll_once(polled.as_mut()).is_pending());
    assert_eq!(counts(&admission), (1, 4));
    for (future, queued) in [(unpolled, 3), (polled, 2), (unpolled_grant, 1), (granted_later, 0)] {
        drop(future);
        assert_eq!(counts(&admission), (1, queued));
    }
    assert!(poll_once(last.as_mut()).is_ready());
    assert_eq!(counts(&admission), (0, 0));
}

#[tokio::test(start_paused = true)]
async fn a_grant_that_nobody_collects_is_reclaimed_at_its_deadline() {
    for waited in [false, true] {
        let admission = admission(policy(1));
        let blocker = waited.then(|| admission.try_acquire(Ticket::new("blocker")));
        let forgotten = admission.acquire(Ticket::new("forgetful").timeout(secs(5.0)));
        drop(blocker);
        let start = tokio::time::Instant::now();
        let _permit = admission.acquire(Ticket::new("next")).await.unwrap();
        assert_eq!(start.elapsed(), secs(5.0));
        assert_eq!(forgotten.await.unwrap_err().reason(), Reason::TimedOut);
        assert_eq!(counts(&admission), (1, 0));
    }
}

#[tokio::test(start_paused = true)]
async fn grants_made_without_reading_the_clock_are_reclaimed_too() {
    let admission = admission(Policy::builder().capacity(20));
    let _forgotten: Vec<_> = (0..10).map(|_| admission.acquire(Ticket::new("forgetful"))).collect();
    assert_eq!(counts(&admission), (10, 0));
    sleep(secs(29.0)).await;
    assert_eq!(counts(&admission), (10, 0));
    sleep(secs(1.0)).await;
    assert_eq!(counts(&admission), (0, 0));
}

#[tokio::test(start_paused = true)]
async fn a_grant_just_before_the_deadline_can_still_be_collected() {
    let admission = admission(policy(1));
    let impatient = admission.acquire(Ticket::new("acme").timeout(Duration::ZERO));
    let last_moment = admission.acquire(Ticket::new("acme").timeout(secs(0.002)));
    for future in [impatient, last_moment] {
        settle().await;
        assert_eq!(counts(&admission).0, 1);
        drop(future.await.unwrap());
        settle().await;
    }
}

#[test]
fn wakers_may_call_back_into_the_admission() {
    struct Reentrant(Admission, AtomicUsize);
    impl Wake for Reentrant {
        fn wake(self: Arc<Self>) {
            self.1.fetch_add(self.0.snapshot().in_flight(), Ordering::Relaxed);
        }
    }
    impl Drop for Reentrant {
        fn drop(&mut self) {
            _ = self.0.snapshot();
        }
    }
    let admission = admission(policy(1));
    let reentrant = || Arc::new(Reentrant(admission.clone(), AtomicUsize::new(0)));
    let (permit, latest) = (admission.try_acquire(Ticket::new("a")).unwrap(), reentrant());
    let mut waiter = pin!(admission.acquire(Ticket::new("b")));
    for waker in [reentrant(), latest.clone()] {
        assert!(waiter.as_mut().poll(&mut Context::from_waker(&Waker::from(waker))).is_pending());
    }
    drop(permit);
    assert_eq!(latest.1.load(Ordering::Relaxed), 1);
}

#[test]
fn exempt_requests_take_no_slot_and_outlast_close() {
    let mut line = Line::new(policy(0));
    line.admission.close();
    line.send(1, Ticket::new("probe").exempt());
    let (_, permit) = line.take();
    assert!(permit.meter().guard().is_none());
    assert_eq!(counts(&line.admission), (0, 0));
}

#[test]
fn adopted_work_counts_even_above_the_ceiling() {
    let mut line = Line::new(policy(1));
    let mut adopted: Vec<_> = (0..3).map(|_| line.admission.adopt(Ticket::new("old"))).collect();
    line.send(1, Ticket::new("new"));
    for expected in [(2, 1), (1, 1), (1, 0)] {
        adopted.pop();
        assert_eq!(counts(&line.admission), expected);
    }
}

#[test]
fn a_guard_keeps_the_slot_after_the_permit_and_a_stale_meter_touches_nothing() {
    let admission = admission(policy(1));
    let permit = admission.try_acquire(Ticket::new("acme")).unwrap();
    let meter = permit.meter();
    let guard = meter.guard().unwrap();
    permit.settle(1);
    assert_eq!(counts(&admission), (1, 0));
    drop(guard);
    let _successor = admission.try_acquire(Ticket::new("acme")).unwrap();
    assert!(meter.guard().is_none());
}

#[tokio::test(start_paused = true)]
async fn close_rejects_waiters_and_drained_waits_for_the_running() {
    let mut line = Line::blocked(policy(1));
    line.send(1, Ticket::new("waiting"));
    let admission = line.admission.clone();
    admission.close();
    line.send(1, Ticket::new("late"));
    line.expect_rejected(&[("waiting", Reason::Closed), ("late", Reason::Closed)]);

    let drained = tokio::spawn(async move { admission.drained().await });
    sleep(secs(3600.0)).await;
    assert!(!drained.is_finished());
    drop(line.take());
    settle().await;
    assert!(drained.is_finished());
    assert_eq!(
        line.admission.try_acquire(Ticket::new("late")).unwrap_err().reason(),
        Reason::Closed
    );
}

#[tokio::test(start_paused = true)]
async fn the_timer_task_ends_with_the_last_deadline_or_the_admission() {
    let tasks = || tokio::runtime::Handle::current().metrics().num_alive_tasks();
    let mut line = Line::blocked(Policy::builder().capacity(1));
    line.send(3, Ticket::new("acme"));
    line.serve(3);
    assert_eq!(tasks(), 1);
    sleep(secs(31.0)).await;
    assert_eq!(tasks(), 0);

    line.send(1, Ticket::new("acme"));
    line.running();
    settle().await;
    assert_eq!(tasks(), 1);
    drop(line);
    settle().await;
    assert_eq!(tasks(), 0);
}

#[tokio::test(start_paused = true)]
async fn the_grant_that_fills_the_pool_has_an_exact_deadline() {
    let admission = admission(Policy::builder().capacity(2));
    let _running = admission.try_acquire(Ticket::new("acme")).unwrap();
    let _forgotten = admission.acquire(Ticket::new("forgetful"));
    sleep(secs(30.0)).await;
    assert_eq!(counts(&admission), (1, 0));
}

#[test]
fn handles_print_as_their_type_and_never_show_a_tenant() {
    let admission = admission(policy(1));
    let permit = admission.try_acquire(Ticket::new("secret")).unwrap();
    let (meter, waiting) = (permit.meter(), admission.acquire(Ticket::new("secret")));
    let text = format!("{admission:?} {permit:?} {meter:?} {:?} {waiting:?}", meter.guard());
    let types = ["Admission {", "Permit {", "Meter {", "SlotGuard {", "Acquire {"];
    assert!(types.iter().all(|name| text.contains(name)) && !text.contains("secret"), "{text}");
}

/// Cloning a waker is the only code of the user's that runs under the lock.
#[test]
fn a_panic_under_the_lock_leaves_the_partition_usable() {
    static FAULTY: RawWakerVTable = RawWakerVTable::new(|_| panic!("clone"), drop, drop, drop);
    // SAFETY: no function of the table reads the pointer.
    let waker = unsafe { Waker::from_raw(RawWaker::new(std::ptr::null(), &FAULTY)) };

    let mut line = Line::blocked(policy(1));
    let waiter = Box::pin(line.admission.acquire(Ticket::new("faulty")));
    let poll = std::panic::AssertUnwindSafe(|| {
        let mut waiter = waiter;
        waiter.as_mut().poll(&mut Context::from_waker(&waker))
    });
    assert!(std::panic::catch_unwind(poll).is_err());
    line.send(1, Ticket::new("next"));
    assert_eq!(line.serve(1), ["next"]);
    assert_eq!(counts(&line.admission), (1, 0));
}

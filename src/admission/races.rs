//! Races, explored by loom over the real admission code. A lost wake-up shows as a deadlock.

use std::cell::Cell;
use std::pin::pin;
use std::sync::{Arc, LazyLock};
use std::task::{Context, Waker};
use std::time::Duration;

use loom::future::block_on;
use loom::thread;
use tokio::time::Instant;

use super::feed::{Feed, Update};
use super::registry::Registry;
use crate::{
    Admission, CapacityRevision, Charge, Override, PartitionPolicy, Policy, PolicyBuilder, Rate,
    Reason, TenantPolicy, Ticket,
};

const TIMEOUT: Duration = Duration::from_secs(30);

thread_local! {
    /// Loom runs all the threads of a model on one real thread, so they share this.
    static ELAPSED: Cell<Duration> = const { Cell::new(Duration::ZERO) };
}

pub(super) fn now() -> Instant {
    static START: LazyLock<Instant> = LazyLock::new(Instant::now);
    *START + ELAPSED.get()
}

loom::thread_local!(static SHARD: Cell<usize> = Cell::new(0));

pub(super) fn shard() -> usize {
    SHARD.with(Cell::get)
}

fn pool(capacity: usize) -> PolicyBuilder {
    Policy::builder().partition("pool", PartitionPolicy::new(capacity)).charge(Charge::Cost)
}

fn ticket() -> Ticket {
    Ticket::new("acme")
}

fn spawn<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> thread::JoinHandle<T> {
    thread::Builder::new().stack_size(1 << 16).spawn(work).unwrap()
}

/// In flight and queued. The snapshot would take the lock too often to explore.
fn counts(admission: &Admission) -> (usize, usize) {
    let classes = admission
        .shared
        .directory
        .find(None)
        .0
        .locked(|state, _| state.scheduler.readings().classes());
    (
        classes.0.iter().map(|class| class.in_flight).sum(),
        classes.0.iter().map(|class| class.queued).sum(),
    )
}

/// Runs `race` under every interleaving, and checks that it ends with nothing held. Returns the
/// different results that it had, to show that it really was a race.
fn explore<T: Ord + Send + 'static>(capacity: usize, race: fn(&Admission) -> T) -> Vec<T> {
    let results = Arc::new(std::sync::Mutex::new(std::collections::BTreeSet::new()));
    let seen = results.clone();
    loom::model(move || {
        let run = spawn(move || {
            ELAPSED.set(Duration::ZERO);
            let feed = Feed { revision: CapacityRevision::new(), ended: false };
            let admission = Admission::start(
                pool(capacity).build().unwrap(),
                Arc::new(Registry::new(Some(feed))),
                None,
            );
            let result = race(&admission);
            assert_eq!(counts(&admission), (0, 0));
            result
        });
        let result = run.join().unwrap();
        seen.lock().unwrap().insert(result);
    });
    std::mem::take(&mut *results.lock().unwrap()).into_iter().collect()
}

#[test]
fn grant_against_cancel() {
    let queued_at_cancel = explore(1, |admission| {
        let permit = admission.try_acquire(ticket()).unwrap();
        let (fickle, next) = (admission.acquire(ticket()), admission.acquire(ticket()));
        let (release, next) =
            (spawn(move || drop(permit)), spawn(move || drop(block_on(next).unwrap())));
        let (_, queued) = counts(admission);
        drop(fickle);
        release.join().unwrap();
        next.join().unwrap();
        queued
    });
    assert_eq!(queued_at_cancel, [1, 2]);
}

#[test]
fn grant_against_timeout() {
    let outcomes = explore(1, |admission| {
        let permit = admission.try_acquire(ticket()).unwrap();
        let (waiter, partition) =
            (admission.acquire(ticket()), admission.shared.directory.find(None).0);
        let release = spawn(move || drop(permit));
        let timer = spawn(move || {
            partition.locked(|_, _| ELAPSED.set(TIMEOUT));
            partition.catch_up();
        });
        let outcome = block_on(waiter);
        release.join().unwrap();
        timer.join().unwrap();
        assert_eq!(counts(admission), (usize::from(outcome.is_ok()), 0));
        outcome.map(drop).map_err(|rejection| rejection.reason().as_str())
    });
    assert_eq!(outcomes, [Ok(()), Err("timed_out")]);
}

#[test]
fn release_against_revision() {
    let running_at_zero = explore(2, |admission| {
        let revise = |registry: &Registry, ceiling| {
            registry.update_feed(Update::Revision(
                CapacityRevision::new().with_ceiling("pool", ceiling),
            ))
        };
        let registry = admission.shared.registry.clone();
        revise(&registry, 1);
        let permit = admission.try_acquire(ticket()).unwrap();
        let waiters = [admission.acquire(ticket()), admission.acquire(ticket())];
        let release = spawn(move || drop(permit));
        revise(&registry, 0);
        release.join().unwrap();
        let (running, queued) = counts(admission);
        assert_eq!(running + queued, 2);

        let raise = spawn(move || revise(&registry, 2));
        drop(waiters.map(|waiter| block_on(waiter).unwrap()));
        raise.join().unwrap();
        running
    });
    assert_eq!(running_at_zero, [0, 1]);
}

#[test]
fn settle_against_drop() {
    let rivals_that_went_first = explore(1, |admission| {
        let permit = admission.try_acquire(ticket().cost(3)).unwrap();
        let mut own = pin!(admission.acquire(ticket()));
        let mut rivals: Vec<_> = (0..6).map(|_| admission.acquire(Ticket::new("rival"))).collect();
        let meter = permit.meter();
        let settle = spawn(move || meter.settle(1));
        drop(permit);
        settle.join().unwrap();
        while own.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_pending() {
            drop(block_on(rivals.remove(0)));
        }
        6 - rivals.len()
    });
    // Either the settlement or the estimate: never both, and never neither.
    assert_eq!(rivals_that_went_first, [1, 3]);
}

#[test]
fn guard_against_drop() {
    let guarded = explore(1, |admission| {
        let permit = admission.try_acquire(ticket()).unwrap();
        let meter = permit.meter();
        let release = spawn(move || drop(permit));
        let guard = meter.guard();
        release.join().unwrap();
        assert_eq!(counts(admission).0, usize::from(guard.is_some()));
        guard.is_some()
    });
    assert_eq!(guarded, [false, true]);
}

#[test]
fn close_against_acquire() {
    let admitted = explore(1, |admission| {
        let closer = admission.clone();
        let close = spawn(move || {
            closer.close();
            block_on(closer.drained());
        });
        let (first, second) = (admission.acquire(ticket()), admission.acquire(ticket()));
        assert_eq!(block_on(second).unwrap_err().reason(), Reason::Closed);
        let admitted = block_on(first).is_ok();
        close.join().unwrap();
        admitted
    });
    assert_eq!(admitted, [false, true]);
}

#[test]
fn reconfigure_against_acquire() {
    let had_to_wait = explore(0, |admission| {
        let operator = admission.clone();
        let policy = pool(1).tenant("acme", TenantPolicy::new().weight(2.0)).build().unwrap();
        let reconfigure = spawn(move || operator.reconfigure(policy).unwrap());
        let waiter = admission.acquire(ticket());
        let (_, queued) = counts(admission);
        drop(block_on(waiter).unwrap());
        reconfigure.join().unwrap();
        queued == 1
    });
    assert_eq!(had_to_wait, [false, true]);
}

#[test]
fn mark_ready_against_nothing_to_do() {
    let was_marked_first = explore(1, |admission| {
        let dispatcher = admission.dispatcher();
        dispatcher.mark_ready(ticket());
        let (turn, producer) = (block_on(dispatcher.next()).unwrap(), dispatcher.clone());
        let marking = spawn(move || producer.mark_ready(ticket()));
        turn.nothing_to_do();
        let mut next = pin!(dispatcher.next());
        let first_poll = next.as_mut().poll(&mut Context::from_waker(Waker::noop()));
        let was_ready = first_poll.is_ready();
        if !was_ready {
            block_on(next).unwrap().nothing_to_do();
        }
        assert!(marking.join().unwrap());
        was_ready
    });
    assert_eq!(was_marked_first, [false, true]);
}

#[test]
fn a_wide_requests_cancellation_against_the_release_that_it_waits_for() {
    let held_at_cancel = explore(2, |admission| {
        let permit = admission.try_acquire(ticket()).unwrap();
        let wide = admission.acquire(ticket().subtenant("export").slots(2));
        let behind = admission.acquire(ticket().subtenant("export"));
        let (release, behind) =
            (spawn(move || drop(permit)), spawn(move || drop(block_on(behind).unwrap())));
        let (held, _) = counts(admission);
        drop(wide);
        release.join().unwrap();
        behind.join().unwrap();
        held
    });
    assert_eq!(held_at_cancel, [1, 2]);
}

#[test]
fn a_tokens_arrival_against_the_cancellation_of_the_request_that_it_is_for() {
    let queued_at_cancel = explore(2, |admission| {
        admission
            .set_override("acme", Override::unlimited().request_rate(Rate::new(1, TIMEOUT / 4)));
        admission.try_acquire(ticket()).unwrap().settle(1);
        let (fickle, next) = (admission.acquire(ticket()), admission.acquire(ticket()));
        let partition = admission.shared.directory.find(None).0;
        let timer = spawn(move || {
            partition.locked(|_, _| ELAPSED.set(TIMEOUT / 4));
            partition.catch_up();
        });
        let (_, queued) = counts(admission);
        drop(fickle);
        // There is one token, and it must reach this request whoever had it first.
        drop(block_on(next).unwrap());
        timer.join().unwrap();
        queued
    });
    assert_eq!(queued_at_cancel, [1, 2]);
}

#[test]
fn a_larger_share_of_a_cap_against_acquire() {
    let had_to_wait = explore(1, |admission| {
        admission.set_override("acme", Override::throttle(1));
        let handle =
            super::PartitionHandle::new(&admission.shared.directory.find(None).0.partition);
        let share = move |slots| {
            let tenants = [(crate::name::Name::new("acme"), slots)].into_iter().collect();
            let caps = crate::scheduler::CapShares { tenants, peers: 1 };
            handle.apply(crate::scheduler::Allocation { caps, ..Default::default() });
        };
        share(0);
        let fleet = spawn(move || share(1));
        let waiter = admission.acquire(ticket());
        let (_, queued) = counts(admission);
        drop(block_on(waiter).unwrap());
        fleet.join().unwrap();
        queued == 1
    });
    assert_eq!(had_to_wait, [false, true]);
}

/// Leaves the thread's shard with credits for `ticket()`.
fn borrow_credits(admission: &Admission) {
    drop([(); 2].map(|()| admission.try_acquire(ticket()).unwrap()));
}

fn is_lent(permit: &crate::Permit) -> bool {
    permit.handle.as_ref().is_some_and(|handle| handle.request.shard().is_some())
}

#[test]
fn a_start_on_a_shard_against_the_recall_for_a_wide_request() {
    let outcomes = explore(4, |admission| {
        borrow_credits(admission);
        let rival = admission.clone();
        let wide = spawn(move || {
            SHARD.with(|shard| shard.set(1));
            rival.try_acquire(Ticket::new("rival").slots(4)).ok()
        });
        let (narrow, wide) = (admission.try_acquire(ticket()).ok(), wide.join().unwrap());
        assert!(narrow.is_some() != wide.is_some(), "the ceiling is exceeded, or slots are idle");
        narrow.map(|permit| is_lent(&permit))
    });
    assert!(outcomes.contains(&None) && outcomes.contains(&Some(true)));
}

#[test]
fn a_release_on_a_shard_against_the_request_that_waits_for_it() {
    let had_to_wait = explore(4, |admission| {
        borrow_credits(admission);
        let permit = admission.try_acquire(ticket()).unwrap();
        assert!(is_lent(&permit));
        let release = spawn(move || drop(permit));
        let waiter = admission.acquire(Ticket::new("rival").slots(4));
        let (_, queued) = counts(admission);
        drop(block_on(waiter).unwrap());
        release.join().unwrap();
        queued == 1
    });
    assert_eq!(had_to_wait, [false, true]);
}

#[test]
fn a_start_on_a_shard_against_a_block() {
    let admitted = explore(4, |admission| {
        borrow_credits(admission);
        let client = admission.clone();
        let early = spawn(move || client.try_acquire(ticket()).is_ok());
        admission.set_override("acme", Override::block());
        assert_eq!(admission.try_acquire(ticket()).unwrap_err().reason(), Reason::Blocked);
        early.join().unwrap()
    });
    assert_eq!(admitted, [false, true]);
}

#[test]
fn a_guard_against_a_release_on_a_shard() {
    let guarded = explore(4, |admission| {
        borrow_credits(admission);
        let permit = admission.try_acquire(ticket()).unwrap();
        let meter = permit.meter();
        let release = spawn(move || drop(permit));
        let guard = meter.guard();
        release.join().unwrap();
        assert_eq!(counts(admission).0, usize::from(guard.is_some()));
        guard.is_some()
    });
    assert_eq!(guarded, [false, true]);
}

//! Memory, counted by the allocator. The counts are deterministic.

#[path = "support/mod.rs"]
mod support;

use std::collections::VecDeque;
use std::convert::Infallible;
use std::fmt::Write;
use std::future::ready;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use allocation_counter::measure;
use tower::{Layer, Service, ServiceExt, service_fn};
use tower_fair_admission::{Charge, FairAdmissionLayer, Policy, Ticket};

use crate::support::{admission, counts, paused_runtime, policy, poll_once, roomy, secs};

const MIB: f64 = (1 << 20) as f64;

/// The most memory held, in MiB, while `count` tenants send one request each: in turn 50,000 that
/// run at once, and 50,000 that wait in a queue a hundred long and so run up debts.
fn peak_for_one_shot_tenants(count: usize, id_length: usize, grouped: bool) -> f64 {
    let memory = measure(|| {
        let admission = admission(policy(1).charge(Charge::Cost));
        let (mut waiting, mut id) = (VecDeque::new(), String::new());
        for n in 0..count {
            id.clear();
            write!(id, "{n:0id_length$}").unwrap();
            let ticket = Ticket::new(&id).cost(if n % 7 == 0 { 100_000 } else { 1 });
            waiting.push_back(Box::pin(admission.acquire(if grouped {
                ticket.group(&id)
            } else {
                ticket
            })));
            while waiting.len() > n / 50_000 % 2 * 100 {
                let mut next = waiting.pop_front().unwrap();
                if poll_once(next.as_mut()).is_pending() {
                    waiting.push_back(next);
                }
            }
        }
        drop(waiting);
        assert_eq!(counts(&admission), (0, 0));
        assert!(admission.snapshot().tracked_tenants() <= 65_536);
    });
    let peak = memory.bytes_max as f64 / MIB;
    println!("{count} tenants, ids of {id_length} bytes, grouped {grouped}: {peak:.1} MiB");
    peak
}

#[test]
fn any_number_of_one_shot_tenants_fit_in_32_mib() {
    let count = std::env::var("ONE_SHOT_TENANTS").map_or(1_000_000, |count| count.parse().unwrap());
    assert!(peak_for_one_shot_tenants(count, 16, false) < 32.0);
}

#[test]
fn a_long_id_adds_at_most_256_bytes() {
    let (short, long) = (
        peak_for_one_shot_tenants(70_000, 16, false),
        peak_for_one_shot_tenants(70_000, 2_000, false),
    );
    assert!(long - short <= 65_536.0 * 256.0 / MIB + 0.1);
}

#[test]
fn one_shot_groups_are_forgotten_with_their_tenants() {
    assert!(
        peak_for_one_shot_tenants(600_000, 16, true)
            <= peak_for_one_shot_tenants(200_000, 16, true) * 1.1
    );
}

#[test]
fn made_up_subtenants_take_bounded_memory() {
    let memory = measure(|| {
        let mut line = support::Line::blocked(policy(1));
        line.send(1, Ticket::new("acme"));
        for n in 0..100_000 {
            line.send(1, Ticket::new("acme").subtenant(n.to_string()));
            line.serve(1);
        }
    });
    assert!(memory.bytes_max as f64 / MIB < 1.0, "{memory:?}");
}

/// The allocations of 40,000 requests from `tasks` tasks, once everything has grown to size.
fn allocations_in_steady_state(capacity: usize, tasks: usize) -> u64 {
    let inner = service_fn(async |_| {
        tokio::task::yield_now().await;
        Ok::<_, Infallible>(())
    });
    let layer = FairAdmissionLayer::new(
        admission(Policy::builder().capacity(capacity)),
        |tenant: &Arc<str>| Ticket::new(tenant),
    );
    let (runtime, served) = (paused_runtime(), Arc::new(AtomicUsize::new(0)));
    for task in 0..tasks {
        // As long as a UUID.
        let tenant: Arc<str> = format!("{:036}", task % 100).into();
        let (mut service, served) = (layer.layer(inner), served.clone());
        runtime.spawn(async move {
            while service.call(tenant.clone()).await.is_ok() {
                served.fetch_add(1, Relaxed);
            }
        });
    }
    let serve_until = async |count| {
        while served.load(Relaxed) < count {
            tokio::task::yield_now().await;
        }
    };
    runtime.block_on(serve_until(50_000));
    // `block_on` itself allocates, the same each time.
    let [few, many] =
        [60_000, 110_000].map(|count| measure(|| runtime.block_on(serve_until(count))).count_total);
    many - few
}

#[test]
fn an_uncontended_request_allocates_nothing() {
    assert_eq!(allocations_in_steady_state(64, 8), 0);
}

#[test]
fn nor_does_a_request_that_waits() {
    assert_eq!(allocations_in_steady_state(8, 1000), 0);
    assert_eq!(allocations_in_steady_state(8, 100), 0);
}

/// The allocations of one more `request`, once everything has grown to size.
fn allocations_of(mut request: impl FnMut()) -> u64 {
    (0..200).for_each(|_| request());
    measure(request).count_total
}

#[test]
fn a_rejection_allocates_only_its_error() {
    let layer = FairAdmissionLayer::new(admission(policy(0).queue_budget(0)), |tenant: &&str| {
        Ticket::new(tenant)
    });
    let mut service = layer.layer(service_fn(|_| ready(Ok::<_, Infallible>(()))));
    let rejected = || {
        let outcome = poll_once(pin!(service.call("acme")));
        assert!(matches!(outcome, std::task::Poll::Ready(Err(_))));
    };
    assert_eq!(allocations_of(rejected), 1);
}

#[cfg(feature = "http")]
#[test]
fn an_http_request_allocates_only_for_the_meter_in_its_extensions() {
    use http::{Request, Response};

    let admission = admission(policy(8));
    let meter = admission.try_acquire(Ticket::new("acme")).unwrap().meter();
    let by_hand = allocations_of(|| _ = Request::new(()).extensions_mut().insert(meter.clone()));

    let layer = FairAdmissionLayer::new(admission, |_: &Request<()>| Ticket::new("acme")).http();
    let mut service =
        layer.layer(service_fn(|_| ready(Ok::<_, Infallible>(Response::new(String::new())))));
    let served = || assert!(poll_once(pin!(service.call(Request::new(())))).is_ready());
    assert_eq!(allocations_of(served), by_hand);
}

#[test]
fn a_waiter_takes_under_240_bytes_with_its_future() {
    const WAITERS: usize = 100_000;
    let tenants: Vec<_> = (0..100).map(|n| format!("{n:016}")).collect();
    let mut futures = Vec::with_capacity(WAITERS);
    let memory = measure(|| {
        let layer =
            FairAdmissionLayer::new(admission(roomy(0)), |tenant: &&str| Ticket::new(tenant));
        let service = layer.layer(service_fn(|_| ready(Ok::<_, Infallible>(()))));
        for tenant in tenants.iter().cycle().take(WAITERS) {
            let mut future = Box::pin(service.clone().oneshot(tenant.as_str()));
            assert!(poll_once(future.as_mut()).is_pending());
            futures.push(future);
        }
    });
    let each = memory.bytes_current as usize / WAITERS;
    assert!(each < 240, "{each} bytes");
}

#[test]
fn waiting_to_be_drained_makes_no_request_allocate() {
    let admission = admission(policy(1));
    let mut permit = admission.try_acquire(Ticket::new("acme")).ok();
    assert!(poll_once(pin!(admission.drained())).is_pending());
    let hand_over = || {
        let mut next = pin!(admission.acquire(Ticket::new("acme")));
        assert!(poll_once(next.as_mut()).is_pending());
        permit = None;
        permit = futures::FutureExt::now_or_never(next).unwrap().ok();
        assert!(permit.is_some());
    };
    assert_eq!(allocations_of(hand_over), 0);
}

#[test]
fn the_memory_of_a_burst_returns_without_further_traffic() {
    let (runtime, mut kept) = (paused_runtime(), None);
    let memory = measure(|| {
        let admission = kept.insert(admission(roomy(1).queue_timeout(secs(30.0))));
        runtime.block_on(async {
            let _running = admission.try_acquire(Ticket::new("first"));
            let waiters = (0..100_000).map(|n| admission.acquire(Ticket::new(n.to_string())));
            futures::future::join_all(waiters).await;
        });
        runtime.block_on(async { tokio::time::sleep(secs(120.0)).await });
    });
    let [peak, left] = [memory.bytes_max as f64, memory.bytes_current as f64].map(|b| b / MIB);
    println!("a burst of 100,000 tenants: {peak:.1} MiB, and {left:.1} MiB two minutes later");
    assert!(peak > 40.0 && left < 8.0);
}

#[test]
fn a_ready_tenant_takes_under_900_bytes() {
    let count = std::env::var("READY_TENANTS").map_or(100_000, |count| count.parse().unwrap());
    let memory = measure(|| {
        let dispatcher = admission(policy(1)).dispatcher();
        assert!(
            (0..count).all(|n| dispatcher.mark_ready(Ticket::new(n.to_string()).route("jobs")))
        );
    });
    println!("{count} ready tenants: {:.0} MiB", memory.bytes_max as f64 / MIB);
    assert!(memory.bytes_max < 900 * count);
}

#[test]
fn a_busy_tenant_that_makes_up_groups_takes_no_more_memory_for_more_of_them() {
    let peak = |count: usize| {
        let memory = measure(|| {
            let admission = admission(policy(1));
            let acquire =
                |n: usize| Box::pin(admission.acquire(Ticket::new("busy").group(n.to_string())));
            let mut running = poll_once(acquire(0).as_mut());
            for n in 1..count {
                let mut next = acquire(n);
                assert!(poll_once(next.as_mut()).is_pending());
                drop(running);
                running = poll_once(next.as_mut());
            }
        });
        memory.bytes_max
    };
    // A hash table may double once, at a random time, when deletions have used up its spare room.
    let (many, few) = (peak(50_000), peak(10_000));
    assert!(many <= few, "{many} against {few}");
}

//! Requests through each layer, from tasks on a runtime.

use std::hint::black_box;
use std::sync::Arc;
use std::sync::atomic::{AtomicIsize, Ordering::Relaxed};
use std::task::{Context, Waker};

use tokio::runtime::{Builder, Runtime};
use tokio::sync::Notify;
use tower::ServiceExt;

use crate::contenders::{
    Contender, Inner, Request, Room, auto, buffered, clocked, concurrency_limit, fair,
    fair_in_production, firq, tenants, tower_acc, with_prometheus,
};
use crate::table::{Sample, compare, per_request};

pub fn runtime(workers: usize) -> Runtime {
    let mut builder =
        if workers == 1 { Builder::new_current_thread() } else { Builder::new_multi_thread() };
    builder.worker_threads(workers).enable_all().build().unwrap()
}

/// Whether the request was served.
async fn send<S: Contender>(service: &mut S, tenant: Request) -> bool {
    let Ok(service) = service.ready().await else { return false };
    service.call(black_box(tenant)).await.is_ok()
}

/// One row for each contender. `$measure` takes a constructor, and how many times fewer requests to send.
macro_rules! rows {
    ($measure:expr) => {
        vec![
            (
                "ConcurrencyLimit",
                Box::new(move || $measure(concurrency_limit, 1)) as Box<dyn FnMut() -> Sample>,
            ),
            ("fair admission", Box::new(move || $measure(fair, 1))),
            ("fair admission, auto", Box::new(move || $measure(auto, 1))),
            (
                "fair admission, with Prometheus",
                Box::new(move || $measure(|room, inner| with_prometheus(|| fair(room, inner)), 1)),
            ),
            (
                "fair admission, production policy",
                Box::new(move || $measure(fair_in_production, 1)),
            ),
            ("ConcurrencyLimit + two clock reads", Box::new(move || $measure(clocked, 1))),
            ("Buffer + ConcurrencyLimit", Box::new(move || $measure(buffered, 1))),
            ("tower-acc", Box::new(move || $measure(tower_acc, 1))),
            ("firq-tower", Box::new(move || $measure(firq, 10))),
        ]
    };
}

pub fn uncontended() {
    fn measure<S: Contender>(make: fn(Room, Inner) -> S, fewer: usize) -> Sample {
        let (runtime, tenants, requests) = (runtime(1), tenants(100), 200_000 / fewer / fewer);
        let mut service = runtime
            .block_on(async { make(Room { limit: 64, waiters: 1024 }, Inner { yields: false }) });
        let mut run = |requests| {
            runtime.block_on(async {
                for &tenant in tenants.iter().cycle().take(requests) {
                    assert!(send(&mut service, tenant).await);
                }
            })
        };
        run(200);
        per_request(requests, || run(requests))
    }
    compare("Uncontended: ready, call and await; 100 tenants in turn", "ns", 21, rows!(measure));
}

/// As `uncontended`, with one service for two threads. The time is for each request on each thread.
pub fn two_threads() {
    fn measure<S: Contender>(make: fn(Room, Inner) -> S, fewer: usize) -> Sample {
        let (home, tenants, requests) = (runtime(2), tenants(100), 200_000 / fewer / fewer);
        let service = home
            .block_on(async { make(Room { limit: 64, waiters: 1024 }, Inner { yields: false }) });
        let start = std::sync::Barrier::new(2);
        let run = &|mut service: S| {
            let runtime = runtime(1);
            let mut run = |requests| {
                runtime.block_on(async {
                    for &tenant in tenants.iter().cycle().take(requests) {
                        assert!(send(&mut service, tenant).await);
                    }
                })
            };
            run(200);
            start.wait();
            per_request(requests, || run(requests)).value
        };
        std::thread::scope(|scope| {
            let threads =
                [service.clone(), service].map(|service| scope.spawn(move || run(service)));
            (threads.map(|thread| thread.join().unwrap()).iter().sum::<f64>() / 2.0).into()
        })
    }
    compare("Uncontended, on two threads", "ns", 21, rows!(measure));
}

#[derive(Clone, Copy)]
pub struct Crowd {
    pub workers: usize,
    pub tasks: usize,
    pub tenants: usize,
}

pub const USUAL: Crowd = Crowd { workers: 1, tasks: 1000, tenants: 100 };

/// The time for each request while every task sends one after another, at a limit of 8.
pub fn saturate<S: Contender>(crowd: Crowd, make: fn(Room, Inner) -> S, fewer: usize) -> Sample {
    let (runtime, requests) = (runtime(crowd.workers), (3 * crowd.tasks).max(150_000) / fewer);
    let (left, done) = (Arc::new(AtomicIsize::new(0)), Arc::new(Notify::new()));
    let service = runtime
        .block_on(async { make(Room { limit: 8, waiters: crowd.tasks }, Inner { yields: true }) });
    let served: Arc<[AtomicIsize]> = (0..crowd.tasks).map(|_| AtomicIsize::new(0)).collect();
    let mut tasks = Vec::new();
    for (task, tenant) in tenants(crowd.tenants).into_iter().cycle().take(crowd.tasks).enumerate() {
        let (mut service, left, done, served) =
            (service.clone(), left.clone(), done.clone(), served.clone());
        tasks.push(async move {
            while send(&mut service, tenant).await {
                served[task].store(1, Relaxed);
                if left.fetch_sub(1, Relaxed) == 1 {
                    done.notify_one();
                }
            }
            served[task].store(0, Relaxed);
        });
    }
    // Spawned from inside, since the runtime starts tasks from outside only now and then.
    runtime
        .block_on(
            runtime.spawn(async { tasks.into_iter().for_each(|task| drop(tokio::spawn(task))) }),
        )
        .unwrap();
    let run = |requests: usize| {
        left.store(requests as isize, Relaxed);
        runtime.block_on(done.notified());
    };
    run(3 * crowd.tasks);
    let sample = per_request(requests, || run(requests));
    // If the system stalls a thread early on, the tenants that held the slots owe that time, and it
    // can be their share of a whole run. So they get a few more runs to pay it off.
    let all_served = || served.iter().all(|served| served.load(Relaxed) == 1);
    (0..10).take_while(|_| !all_served()).for_each(|_| run(requests));
    assert!(all_served(), "a task was rejected, or never served");
    Sample { allocations: sample.allocations.filter(|_| crowd.workers == 1), ..sample }
}

pub fn saturated() {
    fn measure<const WORKERS: usize, S: Contender>(
        make: fn(Room, Inner) -> S,
        fewer: usize,
    ) -> Sample {
        let sample = saturate(Crowd { workers: WORKERS, ..USUAL }, make, fewer);
        Sample { value: 1e6 / sample.value, ..sample }
    }
    compare(
        "Saturated: limit 8, 1,000 tasks, 100 tenants; one thread",
        "k requests/s",
        11,
        rows!(measure::<1, _>),
    );
    compare("Saturated: the same on two workers", "k requests/s", 11, rows!(measure::<2, _>));
}

pub fn scale() {
    let large = Crowd { workers: 1, tasks: 100_008, tenants: 100_008 };
    compare(
        "Saturated, by waiting tenants",
        "ns",
        5,
        vec![
            ("fair admission, 100", Box::new(|| saturate(USUAL, fair, 1))),
            ("fair admission, 100,000", Box::new(|| saturate(large, fair, 1))),
            ("ConcurrencyLimit, as many tasks", Box::new(|| saturate(large, concurrency_limit, 1))),
        ],
    );
}

pub fn memory() {
    fn measure<const TENANTS: usize, S: Contender>(make: fn(Room, Inner) -> S, _: usize) -> Sample {
        const WAITERS: usize = 100_000;
        let (runtime, tenants) = (runtime(1), tenants(TENANTS));
        let _entered = runtime.enter();
        let mut futures = Vec::with_capacity(WAITERS + 1);
        let memory = allocation_counter::measure(|| {
            // The first request takes the only slot, and is not polled again.
            let service = make(Room { limit: 1, waiters: WAITERS + 1 }, Inner { yields: true });
            for &tenant in tenants.iter().cycle().take(WAITERS + 1) {
                let mut future = Box::pin(service.clone().oneshot(tenant));
                assert!(future.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_pending());
                futures.push(future);
            }
        });
        (memory.bytes_current as f64 / WAITERS as f64).into()
    }
    let mut rows = rows!(measure::<100, _>);
    rows.insert(2, ("fair admission, a tenant each", Box::new(|| measure::<100_000, _>(fair, 1))));
    compare(
        "Memory: 100,000 waiting, of 100 tenants; the boxed future included",
        "B/waiter",
        1,
        rows,
    );
}

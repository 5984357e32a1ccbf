//! Turns for tenants whose work waits outside the process.

use std::pin::pin;

use futures::{FutureExt, StreamExt};
use tokio::time::{Instant, sleep};
use tower_fair_admission::{
    Class, Dispatcher, Override, PartitionPolicy, Reason, TenantPolicy, Ticket, Turn,
};

use crate::support::{Line, Metrics, admission, counts, policy, poll_once, secs};

fn acme() -> Ticket {
    Ticket::new("acme")
}

fn turn(dispatcher: &Dispatcher) -> Option<Turn> {
    dispatcher.next().now_or_never().map(Result::unwrap)
}

#[tokio::test(start_paused = true)]
async fn a_ready_tenant_takes_no_place_no_slot_and_never_times_out() {
    let (metrics, mut line) =
        (Metrics::install(), Line::new(policy(1).queue_budget(1).queue_timeout(secs(1.0))));
    let dispatcher = line.admission.dispatcher();
    assert!((0..500).all(|n| dispatcher.mark_ready(Ticket::new(n.to_string()))));
    sleep(secs(3_600.0)).await;
    line.admission.drained().await;
    assert_eq!((counts(&line.admission), metrics.sum("queued", &[])), ((0, 0), 0.0));
    line.send(3, Ticket::new("api"));
    line.expect_rejected(&[("api", Reason::QueueFull)]);
    line.drop_one("api");
    sleep(secs(0.01)).await;
    assert_eq!(line.running(), ["api"]);
    line.drop_one("api");

    let mut tenants = std::collections::HashSet::new();
    while let Some(turn) = turn(&dispatcher) {
        tenants.insert(turn.tenant().to_owned());
        turn.nothing_to_do();
    }
    assert_eq!((tenants.len(), metrics.sum("in_flight", &[])), (500, 0.0));
}

#[tokio::test(start_paused = true)]
async fn only_nothing_to_do_ends_readiness_and_it_does_not_undo_a_later_mark() {
    let dispatcher = admission(policy(1)).dispatcher();
    dispatcher.mark_ready(acme());
    drop(turn(&dispatcher).unwrap());
    drop(turn(&dispatcher).unwrap().into_permit());
    let stale = turn(&dispatcher).unwrap();
    dispatcher.mark_ready(acme());
    stale.nothing_to_do();
    turn(&dispatcher).unwrap().nothing_to_do();
    assert!(turn(&dispatcher).is_none());
}

#[tokio::test(start_paused = true)]
async fn an_empty_tenant_wastes_few_claims_however_many_slots_are_free() {
    let dispatcher = admission(policy(10_000)).dispatcher();
    dispatcher.mark_ready(acme());
    assert_eq!(Vec::from_iter(std::iter::from_fn(|| turn(&dispatcher))).len(), 4);
}

#[tokio::test(start_paused = true)]
async fn a_call_that_is_dropped_or_left_alone_gives_its_slot_back() {
    let admission = admission(policy(1));
    let mut dispatcher = admission.dispatcher();
    {
        let mut call = pin!(dispatcher.next());
        assert!(poll_once(call.as_mut()).is_pending());
        dispatcher.mark_ready(acme());
        assert_eq!(counts(&admission), (1, 0));
    }
    let blocker = admission.try_acquire(Ticket::new("api")).unwrap();
    assert!(StreamExt::next(&mut dispatcher).now_or_never().is_none());
    drop(blocker);
    drop(admission.acquire(Ticket::new("api")).await.unwrap());
    assert_eq!(StreamExt::next(&mut dispatcher).await.unwrap().tenant(), "acme");
}

#[tokio::test(start_paused = true)]
async fn classes_caps_rates_and_blocks_apply_to_turns() {
    let (capped, slow) = (
        TenantPolicy::new().max_in_flight(1),
        TenantPolicy::new().request_rate("1/min".parse().unwrap()),
    );
    let admission = admission(policy(9).tier("capped", capped).tier("slow", slow));
    let (dispatcher, start) = (admission.dispatcher(), Instant::now());
    dispatcher.mark_ready(Ticket::new("blocked").class(Class::System));
    admission.set_override("blocked", Override::block().evict_queued().expires_in(secs(90.0)));
    dispatcher.mark_ready(Ticket::new("a").tier("capped").subtenant("web"));
    dispatcher.mark_ready(Ticket::new("b").tier("slow").class(Class::Interactive));
    let mut permits = Vec::new();
    for (tenant, subtenant, at) in
        [("b", None, 0), ("a", Some("web"), 0), ("b", None, 60), ("blocked", None, 90)]
    {
        let turn = dispatcher.next().await.unwrap();
        assert_eq!(
            (turn.tenant(), turn.ticket().get_subtenant(), start.elapsed().as_secs()),
            (tenant, subtenant, at)
        );
        permits.push(turn.into_permit());
    }
}

#[tokio::test(start_paused = true)]
async fn a_waiting_call_hears_of_other_partitions_and_of_close_and_not_of_other_dispatchers() {
    let pools =
        policy(1).partition("a", PartitionPolicy::new(1)).partition("b", PartitionPolicy::new(1));
    let admission = admission(pools.refuse_unknown_partitions(true));
    let (dispatcher, other) = (admission.dispatcher(), admission.dispatcher());
    let turns = tokio::spawn(
        dispatcher
            .clone()
            .map(|turn| (turn.tenant().to_owned(), turn.into_permit()))
            .collect::<Vec<_>>(),
    );
    other.mark_ready(Ticket::new("other"));
    assert!(!dispatcher.mark_ready(acme().partition("unknown")));
    for partition in ["b", "a"] {
        sleep(secs(0.1)).await;
        dispatcher.mark_ready(Ticket::new(partition).partition(partition));
    }
    sleep(secs(0.1)).await;
    admission.close();
    assert_eq!(
        Vec::from_iter(turns.await.unwrap().into_iter().map(|(tenant, _)| tenant)),
        ["b", "a"]
    );
    assert_eq!(dispatcher.next().await.unwrap_err().reason(), Reason::Closed);
    admission.drained().await;
}

#[tokio::test(start_paused = true)]
async fn being_ready_holds_up_none_of_the_tenants_own_requests() {
    let slow = TenantPolicy::new().request_rate("1/min".parse().unwrap());
    let mut line = Line::blocked(policy(1).default_tenant(slow).queue_timeout(secs(30.0)));
    let dispatcher = line.admission.dispatcher();
    dispatcher.mark_ready(acme());
    line.send(1, acme());
    line.admission.set_override("acme", Override::block());
    let mut call = pin!(dispatcher.next());
    assert!(poll_once(call.as_mut()).is_pending());
    assert_eq!(line.serve(1), ["acme"]);
}

#[tokio::test(start_paused = true)]
async fn a_dropped_turn_makes_its_tenant_ready_though_another_found_nothing() {
    let dispatcher = admission(policy(9)).dispatcher();
    dispatcher.mark_ready(acme());
    let failed = turn(&dispatcher);
    turn(&dispatcher).unwrap().nothing_to_do();
    drop(failed);
    assert!(turn(&dispatcher).is_some());
}

#[tokio::test(start_paused = true)]
async fn turns_preempt_one_at_a_time() {
    let mut line = Line::new(policy(8).preemption(Class::Interactive));
    line.send(8, Ticket::new("batch"));
    let dispatcher = line.admission.dispatcher();
    dispatcher.mark_ready(acme().class(Class::Interactive));
    assert_eq!(Vec::from_iter(std::iter::from_fn(|| turn(&dispatcher))).len(), 1);
}

#[tokio::test(start_paused = true)]
async fn ready_tenants_leave_a_removed_partition() {
    let admission = admission(policy(1).partition("old", PartitionPolicy::new(1)));
    let dispatcher = admission.dispatcher();
    dispatcher.mark_ready(acme().partition("old"));
    admission
        .reconfigure(policy(1).partition("new", PartitionPolicy::new(1)).build().unwrap())
        .unwrap();
    let _turn = dispatcher.next().await.unwrap();
    assert_eq!(
        Vec::from_iter(
            admission.snapshot().partitions().iter().map(|it| (it.name(), it.in_flight()))
        ),
        [("new", 1)]
    );
}

#[tokio::test(start_paused = true)]
async fn weights_hold_beside_an_idle_dispatcher_and_a_capped_request() {
    let mut line = Line::new(policy(9).tenant("api", TenantPolicy::new().max_in_flight(1)));
    line.send(2, Ticket::new("api"));
    let (dispatcher, idle) = (line.admission.dispatcher(), line.admission.dispatcher());
    tokio::spawn(idle.count());
    (0..50).for_each(|n| _ = dispatcher.mark_ready(Ticket::new(n.to_string())));
    dispatcher.mark_ready(acme().weight(50.0));
    let mut heavy = 0;
    for _ in 0..1_000 {
        let turn = dispatcher.next().await.unwrap();
        heavy += usize::from(turn.tenant() == "acme");
        let _permit = turn.into_permit();
        sleep(secs(0.01)).await;
    }
    assert!((450..550).contains(&heavy), "{heavy}");
}

#[tokio::test(start_paused = true)]
async fn calls_take_turns_between_partitions() {
    let dispatcher = admission(policy(4).partition("mail", PartitionPolicy::new(4))).dispatcher();
    dispatcher.mark_ready(acme());
    dispatcher.mark_ready(Ticket::new("sender").partition("mail"));
    let tenants: Vec<_> = (0..8).map(|_| turn(&dispatcher).unwrap().tenant().to_owned()).collect();
    assert!(tenants.windows(2).all(|pair| pair[0] != pair[1]), "{tenants:?}");
}

#[tokio::test(start_paused = true)]
async fn a_waiting_call_follows_a_reload() {
    let pools = |names: &[(&str, usize)]| {
        let add = |policy: tower_fair_admission::PolicyBuilder, &(name, slots)| {
            policy.partition(name, PartitionPolicy::new(slots))
        };
        names.iter().fold(policy(1), add)
    };
    for after in [&[("new", 1)][..], &[("new", 1), ("old", 0)], &[("old", 0), ("named", 1)]] {
        let admission = admission(pools(&[("old", 0)]));
        let dispatcher = admission.dispatcher();
        dispatcher.mark_ready(acme().partition("named"));
        let call = tokio::spawn(async move { dispatcher.next().await.map(drop) });
        sleep(secs(1.0)).await;
        admission.reconfigure(pools(after).build().unwrap()).unwrap();
        assert!(tokio::time::timeout(secs(1.0), call).await.is_ok(), "{after:?}");
    }
}

/// The slot time of the dispatcher and of a busy tenant that acquires, in parts of the capacity.
async fn shares(capacity: usize, clients: usize, workers: usize, jitter: f64) -> [f64; 2] {
    let admission = admission(crate::support::roomy(capacity));
    let (dispatcher, mut tasks) = (admission.dispatcher(), tokio::task::JoinSet::new());
    let used = std::sync::Arc::new(std::sync::Mutex::new(([0.0; 2], fastrand::Rng::with_seed(1))));
    let counted = used.clone();
    let work = move |who: usize| {
        let (used, rng) = &mut *counted.lock().unwrap();
        let time = 0.1 * (1.0 + jitter * (rng.f64() - 0.5));
        used[who] += time / 10.0 / capacity as f64;
        sleep(secs(time))
    };
    for _ in 0..clients {
        let (admission, work) = (admission.clone(), work.clone());
        tasks.spawn(async move {
            while let Ok(_permit) = admission.acquire(Ticket::new("api")).await {
                work(1).await;
            }
        });
    }
    dispatcher.mark_ready(acme());
    // Without workers, it is the loop of the guide.
    for _ in 0..workers.max(1) {
        let (dispatcher, work) = (dispatcher.clone(), work.clone());
        tasks.spawn(async move {
            while let Ok(turn) = dispatcher.next().await {
                let work = work.clone();
                let job = tokio::spawn(async move {
                    let _permit = turn.into_permit();
                    work(0).await;
                });
                if workers > 0 {
                    job.await.unwrap();
                }
            }
        });
    }
    sleep(secs(2.0)).await;
    used.lock().unwrap().0 = [0.0; 2];
    sleep(secs(10.0)).await;
    used.lock().unwrap().0
}

#[tokio::test(start_paused = true)]
async fn a_dispatcher_gets_its_share_on_one_thread_and_a_slow_one_holds_nobody_up() {
    for (capacity, clients, workers, jitter, expected) in [
        (256, 300, 0, 0.0, [0.5, 0.5]),
        (256, 300, 0, 1.0, [0.5, 0.5]),
        (256, 200, 0, 0.0, [0.5, 0.5]),
        (24, 300, 0, 0.1, [0.5, 0.5]),
        (256, 300, 32, 1.0, [0.125, 0.875]),
    ] {
        let shares = shares(capacity, clients, workers, jitter).await;
        let is_near = |who: usize| (shares[who] - expected[who]).abs() < 0.03;
        assert!(
            is_near(0) && is_near(1),
            "{shares:?} for {capacity}, {clients}, {workers}, {jitter}"
        );
    }
}

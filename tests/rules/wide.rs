//! Requests that take several slots.

use std::pin::Pin;
use std::task::Poll;

use fastrand::Rng;
use tower_fair_admission::{
    Acquire, Charge, Class, Override, Permit, PolicyBuilder, ProfilePolicy, Rate, Reason,
    TenantPolicy, Ticket, Turn,
};

use crate::support::{Line, Metrics, admission, counts, policy, poll_once, secs, seeds};

fn wide(slots: usize) -> Ticket {
    Ticket::new("export").slots(slots)
}

#[tokio::test(start_paused = true)]
async fn freed_slots_are_kept_for_a_wide_request_until_it_runs_or_leaves() {
    for leaves in [false, true] {
        let (metrics, mut line) = (Metrics::install(), Line::new(policy(4)));
        line.send(3, Ticket::new("old"));
        line.send(1, wide(3));
        line.send(1, Ticket::new("new"));
        line.drop_one("old");
        assert_eq!(counts(&line.admission), (2, 2));
        assert_eq!(
            line.admission.try_acquire(Ticket::new("other")).unwrap_err().reason(),
            Reason::QueueFull
        );

        line.drop_one(if leaves { "export" } else { "old" });
        let (running, held) =
            if leaves { (vec!["old", "old", "new"], 3) } else { (vec!["old", "export"], 4) };
        assert_eq!(line.running(), running);
        assert_eq!((counts(&line.admission).0, metrics.sum("in_flight", &[])), (held, held as f64));
        drop(line);
        assert_eq!(metrics.sum("in_flight", &[]), 0.0);
    }
}

#[tokio::test(start_paused = true)]
async fn a_request_is_narrowed_to_what_it_could_ever_get() {
    for (policy, asked, expected) in [
        (policy(8), usize::MAX, 8),
        (policy(8), 0, 1),
        (policy(8).headroom(2), 100, 8),
        (policy(8).reserved_slots(Class::System, 3), 100, 5),
        (policy(8).default_tenant(TenantPolicy::new().max_in_flight(2)), 100, 2),
    ] {
        let admission = admission(policy);
        let _permit = admission.try_acquire(wide(asked)).unwrap();
        assert_eq!(counts(&admission), (expected, 0));
    }
    let mut line = Line::blocked(policy(8));
    line.send(1, wide(8));
    line.admission.reconfigure(policy(3).build().unwrap()).unwrap();
    assert_eq!((line.serve(1), counts(&line.admission)), (vec!["export".into()], (3, 0)));
}

#[tokio::test(start_paused = true)]
async fn a_wide_request_that_waits_for_its_tenants_cap_holds_up_only_that_tenant() {
    let mut line = Line::new(policy(8).default_tenant(TenantPolicy::new().max_in_flight(3)));
    line.send_as("first", wide(1));
    line.send(1, wide(3));
    line.send_as("last", wide(1));
    line.send(1, Ticket::new("other"));
    assert_eq!(line.running(), ["first", "other"]);
    line.drop_one("first");
    assert_eq!(line.running(), ["other", "export"]);
}

#[tokio::test(start_paused = true)]
async fn a_wide_request_preempts_as_many_as_it_needs() {
    for (low, high) in [(Class::Default, Class::Interactive), (Class::Bulk, Class::Default)] {
        let mut line = Line::new(policy(4).preemption(high));
        line.send(4, Ticket::new("batch").class(low));
        line.running();
        line.send(1, wide(3).class(high));
        let snapshot = line.admission.snapshot();
        assert_eq!(
            [low, high].map(|class| snapshot.partitions()[0].class_in_flight(class)),
            [1, 3]
        );
    }
}

const CLASSES: [Class; 3] = [Class::Bulk, Class::Default, Class::Interactive];

fn random_policy(rng: &mut Rng, charge: Charge) -> PolicyBuilder {
    let capacity = rng.usize(4..12);
    let mut some = |most: usize| if rng.u8(..3) == 0 { rng.usize(1..most) } else { 0 };
    let (headroom, reserved, cap, places) = (some(3), some(3), some(6), some(9));
    let mut rate = || (rng.u8(..4) == 0).then(|| Rate::new(rng.u64(1..30), secs(1.0)));
    let tenant = rate().into_iter().fold(TenantPolicy::new(), TenantPolicy::request_rate);
    let tenant = rate().into_iter().fold(tenant, TenantPolicy::cost_rate);
    let policy = rate().into_iter().fold(policy(capacity), PolicyBuilder::cost_rate);
    policy
        .charge(charge)
        .headroom(headroom)
        .reserved_slots(CLASSES[rng.usize(..3)], reserved)
        .default_tenant(tenant.max_in_flight(if cap == 0 { usize::MAX } else { cap }))
        .queue_budget(if places == 0 { 40 } else { places })
        .max_queued_requests_per_tenant(rng.usize(2..20))
        .max_tracked_tenants(rng.usize(1..6))
        .preemption(rng.bool().then_some(Class::Interactive))
        .starvation_threshold(secs(rng.f64()))
        .profile("p", ProfilePolicy::new())
        .share_profiles(rng.bool())
        .observe(rng.u8(..20) == 0)
}

fn random_ticket(rng: &mut Rng) -> Ticket {
    let mut name = |names: &str| names.chars().nth(rng.usize(..names.len() + 2)).map(String::from);
    let ticket = Ticket::new(name("abc").unwrap_or_default());
    let ticket = name("uvwx").into_iter().fold(ticket, Ticket::subtenant);
    let ticket = name("g").into_iter().fold(ticket, Ticket::group);
    let ticket = name("p").into_iter().fold(ticket, Ticket::profile);
    let ticket = if rng.u8(..5) == 0 { ticket.timeout(secs(rng.u8(..3).into())) } else { ticket };
    ticket
        .class(CLASSES[rng.usize(..3)])
        .cost(rng.u64(..9))
        .slots([1, 1, 2, 3, 7, 99][rng.usize(..6)])
}

/// The scheduler's own assertions check its counts at each step.
#[tokio::test(start_paused = true)]
async fn any_mix_of_widths_subtenants_rates_and_turns_keeps_moving_and_leaves_nothing_behind() {
    for seed in seeds(400) {
        let (rng, metrics) = (&mut Rng::with_seed(seed), Metrics::install());
        let charge = if rng.bool() { Charge::Cost } else { Charge::SlotTime };
        let admission = admission(random_policy(rng, charge));
        let (mut waiting, mut running) = (Vec::<Pin<Box<Acquire>>>::new(), Vec::<Permit>::new());
        let (dispatchers, mut calls, mut turns) =
            ([(); 2].map(|()| admission.dispatcher()), Vec::new(), Vec::<Turn>::new());
        for step in 0.. {
            let before = counts(&admission).0;
            let action =
                if step < 300 { rng.u8(..if seed % 2 == 0 { 40 } else { 56 }) } else { 20 };
            if step == 300 {
                calls.clear();
                turns.clear();
            }
            match action {
                0..18 => waiting.push(Box::pin(admission.acquire(random_ticket(rng)))),
                18 => running.extend(admission.try_acquire(random_ticket(rng))),
                19 => running.push(admission.adopt(random_ticket(rng))),
                20..31 if !running.is_empty() => {
                    running.swap_remove(rng.usize(..running.len())).settle(rng.u64(..9))
                }
                31..34 if !waiting.is_empty() => {
                    drop(waiting.swap_remove(rng.usize(..waiting.len())))
                }
                34 => running.iter().for_each(|permit| permit.meter().add(3)),
                35 => admission.reconfigure(random_policy(rng, charge).build().unwrap()).unwrap(),
                36 => admission
                    .set_override("a", Override::throttle(rng.usize(1..4)).expires_in(secs(1.0))),
                37 => running
                    .iter()
                    .take(1)
                    .for_each(|permit| permit.meter().rate_limited(Some(secs(0.1)))),
                38 => running
                    .iter()
                    .take(1)
                    .for_each(|permit| permit.meter().tenant_rate_limited(Some(secs(0.3)))),
                40..44 => assert!(dispatchers[rng.usize(..2)].mark_ready(random_ticket(rng))),
                44..49 => calls.push(Box::pin(dispatchers[rng.usize(..2)].next())),
                49 => drop(calls.pop()),
                50..53 => running.extend(turns.pop().map(Turn::into_permit)),
                53 | 54 => turns.pop().into_iter().for_each(Turn::nothing_to_do),
                55 => drop(turns.pop()),
                _ => tokio::time::advance(secs(0.3 * rng.f64())).await,
            }
            if rng.bool() {
                calls.retain_mut(|call| {
                    poll_once(call.as_mut()).map(|turn| turns.extend(turn)).is_pending()
                });
            }
            waiting.retain_mut(|future| match poll_once(future.as_mut()) {
                Poll::Ready(outcome) => (running.extend(outcome), false).1,
                Poll::Pending => true,
            });
            let snapshot = admission.snapshot();
            let (partition, held) = (&snapshot.partitions()[0], snapshot.in_flight());
            let may_exceed = action == 19 || partition.is_observing();
            assert!(
                may_exceed || held <= before.max(partition.ceiling()),
                "seed {seed}: over the ceiling"
            );
            let is_over_rate = partition.rate_limited_for().is_some()
                || (partition.top_tenants().iter())
                    .all(|it| it.queued() == 0 || it.rate_limited_for().is_some());
            assert!(step < 5_000, "seed {seed}: it never drains");
            assert!(held > 0 || is_over_rate, "seed {seed}: stuck at step {step}");
            if step >= 300 && running.is_empty() && waiting.is_empty() {
                break;
            }
        }
        assert_eq!(counts(&admission), (0, 0), "seed {seed}");
        assert_eq!(metrics.sum("in_flight", &[]) + metrics.sum("queued", &[]), 0.0, "seed {seed}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_wide_request_preempts_nobody_while_that_would_not_be_enough() {
    let mut line = Line::new(policy(4).preemption(Class::Interactive));
    let adopted = line.admission.adopt(Ticket::new("old"));
    line.send(3, Ticket::new("batch"));
    line.send(1, wide(4).class(Class::Interactive));
    assert_eq!(line.running(), ["batch"; 3]);
    drop(adopted);
    assert_eq!(line.admission.snapshot().partitions()[0].class_in_flight(Class::Interactive), 4);
}

#[tokio::test(start_paused = true)]
async fn headroom_stays_open_while_wide_requests_wait_and_does_not_starve_them() {
    for (streams, width) in [(9, 8), (1, 16), (13, 4)] {
        let mut line = Line::new(policy(16).headroom(2));
        line.send(streams, Ticket::new("streams"));
        for tenant in ["export", "backup"] {
            line.send(1, Ticket::new(tenant).slots(width));
        }
        for round in 0..20 {
            line.send_as("quiet", Ticket::new(round.to_string()));
            assert_eq!(line.running().len(), streams + 1 + round.min(1), "{width} slots");
            if round > 0 {
                line.drop_one("quiet");
            }
        }
        (0..streams).for_each(|_| line.drop_one("streams"));
        assert!(line.running().iter().any(|tenant| tenant == "export" || tenant == "backup"));
    }
}

//! Token buckets for tenants and partitions, and pauses for an upstream.

use std::time::Duration;

use futures::future::join_all;
use tokio::time::{Instant, sleep};
use tower_fair_admission::{
    Admission, Class, Override, PartitionPolicy, PolicyBuilder, Rate, Reason, TenantPolicy, Ticket,
};

use crate::support::{Line, Metrics, admission, counts, policy, secs};

fn rate(text: &str) -> Rate {
    text.parse().unwrap()
}

fn requests(text: &str) -> TenantPolicy {
    TenantPolicy::new().request_rate(rate(text))
}

fn each(tenant: TenantPolicy) -> PolicyBuilder {
    policy(100).default_tenant(tenant)
}

fn acme() -> Ticket {
    Ticket::new("acme")
}

/// Sends them together, and gives the milliseconds after which each started.
async fn starts(admission: &Admission, tickets: impl IntoIterator<Item = Ticket>) -> Vec<u128> {
    let start = Instant::now();
    let run = |ticket| {
        let acquire = admission.acquire(ticket);
        async move { acquire.await.map(|_permit| start.elapsed().as_millis()).unwrap() }
    };
    join_all(tickets.into_iter().map(run)).await
}

/// How long until the ticket could start, or zero if it just has.
fn wait_for(admission: &Admission, ticket: Ticket) -> Duration {
    admission.try_acquire(ticket).map_or_else(
        |rejection| {
            (assert_eq!(rejection.reason(), Reason::RateLimited), rejection.retry_after()).1
        },
        |_| Duration::ZERO,
    )
}

#[tokio::test(start_paused = true)]
async fn a_waiter_starts_on_the_tick_that_its_tokens_arrive_and_all_rates_apply() {
    for (policy, expected) in [
        (each(requests("10/s burst 2")), [0, 0, 100, 200, 300]),
        (each(requests("10/s burst 1").request_rate(rate("3/3s"))), [0, 100, 200, 1000, 2000]),
        (each(TenantPolicy::new().cost_rate(rate("10/s"))), [0, 0, 500, 1000, 1500]),
        (policy(9).request_rate(rate("4/s burst 1")), [0, 250, 500, 750, 1000]),
        (
            policy(9).partition("p", PartitionPolicy::new(9).cost_rate(rate("2/s"))),
            [0, 2500, 5000, 7500, 10_000],
        ),
    ] {
        assert_eq!(starts(&admission(policy), vec![acme().cost(5); 5]).await, expected);
    }
}

#[tokio::test(start_paused = true)]
async fn a_request_that_could_not_start_in_time_is_rejected_at_once_with_the_true_time() {
    let (metrics, mut line) = (
        Metrics::install(),
        Line::new(each(requests("1/10s")).queue_timeout(secs(20.0)).tier("t", TenantPolicy::new())),
    );
    line.send(3, acme().tier("t"));
    let rejection = line.admission.acquire(acme().tier("t")).await.unwrap_err();
    assert_eq!((rejection.reason(), rejection.retry_after()), (Reason::RateLimited, secs(30.0)));
    // These two would go before the backlog.
    line.send(1, acme().tier("t").subtenant("web"));
    line.send(1, acme().tier("t").class(Class::Interactive));
    line.send(1, Ticket::new("other"));
    assert_eq!(counts(&line.admission), (2, 4));
    assert_eq!(
        line.admission.snapshot().partitions()[0].top_tenants()[0].rate_limited_for(),
        Some(secs(10.0))
    );
    assert_eq!(
        [
            metrics.sum("over_rate_total", &["of=tenant"]),
            metrics.sum("tier_over_rate_total", &["tier=t"])
        ],
        [5.0; 2]
    );
    metrics.assert_documented();
    for _ in 0..5 {
        line.running();
        sleep(secs(5.0)).await;
    }
    line.expect_rejected(&[("acme", Reason::RateLimited); 2]);

    let strict = admission(each(requests("1/day").reject_over_rate(true)));
    drop(strict.acquire(acme()).await.unwrap());
    assert_eq!(strict.acquire(acme()).await.unwrap_err().retry_after(), secs(86_400.0));
}

#[tokio::test(start_paused = true)]
async fn settlement_corrects_the_cost_and_may_leave_a_debt() {
    let admission = admission(each(TenantPolicy::new().cost_rate(rate("100/s"))));
    let permit = admission.try_acquire(acme().cost(10)).unwrap();
    permit.meter().add(150);
    assert_eq!(wait_for(&admission, acme().cost(50)), secs(1.0));
    permit.settle(300);
    assert_eq!(wait_for(&admission, acme().cost(9_999)), secs(3.0));

    sleep(secs(3.0)).await;
    let mut line = Line::of(admission);
    line.send(2, acme().cost(9_999));
    let (_, permit) = line.take();
    assert!(line.running().is_empty());
    permit.meter().refund();
    assert_eq!(line.running(), ["acme"]);
}

#[tokio::test(start_paused = true)]
async fn a_request_that_never_ran_takes_no_token() {
    for policy in [each(requests("1/min")), policy(9).request_rate(rate("1/min"))] {
        let admission = admission(policy);
        drop([admission.acquire(acme()), admission.acquire(acme())]);
        assert_eq!([(); 2].map(|()| wait_for(&admission, acme())), [secs(0.0), secs(60.0)]);
    }
}

#[tokio::test(start_paused = true)]
async fn being_forgotten_or_a_new_policy_refills_nothing() {
    let policy = |text| each(requests(text)).tier("pro", requests("60/h")).max_tracked_tenants(2);
    let admission = admission(policy("1/h"));
    assert_eq!(wait_for(&admission, acme()), secs(0.0));
    (0..5_000).for_each(|n| drop(admission.try_acquire(Ticket::new(n.to_string())).unwrap()));
    sleep(secs(600.0)).await;
    assert_eq!(
        (admission.snapshot().tracked_tenants(), wait_for(&admission, acme())),
        (0, secs(3_000.0))
    );

    admission.reconfigure(policy("2/h").build().unwrap()).unwrap();
    assert_eq!([(); 2].map(|()| wait_for(&admission, acme())), [secs(0.0), secs(1_500.0)]);

    admission.reconfigure(each(TenantPolicy::new()).build().unwrap()).unwrap();
    assert_eq!(wait_for(&admission, acme()), secs(0.0));
    admission.reconfigure(policy("2/h").build().unwrap()).unwrap();
    assert_eq!(wait_for(&admission, acme()), secs(1_500.0));
}

#[tokio::test(start_paused = true)]
async fn an_overrides_rate_applies_to_the_backlog_until_it_expires() {
    let admission = admission(policy(1));
    let blocker = admission.try_acquire(Ticket::new("blocker")).unwrap();
    let operator = async {
        admission.set_override(
            "acme",
            Override::unlimited().request_rate(rate("1/s")).expires_in(secs(2.5)),
        );
        drop(blocker);
    };
    assert_eq!(
        tokio::join!(starts(&admission, vec![acme(); 5]), operator).0,
        [0, 1000, 2000, 2500, 2500]
    );
}

#[tokio::test(start_paused = true)]
async fn a_tenant_over_its_rate_preempts_nobody() {
    let mut line = Line::new(
        policy(2)
            .preemption(Class::Interactive)
            .tenant("acme", TenantPolicy::new().cost_rate(rate("10/min"))),
    );
    drop(line.admission.try_acquire(acme().cost(5)));
    line.send(2, Ticket::new("batch"));
    line.send(1, acme().class(Class::Interactive).cost(8));
    assert_eq!(line.running(), ["batch", "batch"]);
}

#[tokio::test(start_paused = true)]
async fn an_upstreams_pause_stops_the_partition_or_the_tenant_for_five_minutes_at_most() {
    for (pause, millis) in [(Some(secs(2.0)), 2_000), (Some(Duration::MAX), 300_000), (None, 0)] {
        let (metrics, admission) = (Metrics::install(), admission(each(requests("1/day"))));
        let other = |n: u8| Ticket::new(n.to_string());
        admission.try_acquire(acme()).unwrap().meter().rate_limited(pause);
        assert_eq!(starts(&admission, [acme(), other(1)]).await, [millis; 2]);
        admission.try_acquire(other(2)).unwrap().meter().tenant_rate_limited(pause);
        assert_eq!(starts(&admission, [other(2), other(3)]).await, [millis, 0]);
        assert_eq!(
            ["upstream_refusals_total", "refunds_total"].map(|name| metrics.sum(name, &[])),
            [2.0; 2]
        );
        metrics.assert_documented();
    }
}

#[tokio::test(start_paused = true)]
async fn observe_mode_enforces_no_rate_and_runs_up_no_debt() {
    let mut line = Line::new(each(requests("1/10s")).observe(true));
    line.send(9, acme());
    assert_eq!(line.running().len(), 9);
    assert_eq!(line.admission.snapshot().partitions()[0].top_tenants()[0].recent_would_wait(), 8);
    line.admission.reconfigure(each(requests("1/10s")).build().unwrap()).unwrap();
    assert_eq!(wait_for(&line.admission, acme()), secs(10.0));
}

#[test]
fn a_rate_of_zero_or_over_no_time_is_refused_with_its_field() {
    let (zero, instant) = (Rate::new(0, secs(1.0)), Rate::new(1, Duration::ZERO));
    for (policy, field) in [
        (policy(1).request_rate(zero), "request_rate"),
        (
            policy(1).tier("free", TenantPolicy::new().cost_rate(instant)),
            r#"tier."free".cost_rate"#,
        ),
        (
            policy(1).partition("p", PartitionPolicy::new(1).cost_rate(rate("1/s").burst(0))),
            r#"partition."p".cost_rate"#,
        ),
    ] {
        assert_eq!(policy.build().unwrap_err().field(), field);
    }
}

#[tokio::test(start_paused = true)]
async fn extreme_rates_and_costs_cause_no_panic() {
    let (ages, instant) = (secs(3e8), Duration::from_nanos(1));
    let rates = [
        Rate::new(u64::MAX, ages),
        Rate::new(u64::MAX, instant),
        Rate::new(1, ages),
        Rate::new(1, instant).burst(u64::MAX),
    ];
    let mut line = Line::new(policy(9));
    for rate in rates.into_iter().flat_map(|a| rates.map(|b| [a, b])).flatten() {
        line.admission
            .reconfigure(each(TenantPolicy::new().cost_rate(rate)).cost_rate(rate).build().unwrap())
            .unwrap();
        line.send(1, acme().cost(u64::MAX));
        sleep(secs(1.0)).await;
    }
    assert!(!line.running().is_empty());
}

#[tokio::test(start_paused = true)]
async fn an_urgent_request_that_the_tenant_can_afford_passes_a_large_one_that_it_cannot() {
    let admission = admission(each(TenantPolicy::new().cost_rate(rate("1000/20s"))));
    let tickets = [acme().cost(900), acme().class(Class::Bulk).cost(1_000), acme().cost(50)];
    assert_eq!(starts(&admission, tickets).await, [0, 19_000, 0]);
}

#[tokio::test(start_paused = true)]
async fn settlements_in_observe_mode_run_up_no_lasting_debt() {
    let policy = each(TenantPolicy::new().cost_rate(rate("1000/min")));
    let admission = admission(policy.clone().observe(true));
    (0..100).for_each(|_| admission.try_acquire(acme()).unwrap().settle(1_000));
    admission.reconfigure(policy.build().unwrap()).unwrap();
    assert!(wait_for(&admission, acme()) <= secs(61.0));
}

#[tokio::test(start_paused = true)]
async fn the_time_to_come_back_counts_the_cost_of_the_backlog() {
    let tenant = TenantPolicy::new().cost_rate(rate("10/s"));
    let mut line = Line::new(each(tenant).queue_timeout(secs(60.0)));
    line.send(6, acme().cost(10));
    assert_eq!(wait_for(&line.admission, acme().cost(5)), secs(5.5));
}

#[tokio::test(start_paused = true)]
async fn waiting_for_a_slot_is_not_put_down_to_a_rate() {
    let mut line = Line::blocked(policy(1).request_rate(rate("1000/s")));
    line.send(1, acme());
    assert_eq!(line.admission.try_acquire(acme()).unwrap_err().reason(), Reason::QueueFull);
}

#[tokio::test(start_paused = true)]
async fn the_snapshot_shows_the_pace_that_a_refusal_has_taught() {
    let admission = admission(policy(100).adaptive(true));
    let learned = || admission.snapshot().partitions()[0].learned_rate().map(f64::round);
    for _ in 0..200 {
        drop(admission.acquire(acme()).await);
        sleep(secs(0.01)).await;
    }
    assert_eq!(learned(), None);
    admission.acquire(acme()).await.unwrap().meter().rate_limited(None);
    assert_eq!(learned(), Some(95.0));
}

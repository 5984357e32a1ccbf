//! What a tenant has used follows it, and a rolling rate holds in any stretch of its period.

use std::cell::Cell;

use futures::future::join_all;
use tokio::time::{Instant, sleep, timeout};
use tower_fair_admission::{
    Admission, Charge, Override, PartitionPolicy, PolicyBuilder, Rate, TenantPolicy, Ticket,
};

use crate::support::{Metrics, admission, assert_near, policy, secs};

fn requests(text: &str) -> TenantPolicy {
    TenantPolicy::new().request_rate(text.parse().unwrap())
}

fn each(text: &str) -> PolicyBuilder {
    policy(100).default_tenant(requests(text))
}

/// Sends at most this many, and counts those that run.
fn spend(admission: &Admission, ticket: &Ticket, most: usize) -> usize {
    (0..most).take_while(|_| admission.try_acquire(ticket.clone()).is_ok()).count()
}

#[tokio::test(start_paused = true)]
async fn use_follows_a_tenant_through_each_change_of_its_rate() {
    for (plans, used, left) in [
        (&["10/h", "20/h"][..], 10, 10),
        (&["10000/day", "100/day", "10000/day"], 2, 9998),
        (&["10000/day", "100/day"], 5000, 0),
        (&["10000/day", "100/day", "10000/day"], 5000, 5000),
        (&["10/s", "100000/day"], 1, 99_999),
        (&["100000/day", "10/s"], 5000, 10),
        (&["1000/day", "600/12h"], 1000, 100),
        (&["10/min", "15/min rolling"], 10, 5),
        (&["15/min rolling", "20/min rolling", "30/min"], 15, 15),
    ] {
        let (admission, acme) = (admission(each(plans[0])), Ticket::new("acme"));
        assert_eq!(spend(&admission, &acme, used), used);
        for plan in &plans[1..] {
            admission.reconfigure(each(plan).build().unwrap()).unwrap();
        }
        assert_eq!(spend(&admission, &acme, 200_000), left, "{plans:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_lower_limit_makes_no_debt_of_earlier_use() {
    let (admission, acme) = (admission(each("10000/day")), Ticket::new("acme"));
    spend(&admission, &acme, 10_000);
    admission.reconfigure(each("100/day").build().unwrap()).unwrap();
    assert_eq!(admission.try_acquire(acme).unwrap_err().retry_after(), secs(864.0));
}

#[tokio::test(start_paused = true)]
async fn tickets_of_another_tier_refill_no_quota() {
    let admission = admission(each("100/day").tier("fast", requests("10/s")));
    let mut daily = 0;
    for _ in 0..60 {
        daily += spend(&admission, &Ticket::new("acme"), 1000);
        assert_eq!(spend(&admission, &Ticket::new("acme").tier("fast"), 1), 1);
        sleep(secs(1.0)).await;
    }
    assert_eq!(daily, 100);
}

#[tokio::test(start_paused = true)]
async fn quotas_are_kept_for_all_tracked_tenants_and_beyond_that_for_most() {
    for (tracked, most_refilled) in [(1_000_000, 0), (65_536, 70_000 - 65_536)] {
        let metrics = Metrics::install();
        let admission = admission(each("2/day").max_tracked_tenants(tracked));
        let mut refilled = 0;
        for hour in 0..3 {
            let visit = |n: &u32| spend(&admission, &Ticket::new(n.to_string()), 2) > 0;
            refilled = (0..70_000).filter(visit).count();
            assert!(hour > 0 || refilled == 70_000);
            sleep(secs(3600.0)).await;
            // This forgets the idle tenants.
            while admission.snapshot().tracked_tenants() > 1024 {}
        }
        assert!(refilled <= most_refilled, "{refilled}");
        assert_eq!(metrics.text().contains("quotas_dropped_total"), most_refilled > 0);
        metrics.assert_documented();
    }
}

#[tokio::test(start_paused = true)]
async fn a_partition_that_replaces_the_default_one_refills_nothing() {
    let named = |base: PolicyBuilder, name| base.partition(name, PartitionPolicy::new(9));
    for base in [
        each("100/day"),
        each("100/day rolling"),
        policy(9).request_rate(Rate::new(100, secs(9e4))),
    ] {
        let (admission, acme) = (admission(base.clone()), Ticket::new("acme"));
        assert_eq!(spend(&admission, &acme, 90), 90);
        for (policy, left) in
            [(named(base.clone(), "api"), 10), (named(base.clone(), "web"), 0), (base, 0)]
        {
            admission.reconfigure(policy.build().unwrap()).unwrap();
            assert_eq!(spend(&admission, &acme, 100), left);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_rolling_rate_is_never_exceeded_in_any_stretch_and_is_nearly_all_used() {
    for (limit, place) in [(15, 0), (150, 1), (1500, 2)] {
        let (rate, mut rng) =
            (Rate::new(limit as u64, secs(60.0)).rolling(), fastrand::Rng::with_seed(1));
        let admission = admission(match place {
            0 => policy(9).request_rate(rate),
            1 => each(&rate.to_string()),
            _ => policy(9),
        });
        if place == 2 {
            admission.set_override("acme", Override::unlimited().request_rate(rate));
        }
        let mut starts = Vec::new();
        for _ in 0..10 * limit {
            drop(admission.acquire(Ticket::new("acme")).await.unwrap());
            starts.push(Instant::now());
            sleep(secs(rng.f64() * 30.0 / limit as f64)).await;
        }
        assert!(starts.windows(limit + 1).all(|run| run[limit] - run[0] >= secs(60.0)));
        assert!(
            starts[limit - 1] - starts[0] < secs(30.0)
                && starts[9 * limit] - starts[0] < secs(560.0)
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_rolling_rate_takes_back_what_an_estimate_had_too_much_and_says_when_to_retry() {
    let plan = TenantPolicy::new().cost_rate("1000/min rolling".parse().unwrap());
    let admission = admission(policy(9).default_tenant(plan));
    let take = |cost| admission.try_acquire(Ticket::new("acme").cost(cost));
    take(100).unwrap().settle(100);
    sleep(secs(10.0)).await;
    let large = take(900).unwrap();
    sleep(secs(10.0)).await;
    large.settle(200);
    take(700).unwrap().settle(700);
    let waits = [100, 300, 301].map(|cost| take(cost).unwrap_err().retry_after());
    assert_eq!(waits, [40.0, 50.0, 60.0].map(secs));
}

#[test]
fn a_month_is_refused_with_what_to_write() {
    assert!("1000/month".parse::<Rate>().unwrap_err().to_string().contains(r#""1000/30days""#));
    assert_eq!("1000/30days".parse(), Ok(Rate::new(1000, secs(30.0 * 86_400.0))));
}

/// The part of the requests that the second of two busy tickets gets. Each has a time and a cost.
async fn part_of_second(policy: PolicyBuilder, tickets: [(Ticket, f64); 2]) -> f64 {
    let (admission, served) = (admission(policy), [Cell::new(0.0), Cell::new(0.0)]);
    let client = async |n: usize| {
        let (ticket, time) = &tickets[n % 2];
        loop {
            let _permit = admission.acquire(ticket.clone()).await.unwrap();
            served[n % 2].set(served[n % 2].get() + 1.0);
            sleep(secs(*time)).await;
        }
    };
    _ = timeout(secs(200.0), join_all((0..40).map(client))).await;
    served[1].get() / (served[0].get() + served[1].get())
}

#[tokio::test(start_paused = true)]
async fn where_a_rate_is_scarce_it_is_what_rivals_share() {
    let user = |name, cost| Ticket::new("acme").subtenant(name).cost(cost);
    let by_cost =
        policy(100).default_tenant(TenantPolicy::new().cost_rate("100/s".parse().unwrap()));
    let by_partition = policy(100).request_rate("10/s".parse().unwrap());
    for (policy, tickets, expected) in [
        (each("10/s"), [(user("a", 1), 0.001), (user("b", 1), 0.5)], 0.5),
        (each("100/s"), [(user("a", 1), 0.001), (user("b", 1), 0.05)], 0.5),
        (each("10/s").charge(Charge::Cost), [(user("a", 1), 0.1), (user("b", 500), 0.1)], 0.5),
        (by_cost, [(user("a", 5), 0.001), (user("b", 15), 0.5)], 0.25),
        (by_partition, [(Ticket::new("a"), 0.001), (Ticket::new("b"), 0.5)], 0.5),
        // Here the slots are scarce, and the rate is not.
        (each("9999/s").capacity(4), [(user("a", 1), 0.1), (user("b", 1), 0.9)], 0.1),
    ] {
        assert_near(part_of_second(policy, tickets).await, expected, 0.1);
    }
}

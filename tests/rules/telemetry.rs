//! Metrics and logs.

use tokio::sync::watch;
use tokio::time::sleep;
use tower::{BoxError, Layer, ServiceExt, service_fn};
use tower_fair_admission::{
    Admission, CapacityRevision, Charge, Class, FairAdmissionLayer, PartitionPolicy, Policy,
    ProfilePolicy, TenantPolicy, Ticket,
};

use crate::support::{Line, Log, Metrics, admission, assert_near, policy, secs, settle};

#[tokio::test(start_paused = true)]
async fn every_outcome_is_counted_under_its_labels() {
    let metrics = Metrics::install();
    let policy = Policy::builder()
        .name("api")
        .charge(Charge::Cost)
        .queue_budget(3)
        .partition("pool", PartitionPolicy::new(1));
    let mut line = Line::blocked(
        policy.profile("chat", ProfilePolicy::new()).tenant("acme", TenantPolicy::new()),
    );
    let acme = Ticket::new("acme").profile("chat").cost(100).class(Class::Bulk);
    line.send(4, acme);
    line.send(1, Ticket::new("quiet").partition("unknown").cost(7));
    line.send(1, Ticket::new("probe").exempt());
    drop(line.admission.acquire(Ticket::new("fickle")));
    assert_eq!(
        (
            metrics.sum("in_flight", &[]),
            metrics.sum("queued", &["class=bulk"]),
            metrics.sum("queued", &[])
        ),
        (1.0, 1.0, 2.0)
    );

    sleep(secs(12.0)).await;
    line.drop_one("probe");
    line.drop_one("blocker");
    line.take().1.settle(40);
    line.take().1.refund();

    for (name, labels, expected) in [
        ("admitted_total", ["admission=api", "partition=pool"].as_slice(), 3.0),
        ("rejected_total", &["class=bulk", "reason=queue_full"], 1.0),
        ("rejected_total", &["reason=displaced"], 2.0),
        ("displacements_total", &["class=bulk"], 2.0),
        ("cancelled_total", &["class=default"], 1.0),
        ("promotions_total", &[], 1.0),
        ("exempt_total", &[], 1.0),
        ("unknown_partition_total", &[], 1.0),
        ("provisional_cost_total", &["profile=chat"], 100.0),
        ("provisional_cost_total", &["profile=other"], 8.0),
        ("settled_cost_total", &["profile=chat"], 40.0),
        ("refunds_total", &["profile=other"], 1.0),
        ("tenant_admitted_total", &["tenant=acme"], 1.0),
        ("tenant_admitted_total", &["tenant=other"], 2.0),
        ("tenant_rejected_total", &["tenant=acme"], 3.0),
        ("tenant_settled_cost_total", &["tenant=acme"], 40.0),
        ("queue_wait_seconds_count", &[], 3.0),
        ("in_flight", &[], 0.0),
        ("queued", &[], 0.0),
    ] {
        assert_eq!(metrics.sum(name, labels), expected, "{name} {labels:?}");
    }
    assert_near(metrics.sum("queue_wait_seconds_sum", &[]), 24.0, 1e-6);
}

#[test]
fn labels_come_only_from_the_policy_and_stay_text() {
    let metrics = Metrics::install();
    let names = ["a\"} 1\nforged{x=\"".to_owned()]
        .into_iter()
        .chain((0..100).map(|n| format!("listed-{n}")));
    let line =
        Line::new(names.fold(policy(1), |policy, name| policy.tenant(name, TenantPolicy::new())));
    let series = || {
        metrics
            .text()
            .lines()
            .filter(|line| line.starts_with("fair_admission_tenant_admitted"))
            .count()
    };
    for n in 0..200 {
        let name = format!("listed-{n}");
        drop(
            line.admission
                .try_acquire(Ticket::new(&name).profile(&name).group(&name).partition(&name))
                .unwrap(),
        );
    }
    assert_eq!(series(), 33);
    assert_eq!(metrics.sum("tenant_admitted_total", &["tenant=other"]), 169.0);
    assert!(!metrics.text().contains("listed-31") && !metrics.text().contains("\nforged"));
}

#[tokio::test(start_paused = true)]
async fn ceilings_are_reported_and_every_metric_is_described_and_documented() {
    let metrics = Metrics::install();
    let (feed, receiver) = watch::channel(CapacityRevision::new().with_ceiling("pool", 3));
    let policy = Policy::builder()
        .partition("pool", PartitionPolicy::new(8))
        .tenant("acme", TenantPolicy::new())
        .tier("free", TenantPolicy::new());
    let _admission = Admission::with_feed(policy.build().unwrap(), receiver).unwrap();
    let gauges = || {
        ["capacity", "ceiling", "adaptive_ceiling", "ceiling_lapsed"]
            .map(|name| metrics.sum(name, &[]))
    };
    assert_eq!(gauges(), [8.0, 3.0, 3.0, 0.0]);
    assert_near(
        metrics.sum("adaptive_ceiling_timestamp_seconds", &[]),
        std::time::UNIX_EPOCH.elapsed().unwrap().as_secs_f64(),
        1e-6,
    );
    drop(feed);
    settle().await;
    assert_eq!(gauges(), [8.0, 8.0, 3.0, 1.0]);

    metrics.assert_documented();
}

#[tokio::test(start_paused = true)]
async fn a_lapse_warns_once_and_tenant_ids_appear_only_at_debug_level() {
    let log = Log::of_this_thread();
    let (feed, receiver) = watch::channel(CapacityRevision::new().with_ceiling("pool", 0));
    let admission = Admission::with_feed(
        Policy::builder().partition("pool", PartitionPolicy::new(8)).build().unwrap(),
        receiver,
    )
    .unwrap();
    let rejection = admission.try_acquire(Ticket::new("secret\nERROR forged")).unwrap_err();
    assert!(!rejection.to_string().contains("secret"));
    for revision in [
        CapacityRevision::new(),
        CapacityRevision::new(),
        CapacityRevision::new().with_ceiling("pool", 1),
    ] {
        feed.send(revision).unwrap();
        settle().await;
    }
    let (text, lines_with) = (log.text(), |words| log.lines_with(words));
    assert_eq!(
        [lines_with(&["secret"]), lines_with(&["secret", "forged", "DEBUG"])],
        [1, 1],
        "{text}"
    );
    assert_eq!(
        [lines_with(&["WARN"]), lines_with(&["INFO", "again"]), lines_with(&["ceiling changed"])],
        [1, 1, 3],
        "{text}"
    );
}

#[tokio::test]
async fn only_the_first_request_without_a_tenant_is_warned_of() {
    let log = Log::of_this_thread();
    let layer = FairAdmissionLayer::new(admission(policy(1)), |_: &()| None);
    let service = layer.layer(service_fn(async |()| Ok::<_, BoxError>(())));
    for _ in 0..3 {
        service.clone().oneshot(()).await.unwrap_err();
    }
    assert_eq!(log.lines_with(&["WARN", "authentication"]), 1);
}

#[test]
fn a_new_profile_does_not_take_over_the_requests_of_a_removed_one() {
    let metrics = Metrics::install();
    let with = |profile| policy(1).profile(profile, ProfilePolicy::new());
    let mut line = Line::blocked(with("old"));
    // Every class, so that none of the profile's queues is empty.
    for class in [Class::Bulk, Class::Default, Class::Interactive, Class::System] {
        line.send(1, Ticket::new("acme").profile("old").class(class).cost(10));
    }
    line.admission.reconfigure(with("new").build().unwrap()).unwrap();
    line.serve(4);
    let cost = |profile| metrics.sum("provisional_cost_total", &[profile]);
    assert_eq!([cost("profile=new"), cost("profile=other")], [0.0, 41.0]);
}

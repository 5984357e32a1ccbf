//! Validation and inheritance.

use tokio::time::Instant;
use tower_fair_admission::{
    Class, PartitionPolicy, Policy, ProfilePolicy, Reason, TenantPolicy, Ticket,
};

use crate::support::{Line, policy, secs};

#[test]
fn every_invalid_field_is_named_with_its_value_and_what_is_allowed() {
    let pool = || PartitionPolicy::new(1);
    let mut cases = vec![
        (Policy::builder(), "capacity", "not set".to_owned()),
        (policy(1).max_queued_requests_per_tenant(0), "max_queued_requests_per_tenant", "0".into()),
        (
            policy(1).partition("p", pool().max_queued_requests_per_tenant(0)),
            r#"partition."p".max_queued_requests_per_tenant"#,
            "0".into(),
        ),
        (policy(1).promotion_share(0.6), "promotion_share", "0.6".into()),
        (policy(1).promotion_share(f64::NAN), "promotion_share", "NaN".into()),
        (
            policy(1).partition("p", pool().promotion_share(-1.0)),
            r#"partition."p".promotion_share"#,
            "-1".into(),
        ),
        (
            policy(1).partition("p", pool()).default_partition("q"),
            "default_partition",
            r#""q""#.into(),
        ),
        (
            policy(1).tenant("t", TenantPolicy::new().group("g")),
            r#"tenant."t".group"#,
            r#""g""#.into(),
        ),
        (
            policy(1).tier("t", TenantPolicy::new().max_in_flight(0)),
            r#"tier."t".max_in_flight"#,
            "0".into(),
        ),
        (
            policy(1).default_tenant(TenantPolicy::new().max_queued(0)),
            "default_tenant.max_queued",
            "0".into(),
        ),
        (policy(1).reserved_share(Class::Bulk, 1.5), "reserved_share.bulk", "1.5".into()),
        (policy(1).idle_timeout(secs(0.0)), "idle_timeout", "0s".into()),
        (policy(1).name(""), "name", r#""""#.into()),
        (policy(1).partition("", pool()), "partition", r#"named """#.into()),
        (policy(1).profile("", ProfilePolicy::new()), "profile", r#"named """#.into()),
        (policy(1).tenant("", TenantPolicy::new()), "tenant", r#"named """#.into()),
        (policy(1).group("", 1.0), "group", r#"named """#.into()),
    ];
    for bad in [0.0, -1.0, 9e-7, 1.1e6, f64::NAN, f64::INFINITY] {
        let weights = [
            (policy(1).tenant("t", TenantPolicy::new().weight(bad)), r#"tenant."t".weight"#),
            (policy(1).group("g", bad), r#"group."g""#),
            (policy(1).other_weight(bad), "other_weight"),
            (
                policy(1).profile("p", ProfilePolicy::new().tenant_weight("t", bad)),
                r#"profile."p".tenant_weight."t""#,
            ),
            (
                policy(1).profile("p", ProfilePolicy::new().group_weight("g", bad)),
                r#"profile."p".group_weight."g""#,
            ),
        ];
        cases.extend(weights.map(|(policy, field)| (policy, field, bad.to_string())));
    }
    for (policy, field, value) in cases {
        let error = policy.build().unwrap_err();
        assert_eq!(error.field(), field);
        assert!(
            error.to_string().starts_with(&format!("`{field}` is {value}, but must be ")),
            "{error}"
        );
    }
    assert!(policy(1).group("least", 1e-6).group("most", 1e6).build().is_ok());
}

#[test]
fn a_later_declaration_replaces_an_earlier_one() {
    assert_eq!(
        policy(1).group("g", 0.0).group("g", 2.0).build(),
        policy(1).group("g", 2.0).build()
    );
}

#[tokio::test(start_paused = true)]
async fn a_partition_inherits_what_it_does_not_set() {
    let own = PartitionPolicy::new(0).queue_budget(1).queue_timeout(secs(5.0));
    let policy = Policy::builder().partition("heir", PartitionPolicy::new(0)).partition("own", own);
    let mut line = Line::new(
        policy
            .queue_budget(2)
            .class_queue_timeout(Class::Default, secs(9.0))
            .queue_timeout(secs(1.0)),
    );
    for (partition, timeout, refused) in [("heir", 9.0, 1), ("own", 5.0, 2)] {
        let (ticket, start) = (Ticket::new("acme").partition(partition), Instant::now());
        line.admission.acquire(ticket.clone()).await.unwrap_err();
        assert_eq!(start.elapsed(), secs(timeout));
        line.send(3, ticket);
        line.expect_rejected(&vec![("acme", Reason::QueueFull); refused]);
        (refused..3).for_each(|_| line.drop_one("acme"));
    }
}

#[test]
fn odd_values_on_a_ticket_are_clamped_or_ignored() {
    let ticket = || Ticket::new("acme");
    assert_eq!(ticket().cost(0), ticket().cost(1));
    assert_eq!(ticket().cost(u64::MAX), ticket().cost(1 << 32));
    assert_ne!(ticket().cost(u64::MAX), ticket().cost((1 << 32) - 1));
    assert_eq!(ticket().weight(1e-300), ticket().weight(1e-6));
    assert_eq!(ticket().weight(1e300), ticket().weight(1e6));
    for ignored in [0.0, -2.0, f64::NAN, f64::INFINITY] {
        assert_eq!(ticket().weight(3.0).weight(ignored), ticket().weight(3.0));
    }
}

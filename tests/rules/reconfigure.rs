//! Changing the policy while requests run and wait.

use tokio::sync::watch;
use tower_fair_admission::{
    Admission, CapacityRevision, Charge, PartitionPolicy, Policy, PolicyBuilder, ProfilePolicy,
    Reason, TenantPolicy, Ticket,
};

use crate::support::{Line, count, counts, policy, roomy};

fn apply(line: &Line, policy: PolicyBuilder) {
    line.admission.reconfigure(policy.build().unwrap()).unwrap();
}

#[tokio::test(start_paused = true)]
async fn new_weights_apply_to_the_backlog() {
    for charge in [Charge::SlotTime, Charge::Cost] {
        let base = roomy(1).charge(charge);
        for (group, reweighted) in [
            (None, base.clone().tenant("b", TenantPolicy::new().weight(9.0))),
            (Some("g"), base.clone().group("g", 9.0)),
        ] {
            let mut line = Line::blocked(base.clone());
            // The tenants are visited in steps, and these put the two beyond the first.
            (0..2000).for_each(|id| drop(line.admission.adopt(Ticket::new(id.to_string()))));
            line.send(1000, Ticket::new("a"));
            line.send(1000, group.into_iter().fold(Ticket::new("b"), Ticket::group));
            assert_eq!(count(&line.serve(100), "a"), 50);
            apply(&line, reweighted);
            assert!((9..=11).contains(&count(&line.serve(100), "a")));
        }
    }
}

#[test]
fn new_weights_apply_to_places_in_the_queue() {
    let base = policy(1).queue_budget(8);
    for (hog, reweighted) in [
        (Ticket::new("hog"), base.clone().tenant("hog", TenantPolicy::new().weight(10.0))),
        (Ticket::new("hog").group("g"), base.clone().group("g", 10.0)),
    ] {
        let mut line = Line::blocked(base.clone());
        line.send(6, hog);
        line.send(2, Ticket::new("modest"));
        apply(&line, reweighted);
        line.send(1, Ticket::new("new"));
        line.expect_rejected(&[("modest", Reason::Displaced)]);
    }
}

#[test]
fn debts_are_kept_even_when_profiles_are_reordered() {
    let profiles = |names: &[&str]| {
        names.iter().fold(roomy(1).charge(Charge::Cost), |policy, name| {
            policy.profile(name, ProfilePolicy::new())
        })
    };
    let mut line = Line::blocked(profiles(&["unused", "p"]));
    line.send(1, Ticket::new("debtor").profile("p").cost(30));
    line.send(50, Ticket::new("rival").profile("p"));
    line.serve(2);
    apply(&line, profiles(&["p", "new"]));
    line.send(1, Ticket::new("debtor").profile("p"));
    assert_eq!(line.serve(40).iter().position(|tenant| tenant == "debtor"), Some(29));
}

#[test]
fn requests_of_a_removed_profile_still_run() {
    let mut line = Line::blocked(policy(1).profile("old", ProfilePolicy::new()));
    line.send_as("old", Ticket::new("acme").profile("old"));
    apply(&line, policy(1).profile("new", ProfilePolicy::new()));
    line.send_as("new", Ticket::new("acme").profile("new"));
    assert_eq!(line.serve(2), ["old", "new"]);
}

#[test]
fn capacity_changes_at_once_and_lowered_caps_bind_only_new_arrivals() {
    let mut line = Line::new(policy(1));
    line.send(10, Ticket::new("acme"));
    apply(&line, policy(4).max_queued_requests_per_tenant(2).queue_budget(3));
    assert_eq!(counts(&line.admission), (4, 6));
    line.send(1, Ticket::new("acme"));
    line.expect_rejected(&[("acme", Reason::TenantQueueFull)]);
    apply(&line, policy(0));
    drop(line.take());
    assert_eq!(counts(&line.admission), (3, 6));
}

#[test]
fn a_removed_partition_drains_while_its_tickets_go_to_the_default() {
    let only = |name| Policy::builder().partition(name, PartitionPolicy::new(1));
    let partitions = |line: &Line| -> Vec<_> {
        let snapshot = line.admission.snapshot();
        snapshot
            .partitions()
            .iter()
            .map(|p| format!("{} {} {}+{}", p.name(), p.is_draining(), p.in_flight(), p.queued()))
            .collect()
    };
    let mut line = Line::new(only("old"));
    line.send(2, Ticket::new("early"));
    apply(&line, only("new"));
    line.send(1, Ticket::new("late"));
    line.send(1, Ticket::new("late").partition("old"));
    assert_eq!(partitions(&line), ["new false 1+1", "old true 1+1"]);
    line.drop_one("early");
    line.drop_one("early");
    assert_eq!(partitions(&line), ["new false 1+1"]);

    // Declared again while it drains, a partition keeps its count.
    apply(&line, only("old"));
    apply(&line, only("new"));
    assert_eq!(partitions(&line), ["new false 1+1"]);
}

#[test]
fn a_partition_added_after_close_is_closed() {
    let line = Line::new(policy(1));
    line.admission.close();
    apply(&line, Policy::builder().partition("new", PartitionPolicy::new(1)));
    assert_eq!(
        line.admission.try_acquire(Ticket::new("acme")).unwrap_err().reason(),
        Reason::Closed
    );
}

#[tokio::test]
async fn a_refused_policy_changes_nothing() {
    let pool = |capacity| Policy::builder().partition("pool", PartitionPolicy::new(capacity));
    let (_sender, feed) = watch::channel(CapacityRevision::new());
    let admission = Admission::with_feed(pool(1).build().unwrap(), feed).unwrap();
    for (policy, field) in [
        (pool(9).charge(Charge::Cost), "charge"),
        (pool(9).name("other"), "name"),
        (policy(9), "partition"),
    ] {
        assert_eq!(admission.reconfigure(policy.build().unwrap()).unwrap_err().field(), field);
        assert_eq!(admission.snapshot().partitions()[0].ceiling(), 1);
    }
}

#[test]
fn a_raised_cap_reaches_every_one_of_thousands_of_waiting_tenants() {
    let capped = |cap| roomy(9000).default_tenant(TenantPolicy::new().max_in_flight(cap));
    let mut line = Line::new(capped(1));
    (0..3000).for_each(|id| line.send(2, Ticket::new(id.to_string())));
    apply(&line, capped(2));
    assert_eq!(counts(&line.admission), (6000, 0));
}

//! Who runs next.

use tokio::time::sleep;
use tower_fair_admission::{
    Charge, Class, PartitionPolicy, Policy, ProfilePolicy, Reason, TenantPolicy, Ticket,
};

use crate::support::{Line, admission, count, roomy, secs};

fn in_class(class: Class) -> Ticket {
    Ticket::new(class.as_str()).class(class)
}

#[tokio::test(start_paused = true)]
async fn higher_classes_go_first() {
    let mut line = Line::blocked(roomy(1));
    for class in [Class::Default, Class::Bulk, Class::System, Class::Interactive] {
        line.send(1, in_class(class));
    }
    assert_eq!(line.serve(4), ["system", "interactive", "default", "bulk"]);
}

#[tokio::test(start_paused = true)]
async fn starved_classes_take_turns_at_one_dispatch_in_ten() {
    let mut line = Line::blocked(roomy(1));
    for class in [Class::Bulk, Class::Default, Class::Interactive, Class::System] {
        line.send(100, in_class(class));
    }
    sleep(secs(9.9)).await;
    assert_eq!(count(&line.serve(20), "system"), 20);
    sleep(secs(0.2)).await;
    let order = line.serve(60);
    let promoted: Vec<_> = order
        .iter()
        .enumerate()
        .filter(|(_, class)| *class != "system")
        .map(|(at, class)| (at, class.as_str()))
        .collect();
    assert_eq!(
        promoted,
        [
            (0, "interactive"),
            (10, "default"),
            (20, "bulk"),
            (30, "interactive"),
            (40, "default"),
            (50, "bulk")
        ]
    );
}

#[tokio::test(start_paused = true)]
async fn promotion_can_be_set_or_turned_off() {
    let never = std::time::Duration::MAX;
    for (policy, promoted) in [
        (roomy(1).promotion_share(0.25), 10),
        (roomy(1).promotion_share(0.0), 0),
        (roomy(1).class_starvation_threshold(Class::Bulk, never), 0),
    ] {
        let mut line = Line::blocked(policy);
        line.send(50, in_class(Class::Bulk));
        line.send(50, in_class(Class::Default));
        sleep(secs(11.0)).await;
        assert_eq!(count(&line.serve(40), "bulk"), promoted);
    }
}

#[tokio::test(start_paused = true)]
async fn the_profile_with_the_oldest_request_goes_next() {
    let mut line = Line::blocked(
        roomy(1).profile("a", ProfilePolicy::new()).profile("b", ProfilePolicy::new()),
    );
    let arrivals = ["b", "b", "a", "undeclared", "b", "a"];
    for profile in arrivals {
        line.send_as(profile, Ticket::new("acme").profile(profile));
    }
    assert_eq!(line.serve(6), arrivals);
}

#[tokio::test(start_paused = true)]
async fn a_cancellation_retires_its_profiles_newest_arrival() {
    let mut line = Line::blocked(roomy(1).profile("a", ProfilePolicy::new()));
    line.send_as("a-old", Ticket::new("acme").profile("a"));
    line.send_as("default", Ticket::new("acme"));
    line.send_as("a-new", Ticket::new("acme").profile("a"));
    line.drop_one("a-old");
    assert_eq!(line.serve(2), ["a-new", "default"]);
}

#[tokio::test(start_paused = true)]
async fn undeclared_profiles_share_debts_and_declared_ones_do_not() {
    for (second_profile, waits_for) in [("undeclared-too", 10), ("declared", 0)] {
        let mut line =
            Line::blocked(roomy(1).charge(Charge::Cost).profile("declared", ProfilePolicy::new()));
        line.send_as("spent", Ticket::new("acme").profile("undeclared").cost(1000));
        line.send_as("next", Ticket::new("acme").profile(second_profile));
        line.send(10, Ticket::new("rival").profile(second_profile));
        assert_eq!(line.serve(12).iter().position(|label| label == "next"), Some(1 + waits_for));
    }
}

#[tokio::test(start_paused = true)]
async fn one_tenants_requests_run_in_order_whatever_they_cost() {
    let mut line = Line::blocked(roomy(1).charge(Charge::Cost));
    let costs = ["900", "1", "50", "2"];
    for cost in costs {
        line.send_as(cost, Ticket::new("acme").cost(cost.parse().unwrap()));
    }
    assert_eq!(line.serve(4), costs);
}

/// How many of 100 grants go to `first` when both are backlogged.
fn share_of(policy: tower_fair_admission::PolicyBuilder, first: Ticket, second: Ticket) -> usize {
    let mut line = Line::blocked(policy);
    let label = first.tenant().to_owned();
    line.send(100, first);
    line.send(100, second);
    count(&line.serve(100), &label)
}

#[tokio::test(start_paused = true)]
async fn a_profiles_weight_beats_the_policys_which_beats_the_tickets() {
    let (ticket, rival) =
        (Ticket::new("acme").weight(9.0).profile("p"), Ticket::new("rival").profile("p"));
    let listed = roomy(1).tenant("acme", TenantPolicy::new().weight(3.0));
    let in_profile = listed.clone().profile("p", ProfilePolicy::new().tenant_weight("acme", 0.25));
    let named_only = roomy(1).tenant("acme", TenantPolicy::new());
    let shares = [roomy(1), listed, in_profile, named_only]
        .map(|policy| share_of(policy, ticket.clone(), rival.clone()));
    assert_eq!(shares, [90, 75, 20, 50]);
}

#[tokio::test(start_paused = true)]
async fn the_latest_ticket_sets_the_weight_of_the_whole_backlog() {
    let mut line = Line::blocked(roomy(1));
    line.send(100, Ticket::new("acme").weight(0.1));
    line.send(100, Ticket::new("rival"));
    line.send(1, Ticket::new("acme").weight(4.0));
    assert_eq!(count(&line.serve(100), "acme"), 80);
}

#[tokio::test(start_paused = true)]
async fn groups_take_their_weight_from_the_policy() {
    let (member, rival) =
        (Ticket::new("member").group("g").profile("p"), Ticket::new("rival").profile("p"));
    let declared = roomy(1).group("g", 3.0);
    let in_profile = declared.clone().profile("p", ProfilePolicy::new().group_weight("g", 4.0));
    let reassigned =
        declared.clone().group("h", 0.25).tenant("member", TenantPolicy::new().group("h"));
    let with_others = declared.clone().other_weight(3.0);
    let shares = [roomy(1), declared, in_profile, reassigned, with_others]
        .map(|policy| share_of(policy, member.clone(), rival.clone()));
    assert_eq!(shares, [50, 75, 80, 20, 50]);
}

#[tokio::test(start_paused = true)]
async fn with_other_weight_made_up_groups_gain_nothing_either() {
    let mut line = Line::blocked(roomy(1).other_weight(1.0).tenant("listed", TenantPolicy::new()));
    for n in 0..100 {
        line.send_as("minted", Ticket::new(format!("minted-{n}")).group(format!("group-{n}")));
        line.send(1, Ticket::new("listed").group(format!("group-{n}")));
    }
    assert!((49..=51).contains(&count(&line.serve(100), "listed")));
}

#[tokio::test(start_paused = true)]
async fn partitions_lend_nothing_and_unknown_names_go_to_the_default() {
    let policy = Policy::builder()
        .partition("a", PartitionPolicy::new(2))
        .partition("b", PartitionPolicy::new(2));
    for (policy, default, other) in
        [(policy.clone(), "a", "b"), (policy.default_partition("b"), "b", "a")]
    {
        let admission = admission(policy);
        let take = |ticket| admission.try_acquire(ticket);
        let _held =
            [take(Ticket::new("t")).unwrap(), take(Ticket::new("t").partition("unknown")).unwrap()];
        assert_eq!(take(Ticket::new("t").partition(default)).unwrap_err().partition(), default);
        assert!(take(Ticket::new("t").partition(other)).is_ok());
    }
}

#[test]
fn unknown_partitions_can_be_refused_unless_there_is_only_the_implicit_pool() {
    let strict = Policy::builder().refuse_unknown_partitions(true);
    let ticket = Ticket::new("t").partition("unknown");
    let mut line = Line::new(strict.clone().partition("a", PartitionPolicy::new(1)));
    assert_eq!(
        line.admission.try_acquire(ticket.clone()).unwrap_err().reason(),
        Reason::UnknownPartition
    );
    line.send(1, ticket.clone());
    line.expect_rejected(&[("t", Reason::UnknownPartition)]);
    assert!(admission(strict.capacity(1)).try_acquire(ticket).is_ok());
}

#[tokio::test(start_paused = true)]
async fn a_profile_banks_no_share_while_it_is_idle() {
    let profiles = ["busy", "late"];
    let policy = profiles.iter().fold(roomy(1), |it, name| it.profile(name, ProfilePolicy::new()));
    let mut line = Line::new(policy.share_profiles(true).queue_timeout(secs(999.0)));
    let ticket = |name| Ticket::new(name).profile(name);
    let serve = async |line: &mut Line| {
        let mut order = Vec::new();
        for _ in 0..100 {
            sleep(secs(0.1)).await;
            order.extend(line.serve(1));
        }
        count(&order, "late")
    };
    line.send(1, ticket("late"));
    line.send(300, ticket("busy"));
    serve(&mut line).await;
    line.send(100, ticket("late"));
    assert!((48..=52).contains(&serve(&mut line).await));
}

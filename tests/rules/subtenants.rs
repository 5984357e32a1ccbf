//! Subtenants: their order, their places, and what stays the tenant's.

use tower_fair_admission::{Override, Reason, Ticket};

use crate::support::{Line, policy};

fn send(line: &mut Line, count: usize, user: &str) {
    (0..count).for_each(|_| line.send_as(user, Ticket::new("acme").subtenant(user)));
}

#[tokio::test(start_paused = true)]
async fn subtenants_take_turns_and_tickets_without_one_count_as_one() {
    let mut line = Line::blocked(policy(1));
    line.send(3, Ticket::new("acme"));
    send(&mut line, 3, "script");
    send(&mut line, 1, "web");
    assert_eq!(line.serve(7), ["acme", "script", "web", "acme", "script", "acme", "script"]);
}

#[tokio::test(start_paused = true)]
async fn the_subtenant_with_the_most_waiting_gives_up_a_place() {
    for (policy, full) in [
        (policy(1).max_queued_requests_per_tenant(5), Reason::TenantQueueFull),
        (policy(1).queue_budget(5), Reason::QueueFull),
    ] {
        let mut line = Line::blocked(policy);
        send(&mut line, 5, "script");
        send(&mut line, 3, "web");
        line.expect_rejected(&[
            ("script", Reason::Displaced),
            ("script", Reason::Displaced),
            ("web", full),
        ]);
    }
    let mut line = Line::blocked(policy(1).queue_budget(8));
    send(&mut line, 7, "script");
    send(&mut line, 1, "web");
    line.send(1, Ticket::new("globex"));
    line.expect_rejected(&[("script", Reason::Displaced)]);
}

#[tokio::test(start_paused = true)]
async fn an_override_covers_every_subtenant() {
    let mut line = Line::new(policy(8));
    line.admission.set_override("acme", Override::throttle(1));
    ["a", "b", "c"].into_iter().for_each(|user| send(&mut line, 1, user));
    assert_eq!(line.running(), ["a"]);
    line.admission.set_override("acme", Override::block().evict_queued());
    send(&mut line, 1, "d");
    line.expect_rejected(&["b", "c", "d"].map(|user| (user, Reason::Blocked)));
}

#[tokio::test(start_paused = true)]
async fn the_snapshot_has_the_five_busiest_subtenants() {
    let mut line = Line::new(policy(2));
    (1..=7).rev().for_each(|count| send(&mut line, count, &format!("user-{count}")));
    let snapshot = line.admission.snapshot();
    let top = snapshot.partitions()[0].top_tenants()[0].top_subtenants();
    let top: Vec<_> = top.iter().map(|it| (it.name(), it.in_flight(), it.queued())).collect();
    assert_eq!(
        top,
        [("user-7", 2, 5), ("user-6", 0, 6), ("user-5", 0, 5), ("user-4", 0, 4), ("user-3", 0, 3)]
    );
}

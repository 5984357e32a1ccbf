//! Preemption and the idle timeout, for code that holds its own permits.

use std::pin::pin;

use tokio::time::{Instant, sleep};
use tower_fair_admission::{Class, Permit, Reason, Ticket};

use crate::support::{Line, Metrics, admission, counts, policy, poll_once, secs};

fn is_revoked(permit: &mut Permit) -> bool {
    poll_once(pin!(permit.revoked())).is_ready()
}

#[tokio::test(start_paused = true)]
async fn a_higher_class_takes_the_newest_slot_whose_response_has_not_begun() {
    let metrics = Metrics::install();
    let mut line = Line::new(policy(5).preemption(Class::Interactive));
    let mut held = ["old", "new", "responding", "guarded"]
        .map(|tenant| line.admission.try_acquire(Ticket::new(tenant).class(Class::Bulk)).unwrap());
    let mut adopted = line.admission.adopt(Ticket::new("adopted").class(Class::Bulk));
    held[2].progress();
    let _guard = held[3].meter().guard();

    line.send(1, Ticket::new("too low to preempt"));
    for revoked in
        [[false, true, false, false], [true, true, false, false], [true, true, false, false]]
    {
        line.send(1, Ticket::new("urgent").class(Class::Interactive));
        assert_eq!(held.each_mut().map(is_revoked), revoked);
    }
    assert_eq!((line.running().len(), is_revoked(&mut adopted)), (2, false));
    let [_, mut new, ..] = held;
    let rejection = new.revoked().await;
    assert_eq!((rejection.reason(), rejection.tenant()), (Reason::Preempted, "new"));
    assert_eq!(
        [metrics.sum("revoked_total", &["reason=preempted"]), metrics.sum("refunds_total", &[])],
        [2.0, 2.0]
    );

    // Its slot is another's now, so dropping it frees nothing.
    let before = counts(&line.admission);
    drop(new);
    assert_eq!(counts(&line.admission), before);
}

#[tokio::test(start_paused = true)]
async fn the_idle_time_starts_with_the_response_and_restarts_with_the_meter() {
    let admission = admission(policy(1).idle_timeout(secs(30.0)));
    let (mut permit, start) = (admission.try_acquire(Ticket::new("acme")).unwrap(), Instant::now());
    permit.meter().add(1);
    sleep(secs(100.0)).await;
    permit.progress();
    sleep(secs(20.0)).await;
    permit.meter().add(1);
    assert_eq!(permit.revoked().await.reason(), Reason::Idle);
    assert_eq!((start.elapsed(), counts(&admission)), (secs(150.0), (0, 0)));
}

#[tokio::test(start_paused = true)]
async fn the_idle_timeout_spares_a_guarded_slot() {
    let admission = admission(policy(1).idle_timeout(secs(30.0)));
    let mut permit = admission.try_acquire(Ticket::new("acme")).unwrap();
    permit.progress();
    let guard = permit.meter().guard();
    sleep(secs(100.0)).await;
    assert_eq!((counts(&admission), is_revoked(&mut permit)), ((1, 0), false));
    drop(guard);
    let unguarded = Instant::now();
    assert_eq!((permit.revoked().await.reason(), unguarded.elapsed()), (Reason::Idle, secs(30.0)));
}

#[tokio::test(start_paused = true)]
async fn a_new_policy_changes_the_idle_timeout_of_running_responses() {
    let (on, off) = (policy(1).idle_timeout(secs(30.0)), policy(1));
    let observing = on.clone().observe(true);
    for (before, after, revokes) in
        [(&off, &on, true), (&on, &off, false), (&on, &observing, false)]
    {
        let admission = admission(before.clone());
        let mut permit = admission.try_acquire(Ticket::new("acme")).unwrap();
        permit.progress();
        admission.reconfigure(after.clone().build().unwrap()).unwrap();
        sleep(secs(31.0)).await;
        assert_eq!(is_revoked(&mut permit), revokes);
    }
}

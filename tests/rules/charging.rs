//! What a request costs its tenant, measured by how long a rival then goes first.

use tokio::time::sleep;
use tower_fair_admission::{Charge, Permit, Ticket};

use crate::support::{Line, count, roomy, secs};

/// A line in which `acme` runs a request estimated at 1,000 and has another waiting, as has a
/// rival whose requests cost 10.
fn contest(charge: Charge) -> (Line, Permit) {
    let mut line = Line::blocked(roomy(1).charge(charge));
    let (estimate, rivals) = if charge == Charge::Cost { (1000, 10) } else { (1, 1) };
    line.send(2, Ticket::new("acme").cost(estimate));
    line.send(600, Ticket::new("rival").cost(rivals));
    drop(line.take());
    let (_, permit) = line.take();
    (line, permit)
}

/// How many of the rival's requests, each held for `hold` seconds, run before `acme`'s next.
async fn rivals_before_acme(line: &mut Line, hold: f64) -> usize {
    for served in 0.. {
        let (tenant, _permit) = line.take();
        if tenant == "acme" {
            return served;
        }
        sleep(secs(hold)).await;
    }
    unreachable!()
}

async fn charged(end: impl FnOnce(Permit)) -> usize {
    let (mut line, permit) = contest(Charge::Cost);
    end(permit);
    10 * rivals_before_acme(&mut line, 0.0).await
}

#[tokio::test(start_paused = true)]
async fn settling_replaces_the_estimate_once() {
    assert_eq!(charged(|permit| permit.settle(200)).await, 200);
    assert_eq!(charged(|permit| permit.settle(5000)).await, 5000);
    let twice = |permit: Permit| {
        permit.meter().settle(300);
        permit.meter().add(4000);
        permit.meter().refund();
        permit.settle(4000);
    };
    assert_eq!(charged(twice).await, 300);
}

#[tokio::test(start_paused = true)]
async fn hanging_up_costs_the_larger_of_the_estimate_and_the_meter() {
    assert_eq!(charged(drop).await, 1000);
    assert_eq!(charged(|permit| permit.meter().add(400)).await, 1000);
    assert_eq!(charged(|permit| (0..3).for_each(|_| permit.meter().add(700))).await, 2100);
}

#[tokio::test(start_paused = true)]
async fn settling_and_refunding_also_replace_what_was_metered() {
    let metered = |permit: Permit| {
        permit.meter().add(3000);
        permit
    };
    assert_eq!(charged(|permit| metered(permit).settle(200)).await, 200);
    // Level with its rival, it waits for one turn.
    assert_eq!(charged(|permit| metered(permit).refund()).await, 10);
    assert_eq!(charged(Permit::refund).await, 10);
}

#[tokio::test(start_paused = true)]
async fn provisional_and_metered_cost_count_while_the_request_runs() {
    for (metered, expected) in [(0, 100), (400, 100), (3000, 300)] {
        let mut line = Line::blocked(roomy(2).charge(Charge::Cost));
        line.send(2, Ticket::new("acme").cost(1000));
        line.send(600, Ticket::new("rival").cost(10));
        let (blocker, (_, stream)) = (line.take(), line.take());
        stream.meter().add(metered);
        drop(blocker);
        assert_eq!(rivals_before_acme(&mut line, 0.0).await, expected);
    }
}

#[tokio::test(start_paused = true)]
async fn slot_time_stays_charged_whatever_the_outcome() {
    for end in [drop, Permit::refund, |permit: Permit| permit.settle(1_000_000)] {
        let (mut line, permit) = contest(Charge::SlotTime);
        sleep(secs(20.0)).await;
        end(permit);
        assert_eq!(rivals_before_acme(&mut line, 1.0).await, 20);
    }
}

#[tokio::test(start_paused = true)]
async fn slot_time_is_multiplied_by_the_tickets_cost() {
    let mut line = Line::blocked(roomy(1));
    line.send(2, Ticket::new("acme").cost(5));
    line.send(100, Ticket::new("rival"));
    line.serve(1);
    sleep(secs(4.0)).await;
    drop(line.take());
    assert_eq!(rivals_before_acme(&mut line, 1.0).await, 20);
}

#[tokio::test(start_paused = true)]
async fn a_grant_that_was_never_collected_costs_nothing() {
    for charge in [Charge::SlotTime, Charge::Cost] {
        let mut line = Line::blocked(roomy(1).charge(charge));
        let uncollected = line.admission.acquire(Ticket::new("acme").cost(1000));
        line.send(1, Ticket::new("acme"));
        line.send(100, Ticket::new("rival"));
        drop(line.take());
        sleep(secs(20.0)).await;
        drop(uncollected);
        assert_eq!(rivals_before_acme(&mut line, 1.0).await, 1);
    }
}

#[tokio::test(start_paused = true)]
async fn service_taken_while_nobody_waited_is_no_debt() {
    for charge in [Charge::SlotTime, Charge::Cost] {
        let mut line = Line::new(roomy(1).charge(charge));
        for _ in 0..10 {
            let _permit = line.admission.try_acquire(Ticket::new("acme").cost(1000)).unwrap();
            sleep(secs(100.0)).await;
        }
        line.send(1, Ticket::new("blocker"));
        line.send(10, Ticket::new("rival"));
        line.send(10, Ticket::new("acme"));
        assert_eq!(count(&line.serve(10), "acme"), 5);
    }
}

#[tokio::test(start_paused = true)]
async fn debts_end_when_everyone_has_been_served() {
    let mut line = Line::blocked(roomy(1).charge(Charge::Cost));
    line.send(1, Ticket::new("acme").cost(1000));
    line.send(1, Ticket::new("rival"));
    line.serve(2);
    drop(line.take());

    line.send(1, Ticket::new("blocker"));
    line.send(10, Ticket::new("rival"));
    line.send(10, Ticket::new("acme"));
    assert_eq!(count(&line.serve(10), "acme"), 5);
}

#[tokio::test(start_paused = true)]
async fn a_newcomer_brings_an_allowance_of_about_six_requests() {
    for charge in [Charge::SlotTime, Charge::Cost] {
        let mut line = Line::blocked(roomy(1).charge(charge));
        line.send(300, Ticket::new("rival"));
        line.serve(200);
        line.send(50, Ticket::new("new"));
        let burst = line.serve(30).iter().take_while(|tenant| *tenant == "new").count();
        assert!((6..=8).contains(&burst), "{burst} under {charge:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn holding_an_inflated_estimate_banks_nothing() {
    let mut line = Line::new(roomy(2).charge(Charge::Cost));
    line.send(1, Ticket::new("acme").cost(1_000_000));
    let (_, inflated) = line.take();
    line.send(600, Ticket::new("rival"));
    line.serve(400);
    line.send(100, Ticket::new("acme"));
    inflated.refund();
    assert!(count(&line.serve(100), "acme") <= 55);
}

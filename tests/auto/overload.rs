//! `Admission::auto()` before backends that it is told nothing about. Each test is judged by its worst seed.

use tower_fair_admission::Policy;

use crate::backend::Discipline;
use crate::bed::Arrivals::{Closed, Open};
use crate::bed::{Fault, Outcome, Scenario, Traffic, Work};
use crate::misses::Misses;

#[test]
fn impatient_clients_keep_their_goodput() {
    let mut misses = Misses::default();
    for (runs_on, least) in [(false, 0.9), (true, 0.85)] {
        for (patience, tenants) in [0.5, 2.0].into_iter().flat_map(|p| [(p, 1), (p, 20), (p, 5000)])
        {
            for load in [1.2, 2.0, 5.0] {
                let traffic = Traffic::new(Open(160.0 * load), Work::usual(0.1));
                let traffic = traffic.tenants(tenants).patience(patience);
                let scenario = Scenario { runs_on, ..Scenario::pool(16, [traffic], 40.0..100.0) };
                let what = format!(
                    "load {load}, patience {patience}, {tenants} tenants, runs on {runs_on}"
                );
                misses.goodput(least, &what, &scenario);
            }
        }
    }
    misses.assert_none();
}

#[test]
fn stated_deadlines_keep_their_goodput() {
    let mut misses = Misses::default();
    for (slots, work, tenants) in [(16, 0.1, 20), (160, 1.0, 100_000), (4, 0.01, 1)] {
        let traffic = Traffic::new(Open(2.0 * slots as f64 / work), Work::usual(work));
        let traffic =
            Traffic { states_deadline: true, ..traffic.tenants(tenants).patience(10.0 * work) };
        let scenario = Scenario::pool(slots, [traffic], 200.0 * work..600.0 * work);
        misses.goodput(0.9, &format!("deadline before {slots} slots"), &scenario);
    }
    misses.assert_none();
}

#[test]
fn replicas_with_no_link_share_one_backend() {
    let mut misses = Misses::default();
    for (replicas, slots, work) in
        [(1, 32, 0.1), (3, 64, 0.1), (8, 32, 0.02), (8, 64, 0.1), (10, 32, 0.1), (10, 64, 0.05)]
    {
        let traffic = Traffic::new(Open(2.0 * slots as f64 / work), Work::usual(work));
        let scenario = Scenario { replicas, ..Scenario::pool(slots, [traffic], 60.0..90.0) };
        let what = format!("{replicas} replicas before {slots} slots");
        let runs = Misses::runs(|seed| scenario.run_auto(seed));
        misses.at_least(0.9, &what, |seed| scenario.goodput(&runs[&seed]));
        misses.at_most(2.0, &format!("{what}, slowdown"), |seed| runs[&seed][0].slowdown());
        let alone = Scenario { window: 80.0..90.0, ..scenario.fault(60.0, Fault::OneReplica) };
        misses.goodput(0.85, &format!("{what}, then one"), &alone);
    }
    misses.assert_none();
}

#[test]
fn a_mix_of_quick_and_slow_requests_is_no_overload() {
    let mut misses = Misses::default();
    let two_tenants = vec![
        Traffic::new(Closed(50), Work::usual(0.5)).tenants(1),
        Traffic::new(Open(100.0), Work::usual(0.005)).tenants(1),
    ];
    let one_tenant = vec![Traffic::new(Closed(50), Work::Mixed(0.005, 0.5, 0.5)).tenants(1)];
    for (what, traffic) in [("two tenants", two_tenants), ("one tenant", one_tenant)] {
        let scenario = Scenario::pool(64, traffic, 10.0..70.0);
        misses.at_least(85.0, &format!("slow requests a second of {what}"), |seed| {
            scenario.run_auto(seed)[0].works.iter().filter(|&&work| work > 0.05).count() as f64
                / 60.0
        });
    }
    misses.assert_none();
}

#[test]
fn a_mix_of_quick_and_slow_requests_fills_an_overloaded_backend() {
    let mut misses = Misses::default();
    for (slots, part, discipline) in
        [(32, 0.1, Discipline::Pool), (32, 0.5, Discipline::Pool), (8, 0.1, Discipline::Shared)]
    {
        let work = Work::Mixed(0.005, 0.5, part);
        let traffic = Traffic::new(Open(2.0 * slots as f64 / work.mean()), work).tenants(1);
        let scenario = Scenario { discipline, ..Scenario::pool(slots, [traffic], 30.0..90.0) };
        misses.goodput(0.85, &format!("mixed {part} in {discipline:?}"), &scenario);
    }
    misses.assert_none();
}

#[test]
fn a_healthy_start_rejects_nothing_and_hardly_waits() {
    let mut misses = Misses::default();
    for (slots, work, rate, sigma) in [
        (200, 2.0, 50.0, 0.3),
        (200, 2.0, 50.0, 0.05),
        (20, 0.2, 50.0, 1.0),
        (2000, 0.2, 5000.0, 0.3),
    ] {
        let traffic = Traffic::new(Open(rate), Work::Lognormal(work, sigma));
        let scenario = Scenario::pool(slots, [traffic], 0.0..40.0 * work);
        let what = format!("healthy {slots} slots, sigma {sigma}");
        misses.at_least(1.0, &what, |seed| scenario.run_auto(seed)[0].served());
        misses.at_most(2.0, &format!("{what}, p99"), |seed| {
            scenario.run_auto(seed)[0].latency(0.99) / scenario.run_unlimited(seed)[0].latency(0.99)
        });
    }
    misses.assert_none();
}

#[test]
fn a_dead_dependency_does_not_hold_up_the_rest() {
    let mut misses = Misses::default();
    for (rate, wait) in [(10.0, 1.0), (100.0, 1.0), (10.0, 10.0), (1000.0, 0.002)] {
        let traffic = [
            Traffic::new(Open(190.0), Work::usual(0.05)).patience(1.0),
            Traffic::new(Open(rate), Work::Dead(wait)).active(30.0..1e8),
        ];
        let scenario = Scenario::pool(64, traffic, 30.0..90.0);
        misses.at_least(0.99, &format!("beside {rate} dead a second, of {wait} s"), |seed| {
            scenario.run_auto(seed)[0].served()
        });
    }
    misses.assert_none();
}

#[test]
fn a_flood_that_was_observed_is_soon_limited_once_enforced() {
    let mut misses = Misses::default();
    for discipline in [Discipline::Pool, Discipline::Shared] {
        let traffic = [
            Traffic::new(Open(5.0), Work::usual(0.1)).tenants(5),
            Traffic::new(Closed(200), Work::usual(0.1)).tenants(1),
        ];
        let scenario = Scenario { discipline, ..Scenario::pool(16, traffic, 70.0..90.0) };
        let scenario = scenario.fault(60.0, Fault::Enforce);
        let run = |seed| scenario.run(Policy::auto().observe(true), seed);
        misses.at_most(0.2, &format!("quiet latency in {discipline:?}"), |seed| {
            run(seed)[0].latency(0.5)
        });
        misses.at_least(0.9, &format!("once enforced in {discipline:?}"), |seed| {
            scenario.goodput(&run(seed))
        });
    }
    misses.assert_none();
}

#[test]
fn it_follows_any_backend_from_64_slots_to_16_and_back() {
    let mut misses = Misses::default();
    for (discipline, work, sigma, least) in [
        (Discipline::Pool, 0.02, 0.0, 0.97),
        (Discipline::Pool, 2.0, 0.5, 0.96),
        (Discipline::Pool, 0.02, 1.0, 0.93),
        (Discipline::Shared, 0.02, 0.3, 0.96),
        (Discipline::Thrashing, 0.02, 0.3, 0.88),
    ] {
        let traffic = Traffic::new(Closed(500), Work::Lognormal(work, sigma));
        let steps = [(600.0 * work, Fault::Slots(16)), (1200.0 * work, Fault::Slots(64))];
        for (phase, slots) in [64.0, 16.0, 64.0].into_iter().enumerate() {
            let start = 600.0 * work * phase as f64;
            // The backlog of a start into a flood drains slowly from a backend that thrashes.
            let is_slow = discipline == Discipline::Thrashing && phase == 0;
            let window = start + if is_slow { 300.0 } else { 150.0 } * work..start + 600.0 * work;
            let faults = steps[..phase].to_vec();
            let scenario =
                Scenario { discipline, faults, ..Scenario::pool(64, [traffic.clone()], window) };
            let what = format!("{discipline:?} of {work} s, sigma {sigma}, phase {phase}");
            let policy = Policy::auto().queue_timeout(std::time::Duration::MAX);
            let runs = Misses::runs(|seed| scenario.run(policy.clone(), seed));
            misses.at_least(least, &what, |seed| scenario.goodput(&runs[&seed]) * 64.0 / slots);
            misses.at_most(1.5, &format!("{what}, slowdown"), |seed| {
                Outcome::total(&runs[&seed]).slowdown()
            });
        }
    }
    misses.assert_none();
}

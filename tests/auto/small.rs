//! A server with a few workers and one queue, as under gunicorn. It has seen few slow requests when one tenant
//! floods it with them, and a dozen of those are many seconds of work.

use fastrand::Rng;

use crate::bed::Arrivals::Open;
use crate::bed::{Scenario, Traffic, Work};
use crate::support::{between, seeds};

const FLOOD_SECONDS: f64 = 30.0;

/// The part of the quick requests that is answered within a second, from the flood's first moment.
fn served_in_time(seed: u64) -> f64 {
    let mut rng = Rng::with_seed(seed);
    let mut draw = |least, most| between(&mut rng, least, most);
    let (workers, onset, slow) = (draw(2.0, 9.0).floor(), draw(8.0, 80.0), draw(0.2, 2.0));
    let quick =
        Traffic::new(Open(draw(8.0, 40.0)), Work::usual(draw(0.003, 0.02))).to("/items/{}", 0);
    let searches =
        |load: f64| Traffic::new(Open(load * workers / slow), Work::usual(slow)).to("/search", 0);
    let flood = searches(draw(1.5, 6.0)).tenants(1).patience(draw(3.0, 60.0)).active(onset..1e8);
    let quick = quick.patience(3.0);
    // Every two seconds, one tenant loads a page of about six requests.
    let page = |n| {
        let at = 2.0 * f64::from(n);
        Traffic {
            arrivals: Open(600.0),
            population: Some("pages"),
            ..quick.clone().tenants(1).active(at..at + 0.01)
        }
    };
    let traffic =
        [quick.clone(), searches(0.04).patience(5.0), flood].into_iter().chain((0..55).map(page));
    let scenario = Scenario::pool(workers as usize, traffic, onset..onset + FLOOD_SECONDS);
    let scenario = Scenario { runs_on: true, ..scenario };
    let quick = &scenario.run_auto(seed)[0];
    let in_time = quick.latencies.iter().filter(|&&latency| latency <= 1.0).count();
    let part = in_time as f64 / (quick.latencies.len() + quick.rejected + quick.hung_up) as f64;
    print!(
        "{:.0}/s {:.1?} {:.1?} ",
        quick.judged as f64 / 30.0,
        scenario.traffic[2].arrivals,
        scenario.traffic[2].patience
    );
    println!(
        "seed {seed}: {workers} workers, searches of {slow:.2} s from {onset:.0} s: {part:.3}"
    );
    part
}

#[test]
fn quick_requests_are_served_from_the_start_of_a_flood() {
    let mut parts = Vec::from_iter(seeds(40).map(served_in_time));
    parts.sort_by(f64::total_cmp);
    let [worst, tenth, median] = [0, parts.len() / 10, parts.len() / 2].map(|rank| parts[rank]);
    println!("worst {worst:.3}, 10th percentile {tenth:.3}, median {median:.3}");
    assert!(tenth >= 0.95 && worst >= 0.8);
}

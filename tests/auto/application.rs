//! `Admission::auto()` before a random application: three routes on a database that is 30% busy, one on the
//! processor, one that calls a partner, and long polls. After a calm spell, something happens.
//!
//! The figure is the part of the innocent requests that is on time, on the worst route. `SEEDS` says how
//! many applications each incident meets, and `FIRST_SEED` which.

use fastrand::Rng;

use crate::backend::Discipline;
use crate::bed::Arrivals::{Closed, Open};
use crate::bed::{Fault, Outcome, Scenario, Traffic, Work};
use crate::support::{between, seeds};

const ONSET: f64 = 40.0;
const END: f64 = 100.0;

const DATABASE: usize = 0;
const PROCESSOR: usize = 1;
const PARTNER: usize = 2;
const NOTHING: usize = 3;

const LOOKUP: usize = 0;
const LIST: usize = 1;
const REPORT: usize = 2;
const THUMBNAIL: usize = 3;
const PAYMENT: usize = 4;
const POLL: usize = 5;

/// A scenario, and which of its traffic should not suffer.
struct Application {
    scenario: Scenario,
    innocent: Vec<usize>,
    rng: Rng,
    pool: f64,
    /// How many times the capacity a flood asks for.
    excess: f64,
}

impl Application {
    fn new(seed: u64) -> Self {
        let mut rng = Rng::with_seed(seed);
        let mut draw = |least, most| between(&mut rng, least, most);
        let (pool, cores, tenants) =
            (draw(8.0, 48.0).floor(), draw(4.0, 16.0).floor(), draw(20.0, 500.0));
        let (patience, excess) = (draw(3.0, 30.0), draw(1.5, 4.0));
        // Each route's path, backend, mean work and usual load.
        let routes = [
            ("/api/items/{}", DATABASE, draw(0.004, 0.012), 0.06 * pool),
            ("/api/orders?page={}", DATABASE, draw(0.02, 0.06), 0.12 * pool),
            ("/api/accounts/{}/report", DATABASE, draw(0.3, 1.5), 0.12 * pool),
            ("/api/thumbnails/{}", PROCESSOR, draw(0.02, 0.06), 0.25 * cores),
            ("/api/payments", PARTNER, draw(0.15, 0.6), draw(2.0, 30.0)),
            ("/api/events", NOTHING, draw(8.0, 20.0), draw(1.0, 300.0)),
        ];
        let traffic = routes.map(|(path, backend, mean, load)| {
            let sigma = if backend == NOTHING { 0.2 } else { draw(0.2, 0.8) };
            let traffic = Traffic::new(Open(load / mean), Work::Lognormal(mean, sigma));
            let traffic = traffic.to(path, backend).tenants(tenants as usize);
            Traffic { population: Some("user"), ..traffic.patience(patience.max(8.0 * mean)) }
        });
        let unbounded = (Discipline::Pool, usize::MAX);
        let scenario = Scenario {
            others: vec![(Discipline::Shared, cores as usize), unbounded, unbounded],
            runs_on: rng.u8(..3) == 0,
            ..Scenario::pool(pool as usize, traffic, ONSET + 3.0..END)
        };
        Self { scenario, innocent: (0..routes.len()).collect(), rng, pool, excess }
    }

    /// Traffic like a route's, from one tenant of its own, from the onset.
    fn more(&self, route: usize, arrivals: crate::bed::Arrivals) -> Traffic {
        let usual = self.scenario.traffic[route].clone();
        Traffic { arrivals, population: None, ..usual.tenants(1).active(ONSET..END) }
    }

    /// Traffic that asks for several times these slots, in an open loop or a closed one.
    fn flood(&mut self, route: usize, slots: f64) -> Traffic {
        let (mean, load) = (self.scenario.traffic[route].work.mean(), self.excess * slots);
        if mean > 0.1 {
            // Slow requests that have begun take this long to drain.
            self.scenario.window.start = ONSET + 10.0;
        }
        let is_open = self.rng.bool();
        self.more(route, if is_open { Open(load / mean) } else { Closed((3.0 * load) as usize) })
    }

    fn add(&mut self, traffic: Traffic) {
        self.scenario.traffic.push(traffic);
    }

    fn add_flood(&mut self, route: usize) {
        let flood = self.flood(route, self.pool);
        self.add(flood);
    }

    fn add_innocent(&mut self, traffic: Traffic) {
        self.innocent.push(self.scenario.traffic.len());
        self.add(traffic);
    }

    fn slow_down(&mut self, backend: usize, speed: f64) {
        self.scenario.faults.push((ONSET, Fault::SpeedOf(backend, speed)));
    }

    /// Nothing can keep these routes on time.
    fn give_up(&mut self, routes: &[usize]) {
        self.innocent.retain(|route| !routes.contains(route));
    }

    fn on_time(&self, outcomes: &[Outcome]) -> f64 {
        let judged =
            self.innocent.iter().map(|&source| &outcomes[source]).filter(|it| it.judged >= 20);
        judged.map(Outcome::on_time).fold(1.0, f64::min)
    }
}

fn applications(incident: fn(&mut Application)) -> impl Iterator<Item = (u64, Application)> {
    let first = std::env::var("FIRST_SEED").map_or(0, |seed| seed.parse().unwrap());
    seeds(3).map(move |seed| {
        let mut application = Application::new(first + seed);
        incident(&mut application);
        (first + seed, application)
    })
}

/// The worst figure, the 20th percentile and the median, which it also prints.
fn spread(what: &str, mut figures: Vec<(f64, u64)>) -> [f64; 3] {
    figures.sort_by(|a, b| a.0.total_cmp(&b.0));
    let spread = [0, figures.len() / 5, figures.len() / 2].map(|rank| figures[rank].0);
    let name = std::thread::current().name().unwrap_or_default().to_owned();
    println!(
        "{name}, {what}: {:.1?}, the worst at seed {}",
        spread.map(|it| 100.0 * it),
        figures[0].1
    );
    spread
}

/// Asserts that the innocent fare as well as without the layer, but for these margins in the worst
/// application and at the 20th percentile. Returns each run's outcomes.
fn assert_no_harm(margins: [f64; 2], incident: fn(&mut Application)) -> Vec<Vec<Outcome>> {
    let run = |(seed, it): (u64, Application)| {
        let (auto, free) = (it.scenario.run_auto(seed), it.scenario.run_unlimited(seed));
        ((it.on_time(&auto) - it.on_time(&free), seed), auto)
    };
    let (gains, outcomes) = applications(incident).map(run).unzip();
    let [worst, low, _] = spread("on time, less that with no limit", gains);
    assert!(worst >= -margins[0] && low >= -margins[1]);
    outcomes
}

fn assert_healthy(incident: fn(&mut Application)) {
    for outcomes in assert_no_harm([0.01, 0.01], incident) {
        assert_eq!(Outcome::total(&outcomes).rejected, 0);
    }
}

fn assert_protected(least_goodput: f64, incident: fn(&mut Application)) {
    let run = |(seed, it): (u64, Application)| {
        let outcomes = it.scenario.run_auto(seed);
        ((it.on_time(&outcomes), seed), (it.scenario.goodput(&outcomes), seed))
    };
    let (on_time, goodput): (Vec<_>, Vec<_>) = applications(incident).map(run).unzip();
    // The 20th percentile of a few seeds is their worst.
    let has_percentiles = on_time.len() >= 10;
    let ([worst, low, median], [.., goodput]) =
        (spread("on time", on_time), spread("goodput", goodput));
    assert!(worst >= 0.75 && goodput >= least_goodput - if has_percentiles { 0.0 } else { 0.1 });
    assert!(!has_percentiles || low >= 0.95 && median >= 0.985);
}

#[test]
fn calm() {
    for outcomes in assert_no_harm([0.0, 0.0], |_| {}) {
        assert!(outcomes[0].episodes.is_empty(), "{}", outcomes[0].episodes[0]);
    }
}

#[test]
fn a_batch_job_that_fits() {
    assert_healthy(|it| it.add_innocent(it.more(REPORT, Closed((0.3 * it.pool) as usize))));
}

#[test]
fn many_polls() {
    assert_healthy(|it| {
        let polls = between(&mut it.rng, 300.0, 2000.0) as usize;
        it.add_innocent(it.more(POLL, Closed(polls)));
    });
}

#[test]
fn twice_the_traffic_that_still_fits() {
    assert_healthy(|it| {
        for route in [LOOKUP, LIST, THUMBNAIL, PAYMENT, POLL] {
            it.add_innocent(it.scenario.traffic[route].clone().active(ONSET..END));
        }
    });
}

#[test]
fn bursts_of_a_dashboard() {
    assert_no_harm([0.1, 0.02], |it| {
        for at in (0..END as u32).step_by(5).map(f64::from) {
            it.add_innocent(it.more(LOOKUP, Closed(3 * it.pool as usize)).active(at..at + 0.002));
        }
    });
}

#[test]
fn a_deploy_that_halves_the_speed() {
    assert_no_harm([0.1, 0.02], |it| {
        [DATABASE, PROCESSOR].into_iter().for_each(|backend| it.slow_down(backend, 0.5))
    });
}

#[test]
fn a_slow_partner() {
    assert_no_harm([0.1, 0.02], |it| {
        let Traffic { work, patience, .. } = it.scenario.traffic[PAYMENT];
        it.slow_down(PARTNER, (5.0 * work.mean() / patience.unwrap()).max(0.1));
    });
}

#[test]
fn calm_after_the_storm() {
    for outcomes in assert_no_harm([0.01, 0.01], |it| {
        let flood = it.flood(REPORT, it.pool).active(ONSET - 20.0..ONSET);
        it.add(flood);
        it.add_innocent(
            it.more(REPORT, Closed((0.3 * it.pool) as usize)).active(ONSET + 40.0..END),
        );
        it.scenario.window.start = ONSET + 40.0;
    }) {
        assert_eq!(Outcome::total(&outcomes).rejected, 0);
        assert!(outcomes[0].episodes.last().is_some_and(|episode| !episode.is_ongoing()));
    }
}

#[test]
fn a_flood_of_cheap_requests() {
    assert_protected(0.85, |it| {
        it.add_flood(LOOKUP);
        it.scenario.window.end = ONSET + 15.0;
    });
}

#[test]
fn slow_reports() {
    assert_protected(0.85, |it| it.add_flood(REPORT));
}

#[test]
fn heavy_queries_on_a_quick_route() {
    assert_protected(0.8, |it| {
        let flood = Traffic { path: it.scenario.traffic[LIST].path, ..it.flood(REPORT, it.pool) };
        it.add(flood);
    });
}

#[test]
fn polls_and_reports() {
    assert_protected(0.85, |it| {
        it.add_flood(REPORT);
        it.add_innocent(it.more(POLL, Closed(1000)).active(ONSET - 20.0..END));
    });
}

#[test]
fn polls_that_begin_with_the_flood() {
    assert_protected(0.8, |it| {
        it.add_flood(REPORT);
        it.add_innocent(it.more(POLL, Closed(300)));
    });
}

#[test]
fn a_database_that_thrashes() {
    assert_protected(0.85, |it| {
        it.add_flood(REPORT);
        it.scenario.discipline = Discipline::Thrashing;
    });
}

#[test]
fn a_cold_start_into_a_flood() {
    assert_protected(0.85, |it| {
        let flood = it.flood(LIST, it.pool).active(0.0..END);
        it.add(flood);
    });
}

#[test]
fn replicas_with_no_link() {
    assert_protected(0.85, |it| {
        it.add_flood(LIST);
        it.scenario.replicas = it.rng.usize(3..=10);
    });
}

#[test]
fn a_surge_of_everyone() {
    assert_protected(0.85, |it| {
        for route in [LOOKUP, LIST, REPORT] {
            let usual = it.scenario.traffic[route].clone();
            let Open(rate) = usual.arrivals else { unreachable!() };
            it.add(Traffic { arrivals: Open(3.0 * it.excess * rate), ..usual.active(ONSET..END) });
        }
        it.give_up(&[LOOKUP, LIST, REPORT]);
    });
}

#[test]
fn a_slow_database() {
    assert_protected(0.8, |it| {
        it.slow_down(DATABASE, 0.3 / it.excess);
        it.give_up(&[LOOKUP, LIST, REPORT]);
    });
}

#[test]
fn one_tenant_has_all_traffic() {
    assert_protected(0.85, |it| {
        let flood = Traffic { population: Some("user"), ..it.flood(LIST, it.pool) };
        it.add(flood);
        it.scenario.traffic.iter_mut().for_each(|traffic| traffic.tenants = 1);
        it.give_up(&[LOOKUP, LIST, REPORT]);
    });
}

#[test]
fn a_crowd() {
    assert_protected(0.85, |it| {
        let rate = it.excess * it.pool / it.scenario.traffic[LIST].work.mean();
        it.add(it.more(LIST, Open(rate)).tenants(300));
        it.give_up(&[LIST]);
    });
}

#[test]
fn a_flood_of_the_processor() {
    assert_protected(0.0, |it| {
        let flood = it.flood(THUMBNAIL, it.scenario.others[0].1 as f64);
        it.add(flood);
    });
}

#[test]
fn several_culprits() {
    assert_protected(0.8, |it| {
        let (reports, lists) = (it.flood(REPORT, it.pool), it.flood(LIST, it.pool / 2.0));
        it.add(reports.tenants(4));
        it.add(lists.tenants(2));
    });
}

#[test]
fn two_incidents_at_once() {
    assert_protected(0.6, |it| {
        it.add_flood(REPORT);
        let flood = it.flood(THUMBNAIL, it.scenario.others[0].1 as f64);
        it.add(flood);
    });
}

#[test]
fn a_second_incident_during_the_first() {
    // Two limits take turns to rise, so each leaves much of its resource idle.
    assert_protected(0.35, |it| {
        let flood = it.flood(THUMBNAIL, it.scenario.others[0].1 as f64).active(ONSET - 15.0..END);
        it.add(flood);
        it.add_flood(REPORT);
    });
}

#[test]
fn a_slow_build_up() {
    assert_protected(0.6, |it| {
        // One more client every few seconds, until there are three for each connection.
        let clients = 3 * it.pool as usize;
        for client in 0..clients {
            let from = ONSET + 200.0 * client as f64 / clients as f64;
            it.add(Traffic {
                population: Some("hog"),
                ..it.more(REPORT, Closed(1)).active(from..1e8)
            });
        }
        it.scenario.window = ONSET + 150.0..ONSET + 210.0;
    });
}

#[test]
fn a_flood_that_comes_and_goes() {
    assert_protected(0.0, |it| {
        let flood = it.flood(LIST, it.pool);
        for from in (ONSET as u32..END as u32).step_by(20).map(f64::from) {
            it.add(flood.clone().active(from..from + 10.0));
        }
    });
}

//! What the operator is told when routes are limited, or would have been.

use std::time::SystemTime;

use tower_fair_admission::{Episode, Policy};

use crate::bed::Arrivals::{Closed, Open};
use crate::bed::{Outcome, Scenario, Traffic, Work};
use crate::support::{Log, Metrics, seeds};

/// Lookups on a pool of 16, and reports that the tenant `2-0` floods from the 20th to the 50th second.
fn flood(end: f64) -> Scenario {
    let traffic = [
        Traffic::new(Open(100.0), Work::usual(0.005)).to("/items/{}", 0),
        Traffic::new(Open(2.0), Work::usual(0.5)).to("/reports/{}", 0),
        Traffic::new(Open(80.0), Work::usual(0.5))
            .to("/reports/{}", 0)
            .tenants(1)
            .active(20.0..50.0),
    ];
    Scenario::pool(16, traffic.map(|traffic| traffic.patience(5.0)), 0.0..end)
}

#[track_caller]
fn the_episode(outcomes: &[Outcome]) -> &Episode {
    let [episode] = &outcomes[0].episodes[..] else { panic!("{:#?}", outcomes[0].episodes) };
    let [route] = episode.routes() else { panic!("{episode}") };
    assert_eq!((route.name(), episode.tenants().next()), ("GET /reports/{id}", Some("2-0")));
    assert!(route.usual_in_flight() < 4.0 && route.in_flight() > 12, "{episode}");
    assert!((0.4..0.6).contains(&route.usual_latency().unwrap().as_secs_f64()), "{episode}");
    episode
}

#[test]
fn an_episode_says_when_which_route_and_who() {
    for seed in seeds(3) {
        let outcomes = flood(80.0).run_auto(seed);
        let episode = the_episode(&outcomes);
        assert!(episode.is_enforced() && !episode.is_ongoing());
        let (age, lasted) =
            (SystemTime::now().duration_since(episode.started()).unwrap(), episode.duration());
        assert!(
            (58.0..62.0).contains(&age.as_secs_f64())
                && (29.0..42.0).contains(&lasted.as_secs_f64())
        );
        assert!((8..=20).contains(&episode.routes()[0].limit().unwrap()), "{episode}");
        assert_eq!(episode.rejected() as usize, Outcome::total(&outcomes).rejected);
        assert!(episode.rejected() > 0 && episode.delayed() > 2000, "{episode}");
        let text = episode.to_string();
        assert!(text.starts_with(r#""GET /reports/{id}" was limited to "#), "{text}");
        let share =
            text.split(r#"The tenant "2-0" held "#).nth(1).and_then(|it| it.split('%').next());
        assert!(share.unwrap().parse::<u8>().unwrap() > 80, "{text}");
    }
}

#[test]
fn an_episode_is_logged_at_its_start_and_end_and_has_metrics() {
    for (end, is_limiting) in [(40.0, 1.0), (80.0, 0.0)] {
        let (log, metrics) = (Log::of_this_thread(), Metrics::install());
        flood(end).run_auto(0);
        assert_eq!((log.lines_with(&["WARN"]), log.lines_with(&["WARN", "/reports/{id}"])), (1, 1));
        assert_eq!(log.lines_with(&["INFO", "no route is limited"]) as f64, 1.0 - is_limiting);
        assert_eq!(log.lines_with(&["WARN", "2-0"]) + log.lines_with(&["INFO", "2-0"]), 0);
        assert_eq!(metrics.sum("episodes_total", &["mode=enforce"]), 1.0);
        assert_eq!(metrics.sum("limiting", &[]), is_limiting);
        assert!(!metrics.text().contains("reports"));
        metrics.assert_documented();
    }
}

#[test]
fn observe_mode_records_what_it_would_have_limited() {
    for seed in seeds(3) {
        let (log, metrics, scenario) = (Log::of_this_thread(), Metrics::install(), flood(90.0));
        let outcomes = scenario.run(Policy::auto().observe(true), seed);
        let episode = the_episode(&outcomes);
        assert!(
            !episode.is_enforced() && !episode.is_ongoing() && episode.delayed() > 2000,
            "{episode}"
        );
        assert!(episode.to_string().contains("would have been limited"));
        assert_eq!(log.lines_with(&["WARN", "observe mode"]), 1);
        assert_eq!(metrics.sum("episodes_total", &["mode=observe"]), 1.0);
        let total = Outcome::total(&outcomes);
        assert!(total.rejected == 0 && outcomes.iter().all(|it| it.longest_wait < 0.002));
        assert!(total.hung_up > 1000, "the flood did no harm");
    }
}

#[test]
fn a_healthy_burst_is_no_episode() {
    for (observe, seed) in seeds(3).flat_map(|seed| [(false, seed), (true, seed)]) {
        let usual = Traffic::new(Open(100.0), Work::usual(0.02));
        let burst = Traffic::new(Closed(300), Work::usual(0.02)).tenants(1).active(20.0..22.0);
        let outcomes = Scenario::pool(500, [usual, burst], 0.0..40.0)
            .run(Policy::auto().observe(observe), seed);
        assert!(outcomes[0].episodes.is_empty() && Outcome::total(&outcomes).rejected == 0);
        assert_eq!(outcomes[1].longest_wait > 0.005, !observe, "only enforcing paces");
    }
}

#[test]
fn only_the_last_few_episodes_are_kept_the_newest_first() {
    let mut scenario = flood(420.0);
    let floods = scenario.traffic.pop().unwrap();
    scenario.traffic.extend(
        (0..10).map(|n| 20.0 + 40.0 * f64::from(n)).map(|at| floods.clone().active(at..at + 8.0)),
    );
    let episodes = &scenario.run_auto(0)[0].episodes;
    let culprits = Vec::from_iter(episodes.iter().map(|episode| episode.tenants().next().unwrap()));
    assert_eq!(culprits, ["11-0", "10-0", "9-0", "8-0", "7-0", "6-0", "5-0", "4-0"]);
}

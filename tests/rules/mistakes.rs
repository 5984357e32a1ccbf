//! Mistakes in a set-up are counted or logged, and do not pass in silence.

use tower_fair_admission::{Override, TenantPolicy, Ticket};

use crate::support::{Log, Metrics, admission, policy};

#[test]
fn an_undeclared_tier_is_counted_and_logged_once() {
    let (metrics, log) = (Metrics::install(), Log::of_this_thread());
    let admission = admission(policy(8).tier("pro", TenantPolicy::new().weight(10.0)));
    for (tenant, tier) in [("a", "pro"), ("a", "Pro"), ("a", "Pro"), ("b", "gold\nINFO")] {
        drop(admission.try_acquire(Ticket::new(tenant).tier(tier)));
    }
    assert_eq!(log.lines_with(&["WARN", "tier", "\"Pro\""]), 1);
    assert_eq!(log.lines_with(&["WARN"]), 1);
    assert_eq!(metrics.sum("unknown_tier_total", &[]), 3.0);
}

#[test]
fn a_name_that_differs_only_in_case_is_logged_once() {
    let log = Log::of_this_thread();
    let admission = admission(policy(8).tenant("Acme", TenantPolicy::new()));
    let send = |tenant| drop(admission.try_acquire(Ticket::new(tenant)));
    let warnings = || log.lines_with(&["WARN", "only in case"]);
    ["Acme", "other", "scraper"].into_iter().for_each(send);
    assert_eq!(warnings(), 0);
    ["acme", "acme"].into_iter().for_each(send);
    assert_eq!((warnings(), log.lines_with(&["DEBUG", "\"Acme\"", "\"acme\""])), (1, 1));

    admission.remove_override("OTHER");
    assert_eq!(warnings(), 1);
    admission.set_override("Scraper", Override::block());
    assert_eq!(warnings(), 2);
    admission.set_override("MÜLLER", Override::block());
    send("müller");
    assert_eq!(warnings(), 3);
}

#[test]
fn an_override_in_observe_mode_is_logged_and_shown_as_not_enforced() {
    let (log, admission) = (Log::of_this_thread(), admission(policy(8).observe(true)));
    let is_enforced = || admission.snapshot().overrides()[0].is_enforced();
    admission.set_override("scraper", Override::block());
    assert!(admission.try_acquire(Ticket::new("scraper")).is_ok());
    assert_eq!((is_enforced(), log.lines_with(&["WARN", "not enforced"])), (false, 1));

    admission.reconfigure(policy(8).build().unwrap()).unwrap();
    assert_eq!((is_enforced(), log.lines_with(&["WARN"])), (true, 1));
    admission.reconfigure(policy(8).observe(true).build().unwrap()).unwrap();
    assert_eq!((is_enforced(), log.lines_with(&["WARN", "not enforced"])), (false, 2));
}

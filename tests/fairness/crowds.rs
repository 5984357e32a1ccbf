//! Headroom, displacement and preemption, with more busy tenants than slots or places.

use tower_fair_admission::{Class, PolicyBuilder, TenantPolicy, Ticket};

use crate::support::{policy, seeds};
use crate::workload::{Source, admitted, run_seeded, slots};

const HOLD: f64 = 0.1;

fn busy(ticket: Ticket, clients: usize) -> Source {
    Source::busy(ticket).clients(clients).hold(HOLD)
}

fn crowd(size: usize, source: impl Fn(Ticket) -> Source) -> impl Iterator<Item = Source> {
    (0..size).map(move |n| source(Ticket::new(format!("crowd-{n}"))))
}

#[test]
fn headroom_does_not_cancel_classes() {
    for (class, preemption) in [(Class::Interactive, None), (Class::System, Some(Class::System))] {
        for (seed, (capacity, headroom, clients, rivals)) in
            seeds(1).flat_map(|seed| [(seed, (64, 4, 27, 100)), (seed, (8, 2, 5, 300))])
        {
            let policy = policy(capacity).headroom(headroom).preemption(preemption);
            let urgent = busy(Ticket::new("urgent").class(class), clients);
            let bulk = crowd(rivals, |ticket| busy(ticket.class(Class::Bulk), 2));
            let without = run_seeded(
                seed,
                policy.clone().headroom(0),
                5.0..25.0,
                [urgent.clone()]
                    .into_iter()
                    .chain(crowd(rivals, |ticket| busy(ticket.class(Class::Bulk), 2))),
            );
            let with = run_seeded(seed, policy, 5.0..25.0, [urgent].into_iter().chain(bulk));
            let (with, without) = (with[0].slots, without[0].slots);
            assert!(with >= 0.85 * without, "{class} held {with} slots, and {without} without");
        }
    }
}

#[test]
fn headroom_does_not_cancel_groups_weights_or_other_weight() {
    type Rivals = fn(PolicyBuilder) -> (PolicyBuilder, Ticket, Vec<Source>);
    let cases: [Rivals; 3] = [
        |policy| {
            let many = crowd(100, |ticket| busy(ticket.group("many"), 2));
            (policy, Ticket::new("one").group("few"), many.collect())
        },
        |policy| (policy, Ticket::new("one").weight(100.0), crowd(100, |t| busy(t, 2)).collect()),
        |policy| {
            let minted = Source::minting(|n| Ticket::new(format!("minted-{n}"))).clients(200);
            let policy = policy.other_weight(1.0).tenant("one", TenantPolicy::new());
            (policy, Ticket::new("one"), vec![minted.hold(HOLD)])
        },
    ];
    for (case, rivals) in cases.into_iter().enumerate() {
        for (seed, headroom) in seeds(1).flat_map(|seed| [(seed, 1), (seed, 4)]) {
            let (policy, one, many) = rivals(policy(64).headroom(headroom));
            let served =
                run_seeded(seed, policy, 5.0..25.0, [busy(one, 64)].into_iter().chain(many));
            let (one, many) = (served[0].slots, slots(&served[1..]));
            assert!((one - many).abs() <= headroom as f64, "case {case}: {one} to {many}");
        }
    }
}

#[test]
fn service_out_of_turn_strands_no_latecomer() {
    for seed in seeds(1) {
        let heavy = |name| busy(Ticket::new(name).weight(100.0), 20);
        let sources = [heavy("early"), heavy("late").from(600.0), busy(Ticket::new("light"), 4)];
        let served = run_seeded(seed, policy(20).headroom(4), 602.0..612.0, sources);
        assert!(
            (served[0].slots - served[1].slots).abs() < 0.5,
            "{} to {}",
            served[0].slots,
            served[1].slots
        );
    }
}

#[test]
fn service_out_of_turn_leaves_no_lasting_debt() {
    // For ten minutes, headroom gives the light tenant many times its share.
    let sources = [
        busy(Ticket::new("light"), 20),
        busy(Ticket::new("rival"), 20).from(595.0),
        busy(Ticket::new("heavy").weight(1000.0), 20).until(600.0),
    ];
    let served = run_seeded(0, policy(12).headroom(4), 603.0..613.0, sources);
    assert!((served[0].slots - served[1].slots).abs() < 0.5, "{:.1?}", slots(&served[..1]));
}

/// The part of the quiet requests that is served beside `noisy` tenants with two clients each.
fn quiet_served(seed: u64, noisy: usize, label: fn(Ticket) -> Ticket) -> f64 {
    // A round gives each noisy tenant one request. The quiet ones send one in five rounds.
    let round = noisy as f64 * HOLD / 16.0;
    let quiet = (0..30).map(|n| {
        Source::busy(label(Ticket::new(format!("quiet-{n}")))).per_second(0.2 / round).hold(HOLD)
    });
    let noisy = crowd(noisy, |ticket| busy(label(ticket), 2).retry(round / 20.0));
    let policy = policy(16).queue_budget(128);
    admitted(&run_seeded(seed, policy, round..25.0 * round, quiet.chain(noisy))[..30])
}

#[test]
fn quiet_tenants_find_a_place_among_more_noisy_ones_than_places() {
    let labels: [fn(Ticket) -> Ticket; 3] = [
        |ticket| ticket,
        |ticket| ticket.group("all"),
        |ticket| ticket.clone().group(ticket.tenant()),
    ];
    for (case, label) in labels.into_iter().enumerate() {
        for (seed, noisy) in seeds(1).flat_map(|seed| [140, 300, 1500].map(|noisy| (seed, noisy))) {
            let served = quiet_served(seed, noisy, label);
            assert!(served >= 0.99, "case {case}, seed {seed}: {served} beside {noisy}");
        }
    }
}

#[test]
fn a_light_tenant_finds_a_place_among_heavy_ones() {
    for (seed, weight) in seeds(1).flat_map(|seed| [(seed, 100.0), (seed, 10.0)]) {
        // The queue holds 1,024, and each light tenant sends under two fifths of its share.
        let light = (0..5).map(|n| {
            Source::busy(Ticket::new(format!("light-{n}"))).per_second(3.0 / weight).hold(HOLD)
        });
        let heavy = crowd(20, |ticket| busy(ticket.weight(weight), 64).retry(0.5));
        let served = run_seeded(seed, policy(16), 5.0..5.0 * weight, light.chain(heavy));
        assert!(admitted(&served[..5]) >= 0.98, "{} at {weight}", admitted(&served[..5]));
    }
}

#[test]
fn preemption_takes_from_the_hog() {
    for (seed, capacity) in seeds(2).flat_map(|seed| [(seed, 16), (seed, 100)]) {
        let sources = [
            Source::busy(Ticket::new("quiet")).clients(2),
            Source::busy(Ticket::new("hog")).clients(capacity + 20).hold(10.0),
            Source::busy(Ticket::new("urgent").class(Class::Interactive))
                .per_second(5.0)
                .hold(HOLD),
        ];
        let policy = policy(capacity).preemption(Class::Interactive);
        let served = run_seeded(seed, policy, 20.0..200.0, sources);
        assert!(served[0].preempted == 0 && served[1].preempted > 100, "{}", served[0].preempted);
    }
}

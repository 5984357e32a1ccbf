//! Measured shares against computed ones, for random workloads.

use fastrand::Rng;
use tokio::time::{Instant, sleep};
use tower_fair_admission::{Charge, Ticket};

use crate::max_min::{Claim, max_min};
use crate::support::{Line, assert_near, between, paused_runtime, roomy, secs};
use crate::workload::{Source, run};

#[derive(Clone, Copy)]
struct Tenant {
    group: usize,
    claim: Claim,
    hold: f64,
}

/// Groups share the slots, and then each group's tenants share its part. Tenants are in group order.
fn allocate(slots: f64, group_weights: &[f64], tenants: &[Tenant]) -> Vec<f64> {
    let members = |group| {
        tenants.iter().filter(move |tenant| tenant.group == group).map(|tenant| tenant.claim)
    };
    let groups = group_weights.iter().zip(0..).map(|(&weight, group)| Claim {
        weight,
        demand: members(group).map(|claim| claim.demand).sum(),
    });
    let parts = max_min(slots, &groups.collect::<Vec<_>>());
    parts
        .iter()
        .zip(0..)
        .flat_map(|(&part, group)| max_min(part, &members(group).collect::<Vec<_>>()))
        .collect()
}

/// The worst relative error of any tenant's share, in one random workload.
fn worst_error(seed: u64) -> f64 {
    const BUSY: f64 = 40.0;
    let rng = &mut Rng::with_seed(seed);
    let (slots, charge) = (rng.usize(4..=24), [Charge::SlotTime, Charge::Cost][seed as usize % 2]);
    let group_weights: Vec<_> = (0..rng.usize(2..=4)).map(|_| between(rng, 0.5, 5.0)).collect();
    let mut tenants = Vec::new();
    for group in 0..group_weights.len() {
        for _ in 0..rng.usize(1..=3) {
            let demand = if group == 0 || rng.bool() { BUSY } else { between(rng, 0.1, 3.0) };
            tenants.push(Tenant {
                group,
                claim: Claim { weight: between(rng, 0.5, 5.0), demand },
                hold: between(rng, 0.2, 3.0),
            });
        }
    }
    // A tenant that sends at random, at about the rate of its share, has no steady state to
    // measure: its queue wanders between empty and full. Such a tenant is made busy.
    let is_critical = |tenants: &[Tenant], index: usize| {
        let mut if_busy = tenants.to_vec();
        if_busy[index].claim.demand = BUSY;
        (0.7..1.4).contains(
            &(tenants[index].claim.demand
                / allocate(slots as f64, &group_weights, &if_busy)[index]),
        )
    };
    while let Some(index) = (0..tenants.len()).find(|&index| is_critical(&tenants, index)) {
        tenants[index].claim.demand = BUSY;
    }

    let source = |(&Tenant { group, claim, hold }, id): (&Tenant, u32)| {
        let ticket = match tenants.iter().filter(|other| other.group == group).count() {
            1 => Ticket::new(id.to_string()).weight(group_weights[group]),
            _ => Ticket::new(id.to_string()).weight(claim.weight).group(group.to_string()),
        };
        // The final cost is the hold, so that fair costs are fair slots. Estimates are rough.
        let estimate =
            if charge == Charge::Cost { between(rng, 500.0, 2000.0) * hold } else { 1.0 };
        let source = Source::busy(ticket.cost(estimate as u64))
            .hold(hold)
            .settles(|hold| hold.as_millis() as u64);
        if claim.demand == BUSY { source } else { source.per_second(claim.demand / hold) }
    };
    let policy = roomy(slots).charge(charge).max_queued_requests_per_tenant(64);
    let policy = group_weights
        .iter()
        .zip(0..)
        .fold(policy, |policy, (&weight, group)| policy.group(group.to_string(), weight));
    // Long enough for the smallest share to be hundreds of requests.
    let served = run(policy, 1_000.0..7_000.0, tenants.iter().zip(0..).map(source));

    for (tenant, served) in
        tenants.iter_mut().zip(&served).filter(|(tenant, _)| tenant.claim.demand != BUSY)
    {
        tenant.claim.demand = served.demand;
    }
    let expected = allocate(slots as f64, &group_weights, &tenants);
    served
        .iter()
        .zip(expected)
        .map(|(served, expected)| (served.slots / expected - 1.0).abs())
        .fold(0.0, f64::max)
}

#[test]
fn shares_match_the_weighted_max_min_allocation() {
    let cases = std::env::var("ORACLE_CASES").map_or(12, |cases| cases.parse().unwrap());
    let (error, seed) = (0..cases)
        .map(|seed| (worst_error(seed), seed))
        .max_by(|a, b| a.0.total_cmp(&b.0))
        .unwrap();
    println!("worst error of {cases} workloads: {:.2}%", error * 100.0);
    assert!(error <= 0.02, "seed {seed} is {error} out");
}

/// Two tenants that always have requests waiting.
struct Duel {
    charge: Charge,
    slots: usize,
    weights: [f64; 2],
    /// Under `Cost`, each request's estimate and final cost are random, up to this.
    costs: [u64; 2],
    /// The time between completions is random, up to this many seconds.
    pace: f64,
    requests: usize,
}

impl Duel {
    /// Checks the bound in `docs/fairness.md`, and returns the service that each tenant had.
    fn run(&self, rng: &mut Rng) -> [f64; 2] {
        paused_runtime().block_on(async {
            let mut line = Line::new(roomy(0).charge(self.charge));
            let send = |line: &mut Line, rng: &mut Rng, who: usize| {
                let cost = if self.charge == Charge::Cost {
                    rng.u64(1..=self.costs[who])
                } else {
                    self.costs[who]
                };
                line.send(1, Ticket::new(who.to_string()).weight(self.weights[who]).cost(cost));
            };
            (0..2 * self.slots + 4).for_each(|n| send(&mut line, rng, n % 2));
            line.admission
                .reconfigure(roomy(self.slots).charge(self.charge).build().unwrap())
                .unwrap();

            let (mut service, mut least, mut most, mut running) =
                ([0.0; 2], 0.0f64, 0.0f64, Vec::new());
            let mut longest_hold = 0.0f64;
            for _ in 0..self.requests {
                while running.len() < self.slots {
                    let (who, permit) = line.take();
                    let who: usize = who.parse().unwrap();
                    send(&mut line, rng, who);
                    running.push((who, Instant::now(), permit));
                }
                let before = Instant::now();
                sleep(secs(self.pace * rng.f64() + 0.001)).await;
                longest_hold = running
                    .iter()
                    .map(|(_, began, _)| began.elapsed().as_secs_f64())
                    .fold(longest_hold, f64::max);
                for &(who, ..) in running.iter().filter(|_| self.charge == Charge::SlotTime) {
                    service[who] += before.elapsed().as_secs_f64() * self.costs[who] as f64;
                }
                let (who, _, permit) = running.swap_remove(rng.usize(..self.slots));
                let cost = rng.u64(1..=self.costs[who]);
                service[who] += if self.charge == Charge::Cost { cost as f64 } else { 0.0 };
                permit.settle(cost);

                let gap = service[0] / self.weights[0] - service[1] / self.weights[1];
                (least, most) = (least.min(gap), most.max(gap));
            }
            let unit = if self.charge == Charge::SlotTime { longest_hold } else { 1.0 };
            let largest = [0, 1].map(|who| unit * self.costs[who] as f64 / self.weights[who]);
            let bound = 2.0 * self.slots as f64 * largest[0].max(largest[1]);
            assert!(most - least <= bound, "a gap of {} exceeds {bound}", most - least);
            service
        })
    }
}

#[test]
fn the_service_gap_stays_within_its_bound() {
    for seed in 0..40 {
        let rng = &mut Rng::with_seed(seed);
        let duel = Duel {
            charge: [Charge::SlotTime, Charge::Cost][seed as usize % 2],
            slots: rng.usize(1..=6),
            weights: [between(rng, 0.2, 5.0), between(rng, 0.2, 5.0)],
            costs: [rng.u64(1..=50), rng.u64(1..=50)],
            pace: 1.0,
            requests: 3_000,
        };
        duel.run(rng);
    }
}

#[test]
fn shares_hold_at_extreme_costs_and_weights_over_decades() {
    const MOST: u64 = 1 << 32;
    for charge in [Charge::SlotTime, Charge::Cost] {
        for (weights, costs) in [
            ([1e-6, 3e-6], [MOST, MOST]),
            ([1e6 / 3.0, 1e6], [1, 1]),
            ([1e-6, 1e3], [1, 1_000_000_000]),
            ([1.0, 3.0], [MOST, MOST]),
        ] {
            // 30,000 requests, half a day apart on average, take 41 years.
            let service =
                Duel { charge, slots: 2, weights, costs, pace: 86_400.0, requests: 30_000 }
                    .run(&mut Rng::with_seed(1));
            assert_near(service[1] / weights[1], service[0] / weights[0], 0.02);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn small_charges_still_count_after_years_of_huge_ones() {
    let mut line = Line::blocked(roomy(1));
    line.send(12, Ticket::new("whale").cost(1 << 32).weight(1e-6));
    for _ in 0..10 {
        line.serve(1);
        sleep(secs(365.0 * 86_400.0)).await;
    }
    line.send(1500, Ticket::new("a").weight(1e6));
    line.send(1500, Ticket::new("b").weight(1e6 / 3.0));
    // The newcomers' allowance shrinks from the whale's size to their own over these.
    line.serve(800);
    assert_near(crate::support::count(&line.serve(400), "a") as f64, 300.0, 0.02);
}

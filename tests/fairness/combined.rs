//! Random policies that combine the options, judged by what tenants get and by none of the
//! scheduler's rules:
//!
//! 1. A tenant that asks for less than its max-min share is served.
//! 2. A busy tenant gets its max-min share, less what the options set aside.

use fastrand::Rng;
use tower_fair_admission::{Charge, Class, PolicyBuilder, TenantPolicy, Ticket};

use crate::max_min::{Claim, max_min};
use crate::support::{between, policy, secs};
use crate::workload::{Served, Source, admitted, run_seeded, slots};

/// How many slots a quiet tenant asks for, as a part of what it would get if it were busy.
const QUIET: f64 = 0.3;

/// Tenants that are alike in everything but their names. Their results are pooled, since each may
/// have only a few requests.
#[derive(Clone, Debug)]
struct Cohort {
    size: usize,
    class: Class,
    weight: f64,
    /// A position in `Case::groups`.
    group: Option<usize>,
    identity: Identity,
    cap: Option<usize>,
    hold: f64,
    /// `None` for busy tenants. Otherwise the slots that each one asks for.
    quiet: Option<f64>,
}

/// Where the policy finds a tenant's weight and cap.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Identity {
    Named,
    Tier,
    Ticket,
}

#[derive(Clone, Debug)]
struct Case {
    capacity: usize,
    budget: usize,
    headroom: usize,
    /// For a class that sends nothing, so these slots are always idle.
    reserved: usize,
    preemption: bool,
    other_weight: Option<f64>,
    charge: Charge,
    /// The settings of `Policy::auto()`. The backend here never slows down, so they must change nothing.
    is_auto: bool,
    groups: Vec<f64>,
    cohorts: Vec<Cohort>,
}

impl Case {
    fn random(rng: &mut Rng) -> Self {
        let capacity = between(rng, 4.0, 48.0) as usize;
        let some_slots = |rng: &mut Rng| if rng.bool() { rng.usize(1..=capacity / 4) } else { 0 };
        let groups: Vec<_> = (0..rng.usize(..3)).map(|_| between(rng, 0.5, 8.0)).collect();
        let largest = [2.0, 20.0, 200.0][rng.usize(..3)];
        let cohort = |rng: &mut Rng, class| {
            let identity = [Identity::Named, Identity::Tier, Identity::Ticket][rng.usize(..3)];
            Cohort {
                size: between(rng, 1.0, largest) as usize,
                class,
                weight: between(rng, 0.5, 8.0),
                group: Some(rng.usize(..2 * groups.len() + 1)).filter(|&at| at < groups.len()),
                identity,
                cap: (identity != Identity::Ticket && rng.u8(..4) == 0).then(|| rng.usize(1..4)),
                hold: between(rng, 0.5, 2.0),
                quiet: None,
            }
        };
        let mut cohorts: Vec<_> =
            (0..rng.usize(2..5)).map(|_| cohort(rng, Class::Default)).collect();
        cohorts[0].size = largest as usize;
        if rng.bool() {
            cohorts.push(cohort(rng, Class::Bulk));
        }
        // The quiet cohorts come last. The one in a higher class is what preempts.
        let busy = cohorts.len();
        cohorts.extend([Class::Default; 2].map(|class| Cohort { size: 4, ..cohort(rng, class) }));
        cohorts.push(Cohort { size: 1, hold: 0.2, ..cohort(rng, Class::Interactive) });
        let mut case = Self {
            capacity,
            budget: between(rng, 40.0, 1000.0) as usize,
            headroom: some_slots(rng),
            reserved: some_slots(rng),
            preemption: rng.u8(..3) == 0,
            other_weight: (rng.u8(..3) == 0).then(|| between(rng, 0.5, 8.0)),
            charge: if rng.bool() { Charge::SlotTime } else { Charge::Cost },
            is_auto: rng.bool(),
            groups,
            cohorts,
        };
        let urgent = case.cohorts.len() - 1;
        case.cohorts[urgent].quiet = Some((0.03 * capacity as f64).min(QUIET));
        let if_busy = case.allocate(case.open_slots() - case.headroom as f64);
        for (cohort, share) in case.cohorts[..urgent].iter_mut().zip(if_busy).skip(busy) {
            cohort.quiet = Some(QUIET * share / cohort.size as f64);
        }
        case
    }

    fn open_slots(&self) -> f64 {
        (self.capacity - self.reserved) as f64
    }

    fn busy_tenants(&self) -> usize {
        self.cohorts.iter().filter(|cohort| cohort.quiet.is_none()).map(|cohort| cohort.size).sum()
    }

    /// Enough that a busy tenant always has one waiting, but few where there are many tenants.
    fn clients(&self, cohort: &Cohort) -> usize {
        (2 * self.capacity).div_ceil(cohort.size) + 1
    }

    /// The group that a cohort competes in. The one of `other_weight` comes after the declared ones.
    fn group_of(&self, cohort: &Cohort) -> Option<usize> {
        let is_other = self.other_weight.is_some() && cohort.identity != Identity::Named;
        cohort.group.or(is_other.then_some(self.groups.len()))
    }

    /// Each cohort's slots: classes in order, and then weighted max-min by group and by tenant.
    fn allocate(&self, mut supply: f64) -> Vec<f64> {
        let claim = |cohort: &Cohort| {
            let busy = cohort.cap.unwrap_or(usize::MAX).min(self.clients(cohort)) as f64;
            let size = cohort.size as f64;
            Claim { weight: cohort.weight * size, demand: cohort.quiet.unwrap_or(busy) * size }
        };
        let group_weights: Vec<_> = self.groups.iter().copied().chain(self.other_weight).collect();
        let mut shares = vec![0.0; self.cohorts.len()];
        for class in [Class::Interactive, Class::Default, Class::Bulk] {
            let members = |group| -> Vec<usize> {
                let is_in =
                    |cohort: &Cohort| cohort.class == class && self.group_of(cohort) == group;
                (0..self.cohorts.len()).filter(|&at| is_in(&self.cohorts[at])).collect()
            };
            let claims = |members: &[usize]| -> Vec<Claim> {
                members.iter().map(|&at| claim(&self.cohorts[at])).collect()
            };
            let mut rivals: Vec<_> =
                members(None).into_iter().map(|at| (claim(&self.cohorts[at]), vec![at])).collect();
            for (group, &weight) in group_weights.iter().enumerate() {
                let members = members(Some(group));
                let demand = claims(&members).iter().map(|claim| claim.demand).sum();
                rivals.push((Claim { weight, demand }, members));
            }
            let parts = max_min(supply, &Vec::from_iter(rivals.iter().map(|rival| rival.0)));
            supply -= parts.iter().sum::<f64>();
            for ((_, members), part) in rivals.iter().zip(parts) {
                for (&at, share) in members.iter().zip(max_min(part, &claims(members))) {
                    shares[at] = share;
                }
            }
        }
        shares
    }

    fn policy(&self) -> PolicyBuilder {
        let mut policy = policy(self.capacity)
            .charge(self.charge)
            .queue_budget(self.budget)
            .max_queued_requests_per_tenant(128)
            .starvation_threshold(secs(1e9))
            .adaptive(self.is_auto)
            .deadline_aware(self.is_auto)
            .yield_before_call(self.is_auto)
            .share_profiles(self.is_auto)
            .headroom(self.headroom)
            .reserved_slots(Class::System, self.reserved)
            .preemption(self.preemption.then_some(Class::Interactive));
        policy = self.other_weight.into_iter().fold(policy, PolicyBuilder::other_weight);
        for (group, &weight) in self.groups.iter().enumerate() {
            policy = policy.group(group.to_string(), weight);
        }
        for (at, cohort) in self.cohorts.iter().enumerate() {
            let settings = TenantPolicy::new().weight(cohort.weight);
            let settings = cohort.cap.into_iter().fold(settings, TenantPolicy::max_in_flight);
            policy = match cohort.identity {
                Identity::Named => (0..cohort.size)
                    .fold(policy, |policy, n| policy.tenant(format!("{at}-{n}"), settings.clone())),
                Identity::Tier => policy.tier(at.to_string(), settings),
                Identity::Ticket => policy,
            };
        }
        policy
    }

    /// What each cohort's tenants got.
    fn run(&self, seed: u64) -> Vec<Vec<Served>> {
        // The time in which every busy tenant could have had one request.
        let round = (self.busy_tenants() as f64 / self.open_slots()).max(3.0);
        let sources = self.cohorts.iter().enumerate().flat_map(|(at, cohort)| {
            (0..cohort.size).map(move |n| {
                let mut ticket = Ticket::new(format!("{at}-{n}")).class(cohort.class);
                ticket =
                    cohort.group.iter().fold(ticket, |ticket, at| ticket.group(at.to_string()));
                ticket = match cohort.identity {
                    Identity::Named => ticket,
                    Identity::Tier => ticket.tier(at.to_string()),
                    Identity::Ticket => ticket.weight(cohort.weight),
                };
                // The final cost is the hold, so that fair costs are fair slots.
                if self.charge == Charge::Cost {
                    ticket = ticket.cost((cohort.hold * 1000.0) as u64);
                }
                let source = Source::busy(ticket).hold(cohort.hold).retry(round / 8.0);
                let source = source.settles(|hold| hold.as_millis() as u64);
                match cohort.quiet {
                    Some(slots) => source.per_second(slots / cohort.hold),
                    None => source.clients(self.clients(cohort)),
                }
            })
        });
        let mut served =
            run_seeded(seed, self.policy(), 30.0 * round..130.0 * round, sources).into_iter();
        self.cohorts.iter().map(|cohort| served.by_ref().take(cohort.size).collect()).collect()
    }

    /// What is wrong with the results, if anything.
    fn faults(&self, served: &[Vec<Served>]) -> Vec<String> {
        let mut measured = self.clone();
        for (cohort, served) in measured.cohorts.iter_mut().zip(served) {
            cohort.quiet = cohort.quiet.map(|_| slots(served) / cohort.size as f64);
        }
        // Headroom may be idle, and as many slots again may have gone to anyone out of turn.
        let shares = measured.allocate(self.open_slots() - 2.0 * self.headroom as f64);
        let clients: usize = (self.cohorts.iter().filter(|cohort| cohort.quiet.is_none()))
            .map(|cohort| cohort.size * self.clients(cohort))
            .sum();
        // Fair queueing orders only those who wait, so shares are rougher while some cannot.
        let least = if clients > self.budget { 0.6 } else { 0.9 };
        let mut faults = Vec::new();
        for (at, (cohort, served)) in self.cohorts.iter().zip(served).enumerate() {
            let rejected: usize = served.iter().map(|served| served.rejected).sum();
            if cohort.quiet.is_some() && rejected > 1 && admitted(served) < 0.97 {
                faults.push(format!("quiet cohort {at} had {:.3} served", admitted(served)));
            }
            if cohort.quiet.is_none() && slots(served) < least * shares[at] - 0.05 {
                faults.push(format!("cohort {at} held {:.2} of {:.2}", slots(served), shares[at]));
            }
        }
        faults
    }
}

#[test]
fn combined_options_serve_the_quiet_and_share_by_weight() {
    let setting =
        |name, default| std::env::var(name).map_or(default, |value| value.parse().unwrap());
    let first = setting("COMBINED_SEED", 0);
    let failures: Vec<_> = (first..first + setting("COMBINED_CASES", 60))
        .filter_map(|seed| {
            let case = Case::random(&mut Rng::with_seed(seed));
            let faults = case.faults(&case.run(seed));
            (!faults.is_empty()).then(|| format!("seed {seed}: {faults:?} in {case:?}"))
        })
        .collect();
    assert!(failures.is_empty(), "{} failed:\n{}", failures.len(), failures.join("\n"));
}

//! Who gives up a place when the queue is full.
//!
//! The rule is longest queue drop, by weight (Suter et al., "Buffer Management Schemes for Supporting
//! TCP in Gigabit Routers with Per-Flow Queueing", IEEE JSAC 1999). Short queues say too little, so
//! among those a random sample is compared by length times recent demand.

use arrayvec::ArrayVec;

use super::demand::Demand;
use super::ranking::{AccountId, Measure, Ranking, Scope};
use crate::scheduler::clock::Period;
use crate::ticket::{Class, PerClass};
use crate::weight::Weight;

/// A queue up to this long does not show that its tenant is a hog.
const SHORT_QUEUE: u32 = 4;
/// Up to this length a hog may have been locked out, so its refusals count as demand.
const LOCKED_OUT: u32 = 2;
const SAMPLES: usize = 8;
/// A victim must score this many times the newcomer, so that equals do not keep displacing each other.
const MARGIN: f32 = 1.2;

/// A tenant or group that wants one more place.
#[derive(Clone, Copy)]
pub(super) struct Rival {
    pub(super) account: Option<AccountId>,
    pub(super) weight: Weight,
}

/// Where an arriving request would be counted.
#[derive(Clone, Copy)]
pub(super) struct Newcomer {
    pub(super) class: Class,
    pub(super) group: Option<Rival>,
    pub(super) tenant: Rival,
}

/// The state of one choice of victim.
pub(super) struct Displacement<'a> {
    pub(super) ranking: &'a mut Ranking,
    pub(super) rng: &'a mut fastrand::Rng,
    pub(super) period: Period,
}

impl Displacement<'_> {
    /// The account of the tenant that should give up its newest request, if any should.
    pub(super) fn victim(
        &mut self,
        newcomer: Newcomer,
        queued: &PerClass<usize>,
        budget: usize,
    ) -> Option<AccountId> {
        let Newcomer { class, group, tenant } = newcomer;
        // Every class keeps a tenth of the queue, and may take that tenth from any other.
        let floor = budget / 10;
        let mut donors =
            Class::ALL.into_iter().filter(|&other| other < class || queued[class] < floor);
        if let Some(donor) = donors.find(|&other| queued[other] > floor) {
            return self.worst_tenant(Scope { class: donor, group: None });
        }
        let outer = Scope { class, group: None };
        let Some(victim) = self.worse_than(group.unwrap_or(tenant), tenant, outer) else {
            return self.worse_than(tenant, tenant, Scope { class, group: Some(group?.account?) });
        };
        self.tenant_within(victim, class)
    }

    fn tenant_within(&mut self, account: AccountId, class: Class) -> Option<AccountId> {
        match self.ranking[account].tenant() {
            Some(_) => Some(account),
            None => self.worst_tenant(Scope { class, group: Some(account) }),
        }
    }

    fn worst_tenant(&mut self, scope: Scope) -> Option<AccountId> {
        let mut worst = self.ranking.first(Measure::Waiting, scope)?;
        if self.ranking[worst].waiting() <= SHORT_QUEUE {
            let sample = self.sample(worst, scope, None);
            worst = Scale::of(&sample, None).highest(&sample)?.0;
        }
        self.tenant_within(worst, scope.class)
    }

    /// A rival whose claim to a place is weaker than the newcomer's. The newcomer is `tenant`, or its group.
    fn worse_than(&mut self, newcomer: Rival, tenant: Rival, scope: Scope) -> Option<AccountId> {
        let waiting = 1 + newcomer.account.map_or(0, |account| self.ranking[account].waiting());
        let longest = self.ranking.first(Measure::Waiting, scope)?;
        let rival = &self.ranking[longest];
        let is_longer = f64::from(rival.waiting()) / rival.weight().get()
            > f64::from(waiting) / newcomer.weight.get();
        if is_longer && rival.waiting() > SHORT_QUEUE {
            return Some(longest);
        }
        if !is_longer && waiting > SHORT_QUEUE {
            return None;
        }
        let asker = if waiting <= LOCKED_OUT { tenant.account } else { newcomer.account };
        let demand = asker.map_or(Demand::default(), |account| self.ranking[account].demand());
        let own = Claim::new(waiting, newcomer.weight, demand.at(self.period));
        let sample = self.sample(longest, scope, newcomer.account);
        let scale = Scale::of(&sample, Some(own));
        let (victim, score) = scale.highest(&sample)?;
        (score > MARGIN * scale.score(own)).then_some(victim)
    }

    /// The longest queue, and some picked at random.
    fn sample(&mut self, longest: AccountId, scope: Scope, except: Option<AccountId>) -> Sample {
        let picks: [_; SAMPLES] = std::array::from_fn(|_| self.ranking.sample(scope, self.rng));
        let rivals = picks.into_iter().flatten().chain([longest]).filter(|&id| Some(id) != except);
        rivals.map(|id| (id, self.claim(id, scope.class))).collect()
    }

    /// A group with a place or two is judged by the tenant that has them, or a quiet tenant would
    /// answer for the hogs beside it.
    fn claim(&mut self, id: AccountId, class: Class) -> Claim {
        let (waiting, weight) = (self.ranking[id].waiting(), self.ranking[id].weight());
        let member = (self.ranking[id].tenant().is_none() && waiting <= LOCKED_OUT)
            .then(|| self.ranking.first(Measure::Waiting, Scope { class, group: Some(id) }));
        let demand = self.ranking[member.flatten().unwrap_or(id)].demand();
        Claim::new(waiting, weight, demand.at(self.period))
    }
}

type Sample = ArrayVec<(AccountId, Claim), { SAMPLES + 1 }>;

/// What is known of one rival for a place.
#[derive(Clone, Copy)]
struct Claim {
    waiting: u32,
    weight: f32,
    demand: Demand,
}

impl Claim {
    fn new(waiting: u32, weight: Weight, demand: Demand) -> Self {
        Self { waiting, weight: weight.get() as f32, demand }
    }
}

/// How the claims in one comparison are scored.
struct Scale {
    /// Service counts per weight. Asking counts at this one weight for all, or a light tenant would
    /// be locked out before it had any service. While nobody has had any, each has its own weight.
    asking_weight: Option<f32>,
    counts_refusals: bool,
}

impl Scale {
    fn of(sample: &Sample, newcomer: Option<Claim>) -> Self {
        let claims = || sample.iter().map(|&(_, claim)| claim).chain(newcomer);
        let has_service = claims().any(|claim| claim.demand.served() > 1.0);
        Self {
            asking_weight: claims()
                .map(|claim| claim.weight)
                .reduce(f32::max)
                .filter(|_| has_service),
            counts_refusals: newcomer.is_none_or(|claim| claim.waiting <= LOCKED_OUT),
        }
    }

    fn score(&self, Claim { waiting, weight, demand }: Claim) -> f32 {
        let asked = 1.0 + if self.counts_refusals { demand.refusals() } else { 0.0 };
        waiting as f32 * (demand.served() / weight + asked / self.asking_weight.unwrap_or(weight))
    }

    fn highest(&self, sample: &Sample) -> Option<(AccountId, f32)> {
        let scores = sample.iter().map(|&(id, claim)| (id, self.score(claim)));
        scores.max_by_key(|(_, score)| score.to_bits())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::scheduler::store::Arena;

    #[test]
    fn among_short_queues_only_recent_demand_makes_a_victim() {
        let (mut ranking, class, period) = (Ranking::default(), Class::Default, Period::default());
        let tenant = Some(Arena::default().insert(()));
        let waiter = ranking.open(Scope { class, group: None }, tenant, Weight::ONE);
        ranking.add(Measure::Waiting, waiter, 1, true);
        let victim = |ranking: &mut Ranking| {
            let tenant = Rival { account: None, weight: Weight::ONE };
            let rng = &mut fastrand::Rng::with_seed(1);
            let queued = PerClass::from_fn(|other| usize::from(other == class));
            let newcomer = Newcomer { class, group: None, tenant };
            Displacement { ranking, rng, period }.victim(newcomer, &queued, 1)
        };
        assert_eq!(victim(&mut ranking), None);
        ranking.update_demand(waiter, |demand| demand.add(1.0, period));
        assert_eq!(victim(&mut ranking), Some(waiter));
    }

    fn demand(served: f32, refusals: u32) -> Demand {
        let mut demand = Demand::default();
        demand.add(served, Period::default());
        (0..refusals).for_each(|_| demand.count_refusal(Period::default()));
        demand
    }

    /// Whether the first tenant displaces the second. Each has a queue's length, a weight and a demand.
    fn displaces(tenants: [(u32, f64, Demand); 2]) -> bool {
        let (mut ranking, mut ids, class) = (Ranking::default(), Arena::default(), Class::Default);
        let [tenant, other] = tenants.map(|(waiting, weight, demand)| {
            let weight = Weight::checked(weight).unwrap();
            let account = ranking.open(Scope { class, group: None }, Some(ids.insert(())), weight);
            (0..waiting).for_each(|_| ranking.add(Measure::Waiting, account, 1, true));
            ranking.update_demand(account, |it| *it = demand);
            Rival { account: Some(account), weight }
        });
        let (ranking, rng) = (&mut ranking, &mut fastrand::Rng::with_seed(1));
        let queued = PerClass::from_fn(|other| usize::from(other == class));
        let mut choice = Displacement { ranking, rng, period: Period::default() };
        choice.victim(Newcomer { class, group: None, tenant }, &queued, 1) == other.account
    }

    #[test]
    fn long_queues_are_compared_by_length_for_their_weight_whatever_the_demand() {
        let (none, hog) = (demand(0.0, 0), demand(99.0, 0));
        assert!(displaces([(3, 1.0, hog), (5, 1.0, none)]));
        assert!(!displaces([(2, 1.0, hog), (4, 1.0, none)]));
        assert!(!displaces([(4, 1.0, none), (5, 1.0, hog)]));
        assert!(displaces([(3, 1.0, none), (3, 1.0, hog)]));
        assert!(displaces([(9, 4.0, hog), (6, 2.0, none)]));
        assert!(!displaces([(11, 4.0, none), (6, 2.0, hog)]));
    }

    #[test]
    fn short_queues_are_compared_by_service_for_their_weight_and_by_asking() {
        let none = demand(0.0, 0);
        // Without any service, the lighter tenant gives way.
        assert!(displaces([(0, 2.0, none), (1, 1.0, none)]));
        // With service, the scores are 8/4 + 1/4 and served/2 + 1/4, with a margin of a fifth.
        let heavy = (0, 4.0, demand(8.0, 0));
        assert!(displaces([heavy, (1, 2.0, demand(5.0, 0))]));
        assert!(!displaces([heavy, (1, 2.0, demand(4.8, 0))]));
        // Refusals count only against a newcomer that may be locked out.
        assert!(displaces([(1, 1.0, none), (2, 1.0, demand(0.0, 1))]));
        assert!(!displaces([(2, 1.0, none), (3, 1.0, demand(0.0, 6))]));
    }
}

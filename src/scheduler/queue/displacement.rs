//! Who gives up a place when the queue is full.
//!
//! The rule is longest queue drop, by weight (Suter et al., "Buffer Management Schemes for Supporting
//! TCP in Gigabit Routers with Per-Flow Queueing", IEEE JSAC 1999). Queues of one or two requests say
//! too little, so among those a random sample is compared by length times recent demand.

use super::demand::Demand;
use super::ranking::{AccountId, Measure, Ranking, Scope};
use crate::scheduler::clock::Period;
use crate::ticket::{Class, PerClass};
use crate::weight::Weight;

/// A queue up to this long does not show that its tenant is a hog.
const SHORT_QUEUE: u32 = 2;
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
        let Some(victim) = self.worse_than(group.unwrap_or(tenant), Scope { class, group: None })
        else {
            return self.worse_than(tenant, Scope { class, group: Some(group?.account?) });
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
            worst = self.highest_score(worst, scope, None)?;
        }
        self.tenant_within(worst, scope.class)
    }

    /// A rival whose claim to a place is weaker than the newcomer's.
    fn worse_than(&mut self, newcomer: Rival, scope: Scope) -> Option<AccountId> {
        let own = newcomer.account.map(|account| &self.ranking[account]);
        let (waiting, demand) =
            own.map_or((1, Demand::default()), |own| (own.waiting() + 1, own.demand()));
        let longest = self.ranking.first(Measure::Waiting, scope)?;
        let rival = &self.ranking[longest];
        let length = per_weight(waiting, newcomer.weight);
        let is_longer = per_weight(rival.waiting(), rival.weight()) > length;
        if is_longer && rival.waiting() > SHORT_QUEUE {
            return Some(longest);
        }
        if !is_longer && waiting > SHORT_QUEUE {
            return None;
        }
        let victim = self.highest_score(longest, scope, newcomer.account)?;
        (self.score(victim) > MARGIN * length * demand.get(self.period)).then_some(victim)
    }

    /// The highest among the longest queue and a random sample.
    fn highest_score(
        &mut self,
        longest: AccountId,
        scope: Scope,
        except: Option<AccountId>,
    ) -> Option<AccountId> {
        let sample: [_; SAMPLES] = std::array::from_fn(|_| self.ranking.sample(scope, self.rng));
        let rivals = sample.into_iter().flatten().chain([longest]).filter(|&id| Some(id) != except);
        rivals.max_by_key(|&id| self.score(id).to_bits())
    }

    fn score(&self, id: AccountId) -> f32 {
        let account = &self.ranking[id];
        per_weight(account.waiting(), account.weight()) * account.demand().get(self.period)
    }
}

fn per_weight(requests: u32, weight: Weight) -> f32 {
    requests as f32 / weight.get() as f32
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
        ranking.add(Measure::Waiting, waiter, true);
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
}

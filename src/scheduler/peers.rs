//! How a scheduler shares one policy with others: it reports what it has used, and applies its allocation.

#![cfg_attr(not(feature = "fleet-no-provider"), allow(dead_code))]

use super::config::{CapShares, WeightFactors};
use super::event::Events;
use super::granter::{Peers, RateUse, SpareSlots};
use super::store::Cursor;
use super::{BATCH, Scheduler};
use crate::name::Name;

/// This scheduler's part of what the policy gives to all of them together.
#[derive(Default)]
pub(crate) struct Allocation {
    /// While there are peers, the use of each rate is kept for a [`RateSurvey`].
    pub(crate) peers: Option<Peers>,
    /// These apply with the next ceiling, or a slot that is being given up could be filled in between.
    pub(crate) spare: Option<SpareSlots>,
    pub(crate) weights: WeightFactors,
    pub(crate) caps: CapShares,
    /// The peers' answers to a survey. The partition's own rates have no name.
    pub(crate) rates: Vec<(Option<Name>, RateUse)>,
}

impl Allocation {
    /// It takes time in proportion to the names listed.
    pub(crate) fn apply(self, scheduler: &mut Scheduler, out: &mut Events) {
        let Scheduler { ledger, granter, .. } = scheduler;
        granter.rates.set_peers(self.peers);
        granter.slots.set_spare_share(self.spare);
        let weights = [ledger.config.set_weight_factors(self.weights.clone()), self.weights];
        let caps = [ledger.config.set_cap_shares(self.caps.clone()), self.caps];
        for name in weights.iter().flat_map(|weights| weights.groups.keys()) {
            ledger.queue.reweigh_group(name, &ledger.config);
        }
        let weighed = weights.iter().flat_map(|weights| weights.tenants.keys());
        for name in weighed.chain(caps.iter().flat_map(|caps| caps.tenants.keys())) {
            scheduler.refresh_tenant(name, out);
        }
        for (name, answer) in &self.rates {
            let Some(owner) = scheduler.ledger.tenants.owner_of_rates(name.as_ref()) else {
                continue;
            };
            scheduler.granter.rates.learn(owner, answer, scheduler.ledger.clock.now());
            if let Some(id) = owner {
                scheduler.review(id, None);
            }
        }
        scheduler.grant_waiting(out);
    }
}

/// Finds the rates whose use the peers most need to hear of.
#[derive(Default)]
pub(crate) struct RateSurvey {
    cursor: Cursor,
    urgencies: Vec<(Name, f64)>,
}

impl RateSurvey {
    /// Looks at some more tenants. Returns whether there were any.
    pub(crate) fn step(&mut self, Scheduler { ledger, granter, .. }: &mut Scheduler) -> bool {
        let tenants =
            ledger.tenants.scan(&mut self.cursor, 2 * BATCH).filter(|_| granter.rates.is_in_use());
        for &id in tenants.iter().flatten() {
            let urgency = granter.rates.urgency(Some(id), ledger.clock.now());
            self.urgencies
                .extend(urgency.map(|urgency| (ledger.tenants[id].name.clone(), urgency)));
        }
        tenants.is_some()
    }

    /// Keeps the most urgent tenants. It needs no lock.
    pub(crate) fn keep(&mut self, most_tenants: usize) {
        self.urgencies.sort_by(|(_, a), (_, b)| b.total_cmp(a));
        self.urgencies.truncate(most_tenants);
    }

    /// What those tenants and the partition have taken since they were last asked.
    pub(crate) fn take(
        self,
        Scheduler { ledger, granter, .. }: &mut Scheduler,
    ) -> Vec<(Option<Name>, RateUse)> {
        let names = self.urgencies.into_iter().map(|(name, _)| Some(name)).chain([None]);
        let take = |name: Option<Name>| {
            let (owner, now) = (ledger.tenants.owner_of_rates(name.as_ref())?, ledger.clock.now());
            granter.rates.urgency(owner, now)?;
            Some((name, granter.rates.take_use(owner, now)?))
        };
        names.filter_map(take).collect()
    }
}

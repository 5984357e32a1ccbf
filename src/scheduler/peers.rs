//! How a scheduler shares one policy with others: it reports what it has used, and applies its allocation.

#![cfg_attr(not(feature = "fleet-no-provider"), allow(dead_code))]

use super::config::{CapShares, WeightFactors};
use super::event::Events;
use super::granter::{Owned, Peers, RateUse, Record, SpareSlots, Tokens};
use super::ids::TenantId;
use super::store::Cursor;
use super::{BATCH, Scheduler};
use crate::name::Name;
use crate::rejection::Reason;

/// This scheduler's part of what the policy gives to all of them together.
#[derive(Default)]
pub(crate) struct Allocation {
    /// While there are peers, the use of each rate is kept for a [`RateSurvey`].
    pub(crate) peers: Option<Peers>,
    /// These apply with the next ceiling, or a slot that is being given up could be filled in between.
    pub(crate) spare: Option<SpareSlots>,
    pub(crate) weights: WeightFactors,
    pub(crate) caps: CapShares,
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
        scheduler.grant_waiting(out);
    }
}

/// What the peers have said about rates.
#[derive(Default)]
pub(crate) struct RateNews {
    /// Their answers to a survey.
    pub(crate) answers: Vec<Owned<RateUse>>,
    /// The records that others have changed.
    pub(crate) records: Vec<Owned<Record>>,
    /// Whether they have lost records, so that all that is known here must be reported again.
    pub(crate) has_losses: bool,
}

impl RateNews {
    /// Takes in a batch. Returns whether there is more.
    pub(crate) fn step(&mut self, scheduler: &mut Scheduler, out: &mut Events) -> bool {
        let now = scheduler.now();
        if std::mem::take(&mut self.has_losses) {
            scheduler.granter.rates.restore(now);
        }
        for _ in 0..BATCH {
            let owner = if let Some(answer) = self.answers.pop() {
                scheduler.granter.rates.learn(&answer, now);
                answer.owner
            } else if let Some(record) = self.records.pop() {
                scheduler.granter.rates.merge(&record, true, now);
                record.owner
            } else {
                break;
            };
            if let Some(id) = owner.and_then(|name| scheduler.ledger.tenants.get(&name)) {
                scheduler.review(id, None);
                reject_hopeless(id, scheduler, out);
            }
        }
        scheduler.grant_waiting(out);
        !(self.answers.is_empty() && self.records.is_empty())
    }
}

/// Rejects the tenant's waiting requests that turn out to have no token before their deadline.
fn reject_hopeless(tenant: TenantId, scheduler: &mut Scheduler, out: &mut Events) {
    let ready_at =
        scheduler.granter.rates.tenant_ready_at(tenant, Tokens::default(), 1, scheduler.now());
    for _ in 0..BATCH {
        let ledger = &mut scheduler.ledger;
        let next = ledger.queue.any_waiting(&ledger.tenants[tenant].flows);
        let Some(id) = next.filter(|&id| ledger.requests[id].expiry() < ready_at) else { break };
        scheduler.reject(id, Reason::RateLimited, out);
    }
}

/// Finds the rates whose use the peers most need to hear of, and takes that use. Call `step` until it
/// returns `false`.
pub(crate) struct RateSurvey {
    most_tenants: usize,
    /// How many accounts are still to be looked at, once that is known.
    unseen: Option<usize>,
    urgencies: Vec<(Name, f64)>,
    pub(crate) uses: Vec<Owned<RateUse>>,
    /// Whether some tenants were left for a later survey.
    pub(crate) has_backlog: bool,
}

impl RateSurvey {
    pub(crate) fn new(most_tenants: usize) -> Self {
        Self {
            most_tenants,
            unseen: None,
            urgencies: Vec::new(),
            uses: Vec::new(),
            has_backlog: false,
        }
    }

    pub(crate) fn step(&mut self, Scheduler { ledger, granter, .. }: &mut Scheduler) -> bool {
        let (rates, now) = (&mut granter.rates, ledger.clock.now());
        match self.unseen {
            None if rates.listed() <= 2 * self.most_tenants && rates.restore_step(now) => {}
            None => {
                self.unseen = Some(rates.listed());
                self.uses.extend(rates.take_use(None, now));
            }
            Some(0) => {
                let batch = self.urgencies.drain(self.urgencies.len().saturating_sub(BATCH)..);
                self.uses.extend(batch.filter_map(|(name, _)| rates.take_use(Some(name), now)));
                return !self.urgencies.is_empty();
            }
            Some(unseen) => {
                self.urgencies
                    .extend((0..unseen.min(BATCH)).filter_map(|_| rates.next_listed(now)));
                self.unseen = Some(unseen.saturating_sub(BATCH));
                if self.urgencies.len() > self.most_tenants {
                    self.urgencies
                        .select_nth_unstable_by(self.most_tenants, |a, b| b.1.total_cmp(&a.1));
                    self.urgencies.truncate(self.most_tenants);
                    self.has_backlog = true;
                }
            }
        }
        true
    }
}

/// Copies what has been used of rates from a partition to the one that takes its place.
#[derive(Default)]
pub(crate) struct Handover {
    cursor: Cursor,
    records: Vec<Owned<Record>>,
}

impl Handover {
    /// Reads a batch. Returns whether there may be more.
    pub(crate) fn read(&mut self, from: &mut Scheduler) -> bool {
        let (rates, now) = (&mut from.granter.rates, from.ledger.clock.now());
        let tenants = rates.records(&mut self.cursor, now);
        let has_more = tenants.is_some();
        self.records = tenants.unwrap_or_else(|| rates.partition_records(now));
        has_more
    }

    pub(crate) fn write(&self, to: &mut Scheduler) {
        for record in &self.records {
            to.granter.rates.merge(record, false, to.ledger.clock.now());
        }
    }
}

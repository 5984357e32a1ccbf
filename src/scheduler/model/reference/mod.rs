//! The rules, written as plainly as possible: one list of requests, scanned for every question.
//!
//! It predicts each decision but two: the fair queue's choice of tenant, and the victim among short
//! queues. It requires only that those be some tenant's oldest or newest request. The fairness tests
//! check those choices by their results. It knows no wide requests and no turns of a dispatcher.

mod arrivals;
mod events;
mod invariants;
mod options;
mod places;
mod rates;
mod turns;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use crate::name::{Name, NameMap};
use crate::policy::{Limits, Rules};
use crate::rejection::Reason;
use crate::scheduler::{
    Dismissal, Holder, Occupancy, Outcome, RequestId, SpareSlots, Throttle, Time,
};
use crate::ticket::{Class, MAX_COST, PerClass};

/// The only tenant that may have a rate.
pub(super) const RATE_LIMITED: &str = "d";
const GRACE: Duration = Duration::from_millis(10);

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Stage {
    Waiting,
    Granted,
    Running,
    Rejected(Reason),
    Revoked(Reason),
    /// It has had its one outcome. No event may mention it again.
    Gone,
}

pub(super) struct Request {
    pub(super) id: RequestId,
    pub(super) stage: Stage,
    has_permit: bool,
    guards: u32,
    is_responding: bool,
    tenant: Name,
    subtenant: Option<Name>,
    lane: Lane,
    group: Option<Name>,
    cost: u64,
    metered: u64,
    concluded: bool,
    promoted: bool,
    out_of_turn: bool,
    /// Its place in the order of dispatch, while it can be preempted.
    preemptible: Option<usize>,
    /// Whether preemption was on when it began.
    counts_for_preemption: bool,
    idle_at: Option<Time>,
    deadline: Time,
}

impl Request {
    fn shares_fifo_with(&self, other: &Self) -> bool {
        (&self.tenant, &self.subtenant, &self.lane, &self.group)
            == (&other.tenant, &other.subtenant, &other.lane, &other.group)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct Lane {
    class: Class,
    profile: Option<Name>,
}

pub(super) struct Reference {
    pub(super) rules: Arc<Rules>,
    pub(super) limits: Limits,
    pub(super) adaptive_ceiling: Option<usize>,
    pub(super) closed: bool,
    /// This scheduler's parts of the spare slots and of some caps, if it shares them with others.
    pub(super) spare_share: Option<SpareSlots>,
    cap_shares: NameMap<u32>,
    /// When the one tenant with a rate will have all its tokens.
    full_at: Time,
    /// In the order of arrival.
    pub(super) requests: Vec<Request>,
    now: Time,
    last_arrival: Time,
    ticket_weights: HashMap<Name, f64>,
    tiers: HashMap<Name, Option<Name>>,
    overrides: HashMap<Name, Throttle>,
    /// The tenant whose waiters the present operation evicts.
    evicted: Option<Name>,
    /// The class that a slot has just been taken for.
    preempting: Option<Class>,
    /// Once a cap may have held a request back, `arrivals` no longer says which lane is the oldest.
    has_had_caps: bool,
    arrivals: HashMap<Lane, Vec<Time>>,
    /// For each dispatch from the queue, the class if it was a promotion.
    dispatches: Vec<Option<Class>>,
    /// The final cost that the next event about one must give; `None` for a refund.
    conclusion: Option<Option<u64>>,
    /// What the gauges would read, from the events alone.
    gauges: PerClass<Occupancy>,
}

fn has_caps(rules: &Rules) -> bool {
    let all = rules.tenants.iter().chain(rules.tiers.iter()).map(|(_, rules)| rules);
    all.chain([&rules.default_tenant])
        .any(|rules| rules.max_in_flight.is_some() || !rules.rates.is_empty())
}

impl Reference {
    pub(super) fn new(rules: Arc<Rules>, limits: Limits) -> Self {
        Self {
            has_had_caps: has_caps(&rules),
            tiers: HashMap::new(),
            overrides: HashMap::new(),
            evicted: None,
            preempting: None,
            rules,
            limits,
            adaptive_ceiling: None,
            closed: false,
            spare_share: None,
            cap_shares: NameMap::default(),
            full_at: Time::ZERO,
            requests: Vec::new(),
            now: Time::ZERO,
            last_arrival: Time::ZERO,
            ticket_weights: HashMap::new(),
            arrivals: HashMap::new(),
            dispatches: Vec::new(),
            conclusion: None,
            gauges: PerClass::default(),
        }
    }

    pub(super) fn reconfigure(&mut self, rules: Arc<Rules>, limits: Limits) {
        self.has_had_caps |= has_caps(&rules);
        let restarts_idle_time = limits.idle_timeout != self.limits.idle_timeout;
        self.tiers
            .values_mut()
            .for_each(|tier| _ = tier.take_if(|name| rules.tiers.get(name).is_none()));
        (self.rules, self.limits) = (rules, limits);
        if restarts_idle_time {
            (0..self.requests.len()).for_each(|position| self.restart_idle_time(position));
        }
    }

    fn ceiling(&self) -> usize {
        self.limits.capacity.min(self.adaptive_ceiling.unwrap_or(usize::MAX))
    }

    fn waiting(&self) -> impl DoubleEndedIterator<Item = &Request> {
        self.requests.iter().filter(|request| request.stage == Stage::Waiting)
    }

    fn in_flight(&self) -> impl Iterator<Item = &Request> {
        self.requests
            .iter()
            .filter(|request| matches!(request.stage, Stage::Granted | Stage::Running))
    }

    pub(super) fn begin(&mut self, now: Time) {
        (self.now, self.evicted) = (now, None);
    }

    pub(super) fn poll(&mut self, position: usize, outcome: Option<Result<(), Dismissal>>) {
        let Request { stage, tenant, .. } = &mut self.requests[position];
        *stage = match (*stage, outcome) {
            (Stage::Waiting, None) => Stage::Waiting,
            (Stage::Granted, Some(Ok(_))) => Stage::Running,
            (Stage::Rejected(reason), Some(Err(Dismissal { verdict, tenant: whose, .. })))
                if verdict.reason == reason =>
            {
                assert_eq!(whose, *tenant);
                assert!(
                    (1_000..=60_000).contains(&verdict.retry_after_millis)
                        || whose.as_str() == RATE_LIMITED
                );
                Stage::Gone
            }
            (stage, _) => panic!("the wrong outcome for a request that is {stage:?}"),
        };
    }

    pub(super) fn cancel(&mut self, position: usize) {
        self.leave(position, Stage::Gone);
    }

    fn leave(&mut self, position: usize, next: Stage) {
        if self.requests[position].stage == Stage::Granted {
            self.return_token(position);
        }
        let request = &mut self.requests[position];
        if std::mem::replace(&mut request.stage, next) == Stage::Waiting {
            self.arrivals.get_mut(&request.lane).unwrap().pop();
        }
    }

    pub(super) fn meter(&mut self, position: usize, cost: u64) {
        let request = &mut self.requests[position];
        request.metered = request.metered.saturating_add(cost);
        self.restart_idle_time(position);
    }

    pub(super) fn conclude(&mut self, position: usize, outcome: Outcome) {
        let request = &mut self.requests[position];
        if !std::mem::replace(&mut request.concluded, true) {
            self.conclusion = Some(match outcome {
                Outcome::Settled(cost) => Some(cost.min(MAX_COST)),
                Outcome::Unsettled => Some(request.cost.max(request.metered).min(MAX_COST)),
                Outcome::Refunded => None,
            });
            if outcome == Outcome::Refunded {
                self.return_token(position);
            }
        }
    }

    /// Returns the holder that lets go. Where there is a choice, `permit_first` decides.
    pub(super) fn release(&mut self, position: usize, permit_first: bool) -> Holder {
        let request = &mut self.requests[position];
        let is_permit = request.has_permit && (permit_first || request.guards == 0);
        request.has_permit &= !is_permit;
        request.guards -= u32::from(!is_permit);
        if request.has_permit || request.guards > 0 {
            self.restart_idle_time(position);
        } else {
            self.conclude(position, Outcome::Unsettled);
            self.requests[position].stage = Stage::Gone;
        }
        if is_permit { Holder::Permit } else { Holder::Guard }
    }

    pub(super) fn position(&self, id: RequestId) -> usize {
        self.requests
            .iter()
            .position(|request| request.id == id && request.stage != Stage::Gone)
            .expect("no such request")
    }
}

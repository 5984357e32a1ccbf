//! The rules, written as plainly as possible: one list of requests, scanned for every question.
//!
//! It predicts each decision but one, the fair queue's choice of tenant, which it only requires to
//! be some tenant's oldest request. The fairness oracle checks those choices.

mod arrivals;
mod events;
mod invariants;
mod options;
mod places;
mod turns;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use crate::name::Name;
use crate::policy::{Limits, Rules};
use crate::rejection::{Reason, Verdict};
use crate::scheduler::{Occupancy, Outcome, RequestId, Throttle, Time};
use crate::ticket::{Class, MAX_COST, PerClass};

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
    pub(super) holders: u32,
    tenant: Name,
    lane: Lane,
    group: Option<Name>,
    cost: u64,
    metered: u64,
    concluded: bool,
    promoted: bool,
    /// Its place in the order of dispatch, while it can be preempted.
    pub(super) preemptible: Option<usize>,
    idle_at: Option<Time>,
    timeout: Duration,
    /// `None` until the clock is next read.
    deadline: Option<Time>,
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
    /// In the order of arrival.
    pub(super) requests: Vec<Request>,
    now: Time,
    clock_was_read: bool,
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

impl Reference {
    pub(super) fn new(rules: Arc<Rules>, limits: Limits) -> Self {
        Self {
            has_had_caps: rules.restricts_tenants,
            tiers: HashMap::new(),
            overrides: HashMap::new(),
            evicted: None,
            preempting: None,
            rules,
            limits,
            adaptive_ceiling: None,
            closed: false,
            requests: Vec::new(),
            now: Time::ZERO,
            clock_was_read: false,
            last_arrival: Time::ZERO,
            ticket_weights: HashMap::new(),
            arrivals: HashMap::new(),
            dispatches: Vec::new(),
            conclusion: None,
            gauges: PerClass::default(),
        }
    }

    pub(super) fn reconfigure(&mut self, rules: Arc<Rules>, limits: Limits) {
        self.has_had_caps |= rules.restricts_tenants;
        self.tiers
            .values_mut()
            .for_each(|tier| _ = tier.take_if(|name| rules.tiers.get(name).is_none()));
        (self.rules, self.limits) = (rules, limits);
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

    pub(super) fn begin(&mut self, reading: Option<Time>) {
        (self.clock_was_read, self.evicted) = (reading.is_some(), None);
        let Some(now) = reading else {
            return assert_eq!(self.waiting().count(), 0, "time stood still for a waiter");
        };
        self.now = now;
        for request in &mut self.requests {
            request.deadline.get_or_insert(now.plus(request.timeout));
        }
    }

    pub(super) fn poll(&mut self, position: usize, outcome: Option<Result<(), (Verdict, Name)>>) {
        let Request { stage, tenant, .. } = &mut self.requests[position];
        *stage = match (*stage, outcome) {
            (Stage::Waiting, None) => Stage::Waiting,
            (Stage::Granted, Some(Ok(_))) => Stage::Running,
            (Stage::Rejected(reason), Some(Err((verdict, whose)))) if verdict.reason == reason => {
                assert_eq!(whose, *tenant);
                assert!((1_000..=60_000).contains(&verdict.retry_after_millis));
                Stage::Gone
            }
            (stage, outcome) => panic!("{outcome:?} for a request that is {stage:?}"),
        };
    }

    pub(super) fn cancel(&mut self, position: usize) {
        self.leave(position, Stage::Gone);
    }

    fn leave(&mut self, position: usize, next: Stage) {
        let request = &mut self.requests[position];
        if std::mem::replace(&mut request.stage, next) == Stage::Waiting {
            self.arrivals.get_mut(&request.lane).unwrap().pop();
        }
    }

    pub(super) fn meter(&mut self, position: usize, cost: u64) {
        let request = &mut self.requests[position];
        request.metered = request.metered.saturating_add(cost);
        if request.idle_at.is_some() {
            self.progress(position);
        }
    }

    pub(super) fn conclude(&mut self, position: usize, outcome: Outcome) {
        let request = &mut self.requests[position];
        if !std::mem::replace(&mut request.concluded, true) {
            self.conclusion = Some(match outcome {
                Outcome::Settled(cost) => Some(cost.min(MAX_COST)),
                Outcome::Unsettled => Some(request.cost.max(request.metered).min(MAX_COST)),
                Outcome::Refunded => None,
            });
        }
    }

    pub(super) fn release(&mut self, position: usize) {
        self.requests[position].holders -= 1;
        if self.requests[position].holders == 0 {
            self.conclude(position, Outcome::Unsettled);
            self.requests[position].stage = Stage::Gone;
        }
    }

    fn position(&self, id: RequestId) -> usize {
        self.requests
            .iter()
            .position(|request| request.id == id && request.stage != Stage::Gone)
            .expect("no such request")
    }
}

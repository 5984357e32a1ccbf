//! The rules, written as plainly as possible: one list of requests, scanned for every question.
//!
//! It predicts each decision but one, the fair queue's choice of tenant, which it only requires to
//! be some tenant's oldest request. The fairness oracle checks those choices.

mod options;
mod places;
mod turns;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use crate::name::Name;
use crate::policy::{Limits, Rules};
use crate::rejection::{Reason, Verdict};
use crate::scheduler::{
    Claim, Event, Kind, Occupancy, Outcome, RequestId, RequestRef, Scheduler, Throttle, Time,
};
use crate::ticket::{Class, MAX_COST, PerClass, Ticket};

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

    /// The ticket as a request, not yet in the list.
    fn describe(&self, ticket: &Ticket) -> (Lane, Option<Name>) {
        let profile = ticket.profile.clone().filter(|name| self.rules.profiles.get(name).is_some());
        let listed = self.rules.tenants.get(&ticket.tenant);
        let declared = ticket.group.clone().filter(|name| self.rules.groups.get(name).is_some());
        let undeclared = match self.rules.other_weight {
            Some(_) => listed.is_none().then_some(Name::OTHER),
            None => ticket.group.clone(),
        };
        let group = listed.and_then(|terms| terms.group.clone()).or(declared).or(undeclared);
        let class = self
            .ticket_terms(ticket)
            .find_map(|terms| terms.max_class)
            .unwrap_or(Class::System)
            .min(ticket.class);
        (Lane { class, profile }, group)
    }

    fn add(&mut self, ticket: &Ticket, id: RequestId, stage: Stage) {
        let (lane, group) = self.describe(ticket);
        let mut timeout =
            self.limits.queue_timeout[lane.class].min(ticket.timeout.unwrap_or(Duration::MAX));
        self.last_arrival = self.now.max(self.last_arrival.plus(Duration::from_nanos(1)));
        if stage == Stage::Waiting {
            assert!(self.clock_was_read);
            self.arrivals.entry(lane.clone()).or_default().push(self.last_arrival);
        } else {
            timeout = timeout.max(GRACE);
        }
        self.ticket_weights
            .insert(ticket.tenant.clone(), ticket.weight.map_or(1.0, |weight| weight.get()));
        self.tiers.insert(ticket.tenant.clone(), self.tier_of(ticket));
        self.requests.push(Request {
            preemptible: self.expose().filter(|_| stage != Stage::Waiting),
            idle_at: None,
            id,
            stage,
            holders: 1,
            tenant: ticket.tenant.clone(),
            lane,
            group,
            cost: ticket.cost,
            metered: 0,
            concluded: false,
            promoted: false,
            timeout,
            deadline: self.clock_was_read.then(|| self.now.plus(timeout)),
        });
    }

    pub(super) fn arrive(
        &mut self,
        ticket: &Ticket,
        result: Result<RequestId, Verdict>,
        mut events: &[Event],
    ) {
        let screened = self.screen(ticket);
        events = self.follow_new_tier(events);
        let can_run = screened.is_ok() && self.can_run(ticket);
        let expected =
            screened.and_then(|()| if can_run { Ok(Vec::new()) } else { self.victims(ticket) });
        match (result, expected) {
            (Err(verdict), Err(reason)) => assert_eq!(verdict.reason, reason),
            (Ok(id), Ok(victims)) => {
                if !victims.is_empty() {
                    let victim =
                        events[0].wake.filter(|id| victims.contains(id)).expect("the wrong victim");
                    assert_eq!(
                        events[0].kind,
                        Kind::Rejected { from: Claim::Place, reason: Reason::Displaced }
                    );
                    self.leave(self.position(victim), Stage::Rejected(Reason::Displaced));
                    self.count(&events[0]);
                    events = &events[1..];
                }
                self.add(ticket, id, if can_run { Stage::Granted } else { Stage::Waiting });
            }
            (result, expected) => panic!("got {result:?}, expected {expected:?}"),
        }
        self.follow(events);
    }

    /// A ticket's new tier can let its tenant's backlog run, or preempt, before the ticket itself is seen to.
    fn follow_new_tier<'a>(&mut self, events: &'a [Event]) -> &'a [Event] {
        let is_for_the_ticket = |event: &Event| {
            !matches!(
                event.kind,
                Kind::Dispatched { from: Claim::Place, .. }
                    | Kind::Rejected { reason: Reason::Preempted, .. }
                    | Kind::Revoked { .. }
                    | Kind::Refunded
            )
        };
        let (before, rest) = events.split_at(events.iter().position(is_for_the_ticket).unwrap());
        self.follow(before);
        rest
    }

    pub(super) fn try_run(
        &mut self,
        ticket: &Ticket,
        result: Result<RequestRef, Verdict>,
        events: &[Event],
    ) {
        let screened = self.screen(ticket);
        let events = self.follow_new_tier(events);
        let expected =
            screened.err().or_else(|| (!self.can_run(ticket)).then_some(Reason::QueueFull));
        assert_eq!(result.err().map(|verdict| verdict.reason), expected);
        if let Ok(request) = result {
            self.add(ticket, request.id, Stage::Running);
        }
        self.follow(events);
    }

    pub(super) fn adopt(&mut self, ticket: &Ticket, request: RequestRef) {
        self.add(ticket, request.id, Stage::Running);
        self.requests.last_mut().unwrap().preemptible = None;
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

    /// Checks that each decision was allowed when it was made.
    pub(super) fn follow(&mut self, events: &[Event]) {
        for (index, event) in events.iter().enumerate() {
            self.count(event);
            // A revoked request's cost is made final just before it is told.
            if let (None, Kind::Settled { .. } | Kind::Refunded) = (self.conclusion, event.kind) {
                let Event { kind: Kind::Revoked { reason }, wake: Some(id), .. } =
                    events[index + 1]
                else {
                    panic!("an unasked outcome")
                };
                self.conclude(
                    self.position(id),
                    if reason == Reason::Idle { Outcome::Unsettled } else { Outcome::Refunded },
                );
            }
            match (event.kind, event.wake.map(|id| self.position(id))) {
                (Kind::Dispatched { promoted, .. }, Some(position)) => {
                    self.dispatch(position, promoted)
                }
                (Kind::Rejected { reason, from }, Some(position)) => {
                    let request = &self.requests[position];
                    assert!(matches!(
                        (request.stage, from),
                        (Stage::Waiting, Claim::Place) | (Stage::Granted, Claim::Slot)
                    ));
                    match reason {
                        Reason::TimedOut => {
                            assert!(request.deadline.unwrap() <= self.now, "expired early")
                        }
                        Reason::Closed => assert!(self.closed && from == Claim::Place),
                        Reason::Preempted => self.check_preemption(position),
                        _ => assert_eq!(
                            self.evicted.as_ref(),
                            Some(&request.tenant),
                            "rejected for no cause: {reason:?}"
                        ),
                    }
                    self.leave(position, Stage::Rejected(reason));
                }
                (Kind::Revoked { reason }, Some(position)) => {
                    assert!(
                        self.requests[position].stage == Stage::Running
                            && self.requests[position].concluded
                    );
                    match reason {
                        Reason::Idle => {
                            assert!(self.requests[position].idle_at.unwrap() <= self.now)
                        }
                        _ => self.check_preemption(position),
                    }
                    self.requests[position].stage = Stage::Revoked(reason);
                }
                (Kind::Settled { cost } | Kind::Released { settled: Some(cost) }, _) => {
                    assert_eq!(self.conclusion.take(), Some(Some(cost)))
                }
                (Kind::Refunded, _) => assert_eq!(self.conclusion.take(), Some(None)),
                _ => {}
            }
        }
        assert_eq!(self.conclusion, None, "a final cost was not reported");
    }

    fn count(&mut self, event: &Event) {
        let gauges = &mut self.gauges[event.tags.class];
        let (gave_up, took) = match event.kind {
            Kind::Queued => (Claim::Nothing, Claim::Place),
            Kind::Dispatched { from, .. } => (from, Claim::Slot),
            Kind::Rejected { from, .. } | Kind::Cancelled { from } => (from, Claim::Nothing),
            Kind::Released { .. } | Kind::Revoked { .. } => (Claim::Slot, Claim::Nothing),
            _ => return,
        };
        gauges.queued = gauges.queued + usize::from(took == Claim::Place)
            - usize::from(gave_up == Claim::Place);
        gauges.in_flight = gauges.in_flight + usize::from(took == Claim::Slot)
            - usize::from(gave_up == Claim::Slot);
    }

    pub(super) fn check_nothing_is_overdue(&self) {
        assert!(
            self.in_flight().all(|request| request.idle_at.is_none_or(|at| at > self.now)),
            "not revoked on time"
        );
        for request in self
            .requests
            .iter()
            .filter(|request| matches!(request.stage, Stage::Waiting | Stage::Granted))
        {
            assert!(
                request.deadline.is_none_or(|deadline| deadline > self.now),
                "not expired on time"
            );
        }
    }

    /// What must hold between operations.
    pub(super) fn check(&self, scheduler: &Scheduler) {
        self.check_nothing_is_overdue();
        assert_eq!(scheduler.ceiling(), self.ceiling());
        assert_eq!(self.eligible().count(), 0, "a slot is idle while a request waits");
        assert_eq!((self.due_preemption(), self.preempting), (None, None));
        assert!(self.waiting().all(|request| Some(&request.tenant) != self.evicted.as_ref()));
        for request in self.requests.iter().filter(|request| request.stage != Stage::Gone) {
            let revocation = scheduler
                .revocation(request.id)
                .map(|(verdict, tenant)| (Stage::Revoked(verdict.reason), tenant));
            assert_eq!(
                revocation,
                matches!(request.stage, Stage::Revoked(_))
                    .then(|| (request.stage, request.tenant.clone()))
            );
        }
        assert!(!self.closed || self.waiting().count() == 0);
        assert!(self.waiting().all(|request| Some(scheduler.next_deadline()) <= request.deadline));

        let counts = PerClass::from_fn(|class| Occupancy {
            in_flight: self.in_flight().filter(|request| request.lane.class == class).count(),
            queued: self.waiting().filter(|request| request.lane.class == class).count(),
        });
        assert_eq!((scheduler.classes(), self.gauges), (counts, counts));
        let live: std::collections::HashSet<_> =
            self.waiting().chain(self.in_flight()).map(|request| &request.tenant).collect();
        let least = live.len().saturating_sub(scheduler.unbooked.len());
        assert!(
            (least..=live.len().max(self.limits.max_tracked_tenants))
                .contains(&scheduler.tracked_tenants())
        );
    }
}

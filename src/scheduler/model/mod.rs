//! Model tests: random operations go to the scheduler, and a naive reference checks each decision.
//!
//! `MODEL_CASES` sets how many runs there are, and `MODEL_SEED` which.

mod operations;
mod reference;
mod shards;

use std::time::Duration;

use proptest::collection::vec;
use proptest::test_runner::{Config, RngSeed, TestRunner};

use self::operations::{Constants, Operation, Setup, constants, operation, setup};
use self::reference::{Reference, Stage};
use self::shards::Shards;
use super::{
    Allocation, CapShares, Chore, Event, Events, Kind, Outcome, Patience, RequestId, Scheduler,
    Throttle, Time,
};
use crate::name::Name;
use crate::rejection::{Reason, Verdict};
use crate::ticket::Ticket;

fn take(events: &mut Events) -> Vec<Event> {
    let events = std::mem::take(events);
    events
        .iter()
        .copied()
        .filter(|event| !matches!(event.kind, Kind::UnknownTier | Kind::OverRate { .. }))
        .collect()
}

fn is_held(stage: Stage) -> bool {
    matches!(stage, Stage::Running | Stage::Revoked(_))
}

struct Run {
    scheduler: Scheduler,
    reference: Reference,
    shards: Shards,
    constants: Constants,
    now: Time,
}

impl Run {
    fn new(setup: &Setup, constants: Constants) -> Self {
        let (rules, limits) = setup.build(constants);
        let reference = Reference::new(rules.clone(), limits.clone());
        let (scheduler, shards) = (Scheduler::new(rules, limits, 7), Shards::default());
        Self { scheduler, reference, shards, constants, now: Time::ZERO }
    }

    /// The position in the reference of the nth request, counting round, whose stage is wanted.
    fn pick(&self, nth: usize, wanted: impl Fn(Stage) -> bool) -> Option<usize> {
        let requests = self.reference.requests.iter().enumerate();
        let found: Vec<_> = requests.filter(|(_, request)| wanted(request.stage)).collect();
        found.get(nth.checked_rem(found.len())?).map(|&(position, _)| position)
    }

    fn step(&mut self, operation: &Operation) {
        if let Operation::Wait(millis) = operation {
            self.now = self.now.plus(Duration::from_millis(*millis));
        }
        let mut events = Events::default();
        self.scheduler.tick(self.now, &mut events);
        self.reference.begin(self.now);
        self.reference.follow(&take(&mut events));
        self.recall_if_due();
        self.reference.check_nothing_is_overdue();

        self.apply(operation, &mut events);
        self.recall_if_due();
        self.scheduler.trim();
        self.reference.check(&mut self.scheduler, &self.shards.lent());
    }

    fn recall(&mut self) {
        self.shards.recall(&mut self.scheduler, &mut self.reference, self.now);
    }

    fn recall_if_due(&mut self) {
        if self.scheduler.lender().must_recall() {
            self.recall();
        }
    }

    fn arrive(
        &mut self,
        ticket: &Ticket,
        patience: Patience,
        events: &mut Events,
    ) -> Result<RequestId, Verdict> {
        let outcome = self.scheduler.arrive(ticket, patience, events).or_else(|| {
            self.recall();
            self.scheduler.arrive(ticket, patience, events)
        });
        outcome.unwrap().map(|request| request.id)
    }

    /// Returns the request, if it runs.
    fn try_run(&mut self, ticket: &Ticket, events: &mut Events) -> Option<RequestId> {
        let result = self.arrive(ticket, Patience::NowOrNever, events);
        self.reference.try_start(ticket, result, &take(events));
        let id = result.ok()?;
        self.reference
            .poll(self.reference.position(id), self.scheduler.collect(id).map(|_| Ok(())));
        Some(id)
    }

    fn apply(&mut self, operation: &Operation, events: &mut Events) {
        let is_pending =
            |stage| matches!(stage, Stage::Waiting | Stage::Granted | Stage::Rejected(_));
        let target = match *operation {
            Operation::Poll(nth) | Operation::Cancel(nth) => self.pick(nth, is_pending),
            Operation::Collect(nth) => self.pick(nth, |stage| stage == Stage::Granted),
            Operation::Meter(nth, _)
            | Operation::Conclude(nth, _)
            | Operation::Progress(nth)
            | Operation::Release(nth) => self.pick(nth, is_held),
            Operation::Hold(nth) => self.pick(nth, |stage| stage == Stage::Running),
            _ => None,
        };
        match (operation, target) {
            (Operation::Arrive(ticket), _) => {
                let result = self.arrive(ticket, Patience::Waits, events);
                return self.reference.arrive(ticket, result, &take(events));
            }
            (Operation::TryRun(ticket), _) => {
                self.try_run(ticket, events);
                return;
            }
            (Operation::OnShard(shard, ticket), _) => {
                if !self.shards.start(*shard, ticket, &mut self.reference, self.now) {
                    if let Some(id) = self.try_run(ticket, events) {
                        self.shards.borrow(*shard, id, ticket, &mut self.scheduler);
                    }
                }
                return;
            }
            (Operation::Release(_), Some(position))
                if self.shards.finish(position, &mut self.reference, self.now) =>
            {
                return;
            }
            (_, Some(position)) => {
                self.shards.take_over(position, &mut self.scheduler, &mut self.reference)
            }
            (
                Operation::Adopt(_)
                | Operation::Revise(_)
                | Operation::Reconfigure(_)
                | Operation::Override { .. }
                | Operation::Share { .. }
                | Operation::Close,
                _,
            ) => self.recall(),
            _ => {}
        }
        let Self { scheduler, reference, .. } = self;
        match (operation, target.map(|position| (position, reference.requests[position].id))) {
            (Operation::Adopt(ticket), _) => {
                let id = scheduler.adopt(ticket, events).id;
                reference.adopt(ticket, id);
                assert!(scheduler.collect(id).is_some_and(|admitted| !admitted.preemptible));
            }
            (Operation::Poll(_) | Operation::Collect(_), Some((position, id))) => {
                let admitted = scheduler.collect(id).map(|_| Ok(()));
                reference.poll(position, admitted.or_else(|| scheduler.take_rejection(id).map(Err)))
            }
            (Operation::Cancel(_), Some((position, id))) => {
                scheduler.cancel(id, events);
                reference.cancel(position);
            }
            (&Operation::Meter(_, cost), Some((position, id))) => {
                scheduler.running(id).meter(cost);
                reference.meter(position, cost);
            }
            (&Operation::Conclude(_, outcome), Some((position, id))) => {
                scheduler.running(id).conclude_early(outcome, events);
                reference.conclude(position, outcome);
            }
            (Operation::Hold(_), Some((position, id))) => {
                assert!(scheduler.running(id).add_guard());
                reference.add_guard(position);
            }
            (&Operation::Release(nth), Some((position, id))) => {
                scheduler.running(id).release(reference.release(position, nth % 2 == 0), events);
            }
            (&Operation::Revise(ceiling), _) => {
                reference.adaptive_ceiling = ceiling;
                scheduler.set_ceiling(ceiling, events);
            }
            (Operation::Reconfigure(setup), _) => {
                let (rules, limits) = setup.build(self.constants);
                reference.reconfigure(rules.clone(), limits.clone());
                let (mut chore, _) = Chore::reconfigure(scheduler, rules, limits, self.now);
                while chore.step(scheduler, events) {}
                scheduler.set_ceiling(reference.adaptive_ceiling, events);
            }
            (Operation::Progress(_), Some((position, id))) => {
                scheduler.running(id).progress();
                reference.progress(position);
            }
            (&Operation::Override { tenant, max_in_flight, lifetime, evict }, _) => {
                let expiry = self.now.plus(lifetime.max(Duration::from_millis(1)));
                let throttle =
                    max_in_flight.map(|max_in_flight| Throttle::to(max_in_flight, expiry));
                reference.set_override(&Name::new(tenant), throttle, evict);
                let tenant = Name::new(tenant);
                let eviction = evict.then_some(Reason::Blocked);
                let mut chore = Chore::set_override(scheduler, &tenant, throttle, eviction, events);
                while chore.step(scheduler, events) {}
            }
            (&Operation::Share { spare, cap }, _) => {
                // The two apply one after the other, and each may start requests.
                let mut caps = CapShares::default();
                caps.tenants.extend(cap.map(|cap| (Name::new("a"), cap)));
                reference.share_caps(&caps);
                Allocation { spare, caps, ..Allocation::default() }.apply(scheduler, events);
                reference.follow(&take(events));
                reference.spare_share = spare;
                scheduler.set_ceiling(reference.adaptive_ceiling, events);
            }
            (Operation::Close, _) => {
                reference.closed = true;
                let mut chore = Chore::close();
                while chore.step(scheduler, events) {}
            }
            _ => {}
        }
        reference.follow(&take(events));
    }

    /// Brings every request to its outcome, after which nothing may be left.
    fn finish(mut self) {
        self.step(&Operation::Close);
        while self.pick(0, |stage| stage != Stage::Gone).is_some() {
            self.step(&Operation::Poll(0));
            self.step(&Operation::Conclude(0, Outcome::Settled(1)));
            self.step(&Operation::Release(0));
        }
        let (scheduler, events) = (&mut self.scheduler, &mut Events::default());
        scheduler.ledger.queue.forgive_debts();
        scheduler.tick(self.now.plus(Duration::from_secs(3600)), events);
        while scheduler.forget_step() {}
        assert_eq!(scheduler.next_deadline(), Time::NEVER);
        assert_eq!((scheduler.ledger.tenants.len(), scheduler.ledger.tenants.waiting()), (0, 0));
        assert!(scheduler.ledger.requests.is_empty() && scheduler.ledger.queue.remembers_nothing());
    }
}

#[test]
fn every_decision_agrees_with_the_naive_reference() {
    let setting =
        |name, default| std::env::var(name).map_or(default, |value| value.parse().unwrap());
    let config = Config {
        cases: setting("MODEL_CASES", 1000) as u32,
        rng_seed: RngSeed::Fixed(setting("MODEL_SEED", 1)),
        failure_persistence: None,
        ..Config::default()
    };
    let (lent, cases) = (std::cell::Cell::new(0), config.cases as usize);
    let runs = (setup(), constants(), vec(operation(), 0..400));
    let result = TestRunner::new(config).run(&runs, |(setup, constants, mut operations)| {
        for operation in operations.iter_mut().filter(|_| !constants.has_subtenants) {
            if let Operation::Arrive(ticket)
            | Operation::TryRun(ticket)
            | Operation::OnShard(_, ticket)
            | Operation::Adopt(ticket) = operation
            {
                ticket.subtenant = None;
            }
        }
        for (nth, operation) in operations.iter_mut().enumerate() {
            match operation {
                Operation::Arrive(_) if constants.is_calm && nth % 4 > 0 => {
                    *operation =
                        if nth % 4 == 1 { Operation::Collect(nth) } else { Operation::Release(nth) }
                }
                Operation::Revise(Some(ceiling)) if constants.is_calm => *ceiling *= 10,
                Operation::OnShard(..) if !constants.is_calm => *operation = Operation::Poll(nth),
                _ => {}
            }
        }
        let mut run = Run::new(&setup, constants);
        operations.iter().for_each(|operation| run.step(operation));
        lent.set(lent.get() + run.shards.starts);
        run.finish();
        Ok(())
    });
    result.unwrap_or_else(|failure| panic!("{failure}"));
    assert!(2 * lent.get() > cases, "only {} requests ran on shards", lent.get());
}

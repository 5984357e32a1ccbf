//! Checks the scheduler's events against the rules, and follows them.

use super::{Reference, Stage};
use crate::rejection::Reason;
use crate::scheduler::{Event, Held, Kind, Outcome, Pick};

impl Reference {
    /// Checks that each decision was allowed when it was made.
    pub(in super::super) fn follow(&mut self, events: &[Event]) {
        for (index, event) in events.iter().enumerate() {
            self.count(event);
            // A revoked request's cost is made final just before it is told.
            if let (None, Kind::Settled { .. } | Kind::Refunded) = (self.conclusion, event.kind) {
                let Event { kind: Kind::Revoked { reason }, wake: Some(id), .. } =
                    events[index + 1]
                else {
                    panic!("an unasked outcome")
                };
                // Its refund may give its tenant a token, but the choice has been made by then.
                if reason == Reason::Preempted {
                    self.check_preemption(self.position(id));
                }
                self.conclude(
                    self.position(id),
                    if reason == Reason::Idle { Outcome::Unsettled } else { Outcome::Refunded },
                );
            }
            match (event.kind, event.wake.map(|id| self.position(id))) {
                (Kind::Dispatched { pick, .. }, Some(position)) => {
                    self.dispatch(position, pick == Pick::Promoted, pick == Pick::OutOfTurn)
                }
                (Kind::Rejected { reason, from }, Some(position)) => {
                    let request = &self.requests[position];
                    assert!(matches!(
                        (request.stage, from),
                        (Stage::Waiting, Held::Place) | (Stage::Granted, Held::Slot)
                    ));
                    match reason {
                        Reason::TimedOut | Reason::RateLimited => {
                            assert!(request.deadline <= self.now, "expired early")
                        }
                        Reason::QueueFull | Reason::TenantQueueFull => {
                            assert_eq!(position + 1, self.requests.len(), "not the newcomer")
                        }
                        Reason::Closed => assert!(self.closed && from == Held::Place),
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
                        _ if self.preempting.is_some() => {}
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

    pub(super) fn count(&mut self, event: &Event) {
        let gauges = &mut self.gauges[event.labels.class];
        let (gave_up, took) = match event.kind {
            Kind::Queued => (Held::Nothing, Held::Place),
            Kind::Dispatched { from, .. } => (from, Held::Slot),
            Kind::Rejected { from, .. } | Kind::Cancelled { from } => (from, Held::Nothing),
            Kind::Released { .. } | Kind::Revoked { .. } => (Held::Slot, Held::Nothing),
            _ => return,
        };
        gauges.queued =
            gauges.queued + usize::from(took == Held::Place) - usize::from(gave_up == Held::Place);
        gauges.in_flight =
            gauges.in_flight + usize::from(took == Held::Slot) - usize::from(gave_up == Held::Slot);
    }
}

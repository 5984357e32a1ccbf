//! What must hold of the scheduler between operations.

use super::{Reference, Stage};
use crate::scheduler::{Occupancy, Scheduler};
use crate::ticket::PerClass;

impl Reference {
    pub(in super::super) fn check_nothing_is_overdue(&self) {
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

    pub(in super::super) fn check(&self, scheduler: &Scheduler) {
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

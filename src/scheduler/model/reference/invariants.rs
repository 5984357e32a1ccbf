//! What must hold of the scheduler between operations.

use super::{Reference, Stage};
use crate::scheduler::{Dismissal, Occupancy, RequestId, Scheduler};
use crate::ticket::PerClass;

impl Reference {
    pub(in super::super) fn check_nothing_is_overdue(&self) {
        assert!(
            self.in_flight().all(|request| request.idle_at.is_none_or(|at| at > self.now)),
            "not revoked on time"
        );
        // A grant that nobody collects may stay for as long as nobody wants its slot.
        let is_wanted = self.waiting().count() > 0;
        let pending = self.requests.iter().filter(|request| {
            is_wanted && matches!(request.stage, Stage::Waiting | Stage::Granted)
        });
        pending.for_each(|request| assert!(request.deadline > self.now, "not expired on time"));
    }

    pub(in super::super) fn check(&self, scheduler: &mut Scheduler, lent: &[RequestId]) {
        self.check_nothing_is_overdue();
        assert_eq!(scheduler.readings().ceiling(), self.ceiling());
        assert_eq!(self.eligible().len(), 0, "a slot is idle while a request waits");
        assert_eq!((self.due_preemption(), self.preempting), (None, None));
        assert!(self.waiting().all(|request| Some(&request.tenant) != self.evicted.as_ref()));
        let live = self.requests.iter().filter(|request| request.stage != Stage::Gone);
        for request in live.filter(|request| !lent.contains(&request.id)) {
            let revocation = scheduler
                .dismissal(request.id)
                .filter(|_| !matches!(request.stage, Stage::Rejected(_)))
                .map(|Dismissal { verdict, tenant, .. }| (Stage::Revoked(verdict.reason), tenant));
            assert_eq!(
                revocation,
                matches!(request.stage, Stage::Revoked(_))
                    .then(|| (request.stage, request.tenant.clone()))
            );
        }
        assert!(!self.closed || self.waiting().count() == 0);
        assert!(self.waiting().all(|request| scheduler.next_deadline() <= request.deadline));

        let counts = PerClass::from_fn(|class| Occupancy {
            in_flight: self.in_flight().filter(|request| request.lane.class == class).count(),
            queued: self.waiting().filter(|request| request.lane.class == class).count(),
        });
        let mut known = scheduler.readings().classes();
        for request in self.in_flight().filter(|request| lent.contains(&request.id)) {
            known[request.lane.class].in_flight += 1;
        }
        assert_eq!((known, self.gauges), (counts, counts));
        if scheduler.lender().has_loans() {
            // Shards keep idle tenants from being forgotten.
            return;
        }
        let live: std::collections::HashSet<_> =
            self.waiting().chain(self.in_flight()).map(|request| &request.tenant).collect();
        assert!(
            (live.len()..=live.len().max(self.limits.max_tracked_tenants))
                .contains(&scheduler.readings().tracked_tenants())
        );
    }
}

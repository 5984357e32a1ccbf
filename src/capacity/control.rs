//! The loop that steps a controller and publishes its decisions.

use std::time::Duration;

use tokio::sync::watch;
use tokio::time::{Instant, sleep};

use super::{Controller, Observation};
use crate::admission::{Admission, ControlTap};
use crate::decision::Decision;
use crate::policy::PolicyError;
use crate::revision::CapacityRevision;

const LEAST_INTERVAL: Duration = Duration::from_millis(1);
/// An unchanged decision is published again this often, so that it does not lapse.
const REFRESH: Duration = Duration::from_secs(1);
/// A ceiling outlasts this many missed refreshes, since an overloaded runtime runs late.
const LIFETIME_IN_REFRESHES: u32 = 5;

impl Admission {
    /// Makes the future that runs `controller` for one partition; spawn it. The first step is taken
    /// now. Controllers of other partitions can publish on clones of `ceilings`.
    ///
    /// The future completes when the partition is gone: removed from the policy and drained, or
    /// dropped with the admission. Requests never wake it. See [`capacity`](crate::capacity).
    ///
    /// # Errors
    ///
    /// If the admission has no feed, or the policy does not declare the partition.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future stops the controller. Its last ceiling lapses after five seconds, or five
    /// steps if that is longer, and no other partition is affected.
    pub fn control<C: Controller, N: AsRef<str>>(
        &self,
        partition: N,
        controller: C,
        ceilings: watch::Sender<CapacityRevision>,
    ) -> Result<impl Future<Output = ()> + use<C, N>, PolicyError> {
        let tap = ControlTap::new(self.tap(partition.as_ref())?);
        let mut last = (Instant::now(), tap.read().map(|(_, timings)| timings).unwrap_or_default());
        let mut publisher =
            Publisher { partition: partition.as_ref().to_owned(), ceilings, published: None };
        let mut controller = controller;
        let mut step = move || {
            let (now, (levels, timings)) = (Instant::now(), tap.read()?);
            let (then, earlier) = std::mem::replace(&mut last, (now, timings));
            let seen =
                Observation { now, elapsed: now - then, levels, timings: timings.since(earlier) };
            let decision = controller.step(&seen);
            let interval = controller.interval().max(LEAST_INTERVAL);
            if publisher.publish_if_due(decision, now, interval) {
                tap.record(decision);
            }
            Some(interval)
        };
        let mut next = step();
        Ok(async move {
            while let Some(interval) = next {
                sleep(interval).await;
                next = step();
            }
        })
    }
}

struct Publisher {
    partition: String,
    ceilings: watch::Sender<CapacityRevision>,
    published: Option<(Decision, Instant)>,
}

impl Publisher {
    fn publish_if_due(&mut self, decision: Decision, now: Instant, interval: Duration) -> bool {
        let is_current = |(last, at): (Decision, Instant)| {
            last == decision && (now - at).saturating_add(interval) <= REFRESH
        };
        if self.published.is_some_and(is_current) {
            return false;
        }
        self.published = Some((decision, now));
        let expiry = now.checked_add(interval.max(REFRESH).saturating_mul(LIFETIME_IN_REFRESHES));
        self.ceilings.send_modify(|revision| match (decision.ceiling(), expiry) {
            (Some(ceiling), Some(expiry)) => {
                revision.set_ceiling_until(&self.partition, ceiling, expiry)
            }
            (Some(ceiling), None) => revision.set_ceiling(&self.partition, ceiling),
            (None, _) => revision.remove_ceiling(&self.partition),
        });
        true
    }
}

//! The loop that steps a controller and publishes its decisions.

use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use pin_project_lite::pin_project;
use tokio::sync::watch;
use tokio::time::{Instant, Sleep, sleep};

use super::{Controller, Observation};
use crate::admission::{Admission, PartitionHandle};
use crate::decision::Decision;
use crate::policy::PolicyError;
use crate::revision::CapacityRevision;
use crate::scheduler::Timings;

const LEAST_INTERVAL: Duration = Duration::from_millis(1);
/// An unchanged decision is published again this often, so that it does not lapse.
const REFRESH: Duration = Duration::from_secs(1);
/// A ceiling outlasts this many missed refreshes, since an overloaded runtime runs late.
const LIFETIME_IN_REFRESHES: u32 = 5;

impl Admission {
    /// Makes the future that runs `controller` for one partition; spawn it. The first step is taken
    /// now. See [`capacity`](crate::capacity).
    ///
    /// `ceilings` is the sender of the channel that [`with_feed`](Self::with_feed) was given, and other
    /// partitions' controllers can use clones of it. On any other channel the decisions are only
    /// shown, for you or a fleet to act on.
    ///
    /// # Errors
    ///
    /// If the admission has no feed, or the policy does not declare the partition.
    pub fn control<C: Controller>(
        &self,
        partition: impl AsRef<str>,
        controller: C,
        ceilings: watch::Sender<CapacityRevision>,
    ) -> Result<ControlLoop<C>, PolicyError> {
        let partition = partition.as_ref().to_owned();
        let handle = self.handle(&partition)?.into_controller();
        let timings = handle.timings();
        let mut stepper = Stepper {
            partition,
            controller,
            handle,
            ceilings,
            stepped: Instant::now(),
            timings,
            published: None,
        };
        Ok(ControlLoop { interval: stepper.step(), stepper, sleep: None })
    }
}

pin_project! {
    /// Steps a controller on its tick. Made by [`Admission::control`].
    ///
    /// It completes when the partition is gone: removed from the policy and drained, or dropped with
    /// the admission. Requests never wake it.
    ///
    /// # Cancel safety
    ///
    /// Dropping it stops the controller. Its last ceiling lapses within five seconds, or five steps if
    /// that is longer, and no other partition is affected.
    #[must_use = "spawn it, or the controller takes no further step"]
    pub struct ControlLoop<C> {
        stepper: Stepper<C>,
        interval: Option<Duration>,
        // Made when first polled, since it needs a runtime.
        #[pin]
        sleep: Option<Sleep>,
    }
}

impl<C: Controller> Future for ControlLoop<C> {
    type Output = ();

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        let mut this = self.project();
        loop {
            if let Some(sleep) = this.sleep.as_mut().as_pin_mut() {
                ready!(sleep.poll(cx));
                *this.interval = this.stepper.step();
            }
            let Some(interval) = *this.interval else { return Poll::Ready(()) };
            this.sleep.set(Some(sleep(interval)));
        }
    }
}

impl<C> fmt::Debug for ControlLoop<C> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ControlLoop")
            .field("partition", &self.stepper.partition)
            .finish_non_exhaustive()
    }
}

struct Stepper<C> {
    partition: String,
    controller: C,
    handle: PartitionHandle,
    ceilings: watch::Sender<CapacityRevision>,
    /// These two are as of the last step.
    stepped: Instant,
    timings: Timings,
    published: Option<(Decision, Instant)>,
}

impl<C: Controller> Stepper<C> {
    /// Returns the time until the next step, or `None` if the partition is gone.
    fn step(&mut self) -> Option<Duration> {
        let (now, (levels, timings, samples)) = (Instant::now(), self.handle.read(self.timings)?);
        let seen = Observation {
            now,
            elapsed: now - self.stepped,
            levels,
            samples,
            timings: timings.since(self.timings),
        };
        (self.stepped, self.timings) = (now, timings);
        let decision = self.controller.step(&seen);
        let interval = self.controller.interval().max(LEAST_INTERVAL);

        let is_current = |(last, at): (Decision, Instant)| {
            last == decision && (now - at).saturating_add(interval) <= REFRESH
        };
        if !self.published.is_some_and(is_current) {
            self.published = Some((decision, now));
            self.publish(
                decision,
                now.checked_add(interval.max(REFRESH).saturating_mul(LIFETIME_IN_REFRESHES)),
            );
        }
        Some(interval)
    }

    fn publish(&self, decision: Decision, expiry: Option<Instant>) {
        self.ceilings.send_modify(|revision| match decision.ceiling() {
            Some(ceiling) => revision.publish(&self.partition, ceiling, expiry),
            None => revision.remove_ceiling(&self.partition),
        });
        self.handle.record(decision);
    }
}

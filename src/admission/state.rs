//! What a partition's lock protects.

use std::sync::Arc;

use super::feed::Following;
use super::timer::Timers;
use super::waiters::Waiters;
use crate::decision::Decision;
use crate::scheduler::Scheduler;
use crate::telemetry::NamedSeries;

pub(super) struct State {
    pub(super) scheduler: Scheduler,
    pub(super) following: Following,
    /// The latest decision of a controller that runs outside the partition.
    pub(super) decision: Option<Decision>,
    pub(super) waiters: Waiters,
    pub(super) timers: Timers,
    /// It is set once a new policy has labels that differ from the first one's.
    pub(super) relabelled: Option<Arc<NamedSeries>>,
}

impl State {
    pub(super) fn new(scheduler: Scheduler) -> Self {
        let (following, waiters, timers) = Default::default();
        Self { scheduler, following, decision: None, waiters, timers, relabelled: None }
    }

    /// Of two controllers' decisions, the one with the lower ceiling.
    pub(super) fn binding_decision(&mut self) -> Option<Decision> {
        let decisions = self.decision.into_iter().chain(self.scheduler.readings().decision());
        decisions.min_by_key(|decision| decision.ceiling().unwrap_or(usize::MAX))
    }
}

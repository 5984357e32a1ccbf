//! What a partition's lock protects, and the steps that involve several of those components.

use std::sync::Arc;
use std::time::Duration;

use super::ceiling::AdaptiveCeiling;
use super::feed::Following;
use super::handle::Levels;
use super::latency::LatencyRecorder;
use super::timer::Timers;
use super::waiters::Waiters;
use crate::adaptive::Ending;
use crate::decision::Decision;
use crate::scheduler::{CeilingChange, Events, RequestId, Scheduler, Time};
use crate::telemetry::NamedSeries;

pub(super) struct State {
    pub(super) scheduler: Scheduler,
    pub(super) latency: LatencyRecorder,
    pub(super) following: Following,
    adaptive: AdaptiveCeiling,
    /// The latest decision of a controller that runs outside the partition.
    pub(super) decision: Option<Decision>,
    pub(super) waiters: Waiters,
    pub(super) timers: Timers,
    /// It is set once a new policy has labels that differ from the first one's.
    pub(super) relabelled: Option<Arc<NamedSeries>>,
}

impl State {
    /// `origin` is the wall-clock time that is `Time::ZERO`.
    pub(super) fn new(scheduler: Scheduler, origin: Duration) -> Self {
        let mut state = Self {
            scheduler,
            latency: LatencyRecorder::new(origin),
            following: Following::default(),
            adaptive: AdaptiveCeiling::OFF,
            decision: None,
            waiters: Waiters::default(),
            timers: Timers::default(),
            relabelled: None,
        };
        state.follow_policy();
        state
    }

    /// Switches the optional components on or off, as the scheduler's policy says.
    pub(super) fn follow_policy(&mut self) {
        let limits = self.scheduler.limits();
        self.latency.set_wanted_by_policy(limits.adaptive || limits.deadline_aware);
        self.adaptive.switch(limits.adaptive, &self.latency);
    }

    #[inline]
    pub(super) fn tick(&mut self, now: Time, events: &mut Events) {
        self.scheduler.tick(now, events);
        if self.adaptive.next_step() <= now {
            self.step_ceiling(events);
        }
    }

    /// The partition needs no tick before this. A ceiling matters only while requests wait.
    #[inline]
    pub(super) fn next_deadline(&self) -> Time {
        let has_waiters =
            self.adaptive.next_step() != Time::NEVER && self.scheduler.is_anyone_waiting();
        let step = if has_waiters { self.adaptive.next_step() } else { Time::NEVER };
        self.scheduler.next_deadline().min(step)
    }

    #[inline(never)]
    fn step_ceiling(&mut self, events: &mut Events) {
        let (now, capacity) = (self.scheduler.now(), self.scheduler.limits().capacity);
        let mut levels = Levels::of(&self.scheduler, self.latency.origin(), now);
        levels.capacity = capacity.min(self.feed_ceiling());
        let (was_tentative, ceiling_for) =
            (self.adaptive.is_tentative(), |load| self.scheduler.ceiling_for(load));
        let decision = self.adaptive.step(now, levels, &self.latency, ceiling_for);
        if decision.is_some() || was_tentative != self.adaptive.is_tentative() {
            self.apply_ceilings(events);
        }
        if let Some(decision) = decision {
            events.change_ceiling(CeilingChange {
                decision,
                capacity,
                ceiling: self.scheduler.ceiling(),
            });
        }
    }

    fn feed_ceiling(&self) -> usize {
        self.following.ceiling(self.scheduler.limits().fallback).unwrap_or(usize::MAX)
    }

    /// Puts the lower of the feed's ceiling and the partition's own in force.
    pub(super) fn apply_ceilings(&mut self, events: &mut Events) {
        let own = self.adaptive.decision().and_then(|decision| decision.ceiling());
        let ceiling = self.feed_ceiling().min(own.unwrap_or(usize::MAX));
        self.scheduler.set_tentative(self.adaptive.is_tentative() && own == Some(ceiling));
        self.scheduler.set_adaptive_ceiling(Some(ceiling), events);
    }

    /// Of two controllers' decisions, the one with the lower ceiling.
    pub(super) fn binding_decision(&self) -> Option<Decision> {
        let decisions = self.decision.into_iter().chain(self.adaptive.decision());
        decisions.min_by_key(|decision| decision.ceiling().unwrap_or(usize::MAX))
    }

    /// Ends a running request's latency, unless that has ended already.
    #[inline]
    pub(super) fn end_latency(&mut self, id: RequestId, ending: Ending) {
        match (self.latency.stop(id, ending, self.scheduler.now()), ending) {
            (Some(latency), Ending::Responded) => self.scheduler.answered(id, latency),
            (Some(_), Ending::HungUp) => self.scheduler.hung_up(id),
            _ => {}
        }
    }
}

//! The limits that the [`Limiter`] has learned for some routes, as a condition on a start.
//!
//! Each limit has its own lanes in the queue, so a request that it holds back is in nobody else's way.
//! Headroom and reservations come on top of a limit, and so does a little room for light tenants.

use std::time::Duration;

use super::{Blocker, Candidate, SpareSlots, Stance};
use crate::adaptive::{LIMITS, Limit, LimitId, Limiter, Mode, Queueing, Sample};
use crate::decision::Decision;
use crate::policy::Limits;
use crate::scheduler::clock::Time;
use crate::scheduler::event::{Events, Notice};
use crate::scheduler::ids::{LaneId, LimitSet};
use crate::scheduler::ledger::{Arrival, Ledger};
use crate::scheduler::requests::Request;
use crate::scheduler::routes::{RouteId, Routes};
use crate::ticket::{Class, PerClass};

/// A tenant is light while its requests per weight are at most this part of the heaviest tenant's.
const LIGHT: f32 = 0.5;
/// It must also hold less than one of this many parts of the limit.
const LIGHT_PARTS: u32 = 3;
/// The heaviest tenant's figure fades with this time constant, in seconds.
const HEAVIEST_MEMORY: f64 = 2.0;
/// A limit that nothing waits for is stepped this often, so that its episode ends on time.
const IDLE_STEP: Duration = Duration::from_secs(1);

/// The requests that started in the lanes of one limit.
#[derive(Clone, Copy, Default)]
struct Gauge {
    by_class: PerClass<u32>,
    light: u32,
    spare: SpareSlots,
    heaviest: f32,
    has_held_back: bool,
}

pub(crate) struct Learned {
    /// It is `None` without the setting `adaptive`.
    limiter: Option<Box<Limiter>>,
    gauges: [Gauge; LIMITS],
    /// For each class, the limits that have held back its next request in this round.
    closed: PerClass<LimitSet>,
    stepped: Time,
    next_step: Time,
    /// The decision that was last announced, without the load of the open routes.
    announced: Option<Decision>,
    open_load: usize,
}

impl Learned {
    pub(crate) fn new(limits: &Limits) -> Self {
        let mut learned = Self {
            limiter: None,
            gauges: Default::default(),
            closed: PerClass::default(),
            stepped: Time::ZERO,
            next_step: Time::NEVER,
            announced: None,
            open_load: 0,
        };
        learned.switch(limits, Time::ZERO);
        learned
    }

    /// What has been learned lasts for as long as the setting stays on.
    fn switch(&mut self, limits: &Limits, now: Time) {
        let mode = if limits.observe { Mode::Observing } else { Mode::Enforcing };
        let new = || Box::new(Limiter::new(mode, now.seconds()));
        self.limiter = limits.adaptive.then(|| self.limiter.take().unwrap_or_else(new));
        if let Some(limiter) = &mut self.limiter {
            limiter.mode = mode;
        }
        // One more step after the setting has been turned off ends the episode.
        self.next_step =
            if limits.adaptive || self.announced.is_some() { now } else { Time::NEVER };
    }

    pub(super) fn configure(&mut self, limits: &Limits, now: Time) {
        let was_enforcing = self.limiter.as_ref().is_some_and(|it| it.mode == Mode::Enforcing);
        self.switch(limits, now);
        if let Some(limiter) = self.limiter.as_mut().filter(|_| !was_enforcing && !limits.observe) {
            limiter.begin_under_load();
        }
    }

    pub(crate) fn limiter(&self) -> Option<&Limiter> {
        self.limiter.as_deref()
    }

    fn limit(&self, lane: LaneId) -> Option<(&Limit, &Gauge)> {
        let id = lane.limit()?;
        Some((self.limiter()?.limits.get(id)?, &self.gauges[id]))
    }

    pub(crate) fn is_limiting(&self) -> bool {
        self.limiter().is_some_and(|limiter| limiter.limits.iter().next().is_some())
    }

    /// Whether the lane's limit has evidence behind it.
    pub(crate) fn is_steered(&self, lane: LaneId) -> bool {
        self.limit(lane).is_some_and(|(limit, _)| !limit.is_pacing)
    }

    pub(crate) fn slots(&self, lane: LaneId) -> Option<usize> {
        self.limit(lane).map(|(limit, _)| limit.slots() as usize)
    }

    /// The slots that all limits together allow, with their room.
    pub(crate) fn total(&self) -> usize {
        self.announced.and_then(|decision| decision.ceiling()).unwrap_or(usize::MAX)
    }

    // Steps.

    /// Whichever operation finds a step due takes it.
    pub(crate) fn next_step(&self) -> Time {
        self.next_step
    }

    /// While a limit is in force, steps must come without any operation.
    pub(super) fn next_wake(&self) -> Time {
        match self.announced.and_then(|decision| decision.ceiling()) {
            _ if self.closed != PerClass::default() => self.next_step,
            Some(_) => self.stepped.plus(IDLE_STEP).max(self.next_step),
            None => Time::NEVER,
        }
    }

    pub(crate) fn step(&mut self, ledger: &mut Ledger, out: &mut Events) {
        let now = ledger.clock.now();
        let fade = (-now.since(self.stepped).as_secs_f64() / HEAVIEST_MEMORY).exp() as f32;
        (self.stepped, self.next_step) = (now, Time::NEVER);
        let before = self.decision();
        if let Some(limiter) = &mut self.limiter {
            ledger.routes.report(limiter);
            let queueing = std::array::from_fn(|id| {
                let gauge = &mut self.gauges[id];
                let is_closed = self.closed.0.iter().any(|closed| closed.contains(Some(id)));
                let has_held_back = std::mem::take(&mut gauge.has_held_back) || is_closed;
                gauge.heaviest *= fade;
                Queueing {
                    waiting: ledger.queue.waiting_under(id),
                    light: gauge.light,
                    has_held_back,
                }
            });
            limiter.step(now.seconds(), &queueing);
            self.next_step = now.plus(Duration::from_secs_f64(limiter.interval()));
            for (id, gauge) in self.gauges.iter_mut().enumerate() {
                let slots = limiter.limits.get(id).map(|limit| limit.slots() as usize);
                gauge.spare =
                    slots.map_or(gauge.spare, |it| SpareSlots::beside(ledger.config.limits(), it));
            }
            let open = limiter.routes.iter().filter(|route| route.limit.is_none());
            self.open_load = open.map(|route| route.in_flight as usize).sum();
        }
        let own = self.own_decision();
        let is_new = std::mem::replace(&mut self.announced, own) != own;
        if let Some(decision) = self.decision().filter(|&it| is_new || Some(it) != before) {
            out.notify(Notice::Ceiling { decision, is_new });
        }
    }

    fn own_decision(&self) -> Option<Decision> {
        let limiter = self.limiter()?;
        let slots = |limit: &Limit| limit.level().ceil() as usize + limit.room() as usize;
        let total = limiter.limits.iter().map(slots).reduce(|a, b| a + b);
        Some(
            total.map_or(Decision::fallback(limiter.reason()), |it| {
                Decision::new(it, limiter.reason())
            }),
        )
    }

    /// The limits with their room for light tenants, plus what the open routes have in flight.
    pub(crate) fn decision(&self) -> Option<Decision> {
        let own = self.own_decision()?;
        Some(own.ceiling().map_or(own, |slots| Decision::new(slots + self.open_load, own.reason())))
    }

    /// Takes in a sample that has started or ended. Returns whether the limiter follows it.
    pub(crate) fn observe(&mut self, route: RouteId, sample: Sample) -> bool {
        self.limiter.as_mut().is_some_and(|limiter| limiter.route(route.index()).observe(sample))
    }

    // One request.

    /// Puts a new request in the lane of its route's limit, and paces a route whose load has jumped.
    pub(crate) fn assign(&mut self, arrival: &mut Arrival, may_wait: bool, ledger: &Ledger) {
        let (Some(limiter), Some(route)) = (&mut self.limiter, arrival.route) else { return };
        let (in_flight, state) =
            (ledger.routes.in_flight_at(route.index()), limiter.route(route.index()));
        if state.limit.is_none() && in_flight >= state.pacing_threshold() {
            state.in_flight = in_flight;
            limiter.pace(route.index(), ledger.clock.now().seconds());
        }
        let Some(id) = limiter.routes[route.index()].limit else { return };
        // Pacing rejects nobody, but it may displace the requests of a flood that has filled the queue.
        let has_place = || {
            ledger.lack_of_place(arrival).is_none()
                || limiter.has_evidence() && ledger.would_displace(arrival)
        };
        let can_wait = || may_wait && !ledger.timeout(arrival).is_zero() && has_place();
        let applies = |limit: &Limit| {
            limit.only.is_none_or(|tenant| tenant == arrival.hash.0)
                && (!limit.is_pacing || can_wait())
        };
        if limiter.limits.get(id).is_some_and(applies) {
            arrival.lane = arrival.lane.under(id);
        }
    }

    /// How many more requests of the route may run before it is paced.
    pub(crate) fn room_before_pacing(&self, route: RouteId, routes: &Routes) -> u32 {
        let Some(limiter) = self.limiter().filter(|it| it.mode == Mode::Enforcing) else {
            return u32::MAX;
        };
        let threshold = limiter.routes.get(route.index()).map_or(0, |it| it.pacing_threshold());
        threshold.saturating_sub(routes.in_flight_at(route.index()))
    }

    pub(crate) fn is_pacing(&self, lane: LaneId) -> bool {
        self.limit(lane).is_some_and(|(limit, _)| limit.is_pacing)
    }

    /// Ends the lane's limit if that is only pacing, and returns whether it was.
    pub(crate) fn end_pacing(&mut self, lane: LaneId) -> bool {
        let is_pacing = self.is_pacing(lane);
        if let (Some(limiter), Some(id), true) = (&mut self.limiter, lane.limit(), is_pacing) {
            limiter.end_pacing(id);
        }
        is_pacing
    }

    pub(super) fn check(&self, candidate: &Candidate) -> Option<Blocker> {
        let (limit, gauge) = self.limit(candidate.lane)?;
        let class = candidate.lane.class();
        // A request that is wider than the limit runs alone.
        let width = u32::from(candidate.slots).min(limit.slots().max(1));
        let is_outranked = Class::ALL
            .into_iter()
            .any(|other| other > class && self.closed[other].contains(candidate.lane.limit()));
        let headroom = if candidate.presence == 0 { gauge.spare.headroom as u32 } else { 0 };
        let room = if is_light(candidate, gauge, limit.slots()) { limit.room() } else { 0 };
        let has_room = match is_outranked {
            true => limit.load < limit.slots() + headroom && gauge.light < headroom,
            false => {
                limit.load + width <= limit.slots()
                    || width == 1 && room > 0 && gauge.light < limit.slots() + room.max(headroom)
            }
        } || (gauge.by_class[class] + width) as usize <= gauge.spare.reserved[class];
        let has_rivals = matches!(candidate.stance, Stance::Arriving { has_rivals: true, .. });
        (!has_room || has_rivals).then_some(Blocker::Limit { has_room })
    }

    /// Returns whether the request is a light tenant's.
    pub(super) fn occupy(&mut self, candidate: &Candidate, slots: u16) -> bool {
        if let Some(limit) = self.limit_of_route(candidate.route) {
            limit.load += u32::from(slots);
        }
        let Some(id) = candidate.lane.limit() else { return false };
        let allowed = self.slots(candidate.lane).unwrap_or(0) as u32;
        let gauge = &mut self.gauges[id];
        let is_light = is_light(candidate, gauge, allowed);
        gauge.heaviest = gauge.heaviest.max(heaviness(candidate));
        gauge.by_class[candidate.lane.class()] += u32::from(slots);
        gauge.light += if is_light { u32::from(slots) } else { 0 };
        is_light
    }

    pub(super) fn vacate(&mut self, request: &Request) {
        let slots = u32::from(request.slots);
        if let Some(limit) = self.limit_of_route(request.route) {
            limit.load = limit.load.saturating_sub(slots);
        }
        if let Some(gauge) = request.lane.limit().map(|id| &mut self.gauges[id]) {
            gauge.by_class[request.lane.class()] -= slots;
            gauge.light -= if request.is_light { slots } else { 0 };
        }
    }

    fn limit_of_route(&mut self, route: Option<RouteId>) -> Option<&mut Limit> {
        let limiter = self.limiter.as_mut()?;
        limiter.limits.get_mut(limiter.routes.get(route?.index())?.limit?)
    }

    // A round of grants.

    pub(super) fn begin_round(&mut self) {
        self.closed = PerClass::default();
    }

    /// Passes over the candidate's limit, in its class, for the rest of the round.
    pub(super) fn close(&mut self, candidate: &Candidate) {
        let Some(id) = candidate.lane.limit() else { return };
        self.closed[candidate.lane.class()].insert(Some(id));
        self.note_held_back(id, candidate);
    }

    fn note_held_back(&mut self, id: LimitId, candidate: &Candidate) {
        let gauge = &mut self.gauges[id];
        (gauge.has_held_back, gauge.heaviest) = (true, gauge.heaviest.max(heaviness(candidate)));
    }

    /// Notes a new request that a limit has kept from starting, which may never reach the queue.
    pub(crate) fn note_arrival(&mut self, candidate: &Candidate) {
        if let Some(id) = candidate.lane.limit() {
            self.note_held_back(id, candidate);
        }
    }

    pub(crate) fn closed(&self, class: Class) -> LimitSet {
        self.closed[class]
    }

    /// Whether one slot taken from a lower class under the same limit would let the request start.
    /// No work is thrown away for a limit that is only an experiment.
    pub(crate) fn would_gain_from_preemption(&self, candidate: &Candidate) -> bool {
        let is_firm = self.limiter().is_some_and(|limiter| !limiter.is_tentative());
        self.limit(candidate.lane).is_some_and(|(limit, _)| {
            is_firm
                && !limit.is_pacing
                && limit.load + u32::from(candidate.slots) == limit.slots() + 1
        })
    }
}

/// The tenant's requests per weight, this one included.
fn heaviness(candidate: &Candidate) -> f32 {
    (candidate.presence + 1) as f32 / candidate.weight.get() as f32
}

fn is_light(candidate: &Candidate, gauge: &Gauge, slots: u32) -> bool {
    let holds_little = candidate.presence < (slots / LIGHT_PARTS).max(2);
    candidate.presence == 0 || (holds_little && heaviness(candidate) <= LIGHT * gauge.heaviest)
}

//! Times requests inside the service, for as long as anything wants to know, and passes on what it finds:
//! to the limiter, to controllers outside the partition, and to what is known of clients' patience.

use std::collections::VecDeque;
use std::time::Duration;

use super::clock::{Time, Wait};
use super::event::{Events, Kind};
use super::granter::{Granter, Learned};
use super::ids::RequestId;
use super::ledger::{Arrival, Ledger};
use super::patience::Clients;
use super::requests::Request;
use super::store::SideTable;
use crate::adaptive::{End, Ending, Sample};

/// A controller reads at most this many samples at a step, and this many more are kept for it.
const SAMPLES_IN_A_STEP: usize = 128;
const SAMPLES_KEPT: usize = 4096;
/// No new request is sampled for controllers while this many samples are unread.
const MOST_UNREAD: u64 = 128;
/// About this many of the running requests are sampled for controllers.
const SAMPLES_IN_FLIGHT: u32 = 48;

/// Picks one in `stride`, spread evenly but with no period that a burst could fall in step with.
fn is_sampled(serial: u32, stride: u32) -> bool {
    const GOLDEN_RATIO: u32 = 0x9e37_79b9;
    serial.wrapping_mul(GOLDEN_RATIO) <= u32::MAX / stride
}

/// Counters that only grow, and wrap.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Timings {
    pub(crate) responses: u64,
    pub(crate) response_micros: u64,
    pub(crate) overloaded: u64,
    samples: u64,
}

impl Timings {
    pub(crate) fn since(self, earlier: Self) -> Self {
        Self {
            responses: self.responses.wrapping_sub(earlier.responses),
            response_micros: self.response_micros.wrapping_sub(earlier.response_micros),
            overloaded: self.overloaded.wrapping_sub(earlier.overloaded),
            samples: self.samples.wrapping_sub(earlier.samples),
        }
    }
}

/// The starts and ends of some requests, oldest first.
#[derive(Clone, Copy)]
pub(crate) struct Samples {
    items: [Sample; SAMPLES_IN_A_STEP],
    len: usize,
}

impl Samples {
    pub(crate) fn as_slice(&self) -> &[Sample] {
        &self.items[..self.len]
    }
}

impl Default for Samples {
    fn default() -> Self {
        Self { items: [Sample::default(); SAMPLES_IN_A_STEP], len: 0 }
    }
}

impl std::fmt::Debug for Samples {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} samples", self.len)
    }
}

/// How a request that is being timed began.
#[derive(Clone, Copy, Default)]
pub(super) struct Start {
    pub(super) at: Time,
    /// Its number among the requests that an upstream has been sent.
    pub(super) serial: u64,
    sample_serial: u32,
    tenant: u32,
    is_for_limiter: bool,
    is_for_controllers: bool,
}

impl Start {
    fn sample(&self, end: Option<End>) -> Sample {
        Sample { start: self.at.seconds(), serial: self.sample_serial, tenant: self.tenant, end }
    }
}

/// Invariant: a request's start is removed before its permit is released.
#[derive(Default)]
pub(crate) struct Timing {
    controllers: usize,
    running: SideTable<Start>,
    last_serial: u32,
    timings: Timings,
    /// The latest samples for controllers, and how many of all have been read.
    log: VecDeque<Sample>,
    read: u64,
    clients: Clients,
    rejected_early: u64,
}

impl Timing {
    pub(crate) fn add_controller(&mut self) {
        (self.controllers, self.read) = (self.controllers + 1, self.timings.samples);
    }

    pub(crate) fn remove_controller(&mut self) {
        self.controllers -= 1;
    }

    pub(super) fn has_controllers(&self) -> bool {
        self.controllers > 0
    }

    pub(super) fn is_timing(&self, id: RequestId) -> bool {
        self.running.get(id).is_some()
    }

    pub(super) fn start_of(&self, id: RequestId) -> Option<Start> {
        self.running.get(id).copied()
    }

    /// Begins to time a request that has been collected. It counts from when it was granted its slot.
    pub(super) fn start(
        &mut self,
        id: RequestId,
        waited: Wait,
        ledger: &Ledger,
        granter: &mut Granter,
    ) {
        let Request { tenant, route, arrival, .. } = ledger.requests[id];
        if route.is_none() && self.controllers == 0 {
            return;
        }
        self.last_serial = self.last_serial.wrapping_add(1);
        let mut start = Start {
            at: waited.after(arrival),
            serial: granter.rates.count_starts(1, ledger.clock.now()),
            sample_serial: self.last_serial,
            tenant: ledger.tenants[tenant].hash.0,
            is_for_limiter: false,
            is_for_controllers: self.controllers > 0
                && self.timings.samples - self.read < MOST_UNREAD
                && is_sampled(
                    self.last_serial,
                    1 + granter.slots.in_flight() as u32 / SAMPLES_IN_FLIGHT,
                ),
        };
        start.is_for_limiter =
            route.is_some_and(|it| granter.learned.observe(it, start.sample(None)));
        if start.is_for_controllers {
            self.append(start.sample(None));
        }
        let stale = self.running.insert(id, start);
        debug_assert!(stale.is_none());
    }

    /// Times a request that a shard has started. It is no sample, since long requests are more often taken over.
    pub(super) fn resume(
        &mut self,
        id: RequestId,
        at: Time,
        ledger: &Ledger,
        granter: &mut Granter,
    ) {
        if ledger.requests[id].route.is_some() {
            let serial = granter.rates.count_starts(0, ledger.clock.now());
            self.running.insert(id, Start { at, serial, ..Start::default() });
        }
    }

    pub(super) fn stop(
        &mut self,
        id: RequestId,
        ending: Ending,
        ledger: &mut Ledger,
        learned: &mut Learned,
    ) {
        let Some(start) = self.running.take(id) else { return };
        let (Request { route, client, arrival, .. }, now) =
            (&ledger.requests[id], ledger.clock.now());
        let (latency, sent) = (now.since(start.at), start.at.min(*arrival));
        let sample = start.sample(Some(End { latency: latency.as_secs_f32(), ending }));
        if let Some(route) = route.filter(|_| start.is_for_limiter) {
            learned.observe(route, sample);
        }
        if start.is_for_controllers {
            self.append(sample);
        }
        let timings = &mut self.timings;
        match ending {
            Ending::Responded => {
                let micros = ((latency.as_nanos() + 500) / 1000).max(1) as u64;
                timings.responses = timings.responses.wrapping_add(1);
                timings.response_micros = timings.response_micros.wrapping_add(micros);
                if let Some(route) = *route {
                    let (latency, age) = (latency.as_secs_f32(), now.seconds_since(sent));
                    self.clients.answered(*client, latency, age, ledger.clock.period());
                    ledger.routes[route].answer_time.observe(latency);
                }
            }
            Ending::Overloaded => timings.overloaded = timings.overloaded.wrapping_add(1),
            Ending::HungUp => self.hung_up(id, sent, ledger),
            Ending::Failed | Ending::Void => {}
        }
    }

    fn append(&mut self, sample: Sample) {
        self.log.drain(..self.log.len().saturating_sub(SAMPLES_KEPT - 1));
        self.log.push_back(sample);
        self.timings.samples += 1;
    }

    pub(crate) fn timings(&self) -> Timings {
        self.timings
    }

    /// The oldest samples that came after `earlier`, and the counters as of the last of them.
    pub(crate) fn read(&mut self, earlier: Timings) -> (Timings, Samples) {
        let unread = self.timings.since(earlier).samples.min(self.log.len() as u64) as usize;
        let mut samples = Samples::default();
        let pairs = samples.items.iter_mut().zip(self.log.range(self.log.len() - unread..));
        samples.len = pairs.map(|(item, sample)| *item = *sample).count();
        self.read = self.timings.samples - (unread - samples.len) as u64;
        (Timings { samples: self.read, ..self.timings }, samples)
    }

    // Clients' patience, under `deadline_aware`.

    /// Learns from a request whose client has given up. It was `sent` at that time.
    pub(super) fn hung_up(&mut self, id: RequestId, sent: Time, ledger: &Ledger) {
        let request = &ledger.requests[id];
        if let Some(route) =
            request.route.filter(|_| ledger.limits().deadline_aware && request.is_live())
        {
            let (age, usual) =
                (ledger.clock.now().seconds_since(sent), ledger.routes[route].answer_time);
            self.clients.hung_up(request.client, age, usual, ledger.clock.period());
        }
    }

    /// The longest wait that leaves time for an answer, if the client is known to have a deadline.
    pub(super) fn longest_wait(&self, arrival: &Arrival, ledger: &Ledger) -> Option<Duration> {
        let (Arrival { ticket, hash, route, .. }, period) = (*arrival, ledger.clock.period());
        let usual = ledger.routes[route.filter(|_| ledger.limits().deadline_aware)?].answer_time;
        let client = ledger.tenants.hash_client(hash, ticket.subtenant.as_ref(), route);
        self.clients.longest_wait(client, ticket.timeout, usual, period)
    }

    /// Whether a waiting request has outlasted a patience that was learned after it arrived.
    pub(super) fn is_given_up_soon(&self, id: RequestId, ledger: &Ledger) -> bool {
        let Request { route, client, arrival, is_standing, .. } = ledger.requests[id];
        let route = route.filter(|_| {
            !self.clients.is_empty()
                && !is_standing
                && ledger.limits().deadline_aware
                && !ledger.limits().observe
        });
        let longest = |route| {
            self.clients.longest_wait(
                client,
                None,
                ledger.routes[route].answer_time,
                ledger.clock.period(),
            )
        };
        route.and_then(longest).is_some_and(|longest| ledger.clock.now().since(arrival) > longest)
    }

    pub(super) fn rejected_early(&mut self, id: RequestId, ledger: &Ledger, out: &mut Events) {
        self.rejected_early += 1;
        self.clients.rejected_early(ledger.requests[id].client, ledger.clock.period());
        out.push(Kind::RejectedEarly, ledger.labels_of(id));
    }

    /// How many requests have been rejected because they could not have been answered in time.
    pub(super) fn early_rejections(&self) -> u64 {
        self.rejected_early
    }
}

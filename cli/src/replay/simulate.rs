//! Runs a trace through an `Admission`, jumping tokio's paused clock from one event to the next.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, HashMap};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use futures::FutureExt;
use indicatif::ProgressBar;
use tokio::runtime::Runtime;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio::time::{Instant, timeout_at};
use tower_fair_admission::{Acquire, Admission, Permit, Reason, Ticket};

use super::columns::LONGEST;
use super::rivals::Rival;
use super::trace::Trace;

/// What became of one request.
#[derive(Clone, Copy, Default)]
pub struct Fate {
    /// It is `None` if the request was rejected.
    pub waited: Option<Duration>,
    /// Whether a rate kept it from starting at once.
    pub was_over_rate: bool,
}

/// Says which request has an outcome. A task for each would be simpler, but timers would round
/// every hold to a millisecond.
struct Signal(usize, UnboundedSender<usize>);

impl Wake for Signal {
    fn wake(self: Arc<Self>) {
        let _ = self.1.send(self.0);
    }
}

struct Replay<'a> {
    trace: &'a Trace,
    now: Duration,
    start: Instant,
    /// Tokens arrive by the clock, so under rates the admission's timer has to run.
    timers: Option<&'a Runtime>,
    fates: Vec<Fate>,
    waiting: HashMap<usize, Pin<Box<Acquire>>>,
    queued_by_tenant: Vec<usize>,
    running: HashMap<usize, Permit>,
    ends: BinaryHeap<Reverse<(Duration, usize)>>,
    signals: (UnboundedSender<usize>, UnboundedReceiver<usize>),
}

impl Replay<'_> {
    fn poll(&mut self, index: usize) {
        let (request, waker) = (
            self.trace.requests[index],
            Waker::from(Arc::new(Signal(index, self.signals.0.clone()))),
        );
        let Some(future) = self.waiting.get_mut(&index) else { return };
        let Poll::Ready(outcome) = future.as_mut().poll(&mut Context::from_waker(&waker)) else {
            return;
        };
        self.waiting.remove(&index);
        self.queued_by_tenant[request.tenant] -= 1;
        outcome.into_iter().for_each(|permit| self.start(index, permit));
    }

    fn start(&mut self, index: usize, permit: Permit) {
        let request = self.trace.requests[index];
        self.fates[index].waited = Some(self.now - request.at);
        self.running.insert(index, permit);
        self.ends.push(Reverse((self.now + request.hold, index)));
    }

    /// Lets the timer run until just before `until`. Returns whether it gave a request its outcome.
    fn run_timer(&mut self, until: Duration) -> bool {
        let Some(runtime) = self.timers.filter(|_| !self.waiting.is_empty()) else { return false };
        // The timer rounds up to a millisecond, and must not pass the next event.
        let limit = until.min(self.now + LONGEST).saturating_sub(Duration::from_millis(2));
        if limit <= self.now {
            return false;
        }
        let woken = runtime.block_on(timeout_at(self.start + limit, self.signals.1.recv()));
        self.now = self.start.elapsed();
        let Ok(Some(index)) = woken else { return false };
        self.poll(index);
        self.collect_outcomes();
        true
    }

    fn arrive(&mut self, index: usize, admission: &Admission, ticket: Ticket) {
        if self.timers.is_some() {
            match admission.try_acquire(ticket.clone()) {
                Ok(permit) => return self.start(index, permit),
                Err(rejection) => {
                    self.fates[index].was_over_rate = rejection.reason() == Reason::RateLimited
                }
            }
        }
        self.queued_by_tenant[self.trace.requests[index].tenant] += 1;
        self.waiting.insert(index, Box::pin(admission.acquire(ticket)));
        self.poll(index);
    }

    fn collect_outcomes(&mut self) {
        while let Ok(index) = self.signals.1.try_recv() {
            self.poll(index);
        }
    }

    fn jump(&mut self, to: Duration) {
        // The clock moves at the first poll; the rest of the future only yields.
        tokio::time::advance(to - std::mem::replace(&mut self.now, to)).now_or_never();
    }

    fn finish_until(&mut self, until: Duration) {
        loop {
            let next = self.ends.peek().map(|next| next.0).filter(|&(end, _)| end <= until);
            if self.run_timer(next.map_or(until, |(end, _)| end)) {
                continue;
            }
            let Some((end, index)) = next else { return };
            self.ends.pop();
            self.jump(end);
            self.running.remove(&index);
            self.collect_outcomes();
        }
    }
}

pub fn run(trace: &Trace, rival: &Rival, progress: &ProgressBar) -> Vec<Fate> {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_time()
        .start_paused(true)
        .build()
        .expect("no runtime");
    let _entered = runtime.enter();
    let admission = Admission::new(rival.policy.clone());
    let mut replay = Replay {
        trace,
        now: Duration::ZERO,
        start: Instant::now(),
        timers: rival.has_rates.then_some(&runtime),
        fates: vec![Fate::default(); trace.requests.len()],
        waiting: HashMap::new(),
        queued_by_tenant: vec![0; trace.tenants.len()],
        running: HashMap::new(),
        ends: BinaryHeap::new(),
        signals: unbounded_channel(),
    };
    for (index, request) in trace.requests.iter().enumerate() {
        replay.finish_until(request.at);
        replay.jump(request.at);
        replay.collect_outcomes();
        if replay.queued_by_tenant[request.tenant] >= rival.tenant_cap {
            // No timer runs here, so have the scheduler expire what is due before the cap is judged.
            drop(admission.try_acquire(Ticket::new("")));
            replay.collect_outcomes();
        }
        if replay.queued_by_tenant[request.tenant] < rival.tenant_cap {
            let ticket = if rival.sees_tenants { trace.ticket(request) } else { Ticket::new("") };
            replay.arrive(
                index,
                &admission,
                ticket.cost(request.tokens.filter(|_| rival.charges_tokens).unwrap_or(1)),
            );
            replay.collect_outcomes();
        }
        if index % 1024 == 0 {
            progress.inc(1024);
        }
    }
    replay.finish_until(Duration::MAX);
    replay.fates
}

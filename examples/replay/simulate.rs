//! Runs a trace through an `Admission`, jumping tokio's paused clock from one event to the next.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, HashMap};
use std::pin::Pin;
use std::sync::{Arc, mpsc};
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use futures::FutureExt;
use indicatif::ProgressBar;
use tower_fair_admission::{Acquire, Admission, Permit, Ticket};

use super::rivals::Rival;
use super::trace::Trace;

/// For each request of the trace, how long it waited, or `None` if it was rejected.
pub type Waits = Vec<Option<Duration>>;

/// Says which request has an outcome. A task for each would be simpler, but timers would round
/// every hold to a millisecond.
struct Signal(usize, mpsc::Sender<usize>);

impl Wake for Signal {
    fn wake(self: Arc<Self>) {
        let _ = self.1.send(self.0);
    }
}

struct Replay<'a> {
    trace: &'a Trace,
    now: Duration,
    waits: Waits,
    waiting: HashMap<usize, Pin<Box<Acquire>>>,
    queued_by_tenant: Vec<usize>,
    running: HashMap<usize, Permit>,
    ends: BinaryHeap<Reverse<(Duration, usize)>>,
    signals: (mpsc::Sender<usize>, mpsc::Receiver<usize>),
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
        if let Ok(permit) = outcome {
            self.waits[index] = Some(self.now - request.at);
            self.running.insert(index, permit);
            self.ends.push(Reverse((self.now + request.hold, index)));
        }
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
        while let Some(&Reverse((end, index))) = self.ends.peek().filter(|next| next.0.0 <= until) {
            self.ends.pop();
            self.jump(end);
            self.running.remove(&index);
            self.collect_outcomes();
        }
    }
}

pub fn run(trace: &Trace, rival: &Rival, progress: &ProgressBar) -> Waits {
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
        waits: vec![None; trace.requests.len()],
        waiting: HashMap::new(),
        queued_by_tenant: vec![0; trace.tenants.len()],
        running: HashMap::new(),
        ends: BinaryHeap::new(),
        signals: mpsc::channel(),
    };
    for (index, request) in trace.requests.iter().enumerate() {
        replay.finish_until(request.at);
        replay.jump(request.at);
        if replay.queued_by_tenant[request.tenant] >= rival.tenant_cap {
            // No timer runs here, so have the scheduler expire what is due before the cap is judged.
            drop(admission.try_acquire(Ticket::new("")));
            replay.collect_outcomes();
        }
        if replay.queued_by_tenant[request.tenant] < rival.tenant_cap {
            let ticket = if rival.sees_tenants { trace.ticket(request) } else { Ticket::new("") };
            replay.queued_by_tenant[request.tenant] += 1;
            replay.waiting.insert(
                index,
                Box::pin(admission.acquire(
                    ticket.cost(request.tokens.filter(|_| rival.charges_tokens).unwrap_or(1)),
                )),
            );
            replay.poll(index);
            replay.collect_outcomes();
        }
        if index % 1024 == 0 {
            progress.inc(1024);
        }
    }
    replay.finish_until(Duration::MAX);
    replay.waits
}

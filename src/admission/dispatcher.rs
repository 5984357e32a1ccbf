//! Fair turns for work that waits outside the process.

use std::collections::HashMap;
use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker, ready};

use futures_core::Stream;

use super::acquire::cooperate;
use super::directory::ShardRef;
use super::sync::Mutex;
use super::turn::{Turn, TurnOwner};
use super::waiters::Taken;
use super::{Admission, Permit};
use crate::name::Name;
use crate::rejection::{Reason, Rejection, Verdict};
use crate::scheduler::{Backlog, CallId, Cursor, NextTurn};
use crate::ticket::{Class, Ticket};

/// Says whose job to claim next, from a backlog that lives in a database or a durable queue.
/// Made by [`Admission::dispatcher`]. Clones share the same ready tenants.
///
/// ```
/// # use tower_fair_admission::{Admission, Ticket};
/// # async fn claim_job(tenant: &str) -> Option<()> { None }
/// # async fn run(job: ()) {}
/// # async fn work(admission: Admission) {
/// let dispatcher = admission.dispatcher();
/// dispatcher.mark_ready(Ticket::new("acme"));
/// while let Ok(turn) = dispatcher.next().await {
///     tokio::spawn(async move {
///         match claim_job(turn.tenant()).await {
///             Some(job) => {
///                 let _permit = turn.into_permit();
///                 run(job).await;
///             }
///             None => turn.nothing_to_do(),
///         }
///     });
/// }
/// # }
/// ```
///
/// Turns and [`acquire`](Admission::acquire) calls share one order and one ceiling. It is also a
/// [`Stream`] of turns, which ends when the admission is closed.
pub struct Dispatcher {
    shared: Arc<Shared>,
    /// The call that the stream is in.
    call: Option<Call>,
}

struct Shared {
    admission: Admission,
    state: Mutex<Members>,
}

#[derive(Default)]
struct Members {
    /// It only grows.
    backlogs: Vec<Member>,
    /// The pending calls, which must hear of a partition that is added.
    wakers: HashMap<u64, Waker>,
    last_key: u64,
    /// The `routing` of the table under which the ready tenants were placed.
    routing: u64,
}

#[derive(Clone)]
struct Member {
    partition: Arc<ShardRef>,
    backlog: Backlog,
}

impl Dispatcher {
    pub(super) fn new(admission: Admission) -> Self {
        let (partition, _) = admission.shared.directory.find(None);
        let members =
            Members { routing: admission.shared.directory.table().routing, ..Members::default() };
        let shared = Arc::new(Shared { admission, state: Mutex::new(members) });
        // With no tenant ready, a call must still learn that the admission is closed.
        shared.backlog_in(&partition);
        Self { shared, call: None }
    }

    /// Says that the ticket's tenant has work, of unknown amount. Call it after the job is stored.
    ///
    /// The tenant takes no place in the queue, never times out, and stays ready until
    /// [`Turn::nothing_to_do`]. One that is blocked gets no turn, but stays ready. Each subtenant, class
    /// and profile is ready by itself, and for the rest of a ticket the latest decides. A ticket's timeout
    /// and exemption are ignored.
    ///
    /// It returns `false`, and changes nothing, if the ticket's partition is refused, or if 1,048,576
    /// others are ready in it. The jobs are still in your store, so mark the tenant again later.
    pub fn mark_ready(&self, ticket: Ticket) -> bool {
        self.shared.mark_ready(ticket)
    }

    /// Completes when a slot is free and it is a ready tenant's turn.
    ///
    /// A tenant may have several turns out. So that an empty one wastes few claims, four of them may be
    /// undecided at first, and one more for every four that found a job.
    ///
    /// # Errors
    ///
    /// [`Reason::Closed`], once the admission is [closed](Admission::close).
    ///
    /// # Cancel safety
    ///
    /// Dropping the future loses nothing, and no slot is held while nobody awaits a turn. If calls follow each other
    /// promptly, requests wait up to 10 ms beside a free slot that is due to the next one.
    pub async fn next(&self) -> Result<Turn, Rejection> {
        let mut call = Call::new(self.shared.clone());
        std::future::poll_fn(|cx| call.poll(cx)).await
    }
}

impl Shared {
    fn mark_ready(&self, ticket: Ticket) -> bool {
        let ticket =
            Ticket { exempt: false, deadline: None, attachment: Default::default(), ..ticket };
        let Some((partition, None)) = self.admission.route(&ticket) else { return false };
        let backlog = self.backlog_in(&partition);
        partition.operate(|state, events| backlog.mark_ready(ticket, &mut state.scheduler, events))
    }

    fn is_declared(&self, partition: &Arc<ShardRef>) -> bool {
        self.admission.shared.directory.table().find(partition).is_some()
    }

    fn backlog_in(&self, partition: &Arc<ShardRef>) -> Backlog {
        let find = |members: &Members| {
            members
                .backlogs
                .iter()
                .find(|it| Arc::ptr_eq(&it.partition.partition, &partition.partition))
                .map(|it| it.backlog)
        };
        if let Some(backlog) = find(&self.state.lock()) {
            return backlog;
        }
        let backlog = partition.locked(|state, _| Backlog::open(&mut state.scheduler));
        let (member, mut members) =
            (Member { partition: partition.clone(), backlog }, self.state.lock());
        if let Some(earlier) = find(&members) {
            drop(members);
            member.close();
            return earlier;
        }
        members.backlogs.push(member);
        drop(members);
        self.wake_calls();
        backlog
    }

    fn wake_calls(&self) {
        let wakers = std::mem::take(&mut self.state.lock().wakers);
        wakers.into_values().for_each(|waker| Taken::new(Some(waker)).wake());
    }

    fn routing(&self) -> u64 {
        self.admission.shared.directory.table().routing
    }

    /// After a change of partitions, moves the ready tenants to where their tickets now lead.
    fn follow(&self, routing: u64) {
        let mut members = self.state.lock();
        if std::mem::replace(&mut members.routing, routing) != routing {
            let backlogs = members.backlogs.clone();
            drop(members);
            backlogs.iter().for_each(|member| self.reroute(member));
            self.backlog_in(&self.admission.shared.directory.find(None).0);
        }
    }

    fn reroute(&self, member: &Member) {
        let mut tickets = Vec::new();
        member.take_ready(|ticket| tickets.push(ticket));
        tickets.into_iter().for_each(|ticket| _ = self.mark_ready(ticket));
    }
}

impl TurnOwner for Shared {
    fn abandoned(&self, partition: &Arc<ShardRef>) {
        if !self.is_declared(partition) {
            self.wake_calls();
        }
    }
}

impl Member {
    /// Ends the readiness of every tenant, and passes on their tickets.
    fn take_ready(&self, mut each: impl FnMut(Ticket)) {
        let mut cursor = Cursor::default();
        while let Some(tickets) = self.partition.operate(|state, events| {
            self.backlog.take_ready(&mut cursor, &mut state.scheduler, events)
        }) {
            tickets.into_iter().for_each(&mut each);
        }
    }

    fn remove_call(&self, call: CallId) {
        let _old = self.partition.operate(|state, events| {
            let waker = state.waiters.take_call(call);
            self.backlog.remove_call(call, &mut state.scheduler, events);
            waker
        });
    }

    fn close(&self) {
        self.take_ready(drop);
        self.partition.locked(|state, _| self.backlog.close(&mut state.scheduler));
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        let backlogs = std::mem::take(&mut self.state.lock().backlogs);
        backlogs.iter().for_each(Member::close);
    }
}

/// One wait for a turn. It asks in every partition, and dropping it gives back what it did not collect.
struct Call {
    shared: Arc<Shared>,
    key: Option<u64>,
    /// In the order of the dispatcher's backlogs.
    places: Vec<(Member, Option<CallId>)>,
}

impl Call {
    fn new(shared: Arc<Shared>) -> Self {
        Self { shared, key: None, places: Vec::new() }
    }

    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Result<Turn, Rejection>> {
        ready!(cooperate(cx));
        let (waker, routing) = (cx.waker().clone(), self.shared.routing());
        self.shared.follow(routing);
        let (key, _old) = {
            let members = &mut *self.shared.state.lock();
            members.last_key += u64::from(self.key.is_none());
            let key = *self.key.get_or_insert(members.last_key);
            self.places.extend(
                members.backlogs[self.places.len()..].iter().map(|member| (member.clone(), None)),
            );
            (key, Taken::new(members.wakers.insert(key, waker)))
        };
        // Each call starts with another partition, so that none is passed over.
        let count = self.places.len();
        for step in 0..count {
            let (member, call) = &mut self.places[(key as usize % count + step) % count];
            if !self.shared.is_declared(&member.partition) {
                // A removed partition must drain, so its ready tenants go where their tickets now lead.
                call.take().into_iter().for_each(|call| member.remove_call(call));
                self.shared.reroute(member);
                continue;
            }
            let Member { partition, backlog } = member;
            let (next, admitted, _old) = partition.operate(|state, events| {
                let call = *call.get_or_insert_with(|| backlog.add_call(&mut state.scheduler));
                let (old, next) = (
                    state.waiters.take_call(call),
                    backlog.next_turn(call, &mut state.scheduler, events),
                );
                let admitted = match &next {
                    NextTurn::Granted { request, .. } => {
                        partition.collect(state, request.id, events)
                    }
                    NextTurn::Pending => {
                        state.waiters.insert_call(call, cx.waker());
                        state.timers.add_current_runtime();
                        None
                    }
                    NextTurn::Closed => None,
                };
                (next, admitted, old)
            });
            match next {
                NextTurn::Granted { request, claim, ticket } => {
                    let permit = Permit::running(partition.clone(), request, admitted);
                    return Poll::Ready(Ok(Turn::new(
                        self.shared.clone(),
                        partition.clone(),
                        claim,
                        *ticket,
                        permit,
                    )));
                }
                NextTurn::Closed => {
                    let verdict = Verdict::permanent(Reason::Closed, Class::Default);
                    return Poll::Ready(Err(partition.unboxed_rejection(verdict, Name::new(""))));
                }
                NextTurn::Pending => partition.shortage.raise(),
            }
        }
        if self.shared.routing() != routing {
            // The reload may have looked for this call before it was asking.
            cx.waker().wake_by_ref();
        }
        Poll::Pending
    }
}

impl Drop for Call {
    fn drop(&mut self) {
        let _old =
            Taken::new(self.key.and_then(|key| self.shared.state.lock().wakers.remove(&key)));
        for (member, call) in &self.places {
            call.iter().for_each(|&call| member.remove_call(call));
        }
    }
}

/// A stream that is polled and then left alone keeps at most one slot, for a second.
impl Stream for Dispatcher {
    type Item = Turn;

    fn poll_next(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Turn>> {
        let Self { shared, call } = self.get_mut();
        let outcome = ready!(call.get_or_insert_with(|| Call::new(shared.clone())).poll(cx));
        *call = None;
        Poll::Ready(outcome.ok())
    }
}

impl Clone for Dispatcher {
    fn clone(&self) -> Self {
        Self { shared: self.shared.clone(), call: None }
    }
}

impl fmt::Debug for Dispatcher {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Dispatcher")
            .field("admission", &self.shared.admission)
            .finish_non_exhaustive()
    }
}

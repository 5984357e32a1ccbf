//! Which tenants are ready, and who is asking for a turn.

use std::hash::BuildHasher;
use std::sync::Arc;

use hashbrown::HashTable;

use super::anticipation::{Anticipation, Habit};
use crate::name::Name;
use crate::scheduler::clock::Time;
use crate::scheduler::event::Events;
use crate::scheduler::ids::{CallId, CallKey, RequestId};
use crate::scheduler::store::{Arena, Cursor, Id, Links, List, RETAINED, SideTable};
use crate::ticket::{Class, PerClass, Ticket};

const MAX_READY: usize = 1 << 20;
/// A tenant may have this many claims under way, and one more for every so many that found a job.
const FIRST_CLAIMS: u32 = 4;
const JOBS_FOR_A_CLAIM: u32 = 4;
/// Tickets mostly differ only in their tenant, so they share the rest with one of this many.
const TEMPLATES: usize = 16;

pub(crate) type BacklogId = Id<ReadySet>;
pub(crate) type ReadyId = Id<Ready>;

/// One dispatcher's part of the partition.
#[derive(Default)]
pub(crate) struct ReadySet {
    index: HashTable<(u64, ReadyId)>,
    templates: Vec<Arc<Ticket>>,
    asking: List<CallKey>,
    parked: PerClass<List<Ready>>,
    habit: Habit,
}

/// A tenant, or one of its subtenants, classes or profiles, that has work or a claim under way.
pub(crate) struct Ready {
    backlog: BacklogId,
    hash: u64,
    tenant: Name,
    template: Arc<Ticket>,
    place: Place,
    has_work: bool,
    marks: u64,
    claims: u32,
    jobs: u32,
    links: Links<Ready>,
}

#[derive(Clone, Copy, PartialEq)]
enum Place {
    Nowhere,
    Queued(RequestId),
    Parked,
}

/// One call of `next`.
pub(crate) struct Call {
    backlog: BacklogId,
    is_asking: bool,
    granted: Option<RequestId>,
    links: Links<CallKey>,
}

/// Whose a standing request is, and the call that it has been granted to.
#[derive(Clone, Copy)]
struct Standing {
    ready: ReadyId,
    call: Option<CallId>,
}

/// A turn that has been given out.
#[derive(Clone, Copy)]
pub(crate) struct ClaimRef {
    ready: ReadyId,
    marks: u64,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum ClaimResult {
    Job,
    Nothing,
    Abandoned,
}

/// Which class a parked tenant is taken from: the highest, or each in turn so that none starves.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Order {
    ByClass,
    InTurn,
}

/// What the scheduler must do to a tenant's standing request.
pub(super) struct Change {
    pub(super) withdraw: Option<RequestId>,
    pub(super) offer: Option<ReadyId>,
}

/// Invariant: a `Ready` exists while it has work or claims. It is queued or parked exactly while it has
/// work and room for another claim.
#[derive(Default)]
pub(crate) struct Turns {
    backlogs: Arena<ReadySet>,
    open: Vec<BacklogId>,
    ready: Arena<Ready>,
    calls: Arena<Call, CallKey>,
    standing: SideTable<Standing>,
    pub(crate) anticipation: Anticipation,
    parks: u64,
    next_class: usize,
    hasher: foldhash::fast::RandomState,
}

impl Turns {
    pub(crate) fn is_in_use(&self) -> bool {
        !self.open.is_empty()
    }

    pub(super) fn open(&mut self) -> BacklogId {
        let id = self.backlogs.insert(ReadySet::default());
        self.open.push(id);
        id
    }

    pub(super) fn close(&mut self, id: BacklogId) {
        debug_assert!(self.backlogs[id].index.is_empty());
        self.open.retain(|&other| other != id);
        self.backlogs[id] = ReadySet::default();
        self.backlogs.remove(id);
    }

    /// Takes the work from some more of the backlog's tenants, or returns `None` after the last.
    pub(super) fn take_step(
        &mut self,
        id: BacklogId,
        cursor: &mut Cursor,
        count: usize,
    ) -> Option<Vec<(Ticket, Change)>> {
        let mut all =
            self.ready.scan(cursor, count).filter(|_| !self.backlogs[id].index.is_empty())?;
        all.retain(|&ready| self.ready[ready].backlog == id && self.ready[ready].has_work);
        Some(
            all.into_iter()
                .map(|ready| (self.ticket(ready), self.set_has_work(ready, false)))
                .collect(),
        )
    }

    /// Returns `None` if the backlog has too many tenants.
    pub(super) fn mark(&mut self, backlog: BacklogId, mut ticket: Ticket) -> Option<Change> {
        let tenant = std::mem::replace(&mut ticket.tenant, Name::OTHER);
        fn key<'a>(tenant: &'a Name, ticket: &'a Ticket) -> impl std::hash::Hash + PartialEq + 'a {
            (tenant, &ticket.subtenant, &ticket.profile, ticket.class)
        }
        let hash = self.hasher.hash_one(key(&tenant, &ticket));
        let ReadySet { index, templates, .. } = &mut self.backlogs[backlog];
        let is_same = |&(_, id): &(u64, ReadyId)| {
            key(&self.ready[id].tenant, &self.ready[id].template) == key(&tenant, &ticket)
        };
        let known = index.find(hash, is_same).map(|&(_, id)| id);
        if known.is_none() && index.len() >= MAX_READY {
            return None;
        }
        let template = templates.iter().find(|it| ***it == ticket).cloned().unwrap_or_else(|| {
            templates.truncate(TEMPLATES - 1);
            templates.insert(0, Arc::new(ticket));
            templates[0].clone()
        });
        let id = known.unwrap_or_else(|| {
            let (template, place, links) = (template.clone(), Place::Nowhere, Links::NONE);
            let ready = Ready {
                backlog,
                hash,
                tenant,
                template,
                place,
                has_work: false,
                marks: 0,
                claims: 0,
                jobs: 0,
                links,
            };
            index.insert_unique(hash, (hash, self.ready.insert(ready)), |&(hash, _)| hash).get().1
        });
        self.ready[id].marks += 1;
        let has_changed =
            std::mem::replace(&mut self.ready[id].template, template) != self.ready[id].template;
        let withdraw = if has_changed { self.leave(id) } else { None };
        Some(Change { withdraw, ..self.set_has_work(id, true) })
    }

    fn set_has_work(&mut self, id: ReadyId, has_work: bool) -> Change {
        self.ready[id].has_work = has_work;
        let withdraw = if has_work { None } else { self.leave(id) };
        let Ready { backlog, hash, claims, .. } = self.ready[id];
        if !has_work && claims == 0 {
            let index = &mut self.backlogs[backlog].index;
            index
                .find_entry(hash, |&(_, other)| other == id)
                .into_iter()
                .for_each(|entry| _ = entry.remove());
            if index.capacity() > 8 * index.len().max(RETAINED) {
                index.shrink_to(index.capacity() / 4, |&(hash, _)| hash);
            }
            self.ready.remove(id);
            return Change { withdraw, offer: None };
        }
        Change { withdraw, offer: self.needs_offer(id) }
    }

    fn needs_offer(&self, id: ReadyId) -> Option<ReadyId> {
        let Ready { has_work, place, claims, jobs, .. } = self.ready[id];
        (has_work && place == Place::Nowhere && claims < FIRST_CLAIMS + jobs / JOBS_FOR_A_CLAIM)
            .then_some(id)
    }

    /// Takes it out of wherever it is. The caller must withdraw the request that this returns.
    fn leave(&mut self, id: ReadyId) -> Option<RequestId> {
        let Ready { backlog, ref mut place, ref template, .. } = self.ready[id];
        match (std::mem::replace(place, Place::Nowhere), template.class) {
            (Place::Queued(request), _) => return self.standing.take(request).map(|_| request),
            (Place::Parked, class) => {
                self.backlogs[backlog].parked[class].remove(&mut self.ready, |it| &mut it.links, id)
            }
            (Place::Nowhere, _) => {}
        }
        None
    }

    pub(super) fn ticket(&self, id: ReadyId) -> Ticket {
        Ticket { tenant: self.ready[id].tenant.clone(), ..Ticket::clone(&self.ready[id].template) }
    }

    pub(super) fn offered(&mut self, ready: ReadyId, request: RequestId) {
        self.ready[ready].place = Place::Queued(request);
        self.standing.insert(request, Standing { ready, call: None });
    }

    /// Forgets a standing request that has been withdrawn, with or without a slot, and parks its tenant.
    /// Returns the call that has lost its grant.
    pub(super) fn park(&mut self, request: RequestId) -> Option<CallId> {
        let Standing { ready: id, call } = self.standing.take(request)?;
        match call {
            Some(call) => {
                (self.calls[call].granted, self.ready[id].claims) =
                    (None, self.ready[id].claims - 1)
            }
            None => self.ready[id].place = Place::Nowhere,
        }
        if self.set_has_work(id, self.ready[id].has_work).offer.is_some() {
            let Ready { backlog, ref mut place, ref template, .. } = self.ready[id];
            (*place, self.parks) = (Place::Parked, self.parks + 1);
            self.backlogs[backlog].parked[template.class].push(
                &mut self.ready,
                |it| &mut it.links,
                id,
            );
        }
        call
    }

    /// A parked tenant that somebody is asking for. The caller must offer it.
    pub(super) fn unpark(&mut self, order: Order) -> Option<ReadyId> {
        let mut classes = Class::ALL;
        classes.reverse();
        if order == Order::InTurn {
            self.next_class = (self.next_class + 1) % classes.len();
            classes.rotate_left(self.next_class);
        }
        let first =
            |backlog: &ReadySet| classes.into_iter().find_map(|class| backlog.parked[class].first);
        let id = self.asked().find_map(first)?;
        self.leave(id);
        // So that several backlogs take turns.
        self.open.rotate_left(1);
        Some(id)
    }

    /// How often a tenant has been parked.
    pub(super) fn parks(&self) -> u64 {
        self.parks
    }

    /// Whether the tenant of this standing request has a claim under way.
    pub(super) fn has_claims(&self, request: RequestId) -> bool {
        self.standing.get(request).is_some_and(|standing| self.ready[standing.ready].claims > 0)
    }

    fn asked(&self) -> impl Iterator<Item = &ReadySet> {
        self.open
            .iter()
            .map(|&id| &self.backlogs[id])
            .filter(|backlog| backlog.asking.first.is_some())
    }

    /// Whether somebody is asking for a turn of a backlog that has a ready tenant.
    #[inline(never)]
    pub(super) fn is_any_asked_for(&self) -> bool {
        self.asked().any(|backlog| !backlog.index.is_empty())
    }

    /// Whether this is a standing request, and nobody is asking for a turn of its backlog.
    pub(crate) fn is_unwanted(&self, request: RequestId) -> bool {
        let backlog = self.standing.get(request).map(|standing| self.ready[standing.ready].backlog);
        backlog.is_some_and(|backlog| self.backlogs[backlog].asking.first.is_none())
    }

    /// Whether some backlog has just had a turn, and is likely to ask for another.
    pub(crate) fn is_any_expected(&self, now: Time) -> bool {
        self.open.iter().any(|&id| self.anticipation.expects(self.backlogs[id].habit, now))
    }

    /// Whether to keep a free slot for this standing request, although nobody is asking for it.
    pub(super) fn anticipate(&mut self, request: RequestId, now: Time) -> bool {
        let backlog = self.standing.get(request).map(|standing| self.ready[standing.ready].backlog);
        self.anticipation
            .hold(backlog.map_or_else(Habit::default, |id| self.backlogs[id].habit), now)
    }

    /// Gives a standing request's slot to the oldest call. Returns that, and the tenant if it needs a new request.
    pub(super) fn grant(
        &mut self,
        request: RequestId,
        now: Time,
    ) -> Option<(CallId, Option<ReadyId>)> {
        let ready = self.standing.get(request)?.ready;
        let backlog = &mut self.backlogs[self.ready[ready].backlog];
        let call = backlog.asking.first?;
        backlog.habit.note_turn(now);
        self.set_asking(call, false);
        self.calls[call].granted = Some(request);
        self.standing.insert(request, Standing { ready, call: Some(call) });
        (self.ready[ready].place, self.ready[ready].claims) =
            (Place::Nowhere, self.ready[ready].claims + 1);
        Some((call, self.needs_offer(ready)))
    }

    pub(super) fn add_call(&mut self, backlog: BacklogId, now: Time) -> CallId {
        self.backlogs[backlog].habit.note_call(now);
        self.calls.insert(Call { backlog, is_asking: false, granted: None, links: Links::NONE })
    }

    pub(super) fn set_asking(&mut self, id: CallId, is_asking: bool) {
        let asking = &mut self.backlogs[self.calls[id].backlog].asking;
        match (std::mem::replace(&mut self.calls[id].is_asking, is_asking), is_asking) {
            (false, true) => asking.push(&mut self.calls, |call| &mut call.links, id),
            (true, false) => asking.remove(&mut self.calls, |call| &mut call.links, id),
            _ => {}
        }
    }

    /// Stops every call from asking, and wakes it.
    pub(crate) fn dismiss_calls(&mut self, out: &mut Events) {
        while let Some(call) = { self.asked().find_map(|backlog| backlog.asking.first) } {
            self.set_asking(call, false);
            out.wake_call(call);
        }
    }

    pub(super) fn granted(&self, call: CallId) -> Option<RequestId> {
        self.calls[call].granted
    }

    /// The call must have no grant.
    pub(super) fn remove_call(&mut self, id: CallId) {
        self.set_asking(id, false);
        self.calls.remove(id);
    }

    /// Hands a call its grant, which is an ordinary request from now on.
    pub(super) fn collect(&mut self, call: CallId) -> Option<(RequestId, ClaimRef, Ticket)> {
        let request = self.calls[call].granted.take()?;
        let ready = self.standing.take(request)?.ready;
        Some((request, ClaimRef { ready, marks: self.ready[ready].marks }, self.ticket(ready)))
    }

    pub(super) fn end_claim(
        &mut self,
        ClaimRef { ready: id, marks }: ClaimRef,
        result: ClaimResult,
    ) -> Change {
        let ready = &mut self.ready[id];
        ready.claims -= 1;
        match result {
            ClaimResult::Job => ready.jobs = ready.jobs.saturating_add(1),
            ClaimResult::Nothing => ready.jobs = 0,
            // Another claim may have skipped the job that this one had locked.
            ClaimResult::Abandoned => (ready.has_work, ready.marks) = (true, ready.marks + 1),
        }
        // A mark since the turn was given may be for a job that the claim did not see.
        let has_work = ready.has_work && !(result == ClaimResult::Nothing && marks == ready.marks);
        self.set_has_work(id, has_work)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn past_the_limit_a_new_tenant_is_refused_and_a_known_one_is_not() {
        let mut backlogs = Turns::default();
        let backlog = backlogs.open();
        let mut mark = |n: usize| backlogs.mark(backlog, Ticket::new(n.to_string())).is_some();
        assert!((0..MAX_READY).all(&mut mark));
        assert_eq!([mark(MAX_READY), mark(0)], [false, true]);
    }
}

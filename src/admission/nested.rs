//! A request inside another of the same tenant and partition. It borrows the outer one's slot, so that
//! nesting cannot deadlock. While that is lent, further ones queue, and take whichever slot comes first.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::task::{Poll, ready};
use std::time::Duration;

use tokio::runtime::Handle;
use tokio::time::{Instant, sleep};

use super::acquire::Pending;
use super::directory::ShardRef;
use super::permit::{Loan, Permit, SlotGuard};
use super::provenance::Provenance;
use super::request::{Phase, RequestHandle};
use crate::rejection::Rejection;
use crate::scheduler::Borrowing;
use crate::ticket::Ticket;

pub(super) struct Nested {
    pub(super) partition: Arc<ShardRef>,
    pub(super) lender: Arc<Provenance>,
    pub(super) ticket: Ticket,
}

impl Nested {
    /// The outer request's slot, if it is not lent, and the request has not ended.
    fn try_borrow(&self) -> Option<Box<Loan>> {
        let turn = self.lender.slot.clone().try_acquire_owned().ok()?;
        Some(Box::new(Loan { _guard: SlotGuard::of(self.lender.request.as_ref()?)?, _turn: turn }))
    }

    /// Starts on the borrowed slot, or says how long a rate keeps it waiting. `waited` is `None` if it
    /// cannot wait.
    fn start(&self, waited: Option<Duration>) -> Result<Result<Permit, Duration>, Box<Rejection>> {
        let Self { partition, ticket, .. } = self;
        let outcome = partition.operate_beside_loans(|state, events| {
            let outcome = state.scheduler.start_on_borrowed_slot(ticket, waited, events);
            let Borrowing::Started(request) = outcome else { return (outcome, None) };
            (outcome, partition.collect(state, request.id, events))
        });
        match outcome {
            (Borrowing::Started(request), admitted) => {
                let mut handle = RequestHandle::new(partition.clone(), request, Phase::Unused);
                admitted.into_iter().for_each(|admitted| handle.admit(admitted));
                Ok(Ok(Permit::of(handle)))
            }
            (Borrowing::Later(wait), _) => Ok(Err(wait)),
            (Borrowing::Rejected(verdict), _) => {
                Err(partition.rejection(verdict, ticket.tenant.clone()))
            }
        }
    }

    /// It is `None` if there is nothing to borrow.
    pub(super) fn try_acquire(&self) -> Option<Result<Permit, Box<Rejection>>> {
        let loan = self.try_borrow().filter(|_| self.ticket.slots == 1)?;
        self.start(None).map(|permit| Some(permit.ok()?.on_loan(loan))).transpose()
    }

    /// A wide request borrows only if it cannot have its own slots at once.
    pub(super) async fn acquire(self) -> Result<Permit, Box<Rejection>> {
        let since = Instant::now();
        let loan = match self.try_borrow().filter(|_| self.ticket.slots == 1) {
            Some(loan) => loan,
            None => {
                let mut own = Pending::enter(self.partition.clone(), &self.ticket);
                let (mut turn, mut may_borrow) =
                    (pin!(self.lender.slot.clone().acquire_owned()), true);
                let first = poll_fn(|cx| {
                    if let Poll::Ready(outcome) = own.poll(cx) {
                        return Poll::Ready(Err(outcome.map(Permit::take)));
                    }
                    let turn = if may_borrow { ready!(turn.as_mut().poll(cx)).ok() } else { None };
                    may_borrow = false;
                    let loan = turn.and_then(|turn| {
                        Some(Loan {
                            _guard: SlotGuard::of(self.lender.request.as_ref()?)?,
                            _turn: turn,
                        })
                    });
                    loan.map_or(Poll::Pending, |loan| Poll::Ready(Ok(Box::new(loan))))
                });
                match first.await {
                    Ok(loan) => loan,
                    Err(outcome) => return outcome,
                }
            }
        };
        loop {
            match self.start(Handle::try_current().is_ok().then(|| since.elapsed()))? {
                Ok(permit) => return Ok(permit.on_loan(loan)),
                Err(wait) => sleep(wait).await,
            }
        }
    }
}

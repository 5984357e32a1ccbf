//! Requests that run on the slot of another, and so take none. Only blocks and rates can hold them back.

use std::time::Duration;

use super::Scheduler;
use super::event::Events;
use super::granter::{Candidate, Refusal, Ruling, Tokens};
use super::ledger::Arrival;
use super::requests::RequestRef;
use crate::rejection::Verdict;
use crate::ticket::Ticket;

#[derive(Clone, Copy)]
pub(crate) enum Borrowing {
    /// Its owner must `collect` it.
    Started(RequestRef),
    Later(Duration),
    Rejected(Verdict),
}

impl Scheduler {
    /// The lender must be a running request of the ticket's tenant, whose settings stay as they are.
    /// `waited` is `None` if the request cannot wait.
    pub(crate) fn start_on_borrowed_slot(
        &mut self,
        ticket: &Ticket,
        waited: Option<Duration>,
        out: &mut Events,
    ) -> Borrowing {
        let mut arrival = self.ledger.identify_tenant(ticket, out);
        if let Some(id) = arrival.tenant {
            arrival =
                Arrival { config: self.ledger.tenants[id].config, is_changed: false, ..arrival };
        }
        let (tenant, now, rates) = (self.accept(&arrival), self.now(), &self.granter.rates);
        let own = rates.tenant_ready_at(tenant, Tokens::default(), ticket.cost, now);
        let wait = own.max(rates.partition_ready_at(ticket.cost, now)).since(now);
        let may_wait = waited
            .is_some_and(|it| it.saturating_add(wait) <= self.ledger.timeout(&arrival))
            && !(arrival.config.rejects_over_rate && own > now);
        let refusal = match wait {
            _ if arrival.config.blocked => Some(Refusal::Blocked),
            Duration::ZERO => None,
            _ if may_wait && !self.limits().observe => return Borrowing::Later(wait),
            _ => Some(Refusal::OverRate { is_tenants: own > now, wait }),
        };
        match refusal {
            Some(refusal) if self.limits().observe => {
                self.refusals.observe(Ruling::Reject(refusal), &arrival, &self.ledger, out);
            }
            Some(refusal) => {
                return Borrowing::Rejected(refusal.advise(self.refuse_arrival(
                    &arrival,
                    refusal.reason(),
                    out,
                )));
            }
            None => {}
        }
        let candidate =
            Candidate { slots: 0, tenant: Some(tenant), ..self.ledger.applicant(&arrival, false) };
        let grant = self.granter.commit(&candidate, now);
        let request = self.ledger.start(&arrival, tenant, grant, out);
        self.review(tenant, None);
        Borrowing::Started(request)
    }
}

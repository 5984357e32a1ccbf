//! The reference's account of one tenant's request rate, as the generic cell rate algorithm.

use std::time::Duration;

use super::Reference;
use crate::name::Name;
use crate::scheduler::Time;
use crate::ticket::Ticket;

impl Reference {
    /// The time for one token, and the burst.
    fn rate(&self, tenant: &Name) -> Option<(Duration, u32)> {
        let rate = self.rules.tenants.get(tenant)?.rates.requests.first()?;
        Some((rate.per / rate.amount as u32, rate.burst as u32))
    }

    /// How long until the tenant has a token, once `ahead` others have been taken.
    pub(super) fn time_to_token(&self, tenant: &Name, ahead: usize) -> Duration {
        let Some((interval, burst)) = self.rate(tenant) else { return Duration::ZERO };
        (self.full_at.since(self.now) + interval * (ahead as u32 + 1))
            .saturating_sub(interval * burst)
    }

    pub(super) fn wait_for_rate(&self, ticket: &Ticket) -> Duration {
        let class = self.describe(ticket).0.class;
        let own = self.waiting().filter(|request| request.tenant == ticket.tenant);
        let ahead = own.filter(|it| {
            it.lane.class > class || (it.lane.class, &it.subtenant) == (class, &ticket.subtenant)
        });
        if self.limits.observe {
            Duration::ZERO
        } else {
            self.time_to_token(&ticket.tenant, ahead.count())
        }
    }

    pub(super) fn take_token(&mut self, tenant: &Name) {
        let is_free = self.limits.observe && !self.time_to_token(tenant, 0).is_zero();
        if let Some((interval, _)) = self.rate(tenant).filter(|_| !is_free) {
            self.full_at = self.full_at.max(self.now).plus(interval);
        }
    }

    pub(super) fn return_token(&mut self, position: usize) {
        if let Some((interval, _)) = self.rate(&self.requests[position].tenant) {
            self.full_at = Time::ZERO.plus(self.full_at.since(Time::ZERO).saturating_sub(interval));
        }
    }
}

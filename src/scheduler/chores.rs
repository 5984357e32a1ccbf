//! Changes from outside that reach many tenants or requests. Each is made a batch at a time, so that the
//! lock can be let go in between.

use std::sync::Arc;

use super::clock::Time;
use super::config::Throttle;
use super::event::Events;
use super::requests::Stage;
use super::store::Cursor;
use super::{BATCH, Scheduler};
use crate::name::Name;
use crate::policy::{Limits, Rules};
use crate::rejection::Reason;

/// A change that has been begun. Call `step` until it returns `false`.
#[must_use]
pub(crate) enum Chore {
    /// Applies a new policy to the tenants, the groups and, if the idle timeout has changed, the requests.
    Reconfigure { tenants: Cursor, groups: Cursor, requests: Option<Cursor> },
    /// Rejects up to `left` of a tenant's waiting requests, and then puts its override to use.
    Override { tenant: Name, eviction: Reason, left: usize },
    /// Rejects every request that waits, and all that arrive later.
    Close(Cursor),
}

impl Chore {
    /// Puts a new policy in force, and returns the old one too. This takes the place of a tick, whose
    /// events would be counted under the wrong labels. After the last step, set the ceiling, which puts
    /// any new capacity to use under the new weights.
    pub(crate) fn reconfigure(
        scheduler: &mut Scheduler,
        rules: Arc<Rules>,
        limits: Limits,
        now: Time,
    ) -> (Self, Arc<Rules>) {
        let Scheduler { ledger, granter, .. } = scheduler;
        ledger.advance(now);
        ledger.queue.configure(&rules, &limits);
        granter.configure(&limits, ledger.clock.now());
        let requests = (limits.idle_timeout != ledger.limits().idle_timeout).then(Cursor::default);
        let chore =
            Self::Reconfigure { tenants: Cursor::default(), groups: Cursor::default(), requests };
        (chore, ledger.config.replace(rules, limits))
    }

    /// Sets or lifts a tenant's override. With an `eviction`, its waiting requests are rejected for that.
    pub(crate) fn set_override(
        scheduler: &mut Scheduler,
        tenant: &Name,
        throttle: Option<Throttle>,
        eviction: Option<Reason>,
        out: &mut Events,
    ) -> Self {
        scheduler.ledger.config.set_override(tenant, throttle);
        scheduler.refresh_tenant(tenant, out);
        let (tenants, config) = (&scheduler.ledger.tenants, &mut scheduler.ledger.config);
        let known = tenants.get(tenant);
        if known.is_none() && throttle.is_some() {
            // The name may be misspelt. Tenants beyond this batch are checked at their next request.
            for id in tenants.scan(&mut Cursor::default(), BATCH).into_iter().flatten() {
                if tenants[id].name.as_bytes().eq_ignore_ascii_case(tenant.as_bytes()) {
                    config.check_case(&tenants[id].name, out);
                }
            }
        }
        let left = eviction.and(known).map_or(0, |id| tenants[id].queued as usize);
        Self::Override {
            tenant: tenant.clone(),
            eviction: eviction.unwrap_or(Reason::Blocked),
            left,
        }
    }

    pub(crate) fn close() -> Self {
        Self::Close(Cursor::default())
    }

    /// Returns whether there is more to do.
    pub(crate) fn step(&mut self, scheduler: &mut Scheduler, out: &mut Events) -> bool {
        match self {
            Self::Reconfigure { tenants, groups, requests } => {
                let tenants = scheduler.ledger.tenants.scan(tenants, BATCH);
                for &id in tenants.iter().flatten() {
                    scheduler.refresh_tenant(&scheduler.ledger.tenants[id].name.clone(), out);
                }
                let ledger = &mut scheduler.ledger;
                let requests = requests.as_mut().and_then(|it| ledger.requests.scan(it, BATCH));
                for &id in requests.iter().flatten() {
                    ledger.restart_idle_time(id);
                }
                let has_groups = ledger.queue.reweigh_groups(groups, BATCH, &ledger.config);
                tenants.is_some() || requests.is_some() || has_groups
            }
            Self::Override { tenant, eviction, left } => {
                let tenant = scheduler.ledger.tenants.get(tenant);
                for _ in 0..BATCH.min(*left) {
                    let ledger = &mut scheduler.ledger;
                    let next =
                        tenant.and_then(|id| ledger.queue.any_waiting(&ledger.tenants[id].flows));
                    let Some(id) = next else {
                        *left = 0;
                        break;
                    };
                    scheduler.reject(id, *eviction, out);
                    *left -= 1;
                }
                if *left == 0 {
                    scheduler.grant_waiting(out);
                }
                *left > 0 || scheduler.is_mid_round
            }
            Self::Close(cursor) => {
                scheduler.closed = true;
                scheduler.turns.dismiss_calls(out);
                for id in scheduler.ledger.requests.scan(cursor, BATCH).into_iter().flatten() {
                    if matches!(scheduler.ledger.requests[id].stage, Stage::Waiting) {
                        scheduler.reject(id, Reason::Closed, out);
                    }
                }
                scheduler.ledger.queue.len() > 0
            }
        }
    }
}

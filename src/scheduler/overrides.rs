//! Throttles and blocks that an operator sets on single tenants.

use super::Scheduler;
use super::event::{Event, Events, Kind};
use super::request::{RequestId, Stage};
use super::tenants::{Standing, TenantId};
use super::time::Time;
use crate::name::{Name, NameMap};
use crate::rejection::Reason;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Throttle {
    /// Zero blocks.
    pub(crate) max_in_flight: u32,
    pub(crate) expiry: Time,
}

pub(super) struct Overrides {
    by_tenant: NameMap<Throttle>,
    /// None expires before this.
    pub(super) soonest: Time,
}

impl Overrides {
    pub(super) fn new() -> Self {
        Self { by_tenant: NameMap::default(), soonest: Time::NEVER }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.by_tenant.is_empty()
    }

    pub(super) fn throttle(&self, tenant: &Name) -> Option<u32> {
        self.by_tenant.get(tenant).map(|throttle| throttle.max_in_flight)
    }
}

impl Scheduler {
    /// Sets or lifts a tenant's override, in an operation begun at a known time.
    pub(crate) fn set_override(
        &mut self,
        name: &Name,
        throttle: Option<Throttle>,
        evict: bool,
        out: &mut Events,
    ) {
        if let Some(tenant) = self.replace_override(name, throttle) {
            let is_block = throttle.is_some_and(|throttle| throttle.max_in_flight == 0);
            for id in self.waiters(tenant) {
                if evict {
                    self.reject(
                        id,
                        if is_block { Reason::Blocked } else { Reason::Displaced },
                        out,
                    );
                } else {
                    let tags = self.tags(tenant, self.requests[id].lane);
                    out.push(Event { kind: Kind::NewDeadline, tags, wake: Some(id) });
                }
            }
        }
        self.dispatch(out);
    }

    fn replace_override(&mut self, name: &Name, throttle: Option<Throttle>) -> Option<TenantId> {
        match throttle {
            Some(throttle) => {
                self.overrides.by_tenant.insert(name.clone(), throttle);
                self.overrides.soonest = self.overrides.soonest.min(throttle.expiry);
            }
            None => _ = self.overrides.by_tenant.remove(name),
        }
        self.note_options();
        let tenant = self.tenants.get(name)?;
        let standing =
            Standing { throttle: self.overrides.throttle(name), ..self.standing(tenant) };
        self.set_standing(tenant, standing);
        Some(tenant)
    }

    pub(super) fn expire_overrides(&mut self) {
        let Overrides { by_tenant, soonest } = &mut self.overrides;
        let now = self.clock.now;
        let expiries = by_tenant.values().map(|throttle| throttle.expiry);
        *soonest = expiries.filter(|&expiry| expiry > now).min().unwrap_or(Time::NEVER);
        let expired = by_tenant.iter().filter(|(_, throttle)| throttle.expiry <= now);
        for name in expired.map(|(name, _)| name.clone()).collect::<Vec<_>>() {
            self.replace_override(&name, None);
        }
    }

    fn waiters(&self, tenant: TenantId) -> Vec<RequestId> {
        let next = |&id: &RequestId| match &self.requests[id].stage {
            Stage::Waiting { in_flow } => in_flow.next,
            _ => None,
        };
        self.flows(tenant)
            .flat_map(|flow| std::iter::successors(self.tree[flow].queue.first, next))
            .collect()
    }
}

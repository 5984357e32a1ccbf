//! The tenants that a partition remembers, and how it forgets them.

use super::Scheduler;
use super::flows::FlowId;
use super::recent::Recent;
use super::store::{Id, Links, NameHash};
use crate::name::Name;
use crate::weight::Weight;

/// A tenant without debt is forgotten after this many idle half-lives: about a minute.
const IDLE_PERIODS: u32 = 7;
/// How many of the longest idle tenants are compared, to forget the one with the least debt.
const SAMPLE: usize = 16;

pub(super) type TenantId = Id<Tenant>;

pub(super) struct Tenant {
    pub(super) name: Name,
    pub(super) standing: Standing,
    /// The policy that `standing` and the weights of its flows were worked out under.
    pub(super) policy_version: u32,
    pub(super) first_flow: Option<FlowId>,
    pub(super) queued: u32,
    pub(super) in_flight: u32,
    /// It is in the idle list exactly when it has nothing queued or in flight.
    in_idle: Links<Self>,
    pub(super) recent: Recent,
}

/// What decides a tenant's terms.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Standing {
    /// Its position in the policy, if it is named there.
    pub(super) listed: Option<u32>,
    /// Its override's cap on slots. Zero blocks.
    pub(super) throttle: Option<u32>,
    /// These two are from its latest ticket.
    pub(super) tier: Option<u32>,
    pub(super) ticket_weight: Weight,
}

impl Standing {
    #[inline]
    pub(super) fn unnamed(ticket_weight: Weight) -> Self {
        Self { listed: None, throttle: None, tier: None, ticket_weight }
    }
}

impl Tenant {
    pub(super) fn is_idle(&self) -> bool {
        self.queued == 0 && self.in_flight == 0
    }
}

impl AsRef<Name> for Tenant {
    fn as_ref(&self) -> &Name {
        &self.name
    }
}

fn links(tenant: &mut Tenant) -> &mut Links<Tenant> {
    &mut tenant.in_idle
}

impl Scheduler {
    /// Adds an idle tenant, making room for it first so that the table never outgrows its limit.
    pub(super) fn remember(&mut self, hash: NameHash, name: &Name, standing: Standing) -> TenantId {
        // Forgetting two for each one added shrinks the table after a peak.
        for _ in 0..2 {
            self.forget_one(1);
        }
        let id = self.tenants.insert(
            hash,
            Tenant {
                name: name.clone(),
                standing,
                policy_version: self.policy_version,
                first_flow: None,
                queued: 0,
                in_flight: 0,
                in_idle: Links::NONE,
                recent: Recent::default(),
            },
        );
        self.idle.push(&mut self.tenants.items, links, id);
        id
    }

    /// Call before giving the tenant a request.
    #[inline]
    pub(super) fn leave_idle(&mut self, id: TenantId) {
        if self.tenants.items[id].is_idle() {
            self.idle.remove(&mut self.tenants.items, links, id);
        }
    }

    /// Call after `touch`ing the tenant to take a request from it.
    #[inline]
    pub(super) fn enter_idle(&mut self, id: TenantId) {
        if self.tenants.items[id].is_idle() {
            self.idle.push(&mut self.tenants.items, links, id);
        }
    }

    /// The tenant, with its statistics brought up to date, which also marks it as recently seen.
    #[inline]
    pub(super) fn touch(&mut self, id: TenantId) -> &mut Tenant {
        let tenant = &mut self.tenants.items[id];
        tenant.recent.update(self.clock.period, self.clock.now);
        tenant
    }

    /// Whether tenants must be forgotten before `extra` more are added. Flows count too, since
    /// one tenant can have many.
    fn is_overfull(&self, extra: usize) -> bool {
        let limit = self.limits.max_tracked_tenants;
        self.tenants.items.len() + extra > limit || self.tree.len() > limit.saturating_mul(4)
    }

    pub(super) fn trim(&mut self) {
        if self.is_overfull(0) {
            self.forget_step();
        }
        self.may_be_overfull = self.is_overfull(0);
    }

    /// Takes one step towards forgetting what it should. Returns whether there was one to take.
    pub(super) fn forget_one(&mut self, extra: usize) -> bool {
        let Some(oldest) = self.idle.first else { return false };
        if self.is_overfull(extra) {
            let least = self.least_indebted(oldest);
            self.forget(least);
        } else if self.clock.period.since(self.tenants.items[oldest].recent.period) < IDLE_PERIODS {
            return false;
        } else if self.debt(oldest) == 0.0 {
            self.forget(oldest);
        } else {
            self.reprieve(oldest);
        }
        true
    }

    fn least_indebted(&mut self, oldest: TenantId) -> TenantId {
        let mut least = (f64::INFINITY, oldest);
        for _ in 0..SAMPLE {
            let Some(id) = self.idle.first else { break };
            let debt = self.debt(id);
            if debt == 0.0 {
                return id;
            }
            if debt < least.0 {
                least = (debt, id);
            }
            self.reprieve(id);
        }
        least.1
    }

    /// Sends an idle tenant to the back of the list.
    fn reprieve(&mut self, id: TenantId) {
        self.leave_idle(id);
        self.touch(id);
        self.enter_idle(id);
    }

    fn debt(&mut self, id: TenantId) -> f64 {
        let (mut debt, mut next) = (0.0, self.tenants.items[id].first_flow);
        while let Some(flow) = next {
            debt += self.flow_debt(flow);
            next = self.tree[flow].next;
        }
        debt
    }

    fn forget(&mut self, id: TenantId) {
        while let Some(flow) = self.tenants.items[id].first_flow {
            self.remove_flow(flow);
        }
        self.leave_idle(id);
        self.tenants.remove(id);
    }
}

//! What can keep a request from a free slot: a tenant's cap, another class's reservation, headroom.

use super::Scheduler;
use super::fair::Set;
use super::flows::{Flow, FlowId};
use super::tenants::{Standing, TenantId};
use super::terms::Placement;
use crate::policy::Charge;
use crate::ticket::{Class, PerClass};

impl Scheduler {
    /// Works out each class's reservation afresh, so that none drifts as the ceiling moves.
    /// Higher classes are served first, and one slot always stays open to all.
    pub(super) fn reserve_slots(&mut self) {
        let mut left = self.ceiling.saturating_sub(1);
        self.reserved = PerClass::default();
        for class in Class::ALL.into_iter().rev() {
            let by_share =
                (self.ceiling as f64 * self.limits.reserved_share[class] * (1.0 + 1e-9)) as usize;
            self.reserved[class] = self.limits.reserved_slots[class].max(by_share).min(left);
            left -= self.reserved[class];
        }
    }

    /// Which of the class's tenants may take a slot, if `in_flight` are held.
    #[inline]
    pub(super) fn access(&self, class: Class, in_flight: usize) -> Option<Set> {
        let mut free = self.ceiling.saturating_sub(in_flight);
        if self.has_options {
            for other in Class::ALL.into_iter().filter(|&other| other != class) {
                free = free.saturating_sub(
                    self.reserved[other].saturating_sub(self.classes[other].in_flight),
                );
            }
        }
        match free {
            0 => None,
            _ if free <= self.limits.headroom => Some(Set::EmptyHanded),
            _ => Some(Set::All),
        }
    }

    /// How many slots headroom and reservations may be keeping from those that wait.
    pub(crate) fn kept_free(&self) -> usize {
        let unused = Class::ALL
            .map(|class| self.reserved[class].saturating_sub(self.classes[class].in_flight));
        unused.iter().sum::<usize>().saturating_add(self.limits.headroom).min(self.limits.capacity)
    }

    /// No eligible request waits between operations, so running at once jumps no queue.
    pub(super) fn can_run(&self, placement: &Placement) -> bool {
        let held = placement.tenant.map_or(0, |id| self.tenants.items[id].in_flight);
        let access = self.access(placement.lane.class(), self.in_flight);
        !self.is_at_cap(placement.standing, held)
            && access.is_some_and(|set| set == Set::All || held == 0)
    }

    fn is_at_cap(&self, standing: Standing, in_flight: u32) -> bool {
        in_flight as usize >= self.cap(standing)
    }

    /// The most slots that a tenant may hold.
    pub(super) fn cap(&self, standing: Standing) -> usize {
        let by_policy = self.term(standing, |terms| terms.max_in_flight).unwrap_or(usize::MAX);
        // A block stops new arrivals only.
        standing
            .throttle
            .filter(|&cap| cap > 0)
            .map_or(by_policy, |cap| by_policy.min(cap as usize))
    }

    /// Call when the slots that a tenant holds have changed.
    #[inline]
    pub(super) fn reconsider(&mut self, tenant: TenantId) {
        if self.has_options {
            self.reconsider_flows(tenant);
        }
    }

    pub(super) fn reconsider_flows(&mut self, tenant: TenantId) {
        let mut next = self.tenants.items[tenant].first_flow;
        while let Some(flow) = next {
            self.reconsider_flow(flow);
            next = self.tree[flow].next;
        }
    }

    /// Puts a flow in the fair queue's sets that it belongs in. One whose tenant is at its cap is in
    /// none, and has no arrival times in its lane, so that it never counts as the oldest.
    pub(super) fn reconsider_flow(&mut self, id: FlowId) {
        if self.has_options {
            self.standing(self.tree[id].tenant);
        }
        let Flow { tenant, lane, arrivals, ref queue, .. } = self.tree[id];
        let (mut head, mut empty_handed) = (queue.first, false);
        if self.has_options && !self.limits.observe {
            let tenant = &self.tenants.items[tenant];
            head = head.filter(|_| !self.is_at_cap(tenant.standing, tenant.in_flight));
            empty_handed = head.is_some() && self.limits.headroom > 0 && tenant.in_flight == 0;
        }
        match (head, self.tree.is_in(id, Set::All)) {
            (Some(head), false) => {
                let own_size =
                    (self.rules.charge == Charge::Cost).then_some(self.requests[head].cost);
                self.tree.join(id, own_size, &self.tariff(lane));
                self.ready_flows += 1;
                self.clock.note_contention();
            }
            (None, true) => {
                self.tree.leave(id, Set::All);
                self.ready_flows -= 1;
            }
            _ => {}
        }
        match (empty_handed, self.tree.is_in(id, Set::EmptyHanded)) {
            (true, false) => self.tree.join_empty_handed(id, &self.tariff(lane)),
            (false, true) => self.tree.leave(id, Set::EmptyHanded),
            _ => {}
        }
        let times = &mut self.lanes[lane].arrivals;
        match (head, arrivals) {
            (None, 1..) => times.truncate(times.len() - arrivals as usize),
            (Some(_), 0) => times.push_back(self.clock.stamp_arrival()),
            _ => return,
        }
        self.tree[id].arrivals = u32::from(head.is_some());
    }
}

//! What a replica asks of the fleet, in a size that does not grow with its tenants.
//!
//! Each tenant's weight is split among the replicas in proportion to its demand at each. Sharing the
//! ceiling by those factors gives every tenant its fair share of the whole fleet, however it is
//! spread. The server sizes the leases by them, and each scheduler then shares its lease by them.

use std::cmp::Reverse;

use crate::admission::Levels;
use crate::name::{Name, NameMap};
use crate::scheduler::{GroupReport, TenantReport, WeightFactors};

/// How many tenants and groups a report names. The rest count as being at this replica only.
const BUSIEST: usize = 64;

pub(super) enum Rival {
    Tenant(Name),
    Group(Name),
}

#[derive(Default)]
pub(super) struct Demand {
    /// All that the replica could use.
    pub(super) slots: f64,
    /// The slots of those that ask for no more than the level gives them, and the weight of the rest.
    pub(super) met: f64,
    pub(super) unmet_weight: f64,
    pub(super) weight: f64,
    pub(super) busiest: Vec<(Rival, usize)>,
}

impl Demand {
    /// `level` and `factors` are from the last lease.
    pub(super) fn of(
        tenants: Vec<TenantReport>,
        levels: &Levels,
        level: f64,
        factors: &WeightFactors,
    ) -> Self {
        let (mut demand, mut groups) = (Self::default(), NameMap::default());
        for tenant in tenants {
            let (usable, TenantReport { name, weight, group, .. }) = (tenant.usable(), tenant);
            match group {
                Some(GroupReport { name: group, weight }) => {
                    groups.entry(group).or_insert((0, weight)).0 += usable
                }
                None => {
                    demand.add(usable, weight * factors.tenants.get(&name).unwrap_or(&1.0), level)
                }
            }
            demand.busiest.push((Rival::Tenant(name), usable));
        }
        for (name, (usable, weight)) in groups {
            demand.add(usable, weight * factors.groups.get(&name).unwrap_or(&1.0), level);
            demand.busiest.push((Rival::Group(name), usable));
        }
        demand.busiest.sort_by_key(|&(_, slots)| Reverse(slots));
        demand.busiest.truncate(BUSIEST);

        // Headroom and reservations come out of the lease.
        if demand.slots > 0.0 {
            demand.slots += levels.kept_free as f64;
            demand.met += levels.kept_free as f64;
        }
        // A lease above the static capacity would be wasted.
        let capacity = levels.capacity as f64;
        if demand.met >= capacity || demand.met + level * demand.unmet_weight > capacity {
            (demand.met, demand.unmet_weight) = (capacity, 0.0);
        }
        Self { slots: demand.slots.min(capacity), ..demand }
    }

    fn add(&mut self, slots: usize, weight: f64, level: f64) {
        let slots = slots as f64;
        self.slots += slots;
        self.weight += weight;
        if slots <= level * weight {
            self.met += slots;
        } else {
            self.unmet_weight += weight;
        }
    }

    /// `totals` are the whole fleet's demands from the busiest.
    pub(super) fn factors(self, totals: &[i64]) -> WeightFactors {
        let mut factors = WeightFactors::default();
        for ((rival, here), &total) in self.busiest.into_iter().zip(totals) {
            let factor = here as f64 / total as f64;
            match rival {
                _ if !(factor > 0.0 && factor < 1.0) => None,
                Rival::Tenant(name) => factors.tenants.insert(name, factor),
                Rival::Group(name) => factors.groups.insert(name, factor),
            };
        }
        factors
    }
}

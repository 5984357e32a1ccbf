//! What each tenant's weight entitles it to, given what everyone is asking for at this moment:
//! weighted max-min fairness, by water-filling.

use crate::name::NameMap;
use crate::scheduler::{GroupReport, TenantReport};

#[derive(Clone, Copy)]
struct Entitlement {
    weight: f64,
    demand: f64,
}

impl Entitlement {
    fn of(tenant: &TenantReport) -> Self {
        Self { weight: tenant.weight, demand: tenant.usable() as f64 }
    }

    fn at(self, slots_per_weight: f64) -> f64 {
        self.demand.min(self.weight * slots_per_weight)
    }
}

/// The slots per weight at which `supply` runs out. Those who ask for less leave the rest to others.
fn water_level(mut supply: f64, claims: &mut [Entitlement]) -> f64 {
    claims.sort_unstable_by(|a, b| (a.demand / a.weight).total_cmp(&(b.demand / b.weight)));
    let mut weight: f64 = claims.iter().map(|claim| claim.weight).sum();
    for claim in claims {
        if claim.demand * weight > supply * claim.weight {
            return supply / weight;
        }
        (supply, weight) = (supply - claim.demand, weight - claim.weight);
    }
    f64::INFINITY
}

/// The claims of all tenants that have requests.
#[derive(Default)]
pub(super) struct Claims {
    ungrouped: Vec<Entitlement>,
    groups: NameMap<(Entitlement, Vec<Entitlement>)>,
}

impl Claims {
    pub(super) fn add(&mut self, tenant: &TenantReport) {
        let claim = Entitlement::of(tenant);
        match &tenant.group {
            _ if claim.demand == 0.0 => {}
            None => self.ungrouped.push(claim),
            Some(GroupReport { name, weight }) => {
                let (group, members) = self
                    .groups
                    .entry(name.clone())
                    .or_insert((Entitlement { weight: *weight, demand: 0.0 }, Vec::new()));
                group.demand += claim.demand;
                members.push(claim);
            }
        }
    }

    /// Gives each tenant that was added its part of the weighted max-min allocation, from 0 to 1.
    pub(super) fn allocate(mut self, ceiling: usize) -> impl FnMut(&TenantReport) -> f64 {
        let mut rivals = self.ungrouped;
        rivals.extend(self.groups.values().map(|(group, _)| group));
        let in_use =
            rivals.iter().map(|claim| claim.demand).sum::<f64>().min(ceiling.max(1) as f64);
        let level = water_level(in_use, &mut rivals);
        move |tenant| {
            let level =
                match tenant.group.as_ref().and_then(|group| self.groups.get_mut(&group.name)) {
                    Some((group, members)) => water_level(group.at(level), members),
                    None => level,
                };
            Entitlement::of(tenant).at(level) / in_use.max(1.0)
        }
    }
}

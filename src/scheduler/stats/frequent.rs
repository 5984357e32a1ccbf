//! The tenants that were counted most lately, in a set-associative table of fixed size.
//!
//! The table is apart from that of the tenants, so that a flood of rejected ids evicts no tenant.

use crate::name::Name;
use crate::scheduler::clock::Period;
use crate::scheduler::store::NameHash;

const SETS: usize = 16;
const WAYS: usize = 16;

/// Invariant: a name is in at most one cell, of the set that its hash picks.
#[derive(Default)]
pub(crate) struct FrequentTenants {
    cells: Vec<(Name, f32)>,
    period: Period,
}

impl FrequentTenants {
    /// A new name takes the cell with the least count in its set.
    pub(crate) fn count(&mut self, hash: NameHash, tenant: &Name, period: Period) {
        self.fade(period);
        self.cells.resize(SETS * WAYS, (Name::OTHER, 0.0));
        let set = &mut self.cells[hash.0 as usize % SETS * WAYS..][..WAYS];
        if let Some((_, count)) = set.iter_mut().find(|(name, _)| name == tenant) {
            *count += 1.0;
        } else if let Some(least) = set.iter_mut().min_by_key(|(_, count)| count.to_bits()) {
            *least = (tenant.clone(), 1.0);
        }
    }

    pub(crate) fn counts(&mut self, period: Period) -> impl Iterator<Item = (&Name, u64)> {
        self.fade(period);
        let counts = self.cells.iter().map(|(name, count)| (name, count.round() as u64));
        counts.filter(|&(_, count)| count > 0)
    }

    fn fade(&mut self, period: Period) {
        if self.period != period {
            let fade = period.fade(self.period);
            self.cells.iter_mut().for_each(|(_, count)| *count *= fade);
            self.period = period;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_of_names_does_not_push_out_a_frequent_one() {
        let (mut tenants, hog, now) =
            (FrequentTenants::default(), Name::new("hog"), Period::default());
        (0..8).for_each(|_| tenants.count(NameHash(0), &hog, now));
        (0..10_000).for_each(|n| tenants.count(NameHash(n), &Name::new(&n.to_string()), now));
        assert_eq!(tenants.counts(now.next()).max_by_key(|&(_, count)| count), Some((&hog, 4)));
    }
}

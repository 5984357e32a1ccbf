//! The buckets of tenants that have been forgotten, so that being forgotten refills nothing.

use super::bucket::Buckets;
use crate::name::Name;
use crate::scheduler::clock::Time;
use crate::scheduler::store::{Id, Seat, Table, Tournament};

/// Beyond this many, the one that is nearest to full is dropped.
const MAX_TENANTS: usize = 65_536;

struct Kept {
    name: Name,
    buckets: Buckets,
    seat: Option<Seat>,
}

impl AsRef<Name> for Kept {
    fn as_ref(&self) -> &Name {
        &self.name
    }
}

/// Invariant: each item has a seat, under the time at which its buckets will be full.
pub(super) struct Forgotten {
    table: Table<Kept>,
    by_full_at: Tournament<Time, Kept>,
}

impl Forgotten {
    pub(super) fn new(seed: u64) -> Self {
        Self { table: Table::new(seed), by_full_at: Tournament::default() }
    }

    pub(super) fn contains(&self, name: &Name) -> bool {
        !self.by_full_at.is_empty() && self.table.get(name).is_some()
    }

    pub(super) fn keep(&mut self, name: &Name, buckets: Buckets, now: Time) {
        let full_at = buckets.full_at();
        if full_at > now {
            let id = self
                .table
                .insert(self.table.hash(name), Kept { name: name.clone(), buckets, seat: None });
            // The latest time is the key of a vacant seat.
            let full_at = full_at.min(Time::LAST_BEFORE_NEVER);
            self.table.items[id].seat = Some(self.by_full_at.push(id, full_at));
        }
        // Dropping two for each one added shrinks the table after a peak.
        for _ in 0..2 {
            let is_overfull = self.table.items.len() > MAX_TENANTS;
            let Some((_, id)) = self.by_full_at.first().filter(|&(at, _)| at <= now || is_overfull)
            else {
                return;
            };
            self.remove(id);
        }
    }

    pub(super) fn take(&mut self, name: &Name) -> Option<Buckets> {
        self.table.get(name).map(|id| self.remove(id))
    }

    fn remove(&mut self, id: Id<Kept>) -> Buckets {
        let Kept { buckets, seat, .. } = &mut self.table.items[id];
        seat.take().into_iter().for_each(|seat| self.by_full_at.remove(seat));
        let buckets = std::mem::take(buckets);
        self.table.remove(id);
        buckets
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::rate::Measure;
    use crate::scheduler::granter::rates::Tokens;

    #[test]
    fn a_flood_of_small_debts_does_not_push_out_a_large_one() {
        let mut forgotten = Forgotten::new(1);
        for (n, cost) in [9].into_iter().chain([1; MAX_TENANTS + 9]).enumerate() {
            let mut buckets = Buckets::default();
            buckets.configure([(Measure::Cost, "10/day".parse().unwrap())].into_iter(), Time::ZERO);
            buckets.correct(Tokens::one(cost), Tokens::default(), Time::ZERO);
            forgotten.keep(&Name::new(&n.to_string()), buckets, Time::ZERO);
        }
        assert_eq!(forgotten.table.items.len(), MAX_TENANTS);
        assert!(forgotten.take(&Name::new("0")).is_some() && !forgotten.contains(&Name::new("0")));
    }
}

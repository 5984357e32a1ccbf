//! What a replica asks of the fleet, in a size that does not grow with its tenants.
//!
//! Each tenant's weight in a class is split among the replicas in proportion to its demand at each. Sharing
//! the class's slots by those parts gives every tenant its fair share of the whole fleet, however it is
//! spread. The server sizes the leases by them, and each scheduler then shares its lease by them.

use std::cmp::Reverse;
use std::collections::HashMap;

use crate::name::Name;
use crate::scheduler::{TenantReport, WeightFactors};
use crate::ticket::{Class, PerClass};

/// How many tenants and groups a report names. The rest count as being at this replica only.
const BUSIEST: usize = 64;

/// A tenant or a group, in one class.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct Rival {
    pub(super) name: Name,
    pub(super) is_group: bool,
    pub(super) class: Class,
}

impl Rival {
    /// Its field in the hash of demands. The default class has no prefix.
    pub(super) fn field(&self) -> Vec<u8> {
        let class: &[u8] = PerClass([&b"B"[..], b"", b"I", b"S"])[self.class];
        [class, if self.is_group { b"g" } else { b"t" }, self.name.as_bytes()].concat()
    }
}

/// What the last lease said about sharing.
pub(super) struct Split {
    pub(super) levels: PerClass<f64>,
    /// This replica's part of each rival's weight, where that is not all of it.
    parts: HashMap<Rival, f64>,
    /// The same for the scheduler, which has one weight for all classes: that of the busiest.
    pub(super) factors: WeightFactors,
}

impl Default for Split {
    fn default() -> Self {
        Self {
            levels: PerClass([f64::INFINITY; 4]),
            parts: HashMap::new(),
            factors: WeightFactors::default(),
        }
    }
}

impl Split {
    /// `totals` are the whole fleet's demands from the busiest.
    pub(super) fn new(demand: &ReplicaDemand, totals: &[i64], levels: PerClass<f64>) -> Self {
        let mut split = Self { levels, ..Self::default() };
        for ((rival, here), &total) in demand.busiest.iter().zip(totals) {
            let part = Some(*here as f64 / total as f64).filter(|&part| part > 0.0 && part < 1.0);
            let factors =
                if rival.is_group { &mut split.factors.groups } else { &mut split.factors.tenants };
            factors.entry(rival.name.clone()).or_insert(part.unwrap_or(1.0));
            split.parts.extend(part.map(|part| (rival.clone(), part)));
        }
        split.factors.groups.retain(|_, factor| *factor < 1.0);
        split.factors.tenants.retain(|_, factor| *factor < 1.0);
        split
    }
}

#[derive(Clone, Copy, Default)]
pub(super) struct ClassDemand {
    /// All that the replica could use.
    pub(super) slots: f64,
    /// The slots of those that ask for no more than the level gives them, and the weight of the rest.
    pub(super) met: f64,
    pub(super) unmet_weight: f64,
    pub(super) weight: f64,
}

/// A busy tenant, and what the fleet's other rules make of it.
pub(super) struct Claimant<'a> {
    pub(super) report: &'a TenantReport,
    /// The slots that its cap and its rates let it use.
    pub(super) usable: usize,
    /// What a second of one of its slots is charged, relative to a typical tenant's.
    pub(super) price: f64,
}

#[derive(Default)]
pub(super) struct ReplicaDemand {
    pub(super) classes: PerClass<ClassDemand>,
    pub(super) busiest: Vec<(Rival, usize)>,
    /// Whether a request lacks nothing but a slot.
    pub(super) awaits_slot: PerClass<bool>,
    /// How many tenants with such a request have no slot at all.
    pub(super) empty_handed: usize,
}

#[derive(Default)]
struct GroupDemand {
    slots: usize,
    weight: f64,
    /// The members' prices, and what each counts for: about the slots that it holds.
    priced: f64,
    held: f64,
}

impl ReplicaDemand {
    pub(super) fn of<'a>(
        tenants: impl Iterator<Item = Claimant<'a>>,
        split: &Split,
        capacity: usize,
    ) -> Self {
        let (mut demand, mut groups) = (Self::default(), HashMap::<_, GroupDemand>::new());
        for Claimant { report, usable, price } in tenants {
            if !report.is_held_back && usable > report.in_flight {
                demand.empty_handed += usize::from(report.in_flight == 0);
                Class::ALL.into_iter().for_each(|class| {
                    demand.awaits_slot[class] |= report.classes[class].queued > 0
                });
            }
            for (class, slots) in Class::ALL
                .into_iter()
                .zip(by_class(report, usable).0)
                .filter(|&(_, slots)| slots > 0)
            {
                let rival = Rival { name: report.name.clone(), is_group: false, class };
                let Some(group) = &report.group else {
                    // Equal charges mean fewer slots for the dearer tenant.
                    demand.add(rival, slots, report.weight / price, split);
                    continue;
                };
                demand.busiest.push((rival, slots));
                let sum = groups
                    .entry(Rival { name: group.name.clone(), is_group: true, class })
                    .or_default();
                let held = report.classes[class].in_flight as f64 + 1e-3;
                *sum = GroupDemand {
                    slots: sum.slots + slots,
                    weight: group.weight,
                    priced: sum.priced + price * held,
                    held: sum.held + held,
                };
            }
        }
        for (rival, group) in groups {
            demand.add(rival, group.slots, group.weight * group.held / group.priced, split);
        }
        demand.busiest.sort_by_key(|&(_, slots)| Reverse(slots));
        demand.busiest.truncate(BUSIEST);
        demand.keep_within(capacity as f64, split.levels);
        demand
    }

    fn add(&mut self, rival: Rival, slots: usize, whole_weight: f64, split: &Split) {
        let (sum, weight) = (
            &mut self.classes[rival.class],
            whole_weight * split.parts.get(&rival).unwrap_or(&1.0),
        );
        sum.slots += slots as f64;
        sum.weight += weight;
        if slots as f64 <= split.levels[rival.class] * weight {
            sum.met += slots as f64;
        } else {
            sum.unmet_weight += weight;
        }
        self.busiest.push((rival, slots));
    }

    /// A lease above the static capacity would be wasted.
    fn keep_within(&mut self, mut capacity: f64, levels: PerClass<f64>) {
        for class in Class::ALL.into_iter().rev() {
            let sum = &mut self.classes[class];
            let due = sum.met
                + if sum.unmet_weight > 0.0 { levels[class] * sum.unmet_weight } else { 0.0 };
            if due >= capacity {
                (sum.met, sum.unmet_weight) = (capacity, 0.0);
            }
            sum.slots = sum.slots.min(capacity);
            capacity -= due.min(capacity);
        }
    }

    pub(super) fn slots(&self) -> f64 {
        self.classes.0.iter().map(|class| class.slots).sum()
    }
}

/// Running requests count first, and then waiting ones from the highest class down.
fn by_class(report: &TenantReport, usable: usize) -> PerClass<usize> {
    let mut slots = PerClass::from_fn(|class| report.classes[class].in_flight);
    let mut left = usable.saturating_sub(slots.0.iter().sum());
    for class in Class::ALL.into_iter().rev() {
        let waiting = report.classes[class].queued.min(left);
        (slots[class], left) = (slots[class] + waiting, left - waiting);
    }
    // What remains is for wide requests, or a backlog of unknown length.
    let busiest = Class::ALL.into_iter().max_by_key(|&class| slots[class]).unwrap_or_default();
    slots[busiest] += left;
    slots
}

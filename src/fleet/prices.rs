//! What each busy tenant is charged for holding one slot for a second. Leases are in slots, so this is
//! how they follow cost.

use std::time::Duration;

use crate::name::{Name, NameMap};
use crate::policy::Charge;
use crate::scheduler::{Consumption, TenantReport};

/// How much of the past is kept at each report that finds new cost. A tenant whose requests are long and
/// are settled only at the end thereby has a long memory.
const MEMORY: f64 = 0.9;
/// No tenant counts as more than this many times dearer, or cheaper, than the typical one.
const MAX_RATIO: f64 = 1e3;

#[derive(Default)]
struct Record {
    last: Consumption,
    cost: f64,
    slot_seconds: f64,
    /// The slot time since the last cost was seen.
    unbilled_seconds: f64,
    price: Option<f64>,
}

/// This replica's part of the fleet's geometric mean.
#[derive(Clone, Copy, Default)]
pub(super) struct PriceSample {
    pub(super) sum_of_logs: f64,
    pub(super) count: usize,
}

#[derive(Default)]
pub(super) struct Prices {
    records: NameMap<Record>,
    /// The fleet's geometric mean.
    pub(super) typical: Option<f64>,
}

impl Prices {
    pub(super) fn observe(
        &mut self,
        tenants: &[TenantReport],
        charge: Charge,
        elapsed: Duration,
    ) -> PriceSample {
        let mut earlier = std::mem::take(&mut self.records);
        for tenant in tenants {
            let record = match (charge, earlier.remove(&tenant.name)) {
                (Charge::SlotTime, _) => Record { price: tenant.mean_cost, ..Record::default() },
                (Charge::Cost, None) => Record { last: tenant.usage, ..Record::default() },
                (Charge::Cost, Some(record)) => record.after(tenant, elapsed),
            };
            self.records.insert(tenant.name.clone(), record);
        }
        let prices = self.records.values().filter_map(|record| record.price);
        prices.fold(PriceSample::default(), |sample, price| PriceSample {
            sum_of_logs: sample.sum_of_logs + price.ln(),
            count: sample.count + 1,
        })
    }

    /// The tenant's price over the typical one. It is 1 until both are known.
    pub(super) fn relative(&self, tenant: &Name) -> f64 {
        let own = self.records.get(tenant).and_then(|record| record.price);
        own.zip(self.typical)
            .map_or(1.0, |(own, typical)| (own / typical).clamp(1.0 / MAX_RATIO, MAX_RATIO))
    }
}

impl Record {
    fn after(mut self, tenant: &TenantReport, elapsed: Duration) -> Self {
        let cost = tenant.usage.since(std::mem::replace(&mut self.last, tenant.usage));
        self.unbilled_seconds += tenant.in_flight as f64 * elapsed.as_secs_f64();
        if cost.abs() >= 0.5 {
            self.cost = self.cost * MEMORY + cost;
            self.slot_seconds =
                self.slot_seconds * MEMORY + std::mem::take(&mut self.unbilled_seconds);
            self.price = Some(self.cost / self.slot_seconds)
                .filter(|price| price.is_normal() && *price > 0.0);
        }
        self
    }
}

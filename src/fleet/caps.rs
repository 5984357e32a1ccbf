//! This replica's share of each busy tenant's cap.
//!
//! A cap is split in proportion to demand. Each replica claims whole slots, and the server cuts a claim to what
//! the others leave. The slots that rounding leaves over go round, by credit.

use crate::name::{Name, NameMap};
use crate::scheduler::{CapShares, TenantReport};

/// How many tenants a report claims slots for.
const NEAREST_TO_CAP: usize = 32;
/// In slots times reports. A greater one moves the odd slot less often, and so leaves it idle less.
const MAX_CREDIT: f64 = 4.0;

pub(super) struct CapClaim {
    pub(super) tenant: Name,
    pub(super) cap: u32,
    pub(super) demand: u32,
    pub(super) in_flight: u32,
    pub(super) wanted: u32,
}

/// The server's answer to one claim.
#[derive(Clone, Copy)]
pub(super) struct CapAnswer {
    pub(super) total_demand: i64,
    pub(super) total_claimed: i64,
    pub(super) claimed: u32,
}

#[derive(Clone, Copy, Default)]
struct Record {
    demand_elsewhere: u32,
    /// How far the slots that it has had fall short of its exact share.
    credit: f64,
    rounds_up: bool,
}

#[derive(Default)]
pub(super) struct Caps {
    records: NameMap<Record>,
    /// Whether a tenant that waits was left out of the last report.
    is_overfull: bool,
}

fn exact_share(cap: u32, demand: u32, demand_elsewhere: u32) -> f64 {
    f64::from(cap) * f64::from(demand) / (f64::from(demand) + f64::from(demand_elsewhere))
}

impl Caps {
    pub(super) fn claims(&mut self, tenants: &[TenantReport]) -> Vec<CapClaim> {
        let mut capped: Vec<_> =
            tenants.iter().filter(|tenant| tenant.cap < u32::MAX && tenant.usable() > 0).collect();
        let is_waiting = |tenant: &TenantReport| tenant.queued + tenant.shed > 0;
        let nearness = |tenant: &TenantReport| {
            f64::from(u8::from(is_waiting(tenant)))
                + (tenant.usable() as f64 / f64::from(tenant.cap)).min(1.0)
        };
        // The names keep the list steady among equals.
        capped.sort_by(|a, b| {
            nearness(b).total_cmp(&nearness(a)).then(a.name.as_bytes().cmp(b.name.as_bytes()))
        });
        self.is_overfull = capped.get(NEAREST_TO_CAP).is_some_and(|tenant| is_waiting(tenant));

        let claim = |tenant: &TenantReport| {
            let (cap, demand) = (tenant.cap, tenant.usable().min(tenant.cap as usize) as u32);
            let record = self.records.get(&tenant.name).copied().unwrap_or_default();
            let share = exact_share(cap, demand, record.demand_elsewhere);
            let wanted =
                demand.min(if record.rounds_up { share.ceil() } else { share.floor() } as u32);
            CapClaim {
                tenant: tenant.name.clone(),
                cap,
                demand,
                in_flight: tenant.in_flight as u32,
                wanted,
            }
        };
        capped.into_iter().take(NEAREST_TO_CAP).map(claim).collect()
    }

    pub(super) fn shares<'a>(
        &mut self,
        answers: impl Iterator<Item = (&'a CapClaim, CapAnswer)>,
        replicas: u32,
    ) -> CapShares {
        // With too many to name, it is better that a cap counts in each replica than that it is never reached.
        let peers = if self.is_overfull { 0 } else { replicas.saturating_sub(1) };
        let (mut shares, earlier) =
            (CapShares { peers, ..CapShares::default() }, std::mem::take(&mut self.records));
        for (CapClaim { tenant, cap, demand, wanted, .. }, answer) in answers {
            let demand_elsewhere =
                (answer.total_demand - i64::from(*demand)).clamp(0, u32::MAX.into()) as u32;
            let (share, mut record) =
                (exact_share(*cap, *demand, demand_elsewhere), Record::default());
            let slots = if answer.total_demand < i64::from(*cap) || demand_elsewhere == 0 {
                // Below the cap, a replica should not have to ask before it can grow.
                (share.ceil() as u32).max(cap.div_ceil(replicas.max(1))).min(cap - demand_elsewhere)
            } else {
                let most =
                    if answer.total_claimed > i64::from(*cap) { share as u32 } else { u32::MAX };
                let slots = answer.claimed.min(*wanted).min(most);
                record = earlier.get(tenant).copied().unwrap_or_default();
                record.credit =
                    (record.credit + share - f64::from(slots)).clamp(-MAX_CREDIT, MAX_CREDIT);
                record.rounds_up = record.credit > if record.rounds_up { -MAX_CREDIT } else { 0.0 };
                slots
            };
            self.records.insert(tenant.clone(), Record { demand_elsewhere, ..record });
            shares.tenants.insert(tenant.clone(), slots);
        }
        shares
    }
}

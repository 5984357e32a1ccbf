//! A replica's report and the server's answer, as `tick.lua` reads and writes them.

use std::sync::LazyLock;
use std::time::Duration;

use redis::{Cmd, FromRedisValue, ParsingError, Value};

use super::caps::CapClaim;
use super::demand::{ClassDemand, ReplicaDemand};
use super::keys::Keys;
use super::link::Lua;
use super::lists::Lists;
use super::prices::PriceSample;
use super::rates::{RateReply, RateReport};
use crate::admission::Totals;
use crate::scheduler::SpareSlots;
use crate::ticket::{Class, PerClass};

pub(super) static TICK: LazyLock<Lua> =
    LazyLock::new(|| Lua::new(concat!(include_str!("rates.lua"), include_str!("tick.lua"))));

/// What a replica says at each tick. The default gives its lease back.
#[derive(Default)]
pub(super) struct Report {
    pub(super) lifetime: Duration,
    /// The most slots that the replica has in use, or could until it hears back.
    pub(super) using: usize,
    pub(super) in_flight: PerClass<usize>,
    pub(super) fallback: usize,
    pub(super) fleet_ceiling: usize,
    pub(super) wants_standby: bool,
    pub(super) totals: Totals,
    pub(super) prices: PriceSample,
    pub(super) demand: ReplicaDemand,
    pub(super) caps: Vec<CapClaim>,
    /// The serial number of the last report that was answered.
    pub(super) last_answered: u64,
    /// It is `None` while there are no rates.
    pub(super) rates: Option<RateReport>,
}

impl Report {
    /// `serial` numbers each attempt, so that the server can tell one that was overtaken.
    pub(super) fn write(&self, call: &mut Cmd, keys: &Keys, replica: &str, serial: u64) {
        // Without rates, a cluster that moves the keys has fewer to miss.
        let keys = &keys.0[..if self.rates.is_none() { 3 } else { keys.0.len() }];
        call.arg(keys.len()).arg(keys).arg((replica, self.lifetime.as_millis() as u64, serial));
        // Lua counts in floating point, and this many are as good as no limit.
        let slots = |slots: usize| slots.min(u32::MAX as usize);
        call.arg(&[self.using, self.fallback, self.fleet_ceiling].map(slots));

        let ReplicaDemand { classes, awaits_slot, empty_handed, .. } = &self.demand;
        let figures =
            |class: ClassDemand| [class.slots, class.met, class.unmet_weight, class.weight];
        let sum = |field: usize| classes.0.iter().map(|&class| figures(class)[field]).sum::<f64>();
        call.arg(&[0, 1, 2, 3].map(sum));
        call.arg((self.wants_standby, empty_handed, self.prices.sum_of_logs, self.prices.count));
        let Totals { spare, promotion_share, .. } = self.totals;
        call.arg((
            slots(spare.headroom),
            promotion_share,
            &spare.reserved.0.map(slots),
            &self.in_flight.0,
        ));

        call.arg(&awaits_slot.0);

        let mut listed: Vec<_> =
            Class::ALL.into_iter().filter(|&class| classes[class].slots > 0.0).collect();
        if listed == [Class::Default] {
            listed.clear();
        }
        call.arg(listed.len());
        for class in listed {
            call.arg(class as u8 + 1).arg(&figures(classes[class]));
        }

        call.arg(self.lists().as_bytes()).arg(self.last_answered);
        if let Some(rates) = &self.rates {
            call.arg(rates.encode().as_bytes());
        }
    }

    fn lists(&self) -> Lists {
        let mut lists = Lists::default();
        let mut fields: Vec<_> = self
            .demand
            .busiest
            .iter()
            .map(|(rival, slots)| (rival.field(), *slots as u64))
            .collect();
        let field = |prefix: &[u8], claim: &CapClaim| [prefix, claim.tenant.as_bytes()].concat();
        fields.extend(self.caps.iter().map(|claim| (field(b"c", claim), claim.demand.into())));
        let claimed = |claim: &CapClaim| claim.wanted.max(claim.in_flight).into();
        fields.extend(self.caps.iter().map(|claim| (field(b"h", claim), claimed(claim))));
        lists.names(fields.iter().map(|(name, _)| name));
        lists.counts(fields.iter().map(|&(_, slots)| slots));
        lists.counts(self.caps.iter().map(|claim| claim.in_flight.into()));
        lists.counts(self.caps.iter().map(|claim| claim.cap.into()));
        lists
    }
}

pub(super) struct Lease {
    pub(super) slots: usize,
    /// What it is due, once other replicas have let go of it.
    pub(super) target: usize,
    pub(super) replicas: u32,
    pub(super) fleet_ceiling: u32,
    pub(super) spare: SpareSlots,
    /// The slots for each unit of weight, fleet-wide. It is infinite while there are enough for all.
    pub(super) levels: PerClass<f64>,
    pub(super) typical_price: f64,
    /// The whole fleet's figure for each of the report's busiest, then each cap's demand, then each cap's claim.
    pub(super) totals: Vec<i64>,
    /// What the server left of each claim.
    pub(super) claims: Vec<u32>,
    pub(super) rates: Option<RateReply>,
}

impl FromRedisValue for Lease {
    fn from_redis_value(value: Value) -> Result<Self, ParsingError> {
        let (
            slots,
            target,
            replicas,
            fleet_ceiling,
            headroom,
            reserved,
            levels,
            typical_price,
            totals,
            claims,
            rates,
        ) = FromRedisValue::from_redis_value(value)?;
        let levels =
            PerClass(<[f64; 4]>::map(
                levels,
                |level| if level < 0.0 { f64::INFINITY } else { level },
            ));
        let spare = SpareSlots { headroom, reserved: PerClass(reserved) };
        Ok(Self {
            slots,
            target,
            replicas,
            fleet_ceiling,
            spare,
            levels,
            typical_price,
            totals,
            claims,
            rates,
        })
    }
}

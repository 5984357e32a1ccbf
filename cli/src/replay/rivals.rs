//! The three ways of queueing that are compared, all with the same slots, queue and timeout.

use std::path::Path;

use toml::{Table, Value};
use tower::BoxError;
use tower_fair_admission::{Charge, Policy};

use super::trace::Trace;

pub struct Rival {
    pub name: &'static str,
    pub policy: Policy,
    /// Without them, every request goes to the scheduler as one tenant's, which makes a FIFO queue.
    pub sees_tenants: bool,
    /// Whether a request's tokens are its ticket's cost.
    pub charges_tokens: bool,
    pub has_rates: bool,
    /// Applied in front of the scheduler.
    pub tenant_cap: usize,
}

pub struct Setup {
    pub rivals: [Rival; 3],
    pub capacity: i64,
    /// The mean number of slots that the trace asks for.
    pub demand: f64,
}

fn has_key(table: &Table, key: &str) -> bool {
    table.contains_key(key)
        || table.values().filter_map(Value::as_table).any(|inner| has_key(inner, key))
}

impl Setup {
    pub fn new(
        trace: &Trace,
        policy: Option<&Path>,
        capacity: Option<u32>,
    ) -> Result<Self, BoxError> {
        let work: f64 = trace.requests.iter().map(|request| request.hold.as_secs_f64()).sum();
        let end = trace
            .requests
            .iter()
            .map(|request| request.at + request.hold)
            .max()
            .unwrap_or_default();
        let demand = work / end.as_secs_f64().max(1e-9);
        let policy = match policy {
            Some(file) => crate::load_policy(file)?,
            None => {
                let charge = if trace.requests[0].tokens.is_some() {
                    Charge::Cost
                } else {
                    Charge::SlotTime
                };
                Policy::builder()
                    .capacity(((demand * 2.0 / 3.0) as usize).max(1))
                    .charge(charge)
                    .build()?
            }
        };

        // The effective policy has every setting written out, where it applies.
        let mut effective = Table::try_from(policy)?;
        let has_rates = has_key(&effective, "request_rate") || has_key(&effective, "cost_rate");
        let charges_tokens =
            effective["charge"].as_str() == Some("cost") || has_key(&effective, "cost_rate");
        let limits =
            match effective.get("default_partition").and_then(Value::as_str).map(str::to_owned) {
                Some(name) => {
                    effective["partition"][&name].as_table_mut().ok_or("no default partition")?
                }
                None => &mut effective,
            };
        limits.extend(capacity.map(|slots| ("capacity".to_owned(), slots.into())));
        let capacity = limits["capacity"]
            .as_integer()
            .filter(|&slots| slots > 0)
            .ok_or("the capacity must be a number above zero; give one with --capacity")?;
        let tenant_cap = limits["max_queued_requests_per_tenant"]
            .as_integer()
            .map_or(usize::MAX, |cap| cap as usize);
        let mut fifo = toml::toml! { version = 1 };
        fifo.insert("max_queued_requests_per_tenant".into(), "unlimited".into());
        fifo.extend(
            ["capacity", "queue_budget", "queue_timeout"]
                .map(|key| (key.to_owned(), limits[key].clone())),
        );
        let fifo: Policy = fifo.try_into()?;

        let rivals = [
            Rival {
                name: "FIFO",
                policy: fifo.clone(),
                sees_tenants: false,
                charges_tokens: false,
                has_rates: false,
                tenant_cap: usize::MAX,
            },
            Rival {
                name: "tenant cap alone",
                policy: fifo,
                sees_tenants: false,
                charges_tokens: false,
                has_rates: false,
                tenant_cap,
            },
            Rival {
                name: "fair admission",
                policy: effective.try_into()?,
                sees_tenants: true,
                charges_tokens,
                has_rates,
                tenant_cap: usize::MAX,
            },
        ];
        Ok(Self { rivals, capacity, demand })
    }
}

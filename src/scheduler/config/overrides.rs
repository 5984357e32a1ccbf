//! The throttles and blocks that an operator has set on single tenants.

use std::collections::BTreeMap;

use crate::name::{Name, NameMap};
use crate::rate::{Measure, Rate};
use crate::scheduler::clock::Time;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Throttle {
    /// Zero blocks.
    pub(crate) max_in_flight: u32,
    pub(crate) request_rate: Option<Rate>,
    pub(crate) cost_rate: Option<Rate>,
    pub(crate) expiry: Time,
}

#[cfg(test)]
impl Throttle {
    pub(crate) fn to(max_in_flight: u32, expiry: Time) -> Self {
        Self { max_in_flight, request_rate: None, cost_rate: None, expiry }
    }
}

/// An expiry, and a serial number that tells equal ones apart.
type ExpiryKey = (Time, u64);

/// Invariant: `by_tenant` and `by_expiry` hold the same overrides.
pub(super) struct Overrides {
    by_tenant: NameMap<(Throttle, ExpiryKey)>,
    by_expiry: BTreeMap<ExpiryKey, Name>,
    by_lowercase: NameMap<Name>,
    last_serial: u64,
    next_expiry: Time,
}

impl Overrides {
    pub(super) fn new() -> Self {
        Self {
            by_tenant: NameMap::default(),
            by_expiry: BTreeMap::new(),
            by_lowercase: NameMap::default(),
            last_serial: 0,
            next_expiry: Time::NEVER,
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.by_tenant.is_empty()
    }

    pub(super) fn max_in_flight(&self, tenant: &Name) -> Option<u32> {
        self.by_tenant.get(tenant).map(|(throttle, _)| throttle.max_in_flight)
    }

    pub(super) fn rates(&self, tenant: &Name) -> impl Iterator<Item = (Measure, Rate)> + use<> {
        let rates = self
            .by_tenant
            .get(tenant)
            .map(|(it, _)| [(Measure::Requests, it.request_rate), (Measure::Cost, it.cost_rate)]);
        rates.into_iter().flatten().filter_map(|(measure, rate)| Some((measure, rate?)))
    }

    pub(super) fn has_rates(&self) -> bool {
        self.by_tenant.values().any(|(it, _)| it.request_rate.or(it.cost_rate).is_some())
    }

    /// A tenant with an override whose name in lower case is `lowercase`.
    pub(super) fn find_lowercase(&self, lowercase: &Name) -> Option<&Name> {
        self.by_lowercase.get(lowercase)
    }

    pub(super) fn set(&mut self, tenant: &Name, throttle: Option<Throttle>) {
        if let Some((_, key)) = self.by_tenant.remove(tenant) {
            self.by_expiry.remove(&key);
            self.by_lowercase.remove(&tenant.to_lowercase());
        }
        if let Some(throttle @ Throttle { expiry, .. }) = throttle {
            self.last_serial += 1;
            self.by_tenant.insert(tenant.clone(), (throttle, (expiry, self.last_serial)));
            self.by_expiry.insert((expiry, self.last_serial), tenant.clone());
            self.by_lowercase.insert(tenant.to_lowercase(), tenant.clone());
        }
        self.next_expiry = self.by_expiry.keys().next().map_or(Time::NEVER, |&(expiry, _)| expiry);
        debug_assert_eq!(self.by_tenant.len(), self.by_expiry.len());
    }

    pub(super) fn next_expiry(&self) -> Time {
        self.next_expiry
    }

    /// A tenant whose override has expired. The caller removes the override.
    pub(super) fn expired(&self, now: Time) -> Option<&Name> {
        self.by_expiry.values().next().filter(|_| self.next_expiry <= now)
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn overrides_expire_in_order_and_a_replaced_one_never_does() {
        let at = |seconds| Time::ZERO.plus(Duration::from_secs(seconds));
        let mut overrides = Overrides::new();
        for (tenant, seconds) in [("a", 1), ("b", 2), ("c", 2), ("a", 3)] {
            let throttle = Throttle::to(1, at(seconds));
            overrides.set(&Name::new(tenant), Some(throttle));
        }
        assert_eq!((overrides.expired(at(1)), overrides.next_expiry()), (None, at(2)));
        for tenant in ["b", "c", "a"].map(Name::new) {
            assert_eq!(overrides.expired(at(3)), Some(&tenant));
            overrides.set(&tenant, None);
        }
        assert_eq!(overrides.next_expiry(), Time::NEVER);
    }
}

//! The time that fair queueing charges for. It passes only while a request waits.

use crate::policy::Charge;

/// What is needed to price service at one moment. Times are in contended microseconds.
#[derive(Clone, Copy)]
pub(crate) struct ChargeContext {
    pub(crate) charge: Charge,
    pub(crate) now: u64,
    /// When the current busy period began. Older debts are void.
    pub(crate) era: u64,
    /// Whether a request waits. Service taken while none does is not charged.
    pub(crate) contended: bool,
    pub(crate) typical_hold: u64,
}

/// Invariant: `era <= micros`, and neither ever decreases.
pub(crate) struct ContendedClock {
    charge: Charge,
    nanos: u64,
    micros: u64,
    era: u64,
    /// The flows with a request that no cap holds back. There is contention while there are any.
    ready_flows: usize,
    may_have_debts: bool,
}

impl ContendedClock {
    pub(crate) fn new(charge: Charge) -> Self {
        Self { charge, nanos: 0, micros: 0, era: 0, ready_flows: 0, may_have_debts: false }
    }

    #[inline]
    pub(crate) fn is_contended(&self) -> bool {
        self.ready_flows > 0
    }

    #[inline]
    pub(crate) fn advance(&mut self, nanos: u64) {
        self.nanos += nanos;
        self.micros = self.nanos / 1000;
    }

    #[inline]
    pub(crate) fn context(&self, typical_hold: u64) -> ChargeContext {
        let Self { charge, micros: now, era, .. } = *self;
        ChargeContext { charge, now, era, contended: self.is_contended(), typical_hold }
    }

    pub(crate) fn add_ready_flow(&mut self) {
        self.ready_flows += 1;
        self.may_have_debts = true;
    }

    pub(crate) fn remove_ready_flow(&mut self) {
        self.ready_flows -= 1;
    }

    /// Voids every debt without visiting any: each share notices when it is next touched.
    #[inline]
    pub(crate) fn start_era(&mut self) {
        if self.may_have_debts {
            self.advance(1000);
            (self.era, self.may_have_debts) = (self.micros, false);
        }
    }
}

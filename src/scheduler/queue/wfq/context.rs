//! The time that fair queueing charges for. It passes only while a request waits.

use crate::policy::Charge;
use crate::rate::Measure;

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

/// What a request is charged as it ends.
#[derive(Clone, Copy, Default)]
pub(crate) struct FinalCharge {
    pub(crate) change: Adjustment,
    /// All that it has cost.
    pub(crate) work: u128,
    pub(crate) rough_work: f32,
    /// The contended microseconds for which it ran.
    pub(crate) held: u64,
    /// Its final cost, and the work that it has been charged while it ran.
    pub(crate) cost: u64,
    pub(crate) paid: u128,
}

/// A change to what a leaf owes, in work.
#[derive(Clone, Copy, Default)]
pub(crate) struct Adjustment {
    pub(crate) load_removed: u64,
    pub(crate) charged: u128,
    pub(crate) refunded: u128,
}

impl ChargeContext {
    pub(crate) fn in_slot_time(self) -> Self {
        Self { charge: Charge::SlotTime, ..self }
    }

    /// For a request that has added `load` since `started`. `final_cost` is `None` if it never ran,
    /// and so costs nothing.
    pub(crate) fn final_charge(
        &self,
        load: u64,
        started: u64,
        final_cost: Option<u64>,
    ) -> FinalCharge {
        let held = if final_cost.is_some() { self.now - started } else { 0 };
        let slot_time = |micros: u64| u128::from(load) * u128::from(micros);
        let mut change = Adjustment { load_removed: load, ..Adjustment::default() };
        let (work, rough_work) = match (self.charge, final_cost) {
            (Charge::SlotTime, Some(_)) => {
                // Every request costs at least one tick, or instant ones would ignore their weights.
                change.charged = slot_time(u64::from(held == 0));
                (slot_time(held.max(1)), load as i64 as f32 * held.max(1) as i64 as f32)
            }
            (Charge::SlotTime, None) => {
                change.refunded = slot_time(self.now - started.max(self.era));
                (0, 0.0)
            }
            (Charge::Cost, cost) => (cost.unwrap_or(0).into(), cost.unwrap_or(0) as i64 as f32),
        };
        let cost = final_cost.unwrap_or(0);
        let paid = match self.charge {
            Charge::SlotTime => slot_time(self.now - started.max(self.era)),
            Charge::Cost => cost.into(),
        };
        FinalCharge { change, work, rough_work, held, cost, paid }
    }

    /// Where a rate is `scarce`, rivals share its tokens. A request then pays a typical request's price for
    /// each token, in place of its own, so that debts keep their unit.
    pub(crate) fn by_tokens(
        &self,
        charge: FinalCharge,
        scarce: Option<Measure>,
        typical_work: f32,
    ) -> FinalCharge {
        let work = match (self.charge, scarce.filter(|_| self.contended && charge.work > 0)) {
            (_, None) | (Charge::Cost, Some(Measure::Cost)) => return charge,
            (Charge::Cost, Some(Measure::Requests)) => (typical_work as u128).max(1),
            (Charge::SlotTime, Some(Measure::Requests)) => self.typical_hold.into(),
            (Charge::SlotTime, Some(Measure::Cost)) => {
                u128::from(self.typical_hold) * u128::from(charge.cost)
            }
        };
        let change = Adjustment { charged: work, refunded: charge.paid, ..charge.change };
        FinalCharge { change, work, ..charge }
    }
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

    pub(crate) fn is_contended(&self) -> bool {
        self.ready_flows > 0
    }

    pub(crate) fn advance(&mut self, nanos: u64) {
        self.nanos += nanos;
        self.micros = self.nanos / 1000;
    }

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
    pub(crate) fn start_era(&mut self) {
        if self.may_have_debts {
            self.advance(1000);
            (self.era, self.may_have_debts) = (self.micros, false);
        }
    }
}

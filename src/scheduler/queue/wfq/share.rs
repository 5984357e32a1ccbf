//! The account of one competitor: a profile, a group, a tenant's flow or a subtenant.

use super::context::ChargeContext;
use crate::policy::Charge;
use crate::weight::Weight;

/// Service per weight, in units of 2^-32.
///
/// The least charge at the greatest weight is 4,295 units, so none is lost. Ten years of 65,536
/// busy slots at weight 1 come to 2^96. Arithmetic saturates, and before it has to, the tree moves
/// virtual time back.
pub(super) type Virtual = u128;

pub(crate) struct Share {
    /// Service received, per weight. Requests still running add to it as they accrue or meter.
    pub(super) tag: Virtual,
    /// The level's virtual time when this share last began to wait.
    pub(super) joined_at: Virtual,
    /// The summed cost of running requests; under `Charge::Cost`, the part that is still provisional.
    pub(crate) load: u64,
    /// The contended time up to which `tag` is current.
    synced_at: u64,
    pub(super) running: u32,
    weight: Weight,
    /// The virtual time that one unit of work takes.
    stride: u64,
}

impl Share {
    pub(crate) fn new(weight: Weight) -> Self {
        Self {
            tag: 0,
            joined_at: 0,
            load: 0,
            synced_at: 0,
            running: 0,
            weight,
            stride: stride(weight),
        }
    }

    pub(super) fn weight(&self) -> Weight {
        self.weight
    }

    pub(super) fn set_weight(&mut self, weight: Weight) {
        (self.weight, self.stride) = (weight, stride(weight));
    }

    /// Brings the tag up to date. It must be before the load or the weight changes.
    pub(crate) fn sync(&mut self, context: &ChargeContext) {
        if self.synced_at == context.now {
            return;
        }
        if self.synced_at < context.era {
            (self.tag, self.joined_at, self.synced_at) = (0, 0, context.era);
        }
        if context.charge == Charge::SlotTime && self.load > 0 {
            self.add(u128::from(self.load) * u128::from(context.now - self.synced_at));
        }
        self.synced_at = context.now;
    }

    pub(super) fn per_weight(&self, work: u128) -> Virtual {
        match u64::try_from(work) {
            Ok(work) => u128::from(work) * u128::from(self.stride),
            Err(_) => work.saturating_mul(self.stride.into()),
        }
    }

    pub(super) fn add(&mut self, work: u128) {
        self.tag = self.tag.saturating_add(self.per_weight(work));
    }

    pub(super) fn subtract(&mut self, work: u128) {
        self.tag = self.tag.saturating_sub(self.per_weight(work));
    }

    pub(super) fn shift(&mut self, back: Virtual) {
        self.tag = self.tag.saturating_sub(back);
        self.joined_at = self.joined_at.saturating_sub(back);
    }

    /// The order of service, least first. What is running counts in advance, or one share would
    /// take every free slot before its first charge arrived.
    pub(crate) fn key(&self, context: &ChargeContext) -> Virtual {
        let outstanding = match context.charge {
            Charge::SlotTime => u128::from(self.load) * u128::from(context.typical_hold),
            Charge::Cost => self.load.into(),
        };
        self.tag.saturating_add(self.per_weight(outstanding))
    }

    /// Takes away any credit beyond `allowance` that dates from before the share began to wait.
    pub(super) fn limit_credit(&mut self, allowance: Virtual, context: &ChargeContext) {
        // A provisional cost is paid for out of the credit that built up while its request ran.
        let paid = match context.charge {
            Charge::SlotTime => 0,
            Charge::Cost => self.per_weight(self.load.into()),
        };
        self.tag = self.tag.max(self.joined_at.saturating_sub(allowance).saturating_sub(paid));
    }
}

fn stride(weight: Weight) -> u64 {
    ((1u64 << 32) as f64 / weight.get()) as u64
}

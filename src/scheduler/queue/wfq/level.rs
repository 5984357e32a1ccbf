//! The virtual time of one set of rivals: the lanes of a class, a lane's top level, or one group's tenants.

use super::context::ChargeContext;
use super::share::{Share, Virtual};
use crate::weight::Weight;

/// How many requests' worth of credit a share may bring when it begins to wait.
const ALLOWANCE: u128 = 6;
/// How many requests newcomers may push virtual time past the shares that are being served.
const MAX_LEAD: u128 = 16;
/// A request counts as at most this many typical ones, so that a lone huge one moves nothing.
const OUTLIER: u128 = 8;
/// The number of requests that the typical size is averaged over.
const MEMORY: u128 = 8;
/// Weights are summed as integers, in these parts of one, so that the sum cannot drift.
const WEIGHT_SCALE: f64 = (1 << 20) as f64;

#[derive(Default)]
pub(crate) struct VirtualClock {
    /// Where a share with neither debt nor credit stands. Within an era, only `shift` moves it back.
    now: Virtual,
    /// The highest tag that was served in its turn.
    served: Virtual,
    /// Credit from before this point has lapsed.
    floor: Virtual,
    /// The recent size of a request, per weight.
    typical: Virtual,
    /// The summed weight of the shares that wait or run.
    pub(super) active_weight: u64,
    era: u64,
}

impl VirtualClock {
    fn sync(&mut self, context: &ChargeContext) {
        if self.era != context.era {
            (self.now, self.served, self.floor, self.era) = (0, 0, 0, context.era);
        }
    }

    pub(super) fn activate(&mut self, weight: Weight) {
        self.active_weight = self.active_weight.wrapping_add(scaled(weight));
    }

    pub(super) fn deactivate(&mut self, weight: Weight) {
        self.active_weight = self.active_weight.wrapping_sub(scaled(weight));
    }

    /// A share begins to wait: it keeps its debt, and only a small allowance of its credit.
    /// `own_size` is the size of its first request, where known.
    pub(crate) fn join(
        &mut self,
        share: &mut Share,
        own_size: Option<u64>,
        context: &ChargeContext,
    ) {
        self.sync(context);
        let size =
            own_size.map_or(self.typical, |own| self.typical.min(share.per_weight(own.into())));
        share.joined_at = self.now;
        share.limit_credit(size.saturating_mul(ALLOWANCE), context);
    }

    /// A share is served in its turn.
    pub(crate) fn serve(&mut self, share: &mut Share, context: &ChargeContext) {
        self.sync(context);
        // After a run of large newcomers, small shares could be owed so many requests that every
        // later arrival would be stranded behind them.
        let oldest_credit = self.now.saturating_sub(self.typical.saturating_mul(MAX_LEAD));
        if self.served < oldest_credit {
            self.floor = oldest_credit;
        }
        share.tag = share.tag.max(self.floor);
        self.served = self.served.max(share.tag);
        self.now = self.now.max(share.tag);
    }

    /// How far virtual time must be moved back to stay in range, leaving room below it for credit.
    pub(super) fn excess(&self) -> Virtual {
        if self.now > Virtual::MAX / 4 { self.now - Virtual::MAX / 8 } else { 0 }
    }

    pub(super) fn shift(&mut self, back: Virtual) {
        for point in [&mut self.now, &mut self.served, &mut self.floor] {
            *point = point.saturating_sub(back);
        }
    }

    /// A request of size `work` has ended. `on_credit` says that its share had no debt at dispatch.
    pub(crate) fn finish(
        &mut self,
        share: &mut Share,
        work: u128,
        on_credit: bool,
        context: &ChargeContext,
    ) {
        self.sync(context);
        let size = share
            .per_weight(work)
            .min(self.typical.saturating_mul(OUTLIER).max(share.per_weight(1)));
        self.typical = self.typical - self.typical / MEMORY + size / MEMORY;
        if on_credit {
            // Serving a newcomer leaves virtual time where it is, so a stream of new ids would
            // starve a steady tenant. Credit everyone with their part of the work instead.
            let part = scaled(share.weight()) as f64 / self.active_weight.max(1) as f64;
            let part = (part * (1u64 << 32) as f64) as u64;
            self.now = self.now.saturating_add(fraction_of(size, part));
        }
        // The allowance was sized before the share's own requests were seen.
        share.limit_credit(self.typical.saturating_mul(ALLOWANCE), context);
    }

    /// A request that ran out of turn has ended. Its `work` counts only up to the allowance, because
    /// headroom can serve a light tenant far beyond its share for hours.
    pub(super) fn forgive(&mut self, share: &mut Share, work: u128, context: &ChargeContext) {
        self.sync(context);
        let most = self.now.saturating_add(self.typical.saturating_mul(ALLOWANCE));
        share.tag = share.tag.saturating_sub(share.per_weight(work)).max(share.tag.min(most));
    }

    /// How far ahead of its rivals the share is, in work.
    pub(super) fn debt(&mut self, share: &Share, context: &ChargeContext) -> f64 {
        self.sync(context);
        match share.tag.saturating_sub(self.now) {
            0 => 0.0,
            ahead => ahead as f64 * share.weight().get(),
        }
    }
}

fn scaled(weight: Weight) -> u64 {
    (weight.get() * WEIGHT_SCALE) as i64 as u64
}

/// `amount * part / 2^32`, without overflow or loss of the low bits.
fn fraction_of(amount: Virtual, part: u64) -> Virtual {
    let (high, low) = (amount >> 32, u128::from(amount as u32));
    high.saturating_mul(part.into()).saturating_add((low * u128::from(part)) >> 32)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_fraction_keeps_both_the_high_and_the_low_bits() {
        assert_eq!(fraction_of(1000, 1 << 30), 250);
        assert_eq!(fraction_of((1 << 120) + 1000, 1 << 30), (1 << 118) + 250);
    }
}

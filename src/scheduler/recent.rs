//! Statistics that fade, for the snapshot and for advice on retries. No decision depends on them.

use super::store::NameHash;
use super::time::Time;
use crate::name::Name;

/// Recent figures halve this often.
const HALF_LIFE_SECONDS: u64 = 10;
/// Accrual that was not looked at for longer than this is not recent.
const WINDOW_SECONDS: f32 = HALF_LIFE_SECONDS as f32 * 1.5;

/// A count of half-lives.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) struct Period(u32);

impl Period {
    #[inline]
    pub(super) fn of(now: Time) -> Self {
        Self(now.periods(HALF_LIFE_SECONDS))
    }

    pub(super) fn since(self, earlier: Self) -> u32 {
        self.0.saturating_sub(earlier.0)
    }

    /// What is left now of a figure from `earlier`.
    fn fade(self, earlier: Self) -> f32 {
        1u32.checked_shl(self.since(earlier)).map_or(0.0, |divisor| 1.0 / divisor as f32)
    }
}

/// What one tenant has done lately.
#[derive(Clone, Copy, Default)]
pub(super) struct Recent {
    pub(super) period: Period,
    /// In cost, or under slot time in microseconds times cost.
    pub(super) usage: f32,
    pub(super) admitted: f32,
    pub(super) waited_seconds: f32,
    /// Not faded: a moving average over requests.
    pub(super) hold_micros: f32,
    /// Under slot time, the summed cost of running requests, accrued up to `accrued_at`.
    pub(super) load: u64,
    accrued_at: Time,
}

impl Recent {
    #[inline]
    pub(super) fn update(&mut self, period: Period, now: Time) {
        if self.period != period {
            let fade = period.fade(self.period);
            self.usage *= fade;
            self.admitted *= fade;
            self.waited_seconds *= fade;
            self.period = period;
        }
        if self.accrued_at != now {
            self.usage += self.load as i64 as f32
                * now.seconds_since(self.accrued_at).min(WINDOW_SECONDS)
                * 1e6;
            self.accrued_at = now;
        }
    }

    pub(super) fn observe_hold(&mut self, micros: u64) {
        let step = if self.hold_micros == 0.0 { 1.0 } else { 0.25 };
        self.hold_micros += (micros as f32 - self.hold_micros) * step;
    }
}

/// The tenants that were rejected most, lately.
///
/// It is apart from the tenant table and of a fixed size, so that a flood of rejected ids makes
/// nothing else be forgotten. A name can go in one of a few cells, and takes that of the least count.
#[derive(Default)]
pub(super) struct Rejections {
    cells: Vec<(Name, f32)>,
    period: Period,
}

impl Rejections {
    const SETS: usize = 16;
    const WAYS: usize = 16;

    pub(super) fn count(&mut self, hash: NameHash, tenant: &Name, period: Period) {
        self.update(period);
        self.cells.resize(Self::SETS * Self::WAYS, (Name::OTHER, 0.0));
        let set = &mut self.cells[hash.0 as usize % Self::SETS * Self::WAYS..][..Self::WAYS];
        if let Some((_, count)) = set.iter_mut().find(|(name, _)| name == tenant) {
            *count += 1.0;
        } else if let Some(least) = set.iter_mut().min_by_key(|(_, count)| count.to_bits()) {
            *least = (tenant.clone(), 1.0);
        }
    }

    pub(super) fn counts(&mut self, period: Period) -> impl Iterator<Item = (&Name, u64)> {
        self.update(period);
        let counts = self.cells.iter().map(|(name, count)| (name, count.round() as u64));
        counts.filter(|&(_, count)| count > 0)
    }

    fn update(&mut self, period: Period) {
        if self.period != period {
            let fade = period.fade(self.period);
            self.cells.iter_mut().for_each(|(_, count)| *count *= fade);
            self.period = period;
        }
    }
}

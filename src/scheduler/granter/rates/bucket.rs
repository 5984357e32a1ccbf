//! What has been used of each rate, in exact arithmetic.

use std::time::Duration;

use super::window::{Entry, Window};
use crate::rate::{Measure, Rate};
use crate::scheduler::clock::Time;

/// A rate is scarce once less than one of this many parts of its burst is left.
const SCARCE_PARTS: u64 = 8;

/// A number of requests, and their cost.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Tokens {
    pub(crate) requests: u64,
    pub(crate) cost: u64,
}

impl Tokens {
    pub(crate) fn one(cost: u64) -> Self {
        Self { requests: 1, cost }
    }

    fn of(self, measure: Measure) -> u64 {
        if measure == Measure::Requests { self.requests } else { self.cost }
    }
}

/// The tokens that a request takes now, and those that it gives back.
#[derive(Clone, Copy, Default)]
pub(crate) struct Correction {
    pub(crate) taken: Tokens,
    pub(crate) returned: Tokens,
    /// When it took the ones that it gives back.
    pub(crate) since: Time,
}

impl Correction {
    pub(crate) fn take(taken: Tokens) -> Self {
        Self { taken, ..Self::default() }
    }

    pub(crate) fn give_back(returned: Tokens, since: Time) -> Self {
        Self { returned, since, ..Self::default() }
    }
}

/// The state of one of a tenant's rates.
#[derive(Clone, Copy, Debug)]
#[cfg_attr(not(feature = "llm"), allow(dead_code))]
pub(crate) struct Quota {
    pub(crate) measure: Measure,
    pub(crate) rate: Rate,
    pub(crate) remaining: u64,
    pub(crate) more_in: Duration,
    pub(crate) full_in: Duration,
}

/// What has been used of one rate, in a form that another scheduler can take in.
#[derive(Clone)]
pub(crate) struct Record {
    pub(crate) measure: Measure,
    pub(crate) rate: Rate,
    /// The tokens that are missing, in the seconds that the rate takes to give as many.
    pub(crate) missing: f64,
    /// For a rolling rate, when they come back, soonest first.
    pub(crate) window: Vec<Expiring>,
}

#[derive(Clone, Copy)]
pub(crate) struct Expiring {
    pub(crate) after: Duration,
    pub(crate) tokens: u64,
}

#[derive(Clone)]
enum Level {
    /// `missing` is the tokens that were missing at that time, times the period in nanoseconds.
    Refilling {
        missing: u128,
        at: Time,
    },
    Rolling(Window),
}

#[derive(Clone)]
struct Bucket {
    measure: Measure,
    rate: Rate,
    level: Level,
    /// One that no longer applies is kept until it is full, in case its rate comes back.
    is_in_force: bool,
}

impl Bucket {
    fn full(measure: Measure, rate: Rate) -> Self {
        let level = match rate.is_rolling {
            true => Level::Rolling(Window::default()),
            false => Level::Refilling { missing: 0, at: Time::ZERO },
        };
        Self { measure, rate, level, is_in_force: false }
    }

    fn is(&self, measure: Measure, rate: Rate) -> bool {
        (self.measure, self.rate) == (measure, rate)
    }

    fn scaled(&self, tokens: u64) -> u128 {
        u128::from(tokens) * self.rate.per.as_nanos()
    }

    /// The tokens that are missing, scaled. What is above the burst is a debt.
    fn missing(&self, now: Time) -> u128 {
        match &self.level {
            Level::Refilling { missing, at } => missing
                .saturating_sub(u128::from(self.rate.amount) * u128::from(now.nanos_since(*at))),
            Level::Rolling(window) => self.scaled(window.used(now)),
        }
    }

    fn set_missing(&mut self, missing: u128, now: Time) {
        let period = self.rate.per;
        let Level::Rolling(window) = &mut self.level else {
            return self.level = Level::Refilling { missing, at: now };
        };
        let tokens = missing.saturating_add(period.as_nanos() / 2) / period.as_nanos();
        let (tokens, used) = (tokens.try_into().unwrap_or(u64::MAX), window.used(now));
        window.refund_latest(used.saturating_sub(tokens));
        let entry = Entry { expiry: now.plus(period), tokens: tokens.saturating_sub(used) };
        window.push(entry, period, now);
    }

    fn missing_seconds(&self, now: Time) -> f64 {
        self.missing(now) as f64 / self.rate.amount as f64 / 1e9
    }

    fn set_missing_seconds(&mut self, seconds: f64, now: Time) {
        self.set_missing((seconds * 1e9 * self.rate.amount as f64).round() as u128, now);
    }

    fn remaining(&self, now: Time) -> u64 {
        (self.scaled(self.rate.burst).saturating_sub(self.missing(now)) / self.scaled(1)) as u64
    }

    /// When this many tokens can have been taken, if each is taken as soon as it is there.
    fn ready_at(&self, wanted: u64, now: Time) -> Time {
        let Rate { amount, per, burst, .. } = self.rate;
        if let Level::Rolling(window) = &self.level {
            return window.ready_at(wanted, burst, per, now);
        }
        match self
            .missing(now)
            .saturating_add(self.scaled(wanted))
            .saturating_sub(self.scaled(burst))
        {
            0 => now,
            lack => now.plus(Duration::from_nanos(
                lack.div_ceil(amount.into()).try_into().unwrap_or(u64::MAX),
            )),
        }
    }

    fn full_at(&self, now: Time) -> Time {
        self.ready_at(self.rate.burst, now)
    }

    fn correct(&mut self, Correction { taken, returned, since }: Correction, now: Time) {
        let (taken, returned) = (taken.of(self.measure), returned.of(self.measure));
        let (period, expiry) = (self.rate.per, since.plus(self.rate.per));
        let Level::Rolling(window) = &mut self.level else {
            let missing = self.missing(now).saturating_add(self.scaled(taken));
            return self.set_missing(missing.saturating_sub(self.scaled(returned)), now);
        };
        if returned > taken && expiry > now {
            window.refund(returned - taken, expiry);
        }
        window.push(
            Entry { expiry: now.plus(period), tokens: taken.saturating_sub(returned) },
            period,
            now,
        );
    }

    /// Counts as used what has been used of another rate. Returns whether that is more than before.
    ///
    /// Use of a longer period counts in proportion. A lower limit makes no debt of it.
    fn inherit(&mut self, old: &Self, now: Time) -> bool {
        let (missing, own_period) = (old.missing(now), self.scaled(1));
        let debt = missing.saturating_sub(old.scaled(old.rate.burst));
        let convert = |scaled: u128| match scaled / old.scaled(1) {
            _ if old.rate.per == self.rate.per => scaled,
            _ if old.rate.per < self.rate.per => {
                scaled.div_ceil(old.scaled(1)).saturating_mul(own_period)
            }
            whole => (whole.saturating_mul(own_period) / old.scaled(1)).saturating_mul(own_period),
        };
        let used = convert(missing).min(convert(debt).saturating_add(self.scaled(self.rate.burst)));
        let is_more = self.measure == old.measure && used > self.missing(now);
        if is_more && self.rate.is_rolling && old.rate.is_rolling && self.rate.per == old.rate.per {
            self.level = old.level.clone();
        } else if is_more {
            self.set_missing(used, now);
        }
        is_more
    }

    fn record(&self, now: Time) -> Record {
        let expiring = |Entry { expiry, tokens }| Expiring { after: expiry.since(now), tokens };
        let window = match &self.level {
            Level::Rolling(window) => window.entries(now).map(expiring).collect(),
            Level::Refilling { .. } => Vec::new(),
        };
        Record {
            measure: self.measure,
            rate: self.rate,
            missing: self.missing_seconds(now),
            window,
        }
    }

    /// The record was made `age` seconds ago.
    fn of(record: &Record, age: f64, now: Time) -> Self {
        let mut bucket = Self::full(record.measure, record.rate);
        match &mut bucket.level {
            Level::Rolling(window) => {
                for &Expiring { after, tokens } in &record.window {
                    window.push(Entry { expiry: now.plus(after), tokens }, record.rate.per, now);
                }
            }
            Level::Refilling { .. } => bucket.set_missing_seconds(record.missing - age, now),
        }
        bucket
    }
}

/// The rates of one tenant or partition. Those in force come first, in the policy's order.
#[derive(Clone, Default)]
pub(super) struct Buckets {
    buckets: Vec<Bucket>,
    paused_until: Time,
}

impl Buckets {
    pub(super) fn is_empty(&self) -> bool {
        self.in_force().next().is_none()
    }

    fn in_force(&self) -> impl Iterator<Item = &Bucket> {
        self.buckets.iter().filter(|bucket| bucket.is_in_force)
    }

    /// Puts other rates in force. What was used of the ones that they replace counts for them too.
    /// Returns whether anything did.
    pub(super) fn configure(
        &mut self,
        rates: impl Iterator<Item = (Measure, Rate)>,
        now: Time,
    ) -> bool {
        let mut old = std::mem::take(&mut self.buckets);
        self.buckets.extend(rates.map(|(measure, rate)| {
            let known = old.iter().position(|bucket| bucket.is(measure, rate));
            known.map_or_else(|| Bucket::full(measure, rate), |position| old.swap_remove(position))
        }));
        old.retain(|bucket| bucket.missing(now) > 0);
        let mut has_inherited = false;
        for bucket in self.buckets.iter_mut().filter(|bucket| !bucket.is_in_force) {
            bucket.is_in_force = true;
            for replaced in &old {
                has_inherited |= bucket.inherit(replaced, now);
            }
        }
        self.buckets.extend(old.into_iter().map(|bucket| Bucket { is_in_force: false, ..bucket }));
        self.buckets.shrink_to_fit();
        has_inherited
    }

    /// When a request of this cost could start, once the demand `ahead` of it has been served. One
    /// that is larger than a burst needs that bucket full.
    pub(super) fn ready_at(&self, ahead: Tokens, cost: u64, now: Time) -> Time {
        let times = self.in_force().map(|bucket| {
            let own = Tokens::one(cost).of(bucket.measure).min(bucket.rate.burst);
            bucket.ready_at(ahead.of(bucket.measure).saturating_add(own), now)
        });
        times.fold(now.max(self.paused_until), Time::max)
    }

    /// When it will be as if it had never been used.
    pub(super) fn full_at(&self, now: Time) -> Time {
        self.buckets.iter().map(|bucket| bucket.full_at(now)).fold(self.paused_until, Time::max)
    }

    /// What is nearly used up, or too low for a request of this cost.
    pub(super) fn scarce(&self, cost: u64, now: Time) -> Option<Measure> {
        let is_low = |bucket: &&Bucket| {
            let (own, burst) = (Tokens::one(cost).of(bucket.measure), bucket.rate.burst);
            bucket.remaining(now) < own.clamp(burst / SCARCE_PARTS, burst)
        };
        self.in_force().find(is_low).map(|bucket| bucket.measure)
    }

    pub(super) fn correct(&mut self, correction: Correction, now: Time) {
        for bucket in self.buckets.iter_mut().filter(|bucket| bucket.is_in_force) {
            bucket.correct(correction, now);
        }
    }

    pub(super) fn rates(&self) -> impl Iterator<Item = (Measure, Rate)> {
        self.in_force().map(|bucket| (bucket.measure, bucket.rate))
    }

    /// The records of the rates in force, and then of the others.
    pub(super) fn records(&self, now: Time) -> impl Iterator<Item = Record> {
        self.buckets.iter().map(move |bucket| bucket.record(now))
    }

    /// The `missing` of a rate's record.
    pub(super) fn missing(&self, measure: Measure, rate: Rate, now: Time) -> f64 {
        let bucket = self.buckets.iter().find(|bucket| bucket.is(measure, rate));
        bucket.map_or(0.0, |bucket| bucket.missing_seconds(now))
    }

    /// Replaces that figure for each rate in force.
    pub(super) fn set_missing(
        &mut self,
        now: Time,
        mut new: impl FnMut(Measure, Rate, f64) -> f64,
    ) {
        for bucket in self.buckets.iter_mut().filter(|bucket| bucket.is_in_force) {
            let seconds = new(bucket.measure, bucket.rate, bucket.missing_seconds(now));
            bucket.set_missing_seconds(seconds, now);
        }
    }

    /// Takes in a record that was made `age` seconds ago, and that leaves out `more` seconds of use.
    pub(super) fn replace(&mut self, record: &Record, age: f64, more: f64, now: Time) {
        let mut new = Bucket::of(record, age, now);
        if let Some(own) = self.buckets.iter_mut().find(|it| it.is(new.measure, new.rate)) {
            if own.is_in_force && more != 0.0 {
                new.set_missing_seconds(new.missing_seconds(now) + more, now);
            }
            return own.level = new.level;
        }
        self.buckets.retain(|bucket| bucket.is_in_force || bucket.missing(now) > 0);
        for bucket in self.buckets.iter_mut().filter(|bucket| bucket.is_in_force) {
            bucket.inherit(&new, now);
        }
        self.buckets.reserve_exact(1);
        self.buckets.push(new);
    }

    pub(super) fn pause_until(&mut self, end: Time) {
        self.paused_until = self.paused_until.max(end);
    }

    pub(super) fn quotas(&self, now: Time) -> Vec<Quota> {
        let quota = |bucket: &Bucket| {
            let (&Bucket { measure, rate, .. }, remaining) = (bucket, bucket.remaining(now));
            let more_in = bucket.ready_at((remaining + 1).min(rate.burst), now).since(now);
            Quota { measure, rate, remaining, more_in, full_in: bucket.full_at(now).since(now) }
        };
        self.in_force().map(quota).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_debt_is_paid_at_the_new_rate_and_use_counts_for_each_new_limit() {
        let (mut buckets, none, now) = (Buckets::default(), Tokens::default(), Time::ZERO);
        let cost = |text: &str| (Measure::Cost, text.parse().unwrap());
        buckets.configure([cost("10/s")].into_iter(), now);
        assert_eq!(buckets.ready_at(none, 30, now), now);
        buckets.correct(Correction::take(Tokens::one(30)), now);
        assert_eq!(buckets.ready_at(Tokens::one(5), 5, now).since(now), Duration::from_secs(3));

        buckets.configure([cost("999/day"), cost("20/s")].into_iter(), now);
        assert_eq!(buckets.ready_at(none, 5, now).since(now), Duration::from_millis(750));
        assert_eq!(Vec::from_iter(buckets.quotas(now).iter().map(|it| it.remaining)), [969, 0]);
    }
}

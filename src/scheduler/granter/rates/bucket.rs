//! Token buckets, in exact arithmetic.

use std::time::Duration;

use crate::rate::{Measure, Rate};
use crate::scheduler::clock::Time;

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

/// The state of one of a tenant's rates.
#[derive(Clone, Copy, Debug)]
#[cfg_attr(not(feature = "http"), expect(dead_code))]
pub(crate) struct Quota {
    pub(crate) measure: Measure,
    pub(crate) rate: Rate,
    pub(crate) remaining: u64,
    pub(crate) full_in: Duration,
}

#[derive(Clone, Copy)]
struct Bucket {
    measure: Measure,
    amount: u64,
    burst: u64,
    period_nanos: u64,
    /// The tokens that are missing, times the period. Above the burst it is a debt.
    missing: u128,
    /// One that no longer applies is kept until it is full, in case its rate comes back.
    is_in_force: bool,
}

impl Bucket {
    fn rate(&self) -> Rate {
        Rate::new(self.amount, Duration::from_nanos(self.period_nanos)).burst(self.burst)
    }

    fn scaled(&self, tokens: u64) -> u128 {
        u128::from(tokens) * u128::from(self.period_nanos)
    }

    fn refilled(mut self, nanos: u64) -> Self {
        self.missing = self.missing.saturating_sub(u128::from(self.amount) * u128::from(nanos));
        self
    }

    /// How long it takes to refill by this much.
    fn nanos_for(&self, scaled: u128) -> u64 {
        if scaled == 0 {
            0
        } else {
            scaled.div_ceil(self.amount.into()).try_into().unwrap_or(u64::MAX)
        }
    }

    fn missing_seconds(&self) -> f64 {
        self.missing as f64 / self.amount as f64 / 1e9
    }

    /// Takes over the tokens that `old` has left, or its debt.
    fn inherit(&mut self, old: &Self) {
        let (whole, part) = (old.missing / old.scaled(1), old.missing % old.scaled(1));
        let missing = whole
            .saturating_mul(self.scaled(1))
            .saturating_add((part * self.scaled(1)).div_ceil(old.scaled(1)));
        self.missing =
            missing.saturating_add(self.scaled(self.burst)).saturating_sub(self.scaled(old.burst));
    }
}

/// The rates of one tenant or partition. Invariant: every bucket is refilled up to `refilled_at`.
#[derive(Clone, Default)]
pub(super) struct Buckets {
    buckets: Box<[Bucket]>,
    refilled_at: Time,
    paused_until: Time,
}

impl Buckets {
    pub(super) fn is_empty(&self) -> bool {
        self.buckets.is_empty()
    }

    fn refill(&mut self, now: Time) {
        let nanos = now.nanos_since(std::mem::replace(&mut self.refilled_at, now));
        for bucket in &mut self.buckets {
            *bucket = bucket.refilled(nanos);
        }
    }

    fn in_force_at(&self, now: Time) -> impl Iterator<Item = Bucket> {
        let in_force = self.buckets.iter().filter(|bucket| bucket.is_in_force);
        in_force.map(move |bucket| bucket.refilled(now.nanos_since(self.refilled_at)))
    }

    /// Puts other rates in force. Each takes over the level of the most similar old one, so nothing is refilled.
    pub(super) fn configure(&mut self, rates: impl Iterator<Item = (Measure, Rate)>, now: Time) {
        self.refill(now);
        let new = rates.map(|(measure, Rate { amount, per, burst })| Bucket {
            measure,
            amount,
            burst,
            period_nanos: per.as_nanos() as u64,
            missing: 0,
            is_in_force: true,
        });
        let (mut new, mut old): (Vec<_>, _) =
            (new.collect(), std::mem::take(&mut self.buckets).into_vec());
        let mut unmatched: Vec<_> =
            if old.is_empty() { Vec::new() } else { new.iter_mut().collect() };
        let likenesses: [fn(Rate, Rate) -> bool; 3] =
            [|a, b| a == b, |a, b| a.per == b.per, |_, _| true];
        for is_like in likenesses {
            unmatched.retain_mut(|bucket| {
                let found = old.iter().position(|it| {
                    it.measure == bucket.measure && is_like(it.rate(), bucket.rate())
                });
                found.map(|position| bucket.inherit(&old.remove(position))).is_none()
            });
        }
        let dormant = old.into_iter().filter(|bucket| bucket.missing > 0);
        new.extend(dormant.map(|bucket| Bucket { is_in_force: false, ..bucket }));
        self.buckets = new.into();
    }

    /// When a request of this cost could start, once the demand `ahead` of it has been served. One
    /// that is larger than a burst needs that bucket full.
    pub(super) fn ready_at(&self, ahead: Tokens, cost: u64, now: Time) -> Time {
        let waits = self.in_force_at(now).map(|bucket| {
            let own = Tokens::one(cost).of(bucket.measure).min(bucket.burst);
            let missing = bucket.missing.saturating_add(bucket.scaled(ahead.of(bucket.measure)));
            bucket.nanos_for(missing.saturating_sub(bucket.scaled(bucket.burst - own)))
        });
        now.plus(Duration::from_nanos(waits.max().unwrap_or(0))).max(self.paused_until)
    }

    /// When it will be as if it had never been used.
    pub(super) fn full_at(&self) -> Time {
        let nanos = self.buckets.iter().map(|bucket| bucket.nanos_for(bucket.missing)).max();
        self.refilled_at.plus(Duration::from_nanos(nanos.unwrap_or(0))).max(self.paused_until)
    }

    pub(super) fn correct(&mut self, taken: Tokens, returned: Tokens, now: Time) {
        self.refill(now);
        for bucket in self.buckets.iter_mut().filter(|bucket| bucket.is_in_force) {
            let missing = bucket.missing.saturating_add(bucket.scaled(taken.of(bucket.measure)));
            bucket.missing = missing.saturating_sub(bucket.scaled(returned.of(bucket.measure)));
        }
    }

    pub(super) fn rates(&self) -> impl Iterator<Item = (Measure, Rate)> {
        self.buckets
            .iter()
            .filter(|bucket| bucket.is_in_force)
            .map(|bucket| (bucket.measure, bucket.rate()))
    }

    /// What each bucket in force lacks, in the seconds that it takes to refill.
    pub(super) fn missing(&mut self, now: Time) -> impl Iterator<Item = (Measure, Rate, f64)> {
        self.refill(now);
        let in_force = self.buckets.iter().filter(|bucket| bucket.is_in_force);
        in_force.map(|bucket| (bucket.measure, bucket.rate(), bucket.missing_seconds()))
    }

    /// Replaces each figure of `missing`, in that order, and to the nanosecond.
    pub(super) fn set_missing(
        &mut self,
        now: Time,
        mut new: impl FnMut(Measure, Rate, f64) -> f64,
    ) {
        self.refill(now);
        for bucket in self.buckets.iter_mut().filter(|bucket| bucket.is_in_force) {
            let nanos =
                (new(bucket.measure, bucket.rate(), bucket.missing_seconds()) * 1e9).round();
            bucket.missing = (nanos as u128).saturating_mul(bucket.amount.into());
        }
    }

    pub(super) fn pause_until(&mut self, end: Time) {
        self.paused_until = self.paused_until.max(end);
    }

    pub(super) fn quotas(&self, now: Time) -> Vec<Quota> {
        let quota = |bucket: Bucket| Quota {
            measure: bucket.measure,
            rate: bucket.rate(),
            remaining: (bucket.scaled(bucket.burst).saturating_sub(bucket.missing)
                / bucket.scaled(1)) as u64,
            full_in: Duration::from_nanos(bucket.nanos_for(bucket.missing)),
        };
        self.in_force_at(now).map(quota).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_debt_is_paid_at_the_new_rate_and_a_new_kind_of_limit_starts_full() {
        let (mut buckets, none, now) = (Buckets::default(), Tokens::default(), Time::ZERO);
        let cost = |text: &str| (Measure::Cost, text.parse().unwrap());
        buckets.configure([cost("10/s")].into_iter(), now);
        assert_eq!(buckets.ready_at(none, 30, now), now);
        buckets.correct(Tokens::one(30), none, now);
        assert_eq!(buckets.ready_at(Tokens::one(5), 5, now).since(now), Duration::from_secs(3));

        buckets.configure([cost("999/day"), cost("100/s")].into_iter(), now);
        assert_eq!(buckets.ready_at(none, 5, now).since(now), Duration::from_millis(250));
        assert_eq!(
            Vec::from_iter(buckets.quotas(now).iter().map(|quota| quota.remaining)),
            [999, 0]
        );
    }
}

//! The tokens that a rolling rate still counts: a sliding window log.

use std::collections::VecDeque;
use std::time::Duration;

use crate::scheduler::clock::Time;

/// A log of this many entries merges those that fall in the same one of this many parts of the period.
const ENTRIES: usize = 64;

/// Tokens that count until some time.
#[derive(Clone, Copy)]
pub(super) struct Entry {
    pub(super) expiry: Time,
    pub(super) tokens: u64,
}

/// Invariant: the entries are in the order of their expiry.
#[derive(Clone, Default)]
pub(super) struct Window(VecDeque<Entry>);

impl Window {
    pub(super) fn entries(&self, now: Time) -> impl Iterator<Item = Entry> + use<'_> {
        self.0.iter().copied().skip_while(move |entry| entry.expiry <= now)
    }

    pub(super) fn used(&self, now: Time) -> u64 {
        self.entries(now).fold(0, |sum, entry| sum.saturating_add(entry.tokens))
    }

    pub(super) fn empty_at(&self) -> Time {
        self.0.back().map_or(Time::ZERO, |entry| entry.expiry)
    }

    /// Merged tokens count until the later expiry, so the limit is never exceeded.
    pub(super) fn push(&mut self, Entry { expiry, tokens }: Entry, period: Duration, now: Time) {
        self.0.drain(..self.0.partition_point(|entry| entry.expiry <= now));
        let (expiry, is_long) = (expiry.max(self.empty_at()), self.0.len() >= ENTRIES);
        let part =
            |time: Time| time.since(Time::ZERO).as_nanos() * ENTRIES as u128 / period.as_nanos();
        match self.0.back_mut() {
            _ if tokens == 0 => {}
            Some(last) if last.expiry == expiry || is_long && part(last.expiry) == part(expiry) => {
                *last = Entry { expiry, tokens: last.tokens.saturating_add(tokens) };
            }
            _ => self.0.push_back(Entry { expiry, tokens }),
        }
    }

    /// Takes back tokens that would have counted until `expiry`.
    pub(super) fn refund(&mut self, mut tokens: u64, expiry: Time) {
        self.0.retain_mut(|entry| {
            let part = if entry.expiry >= expiry { entry.tokens.min(tokens) } else { 0 };
            (entry.tokens, tokens) = (entry.tokens - part, tokens - part);
            entry.tokens > 0
        });
    }

    /// Takes back the tokens that were taken last.
    pub(super) fn refund_latest(&mut self, mut tokens: u64) {
        for entry in self.0.iter_mut().rev() {
            let part = entry.tokens.min(tokens);
            (entry.tokens, tokens) = (entry.tokens - part, tokens - part);
        }
        self.0.retain(|entry| entry.tokens > 0);
    }

    /// When `wanted` more tokens can have been taken, if each is taken as soon as it is free.
    pub(super) fn ready_at(&self, wanted: u64, limit: u64, period: Duration, now: Time) -> Time {
        let periods = wanted.saturating_sub(1) / limit;
        let excess = self.used(now).saturating_sub(limit - (wanted - periods * limit));
        let mut freed = 0_u64;
        let last = self.entries(now).filter(|_| excess > 0).find(|entry| {
            freed = freed.saturating_add(entry.tokens);
            freed >= excess
        });
        let later = period.saturating_mul(periods.try_into().unwrap_or(u32::MAX));
        last.map_or(now, |entry| entry.expiry).plus(later)
    }
}

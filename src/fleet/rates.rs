//! The rates' part of a report and of its answer, as `rates.lua` reads and writes them.

use std::time::Duration;

use super::lists::Lists;
use crate::name::Name;
use crate::rate::{Measure, Rate};
use crate::scheduler::{Expiring, Owned, RateNews, RateUse, Record};

/// The whole fleet exchanges about this many buckets in a tick at most, which bounds the server's work.
const BUCKETS_IN_A_TICK: usize = 16_384;
/// One report has at least the first and at most the second of these, if it has that many to give.
const BUCKETS_IN_A_REPORT: (usize, usize) = (64, 1024);
/// The script passes two values for each bucket to one command, and Lua takes at most 8,000.
const MOST_BUCKETS: usize = 3500;

/// How many tenants one report may name, and how many such reports one replica may make in a tick.
pub(super) fn allowance(replicas: u32) -> (usize, u32) {
    let share = BUCKETS_IN_A_TICK / replicas.max(1) as usize;
    let tenants = share.clamp(BUCKETS_IN_A_REPORT.0, BUCKETS_IN_A_REPORT.1);
    (tenants, (share / tenants).max(1) as u32)
}

pub(super) struct RateReport {
    /// The number of the last change that this replica has heard of, and the most that it wants now.
    pub(super) cursor: u64,
    pub(super) page: usize,
    pub(super) uses: Vec<Owned<RateUse>>,
}

/// What a bucket lacks in microseconds, and then for a rolling rate each entry's time and tokens.
type Level = Vec<i64>;
/// The levels of the reported buckets, others' changes, the new cursor, whether there are more changes,
/// and whether the server has lost data.
pub(super) type RateReply = (Vec<Level>, Vec<(Vec<u8>, Level)>, u64, bool, bool);

pub(super) struct RateAnswer {
    pub(super) news: RateNews,
    pub(super) cursor: u64,
    pub(super) is_behind: bool,
}

impl RateReport {
    /// Tenants that do not fit count as unanswered, and are reported again.
    pub(super) fn new(cursor: u64, page: usize, mut uses: Vec<Owned<RateUse>>) -> Self {
        let mut buckets = 0;
        uses.retain(|used| {
            buckets += used.value.buckets.len();
            buckets <= MOST_BUCKETS
        });
        Self { cursor, page, uses }
    }

    pub(super) fn encode(&self) -> Lists {
        let buckets: Vec<_> = (self.uses.iter())
            .flat_map(|it| it.value.buckets.iter().map(move |bucket| (it, bucket)))
            .collect();
        let mut lists = Lists::default();
        lists.count(self.cursor);
        lists.count(self.page as u64);
        lists.names(buckets.iter().map(|(used, it)| member(used.owner.as_ref(), &it.record)));
        lists.counts(buckets.iter().map(|(used, _)| used.value.has_gap.into()));
        lists.numbers(buckets.iter().map(|(used, _)| used.value.age.as_secs_f64() * 1e3));
        lists.numbers(buckets.iter().map(|(_, bucket)| bucket.taken * 1e3));
        lists.numbers(buckets.iter().map(|(_, bucket)| bucket.record.missing * 1e3));
        lists.begin(buckets.len());
        for (_, bucket) in buckets {
            let entry = |it: &Expiring| [it.after.as_secs_f64() * 1e3, it.tokens as f64];
            lists.numbers(Vec::from_iter(bucket.record.window.iter().flat_map(entry)).into_iter());
        }
        lists
    }

    pub(super) fn answer(
        mut self,
        (levels, changes, cursor, is_behind, has_losses): RateReply,
    ) -> RateAnswer {
        let buckets = self.uses.iter_mut().flat_map(|used| &mut used.value.buckets);
        for (bucket, level) in buckets.zip(levels) {
            bucket.record = record(bucket.record.measure, bucket.record.rate, &level);
        }
        let records =
            changes.iter().filter_map(|(member, level)| read_change(member, level)).collect();
        RateAnswer { news: RateNews { answers: self.uses, records, has_losses }, cursor, is_behind }
    }
}

fn record(measure: Measure, rate: Rate, level: &[i64]) -> Record {
    let (missing, entries) = level.split_first().unwrap_or((&0, &[]));
    let window = entries.chunks_exact(2).map(|entry| Expiring {
        after: Duration::from_micros(entry[0].max(0) as u64),
        tokens: entry[1].max(0) as u64,
    });
    Record { measure, rate, missing: (*missing).max(0) as f64 / 1e6, window: window.collect() }
}

/// A bucket's name in the keys.
fn member(tenant: Option<&Name>, &Record { measure, rate, .. }: &Record) -> Vec<u8> {
    let letter = if measure == Measure::Requests { 'r' } else { 'c' };
    let burst = if rate.is_rolling { "rolling".to_owned() } else { rate.burst.to_string() };
    let mut member =
        format!("{letter}{}/{}/{burst}", rate.amount, rate.per.as_nanos()).into_bytes();
    member.extend(tenant.iter().flat_map(|tenant| b":".iter().chain(tenant.as_bytes())));
    member
}

fn read_change(member: &[u8], level: &[i64]) -> Option<Owned<Record>> {
    let member = std::str::from_utf8(member).ok()?;
    let (terms, tenant) =
        member.split_once(':').map_or((member, None), |(terms, name)| (terms, Some(name)));
    let (letter, terms) = terms.split_at_checked(1)?;
    let [amount, nanos, burst] = Vec::from_iter(terms.split('/'))[..] else { return None };
    let rate = Rate::new(amount.parse().ok()?, Duration::from_nanos(nanos.parse().ok()?));
    let rate = if burst == "rolling" { rate.rolling() } else { rate.burst(burst.parse().ok()?) };
    let measure = if letter == "r" { Measure::Requests } else { Measure::Cost };
    rate.is_valid()
        .then(|| Owned { owner: tenant.map(Name::new), value: record(measure, rate, level) })
}

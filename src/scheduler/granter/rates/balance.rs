//! The buckets of one tenant or partition, and what is known of other schedulers that draw on them.
//!
//! Their use is heard of only at each exchange. Until then it is predicted from the use here, or each
//! scheduler would spend all that is left. A prediction can delay a request, but never rejects one.

use std::time::Duration;

use super::bucket::{Buckets, Correction, Record, Tokens};
use crate::rate::{Measure, Rate};
use crate::scheduler::clock::Time;

/// The other schedulers that draw on the same buckets.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Peers {
    pub(crate) count: u32,
    /// The time between exchanges.
    pub(crate) interval: Duration,
}

impl Peers {
    /// A prediction lapses after this time, so that nothing waits for an exchange that has failed.
    pub(super) fn longest_delay(self) -> Duration {
        self.interval * 3
    }
}

/// What has been taken here since the last exchange.
#[cfg_attr(not(feature = "fleet-no-provider"), allow(dead_code))]
pub(crate) struct RateUse {
    /// The time since the first of it.
    pub(crate) age: Duration,
    /// Whether the others may not know of all earlier use.
    pub(crate) has_gap: bool,
    pub(crate) buckets: Vec<BucketUse>,
    at: Time,
}

#[cfg_attr(not(feature = "fleet-no-provider"), allow(dead_code))]
pub(crate) struct BucketUse {
    /// In the seconds that the rate takes to give as much.
    pub(crate) taken: f64,
    /// The exchange replaces it with the record of all schedulers together.
    pub(crate) record: Record,
}

/// Tokens taken, less those given back.
#[derive(Clone, Copy, Default)]
struct Net {
    requests: f64,
    cost: f64,
}

impl Net {
    fn seconds(self, measure: Measure, rate: Rate) -> f64 {
        let tokens = if measure == Measure::Requests { self.requests } else { self.cost };
        tokens * rate.per.as_secs_f64() / rate.amount as f64
    }
}

struct Shared {
    /// The buckets as they would be with the predicted use.
    expected: Buckets,
    /// The tokens that others are predicted to take for each one that is taken here.
    ratio: f64,
    lapses_at: Time,
    unreported: Net,
    unreported_since: Option<Time>,
    is_unanswered: bool,
    began_at: Time,
    exchanged_at: Time,
    /// Recent use here and elsewhere, with exponential decay.
    own: f64,
    others: f64,
}

/// A rolling rate is a hard limit, and its tokens come back in every scheduler at once. So each of the
/// others is assumed to take as much as this one, whatever they have lately.
fn predicted_ratio(learned: f64, rate: Rate, peers: Peers) -> f64 {
    if rate.is_rolling { peers.count.into() } else { learned }
}

#[derive(Default)]
pub(super) struct Balance {
    /// All the use that is certain.
    pub(super) known: Buckets,
    shared: Option<Box<Shared>>,
}

impl Balance {
    pub(super) fn is_shared(&self) -> bool {
        self.shared.is_some()
    }

    pub(super) fn configure(
        &mut self,
        rates: impl Iterator<Item = (Measure, Rate)>,
        peers: Option<Peers>,
        now: Time,
    ) {
        let has_inherited = self.known.configure(rates, now);
        if let Some(shared) = &mut self.shared {
            shared.expected.configure(self.known.rates(), now);
        }
        if let Some(peers) = peers.filter(|_| has_inherited) {
            self.note_gap(peers, now);
        }
    }

    /// The others may not know of all the use that is known here.
    pub(super) fn note_gap(&mut self, peers: Peers, now: Time) {
        self.shared(peers, now).is_unanswered = true;
    }

    pub(super) fn correct(&mut self, correction: Correction, peers: Option<Peers>, now: Time) {
        if let Some(peers) = peers.filter(|_| !self.known.is_empty()) {
            self.predict(correction, peers, now);
        }
        self.known.correct(correction, now);
    }

    /// Takes in another scheduler's record. It may lower what is known only if it `is_complete`.
    pub(super) fn merge(&mut self, record: &Record, is_complete: bool, now: Time) {
        let Record { measure, rate, missing, .. } = *record;
        let shared = self.shared.as_deref();
        let unreported = shared.map_or(0.0, |shared| shared.unreported.seconds(measure, rate));
        let is_complete = is_complete && !shared.is_some_and(|shared| shared.is_unanswered);
        if is_complete || missing + unreported > self.known.missing(measure, rate, now) {
            self.known.replace(record, 0.0, unreported, now);
        }
    }

    fn shared(&mut self, peers: Peers, now: Time) -> &mut Shared {
        self.shared.get_or_insert_with(|| {
            Box::new(Shared {
                expected: self.known.clone(),
                ratio: peers.count.into(),
                lapses_at: now,
                unreported: Net::default(),
                unreported_since: None,
                is_unanswered: false,
                began_at: now,
                exchanged_at: now,
                own: 0.0,
                others: 0.0,
            })
        })
    }

    #[inline(never)]
    fn predict(&mut self, Correction { taken, returned, .. }: Correction, peers: Peers, now: Time) {
        let shared = self.shared(peers, now);
        let net = Net {
            requests: taken.requests as f64 - returned.requests as f64,
            cost: taken.cost as f64 - returned.cost as f64,
        };
        shared.unreported.requests += net.requests;
        shared.unreported.cost += net.cost;
        shared.unreported_since.get_or_insert(now);
        if taken.requests > 0 {
            shared.lapses_at = now.plus(peers.longest_delay());
        }
        let ratio = shared.ratio.min(peers.count.into());
        shared.expected.set_missing(now, |measure, rate, missing| {
            missing + (1.0 + predicted_ratio(ratio, rate, peers)) * net.seconds(measure, rate)
        });
    }

    /// When the prediction lets a request of this cost start.
    pub(super) fn expected_at(&self, cost: u64, now: Time) -> Time {
        let Some(shared) = &self.shared else { return now };
        shared.expected.ready_at(Tokens::default(), cost, now).min(shared.lapses_at).max(now)
    }

    /// How much an exchange is needed, if at all. It grows with time, so that every balance has its turn.
    pub(super) fn urgency(&mut self, is_holding_back: bool, now: Time) -> Option<f64> {
        let shared = self.shared.as_ref()?;
        if shared.unreported_since.is_none() && !is_holding_back && !shared.is_unanswered {
            self.shared.take_if(|shared| shared.lapses_at <= now);
            return None;
        }
        let of_burst = self.known.rates().map(|(measure, rate)| {
            let burst = Net { requests: rate.burst as f64, cost: rate.burst as f64 };
            shared.unreported.seconds(measure, rate).abs() / burst.seconds(measure, rate)
        });
        let need = of_burst.fold(0.0, f64::max)
            + f64::from(u8::from(is_holding_back || shared.is_unanswered));
        Some(need * now.since(shared.exchanged_at).as_secs_f64())
    }

    pub(super) fn take_use(&mut self, has_gap: bool, now: Time) -> Option<RateUse> {
        let shared = self.shared.as_mut()?;
        let (net, since) = (std::mem::take(&mut shared.unreported), shared.unreported_since.take());
        let has_gap = std::mem::replace(&mut shared.is_unanswered, true) || has_gap;
        let (in_force, mut records) = (self.known.rates().count(), self.known.records(now));
        let used =
            |record: Record| BucketUse { taken: net.seconds(record.measure, record.rate), record };
        let mut buckets: Vec<_> = records.by_ref().take(in_force).map(used).collect();
        if has_gap {
            buckets.extend(records.map(|record| BucketUse { taken: 0.0, record }));
        }
        Some(RateUse { has_gap, age: now.since(since.unwrap_or(now)), buckets, at: now })
    }

    /// Takes in the answer to `take_use`.
    pub(super) fn learn(&mut self, answer: &RateUse, peers: Peers, now: Time) {
        let Some(shared) = &mut self.shared else { return };
        shared.is_unanswered = false;
        let find = |measure, rate| {
            answer.buckets.iter().find(|it| (it.record.measure, it.record.rate) == (measure, rate))
        };
        let (elapsed, unreported) = (now.since(answer.at).as_secs_f64(), shared.unreported);
        let fade = 0.8_f64.powf(now.since(shared.exchanged_at).div_duration_f64(peers.interval));
        (shared.own, shared.others, shared.exchanged_at) =
            (shared.own * fade, shared.others * fade, now);
        for BucketUse { taken, record } in &answer.buckets {
            let Record { measure, rate, .. } = *record;
            let before = self.known.missing(measure, rate, now);
            self.known.replace(record, elapsed, unreported.seconds(measure, rate), now);
            shared.own += taken.max(0.0);
            shared.others += self.known.missing(measure, rate, now) - before;
        }
        shared.others = shared.others.clamp(0.0, shared.own * f64::from(peers.count));

        // Until others have had the time to report a burst that began with ours, the prediction stands.
        let is_early = now.since(shared.began_at) < peers.interval;
        if !is_early && shared.own > 0.0 {
            shared.ratio = shared.others / shared.own;
        }
        shared.expected.set_missing(now, |measure, rate, expected| {
            let known = self.known.missing(measure, rate, now);
            let recent =
                find(measure, rate).map_or(0.0, |it| it.taken) + unreported.seconds(measure, rate);
            let most = if is_early {
                f64::INFINITY
            } else {
                known + predicted_ratio(shared.ratio, rate, peers) * recent.max(0.0)
            };
            expected.min(most).max(known)
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::near::assert_near;

    const PEERS: Peers = Peers { count: 2, interval: Duration::from_millis(250) };

    fn at(millis: u64) -> Time {
        Time::ZERO.plus(Duration::from_millis(millis))
    }

    fn spend(balance: &mut Balance, now: Time) -> usize {
        let take = |_: &usize| {
            let ready_at =
                balance.expected_at(1, now).max(balance.known.ready_at(Tokens::default(), 1, now));
            (ready_at <= now)
                .then(|| balance.correct(Correction::take(Tokens::one(1)), Some(PEERS), now))
                .is_some()
        };
        (0..).take_while(take).count()
    }

    fn exchange(balance: &mut Balance, taken_elsewhere: f64, now: Time) {
        let mut answer = balance.take_use(false, now).unwrap();
        answer.buckets[0].record.missing += taken_elsewhere * 60.0;
        balance.learn(&answer, PEERS, now);
    }

    /// It has spent its third of a burst of 60, and gets a token a minute.
    fn after_a_burst() -> Balance {
        let mut balance = Balance::default();
        balance.configure([(Measure::Requests, "60/h".parse().unwrap())].into_iter(), None, at(0));
        assert_eq!(spend(&mut balance, at(0)), 20);
        exchange(&mut balance, 0.0, at(10));
        assert_eq!(spend(&mut balance, at(10)), 0);
        balance
    }

    #[test]
    fn what_others_turn_out_not_to_have_taken_can_be_spent() {
        for (elsewhere, left) in [(0.0, 40..=40), (20.0, 8..=10), (40.0, 0..=0)] {
            let mut balance = after_a_burst();
            exchange(&mut balance, elsewhere, at(260));
            assert!(left.contains(&spend(&mut balance, at(260))));
        }
    }

    #[test]
    fn a_prediction_lapses_without_an_exchange() {
        let mut balance = after_a_burst();
        assert_eq!(balance.expected_at(1, at(20)), at(750));
        assert!(balance.urgency(true, at(20)) > Some(0.0));
        assert_eq!(balance.urgency(false, at(750)), None);
        assert!(balance.shared.is_none());
    }

    /// A token takes half a second to come back.
    fn of_cost() -> Balance {
        let mut balance = Balance::default();
        balance.configure([(Measure::Cost, "120/min".parse().unwrap())].into_iter(), None, at(0));
        balance
    }

    fn take(balance: &mut Balance, taken: u64, returned: u64, millis: u64) {
        let (taken, returned) = (Tokens::one(taken), Tokens { requests: 0, cost: returned });
        balance.correct(Correction { taken, returned, since: at(0) }, Some(PEERS), at(millis));
    }

    /// The seconds that the known buckets lack, and the predicted ones.
    fn missing(balance: &mut Balance, millis: u64) -> [f64; 2] {
        let Balance { known, shared } = balance;
        [known, &mut shared.as_mut().unwrap().expected]
            .map(|buckets| buckets.records(at(millis)).next().unwrap().missing)
    }

    #[test]
    fn an_exchange_reports_the_net_use_and_grows_urgent_with_it_and_with_time() {
        let mut balance = of_cost();
        take(&mut balance, 40, 0, 1000);
        take(&mut balance, 0, 10, 1000);
        assert_eq!(missing(&mut balance, 1000), [15.0, 45.0]);
        assert_eq!(balance.urgency(false, at(3000)), Some(0.25 * 2.0));
        assert_eq!(balance.urgency(true, at(3000)), Some(1.25 * 2.0));
        let report = balance.take_use(false, at(3000)).unwrap();
        assert_eq!((report.age.as_secs(), report.has_gap), (2, false));
        assert_eq!((report.buckets[0].taken, report.buckets[0].record.missing), (15.0, 13.0));
        assert_eq!(balance.urgency(false, at(4000)), Some(3.0));
        assert!(balance.take_use(false, at(4000)).unwrap().has_gap);
    }

    #[test]
    fn an_answer_keeps_what_was_taken_meanwhile_and_teaches_the_others_share() {
        let mut balance = of_cost();
        take(&mut balance, 20, 0, 0);
        let mut answer = balance.take_use(false, at(500)).unwrap();
        answer.buckets[0].record.missing += 5.0;
        take(&mut balance, 8, 0, 750);
        balance.learn(&answer, PEERS, at(750));
        // Others took half as much as was reported from here, so they are expected to go on so.
        let known = 10.0 + 5.0 + 4.0 - 0.75;
        assert_eq!(missing(&mut balance, 750), [known, known + 0.5 * (10.0 + 4.0)]);

        let answer = balance.take_use(false, at(1250)).unwrap();
        balance.learn(&answer, PEERS, at(1250));
        assert_near(balance.shared.as_ref().unwrap().ratio, 5.0 * 0.64 / (10.0 * 0.64 + 4.0));
    }
}

//! How long a request may wait and still be answered before its client gives up.
//!
//! The time that an answer needs is estimated as TCP estimates its retransmission timeout (Jacobson,
//! "Congestion Avoidance and Control", SIGCOMM 1988): a mean, plus four mean deviations.

use std::collections::HashMap;
use std::time::Duration;

use super::clock::Period;

/// A hang-up is forgotten after this many half-lives, about a minute, in which it changed nothing.
const MEMORY_PERIODS: u32 = 7;
/// While requests are rejected for it, it grows by this much in each half-life. Otherwise clients
/// that had become more patient would never get to show it.
const GROWTH: f32 = 1.04;
/// Seconds. A request that is dropped sooner than this was never really waited for.
const SHORTEST_PATIENCE: f32 = 0.002;
/// A client's own latency counts once it has had this many answers.
const LEAST_ANSWERS: u8 = 4;

/// The most clients in one generation of the table.
const GENERATION: usize = 32_768;

/// What is known of the clients that have hung up lately, by a hash of tenant, subtenant and route. It
/// keeps two generations, and drops the older one whole.
#[derive(Default)]
pub(super) struct Clients {
    generations: [HashMap<u32, Patience, foldhash::fast::RandomState>; 2],
    began: Period,
}

impl Clients {
    pub(super) fn is_empty(&self) -> bool {
        self.generations.iter().all(HashMap::is_empty)
    }

    fn get(&self, client: u32) -> Option<Patience> {
        self.generations.iter().find_map(|generation| generation.get(&client)).copied()
    }

    fn update(
        &mut self,
        client: u32,
        mut patience: Patience,
        now: Period,
        change: impl FnOnce(&mut Patience),
    ) {
        if now.since(self.began) > MEMORY_PERIODS || self.generations[0].len() >= GENERATION {
            (self.generations[1], self.began) = (std::mem::take(&mut self.generations[0]), now);
        }
        change(&mut patience);
        if patience.learned(now).is_some() {
            self.generations[0].insert(client, patience);
        }
    }

    pub(super) fn answered(&mut self, client: u32, latency: f32, age: f32, now: Period) {
        if let Some(known) = self.get(client) {
            self.update(client, known, now, |patience| patience.answered(latency, age, now));
        }
    }

    pub(super) fn hung_up(&mut self, client: u32, age: f32, all: AnswerTime, now: Period) {
        self.update(client, self.get(client).unwrap_or_default(), now, |it| {
            it.hung_up(age, all, now)
        });
    }

    pub(super) fn rejected_early(&mut self, client: u32, now: Period) {
        if let Some(known) = self.get(client) {
            self.update(client, known, now, |patience| patience.rejected_early(now));
        }
    }

    /// The longest wait that leaves time for an answer, if the client is known to have a deadline.
    pub(super) fn longest_wait(
        &self,
        client: u32,
        stated: Option<Duration>,
        all: AnswerTime,
        now: Period,
    ) -> Option<Duration> {
        self.get(client).unwrap_or_default().longest_wait(stated, all, now)
    }
}

/// The latency of answers, in seconds.
#[derive(Clone, Copy, Default)]
pub(super) struct AnswerTime {
    mean: f32,
    deviation: f32,
    answers: u8,
}

impl AnswerTime {
    pub(super) fn observe(&mut self, seconds: f32) {
        self.answers = self.answers.saturating_add(1);
        let gain = 1.0 / f32::from(self.answers.min(16));
        let error = if self.answers == 1 { seconds / 4.0 } else { (seconds - self.mean).abs() };
        self.deviation += (error - self.deviation) * gain;
        self.mean += (seconds - self.mean) * gain;
    }

    fn upper_bound(self) -> f32 {
        (self.mean + 4.0 * self.deviation).max(1.5 * self.mean)
    }
}

/// What is known of one client.
#[derive(Clone, Copy, Default)]
struct Patience {
    latency: AnswerTime,
    /// The age in seconds at which a client last hung up, or zero.
    hang_up_age: f32,
    /// When that age was learned, or last made a difference.
    period: Period,
}

impl Patience {
    /// `all` is the latency of the whole route.
    fn latency(&self, all: AnswerTime) -> AnswerTime {
        if self.latency.answers >= LEAST_ANSWERS { self.latency } else { all }
    }

    fn learned(&self, now: Period) -> Option<f32> {
        Some(self.hang_up_age).filter(|&age| age > 0.0 && now.since(self.period) < MEMORY_PERIODS)
    }

    /// A client waited until `age` for an answer that took `latency` of that.
    fn answered(&mut self, latency: f32, age: f32, now: Period) {
        self.latency.observe(latency);
        if let Some(learned) = self.learned(now) {
            self.hang_up_age = learned.max(age);
            if age - latency > learned / 4.0 {
                self.period = now;
            }
        }
    }

    fn hung_up(&mut self, age: f32, all: AnswerTime, now: Period) {
        // A client that leaves before any answer could have come was not tired of waiting.
        if age > self.latency(all).mean.max(SHORTEST_PATIENCE) {
            (self.hang_up_age, self.period) = (age, now);
        }
    }

    fn rejected_early(&mut self, now: Period) {
        if let Some(learned) = self.learned(now).filter(|_| self.period != now) {
            (self.hang_up_age, self.period) = (learned * GROWTH, now);
        }
    }

    fn longest_wait(
        &self,
        stated: Option<Duration>,
        all: AnswerTime,
        now: Period,
    ) -> Option<Duration> {
        let needed = self.latency(all).upper_bound();
        // Some wait is always allowed, because a queue that is never used leaves slots idle.
        let wait = |deadline: f32, least_margin: f32| {
            (deadline - needed.max(deadline * least_margin)).max(deadline / 8.0)
        };
        let stated = stated.filter(|_| needed > 0.0).map(|stated| wait(stated.as_secs_f32(), 0.05));
        let learned = self.learned(now).map(|age| wait(age, 0.5));
        let seconds = stated.into_iter().chain(learned).reduce(f32::min)?;
        Duration::try_from_secs_f32(seconds).ok()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_hang_up_shortens_the_wait_until_it_is_forgotten() {
        let (mut patience, mut all, start) =
            (Patience::default(), AnswerTime::default(), Period::default());
        (0..200).for_each(|_| all.observe(1.0));
        let wait = |patience: &Patience, now| {
            patience.longest_wait(None, all, now).map(|wait| wait.as_secs_f32())
        };
        patience.hung_up(0.5, all, start);
        assert_eq!(wait(&patience, start), None);
        patience.hung_up(4.0, all, start);
        assert_eq!(wait(&patience, start), Some(2.0));
        patience.rejected_early(start.next());
        assert!(wait(&patience, start.next()) > Some(2.0));
        assert_eq!(wait(&patience, (0..=MEMORY_PERIODS).fold(start, |now, _| now.next())), None);
    }

    fn latency(answers: &[f32]) -> AnswerTime {
        let mut latency = AnswerTime::default();
        answers.iter().for_each(|&seconds| latency.observe(seconds));
        latency
    }

    fn millis(
        patience: Patience,
        stated: Option<u64>,
        all: AnswerTime,
        now: Period,
    ) -> Option<u32> {
        let wait = patience.longest_wait(stated.map(Duration::from_secs), all, now)?;
        Some((wait.as_secs_f32() * 1000.0).round() as u32)
    }

    #[test]
    fn a_stated_deadline_leaves_time_for_a_slow_answer_and_always_allows_some_wait() {
        let wait = |stated, answers| {
            millis(Patience::default(), Some(stated), latency(answers), Period::default())
        };
        assert_eq!(wait(40, &[]), None);
        assert_eq!(wait(40, &[2.0]), Some(40_000 - (2000 + 4 * 500)));
        assert_eq!(wait(40, &[2.0, 6.0]), Some(40_000 - (4000 + 4 * 2250)));
        assert_eq!(wait(40, &[2.0; 99]), Some(37_000));
        assert_eq!(wait(100, &[2.0]), Some(95_000));
        assert_eq!(wait(4, &[2.0]), Some(500));
    }

    #[test]
    fn a_tenants_own_latency_counts_from_its_fourth_answer() {
        let (mut patience, now) = (Patience::default(), Period::default());
        let waits = [(); 4].map(|()| {
            patience.answered(8.0, 8.0, now);
            millis(patience, Some(40), latency(&[2.0]), now)
        });
        assert_eq!(waits, [36_000, 36_000, 36_000, 28_000].map(Some));
    }

    #[test]
    fn patience_grows_once_a_period_and_is_remembered_while_requests_wait() {
        let (all, period) =
            (latency(&[0.1]), |n| (0..n).fold(Period::default(), |at, _| at.next()));
        let mut patience = Patience::default();
        patience.hung_up(8.0, all, period(0));
        let after = |latency, age, now| {
            let mut patience = patience;
            patience.answered(latency, age, period(3));
            millis(patience, None, all, period(now))
        };
        assert_eq!([after(1.0, 3.0, 6), after(1.0, 3.0, 7)], [Some(4000), None]);
        assert_eq!([after(1.0, 3.1, 7), after(1.0, 10.0, 7)], [Some(4000), Some(5000)]);
        (0..3).for_each(|_| patience.rejected_early(period(1)));
        assert_eq!(millis(patience, None, all, period(1)), Some(4160));
    }
}

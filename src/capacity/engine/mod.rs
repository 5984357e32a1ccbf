//! Finds the ceiling from what LLM engines report.
//!
//! Each replica has an estimate of what it can run. While requests wait, that moves to the number running. While
//! none wait, it rises by the room in the KV cache, or by a factor without that figure, but never above the engine's
//! own limit. Where an engine does not say which waiting requests are deferred, a probe finds out by raising the
//! ceiling a little. A silent replica keeps its part for as long as that makes no queue in the others.

mod probe;
mod reports;

use std::collections::BTreeMap;
use std::time::Duration;

use tokio::time::Instant;

use self::probe::{Load, Probe};
use self::reports::Received;
pub use self::reports::{EngineReport, Engines};
use super::{Controller, Decision, Observation};

/// Each replica is sent this many more than it can run, so that its batch refills at once.
const SPARE: f64 = 1.0;
/// More waiting than this, for each replica, is a queue that belongs in the admission.
const TOLERATED_WAITING: f64 = 2.0;
/// The first guess for a replica that gives no limit and has no peers.
const FIRST_GUESS: f64 = 8.0;
/// Running requests take more of the KV cache as they go on, so it is not planned to be full.
const PLANNED_KV_USE: f64 = 0.9;
/// Below this, the KV cache is not what keeps requests waiting.
const ROOMY_KV_USE: f64 = 0.8;

/// Finds the ceiling of a set of LLM engines from their own load reports.
///
/// It learns how many requests each replica can run, and publishes the total with one to spare for
/// each. That keeps the engines full and their queues nearly empty, so that requests wait where the
/// order is fair. It looks at the reports alone, so its total also suits a ceiling that several
/// gateways share. Requests that wait for something other than room get slots on top. Where an engine does
/// not [count them](EngineReport::deferred), it finds them by moving the ceiling a tenth now and then.
///
/// Its reasons are `engines_have_room`, `engines_full`, `engines_queueing` and `replicas_silent`. If
/// fewer than half of the replicas have a fresh report, it withdraws the ceiling, with the reason
/// `no_replicas`, `telemetry_stale` or `telemetry_partial`.
///
/// ```
/// use tokio::sync::watch;
/// use tower_fair_admission::capacity::{EngineController, EngineReport, Engines};
/// use tower_fair_admission::{Admission, CapacityRevision, PartitionPolicy, Policy};
///
/// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// # let policy = Policy::builder().partition("llama", PartitionPolicy::new(512)).build()?;
/// let (ceilings, feed) = watch::channel(CapacityRevision::new());
/// let (admission, engines) = (Admission::with_feed(policy, feed)?, Engines::new());
/// tokio::spawn(admission.control("llama", EngineController::new(engines.clone()), ceilings)?);
///
/// // About once a second, for each replica:
/// engines.report("gpu-1", EngineReport::new().running(48).waiting(2).kv_cache_use(0.93));
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
pub struct EngineController {
    engines: Engines,
    max_age: Duration,
    estimates: BTreeMap<String, Estimate>,
    /// The part of the total for replicas that are silent, which may be dead or only unreadable.
    for_silent: f64,
    probe: Probe,
}

/// How many requests one replica can run.
#[derive(Clone, Copy, Debug)]
struct Estimate {
    slots: f64,
    as_of: Instant,
    seconds_without_queue: f64,
}

impl Estimate {
    /// It moves towards what the report shows, not by steps from the last ceiling, so that late
    /// telemetry cannot wind it up. `seconds` is how long the report stands for, and `kept_free` is
    /// how many more might be running but for headroom and reservations.
    fn revise(&mut self, report: EngineReport, seconds: f64, kept_free: f64) {
        let (running, waiting) = (report.running as f64, report.waiting as f64);
        let (shown, seconds_to_follow) = if waiting > 0.0 {
            self.seconds_without_queue = 0.0;
            // A short queue comes and goes as requests of different sizes do.
            (running, if waiting > TOLERATED_WAITING { 1.0 } else { 8.0 })
        } else {
            self.seconds_without_queue += seconds;
            let offered = running + kept_free;
            let room = match report.kv_cache_use {
                Some(used) => (running * PLANNED_KV_USE / used.max(f64::EPSILON))
                    .clamp(running, 2.0 * offered),
                // Blind, it grows the bolder the longer nothing has had to wait.
                None => offered * (1.0 + (self.seconds_without_queue / 15.0).powi(2).min(0.5)),
            };
            // An engine with room says only that it can take at least so many.
            (self.slots.max(room), 1.0)
        };
        self.slots += (shown - self.slots) * (1.0 - (-seconds / seconds_to_follow).exp());
        self.slots = self.slots.min(report.limit.map_or(f64::MAX, |limit| limit as f64));
    }
}

impl EngineController {
    /// A controller that reads the reports in `engines`.
    pub fn new(engines: Engines) -> Self {
        Self {
            engines,
            max_age: Duration::from_secs(5),
            estimates: BTreeMap::new(),
            for_silent: 0.0,
            probe: Probe::new(),
        }
    }

    /// Sets how long a report stays fresh. The default is 5 s; allow for a few missed reports.
    #[must_use]
    pub fn max_age(mut self, age: Duration) -> Self {
        self.max_age = age;
        self
    }

    fn mean_slots(&self) -> Option<f64> {
        let total: f64 = self.estimates.values().map(|estimate| estimate.slots).sum();
        (!self.estimates.is_empty()).then(|| total / self.estimates.len() as f64)
    }

    fn learn(
        &mut self,
        replica: &str,
        Received { report, at }: Received,
        guess: f64,
        kept_free: f64,
    ) {
        if let Some(known) = self.estimates.get_mut(replica) {
            let since_last = at - std::mem::replace(&mut known.as_of, at);
            let seconds = if self.probe.step().is_some() { 0.0 } else { since_last.as_secs_f64() };
            return known.revise(report, seconds, kept_free);
        }
        // Where the KV cache is reported it is likely to fill long before the limit is reached.
        let limit = report.limit.filter(|_| report.kv_cache_use.is_none());
        let slots = limit.map_or(guess, |limit| limit as f64);
        let mut estimate = Estimate { slots, as_of: at, seconds_without_queue: 0.0 };
        estimate.revise(report, f64::INFINITY, 0.0);
        self.estimates.insert(replica.to_owned(), estimate);
    }

    /// Steps the probe, which sees all replicas as one, since the balancer spreads a step over them.
    fn probe(&mut self, fresh: &BTreeMap<&str, Received>, seen: &Observation) -> Load {
        let sum = |figure: fn(&EngineReport) -> f64| {
            fresh.values().map(|it| figure(&it.report)).sum::<f64>()
        };
        let (running, waiting) = (sum(|it| it.running as f64), sum(|it| it.waiting as f64));
        let count = fresh.len() as f64;
        let slots = self.mean_slots().unwrap_or(0.0) + SPARE;
        let kv_cache_use = sum(|it| it.kv_cache_use.unwrap_or(f64::NAN)) / count;
        let is_at_limit = running >= sum(|it| it.limit.map_or(f64::INFINITY, |limit| limit as f64));
        let has_room = (!kv_cache_use.is_nan()).then_some(kv_cache_use < ROOMY_KV_USE);
        let load = Load {
            running,
            waiting,
            replicas: count,
            // A replica without a queue would take the step, and so tell nothing about the others.
            can_probe: seen.queued() > 0 && fresh.values().all(|it| it.report.waiting > 0),
            excess: (running + waiting - count * slots - self.probe.deferred()).max(0.0),
            has_room: if is_at_limit { Some(false) } else { has_room },
        };
        let found = self.probe.observe(load, seen.elapsed.as_secs_f64());
        self.estimates.values_mut().for_each(|estimate| estimate.slots += found / count);
        load
    }
}

impl Controller for EngineController {
    fn step(&mut self, seen: &Observation) -> Decision {
        let replicas = self.engines.replicas().clone();
        let is_fresh = |received: &Received| seen.now - received.at <= self.max_age;
        let fresh: BTreeMap<_, _> = replicas
            .iter()
            .filter_map(|(name, received)| Some((name.as_str(), received.filter(is_fresh)?)))
            .collect();

        // A replica that comes back may have been restarted with other settings.
        let (guess, known) = (self.mean_slots().unwrap_or(FIRST_GUESS), self.estimates.len());
        self.estimates.retain(|name, _| fresh.contains_key(name.as_str()));
        let newly_silent = known - self.estimates.len();
        match fresh.len() {
            _ if replicas.is_empty() => return Decision::fallback("no_replicas"),
            0 => return Decision::fallback("telemetry_stale"),
            count if 2 * count < replicas.len() => return Decision::fallback("telemetry_partial"),
            _ => {}
        }
        let kept_free =
            if seen.queued() > 0 { seen.levels.kept_free as f64 / fresh.len() as f64 } else { 0.0 };
        let load = self.probe(&fresh, seen);
        let waiting = (load.waiting - self.probe.deferred().round()).max(0.0);
        for (name, &(mut received)) in &fresh {
            let for_room = received.report.waiting as f64 * waiting / load.waiting.max(1.0);
            received.report.waiting = for_room.round() as usize;
            self.learn(name, received, guess, kept_free);
        }

        let (count, silent) = (fresh.len() as f64, (replicas.len() - fresh.len()) as f64);
        let each = self.mean_slots().unwrap_or(guess) + SPARE;
        // If the silent ones are dead, their part shows up in the queues of the others.
        let pull = match waiting {
            0.0 => silent * each / 10.0,
            _ => (TOLERATED_WAITING * count - waiting).min(0.0) / 2.0,
        };
        let change = newly_silent as f64 * each + pull * seen.elapsed.as_secs_f64().min(1.0);
        self.for_silent = (self.for_silent + change).clamp(0.0, silent * each);

        let reason = match waiting {
            _ if silent > 0.0 => "replicas_silent",
            0.0 => "engines_have_room",
            _ if waiting > TOLERATED_WAITING * count => "engines_queueing",
            _ => "engines_full",
        };
        let counted: f64 = fresh.values().map(|received| received.report.deferred as f64).sum();
        let on_top = counted + self.probe.deferred().round() + self.probe.step().unwrap_or(0.0);
        Decision::new((count * each + self.for_silent + on_top).round() as usize, reason)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::near::assert_near;

    fn report(running: usize, waiting: usize) -> EngineReport {
        EngineReport::new().running(running).waiting(waiting)
    }

    #[test]
    fn an_estimate_follows_a_queue_and_grows_into_the_room_that_is_reported() {
        let revised = |report, seconds, kept_free| {
            let mut estimate =
                Estimate { slots: 20.0, as_of: Instant::now(), seconds_without_queue: 1.0 };
            estimate.revise(report, seconds, kept_free);
            estimate.slots
        };
        let after_two_time_constants = |shown: f64| shown + (20.0 - shown) * (-2_f64).exp();
        assert_near(revised(report(10, 3), 2.0, 0.0), after_two_time_constants(10.0));
        assert_near(revised(report(10, 2), 16.0, 0.0), after_two_time_constants(10.0));
        assert_near(revised(report(20, 0), 2.0, 5.0), after_two_time_constants(25.0 * 1.04));
        for (report, slots) in [
            (report(20, 0), 1.5 * 25.0),
            (report(20, 0).limit(24), 24.0),
            (report(20, 0).kv_cache_use(0.6), 30.0),
            (report(20, 0).kv_cache_use(0.1), 2.0 * 25.0),
            (report(5, 0).kv_cache_use(0.6), 20.0),
        ] {
            assert_near(revised(report, 100.0, 5.0), slots);
        }
    }

    /// Lets `seconds` pass, gives the first replicas these reports, and steps.
    async fn step(
        controller: &mut EngineController,
        seconds: f64,
        reports: &[EngineReport],
    ) -> (Option<usize>, &'static str) {
        let elapsed = Duration::from_secs_f64(seconds);
        tokio::time::advance(elapsed).await;
        for (replica, &report) in reports.iter().enumerate() {
            controller.engines.report(replica.to_string(), report);
        }
        let mut levels = crate::admission::Levels::default();
        (levels.queued, levels.kept_free) = (1, 6);
        let (timings, samples) = Default::default();
        let decision = controller.step(&Observation {
            now: Instant::now(),
            elapsed,
            levels,
            timings,
            samples,
        });
        (decision.ceiling(), decision.reason())
    }

    #[tokio::test(start_paused = true)]
    async fn a_silent_replica_keeps_its_part_until_the_others_show_a_queue() {
        let controller = &mut EngineController::new(Engines::new());
        let full = |waiting| report(9, waiting).limit(9);
        assert_eq!(step(controller, 1.0, &[full(2); 4]).await, (Some(40), "engines_full"));
        assert_eq!(step(controller, 1.0, &[full(3); 4]).await, (Some(40), "engines_queueing"));
        assert_eq!(
            step(controller, 1.0, &[full(0).deferred(2); 4]).await,
            (Some(48), "engines_have_room")
        );
        assert_eq!(step(controller, 6.0, &[full(2); 2]).await, (Some(40), "replicas_silent"));
        assert_eq!(step(controller, 0.5, &[full(10); 2]).await.0, Some(36));
        assert_eq!(step(controller, 3.0, &[full(5); 2]).await.0, Some(33));
        assert_eq!(step(controller, 1.0, &[full(0); 2]).await.0, Some(35));
        assert_eq!(step(controller, 6.0, &[full(0)]).await, (None, "telemetry_partial"));
    }

    #[tokio::test(start_paused = true)]
    async fn slots_that_the_admission_keeps_free_count_as_offered() {
        let controller = &mut EngineController::new(Engines::new());
        let roomy = [report(10, 0).kv_cache_use(0.01); 2];
        assert_eq!(step(controller, 1.0, &roomy).await.0, Some(2 * (2 * 10 + 1)));
        assert_eq!(step(controller, 60.0, &roomy).await.0, Some(2 * (2 * 13 + 1)));
    }
}

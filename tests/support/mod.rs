//! Helpers for tests that step an admission by hand.

#![allow(dead_code, reason = "each test binary uses its own part")]

use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use metrics_exporter_prometheus::{PrometheusBuilder, PrometheusHandle};
use proptest::strategy::Strategy;
use proptest::test_runner::{Config, RngSeed, TestRunner};
use tower_fair_admission::{Acquire, Admission, Permit, Policy, PolicyBuilder, Reason, Ticket};

pub fn secs(seconds: f64) -> Duration {
    Duration::from_secs_f64(seconds)
}

/// The default policy, but with no queue timeout.
pub fn policy(capacity: usize) -> PolicyBuilder {
    Policy::builder().capacity(capacity).queue_timeout(Duration::MAX)
}

/// As `policy`, with room for any number to wait.
pub fn roomy(capacity: usize) -> PolicyBuilder {
    policy(capacity).queue_budget(usize::MAX).max_queued_requests_per_tenant(usize::MAX)
}

pub fn admission(policy: PolicyBuilder) -> Admission {
    Admission::new(policy.build().unwrap())
}

pub fn poll_once<F: Future + ?Sized>(future: Pin<&mut F>) -> Poll<F::Output> {
    future.poll(&mut Context::from_waker(Waker::noop()))
}

/// How many are in flight, and how many queued.
pub fn counts(admission: &Admission) -> (usize, usize) {
    let snapshot = admission.snapshot();
    (snapshot.in_flight(), snapshot.queued())
}

/// Lets spawned tasks run. On the paused clock, this returns only once they are all idle.
pub async fn settle() {
    tokio::time::sleep(Duration::from_millis(1)).await;
}

/// Waits on the real clock for something that a server does in its own time.
pub async fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    for _ in 0..4000 {
        if holds() {
            return;
        }
        tokio::time::sleep(Duration::from_millis(5)).await;
    }
    panic!("never happened: {what}");
}

#[track_caller]
pub fn assert_near(actual: f64, expected: f64, tolerance: f64) {
    assert!(
        (actual - expected).abs() <= expected * tolerance,
        "{actual} is not within {tolerance} of {expected}"
    );
}

/// Labelled requests in the order of their arrival.
pub struct Line {
    pub admission: Admission,
    waiting: Vec<(String, Pin<Box<Acquire>>)>,
    granted: Vec<(String, Permit)>,
    rejected: Vec<(String, Reason)>,
}

impl Line {
    pub fn new(policy: PolicyBuilder) -> Self {
        Self::of(admission(policy))
    }

    pub fn of(admission: Admission) -> Self {
        Self { admission, waiting: Vec::new(), granted: Vec::new(), rejected: Vec::new() }
    }

    /// A line whose first slot is held by the tenant `blocker`, until `serve` or `take` frees it.
    pub fn blocked(policy: PolicyBuilder) -> Self {
        let mut line = Self::new(policy);
        line.send(1, Ticket::new("blocker"));
        line.poll();
        line
    }

    /// Sends `count` requests, labelled with their tenant.
    pub fn send(&mut self, count: usize, ticket: Ticket) {
        for _ in 0..count {
            self.send_as(ticket.tenant(), ticket.clone());
        }
    }

    pub fn send_as(&mut self, label: &str, ticket: Ticket) {
        self.waiting.push((label.to_owned(), Box::pin(self.admission.acquire(ticket))));
    }

    fn poll(&mut self) {
        self.waiting.retain_mut(|(label, future)| {
            match poll_once(future.as_mut()) {
                Poll::Pending => return true,
                Poll::Ready(Ok(permit)) => self.granted.push((label.clone(), permit)),
                Poll::Ready(Err(rejection)) => {
                    self.rejected.push((label.clone(), rejection.reason()))
                }
            }
            false
        });
    }

    /// The oldest permit.
    #[track_caller]
    pub fn take(&mut self) -> (String, Permit) {
        self.poll();
        assert!(!self.granted.is_empty(), "nothing is running");
        self.granted.remove(0)
    }

    /// Ends the oldest running request `count` times, and returns who got the slot each time.
    #[track_caller]
    pub fn serve(&mut self, count: usize) -> Vec<String> {
        let mut order = Vec::new();
        for _ in 0..count {
            drop(self.take());
            order.push(self.running().pop().expect("nobody took the slot"));
        }
        order
    }

    /// The labels of the requests that hold a slot, oldest first.
    pub fn running(&mut self) -> Vec<String> {
        self.poll();
        self.granted.iter().map(|(label, _)| label.clone()).collect()
    }

    /// Drops the oldest request with this label, running or else waiting.
    #[track_caller]
    pub fn drop_one(&mut self, label: &str) {
        self.poll();
        match self.granted.iter().position(|(other, _)| other == label) {
            Some(position) => drop(self.granted.remove(position)),
            None => drop(
                self.waiting
                    .remove(self.waiting.iter().position(|(other, _)| other == label).unwrap()),
            ),
        }
    }

    /// Asserts which requests were rejected since the last call, in the order of their arrival.
    #[track_caller]
    pub fn expect_rejected(&mut self, expected: &[(&str, Reason)]) {
        self.poll();
        let rejected = std::mem::take(&mut self.rejected);
        let rejected: Vec<_> =
            rejected.iter().map(|(label, reason)| (label.as_str(), *reason)).collect();
        assert_eq!(rejected, expected);
    }
}

/// Checks a property on 256 inputs, the same ones each time.
pub fn for_all<S: Strategy>(inputs: S, check: impl Fn(S::Value)) {
    let config =
        Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() };
    let result = TestRunner::new(config).run(&inputs, |input| {
        check(input);
        Ok(())
    });
    result.unwrap_or_else(|failure| panic!("{:.2000}", failure.to_string()));
}

/// The seeds to judge a scenario by: `usual` many, or as many as `SEEDS` says.
pub fn seeds(usual: u64) -> std::ops::Range<u64> {
    0..std::env::var("SEEDS").map_or(usual, |count| count.parse().unwrap())
}

/// A random number whose logarithm is uniform.
pub fn between(rng: &mut fastrand::Rng, least: f64, most: f64) -> f64 {
    least * (most / least).powf(rng.f64())
}

pub fn paused_runtime() -> tokio::runtime::Runtime {
    tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build().unwrap()
}

pub fn count(order: &[String], label: &str) -> usize {
    order.iter().filter(|other| *other == label).count()
}

/// A Prometheus recorder for the current thread, until this is dropped.
pub struct Metrics {
    pub handle: PrometheusHandle,
    _guard: metrics::LocalRecorderGuard<'static>,
}

impl Metrics {
    pub fn install() -> Self {
        let recorder = Box::leak(Box::new(PrometheusBuilder::new().build_recorder()));
        Self { handle: recorder.handle(), _guard: metrics::set_default_local_recorder(recorder) }
    }

    pub fn text(&self) -> String {
        self.handle.render()
    }

    /// Asserts that every metric so far has a description, and a line in the manual.
    pub fn assert_documented(&self) {
        let (text, manual) = (self.text(), include_str!("../../docs/metrics.md"));
        for name in text.lines().filter_map(|line| line.strip_prefix("# TYPE ")?.split(' ').next())
        {
            assert!(text.contains(&format!("# HELP {name} ")), "{name} has no description");
            let short = &name["fair_admission_".len()..];
            assert!(manual.contains(&format!("`{short}`")), "{name} is not in the manual");
        }
    }

    #[track_caller]
    pub fn sum(&self, name: &str, labels: &[&str]) -> f64 {
        metric_sum(&self.text(), name, labels)
    }
}

/// Adds up the series of `fair_admission_<name>` that have all of `labels`, given as `key=value`.
#[track_caller]
pub fn metric_sum(text: &str, name: &str, labels: &[&str]) -> f64 {
    let start = format!("fair_admission_{name}{{");
    let has =
        |line: &str, label: &str| line.contains(&format!("{}\"", label.replacen('=', "=\"", 1)));
    let lines = text
        .lines()
        .filter(|line| line.starts_with(&start) && labels.iter().all(|label| has(line, label)));
    let values = lines.map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap());
    values.reduce(|a, b| a + b).unwrap_or_else(|| panic!("no series {name} {labels:?} in:\n{text}"))
}

/// What the current thread logs from now on, at debug level and above.
#[derive(Clone, Default)]
pub struct Log(Arc<Mutex<Vec<u8>>>);

impl Log {
    pub fn of_this_thread() -> Self {
        thread_local!(static LOG: Log = Log::default());
        // One global subscriber, because `tracing` caches what is enabled across all threads.
        _ = tracing_subscriber::fmt()
            .with_max_level(tracing::Level::DEBUG)
            .with_ansi(false)
            .with_writer(|| LOG.with(Log::clone))
            .try_init();
        LOG.with(|log| {
            log.0.lock().unwrap().clear();
            log.clone()
        })
    }

    pub fn text(&self) -> String {
        String::from_utf8(self.0.lock().unwrap().clone()).unwrap()
    }

    pub fn lines_with(&self, words: &[&str]) -> usize {
        self.text().lines().filter(|line| words.iter().all(|word| line.contains(word))).count()
    }
}

impl std::io::Write for Log {
    fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
        self.0.lock().unwrap().write(bytes)
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}

/// A command without what cargo sets for a test, which would make another cargo build everything again.
pub fn outside_cargo(program: &str) -> tokio::process::Command {
    let mut command = tokio::process::Command::new(program);
    let is_cargos =
        |name: &str| name.starts_with("CARGO_PKG_") || name.starts_with("CARGO_MANIFEST_");
    for (name, _) in std::env::vars_os().filter(|(name, _)| name.to_str().is_some_and(is_cargos)) {
        command.env_remove(name);
    }
    command
}

pub fn certificate() -> tempfile::TempDir {
    certificate_for("IP:127.0.0.1")
}

/// Writes `key` and `cert`, a self-signed certificate, into a new folder. It needs openssl.
pub fn certificate_for(name: &str) -> tempfile::TempDir {
    let folder = tempfile::tempdir().unwrap();
    let request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 1 -subj /CN=test -keyout key -out cert \
        -addext basicConstraints=critical,CA:FALSE";
    let output = std::process::Command::new("openssl")
        .args(request.split_whitespace())
        .args(["-addext", &format!("subjectAltName={name}")])
        .current_dir(&folder)
        .output();
    assert!(output.unwrap().status.success());
    folder
}

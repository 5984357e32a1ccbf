//! Makes an existing job runner tenant-fair, without replacing its worker loop, its submission gate
//! or its backlog. Only the code that moves jobs from the backlog to the gate changes.
//!
//! `cargo run --example job_runner`

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures::future::{BoxFuture, try_join_all};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};
use tower::BoxError;
use tower_fair_admission::{Admission, Policy, Ticket};

const WORKERS: usize = 4;

// ---- What was there already ----

type Job = BoxFuture<'static, ()>;

/// Stands for a database or a durable queue: far more jobs than should wait in memory.
struct Backlog(Mutex<BTreeMap<&'static str, VecDeque<Job>>>);

impl Backlog {
    fn tenants(&self) -> Vec<&'static str> {
        self.0.lock().unwrap().keys().copied().collect()
    }

    fn has_job(&self, tenant: &str) -> bool {
        !self.0.lock().unwrap()[tenant].is_empty()
    }

    fn pop(&self, tenant: &str) -> Option<Job> {
        self.0.lock().unwrap().get_mut(tenant)?.pop_front()
    }
}

/// The way in to the workers, with a global limit of its own.
struct Gate {
    limit: Arc<Semaphore>,
    workers: mpsc::UnboundedSender<(Job, OwnedSemaphorePermit)>,
}

impl Gate {
    fn start() -> Self {
        let (workers, jobs) = mpsc::unbounded_channel();
        let jobs = Arc::new(tokio::sync::Mutex::new(jobs));
        for _ in 0..WORKERS {
            tokio::spawn(worker_loop(jobs.clone()));
        }
        Self { limit: Arc::new(Semaphore::new(WORKERS)), workers }
    }

    async fn submit(&self, job: Job) -> Result<(), BoxError> {
        let place = self.limit.clone().acquire_owned().await?;
        self.workers.send((job, place)).map_err(|_| "the workers have stopped".into())
    }
}

async fn worker_loop(
    jobs: Arc<tokio::sync::Mutex<mpsc::UnboundedReceiver<(Job, OwnedSemaphorePermit)>>>,
) {
    loop {
        let Some((job, _place)) = jobs.lock().await.recv().await else { return };
        job.await;
    }
}

// ---- What is new ----

/// Offers one head for the tenant at a time. Its other jobs stay in the backlog, where they are safe.
async fn offer(
    tenant: &str,
    backlog: &Backlog,
    admission: &Admission,
    gate: &Gate,
) -> Result<(), BoxError> {
    while backlog.has_job(tenant) {
        let permit = admission.acquire(Ticket::new(tenant)).await?;
        let Some(job) = backlog.pop(tenant) else { break };
        // The permit travels with the job, so the workers need not know about it.
        gate.submit(Box::pin(async move {
            job.await;
            drop(permit);
        }))
        .await?;
        // When several slots free up at once, let the other tenants offer their heads too.
        tokio::task::yield_now().await;
    }
    Ok(())
}

/// Runs every job, and returns their tenants in the order in which they finished.
pub async fn run(jobs: &[(&'static str, usize)]) -> Result<Vec<&'static str>, BoxError> {
    let finished = Arc::new(Mutex::new(Vec::new()));
    let job = |tenant| -> Job {
        let finished = finished.clone();
        Box::pin(async move {
            tokio::time::sleep(Duration::from_millis(1)).await;
            finished.lock().unwrap().push(tenant);
        })
    };
    let backlog =
        jobs.iter().map(|&(tenant, count)| (tenant, (0..count).map(|_| job(tenant)).collect()));
    let (backlog, gate) = (Backlog(Mutex::new(backlog.collect())), Gate::start());

    // No more than the gate's limit, so that jobs wait here, where waiting is fair.
    let admission =
        Admission::new(Policy::builder().capacity(WORKERS).queue_timeout(Duration::MAX).build()?);
    try_join_all(
        backlog.tenants().into_iter().map(|tenant| offer(tenant, &backlog, &admission, &gate)),
    )
    .await?;
    admission.drained().await;
    Ok(std::mem::take(&mut finished.lock().unwrap()))
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let jobs = [("bulk-import", 5_000), ("reports", 100), ("webhooks", 20)];
    let order = run(&jobs).await?;
    for (tenant, count) in jobs {
        let last = order.iter().rposition(|&other| other == tenant).map_or(0, |index| index + 1);
        println!(
            "{tenant:12} had {count:4} jobs; its last was number {last:4} of {} to finish",
            order.len()
        );
    }
    Ok(())
}

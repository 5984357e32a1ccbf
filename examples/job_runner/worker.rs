//! One worker process.

use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::time::sleep;
use tower::BoxError;
use tower_fair_admission::{Admission, Dispatcher, Policy, Ticket, Turn};

use super::store::Store;

pub const SLOTS: usize = 8;
const JOB: Duration = Duration::from_millis(20);
/// It must be longer than a job. If a worker dies, its jobs run again after this.
const LEASE: Duration = Duration::from_secs(2);
const DISCOVERY_INTERVAL: Duration = Duration::from_millis(25);

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub enum Order {
    ById,
    Fair,
}

#[derive(Clone)]
struct Jobs(Arc<Mutex<Store>>);

impl Jobs {
    async fn call<T: Send + 'static>(
        &self,
        query: impl FnOnce(&Store) -> rusqlite::Result<T> + Send + 'static,
    ) -> Result<T, BoxError> {
        let store = self.0.clone();
        Ok(tokio::task::spawn_blocking(move || query(&store.lock().unwrap())).await??)
    }
}

/// Finds work that any process has enqueued, and jobs whose worker has died.
async fn discover(jobs: &Jobs, dispatcher: &Dispatcher, order: Order) -> Result<(), BoxError> {
    let mut seen = 0;
    loop {
        let (mut latest, mut is_complete) = (seen, true);
        for (tenant, job) in jobs.call(move |store| store.tenants_with_work(seen)).await? {
            // For the comparison, all jobs count as one tenant's.
            is_complete &= dispatcher.mark_ready(Ticket::new(if order == Order::Fair {
                &tenant
            } else {
                "all"
            }));
            latest = latest.max(job);
        }
        if is_complete {
            seen = latest;
        }
        sleep(DISCOVERY_INTERVAL).await;
    }
}

async fn take_turn(turn: Turn, jobs: Jobs, order: Order) -> Result<(), BoxError> {
    let tenant = (order == Order::Fair).then(|| turn.tenant().to_owned());
    // After an error the turn is dropped, and the tenant stays ready.
    match jobs.call(move |store| store.claim(tenant.as_deref(), LEASE)).await? {
        Some(job) => {
            let _permit = turn.into_permit();
            sleep(JOB).await;
            jobs.call(move |store| store.finish(job)).await?;
        }
        None => turn.nothing_to_do(),
    }
    Ok(())
}

/// Works until Ctrl-C, and then finishes the jobs that it has begun.
pub async fn work(database: &Path, order: Order) -> Result<(), BoxError> {
    let jobs = Jobs(Arc::new(Mutex::new(Store::open(database)?)));
    let admission = Admission::new(Policy::builder().capacity(SLOTS).build()?);
    let dispatcher = admission.dispatcher();
    let dispatch = async {
        while let Ok(turn) = dispatcher.next().await {
            let job = take_turn(turn, jobs.clone(), order);
            tokio::spawn(async {
                job.await.unwrap_or_else(|error| eprintln!("a job failed: {error}"))
            });
        }
    };
    tokio::select! {
        () = dispatch => {}
        result = discover(&jobs, &dispatcher, order) => result?,
        result = tokio::signal::ctrl_c() => result?,
    }
    admission.close();
    admission.drained().await;
    Ok(())
}

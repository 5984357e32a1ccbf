//! The job runner, with workers that are processes of their own.

#[path = "../../examples/job_runner/main.rs"]
mod example;

use std::path::Path;

use example::store::Store;
use example::worker::{Order, SLOTS, work};
use tokio::process::{Child, Command};

use crate::support::eventually;

/// Runs the same test again in a new process, where `become_worker` takes over.
fn spawn_worker(test: &str, database: &Path) -> Child {
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.arg(test).env("WORKER_DATABASE", database).stdout(std::process::Stdio::null());
    command.kill_on_drop(true).spawn().unwrap()
}

async fn become_worker() {
    if let Some(database) = std::env::var_os("WORKER_DATABASE") {
        std::process::exit(work(database.as_ref(), Order::Fair).await.is_err().into());
    }
}

#[tokio::test]
async fn killing_a_worker_loses_no_job() {
    become_worker().await;
    let _alone = crate::MACHINE.write().await;
    let folder = tempfile::tempdir().unwrap();
    let database = folder.path().join("jobs");
    let store = Store::create(&database).unwrap();
    store.enqueue("acme", 600).unwrap();
    let progress = || store.progress("acme").unwrap();
    let mut doomed = spawn_worker("killing_a_worker_loses_no_job", &database);
    eventually("it is at work", || {
        progress().done > 20 && progress().attempts >= progress().done + 4
    })
    .await;
    doomed.kill().await.unwrap();
    let _others = [(); 2].map(|()| spawn_worker("killing_a_worker_loses_no_job", &database));
    eventually("every job is done", || progress().open == 0).await;
    assert!(progress().attempts > 600, "the worker held no job when it was killed");
}

#[tokio::test]
async fn a_new_tenants_job_does_not_wait_behind_a_backlog() {
    become_worker().await;
    let _alone = crate::MACHINE.write().await;
    let folder = tempfile::tempdir().unwrap();
    let database = folder.path().join("jobs");
    let store = Store::create(&database).unwrap();
    store.enqueue("bulk", 100_000).unwrap();
    let _workers = [(); 2].map(|()| spawn_worker("a_new_tenants_job_does_not_wait", &database));
    let done = |tenant| store.progress(tenant).unwrap().done as usize;
    eventually("the backlog is being worked on", || done("bulk") > 2 * SLOTS).await;
    store.enqueue("new", 1).unwrap();
    let before = done("bulk");
    eventually("the new job is done", || done("new") == 1).await;
    assert!(done("bulk") - before < 2_000);
}

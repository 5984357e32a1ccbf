//! The README's line before an axum application and a real PostgreSQL, and the guide's SQL.

#![allow(dead_code, reason = "the example's `main` is left out")]

#[path = "../examples/noisy_neighbor/main.rs"]
mod noisy_neighbor;

use std::os::unix::fs::{MetadataExt, chown};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::{Arc, Mutex};

use axum::extract::Request;
use deadpool_postgres::tokio_postgres::NoTls;
use deadpool_postgres::{Config, Pool, PoolConfig};
use noisy_neighbor::application::{CONNECTIONS, Flood, Outcome, router};
use tower::util::MapRequestLayer;
use tower_fair_admission::{Admission, Meter};

const NOBODY: u32 = 65534;

struct Postgres {
    folder: tempfile::TempDir,
    port: u16,
}

impl Postgres {
    fn start() -> Self {
        let port = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
        let server = Self { folder: tempfile::tempdir().unwrap(), port };
        if server.folder.path().metadata().unwrap().uid() == 0 {
            // PostgreSQL refuses to run as root.
            chown(server.folder.path(), Some(NOBODY), None).unwrap();
        }
        let options = format!("-h 127.0.0.1 -p {port} -k '' -c jit=off");
        assert!(server.run("initdb", &["--username=test", "--auth=trust", "--no-sync"]));
        assert!(server.run("pg_ctl", &["start", "--wait", "--log=log", "-o", &options]));
        server
    }

    fn run(&self, program: &str, arguments: &[&str]) -> bool {
        let folder = self.folder.path();
        let mut command = Command::new(programs().join(program));
        command.args(arguments).env("PGDATA", folder.join("data")).current_dir(folder);
        let owner = folder.metadata().unwrap().uid();
        command.uid(owner).stdout(Stdio::null()).status().is_ok_and(|status| status.success())
    }

    fn pool(&self) -> Pool {
        let config = Config {
            url: Some(format!("postgres://test@127.0.0.1:{}/postgres", self.port)),
            pool: Some(PoolConfig::new(CONNECTIONS)),
            ..Config::default()
        };
        config.create_pool(None, NoTls).unwrap()
    }
}

impl Drop for Postgres {
    fn drop(&mut self) {
        self.run("pg_ctl", &["stop", "--mode=immediate"]);
    }
}

/// Where Debian puts them.
fn programs() -> PathBuf {
    let versions =
        Path::new("/usr/lib/postgresql").read_dir().expect("PostgreSQL is not installed");
    versions.map(|version| version.unwrap().path().join("bin")).max().unwrap()
}

/// Also gives the paths of the requests that waited for a slot. Abandoned queries run on, so each run has
/// a server of its own.
async fn run(flood: Flood, admission: Option<&Admission>) -> (Outcome, Vec<String>) {
    let server = tokio::task::spawn_blocking(Postgres::start).await.unwrap();
    let pool = server.pool();
    let app = router(move |seconds| {
        let pool = pool.clone();
        async move { Ok(pool.get().await?.batch_execute(&format!("SELECT pg_sleep({seconds})")).await?) }
    });
    let delayed = Arc::new(Mutex::new(Vec::new()));
    let record = delayed.clone();
    let app = app.layer(MapRequestLayer::new(move |request: Request| {
        if request.extensions().get::<Meter>().is_some_and(|meter| !meter.waited().is_zero()) {
            record.lock().unwrap().push(request.uri().path().to_owned());
        }
        request
    }));
    let app = admission.iter().fold(app, |app, &it| noisy_neighbor::protect(app, it.clone()));
    let outcome = flood.run(app).await.unwrap();
    println!(
        "{flood:?}, protected: {}: lookups {:.3} (median {:.3} s), other route {:.3} (p99 {:.3} s), goodput {:.3}",
        admission.is_some(),
        outcome.lookups.served(),
        outcome.lookups.latency(0.5),
        outcome.profiles.served(),
        outcome.profiles.latency(0.99),
        outcome.goodput,
    );
    (outcome, std::mem::take(&mut delayed.lock().unwrap()))
}

const REPORTS: Flood = Flood { is_of_exports: false, load: 2.5, patience: 60.0, length: 24.0 };

#[tokio::test]
#[ignore = "needs postgresql"]
async fn a_calm_application_is_left_alone() {
    let admission = Admission::auto();
    let (outcome, delayed) = run(Flood { load: 0.0, ..REPORTS }, Some(&admission)).await;
    assert_eq!((outcome.lookups.served(), outcome.profiles.served()), (1.0, 1.0));
    assert!(admission.snapshot().partitions()[0].episodes().is_empty());
    // The streams open all at once, so they are paced.
    assert!(delayed.iter().all(|path| path == "/events"), "{delayed:?}");
}

async fn assert_protects_from(flood: Flood) {
    let admission = Admission::auto();
    let (outcome, delayed) = run(flood, Some(&admission)).await;
    assert!(!delayed.iter().any(|path| path.starts_with("/profiles")));
    assert!(outcome.lookups.served() >= 0.97 && outcome.goodput >= 0.8);
    assert_eq!(outcome.profiles.served(), 1.0);
    let snapshot = admission.snapshot();
    let episode = &snapshot.partitions()[0].episodes()[0];
    assert_eq!(episode.tenants().next(), Some("noisy-1"));
    assert!(episode.routes().iter().all(|route| !route.name().contains("profiles")), "{episode}");
}

#[tokio::test]
#[ignore = "needs postgresql"]
async fn a_flood_takes_an_unprotected_application_down() {
    let (outcome, _) = run(Flood { patience: 5.0, ..REPORTS }, None).await;
    assert!(outcome.lookups.served() < 0.1);
}

#[tokio::test]
#[ignore = "needs postgresql"]
async fn a_patient_flood_of_reports_is_held_back() {
    assert_protects_from(REPORTS).await;
}

#[tokio::test]
#[ignore = "needs postgresql"]
async fn a_flood_of_reports_that_hangs_up_is_held_back() {
    assert_protects_from(Flood { patience: 5.0, ..REPORTS }).await;
}

#[tokio::test]
#[ignore = "needs postgresql"]
async fn a_patient_flood_of_exports_is_held_back() {
    assert_protects_from(Flood { is_of_exports: true, ..REPORTS }).await;
}

#[tokio::test]
#[ignore = "needs postgresql"]
async fn a_flood_of_exports_that_hangs_up_is_held_back() {
    assert_protects_from(Flood { is_of_exports: true, patience: 5.0, ..REPORTS }).await;
}

#[tokio::test]
#[ignore = "needs postgresql"]
async fn the_guides_claim_gives_each_job_of_a_tenant_to_one_worker() {
    let blocks = include_str!("../docs/job-queues.md").split("```sql").skip(1);
    let [schema, claim] =
        Vec::from_iter(blocks.map(|block| block.split("```").next().unwrap()))[..]
    else {
        panic!("the guide should have a schema and a claim")
    };
    let server = Postgres::start();
    let pool = server.pool();
    let fill = "INSERT INTO jobs (tenant) SELECT (ARRAY['acme', 'globex'])[1 + n % 2] FROM generate_series(1, 400) n";
    pool.get().await.unwrap().batch_execute(&format!("{schema}{fill}")).await.unwrap();
    let worker = async |_| {
        let (client, mut ids) = (pool.get().await.unwrap(), Vec::<i64>::new());
        while let Some(row) = client.query_opt(claim, &[&"acme"]).await.unwrap() {
            ids.push(row.get(0));
        }
        ids
    };
    let mut claimed = futures::future::join_all((0..8).map(worker)).await.concat();
    claimed.sort();
    assert_eq!(claimed, Vec::from_iter((2..=400).step_by(2)));
}

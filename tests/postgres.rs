//! An axum app before a real PostgreSQL, behind each kind of limit. One tenant runs heavy queries, the
//! others run light ones, and all clients time out.

#![allow(dead_code, reason = "the example's `main` is left out")]

#[path = "../examples/noisy_neighbor/main.rs"]
mod noisy_neighbor;

use std::os::unix::fs::{MetadataExt, chown};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use axum::http::{HeaderMap, StatusCode};
use axum::{Router, routing::get};
use deadpool_postgres::tokio_postgres::NoTls;
use deadpool_postgres::{Config, Pool, PoolConfig};
use noisy_neighbor::flood::{Flood, Outcome, QUIET_TENANTS};
use noisy_neighbor::limits::Limit;
use tower::BoxError;

const HEAVY: &str = "SELECT count(md5(n::text)) FROM generate_series(1, 60000) AS n";
const LIGHT: &str = "SELECT count(md5(n::text)) FROM generate_series(1, 100) AS n";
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
            pool: Some(PoolConfig::new(64)),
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

async fn query(pool: &Pool, sql: &str) -> Result<(), BoxError> {
    Ok(pool.get().await?.batch_execute(sql).await?)
}

fn app(pool: Pool) -> Router {
    let handler = async move |headers: HeaderMap| {
        let sql = if headers["x-tenant"].as_bytes().starts_with(b"noisy") { HEAVY } else { LIGHT };
        query(&pool, sql).await.map_err(|_| StatusCode::INTERNAL_SERVER_ERROR)
    };
    Router::new().route("/", get(handler))
}

/// Heavy queries a second, with one running on each core.
async fn capacity(cores: usize) -> f64 {
    let server = Postgres::start();
    let (pool, start) = (server.pool(), Instant::now());
    let worker = async |_| {
        for _ in 0..50 {
            query(&pool, HEAVY).await.unwrap();
        }
    };
    futures::future::join_all((0..cores).map(worker)).await;
    50.0 * cores as f64 / start.elapsed().as_secs_f64()
}

#[tokio::test]
#[ignore = "needs PostgreSQL from Debian's package"]
async fn auto_keeps_a_real_database_useful_with_no_numbers() {
    let cores = std::thread::available_parallelism().unwrap().get().min(16);
    let capacity = capacity(cores).await;
    let seconds = std::env::var("POSTGRES_SECONDS").map_or(12, |seconds| seconds.parse().unwrap());
    let flood = Flood {
        noisy_tenants: 1,
        noisy_rate: 2.0 * capacity,
        patience: Duration::from_secs(1),
        length: Duration::from_secs(seconds),
    };
    println!(
        "\nIt can run {capacity:.0} heavy queries a second.\n{:>30}   {}",
        "goodput",
        Outcome::HEADING
    );
    let mut results = Vec::new();
    for limit in Limit::all(2 * cores) {
        // Abandoned queries run on, so each limit gets a server of its own.
        let server = Postgres::start();
        let address = noisy_neighbor::serve(limit.around(app(server.pool()))).await.unwrap();
        let outcomes = flood.run(address).await.unwrap();
        let goodput = outcomes[QUIET_TENANTS].served_in_time as f64 / seconds as f64 / capacity;
        let quiet = Outcome::total(&outcomes[..QUIET_TENANTS]);
        println!("{:22}{:>7.0}%   {quiet}", limit.name(), 100.0 * goodput);
        results.push((goodput, quiet.latencies.len()));
    }
    let (unlimited, auto) = (results[0], results[4]);
    assert!(auto.0 > 1.5 * unlimited.0 && auto.1 > unlimited.1, "{results:?}");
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

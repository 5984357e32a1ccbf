//! The jobs table, which several processes share.

use std::path::Path;
use std::time::{Duration, SystemTime};

use rusqlite::{Connection, OptionalExtension, Result, params};

const SCHEMA: &str = "
    PRAGMA journal_mode = WAL;
    CREATE TABLE IF NOT EXISTS jobs (
        id INTEGER PRIMARY KEY AUTOINCREMENT,
        tenant TEXT NOT NULL,
        enqueued_at REAL NOT NULL,
        started_at REAL,
        leased_until REAL NOT NULL DEFAULT 0,
        attempts INTEGER NOT NULL DEFAULT 0,
        is_done INTEGER NOT NULL DEFAULT 0
    );
    CREATE INDEX IF NOT EXISTS open_jobs ON jobs (id) WHERE NOT is_done;
    CREATE INDEX IF NOT EXISTS open_jobs_by_tenant ON jobs (tenant, id) WHERE NOT is_done;
    CREATE INDEX IF NOT EXISTS leases ON jobs (leased_until) WHERE NOT is_done AND leased_until > 0;";

/// How one tenant's jobs have fared.
#[derive(Debug, Default)]
pub struct Progress {
    pub done: u32,
    pub open: u32,
    pub attempts: u32,
    pub mean_wait: Option<Duration>,
}

pub struct Store(Connection);

fn now() -> f64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64()
}

impl Store {
    pub fn open(path: &Path) -> Result<Self> {
        let connection = Connection::open(path)?;
        // SQLite's own handler backs off for up to 100 ms, in which the other process takes the lock again.
        connection.busy_handler(Some(|tries| {
            std::thread::sleep(Duration::from_micros(200));
            tries < 50_000
        }))?;
        connection.execute_batch("PRAGMA synchronous = NORMAL")?;
        Ok(Self(connection))
    }

    pub fn create(path: &Path) -> Result<Self> {
        let store = Self::open(path)?;
        store.0.execute_batch(SCHEMA)?;
        Ok(store)
    }

    pub fn enqueue(&self, tenant: &str, count: u32) -> Result<()> {
        let insert = "WITH RECURSIVE numbers(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM numbers WHERE n < ?3)
            INSERT INTO jobs (tenant, enqueued_at) SELECT ?1, ?2 FROM numbers";
        self.0.execute(insert, params![tenant, now(), count]).map(drop)
    }

    /// Leases the oldest free job of the tenant, or of anyone. It is one statement, so no two workers get the same.
    pub fn claim(&self, tenant: Option<&str>, lease: Duration) -> Result<Option<i64>> {
        let whose = if tenant.is_some() { "tenant = ?3" } else { "?3 IS NULL" };
        let claim = format!(
            "UPDATE jobs SET leased_until = ?1 + ?2, started_at = ?1, attempts = attempts + 1 WHERE id = (
                SELECT id FROM jobs WHERE {whose} AND NOT is_done AND leased_until < ?1 ORDER BY id LIMIT 1
            ) RETURNING id"
        );
        self.0
            .prepare_cached(&claim)?
            .query_row(params![now(), lease.as_secs_f64(), tenant], |row| row.get(0))
            .optional()
    }

    pub fn finish(&self, job: i64) -> Result<()> {
        self.0.prepare_cached("UPDATE jobs SET is_done = 1 WHERE id = ?1")?.execute([job]).map(drop)
    }

    /// The tenants with a job after `seen` or with a lease that has run out, each with its latest such job.
    pub fn tenants_with_work(&self, seen: i64) -> Result<Vec<(String, i64)>> {
        let find = "SELECT tenant, max(id) FROM (
                SELECT tenant, id FROM jobs INDEXED BY open_jobs WHERE id > ?1 AND NOT is_done
                UNION ALL SELECT tenant, id FROM jobs WHERE NOT is_done AND leased_until > 0 AND leased_until < ?2
            ) GROUP BY tenant";
        self.0
            .prepare_cached(find)?
            .query_map(params![seen, now()], |row| row.try_into())?
            .collect()
    }

    pub fn progress(&self, tenant: &str) -> Result<Progress> {
        let count =
            "SELECT sum(is_done), sum(NOT is_done), sum(attempts), avg(started_at - enqueued_at)
            FROM jobs WHERE tenant = ?1";
        let (done, open, attempts, wait): (_, _, _, Option<f64>) =
            self.0.query_row(count, [tenant], |row| row.try_into())?;
        Ok(Progress {
            done,
            open,
            attempts,
            mean_wait: wait.and_then(|wait| Duration::try_from_secs_f64(wait).ok()),
        })
    }
}

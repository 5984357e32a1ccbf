//! `FairPool` with deadpool and sqlx. Four quiet tenants send 40 lookups of 5 ms a second, and give up after
//! a second.

use std::time::Duration;

use axum::{Router, body::Body, extract::Path, http::Request, http::StatusCode, routing::get};
use futures::future::{join_all, try_join_all};
use sqlx::postgres::{PgPool, PgPoolOptions};
use tokio::time::{Instant, sleep, timeout};
use tower::{BoxError, ServiceExt};
use tower_fair_admission::{
    Admission, FairAdmissionLayer, FairPool, HeaderExtractor, Policy, Ticket,
};

use crate::server::{CONNECTIONS, Postgres};

const LENGTH: Duration = Duration::from_secs(6);

#[derive(Clone)]
enum Database {
    Deadpool(FairPool<deadpool_postgres::Pool>),
    Sqlx(FairPool<PgPool>),
}

impl Database {
    /// Both kinds, each with a server of its own.
    async fn both() -> [(Self, Postgres); 2] {
        let start = || tokio::task::spawn_blocking(Postgres::start);
        let (first, second) = tokio::try_join!(start(), start()).unwrap();
        let options = PgPoolOptions::new().max_connections(CONNECTIONS as u32);
        let sqlx = options.connect(&second.url()).await.unwrap();
        [
            (Self::Deadpool(FairPool::new(first.pool(), CONNECTIONS)), first),
            (Self::Sqlx(FairPool::new(sqlx, CONNECTIONS)), second),
        ]
    }

    /// Runs a query, and then `inside` while it still holds the connection.
    async fn query(
        &self,
        seconds: f64,
        inside: impl Future<Output = Result<(), BoxError>>,
    ) -> Result<(), BoxError> {
        const SQL: &str = "SELECT pg_sleep($1)";
        match self {
            Self::Deadpool(db) => {
                let client = db.get(|pool| pool.get()).await?;
                client.execute(SQL, &[&seconds]).await?;
                inside.await
            }
            Self::Sqlx(db) => {
                let mut connection = db.get(|pool| pool.acquire()).await?;
                sqlx::query(SQL).bind(seconds).execute(&mut **connection).await?;
                inside.await
            }
        }
    }

    async fn run_to_the_end(&self, seconds: f64) -> Result<(), BoxError> {
        const SQL: &str = "SELECT pg_sleep($1)";
        match self {
            Self::Deadpool(db) => {
                let work = async move |pool: deadpool_postgres::Pool| {
                    Ok::<_, deadpool_postgres::PoolError>(
                        pool.get().await?.execute(SQL, &[&seconds]).await?,
                    )
                };
                db.run(work).await?;
            }
            Self::Sqlx(db) => {
                db.run(async move |pool| sqlx::query(SQL).bind(seconds).execute(&pool).await)
                    .await?;
            }
        }
        Ok(())
    }

    fn app(self, door: Admission) -> Router {
        let handler = async move |Path(kind): Path<String>| {
            let plain = |seconds| self.query(seconds, async { Ok(()) });
            let result = match &*kind {
                "lookup" => plain(0.005).await,
                "report" => plain(0.5).await,
                "lasting-report" => self.run_to_the_end(0.5).await,
                "wide" => try_join_all((0..20).map(|_| plain(0.1))).await.map(drop),
                _ => self.query(0.05, plain(0.05)).await,
            };
            result.or(Err(StatusCode::SERVICE_UNAVAILABLE))
        };
        let tenants = HeaderExtractor::new(http::HeaderName::from_static("x-tenant"));
        Router::new()
            .route("/{kind}", get(handler))
            .layer(FairAdmissionLayer::new(door, tenants).http())
    }
}

async fn call(app: &Router, tenant: &str, kind: &str, patience: f64) -> Option<Duration> {
    let request = Request::get(format!("/{kind}")).header("x-tenant", tenant);
    let (start, response) =
        (Instant::now(), app.clone().oneshot(request.body(Body::empty()).unwrap()));
    let response = timeout(Duration::from_secs_f64(patience), response).await.ok()?.unwrap();
    response.status().is_success().then(|| start.elapsed())
}

/// `clients` of one tenant send their next request as soon as they have an answer, or have given up.
async fn assert_lookups_are_served(
    kind: &str,
    clients: usize,
    patience: f64,
    door: fn() -> Admission,
) {
    let run = async |(database, _server): (Database, Postgres)| {
        let (app, end) = (database.app(door()), Instant::now() + LENGTH);
        // The connections are opened first.
        call(&app, "start", "wide", 60.0).await.unwrap();
        let noisy = async |_| {
            let mut served = 0;
            while Instant::now() < end {
                served += usize::from(call(&app, "noisy", kind, patience).await.is_some());
            }
            served
        };
        let quiet = async |n: u32| {
            sleep(LENGTH * n / 240).await;
            call(&app, &format!("quiet-{}", n % 4), "lookup", 1.0).await
        };
        let (noisy, quiet) =
            tokio::join!(join_all((0..clients).map(noisy)), join_all((0..240).map(quiet)));
        let mut times = Vec::from_iter(quiet.into_iter().flatten());
        times.sort();
        let served = noisy.iter().sum::<usize>();
        println!(
            "{kind}: {} of 240 lookups, median {:?}; {served} of the flood",
            times.len(),
            times.get(120)
        );
        assert!(times.len() == 240 && times[120].as_millis() < 50 && served >= 20);
    };
    join_all(Database::both().await.map(run)).await;
}

/// It names the tenant, and limits nothing.
fn open_door() -> Admission {
    Admission::new(Policy::builder().capacity(usize::MAX).build().unwrap())
}

#[tokio::test]
#[ignore = "needs postgresql"]
async fn lookups_are_served_beside_reports() {
    assert_lookups_are_served("report", 80, 60.0, open_door).await;
    assert_lookups_are_served("report", 80, 60.0, Admission::auto).await;
}

#[tokio::test]
#[ignore = "needs postgresql"]
async fn lookups_are_served_beside_requests_of_twenty_queries() {
    assert_lookups_are_served("wide", 6, 60.0, open_door).await;
    assert_lookups_are_served("wide", 6, 60.0, Admission::auto).await;
}

#[tokio::test]
#[ignore = "needs postgresql"]
async fn lookups_are_served_beside_reports_whose_clients_hang_up() {
    assert_lookups_are_served("lasting-report", 160, 2.0, Admission::auto).await;
}

#[tokio::test]
#[ignore = "needs postgresql"]
async fn lookups_are_served_beside_handlers_that_want_a_second_connection() {
    assert_lookups_are_served("second", 16, 60.0, Admission::auto).await;
}

#[tokio::test]
#[ignore = "needs postgresql"]
async fn an_idle_pool_rejects_nothing() {
    for (database, _server) in Database::both().await {
        let app = database.app(Admission::auto());
        let all = join_all((0..5).map(|_| call(&app, "acme", "wide", 60.0))).await;
        assert!(all.iter().all(Option::is_some));
    }
}

#[tokio::test]
#[ignore = "needs postgresql"]
async fn a_transaction_keeps_its_turn_until_it_commits_or_rolls_back() {
    const INSERT: &str = "INSERT INTO rows VALUES (1)";
    let server = Postgres::start();
    let sqlx = FairPool::new(PgPool::connect(&server.url()).await.unwrap(), 10);
    let deadpool = FairPool::new(server.pool(), CONNECTIONS);
    let turns = || [sqlx.admission(), deadpool.admission()].map(|it| it.snapshot().in_flight());
    let work = async {
        let mut client = deadpool.get(|pool| pool.get()).await?;
        client.batch_execute("CREATE TABLE rows (n int)").await?;
        for commits in [true, false] {
            let (mut first, second) =
                (sqlx.get(|pool| pool.begin()).await?, client.transaction().await?);
            sqlx::query(INSERT).execute(&mut **first).await?;
            second.batch_execute(INSERT).await?;
            assert_eq!(turns(), [1, 1]);
            if commits {
                first.finish(|it| it.commit()).await?;
                second.commit().await?;
            }
        }
        Ok::<i64, BoxError>(client.query_one("SELECT count(*) FROM rows", &[]).await?.get(0))
    };
    assert_eq!(Ticket::new("acme").scope(work).await.unwrap(), 2);
    assert_eq!(turns(), [0, 0]);
}

//! The pool and the guide's SQL before a real PostgreSQL.

mod pool;
#[path = "../support/postgres.rs"]
mod server;
#[path = "../../examples/two_services.rs"]
#[expect(dead_code, reason = "the example's `main` is left out")]
mod two_services;

use server::Postgres;

#[tokio::test]
#[ignore = "needs postgresql"]
async fn a_flood_at_the_edge_is_held_back_at_the_backends_pool() {
    let server = Postgres::start();
    let (lookups, reports) = two_services::run(&server.url()).await.unwrap();
    println!("{} lookups, {} reports", lookups.len(), reports.len());
    assert!(lookups.len() >= 158 && lookups[80].as_millis() < 50, "{lookups:?}");
    assert!(reports.len() > 50);
}

#[tokio::test]
#[ignore = "needs postgresql"]
async fn the_guides_claim_gives_each_job_of_a_tenant_to_one_worker() {
    let blocks = include_str!("../../docs/job-queues.md").split("```sql").skip(1);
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

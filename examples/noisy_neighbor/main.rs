//! Floods one axum app on loopback, behind this crate's limit and behind others, and shows what each
//! tenant got.
//!
//! `cargo run --release --example noisy_neighbor`

pub mod flood;
pub mod limits;

use std::io::Write;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use axum::error_handling::HandleErrorLayer;
use axum::http::{HeaderName, StatusCode};
use axum::serve::ListenerExt;
use axum::{Router, routing::get};
use flood::{Flood, Outcome, QUIET_RATE, QUIET_TENANTS};
use limits::Limit;
use tokio::sync::Semaphore;
use tower::{BoxError, ServiceBuilder};
use tower_fair_admission::{
    Admission, FairAdmissionLayer, HeaderExtractor, Policy, PolicyBuilder, TenantPolicy,
};

const SLOTS: usize = 16;
const QUEUE: usize = 128;
const WORK: Duration = Duration::from_millis(20);
const ROWS: usize = 7;
/// Five times what the server can do, from clients that wait for as long as it takes.
pub const PATIENT: Flood = Flood {
    noisy_tenants: 8,
    noisy_rate: 4000.0,
    patience: Duration::from_secs(60),
    length: Duration::from_secs(3),
};
/// Twice what it can do, from clients that hang up.
pub const IMPATIENT: Flood = Flood {
    noisy_tenants: 8,
    noisy_rate: 1600.0,
    patience: Duration::from_millis(500),
    length: Duration::from_secs(6),
};

fn app() -> Router {
    Router::new().route("/", get(async || tokio::time::sleep(WORK).await))
}

/// A backend with a queue of its own, as a database has. Work goes on after its client has left.
pub fn app_with_pool() -> Router {
    let pool = Arc::new(Semaphore::new(SLOTS));
    let work = move || {
        let pool = pool.clone();
        let job = tokio::spawn(async move {
            let _connection = pool.acquire().await;
            tokio::time::sleep(WORK).await;
        });
        async { drop(job.await) }
    };
    Router::new().route("/", get(work))
}

/// First come, first served; 429 when the buffer is full.
pub fn behind_tower() -> Router {
    let limited = ServiceBuilder::new()
        .layer(HandleErrorLayer::new(async |_: BoxError| StatusCode::TOO_MANY_REQUESTS))
        .load_shed()
        .buffer(QUEUE)
        .concurrency_limit(SLOTS)
        .service(app());
    Router::new().fallback_service(limited)
}

/// The same slots and the same queue, shared fairly.
pub fn policy() -> PolicyBuilder {
    Policy::builder().capacity(SLOTS).queue_budget(QUEUE)
}

/// Two slots are kept for tenants with nothing running, and the quiet tenants have weight 10.
pub fn policy_with_headroom() -> PolicyBuilder {
    let paying = |policy: PolicyBuilder, n| {
        policy.tenant(format!("quiet-{n}"), TenantPolicy::new().weight(10.0))
    };
    (1..=4).fold(policy().headroom(2), paying)
}

pub fn behind_fair_admission(policy: PolicyBuilder) -> Result<Router, BoxError> {
    let admission = Admission::new(policy.build()?);
    let tenants = HeaderExtractor::new(HeaderName::from_static("x-tenant"));
    Ok(app().layer(FairAdmissionLayer::new(admission, tenants).http()))
}

pub async fn serve(app: Router) -> Result<SocketAddr, BoxError> {
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await?;
    let address = listener.local_addr()?;
    tokio::spawn(
        axum::serve(listener.tap_io(|tcp| drop(tcp.set_nodelay(true))), app).into_future(),
    );
    Ok(address)
}

async fn round(title: &str, app: Router, flood: Flood) -> Result<Vec<Outcome>, BoxError> {
    eprint!("  {title:<22}");
    let progress = tokio::spawn(async move {
        loop {
            tokio::time::sleep(flood.length / 25).await;
            eprint!(".");
        }
    });
    let outcomes = flood.run(serve(app).await?).await;
    progress.abort();
    eprintln!();
    outcomes
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let out = &mut std::io::stdout();
    with_no_numbers(out).await?;
    with_a_known_capacity(out).await
}

async fn with_no_numbers(out: &mut impl Write) -> Result<(), BoxError> {
    let Flood { noisy_tenants, noisy_rate, patience, length } = IMPATIENT;
    writeln!(
        out,
        "A backend runs {SLOTS} requests at once, each for {WORK:?}, and nobody is told so."
    )?;
    writeln!(
        out,
        "{noisy_tenants} noisy tenants send {noisy_rate} requests a second; four quiet ones send {QUIET_RATE} each."
    )?;
    writeln!(out, "Clients hang up after {patience:?}.")?;
    let mut rows = Vec::new();
    for limit in Limit::all(SLOTS) {
        let outcomes = round(&limit.name(), limit.around(app_with_pool()), IMPATIENT).await?;
        let goodput = Outcome::total(&outcomes).served_in_time as f64 / length.as_secs_f64();
        let quiet = Outcome::total(&outcomes[..QUIET_TENANTS]);
        rows.push(format!("  {:22}{goodput:>8.0}/s   {quiet}", limit.name()));
    }
    writeln!(out, "\n{:>63}\n{:>34}   {}", "quiet tenants", "goodput", Outcome::HEADING)?;
    Ok(writeln!(out, "{}", rows.join("\n"))?)
}

async fn with_a_known_capacity(out: &mut impl Write) -> Result<(), BoxError> {
    writeln!(
        out,
        "\nNow both limits are set to {SLOTS}, with a queue of {QUEUE}, and clients wait."
    )?;
    let cases = [
        (1, policy(), "One noisy tenant sends"),
        (8, policy(), "Eight noisy tenants send"),
        (
            100,
            policy_with_headroom(),
            "With headroom 2 and quiet tenants of weight 10:\n100 noisy tenants send",
        ),
    ];
    for (noisy, policy, who) in cases {
        writeln!(
            out,
            "\n{who} {} requests a second; four quiet ones send {} each.",
            PATIENT.noisy_rate, QUIET_RATE
        )?;
        let flood = Flood { noisy_tenants: noisy, ..PATIENT };
        let tower = round("tower limit + buffer", behind_tower(), flood).await?;
        let fair = round("fair admission", behind_fair_admission(policy)?, flood).await?;

        writeln!(out, "\n{:12}{:>26}   {:>26}", "", "tower limit + buffer", "fair admission")?;
        writeln!(out, "  {:10}{heading}   {heading}", "tenant", heading = Outcome::HEADING)?;
        for (tower, fair) in tower.iter().zip(&fair).take(ROWS) {
            writeln!(out, "  {:10}{tower}   {fair}", tower.tenant)?;
        }
        if fair.len() > ROWS {
            writeln!(out, "  and {} more noisy tenants", fair.len() - ROWS)?;
        }
        let rate = |outcomes: &[Outcome]| {
            Outcome::total(outcomes).served_in_time as f64 / flood.length.as_secs_f64()
        };
        writeln!(out, "  {:10}{:>24.0}/s   {:>24.0}/s", "total", rate(&tower), rate(&fair))?;
    }
    Ok(())
}

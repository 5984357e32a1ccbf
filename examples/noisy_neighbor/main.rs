//! Floods one axum app on loopback, behind tower's own limit and then behind this crate's, and
//! shows what each tenant got.
//!
//! `cargo run --release --example noisy_neighbor`

pub mod flood;

use std::io::Write;
use std::net::SocketAddr;
use std::time::Duration;

use axum::error_handling::HandleErrorLayer;
use axum::http::{HeaderName, StatusCode};
use axum::serve::ListenerExt;
use axum::{Router, routing::get};
use flood::Outcome;
use tower::{BoxError, ServiceBuilder};
use tower_fair_admission::{
    Admission, FairAdmissionLayer, HeaderExtractor, Policy, PolicyBuilder, TenantPolicy,
};

const SLOTS: usize = 16;
const QUEUE: usize = 128;
const WORK: Duration = Duration::from_millis(20);
const ROUND: Duration = Duration::from_secs(5);
const ROWS: usize = 7;

fn app() -> Router {
    Router::new().route("/", get(async || tokio::time::sleep(WORK).await))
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

async fn round(title: &str, app: Router, noisy: usize) -> Result<Vec<Outcome>, BoxError> {
    eprint!("  {title:<22}");
    let progress = tokio::spawn(async {
        loop {
            tokio::time::sleep(ROUND / 25).await;
            eprint!(".");
        }
    });
    let outcomes = flood::run(serve(app).await?, noisy, ROUND).await;
    progress.abort();
    eprintln!();
    outcomes
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let mut out = std::io::stdout();
    writeln!(
        out,
        "The server runs {SLOTS} requests at once, each for {WORK:?}, and queues {QUEUE}."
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
            flood::NOISY_RATE,
            flood::QUIET_RATE
        )?;
        let tower = round("tower limit + buffer", behind_tower(), noisy).await?;
        let fair = round("fair admission", behind_fair_admission(policy)?, noisy).await?;

        writeln!(out, "\n{:12}{:>26}   {:>26}", "", "tower limit + buffer", "fair admission")?;
        writeln!(out, "  {:10}{heading}   {heading}", "tenant", heading = Outcome::HEADING)?;
        for (tower, fair) in tower.iter().zip(&fair).take(ROWS) {
            writeln!(out, "  {:10}{tower}   {fair}", tower.tenant)?;
        }
        if fair.len() > ROWS {
            writeln!(out, "  and {} more noisy tenants", fair.len() - ROWS)?;
        }
        let rate = |outcomes: &[Outcome]| {
            outcomes.iter().map(|o| o.served_in_time).sum::<usize>() as f64 / ROUND.as_secs_f64()
        };
        writeln!(out, "  {:10}{:>24.0}/s   {:>24.0}/s", "total", rate(&tower), rate(&fair))?;
    }
    Ok(())
}

//! An ordinary application: lookups and reports on one database, a route that needs none, and streams.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::ops::Range;
use std::time::Duration;

use axum::http::StatusCode;
use axum::response::sse::{Event, KeepAlive, Sse};
use axum::serve::ListenerExt;
use axum::{Router, routing::get};
use tower::BoxError;

use super::load::{Call, Source, Summary, answers_within, open_streams};

pub const CONNECTIONS: usize = 16;
const STREAMS: usize = 100;
/// How long queries take, in seconds.
const LOOKUP: f64 = 0.005;
const REPORT: f64 = 0.5;
const EXPORT: f64 = 2.0;
/// The flood begins after this many calm seconds, and is judged from its fifth second.
const CALM: f64 = 4.0;
const UNJUDGED: f64 = 4.0;

/// `query` runs a query of so many seconds on a pool of `CONNECTIONS`.
pub fn router<F>(query: impl Fn(f64) -> F + Clone + Send + Sync + 'static) -> Router
where
    F: Future<Output = Result<(), BoxError>> + Send + 'static,
{
    let handler = |seconds| {
        let query = query.clone();
        get(move || {
            let answer = query(seconds);
            async { answer.await.map_err(|_| StatusCode::INTERNAL_SERVER_ERROR) }
        })
    };
    let events = async || {
        Sse::new(futures::stream::pending::<Result<Event, Infallible>>())
            .keep_alive(KeepAlive::new())
    };
    Router::new()
        .route("/items/{id}", handler(LOOKUP))
        .route("/reports/{id}", handler(REPORT))
        .route("/exports/{id}", handler(EXPORT))
        .route("/profiles/{id}", get(async || "no database"))
        .route("/events", get(events))
}

async fn serve(app: Router) -> Result<(SocketAddr, tokio::task::JoinSet<()>), BoxError> {
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await?;
    let (address, mut server) = (listener.local_addr()?, tokio::task::JoinSet::new());
    let listener = listener.tap_io(|tcp| drop(tcp.set_nodelay(true)));
    server.spawn(async { drop(axum::serve(listener, app).await) });
    Ok((address, server))
}

/// What one tenant does after the calm seconds.
#[derive(Clone, Copy, Debug)]
pub struct Flood {
    /// Whether it asks for exports in place of reports.
    pub is_of_exports: bool,
    /// As a multiple of what the database can do. Zero is no flood.
    pub load: f64,
    /// In seconds.
    pub patience: f64,
    pub length: f64,
}

/// What the clients got from the flood's fifth second on.
pub struct Outcome {
    pub lookups: Summary,
    pub profiles: Summary,
    /// The part of the pool's time that went into answers which their clients got.
    pub goodput: f64,
}

impl Flood {
    /// Serves the application on loopback, to quiet tenants and the flood.
    pub async fn run(self, app: Router) -> Result<Outcome, BoxError> {
        let ((server, _serving), end) = (serve(app).await?, CALM + self.length);
        let streams = open_streams(server, "/events", STREAMS).await?;
        if let Some(refused) = streams.iter().find(|stream| !stream.status().is_success()) {
            return Err(format!("a stream was refused with {}", refused.status()).into());
        }
        let quiet = |path, rate, patience| {
            Source { name: "quiet", tenants: 4, path, rate, patience, active: 0.0..end }.run(server)
        };
        let (path, work) =
            if self.is_of_exports { ("/exports", EXPORT) } else { ("/reports", REPORT) };
        let flood = Source {
            name: "noisy",
            tenants: 1,
            path,
            rate: self.load * CONNECTIONS as f64 / work,
            patience: self.patience,
            active: CALM..if self.load > 0.0 { end } else { CALM },
        };
        let (lookups, profiles, reports, exports, flood) = futures::try_join!(
            quiet("/items", 80.0, 1.0),
            quiet("/profiles", 40.0, 1.0),
            quiet("/reports", 2.0, 10.0),
            quiet("/exports", 0.3, 10.0),
            flood.run(server),
        )?;
        let judged: Range<f64> = CALM + UNJUDGED..end;
        let delivered =
            |(calls, work): (&[Call], f64)| answers_within(calls, judged.clone()) as f64 * work;
        let all = [(&*lookups, LOOKUP), (&reports, REPORT), (&exports, EXPORT), (&flood, work)];
        let pool_time = Duration::from_secs_f64(judged.end - judged.start) * CONNECTIONS as u32;
        Ok(Outcome {
            goodput: all.map(delivered).iter().sum::<f64>() / pool_time.as_secs_f64(),
            lookups: Summary::of(&lookups, judged.clone()),
            profiles: Summary::of(&profiles, judged),
        })
    }
}

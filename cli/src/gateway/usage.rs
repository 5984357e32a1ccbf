//! One line of JSON for each request. It has no key, no prompt and no other text of the client's.

use std::io::Write;
use std::pin::Pin;
use std::sync::mpsc::{SyncSender, sync_channel};
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant, SystemTime};

use axum::body::{Body, Bytes, HttpBody};
use axum::extract::{MatchedPath, Request, State};
use axum::middleware::Next;
use axum::response::Response;
use http::StatusCode;
use http_body::{Frame, SizeHint};
use serde_json::json;
use tower_fair_admission::Rejection;
use tower_fair_admission::llm::Usage;

use super::errors::Code;

/// So many lines may wait for the output. Further ones are counted and lost, so that a full pipe stops no request.
const BACKLOG: usize = 16_384;

#[derive(Clone)]
pub struct UsageLog(SyncSender<Message>);

enum Message {
    Line(String),
    Flush(SyncSender<()>),
}

impl UsageLog {
    pub fn new(mut output: impl Write + Send + 'static) -> Self {
        let (sender, messages) = sync_channel(BACKLOG);
        std::thread::spawn(move || {
            for message in messages {
                match message {
                    Message::Line(line) => {
                        _ = writeln!(output, "{line}").inspect_err(|_| count_lost())
                    }
                    Message::Flush(done) => _ = done.send(()),
                }
            }
        });
        Self(sender)
    }

    /// Blocks until the lines so far have been written, for a second at most.
    pub fn flush(&self) {
        let (done, flushed) = sync_channel(1);
        if self.0.try_send(Message::Flush(done)).is_ok() {
            _ = flushed.recv_timeout(Duration::from_secs(1));
        }
    }
}

fn count_lost() {
    metrics::counter!("gateway_usage_lines_lost_total").increment(1);
}

/// A request extension, where inner layers note what they learn.
pub type Notes = Arc<Mutex<Noted>>;

#[derive(Default)]
pub struct Noted {
    pub tenant: Option<String>,
    pub model: Option<String>,
    pub queued_at: Option<Instant>,
    pub waited: Option<Duration>,
}

/// It is written when it is dropped, however the request ends.
struct Line {
    log: UsageLog,
    route: Option<MatchedPath>,
    notes: Notes,
    usage: Usage,
    started: Instant,
    status: Option<StatusCode>,
    outcome: Option<&'static str>,
}

impl Drop for Line {
    fn drop(&mut self) {
        let (noted, millis) =
            (self.notes.lock().unwrap(), |time: Duration| time.as_millis() as u64);
        let waited = noted.waited.or(noted.queued_at.map(|at| at.elapsed()));
        let line = json!({
            "time": humantime::format_rfc3339_millis(SystemTime::now()).to_string(),
            "route": self.route.as_ref().map(MatchedPath::as_str),
            "tenant": noted.tenant,
            "model": noted.model,
            "input_tokens": self.usage.input_tokens(),
            "cached_input_tokens": self.usage.cached_input_tokens(),
            "output_tokens": self.usage.output_tokens(),
            "cost": self.usage.cost(),
            "wait_ms": millis(waited.unwrap_or_default()),
            "duration_ms": millis(self.started.elapsed()),
            "status": self.status.map(|status| status.as_u16()),
            "outcome": self.outcome.unwrap_or("cancelled"),
        });
        _ = self.log.0.try_send(Message::Line(line.to_string())).inspect_err(|_| count_lost());
    }
}

pub async fn record(State(log): State<UsageLog>, mut request: Request, next: Next) -> Response {
    let (notes, usage, route) =
        (Notes::default(), Usage::new(), request.extensions().get().cloned());
    request.extensions_mut().insert(notes.clone());
    request.extensions_mut().insert(usage.clone());
    let mut line =
        Line { log, route, notes, usage, started: Instant::now(), status: None, outcome: None };
    let response = next.run(request).await;

    let rejected = response.extensions().get::<Rejection>().map(|it| it.reason().as_str());
    let failed = (!response.status().is_success()).then_some("error");
    line.outcome = rejected.or(response.extensions().get().map(|&Code(code)| code)).or(failed);
    line.status = Some(response.status());
    response.map(|body| Body::new(Recorded { body, line }))
}

/// The body is declared first, because dropping it settles the usage that the line shows.
struct Recorded {
    body: Body,
    line: Line,
}

impl HttpBody for Recorded {
    type Data = Bytes;
    type Error = axum::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, axum::Error>>> {
        let frame = ready!(Pin::new(&mut self.body).poll_frame(cx));
        let ending = match frame {
            Some(Ok(_)) => self.body.is_end_stream().then_some("ok"),
            Some(Err(_)) => Some("broken_off"),
            None => Some("ok"),
        };
        self.line.outcome = self.line.outcome.or(ending);
        Poll::Ready(frame)
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}

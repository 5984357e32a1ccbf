//! A request's body on its way to the service.

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::{Context, Poll};

use axum::body::Bytes;
use http_body::{Frame, SizeHint};
use hyper::body::Incoming;

use super::activity::Activity;

pub struct Progress {
    pub activity: Activity,
    /// Whether the upload waits for the client, or has broken off.
    pub awaits_client: AtomicBool,
}

/// A request's body, if it has one, which reports how it moves.
pub struct Upload(pub Option<(Incoming, Arc<Progress>)>);

impl http_body::Body for Upload {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<hyper::Result<Frame<Bytes>>>> {
        let Some((body, progress)) = &mut self.0 else { return Poll::Ready(None) };
        let poll = Pin::new(body).poll_frame(cx);
        progress
            .awaits_client
            .store(matches!(poll, Poll::Pending | Poll::Ready(Some(Err(_)))), Relaxed);
        if poll.is_ready() {
            progress.activity.touch();
        }
        poll
    }

    fn is_end_stream(&self) -> bool {
        self.0.as_ref().is_none_or(|(body, _)| body.is_end_stream())
    }

    fn size_hint(&self) -> SizeHint {
        self.0.as_ref().map_or(SizeHint::with_exact(0), |(body, _)| body.size_hint())
    }
}

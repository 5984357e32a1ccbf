//! Passes an engine's response body on, with a limit on how long either side may be silent.

use std::time::Duration;

use axum::body::Body;
use http_body_util::{BodyExt, StreamBody};
use hyper::body::Incoming;
use tokio::sync::mpsc;
use tokio::time::timeout;
use tower::BoxError;

use super::replicas::Outcome;

#[derive(Clone, Copy)]
pub struct Patience {
    pub with_engine: Duration,
    pub with_client: Duration,
}

/// A task reads the engine, because hyper stops polling a body whose client has stopped reading,
/// and that would hold the replica's place for ever. `finish` is not called if the client gives up.
pub fn relay(
    mut body: Incoming,
    patience: Patience,
    finish: impl FnOnce(Outcome) + Send + 'static,
) -> Body {
    let (sender, mut frames) = mpsc::channel(2);
    tokio::spawn(async move {
        let Ok(last_word) = sender.reserve().await else { return };
        let cause: BoxError = loop {
            let frame = tokio::select! {
                biased;
                frame = timeout(patience.with_engine, body.frame()) => frame,
                () = sender.closed() => return,
            };
            let frame = match frame {
                Ok(Some(Ok(frame))) => frame,
                Ok(None) => return finish(Outcome::Served),
                Ok(Some(Err(error))) => break error.into(),
                Err(_) => break "the engine stopped sending".into(),
            };
            if sender.send_timeout(Ok(frame), patience.with_client).await.is_err() {
                return last_word.send(Err("the client stopped reading".into()));
            }
        };
        tracing::warn!(%cause, "a response broke off");
        finish(Outcome::Failed);
        last_word.send(Err(cause));
    });
    Body::new(StreamBody::new(futures::stream::poll_fn(move |cx| frames.poll_recv(cx))))
}

//! Passes an upstream's response on, with a limit on how long either side may be silent.

use std::pin::Pin;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use axum::body::{Body, Bytes};
use http::header::{
    CONNECTION, PROXY_AUTHENTICATE, PROXY_AUTHORIZATION, TE, TRANSFER_ENCODING, UPGRADE,
};
use http::{HeaderMap, HeaderName};
use http_body_util::{BodyExt, StreamBody};
use tokio::sync::mpsc;
use tokio::time::timeout;
use tower::BoxError;

#[derive(Clone, Copy)]
pub struct Patience {
    pub with_upstream: Duration,
    pub with_client: Duration,
}

/// How the upstream's body ended.
#[derive(Clone, Copy, PartialEq)]
pub enum Ending {
    Complete,
    Broken,
}

/// A task reads the upstream, because hyper stops polling a body whose client has stopped reading,
/// and that would hold the upstream and the slot for ever. `finish` is dropped uncalled if the client gives up.
pub fn relay<B>(
    mut body: B,
    patience: Patience,
    finish: impl FnOnce(Ending) + Send + 'static,
) -> Body
where
    B: http_body::Body<Data = Bytes, Error: Into<BoxError> + Send> + Send + Unpin + 'static,
{
    // Most responses arrive whole with their head, and need no task.
    let mut first = Pin::new(&mut body).poll_frame(&mut Context::from_waker(Waker::noop()));
    let whole = match &mut first {
        Poll::Ready(None) => Some(Bytes::new()),
        Poll::Ready(Some(Ok(frame))) if body.is_end_stream() => {
            frame.data_mut().map(std::mem::take)
        }
        _ => None,
    };
    if let Some(whole) = whole {
        finish(Ending::Complete);
        return whole.into();
    }
    let (sender, mut frames) = mpsc::channel(2);
    tokio::spawn(async move {
        let Ok(last_word) = sender.reserve().await else { return };
        let cause: BoxError = loop {
            let frame = match std::mem::replace(&mut first, Poll::Pending) {
                Poll::Ready(frame) => Ok(frame),
                Poll::Pending => tokio::select! {
                    biased;
                    frame = timeout(patience.with_upstream, body.frame()) => frame,
                    () = sender.closed() => return,
                },
            };
            let frame = match frame {
                Ok(Some(Ok(frame))) => frame,
                Ok(None) => return finish(Ending::Complete),
                Ok(Some(Err(error))) => break error.into(),
                Err(_) => break "the upstream stopped sending".into(),
            };
            if sender.send_timeout(Ok(frame), patience.with_client).await.is_err() {
                return last_word.send(Err("the client stopped reading".into()));
            }
        };
        tracing::warn!(%cause, "a response broke off");
        finish(Ending::Broken);
        last_word.send(Err(cause));
    });
    Body::new(StreamBody::new(futures::stream::poll_fn(move |cx| frames.poll_recv(cx))))
}

/// The items of a header that is a list.
pub fn items<'a>(
    headers: &'a HeaderMap,
    name: &HeaderName,
) -> impl Iterator<Item = &'a [u8]> + use<'a> {
    let lines = headers.get_all(name).into_iter();
    lines.flat_map(|line| line.as_bytes().split(|&byte| byte == b',')).map(<[u8]>::trim_ascii)
}

/// Removes the headers that describe one connection (RFC 9110, section 7.6.1).
pub fn remove_hop_headers(headers: &mut HeaderMap) {
    static ALWAYS: [HeaderName; 6] =
        [CONNECTION, PROXY_AUTHENTICATE, PROXY_AUTHORIZATION, TE, TRANSFER_ENCODING, UPGRADE];
    let is_hop = |name: &&HeaderName| {
        ALWAYS.contains(name) || matches!(name.as_str(), "keep-alive" | "proxy-connection")
    };
    let listed = items(headers, &CONNECTION).filter_map(|name| HeaderName::from_bytes(name).ok());
    for name in Vec::from_iter(headers.keys().filter(is_hop).cloned().chain(listed)) {
        headers.remove(name);
    }
}

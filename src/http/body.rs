//! The response body that holds the slot.

use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use http::StatusCode;
use http_body::{Body, Frame, SizeHint};
use pin_project_lite::pin_project;
use tower::BoxError;

use super::ResponseKind;
use super::pushback::{Pausing, report_pushback};
use crate::admission::{Permit, Progress, within};

/// What a gRPC status in the trailers is read for.
#[derive(Clone, Copy, Default)]
pub(super) struct TrailerUse {
    pub(super) classifies: bool,
    pub(super) pushback: Option<Pausing>,
}

pin_project! {
    /// The response body of [`HttpAdmission`](super::HttpAdmission): the inner service's, passed
    /// on unchanged, or a rejection's. It frees the slot when it ends, fails or is dropped.
    /// If the slot is taken back, it fails with the [`Rejection`](crate::Rejection).
    pub struct ResponseBody<B> {
        #[pin]
        kind: Kind<B>,
    }
}

pin_project! {
    #[project = KindProjection]
    enum Kind<B> {
        Inner { #[pin] body: B, permit: Option<Permit>, has_waker: bool, trailer_use: TrailerUse },
        Fixed { data: Bytes },
    }
}

impl<B> ResponseBody<B> {
    pub(super) fn inner(body: B, permit: Option<Permit>, trailer_use: TrailerUse) -> Self {
        Self { kind: Kind::Inner { body, permit, has_waker: false, trailer_use } }
    }

    #[cfg(feature = "llm")]
    pub(crate) fn unheld(body: B) -> Self {
        Self::inner(body, None, TrailerUse::default())
    }

    pub(crate) fn fixed(data: Bytes) -> Self {
        Self { kind: Kind::Fixed { data } }
    }
}

/// An empty body, for outer layers that make responses of their own.
impl<B> Default for ResponseBody<B> {
    fn default() -> Self {
        Self::fixed(Bytes::new())
    }
}

impl<B: Body<Data = Bytes, Error: Into<BoxError>>> Body for ResponseBody<B> {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        let mut kind = self.project().kind;
        match kind.as_mut().project() {
            KindProjection::Inner { mut body, permit, has_waker, trailer_use } => {
                let poll = match permit {
                    Some(permit) => within(permit, || body.as_mut().poll_frame(cx)),
                    None => body.as_mut().poll_frame(cx),
                };
                // A consumer need not poll again after trailers, or once `is_end_stream` is true.
                let goes_on = matches!(&poll, Poll::Ready(Some(Ok(frame))) if frame.is_data())
                    && !body.is_end_stream();
                // Each poll takes the partition's lock at most once, and most polls not at all.
                let revocation = permit.as_ref().and_then(|permit| {
                    let must_look = match &poll {
                        // An idle timeout may be turned on later, and must then be able to wake the body.
                        Poll::Pending => {
                            !std::mem::replace(has_waker, true) || permit.may_be_revoked()
                        }
                        Poll::Ready(_) if goes_on => !permit.advance(Progress::Frame),
                        Poll::Ready(_) => permit.may_be_revoked(),
                    };
                    must_look.then(|| permit.revocation(poll.is_pending().then_some(cx.waker())))?
                });
                if let Some(rejection) = revocation {
                    kind.set(Kind::Fixed { data: Bytes::new() });
                    return Poll::Ready(Some(Err(rejection)));
                }
                let frame = ready!(poll);
                if let Some(mut ended) = permit.take_if(|_| !goes_on) {
                    let trailers = frame.iter().flatten().find_map(Frame::trailers_ref);
                    if let Some((upstream, trailers)) = trailer_use.pushback.zip(trailers) {
                        report_pushback(&ended, upstream, StatusCode::OK, trailers);
                    }
                    let kind = trailers.map(|trailers| ResponseKind::of(StatusCode::OK, trailers));
                    if let Some(ending) =
                        kind.and_then(ResponseKind::ending).filter(|_| trailer_use.classifies)
                    {
                        ended.classify(ending, true);
                    }
                    if matches!(frame, Some(Err(_))) { ended.fail() } else { ended.finish() }
                }
                Poll::Ready(frame.map(|frame| frame.map_err(Into::into)))
            }
            KindProjection::Fixed { data } => {
                Poll::Ready((!data.is_empty()).then(|| Ok(Frame::data(std::mem::take(data)))))
            }
        }
    }

    fn is_end_stream(&self) -> bool {
        match &self.kind {
            Kind::Inner { body, .. } => body.is_end_stream(),
            Kind::Fixed { data } => data.is_empty(),
        }
    }

    fn size_hint(&self) -> SizeHint {
        match &self.kind {
            Kind::Inner { body, .. } => body.size_hint(),
            Kind::Fixed { data } => SizeHint::with_exact(data.len() as u64),
        }
    }
}

impl<B> fmt::Debug for ResponseBody<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ResponseBody").finish_non_exhaustive()
    }
}

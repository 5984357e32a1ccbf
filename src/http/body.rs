//! The response body that holds the slot.

use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use http_body::{Body, Frame, SizeHint};
use pin_project_lite::pin_project;
use tower::BoxError;

use crate::admission::Permit;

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
        Inner { #[pin] body: B, permit: Option<Permit> },
        Fixed { data: Bytes },
    }
}

impl<B> ResponseBody<B> {
    pub(crate) fn inner(body: B, permit: Option<Permit>) -> Self {
        Self { kind: Kind::Inner { body, permit } }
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
            KindProjection::Inner { mut body, permit } => {
                if let Some(Poll::Ready(rejection)) =
                    permit.as_mut().map(|permit| permit.poll_revoked(cx.waker()))
                {
                    kind.set(Kind::Fixed { data: Bytes::new() });
                    return Poll::Ready(Some(Err(rejection.into())));
                }
                let frame = ready!(body.as_mut().poll_frame(cx));
                // A consumer need not poll again after trailers, or once `is_end_stream` is true.
                let more_to_come =
                    matches!(&frame, Some(Ok(frame)) if frame.is_data()) && !body.is_end_stream();
                match permit.take_if(|_| !more_to_come) {
                    Some(mut ended) if !matches!(frame, Some(Err(_))) => ended.finish(),
                    Some(_failed) => {}
                    None => permit.iter().for_each(Permit::progress),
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

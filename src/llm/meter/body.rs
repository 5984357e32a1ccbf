//! The response body that charges for what passes through it.

use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use http_body::{Body, Frame, SizeHint};
use pin_project_lite::pin_project;

use super::account::Account;

pin_project! {
    /// The response body of [`MeterService`](super::MeterService): the inner service's, passed on
    /// unchanged. It settles the request when it ends, fails or is dropped.
    pub struct MeteredBody<B> {
        #[pin]
        body: B,
        account: Option<Box<Account>>,
    }
}

impl<B> MeteredBody<B> {
    pub(super) fn new(body: B, account: Option<Box<Account>>) -> Self {
        Self { body, account }
    }
}

impl<B: Body<Data = Bytes>> Body for MeteredBody<B> {
    type Data = Bytes;
    type Error = B::Error;

    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, B::Error>>> {
        let mut this = self.project();
        let frame = ready!(this.body.as_mut().poll_frame(cx));
        let data = frame.as_ref().and_then(|frame| frame.as_ref().ok()?.data_ref());
        if let (Some(account), Some(data)) = (&mut *this.account, data) {
            account.read(data);
        }
        // The admission layer frees the slot with the last frame, and then it is too late.
        if data.is_none() || this.body.is_end_stream() {
            this.account.take().into_iter().for_each(Account::close);
        }
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}

impl<B> fmt::Debug for MeteredBody<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("MeteredBody").finish_non_exhaustive()
    }
}

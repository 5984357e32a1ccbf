//! The response body that charges for what passes through it.

use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use http_body::{Body, Frame, SizeHint};
use pin_project_lite::pin_project;

use super::reader::{Reader, Unreadable};
use crate::admission::Meter;
use crate::llm::cost::Prices;
use crate::telemetry;

/// Settles when it is dropped.
pub(super) struct Account {
    meter: Meter,
    prices: Prices,
    /// `None` only while it is dropped.
    reader: Option<Reader>,
    metered: u64,
}

impl Account {
    pub(super) fn new(meter: Meter, prices: Prices, reader: Reader) -> Box<Self> {
        Box::new(Self { meter, prices, reader: Some(reader), metered: 0 })
    }

    fn read(&mut self, bytes: &[u8]) {
        let Some(reader) = &mut self.reader else { return };
        reader.feed(bytes);
        let cost = reader.so_far().map_or(0, |tokens| self.prices.cost(tokens));
        if cost > self.metered {
            self.meter.add(cost - std::mem::replace(&mut self.metered, cost));
        }
    }
}

impl Drop for Account {
    fn drop(&mut self) {
        match self.reader.take().map(Reader::finish) {
            Some(Ok(tokens)) => self.meter.settle(self.prices.cost(tokens)),
            Some(Err(Unreadable(cause))) => telemetry::llm::count_unreadable(cause),
            None => {}
        }
    }
}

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
            *this.account = None;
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

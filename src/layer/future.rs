//! The future of `FairAdmission`.

use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use pin_project_lite::pin_project;
use tower::{BoxError, Service};

use super::OnResult;
use super::call::{Call, Failure, Served};

pin_project! {
    /// The response future of [`FairAdmission`](super::FairAdmission).
    ///
    /// # Cancel safety
    ///
    /// Dropping it at any point gives up its place or its slot. If the inner service had not been
    /// called yet, the request is refunded.
    #[must_use = "dropping it gives up its place in the queue"]
    pub struct ResponseFuture<S: Service<Request>, Request, H = ()> {
        #[pin]
        call: Call<S, Request, H>,
    }
}

impl<S: Service<Request>, Request, H> ResponseFuture<S, Request, H> {
    pub(super) fn new(call: Call<S, Request, H>) -> Self {
        Self { call }
    }
}

impl<S, Request, H> Future for ResponseFuture<S, Request, H>
where
    S: Service<Request>,
    S::Error: Into<BoxError>,
    H: OnResult<S::Response, S::Error>,
{
    type Output = Result<S::Response, BoxError>;

    #[inline]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        Poll::Ready(match ready!(self.project().call.poll(cx, |_, _| {})) {
            Ok(Served { response, permit }) => {
                permit.finish();
                Ok(response)
            }
            Err(Failure::Rejected(rejection)) => Err(rejection),
            Err(Failure::Inner(error)) => Err(error.into()),
        })
    }
}

impl<S: Service<Request>, Request, H> fmt::Debug for ResponseFuture<S, Request, H> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ResponseFuture").finish_non_exhaustive()
    }
}

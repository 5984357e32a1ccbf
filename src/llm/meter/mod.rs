//! The layer that charges for what a response used.

mod account;
mod body;
mod facts;
mod json;
mod reader;
mod sse;

use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use http::header::ACCEPT_ENCODING;
use http::{HeaderValue, Request, Response};
use pin_project_lite::pin_project;
use tower::Service;
use tower_layer::Layer;

use self::account::Account;
pub use self::body::MeteredBody;
use crate::telemetry;

/// Watches each response as it passes, charges a stream while it runs, and settles from the usage
/// that the engine reports. See [`llm`](super) for where it goes.
///
/// It reads OpenAI's chat, completions, embeddings and Responses, and Anthropic's Messages, streamed or
/// not. It holds back and changes no byte, and keeps none.
///
/// | The response | The request costs |
/// |---|---|
/// | reports usage | that |
/// | is a stream without usage, finished or cut | its input, and the output that was counted |
/// | has an error status | its input |
/// | cannot be read | its estimate |
/// | never comes, or is given up and is no stream | its input, and all that the engine [could have generated](super::EstimateLayer::max_output_tokens_per_second) in the time |
///
/// It sets the request's `Accept-Encoding` to `identity`, or a client could hide its usage. Put any
/// compression outside it.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
#[must_use]
pub struct MeterLayer;

impl MeterLayer {
    /// The layer. It takes its prices from each request's [`Estimate`](super::Estimate).
    pub fn new() -> Self {
        Self
    }
}

impl<S> Layer<S> for MeterLayer {
    type Service = MeterService<S>;

    fn layer(&self, inner: S) -> Self::Service {
        MeterService { inner }
    }
}

/// The service that [`MeterLayer`] makes.
#[derive(Clone, Debug)]
pub struct MeterService<S> {
    inner: S,
}

impl<S> MeterService<S> {
    crate::layer::inner_accessors!();
}

impl<S, RequestBody, InnerBody> Service<Request<RequestBody>> for MeterService<S>
where
    S: Service<Request<RequestBody>, Response = Response<InnerBody>>,
{
    type Response = Response<MeteredBody<InnerBody>>;
    type Error = S::Error;
    type Future = MeterFuture<S::Future>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.inner.poll_ready(cx)
    }

    fn call(&mut self, mut request: Request<RequestBody>) -> Self::Future {
        request.headers_mut().insert(ACCEPT_ENCODING, HeaderValue::from_static("identity"));
        let account = Account::open(request.extensions());
        if account.is_none() {
            telemetry::llm::note_missing_meter();
        }
        MeterFuture { inner: self.inner.call(request), account }
    }
}

pin_project! {
    /// The response future of [`MeterService`].
    ///
    /// # Cancel safety
    ///
    /// Dropping it drops the inner future, and charges for what the engine could have done by then.
    #[must_use = "futures do nothing unless polled"]
    pub struct MeterFuture<F> {
        #[pin]
        inner: F,
        account: Option<Box<Account>>,
    }
}

impl<F: Future<Output = Result<Response<B>, E>>, B, E> Future for MeterFuture<F> {
    type Output = Result<Response<MeteredBody<B>>, E>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let this = self.project();
        // After an error the account is settled only with this future, so that a hook can still refund it.
        let response = ready!(this.inner.poll(cx))?;
        let mut account = this.account.take();
        account.iter_mut().for_each(|account| account.begin(&response));
        Poll::Ready(Ok(response.map(|body| MeteredBody::new(body, account))))
    }
}

impl<F> fmt::Debug for MeterFuture<F> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("MeterFuture").finish_non_exhaustive()
    }
}

//! The layer that charges for what a response used.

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

use self::body::Account;
pub use self::body::MeteredBody;
use self::reader::Reader;
use super::Estimate;
use super::cost::{Input, Prices};
use crate::admission::Meter;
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
/// | cannot be read, or never comes | its estimate |
///
/// It sets the request's `Accept-Encoding` to `identity`, or a client could hide its usage. Put any
/// compression outside it.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
#[must_use]
pub struct MeterLayer;

impl MeterLayer {
    /// The layer. It takes its prices from each request's [`Estimate`].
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
        let meter = request.extensions().get::<Meter>().cloned();
        if meter.is_none() {
            telemetry::llm::note_missing_meter();
        }
        let estimate = request.extensions().get::<Estimate>();
        let (prices, input) = estimate
            .map_or((Prices::ONE, Input::default()), |estimate| (estimate.prices, estimate.input));
        MeterFuture { inner: self.inner.call(request), meter, prices, input }
    }
}

pin_project! {
    /// The response future of [`MeterService`].
    ///
    /// # Cancel safety
    ///
    /// Dropping it drops the inner future, and the request keeps its estimate.
    #[must_use = "futures do nothing unless polled"]
    pub struct MeterFuture<F> {
        #[pin]
        inner: F,
        meter: Option<Meter>,
        prices: Prices,
        input: Input,
    }
}

impl<F: Future<Output = Result<Response<B>, E>>, B, E> Future for MeterFuture<F> {
    type Output = Result<Response<MeteredBody<B>>, E>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let this = self.project();
        let response = ready!(this.inner.poll(cx))?;
        let reader = Reader::new(&response, *this.input);
        let account = this.meter.take().map(|meter| Account::new(meter, *this.prices, reader));
        Poll::Ready(Ok(response.map(|body| MeteredBody::new(body, account))))
    }
}

impl<F> fmt::Debug for MeterFuture<F> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("MeterFuture").finish_non_exhaustive()
    }
}

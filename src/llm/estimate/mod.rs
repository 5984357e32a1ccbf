//! The layer that reads a request and completes its ticket.

mod buffer;
mod declared;
mod future;

use std::fmt;
use std::sync::Arc;
use std::task::{Context, Poll};

use http::request::Parts;
use http::{Method, Request, Response};
use http_body::Body;
use tower::Service;
use tower_layer::Layer;

pub use self::buffer::BufferedBody;
use self::buffer::{Ledger, SizeLimits};
use self::declared::Declared;
pub use self::future::EstimateFuture;
use super::cost::{Estimate, Input, Prices, tokens_in};
use super::error::Refusal;
use crate::http::ResponseBody;
use crate::ticket::Ticket;

type Route = dyn Fn(&str, Ticket) -> Option<Ticket> + Send + Sync;

/// Reads each request's JSON, and completes the [`Ticket`] in its extensions with the model's place
/// and a provisional cost. See [`llm`](super) for where it goes.
///
/// The cost is the body's size at four bytes a token, plus the expected output. A request without a
/// body passes as it is, unless it is a `POST`. The layer itself answers, in OpenAI's error shape:
///
/// | Status | When |
/// |---|---|
/// | 400 | The body is not a JSON object with one `model` |
/// | 401 | There is no ticket. The body is not read |
/// | 404 | The model is unknown |
/// | 413 | The body is, or says that it will be, over [`max_body_bytes`](Self::max_body_bytes) |
/// | 429 | The tenant has had its part of [`max_buffered_bytes`](Self::max_buffered_bytes) |
#[derive(Clone)]
#[must_use]
pub struct EstimateLayer {
    route: Arc<Route>,
    prices: Prices,
    expected_output_tokens: u64,
    max_estimated_output_tokens: u64,
    limits: SizeLimits,
    ledger: Ledger,
}

impl EstimateLayer {
    /// `route` gets the model's name and the ticket, and gives the ticket its partition or profile.
    /// It returns `None` for a model that does not exist, or not for this tenant.
    ///
    /// ```
    /// use tower_fair_admission::llm::EstimateLayer;
    ///
    /// let layer = EstimateLayer::new(|model, ticket| match model {
    ///     "llama-70b" => Some(ticket.partition("large")),
    ///     "llama-8b" | "qwen-7b" => Some(ticket.partition("small").profile(model)),
    ///     _ => None,
    /// })
    /// .output_price(4);
    /// ```
    pub fn new(route: impl Fn(&str, Ticket) -> Option<Ticket> + Send + Sync + 'static) -> Self {
        Self {
            route: Arc::new(route),
            prices: Prices::ONE,
            expected_output_tokens: 256,
            max_estimated_output_tokens: 65_536,
            limits: SizeLimits { body: 32 << 20, total: 512 << 20 },
            ledger: Ledger::default(),
        }
    }

    /// Sets the cost of one input token. The default is 1.
    pub fn input_price(mut self, cost: u64) -> Self {
        self.prices.input = cost;
        self
    }

    /// Sets the cost of one output token. The default is 1.
    pub fn output_price(mut self, cost: u64) -> Self {
        self.prices.output = cost;
        self
    }

    /// Sets the output that is expected of each choice. A larger `max_tokens`, under any of its
    /// names, raises that; nothing lowers it. The default is 256.
    pub fn expected_output_tokens(mut self, tokens: u64) -> Self {
        self.expected_output_tokens = tokens;
        self
    }

    /// Sets the most output that one request is estimated at. The estimate stands if the client hangs up
    /// before the response, and a boundless one would put its whole group in debt. The default is 65,536.
    pub fn max_estimated_output_tokens(mut self, tokens: u64) -> Self {
        self.max_estimated_output_tokens = tokens;
        self
    }

    /// Sets the largest body. The default is 32 MiB.
    pub fn max_body_bytes(mut self, bytes: usize) -> Self {
        self.limits.body = bytes;
        self
    }

    /// Sets the memory for all bodies together, over every clone of this layer, from when they are
    /// read until the inner service drops them. One tenant can fill about half. The default is 512 MiB.
    pub fn max_buffered_bytes(mut self, bytes: usize) -> Self {
        self.limits.total = bytes;
        self
    }

    fn complete_ticket(&self, head: &mut Parts, body: &[u8]) -> Result<(), Refusal> {
        if body.is_empty() && head.method != Method::POST {
            return Ok(());
        }
        let declared = Declared::parse(body)?;
        let ticket =
            head.extensions.remove().and_then(|ticket| (self.route)(&declared.model, ticket));
        let Some(ticket) = ticket else { return Err(Refusal::UnknownModel(declared.model.into())) };
        let most = self.max_estimated_output_tokens.max(self.expected_output_tokens);
        let estimate = Estimate {
            input: Input { tokens: tokens_in(body.len() as u64), is_batch: declared.prompts() > 1 },
            output_tokens: declared.output_tokens(self.expected_output_tokens).min(most),
            model: declared.model.into(),
            prices: self.prices,
        };
        head.extensions.insert(ticket.cost(estimate.cost()));
        head.extensions.insert(estimate);
        Ok(())
    }
}

impl<S> Layer<S> for EstimateLayer {
    type Service = EstimateService<S>;

    fn layer(&self, inner: S) -> Self::Service {
        EstimateService { inner, layer: self.clone() }
    }
}

impl fmt::Debug for EstimateLayer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("EstimateLayer")
            .field("prices", &self.prices)
            .field("expected_output_tokens", &self.expected_output_tokens)
            .field("limits", &self.limits)
            .finish_non_exhaustive()
    }
}

/// The service that [`EstimateLayer`] makes.
#[derive(Clone, Debug)]
pub struct EstimateService<S> {
    inner: S,
    layer: EstimateLayer,
}

impl<S> EstimateService<S> {
    crate::layer::inner_accessors!();
}

impl<S, RequestBody, InnerBody> Service<Request<RequestBody>> for EstimateService<S>
where
    S: Service<Request<BufferedBody>, Response = Response<InnerBody>> + Clone,
    RequestBody: Body,
{
    type Response = Response<ResponseBody<InnerBody>>;
    type Error = S::Error;
    type Future = EstimateFuture<S, RequestBody>;

    /// Always ready: a slow upload must hold nothing of the inner service's.
    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<RequestBody>) -> Self::Future {
        EstimateFuture::new(self.layer.clone(), self.inner.clone(), request)
    }
}

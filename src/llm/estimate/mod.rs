//! The layer that reads a request and completes its ticket.

mod buffer;
mod declared;
mod endpoint;
mod future;
mod media;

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
use self::endpoint::Endpoint;
pub use self::future::EstimateFuture;
use self::media::MediaTokens;
use super::cost::{Estimate, Input, Output, Prices, tokens_in};
use super::error::Refusal;
use crate::http::{BodyIsRead, ResponseBody};
use crate::ticket::Ticket;

/// Counting tokens costs one part in so many of reading them. It is not free, or a flood of counts
/// would always go first.
const TOKEN_COUNT_DISCOUNT: u64 = 100;

type Route = dyn Fn(&str, Ticket) -> Option<Ticket> + Send + Sync;

/// Reads each request's JSON, and completes the [`Ticket`] in its extensions with the model's place
/// and a provisional cost. See [`llm`](super) for where it goes.
///
/// The cost is the body's text at four bytes a token, plus its images, audio and files, plus the expected
/// output. Embeddings and reranking have no output, and counting tokens costs a hundredth of the input.
///
/// A request without a body passes as it is, unless it is a `POST`. The layer itself answers, in OpenAI's error shape:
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
    max_output_tokens_per_second: u64,
    media: MediaTokens,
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
            max_output_tokens_per_second: 1000,
            media: MediaTokens { per_image: 765, per_audio_mib: 800, per_file_mib: 4000 },
            limits: SizeLimits { body: 32 << 20, total: 512 << 20 },
            ledger: Ledger::default(),
        }
    }

    /// Sets the cost of one input token. The default is 1.
    pub fn input_price(mut self, cost: u64) -> Self {
        self.prices.input = cost;
        self
    }

    /// Sets the cost of one input token that the engine reports as read from its cache. The default is the
    /// [input price](Self::input_price). Prices are whole numbers, so scale them all for a fraction.
    pub fn cached_input_price(mut self, cost: u64) -> Self {
        self.prices.cached = Some(cost);
        self
    }

    /// Sets the input tokens that an image is estimated at, whatever its size. The default is 765.
    pub fn image_tokens(mut self, tokens: u64) -> Self {
        self.media.per_image = tokens;
        self
    }

    /// Sets the input tokens that each started MiB of audio is estimated at. The default is 800.
    pub fn audio_tokens_per_mib(mut self, tokens: u64) -> Self {
        self.media.per_audio_mib = tokens;
        self
    }

    /// Sets the input tokens that each started MiB of a file or a video is estimated at. A text file
    /// counts as text. The default is 4,000.
    pub fn file_tokens_per_mib(mut self, tokens: u64) -> Self {
        self.media.per_file_mib = tokens;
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

    /// Sets the fastest that an engine generates for one choice. A client that hangs up before the response
    /// pays for this rate over the time that its request ran, up to the request's `max_tokens`. The default is 1,000.
    pub fn max_output_tokens_per_second(mut self, tokens: u64) -> Self {
        self.max_output_tokens_per_second = tokens;
        self
    }

    /// Sets the most output that one request is estimated at, or charged for hanging up. Without a bound,
    /// one request could put its whole group in debt. The default is 65,536.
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
        head.extensions.insert(BodyIsRead);
        if body.is_empty() && head.method != Method::POST {
            return Ok(());
        }
        let declared = Declared::parse(body)?;
        let ticket =
            head.extensions.remove().and_then(|ticket| (self.route)(&declared.model, ticket));
        let Some(ticket) = ticket else { return Err(Refusal::UnknownModel(declared.model.into())) };
        let endpoint = Endpoint::of(head.uri.path());
        let estimate = Estimate {
            input: self.input(&declared, endpoint, body.len() as u64),
            output: self.output(&declared, endpoint),
            model: declared.model.into(),
            prices: self.prices,
        };
        head.extensions.insert(ticket.cost(estimate.cost()));
        head.extensions.insert(estimate);
        Ok(())
    }

    fn input(&self, declared: &Declared<'_>, endpoint: Endpoint, body_bytes: u64) -> Input {
        let media = declared.media(self.media);
        let tokens = tokens_in(body_bytes - media.bytes).saturating_add(media.tokens);
        let divisor = if endpoint == Endpoint::TokenCount { TOKEN_COUNT_DISCOUNT } else { 1 };
        Input { tokens: tokens.div_ceil(divisor), is_batch: declared.prompts() > 1 }
    }

    /// A declaration can only raise the expected output.
    fn output(&self, declared: &Declared<'_>, endpoint: Endpoint) -> Output {
        if matches!(endpoint, Endpoint::InputOnly | Endpoint::TokenCount) {
            return Output::default();
        }
        let sequences = declared.choices().saturating_mul(declared.prompts());
        let limit = self.max_estimated_output_tokens.max(self.expected_output_tokens);
        let each = declared.largest_bound().max(self.expected_output_tokens);
        let expected = each.saturating_mul(sequences).min(limit);
        Output {
            expected,
            most: if declared.is_bounded(endpoint) { expected } else { limit },
            per_second: self.max_output_tokens_per_second.saturating_mul(sequences),
        }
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

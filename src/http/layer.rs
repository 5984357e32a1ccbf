//! The HTTP form of the layer, and its options.

use std::fmt;
use std::sync::Arc;

use bytes::Bytes;
use http::{HeaderMap, HeaderName, Response, StatusCode};
use tower_layer::Layer;

use super::pushback::Pausing;
use super::quota::{self, WriteQuotas};
use super::{HttpAdmission, ResponseKind};
use crate::admission::{Admission, Meter};
use crate::layer::FairAdmissionLayer;
use crate::rejection::Rejection;
use crate::scheduler::Upstream;

impl<E: Clone, H: Clone> FairAdmissionLayer<E, H> {
    /// The form of this layer for axum, tonic and hyper. Needs the `http` feature.
    pub fn http(&self) -> HttpAdmissionLayer<E, H> {
        HttpAdmissionLayer { layer: self.clone(), options: None }
    }
}

/// Admits HTTP and gRPC requests fairly. Made by [`FairAdmissionLayer::http`].
///
/// A request holds its slot until its response body ends, fails or is dropped, and finds its
/// [`Meter`] in its extensions. The inner service's error type is kept, because a
/// rejection is a response, with the [`Rejection`] in its extensions:
///
/// | [`Reason`](crate::Reason) | HTTP | gRPC |
/// |---|---|---|
/// | `TenantQueueFull`, `QueueFull`, `Displaced`, `RateLimited` | 429 | `RESOURCE_EXHAUSTED` |
/// | `TimedOut` | 503 | `UNAVAILABLE`, or `DEADLINE_EXCEEDED` after the client's `grpc-timeout` |
/// | `Closed`, `Preempted` | 503 | `UNAVAILABLE` |
/// | `Refused`, `Blocked` | 403 | `PERMISSION_DENIED` |
/// | `UnknownPartition` | 400 | `INVALID_ARGUMENT` |
///
/// The body is `application/problem+json`, and its `code` is [`Reason::as_str`](crate::Reason::as_str).
/// A Connect request gets gRPC's code in Connect's form.
/// Where a retry can help there is a `Retry-After` or `grpc-retry-pushback-ms` header.
/// A `grpc-timeout`, `connect-timeout-ms` or `x-envoy-expected-rq-timeout-ms` header bounds the wait, as
/// [`Ticket::timeout`](crate::Ticket::timeout) does, and the inner service gets it less the time in the queue.
/// `Idle` comes only after the response has begun, so it is an error of the body.
///
/// ```
/// use axum::{Router, http::HeaderName, routing::get};
/// use tower_fair_admission::{Admission, FairAdmissionLayer, HeaderExtractor, Policy};
///
/// let admission = Admission::new(Policy::builder().capacity(64).build()?);
/// let tenants = HeaderExtractor::new(HeaderName::from_static("x-tenant"));
/// let app: Router = Router::new()
///     .route("/", get(async || "hello"))
///     .layer(FairAdmissionLayer::new(admission, tenants).http());
/// # Ok::<(), tower_fair_admission::PolicyError>(())
/// ```
///
/// Under tonic, a closure's parameter is `&http::Request<tonic::body::Body>`. A service's own interceptor
/// runs inside this layer, so authenticate in a layer that is added before it.
#[derive(Clone)]
#[must_use = "`.http()` makes a new layer, and leaves the plain one as it is"]
pub struct HttpAdmissionLayer<E, H = ()> {
    pub(super) layer: FairAdmissionLayer<E, H>,
    /// `None` until one is set, which spares each request a reference count.
    pub(super) options: Option<Arc<Options>>,
}

type Responder = dyn Fn(&Rejection, Response<Bytes>) -> Response<Bytes> + Send + Sync;
type Classifier = dyn Fn(StatusCode, &HeaderMap) -> ResponseKind + Send + Sync;

#[derive(Clone, Default)]
pub(super) struct Options {
    pub(super) classifier: Option<Arc<Classifier>>,
    pub(super) refund_header: Option<HeaderName>,
    pub(super) responder: Option<Arc<Responder>>,
    pub(super) server_timing: bool,
    pub(super) pushback: Option<Upstream>,
    pub(super) propagates: bool,
    /// The admission is there to look up the rates of a rejected request's tenant.
    pub(super) quotas: Option<(Admission, Vec<WriteQuotas>)>,
}

impl Options {
    pub(super) fn pushback(&self) -> Option<Pausing> {
        match self.pushback {
            None | Some(Upstream::Shared) if self.propagates => Some(Pausing::ByStatus),
            upstream => upstream.map(Pausing::Always),
        }
    }
}

impl<E> HttpAdmissionLayer<E> {
    /// As [`FairAdmissionLayer::on_result`]. The hook sees the response's head.
    ///
    /// ```
    /// # use tower_fair_admission::{Admission, ExtensionExtractor, FairAdmissionLayer, Policy};
    /// use axum::{Router, response::Response, routing::get};
    ///
    /// # let admission = Admission::new(Policy::builder().capacity(8).build().unwrap());
    /// # let layer = FairAdmissionLayer::new(admission, ExtensionExtractor::new());
    /// let layer = layer.http().on_result(|result: &Result<Response, _>, meter| {
    ///     if result.as_ref().is_ok_and(|response| response.status() == 504) {
    ///         meter.overloaded();
    ///     }
    /// });
    /// let app: Router = Router::new().route("/", get(async || "hello")).layer(layer);
    /// ```
    pub fn on_result<Response, Error, H: Fn(&Result<Response, Error>, &Meter)>(
        self,
        hook: H,
    ) -> HttpAdmissionLayer<E, H> {
        HttpAdmissionLayer { layer: self.layer.on_result(hook), options: self.options }
    }
}

impl<E, H> HttpAdmissionLayer<E, H> {
    /// Names a response header that works as [`Refund`] does, for inner code that can only set
    /// headers, such as a proxied upstream.
    ///
    /// It is removed from the response, and from the request too, so that a client cannot have it
    /// echoed back.
    pub fn refund_header(mut self, name: HeaderName) -> Self {
        self.options().refund_header = Some(name);
        self
    }

    /// Changes or replaces the response to a rejected request. `respond` gets the one that would
    /// have been sent. Rejected gRPC requests keep their status.
    ///
    /// ```
    /// # use tower_fair_admission::{Admission, ExtensionExtractor, FairAdmissionLayer, Policy};
    /// # let admission = Admission::new(Policy::builder().capacity(8).build().unwrap());
    /// # let layer = FairAdmissionLayer::new(admission, ExtensionExtractor::new());
    /// let layer = layer.http().on_rejection(|rejection, response| {
    ///     response.map(|_| format!(r#"{{"error":"{}"}}"#, rejection.reason().as_str()).into())
    /// });
    /// ```
    pub fn on_rejection<F>(mut self, respond: F) -> Self
    where
        F: Fn(&Rejection, Response<Bytes>) -> Response<Bytes> + Send + Sync + 'static,
    {
        self.options().responder = Some(Arc::new(respond));
        self
    }

    /// Decides what each response's status and headers tell the partition's controller. Without this,
    /// [`ResponseKind::of`] decides under [`adaptive`](crate::PolicyBuilder::adaptive), and every response is
    /// an answer otherwise.
    ///
    /// ```
    /// # use tower_fair_admission::{Admission, ExtensionExtractor, FairAdmissionLayer};
    /// use tower_fair_admission::ResponseKind;
    ///
    /// # let layer = FairAdmissionLayer::new(Admission::auto(), ExtensionExtractor::new());
    /// let layer = layer.http().classify(|status, headers| match status.as_u16() {
    ///     502 => ResponseKind::Overload,
    ///     _ => ResponseKind::of(status, headers),
    /// });
    /// ```
    pub fn classify<F>(mut self, classify: F) -> Self
    where
        F: Fn(StatusCode, &HeaderMap) -> ResponseKind + Send + Sync + 'static,
    {
        self.options().classifier = Some(Arc::new(classify));
        self
    }

    /// Adds the request's time in the queue to each response, as `Server-Timing: queue;dur=12.5`, in
    /// milliseconds. Browsers show it in their developer tools. It also tells clients how busy you are.
    pub fn server_timing(mut self) -> Self {
        self.options().server_timing = true;
        self
    }

    /// Adds the state of the tenant's [rates](crate::Rate) to each response, in the form of the IETF draft:
    ///
    /// ```text
    /// RateLimit-Policy: "requests";q=600;w=60
    /// RateLimit: "requests";r=14;t=59
    /// ```
    ///
    /// `r` is what is left, and `t` the seconds until there is more. A cost rate is called `cost`.
    pub fn rate_limit_headers(self) -> Self {
        self.write_quotas(quota::write)
    }

    pub(crate) fn write_quotas(mut self, write: WriteQuotas) -> Self {
        let admission = self.layer.admission.clone();
        self.options().quotas.get_or_insert((admission, Vec::new())).1.push(write);
        self
    }

    /// For a layer around an outgoing client whose tenants share one upstream account. Each
    /// [`Pushback`](crate::Pushback) in a response or its trailers is reported to [`Meter::rate_limited`].
    /// The response goes on to the caller, who may retry.
    pub fn follow_pushback(mut self) -> Self {
        self.options().pushback = Some(Upstream::Shared);
        self
    }

    /// As [`follow_pushback`](Self::follow_pushback), but reports to [`Meter::tenant_rate_limited`].
    pub fn follow_pushback_per_tenant(mut self) -> Self {
        self.options().pushback = Some(Upstream::PerTenant);
        self
    }

    /// For a layer around a client of your own services. It tells the next service who the call is for, in the
    /// header `baggage`, which a [`BaggageExtractor`](crate::BaggageExtractor) reads there. The time left goes in
    /// `grpc-timeout`, `connect-timeout-ms` or `x-envoy-expected-rq-timeout-ms`.
    ///
    /// Members of that header that start with `admission.` are replaced, so a forged one goes no further.
    /// Others are kept, up to 8,192 bytes in all.
    ///
    /// It also follows pushback. A service that knows the tenant refuses by tenant, so a 429 pauses only that
    /// tenant, as does a request that timed out in this crate's queue there. Any other 503 pauses all.
    ///
    /// ```
    /// use tower_fair_admission::{Admission, CurrentExtractor, FairAdmissionLayer};
    ///
    /// # fn client(channel: tonic::transport::Channel) {
    /// let layer = FairAdmissionLayer::new(Admission::auto(), CurrentExtractor::new()).http().propagate();
    /// let channel = tower::ServiceBuilder::new().layer(layer).service(channel);
    /// # }
    /// ```
    pub fn propagate(mut self) -> Self {
        self.options().propagates = true;
        self
    }

    /// As [`FairAdmissionLayer::record_in_span`].
    pub fn record_in_span(self) -> Self {
        Self { layer: self.layer.record_in_span(), ..self }
    }

    fn options(&mut self) -> &mut Options {
        Arc::make_mut(self.options.get_or_insert_default())
    }
}

impl<S, E: Clone, H: Clone> Layer<S> for HttpAdmissionLayer<E, H> {
    type Service = HttpAdmission<S, E, H>;

    fn layer(&self, inner: S) -> Self::Service {
        HttpAdmission { inner, layer: self.clone() }
    }
}

impl<E, H> fmt::Debug for HttpAdmissionLayer<E, H> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("HttpAdmissionLayer").field("layer", &self.layer).finish_non_exhaustive()
    }
}

/// A response extension that says the request was turned down before it did any work. The layer
/// [refunds](crate::Permit::refund) the request, and removes the marker.
///
/// ```
/// use axum::{Extension, http::StatusCode, response::IntoResponse};
/// use tower_fair_admission::Refund;
///
/// async fn out_of_memory() -> impl IntoResponse {
///     (StatusCode::TOO_MANY_REQUESTS, Extension(Refund::new()), "try again soon")
/// }
/// ```
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Refund;

impl Refund {
    /// The marker.
    pub fn new() -> Self {
        Self
    }
}

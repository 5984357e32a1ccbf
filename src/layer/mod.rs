//! The tower layer, for any request type.

mod accessors;
mod call;
mod extract;
mod future;
mod hook;
mod service;

use std::fmt;

use tower_layer::Layer;

pub(crate) use self::accessors::inner_accessors;
#[cfg(feature = "http")]
pub(crate) use self::call::{Call, Failure, Served};
pub use self::extract::{CurrentExtractor, Extractor};
pub use self::future::ResponseFuture;
pub use self::hook::OnResult;
pub use self::service::FairAdmission;
use crate::admission::{Admission, Meter};

/// Admits the requests of any tower service fairly.
///
/// A request holds its slot until the inner service's future completes, and a rejection is an
/// error that downcasts to [`Rejection`](crate::Rejection). **For axum, tonic and hyper, call
/// `.http()`**, which answers rejections itself and holds the slot through the response body.
///
/// All services made from one [`Admission`] share its slots. The inner service must be `Clone`;
/// put one that is not behind `tower::buffer::Buffer`.
///
/// ```
/// use tower::{ServiceBuilder, ServiceExt};
/// use tower_fair_admission::{Admission, FairAdmissionLayer, Policy, Ticket};
///
/// struct Job { owner: String }
///
/// # #[tokio::main] async fn main() -> Result<(), tower::BoxError> {
/// let admission = Admission::new(Policy::builder().capacity(8).build()?);
/// let service = ServiceBuilder::new()
///     .layer(FairAdmissionLayer::new(admission, |job: &Job| Ticket::new(&job.owner)))
///     .service_fn(async |_: Job| Ok::<_, std::io::Error>("done"));
///
/// assert_eq!(service.oneshot(Job { owner: "acme".into() }).await?, "done");
/// # Ok(()) }
/// ```
#[derive(Clone)]
#[must_use]
pub struct FairAdmissionLayer<E, H = ()> {
    pub(crate) admission: Admission,
    pub(crate) extractor: E,
    pub(crate) hook: H,
    pub(crate) records_in_span: bool,
}

impl<E> FairAdmissionLayer<E> {
    /// A layer that gets each request's ticket from an [`Extractor`]. If that is a closure, write
    /// out its parameter's type, as in `|request: &Request| ...`; otherwise the compiler says that
    /// annotations are needed, or that an implementation of `FnOnce` is not general enough.
    pub fn new(admission: Admission, extractor: E) -> Self {
        Self { admission, extractor, hook: (), records_in_span: false }
    }

    /// Calls `hook` with each response or error of the inner service, before the slot is freed: to
    /// settle or refund the request, or to mark it as [overloaded](Meter::overloaded).
    ///
    /// ```
    /// # use tower_fair_admission::{Admission, FairAdmissionLayer, Policy, Ticket};
    /// use std::io::{self, ErrorKind};
    ///
    /// # let admission = Admission::new(Policy::builder().capacity(8).build().unwrap());
    /// let layer = FairAdmissionLayer::new(admission, |tenant: &String| Ticket::new(tenant))
    ///     .on_result(|result: &io::Result<Vec<u32>>, meter| match result {
    ///         Ok(rows) => meter.settle(rows.len() as u64),
    ///         Err(error) if error.kind() == ErrorKind::TimedOut => meter.overloaded(),
    ///         Err(_) => meter.refund(),
    ///     });
    /// ```
    pub fn on_result<Response, Error, H: Fn(&Result<Response, Error>, &Meter)>(
        self,
        hook: H,
    ) -> FairAdmissionLayer<E, H> {
        let Self { admission, extractor, records_in_span, .. } = self;
        FairAdmissionLayer { admission, extractor, hook, records_in_span }
    }
}

impl<E, H> FairAdmissionLayer<E, H> {
    /// Records each request's outcome in the current [`tracing`] span, which must declare the fields:
    ///
    /// | Field | Value |
    /// |---|---|
    /// | `admission.outcome` | `admitted`, `exempt`, or the [reason](crate::Reason::as_str) for a rejection |
    /// | `admission.wait_ms` | Its time in the queue |
    /// | `admission.class` | The class that it was queued in |
    ///
    /// They stay empty for a request that is dropped while it waits.
    ///
    /// ```
    /// use axum::{Router, extract::Request, routing::get};
    /// use tower_fair_admission::{Admission, ExtensionExtractor, FairAdmissionLayer};
    /// use tower_http::trace::TraceLayer;
    /// use tracing::{field::Empty, info_span};
    ///
    /// let span = |request: &Request| {
    ///     let path = request.uri().path();
    ///     info_span!("request", path, admission.outcome = Empty, admission.wait_ms = Empty, admission.class = Empty)
    /// };
    /// let layer = FairAdmissionLayer::new(Admission::auto(), ExtensionExtractor::new()).record_in_span();
    /// # #[cfg(feature = "http")]
    /// let app: Router = Router::new()
    ///     .route("/", get(async || "hello"))
    ///     .layer(layer.http())
    ///     .layer(TraceLayer::new_for_http().make_span_with(span));
    /// ```
    pub fn record_in_span(self) -> Self {
        Self { records_in_span: true, ..self }
    }
}

impl<S, E: Clone, H: Clone> Layer<S> for FairAdmissionLayer<E, H> {
    type Service = FairAdmission<S, E, H>;

    fn layer(&self, inner: S) -> Self::Service {
        // No bound can exclude one type, and this layer has no way to reach a response's body.
        if std::any::type_name::<S>().contains("tonic::service::router::Routes") {
            crate::telemetry::log::plain_layer_under_tonic();
        }
        FairAdmission { inner, layer: self.clone() }
    }
}

impl<E, H> fmt::Debug for FairAdmissionLayer<E, H> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("FairAdmissionLayer")
            .field("admission", &self.admission)
            .finish_non_exhaustive()
    }
}

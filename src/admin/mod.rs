//! Lets operators list, set and remove overrides over HTTP.

mod change;
mod origin;

use std::convert::Infallible;
use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use http::header::{ALLOW, CACHE_CONTROL, CONTENT_TYPE, X_CONTENT_TYPE_OPTIONS};
use http::request::Parts;
use http::{HeaderValue, Method, Request, Response, StatusCode};
use http_body::Body;
use http_body_util::{BodyExt, LengthLimitError, Limited};
use serde_json::json;
use tower::{BoxError, Service};

use self::change::Change;
use crate::admission::Admission;
use crate::status::json;
use crate::telemetry::log;

const MAX_BODY_BYTES: usize = 4096;

type Authorize = dyn Fn(&Parts) -> Option<String> + Send + Sync;

/// Lists, sets and removes [overrides](crate::Override), as JSON. Needs the `admin` feature.
///
/// It answers at whatever path you mount it. Put it outside the admission layer, so that it answers in
/// a flood. [`StatusService::admin_path`](crate::StatusService::admin_path) gives it buttons.
///
/// | Method | Body | Effect |
/// |---|---|---|
/// | `GET` | | None |
/// | `POST` | `{"tenant": "acme", "max_in_flight": 2}` | Throttles the tenant, or with 0 blocks it. `expires_in_seconds` and `evict_queued` are optional. A `request_rate` or `cost_rate`, such as `"10/s"`, may go with the cap or replace it |
/// | `DELETE` | `{"tenant": "acme"}` | Lifts its override, if it has one |
///
/// Each answers with `{"overrides": [...]}`. A request that is not authorised, or that a browser sends for
/// another site, gets 403. A body must be `application/json` and at most 4 KiB. Bad input gets 400 with
/// a `detail` that names the field, and changes nothing. Each change is logged at info level, with the
/// operator and the tenant.
///
/// ```
/// use axum::Router;
/// use tower_fair_admission::{AdminService, Admission, StatusService};
///
/// // Your authentication middleware puts this in the extensions of operators' requests.
/// #[derive(Clone)]
/// struct Operator(String);
///
/// let admission = Admission::auto();
/// let admin = AdminService::new(admission.clone(), |request| {
///     request.extensions.get::<Operator>().map(|operator| operator.0.clone())
/// });
/// let internal: Router = Router::new()
///     .route_service("/overrides", admin)
///     .route_service("/status", StatusService::new(admission).admin_path("/overrides"));
/// ```
#[derive(Clone)]
pub struct AdminService {
    admission: Admission,
    authorize: Arc<Authorize>,
}

/// Why a request changed nothing.
struct Problem(StatusCode, String);

impl Problem {
    fn new(status: StatusCode, detail: impl Into<String>) -> Self {
        Self(status, detail.into())
    }
}

impl AdminService {
    /// `authorize` sees the head of every request. It returns the operator's name for the log, or
    /// `None` to refuse the request.
    pub fn new(
        admission: Admission,
        authorize: impl Fn(&Parts) -> Option<String> + Send + Sync + 'static,
    ) -> Self {
        Self { admission, authorize: Arc::new(authorize) }
    }

    async fn handle(
        &self,
        head: Parts,
        body: impl Body<Error: Into<BoxError>>,
    ) -> Result<(), Problem> {
        let forbidden = |detail| Problem::new(StatusCode::FORBIDDEN, detail);
        if origin::is_cross_site(&head) {
            return Err(forbidden("the request comes from another site"));
        }
        let operator =
            (self.authorize)(&head).ok_or_else(|| forbidden("the request is not authorised"))?;
        let parse = match head.method {
            Method::GET | Method::HEAD => return Ok(()),
            Method::POST => Change::setting,
            Method::DELETE => Change::removal,
            _ => {
                return Err(Problem::new(
                    StatusCode::METHOD_NOT_ALLOWED,
                    "use GET, POST or DELETE",
                ));
            }
        };
        let body = read_json(&head, body).await?;
        let Change { tenant, order } =
            parse(&body).map_err(|detail| Problem(StatusCode::BAD_REQUEST, detail))?;
        log::admin_change(&operator, &tenant, order);
        match order {
            Some(order) => self.admission.set_override(&tenant, order),
            None => self.admission.remove_override(&tenant),
        }
        Ok(())
    }

    fn respond(&self, result: Result<(), Problem>) -> Response<String> {
        let (status, content_type, body) = match result {
            Ok(()) => {
                let overrides = json::overrides(&self.admission.overrides());
                (StatusCode::OK, "application/json", json!({ "overrides": overrides }))
            }
            Err(Problem(status, detail)) => {
                let title = status.canonical_reason();
                let body = json!({ "title": title, "status": status.as_u16(), "detail": detail });
                (status, "application/problem+json", body)
            }
        };
        let headers = [
            (CONTENT_TYPE, content_type),
            (ALLOW, "GET, HEAD, POST, DELETE"),
            (CACHE_CONTROL, "no-store"),
            (X_CONTENT_TYPE_OPTIONS, "nosniff"),
        ];
        let mut response = Response::new(body.to_string());
        *response.status_mut() = status;
        response
            .headers_mut()
            .extend(headers.map(|(name, value)| (name, HeaderValue::from_static(value))));
        response
    }
}

/// A page on another site cannot send this content type without asking first, which is refused.
async fn read_json(
    head: &Parts,
    body: impl Body<Error: Into<BoxError>>,
) -> Result<bytes::Bytes, Problem> {
    let content_type =
        head.headers.get(CONTENT_TYPE).and_then(|value| value.to_str().ok()?.split(';').next());
    if !content_type.is_some_and(|name| name.trim().eq_ignore_ascii_case("application/json")) {
        let detail = "`Content-Type` must be `application/json`";
        return Err(Problem::new(StatusCode::UNSUPPORTED_MEDIA_TYPE, detail));
    }
    let too_large = || {
        Problem(StatusCode::PAYLOAD_TOO_LARGE, format!("the body is over {MAX_BODY_BYTES} bytes"))
    };
    if body.size_hint().lower() > MAX_BODY_BYTES as u64 {
        return Err(too_large());
    }
    match Limited::new(body, MAX_BODY_BYTES).collect().await {
        Ok(body) => Ok(body.to_bytes()),
        Err(error) if error.is::<LengthLimitError>() => Err(too_large()),
        Err(_) => Err(Problem::new(StatusCode::BAD_REQUEST, "the body was cut short")),
    }
}

impl<B> Service<Request<B>> for AdminService
where
    B: Body<Data: Send, Error: Into<BoxError>> + Send + 'static,
{
    type Response = Response<String>;
    type Error = Infallible;
    type Future = Pin<Box<dyn Future<Output = Result<Response<String>, Infallible>> + Send>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<B>) -> Self::Future {
        let (service, (head, body)) = (self.clone(), request.into_parts());
        Box::pin(async move { Ok(service.respond(service.handle(head, body).await)) })
    }
}

impl fmt::Debug for AdminService {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("AdminService").field("admission", &self.admission).finish_non_exhaustive()
    }
}

//! A read-only view of an admission over HTTP.

pub(crate) mod json;

use std::convert::Infallible;
use std::future::{Ready, ready};
use std::sync::Arc;
use std::task::{Context, Poll};

use http::header::{
    ALLOW, CACHE_CONTROL, CONTENT_SECURITY_POLICY, CONTENT_TYPE, X_CONTENT_TYPE_OPTIONS,
    X_FRAME_OPTIONS,
};
use http::{HeaderValue, Method, Request, Response, StatusCode};
use tower::Service;

use crate::admission::Admission;

const PAGE: &str = include_str!("page.html");
/// The page is fixed text, and loads nothing but its own data.
const POLICY: &str =
    "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; connect-src 'self'";

/// Serves a live status page, and with `?format=json` the [snapshot](Admission::snapshot) behind it.
/// Needs the `status` feature.
///
/// It answers at whatever path you mount it, and changes nothing. It shows tenant ids, so **put it
/// behind your own authentication**, and outside the admission layer, so that it answers in a flood.
///
/// ```
/// use axum::Router;
/// use tower_fair_admission::{Admission, Policy, StatusService};
///
/// let admission = Admission::new(Policy::builder().capacity(64).build()?);
/// let internal: Router = Router::new().route_service("/admission", StatusService::new(admission));
/// # Ok::<(), tower_fair_admission::PolicyError>(())
/// ```
#[derive(Clone, Debug)]
pub struct StatusService {
    admission: Admission,
    included: Vec<Admission>,
    admin_path: Option<Arc<str>>,
}

impl StatusService {
    /// A service that reports on `admission`.
    pub fn new(admission: Admission) -> Self {
        Self { admission, included: Vec::new(), admin_path: None }
    }

    /// Also shows the partitions of another admission, such as [a pool's](crate::FairPool::admission), under
    /// the name of its policy. The totals, the overrides and the buttons stay those of the first.
    #[must_use]
    pub fn include(mut self, admission: &Admission) -> Self {
        self.included.push(admission.clone());
        self
    }

    /// Gives the page buttons to throttle, block and release tenants, through the
    /// [`AdminService`](crate::AdminService) that is mounted at `path` on the same origin.
    /// Other sites can then no longer show the page in a frame. Needs the `admin` feature.
    #[cfg(feature = "admin")]
    #[must_use]
    pub fn admin_path(self, path: impl AsRef<str>) -> Self {
        Self { admin_path: Some(path.as_ref().into()), ..self }
    }
}

impl<B> Service<Request<B>> for StatusService {
    type Response = Response<String>;
    type Error = Infallible;
    type Future = Ready<Result<Response<String>, Infallible>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<B>) -> Self::Future {
        let wants_json = request
            .uri()
            .query()
            .is_some_and(|query| query.split('&').any(|pair| pair == "format=json"));
        let (status, content_type, body) = match *request.method() {
            Method::GET | Method::HEAD if wants_json => (
                StatusCode::OK,
                "application/json",
                json::snapshot(
                    &self.admission.snapshot(),
                    &self.included,
                    self.admin_path.as_deref(),
                ),
            ),
            Method::GET | Method::HEAD => {
                (StatusCode::OK, "text/html; charset=utf-8", PAGE.to_owned())
            }
            _ => (
                StatusCode::METHOD_NOT_ALLOWED,
                "text/plain",
                "the status service is read-only\n".to_owned(),
            ),
        };
        let mut response = Response::new(body);
        *response.status_mut() = status;
        let headers = [
            (CONTENT_TYPE, content_type),
            (ALLOW, "GET, HEAD"),
            (CACHE_CONTROL, "no-store"),
            (CONTENT_SECURITY_POLICY, POLICY),
            (X_CONTENT_TYPE_OPTIONS, "nosniff"),
        ];
        response
            .headers_mut()
            .extend(headers.map(|(name, value)| (name, HeaderValue::from_static(value))));
        if self.admin_path.is_some() {
            response.headers_mut().insert(X_FRAME_OPTIONS, HeaderValue::from_static("SAMEORIGIN"));
        }
        ready(Ok(response))
    }
}

//! The HTTP layer as a middleware for reqwest.

use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use http::Extensions;
use reqwest::{Body, ResponseBuilderExt};
use reqwest_middleware::{Error, Middleware, Next};
use tokio::time::Instant;
use tower::Service;
use tower_layer::Layer;

use super::{ExtensionExtractor, HttpAdmissionLayer};
use crate::admission::Admission;
use crate::layer::FairAdmissionLayer;
use crate::rejection::Rejection;
use crate::ticket::Ticket;

/// Shares one upstream fairly among the tenants that call it through reqwest. Needs the `reqwest` feature.
///
/// A call uses the [`Ticket`] in its extensions, or else the [current](Ticket::current) one. It holds its slot
/// until its response's body ends, and the upstream's [pushback](crate::Pushback) is followed. The wait counts
/// against the request's timeout. A rejection is an `Error::Middleware` that downcasts to [`Rejection`].
///
/// ```
/// use std::time::Duration;
/// use tower_fair_admission::{Admission, FairMiddleware};
///
/// # fn client(plain: reqwest::Client) {
/// let fair = FairMiddleware::new(Admission::auto()).timeout(Duration::from_secs(10));
/// let client = reqwest_middleware::ClientBuilder::new(plain).with(fair).build();
/// # }
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct FairMiddleware {
    layer: HttpAdmissionLayer<ExtensionExtractor>,
    timeout: Option<Duration>,
}

impl FairMiddleware {
    /// A middleware whose tenants share one account with the upstream.
    pub fn new(admission: Admission) -> Self {
        let layer = FairAdmissionLayer::new(admission, ExtensionExtractor::new());
        Self { layer: layer.http().follow_pushback(), timeout: None }
    }

    /// Sets the timeout of requests that have none of their own. Set it here and not on reqwest's client,
    /// whose timeout no middleware can see.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout: Some(timeout), ..self }
    }

    /// As [`HttpAdmissionLayer::follow_pushback_per_tenant`].
    pub fn follow_pushback_per_tenant(self) -> Self {
        Self { layer: self.layer.follow_pushback_per_tenant(), ..self }
    }

    /// As [`HttpAdmissionLayer::propagate`].
    pub fn propagate(self) -> Self {
        Self { layer: self.layer.propagate(), ..self }
    }
}

#[async_trait::async_trait]
impl Middleware for FairMiddleware {
    async fn handle(
        &self,
        mut request: reqwest::Request,
        extensions: &mut Extensions,
        next: Next<'_>,
    ) -> Result<reqwest::Response, Error> {
        let ticket = extensions.get().cloned().unwrap_or_else(Ticket::current_or_default);
        let deadline = request
            .timeout()
            .copied()
            .or(self.timeout)
            .and_then(|it| Instant::now().checked_add(it));
        let mut head = http::Request::new(()).into_parts().0;
        (head.method, head.headers) =
            (request.method().clone(), std::mem::take(request.headers_mut()));
        head.uri = request.url().path().parse().unwrap_or_default();
        head.extensions.insert(deadline.into_iter().fold(ticket, Ticket::deadline));
        let outgoing =
            http::Request::from_parts(head, Outgoing { request, deadline, extensions, next });

        let call: Answer<'_, _> = Box::pin(self.layer.layer(Sender).call(outgoing));
        let (mut head, body) = call.await?.into_parts();
        if let Some(rejection) = head.extensions.remove::<Rejection>() {
            return Err(Error::middleware(rejection));
        }
        Ok(http::Response::from_parts(head, Body::wrap(body)).into())
    }
}

/// A request without its headers, and the rest of the middleware.
struct Outgoing<'a> {
    request: reqwest::Request,
    deadline: Option<Instant>,
    extensions: &'a mut Extensions,
    next: Next<'a>,
}

type Answer<'a, B> = Pin<Box<dyn Future<Output = Result<http::Response<B>, Error>> + Send + 'a>>;

#[derive(Clone)]
struct Sender;

impl<'a> Service<http::Request<Outgoing<'a>>> for Sender {
    type Response = http::Response<Body>;
    type Error = Error;
    type Future = Answer<'a, Body>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Error>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, outgoing: http::Request<Outgoing<'a>>) -> Self::Future {
        let (head, Outgoing { mut request, deadline, extensions, next }) = outgoing.into_parts();
        *request.headers_mut() = head.headers;
        if let Some(deadline) = deadline {
            *request.timeout_mut() = Some(deadline - Instant::now());
        }
        Box::pin(async move {
            let response = next.run(request, extensions).await?;
            // reqwest reads the URL back from an extension that only its builder can make.
            let url =
                http::Response::builder().url(response.url().clone()).body(()).unwrap_or_default();
            let mut response = http::Response::from(response);
            response.extensions_mut().extend(url.into_parts().0.extensions);
            Ok(response)
        })
    }
}

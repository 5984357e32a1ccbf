//! The service that `HttpAdmissionLayer` makes.

use std::fmt;
use std::task::{Context, Poll};

use http::header::CONTENT_LENGTH;
use http::{Method, Request, Response, Version};
use http_body::Body;
use tower::Service;
use tower::load::Load;

use super::protocol::Caller;
use super::{HttpAdmissionLayer, HttpResponseFuture, ResponseBody, baggage, deadline};
use crate::admission::{Admission, Upload};
use crate::layer::{Call, Extractor, OnResult, inner_accessors};
use crate::route::Target;

/// An HTTP service whose requests are admitted fairly. See [`HttpAdmissionLayer`].
#[derive(Clone)]
pub struct HttpAdmission<S, E, H = ()> {
    pub(super) inner: S,
    pub(super) layer: HttpAdmissionLayer<E, H>,
}

impl<S, E, H, RequestBody, InnerBody> Service<Request<RequestBody>> for HttpAdmission<S, E, H>
where
    S: Service<Request<RequestBody>, Response = Response<InnerBody>> + Clone,
    E: Extractor<Request<RequestBody>>,
    H: OnResult<Response<InnerBody>, S::Error> + Clone,
    InnerBody: Body,
{
    type Response = Response<ResponseBody<InnerBody>>;
    type Error = S::Error;
    type Future = HttpResponseFuture<S, Request<RequestBody>, H>;

    /// Always ready, and reserves nothing: whether there is room depends on whose request it is.
    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, mut request: Request<RequestBody>) -> Self::Future {
        let HttpAdmissionLayer { layer, options } = &self.layer;
        if let Some(marker) = options.as_ref().and_then(|options| options.refund_header.as_ref()) {
            request.headers_mut().remove(marker);
        }
        let mut ticket = layer.extractor.extract(&request);
        let mut caller = Caller::of(request.uri(), request.headers());
        if let Some(ticket) = &mut ticket {
            caller.deadline.into_iter().for_each(|deadline| ticket.set_deadline(deadline));
            caller.deadline = ticket.deadline;
        }
        if options.as_ref().is_some_and(|options| options.propagates) {
            baggage::write(request.headers_mut(), ticket.as_ref());
            if let Some(left) = ticket.as_ref().and_then(|ticket| ticket.time_left()) {
                deadline::write(request.headers_mut(), caller.protocol.timeout_header(), left);
            }
        }
        if let Some(ticket) =
            ticket.as_mut().filter(|ticket| ticket.route.is_none() && !ticket.exempt)
        {
            let target = Target {
                method: request.method().as_str(),
                path: request.uri().path(),
                is_rpc: caller.protocol.is_rpc(),
            };
            ticket.found_route = layer.admission.find_route(target, &ticket.tenant);
        }
        let release_at_head = ticket.as_ref().is_some_and(|ticket| ticket.release_at_head);
        // The size of a gRPC call is never stated, and nearly always small.
        let is_multiplexed = request.version() == Version::HTTP_2 && !caller.protocol.is_grpc();
        let upload = is_multiplexed.then(|| upload(&request, &layer.admission)).flatten();
        let call = Call::new(layer, ticket.as_mut(), self.inner.clone(), request);
        HttpResponseFuture::new(call, options.clone(), caller, upload, release_at_head)
    }
}

/// Begins to watch an HTTP/2 request, if it has a body that is still unread.
fn upload<B>(request: &Request<B>, admission: &Admission) -> Option<Box<Upload>> {
    let length =
        request.headers().get(CONTENT_LENGTH).and_then(|it| it.to_str().ok()?.parse().ok());
    let takes_body = matches!(*request.method(), Method::POST | Method::PUT | Method::PATCH);
    let is_unread = length.map_or(takes_body, |bytes| bytes > 0)
        && request.extensions().get::<BodyIsRead>().is_none();
    is_unread.then(|| admission.upload(length))
}

/// A request extension that says that an outer layer has the whole body in memory.
#[derive(Clone, Copy)]
#[cfg_attr(not(feature = "llm"), allow(dead_code))]
pub(crate) struct BodyIsRead;

impl<S, E, H> HttpAdmission<S, E, H> {
    inner_accessors!();
}

/// For `tower::balance`. The load is the admission's slots in flight plus its requests waiting, in all partitions.
impl<S, E, H> Load for HttpAdmission<S, E, H> {
    type Metric = usize;

    fn load(&self) -> usize {
        self.layer.layer.admission.demand()
    }
}

impl<S: fmt::Debug, E, H> fmt::Debug for HttpAdmission<S, E, H> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("HttpAdmission")
            .field("inner", &self.inner)
            .field("layer", &self.layer)
            .finish()
    }
}

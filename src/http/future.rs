//! The future of `HttpAdmission`.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use http::{Request, Response};
use http_body::Body;
use pin_project_lite::pin_project;
use tokio::time::Instant;
use tower::Service;

use super::body::TrailerUse;
use super::layer::Options;
use super::protocol::{Caller, Protocol};
use super::pushback::report_pushback;
use super::respond::{RejectedInside, respond};
use super::{Refund, ResponseBody, ResponseKind, deadline};
use crate::adaptive::Ending;
use crate::admission::{Admission, Progress, Upload};
use crate::layer::{Call, Failure, OnResult, Served};
use crate::rejection::Rejection;
use crate::scheduler::Quota;

pin_project! {
    /// The response future of [`HttpAdmission`](super::HttpAdmission).
    ///
    /// # Cancel safety
    ///
    /// Dropping it at any point gives up its place or its slot. If the inner service had not been
    /// called yet, the request is refunded.
    #[must_use = "dropping it gives up its place in the queue"]
    pub struct HttpResponseFuture<S: Service<Request>, Request, H = ()> {
        #[pin]
        call: Call<S, Request, H>,
        options: Option<Arc<Options>>,
        caller: Caller,
        upload: Option<Box<Upload>>,
        release_at_head: bool,
    }
}

impl<S: Service<R>, R, H> HttpResponseFuture<S, R, H> {
    pub(super) fn new(
        call: Call<S, R, H>,
        options: Option<Arc<Options>>,
        caller: Caller,
        upload: Option<Box<Upload>>,
        release_at_head: bool,
    ) -> Self {
        Self { call, options, caller, upload, release_at_head }
    }
}

impl<S, H, RequestBody, InnerBody> Future for HttpResponseFuture<S, Request<RequestBody>, H>
where
    S: Service<Request<RequestBody>, Response = Response<InnerBody>>,
    H: OnResult<Response<InnerBody>, S::Error>,
    InnerBody: Body,
{
    type Output = Result<Response<ResponseBody<InnerBody>>, S::Error>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let mut this = self.project();
        let options = this.options.as_deref();
        let poll = this.call.as_mut().poll(cx, |request, permit| {
            request.extensions_mut().insert(permit.meter());
            if let Some(at) = this.caller.deadline.filter(|_| !permit.waited().is_zero()) {
                deadline::shorten(request.headers_mut(), at - Instant::now());
            }
            if let Some(upload) = this.upload {
                upload.start();
            }
        });
        let Poll::Ready(result) = poll else {
            let pending = this.call.pending();
            if this.upload.as_mut().is_some_and(|it| pending.is_waiting() && it.is_in_the_way(cx)) {
                pending.displace();
            }
            return Poll::Pending;
        };
        *this.upload = None;
        Poll::Ready(match result {
            Ok(Served { mut response, permit }) => {
                if let Some(RejectedInside(rejection)) = response.extensions_mut().remove() {
                    permit.classify(Ending::Void, false);
                    permit.finish();
                    return Poll::Ready(Ok(reject(
                        rejection,
                        std::mem::take(this.caller),
                        options,
                    )));
                }
                let pushback = options.and_then(Options::pushback);
                if let Some(scope) = pushback {
                    report_pushback(permit, scope, response.status(), response.headers());
                }
                if take_refund_marker(&mut response, options) {
                    permit.meter().refund();
                }
                add_quotas(&mut response, options, |_| permit.meter().quotas());
                add_server_timing(&mut response, options, || permit.waited());
                let rule = options.and_then(|options| options.classifier.as_deref());
                let kind = rule.unwrap_or(&ResponseKind::of)(response.status(), response.headers());
                if let Some(ending) = kind.ending() {
                    permit.classify(ending, rule.is_none());
                }
                let trailers = TrailerUse {
                    classifies: this.caller.protocol.is_grpc() && rule.is_none(),
                    pushback,
                };
                let permit = if response.body().is_end_stream() {
                    permit.finish();
                    None
                } else if *this.release_at_head {
                    Some(permit.release_early())
                } else {
                    permit.advance(Progress::Head);
                    Some(permit.take())
                };
                Ok(response.map(|body| ResponseBody::inner(body, permit, trailers)))
            }
            Err(Failure::Rejected(rejection)) => {
                Ok(reject(*rejection, std::mem::take(this.caller), options))
            }
            Err(Failure::Inner(error)) => Err(error),
        })
    }
}

fn take_refund_marker<B>(response: &mut Response<B>, options: Option<&Options>) -> bool {
    let header = options.and_then(|options| options.refund_header.as_ref());
    let by_header = header.is_some_and(|name| response.headers_mut().remove(name).is_some());
    response.extensions_mut().remove::<Refund>().is_some() || by_header
}

/// It is appended, since the inner service may have timings of its own.
#[inline]
fn add_server_timing<B>(
    response: &mut Response<B>,
    options: Option<&Options>,
    waited: impl FnOnce() -> Duration,
) {
    if options.is_some_and(|options| options.server_timing) {
        let timing = format!("queue;dur={}", waited().as_micros() as f64 / 1000.0);
        if let Ok(value) = timing.try_into() {
            response.headers_mut().append("server-timing", value);
        }
    }
}

#[inline]
fn add_quotas<B>(
    response: &mut Response<B>,
    options: Option<&Options>,
    read: impl FnOnce(&Admission) -> Vec<Quota>,
) {
    if let Some((admission, writers)) = options.and_then(|options| options.quotas.as_ref()) {
        let quotas = read(admission);
        writers.iter().for_each(|write| write(&quotas, response.headers_mut()));
    }
}

fn reject<B>(
    rejection: Rejection,
    caller: Caller,
    options: Option<&Options>,
) -> Response<ResponseBody<B>> {
    let has_status = matches!(caller.protocol, Protocol::Http | Protocol::Connect);
    let mut response = respond(&rejection, caller);
    if let Some(responder) = options.and_then(|it| it.responder.as_ref()).filter(|_| has_status) {
        response = responder(&rejection, response);
    }
    add_quotas(&mut response, options, |admission| admission.quotas(&rejection));
    add_server_timing(&mut response, options, || rejection.waited());
    response.extensions_mut().insert(rejection);
    response.map(ResponseBody::fixed)
}

impl<S: Service<R>, R, H> fmt::Debug for HttpResponseFuture<S, R, H> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("HttpResponseFuture").finish_non_exhaustive()
    }
}

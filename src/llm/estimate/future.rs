//! The future of `EstimateService`.

use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use http::request::Parts;
use http::{HeaderMap, Request, Response};
use http_body::Body;
use pin_project_lite::pin_project;
use tower::Service;
use tower::util::Oneshot;

use super::EstimateLayer;
use super::buffer::{Buffer, BufferedBody};
use crate::http::ResponseBody;
use crate::llm::error::Refusal;
use crate::ticket::Ticket;

pin_project! {
    /// The response future of [`EstimateService`](super::EstimateService).
    ///
    /// # Cancel safety
    ///
    /// Dropping it at any point frees what it had read.
    #[must_use = "futures do nothing unless polled"]
    pub struct EstimateFuture<S: Service<Request<BufferedBody>>, B> {
        #[pin]
        state: State<S, B>,
    }
}

pin_project! {
    #[project = StateProjection]
    enum State<S: Service<Request<BufferedBody>>, B> {
        // `reading` is `None` for a request without a ticket.
        Reading { #[pin] body: B, reading: Option<Reading<S>> },
        Calling { #[pin] call: Oneshot<S, Request<BufferedBody>> },
    }
}

struct Reading<S> {
    layer: EstimateLayer,
    service: S,
    head: Parts,
    buffer: Buffer,
    trailers: Option<HeaderMap>,
}

impl<S> Reading<S> {
    fn poll_read<B: Body>(
        &mut self,
        mut body: Pin<&mut B>,
        cx: &mut Context<'_>,
    ) -> Poll<Result<(), Refusal>> {
        // Before the first poll, which would tell the client to go ahead and send.
        self.buffer.push(&[][..], body.size_hint(), self.layer.limits)?;
        while let Some(frame) = ready!(body.as_mut().poll_frame(cx)) {
            match frame.map_err(|_| Refusal::BodyFailed)?.into_data() {
                Ok(chunk) => self.buffer.push(chunk, body.size_hint(), self.layer.limits)?,
                Err(frame) => self.trailers = frame.into_trailers().ok(),
            }
        }
        Poll::Ready(self.layer.complete_ticket(&mut self.head, self.buffer.as_ref()))
    }
}

impl<S: Service<Request<BufferedBody>>, B> EstimateFuture<S, B> {
    pub(super) fn new(layer: EstimateLayer, service: S, request: Request<B>) -> Self {
        let (head, body) = request.into_parts();
        let ticket = head.extensions.get::<Ticket>();
        let buffer = ticket.map(|ticket| Buffer::new(ticket.tenant.clone(), layer.ledger.clone()));
        let reading = buffer.map(|buffer| Reading { layer, service, head, buffer, trailers: None });
        Self { state: State::Reading { body, reading } }
    }
}

impl<S, B, InnerBody> Future for EstimateFuture<S, B>
where
    S: Service<Request<BufferedBody>, Response = Response<InnerBody>>,
    B: Body,
{
    type Output = Result<Response<ResponseBody<InnerBody>>, S::Error>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let mut state = self.project().state;
        loop {
            let read = match state.as_mut().project() {
                StateProjection::Calling { call } => {
                    let response = ready!(call.poll(cx))?;
                    return Poll::Ready(Ok(response.map(ResponseBody::unheld)));
                }
                StateProjection::Reading { body, reading } => {
                    let read = ready!(
                        reading.as_mut().map_or(Poll::Ready(Ok(())), |it| it.poll_read(body, cx))
                    );
                    read.and(reading.take().ok_or(Refusal::NoTicket))
                }
            };
            match read {
                Ok(Reading { service, head, buffer, trailers, .. }) => {
                    let request = Request::from_parts(head, BufferedBody::new(buffer, trailers));
                    state.set(State::Calling { call: Oneshot::new(service, request) });
                }
                Err(refusal) => {
                    return Poll::Ready(Ok(refusal.into_response().map(ResponseBody::fixed)));
                }
            }
        }
    }
}

impl<S: Service<Request<BufferedBody>>, B> fmt::Debug for EstimateFuture<S, B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("EstimateFuture").finish_non_exhaustive()
    }
}

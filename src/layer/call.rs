//! One request's way through a layer: admission, the inner service's readiness, and its future.

use std::pin::{Pin, pin};
use std::task::{Context, Poll, ready};

use pin_project_lite::pin_project;
use tokio::time::Instant;
use tower::Service;

use super::{FairAdmissionLayer, OnResult};
use crate::admission::{Pending, Permit, Prelude, within};
use crate::rejection::Rejection;
use crate::telemetry::span;
use crate::ticket::Ticket;

pin_project! {
    pub(crate) struct Call<S: Service<Request>, Request, H> {
        // Declared before `pending`, so that the work is dropped before its slot is freed.
        #[pin]
        inner: Inner<S, Request, S::Future>,
        pending: Pending,
        hook: H,
    }
}

pin_project! {
    #[project = InnerProjection]
    enum Inner<S, Request, F> {
        Uncalled { service: S, request: Option<Request>, has_yielded: bool, records_in_span: bool },
        Called { #[pin] future: F },
        Done,
    }
}

type Finished<'a, Response, E> = Result<Served<'a, Response>, Failure<E>>;

pub(crate) enum Failure<E> {
    Rejected(Box<Rejection>),
    Inner(E),
}

/// A response, and the permit that it was made under.
pub(crate) struct Served<'a, Response> {
    pub(crate) response: Response,
    pub(crate) permit: &'a mut Permit,
}

impl<S: Service<Request>, Request, H> Call<S, Request, H> {
    /// Takes the request's place in the queue.
    #[inline]
    pub(crate) fn new<E>(
        layer: &FairAdmissionLayer<E, H>,
        ticket: Option<&mut Ticket>,
        service: S,
        request: Request,
    ) -> Self
    where
        H: Clone,
    {
        let pending = match ticket {
            Some(ticket) => layer.admission.enter(ticket),
            None => layer.admission.refuse(),
        };
        Self {
            inner: Inner::Uncalled {
                service,
                request: Some(request),
                has_yielded: false,
                records_in_span: layer.records_in_span,
            },
            pending,
            hook: layer.hook.clone(),
        }
    }

    #[cfg(feature = "http")]
    pub(crate) fn pending(&self) -> &Pending {
        &self.pending
    }

    /// `prepare` sees the request just before the inner service does.
    #[inline]
    pub(crate) fn poll<'a>(
        self: Pin<&'a mut Self>,
        cx: &mut Context<'_>,
        prepare: impl FnOnce(&mut Request, &Permit),
    ) -> Poll<Finished<'a, S::Response, S::Error>>
    where
        H: OnResult<S::Response, S::Error>,
    {
        const COMPLETED: &str = "future polled after completion";
        let mut this = self.project();
        let outcome = ready!(this.pending.poll(cx));
        if let InnerProjection::Uncalled { records_in_span: is_due @ true, .. } =
            this.inner.as_mut().project()
        {
            *is_due = false;
            match &outcome {
                Ok(permit) => span::admitted(permit.class(), permit.waited()),
                Err(rejection) => span::rejected(rejection),
            }
        }
        let permit = match outcome {
            Ok(permit) => permit,
            Err(rejection) => {
                this.inner.set(Inner::Done);
                return Poll::Ready(Err(Failure::Rejected(rejection)));
            }
        };
        let result = 'result: {
            if permit.is_preemptible() {
                if let Some(rejection) = permit.revocation(Some(cx.waker())) {
                    break 'result Err(Failure::Rejected(rejection));
                }
            }
            let mut called_at = None;
            if let InnerProjection::Uncalled { service, request, has_yielded, .. } =
                this.inner.as_mut().project()
            {
                let prelude = permit.prelude();
                if prelude == Prelude::YieldAndTime && !std::mem::replace(has_yielded, true) {
                    // Unlike a plain wake-up, this waits until the runtime has looked at its sockets.
                    ready!(pin!(tokio::task::yield_now()).poll(cx));
                }
                if let Err(error) = ready!(service.poll_ready(cx)) {
                    let result = Err(error);
                    this.hook.on_result(&result, permit);
                    break 'result result.map_err(Failure::Inner);
                }
                let mut request = request.take().expect(COMPLETED);
                permit.expect_progress();
                prepare(&mut request, permit);
                called_at = (prelude != Prelude::Nothing).then(Instant::now);
                let future = within(permit, || service.call(request));
                this.inner.set(Inner::Called { future });
            }
            let InnerProjection::Called { future } = this.inner.as_mut().project() else {
                panic!("{COMPLETED}")
            };
            let poll = within(permit, || future.poll(cx));
            if let Some(start) = called_at {
                permit.report_first_poll(start.elapsed());
            }
            let result = ready!(poll);
            this.hook.on_result(&result, permit);
            result.map_err(Failure::Inner)
        };
        this.inner.set(Inner::Done);
        if result.is_err() {
            permit.fail();
        }
        Poll::Ready(result.map(|response| Served { response, permit }))
    }
}

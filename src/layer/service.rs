//! The service that `FairAdmissionLayer` makes.

use std::fmt;
use std::task::{Context, Poll};

use tower::load::Load;
use tower::{BoxError, Service};

use super::call::Call;
use super::{Extractor, FairAdmissionLayer, OnResult, ResponseFuture, inner_accessors};

/// A service whose requests are admitted fairly. See [`FairAdmissionLayer`].
#[derive(Clone)]
pub struct FairAdmission<S, E, H = ()> {
    pub(super) inner: S,
    pub(super) layer: FairAdmissionLayer<E, H>,
}

impl<S, E, H, Request> Service<Request> for FairAdmission<S, E, H>
where
    S: Service<Request> + Clone,
    S::Error: Into<BoxError>,
    E: Extractor<Request>,
    H: OnResult<S::Response, S::Error> + Clone,
{
    type Response = S::Response;
    type Error = BoxError;
    type Future = ResponseFuture<S, Request, H>;

    /// Always ready, and reserves nothing: whether there is room depends on whose request it is.
    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        Poll::Ready(Ok(()))
    }

    #[inline]
    fn call(&mut self, request: Request) -> Self::Future {
        let mut ticket = self.layer.extractor.extract(&request);
        ResponseFuture::new(Call::new(&self.layer, ticket.as_mut(), self.inner.clone(), request))
    }
}

impl<S, E, H> FairAdmission<S, E, H> {
    inner_accessors!();
}

/// For `tower::balance`. The load is the admission's slots in flight plus its requests waiting, in all partitions.
impl<S, E, H> Load for FairAdmission<S, E, H> {
    type Metric = usize;

    fn load(&self) -> usize {
        self.layer.admission.demand()
    }
}

impl<S: fmt::Debug, E, H> fmt::Debug for FairAdmission<S, E, H> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("FairAdmission")
            .field("inner", &self.inner)
            .field("layer", &self.layer)
            .finish()
    }
}

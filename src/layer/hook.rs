//! The hook that sees what the inner service answered.

use crate::admission::{Meter, Permit};

/// What [`on_result`](super::FairAdmissionLayer::on_result) takes: a closure, or `()` for none.
pub trait OnResult<Response, Error> {
    /// Sees a response or an error while its request still holds `permit`.
    fn on_result(&self, result: &Result<Response, Error>, permit: &Permit);
}

impl<Response, Error> OnResult<Response, Error> for () {
    fn on_result(&self, _: &Result<Response, Error>, _: &Permit) {}
}

impl<Response, Error, F: Fn(&Result<Response, Error>, &Meter)> OnResult<Response, Error> for F {
    fn on_result(&self, result: &Result<Response, Error>, permit: &Permit) {
        self(result, &permit.meter());
    }
}

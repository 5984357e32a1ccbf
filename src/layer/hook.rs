//! The hook that sees each response.

use crate::admission::{Meter, Permit};

/// What [`on_response`](super::FairAdmissionLayer::on_response) takes: a closure, or `()` for none.
pub trait OnResponse<Response> {
    /// Sees a response while its request still holds `permit`.
    fn on_response(&self, response: &Response, permit: &Permit);
}

impl<Response> OnResponse<Response> for () {
    fn on_response(&self, _: &Response, _: &Permit) {}
}

impl<Response, F: Fn(&Response, &Meter)> OnResponse<Response> for F {
    fn on_response(&self, response: &Response, permit: &Permit) {
        self(response, &permit.meter());
    }
}

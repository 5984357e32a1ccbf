//! The hook that sees what the inner service answered.

use crate::admission::{Meter, Permit};

/// What [`on_result`](super::FairAdmissionLayer::on_result) takes: a closure, or `()` for none.
/// It is sealed, and is public so that you can name it in bounds.
pub trait OnResult<Response, Error>: sealed::Hook<Response, Error> {}

impl<Response, Error, H: sealed::Hook<Response, Error>> OnResult<Response, Error> for H {}

mod sealed {
    pub trait Hook<Response, Error> {
        fn on_result(&self, result: &Result<Response, Error>, permit: &super::Permit);
    }
}

impl<Response, Error> sealed::Hook<Response, Error> for () {
    fn on_result(&self, _: &Result<Response, Error>, _: &Permit) {}
}

impl<Response, Error, F: Fn(&Result<Response, Error>, &Meter)> sealed::Hook<Response, Error> for F {
    fn on_result(&self, result: &Result<Response, Error>, permit: &Permit) {
        self(result, &permit.meter());
    }
}

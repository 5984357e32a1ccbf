//! A request's outcome, as fields of the tracing span that it is polled in.

use std::time::Duration;

use crate::rejection::{Reason, Rejection};
use crate::ticket::Class;
use crate::unwind::contain;

/// A request without a class is exempt.
pub(crate) fn admitted(class: Option<Class>, waited: Duration) {
    record(if class.is_some() { "admitted" } else { "exempt" }, class, waited);
}

pub(crate) fn rejected(rejection: &Rejection) {
    let class = (rejection.reason() != Reason::Refused).then_some(rejection.verdict.class);
    record(rejection.reason().as_str(), class, rejection.waited());
}

fn record(outcome: &'static str, class: Option<Class>, waited: Duration) {
    contain(|| {
        tracing::Span::current()
            .record("admission.outcome", outcome)
            .record("admission.wait_ms", waited.as_micros() as f64 / 1000.0)
            .record("admission.class", class.map(Class::as_str));
    });
}

//! What the LLM layers report. These are all exceptions, so each looks its series up afresh.

use std::sync::Once;

use metrics::Label;

use super::log::TARGET;
use super::names;

pub(crate) fn count_refusal(code: &'static str) {
    names::LLM_REFUSED.counter(vec![Label::new("code", code)]).increment(1);
}

pub(crate) fn count_unreadable(cause: &'static str) {
    names::LLM_UNREADABLE.counter(vec![Label::new("cause", cause)]).increment(1);
}

pub(crate) fn note_missing_meter() {
    static WARNING: Once = Once::new();
    count_unreadable("no_meter");
    WARNING.call_once(|| {
        tracing::warn!(target: TARGET, "`MeterLayer` meters nothing: it must go inside the admission layer's `.http()`");
    });
}

//! Keeps a panic in the user's code from reaching requests that have nothing to do with it.

use std::panic::{AssertUnwindSafe, catch_unwind};

/// Runs code that calls a waker, a metrics recorder or a tracing subscriber. It gives `None` after a
/// panic, which the panic hook has reported by then.
///
/// The caller must hold no lock, and `call` must change none of this crate's state.
#[inline(always)]
pub(crate) fn contain<R>(call: impl FnOnce() -> R) -> Option<R> {
    catch_unwind(AssertUnwindSafe(call)).ok()
}

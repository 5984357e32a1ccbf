//! Tells one task that a request has found no slot. While nobody listens, it costs one load.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use tokio::sync::Notify;

/// A missed signal only makes the listener wait for its next tick.
#[derive(Default)]
pub(crate) struct Signal {
    is_armed: AtomicBool,
    notify: Notify,
}

#[cfg_attr(not(feature = "fleet-no-provider"), allow(dead_code))]
impl Signal {
    pub(super) fn raise(&self) {
        if self.is_armed.load(Relaxed) && self.is_armed.swap(false, Relaxed) {
            self.notify.notify_one();
        }
    }

    /// Makes the next `raise` count, even if it comes before `raised` is awaited.
    pub(crate) fn arm(&self) {
        self.is_armed.store(true, Relaxed);
    }

    pub(crate) async fn raised(&self) {
        self.notify.notified().await;
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    #[test]
    fn only_a_raise_after_arming_counts_and_only_once() {
        let signal = Signal::default();
        let is_raised = || {
            signal.raise();
            signal.raised().now_or_never().is_some()
        };
        assert!(!is_raised());
        signal.arm();
        assert!(is_raised() && !is_raised());
    }
}

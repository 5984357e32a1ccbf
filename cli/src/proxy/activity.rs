//! When a connection or a transfer last did something.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use tokio::time::{Instant, sleep_until};

/// Clones share it.
#[derive(Clone)]
pub struct Activity(Arc<Mutex<State>>);

struct State {
    last: Instant,
    busy: usize,
}

/// The activity is not idle while this exists.
pub struct Busy(Activity);

impl Activity {
    pub fn new() -> Self {
        Self(Arc::new(Mutex::new(State { last: Instant::now(), busy: 0 })))
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn touch(&self) {
        self.state().last = Instant::now();
    }

    pub fn busy(&self) -> Busy {
        self.state().busy += 1;
        Busy(self.clone())
    }

    /// Completes once nothing has happened for this long.
    pub async fn idle_for(&self, limit: Duration) {
        loop {
            let now = Instant::now();
            let end =
                Some(self.state()).filter(|it| it.busy == 0).map_or(now, |it| it.last) + limit;
            if end <= now {
                return;
            }
            sleep_until(end).await;
        }
    }
}

impl Drop for Busy {
    fn drop(&mut self) {
        let mut state = self.0.state();
        (state.last, state.busy) = (Instant::now(), state.busy - 1);
    }
}

//! Whether to leave free slots idle for a dispatcher that is between two calls.
//!
//! A dispatcher's loop asks for one turn at a time, so it always seems to want no more. Requests would
//! take every slot that is freed meanwhile. This is anticipatory scheduling (Iyer and Druschel, SOSP 2001).

use std::time::Duration;

use crate::scheduler::clock::Time;

/// A dispatcher is expected for this long after a turn, and requests wait for it no longer.
pub(crate) const ANTICIPATION: Duration = Duration::from_millis(10);
/// After a wait has run out, nobody is expected for this long, so waits in vain take a hundredth of the time.
const BACKOFF: Duration = Duration::from_secs(1);

/// A dispatcher is expected once it has asked again promptly after this many turns in a row.
const PROMPT_TURNS: u8 = 8;

/// How one dispatcher has been asking.
#[derive(Clone, Copy, Default)]
pub(super) struct Habit {
    last_turn: Time,
    has_asked_since: bool,
    prompt_turns: u8,
}

impl Habit {
    pub(super) fn note_turn(&mut self, now: Time) {
        (self.last_turn, self.has_asked_since) = (now, false);
    }

    pub(super) fn note_call(&mut self, now: Time) {
        if !std::mem::replace(&mut self.has_asked_since, true) {
            let is_prompt = now < self.last_turn.plus(ANTICIPATION);
            self.prompt_turns = if is_prompt { self.prompt_turns.saturating_add(1) } else { 0 };
        }
    }
}

#[derive(Default)]
pub(crate) struct Anticipation {
    /// When requests began to wait beside a free slot.
    since: Option<Time>,
    is_holding_round: bool,
    resumes_at: Time,
}

impl Anticipation {
    pub(super) fn expects(&self, habit: Habit, now: Time) -> bool {
        let is_recent = self.since.is_some() || now < habit.last_turn.plus(ANTICIPATION);
        now >= self.resumes_at && habit.prompt_turns >= PROMPT_TURNS && is_recent
    }

    /// Returns whether the round should stop, and wait for the dispatcher.
    pub(super) fn hold(&mut self, habit: Habit, now: Time) -> bool {
        if self.next_wake() <= now {
            (self.since, self.resumes_at) = (None, now.plus(BACKOFF));
        }
        self.is_holding_round = self.expects(habit, now);
        self.since = self.since.or(self.is_holding_round.then_some(now));
        self.is_holding_round
    }

    pub(crate) fn end_round(&mut self) {
        if !std::mem::take(&mut self.is_holding_round) {
            self.since = None;
        }
    }

    pub(crate) fn next_wake(&self) -> Time {
        self.since.map_or(Time::NEVER, |since| since.plus(ANTICIPATION))
    }
}

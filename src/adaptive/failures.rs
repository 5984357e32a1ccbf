//! Which tenants' requests keep failing. While other tenants are answered, those failures are the tenants'
//! own, and say nothing about the service.

use super::sample::Ending;

/// Tenants share this many counters. With many more tenants, the others' answers keep resetting them.
const COUNTERS: usize = 256;
const FAILURES_IN_A_ROW: u8 = 3;

#[derive(Clone, Debug, Default)]
pub(super) struct Failures {
    /// It is empty until a request fails.
    runs: Vec<u8>,
    last_answered: u32,
}

impl Failures {
    pub(super) fn count(&mut self, tenant: u32, ending: Ending) {
        let has_failed = matches!(ending, Ending::Overloaded | Ending::Failed);
        if has_failed {
            self.runs.resize(COUNTERS, 0);
        }
        match self.runs.get_mut(tenant as usize % COUNTERS) {
            Some(run) if has_failed => *run = run.saturating_add(1),
            Some(run) if ending == Ending::Responded => (*run, self.last_answered) = (0, tenant),
            _ => {}
        }
    }

    pub(super) fn keeps_failing(&self, tenant: u32) -> bool {
        let run = self.runs.get(tenant as usize % COUNTERS);
        run.is_some_and(|&run| run >= FAILURES_IN_A_ROW) && tenant != self.last_answered
    }
}

//! Work that visits every tenant, cut into steps so that the caller can let go of the lock.

use std::time::Duration;

use super::Scheduler;
use crate::name::Name;

/// How many entries one step visits.
const STEP: usize = 512;

/// Where a walk has got to.
#[derive(Default)]
pub(crate) struct Cursor(usize);

impl Cursor {
    fn step(&mut self, span: usize) -> std::ops::Range<usize> {
        let start = self.0;
        self.0 = span.min(start + STEP);
        start..self.0
    }
}

/// One tenant, as the snapshot needs it.
pub(crate) struct TenantReport {
    pub(crate) name: Name,
    pub(crate) in_flight: usize,
    pub(crate) queued: usize,
    pub(crate) usage: f64,
    pub(crate) mean_wait: Duration,
}

impl Scheduler {
    /// Applies the policy's weights to some more tenants and groups. Returns whether to call again.
    pub(crate) fn reweigh_step(&mut self, cursor: &mut Cursor) -> bool {
        let span = self.tenants.items.span().max(self.groups.items.span());
        for index in cursor.step(span) {
            if let Some(tenant) = self.tenants.items.id_at(index) {
                self.standing(tenant);
            }
            if let Some(group) = self.groups.items.id_at(index) {
                self.reweigh_group(group);
            }
        }
        cursor.0 < span
    }

    /// Forgets some tenants that have been idle for long. Returns whether to call again.
    pub(crate) fn forget_step(&mut self) -> bool {
        (0..STEP / 4).all(|_| self.forget_one(0))
    }

    /// Reports on some more tenants. Returns whether there were any to look at.
    pub(crate) fn report_step(&self, cursor: &mut Cursor, reports: &mut Vec<TenantReport>) -> bool {
        let indices = cursor.step(self.tenants.items.span());
        if indices.is_empty() {
            return false;
        }
        for id in indices.filter_map(|index| self.tenants.items.id_at(index)) {
            let tenant = &self.tenants.items[id];
            let mut recent = tenant.recent;
            recent.update(self.clock.period, self.clock.contended_time());
            reports.push(TenantReport {
                name: tenant.name.clone(),
                in_flight: tenant.in_flight as usize,
                queued: tenant.queued as usize,
                usage: recent.usage.into(),
                mean_wait: Duration::try_from_secs_f32(recent.waited_seconds / recent.admitted)
                    .unwrap_or_default(),
            });
        }
        true
    }

    /// The tenants that were rejected most, lately, and how often.
    pub(crate) fn recent_rejections(&mut self) -> impl Iterator<Item = (&Name, u64)> {
        self.rejections.counts(self.clock.period)
    }
}

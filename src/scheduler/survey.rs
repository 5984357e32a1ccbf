//! Work that visits every tenant, cut into steps so that the caller can let go of the lock.

use std::time::Duration;

use super::Scheduler;
use super::tenants::Standing;
use crate::name::Name;
use crate::weight::Weight;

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
    /// Since the last report, if those are counted.
    pub(crate) turned_away: usize,
    /// The most slots that it may hold.
    pub(super) cap: usize,
    pub(crate) weight: f64,
    /// The group of its newest flow, and that group's weight.
    pub(crate) group: Option<(Name, f64)>,
    pub(crate) usage: f64,
    pub(crate) mean_wait: Duration,
}

impl TenantReport {
    /// The slots that it could use now. A queue says more than rejections do, where there is one.
    pub(crate) fn usable(&self) -> usize {
        let unserved = if self.queued > 0 { self.queued } else { self.turned_away };
        (self.in_flight + unserved).min(self.cap).max(self.in_flight)
    }

    /// For a tenant that is known only by its rejections.
    pub(crate) fn absent(name: Name) -> Self {
        Self {
            name,
            in_flight: 0,
            queued: 0,
            turned_away: 0,
            cap: usize::MAX,
            weight: 1.0,
            group: None,
            usage: 0.0,
            mean_wait: Duration::ZERO,
        }
    }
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
    pub(crate) fn report_step(
        &self,
        cursor: &mut Cursor,
        with_idle: bool,
        reports: &mut Vec<TenantReport>,
    ) -> bool {
        let indices = cursor.step(self.tenants.items.span());
        if indices.is_empty() {
            return false;
        }
        for id in indices.filter_map(|index| self.tenants.items.id_at(index)) {
            let tenant = &self.tenants.items[id];
            if tenant.is_idle() && !with_idle {
                continue;
            }
            let mut recent = tenant.recent;
            recent.update(self.clock.period, self.clock.now);
            let group = tenant
                .first_flow
                .and_then(|flow| self.tree[flow].group)
                .map(|id| &self.groups.items[id].name);
            let standing = if tenant.policy_version == self.policy_version {
                tenant.standing
            } else {
                Standing::unnamed(Weight::ONE)
            };
            reports.push(TenantReport {
                in_flight: tenant.in_flight as usize,
                queued: tenant.queued as usize,
                usage: recent.usage.into(),
                mean_wait: Duration::try_from_secs_f32(recent.waited_seconds / recent.admitted)
                    .unwrap_or_default(),
                ..self.report_terms(&tenant.name, standing, group)
            });
        }
        true
    }

    /// A report of what the policy gives a tenant, and of no activity.
    pub(super) fn report_terms(
        &self,
        name: &Name,
        standing: Standing,
        group: Option<&Name>,
    ) -> TenantReport {
        TenantReport {
            weight: self.tenant_weight(name, standing, None).get(),
            group: group.map(|name| (name.clone(), self.group_weight(name, None).get())),
            cap: self.cap(standing),
            ..TenantReport::absent(name.clone())
        }
    }

    /// The tenants that were rejected most, lately, and how often.
    pub(crate) fn recent_rejections(&mut self) -> impl Iterator<Item = (&Name, u64)> {
        self.rejections.counts(self.clock.period)
    }
}

//! Takes a partition's snapshot, in steps short enough that requests do not notice.

use super::partition::Partition;
use super::snapshot::{PartitionSnapshot, TenantSnapshot};
use super::sync;
use crate::name::{Name, NameMap};
use crate::scheduler::{Cursor, Scheduler};

const TOP: usize = 10;
const MEASURES: [fn(&TenantSnapshot) -> f64; 4] = [
    |tenant| tenant.in_flight as f64,
    |tenant| tenant.queued as f64,
    |tenant| tenant.recent_share,
    |tenant| tenant.recent_rejections as f64,
];

impl Partition {
    pub(super) fn snapshot(&self, draining: bool) -> PartitionSnapshot {
        self.in_steps(Scheduler::forget_step);
        let (mut snapshot, rejections) = self.locked(|state, _| {
            let (scheduler, last) = (&mut state.scheduler, state.following.last);
            let snapshot = PartitionSnapshot {
                name: Name::clone(&self.name),
                draining,
                capacity: scheduler.limits().capacity,
                ceiling: scheduler.ceiling(),
                feed_state: state.following.state,
                adaptive_ceiling: last.map(|last| last.ceiling),
                adaptive_ceiling_age: last
                    .map(|last| sync::now().saturating_duration_since(last.at)),
                classes: scheduler.classes(),
                tracked_tenants: scheduler.tracked_tenants(),
                top_tenants: Vec::new(),
            };
            (
                snapshot,
                scheduler.recent_rejections().map(|(name, count)| (name.clone(), count)).collect(),
            )
        });
        snapshot.top_tenants = self.top_tenants(rejections);
        snapshot
    }

    fn top_tenants(&self, mut rejections: NameMap<u64>) -> Vec<TenantSnapshot> {
        let (mut cursor, mut reports) = (Cursor::default(), Vec::new());
        let (mut tenants, mut total_usage) = (Vec::new(), 0.0);
        while self.locked(|state, _| state.scheduler.report_step(&mut cursor, &mut reports)) {
            for report in reports.drain(..) {
                total_usage += report.usage;
                tenants.push(TenantSnapshot {
                    recent_rejections: rejections.remove(&report.name).unwrap_or(0),
                    name: report.name,
                    in_flight: report.in_flight,
                    queued: report.queued,
                    recent_share: report.usage,
                    recent_wait: report.mean_wait,
                });
            }
            keep_top(&mut tenants);
        }
        tenants.extend(rejections.into_iter().map(|(name, recent_rejections)| TenantSnapshot {
            name,
            in_flight: 0,
            queued: 0,
            recent_share: 0.0,
            recent_wait: Default::default(),
            recent_rejections,
        }));
        keep_top(&mut tenants);
        for tenant in tenants.iter_mut().filter(|_| total_usage > 0.0) {
            tenant.recent_share /= total_usage;
        }
        tenants.sort_by(|a, b| {
            let demand = |tenant: &TenantSnapshot| {
                (tenant.in_flight + tenant.queued, tenant.recent_rejections)
            };
            demand(b)
                .cmp(&demand(a))
                .then(b.recent_share.total_cmp(&a.recent_share))
                .then_with(|| a.name().cmp(b.name()))
        });
        tenants
    }
}

/// Keeps the tenants that are among the top by any measure, and above zero in it.
fn keep_top(tenants: &mut Vec<TenantSnapshot>) {
    let mut keep = vec![false; tenants.len()];
    for measure in MEASURES {
        let mut ranked: Vec<_> =
            tenants.iter().map(measure).zip(0..).filter(|&(value, _)| value > 0.0).collect();
        if ranked.len() > TOP {
            ranked.select_nth_unstable_by(TOP, |a, b| b.0.total_cmp(&a.0));
        }
        ranked.iter().take(TOP).for_each(|&(_, index): &(f64, usize)| keep[index] = true);
    }
    let mut keep = keep.into_iter();
    tenants.retain(|_| keep.next() == Some(true));
}

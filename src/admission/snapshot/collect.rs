//! Takes the snapshot, in steps short enough that requests do not notice.

use std::cmp::Ordering;

use super::fair_shares::Claims;
use super::{OverrideSnapshot, PartitionSnapshot, Snapshot, SubtenantSnapshot, TenantSnapshot};
use crate::admission::directory::Table;
use crate::admission::partition::Partition;
use crate::admission::registry::Registry;
use crate::admission::sync;
use crate::episode::RouteSnapshot;
use crate::name::{Name, NameMap};
use crate::policy::Limits;
use crate::scheduler::{Cursor, RouteReport, Setbacks, TenantReport};

const TOP: usize = 10;
const TOP_SUBTENANTS: usize = 5;
const MEASURES: [fn(&Row) -> f64; 6] = [
    |row| row.report.in_flight as f64,
    |row| row.report.queued as f64,
    |row| row.report.usage.recent(),
    |row| row.setbacks.rejections as f64,
    |row| row.setbacks.would_wait as f64,
    |row| row.setbacks.would_refuse as f64,
];

pub(in crate::admission) fn take(table: &Table, registry: &Registry) -> Snapshot {
    let mut removed = registry.partitions();
    removed.retain(|partition| table.find(partition).is_none() && !partition.is_drained());
    let declared = table.partitions.iter().map(|it| describe(&it.partition, false));
    let partitions =
        declared.chain(removed.iter().map(|partition| describe(partition, true))).collect();
    Snapshot { partitions, overrides: overrides(table, registry) }
}

pub(in crate::admission) fn overrides(table: &Table, registry: &Registry) -> Vec<OverrideSnapshot> {
    let is_enforced = table.rules.observing_partitions().count() == 0;
    let overrides = registry.overrides().into_iter().map(|(tenant, in_force)| OverrideSnapshot {
        tenant,
        is_enforced,
        order: in_force.order,
        expires_in: in_force.expiry.map(|expiry| expiry.saturating_duration_since(sync::now())),
    });
    let mut overrides: Vec<_> = overrides.collect();
    overrides.sort_by(|a, b| a.tenant().cmp(b.tenant()));
    overrides
}

fn describe(partition: &Partition, draining: bool) -> PartitionSnapshot {
    partition.in_steps(|scheduler, _| scheduler.forget_step() || scheduler.has_due_work());
    let (mut snapshot, setbacks, episodes, mut routes) = partition.locked(|state, _| {
        let (decision, last) = (state.binding_decision(), state.following.last);
        let Limits { observe: observing, capacity, .. } = *state.scheduler.limits();
        let mut readings = state.scheduler.readings();
        let snapshot = PartitionSnapshot {
            name: Name::clone(&partition.name),
            draining,
            observing,
            capacity,
            ceiling: readings.ceiling(),
            feed_state: state.following.state,
            adaptive_ceiling: last.map(|last| last.ceiling),
            adaptive_ceiling_age: last.map(|last| sync::now().saturating_duration_since(last.at)),
            decision,
            rejected_early: readings.rejected_early(),
            rate_limited_for: readings.rate_limited_for(None),
            learned_rate: readings.learned_rate(),
            classes: readings.classes(),
            tracked_tenants: readings.tracked_tenants(),
            top_tenants: Vec::new(),
            episodes: Vec::new(),
            top_routes: Vec::new(),
        };
        (snapshot, readings.recent_setbacks(), readings.episodes(), readings.routes())
    });
    snapshot.episodes = episodes.iter().map(|report| partition.describe(report)).collect();
    let busyness =
        |route: &RouteReport| (route.limit.is_some(), f64::from(route.load) + route.usual_load);
    routes.retain(|route| busyness(route) > (false, 0.0));
    routes.sort_by(|a, b| busyness(b).partial_cmp(&busyness(a)).unwrap_or(Ordering::Equal));
    snapshot.top_routes =
        routes.iter().take(TOP).map(|it| RouteSnapshot::new(it, &partition.finder)).collect();
    snapshot.top_tenants = top_tenants(partition, setbacks, snapshot.ceiling);
    snapshot
}

fn top_tenants(
    partition: &Partition,
    mut setbacks: NameMap<Setbacks>,
    ceiling: usize,
) -> Vec<TenantSnapshot> {
    let mut cursor = Cursor::default();
    let (mut rows, mut claims, mut usage) = (Vec::new(), Claims::default(), 0.0);
    while let Some(reports) =
        partition.locked(|state, _| state.scheduler.readings().tenants(&mut cursor, true))
    {
        for report in reports {
            claims.add(&report);
            usage += report.usage.recent();
            rows.push(Row { setbacks: setbacks.remove(&report.name).unwrap_or_default(), report });
        }
        keep_top(&mut rows);
    }
    rows.extend(
        setbacks
            .into_iter()
            .map(|(name, setbacks)| Row { report: TenantReport::absent(name), setbacks }),
    );
    keep_top(&mut rows);
    rows.sort_by(|a, b| {
        let demand =
            |row: &Row| (row.report.in_flight + row.report.queued, row.setbacks.rejections);
        let by_usage = b.report.usage.recent().total_cmp(&a.report.usage.recent());
        demand(b)
            .cmp(&demand(a))
            .then(by_usage)
            .then_with(|| a.report.name.as_str().cmp(b.report.name.as_str()))
    });
    let mut fair_share = claims.allocate(ceiling);
    let tenant = |Row { report, setbacks }| TenantSnapshot {
        recent_share: if usage > 0.0 { report.usage.recent() / usage } else { 0.0 },
        fair_share: fair_share(&report),
        rate_limited_for: partition
            .locked(|state, _| state.scheduler.readings().rate_limited_for(Some(&report.name))),
        top_subtenants: top_subtenants(partition, &report.name),
        name: report.name,
        in_flight: report.in_flight,
        queued: report.queued,
        recent_wait: report.mean_wait,
        setbacks,
    };
    rows.into_iter().map(tenant).collect()
}

fn top_subtenants(partition: &Partition, tenant: &Name) -> Vec<SubtenantSnapshot> {
    let all = partition.locked(|state, _| state.scheduler.readings().subtenants(tenant));
    let mut all =
        Vec::from_iter(all.into_iter().map(|(name, held)| SubtenantSnapshot { name, held }));
    let demand = |subtenant: &SubtenantSnapshot| subtenant.in_flight() + subtenant.queued();
    all.sort_by(|a, b| demand(b).cmp(&demand(a)).then_with(|| a.name().cmp(b.name())));
    all.truncate(TOP_SUBTENANTS);
    all
}

struct Row {
    report: TenantReport,
    setbacks: Setbacks,
}

/// Keeps the tenants that are among the top by any measure, and above zero in it.
fn keep_top(tenants: &mut Vec<Row>) {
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

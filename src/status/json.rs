//! The snapshot as JSON. Scripts depend on these keys: add to them, but never change one.

use serde_json::{Map, Value, json};

use crate::admission::{
    Admission, OverrideSnapshot, PartitionSnapshot, Snapshot, SubtenantSnapshot, TenantSnapshot,
};
use crate::episode::{Episode, RouteSnapshot};
use crate::name::Name;
use crate::revision::FeedState;
use crate::ticket::Class;

pub(super) fn snapshot(
    snapshot: &Snapshot,
    included: &[Admission],
    admin_path: Option<&str>,
) -> String {
    let mut partitions = Vec::from_iter(snapshot.partitions().iter().map(partition));
    for admission in included {
        partitions.extend(admission.snapshot().partitions().iter().map(|it| {
            let mut entry = partition(it);
            entry["name"] = format!("{}/{}", admission.name().as_str(), it.name()).into();
            entry
        }));
    }
    let mut document = json!({
        "in_flight": snapshot.in_flight(),
        "queued": snapshot.queued(),
        "tracked_tenants": snapshot.tracked_tenants(),
        "partitions": partitions,
        "overrides": overrides(snapshot.overrides()),
    });
    if let Some(path) = admin_path {
        document["admin_path"] = path.into();
    }
    document.to_string()
}

pub(crate) fn overrides(overrides: &[OverrideSnapshot]) -> Value {
    overrides.iter().map(tenant_override).collect()
}

/// Adds a key that is left out when it has no value.
fn add(entry: &mut Value, key: &str, value: Option<impl Into<Value>>) {
    if let Some(value) = value {
        entry[key] = value.into();
    }
}

fn partition(partition: &PartitionSnapshot) -> Value {
    let class = |class: Class| {
        let counts = json!({ "in_flight": partition.class_in_flight(class), "queued": partition.class_queued(class) });
        (class.to_string(), counts)
    };
    let feed_state = partition.feed_state().map(|state| match state {
        FeedState::Live => "live",
        FeedState::Missing => "missing",
        FeedState::Expired => "expired",
        FeedState::Ended => "ended",
    });
    let bounded = |limit: usize| Some(limit).filter(|&limit| limit != usize::MAX);
    let mut entry = json!({
        "name": partition.name(),
        "draining": partition.is_draining(),
        "observing": partition.is_observing(),
        "capacity": bounded(partition.capacity()),
        "ceiling": bounded(partition.ceiling()),
        "feed_state": feed_state,
        "adaptive_ceiling": partition.adaptive_ceiling(),
        "adaptive_ceiling_age_seconds": partition.adaptive_ceiling_age().map(|age| age.as_secs_f64()),
        "decision": partition.decision().map(|decision| json!({ "ceiling": decision.ceiling(), "reason": decision.reason() })),
        "in_flight": partition.in_flight(),
        "queued": partition.queued(),
        "tracked_tenants": partition.tracked_tenants(),
        "classes": Map::from_iter(Class::ALL.map(class)),
        "top_tenants": Value::from_iter(partition.top_tenants().iter().map(tenant)),
    });
    if partition.rejected_early() > 0 {
        entry["rejected_early"] = partition.rejected_early().into();
    }
    add(
        &mut entry,
        "rate_limited_for_seconds",
        partition.rate_limited_for().map(|time| time.as_secs_f64()),
    );
    add(&mut entry, "learned_rate", partition.learned_rate());
    if !partition.top_routes().is_empty() {
        entry["top_routes"] = partition.top_routes().iter().map(route).collect();
    }
    if !partition.episodes().is_empty() {
        entry["episodes"] = partition.episodes().iter().map(episode).collect();
    }
    entry
}

fn route(route: &RouteSnapshot) -> Value {
    json!({
        "name": route.name(),
        "in_flight": route.in_flight(),
        "usual_in_flight": route.usual_in_flight(),
        "latency_seconds": route.latency().map(|time| time.as_secs_f64()),
        "usual_latency_seconds": route.usual_latency().map(|time| time.as_secs_f64()),
        "limit": route.limit(),
    })
}

fn episode(episode: &Episode) -> Value {
    let started = episode.started().duration_since(std::time::UNIX_EPOCH).unwrap_or_default();
    let tenant = |(name, share): &(Name, f64)| json!({ "name": name.as_str(), "share": share });
    json!({
        "started_at": started.as_secs_f64(),
        "duration_seconds": episode.duration().as_secs_f64(),
        "ongoing": episode.is_ongoing(),
        "enforced": episode.is_enforced(),
        "routes": Value::from_iter(episode.routes().iter().map(route)),
        "tenants": Value::from_iter(episode.tenants.iter().map(tenant)),
        "delayed": episode.delayed(),
        "rejected": episode.rejected(),
        "summary": episode.to_string(),
    })
}

fn tenant(tenant: &TenantSnapshot) -> Value {
    let mut entry = json!({
        "name": tenant.name(),
        "in_flight": tenant.in_flight(),
        "queued": tenant.queued(),
        "recent_share": tenant.recent_share(),
        "fair_share": tenant.fair_share(),
        "recent_wait_seconds": tenant.recent_wait().as_secs_f64(),
        "recent_rejections": tenant.recent_rejections(),
    });
    if tenant.recent_would_wait() + tenant.recent_would_refuse() > 0 {
        entry["recent_would_wait"] = tenant.recent_would_wait().into();
        entry["recent_would_refuse"] = tenant.recent_would_refuse().into();
    }
    add(
        &mut entry,
        "rate_limited_for_seconds",
        tenant.rate_limited_for().map(|time| time.as_secs_f64()),
    );
    if !tenant.top_subtenants().is_empty() {
        let subtenant = |it: &SubtenantSnapshot| json!({ "name": it.name(), "in_flight": it.in_flight(), "queued": it.queued() });
        entry["top_subtenants"] = tenant.top_subtenants().iter().map(subtenant).collect();
    }
    entry
}

fn tenant_override(order: &OverrideSnapshot) -> Value {
    let mut entry = json!({
        "tenant": order.tenant(),
        "max_in_flight": order.max_in_flight(),
        "expires_in_seconds": order.expires_in().map(|left| left.as_secs_f64()),
    });
    add(&mut entry, "request_rate", order.request_rate().map(|rate| rate.to_string()));
    add(&mut entry, "cost_rate", order.cost_rate().map(|rate| rate.to_string()));
    if !order.is_enforced() {
        entry["enforced"] = false.into();
    }
    entry
}

//! Tracing events. Tenant ids appear only at debug level and in the admin service's record, and names are always escaped.

use crate::episode::Episode;
use crate::name::Name;
use crate::policy::Override;
use crate::rejection::Rejection;
use crate::revision::FeedState;

pub(super) const TARGET: &str = "tower_fair_admission";

/// Emits an event. A subscriber that panics loses the event, and harms no request.
macro_rules! emit {
    ($level:ident, $($event:tt)*) => {
        crate::unwind::contain(|| tracing::$level!(target: TARGET, $($event)*))
    };
}

pub(crate) fn rejected(rejection: &Rejection) {
    emit!(debug,
        tenant = ?rejection.tenant,
        partition = ?rejection.partition,
        reason = rejection.reason().as_str(),
        "request rejected",
    );
}

pub(crate) fn first_refusal() {
    emit!(
        warn,
        "the extractor found no tenant in a request; if that is so for all, put authentication outside the admission layer"
    );
}

pub(crate) fn plain_layer_under_tonic() {
    emit!(
        error,
        "under tonic, call `.http()` on the admission layer; without it, streams are not limited"
    );
}

pub(crate) fn first_unknown_partition(name: Option<&Name>) {
    emit!(
        warn,
        partition = name.map(tracing::field::debug),
        "a ticket names a partition that the policy does not declare; later ones are only counted"
    );
}

pub(crate) fn unknown_tier(partition: &Name, tier: &Name) {
    emit!(
        warn,
        ?partition,
        ?tier,
        "a ticket names a tier that the policy does not declare, so it gets the default tenant's settings; later ones are only counted"
    );
}

pub(crate) fn case_mismatch(partition: &Name, named: &Name, seen: &Name) {
    emit!(
        warn,
        ?partition,
        "the policy or an override names a tenant that differs only in case from one with traffic; the debug log has both names"
    );
    emit!(debug, ?named, ?seen, "the names that differ only in case");
}

/// Logs the start of an episode, or its end.
pub(crate) fn episode(partition: &Name, episode: &Episode) {
    let routes = Vec::from_iter(episode.routes().iter().map(|route| route.name()));
    let (enforced, delayed, rejected) =
        (episode.is_enforced(), episode.delayed(), episode.rejected());
    let seconds = episode.duration().as_secs_f64();
    match (episode.is_ongoing(), enforced) {
        (true, true) => emit!(
            warn,
            ?partition,
            ?routes,
            "requests are late, so routes are limited; the status page says who holds them"
        ),
        (true, false) => emit!(
            warn,
            ?partition,
            ?routes,
            "requests are late, so routes would be limited but for observe mode"
        ),
        (false, _) => emit!(
            info,
            ?partition,
            ?routes,
            enforced,
            seconds,
            delayed,
            rejected,
            "no route is limited any more"
        ),
    };
    emit!(debug, tenants = ?Vec::from_iter(episode.tenants()), "the tenants that held most in that episode");
}

pub(crate) fn override_not_enforced(partition: &Name) {
    emit!(warn, ?partition, "overrides are not enforced, because the partition is in observe mode");
}

pub(crate) fn ceiling_changed(partition: &Name, ceiling: usize) {
    emit!(debug, ?partition, ceiling, "ceiling changed");
}

pub(crate) fn ceiling_lapsed(partition: &Name, cause: FeedState, ceiling: usize) {
    emit!(warn, ?partition, ?cause, ceiling, "the feed has no ceiling; using the fallback");
}

pub(crate) fn ceiling_restored(partition: &Name, ceiling: usize) {
    emit!(info, ?partition, ceiling, "the feed has a ceiling again");
}

pub(crate) fn reconfigured(admission: &Name) {
    emit!(info, ?admission, "policy replaced");
}

pub(crate) fn closed(admission: &Name) {
    emit!(info, ?admission, "admission closed");
}

pub(crate) fn override_changed(tenant: &Name, order: Option<Override>) {
    emit!(info, ?order, "a tenant's override changed");
    emit!(debug, ?tenant, "the tenant of that override");
}

/// An audit record, which would be of no use without the tenant.
#[cfg(feature = "admin")]
pub(crate) fn admin_change(operator: &str, tenant: &str, order: Option<Override>) {
    let Some(Override { max_in_flight, lifetime, evict_queued, request_rate, cost_rate }) = order
    else {
        emit!(info, ?operator, ?tenant, "an operator lifted an override");
        return;
    };
    let expires_in_seconds =
        (lifetime != std::time::Duration::MAX).then_some(lifetime.as_secs_f64());
    emit!(
        info,
        ?operator,
        ?tenant,
        max_in_flight,
        expires_in_seconds,
        evict_queued,
        request_rate = request_rate.map(tracing::field::display),
        cost_rate = cost_rate.map(tracing::field::display),
        "an operator set an override"
    );
}

/// Not the message, which may name a tenant.
#[cfg(feature = "config")]
pub(crate) fn reload_refused(file: &std::path::Path, error: &crate::policy::PolicyError) {
    emit!(warn, ?file, line = error.line(), "policy file refused; the running policy stays");
    emit!(debug, error = ?error.to_string(), "why the policy file was refused");
}

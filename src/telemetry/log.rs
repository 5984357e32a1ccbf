//! Tracing events. Tenant ids appear at debug level only, and names are always escaped.

use crate::name::Name;
use crate::policy::Override;
use crate::rejection::Rejection;
use crate::revision::FeedState;

pub(super) const TARGET: &str = "tower_fair_admission";

pub(crate) fn rejected(rejection: &Rejection) {
    tracing::debug!(
        target: TARGET,
        tenant = ?rejection.tenant,
        partition = ?rejection.partition,
        reason = rejection.reason().as_str(),
        "request rejected",
    );
}

pub(crate) fn first_refusal() {
    tracing::warn!(target: TARGET, "the extractor found no tenant in a request; if that is so for all, put authentication outside the admission layer");
}

pub(crate) fn ceiling_changed(partition: &Name, ceiling: usize) {
    tracing::debug!(target: TARGET, ?partition, ceiling, "ceiling changed");
}

pub(crate) fn ceiling_lapsed(partition: &Name, cause: FeedState, ceiling: usize) {
    tracing::warn!(target: TARGET, ?partition, ?cause, ceiling, "the feed has no ceiling; using the fallback");
}

pub(crate) fn ceiling_restored(partition: &Name, ceiling: usize) {
    tracing::info!(target: TARGET, ?partition, ceiling, "the feed has a ceiling again");
}

pub(crate) fn reconfigured(admission: &Name) {
    tracing::info!(target: TARGET, ?admission, "policy replaced");
}

pub(crate) fn closed(admission: &Name) {
    tracing::info!(target: TARGET, ?admission, "admission closed");
}

pub(crate) fn override_changed(tenant: &Name, order: Option<Override>) {
    tracing::info!(target: TARGET, ?order, "a tenant's override changed");
    tracing::debug!(target: TARGET, ?tenant, "the tenant of that override");
}

/// Not the message, which may name a tenant.
#[cfg(feature = "config")]
pub(crate) fn reload_refused(file: &std::path::Path, error: &crate::policy::PolicyError) {
    tracing::warn!(target: TARGET, ?file, line = error.line(), "policy file refused; the running policy stays");
    tracing::debug!(target: TARGET, error = ?error.to_string(), "why the policy file was refused");
}

//! The name, unit and description of each metric.

use metrics::Unit;

/// The label of whatever the policy does not name.
pub(super) const OTHER: &str = "other";

#[derive(Clone, Copy)]
pub(super) struct Metric {
    pub(super) name: &'static str,
    pub(super) unit: Unit,
    pub(super) description: &'static str,
}

macro_rules! define {
    ($($(#[$only:meta])? $constant:ident = $name:literal, $unit:ident, $description:literal;)*) => {$(
        $(#[$only])?
        pub(super) const $constant: Metric =
            Metric { name: concat!("fair_admission_", $name), unit: Unit::$unit, description: $description };
    )*};
}

define! {
    ADMITTED = "admitted_total", Count, "Requests that were given a permit.";
    REJECTED = "rejected_total", Count, "Requests that were rejected, by reason.";
    REJECTED_EARLY = "rejected_early_total", Count, "Requests that were rejected because they could not be answered in time.";
    CANCELLED = "cancelled_total", Count, "Requests that were dropped before they had an outcome.";
    EXEMPT = "exempt_total", Count, "Requests that bypassed admission.";
    UNKNOWN_PARTITION = "unknown_partition_total", Count, "Tickets that named an undeclared partition.";
    UNKNOWN_TIER = "unknown_tier_total", Count, "Tickets that named an undeclared tier.";
    DISPLACEMENTS = "displacements_total", Count, "Waiting requests that lost their place to another.";
    PROMOTIONS = "promotions_total", Count, "Dispatches of a starved class ahead of a higher one.";
    REVOKED = "revoked_total", Count, "Admitted requests whose slot was taken back, by reason.";
    OBSERVED = "observed_total", Count, "Requests let in by observe mode, by what would have happened.";
    QUEUE_WAIT = "queue_wait_seconds", Seconds, "How long admitted requests waited for a slot.";
    QUEUED = "queued", Count, "Requests waiting for a slot.";
    IN_FLIGHT = "in_flight", Count, "Slots that requests hold.";
    PROVISIONAL_COST = "provisional_cost_total", Count, "The cost on the tickets of admitted requests.";
    SETTLED_COST = "settled_cost_total", Count, "The final cost of requests, such as tokens.";
    REFUNDS = "refunds_total", Count, "Requests whose provisional charge was erased.";
    TENANT_ADMITTED = "tenant_admitted_total", Count, "Requests that were given a permit, by tenant.";
    TENANT_REJECTED = "tenant_rejected_total", Count, "Requests that were rejected, by tenant.";
    TENANT_SETTLED_COST = "tenant_settled_cost_total", Count, "The final cost of requests, by tenant.";
    TIER_ADMITTED = "tier_admitted_total", Count, "Requests that were given a permit, by tier.";
    TIER_REJECTED = "tier_rejected_total", Count, "Requests that were rejected, by tier.";
    TIER_SETTLED_COST = "tier_settled_cost_total", Count, "The final cost of requests, by tier.";
    TENANT_OBSERVED = "tenant_observed_total", Count, "Requests let in by observe mode, by tenant and by what would have happened.";
    TIER_OBSERVED = "tier_observed_total", Count, "Requests let in by observe mode, by tier and by what would have happened.";
    TIER_QUEUE_WAIT = "tier_queue_wait_seconds", Seconds, "How long admitted requests waited for a slot, by tier.";
    OVER_RATE = "over_rate_total", Count, "Requests that a rate kept from starting at once, by whose rate it was.";
    TENANT_OVER_RATE = "tenant_over_rate_total", Count, "Requests that their tenant's rate kept from starting at once, by tenant.";
    TIER_OVER_RATE = "tier_over_rate_total", Count, "Requests that their tenant's rate kept from starting at once, by tier.";
    QUOTAS_DROPPED = "quotas_dropped_total", Count, "Tenants whose use of their rates was forgotten for lack of room.";
    UPSTREAM_REFUSALS = "upstream_refusals_total", Count, "Requests that an upstream refused for its rate.";
    EPISODES = "episodes_total", Count, "Spells in which routes were limited because requests were late.";
    LIMITING = "limiting", Count, "1 while routes are limited because requests were late.";
    CAPACITY = "capacity", Count, "The static capacity, in slots.";
    CEILING = "ceiling", Count, "The ceiling in force, in slots.";
    ADAPTIVE_CEILING = "adaptive_ceiling", Count, "The last ceiling from the capacity feed, in slots.";
    ADAPTIVE_CEILING_TIMESTAMP = "adaptive_ceiling_timestamp_seconds", Seconds, "When the feed last set the ceiling, in Unix time.";
    CEILING_LAPSED = "ceiling_lapsed", Count, "1 while the feed has no ceiling and the fallback applies.";
    DECISIONS = "controller_decisions_total", Count, "Decisions that a controller published, by reason.";
    #[cfg(feature = "fleet-no-provider")]
    FLEET_FALLBACK = "fleet_fallback", Count, "1 while the fleet's server is out of reach and the fallback applies.";
    #[cfg(feature = "fleet-no-provider")]
    FLEET_REPLICAS = "fleet_replicas", Count, "The replicas that hold a lease, when last heard.";
    #[cfg(feature = "fleet-no-provider")]
    FLEET_CEILING = "fleet_ceiling", Count, "The ceiling of the whole fleet, when last heard.";
    #[cfg(feature = "scrape-no-provider")]
    SCRAPE_FAILURES = "scrape_failures_total", Count, "Scrapes of an engine that gave no report, by cause.";
    #[cfg(feature = "llm")]
    LLM_REFUSED = "llm_refused_total", Count, "Requests that the estimate layer answered itself, by code.";
    #[cfg(feature = "llm")]
    LLM_UNREADABLE = "llm_unreadable_total", Count, "Responses that kept their estimate, by cause.";
}

//! Version 1 of the file format. Files that it reads must read the same in every later release,
//! so keys may be added here, but never changed or removed.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::list::OneOrMore;
use super::table::{ByClass, ByName};
use super::values::{Preset, Spelled, Version};
use crate::name::Name;
use crate::policy::partition::Settings;
use crate::policy::{
    Charge, Fallback, Limits, PartitionPolicy, Policy, PolicyBuilder, PolicyError, ProfilePolicy,
    Rules, TenantPolicy, TenantRules,
};
use crate::rate::{Rate, RateSet};
use crate::ticket::Class;
use crate::weight::Weight;

type Value<T> = Option<Spelled<T>>;

fn plain<T>(value: Value<T>) -> Option<T> {
    value.map(|value| value.0)
}

/// Declares a table with a partition's settings between its own keys. `#[serde(flatten)]` would
/// lose both the check for unknown keys and the lines of errors.
macro_rules! with_settings {
    ($name:ident { $($before:tt)* } { $($after:tt)* }) => {
        with_settings!(
            $name { $($before)* } { $($after)* }
            values {
                capacity: usize,
                queue_budget: usize,
                max_queued_requests_per_tenant: usize,
                queue_timeout: Duration,
                starvation_threshold: Duration,
                promotion_share: f64,
                max_tracked_tenants: usize,
                fallback: Fallback,
                headroom: usize,
                preemption: Option<Class>,
                idle_timeout: Duration
            }
            flags { displacement, observe, adaptive, deadline_aware, yield_before_call, share_profiles }
            by_class {
                class_queue_timeout: Duration,
                class_starvation_threshold: Duration,
                reserved_slots: usize,
                reserved_share: f64
            }
        );
    };
    (
        $name:ident { $($before:tt)* } { $($after:tt)* }
        values { $($value:ident: $value_type:ty),* }
        flags { $($flag:ident),* }
        by_class { $($table:ident: $table_type:ty),* }
    ) => {
        #[derive(Default, Deserialize, Serialize)]
        #[serde(deny_unknown_fields, expecting = "a table")]
        pub(super) struct $name {
            $($before)*
            #[serde(skip_serializing_if = "Option::is_none")]
            preset: Value<Preset>,
            $(#[serde(skip_serializing_if = "Option::is_none")] $value: Value<$value_type>,)*
            $(#[serde(skip_serializing_if = "Option::is_none")] $flag: Option<bool>,)*
            #[serde(default, skip_serializing_if = "OneOrMore::is_empty")]
            request_rate: OneOrMore<Rate>,
            #[serde(default, skip_serializing_if = "OneOrMore::is_empty")]
            cost_rate: OneOrMore<Rate>,
            $(#[serde(default, skip_serializing_if = "ByClass::is_empty")] $table: ByClass<$table_type>,)*
            $($after)*
        }

        impl $name {
            fn settings(&self) -> Settings {
                Settings {
                    is_auto: self.preset.is_some(),
                    request_rate: self.request_rate.to_vec(),
                    cost_rate: self.cost_rate.to_vec(),
                    $($value: plain(self.$value),)*
                    $($flag: self.$flag,)*
                    $($table: self.$table.per_class(),)*
                }
            }

            fn of(limits: &Limits) -> Self {
                let timeout = limits.queue_timeout[Class::Default];
                let threshold = limits.starvation_threshold[Class::Default];
                Self {
                    capacity: Some(Spelled(limits.capacity)),
                    queue_budget: Some(Spelled(limits.queue_budget)),
                    max_queued_requests_per_tenant: Some(Spelled(limits.max_queued_requests_per_tenant)),
                    queue_timeout: Some(Spelled(timeout)),
                    starvation_threshold: Some(Spelled(threshold)),
                    promotion_share: Some(Spelled(limits.promotion_share)),
                    max_tracked_tenants: Some(Spelled(limits.max_tracked_tenants)),
                    fallback: Some(Spelled(limits.fallback)),
                    headroom: Some(Spelled(limits.headroom)),
                    preemption: Some(Spelled(limits.preemption)),
                    idle_timeout: Some(Spelled(limits.idle_timeout)),
                    displacement: Some(limits.displacement),
                    observe: Some(limits.observe),
                    // They are written only when on, so that the first release can read the rest.
                    adaptive: limits.adaptive.then_some(true),
                    deadline_aware: limits.deadline_aware.then_some(true),
                    yield_before_call: limits.yield_before_call.then_some(true),
                    share_profiles: limits.share_profiles.then_some(true),
                    request_rate: OneOrMore::of(&limits.rates.requests),
                    cost_rate: OneOrMore::of(&limits.rates.cost),
                    class_queue_timeout: ByClass::unlike(limits.queue_timeout, timeout),
                    class_starvation_threshold: ByClass::unlike(limits.starvation_threshold, threshold),
                    reserved_slots: ByClass::unlike(limits.reserved_slots, 0),
                    reserved_share: ByClass::unlike(limits.reserved_share, 0.0),
                    ..Self::default()
                }
            }
        }
    };
}

with_settings!(Partition {} {});

with_settings!(Document {
    version: Value<Version>,
    #[serde(skip_serializing_if = "Option::is_none")]
    name: Option<String>,
    charge: Value<Charge>,
    #[serde(skip_serializing_if = "Option::is_none")]
    other_weight: Value<f64>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    other_excludes_tiers: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    default_partition: Option<String>,
    #[serde(default)]
    refuse_unknown_partitions: bool,
} {
    #[serde(default, skip_serializing_if = "ByName::is_empty")]
    partition: ByName<Partition>,
    #[serde(default, skip_serializing_if = "ByName::is_empty")]
    group: ByName<Spelled<f64>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    default_tenant: Option<Tenant>,
    #[serde(default, skip_serializing_if = "ByName::is_empty")]
    tier: ByName<Tenant>,
    #[serde(default, skip_serializing_if = "ByName::is_empty")]
    tenant: ByName<Tenant>,
    #[serde(default, skip_serializing_if = "ByName::is_empty")]
    profile: ByName<Profile>,
});

#[derive(Deserialize, Serialize)]
#[serde(deny_unknown_fields, expecting = "a table, such as `{ weight = 2 }`")]
struct Tenant {
    weight: Value<f64>,
    group: Option<String>,
    max_in_flight: Value<usize>,
    max_queued: Value<usize>,
    max_class: Value<Class>,
    blocked: Option<bool>,
    #[serde(default, skip_serializing_if = "OneOrMore::is_empty")]
    request_rate: OneOrMore<Rate>,
    #[serde(default, skip_serializing_if = "OneOrMore::is_empty")]
    cost_rate: OneOrMore<Rate>,
    #[serde(skip_serializing_if = "Option::is_none")]
    reject_over_rate: Option<bool>,
}

#[derive(Deserialize, Serialize)]
#[serde(deny_unknown_fields, expecting = "a table")]
struct Profile {
    #[serde(default, skip_serializing_if = "ByName::is_empty")]
    tenant_weight: ByName<Spelled<f64>>,
    #[serde(default, skip_serializing_if = "ByName::is_empty")]
    group_weight: ByName<Spelled<f64>>,
}

fn weight(weight: &Weight) -> Spelled<f64> {
    Spelled(weight.as_written())
}

impl Tenant {
    fn policy(self) -> TenantPolicy {
        let rules = TenantRules {
            weight: None,
            group: self.group.as_deref().map(Name::new),
            max_in_flight: plain(self.max_in_flight),
            max_queued: plain(self.max_queued),
            max_class: plain(self.max_class),
            blocked: self.blocked,
            rates: RateSet { requests: self.request_rate.to_vec(), cost: self.cost_rate.to_vec() },
            reject_over_rate: self.reject_over_rate,
        };
        TenantPolicy { weight: plain(self.weight), rules }
    }

    fn of(rules: &TenantRules) -> Self {
        Self {
            weight: rules.weight.as_ref().map(weight),
            group: rules.group.as_ref().map(|name| name.as_str().to_owned()),
            max_in_flight: rules.max_in_flight.map(Spelled),
            max_queued: rules.max_queued.map(Spelled),
            max_class: rules.max_class.map(Spelled),
            blocked: rules.blocked,
            request_rate: OneOrMore::of(&rules.rates.requests),
            cost_rate: OneOrMore::of(&rules.rates.cost),
            reject_over_rate: rules.reject_over_rate,
        }
    }
}

impl Document {
    pub(super) fn build(self) -> Result<Policy, PolicyError> {
        if self.version.is_none() {
            return Err(PolicyError::new(
                "version",
                "not set",
                "given: start the file with `version = 1`",
            ));
        }
        // Some formats and tools reorder tables, so "the first" would not be dependable.
        if self.partition.0.len() > 1 && self.default_partition.is_none() {
            return Err(PolicyError::new(
                "default_partition",
                "not set",
                "set when a file declares several partitions",
            ));
        }
        let profile = |profile: Profile| ProfilePolicy {
            tenants: profile.tenant_weight.declare(|weight| weight.0),
            groups: profile.group_weight.declare(|weight| weight.0),
        };
        let builder = PolicyBuilder {
            settings: self.settings(),
            name: self.name.as_deref().map(Name::new),
            charge: plain(self.charge).unwrap_or_default(),
            partitions: self
                .partition
                .declare(|partition| PartitionPolicy { settings: partition.settings() }),
            default_partition: self.default_partition.as_deref().map(Name::new),
            refuse_unknown_partitions: self.refuse_unknown_partitions,
            tenants: self.tenant.declare(Tenant::policy),
            tiers: self.tier.declare(Tenant::policy),
            default_tenant: self.default_tenant.map(Tenant::policy).unwrap_or_default(),
            groups: self.group.declare(|weight| weight.0),
            profiles: self.profile.declare(profile),
            other_weight: plain(self.other_weight),
            other_excludes_tiers: self.other_excludes_tiers,
        };
        builder.build()
    }

    pub(super) fn describe(rules: &Rules) -> Self {
        let default_partition = rules.partitions.names().nth(rules.default_partition as usize);
        let limits = match rules.declares_partitions {
            false => Self::of(rules.default_limits()),
            true => Self {
                default_partition: default_partition.map(|name| name.as_str().to_owned()),
                partition: ByName::of(&rules.partitions, Partition::of),
                ..Self::default()
            },
        };
        Self {
            version: Some(Spelled(Version)),
            name: Some(rules.name.as_str().to_owned()),
            charge: Some(Spelled(rules.charge)),
            other_weight: rules.other_weight.as_ref().map(weight),
            other_excludes_tiers: rules.other_excludes_tiers,
            refuse_unknown_partitions: rules.refuse_unknown_partitions,
            group: ByName::of(&rules.groups, weight),
            default_tenant: (rules.default_tenant != TenantRules::default())
                .then(|| Tenant::of(&rules.default_tenant)),
            tier: ByName::of(&rules.tiers, Tenant::of),
            tenant: ByName::of(&rules.tenants, Tenant::of),
            profile: ByName::of(&rules.profiles, |table| Profile {
                tenant_weight: ByName::of(&table.tenants, weight),
                group_weight: ByName::of(&table.groups, weight),
            }),
            ..limits
        }
    }
}

//! Every partition that still exists, declared or draining, and the changes that reach them all.

use std::sync::{Arc, Weak};

use tokio::time::Instant;

use super::feed::{Feed, Update, Watcher};
use super::partition::Partition;
use super::sync::{self, Mutex};
use crate::name::{Name, NameMap};
use crate::policy::{Override, Rules};
use crate::rejection::Reason;
use crate::route::RouteFinder;
use crate::scheduler::{Chore, Throttle, Time};

pub(super) struct Registry {
    /// This lock also serialises revisions, overrides and changes of policy. No request takes it.
    feed: Mutex<Option<Feed>>,
    members: Mutex<Members>,
    pub(super) finder: Arc<RouteFinder>,
}

#[derive(Default)]
struct Members {
    /// They are weak, because a removed partition lasts only as long as its requests.
    partitions: Vec<Weak<Partition>>,
    closed: bool,
    overrides: NameMap<OverrideInForce>,
    last_serial: u64,
}

impl Members {
    fn drop_expired_overrides(&mut self) {
        let now = sync::now();
        self.overrides.retain(|_, in_force| in_force.expiry.is_none_or(|expiry| expiry > now));
    }
}

#[derive(Clone, Copy)]
pub(crate) struct OverrideInForce {
    pub(crate) order: Override,
    /// It tells an override that has been set again from the earlier one.
    #[cfg_attr(not(feature = "fleet-no-provider"), allow(dead_code))]
    pub(crate) serial: u64,
    /// It is `None` for an override that never expires.
    pub(crate) expiry: Option<Instant>,
}

impl Registry {
    pub(super) fn new(feed: Option<Feed>) -> Self {
        Self {
            feed: Mutex::new(feed),
            members: Mutex::new(Members::default()),
            finder: Arc::default(),
        }
    }

    pub(super) fn partitions(&self) -> Vec<Arc<Partition>> {
        self.members.lock().partitions.iter().filter_map(Weak::upgrade).collect()
    }

    pub(super) fn update_feed(&self, update: Update) {
        if let Some(feed) = &mut *self.feed.lock() {
            feed.apply(update);
            self.partitions().iter().for_each(|partition| partition.follow(Some(feed)));
        }
    }

    /// Brings each partition that `rules` declares up to date, adding those that are new, and hands
    /// them to `install` in order, before any other change can begin.
    pub(super) fn declare<R>(
        &self,
        rules: &Arc<Rules>,
        watcher: Option<&Arc<Watcher>>,
        install: impl FnOnce(Vec<Arc<Partition>>) -> R,
    ) -> R {
        let feed = self.feed.lock();
        let existing = self.partitions();
        self.finder.switch(rules.partitions.iter().any(|(_, limits)| limits.has_routes()));
        let declared = rules.partitions.iter().map(|(name, limits)| {
            let partition = match existing.iter().find(|partition| *partition.name == *name) {
                Some(partition) => {
                    partition.reconfigure(rules, limits);
                    partition.clone()
                }
                None => self.add(Partition::new(
                    name,
                    rules,
                    limits,
                    self.finder.clone(),
                    watcher.cloned(),
                )),
            };
            partition.follow(feed.as_ref());
            partition
        });
        install(declared.collect())
    }

    fn add(&self, partition: Arc<Partition>) -> Arc<Partition> {
        let mut members = self.members.lock();
        members.partitions.retain(|member| member.strong_count() > 0);
        members.partitions.push(Arc::downgrade(&partition));
        let closed = members.closed;
        drop(members);
        for (tenant, in_force) in self.overrides() {
            apply_override(&partition, &tenant, Some(in_force));
        }
        if closed {
            close(&partition);
        }
        partition
    }

    /// Returns what is in force afterwards.
    pub(super) fn set_override(
        &self,
        tenant: &Name,
        order: Option<Override>,
    ) -> Option<OverrideInForce> {
        let _one_change_at_a_time = self.feed.lock();
        let mut members = self.members.lock();
        members.last_serial += 1;
        let in_force = order.map(|order| OverrideInForce {
            order,
            serial: members.last_serial,
            expiry: sync::now().checked_add(order.lifetime),
        });
        match in_force {
            Some(in_force) => members.overrides.insert(tenant.clone(), in_force),
            None => members.overrides.remove(tenant),
        };
        // Before the table grows, so that expired ones cannot pile up in it.
        if members.overrides.len() == members.overrides.capacity() {
            members.drop_expired_overrides();
        }
        drop(members);
        self.partitions().iter().for_each(|partition| apply_override(partition, tenant, in_force));
        in_force
    }

    pub(super) fn overrides(&self) -> Vec<(Name, OverrideInForce)> {
        let mut members = self.members.lock();
        members.drop_expired_overrides();
        members.overrides.iter().map(|(tenant, in_force)| (tenant.clone(), *in_force)).collect()
    }

    pub(super) fn refresh_metrics(&self) {
        let _one_change_at_a_time = self.feed.lock();
        self.partitions().iter().for_each(|partition| partition.refresh_metrics());
    }

    pub(super) fn close(&self) {
        self.members.lock().closed = true;
        self.partitions().iter().for_each(|partition| close(partition));
    }
}

fn close(partition: &Partition) {
    let mut chore = Chore::close();
    partition.in_steps(|scheduler, events| chore.step(scheduler, events));
    partition.shortage.raise();
}

fn apply_override(partition: &Partition, tenant: &Name, in_force: Option<OverrideInForce>) {
    let throttle = in_force.map(|OverrideInForce { order, expiry, .. }| Throttle {
        max_in_flight: order.max_in_flight,
        request_rate: order.request_rate,
        cost_rate: order.cost_rate,
        expiry: expiry.map_or(Time::NEVER, |expiry| partition.time_at(expiry)),
    });
    let eviction = in_force.filter(|in_force| in_force.order.evict_queued).map(|in_force| {
        if in_force.order.max_in_flight == 0 { Reason::Blocked } else { Reason::Displaced }
    });
    let mut chore = None;
    partition.in_steps(|scheduler, events| {
        let begin = || Chore::set_override(scheduler, tenant, throttle, eviction, events);
        chore.get_or_insert_with(begin).step(scheduler, events)
    });
}

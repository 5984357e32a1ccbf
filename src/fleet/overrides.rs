//! Keeps one replica's overrides the same as the fleet's. The change that reaches the server last wins.
//!
//! Each replica remembers the latest change of each tenant, removals included. If the server has an older
//! one or none, it has lost data, and the replica restores it.

use std::cmp::Ordering;
use std::sync::LazyLock;
use std::time::Duration;

use redis::{Cmd, FromRedisValue, ParsingError, Value};
use tokio::time::{Instant, sleep};

use super::link::{Link, Lua};
use super::member::TICKS_OF_PATIENCE;
use super::{Fleet, keys, random_id};
use crate::admission::{OverrideHandle, OverrideInForce};
use crate::name::{Name, NameMap};
use crate::policy::Override;
use crate::rate::Rate;
use crate::telemetry::fleet::OverrideLog;

static OVERRIDES: LazyLock<Lua> = LazyLock::new(|| Lua::new(include_str!("overrides.lua")));

/// It keeps an expiry within the whole numbers that Lua can count, and is over a thousand years.
const MAX_MILLIS: u128 = 1 << 45;

/// The server keeps a removal for this long.
const REMOVAL_LIFETIME: Duration = Duration::from_secs(3600);
/// Beyond this many tenants, the older half of the removals is forgotten.
const MAX_KNOWN: usize = 65_536;

/// The latest change of one tenant's override that the server is known to have had.
#[derive(Clone, Copy)]
struct Known {
    /// It is `None` after a removal or an expiry.
    local: Option<OverrideInForce>,
    /// The server's version at that change.
    set_in: u64,
}

/// What to store for one tenant. `set_in` is zero for a new change.
type Change = Known;

struct Stored {
    tenant: Name,
    set_in: u64,
    is_removal: bool,
    /// `None` for a removal, and for what a later release wrote that this one cannot read.
    order: Option<Override>,
}

impl FromRedisValue for Stored {
    fn from_redis_value(value: Value) -> Result<Self, ParsingError> {
        let (tenant, set_in, millis, limits): (String, _, i64, String) =
            FromRedisValue::from_redis_value(value)?;
        let lifetime = millis.try_into().map_or(Duration::MAX, Duration::from_millis);
        Ok(Self {
            tenant: Name::new(&tenant),
            set_in,
            is_removal: limits.is_empty(),
            order: decode(&limits).map(|order| order.expires_in(lifetime)),
        })
    }
}

pub(super) struct SharedOverrides {
    link: Link,
    key: String,
    tick: Duration,
    handle: OverrideHandle,
    log: OverrideLog,
    known: NameMap<Known>,
    /// The tenants whose latest change the server has lost.
    lost: Vec<Name>,
    answered_at: Instant,
    /// It is random, and changes when the server has lost the key.
    epoch: String,
    version: u64,
}

impl SharedOverrides {
    pub(super) fn new(fleet: &Fleet, handle: OverrideHandle) -> Self {
        Self {
            link: Link::new(fleet.server.clone()),
            key: keys::overrides(&fleet.name),
            tick: fleet.tick,
            handle,
            log: OverrideLog::default(),
            known: NameMap::default(),
            lost: Vec::new(),
            answered_at: Instant::now(),
            epoch: String::new(),
            version: 0,
        }
    }

    pub(super) async fn run(mut self) {
        while self.step().await.is_some() {
            sleep(self.tick).await;
        }
    }

    /// `None` once the admission is gone.
    async fn step(&mut self) -> Option<()> {
        let mut changes = self.changes()?;
        for tenant in &self.lost {
            if let Some(&known) = self.known.get(tenant) {
                changes.entry(tenant.clone()).or_insert(known);
            }
        }
        let arguments = |call: &mut Cmd| {
            call.arg((1, &self.key, &self.epoch, self.version, random_id()));
            for (tenant, Change { local, set_in }) in &changes {
                let left = local.and_then(|it| it.expiry).map(|expiry| expiry - Instant::now());
                let millis = left.map_or(-1, |left| left.as_millis().min(MAX_MILLIS) as i64);
                let limits = local.map(|it| encode(it.order)).unwrap_or_default();
                call.arg((tenant.as_bytes(), millis, limits, set_in));
            }
        };
        let answer: Result<(String, u64, bool, Option<Vec<Stored>>), _> =
            self.link.run(&OVERRIDES, arguments, self.tick * TICKS_OF_PATIENCE).await;
        self.log.exchanged(answer.as_ref().err().map(|failure| &failure.error as _));
        changes.retain(|_, change| change.set_in == 0);
        let Ok((epoch, version, has_losses, stored)) = answer else {
            // They may have arrived, so a later removal must be sent. No override has this serial number.
            for (tenant, local) in
                changes.into_iter().filter_map(|(tenant, it)| Some((tenant, it.local?)))
            {
                let local = Some(OverrideInForce { serial: 0, ..local });
                self.known.insert(tenant, Known { local, set_in: self.version });
            }
            return Some(());
        };
        (self.epoch, self.version) = (epoch, version);
        self.lost.clear();
        self.known.extend(
            changes.into_iter().map(|(tenant, it)| (tenant, Known { set_in: version, ..it })),
        );
        let silence = std::mem::replace(&mut self.answered_at, Instant::now()).elapsed();
        let may_have_missed_removals = silence >= REMOVAL_LIFETIME && !has_losses;
        stored.map_or(Some(()), |stored| self.reconcile(stored, may_have_missed_removals))
    }

    /// What has been set or removed here since the server last heard.
    fn changes(&mut self) -> Option<NameMap<Change>> {
        let (local, now) = (self.handle.list()?, Instant::now());
        let mut changes = NameMap::default();
        for (tenant, known) in &mut self.known {
            // One that has run out was not removed, and the server may have a newer one by now.
            known.local.take_if(|it| it.expiry.is_some_and(|expiry| expiry <= now));
            if known.local.is_some() && !local.contains_key(tenant) {
                changes.insert(tenant.clone(), Change { local: None, set_in: 0 });
            }
        }
        for (tenant, in_force) in local {
            let known = self.known.get(&tenant).and_then(|known| known.local);
            if known.is_none_or(|known| known.serial != in_force.serial) {
                changes.insert(tenant, Change { local: Some(in_force), set_in: 0 });
            }
        }
        Some(changes)
    }

    /// Puts the server's later changes in force, and notes which of those known here it lacks.
    fn reconcile(&mut self, stored: Vec<Stored>, may_have_missed_removals: bool) -> Option<()> {
        let unsent = self.changes()?;
        let mut absent: NameMap<_> = self
            .known
            .iter()
            .filter(|(_, it)| it.local.is_some())
            .map(|(tenant, _)| (tenant.clone(), ()))
            .collect();
        for Stored { tenant, set_in, is_removal, order } in stored {
            absent.remove(&tenant);
            let known = self.known.get(&tenant);
            match known.map_or(0, |known| known.set_in).cmp(&set_in) {
                _ if unsent.contains_key(&tenant) => {}
                Ordering::Greater => self.lost.push(tenant),
                Ordering::Less if order.is_some() || is_removal => {
                    let is_change = order.is_some() || known.is_some_and(|it| it.local.is_some());
                    let local = is_change.then(|| self.handle.set(&tenant, order)).flatten();
                    self.known.insert(tenant, Known { local, set_in });
                }
                // Setting it again would evict the tenant's requests again.
                Ordering::Less | Ordering::Equal => {}
            }
        }
        for tenant in absent.into_keys().filter(|tenant| !unsent.contains_key(tenant)) {
            if may_have_missed_removals {
                self.handle.set(&tenant, None);
                self.known.remove(&tenant);
            } else {
                self.lost.push(tenant);
            }
        }
        if self.known.len() > MAX_KNOWN {
            let mut versions = Vec::from_iter(self.known.values().map(|known| known.set_in));
            let median = *versions.select_nth_unstable(MAX_KNOWN / 2).1;
            self.known.retain(|_, known| known.local.is_some() || known.set_in > median);
        }
        Some(())
    }
}

/// Later releases may add fields at the end.
fn encode(order: Override) -> String {
    let [requests, cost] =
        [order.request_rate, order.cost_rate].map(|rate| rate.as_ref().map(Rate::to_string));
    let (requests, cost) = (requests.unwrap_or_default(), cost.unwrap_or_default());
    format!("{};{};{requests};{cost}", order.max_in_flight, order.evict_queued)
}

fn decode(limits: &str) -> Option<Override> {
    let [cap, evicts, requests, cost, ..] = limits.split(';').collect::<Vec<_>>()[..] else {
        return None;
    };
    let rate = |text: &str| (!text.is_empty()).then(|| text.parse()).transpose().ok();
    Some(Override {
        evict_queued: evicts.parse().ok()?,
        request_rate: rate(requests)?,
        cost_rate: rate(cost)?,
        ..Override::throttle(cap.parse().ok()?)
    })
}

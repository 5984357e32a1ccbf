//! Keeps one replica's overrides the same as the fleet's. The change that reaches the server last wins.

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

/// An override that this replica and the server are known to have had alike.
struct Agreed {
    local: OverrideInForce,
    /// The version in which the server got it, unless this replica has only just sent it.
    set_in: Option<u64>,
}

struct Stored {
    tenant: Name,
    set_in: u64,
    /// `None` if a later release wrote something that this one cannot read.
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
    agreed: NameMap<Agreed>,
    /// The serial numbers of those that were agreed until the server lost them. Any change goes before these.
    lost: NameMap<u64>,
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
            agreed: NameMap::default(),
            lost: NameMap::default(),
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
        let (local, now) = (self.handle.list()?, Instant::now());
        // One that has run out was not removed, and the server may have a newer one by now.
        self.agreed.retain(|_, agreed| agreed.local.expiry.is_none_or(|expiry| expiry > now));
        let changes = self.changes(&local);
        let restores = |tenant: &Name, in_force: &Option<OverrideInForce>| {
            in_force.is_some_and(|it| self.lost.get(tenant) == Some(&it.serial))
        };
        let arguments = |call: &mut Cmd| {
            call.arg((1, &self.key, &self.epoch, self.version, random_id()));
            for (tenant, in_force) in &changes {
                let expiry = in_force.and_then(|in_force| in_force.expiry);
                let millis =
                    expiry.map_or(-1, |expiry| (expiry - now).as_millis().min(MAX_MILLIS) as i64);
                call.arg((
                    tenant.as_bytes(),
                    millis,
                    in_force.map(|it| encode(it.order)).unwrap_or_default(),
                ));
                call.arg(restores(tenant, in_force));
            }
        };
        let answer = self.link.run(&OVERRIDES, arguments, self.tick * TICKS_OF_PATIENCE).await;
        self.log.exchanged(answer.as_ref().err().map(|failure| &failure.error as _));
        let Ok((epoch, version, stored)): Result<(String, _, Option<Vec<Stored>>), _> = answer
        else {
            // They may have arrived, so a later removal must be sent. No override has this serial number.
            for (tenant, local) in
                changes.into_iter().filter_map(|(tenant, set)| Some((tenant, set?)))
            {
                self.agreed.insert(
                    tenant,
                    Agreed { local: OverrideInForce { serial: 0, ..local }, set_in: None },
                );
            }
            return Some(());
        };

        // The server may have had a newer one than what was restored, so that is set again from its answer.
        let sent: Vec<_> = changes
            .into_iter()
            .map(|(tenant, set)| (restores(&tenant, &set).then_some(0), tenant, set))
            .collect();
        self.lost.clear();
        if epoch != self.epoch {
            self.lost
                .extend(self.agreed.drain().map(|(tenant, agreed)| (tenant, agreed.local.serial)));
        }
        (self.epoch, self.version) = (epoch, version);
        for (set_in, tenant, in_force) in sent {
            match in_force {
                Some(local) => self.agreed.insert(tenant, Agreed { local, set_in }),
                None => self.agreed.remove(&tenant),
            };
        }
        stored.map_or(Some(()), |stored| self.adopt(stored))
    }

    /// What has been set or removed here since it was last agreed.
    fn changes(&self, local: &NameMap<OverrideInForce>) -> NameMap<Option<OverrideInForce>> {
        let is_agreed = |tenant, serial| {
            self.agreed.get(tenant).is_some_and(|agreed| agreed.local.serial == serial)
        };
        let set = local.iter().filter(|(tenant, in_force)| !is_agreed(*tenant, in_force.serial));
        let removed = self.agreed.keys().filter(|tenant| !local.contains_key(*tenant));
        let set = set.map(|(tenant, in_force)| (tenant.clone(), Some(*in_force)));
        set.chain(removed.map(|tenant| (tenant.clone(), None))).collect()
    }

    /// Puts the server's overrides in force, except where a change here has yet to be sent.
    fn adopt(&mut self, stored: Vec<Stored>) -> Option<()> {
        let local = self.handle.list()?;
        let now = Instant::now();
        self.agreed.retain(|_, agreed| agreed.local.expiry.is_none_or(|expiry| expiry > now));
        let unsent = self.changes(&local);
        let stored: NameMap<_> =
            stored.into_iter().map(|stored| (stored.tenant.clone(), stored)).collect();
        self.agreed.retain(|tenant, _| {
            let stays = stored.contains_key(tenant) || unsent.contains_key(tenant);
            if !stays {
                self.handle.set(tenant, None);
            }
            stays
        });
        for (tenant, Stored { set_in, order, .. }) in
            stored.into_iter().filter(|(tenant, _)| !unsent.contains_key(tenant))
        {
            match self.agreed.get_mut(&tenant) {
                // Setting it again would evict the tenant's requests again.
                Some(agreed) if agreed.set_in.is_none_or(|known| known == set_in) => {
                    agreed.set_in = Some(set_in)
                }
                _ if order.is_none() => {}
                _ => {
                    let local = self.handle.set(&tenant, order)?;
                    self.agreed.insert(tenant, Agreed { local, set_in: Some(set_in) });
                }
            }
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

//! One ceiling and one policy across replicas. Needs the `fleet` feature, and Redis 7.0 or Valkey.
//!
//! On a short tick each replica reports its demand, and gets an expiring lease on part of the fleet's
//! ceiling. Weights, costs, classes, headroom, reservations, caps and rates then hold for the fleet as a
//! whole. No request waits for the server.
//!
//! ```no_run
//! use tokio::sync::watch;
//! use tower_fair_admission::fleet::{Fleet, FleetCeiling};
//! use tower_fair_admission::{Admission, CapacityRevision, Fallback, PartitionPolicy, Policy};
//!
//! # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! // Six replicas share 96 slots. Any one may lease them all; without the server each takes 16.
//! let partition = PartitionPolicy::new(96).fallback(Fallback::Ceiling(16));
//! let (ceilings, feed) = watch::channel(CapacityRevision::new());
//! let admission = Admission::with_feed(Policy::builder().partition("api", partition).build()?, feed)?;
//!
//! let fleet = Fleet::new("redis://:password@127.0.0.1:6379", "search")?;
//! let lease = tokio::spawn(fleet.join(&admission, FleetCeiling::new("api", 96), ceilings)?);
//!
//! // To shut down, let running requests finish, and give the lease back.
//! admission.close();
//! lease.await?;
//! # Ok(()) }
//! ```

mod caps;
mod demand;
mod error;
mod keys;
mod link;
mod lists;
mod member;
mod overrides;
mod prices;
mod rates;
mod schedule;
mod server;
mod tick;

use std::fmt;
use std::hash::{BuildHasher, RandomState};
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::Instant;

pub use self::error::FleetError;
use self::keys::Keys;
use self::link::{Link, Lua};
use self::member::Member;
use self::overrides::SharedOverrides;
use self::server::Server;
use crate::admission::{Admission, OverrideHandle};
use crate::name::Name;
use crate::policy::PolicyError;
use crate::revision::CapacityRevision;

/// The replicas that use one server under one name. See [`fleet`](self) for an example.
#[derive(Clone)]
#[must_use = "a fleet does nothing until it is joined"]
pub struct Fleet {
    server: Server,
    name: String,
    tick: Duration,
}

impl Fleet {
    /// `url` is `redis://[user:password@]host[:port][/db]`, or `rediss://` for TLS; in a cluster,
    /// that of any node. `name` is in every key, so that several services can use one server.
    ///
    /// It does not connect. For TLS it sets rustls's default provider, if the process has none yet.
    ///
    /// # Errors
    ///
    /// If the URL is not of that form, or needs TLS and the build has no provider for it.
    pub fn new(url: impl AsRef<str>, name: impl AsRef<str>) -> Result<Self, FleetError> {
        Self::with_seeds([url], name)
    }

    /// As [`new`](Self::new), with the URLs of several nodes of a cluster, so that a replica can start while
    /// one is down. It learns the other nodes from the first that answers.
    ///
    /// # Errors
    ///
    /// If there is no URL, or as `new`.
    pub fn with_seeds(
        urls: impl IntoIterator<Item = impl AsRef<str>>,
        name: impl AsRef<str>,
    ) -> Result<Self, FleetError> {
        Ok(Self {
            server: Server::new(urls)?,
            name: name.as_ref().to_owned(),
            tick: Duration::from_millis(250),
        })
    }

    /// Finds the primary through Redis Sentinel. The host in the fleet's own URL is then the name of the
    /// service, and its user, password and database are the primary's.
    ///
    /// ```
    /// # use tower_fair_admission::fleet::Fleet;
    /// let fleet = Fleet::new("redis://:password@mymaster", "search")?
    ///     .via_sentinels(["redis://10.0.0.1:26379", "redis://10.0.0.2:26379"])?;
    /// # Ok::<(), tower_fair_admission::fleet::FleetError>(())
    /// ```
    ///
    /// # Errors
    ///
    /// If the fleet has several seeds, or as [`with_seeds`](Self::with_seeds).
    pub fn via_sentinels(
        self,
        urls: impl IntoIterator<Item = impl AsRef<str>>,
    ) -> Result<Self, FleetError> {
        Ok(Self { server: self.server.via_sentinels(urls)?, ..self })
    }

    /// Checks the server's certificate against these roots, in PEM, instead of the system's.
    ///
    /// # Errors
    ///
    /// If the URL is not `rediss://`, or a certificate cannot be read.
    pub fn root_certificates(self, pem: impl AsRef<[u8]>) -> Result<Self, FleetError> {
        Ok(Self { server: self.server.trusting(pem.as_ref())?, ..self })
    }

    /// Sets the length of a tick, the time between reports, from 10 ms to a minute. The default is 250 ms. The server has two
    /// ticks to answer, and a lease lasts twelve. Give every replica the same.
    pub fn interval(self, tick: Duration) -> Self {
        Self { tick: tick.clamp(Duration::from_millis(10), Duration::from_secs(60)), ..self }
    }

    /// Tries every command that the fleet uses, on keys of its own, to find a wrong set-up at start-up. Nothing else needs
    /// it: a replica that cannot use the server runs on its fallback, and logs this same error.
    ///
    /// # Errors
    ///
    /// If the server does not answer within five seconds, refuses the password, is read-only, or
    /// has an access list that forbids the keys or a command.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future leaves nothing behind.
    pub async fn check(&self) -> Result<(), FleetError> {
        let (mut link, keys) = (Link::new(self.server.clone()), Keys::for_check(&self.name));
        let script = Lua::uncached(include_str!("check.lua"));
        let arguments = |call: &mut redis::Cmd| _ = call.arg(2).arg(&keys.0[..2]);
        link.run(&script, arguments, Duration::from_secs(5)).await.map_err(|failure| failure.error)
    }

    /// Makes the future that keeps one partition's lease, and publishes it on `ceilings`; spawn it.
    /// The partition's ceiling is zero from now until the first answer, or the first failure.
    ///
    /// Once the admission is [closed](Admission::close) and the partition has drained, or the partition is gone,
    /// the future gives the lease back and completes.
    ///
    /// # Errors
    ///
    /// If `ceilings` does not send to the admission's feed, or `ceiling` follows that feed; if the
    /// partition is not declared, or its fallback is not a [`Fallback::Ceiling`](crate::Fallback::Ceiling).
    ///
    /// # Cancel safety
    ///
    /// Dropping the future leaves the fleet: the lease lapses, and the fallback applies.
    pub fn join(
        &self,
        admission: &Admission,
        ceiling: FleetCeiling,
        ceilings: watch::Sender<CapacityRevision>,
    ) -> Result<impl Future<Output = ()> + Send + use<>, PolicyError> {
        let handle = admission.handle(&ceiling.partition)?;
        if !admission.follows(&ceilings.subscribe()) {
            return Err(PolicyError::of_setup(
                "`ceilings` must be the sender of the admission's feed",
            ));
        }
        if ceiling.feed.as_ref().is_some_and(|feed| admission.follows(feed)) {
            return Err(PolicyError::of_setup(
                "a fleet's ceiling must follow another channel than the admission's feed",
            ));
        }
        Ok(Member::new(self, handle, ceiling, ceilings)?.run())
    }

    /// Makes the future that shares [overrides](Admission::set_override) with the other replicas that run it;
    /// spawn it. Without it, an override holds only in the replica where it was set.
    ///
    /// An override that is set or removed in any of them reaches the rest within two ticks, and a replica that
    /// starts later gets those in force. The future completes when the admission is gone.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future leaves the overrides as they are.
    pub fn share_overrides(
        &self,
        admission: &Admission,
    ) -> impl Future<Output = ()> + Send + use<> {
        SharedOverrides::new(self, OverrideHandle::new(admission)).run()
    }
}

fn random_id() -> String {
    format!("{:016x}", RandomState::new().hash_one(()))
}

impl fmt::Debug for Fleet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Fleet")
            .field("server", &self.server.addresses())
            .field("name", &self.name)
            .field("tick", &self.tick)
            .finish()
    }
}

/// How many requests all replicas together may run in one partition. Where replicas disagree, the
/// least holds.
#[derive(Clone, Debug)]
#[must_use]
pub struct FleetCeiling {
    partition: String,
    /// `None` stands for the capacity in the policy.
    slots: Option<usize>,
    feed: Option<watch::Receiver<CapacityRevision>>,
}

impl FleetCeiling {
    /// A fixed ceiling.
    pub fn new(partition: impl AsRef<str>, slots: usize) -> Self {
        Self { partition: partition.as_ref().to_owned(), slots: Some(slots), feed: None }
    }

    /// The partition's capacity in the policy, so that it changes when the policy does.
    pub fn from_policy(partition: impl AsRef<str>) -> Self {
        Self { slots: None, ..Self::new(partition, 0) }
    }

    /// Lowers it to the partition's ceiling on `feed`, while that has one. This must be another channel
    /// than the admission's own, which carries the lease.
    ///
    /// ```no_run
    /// # use tokio::sync::watch;
    /// # use tower_fair_admission::capacity::{EngineController, Engines};
    /// # use tower_fair_admission::fleet::{Fleet, FleetCeiling};
    /// # use tower_fair_admission::{Admission, CapacityRevision, PolicyError};
    /// # fn join(fleet: Fleet, admission: Admission, engines: Engines, ceilings: watch::Sender<CapacityRevision>) -> Result<(), PolicyError> {
    /// let (totals, total) = watch::channel(CapacityRevision::new());
    /// tokio::spawn(admission.control("llama", EngineController::new(engines), totals)?);
    /// tokio::spawn(fleet.join(&admission, FleetCeiling::new("llama", 512).follow(total), ceilings)?);
    /// # Ok(()) }
    /// ```
    pub fn follow(self, feed: watch::Receiver<CapacityRevision>) -> Self {
        Self { feed: Some(feed), ..self }
    }

    fn now(&self, capacity: usize) -> usize {
        let slots = self.slots.unwrap_or(capacity);
        let feed = self.feed.as_ref().filter(|feed| feed.has_changed().is_ok());
        let entry =
            feed.and_then(|feed| feed.borrow().ceilings.get(&Name::new(&self.partition)).copied());
        let live = entry.filter(|entry| entry.expiry.is_none_or(|expiry| expiry > Instant::now()));
        live.map_or(slots, |entry| entry.ceiling.min(slots))
    }
}

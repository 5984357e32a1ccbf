//! The connection to Redis or Valkey, and the script that runs there.

use std::fmt::{self, Write};
use std::sync::LazyLock;
use std::time::Duration;

use redis::aio::MultiplexedConnection;
use redis::{AsyncConnectionConfig, Client, ConnectionAddr, RedisResult, Script, TlsCertificates};
use rustls::crypto::CryptoProvider;
use tokio::time::timeout;

use super::FleetError;
use super::demand::{Demand, Rival};

static TICK: LazyLock<Script> = LazyLock::new(|| Script::new(include_str!("tick.lua")));

/// What a replica says at each tick.
pub(super) struct Report<'a> {
    pub(super) replica: &'a str,
    pub(super) lifetime: Duration,
    /// The most slots that the replica has in use, or could until it hears back.
    pub(super) using: usize,
    pub(super) fallback: usize,
    pub(super) fleet_ceiling: usize,
    pub(super) demand: &'a Demand,
}

pub(super) struct Lease {
    pub(super) slots: u32,
    pub(super) replicas: u32,
    pub(super) fleet_ceiling: u32,
    /// The slots for each unit of weight, fleet-wide. It is infinite while there are enough for all.
    pub(super) level: f64,
    /// The whole fleet's demand from each of the report's busiest.
    pub(super) totals: Vec<i64>,
}

/// The keys of one fleet's partition. They share a hash tag, and so a cluster's slot.
pub(super) struct Keys([String; 3]);

impl Keys {
    pub(super) fn new(fleet: &str, partition: &str) -> Self {
        let escaped = |name: &str| {
            name.bytes().fold(String::new(), |mut text, byte| {
                match byte {
                    b'0'..=b'9' | b'a'..=b'z' | b'A'..=b'Z' | b'-' | b'_' | b'.' => {
                        text.push(byte.into())
                    }
                    _ => _ = write!(text, "%{byte:02X}"),
                }
                text
            })
        };
        let (fleet, partition) = (escaped(fleet), escaped(partition));
        Self(
            ["leases", "reports", "demands"]
                .map(|key| format!("fair-admission:v1:{{{fleet}:{partition}}}:{key}")),
        )
    }
}

/// Where the server is. It has no `Debug`, since it holds the password.
#[derive(Clone)]
pub(super) struct Server {
    client: Client,
}

impl Server {
    pub(super) fn parse(url: &str) -> Result<Self, FleetError> {
        let invalid = |cause: &dyn fmt::Display| FleetError {
            message: format!(
                "the server's URL must be like `redis://:password@host:6379` or `rediss://...`: {cause}"
            ),
        };
        // Otherwise a part of the password would be taken for the host, and shown in errors.
        let rest = url.split_once("://").map_or(url, |(_, rest)| rest);
        if rest.rsplit_once('@').is_some_and(|(user, _)| user.contains(['/', '?', '#'])) {
            return Err(invalid(&"write `/`, `?` and `#` in a password as `%2F`, `%3F` and `%23`"));
        }
        let client = Client::open(url.trim()).map_err(|error| invalid(&error))?;
        // Without a default, rustls panics in a program that is built with two providers.
        let uses_tls = matches!(client.get_connection_info().addr(), ConnectionAddr::TcpTls { .. });
        if uses_tls && CryptoProvider::get_default().is_none() {
            let provider = crate::tls::provider().ok_or(FleetError { message: crate::tls::NO_PROVIDER.to_owned() })?;
            _ = CryptoProvider::clone(&provider).install_default();
        }
        Ok(Self { client })
    }

    pub(super) fn trusting(&self, pem: &[u8]) -> Result<Self, FleetError> {
        let certificates = TlsCertificates { client_tls: None, root_cert: Some(pem.to_vec()) };
        let client =
            Client::build_with_tls(self.client.get_connection_info().clone(), certificates);
        Ok(Self { client: client.map_err(|error| self.error(&error))? })
    }

    pub(super) fn address(&self) -> &ConnectionAddr {
        self.client.get_connection_info().addr()
    }

    /// The same account, at another node of a cluster.
    fn at(&self, node: &str) -> Option<Self> {
        let ((new_host, new_port), mut address) = (node.rsplit_once(':')?, self.address().clone());
        let (ConnectionAddr::Tcp(host, port) | ConnectionAddr::TcpTls { host, port, .. }) =
            &mut address
        else {
            return None;
        };
        *port = new_port.parse().ok()?;
        // A node that does not know its own address leaves it out.
        if !new_host.is_empty() {
            new_host.clone_into(host);
        }
        Client::open(self.client.get_connection_info().clone().set_addr(address))
            .ok()
            .map(|client| Self { client })
    }

    async fn connect(&self) -> RedisResult<MultiplexedConnection> {
        // Callers set one limit on the whole exchange.
        let config =
            AsyncConnectionConfig::new().set_connection_timeout(None).set_response_timeout(None);
        self.client.get_multiplexed_async_connection_with_config(&config).await
    }

    pub(super) async fn check(&self, patience: Duration) -> Result<(), FleetError> {
        self.within(patience, async { TICK.load_async(&mut self.connect().await?).await.map(drop) })
            .await
    }

    async fn within<T>(
        &self,
        patience: Duration,
        exchange: impl Future<Output = RedisResult<T>>,
    ) -> Result<T, FleetError> {
        let answer = timeout(patience, exchange)
            .await
            .map_err(|_| self.error(&format!("no answer in {patience:?}")))?;
        answer.map_err(|error| self.error(&error))
    }

    fn error(&self, cause: &dyn fmt::Display) -> FleetError {
        // A server may quote a command that it does not know.
        let password = self.client.get_connection_info().redis_settings().password();
        let cause = password
            .iter()
            .fold(cause.to_string(), |cause, password| cause.replace(password, "***"));
        FleetError { message: format!("cannot use the server at {}: {cause}", self.address()) }
    }
}

/// One replica's line to the server.
pub(super) struct Link {
    server: Server,
    keys: Keys,
    /// Taken for each exchange, so that one that fails or times out is not used again.
    connection: Option<MultiplexedConnection>,
    /// Numbers each attempt, so that the server can tell one that was overtaken.
    sent: u64,
}

impl Link {
    pub(super) fn new(server: Server, keys: Keys) -> Self {
        Self { server, keys, connection: None, sent: 0 }
    }

    pub(super) async fn exchange(
        &mut self,
        report: &Report<'_>,
        patience: Duration,
    ) -> Result<Lease, FleetError> {
        let Self { server, keys, connection, sent } = self;
        let exchange = async {
            // It may have been closed while it was idle, or its node may have lost the keys.
            if let Some(mut used) = connection.take() {
                if let Ok(lease) = tick(&mut used, keys, sent, report).await {
                    return Ok((used, lease));
                }
            }
            let mut fresh = server.connect().await?;
            let mut answer = tick(&mut fresh, keys, sent, report).await;
            if let Some(owner) =
                answer.as_ref().err().and_then(|error| server.at(error.redirect_node()?.0))
            {
                fresh = owner.connect().await?;
                answer = tick(&mut fresh, keys, sent, report).await;
            }
            Ok((fresh, answer?))
        };
        let (kept, lease) = server.within(patience, exchange).await?;
        *connection = Some(kept);
        Ok(lease)
    }
}

async fn tick(
    connection: &mut MultiplexedConnection,
    keys: &Keys,
    sent: &mut u64,
    report: &Report<'_>,
) -> RedisResult<Lease> {
    *sent += 1;
    let (mut call, demand) = (TICK.prepare_invoke(), report.demand);
    // Lua counts in floating point, and this many are as good as no limit.
    let slots = [report.using, report.fallback, report.fleet_ceiling]
        .map(|slots| slots.min(u32::MAX as usize));
    call.key(&keys.0).arg((report.replica, report.lifetime.as_millis() as u64, *sent, &slots));
    call.arg(&[demand.slots, demand.met, demand.unmet_weight, demand.weight]);
    for (rival, slots) in &demand.busiest {
        let name = match rival {
            Rival::Tenant(name) => [b"t", name.as_bytes()].concat(),
            Rival::Group(name) => [b"g", name.as_bytes()].concat(),
        };
        call.arg(name).arg(slots);
    }
    let (slots, replicas, fleet_ceiling, level, totals): (_, _, _, f64, _) =
        call.invoke_async(connection).await?;
    let level = if level < 0.0 { f64::INFINITY } else { level };
    Ok(Lease { slots, replicas, fleet_ceiling, level, totals })
}

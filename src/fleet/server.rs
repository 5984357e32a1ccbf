//! Where Redis or Valkey is, and how to reach the node that takes writes.

use std::fmt;
use std::net::{IpAddr, SocketAddr};

use redis::aio::MultiplexedConnection;
use redis::io::AsyncDNSResolver;
use redis::sentinel::{SentinelClientBuilder, SentinelServerType};
use redis::{
    AsyncConnectionConfig, Client, ConnectionAddr, ConnectionInfo, ErrorKind, IntoConnectionInfo,
    RedisError, RedisFuture, RedisResult, TlsCertificates, TlsMode, Value,
};
use rustls::crypto::CryptoProvider;
use tokio::task::JoinSet;

use super::FleetError;

pub(super) struct Connection {
    pub(super) channel: MultiplexedConnection,
    node: ConnectionInfo,
}

impl Connection {
    pub(super) fn is_at(&self, address: &str) -> bool {
        self.node.addr().to_string() == address
    }
}

/// Gives one address for any name.
struct Pinned(IpAddr);

impl AsyncDNSResolver for Pinned {
    fn resolve<'a, 'b: 'a>(
        &'a self,
        _: &'b str,
        port: u16,
    ) -> RedisFuture<'a, Box<dyn Iterator<Item = SocketAddr> + Send + 'a>> {
        Box::pin(async move { Ok(Box::new(std::iter::once(SocketAddr::new(self.0, port))) as _) })
    }
}

/// It has no `Debug`, since it holds passwords.
#[derive(Clone)]
pub(super) struct Server {
    /// Never empty. Under Sentinel, the first one's host is the name of the service.
    seeds: Vec<ConnectionInfo>,
    /// The nodes that a cluster named at the last connection.
    learned: Vec<ConnectionInfo>,
    sentinels: Vec<ConnectionInfo>,
    certificates: Option<TlsCertificates>,
}

impl Server {
    pub(super) fn new(urls: impl IntoIterator<Item = impl AsRef<str>>) -> Result<Self, FleetError> {
        Ok(Self {
            seeds: parse_all(urls)?,
            learned: Vec::new(),
            sentinels: Vec::new(),
            certificates: None,
        })
    }

    pub(super) fn via_sentinels(
        self,
        urls: impl IntoIterator<Item = impl AsRef<str>>,
    ) -> Result<Self, FleetError> {
        if self.seeds.len() > 1 {
            return Err(FleetError {
                message: "Sentinel needs one URL, whose host is the name of the service".into(),
            });
        }
        Ok(Self { sentinels: parse_all(urls)?, ..self })
    }

    pub(super) fn trusting(self, pem: &[u8]) -> Result<Self, FleetError> {
        let certificates = TlsCertificates { client_tls: None, root_cert: Some(pem.to_vec()) };
        Client::build_with_tls(self.seeds[0].clone(), certificates.clone())
            .map_err(|error| self.error(&error))?;
        Ok(Self { certificates: Some(certificates), ..self })
    }

    /// The addresses that the user gave.
    pub(super) fn addresses(&self) -> String {
        let given = if self.sentinels.is_empty() { &self.seeds } else { &self.sentinels };
        given.iter().map(|node| node.addr().to_string()).collect::<Vec<_>>().join(", ")
    }

    pub(super) fn error(&self, cause: &dyn fmt::Display) -> FleetError {
        // A server may quote a command that it does not know.
        let passwords = self
            .seeds
            .iter()
            .chain(&self.sentinels)
            .filter_map(|node| node.redis_settings().password());
        let cause =
            passwords.fold(cause.to_string(), |cause, password| cause.replace(password, "***"));
        FleetError { message: format!("cannot use the server at {}: {cause}", self.addresses()) }
    }

    /// All known nodes are asked at once, so that one that hangs costs no time.
    pub(super) async fn connect(&mut self) -> RedisResult<Connection> {
        if !self.sentinels.is_empty() {
            let attempts =
                self.sentinels.iter().map(|sentinel| self.clone().ask_sentinel(sentinel.clone()));
            return first_success(attempts.collect()).await;
        }
        let nodes = self.seeds.iter().chain(&self.learned);
        let Greeting { connection, slots } =
            first_success(nodes.map(|node| self.clone().greet(node.clone())).collect()).await?;
        let listed = slots.iter().flat_map(|range| range.iter().skip(2));
        self.learned.clear();
        for other in listed.filter_map(|listed| read_node(&connection.node, listed)) {
            if !self.seeds.iter().chain(&self.learned).any(|known| known.addr() == other.addr()) {
                self.learned.push(other);
            }
        }
        Ok(connection)
    }

    /// Connects to the `host:port` that a cluster's node has named.
    pub(super) async fn reach(&self, from: &Connection, address: &str) -> RedisResult<Connection> {
        let node = address.rsplit_once(':').and_then(|(host, port)| {
            Some(at(&from.node, host.trim_matches(['[', ']']), port.parse().ok()?))
        });
        self.open(node.ok_or((ErrorKind::Parse, "a cluster named a node that is no address"))?)
            .await
    }

    /// Some clusters announce IP addresses, and have a certificate only for the name in their URL.
    async fn open(&self, node: ConnectionInfo) -> RedisResult<Connection> {
        let connect = async |node: &ConnectionInfo, config| {
            let client = match self.certificates.clone() {
                Some(roots) => Client::build_with_tls(node.clone(), roots)?,
                None => Client::open(node.clone())?,
            };
            client.get_multiplexed_async_connection_with_config(&config).await
        };
        let mut channel = connect(&node, unhurried()).await;
        if let (
            Err(_),
            ConnectionAddr::TcpTls { host, port, .. },
            ConnectionAddr::TcpTls { host: name, .. },
        ) = (&channel, node.addr(), self.seeds[0].addr())
        {
            if let Some(ip) = host.parse().ok().filter(|_| host != name) {
                channel =
                    connect(&at(&node, name, *port), unhurried().set_dns_resolver(Pinned(ip)))
                        .await;
            }
        }
        Ok(Connection { channel: channel?, node })
    }

    async fn greet(self, node: ConnectionInfo) -> RedisResult<Greeting> {
        let mut connection = self.open(node).await?;
        match redis::cmd("CLUSTER").arg("SLOTS").query_async(&mut connection.channel).await {
            Ok(slots) => Ok(Greeting { connection, slots }),
            // A server on its own says that it is no cluster, or its access list keeps it from saying.
            Err(error)
                if !matches!(error.code(), Some("ERR" | "NOPERM")) || !self.learned.is_empty() =>
            {
                Err(error)
            }
            Err(_) if self.seeds.len() == 1 => Ok(Greeting { connection, slots: Vec::new() }),
            // Replicas would each pick one, and so form several fleets.
            Err(error) => Err((
                ErrorKind::InvalidClientConfig,
                "several seeds need a cluster",
                error.to_string(),
            )
                .into()),
        }
    }

    async fn ask_sentinel(self, sentinel: ConnectionInfo) -> RedisResult<Connection> {
        type Builder = SentinelClientBuilder;
        fn set<T>(
            builder: Builder,
            value: Option<T>,
            setter: impl FnOnce(Builder, T) -> Builder,
        ) -> Builder {
            if let Some(value) = value { setter(builder, value) } else { builder }
        }
        let (service, theirs, ours) =
            (&self.seeds[0], sentinel.redis_settings(), self.seeds[0].redis_settings());
        let (ConnectionAddr::Tcp(name, _) | ConnectionAddr::TcpTls { host: name, .. }) =
            service.addr()
        else {
            return Err(
                (ErrorKind::InvalidClientConfig, "the URL's host must name the service").into()
            );
        };
        let roots = |node| self.certificates.clone().filter(|_| uses_tls(node));
        let mut builder =
            Builder::new([sentinel.addr().clone()], name, SentinelServerType::Master)?;
        builder = set(builder, theirs.username(), Builder::set_client_to_sentinel_username);
        builder = set(builder, theirs.password(), Builder::set_client_to_sentinel_password);
        builder = set(builder, roots(&sentinel), Builder::set_client_to_sentinel_certificates);
        builder = set(builder, ours.username(), Builder::set_client_to_redis_username);
        builder = set(builder, ours.password(), Builder::set_client_to_redis_password);
        builder = set(builder, roots(service), Builder::set_client_to_redis_certificates);
        builder = set(
            builder,
            uses_tls(service).then_some(TlsMode::Secure),
            Builder::set_client_to_redis_tls_mode,
        );
        let client = builder.set_client_to_redis_db(ours.db()).build()?.async_get_client().await?;
        let channel = client.get_multiplexed_async_connection_with_config(&unhurried()).await?;
        Ok(Connection { channel, node: client.get_connection_info().clone() })
    }
}

struct Greeting {
    connection: Connection,
    /// It is empty for a server that is no cluster.
    slots: Vec<Vec<Value>>,
}

/// Callers set one limit on the whole exchange.
fn unhurried() -> AsyncConnectionConfig {
    AsyncConnectionConfig::new().set_connection_timeout(None).set_response_timeout(None)
}

/// If all fail, the error is a refusal if there was one, since that says more than a dead node does.
async fn first_success<T: 'static>(mut attempts: JoinSet<RedisResult<T>>) -> RedisResult<T> {
    let mut failure: Option<RedisError> = None;
    while let Some(outcome) = attempts.join_next().await {
        match outcome.map_err(std::io::Error::from)? {
            Ok(value) => return Ok(value),
            Err(error) => {
                failure = failure.filter(|earlier| !earlier.is_io_error()).or(Some(error))
            }
        }
    }
    Err(failure.unwrap_or_else(|| (ErrorKind::InvalidClientConfig, "no address").into()))
}

/// The same account, at a node that `CLUSTER SLOTS` has listed.
fn read_node(account: &ConnectionInfo, listed: &Value) -> Option<ConnectionInfo> {
    let [host, port, ..] = listed.as_sequence()? else { return None };
    let host: String = redis::from_redis_value_ref(host).unwrap_or_default();
    Some(at(account, &host, redis::from_redis_value_ref(port).ok()?))
}

/// The same account at another address. A node that does not know its own host leaves that empty.
fn at(account: &ConnectionInfo, new_host: &str, new_port: u16) -> ConnectionInfo {
    let mut address = account.addr().clone();
    if let ConnectionAddr::Tcp(host, port) | ConnectionAddr::TcpTls { host, port, .. } =
        &mut address
    {
        *port = new_port;
        if !new_host.is_empty() {
            new_host.clone_into(host);
        }
    }
    account.clone().set_addr(address)
}

fn uses_tls(node: &ConnectionInfo) -> bool {
    matches!(node.addr(), ConnectionAddr::TcpTls { .. })
}

fn parse_all(
    urls: impl IntoIterator<Item = impl AsRef<str>>,
) -> Result<Vec<ConnectionInfo>, FleetError> {
    let nodes = urls.into_iter().map(|url| parse(url.as_ref())).collect::<Result<Vec<_>, _>>()?;
    if nodes.is_empty() { Err(invalid_url(&"none was given")) } else { Ok(nodes) }
}

fn parse(url: &str) -> Result<ConnectionInfo, FleetError> {
    // Otherwise a part of the password would be taken for the host, and shown in errors.
    let rest = url.split_once("://").map_or(url, |(_, rest)| rest);
    if rest.rsplit_once('@').is_some_and(|(user, _)| user.contains(['/', '?', '#'])) {
        return Err(invalid_url(&"write `/`, `?` and `#` in a password as `%2F`, `%3F` and `%23`"));
    }
    let node = url.trim().into_connection_info().map_err(|error| invalid_url(&error))?;
    // The `redis` crate uses the process's default, and panics if there is none and it cannot pick one.
    if uses_tls(&node) && CryptoProvider::get_default().is_none() {
        let provider = crate::tls::provider()
            .ok_or(FleetError { message: crate::tls::NO_PROVIDER.to_owned() })?;
        _ = CryptoProvider::clone(&provider).install_default();
    }
    Ok(node)
}

fn invalid_url(cause: &dyn fmt::Display) -> FleetError {
    FleetError {
        message: format!(
            "the server's URL must be like `redis://:password@host:6379` or `rediss://...`: {cause}"
        ),
    }
}

//! The proxy's command line.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use clap::{ArgGroup, Args};
use http::uri::Authority;
use http::{HeaderName, Uri};

/// Share any HTTP service fairly among its tenants
///
/// The proxy finds the service's limit by itself. It belongs behind your ingress: it neither terminates TLS nor
/// authenticates. On SIGTERM or Ctrl-C, it finishes the requests that it has.
#[derive(Args)]
#[command(group(ArgGroup::new("tenant").required(true)))]
pub struct Arguments {
    /// The service, such as http://127.0.0.1:8000
    #[arg(value_parser = upstream)]
    pub upstream: Authority,
    /// The tenant is this header's value, which your ingress must set
    #[arg(long, group = "tenant", value_name = "HEADER")]
    pub tenant_header: Option<HeaderName>,
    /// The tenant is the client's address, behind this many proxies that append to X-Forwarded-For
    #[arg(long, group = "tenant", value_name = "HOPS")]
    pub tenant_address: Option<usize>,
    /// The tenant is a keyed hash of this header, such as an API key, which is never shown
    #[arg(long, group = "tenant", value_name = "HEADER", requires = "key_checked_on")]
    pub tenant_key: Option<HeaderName>,
    /// The secret of that hash, for names that last [default: a new one at each start]
    #[arg(long, env = "FAIR_ADMISSION_SECRET", hide_env_values = true)]
    pub secret: Option<String>,
    /// A path on which the service refuses a wrong key, such as /api/*. It can be repeated
    #[arg(long, value_name = "PATH", conflicts_with_all = ["tenant_header", "tenant_address"])]
    pub key_checked_on: Vec<PathPattern>,
    /// A path that is never limited. It can be repeated, and end in *
    #[arg(long, value_name = "PATH")]
    pub exempt: Vec<PathPattern>,
    /// A policy file, which is read again when it changes, or on SIGHUP [default: the preset auto]
    #[arg(long, value_name = "FILE")]
    pub policy: Option<PathBuf>,
    /// Hold nothing back, and record what would have been
    #[arg(long)]
    pub observe: bool,
    /// Where clients connect
    #[arg(long, value_name = "ADDRESS", default_value = "127.0.0.1:8080")]
    pub listen: SocketAddr,
    /// Where the status page and /metrics are. They have no authentication
    #[arg(long, value_name = "ADDRESS", default_value = "127.0.0.1:9090")]
    pub admin_listen: SocketAddr,
    /// Speak HTTP/2 to the service for all requests, and not only for gRPC
    #[arg(long)]
    pub http2: bool,
    /// How long the service or a client may stall
    #[arg(long, value_name = "TIME", default_value = "60s", value_parser = duration)]
    pub timeout: Duration,
    /// How long a WebSocket, a gRPC call or a response of no stated length, may be silent
    #[arg(long, value_name = "TIME", default_value = "1h", value_parser = duration)]
    pub stream_timeout: Duration,
    /// How long requests may go on after the proxy is told to stop
    #[arg(long, value_name = "TIME", default_value = "60s", value_parser = duration)]
    pub grace: Duration,
}

fn upstream(text: &str) -> Result<Authority, &'static str> {
    let is_plain = |uri: &Uri| {
        uri.scheme_str() == Some("http") && uri.path_and_query().is_none_or(|it| it == "/")
    };
    let authority =
        text.trim().parse().ok().filter(is_plain).and_then(|uri| uri.into_parts().authority);
    let is_valid = |it: &Authority| {
        it.as_str() == it.host() || it.port().is_some() && !it.as_str().contains('@')
    };
    authority
        .filter(is_valid)
        .ok_or("it must be http://HOST or http://HOST:PORT, with no TLS, password or path")
}

fn duration(text: &str) -> Result<Duration, &'static str> {
    let allowed = Duration::from_millis(1)..=Duration::from_secs(365 * 86_400);
    let duration = humantime::parse_duration(text).ok().filter(|it| allowed.contains(it));
    duration.ok_or("it must be a time with a unit, such as 30s, from 1ms to 365days")
}

/// One path, or with a final `*`, all that start alike.
#[derive(Clone)]
pub struct PathPattern(String);

impl std::str::FromStr for PathPattern {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let is_path = text.starts_with('/') && !text.trim_end_matches('*').contains(['*', '?']);
        is_path
            .then(|| Self(text.into()))
            .ok_or("it must start with /, have no query, and have * only at its end")
    }
}

impl PathPattern {
    pub fn matches(&self, path: &str) -> bool {
        let Some(prefix) = self.0.strip_suffix('*') else { return path == self.0 };
        // The service might resolve these, and so leave the prefix.
        let may_climb = |rest: &str| {
            ["..", "%2e", "%25"].iter().any(|it| rest.to_ascii_lowercase().contains(it))
        };
        path.strip_prefix(prefix).is_some_and(|rest| !may_climb(rest))
    }
}

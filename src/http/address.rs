//! Tickets for anonymous callers, by their address.

use std::fmt::{self, Write};
use std::net::{IpAddr, Ipv6Addr, SocketAddr};
use std::num::NonZeroUsize;

use arrayvec::ArrayString;
use http::{Extensions, HeaderName, Request};

use crate::layer::Extractor;
use crate::ticket::Ticket;

/// Makes each client address a tenant, such as `203.0.113.7` or `2001:db8:1:2::/64`.
///
/// IPv6 addresses are grouped by /64, since one client has all of those. A request whose address
/// cannot be read is refused. Anyone with many addresses gets many shares, so put these tickets in
/// one [group](Ticket::group) if there are signed-in tenants too.
///
/// ```
/// use std::num::NonZeroUsize;
/// use http::{HeaderName, Request};
/// use tower_fair_admission::{AddressExtractor, Extractor};
///
/// // One load balancer stands before the service, and appends the address that it sees.
/// let header = HeaderName::from_static("x-forwarded-for");
/// let extractor = AddressExtractor::forwarded(header.clone(), NonZeroUsize::MIN);
///
/// let request = Request::get("/").header(header, "made up, 203.0.113.7").body(())?;
/// assert_eq!(extractor.extract(&request).unwrap().tenant(), "203.0.113.7");
/// # Ok::<(), http::Error>(())
/// ```
#[derive(Clone)]
#[must_use]
pub struct AddressExtractor(Source);

#[derive(Clone)]
enum Source {
    Peer(fn(&Extensions) -> Option<SocketAddr>),
    Forwarded { header: HeaderName, trusted_hops: NonZeroUsize },
}

impl AddressExtractor {
    /// Uses the address of the connection, which `find` takes from where your server puts it.
    ///
    /// ```
    /// use axum::extract::ConnectInfo;
    /// use tower_fair_admission::AddressExtractor;
    ///
    /// // Serve the router with `into_make_service_with_connect_info::<SocketAddr>()`.
    /// let extractor = AddressExtractor::peer(|all| all.get().map(|&ConnectInfo(peer)| peer));
    /// ```
    pub fn peer(find: fn(&Extensions) -> Option<SocketAddr>) -> Self {
        Self(Source::Peer(find))
    }

    /// Reads a list of addresses such as `X-Forwarded-For`, to which your proxies append `trusted_hops`
    /// entries in all. It counts that many from the right, so whatever the client wrote is never read.
    ///
    /// | Before the service | Header | Count |
    /// |---|---|---|
    /// | nginx, Envoy or AWS's load balancer | `X-Forwarded-For` | 1 for each |
    /// | Google's load balancer, which appends its own address too | `X-Forwarded-For` | 2 |
    /// | A proxy that overwrites a header | `X-Real-IP`, `CloudFront-Viewer-Address` | 1 |
    ///
    /// The service must be reachable only through those proxies. A request with fewer addresses than
    /// hops is refused, and so is the `Forwarded` header's syntax.
    pub fn forwarded(header: HeaderName, trusted_hops: NonZeroUsize) -> Self {
        Self(Source::Forwarded { header, trusted_hops })
    }
}

impl<B> Extractor<Request<B>> for AddressExtractor {
    fn extract(&self, request: &Request<B>) -> Option<Ticket> {
        let address = match &self.0 {
            Source::Peer(find) => find(request.extensions())?.ip(),
            Source::Forwarded { header, trusted_hops } => {
                let lines = request.headers().get_all(header).into_iter().rev();
                let mut entries =
                    lines.flat_map(|line| line.as_bytes().rsplit(|&byte| byte == b','));
                parse(entries.nth(trusted_hops.get() - 1)?, header == "cloudfront-viewer-address")?
            }
        };
        let mut name = ArrayString::<{ "ffff:ffff:ffff:ffff::/64".len() }>::new();
        match address.to_canonical() {
            IpAddr::V4(address) => write!(name, "{address}").ok()?,
            IpAddr::V6(address) => {
                write!(name, "{}/64", address & Ipv6Addr::from(u128::MAX << 64)).ok()?
            }
        }
        Some(Ticket::new(name))
    }
}

/// Some proxies add the port, or brackets. Without brackets, a port can pass for the end of an IPv6
/// address, so it is split off first only where the header always `has_port`.
fn parse(entry: &[u8], has_port: bool) -> Option<IpAddr> {
    let text = std::str::from_utf8(entry.trim_ascii()).ok()?;
    let address = |text: &str| text.trim_matches(['[', ']']).parse().ok();
    let split = text.rsplit_once(':').filter(|(_, port)| port.parse::<u16>().is_ok());
    let (whole, before_port) = (address(text), split.and_then(|(host, _)| address(host)));
    if has_port { before_port.or(whole) } else { whole.or(before_port) }
}

impl fmt::Debug for AddressExtractor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("AddressExtractor").finish_non_exhaustive()
    }
}

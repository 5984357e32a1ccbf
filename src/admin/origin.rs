//! Protection from cross-site request forgery, by the headers that browsers set and pages cannot.

use http::Uri;
use http::header::{HOST, ORIGIN};
use http::request::Parts;

/// A request with neither `Sec-Fetch-Site` nor `Origin` is not a page's.
pub(super) fn is_cross_site(head: &Parts) -> bool {
    if let Some(site) = head.headers.get("sec-fetch-site") {
        return site != "same-origin" && site != "none";
    }
    let Some(origin) = head.headers.get(ORIGIN) else { return false };
    let origin = Uri::try_from(origin.as_bytes()).ok().filter(|origin| origin.scheme().is_some());
    // HTTP/2 has the host in the URI.
    let host = head.headers.get(HOST).and_then(|host| host.to_str().ok());
    let host = head.uri.authority().map(|authority| authority.as_str()).or(host);
    origin.as_ref().and_then(Uri::authority).zip(host).is_none_or(|(origin, host)| origin != host)
}

//! What a proxy changes in a request's head, by RFC 9110, section 7.6.

use std::net::{IpAddr, SocketAddr};

use http::header::{
    CONNECTION, FORWARDED, HOST, MAX_FORWARDS, TE, TRANSFER_ENCODING, UPGRADE, VIA,
};
use http::{HeaderMap, HeaderName, HeaderValue, Method, Request, StatusCode, Version};

use crate::relay::{items, remove_hop_headers};

pub static FORWARDED_FOR: HeaderName = HeaderName::from_static("x-forwarded-for");

/// The other end of a connection.
pub struct Client {
    pub peer: SocketAddr,
    address: HeaderValue,
}

impl Client {
    pub fn new(peer: SocketAddr) -> Self {
        let address = peer.ip().to_canonical().to_string().try_into();
        Self { peer, address: address.expect("an address is ASCII") }
    }
}

fn lists(headers: &HeaderMap, name: &HeaderName, item: &str) -> bool {
    items(headers, name).any(|it| it.eq_ignore_ascii_case(item.as_bytes()))
}

/// No other upgrade is passed on. One to HTTP/2 would carry further requests past the admission.
pub fn is_websocket<B>(request: &Request<B>) -> bool {
    request.version() == Version::HTTP_11
        && lists(request.headers(), &UPGRADE, "websocket")
        && lists(request.headers(), &CONNECTION, "upgrade")
}

/// Whether the body has a transfer coding that hyper does not remove, so that it cannot be passed on.
pub fn has_unknown_coding(headers: &HeaderMap) -> bool {
    items(headers, &TRANSFER_ENCODING).any(|it| !it.eq_ignore_ascii_case(b"chunked"))
}

/// Removes what concerns only the client's connection. The error is the answer to a request that ends here.
pub fn clean<B>(request: &mut Request<B>) -> Result<(), StatusCode> {
    if request.method() == Method::CONNECT || has_unknown_coding(request.headers()) {
        return Err(StatusCode::NOT_IMPLEMENTED);
    }
    let counts_hops = matches!(*request.method(), Method::OPTIONS | Method::TRACE);
    let headers = request.headers_mut();
    let hops = headers.get(MAX_FORWARDS).filter(|_| counts_hops);
    if let Some(hops) = hops.and_then(|it| it.to_str().ok()?.parse::<u64>().ok()) {
        let Some(left) = hops.checked_sub(1) else {
            let is_trace = request.method() == Method::TRACE;
            return Err(if is_trace { StatusCode::NOT_IMPLEMENTED } else { StatusCode::OK });
        };
        headers.insert(MAX_FORWARDS, left.into());
    }
    let takes_trailers = lists(headers, &TE, "trailers");
    remove_hop_headers(headers);
    if takes_trailers {
        headers.insert(TE, HeaderValue::from_static("trailers"));
    }
    // The authority of a target overrides the header.
    if let Some(host) =
        request.uri().authority().and_then(|it| it.as_str().rsplit('@').next()?.parse().ok())
    {
        request.headers_mut().insert(HOST, host);
    }
    Ok(())
}

/// Adds this proxy to the headers that list the hops.
pub fn add_hop<B>(request: &mut Request<B>, client: &Client, is_websocket: bool) {
    let via = match request.version() {
        Version::HTTP_10 => const { HeaderValue::from_static("1.0 fair-admission") },
        Version::HTTP_2 => const { HeaderValue::from_static("2 fair-admission") },
        _ => const { HeaderValue::from_static("1.1 fair-admission") },
    };
    let headers = request.headers_mut();
    extend_list(headers, &VIA, via);
    extend_list(headers, &FORWARDED_FOR, client.address.clone());
    if headers.contains_key(FORWARDED) {
        let hop = match client.peer.ip().to_canonical() {
            IpAddr::V4(address) => format!("for={address}"),
            IpAddr::V6(address) => format!("for=\"[{address}]\""),
        };
        extend_list(headers, &FORWARDED, hop.try_into().expect("an address is ASCII"));
    }
    if is_websocket {
        headers.insert(CONNECTION, HeaderValue::from_static("upgrade"));
        headers.insert(UPGRADE, HeaderValue::from_static("websocket"));
    }
}

/// The result is one line, since many servers read only the first.
fn extend_list(headers: &mut HeaderMap, name: &HeaderName, item: HeaderValue) {
    if headers.append(name, item) {
        join_lines(headers, name, b", ");
    }
}

pub fn join_lines(headers: &mut HeaderMap, name: &HeaderName, separator: &[u8]) {
    let lines = Vec::from_iter(headers.get_all(name).iter().map(HeaderValue::as_bytes));
    if let Some(line) = lines.get(1).and_then(|_| lines.join(separator).try_into().ok()) {
        headers.insert(name, line);
    }
}

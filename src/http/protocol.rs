//! Which protocol a request speaks, and how long its client will wait.

use std::time::Duration;

use http::{HeaderMap, HeaderValue, Uri};
use tokio::time::Instant;

use super::deadline;

/// The longer ones come first, since each starts with the next.
const GRPC_TYPES: [&str; 3] =
    ["application/grpc-web-text", "application/grpc-web", "application/grpc"];
const CONNECT_STREAM_TYPE: &str = "application/connect+";

/// Where there is a value, it is the content type of the answer.
#[derive(Clone, Debug, Default)]
pub(super) enum Protocol {
    #[default]
    Http,
    Grpc(HeaderValue),
    Connect,
    ConnectStream(HeaderValue),
}

/// What a request's head says about its call.
#[derive(Clone, Debug, Default)]
pub(super) struct Caller {
    pub(super) protocol: Protocol,
    pub(super) deadline: Option<Instant>,
}

impl Caller {
    /// One pass over the headers costs less than a look-up for each.
    #[inline]
    pub(super) fn of(uri: &Uri, headers: &HeaderMap) -> Self {
        let is_connect_get = |query: &str| query.split('&').any(|pair| pair == "connect=v1");
        let mut is_connect = uri.query().is_some_and(is_connect_get);
        let (mut by_type, mut grpc_timeout, mut timeout) = (None, None, None::<Duration>);
        for (name, value) in headers {
            match name.as_str() {
                "content-type" => by_type = by_type.or_else(|| Protocol::of_type(value)),
                "connect-protocol-version" => is_connect = true,
                deadline::GRPC => grpc_timeout = deadline::parse(deadline::GRPC, value.as_bytes()),
                name @ (deadline::CONNECT | deadline::ENVOY) => {
                    timeout =
                        timeout.into_iter().chain(deadline::parse(name, value.as_bytes())).min();
                }
                _ => {}
            }
        }
        let protocol =
            by_type.unwrap_or(if is_connect { Protocol::Connect } else { Protocol::Http });
        if protocol.is_grpc() {
            timeout = timeout.into_iter().chain(grpc_timeout).min();
        }
        let deadline = timeout.and_then(|timeout| Instant::now().checked_add(timeout));
        Self { protocol, deadline }
    }
}

impl Protocol {
    fn of_type(header: &HeaderValue) -> Option<Self> {
        let given = header.as_bytes();
        let starts_with = |known: &&str| {
            given
                .get(..known.len())
                .is_some_and(|start| start.eq_ignore_ascii_case(known.as_bytes()))
        };
        if starts_with(&CONNECT_STREAM_TYPE) {
            return Some(Self::ConnectStream(header.clone()));
        }
        let known = GRPC_TYPES.into_iter().find(starts_with)?;
        // A client that asked for `+json` takes any other subtype in the answer for an error.
        let has_subtype = given.get(known.len()) == Some(&b'+');
        Some(Self::Grpc(if has_subtype { header.clone() } else { HeaderValue::from_static(known) }))
    }

    /// The header in which it states a timeout.
    pub(super) fn timeout_header(&self) -> &'static str {
        match self {
            Self::Http => deadline::ENVOY,
            Self::Grpc(_) => deadline::GRPC,
            Self::Connect | Self::ConnectStream(_) => deadline::CONNECT,
        }
    }

    pub(super) fn is_grpc(&self) -> bool {
        matches!(self, Self::Grpc(_))
    }

    pub(super) fn is_rpc(&self) -> bool {
        !matches!(self, Self::Http)
    }
}

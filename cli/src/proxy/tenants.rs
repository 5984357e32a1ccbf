//! Whose request it is.

use std::collections::HashSet;
use std::num::NonZeroUsize;

use http::{Request, Response};
use tower::BoxError;
use tower_fair_admission::{AddressExtractor, Extractor, HeaderExtractor, Ticket};

use super::arguments::{Arguments, PathPattern};
use super::forwarding::{Client, FORWARDED_FOR};
use super::keys::{Keys, PresentedKey};
use super::upstream::FromUpstream;

/// Requests that name no tenant, such as a browser's preflights, count as this one.
const ANONYMOUS: &str = "(anonymous)";

pub struct Tenants {
    source: Source,
    exempt: Vec<PathPattern>,
}

enum Source {
    Header(HeaderExtractor),
    Address(AddressExtractor),
    Key(Box<Keys>),
}

impl Tenants {
    pub fn new(arguments: &Arguments) -> Result<Self, BoxError> {
        let source = match (&arguments.tenant_header, &arguments.tenant_key) {
            (Some(header), _) => {
                Source::Header(HeaderExtractor::new(header.clone()).anonymous(ANONYMOUS))
            }
            (_, Some(header)) => Source::Key(Keys::new(header.clone(), arguments)?.into()),
            _ => Source::Address(match arguments.tenant_address.and_then(NonZeroUsize::new) {
                Some(hops) => AddressExtractor::forwarded(FORWARDED_FOR.clone(), hops),
                None => AddressExtractor::peer(|extensions| extensions.get().copied()),
            }),
        };
        Ok(Self { source, exempt: arguments.exempt.clone() })
    }

    /// Puts the ticket in the request's extensions. The result is for `record`.
    pub fn identify<B>(&self, request: &mut Request<B>, client: &Client) -> Option<PresentedKey> {
        let (ticket, key) = match &self.source {
            _ if self.exempt.iter().any(|it| it.matches(request.uri().path())) => {
                (Some(Ticket::new(ANONYMOUS).exempt()), None)
            }
            Source::Header(extractor) => (extractor.extract(request), None),
            Source::Address(extractor) => {
                request.extensions_mut().insert(client.peer);
                (extractor.extract(request).or_else(|| Some(Ticket::new(ANONYMOUS))), None)
            }
            Source::Key(keys) => {
                let key = keys.read(request);
                (Some(keys.ticket(key.as_ref())), key)
            }
        };
        request.extensions_mut().insert(ticket?);
        key
    }

    /// Notes what the service made of a key.
    pub fn record<B>(&self, key: Option<PresentedKey>, response: &Response<B>) {
        if let (Source::Key(keys), Some(key), Some(FromUpstream)) =
            (&self.source, key, response.extensions().get())
        {
            keys.record(key, response.status());
        }
    }

    /// Sets the tenants that the policy names.
    pub fn set_named(&self, names: HashSet<String>) {
        if let Source::Key(keys) = &self.source {
            keys.set_named(names);
        }
    }
}

//! Extractors for HTTP requests.

use std::num::IntErrorKind;
use std::sync::Arc;

use http::{HeaderMap, HeaderName, Request};

use crate::layer::Extractor;
use crate::name::Name;
use crate::ticket::{Class, Ticket};

/// Makes tickets from the headers that it is given, and no others.
///
/// Use it behind a proxy or middleware that **sets** those headers from the authenticated
/// identity; a client that can set them can pose as any tenant.
///
/// A request is refused if its tenant header is repeated or not UTF-8, or if it is missing or blank
/// and there is no [`anonymous`](Self::anonymous) tenant. Any other header that is repeated, blank
/// or unreadable is ignored.
///
/// ```
/// use http::{HeaderName, Request};
/// use tower_fair_admission::{Class, Extractor, HeaderExtractor, Ticket};
///
/// let extractor = HeaderExtractor::new(HeaderName::from_static("x-tenant"))
///     .class(HeaderName::from_static("x-class"));
///
/// let request = Request::get("/").header("x-tenant", "acme").header("x-class", "BULK").body(())?;
/// assert_eq!(extractor.extract(&request), Some(Ticket::new("acme").class(Class::Bulk)));
/// # Ok::<(), http::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct HeaderExtractor(Arc<Headers>);

#[derive(Clone, Debug)]
struct Headers {
    tenant: HeaderName,
    anonymous: Option<Box<str>>,
    subtenant: Option<HeaderName>,
    class: Option<HeaderName>,
    allow_system: bool,
    partition: Option<HeaderName>,
    profile: Option<HeaderName>,
    group: Option<HeaderName>,
    tier: Option<HeaderName>,
    cost: Option<HeaderName>,
}

impl HeaderExtractor {
    /// Reads the tenant from this header.
    pub fn new(tenant: HeaderName) -> Self {
        Self(Arc::new(Headers {
            tenant,
            anonymous: None,
            subtenant: None,
            class: None,
            allow_system: false,
            partition: None,
            profile: None,
            group: None,
            tier: None,
            cost: None,
        }))
    }

    /// Counts requests without a tenant header under this tenant, instead of refusing them.
    pub fn anonymous(self, tenant: impl AsRef<str>) -> Self {
        self.with(|headers| headers.anonymous = Some(tenant.as_ref().into()))
    }

    /// Reads the [subtenant](Ticket::subtenant) from this header.
    pub fn subtenant(self, header: HeaderName) -> Self {
        self.with(|headers| headers.subtenant = Some(header))
    }

    /// Reads the class from this header, in any letter case. An unknown name means
    /// [`Class::Default`], and so does `system`, unless it is [allowed](Self::allow_system).
    pub fn class(self, header: HeaderName) -> Self {
        self.with(|headers| headers.class = Some(header))
    }

    /// Lets the class header ask for [`Class::System`].
    pub fn allow_system(self) -> Self {
        self.with(|headers| headers.allow_system = true)
    }

    /// Reads the partition from this header.
    pub fn partition(self, header: HeaderName) -> Self {
        self.with(|headers| headers.partition = Some(header))
    }

    /// Reads the profile from this header.
    pub fn profile(self, header: HeaderName) -> Self {
        self.with(|headers| headers.profile = Some(header))
    }

    /// Reads the group from this header.
    pub fn group(self, header: HeaderName) -> Self {
        self.with(|headers| headers.group = Some(header))
    }

    /// Reads the tier from this header.
    pub fn tier(self, header: HeaderName) -> Self {
        self.with(|headers| headers.tier = Some(header))
    }

    /// Reads the cost, a whole number, from this header.
    pub fn cost(self, header: HeaderName) -> Self {
        self.with(|headers| headers.cost = Some(header))
    }

    fn with(mut self, change: impl FnOnce(&mut Headers)) -> Self {
        change(Arc::make_mut(&mut self.0));
        self
    }
}

impl<B> Extractor<Request<B>> for HeaderExtractor {
    fn extract(&self, request: &Request<B>) -> Option<Ticket> {
        let names = &*self.0;
        let tenant = match text(request.headers(), &names.tenant)? {
            "" => names.anonymous.as_deref()?,
            tenant => tenant,
        };
        let optional = |name: &Option<HeaderName>| {
            text(request.headers(), name.as_ref()?).filter(|text| !text.is_empty())
        };
        let mut ticket = Ticket::new(tenant);
        if let Some(given) = optional(&names.class) {
            ticket.class = given
                .parse()
                .ok()
                .filter(|&class| class != Class::System || names.allow_system)
                .unwrap_or_default();
        }
        ticket.subtenant = optional(&names.subtenant).map(Name::new);
        ticket.partition = optional(&names.partition).map(Name::new);
        ticket.profile = optional(&names.profile).map(Name::new);
        ticket.tier = optional(&names.tier).map(Name::new);
        ticket.group = optional(&names.group).map(Name::new);
        match optional(&names.cost).map(str::parse::<u64>) {
            Some(Ok(cost)) => ticket.set_cost(cost),
            Some(Err(error)) if *error.kind() == IntErrorKind::PosOverflow => {
                ticket.set_cost(u64::MAX)
            }
            _ => {}
        }
        Some(ticket)
    }
}

/// A header's trimmed text, which is empty if it is missing. `None` if it is not UTF-8, or is
/// repeated: a proxy that appends its value to the client's would otherwise let the client choose.
fn text<'a>(headers: &'a HeaderMap, name: &HeaderName) -> Option<&'a str> {
    let mut values = headers.get_all(name).into_iter();
    match (values.next(), values.next()) {
        (None, _) => Some(""),
        (Some(value), None) => std::str::from_utf8(value.as_bytes().trim_ascii()).ok(),
        (Some(_), Some(_)) => None,
    }
}

/// Takes the [`Ticket`] that earlier middleware put in the request's extensions, and refuses
/// requests without one.
///
/// ```
/// use http::Request;
/// use tower_fair_admission::{ExtensionExtractor, Extractor, Ticket};
///
/// let request = Request::get("/").extension(Ticket::new("acme")).body(())?;
/// assert_eq!(ExtensionExtractor::new().extract(&request), Some(Ticket::new("acme")));
/// # Ok::<(), http::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct ExtensionExtractor;

impl ExtensionExtractor {
    /// The extractor.
    pub fn new() -> Self {
        Self
    }
}

impl<B> Extractor<Request<B>> for ExtensionExtractor {
    fn extract(&self, request: &Request<B>) -> Option<Ticket> {
        request.extensions().get().cloned()
    }
}

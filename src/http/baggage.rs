//! A ticket between services, as members of the W3C header `baggage`.

use std::borrow::Cow;
use std::sync::Arc;

use http::{HeaderMap, HeaderName, HeaderValue, Request};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode, utf8_percent_encode};

use crate::layer::Extractor;
use crate::name::Name;
use crate::ticket::{Class, Ticket};

static BAGGAGE: HeaderName = HeaderName::from_static("baggage");
/// Every service must pass on this much, and need not pass on more.
const MAX_BYTES: usize = 8192;
const PREFIX: &str = "admission.";
const KEYS: [&str; 5] = ["tenant", "subtenant", "tier", "group", "class"];
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_');

struct Member<'a> {
    whole: &'a [u8],
    /// The key without the prefix, if it is one of ours.
    own_key: Option<&'a [u8]>,
    value: &'a [u8],
}

/// It leaves out what is no member.
fn members(headers: &HeaderMap) -> impl Iterator<Item = Member<'_>> {
    let items = headers
        .get_all(&BAGGAGE)
        .into_iter()
        .flat_map(|it| it.as_bytes().split(|&byte| byte == b','));
    items.filter_map(|item| {
        let pair = item.split(|&byte| byte == b';').next()?;
        let (key, value) = pair.split_at(pair.iter().position(|&byte| byte == b'=')?);
        let (key, value) = (key.trim_ascii(), value[1..].trim_ascii());
        // Some libraries lower the case of keys, or decode them, which must not make a foreign one ours.
        let is_like_ours = percent_decode(key)
            .map(|it| it.to_ascii_lowercase())
            .take(PREFIX.len())
            .eq(PREFIX.bytes());
        let own_key = is_like_ours.then(|| key.strip_prefix(PREFIX.as_bytes()).unwrap_or_default());
        Some(Member { whole: item.trim_ascii(), own_key, value })
    })
}

/// Replaces our members, and keeps as many of the others as fit.
pub(super) fn write(headers: &mut HeaderMap, ticket: Option<&Ticket>) {
    let values = ticket.map(|it| {
        [
            Some(it.tenant()),
            it.get_subtenant(),
            it.get_tier(),
            it.get_group(),
            Some(it.class.as_str()),
        ]
    });
    let own = KEYS.into_iter().zip(values.unwrap_or_default()).filter_map(|(key, value)| {
        Some(Cow::from(
            format!("{PREFIX}{key}={}", utf8_percent_encode(value?, ESCAPED)).into_bytes(),
        ))
    });
    let others = members(headers).filter(|it| it.own_key.is_none()).map(|it| Cow::from(it.whole));
    let mut text = Vec::new();
    for member in own.chain(others) {
        let comma = &b","[..text.len().min(1)];
        if text.len() + comma.len() + member.len() <= MAX_BYTES {
            text.extend(comma.iter().chain(&*member));
        }
    }
    headers.remove(&BAGGAGE);
    if let Some(value) = HeaderValue::try_from(text).ok().filter(|value| !value.is_empty()) {
        _ = headers.try_insert(&BAGGAGE, value);
    }
}

/// Reads the ticket that a caller's layer has [propagated](super::HttpAdmissionLayer::propagate).
///
/// Use it only in a service that nobody but your own services can reach, since a caller can name any tenant.
/// It reads the members `admission.tenant`, `.subtenant`, `.tier`, `.group` and `.class` of the header `baggage`.
/// A request is refused if it has no tenant, repeats one of those members, has one that is not UTF-8, or has
/// over 8,192 bytes of baggage.
///
/// ```
/// use tower_fair_admission::{BaggageExtractor, Class, Extractor, Ticket};
///
/// let request = http::Request::get("/").header("baggage", "admission.tenant=acme,admission.class=bulk").body(())?;
/// assert_eq!(BaggageExtractor::new().extract(&request), Some(Ticket::new("acme").class(Class::Bulk)));
/// # Ok::<(), http::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct BaggageExtractor {
    anonymous: Option<Arc<str>>,
    allows_system: bool,
}

impl BaggageExtractor {
    /// The extractor. It lowers the class `System` to `Default`.
    pub fn new() -> Self {
        Self::default()
    }

    /// Counts requests that name no tenant under this one, instead of refusing them.
    pub fn anonymous(self, tenant: impl AsRef<str>) -> Self {
        Self { anonymous: Some(tenant.as_ref().into()), ..self }
    }

    /// Lets callers ask for [`Class::System`].
    pub fn allow_system(self) -> Self {
        Self { allows_system: true, ..self }
    }
}

impl<B> Extractor<Request<B>> for BaggageExtractor {
    fn extract(&self, request: &Request<B>) -> Option<Ticket> {
        let headers = request.headers();
        if headers.get_all(&BAGGAGE).iter().map(HeaderValue::len).sum::<usize>() > MAX_BYTES {
            return None;
        }
        let mut values = KEYS.map(|_| None);
        for Member { own_key, value, .. } in members(headers) {
            let Some(index) = KEYS.iter().position(|key| Some(key.as_bytes()) == own_key) else {
                continue;
            };
            if values[index].replace(percent_decode(value).decode_utf8().ok()?).is_some() {
                return None;
            }
        }
        let [tenant, subtenant, tier, group, class] =
            values.each_ref().map(|it| it.as_deref().filter(|it| !it.is_empty()));
        let class = class
            .and_then(|it| it.parse().ok())
            .filter(|&it| it != Class::System || self.allows_system);
        let [subtenant, tier, group] = [subtenant, tier, group].map(|name| name.map(Name::new));
        let ticket =
            Ticket::new(tenant.or(self.anonymous.as_deref())?).class(class.unwrap_or_default());
        Some(Ticket { subtenant, tier, group, ..ticket })
    }
}

//! A replica's URL, with its credentials taken out.

use base64::prelude::{BASE64_STANDARD, Engine};
use http::{HeaderValue, Uri};
use iri_string::types::{UriAbsoluteStr, UriReferenceStr};
use percent_encoding::percent_decode_str;

pub(super) struct Target {
    /// It has no user or password, so it is safe to show.
    pub(super) url: Uri,
    pub(super) authorization: Option<HeaderValue>,
}

impl Target {
    pub(super) fn new(url: &Uri) -> Self {
        let Some((user, host)) = url.authority().and_then(|it| it.as_str().rsplit_once('@')) else {
            return Self { url: url.clone(), authorization: None };
        };
        let mut credentials: Vec<u8> = percent_decode_str(user).collect();
        credentials.extend((!user.contains(':')).then_some(b':'));
        let mut authorization =
            HeaderValue::try_from(format!("Basic {}", BASE64_STANDARD.encode(credentials))).ok();
        authorization.iter_mut().for_each(|value| value.set_sensitive(true));
        let mut parts = url.clone().into_parts();
        parts.authority = host.parse().ok();
        Self { url: Uri::from_parts(parts).unwrap_or_default(), authorization }
    }
}

/// Where `reference` leads from `base`, unless that is another origin, which must not get the credentials.
pub(super) fn resolve_in_origin(base: &Uri, reference: &str) -> Option<Uri> {
    let base_text = format!("{}://{}{}", base.scheme()?, base.authority()?, base.path());
    let reference = UriReferenceStr::new(reference).ok()?;
    let url = reference
        .resolve_against(UriAbsoluteStr::new(&base_text).ok()?)
        .to_string()
        .parse()
        .ok()?;
    let origin = |url: &Uri| {
        let usual_port = if url.scheme_str() == Some("https") { 443 } else { 80 };
        (
            url.scheme().cloned(),
            url.host().map(str::to_ascii_lowercase),
            url.port_u16().unwrap_or(usual_port),
        )
    };
    (origin(&url) == origin(base)).then_some(url)
}

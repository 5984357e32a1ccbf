//! Fetches a page over HTTP or HTTPS.

use std::error::Error;
use std::sync::OnceLock;

use bytes::Bytes;
use http::header::{AUTHORIZATION, LOCATION};
use http::{HeaderMap, Request, Uri};
use http_body_util::{BodyExt, Empty, LengthLimitError, Limited};
use hyper_rustls::{ConfigBuilderExt, HttpsConnector, HttpsConnectorBuilder};
use hyper_util::client::legacy::{self, ResponseFuture, connect::HttpConnector};
use hyper_util::rt::TokioExecutor;
use rustls::{ClientConfig, RootCertStore};

use super::ScrapeError;
use super::target::{Target, resolve_in_origin};
use crate::tls;

const MOST_REDIRECTS: usize = 3;

type Secure = legacy::Client<HttpsConnector<HttpConnector>, Empty<Bytes>>;

#[derive(Clone)]
pub(super) struct Settings {
    pub(super) headers: HeaderMap,
    pub(super) max_bytes: usize,
    /// `None` means the system's.
    pub(super) roots: Option<RootCertStore>,
}

pub(super) struct Client {
    settings: Settings,
    plain: legacy::Client<HttpConnector, Empty<Bytes>>,
    /// It is made on first use, so that plain HTTP needs neither a provider nor root certificates.
    secure: OnceLock<Secure>,
}

impl Client {
    pub(super) fn new(settings: Settings) -> Self {
        let plain = legacy::Client::builder(TokioExecutor::new()).build_http();
        Self { settings, plain, secure: OnceLock::new() }
    }

    /// `url` is the target's own, or another of its origin.
    pub(super) async fn get(&self, target: &Target, mut url: Uri) -> Result<String, ScrapeError> {
        for _ in 0..=MOST_REDIRECTS {
            let response = self.send(target, &url)?.await.map_err(|error| unreachable(&error))?;
            let (status, limit) = (response.status(), self.settings.max_bytes);
            if status.is_success() {
                return match Limited::new(response.into_body(), limit).collect().await {
                    Ok(page) => Ok(String::from_utf8_lossy(&page.to_bytes()).into_owned()),
                    Err(error) if error.is::<LengthLimitError>() => Err(ScrapeError::new(
                        "too_large",
                        format!("the page is over {limit} bytes"),
                    )),
                    Err(error) => Err(unreachable(&*error)),
                };
            }
            let Some(location) =
                response.headers().get(LOCATION).filter(|_| status.is_redirection())
            else {
                return Err(ScrapeError::new("status", format!("the answer was {status}")));
            };
            let next =
                location.to_str().ok().and_then(|location| resolve_in_origin(&url, location));
            url = next.ok_or_else(|| {
                ScrapeError::new("status", format!("the answer was {status}, to another origin"))
            })?;
        }
        Err(ScrapeError::new("status", format!("there were over {MOST_REDIRECTS} redirects")))
    }

    fn send(&self, target: &Target, url: &Uri) -> Result<ResponseFuture, ScrapeError> {
        let mut request = Request::new(Empty::new());
        (*request.uri_mut(), *request.headers_mut()) = (url.clone(), self.settings.headers.clone());
        if let Some(authorization) = &target.authorization {
            request.headers_mut().insert(AUTHORIZATION, authorization.clone());
        }
        Ok(match url.scheme_str() {
            Some("https") => self.secure()?.request(request),
            _ => self.plain.request(request),
        })
    }

    fn secure(&self) -> Result<&Secure, ScrapeError> {
        if let Some(client) = self.secure.get() {
            return Ok(client);
        }
        let provider =
            tls::provider().ok_or_else(|| ScrapeError::new("connection", tls::NO_PROVIDER))?;
        let tls = ClientConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()
            .map_err(|error| unreachable(&error))?;
        let tls = match &self.settings.roots {
            Some(roots) => tls.with_root_certificates(roots.clone()),
            None => tls.with_native_roots().map_err(|error| unreachable(&error))?,
        };
        let connector = HttpsConnectorBuilder::new().with_tls_config(tls.with_no_client_auth());
        let connector = connector.https_only().enable_http1().build();
        Ok(self
            .secure
            .get_or_init(|| legacy::Client::builder(TokioExecutor::new()).build(connector)))
    }
}

fn unreachable(error: &(dyn Error + 'static)) -> ScrapeError {
    let chain = std::iter::successors(Some(error), |&error| error.source());
    ScrapeError::new("connection", chain.map(ToString::to_string).collect::<Vec<_>>().join(": "))
}

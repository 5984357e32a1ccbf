//! The cryptography that TLS connections use.

use std::sync::Arc;

use rustls::crypto::CryptoProvider;

pub(crate) const NO_PROVIDER: &str =
    "TLS needs a rustls provider: call `CryptoProvider::install_default` first";

/// The application's, if it has installed one, and otherwise the one that the features bring, if any.
pub(crate) fn provider() -> Option<Arc<CryptoProvider>> {
    let installed = CryptoProvider::get_default().cloned();
    #[cfg(any(feature = "scrape", feature = "fleet"))]
    return installed.or_else(|| Some(Arc::new(rustls::crypto::aws_lc_rs::default_provider())));
    #[cfg(not(any(feature = "scrape", feature = "fleet")))]
    installed
}

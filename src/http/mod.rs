//! The layer for axum, tonic and hyper, where a rejection is a response.

mod address;
mod baggage;
mod body;
mod classify;
mod deadline;
mod extract;
mod future;
mod layer;
mod protocol;
mod pushback;
mod quota;
#[cfg(feature = "reqwest")]
mod reqwest;
mod respond;
mod service;
mod wait;

pub use self::address::AddressExtractor;
pub use self::baggage::BaggageExtractor;
pub use self::body::ResponseBody;
pub use self::classify::ResponseKind;
pub use self::extract::{ExtensionExtractor, HeaderExtractor};
pub use self::future::HttpResponseFuture;
pub use self::layer::{HttpAdmissionLayer, Refund};
pub use self::pushback::Pushback;
#[cfg(feature = "reqwest")]
pub use self::reqwest::FairMiddleware;
#[cfg(feature = "llm")]
pub(crate) use self::service::BodyIsRead;
pub use self::service::HttpAdmission;

//! The layer for axum, tonic and hyper, where a rejection is a response.

mod address;
mod body;
mod classify;
mod connect;
mod extract;
mod future;
mod grpc;
mod layer;
mod problem;
mod pushback;
mod quota;
mod service;

pub use self::address::AddressExtractor;
pub use self::body::ResponseBody;
pub use self::classify::ResponseKind;
pub use self::extract::{ExtensionExtractor, HeaderExtractor};
pub use self::future::HttpResponseFuture;
pub use self::layer::{HttpAdmissionLayer, Refund};
pub use self::pushback::Pushback;
pub use self::service::HttpAdmission;

//! The HTTP form of the layer, in process and on real sockets.

mod bad_input;
mod bodies;
#[path = "../support/client.rs"]
mod client;
mod extractors;
mod protocols;
mod rates;
mod responses;
mod revocation;
mod sockets;
#[path = "../support/mod.rs"]
mod support;
mod timing;

use http::{HeaderName, Request};
use tower_fair_admission::{Admission, FairAdmissionLayer, HeaderExtractor, HttpAdmissionLayer};

const TENANT: HeaderName = HeaderName::from_static("x-tenant");

fn layer(admission: &Admission) -> HttpAdmissionLayer<HeaderExtractor> {
    FairAdmissionLayer::new(admission.clone(), HeaderExtractor::new(TENANT)).http()
}

fn request(headers: &[(&str, &str)]) -> Request<axum::body::Body> {
    let request =
        headers.iter().fold(Request::get("/").header(TENANT, "acme"), |request, &(name, value)| {
            request.header(name, value)
        });
    request.body(Default::default()).unwrap()
}

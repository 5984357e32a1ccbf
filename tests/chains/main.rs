//! The ticket follows the work: into tasks, nested requests, pools, clients and other services.

#[path = "../support/client.rs"]
mod client;
mod current;
mod middleware;
mod nesting;
mod pool;
mod propagation;
#[path = "../support/mod.rs"]
mod support;

use axum::body::Body;
use http::{HeaderName, Request};
use tower_fair_admission::{Admission, FairAdmissionLayer, HeaderExtractor, HttpAdmissionLayer};

fn door(admission: &Admission) -> HttpAdmissionLayer<HeaderExtractor> {
    let tenants = HeaderExtractor::new(HeaderName::from_static("x-tenant"));
    FairAdmissionLayer::new(admission.clone(), tenants).http()
}

fn request(tenant: &str, headers: &[(&str, &str)]) -> Request<Body> {
    let start = Request::get("/").header("x-tenant", tenant);
    let request = headers.iter().fold(start, |request, &(name, value)| request.header(name, value));
    request.body(Body::empty()).unwrap()
}

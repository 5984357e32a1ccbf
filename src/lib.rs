//! Tenant-fair admission control for [tower] services.
//!
//! When a service is full, this crate decides whose request runs next, so that one noisy tenant
//! cannot take it away from the others. Requests wait in per-tenant queues inside four priority
//! [classes](Class), and are dispatched by hierarchical weighted fair queueing.
//! [`Admission::auto`] also finds out when the service is full, so it needs no numbers.
//!
//! ```
//! # #[cfg(feature = "http")] {
//! use axum::{Router, extract::Request, routing::get};
//! use tower_fair_admission::{Admission, FairAdmissionLayer, Ticket};
//!
//! // Your authentication middleware puts this in the request's extensions.
//! #[derive(Clone)]
//! struct Account(String);
//!
//! let layer = FairAdmissionLayer::new(Admission::auto(), |request: &Request| {
//!     request.extensions().get::<Account>().map(|account| Ticket::new(&account.0))
//! });
//! let app: Router = Router::new().route("/", get(async || "hello")).layer(layer.http());
//! // Add authentication after this, so that it runs first. A request without a ticket gets 403.
//! # }
//! ```
//!
//! | To | Use |
//! |---|---|
//! | protect an axum, tonic or hyper server | [`FairAdmissionLayer`], with `.http()` |
//! | protect any other tower service | [`FairAdmissionLayer`] |
//! | share a connection pool | [`FairPool`] |
//! | carry the tenant into tasks, clients and other services | [`Ticket::current`], [`CurrentExtractor`] |
//! | share other work in the process | [`Admission::acquire`] |
//! | share a job queue in a database | [`Dispatcher`] |
//! | set weights, queue limits and timeouts | [`PolicyBuilder`] |
//! | share among a tenant's users, or take several slots | [`Ticket::subtenant`], [`Ticket::slots`] |
//! | sell quotas, or share an upstream's rate limit | [`Rate`], [`Meter::rate_limited`] |
//! | share by tokens or rows instead of time | [`Charge::Cost`], [`Permit::settle`], [`Meter`] |
//! | move the ceiling while running | [`Admission::with_feed`], [`Admission::reconfigure`] |
//! | set a capacity that you know | [`Policy::builder`] |
//! | find the ceiling of LLM engines, or by a rule of your own | [`capacity`] |
//! | see who is flooding | [`Admission::snapshot`] |
//!
//! # Features
//!
//! | Feature | Adds |
//! |---|---|
//! | `http` (default) | `FairAdmissionLayer::http`, and extractors for headers, extensions, addresses and baggage |
//! | `reqwest` | `FairMiddleware`, for clients that use reqwest |
//! | `config` | `Policy::load`, `Admission::reload`, and serde for [`Policy`] |
//! | `status` | `StatusService`, a live status page |
//! | `admin` | `AdminService`, which sets overrides over HTTP, and buttons on the status page |
//! | `metrics-024` | Metrics for recorders of `metrics` 0.24 too |
//! | `scrape` | `capacity::Scraper`, which reads LLM engines' metrics |
//! | `llm` | The module `llm`: fairness in tokens |
//! | `fleet` | The module `fleet`: one ceiling and one policy across replicas, on Redis or Valkey |
//! | `scrape-no-provider`, `fleet-no-provider` | The same two without aws-lc, for an application that installs its own rustls provider |
//!
//! Metrics go through the [`metrics`](https://docs.rs/metrics) facade, version 0.25. Install the
//! recorder before making the [`Admission`].

#![cfg_attr(docsrs, feature(doc_cfg))]
#![forbid(unsafe_code)]
#![warn(missing_docs, missing_debug_implementations)]

mod adaptive;
#[cfg(feature = "admin")]
mod admin;
mod admission;
pub mod capacity;
mod decision;
mod episode;
#[cfg(feature = "fleet-no-provider")]
pub mod fleet;
#[cfg(feature = "http")]
mod http;
mod layer;
#[cfg(feature = "llm")]
pub mod llm;
mod name;
#[cfg(test)]
mod near;
mod policy;
mod pool;
mod rate;
mod rejection;
mod revision;
mod route;
mod scheduler;
#[cfg(feature = "status")]
mod status;
mod telemetry;
mod ticket;
#[cfg(any(feature = "scrape-no-provider", feature = "fleet-no-provider"))]
mod tls;
mod unwind;
mod weight;

#[cfg(feature = "admin")]
pub use crate::admin::AdminService;
pub use crate::admission::{
    Acquire, Admission, Dispatcher, Meter, OverrideSnapshot, PartitionSnapshot, Permit, SlotGuard,
    Snapshot, SubtenantSnapshot, TenantSnapshot, Turn,
};
pub use crate::episode::{Episode, RouteSnapshot};
#[cfg(feature = "reqwest")]
pub use crate::http::FairMiddleware;
#[cfg(feature = "http")]
pub use crate::http::{
    AddressExtractor, BaggageExtractor, ExtensionExtractor, HeaderExtractor, HttpAdmission,
    HttpAdmissionLayer, HttpResponseFuture, Pushback, Refund, ResponseBody, ResponseKind,
};
pub use crate::layer::{
    CurrentExtractor, Extractor, FairAdmission, FairAdmissionLayer, OnResult, ResponseFuture,
};
pub use crate::policy::{
    Charge, Fallback, Override, PartitionPolicy, Policy, PolicyBuilder, PolicyError, ProfilePolicy,
    TenantPolicy,
};
pub use crate::pool::{FairPool, PoolError, Pooled};
pub use crate::rate::{ParseRateError, Rate};
pub use crate::rejection::{Reason, Rejection};
pub use crate::revision::{CapacityRevision, FeedState};
#[cfg(feature = "status")]
pub use crate::status::StatusService;
pub use crate::ticket::{Class, ParseClassError, Ticket};

#[cfg(all(doctest, feature = "http"))]
#[doc = include_str!("../README.md")]
struct Readme;

/// Compiles the Rust blocks of the manual.
#[cfg(all(doctest, feature = "fleet", feature = "reqwest", feature = "scrape"))]
mod manual {
    #[doc = include_str!("../docs/adaptive-capacity.md")]
    struct AdaptiveCapacity;
    #[doc = include_str!("../docs/architecture.md")]
    struct Architecture;
    #[doc = include_str!("../docs/composition.md")]
    struct Composition;
    #[doc = include_str!("../docs/engines.md")]
    struct Engines;
    #[doc = include_str!("../docs/fairness.md")]
    struct Fairness;
    #[doc = include_str!("../docs/fleet.md")]
    struct Fleet;
    #[doc = include_str!("../docs/job-queues.md")]
    struct JobQueues;
    #[doc = include_str!("../docs/llm.md")]
    struct Llm;
    #[doc = include_str!("../docs/metrics.md")]
    struct Metrics;
    #[doc = include_str!("../docs/operations.md")]
    struct Operations;
    #[doc = include_str!("../docs/performance.md")]
    struct Performance;
    #[doc = include_str!("../docs/placement.md")]
    struct Placement;
    #[doc = include_str!("../docs/policy.md")]
    struct Policy;
    #[doc = include_str!("../docs/proxy.md")]
    struct Proxy;
    #[doc = include_str!("../docs/rates.md")]
    struct Rates;
    #[doc = include_str!("../docs/saas.md")]
    struct Saas;
    #[doc = include_str!("../docs/testing.md")]
    struct Testing;
}

//! Fairness in tokens, for the OpenAI and Anthropic HTTP APIs. Needs the `llm` feature.
//!
//! An [`EstimateLayer`] goes outside the admission layer, to put a provisional cost on each ticket.
//! A [`MeterLayer`] goes inside it, to charge what the response really used.
//!
//! ```
//! use axum::{Router, routing::post};
//! use tower::ServiceBuilder;
//! use tower_fair_admission::llm::{EstimateLayer, MeterLayer, openai_rejection};
//! use tower_fair_admission::{Admission, Charge, ExtensionExtractor, FairAdmissionLayer, Policy};
//!
//! let admission = Admission::new(Policy::builder().capacity(32).charge(Charge::Cost).build()?);
//! let fair = FairAdmissionLayer::new(admission, ExtensionExtractor::new());
//! // Outside all this, your authentication puts a `Ticket` in the request's extensions.
//! let layers = ServiceBuilder::new()
//!     .layer(EstimateLayer::new(|model, ticket| (model == "llama").then_some(ticket)))
//!     .layer(fair.http().on_rejection(openai_rejection))
//!     .layer(MeterLayer::new());
//! let app: Router = Router::new().route("/v1/chat/completions", post(async || "...")).layer(layers);
//! # Ok::<(), tower_fair_admission::PolicyError>(())
//! ```

mod cost;
mod error;
mod estimate;
mod meter;
mod quota;
mod usage;

pub use self::cost::Estimate;
pub use self::error::openai_rejection;
pub use self::estimate::{BufferedBody, EstimateFuture, EstimateLayer, EstimateService};
pub use self::meter::{MeterFuture, MeterLayer, MeterService, MeteredBody};
pub use self::usage::Usage;

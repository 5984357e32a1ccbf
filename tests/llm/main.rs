//! The LLM layers.

mod charges;
#[path = "../support/client.rs"]
mod client;
mod estimate;
mod metering;
#[path = "../support/openai.rs"]
mod openai;
#[path = "../support/mod.rs"]
mod support;

use std::convert::Infallible;

use axum::body::{Body, Bytes};
use openai::error_of;

/// A body of unknown length, with a frame for each chunk.
fn chunked<C: Into<Bytes>>(chunks: impl IntoIterator<Item = C>) -> Body {
    let chunks: Vec<_> =
        chunks.into_iter().map(|chunk| Ok::<Bytes, Infallible>(chunk.into())).collect();
    Body::from_stream(futures::stream::iter(chunks))
}

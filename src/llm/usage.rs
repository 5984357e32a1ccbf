//! What one request was charged, for the host's own records.

use std::sync::{Arc, OnceLock};

use super::cost::Tokens;

/// What one request was charged, for a usage log or a bill.
///
/// Put a clone in the request's extensions, outside the [`MeterLayer`](super::MeterLayer). Read it once
/// the response's body has ended, or the body or the response's future has been dropped. Until then,
/// and for a request that was rejected or [refunded](crate::Refund), every figure is zero.
///
/// ```
/// use tower_fair_admission::llm::Usage;
///
/// # let mut request = http::Request::new(());
/// let usage = Usage::new();
/// request.extensions_mut().insert(usage.clone());
/// // Serve the request, and then:
/// println!("{} in, {} out", usage.input_tokens(), usage.output_tokens());
/// ```
#[derive(Clone, Debug, Default)]
pub struct Usage(Arc<OnceLock<Charged>>);

#[derive(Clone, Copy, Debug, Default)]
struct Charged {
    tokens: Tokens,
    cost: u64,
}

impl Usage {
    /// An empty record.
    pub fn new() -> Self {
        Self::default()
    }

    /// All input tokens, the cached ones included.
    pub fn input_tokens(&self) -> u64 {
        self.charged().tokens.input
    }

    /// The input tokens that the engine read from its cache.
    pub fn cached_input_tokens(&self) -> u64 {
        self.charged().tokens.cached
    }

    /// The output tokens, over all choices.
    pub fn output_tokens(&self) -> u64 {
        self.charged().tokens.output
    }

    /// The tokens at their prices.
    pub fn cost(&self) -> u64 {
        self.charged().cost
    }

    fn charged(&self) -> Charged {
        self.0.get().copied().unwrap_or_default()
    }

    pub(super) fn record(&self, tokens: Tokens, cost: u64) {
        _ = self.0.set(Charged { tokens, cost });
    }
}

//! Tokens, and what they cost.

use std::sync::Arc;

/// Usual for English text. It is only used where the engine has not said.
const BYTES_PER_TOKEN: u64 = 4;

pub(super) fn tokens_in(bytes: u64) -> u64 {
    bytes.div_ceil(BYTES_PER_TOKEN)
}

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Tokens {
    pub(super) input: u64,
    pub(super) output: u64,
}

/// A request's input, as far as its body shows.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Input {
    pub(super) tokens: u64,
    /// Whether it is several prompts.
    pub(super) is_batch: bool,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Prices {
    pub(super) input: u64,
    pub(super) output: u64,
}

impl Prices {
    pub(super) const ONE: Self = Self { input: 1, output: 1 };

    pub(super) fn cost(self, tokens: Tokens) -> u64 {
        let input = tokens.input.saturating_mul(self.input);
        input.saturating_add(tokens.output.saturating_mul(self.output))
    }
}

/// What an [`EstimateLayer`](super::EstimateLayer) made of a request. It is in the request's extensions.
#[derive(Clone, Debug)]
pub struct Estimate {
    pub(super) model: Arc<str>,
    pub(super) input: Input,
    pub(super) output_tokens: u64,
    pub(super) prices: Prices,
}

impl Estimate {
    /// The model that the request names.
    pub fn model(&self) -> &str {
        &self.model
    }

    /// The provisional cost of its input and its expected output.
    pub fn cost(&self) -> u64 {
        self.prices.cost(Tokens { input: self.input.tokens, output: self.output_tokens })
    }
}

//! Tokens, and what they cost.

use std::sync::Arc;
use std::time::Duration;

/// Usual for English text. It is only used where the engine has not said.
const BYTES_PER_TOKEN: u64 = 4;

pub(super) fn tokens_in(bytes: u64) -> u64 {
    bytes.div_ceil(BYTES_PER_TOKEN)
}

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Tokens {
    pub(super) input: u64,
    /// The part of `input` that came from the engine's cache.
    pub(super) cached: u64,
    pub(super) output: u64,
}

/// A request's input, as far as its body shows.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Input {
    pub(super) tokens: u64,
    /// Whether it is several prompts.
    pub(super) is_batch: bool,
}

/// What a request could make the engine generate.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Output {
    pub(super) expected: u64,
    pub(super) most: u64,
    /// Over all its choices and prompts, at the engine's fastest.
    pub(super) per_second: u64,
}

impl Output {
    /// The most that can have been generated in `elapsed`.
    pub(super) fn within(self, elapsed: Duration) -> u64 {
        let tokens = elapsed.as_millis().saturating_mul(self.per_second.into()).div_ceil(1000);
        tokens.min(self.most.into()) as u64
    }
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Prices {
    pub(super) input: u64,
    /// `None` means the price of other input.
    pub(super) cached: Option<u64>,
    pub(super) output: u64,
}

impl Prices {
    pub(super) const ONE: Self = Self { input: 1, cached: None, output: 1 };

    pub(super) fn cost(self, Tokens { input, cached, output }: Tokens) -> u64 {
        let cached = cached.min(input);
        let parts = [
            (input - cached).saturating_mul(self.input),
            cached.saturating_mul(self.cached.unwrap_or(self.input)),
            output.saturating_mul(self.output),
        ];
        parts.into_iter().fold(0, u64::saturating_add)
    }
}

/// What an [`EstimateLayer`](super::EstimateLayer) made of a request. It is in the request's extensions.
#[derive(Clone, Debug)]
pub struct Estimate {
    pub(super) model: Arc<str>,
    pub(super) input: Input,
    pub(super) output: Output,
    pub(super) prices: Prices,
}

impl Estimate {
    /// The model that the request names.
    pub fn model(&self) -> &str {
        &self.model
    }

    /// The provisional cost of its input and its expected output.
    pub fn cost(&self) -> u64 {
        self.prices.cost(Tokens {
            input: self.input.tokens,
            cached: 0,
            output: self.output.expected,
        })
    }
}

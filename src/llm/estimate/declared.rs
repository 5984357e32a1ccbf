//! What a request's JSON declares.

use std::borrow::Cow;

use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::value::RawValue;

use super::endpoint::Endpoint;
use super::media::{Media, MediaTokens};
use crate::llm::error::Refusal;

/// All else is skipped without being stored. A key that is repeated is an error, since the engine
/// might believe the other one.
#[derive(Deserialize)]
pub(super) struct Declared<'a> {
    #[serde(borrow)]
    pub(super) model: Cow<'a, str>,
    max_tokens: Option<&'a RawValue>,
    max_completion_tokens: Option<&'a RawValue>,
    max_output_tokens: Option<&'a RawValue>,
    n_predict: Option<&'a RawValue>,
    n: Option<&'a RawValue>,
    best_of: Option<&'a RawValue>,
    prompt: Option<&'a RawValue>,
    messages: Option<&'a RawValue>,
    input: Option<&'a RawValue>,
}

impl<'a> Declared<'a> {
    pub(super) fn parse(body: &'a [u8]) -> Result<Self, Refusal> {
        let body = body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(body);
        // serde would take an array for the fields in order.
        if !body.trim_ascii_start().starts_with(b"{") {
            return Err(Refusal::Invalid("expected a JSON object".to_owned()));
        }
        serde_json::from_slice(body).map_err(|error| Refusal::Invalid(error.to_string()))
    }

    pub(super) fn media(&self, rates: MediaTokens) -> Media {
        let mut media = Media::default();
        media.add_from(self.messages, rates);
        media.add_from(self.input, rates);
        media
    }

    /// The largest bound on each choice's output, since it is not known which one an engine honours.
    pub(super) fn largest_bound(&self) -> u64 {
        self.bounds().map(|bound| number(Some(bound))).max().unwrap_or(0)
    }

    /// Whether the engine is sure to stop at `largest_bound`. A bound below one means "no limit" to some.
    pub(super) fn is_bounded(&self, endpoint: Endpoint) -> bool {
        let own = match endpoint {
            Endpoint::Responses => self.max_output_tokens,
            _ => self.max_tokens.or(self.max_completion_tokens),
        };
        own.is_some() && self.bounds().all(|bound| number(Some(bound)) > 0)
    }

    fn bounds(&self) -> impl Iterator<Item = &'a RawValue> {
        [self.max_tokens, self.max_completion_tokens, self.max_output_tokens, self.n_predict]
            .into_iter()
            .flatten()
    }

    /// How many outputs are generated for each prompt.
    pub(super) fn choices(&self) -> u64 {
        number(self.n).max(number(self.best_of)).max(1)
    }

    /// An array is so many prompts, unless it is the token ids of one.
    pub(super) fn prompts(&self) -> u64 {
        let is_batch = |json: &&str| {
            json.strip_prefix('[').is_some_and(|items| items.trim_start().starts_with(['"', '[']))
        };
        let batch = self.prompt.map(RawValue::get).filter(is_batch);
        let items = batch.and_then(|json| serde_json::from_str::<Vec<IgnoredAny>>(json).ok());
        items.map_or(1, |items| items.len() as u64)
    }
}

/// Engines also take `1e3` and `"1000"`. What is no number is left for the engine to refuse.
fn number(value: Option<&RawValue>) -> u64 {
    value.and_then(|value| value.get().trim_matches('"').parse::<f64>().ok()).unwrap_or(0.0) as u64
}

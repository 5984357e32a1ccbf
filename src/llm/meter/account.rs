//! One request's charge, from its call until it is settled.

use http::{Extensions, Response};
use tokio::time::Instant;

use super::reader::{Reader, Unreadable};
use crate::admission::Meter;
use crate::http::Refund;
use crate::llm::cost::{Input, Output, Prices, Tokens};
use crate::llm::{Estimate, Usage};
use crate::telemetry;

/// Settles when it is dropped.
pub(super) struct Account {
    meter: Meter,
    usage: Option<Usage>,
    prices: Prices,
    input: Input,
    /// `None` without an `EstimateLayer`, where the ticket's cost is all that is known beforehand.
    output: Option<Output>,
    called_at: Instant,
    /// `None` until the response begins.
    reader: Option<Reader>,
    metered: u64,
    has_ended: bool,
}

impl Account {
    /// `None` if the admission layer has put no meter in the request.
    pub(super) fn open(request: &Extensions) -> Option<Box<Self>> {
        let estimate = request.get::<Estimate>();
        Some(Box::new(Self {
            meter: request.get::<Meter>()?.clone(),
            usage: request.get().cloned(),
            prices: estimate.map_or(Prices::ONE, |estimate| estimate.prices),
            input: estimate.map_or(Input::default(), |estimate| estimate.input),
            output: estimate.map(|estimate| estimate.output),
            called_at: Instant::now(),
            reader: None,
            metered: 0,
            has_ended: false,
        }))
    }

    pub(super) fn begin<B>(&mut self, response: &Response<B>) {
        self.reader = Some(Reader::new(response, self.input));
        if response.extensions().get::<Refund>().is_some() {
            self.usage = None;
        }
    }

    pub(super) fn read(&mut self, bytes: &[u8]) {
        let Some(reader) = &mut self.reader else { return };
        reader.feed(bytes);
        let cost = reader.so_far().map_or(0, |tokens| self.prices.cost(tokens));
        if cost > self.metered {
            self.meter.add(cost - std::mem::replace(&mut self.metered, cost));
        }
    }

    /// Settles a response that has come to its end, or has failed.
    pub(super) fn close(mut self: Box<Self>) {
        self.has_ended = true;
    }

    /// The charge where the response does not say: the estimate, or for a request that was given up,
    /// all that the engine could have done by now.
    fn presumed(&self) -> Option<Tokens> {
        let output = self.output?;
        let output =
            if self.has_ended { output.expected } else { output.within(self.called_at.elapsed()) };
        Some(Tokens { input: self.input.tokens, cached: 0, output })
    }
}

impl Drop for Account {
    fn drop(&mut self) {
        let tokens = match self.reader.take().map(Reader::finish) {
            Some(Ok(tokens)) => Some(tokens),
            Some(Err(Unreadable(cause))) => {
                // Without output there is little to get wrong, and a count of tokens has no usage.
                if self.output.is_none_or(|output| output.most > 0) {
                    telemetry::llm::count_unreadable(cause);
                }
                self.presumed()
            }
            None => self.presumed(),
        };
        if let Some(tokens) = tokens {
            let cost = self.prices.cost(tokens);
            self.meter.settle(cost);
            self.usage.iter().for_each(|usage| usage.record(tokens, cost));
        }
    }
}

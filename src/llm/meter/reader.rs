//! Works out a response's tokens from its bytes.

use http::Response;
use http::header::{CONTENT_ENCODING, CONTENT_TYPE};

use super::facts::{Count, Counts, Facts};
use super::json::Scanner;
use super::sse::{Piece, Splitter};
use crate::llm::cost::{Input, Tokens, tokens_in};

/// Running usage is kept for this many choices of one request. Others count by their pieces.
const MOST_CHOICES: u64 = 1024;

/// Why a response's tokens are not known. Its text is a metric label.
#[derive(Clone, Copy)]
pub(super) struct Unreadable(pub(super) &'static str);

enum Format {
    Events(Splitter),
    Whole,
    Compressed,
}

pub(super) struct Reader {
    format: Format,
    is_error: bool,
    scanner: Scanner,
    seen: Seen,
    input: Input,
}

/// The sum of the documents so far.
#[derive(Default)]
struct Seen {
    any_known: bool,
    any_unknown: bool,
    reported: Counts,
    /// The most input that has been reported: one prompt of several may be reported by itself.
    input: u64,
    /// Whether that is known to be of all prompts.
    has_total: bool,
    /// The running output of each choice by its index, and their sum, until a total is reported.
    by_choice: Vec<u64>,
    of_all_choices: u64,
    /// Each is at least a token, whatever the engine reports.
    deltas: u64,
    /// These two are since the engine last reported its output.
    unreported_deltas: u64,
    unreported_bytes: u64,
}

impl Seen {
    fn add(&mut self, facts: Facts, is_event: bool) {
        self.any_known |= facts.is_known;
        self.any_unknown |= !facts.is_known;
        let delta = u64::from(facts.text_bytes > 0);
        self.deltas += delta;
        self.reported.update(&facts.counts);
        self.input = self.input.max(self.reported.input().unwrap_or(0));
        let is_of_one_choice =
            facts.choices > 0 && (is_event || facts.counts.get(Count::TimedOutput).is_some());
        self.has_total |= facts.counts.input().is_some() && !is_of_one_choice;
        let Some(output) = facts.counts.output() else {
            self.unreported_deltas += delta;
            self.unreported_bytes += facts.text_bytes;
            return;
        };
        (self.unreported_deltas, self.unreported_bytes) = (0, 0);
        match facts.counts.get(Count::ChoiceIndex).filter(|_| is_event && facts.choices == 1) {
            Some(index @ ..MOST_CHOICES) => self.set_output_of_choice(index as usize, output),
            _ if facts.counts.get(Count::TimedOutput).is_some() => {}
            _ => (self.by_choice, self.of_all_choices) = (Vec::new(), 0),
        }
        // llama.cpp reports the tokens of one choice, however many it made.
        if facts.choices > 1 && facts.counts.get(Count::TimedOutput) == Some(output) {
            self.reported.set(
                Count::Output,
                output.saturating_mul(facts.choices).max(tokens_in(facts.text_bytes)),
            );
        }
    }

    fn set_output_of_choice(&mut self, index: usize, output: u64) {
        self.by_choice.resize(self.by_choice.len().max(index + 1), 0);
        let before = std::mem::replace(&mut self.by_choice[index], output);
        self.of_all_choices = self.of_all_choices.saturating_sub(before).saturating_add(output);
    }
}

impl Reader {
    pub(super) fn new<B>(response: &Response<B>, input: Input) -> Self {
        let starts_with = |name, start: &str| {
            let value = response.headers().get(name)?.as_bytes().trim_ascii_start();
            Some(
                value
                    .get(..start.len())
                    .is_some_and(|value| value.eq_ignore_ascii_case(start.as_bytes())),
            )
        };
        let format = if starts_with(CONTENT_ENCODING, "identity") == Some(false) {
            Format::Compressed
        } else if starts_with(CONTENT_TYPE, "text/event-stream") == Some(true) {
            Format::Events(Splitter::new())
        } else {
            Format::Whole
        };
        let is_error = !response.status().is_success();
        Self { format, is_error, scanner: Scanner::new(), seen: Seen::default(), input }
    }

    pub(super) fn feed(&mut self, bytes: &[u8]) {
        let Self { format, scanner, seen, .. } = self;
        match format {
            Format::Events(splitter) => splitter.feed(bytes, |piece| match piece {
                Piece::Data(data) => scanner.feed(data),
                Piece::EventEnd => {
                    scanner.finish().into_iter().for_each(|facts| seen.add(facts, true))
                }
            }),
            Format::Whole => scanner.feed(bytes),
            Format::Compressed => {}
        }
    }

    /// `None` until something has been understood.
    pub(super) fn so_far(&self) -> Option<Tokens> {
        self.seen.any_known.then(|| self.tokens())
    }

    fn tokens(&self) -> Tokens {
        let Seen { reported, deltas, unreported_deltas, unreported_bytes, .. } = self.seen;
        // Some engines begin a stream with an input of zero.
        let is_whole = self.seen.input > 0 && (self.seen.has_total || !self.input.is_batch);
        let unreported = unreported_deltas.max(tokens_in(unreported_bytes));
        let input = if is_whole { self.seen.input } else { self.seen.input.max(self.input.tokens) };
        let output = reported.output().unwrap_or(0).max(self.seen.of_all_choices);
        Tokens {
            input,
            cached: reported.cached().min(input),
            output: output.saturating_add(unreported).max(deltas),
        }
    }

    /// The tokens of a body that has ended, or been cut.
    pub(super) fn finish(mut self) -> Result<Tokens, Unreadable> {
        if let (Format::Whole, Some(facts)) = (&self.format, self.scanner.finish()) {
            self.seen.add(facts, false);
        }
        let Seen { any_known, any_unknown, reported, .. } = self.seen;
        match self.format {
            _ if self.is_error => Ok(self.tokens()),
            Format::Compressed => Err(Unreadable("compressed")),
            Format::Whole if reported.input().or(reported.output()).is_none() => {
                Err(Unreadable("no_usage"))
            }
            Format::Events(_) if any_unknown && !any_known => Err(Unreadable("unknown_events")),
            _ => Ok(self.tokens()),
        }
    }
}

//! Finds the images, audio and files in a request, whose size says little about their tokens.
//!
//! A value counts only where its API puts one: in a typed part of a message's content. Anything else is
//! text, whatever it looks like, and so is a part that cannot be read.

use std::borrow::Cow;
use std::fmt;

use serde::de::{SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::value::RawValue;

use crate::llm::cost::tokens_in;

/// A message, its parts, a tool's result and a document's blocks. Each level reads the JSON again.
const DEEPEST: usize = 4;

#[derive(Clone, Copy, Debug)]
pub(super) struct MediaTokens {
    pub(super) per_image: u64,
    pub(super) per_audio_mib: u64,
    pub(super) per_file_mib: u64,
}

/// The media of one request.
#[derive(Default)]
pub(super) struct Media {
    /// Their size in the body.
    pub(super) bytes: u64,
    pub(super) tokens: u64,
}

#[derive(Clone, Copy)]
enum Kind {
    Image,
    Audio,
    File,
}

/// A message, or a part of one, in any of the APIs.
#[derive(Deserialize)]
struct Part<'a> {
    #[serde(borrow, rename = "type", default)]
    kind: Cow<'a, str>,
    content: Option<&'a RawValue>,
    output: Option<&'a RawValue>,
    image_url: Option<&'a RawValue>,
    input_audio: Option<&'a RawValue>,
    audio_url: Option<&'a RawValue>,
    video_url: Option<&'a RawValue>,
    file: Option<&'a RawValue>,
    file_data: Option<&'a RawValue>,
    source: Option<&'a RawValue>,
}

/// The object around the data. Only Anthropic's has a type.
#[derive(Default, Deserialize)]
struct Source<'a> {
    #[serde(borrow, rename = "type", default)]
    kind: Cow<'a, str>,
    #[serde(alias = "url", alias = "file_data")]
    data: Option<&'a RawValue>,
    content: Option<&'a RawValue>,
}

impl Media {
    /// Adds the media in a list of messages.
    pub(super) fn add_from(&mut self, messages: Option<&RawValue>, rates: MediaTokens) {
        self.visit(messages, rates, 1);
    }

    fn visit(&mut self, parts: Option<&RawValue>, rates: MediaTokens, depth: usize) {
        let Some(parts) = parts.filter(|_| depth <= DEEPEST) else { return };
        if parts.get().starts_with('[') {
            _ = parts.deserialize_seq(Each(|part| self.visit_part(part, rates, depth)));
        } else if depth > 1 {
            self.visit_part(parts, rates, depth);
        }
    }

    fn visit_part(&mut self, json: &RawValue, rates: MediaTokens, depth: usize) {
        let Some(part) = object::<Part>(json) else { return };
        let (kind, holder) = match &*part.kind {
            "image_url" | "input_image" | "computer_screenshot" => (Kind::Image, part.image_url),
            "image" => (Kind::Image, part.source),
            "input_audio" => (Kind::Audio, part.input_audio),
            "audio_url" => (Kind::Audio, part.audio_url),
            "video_url" => (Kind::File, part.video_url),
            "file" => (Kind::File, part.file),
            "input_file" => (Kind::File, part.file_data),
            "document" => (Kind::File, part.source),
            "" | "message" | "tool_result" => return self.visit(part.content, rates, depth + 1),
            "function_call_output" | "computer_call_output" => {
                return self.visit(part.output, rates, depth + 1);
            }
            _ => return,
        };
        let source = holder.and_then(object::<Source>).unwrap_or_default();
        match &*source.kind {
            _ if depth == 1 => {}
            "text" => {}
            "content" => self.visit(source.content, rates, depth + 1),
            _ => self.add(kind, source.data.or(holder).map_or("", RawValue::get), rates),
        }
    }

    /// `data` is empty or short for one that is given by a URL or an id.
    fn add(&mut self, kind: Kind, data: &str, rates: MediaTokens) {
        let bytes = if data.starts_with('"') { data.len() as u64 } else { 0 };
        let decoded = bytes / 4 * 3;
        let mebibytes = decoded.div_ceil(1 << 20).max(1);
        let tokens = match kind {
            Kind::Image => rates.per_image,
            Kind::Audio => rates.per_audio_mib.saturating_mul(mebibytes),
            Kind::File if data.starts_with("\"data:text") => tokens_in(decoded),
            Kind::File => rates.per_file_mib.saturating_mul(mebibytes),
        };
        self.bytes += bytes;
        self.tokens = self.tokens.saturating_add(tokens);
    }
}

/// serde would take an array for the fields in order.
fn object<'a, T: Deserialize<'a>>(json: &'a RawValue) -> Option<T> {
    json.get().starts_with('{').then(|| T::deserialize(json).ok())?
}

/// Goes through an array without storing it.
struct Each<F>(F);

impl<'a, F: FnMut(&'a RawValue)> Visitor<'a> for Each<F> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an array")
    }

    fn visit_seq<A: SeqAccess<'a>>(mut self, mut items: A) -> Result<(), A::Error> {
        while let Some(item) = items.next_element()? {
            (self.0)(item);
        }
        Ok(())
    }
}

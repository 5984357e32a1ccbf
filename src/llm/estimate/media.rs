//! Finds the images, audio and files in a request, whose size says little about their tokens.
//!
//! A part of a known type counts where its API puts the data. In any other part, encoded data is known by
//! its look. The fields that a model reads as text are text, whatever they look like.

use std::borrow::Cow;
use std::fmt;

use serde::de::{MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::value::RawValue;

use crate::llm::cost::tokens_in;

/// A message, its parts, a tool's result and a document's blocks. Each level reads the JSON again.
const DEEPEST: usize = 5;
/// A model reads these fields as text, or as JSON in text.
const TEXT_FIELDS: [&str; 13] = [
    "text",
    "content",
    "output",
    "input",
    "arguments",
    "args",
    "thinking",
    "reasoning",
    "reasoning_content",
    "refusal",
    "name",
    "code",
    "tool_calls",
];
/// A string is encoded data if it starts with this many characters of base64.
const BASE64_RUN: usize = 1024;
/// How PNG, JPEG, GIF and RIFF (WebP or WAV), and then MP3, Ogg and FLAC begin in base64.
const IMAGE_STARTS: [&str; 4] = ["iVBOR", "/9j/", "R0lGOD", "UklGR"];
const AUDIO_STARTS: [&str; 3] = ["SUQz", "T2dnU", "ZkxhQ"];
/// What follows the length of a RIFF file that is a WAV, in base64.
const WAVE: &str = "QVZF";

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
            _ = parts.deserialize_seq(Each(|_: &str, part| self.visit_part(part, rates, depth)));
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
            "text" | "input_text" | "output_text" => return,
            kind => {
                self.visit(part.content, rates, depth + 1);
                self.visit(part.output, rates, depth + 1);
                let is_image = kind.contains("image") || kind.contains("screenshot");
                return self.search(json, is_image.then_some(Kind::Image), rates, depth);
            }
        };
        let source = holder.and_then(object::<Source>).unwrap_or_default();
        match &*source.kind {
            _ if depth == 1 => {}
            "text" => {}
            "content" => self.visit(source.content, rates, depth + 1),
            _ => self.add(kind, source.data.or(holder).map_or("", RawValue::get), rates),
        }
    }

    /// Adds the encoded data anywhere in a value. `hint` is what its part's name says that it is.
    fn search(&mut self, json: &RawValue, hint: Option<Kind>, rates: MediaTokens, depth: usize) {
        let text = json.get();
        if text.len() <= BASE64_RUN {
            return;
        }
        if let Some(kind) = text.strip_prefix('"').and_then(|data| kind_of(data, hint)) {
            // A short signature or the like costs no more than text.
            let before = self.tokens;
            self.add(kind, text, rates);
            self.tokens = self.tokens.min(before.saturating_add(tokens_in(text.len() as u64)));
        } else if depth < DEEPEST && text.starts_with(['{', '[']) {
            _ = json.deserialize_any(Each(|key: &str, value| {
                if !TEXT_FIELDS.contains(&key) {
                    self.search(value, hint, rates, depth + 1);
                }
            }));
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

/// The kind of data that a string encodes, if it is a `data:` URL or base64. JSON may escape its slashes.
fn kind_of(string: &str, hint: Option<Kind>) -> Option<Kind> {
    let start = string.get(..BASE64_RUN)?.replace("\\/", "/");
    let url = start.strip_prefix("data:").and_then(|rest| rest.split_once(";base64,"));
    let (media_type, data) = url.unwrap_or(("", &start));
    let starts_with = |starts: &[&str]| starts.iter().any(|it| data.starts_with(it));
    // MIME breaks the lines of base64, which JSON writes as escapes.
    let is_base64 =
        data.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"+/=-_\\".contains(&byte));
    is_base64.then(|| match media_type.split('/').next() {
        Some("image") => Kind::Image,
        Some("audio") => Kind::Audio,
        Some("") if starts_with(&AUDIO_STARTS) || data.get(12..16) == Some(WAVE) => Kind::Audio,
        Some("") if starts_with(&IMAGE_STARTS) => Kind::Image,
        Some("") => hint.unwrap_or(Kind::File),
        _ => Kind::File,
    })
}

/// serde would take an array for the fields in order.
fn object<'a, T: Deserialize<'a>>(json: &'a RawValue) -> Option<T> {
    json.get().starts_with('{').then(|| T::deserialize(json).ok())?
}

/// Goes through an array or an object without storing it. The keys of an array are empty.
struct Each<F>(F);

impl<'a, F: FnMut(&str, &'a RawValue)> Visitor<'a> for Each<F> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an array or an object")
    }

    fn visit_seq<A: SeqAccess<'a>>(mut self, mut items: A) -> Result<(), A::Error> {
        while let Some(item) = items.next_element()? {
            (self.0)("", item);
        }
        Ok(())
    }

    fn visit_map<A: MapAccess<'a>>(mut self, mut fields: A) -> Result<(), A::Error> {
        while let Some((key, value)) = fields.next_entry::<String, _>()? {
            (self.0)(&key, value);
        }
        Ok(())
    }
}

//! Policies as files: reading and writing them, and pointing at the line that is wrong.

mod list;
mod locate;
mod schema;
mod table;
mod values;

use std::borrow::Cow;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use serde::{Deserialize, Deserializer, Serialize, Serializer};

use self::schema::Document;
use super::{Policy, PolicyError};

const MAX_BYTES: u64 = 16 << 20;

impl Policy {
    /// Reads a policy from TOML. Its keys are the [builder's](super::PolicyBuilder) methods.
    /// Needs the `config` feature, which also lets a `Policy` be part of your own configuration.
    ///
    /// ```
    /// let policy = tower_fair_admission::Policy::from_toml(r#"
    ///     version = 1
    ///     capacity = 64
    ///     queue_timeout = "250ms"
    ///
    ///     [tenant.acme]
    ///     weight = 3
    /// "#)?;
    /// # Ok::<(), tower_fair_admission::PolicyError>(())
    /// ```
    ///
    /// # Errors
    ///
    /// For an unknown key, a wrong type or a bad value: the error has the key, the line and what is
    /// allowed. Also for a text above 16 MiB.
    pub fn from_toml(text: &str) -> Result<Self, PolicyError> {
        check_size(text.len() as u64)?;
        let text = text.strip_prefix('\u{feff}').unwrap_or(text);
        let document: Document =
            toml::from_str(text).map_err(|error| locate::syntax_or_type(text, &error))?;
        document.build().map_err(|error| locate::value(text, error))
    }

    /// Reads a policy from a TOML file, in UTF-8 or, with a byte order mark, UTF-16.
    /// Needs the `config` feature.
    ///
    /// # Errors
    ///
    /// If the file cannot be read; otherwise as [`from_toml`](Self::from_toml).
    pub fn load(path: impl AsRef<Path>) -> Result<Self, PolicyError> {
        let path = path.as_ref();
        let unreadable =
            |error| whole_file(format!("cannot read {}: {error}", path.display()), None);
        let file = File::open(path).map_err(unreadable)?;
        check_size(file.metadata().map_err(unreadable)?.len())?;
        // A pipe has no length, and a file can grow.
        let mut bytes = Vec::new();
        file.take(MAX_BYTES + 1).read_to_end(&mut bytes).map_err(unreadable)?;
        check_size(bytes.len() as u64)?;
        Self::from_toml(&decode(&bytes)?)
    }
}

fn whole_file(message: String, line: Option<usize>) -> PolicyError {
    PolicyError { field: String::new(), message, line }
}

fn check_size(bytes: u64) -> Result<(), PolicyError> {
    if bytes > MAX_BYTES {
        return Err(whole_file(
            "the policy is larger than 16 MiB, which is the most allowed".into(),
            None,
        ));
    }
    Ok(())
}

fn decode(bytes: &[u8]) -> Result<Cow<'_, str>, PolicyError> {
    let (text, encoding, is_malformed) = encoding_rs::UTF_8.decode(bytes);
    if is_malformed {
        let line =
            text.find(char::REPLACEMENT_CHARACTER).map(|at| locate::line_at(text.as_bytes(), at));
        return Err(whole_file(
            format!("the text is not {}; save the file as UTF-8", encoding.name()),
            line,
        ));
    }
    Ok(text)
}

/// From the same keys as [`Policy::from_toml`], in any self-describing format.
impl<'de> Deserialize<'de> for Policy {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Document::deserialize(deserializer)?.build().map_err(serde::de::Error::custom)
    }
}

/// The effective policy, with every default and inherited setting written out. It reads back equal.
impl Serialize for Policy {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        Document::describe(&self.rules).serialize(serializer)
    }
}

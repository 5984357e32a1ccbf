//! How single values are spelled in a file. Reading is lenient wherever the meaning is certain.

use std::fmt;
use std::marker::PhantomData;
use std::time::Duration;

use serde::de::{Error, Unexpected, Visitor};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::policy::{Charge, Fallback};
use crate::rate::Rate;
use crate::ticket::Class;

/// A value that is written as a number or a word.
pub(super) trait Spelling: Sized {
    const ALLOWED: &str;

    fn from_word(_: &str) -> Option<Self> {
        None
    }

    fn from_number(_: f64) -> Option<Self> {
        None
    }

    fn write<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error>;
}

/// Ignoring case, padding and the marks between words.
fn is_word(given: &str, word: &str) -> bool {
    let letters = |text: &str| text.replace(['_', '-', ' '], "").to_ascii_lowercase();
    letters(given) == letters(word)
}

pub(super) struct Version;

impl Spelling for Version {
    const ALLOWED: &str = "1, the only version of the format that this release reads";

    fn from_number(number: f64) -> Option<Self> {
        (number == 1.0).then_some(Self)
    }

    fn write<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        to.serialize_u8(1)
    }
}

pub(super) struct Preset;

impl Spelling for Preset {
    const ALLOWED: &str = r#""auto""#;

    fn from_word(word: &str) -> Option<Self> {
        is_word(word, "auto").then_some(Self)
    }

    fn write<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        to.serialize_str("auto")
    }
}

impl Spelling for usize {
    const ALLOWED: &str = "a whole number, 0 or more, or \"unlimited\"";

    fn from_word(word: &str) -> Option<Self> {
        is_word(word, "unlimited").then_some(Self::MAX)
    }

    fn from_number(number: f64) -> Option<Self> {
        (number >= 0.0 && number.fract() == 0.0).then_some(number as Self)
    }

    fn write<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        match i64::try_from(*self) {
            Ok(count) if *self != Self::MAX => to.serialize_i64(count),
            _ => to.serialize_str("unlimited"),
        }
    }
}

impl Spelling for f64 {
    const ALLOWED: &str = "a number, without quotes";

    fn from_number(number: f64) -> Option<Self> {
        Some(number)
    }

    fn write<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        to.serialize_f64(*self)
    }
}

impl Spelling for Duration {
    const ALLOWED: &str = r#"a duration with its unit, such as "250ms", "30s" or "5m", or "never""#;

    fn from_word(word: &str) -> Option<Self> {
        if is_word(word, "never") {
            return Some(Self::MAX);
        }
        // In lower case, because `5M` would be five months, which nobody means.
        humantime::parse_duration(&word.trim().to_lowercase()).ok()
    }

    fn write<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        if *self == Self::MAX {
            to.serialize_str("never")
        } else {
            to.collect_str(&humantime::format_duration(*self))
        }
    }
}

impl Spelling for Rate {
    const ALLOWED: &str = Self::ALLOWED;

    fn from_word(word: &str) -> Option<Self> {
        word.parse().ok()
    }

    fn write<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        to.collect_str(self)
    }
}

impl Spelling for Class {
    const ALLOWED: &str = r#""bulk", "default", "interactive" or "system""#;

    fn from_word(word: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|class| is_word(word, class.as_str()))
    }

    fn write<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        to.serialize_str(self.as_str())
    }
}

impl Spelling for Option<Class> {
    const ALLOWED: &str =
        r#""off", or the lowest class that may preempt: "default", "interactive" or "system""#;

    fn from_word(word: &str) -> Option<Self> {
        if is_word(word, "off") { Some(None) } else { Class::from_word(word).map(Some) }
    }

    fn write<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        to.serialize_str(self.map_or("off", Class::as_str))
    }
}

impl Spelling for Charge {
    const ALLOWED: &str = r#""slot_time" or "cost""#;

    fn from_word(word: &str) -> Option<Self> {
        is_word(word, "slot_time")
            .then_some(Self::SlotTime)
            .or(is_word(word, "cost").then_some(Self::Cost))
    }

    fn write<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        to.serialize_str(match self {
            Self::SlotTime => "slot_time",
            Self::Cost => "cost",
        })
    }
}

impl Spelling for Fallback {
    const ALLOWED: &str = r#""capacity", "keep_last" or a whole number"#;

    fn from_word(word: &str) -> Option<Self> {
        let named =
            is_word(word, "capacity")
                .then_some(Self::Capacity)
                .or(is_word(word, "keep_last").then_some(Self::KeepLast));
        named.or_else(|| usize::from_word(word).map(Self::Ceiling))
    }

    fn from_number(number: f64) -> Option<Self> {
        usize::from_number(number).map(Self::Ceiling)
    }

    fn write<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        match self {
            Self::Capacity => to.serialize_str("capacity"),
            Self::KeepLast => to.serialize_str("keep_last"),
            Self::Ceiling(ceiling) => ceiling.write(to),
        }
    }
}

/// Reads and writes a value by its [`Spelling`], so that public types need no serde of their own.
#[derive(Clone, Copy)]
pub(super) struct Spelled<T>(pub(super) T);

impl<T: Spelling> Serialize for Spelled<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.0.write(serializer)
    }
}

impl<'de, T: Spelling> Deserialize<'de> for Spelled<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Reader<T>(PhantomData<T>);

        impl<T: Spelling> Reader<T> {
            fn accept<E: Error>(
                self,
                value: Option<T>,
                given: Unexpected<'_>,
            ) -> Result<Spelled<T>, E> {
                value.map(Spelled).ok_or_else(|| E::invalid_value(given, &self))
            }
        }

        impl<T: Spelling> Visitor<'_> for Reader<T> {
            type Value = Spelled<T>;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str(T::ALLOWED)
            }

            fn visit_str<E: Error>(self, word: &str) -> Result<Self::Value, E> {
                self.accept(T::from_word(word), Unexpected::Str(word))
            }

            fn visit_i64<E: Error>(self, number: i64) -> Result<Self::Value, E> {
                self.accept(T::from_number(number as f64), Unexpected::Signed(number))
            }

            fn visit_u64<E: Error>(self, number: u64) -> Result<Self::Value, E> {
                self.accept(T::from_number(number as f64), Unexpected::Unsigned(number))
            }

            fn visit_f64<E: Error>(self, number: f64) -> Result<Self::Value, E> {
                self.accept(T::from_number(number), Unexpected::Float(number))
            }
        }

        deserializer.deserialize_any(Reader(PhantomData))
    }
}

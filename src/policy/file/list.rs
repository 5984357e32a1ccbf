//! A key that takes one value, or a list of them.

use std::fmt;
use std::marker::PhantomData;

use serde::de::value::{SeqAccessDeserializer, StrDeserializer};
use serde::de::{Error, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::values::{Spelled, Spelling};

pub(super) struct OneOrMore<T>(Vec<Spelled<T>>);

impl<T: Copy> OneOrMore<T> {
    pub(super) fn of(values: &[T]) -> Self {
        Self(values.iter().copied().map(Spelled).collect())
    }

    pub(super) fn to_vec(&self) -> Vec<T> {
        self.0.iter().map(|value| value.0).collect()
    }

    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

impl<T> Default for OneOrMore<T> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<T: Spelling> Serialize for OneOrMore<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match &self.0[..] {
            [one] => one.serialize(serializer),
            more => more.serialize(serializer),
        }
    }
}

/// `#[serde(untagged)]` would lose the message that says what is allowed.
impl<'de, T: Spelling> Deserialize<'de> for OneOrMore<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Reader<T>(PhantomData<T>);

        impl<'de, T: Spelling> Visitor<'de> for Reader<T> {
            type Value = Vec<Spelled<T>>;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                write!(f, "{}, or a list of those", T::ALLOWED)
            }

            fn visit_str<E: Error>(self, word: &str) -> Result<Self::Value, E> {
                Ok(vec![Spelled::deserialize(StrDeserializer::new(word))?])
            }

            fn visit_seq<A: SeqAccess<'de>>(self, values: A) -> Result<Self::Value, A::Error> {
                Vec::deserialize(SeqAccessDeserializer::new(values))
            }
        }

        deserializer.deserialize_any(Reader(PhantomData)).map(Self)
    }
}

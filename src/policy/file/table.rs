//! Tables in a file, keyed by name or by class.

use std::fmt;

use serde::de::{Error, MapAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::values::Spelled;
use crate::name::Name;
use crate::policy::Declared;
use crate::ticket::{Class, PerClass};

/// A table in the order of the file. A duplicate key is an error, not a silent loss.
pub(super) struct Table<K, V>(pub(super) Vec<(K, V)>);

pub(super) type ByName<V> = Table<String, V>;
pub(super) type ByClass<V> = Table<Spelled<Class>, Spelled<V>>;

/// A table's key, in the form in which two spellings of it are equal.
pub(super) trait Key {
    fn canonical(&self) -> &str;
}

impl Key for String {
    fn canonical(&self) -> &str {
        self
    }
}

impl Key for Spelled<Class> {
    fn canonical(&self) -> &str {
        self.0.as_str()
    }
}

impl<K, V> Table<K, V> {
    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

impl<K, V> Default for Table<K, V> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<V> ByName<V> {
    pub(super) fn of<T>(declared: &Declared<T>, convert: impl Fn(&T) -> V) -> Self {
        Self(
            declared
                .iter()
                .map(|(name, value)| (name.as_str().to_owned(), convert(value)))
                .collect(),
        )
    }

    pub(super) fn declare<T>(self, convert: impl Fn(V) -> T) -> Declared<T> {
        let mut declared = Declared::default();
        self.0
            .into_iter()
            .for_each(|(name, value)| declared.insert(Name::new(&name), convert(value)));
        declared
    }
}

impl<V: Copy + PartialEq> ByClass<V> {
    /// The classes whose value is not the `usual` one.
    pub(super) fn unlike(values: PerClass<V>, usual: V) -> Self {
        let classes = Class::ALL.into_iter().filter(|&class| values[class] != usual);
        Self(classes.map(|class| (Spelled(class), Spelled(values[class]))).collect())
    }

    pub(super) fn per_class(&self) -> PerClass<Option<V>> {
        PerClass::from_fn(|class| {
            self.0.iter().find(|(key, _)| key.0 == class).map(|(_, value)| value.0)
        })
    }
}

impl<K: Serialize, V: Serialize> Serialize for Table<K, V> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.0.iter().map(|(key, value)| (key, value)))
    }
}

impl<'de, K: Key + Deserialize<'de>, V: Deserialize<'de>> Deserialize<'de> for Table<K, V> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Self::default())
    }
}

impl<'de, K: Key + Deserialize<'de>, V: Deserialize<'de>> Visitor<'de> for Table<K, V> {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a table")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some(entry) = map.next_entry()? {
            self.0.push(entry);
        }
        let mut seen = std::collections::HashSet::new();
        match self.0.iter().map(|(key, _)| key.canonical()).find(|&key| !seen.insert(key)) {
            Some(key) => {
                Err(A::Error::custom(format_args!("duplicate key: {key:?} is given twice")))
            }
            None => Ok(self),
        }
    }
}

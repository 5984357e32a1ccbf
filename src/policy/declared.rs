//! Things that a policy declares by name.

use super::PolicyError;
use crate::name::{Name, NameMap};

/// Named entries in the order of their first declaration. A later one replaces the value.
#[derive(Clone, PartialEq)]
pub(crate) struct Declared<T> {
    entries: Vec<(Name, T)>,
    positions: NameMap<u32>,
}

impl<T> Declared<T> {
    pub(crate) fn insert(&mut self, name: Name, value: T) {
        match self.position(&name) {
            Some(position) => self.entries[position as usize].1 = value,
            None => {
                self.positions.insert(name.clone(), self.entries.len() as u32);
                self.entries.push((name, value));
            }
        }
    }

    #[inline]
    pub(crate) fn position(&self, name: &Name) -> Option<u32> {
        if self.is_empty() { None } else { self.positions.get(name).copied() }
    }

    pub(crate) fn get(&self, name: &Name) -> Option<&T> {
        self.position(name).map(|position| self.at(position))
    }

    pub(crate) fn at(&self, position: u32) -> &T {
        &self.entries[position as usize].1
    }

    #[inline]
    pub(crate) fn name_at(&self, position: u32) -> &Name {
        &self.entries[position as usize].0
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = (&Name, &T)> {
        self.entries.iter().map(|(name, value)| (name, value))
    }

    pub(crate) fn names(&self) -> impl Iterator<Item = &Name> {
        self.iter().map(|(name, _)| name)
    }

    /// Validates each entry. `check` gets the entry's path under `section`, for its errors.
    pub(super) fn validate<U>(
        &self,
        section: &str,
        mut check: impl FnMut(&str, &T) -> Result<U, PolicyError>,
    ) -> Result<Declared<U>, PolicyError> {
        let entries = self.iter().map(|(name, value)| {
            if name.as_str().is_empty() {
                return Err(PolicyError::new(section, "named \"\"", "given a name"));
            }
            Ok((name.clone(), check(&format!("{section}.{name:?}"), value)?))
        });
        Ok(Declared {
            entries: entries.collect::<Result<_, _>>()?,
            positions: self.positions.clone(),
        })
    }
}

impl<T> Default for Declared<T> {
    fn default() -> Self {
        Self { entries: Vec::new(), positions: NameMap::default() }
    }
}

impl<T: std::fmt::Debug> std::fmt::Debug for Declared<T> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_map().entries(self.iter()).finish()
    }
}

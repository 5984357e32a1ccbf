//! Things that a policy declares by name.

use indexmap::IndexMap;

use super::PolicyError;
use crate::name::Name;

/// Named entries in the order of their first declaration. A later one replaces the value.
#[derive(Clone)]
pub(crate) struct Declared<T>(IndexMap<Name, T, foldhash::fast::RandomState>);

impl<T> Declared<T> {
    pub(crate) fn insert(&mut self, name: Name, value: T) {
        self.0.insert(name, value);
    }

    pub(crate) fn position(&self, name: &Name) -> Option<u32> {
        self.0.get_index_of(name).map(|position| position as u32)
    }

    pub(crate) fn get(&self, name: &Name) -> Option<&T> {
        self.0.get(name)
    }

    pub(crate) fn at(&self, position: u32) -> &T {
        &self.0[position as usize]
    }

    pub(crate) fn name_at(&self, position: u32) -> &Name {
        self.0.get_index(position as usize).expect("a position in this policy").0
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = (&Name, &T)> {
        self.0.iter()
    }

    pub(crate) fn names(&self) -> impl Iterator<Item = &Name> {
        self.0.keys()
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
        entries.collect::<Result<_, _>>().map(Declared)
    }
}

impl<T> Default for Declared<T> {
    fn default() -> Self {
        Self(IndexMap::default())
    }
}

/// Unlike a map's, this equality counts the order.
impl<T: PartialEq> PartialEq for Declared<T> {
    fn eq(&self, other: &Self) -> bool {
        self.iter().eq(other.iter())
    }
}

impl<T: std::fmt::Debug> std::fmt::Debug for Declared<T> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_map().entries(self.iter()).finish()
    }
}

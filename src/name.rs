//! Names of bounded size, cheap to copy, compare and hash.

use std::fmt;
use std::hash::{BuildHasher, Hash, Hasher, RandomState};
use std::sync::{Arc, OnceLock};

/// Holds a hyphenated UUID, the commonest tenant id, without allocating.
const INLINE_BYTES: usize = 38;
/// With its reference counts, the longest name takes 256 bytes.
const MAX_BYTES: usize = 240;
const DIGEST_BYTES: usize = "~".len() + 32;

/// A map whose keys may come from clients, so its hasher has a random key.
pub(crate) type NameMap<V> = std::collections::HashMap<Name, V, foldhash::fast::RandomState>;

/// The name of a tenant, group, profile or partition.
#[derive(Clone, Eq)]
pub(crate) enum Name {
    Inline { len: u8, bytes: [u8; INLINE_BYTES] },
    Shared(Arc<str>),
}

impl Name {
    /// A name that no text can spell, because it is not UTF-8. It reads as `other`.
    pub(crate) const OTHER: Self = Self::Inline { len: 1, bytes: [0xff; INLINE_BYTES] };

    #[inline]
    pub(crate) fn new(text: &str) -> Self {
        if text.len() > INLINE_BYTES {
            return Self::long(text);
        }
        let mut bytes = [0; INLINE_BYTES];
        bytes[..text.len()].copy_from_slice(text.as_bytes());
        Self::Inline { len: text.len() as u8, bytes }
    }

    /// An overlong text keeps its start and a 128-bit digest under a secret key.
    fn long(text: &str) -> Self {
        static KEY: OnceLock<RandomState> = OnceLock::new();
        if text.len() <= MAX_BYTES {
            return Self::Shared(text.into());
        }
        let key = KEY.get_or_init(RandomState::new);
        let (high, low) = (key.hash_one((0, text)), key.hash_one((1, text)));
        let start = (0..=MAX_BYTES - DIGEST_BYTES).rev().find_map(|end| text.get(..end));
        Self::Shared(format!("{}~{high:016x}{low:016x}", start.unwrap_or_default()).into())
    }

    #[inline]
    fn as_bytes(&self) -> &[u8] {
        match self {
            Self::Inline { len, bytes } => &bytes[..usize::from(*len)],
            Self::Shared(text) => text.as_bytes(),
        }
    }

    pub(crate) fn as_str(&self) -> &str {
        std::str::from_utf8(self.as_bytes()).unwrap_or("other")
    }
}

/// Each text has one representation, padded with zeros.
impl PartialEq for Name {
    #[inline]
    fn eq(&self, other: &Self) -> bool {
        match (self, other) {
            // Pieces of up to 32 bytes are compared in registers, without a call.
            (Self::Inline { len, bytes }, Self::Inline { len: other_len, bytes: other }) => {
                len == other_len && bytes[..32] == other[..32] && bytes[32..] == other[32..]
            }
            (Self::Shared(text), Self::Shared(other)) => text == other,
            _ => false,
        }
    }
}

impl Hash for Name {
    #[inline]
    fn hash<H: Hasher>(&self, state: &mut H) {
        state.write(self.as_bytes());
    }
}

impl fmt::Debug for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.as_str().fmt(f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_up_to_the_limit_keep_their_text() {
        for len in [0, 1, INLINE_BYTES, INLINE_BYTES + 1, MAX_BYTES] {
            let text = "x".repeat(len);
            assert_eq!(Name::new(&text).as_str(), text);
        }
        assert_ne!(Name::new("a"), Name::new("a\0"));
        assert_ne!(Name::new("other"), Name::OTHER);
    }

    #[test]
    fn overlong_names_are_cut_and_stay_distinct() {
        let stem = "é".repeat(40_000);
        let name = |end: &str| Name::new(&format!("{stem}{end}"));
        assert_eq!(name("a"), name("a"));
        assert_ne!(name("a"), name("b"));
        assert!(name("a").as_str().len() <= MAX_BYTES);
        assert!(name("a").as_str().starts_with("ééé"));
    }
}

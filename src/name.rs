//! Names of bounded size, cheap to copy, compare and hash.

use std::fmt;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash, Hasher};
use std::sync::Arc;

/// Holds a hyphenated UUID, the commonest tenant id, without allocating.
const INLINE_BYTES: usize = 39;
/// With its reference counts, the longest name takes 256 bytes.
const MAX_BYTES: usize = 240;
const DIGEST_BYTES: usize = "~".len() + 32;

/// A map whose keys may come from clients, so its hasher has a random key.
pub(crate) type NameMap<V> = std::collections::HashMap<Name, V, foldhash::fast::RandomState>;

/// The name of a tenant, group, profile or partition.
///
/// Each text has one representation, so the derived equality is that of the text.
#[derive(Clone, PartialEq, Eq)]
pub(crate) enum Name {
    Inline(Inline),
    Shared(Arc<str>),
}

/// The text, padded with zeros, and then its length. It is aligned so that it moves in whole words:
/// a copy that straddles the stores before it stalls the processor.
#[derive(Clone, Copy, Eq)]
#[repr(align(8))]
pub(crate) struct Inline([u8; INLINE_BYTES + 1]);

impl PartialEq for Inline {
    /// In pieces that are compared in registers, without a call.
    #[inline]
    fn eq(&self, other: &Self) -> bool {
        self.0[..32] == other.0[..32] && self.0[32..] == other.0[32..]
    }
}

impl Name {
    /// A name that no text can spell, because it is not UTF-8. It reads as `other`.
    pub(crate) const OTHER: Self = {
        let mut bytes = [0; INLINE_BYTES + 1];
        (bytes[0], bytes[INLINE_BYTES]) = (0xff, 1);
        Self::Inline(Inline(bytes))
    };

    #[inline]
    pub(crate) fn new(text: &str) -> Self {
        if text.len() > INLINE_BYTES {
            return Self::long(text);
        }
        let mut words = [0, 0, 0, 0, (text.len() as u64) << 56];
        // Built in registers, for the same reason as the alignment.
        let (whole, rest) = text.as_bytes().split_at(text.len() / 8 * 8);
        let rest = rest.iter().rev().fold(0, |word, &byte| word << 8 | u64::from(byte));
        for (index, word) in words.iter_mut().enumerate() {
            *word |= match whole.get(8 * index..).map(<[u8]>::first_chunk) {
                Some(Some(&chunk)) => u64::from_le_bytes(chunk),
                Some(None) => rest,
                None => 0,
            };
        }
        let mut bytes = [0; INLINE_BYTES + 1];
        bytes
            .chunks_exact_mut(8)
            .zip(words)
            .for_each(|(chunk, word)| chunk.copy_from_slice(&word.to_le_bytes()));
        Self::Inline(Inline(bytes))
    }

    /// An overlong text keeps its start and a 128-bit digest, which is the same in every replica.
    fn long(text: &str) -> Self {
        if text.len() <= MAX_BYTES {
            return Self::Shared(text.into());
        }
        let key = BuildHasherDefault::<DefaultHasher>::default();
        let (high, low) = (key.hash_one((0, text)), key.hash_one((1, text)));
        let start = (0..=MAX_BYTES - DIGEST_BYTES).rev().find_map(|end| text.get(..end));
        Self::Shared(format!("{}~{high:016x}{low:016x}", start.unwrap_or_default()).into())
    }

    #[inline]
    pub(crate) fn as_bytes(&self) -> &[u8] {
        match self {
            Self::Inline(Inline(bytes)) => &bytes[..usize::from(bytes[INLINE_BYTES])],
            Self::Shared(text) => text.as_bytes(),
        }
    }

    /// It allocates only for a name that is long or not ASCII.
    pub(crate) fn to_lowercase(&self) -> Self {
        match self {
            // The last byte is the length, which is below every letter.
            Self::Inline(Inline(bytes)) if bytes.is_ascii() => {
                Self::Inline(Inline(bytes.map(|byte| byte.to_ascii_lowercase())))
            }
            _ => Self::new(&self.as_str().to_lowercase()),
        }
    }

    pub(crate) fn as_str(&self) -> &str {
        std::str::from_utf8(self.as_bytes()).unwrap_or("other")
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
        for len in 0..=MAX_BYTES {
            let text: String = ('a'..='z').cycle().take(len).collect();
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

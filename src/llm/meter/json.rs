//! Picks facts out of JSON that arrives in pieces, in constant memory.
//!
//! A parser would have to hold a whole document, and a client can make one as large as it likes.
//! This only follows strings and brackets, and does not check that the rest is valid.

use arrayvec::ArrayVec;

use super::facts::{Facts, LONGEST_KEY, Place};

#[derive(Clone, Copy)]
struct Container {
    place: Place,
    is_array: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Token {
    None,
    Text,
    /// In text, just after a backslash.
    Escape,
    Number(u64),
}

pub(super) struct Scanner {
    facts: Facts,
    open: ArrayVec<Container, 8>,
    /// How many containers of no interest are open inside those.
    skipped: u64,
    /// The place of the next value, or `None` where a key is due.
    next: Option<Place>,
    token: Token,
    /// The length of the last string, and if that was a key, its start.
    length: u64,
    key: ArrayVec<u8, LONGEST_KEY>,
    has_begun: bool,
}

impl Scanner {
    pub(super) fn new() -> Self {
        Self {
            facts: Facts::default(),
            open: ArrayVec::new(),
            skipped: 0,
            next: Some(Place::Root),
            token: Token::None,
            length: 0,
            key: ArrayVec::new(),
            has_begun: false,
        }
    }

    /// What the document said, or `None` if there was none. One that is cut short says nothing.
    pub(super) fn finish(&mut self) -> Option<Facts> {
        let Self { facts, open, skipped, has_begun, .. } = std::mem::replace(self, Self::new());
        has_begun.then(|| if open.is_empty() && skipped == 0 { facts } else { Facts::default() })
    }

    pub(super) fn feed(&mut self, mut bytes: &[u8]) {
        self.has_begun = true;
        while let [byte, rest @ ..] = bytes {
            bytes = match self.token {
                Token::Text => self.text(bytes),
                Token::Escape => {
                    (self.token, self.length) = (Token::Text, self.length + 1);
                    rest
                }
                Token::None | Token::Number(_) => {
                    self.structure(*byte);
                    rest
                }
            };
        }
    }

    /// Takes text up to a quote or a backslash, and returns what follows that.
    #[inline]
    fn text<'a>(&mut self, bytes: &'a [u8]) -> &'a [u8] {
        let end = bytes.iter().position(|&byte| byte == b'"' || byte == b'\\');
        let (text, rest) = bytes.split_at(end.unwrap_or(bytes.len()));
        self.length += text.len() as u64;
        if self.next.is_none() {
            // One that does not fit is told by its length.
            _ = self.key.try_extend_from_slice(text);
        }
        let [last, rest @ ..] = rest else { return rest };
        self.token = if *last == b'"' { Token::None } else { Token::Escape };
        if self.token == Token::None && self.next == Some(Place::Delta) {
            self.facts.text_bytes = self.facts.text_bytes.max(self.length);
        }
        rest
    }

    #[inline]
    fn structure(&mut self, byte: u8) {
        if let Some(Place::Count(count)) = self.next {
            let so_far = if let Token::Number(value) = self.token { Some(value) } else { None };
            if byte.is_ascii_digit() {
                let value =
                    so_far.unwrap_or(0).saturating_mul(10).saturating_add((byte - b'0').into());
                self.token = Token::Number(value);
                return self.facts.counts.read(count, so_far.unwrap_or(0), value);
            }
            if so_far.is_some() || !byte.is_ascii_whitespace() {
                (self.token, self.next) = (Token::None, Some(Place::Other));
            }
        }
        match byte {
            b'"' => {
                (self.token, self.length) = (Token::Text, 0);
                self.key.clear();
            }
            b'{' | b'[' => self.enter(byte == b'['),
            b'}' | b']' if self.skipped > 0 => self.skipped -= 1,
            _ if self.skipped > 0 => {}
            b'}' | b']' => {
                self.open.pop();
                self.next = Some(Place::Other);
            }
            b',' => {
                self.next = self.open.last().filter(|open| open.is_array).map(|open| open.place)
            }
            b':' => {
                let object = self.open.last().filter(|_| self.length == self.key.len() as u64);
                let place = object.map_or(Place::Other, |object| object.place.under(&self.key));
                self.facts.is_known |= !matches!(place, Place::Other | Place::Extension);
                self.next = Some(place);
            }
            _ => {}
        }
    }

    fn enter(&mut self, is_array: bool) {
        let place = self.next.unwrap_or(Place::Other);
        if matches!(place, Place::Other | Place::Known)
            || (place == Place::Extension && is_array)
            || self.open.try_push(Container { place, is_array }).is_err()
        {
            (self.skipped, self.next) = (self.skipped + 1, Some(Place::Other));
        } else if !is_array {
            self.facts.choices += u64::from(place == Place::Choice);
            self.next = None;
        }
    }
}

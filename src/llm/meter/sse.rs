//! Server-sent events, split as they pass. Nothing is buffered, so an event may be of any size.

/// What a stream is made of, as far as its `data` goes.
pub(super) enum Piece<'a> {
    Data(&'a [u8]),
    EventEnd,
}

const BOM: &[u8] = "\u{feff}".as_bytes();
const FIELD: &[u8] = b"data:";

#[derive(Clone, Copy, PartialEq)]
enum Line {
    /// So many bytes of the stream have been those of a byte-order mark.
    Bom(usize),
    /// So many bytes of the line have been those of `FIELD`.
    Field(usize),
    Data,
    Other,
}

pub(super) struct Splitter {
    line: Line,
    /// Whether the last byte was a CR, which an LF may complete.
    after_cr: bool,
}

impl Splitter {
    pub(super) fn new() -> Self {
        Self { line: Line::Bom(0), after_cr: false }
    }

    /// The space after the colon is left in, and so is each line's end: the data is JSON.
    pub(super) fn feed(&mut self, mut bytes: &[u8], mut emit: impl FnMut(Piece<'_>)) {
        while let Some(&byte) = bytes.first() {
            let after_cr = std::mem::replace(&mut self.after_cr, byte == b'\r');
            let mut used = 1;
            self.line = match (self.line, byte) {
                (line, b'\n') if after_cr => line,
                (line, b'\r' | b'\n') => {
                    match line {
                        Line::Bom(0) | Line::Field(0) => emit(Piece::EventEnd),
                        Line::Data => emit(Piece::Data(b"\n")),
                        _ => {}
                    }
                    Line::Field(0)
                }
                (Line::Bom(seen), _) if byte == BOM[seen] => {
                    if seen + 1 == BOM.len() {
                        Line::Field(0)
                    } else {
                        Line::Bom(seen + 1)
                    }
                }
                (Line::Bom(seen @ 0) | Line::Field(seen), _) if byte == FIELD[seen] => {
                    if seen + 1 == FIELD.len() { Line::Data } else { Line::Field(seen + 1) }
                }
                (line, _) => {
                    used = memchr::memchr2(b'\r', b'\n', bytes).unwrap_or(bytes.len());
                    if line == Line::Data {
                        emit(Piece::Data(&bytes[..used]));
                        line
                    } else {
                        Line::Other
                    }
                }
            };
            bytes = &bytes[used..];
        }
    }
}

//! MessagePack values in a row. A script reads them in one call, for much less than as many arguments.

use rmp::encode::{self, ByteBuf};

#[derive(Default)]
pub(super) struct Lists(ByteBuf);

impl Lists {
    pub(super) fn as_bytes(&self) -> &[u8] {
        self.0.as_slice()
    }

    /// Begins an array of the next so many values.
    pub(super) fn begin(&mut self, length: usize) {
        let Ok(_) = encode::write_array_len(&mut self.0, length as u32);
    }

    pub(super) fn count(&mut self, count: u64) {
        let Ok(_) = encode::write_uint(&mut self.0, count);
    }

    pub(super) fn names(&mut self, names: impl ExactSizeIterator<Item = impl AsRef<[u8]>>) {
        self.begin(names.len());
        for name in names {
            // The server's decoder has no binary type, and takes any bytes as a string.
            let Ok(_) = encode::write_str_len(&mut self.0, name.as_ref().len() as u32);
            self.0.as_mut_vec().extend(name.as_ref());
        }
    }

    pub(super) fn counts(&mut self, counts: impl ExactSizeIterator<Item = u64>) {
        self.begin(counts.len());
        counts.for_each(|count| self.count(count));
    }

    pub(super) fn numbers(&mut self, numbers: impl ExactSizeIterator<Item = f64>) {
        self.begin(numbers.len());
        for number in numbers {
            let Ok(()) = encode::write_f64(&mut self.0, number);
        }
    }
}

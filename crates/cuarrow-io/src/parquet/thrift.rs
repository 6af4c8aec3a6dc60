//! Just enough of Thrift's compact protocol to check a footer or a page header before the `parquet` crate reads it.
//! That crate's own Thrift reader is private. A result of `None` means that the bytes are malformed, or end early.

use std::ops::Range;

/// The deepest that values may nest. Parquet's own structs nest less than half as deep.
const MAX_DEPTH: usize = 16;

pub(super) struct Thrift<'a> {
    bytes: &'a [u8],
    pub(super) position: usize,
    depth: usize,
}

/// The type of a field, or of a list's items.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct ThriftType(pub(super) u8);

impl ThriftType {
    /// A boolean field, which has its value in its type.
    pub(super) const FLAG: Self = Self(0);
    pub(super) const BYTE: Self = Self(3);
    pub(super) const I32: Self = Self(5);
    pub(super) const BINARY: Self = Self(8);
    pub(super) const LIST: Self = Self(9);
    pub(super) const STRUCT: Self = Self(12);
}

impl<'a> Thrift<'a> {
    pub(super) fn new(bytes: &'a [u8]) -> Self {
        Self { bytes, position: 0, depth: 0 }
    }

    /// Reads a struct. `visit` gets each field's id and type, and must read or skip its value.
    pub(super) fn fields(
        &mut self,
        mut visit: impl FnMut(&mut Self, i64, ThriftType) -> Option<()>,
    ) -> Option<()> {
        let mut id = 0_i64;
        loop {
            let header = self.byte()?;
            id = match header >> 4 {
                _ if header & 15 == 0 => return Some(()),
                0 => self.integer()?,
                step => id.checked_add(step.into())?,
            };
            i16::try_from(id).ok()?;
            visit(
                self,
                id,
                if matches!(header & 15, 1 | 2) { ThriftType::FLAG } else { ThriftType(header & 15) },
            )?;
        }
    }

    /// Reads a list. `visit` must read or skip each item.
    pub(super) fn items(&mut self, mut visit: impl FnMut(&mut Self, ThriftType) -> Option<()>) -> Option<()> {
        let header = self.byte()?;
        let count = if header >> 4 == 15 { self.unsigned()? } else { u64::from(header >> 4) };
        (count == 0 || header & 15 != 0).then_some(())?;
        (0..count).try_for_each(|_| visit(self, ThriftType(header & 15)))
    }

    pub(super) fn integer(&mut self) -> Option<i64> {
        self.unsigned().map(|zigzag| (zigzag >> 1) as i64 ^ -((zigzag & 1) as i64))
    }

    /// Reads a string, and returns the range of its bytes.
    pub(super) fn binary(&mut self) -> Option<Range<usize>> {
        let len = self.unsigned()? as usize;
        self.advance(len)
    }

    /// Skips a value. Each field or item takes at least one byte, so the length of the input bounds the work.
    pub(super) fn skip(&mut self, kind: ThriftType) -> Option<()> {
        self.depth = Some(self.depth + 1).filter(|&depth| depth <= MAX_DEPTH)?;
        match kind.0 {
            0 => Some(()),
            1..=3 => self.advance(1).map(drop),
            4..=6 => self.unsigned().map(drop),
            7 => self.advance(8).map(drop),
            8 => self.binary().map(drop),
            9 | 10 => self.items(Self::skip),
            11 => {
                let count = self.unsigned()?;
                let kinds = if count == 0 { 0 } else { self.byte().filter(|kinds| kinds >> 4 != 0)? };
                (0..count).try_for_each(|_| {
                    self.skip(ThriftType(kinds >> 4)).and_then(|()| self.skip(ThriftType(kinds & 15)))
                })
            }
            12 => self.fields(|thrift, _, kind| thrift.skip(kind)),
            13 => self.advance(16).map(drop),
            _ => None,
        }?;
        self.depth -= 1;
        Some(())
    }

    /// Reads a variable-length unsigned integer.
    pub(super) fn unsigned(&mut self) -> Option<u64> {
        let mut number = 0;
        for shift in (0..64).step_by(7) {
            let byte = self.byte()?;
            number |= u64::from(byte & 127) << shift;
            if byte < 128 {
                return Some(number);
            }
        }
        None
    }

    fn byte(&mut self) -> Option<u8> {
        self.advance(1).map(|place| self.bytes[place.start])
    }

    /// The next `len` bytes.
    pub(super) fn take(&mut self, len: usize) -> Option<&'a [u8]> {
        self.advance(len).map(|place| &self.bytes[place])
    }

    fn advance(&mut self, len: usize) -> Option<Range<usize>> {
        let end = self.position.checked_add(len).filter(|&end| end <= self.bytes.len())?;
        Some(std::mem::replace(&mut self.position, end)..end)
    }
}

/// Appends a variable-length unsigned integer. Thrift writes lengths this way, and Parquet writes the headers of runs.
pub(super) fn push_unsigned(bytes: &mut Vec<u8>, mut number: usize) {
    while number >= 128 {
        bytes.push(number as u8 | 128);
        number >>= 7;
    }
    bytes.push(number as u8);
}

//! One view of arrays on the host and on a device, so that one planner serves both directions.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::ops::Range;

use arrow_buffer::{Buffer as HostBuffer, MutableBuffer};
use arrow_data::ArrayData;
use arrow_schema::DataType;
use cuarrow_memory::{Buffer, Result};

use super::Landing;
use super::ranges::Ranges;
use crate::array::DeviceArray;
use crate::location::Location;

pub(super) trait Bytes: Sized {
    fn size(&self) -> usize;

    /// A range that the caller has checked, or that the array's structure guarantees.
    fn cut(&self, range: Range<usize>) -> Result<Self>;

    /// Such ranges on the host, laid end to end, and aligned for any element.
    fn read_ranges(&self, ranges: &Ranges, landing: Landing<'_>) -> Result<HostBuffer>;
}

pub(super) trait Source: Clone {
    type Bytes: Bytes;

    fn data_type(&self) -> &DataType;
    fn offset(&self) -> usize;
    fn len(&self) -> usize;
    fn null_count(&self) -> Option<usize>;
    /// The validity bits, and the position in them of the first row.
    fn validity(&self) -> Option<(&Self::Bytes, usize)>;
    fn buffers(&self) -> &[Self::Bytes];
    fn children(&self) -> &[Self];

    /// Equal for arrays that are [`Self::is_same`], and seldom for others.
    fn fingerprint(&self) -> u64;
    /// Whether the two are known to have the same values.
    fn is_same(&self, other: &Self) -> bool;
}

impl Bytes for HostBuffer {
    fn size(&self) -> usize {
        self.len()
    }

    fn cut(&self, range: Range<usize>) -> Result<Self> {
        Ok(self.slice_with_length(range.start, range.len()))
    }

    fn read_ranges(&self, ranges: &Ranges, _: Landing<'_>) -> Result<HostBuffer> {
        match ranges.single().filter(|range| !range.is_empty()) {
            Some(range) => self.cut(range),
            None => Ok(join(ranges.iter().map(|range| &self[range.clone()]), ranges.total())),
        }
    }
}

impl Bytes for Buffer {
    fn size(&self) -> usize {
        self.len()
    }

    fn cut(&self, range: Range<usize>) -> Result<Self> {
        self.slice(range.start, range.len())
    }

    fn read_ranges(&self, ranges: &Ranges, landing: Landing<'_>) -> Result<HostBuffer> {
        /// A copy of its own takes as long as moving this many more bytes.
        const COST_OF_A_COPY: usize = 32 << 10;
        let (span, total) = (ranges.span(), ranges.total());
        if span.len().saturating_sub(total) >= ranges.iter().len() * COST_OF_A_COPY {
            let parts = ranges.iter().map(|range| self.cut(range.clone())).collect::<Result<Vec<_>>>()?;
            return Ok(join(
                landing.fetch(&parts.iter().collect::<Vec<_>>())?.iter().map(|part| &part[..]),
                total,
            ));
        }
        let bytes = landing.fetch(&[&self.cut(span.clone())?])?.swap_remove(0);
        // What is read in place may be aligned to only 8 bytes, and views are read 16 at a time.
        if ranges.single().is_some() && bytes.as_ptr().cast::<u128>().is_aligned() {
            return Ok(bytes);
        }
        Ok(join(ranges.iter().map(|range| &bytes[range.start - span.start..range.end - span.start]), total))
    }
}

fn join<'a>(parts: impl Iterator<Item = &'a [u8]>, total: usize) -> HostBuffer {
    let mut joined = MutableBuffer::new(total);
    parts.for_each(|part| joined.extend_from_slice(part));
    joined.into()
}

impl Source for ArrayData {
    type Bytes = HostBuffer;

    fn data_type(&self) -> &DataType {
        self.data_type()
    }

    fn offset(&self) -> usize {
        self.offset()
    }

    fn len(&self) -> usize {
        self.len()
    }

    fn null_count(&self) -> Option<usize> {
        Some(self.null_count())
    }

    fn validity(&self) -> Option<(&HostBuffer, usize)> {
        self.nulls().map(|nulls| (nulls.buffer(), nulls.offset()))
    }

    fn buffers(&self) -> &[HostBuffer] {
        self.buffers()
    }

    fn children(&self) -> &[Self] {
        self.child_data()
    }

    fn fingerprint(&self) -> u64 {
        let last_bytes = self.buffers().last().map(|buffer| &buffer[buffer.len().saturating_sub(64)..]);
        let child = self.child_data().first().map(Self::fingerprint);
        BuildHasherDefault::<DefaultHasher>::new().hash_one((self.len(), last_bytes, child))
    }

    fn is_same(&self, other: &Self) -> bool {
        self.ptr_eq(other) || self.child_data().is_empty() && self == other
    }
}

impl Source for DeviceArray {
    type Bytes = Buffer;

    fn data_type(&self) -> &DataType {
        self.data_type()
    }

    fn offset(&self) -> usize {
        self.offset()
    }

    fn len(&self) -> usize {
        self.len()
    }

    fn null_count(&self) -> Option<usize> {
        self.known_null_count()
    }

    /// Kernels ignore the bits of an array that is said to have no nulls, so what is checked here does too.
    fn validity(&self) -> Option<(&Buffer, usize)> {
        self.validity().filter(|_| self.known_null_count() != Some(0)).map(|bits| (bits, self.offset()))
    }

    fn buffers(&self) -> &[Buffer] {
        self.buffers()
    }

    fn children(&self) -> &[Self] {
        self.children()
    }

    fn fingerprint(&self) -> u64 {
        self.buffers()
            .first()
            .map(|buffer| buffer.address() as u64)
            .or_else(|| self.children().first().map(Self::fingerprint))
            .unwrap_or(self.len() as u64)
    }

    fn is_same(&self, other: &Self) -> bool {
        Location::of(self) == Location::of(other)
    }
}

//! Reading a few bytes at a time from an array, whether it is on a device or has been downloaded.

use cuarrow::arrow::array::ArrayData;
use cuarrow::arrow::datatypes::DataType;
use cuarrow::column::DeviceArray;
use cuarrow::column::parts::null_count_on_host;
use cuarrow::memory::ExecContext;
use cuarrow::{Error, ErrorKind, Result};

/// An array in Arrow's layout. Its contents may not have been validated, so every read is checked.
pub trait Source: Sized {
    fn data_type(&self) -> &DataType;

    fn len(&self) -> usize;

    /// The position of the first row in the buffers.
    fn offset(&self) -> usize;

    /// Whether the validity bits say that the row is null.
    fn is_null(&self, row: usize) -> Result<bool>;

    /// `len` bytes from `start` of one of the buffers after the validity bits.
    fn read(&self, buffer: usize, start: usize, len: usize) -> Result<Vec<u8>>;

    /// One of the children that the type has. A dictionary's one child is its values.
    fn child(&self, index: usize) -> Self;
}

pub fn malformed() -> Error {
    Error::new(ErrorKind::InvalidData, "the contents are malformed: compute.validate gives the details")
}

pub struct OnDevice<'a> {
    pub array: &'a DeviceArray,
    pub ctx: &'a ExecContext,
}

impl Source for OnDevice<'_> {
    fn data_type(&self) -> &DataType {
        self.array.data_type()
    }

    fn len(&self) -> usize {
        self.array.len()
    }

    fn offset(&self) -> usize {
        self.array.offset()
    }

    fn is_null(&self, row: usize) -> Result<bool> {
        Ok(null_count_on_host(&self.array.slice(row, 1)?, self.ctx)? > 0)
    }

    fn read(&self, buffer: usize, start: usize, len: usize) -> Result<Vec<u8>> {
        let bytes = self.array.buffers().get(buffer).and_then(|buffer| buffer.slice(start, len).ok());
        bytes.ok_or_else(malformed)?.to_host(self.ctx)
    }

    fn child(&self, index: usize) -> Self {
        Self { array: &self.array.children()[index], ctx: self.ctx }
    }
}

impl Source for ArrayData {
    fn data_type(&self) -> &DataType {
        self.data_type()
    }

    fn len(&self) -> usize {
        self.len()
    }

    fn offset(&self) -> usize {
        self.offset()
    }

    fn is_null(&self, row: usize) -> Result<bool> {
        Ok(self.is_null(row))
    }

    fn read(&self, buffer: usize, start: usize, len: usize) -> Result<Vec<u8>> {
        let bytes = self.buffers().get(buffer).and_then(|buffer| buffer.get(start..)?.get(..len));
        bytes.map(<[u8]>::to_vec).ok_or_else(malformed)
    }

    fn child(&self, index: usize) -> Self {
        self.child_data()[index].clone()
    }
}

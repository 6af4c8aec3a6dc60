//! Reading and building the rows of arrays on the host.

use arrow_array::cast::AsArray;
use arrow_array::{Array, ArrayRef, make_array};
use arrow_buffer::{BooleanBuffer, Buffer, NullBufferBuilder};
use arrow_data::ArrayData;
use arrow_schema::DataType;
use cuarrow_column::arrow_rs::call_arrow;
use cuarrow_memory::{Error, ErrorKind, Result};

use super::value::Value;

/// Builds an array of booleans, or of a type with a fixed width.
pub(super) struct ValueBuilder<'a> {
    data_type: &'a DataType,
    width: usize,
    bytes: Vec<u8>,
    nulls: NullBufferBuilder,
}

impl<'a> ValueBuilder<'a> {
    pub(super) fn new(data_type: &'a DataType, rows: usize) -> Result<Self> {
        let (width, mut bytes) = (data_type.primitive_width().unwrap_or(1), Vec::new());
        bytes.try_reserve_exact(rows.saturating_mul(width)).map_err(|cause| {
            Error::new(ErrorKind::OutOfMemory, "the host cannot hold the result").with_source(cause)
        })?;
        Ok(Self { data_type, width, bytes, nulls: NullBufferBuilder::new(rows) })
    }

    #[inline]
    pub(super) fn push(&mut self, value: Value) {
        self.nulls.append(!matches!(value, Value::Null));
        value.write(self.width, &mut self.bytes);
    }

    pub(super) fn finish(mut self) -> Result<ArrayRef> {
        let len = self.nulls.len();
        let values = match self.data_type {
            DataType::Boolean => BooleanBuffer::collect_bool(len, |row| self.bytes[row] != 0).into_inner(),
            _ => Buffer::from_vec(self.bytes),
        };
        let data = ArrayData::builder(self.data_type.clone()).len(len).nulls(self.nulls.finish());
        call_arrow(|| data.add_buffer(values).align_buffers(true).build()).map(make_array)
    }
}

/// Reads the bytes of each row of an array that is not nested, or of a dictionary of such values. A boolean is one
/// byte.
pub(crate) struct RowBytes<'a> {
    array: &'a dyn Array,
    /// For a primitive type, its values and their width.
    fixed: Option<(Buffer, usize)>,
    /// For a dictionary, the row of `array` that each of its rows refers to.
    keys: Option<Vec<usize>>,
}

impl<'a> RowBytes<'a> {
    pub(crate) fn of(array: &'a dyn Array) -> Self {
        let dictionary = array.as_any_dictionary_opt();
        // With no values, every key is null.
        let keys = dictionary
            .filter(|dictionary| !dictionary.values().is_empty())
            .map(|dictionary| dictionary.normalized_keys());
        let array = dictionary.map_or(array, |dictionary| dictionary.values());
        let data = array.to_data();
        let fixed = array
            .data_type()
            .primitive_width()
            .map(|width| (data.buffers()[0].slice(data.offset() * width), width));
        Self { array, fixed, keys }
    }

    /// The bytes of a row, which must not be null.
    #[inline]
    pub(crate) fn get(&self, row: usize) -> &[u8] {
        let (array, row) = (self.array, self.keys.as_ref().map_or(row, |keys| keys[row]));
        if let Some((values, width)) = &self.fixed {
            return &values[row * width..][..*width];
        }
        match array.data_type() {
            DataType::Boolean if array.as_boolean().value(row) => &[1],
            DataType::Boolean => &[0],
            DataType::Utf8 => array.as_string::<i32>().value(row).as_bytes(),
            DataType::LargeUtf8 => array.as_string::<i64>().value(row).as_bytes(),
            DataType::Utf8View => array.as_string_view().value(row).as_bytes(),
            DataType::Binary => array.as_binary::<i32>().value(row),
            DataType::LargeBinary => array.as_binary::<i64>().value(row),
            DataType::BinaryView => array.as_binary_view().value(row),
            DataType::FixedSizeBinary(_) => array.as_fixed_size_binary().value(row),
            _ => &[],
        }
    }
}

//! Running arrow-rs on the host device's arrays.
//!
//! Inputs are copied out and validated, since they may lie in another process's memory.

use std::panic::{self, AssertUnwindSafe};

use arrow_array::cast::AsArray;
use arrow_array::{Array, ArrayRef, make_array};
use arrow_buffer::{BooleanBuffer, Buffer, NullBufferBuilder};
use arrow_data::ArrayData;
use arrow_schema::{ArrowError, DataType};
use cuarrow_column::__private::{check_take, with_nullable_fields, with_type};
use cuarrow_column::DeviceArray;
use cuarrow_memory::{Error, ErrorKind, ExecContext, Resource, Result};

use crate::columns::{Columns, each, invalid};
use crate::expression::value::{Reader, Value};

pub(crate) fn is_host(ctx: &ExecContext) -> bool {
    ctx.device().cuda_ordinal().is_none()
}

/// Applies an arrow-rs function to each column, and puts the results on `out`.
pub(crate) fn map(
    input: &impl Columns,
    function: impl Fn(ArrayRef) -> Result<ArrayRef>,
    ctx: &ExecContext,
    out: &Resource,
) -> Result<Vec<DeviceArray>> {
    each(input, |array| {
        let result = function(with_nullable_fields(array.to_host(ctx)?))?;
        DeviceArray::from_host(&with_type(result, array.data_type()), ctx, out)
    })
}

/// The rows of each column at `indices`, which are integers that are in bounds or null.
pub(crate) fn take(
    input: &impl Columns,
    indices: &dyn Array,
    ctx: &ExecContext,
    out: &Resource,
) -> Result<Vec<DeviceArray>> {
    let reader = Reader::of(indices);
    let index = |row| if let Value::Integer(index) = reader.get(row) { Some(index as usize) } else { None };
    let take = |array: ArrayRef| {
        check_take(&array, (0..indices.len()).map(index))?;
        call(|| arrow_select::take::take(&array, indices, None))
    };
    map(input, take, ctx, out)
}

/// An array of booleans, or of a type with a fixed width.
pub(crate) fn collect<'a>(
    data_type: &DataType,
    values: impl ExactSizeIterator<Item = Result<Value<'a>>>,
) -> Result<ArrayRef> {
    let (len, width, mut bytes) = (values.len(), data_type.primitive_width().unwrap_or(1), Vec::new());
    bytes.try_reserve_exact(len.saturating_mul(width)).map_err(|cause| {
        Error::new(ErrorKind::OutOfMemory, "the host cannot hold the result").with_source(cause)
    })?;
    let mut nulls = NullBufferBuilder::new(len);
    for value in values {
        let value = value?;
        nulls.append(!matches!(value, Value::Null));
        value.write(width, &mut bytes);
    }
    let values = match data_type {
        DataType::Boolean => BooleanBuffer::collect_bool(len, |row| bytes[row] != 0).into_inner(),
        _ => Buffer::from_vec(bytes),
    };
    let data = ArrayData::builder(data_type.clone()).len(len).nulls(nulls.finish()).add_buffer(values);
    call(|| data.align_buffers(true).build()).map(make_array)
}

/// Calls arrow-rs, which panics on some results that do not fit their type.
pub(crate) fn call<T>(function: impl FnOnce() -> Result<T, ArrowError>) -> Result<T> {
    let result = panic::catch_unwind(AssertUnwindSafe(function)).map_err(|cause| {
        let cause = cause.downcast_ref::<String>().map(String::as_str).or(cause.downcast_ref().copied());
        invalid(format!("the result does not fit its type: {}", cause.unwrap_or_default()))
    })?;
    result.map_err(|cause| invalid("there can be no such result").with_source(cause))
}

/// The bytes of each row of an array that is not nested, or of a dictionary of one. A boolean is one byte.
pub(crate) struct Rows<'a> {
    array: &'a dyn Array,
    /// For a primitive type, its values and their width.
    fixed: Option<(Buffer, usize)>,
    /// For a dictionary, the row of `array` that each of its own stands for.
    keys: Option<Vec<usize>>,
}

impl<'a> Rows<'a> {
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

    /// The row is not null.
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

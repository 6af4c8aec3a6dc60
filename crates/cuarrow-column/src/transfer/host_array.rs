//! Making arrow-rs's arrays of downloaded bytes, which may hold anything.

use arrow_buffer::{ArrowNativeType, Buffer};
use arrow_data::ArrayData;
use arrow_schema::{ArrowError, DataType};
use cuarrow_memory::Result;

use crate::structure::invalid;

/// One level of an array, whose children are valid and whose offsets have been checked.
///
/// This takes what Arrow C++ takes, which is more than arrow-rs does: nulls in a child that is not nullable, and any bytes
/// under the nulls of text.
pub(super) fn validated(
    data_type: &DataType,
    len: usize,
    validity: Option<Buffer>,
    mut buffers: Vec<Buffer>,
    children: Vec<ArrayData>,
) -> Result<ArrayData> {
    // The last byte of booleans may have the values of other rows, which must not reach a file.
    if data_type == &DataType::Boolean && buffers[0].get(len / 8).is_some_and(|last| last >> (len % 8) != 0) {
        let mut bits = buffers[0].to_vec();
        bits[len / 8] &= (1 << (len % 8)) - 1;
        buffers[0] = bits.into();
    }
    let builder = ArrayData::builder(data_type.clone()).len(len).null_bit_buffer(validity);
    let builder = builder.buffers(buffers).child_data(children).align_buffers(true);
    // SAFETY: the data is validated before it is used as an array, in all but nullability, on which no read depends.
    #[allow(unsafe_code)]
    let data = unsafe { builder.skip_validation(true) }.build();
    let checked = data.and_then(|data| {
        data.validate()?;
        match (data.validate_values(), data_type) {
            (Err(_), DataType::Utf8) if data.null_count() > 0 => without_text_under_nulls::<i32>(data),
            (Err(_), DataType::LargeUtf8) if data.null_count() > 0 => without_text_under_nulls::<i64>(data),
            (verdict, _) => verdict.map(|()| data),
        }
    });
    checked.map_err(|cause| invalid("the contents are malformed").with_source(cause))
}

fn without_text_under_nulls<O: ArrowNativeType>(data: ArrayData) -> Result<ArrayData, ArrowError> {
    let (offsets, mut text) = (data.buffer::<O>(0), data.buffers()[1].to_vec());
    for row in (0..data.len()).filter(|&row| data.is_null(row)) {
        text[offsets[row].as_usize()..offsets[row + 1].as_usize()].fill(0);
    }
    let buffers = vec![data.buffers()[0].clone(), text.into()];
    data.into_builder().buffers(buffers).build()
}
